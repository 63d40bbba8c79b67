//! Measures each pod's and host application's cgroup, from one sample to the next.

use std::{cmp::Reverse, mem::take, time::Duration};

use foldhash::HashMap;
use ullage_model::resources::CPU;
use ullage_proto::informer::{Amounts, HostApplicationUsage, PodMeta, PodUsage, Topology};

use crate::{
    host::{CgroupReader, Cgroups, Counters, WaitReader, millis_per_second},
    snapshot::Snapshot,
};

/// This many cgroups have their three files kept open, which leaves enough of the usual 1,024 file descriptors for
/// sockets.
const MAX_OPEN_READERS: usize = 128;
/// Waits are measured for this many pods: the busiest that are not reclaimed. And for as many host applications.
const MAX_WAIT_READERS: usize = 32;

#[derive(Default)]
pub(super) struct Meters {
    /// By directory, with the counters of the last sample.
    cgroups: HashMap<String, (Counters, CgroupReader)>,
    /// By directory.
    waits: HashMap<String, WaitReader>,
}

#[derive(Default)]
pub(super) struct Measured {
    pub(super) pods: Vec<PodUsage>,
    pub(super) host_applications: Vec<HostApplicationUsage>,
    /// The active file pages of all of them.
    pub(super) active_file_bytes: i64,
}

impl Meters {
    /// `elapsed` is the time since the last call, if there was one.
    pub(super) fn measure(&mut self, snapshot: &Snapshot, elapsed: Option<Duration>) -> Measured {
        let mut previous = take(&mut self.cgroups);
        let mut measured = Measured::default();
        let mut measure = |dir: &str| {
            let Some(cgroups) = snapshot.cgroups.as_ref().filter(|_| !dir.is_empty()) else {
                return PodUsage::default();
            };
            // Two host applications may name one cgroup, so its counters stay for the second.
            let (before, reader) =
                previous.get_mut(dir).map(|(counters, reader)| (*counters, take(reader))).unzip();
            let mut reader = reader.unwrap_or_default();
            let now = match reader.read(cgroups, dir) {
                Ok(Some(counters)) => counters,
                other => return PodUsage { error: other.err().unwrap_or_default(), ..PodUsage::default() },
            };
            let kept = if self.cgroups.len() < MAX_OPEN_READERS { reader } else { CgroupReader::default() };
            if self.cgroups.insert(dir.into(), (now, kept)).is_none() {
                measured.active_file_bytes = measured.active_file_bytes.saturating_add(now.active_file_bytes);
            }
            before.zip(elapsed).and_then(|(before, elapsed)| usage(before, now, elapsed)).unwrap_or_default()
        };
        for pod in
            snapshot.pods.value.iter().filter(|pod| !matches!(pod.phase.as_str(), "Succeeded" | "Failed"))
        {
            let bare = PodMeta {
                labels: Default::default(),
                annotations: Default::default(),
                metadata_cut: false,
                ..pod.clone()
            };
            let exclusive_millicpu = exclusive_millicpu(&snapshot.topology.value, &pod.uid);
            measured.pods.push(PodUsage { pod: Some(bare), exclusive_millicpu, ..measure(&pod.cgroup_dir) });
        }
        for application in &snapshot.node_slo.value.host_applications {
            let PodUsage { used, error, .. } = measure(&application.cgroup_dir);
            measured.host_applications.push(HostApplicationUsage {
                application: Some(application.clone()),
                used,
                error,
                cpu_wait_millis: None,
            });
        }
        if let Some((cgroups, elapsed)) = snapshot.cgroups.as_ref().zip(elapsed) {
            self.add_waits(&mut measured, cgroups, elapsed);
        }
        measured
    }

    fn add_waits(&mut self, measured: &mut Measured, cgroups: &Cgroups, elapsed: Duration) {
        let mut previous = take(&mut self.waits);
        let mut read = |dir: &String, limited: &mut dyn Iterator<Item = &String>, millicpu| {
            let (dir, mut reader) =
                previous.remove_entry(dir).unwrap_or_else(|| (dir.clone(), WaitReader::default()));
            let waits = reader.read(cgroups, &dir, limited, millicpu, elapsed);
            self.waits.entry(dir).or_insert(reader);
            waits
        };
        let millicpu = |used: Option<Amounts>| used.map_or(0, |used| used.millicpu);
        let mut busiest = Vec::from_iter(measured.pods.iter_mut().filter(|it| millicpu(it.used) > 0));
        busiest.retain(|it| it.pod.as_ref().is_some_and(|pod| !pod.reclaimed));
        busiest.sort_by_key(|it| Reverse(millicpu(it.used)));
        for usage in busiest.into_iter().take(MAX_WAIT_READERS) {
            if let Some(pod) = &usage.pod {
                [usage.cpu_wait_millis, usage.memory_wait_millis] =
                    read(&pod.cgroup_dir, &mut limited_dirs(pod), millicpu(usage.used));
            }
        }
        for usage in
            measured.host_applications.iter_mut().filter(|it| millicpu(it.used) > 0).take(MAX_WAIT_READERS)
        {
            if let Some(application) = usage.application.as_ref().filter(|it| it.qos != "BE") {
                // It may have a limit of its own.
                let dir = &application.cgroup_dir;
                [usage.cpu_wait_millis, _] = read(dir, &mut std::iter::once(dir), millicpu(usage.used));
            }
        }
    }
}

/// Those of the pod's cgroups that have a CPU limit.
fn limited_dirs(pod: &PodMeta) -> impl Iterator<Item = &String> {
    let containers =
        pod.containers.iter().filter(|it| it.millicpu_limit.is_some() && !it.cgroup_dir.is_empty());
    containers.map(|it| &it.cgroup_dir).chain(pod.limits.get(CPU).map(|_| &pod.cgroup_dir))
}

/// `None` if the cgroup has been made again since `before`.
fn usage(before: Counters, now: Counters, elapsed: Duration) -> Option<PodUsage> {
    let millicpu = millis_per_second(before.cpu_time, now.cpu_time, elapsed)?;
    Some(PodUsage {
        used: Some(Amounts { millicpu, memory_bytes: now.working_set_bytes }),
        active_cache_bytes: (now.active_file_bytes - now.dirty_bytes).clamp(0, now.working_set_bytes),
        inactive_cache_bytes: now.inactive_file_bytes,
        refault_bytes: ((now.refault_bytes - before.refault_bytes).max(0) as f64 / elapsed.as_secs_f64())
            as i64,
        cpu_time_millis: i64::try_from(now.cpu_time.as_millis()).unwrap_or(i64::MAX),
        ..PodUsage::default()
    })
}

fn exclusive_millicpu(topology: &Topology, uid: &str) -> i64 {
    let allocations = topology.numa_nodes.iter().flat_map(|zone| &zone.allocations);
    allocations.filter(|it| it.uid == uid).map(|it| it.cpus.len() as i64 * 1000).sum()
}
