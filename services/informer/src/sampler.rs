//! Samples the usage of the machine, its pods and its host applications once a second.

mod meters;

use std::time::{Duration, SystemTime};

use serde_json::Value;
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{Instant, MissedTickBehavior},
};
use ullage_mesh::{Mesh, Span, causes};
use ullage_model::{
    Name, Quantity, id_list,
    resources::{CPU, MEMORY},
};
use ullage_proto::informer::{Amounts, Load, Node, WatchUsageResponse};

use self::meters::{Measured, Meters};
use crate::{
    health::Health,
    host::{Host, HostError, millis_per_second},
    load::LoadTracker,
    snapshot::{Snapshot, Snapshots},
};

const PERIOD: Duration = Duration::from_secs(1);
const RESERVATION: &str = "node.koordinator.sh/reservation";

/// The latest sample, and how sampling is going.
#[derive(Clone)]
pub(crate) struct Usage {
    pub(crate) samples: watch::Sender<Option<WatchUsageResponse>>,
    pub(crate) health: watch::Receiver<Health>,
    pub(crate) load: watch::Receiver<Option<Load>>,
}

struct Sampler {
    node_name: Name,
    host: Host,
    /// When the last sample was taken, and the machine's CPU time by then.
    previous: Option<(Instant, Duration)>,
    meters: Meters,
}

pub(crate) fn start(
    mesh: &Mesh,
    node_name: Name,
    host: Host,
    mut snapshots: Snapshots,
    load_interval: Duration,
) -> Usage {
    let samples = watch::Sender::new(None);
    let publish = samples.clone();
    let (publish_health, health) = watch::channel(Health::new("usage"));
    let (publish_load, load) = watch::channel(None);
    let mut tracker = LoadTracker::new(load_interval);
    let mut sampler = Sampler { node_name, host, previous: None, meters: Meters::default() };
    mesh.spawn(async move {
        let _ = snapshots
            .wait_for(|snapshot| {
                [&snapshot.node.health, &snapshot.pods.health, &snapshot.node_slo.health]
                    .iter()
                    .all(|it| it.is_done_waiting())
            })
            .await;
        let mut ticks = tokio::time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let span = Span::root("informer.sample");
            let _entered = span.enter();
            let snapshot = snapshots.borrow().clone();
            let Some(outcome) = block_in_place(|| sampler.sample(&snapshot, Instant::now())).transpose()
            else {
                continue;
            };
            let outcome = outcome.map_err(|error| causes(&error));
            publish_load
                .send_replace(outcome.as_ref().ok().and_then(|it| tracker.update(it, Instant::now())));
            publish_health.send_modify(|health| {
                // After a failure the old sample is cleared, so that a new subscriber does not take it for a current
                // one.
                let sample = health.record(outcome);
                publish.send_replace(
                    sample.map(|sample| WatchUsageResponse { traceparent: span.traceparent(), ..sample }),
                );
            });
        }
    });
    Usage { samples, health, load }
}

impl Sampler {
    /// `None` the first time, when there is no earlier reading to measure CPU against.
    fn sample(&mut self, snapshot: &Snapshot, now: Instant) -> Result<Option<WatchUsageResponse>, HostError> {
        let previous = self.previous.take();
        let cpu = self.host.cpu_time()?;
        let memory = self.host.memory()?;
        let elapsed = previous.map(|(at, _)| now.duration_since(at));
        let Measured { pods, host_applications, active_file_bytes } = self.meters.measure(snapshot, elapsed);
        // The cache of pods that have gone stays active until memory runs short.
        let unowned_cache = (memory.active_cache_bytes - active_file_bytes).max(0);
        let memory_bytes = (memory.working_set_bytes - unowned_cache).max(0);

        let node = snapshot.node.value.as_ref();
        let stated_or = |stated: Option<&std::collections::BTreeMap<String, i64>>, fallback: Amounts| {
            let get = |resource| stated?.get(resource).copied();
            Amounts {
                millicpu: get(CPU).unwrap_or(fallback.millicpu),
                memory_bytes: get(MEMORY).unwrap_or(fallback.memory_bytes),
            }
        };
        let machine = Amounts { millicpu: cpu.cpus as i64 * 1000, memory_bytes: memory.total_bytes };
        let capacity = stated_or(node.map(|node| &node.capacity), machine);
        let millicpu =
            previous.and_then(|(at, busy)| millis_per_second(busy, cpu.busy, now.duration_since(at)));
        self.previous = Some((now, cpu.busy));
        Ok(millicpu.map(|millicpu| WatchUsageResponse {
            node: self.node_name.to_string(),
            time: Some(SystemTime::now().into()),
            capacity: Some(capacity),
            allocatable: Some(stated_or(node.map(|node| &node.allocatable), capacity)),
            used: Some(Amounts { millicpu, memory_bytes }),
            free_memory_bytes: memory.free_bytes,
            pods,
            host_applications,
            pods_source: Some(snapshot.pods.health.describe()),
            cgroups: snapshot.layout.value.clone(),
            thresholds: snapshot.node_slo.value.written.as_ref().and_then(|spec| spec.thresholds.clone()),
            node_slo_source: Some(snapshot.node_slo.health.describe()),
            reservation: Some(node.and_then(reservation).unwrap_or_default()),
            traceparent: String::new(),
        }))
    }
}

