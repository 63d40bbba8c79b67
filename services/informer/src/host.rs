//! Reading the machine: `/proc` here, and `/sys` in the modules below.

mod cgroups;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod topology;

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

pub(crate) use self::cgroups::{CgroupArgs, CgroupReader, Cgroups, Counters, WaitReader};

/// The unit of `/proc/stat`, which the kernel fixes whatever its real tick is.
const USER_TICK: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum HostError {
    #[error("cannot read {0} (Ullage needs Linux; see --host-root)")]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("{0} is not in the kernel's format")]
    Malformed(PathBuf),
}

/// The machine under some root directory.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    root: PathBuf,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CpuTime {
    pub(crate) cpus: usize,
    /// Since boot, over all CPUs.
    pub(crate) busy: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub(crate) total_bytes: i64,
    /// All memory in use but inactive file pages, as for a pod.
    pub(crate) working_set_bytes: i64,
    /// The part of the working set that is clean page cache.
    pub(crate) active_cache_bytes: i64,
    pub(crate) free_bytes: Option<i64>,
}

impl Host {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Where the machine's file at this path, relative to `/`, is.
    fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    pub(crate) fn kubelet_dir(&self) -> PathBuf {
        self.root.join("var/lib/kubelet")
    }

    pub(crate) fn cpu_time(&self) -> Result<CpuTime, HostError> {
        parse_file(&self.root.join("proc/stat"), |text| {
            let ticks = text.lines().next()?.strip_prefix("cpu ")?.split_whitespace().map(|n| n.parse().ok());
            let ticks: Vec<u64> = ticks.collect::<Option<_>>()?;
            // Stolen time counts as busy, because no pod can use it. Guest time, which follows, is already part of
            // user time.
            let &[user, nice, system, _idle, _iowait, irq, softirq, steal, ..] = ticks.as_slice() else {
                return None;
            };
            let busy = [user, nice, system, irq, softirq, steal].into_iter().try_fold(0, u64::checked_add)?;
            Some(CpuTime {
                cpus: text.lines().skip(1).filter(|line| line.starts_with("cpu")).count(),
                busy: Duration::from_millis(busy.checked_mul(USER_TICK.as_millis() as u64)?),
            })
        })
    }

    pub(crate) fn memory(&self) -> Result<Memory, HostError> {
        parse_file(&self.root.join("proc/meminfo"), |text| {
            let get = |key| kibibytes(text, key);
            let spare = ["MemFree:", "Inactive(file):", "SReclaimable:"]
                .into_iter()
                .try_fold(0i64, |sum, key| sum.checked_add(get(key)?));
            // Some sandboxed kernels leave out the finer figures.
            let total_bytes = get("MemTotal:")?;
            let spare = spare.or_else(|| get("MemAvailable:"))?;
            let listed = self.free_in_per_cpu_lists();
            let [active, dirty] = ["Active(file):", "Dirty:"].map(|key| get(key).unwrap_or(0));
            Some(Memory {
                total_bytes,
                working_set_bytes: (total_bytes - spare).saturating_sub(listed).max(0),
                active_cache_bytes: (active - dirty).max(0),
                free_bytes: get("MemFree:").map(|free| free.saturating_add(listed)),
            })
        })
    }

    /// The kernel keeps freed pages in a list for each CPU, up to a gigabyte for many seconds, and `MemFree` leaves
    /// them out. Counted as used, an evicted pod's memory would get a second pod evicted. Zero without `zoneinfo`.
    fn free_in_per_cpu_lists(&self) -> i64 {
        let text = fs::read_to_string(self.path("proc/zoneinfo")).unwrap_or_default();
        let pages = text.lines().filter_map(|line| number_after(line, "count:")).fold(0, i64::saturating_add);
        pages.saturating_mul(rustix::param::page_size() as i64)
    }
}

/// How fast a counter of time grew, which for CPU time is millicores. `None` if it fell.
pub(crate) fn millis_per_second(before: Duration, after: Duration, elapsed: Duration) -> Option<i64> {
    i64::try_from((after.checked_sub(before)?.as_nanos() * 1000).checked_div(elapsed.as_nanos())?).ok()
}

fn parse_file<T>(path: &Path, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, HostError> {
    let text = fs::read_to_string(path).map_err(|error| HostError::Unreadable(path.into(), error))?;
    parse(text.trim()).ok_or_else(|| HostError::Malformed(path.into()))
}

/// The number after the word `key`, which is not negative.
fn number_after(text: &str, key: &str) -> Option<i64> {
    text.split_whitespace().skip_while(|&word| word != key).nth(1)?.parse().ok().filter(|&number| number >= 0)
}

/// As [`number_after`], from KiB into bytes.
fn kibibytes(text: &str, key: &str) -> Option<i64> {
    number_after(text, key)?.checked_mul(1024)
}
