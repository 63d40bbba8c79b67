//! What a child is given, and that nothing is left behind.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::Result;

use super::{TIMEOUT, eventually, shell};
use crate::{Error, Options, Sandbox, process_scope::ProcessScope};

/// Set in the copy of the test binary that plays the owner, to the file where it names its directory.
const OWNER: &str = "SANDBOX_TEST_OWNER";

/// The live processes whose working directory or command line mentions `dir`.
fn processes_in(dir: &Path) -> Result<usize> {
    let mentions = |process: &Path| {
        let command_line = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        command_line.contains(&*dir.to_string_lossy())
            || fs::read_link(process.join("cwd"))
                .is_ok_and(|cwd| cwd.to_string_lossy().starts_with(&*dir.to_string_lossy()))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter(|entry| mentions(&entry.path())).count())
}

async fn be_the_owner(report: &Path) -> Result<()> {
    let sandbox = Sandbox::start(Options::default()).await?;
    let mut command = shell("sleep 600 & env; echo started; wait");
    command.current_dir(sandbox.dir()).env("OTEL_SERVICE_NAME", "chosen");
    let child = sandbox.spawn("child", command)?;
    eventually("the child starts", async || Ok(child.log().ends_with("started\n"))).await?;
    std::os::unix::fs::symlink(sandbox.dir(), report)?;
    std::future::pending().await
}

#[tokio::test]
async fn a_killed_owner_leaves_nothing() -> Result<()> {
    if let Some(report) = env::var_os(OWNER) {
        return be_the_owner(report.as_ref()).await;
    }
    let outer = ProcessScope::new()?;
    let report = outer.dir().join("sandbox");
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", "tests::lifetime::a_killed_owner_leaves_nothing"]).env(OWNER, &report);
    command.envs(env::vars().filter(|(name, _)| name.starts_with("ULLAGE_SANDBOX_")));
    let inherited = ["KUBECONFIG", "ULLAGE_LISTEN", "OTEL_SERVICE_NAME", "OTEL_SDK_DISABLED", "ftp_proxy"];
    command.envs(inherited.map(|name| (name, "inherited")));
    let mut owner = outer.spawn("owner", command)?;
    // The first run on a machine installs the programs, which has its own deadlines.
    while !report.exists() {
        assert_eq!(owner.exit_status(), None, "{}", owner.log());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let dir: PathBuf = fs::read_link(&report)?;
    let environment = fs::read_to_string(dir.join("child.log"))?;
    assert!(!environment.contains("=inherited"), "the child inherited a variable");
    assert!(environment.contains("OTEL_SERVICE_NAME=chosen\n"));
    assert!(environment.contains(&format!("KUBECONFIG={}/kubeconfig\n", dir.display())));
    // etcd, kube-apiserver, the child, its own child and the cleaner.
    assert_eq!(processes_in(&dir)?, 5);

    owner.kill();
    eventually("all is gone", async || Ok(!dir.exists() && processes_in(&dir)? == 0)).await
}

#[tokio::test]
async fn children_outlive_the_spawning_thread_but_not_the_process_scope() -> Result<()> {
    let process_scope = ProcessScope::new()?;
    let dir = process_scope.dir().to_owned();
    assert_eq!(fs::metadata(&dir)?.permissions().mode() & 0o777, 0o700);
    let spawn = || process_scope.spawn("child", shell("sleep 0.2; echo alive; exec sleep 600"));
    let mut child = thread::scope(|scope| scope.spawn(spawn).join().unwrap())?;
    eventually("the child speaks", async || Ok(child.log() == "alive\n")).await?;

    drop(process_scope);
    assert!(!dir.exists());
    assert_eq!(child.exited().await.signal(), Some(9));
    Ok(())
}

#[tokio::test]
async fn terminate_tells_a_clean_exit_from_a_stubborn_process() -> Result<()> {
    let process_scope = ProcessScope::new()?;
    let trapping = |action| shell(&format!("trap '{action}' TERM; echo up; while :; do sleep 0.05; done"));
    let mut polite = process_scope.spawn("polite", trapping("exit 7"))?;
    let mut stubborn = process_scope.spawn("stubborn", trapping(""))?;
    eventually("both are up", async || Ok(polite.log() == "up\n" && stubborn.log() == "up\n")).await?;

    assert_eq!(polite.terminate(TIMEOUT).await?.code(), Some(7));
    let outcome = stubborn.terminate(Duration::from_millis(200)).await;
    assert!(matches!(outcome, Err(Error::StillRunning { .. })), "{outcome:?}");
    stubborn.kill();
    assert_eq!(stubborn.exit_status().and_then(|status| status.signal()), Some(9));
    Ok(())
}

#[tokio::test]
async fn a_failed_start_shows_the_end_of_the_log() -> Result<()> {
    let process_scope = ProcessScope::new()?;
    let mut process =
        process_scope.spawn("server", shell("echo first; seq 5000; echo 'bad flag' >&2; exit 1"))?;
    let error = process.until(TIMEOUT, std::future::pending::<()>()).await.unwrap_err().to_string();
    assert!(error.starts_with("server stopped") && error.ends_with("5000\nbad flag"), "{error}");
    assert!(!error.contains("first"), "{error}");
    Ok(())
}
