//! A private directory and a process group that cannot outlive their owner.
//!
//! A killed owner runs no destructor, and `PR_SET_PDEATHSIG` follows the spawning thread, misses
//! grandchildren and removes no files. So two idle shells wait on a chain of pipes instead:
//!
//! ```text
//! owner ──pipe──▶ group leader ──pipe──▶ cleaner
//! ```
//!
//! However the owner ends, the kernel closes its pipe. The group leader then kills its process group, which every child
//! has joined. Its own death closes the second pipe, and the cleaner removes the directory. No process is ever named by
//! an id that might have been reused.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use crate::{
    error::{During, Error},
    os,
    process::Process,
};

const GROUP_LEADER: &str = "trap '' HUP INT TERM; read _; kill -s KILL 0";
// A process that is still dying can add a file behind `rm`, hence the retries.
const CLEANER: &str =
    r#"trap '' HUP INT TERM; read _; for _ in 1 2 3 4 5; do rm -rf -- "$1" && exit; sleep 1; done"#;

/// A Unix socket's path has at most 107 bytes, and most are left to those who put sockets here.
const LONGEST_PARENT: usize = 32;

/// A temporary directory and a process group. Both are removed when the owner drops this, exits or is killed.
#[derive(Debug)]
pub(crate) struct ProcessScope {
    dir: PathBuf,
    group_leader: Child,
    cleaner: Child,
}

impl ProcessScope {
    pub(crate) fn new() -> Result<Self, Error> {
        let parent = Some(env::temp_dir())
            .filter(|dir| dir.is_absolute() && dir.as_os_str().len() <= LONGEST_PARENT)
            .unwrap_or_else(|| "/tmp".into());
        let dir = tempfile::Builder::new()
            .prefix("ullage-")
            .tempdir_in(&parent)
            .during(format!("create a directory in {} (TMPDIR chooses the place)", parent.display()))?;
        os::set_mode(dir.path(), 0o700).during("make the sandbox's directory private")?;

        let (from_group_leader, to_cleaner) = std::io::pipe().during("create a pipe")?;
        let cleaner = start(shell(CLEANER).arg(dir.path()).stdin(from_group_leader).stdout(Stdio::null()))?;
        let group_leader = start(shell(GROUP_LEADER).stdin(Stdio::piped()).stdout(to_cleaner))?;
        Ok(Self { dir: dir.keep(), group_leader, cleaner })
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf, Error> {
        let path = self.dir.join(name);
        fs::write(&path, contents).during(format!("write {}", path.display()))?;
        Ok(path)
    }

    pub(crate) fn spawn(&self, name: &str, mut command: Command) -> Result<Process, Error> {
        isolate(&mut command);
        Process::spawn(name, command, self.dir.join(format!("{name}.log")), self.group_leader.id())
    }

    /// Runs a command to its end, with the owner's standard output and error.
    #[cfg(target_os = "linux")]
    pub(crate) async fn run(&self, mut command: Command) -> std::io::Result<std::process::ExitStatus> {
        isolate(&mut command);
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::null()).process_group(self.group_leader.id().cast_signed()).status().await
    }
}

impl Drop for ProcessScope {
    fn drop(&mut self) {
        // Waiting closes the group leader's pipe first, so this is the same path as the owner's death.
        let _ = self.group_leader.wait();
        let _ = self.cleaner.wait();
    }
}

pub(crate) fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "ullage-sandbox"]).current_dir("/").stderr(Stdio::null());
    // `rm` and `sleep` must be found whatever the owner did to its own PATH.
    let inherited = env::var("PATH").unwrap_or_default();
    command.env("PATH", format!("/usr/bin:/bin:{inherited}"));
    command
}

/// Each shell leads a group of its own, out of reach of signals sent to the owner's.
pub(crate) fn start(shell: &mut Command) -> Result<Child, Error> {
    os::spawn_in_group(shell, os::NEW_GROUP).during("start /bin/sh, which cleans up after the sandbox")
}

/// Appends `command` to the arguments of `wrapper`, which also takes its variables and its directory.
#[cfg(target_os = "linux")]
pub(crate) fn wrap(wrapper: &mut Command, command: &Command) {
    wrapper.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapper.env(name, value),
            None => wrapper.env_remove(name),
        };
    }
    if let Some(dir) = command.get_current_dir() {
        wrapper.current_dir(dir);
    }
}

/// Keeps from a child the inherited variables that could point it outside the sandbox.
pub(crate) fn isolate(command: &mut Command) {
    for (name, _) in env::vars_os() {
        if points_outside(&name) && !is_set(command, &name) {
            command.env_remove(name);
        }
    }
}

/// Whether the variable was set or removed on the command itself.
pub(crate) fn is_set(command: &Command, name: &OsStr) -> bool {
    command.get_envs().any(|(set, _)| set == name)
}

fn points_outside(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_ascii_uppercase();
    ["KUBECONFIG", "KUBERNETES_", "KUBE_", "ETCD_", "ULLAGE_", "OTEL_"].iter().any(|p| name.starts_with(p))
        || name.ends_with("_PROXY")
}
