//! Binding an [`Addr`].

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tokio::net::{TcpListener, UnixListener, UnixStream};

use crate::{Addr, Error};

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removes the socket's file when dropped, unless another server has replaced the file.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, i64, i64),
}

impl Listener {
    /// Binds `addr`, and returns it with any port 0 filled in.
    pub(crate) async fn bind(addr: &Addr) -> Result<(Self, Addr), Error> {
        let bound = async {
            match addr {
                Addr::Tcp(authority) => {
                    let listener = TcpListener::bind(authority.as_str()).await?;
                    let bound = format!("{}:{}", authority.host(), listener.local_addr()?.port());
                    Ok((Self::Tcp(listener), bound.parse().map_err(io::Error::other)?))
                }
                Addr::Unix(path) => Ok((Self::bind_unix(path).await?, addr.clone())),
            }
        };
        bound.await.map_err(|error| Error::Listen(addr.clone(), error))
    }

    async fn bind_unix(path: &Path) -> io::Result<Self> {
        if let Some(dir) = path.parent() {
            fs::create_dir_all(dir)?;
        }
        // A killed server leaves its socket behind. A live server's socket, or any other file, is not ours.
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path).await.is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
        Ok(Self::Unix(listener, SocketFile { path: path.into(), identity: identity(path)? }))
    }
}

/// Tells a file from a later one at the same path. File systems reuse inode numbers at once, so this includes the
/// time.
fn identity(path: &Path) -> io::Result<(u64, i64, i64)> {
    fs::symlink_metadata(path).map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|identity| identity == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
