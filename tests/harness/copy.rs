//! Running a test in a copy of this process, which has namespaces of its own.

use std::{
    env, fs,
    process::{Command, ExitStatus},
    thread,
};

use anyhow::{Context, Result, ensure};

/// Names the file that an isolated test creates when it has passed.
const PASSED: &str = "E2E_PASSED";

/// A command that runs the calling test again, alone.
pub(crate) fn this_test() -> Result<Command> {
    let thread = thread::current();
    let mut command = Command::new(env::current_exe()?);
    let name = thread.name().context("the test runner did not name this thread")?;
    command.args(["--ignored", "--quiet", "--exact", name]);
    Ok(command)
}

/// Runs `test` if this process is the copy, and otherwise has `isolate` run a copy.
pub(crate) async fn run_in_copy(
    is_copy: bool,
    isolate: impl AsyncFnOnce(&Command) -> Result<ExitStatus, ullage_sandbox::Error>,
    test: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    if is_copy {
        test().await?;
        return Ok(fs::write(env::var(PASSED)?, "")?);
    }
    let dir = tempfile::tempdir()?;
    let passed = dir.path().join("passed");
    let status = isolate(this_test()?.env(PASSED, &passed)).await?;
    ensure!(status.success(), "the isolated test failed ({status}); its output is above");
    // A name that matches no test also gives success.
    ensure!(passed.exists(), "the isolated test did not run");
    Ok(())
}
