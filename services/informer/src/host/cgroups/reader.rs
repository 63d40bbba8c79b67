//! Reads a cgroup's CPU and memory usage.

use std::time::Duration;

use super::{Cgroups, file::OpenFile};
use crate::host::{HostError, number_after};

/// `memory.stat` costs the kernel more than the other files together, so for an idle cgroup it is read only once in
/// this many readings.
const MAX_IDLE_READINGS: u8 = 10;

/// A cgroup's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    pub(crate) cpu_time: Duration,
    pub(crate) working_set_bytes: i64,
    pub(crate) active_file_bytes: i64,
    pub(crate) inactive_file_bytes: i64,
    /// The file pages that have yet to reach the disk.
    pub(crate) dirty_bytes: i64,
    /// All file pages that were ever read again after the kernel had dropped them.
    pub(crate) refault_bytes: i64,
}

/// Reads one cgroup repeatedly.
#[derive(Default)]
pub(crate) struct CgroupReader {
    cpu: OpenFile,
    used: OpenFile,
    stat: OpenFile,
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    counters: Counters,
    used: i64,
    /// How many readings have had this `memory.stat`.
    uses: u8,
}

impl CgroupReader {
    /// `None` if the cgroup is gone. A cgroup that lacks a controller is an error.
    pub(crate) fn read(&mut self, cgroups: &Cgroups, dir: &str) -> Result<Option<Counters>, String> {
        match self.take_reading(cgroups, dir) {
            Ok(reading) => Ok(Some(self.last.insert(reading).counters)),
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
        let whole = |text: &str| text.trim().parse().ok().filter(|&number: &i64| number >= 0);
        let (cpu_time, used) = if cgroups.is_v2() {
            let micros = self.cpu.parse(cpu("cpu.stat"), |text| number_after(text, "usage_usec"))?;
            (Duration::from_micros(micros.unsigned_abs()), "memory.current")
        } else {
            let nanos = self.cpu.parse(cpu("cpuacct.usage"), whole)?;
            (Duration::from_nanos(nanos.unsigned_abs()), "memory.usage_in_bytes")
        };
        let used = self.used.parse(memory(used), whole)?;
        if let Some(last) = self.last
            && (last.counters.cpu_time, last.used) == (cpu_time, used)
            && last.uses < MAX_IDLE_READINGS
        {
            return Ok(Reading { uses: last.uses + 1, ..last });
        }
        let stat = self.stat.parse(memory("memory.stat"), |text| parse_stat(text, cgroups.is_v2()))?;
        let working_set_bytes = (used - stat.inactive_file_bytes).max(0);
        Ok(Reading { counters: Counters { cpu_time, working_set_bytes, ..stat }, used, uses: 1 })
    }
}

/// The counters that are in `memory.stat`. Only the inactive file pages are in every kernel's.
fn parse_stat(text: &str, is_v2: bool) -> Option<Counters> {
    let mut counters = Counters::default();
    let mut inactive = None;
    let prefix = if is_v2 { "" } else { "total_" };
    for (key, number) in text.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' ')) {
        let number = || number.trim().parse().ok().filter(|&number: &i64| number >= 0);
        match key {
            "inactive_file" => inactive = number(),
            "active_file" => counters.active_file_bytes = number()?,
            "dirty" | "writeback" | "file_dirty" | "file_writeback" => {
                counters.dirty_bytes = counters.dirty_bytes.saturating_add(number()?);
            }
            "workingset_refault" | "workingset_refault_file" => {
                counters.refault_bytes = number()?.saturating_mul(rustix::param::page_size() as i64);
            }
            _ => {}
        }
    }
    Some(Counters { inactive_file_bytes: inactive?, ..counters })
}
