//! Keeps the last reports over a restart, so that the objects do not flap.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;
use ullage_mesh::{Fatal, Retry};
use ullage_model::Name;

use crate::{
    service::MAX_TTL,
    store::{ReportStore, Saved},
};

const FILE_NAME: &str = "reports.json";
const VERSION: u32 = 1;
/// The least time between two writes.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    plugins: BTreeMap<Name, StoredReport>,
}

#[derive(Serialize, Deserialize)]
struct StoredReport {
    fields: BTreeMap<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires: Option<Timestamp>,
}

/// The file of saved reports, and what was last written to it.
pub(crate) struct Checkpoint {
    path: PathBuf,
    store: ReportStore,
    saved: BTreeMap<Name, Saved>,
}

impl Checkpoint {
    /// Puts the saved reports in the `store`. A file that cannot be used is renamed, and kept for inspection.
    pub(crate) fn restore(dir: &Path, store: ReportStore) -> Self {
        let path = dir.join(FILE_NAME);
        let plugins = read(&path).unwrap_or_else(|error| {
            let aside = path.with_extension("unusable");
            let is_moved = fs::rename(&path, &aside).is_ok();
            tracing::warn!(%error, is_moved, "setting {} aside as {}", path.display(), aside.display());
            BTreeMap::new()
        });
        let mut saved = BTreeMap::new();
        for (name, StoredReport { fields, expires }) in plugins {
            // The clock may have been set back meanwhile.
            let left = expires
                .map(|time| Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default());
            let report = Saved { fields, expires: left.map(|left| Instant::now() + left.min(MAX_TTL)) };
            if left != Some(Duration::ZERO) {
                store.restore(name.clone(), report.clone());
            }
            saved.insert(name, report);
        }
        Self { path, store, saved }
    }

    /// Writes the file whenever its content would change, and once more at shutdown.
    pub(crate) async fn follow(mut self, stopping: impl Future<Output = ()>) {
        tokio::select! {
            () = self.keep_saved() => {}
            () = stopping => {}
        }
        if let Err(error) = tokio::task::block_in_place(|| self.save()) {
            tracing::warn!(%error, "cannot write {}", self.path.display());
        }
    }

    async fn keep_saved(&mut self) {
        let mut changes = self.store.subscribe();
        let mut retry = Retry::new(format!("writing {}", self.path.display()), Duration::from_secs(30));
        loop {
            match tokio::task::block_in_place(|| self.save()) {
                Ok(()) => {
                    retry.succeeded();
                    tokio::time::sleep(PAUSE).await;
                    let _ = changes.changed().await;
                }
                Err(error) => retry.failed(&error.to_string()).await,
            }
        }
    }

    fn save(&mut self) -> io::Result<()> {
        let reports = self.store.save();
        if reports == self.saved {
            return Ok(());
        }
        let stored = |(name, Saved { fields, expires }): (&Name, &Saved)| {
            let expires =
                expires.and_then(|at| Timestamp::now().checked_add(at.duration_since(Instant::now())).ok());
            (name.clone(), StoredReport { fields: fields.clone(), expires })
        };
        let stored = Stored { version: VERSION, plugins: reports.iter().map(stored).collect() };
        let draft = self.path.with_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(&stored)?)?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        self.saved = reports;
        Ok(())
    }
}

fn read(path: &Path) -> Result<BTreeMap<Name, StoredReport>, Fatal> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        other => other?,
    };
    match serde_json::from_slice(&bytes)? {
        Header { version: VERSION } => Ok(serde_json::from_slice::<Stored>(&bytes)?.plugins),
        Header { version } => {
            Err(format!("the file is of version {version}, and this reporter reads {VERSION}").into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::store;

    const VERSION_1: &str = r#"{"version":1,"plugins":{"p":{"fields":{"CustomNodeResource.Status.Resources":{"allocatable":{"a/b":"1"}},"NodeResourceTopology.Zones":[{"name":"z","type":"Node"}]}}}}"#;

    fn restored(text: &str) -> (tempfile::TempDir, Checkpoint) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE_NAME), text).unwrap();
        let checkpoint = Checkpoint::restore(dir.path(), store());
        (dir, checkpoint)
    }

    #[test]
    fn version_1_is_read_and_written_unchanged() {
        let (_dir, mut checkpoint) = restored(VERSION_1);
        fs::remove_file(&checkpoint.path).unwrap();
        checkpoint.saved.clear();
        checkpoint.save().unwrap();
        assert_eq!(fs::read_to_string(&checkpoint.path).unwrap(), VERSION_1);
    }

    #[test]
    fn a_push_keeps_its_expiry_time() {
        for (expires, count) in [("2001-01-01T00:00:00Z", 0), ("9001-01-01T00:00:00Z", 1)] {
            let (_dir, checkpoint) =
                restored(&VERSION_1.replace(r#"{"fields""#, &format!(r#"{{"expires":"{expires}","fields""#)));
            let reports = checkpoint.store.save();
            assert_eq!(reports.len(), count);
            assert!(reports.values().all(|report| report.expires.unwrap() <= Instant::now() + MAX_TTL));
        }
    }

    #[test]
    fn an_unusable_file_is_kept_aside() {
        for text in [&VERSION_1[..40], r#"{"version":2,"sources":[]}"#, ""] {
            let (dir, checkpoint) = restored(text);
            assert!(checkpoint.store.save().is_empty());
            assert_eq!(fs::read_to_string(dir.path().join("reports.unusable")).unwrap(), text);
        }
    }
}
