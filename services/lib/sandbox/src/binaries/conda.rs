//! Installs from conda-forge.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

use super::{Failure, Program, run};

const INSTALL_TIME: Duration = Duration::from_secs(20 * 60);

/// The fastest installer in any of `dirs`.
pub(super) fn find(dirs: &[PathBuf]) -> Option<PathBuf> {
    let names = ["micromamba", "mamba", "conda"].into_iter();
    names.flat_map(|name| dirs.iter().map(move |dir| dir.join(name))).find(|path| path.is_file())
}

pub(super) fn install(conda: &Path, program: Program, prefix: &Path, lock: &File) -> Result<(), Failure> {
    let package = format!("{}={}", program.conda_package(), program.pinned());
    crate::try_eprintln!(
        "Installing {package} from conda-forge into {} (needed only once)",
        prefix.display()
    );
    let spinner = ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{spinner} {elapsed}")?);
    spinner.enable_steady_tick(Duration::from_millis(100));

    let mut command = Command::new(conda);
    command.args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    command.arg(prefix).arg(package);
    // The installer shares the lock, so one that outlives a killed owner still keeps others out.
    command.stdin(lock.try_clone()?);
    let outcome = run(command, INSTALL_TIME);
    spinner.finish_and_clear();
    match outcome {
        Ok(_) => Ok(()),
        Err(cause) => {
            Err(format!("{cause}\nTo download the official release instead, set ULLAGE_SANDBOX_NO_CONDA=1")
                .into())
        }
    }
}
