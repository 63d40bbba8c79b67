//! Finds each program, and installs it if there is none recent enough.

mod cache;
mod conda;
mod program;
mod release;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

use std::{
    env,
    fs::File,
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

pub(crate) use self::program::Program;
use self::{program::Version, release::Mirrors};
use crate::{
    error::{During, Error},
    process::{POLL_INTERVAL, tail},
    process_scope,
};

const PROBE_TIME: Duration = Duration::from_secs(60);

/// Why an installation failed, in words for the user.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The path of `program`. Candidates are asked for their version with `home` and `kubeconfig` in place of
/// the user's, since some kubectl wrappers call the current cluster to choose a version.
pub(crate) async fn locate(program: Program, home: &Path, kubeconfig: &Path) -> Result<PathBuf, Error> {
    let locator = Locator::from_env(home, kubeconfig);
    let (sender, located) = oneshot::channel();
    // Not `spawn_blocking`: a runtime that is shutting down would wait for the download.
    thread::Builder::new().spawn(move || sender.send(locator.locate(program))).during("start a thread")?;
    located.await.map_err(io::Error::other).during(format!("look for {}", program.name()))?
}

/// Where programs are looked for, and how missing ones are installed.
struct Locator {
    search: Vec<PathBuf>,
    cache: Option<PathBuf>,
    conda: Option<PathBuf>,
    mirrors: Mirrors,
    home: PathBuf,
    kubeconfig: PathBuf,
}

impl Locator {
    fn from_env(home: &Path, kubeconfig: &Path) -> Self {
        let dirs = |variable| -> Vec<PathBuf> {
            let value = env::var_os(variable).unwrap_or_default();
            // Absolute, since the programs are run from another directory.
            env::split_paths(&value).filter_map(|dir| std::path::absolute(dir).ok()).collect()
        };
        let path = dirs("PATH");
        Self {
            conda: if setting("ULLAGE_SANDBOX_NO_CONDA").is_none() { conda::find(&path) } else { None },
            search: [dirs("KUBEBUILDER_ASSETS"), path].concat(),
            cache: cache::user_dir(),
            mirrors: Mirrors::from_env(),
            home: home.to_owned(),
            kubeconfig: kubeconfig.to_owned(),
        }
    }

    fn locate(&self, program: Program) -> Result<PathBuf, Error> {
        let mut candidates = self.search.iter().map(|dir| dir.join(program.name()));
        if let Some(found) = candidates.find(|path| path.is_file() && self.check(program, path).is_ok()) {
            return Ok(found);
        }
        self.install(program).map_err(|cause| Error::Install {
            program: program.name(),
            oldest: program.oldest().to_string(),
            cause: cause.to_string(),
        })
    }

    fn install(&self, program: Program) -> Result<PathBuf, Failure> {
        let cache = self.cache.as_ref().ok_or("there is no cache directory: set XDG_CACHE_HOME or HOME")?;
        let name = program.name();
        let version = program.pinned();
        let packaged = cache::Entry::new(cache, &format!("conda-{}-{version}", program.conda_package()));
        let released = cache::Entry::new(cache, &format!("release-{name}-{version}"));
        if let Some(installed) = packaged.get(name).or_else(|| released.get(name)) {
            return Ok(installed);
        }
        let entry = if self.conda.is_some() { packaged } else { released };
        entry.get_or_install(name, |prefix, lock| {
            let path = cache::executable(prefix, name);
            match &self.conda {
                Some(conda) => conda::install(conda, program, prefix, lock)?,
                None => self.mirrors.download(program, &path)?,
            }
            self.check(program, &path)
        })
    }

    /// Passes if the program at `path` runs, and says that it is recent enough.
    fn check(&self, program: Program, path: &Path) -> Result<(), Failure> {
        let mut command = program.command(path);
        command.args(program.version_args()).stdin(Stdio::null());
        command.env("HOME", &self.home).env("KUBECONFIG", &self.kubeconfig);
        process_scope::isolate(&mut command);
        let output = run(command, PROBE_TIME)?;
        match Version::reported_in(&output) {
            Some(version) if version >= program.oldest() => Ok(()),
            _ => Err(format!("{} reports an unusable version: {output}", path.display()).into()),
        }
    }
}

/// An environment variable, where empty means unset.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Runs a command to a successful end, and returns the last lines of its output.
fn run(mut command: Command, within: Duration) -> Result<String, Failure> {
    let program = command.get_program().display().to_string();
    let output: File = tempfile::tempfile()?;
    command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    let deadline = Instant::now() + within;
    let mut child = loop {
        match command.spawn() {
            // A file just written stays open in any child that another thread is in the middle of spawning.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && Instant::now() < deadline => {
                thread::sleep(POLL_INTERVAL);
            }
            spawned => break spawned.map_err(|error| format!("cannot run {program}: {error}"))?,
        }
    };
    let problem = loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(tail(Ok(output))),
            Some(status) => break format!("failed ({status})"),
            None if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            None => {
                child.kill()?;
                child.wait()?;
                break format!("did not finish within {within:?}");
            }
        }
    };
    Err(format!("{program} {problem}. Its output ends:\n{}", tail(Ok(output))).into())
}
