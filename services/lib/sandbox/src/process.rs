use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use crate::{
    error::{During, Error},
    os,
};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(25);

const TAIL_BYTES: u64 = 8 << 10;
const TAIL_LINES: usize = 20;

/// A program running in a sandbox. It is killed when dropped, and when the sandbox goes.
#[derive(Debug)]
#[must_use = "the process is killed when this is dropped"]
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    started: Instant,
}

impl Process {
    pub(crate) fn spawn(name: &str, mut command: Command, log: PathBuf, group: u32) -> Result<Self, Error> {
        let open =
            || File::options().create(true).append(true).open(&log).during(format!("open {}", log.display()));
        command.stdin(Stdio::null()).stdout(open()?).stderr(open()?);
        let started = Instant::now();
        let child = os::spawn_in_group(&mut command, group)
            .during(format!("start {name} from {}", command.get_program().display()))?;
        Ok(Self { name: name.to_owned(), child, log, started })
    }

    /// The name that it was spawned under.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// When it was spawned.
    pub fn started(&self) -> Instant {
        self.started
    }

    /// The standard output and error so far, of every process spawned under this name.
    pub fn log(&self) -> String {
        text(fs::read(&self.log))
    }

    /// The last lines of the log, for error messages.
    pub fn log_tail(&self) -> String {
        tail(File::open(&self.log))
    }

    /// The file that holds the log. It is removed with the sandbox.
    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// How it ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Sends SIGTERM and waits. A process that outlasts `within` is an error, and is left running.
    pub async fn terminate(&mut self, within: Duration) -> Result<ExitStatus, Error> {
        // Once a child has been reaped, its id may be someone else's.
        if self.exit_status().is_none() {
            os::terminate(&self.child).during(format!("send SIGTERM to {}", self.name))?;
        }
        let exited = timeout(within, self.exited()).await;
        exited.map_err(|_| Error::StillRunning { name: self.name.clone(), within, log: self.log_tail() })
    }

    /// Sends SIGSTOP.
    pub fn freeze(&mut self) -> Result<(), Error> {
        self.set_frozen(true)
    }

    /// Sends SIGCONT.
    pub fn thaw(&mut self) -> Result<(), Error> {
        self.set_frozen(false)
    }

    fn set_frozen(&mut self, is_frozen: bool) -> Result<(), Error> {
        match self.exit_status() {
            Some(status) => Err(Error::Exited { name: self.name.clone(), status, log: self.log_tail() }),
            None => os::set_frozen(&self.child, is_frozen).during(format!("signal {}", self.name)),
        }
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub fn kill(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }

    /// Resolves when the process has ended.
    pub async fn exited(&mut self) -> ExitStatus {
        loop {
            if let Some(status) = self.exit_status() {
                return status;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits for the process to end, which it must do without an error.
    #[cfg(target_os = "linux")]
    pub(crate) async fn succeeded(&mut self, within: Duration) -> Result<(), Error> {
        match self.until(within, std::future::pending()).await {
            Err(Error::Exited { status, .. }) if status.success() => Ok(()),
            outcome => outcome,
        }
    }

    /// Waits for `ready`, unless the process ends or the time runs out first.
    pub(crate) async fn until<T>(
        &mut self,
        within: Duration,
        ready: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let name = self.name.clone();
        tokio::select! {
            value = ready => Ok(value),
            status = self.exited() => Err(Error::Exited { name, status, log: self.log_tail() }),
            () = sleep(within) => Err(Error::NotReady { name, within, log: self.log_tail() }),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The last lines of a log.
pub(crate) fn tail(log: io::Result<File>) -> String {
    let end = text(log.and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        let mut bytes = Vec::new();
        file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }));
    let lines: Vec<_> = end.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

fn text(log: io::Result<Vec<u8>>) -> String {
    match log {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => format!("(the log cannot be read: {error})"),
    }
}
