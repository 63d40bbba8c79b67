//! Commands for people.

/// Prints a line, and returns an error where `println!` would panic, as on a closed pipe.
macro_rules! say {
    ($($arguments:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($arguments)*)?
    }};
}

mod demo;

use std::process::ExitCode;

pub use demo::DemoArgs;

/// `ullage demo`.
pub fn demo(args: DemoArgs) -> ExitCode {
    exit_with(|| tokio::runtime::Runtime::new()?.block_on(demo::run(args)))
}

/// `ullage crds`.
pub fn crds() -> ExitCode {
    exit_with(|| {
        say!("{}", ullage_k8s::crds()?.trim_end());
        Ok(())
    })
}

fn exit_with(command: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    match command() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
