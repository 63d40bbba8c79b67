//! Finds plugins' sockets, by watch and by rescan, and keeps one task for each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tokio::{
    net::UnixStream,
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use ullage_mesh::Mesh;

use crate::{plugin, store::ReportStore};

/// A rescan finds what a watch misses: a machine may be out of inotify watches, and the directory may be replaced.
const RESCAN: Duration = Duration::from_secs(2);
/// Keeps a busy file in the directory from causing a scan for each write.
const MIN_PERIOD: Duration = Duration::from_millis(50);
const MAX_DEPTH: usize = 4;
const MAX_SOCKETS: usize = 64;

/// A socket that is created again under the same name belongs to another plugin.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Socket {
    path: PathBuf,
    inode: u64,
    created: Option<SystemTime>,
}

pub(crate) async fn run(mesh: Mesh, dir: PathBuf, store: ReportStore) {
    let mut tasks = BTreeMap::<Socket, AbortOnDropHandle<()>>::new();
    let changed = Arc::new(Notify::new());
    let mut was_over_limit = false;
    let mut watched = None;
    let mut _watcher = None;
    loop {
        let identity = fs::metadata(&dir).ok().map(|dir| (dir.ino(), dir.created().ok()));
        if identity.is_some() && identity != watched {
            let warn = |error: &_| tracing::warn!(%error, "cannot watch {}; it is rescanned every {RESCAN:?}", dir.display());
            watched = identity;
            _watcher = watch(&dir, changed.clone()).inspect_err(warn).ok();
        }
        let mut found = BTreeSet::new();
        scan(&dir, MAX_DEPTH, &mut found);
        // A plugin that keeps crashing under new names must not crowd out the others.
        if found.len() > MAX_SOCKETS {
            found = only_listening(found).await;
        }
        tasks.retain(|socket, _| found.contains(socket));
        // A task ends when its socket turns out to be another type of plugin's.
        let mut busy = tasks.values().filter(|task| !task.is_finished()).count();
        for socket in &found {
            if busy < MAX_SOCKETS && !tasks.contains_key(socket) {
                let task = tokio::spawn(plugin::follow(mesh.clone(), socket.path.clone(), store.clone()));
                tasks.insert(socket.clone(), AbortOnDropHandle::new(task));
                busy += 1;
            }
        }
        let is_over_limit = tasks.len() < found.len();
        if is_over_limit && !was_over_limit {
            tracing::warn!(
                "{} has more than {MAX_SOCKETS} live sockets; the rest are ignored",
                dir.display()
            );
        }
        was_over_limit = is_over_limit;
        sleep(MIN_PERIOD).await;
        let _ = timeout(RESCAN, changed.notified()).await;
    }
}

async fn only_listening(sockets: BTreeSet<Socket>) -> BTreeSet<Socket> {
    let mut listening = BTreeSet::new();
    for socket in sockets {
        if !UnixStream::connect(&socket.path)
            .await
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        {
            listening.insert(socket);
        }
    }
    listening
}

fn watch(dir: &Path, changed: Arc<Notify>) -> notify::Result<RecommendedWatcher> {
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        // Accesses are ignored, because a scan is itself an access.
        if !event.is_ok_and(|event| event.kind.is_access()) {
            changed.notify_one();
        }
    })?;
    watcher.watch(dir, RecursiveMode::Recursive)?;
    Ok(watcher)
}

/// A directory that cannot be read has no plugins.
fn scan(dir: &Path, depth: usize, found: &mut BTreeSet<Socket>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        // A link to a socket is followed, and one to a directory is not.
        let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
        match fs::metadata(entry.path()) {
            Ok(_) if !is_hidden && is_dir && depth > 0 => scan(&entry.path(), depth - 1, found),
            Ok(file) if !is_hidden && file.file_type().is_socket() => {
                found.insert(Socket { path: entry.path(), inode: file.ino(), created: file.modified().ok() });
            }
            _ => {}
        }
    }
}
