//! Finds plugins' sockets, and keeps one task for each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio_util::task::AbortOnDropHandle;
use ullage_mesh::Mesh;

use crate::{board::Board, plugin};

const RESCAN: Duration = Duration::from_millis(500);
const MAX_DEPTH: usize = 4;
const MAX_SOCKETS: usize = 64;

/// A socket made again under the same name is another plugin.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Socket {
    path: PathBuf,
    inode: u64,
    created: Option<SystemTime>,
}

pub(crate) async fn run(mesh: Mesh, dir: PathBuf, board: Board) {
    let mut tasks = BTreeMap::new();
    let mut was_crowded = false;
    loop {
        let mut found = BTreeSet::new();
        scan(&dir, MAX_DEPTH, &mut found);
        tasks.retain(|socket, _| found.contains(socket));
        let is_crowded = found.len() > MAX_SOCKETS;
        if is_crowded && !was_crowded {
            tracing::warn!("{} has more than {MAX_SOCKETS} sockets; the rest are ignored", dir.display());
        }
        was_crowded = is_crowded;
        for socket in found {
            if tasks.len() < MAX_SOCKETS && !tasks.contains_key(&socket) {
                let task = tokio::spawn(plugin::follow(mesh.clone(), socket.path.clone(), board.clone()));
                tasks.insert(socket, AbortOnDropHandle::new(task));
            }
        }
        board.expire();
        tokio::time::sleep(RESCAN).await;
    }
}

/// A directory that cannot be read has no plugins.
fn scan(dir: &Path, depth: usize, found: &mut BTreeSet<Socket>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        match entry.metadata() {
            Ok(file) if !is_hidden && file.is_dir() && depth > 0 => scan(&entry.path(), depth - 1, found),
            Ok(file) if !is_hidden && file.file_type().is_socket() => {
                found.insert(Socket { path: entry.path(), inode: file.ino(), created: file.modified().ok() });
            }
            _ => {}
        }
    }
}
