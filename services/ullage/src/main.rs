//! The `ullage` binary.

fn main() -> std::process::ExitCode {
    ullage::main(std::env::args_os())
}
