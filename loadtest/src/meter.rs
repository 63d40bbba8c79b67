//! What a run costs: the CPU and memory of processes, and the API server's own count of writes.

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::test_cluster::TestCluster;

const USER_TICK: Duration = Duration::from_millis(10);

/// The processes and all that they have started.
fn with_descendants(pids: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let parent_of = |pid: u32| Some((pid, stat(pid).ok()?.get(1)?.parse::<u32>().ok()?));
    let all = fs::read_dir("/proc").into_iter().flatten().flatten();
    let parents: Vec<_> =
        all.filter_map(|entry| parent_of(entry.file_name().to_str()?.parse().ok()?)).collect();
    let mut found = Vec::from_iter(pids);
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(parents.iter().filter(|(_, its)| *its == parent).map(|(pid, _)| pid));
        next += 1;
    }
    found
}

/// The fields after the name, which may itself have spaces.
fn stat(pid: u32) -> Result<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(text.rsplit(')').next().unwrap_or_default().split_whitespace().map(String::from).collect())
}

/// The processes' CPU time since they started, descendants included.
pub(crate) fn cpu_time(pids: impl IntoIterator<Item = u32>) -> Duration {
    let stats = with_descendants(pids).into_iter().filter_map(|pid| stat(pid).ok());
    let ticks =
        stats.flat_map(|fields| fields.into_iter().skip(11).take(4)).filter_map(|it| it.parse::<u32>().ok());
    USER_TICK * ticks.sum::<u32>()
}

/// Measures processes' CPU time from now on. It resolves nanoseconds, as an idle process uses less than a tick.
pub(crate) struct CpuTimer {
    pids: Vec<u32>,
    threads: BTreeMap<PathBuf, Duration>,
    in_ticks: Duration,
}

impl CpuTimer {
    pub(crate) fn start(pids: Vec<u32>) -> Result<Self> {
        let mut threads = BTreeMap::new();
        for pid in with_descendants(pids.clone()) {
            for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
                // The thread may have ended since it was listed.
                let Ok(text) = fs::read_to_string(thread.path().join("schedstat")) else { continue };
                let nanos = text.split(' ').next().unwrap_or_default().parse()?;
                threads.insert(thread.path(), Duration::from_nanos(nanos));
            }
        }
        ensure!(!threads.is_empty(), "cannot read /proc/PID/task/*/schedstat: Linux needs CONFIG_SCHED_INFO");
        Ok(Self { threads, in_ticks: cpu_time(pids.clone()), pids })
    }

    pub(crate) fn elapsed(&self) -> Result<Duration> {
        let now = Self::start(self.pids.clone())?;
        let mut total = Duration::ZERO;
        for (thread, time) in &now.threads {
            total += time.saturating_sub(self.threads.get(thread).copied().unwrap_or_default());
        }
        // Only the ticks count threads that have ended. A process's user and system time may each be one too high.
        let rounding = USER_TICK * 2 * self.pids.len() as u32;
        Ok(total.max(now.in_ticks.saturating_sub(self.in_ticks + rounding)))
    }
}

/// The figure after `key` in a file of `/proc/PID`.
pub(crate) fn mib(pid: u32, file: &str, key: &str) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let kib = text
        .split_whitespace()
        .skip_while(|&word| word != key)
        .nth(1)
        .with_context(|| format!("no {key}"))?;
    Ok(kib.parse::<f64>()? / 1024.0)
}

/// The sum of each one's own peak, descendants included.
pub(crate) fn peak_mib(pids: impl IntoIterator<Item = u32>) -> f64 {
    with_descendants(pids).into_iter().filter_map(|pid| mib(pid, "status", "VmHWM:").ok()).sum()
}

/// The API server's writes and CPU time since it started.
#[derive(Default)]
pub(crate) struct ApiCounts {
    /// By resource and subresource. Leases, and pods that are created or deleted, are left out.
    pub(crate) writes: BTreeMap<String, f64>,
    pub(crate) cpu_seconds: f64,
}

impl ApiCounts {
    pub(crate) async fn read(test_cluster: &TestCluster) -> Result<Self> {
        let mut counts = Self::default();
        for (series, value) in test_cluster
            .send("GET", "/metrics", &Value::Null)
            .await?
            .lines()
            .filter_map(|it| it.rsplit_once(' '))
        {
            let label = |name: &str| {
                series.split(&format!(",{name}=\"")).nth(1).and_then(|rest| rest.split('"').next())
            };
            if series == "process_cpu_seconds_total" {
                counts.cpu_seconds = value.parse()?;
            } else if series.starts_with("apiserver_request_total{")
                && matches!(label("verb"), Some("POST" | "PUT" | "PATCH" | "APPLY" | "DELETE"))
            {
                let kind = [label("resource"), label("subresource")].map(Option::unwrap_or_default).join("/");
                if !["leases/", "pods/", "/"].contains(&kind.as_str()) {
                    *counts.writes.entry(kind.trim_end_matches('/').into()).or_default() +=
                        value.parse::<f64>()?;
                }
            }
        }
        Ok(counts)
    }

    pub(crate) fn since(mut self, before: &Self) -> Self {
        for (kind, count) in &mut self.writes {
            *count -= before.writes.get(kind).unwrap_or(&0.0);
        }
        self.writes.retain(|_, count| *count > 0.0);
        Self { cpu_seconds: self.cpu_seconds - before.cpu_seconds, ..self }
    }
}

/// The median and the 99th percentile, in milliseconds.
pub(crate) fn percentiles(mut times: Vec<Duration>) -> Option<[f64; 2]> {
    times.sort_unstable();
    let last = times.len().checked_sub(1)?;
    Some([50, 99].map(|percent| times[(last * percent).div_ceil(100)].as_secs_f64() * 1000.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_round_up() {
        let of = |count| percentiles((1..=count).rev().map(Duration::from_millis).collect());
        assert_eq!(
            [of(0), of(1), of(10), of(101)],
            [None, Some([1.0, 1.0]), Some([6.0, 10.0]), Some([51.0, 100.0])]
        );
    }
}
