//! Commands for people.

/// Prints a line, and returns an error where `println!` would panic, as on a closed pipe.
macro_rules! say {
    ($($arguments:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($arguments)*)?
    }};
}

mod demo;
mod plugins;

use std::process::ExitCode;

pub use demo::DemoArgs;
pub use plugins::PluginsArgs;

/// `ullage demo`.
pub fn demo(args: DemoArgs) -> ExitCode {
    exit_with(|| tokio::runtime::Runtime::new()?.block_on(demo::run(args)))
}

/// `ullage plugins`.
pub fn plugins(args: PluginsArgs) -> ExitCode {
    exit_with(|| tokio::runtime::Runtime::new()?.block_on(plugins::run(args)))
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
