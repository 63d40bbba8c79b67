//! Installations in the user's cache, shared by every process and thread.
//!
//! An entry is a directory that counts only once it holds a marker, written last. A conda prefix cannot be
//! moved, which rules out installing elsewhere and renaming.

use std::{
    env,
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use super::Failure;

const MARKER: &str = ".complete";

pub(super) fn user_dir() -> Option<PathBuf> {
    let absolute = |dir: &PathBuf| dir.is_absolute();
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(absolute);
    Some(base.or_else(|| Some(env::home_dir()?.join(".cache")).filter(absolute))?.join("ullage"))
}

pub(super) fn executable(prefix: &Path, name: &str) -> PathBuf {
    prefix.join("bin").join(name)
}

pub(super) struct Entry {
    prefix: PathBuf,
    lock: PathBuf,
}

impl Entry {
    pub(super) fn new(cache: &Path, name: &str) -> Self {
        // One lock for the whole cache: conda's own package cache does not bear concurrent installs.
        Self { prefix: cache.join(name), lock: cache.join("install.lock") }
    }

    /// The executable `name`, if the entry is complete.
    pub(super) fn get(&self, name: &str) -> Option<PathBuf> {
        let path = executable(&self.prefix, name);
        (self.prefix.join(MARKER).exists() && path.is_file()).then_some(path)
    }

    /// Calls `install` with a prefix that does not exist and the held lock, unless someone else completes
    /// the entry first.
    pub(super) fn get_or_install(
        &self,
        name: &str,
        install: impl FnOnce(&Path, &File) -> Result<(), Failure>,
    ) -> Result<PathBuf, Failure> {
        let unwritable = |error| {
            format!("cannot write {} (XDG_CACHE_HOME chooses the place): {error}", self.prefix.display())
        };
        let lock = self.lock().map_err(unwritable)?;
        if let Some(path) = self.get(name) {
            return Ok(path);
        }
        if self.prefix.exists() {
            fs::remove_dir_all(&self.prefix).map_err(unwritable)?;
        }
        install(&self.prefix, &lock)?;
        fs::write(self.prefix.join(MARKER), "").map_err(unwritable)?;
        Ok(executable(&self.prefix, name))
    }

    fn lock(&self) -> io::Result<File> {
        if let Some(cache) = self.lock.parent() {
            fs::create_dir_all(cache)?;
        }
        let file = File::options().read(true).append(true).create(true).open(&self.lock)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                crate::try_eprintln!("Waiting for another installation to release {}", self.lock.display());
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(file)
    }
}
