//! Reads a cgroup's CPU and memory usage.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    time::Duration,
};

use super::Cgroups;
use crate::host::{HostError, number_after};

/// Several times the longest `memory.stat`.
const MAX_FILE_BYTES: usize = 8 << 10;
/// `memory.stat` costs the kernel more than the other files together, so for an idle cgroup it is read only once in
/// this many readings.
const MAX_IDLE_READINGS: u8 = 10;

/// A cgroup's counters.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Counters {
    pub(crate) cpu_time: Duration,
    pub(crate) working_set_bytes: i64,
}

/// Reads one cgroup repeatedly. The files stay open, because opening one costs several times as much as reading it.
#[derive(Default)]
pub(crate) struct CgroupReader {
    cpu: OpenFile,
    used: OpenFile,
    stat: OpenFile,
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    cpu_time: Duration,
    used: i64,
    inactive: i64,
    /// How many readings have had this `inactive`.
    uses: u8,
}

#[derive(Default)]
struct OpenFile(Option<File>);

impl CgroupReader {
    /// `None` if the cgroup is gone. A cgroup that lacks a controller is an error.
    pub(crate) fn read(&mut self, cgroups: &Cgroups, dir: &str) -> Result<Option<Counters>, String> {
        match self.take_reading(cgroups, dir) {
            Ok(reading @ Reading { cpu_time, used, inactive, .. }) => {
                self.last = Some(reading);
                Ok(Some(Counters { cpu_time, working_set_bytes: (used - inactive).max(0) }))
            }
            Err(_) if !cgroups.exists(dir) => Ok(None),
            Err(HostError::Unreadable(path, error)) => {
                Err(format!("cannot read {} (is accounting on?): {error}", path.display()))
            }
            Err(error) => Err(error.to_string()),
        }
    }

    fn take_reading(&mut self, cgroups: &Cgroups, dir: &str) -> Result<Reading, HostError> {
        let cpu = |file| move || cgroups.cpu_dir(dir).join(file);
        let memory = |file| move || cgroups.memory_dir(dir).join(file);
        let (cpu_time, used, inactive_key) = if cgroups.is_v2() {
            let micros = self.cpu.number(cpu("cpu.stat"), Some("usage_usec"))?.unsigned_abs();
            (Duration::from_micros(micros), "memory.current", "inactive_file")
        } else {
            let nanos = self.cpu.number(cpu("cpuacct.usage"), None)?.unsigned_abs();
            (Duration::from_nanos(nanos), "memory.usage_in_bytes", "total_inactive_file")
        };
        let used = self.used.number(memory(used), None)?;
        Ok(match self.last {
            Some(last) if (last.cpu_time, last.used) == (cpu_time, used) && last.uses < MAX_IDLE_READINGS => {
                Reading { uses: last.uses + 1, ..last }
            }
            _ => {
                let inactive = self.stat.number(memory("memory.stat"), Some(inactive_key))?;
                Reading { cpu_time, used, inactive, uses: 1 }
            }
        })
    }
}

impl OpenFile {
    /// The number after `key`, or without a key the whole file as a number. A negative number is malformed.
    fn number(&mut self, path: impl Fn() -> PathBuf, key: Option<&str>) -> Result<i64, HostError> {
        let mut buffer = [0; MAX_FILE_BYTES];
        let length = self.read(&path, &mut buffer).map_err(|error| HostError::Unreadable(path(), error))?;
        let number = str::from_utf8(&buffer[..length]).ok().and_then(|text| match key {
            Some(key) => number_after(text, key),
            None => text.trim().parse().ok().filter(|&number| number >= 0),
        });
        number.ok_or_else(|| HostError::Malformed(path()))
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