/// The resources in Koordinator's reservation annotation. A list of CPUs overrides an amount of CPU.
fn reservation(node: &Node) -> Option<Amounts> {
    let stated: Value = serde_json::from_str(node.annotations.get(RESERVATION)?).ok()?;
    let amount = |name| {
        let value = &stated["resources"][name];
        let quantity: Quantity =
            value.as_str().map_or_else(|| value.to_string(), String::from).parse().ok()?;
        quantity.amount_of(name).ok()
    };
    let listed = stated["reservedCPUs"].as_str().and_then(id_list).filter(|ids| !ids.is_empty());
    let millicpu = listed.map(|ids| ids.len() as i64 * 1000).or_else(|| amount(CPU));
    Some(Amounts { millicpu: millicpu.unwrap_or(0), memory_bytes: amount(MEMORY).unwrap_or(0) })
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{HostApplication, PodMeta};

    use super::*;
    use crate::host::tests::Tree;

    fn amounts(millicpu: i64, memory_bytes: i64) -> Option<Amounts> {
        Some(Amounts { millicpu, memory_bytes })
    }

    fn sampler(tree: &Tree) -> Sampler {
        Sampler { node_name: "n".into(), host: tree.host(), previous: None, meters: Meters::default() }
    }

    #[test]
    fn a_sample_is_the_difference_between_two_readings() {
        let tree = Tree::new();
        let start = Instant::now();
        let mut snapshot = Snapshot::empty();
        for (dir, cpu_micros) in [("steady", 1_000_000), ("restarted", 9_000_000), ("application", 0)] {
            tree.write_v2_cgroup(dir, cpu_micros, 10);
        }
        let pod = |dir: &str, phase: &str| PodMeta {
            cgroup_dir: dir.into(),
            phase: phase.into(),
            ..PodMeta::default()
        };
        snapshot.pods.value = ["steady", "new", "restarted", ""].map(|dir| pod(dir, "Running")).into();
        snapshot.pods.value.push(pod("steady", "Succeeded"));
        snapshot.node_slo.value.host_applications =
            vec![HostApplication { cgroup_dir: "application".into(), ..Default::default() }];
        snapshot.cgroups = Some(tree.cgroups());
        let mut sampler = sampler(&tree);
        assert_eq!(sampler.sample(&snapshot, start).unwrap(), None);

        tree.set_user_ticks(300);
        for (dir, cpu_micros) in
            [("steady", 1_400_000), ("new", 5), ("restarted", 5), ("application", 100_000), ("", 7)]
        {
            tree.write_v2_cgroup(dir, cpu_micros, 20);
        }
        let sample = sampler.sample(&snapshot, start + Duration::from_secs(2)).unwrap().unwrap();
        assert_eq!(sample.used, amounts(1500, 3 << 20));
        assert_eq!((sample.capacity, sample.allocatable), (amounts(4000, 8 << 20), amounts(4000, 8 << 20)));
        assert_eq!(
            sample.pods.iter().map(|pod| pod.used).collect::<Vec<_>>(),
            [amounts(200, 20), None, None, None]
        );
        assert_eq!(sample.host_applications[0].used, amounts(50, 20));
    }

    #[test]
    fn clean_cache_that_no_living_pod_owns_is_free() {
        let tree = Tree::new();
        tree.write(
            "proc/meminfo",
            "MemTotal: 1000 kB\nMemFree: 50 kB\nInactive(file): 0 kB\nSReclaimable: 0 kB\nActive(file): 900 kB\nDirty: 10 kB\n",
        );
        tree.write_v2_cgroup("pod", 0, 120 << 10);
        tree.write(
            "sys/fs/cgroup/pod/memory.stat",
            "inactive_file 100\nactive_file 102400\nfile_dirty 1024\n",
        );
        let mut snapshot = Snapshot::empty();
        snapshot.pods.value = vec![PodMeta { cgroup_dir: "pod".into(), ..PodMeta::default() }];
        snapshot.cgroups = Some(tree.cgroups());
        let (mut sampler, start) = (sampler(&tree), Instant::now());
        sampler.sample(&snapshot, start).unwrap();
        let sample = sampler.sample(&snapshot, start + PERIOD).unwrap().unwrap();
        assert_eq!((sample.used, sample.free_memory_bytes), (amounts(0, 160 << 10), Some(50 << 10)));
        assert_eq!(
            (sample.pods[0].used, sample.pods[0].active_cache_bytes),
            (amounts(0, 120 << 10), 99 << 10)
        );
    }

    #[test]
    fn a_reservation_is_read_as_koordinator_writes_it() {
        for (text, want) in [
            (r#"{"resources": {"cpu": 10, "memory": "20G"}}"#, amounts(10_000, 20_000_000_000)),
            (r#"{"resources": {"cpu": "10"}, "reservedCPUs": "0-2"}"#, amounts(3000, 0)),
            ("{", None),
        ] {
            let annotations = [(RESERVATION.into(), text.into())].into();
            assert_eq!(reservation(&Node { annotations, ..Node::default() }), want);
        }
    }

    #[test]
    fn the_node_states_the_capacity_where_it_can() {
        let tree = Tree::new();
        let start = Instant::now();
        let mut snapshot = Snapshot::empty();
        let [capacity, allocatable] = [3000, 2500].map(|millicpu| [(CPU.into(), millicpu)].into());
        snapshot.node.value = Some(Node { capacity, allocatable, ..Node::default() });
        let mut sampler = sampler(&tree);
        sampler.sample(&snapshot, start).unwrap();
        let sample = sampler.sample(&snapshot, start + PERIOD).unwrap().unwrap();
        assert_eq!((sample.capacity, sample.allocatable), (amounts(3000, 8 << 20), amounts(2500, 8 << 20)));
    }
}
