//! A cgroup's file that is read again and again.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
};

use crate::host::HostError;

/// Several times the longest `memory.stat`.
const MAX_FILE_BYTES: usize = 8 << 10;

/// The file stays open, because opening one costs several times as much as reading it.
#[derive(Default)]
pub(super) struct OpenFile(Option<File>);

impl OpenFile {
    /// What `parse` makes of the file's text.
    pub(super) fn parse<T>(
        &mut self,
        path: impl Fn() -> PathBuf,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, HostError> {
        let mut buffer = [0; MAX_FILE_BYTES];
        let length = self.read(&path, &mut buffer).map_err(|error| HostError::Unreadable(path(), error))?;
        str::from_utf8(&buffer[..length]).ok().and_then(parse).ok_or_else(|| HostError::Malformed(path()))
    }

    /// A file that has been removed is opened again, as another may have its name.
    fn read(&mut self, path: impl Fn() -> PathBuf, buffer: &mut [u8]) -> io::Result<usize> {
        let linked = self.0.as_ref().filter(|file| file.metadata().is_ok_and(|it| it.nlink() > 0));
        if let Some(Ok(length)) = linked.map(|file| file.read_at(buffer, 0)) {
            return Ok(length);
        }
        self.0.insert(File::open(path())?).read_at(buffer, 0)
    }
}
