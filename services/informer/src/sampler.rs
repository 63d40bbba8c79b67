//! One pass a second over the machine and its pods.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior},
};
use ullage_k8s::{Node, Pod};
use ullage_mesh::{Pending, Span, causes};
use ullage_model::{
    Name, Resources,
    resources::{CPU, MEMORY},
};
use ullage_proto::informer::{Amounts, PodUsage, WatchUsageResponse};

use crate::{
    host::{Host, HostError},
    service::pod_meta,
    sources::Sources,
};

const PERIOD: Duration = Duration::from_secs(1);

/// The CPU counters of one pass.
struct Pass {
    at: Instant,
    machine: Duration,
    /// By UID.
    pods: HashMap<Name, Duration>,
}

pub(crate) struct Sampler {
    node_name: Name,
    host: Host,
    previous: Option<Pass>,
    has_warned_of_cgroups: bool,
}

impl Sampler {
    pub(crate) fn new(node_name: Name, host: Host) -> Self {
        Self { node_name, host, previous: None, has_warned_of_cgroups: false }
    }

    pub(crate) async fn run(
        mut self,
        mut sources: Sources,
        usage: watch::Sender<Option<WatchUsageResponse>>,
        unsampled: Pending,
    ) {
        // Without the pod list, room promised to pods that have not started would look idle.
        let _ = sources.node.wait_for(|node| node.health.synced).await;
        let _ = sources.pods.wait_for(|pods| pods.health.synced).await;
        let (mut unsampled, mut is_failing) = (Some(unsampled), false);
        let mut ticks = tokio::time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let span = Span::root("informer.sample");
            let _entered = span.enter();
            let node = sources.node.borrow().objects.values().next().cloned();
            let pods: Vec<_> = sources.pods.borrow().objects.values().cloned().collect();
            match tokio::task::block_in_place(|| self.sample(node.as_deref(), &pods, Instant::now())) {
                Ok(None) => {}
                Ok(Some(sample)) => {
                    usage
                        .send_replace(Some(WatchUsageResponse { traceparent: span.traceparent(), ..sample }));
                    sources.usage.send_modify(|health| {
                        health.synced = true;
                        health.succeeded();
                    });
                    drop(unsampled.take());
                    is_failing = false;
                }
                Err(error) => {
                    let error = causes(&error);
                    // An old sample must not greet a new subscriber as if it were current.
                    usage.send_replace(None);
                    sources.usage.send_modify(|health| health.failed(&error));
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(error, "cannot sample usage");
                    }
                }
            }
        }
    }

    /// `None` on the first pass, which has nothing to measure CPU against.
    fn sample(
        &mut self,
        node: Option<&Node>,
        pods: &[Arc<Pod>],
        now: Instant,
    ) -> Result<Option<WatchUsageResponse>, HostError> {
        let (cpu, memory) = (self.host.cpu_time()?, self.host.memory()?);
        let cgroups = self.host.cgroups();
        if let Err(tried) = &cgroups
            && !std::mem::replace(&mut self.has_warned_of_cgroups, true)
        {
            tracing::info!(tried, "found no kubelet cgroups, so pods count their requests");
        }
        let (cgroups, previous) = (cgroups.ok(), self.previous.take());
        let millicpu_since = |before: Duration, after: Duration| {
            let elapsed = now.duration_since(previous.as_ref()?.at);
            i64::try_from((after.checked_sub(before)?.as_nanos() * 1000).checked_div(elapsed.as_nanos())?)
                .ok()
        };

        let mut pass = Pass { at: now, machine: cpu.busy, pods: HashMap::default() };
        let mut measure = |pod: &Pod, dir: &str| {
            let counters = cgroups.as_ref().filter(|_| !dir.is_empty())?.counters(dir)?;
            pass.pods.insert(pod.uid.clone(), counters.cpu_time);
            let millicpu = millicpu_since(*previous.as_ref()?.pods.get(&pod.uid)?, counters.cpu_time)?;
            Some(Amounts { millicpu, memory_bytes: counters.working_set_bytes })
        };
        let pods = pods.iter().filter(|pod| !pod.phase.is_terminal()).map(|pod| {
            let meta = pod_meta(pod, cgroups.as_ref());
            PodUsage { used: measure(pod, &meta.cgroup_dir), pod: Some(meta) }
        });
        let pods = pods.collect();

        let machine = Amounts { millicpu: cpu.cpus as i64 * 1000, memory_bytes: memory.total_bytes };
        let capacity = stated_or(node.map(|node| &node.capacity), machine);
        let millicpu = previous.as_ref().and_then(|previous| millicpu_since(previous.machine, cpu.busy));
        self.previous = Some(pass);
        Ok(millicpu.map(|millicpu| WatchUsageResponse {
            node: self.node_name.to_string(),
            time: Some(SystemTime::now().into()),
            capacity: Some(capacity),
            allocatable: Some(stated_or(node.map(|node| &node.model.allocatable), capacity)),
            used: Some(Amounts { millicpu, memory_bytes: memory.used_bytes }),
            pods,
            traceparent: String::new(),
        }))
    }
}

