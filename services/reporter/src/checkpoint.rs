//! Carries the last reports over a restart, so that the CustomNodeResource does not flap.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use ullage_mesh::{Fatal, Retry};

use crate::{board::Board, fields::Fields};

const FILE_NAME: &str = "reports.json";
const VERSION: u32 = 1;
/// The least time between two writes.
const PAUSE: Duration = Duration::from_secs(1);

type Reports = BTreeMap<String, Fields>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    plugins: Reports,
}

pub(crate) struct Checkpoint {
    path: PathBuf,
    saved: Reports,
}

impl Checkpoint {
    /// A file that cannot be used is set aside, and the reporter starts without it.
    pub(crate) fn open(dir: &Path) -> Self {
        let path = dir.join(FILE_NAME);
        let saved = read(&path).unwrap_or_else(|error| {
            let aside = path.with_extension("unusable");
            let is_moved = fs::rename(&path, &aside).is_ok();
            tracing::warn!(%error, is_moved, "setting {} aside as {}", path.display(), aside.display());
            Reports::new()
        });
        Self { path, saved }
    }

    pub(crate) fn reports(&self) -> &Reports {
        &self.saved
    }

    /// Saves the board whenever what would be saved changes.
    pub(crate) async fn follow(mut self, board: Board) {
        let mut changes = board.subscribe();
        let mut retry = Retry::new(format!("writing {}", self.path.display()), Duration::from_secs(30));
        loop {
            match tokio::task::block_in_place(|| self.save(board.durable())) {
                Ok(()) => {
                    retry.succeeded();
                    tokio::time::sleep(PAUSE).await;
                    let _ = changes.changed().await;
                }
                Err(error) => retry.failed(&error.to_string()).await,
            }
        }
    }

    fn save(&mut self, plugins: Reports) -> io::Result<()> {
        if plugins != self.saved {
            let (stored, draft) = (Stored { version: VERSION, plugins }, self.path.with_extension("draft"));
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&stored)?)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)?;
            self.saved = stored.plugins;
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Reports, Fatal> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Reports::new()),
        other => other?,
    };
    match serde_json::from_slice(&bytes)? {
        Stored { version: VERSION, plugins } => Ok(plugins),
        Stored { version, .. } => {
            Err(format!("it is of version {version}, and this reporter reads {VERSION}").into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"plugins":{"p":{"properties":[{"propertyName":"numa","propertyQuantity":"2"}],"allocatable":{"a/b":"1"},"capacity":{}}}}"#;

    #[test]
    fn version_1_is_read_and_written_unchanged() {
        let (old, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(old.path().join(FILE_NAME), VERSION_1).unwrap();
        Checkpoint::open(new.path()).save(Checkpoint::open(old.path()).saved).unwrap();
        assert_eq!(fs::read_to_string(new.path().join(FILE_NAME)).unwrap(), VERSION_1);
    }

    #[test]
    fn an_unusable_file_is_kept_aside() {
        for text in [&VERSION_1[..40], &VERSION_1.replace(":1,", ":2,")] {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(FILE_NAME), text).unwrap();
            assert!(Checkpoint::open(dir.path()).reports().is_empty());
            assert_eq!(fs::read_to_string(dir.path().join("reports.unusable")).unwrap(), text);
        }
    }
}
