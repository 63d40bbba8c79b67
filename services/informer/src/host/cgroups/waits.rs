//! Reads how long a pod waits for CPU and memory.

use std::{fs, time::Duration};

use super::{
    Cgroups,
    file::OpenFile,
    threads::{Threads, Times},
};
use crate::host::{millis_per_second, number_after};

/// A shorter wait is not worth checking against the pod's own limit.
const SHORT_WAIT_MILLIS: i64 = 5;
/// The threads that are read stand for at most this many times as many. They may be the nearly idle ones, whose waits are
/// long for what they run.
const MAX_SCALE: f64 = 16.0;

/// Reads one pod repeatedly. Call it for each sample or not at all, since it gives the change since the last call.
#[derive(Default)]
pub(crate) struct WaitReader {
    cpu: Pressure,
    memory: Pressure,
    threads: Threads,
    /// In how many periods the pod and its containers had been throttled when that was last read.
    throttled: i64,
}

/// One file of pressure stall information, with its last total.
#[derive(Default)]
struct Pressure(OpenFile, Option<Duration>);

impl WaitReader {
    /// The milliseconds a second that the threads in `dir` waited for CPU and for memory, while they used `millicpu`.
    /// `limited` has those of its cgroups that may have a CPU limit.
    pub(crate) fn read<'a>(
        &mut self,
        cgroups: &Cgroups,
        dir: &str,
        limited: impl Iterator<Item = &'a String>,
        millicpu: i64,
        elapsed: Duration,
    ) -> [Option<i64>; 2] {
        let pressure = |reader: &mut Pressure, file| {
            let millis = reader.read(|| cgroups.cpu_dir(dir).join(file), elapsed)?;
            // Pressure is a mean over the CPUs that the pod runs on, which are at least as many as it keeps busy.
            Some(millis.saturating_mul(millicpu.max(1000)) / 1000)
        };
        let (mut cpu, mut memory) = (None, None);
        if cgroups.is_v2() {
            cpu = pressure(&mut self.cpu, "cpu.pressure");
            memory = pressure(&mut self.memory, "memory.pressure");
        }
        if self.cpu.1.is_none() {
            let list = if cgroups.is_v2() { "cgroup.threads" } else { "tasks" };
            cpu = self
                .threads
                .read(&cgroups.cpu_dir(dir), list)
                .map(|times| scaled_wait(times, millicpu, elapsed));
        }
        [cpu.filter(|&millis| millis < SHORT_WAIT_MILLIS || !self.was_throttled(cgroups, limited)), memory]
    }

    /// Both sources count the time that a pod is held by its own CPU limit, which is no other pod's doing.
    fn was_throttled<'a>(&mut self, cgroups: &Cgroups, dirs: impl Iterator<Item = &'a String>) -> bool {
        let periods = dirs.filter_map(|dir| {
            number_after(
                &fs::read_to_string(cgroups.bandwidth_dir(dir).join("cpu.stat")).ok()?,
                "nr_throttled",
            )
        });
        let total = periods.fold(0, i64::saturating_add);
        std::mem::replace(&mut self.throttled, total) != total
    }
}

/// The wait of all threads, if they are like those that were read.
fn scaled_wait(times: Times, millicpu: i64, elapsed: Duration) -> i64 {
    let [ran, waited] = [times.ran, times.waited].map(|nanos| nanos as f64 / 1e6 / elapsed.as_secs_f64());
    (waited * (millicpu as f64 / ran).clamp(1.0, MAX_SCALE)) as i64
}

impl Pressure {
    fn read(&mut self, path: impl Fn() -> std::path::PathBuf, elapsed: Duration) -> Option<i64> {
        let some =
            |text: &str| text.strip_prefix("some ")?.lines().next()?.split_once("total=")?.1.parse().ok();
        let total = self.0.parse(path, some).ok().map(Duration::from_micros);
        millis_per_second(std::mem::replace(&mut self.1, total)?, total?, elapsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::Tree;

    #[test]
    fn threads_that_hardly_ran_do_not_stand_for_a_busy_pod() {
        let wait = |ran, waited| scaled_wait(Times { ran, waited }, 2000, Duration::from_secs(1));
        assert_eq!([wait(500_000_000, 100_000_000), wait(50_000, 1_000_000), wait(0, 0)], [400, 16, 0]);
    }

    #[test]
    fn pressure_counts_unless_the_pods_own_limit_throttled_it() {
        let tree = Tree::new();
        tree.write_v2_cgroup("pod", 0, 0);
        let limited = ["pod/main".to_string()];
        let mut reader = WaitReader::default();
        let mut read = |millis: u64, throttled, millicpu| {
            for (file, micros) in [("cpu", millis * 1000), ("memory", millis * 100)] {
                let text = format!(
                    "some avg10=0.00 avg60=0.00 avg300=0.00 total={micros}\nfull avg10=0.00 total=0\n"
                );
                tree.write(&format!("sys/fs/cgroup/pod/{file}.pressure"), &text);
            }
            tree.write("sys/fs/cgroup/pod/main/cpu.stat", &format!("nr_throttled {throttled}\n"));
            reader.read(&tree.cgroups(), "pod", limited.iter(), millicpu, Duration::from_secs(2))
        };
        assert_eq!(read(1000, 0, 300), [None, None]);
        assert_eq!(read(1400, 0, 300), [Some(200), Some(20)]);
        assert_eq!(read(1800, 3, 300), [None, Some(20)]);
        assert_eq!(read(2200, 3, 4000), [Some(800), Some(80)]);
    }
}