fn stated_or(stated: Option<&Resources>, fallback: Amounts) -> Amounts {
    let get = |resource| stated?.get(resource);
    Amounts {
        millicpu: get(CPU).unwrap_or(fallback.millicpu),
        memory_bytes: get(MEMORY).unwrap_or(fallback.memory_bytes),
    }
}

#[cfg(test)]
mod tests {
    use ullage_k8s::Phase;

    use super::*;
    use crate::host::tests::Tree;

    fn amounts(millicpu: i64, memory_bytes: i64) -> Option<Amounts> {
        Some(Amounts { millicpu, memory_bytes })
    }

    #[test]
    fn a_sample_is_the_difference_between_two_passes() {
        let pod = |uid: &str, phase| Arc::new(Pod { uid: uid.into(), phase, ..Pod::default() });
        let running = ["steady", "new", "restarted", "unstarted"].map(|uid| pod(uid, Phase::Running));
        let pods = [&running[..], &[pod("done", Phase::Succeeded)]].concat();
        let (tree, start) = (Tree::new(), Instant::now());
        let mut sampler = Sampler::new("n".into(), tree.host());
        tree.write_v2_cgroup("kubepods/besteffort/podsteady", 1_000_000, 10);
        tree.write_v2_cgroup("kubepods/besteffort/podrestarted", 9_000_000, 10);
        assert_eq!(sampler.sample(None, &pods, start).unwrap(), None);

        tree.set_user_ticks(300);
        tree.write_v2_cgroup("kubepods/besteffort/podsteady", 1_400_000, 20);
        tree.write_v2_cgroup("kubepods/besteffort/podnew", 5, 10);
        tree.write_v2_cgroup("kubepods/besteffort/podrestarted", 5, 10);
        let sample = sampler.sample(None, &pods, start + Duration::from_secs(2)).unwrap().unwrap();
        assert_eq!(sample.used, amounts(1500, 3 << 20));
        assert_eq!((sample.capacity, sample.allocatable), (amounts(4000, 8 << 20), amounts(4000, 8 << 20)));
        assert_eq!(
            sample.pods.iter().map(|pod| pod.used).collect::<Vec<_>>(),
            [amounts(200, 20), None, None, None]
        );
    }

    #[test]
    fn the_node_states_the_capacity_where_it_can() {
        let model = ullage_model::Node { allocatable: [(CPU, 2500)].into(), ..Default::default() };
        let node = Node { uid: "u".into(), capacity: [(CPU, 3000)].into(), model };
        let (tree, start) = (Tree::new(), Instant::now());
        let mut sampler = Sampler::new("n".into(), tree.host());
        sampler.sample(Some(&node), &[], start).unwrap();
        let sample = sampler.sample(Some(&node), &[], start + PERIOD).unwrap().unwrap();
        assert_eq!((sample.capacity, sample.allocatable), (amounts(3000, 8 << 20), amounts(2500, 8 << 20)));
    }
}
