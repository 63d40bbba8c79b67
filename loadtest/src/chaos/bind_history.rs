//! Watches every bind, so that an overcommit is caught even if it is soon undone.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use tokio::sync::watch;

use crate::generator::{CPUS_PER_NODE, UNIT_LABEL};

/// A late bind explains an overcommit for this long.
const LATE_BIND_WINDOW: Duration = Duration::from_secs(20);

struct Bound {
    unit: String,
    node: String,
    cpus: usize,
    /// When the bind was seen, if a leader that had been frozen sent it.
    late_bind_at: Option<Instant>,
}

/// The pods that are bound now, and every overcommit that the watch has shown.
#[derive(Default)]
pub(super) struct BindHistory {
    /// By name.
    bound: HashMap<String, Bound>,
    pub(super) frozen_terms: BTreeSet<u64>,
    /// Each node that was ever overcommitted, and whether a frozen leader's bind was on it every time.
    pub(super) overcommitted: BTreeMap<String, bool>,
    pub(super) binds: usize,
}

impl BindHistory {
    pub(super) fn bound_units(&self) -> BTreeSet<String> {
        self.bound.values().map(|pod| pod.unit.clone()).collect()
    }

    /// Returns `None` unless the pod is newly bound.
    fn record_bind(&mut self, pod: &Pod) -> Option<()> {
        if self.bound.contains_key(&pod.name_any()) {
            return None;
        }
        let spec = pod.spec.as_ref()?;
        let cpus =
            spec.containers.first()?.resources.as_ref()?.requests.as_ref()?.get("cpu")?.0.parse().ok()?;
        let is_late = self.frozen_terms.contains(&pod.annotations().get("ullage.dev/term")?.parse().ok()?);
        let unit = pod.labels().get(UNIT_LABEL)?.clone();
        let node = spec.node_name.clone()?;
        self.bound
            .insert(pod.name_any(), Bound { unit, node, cpus, late_bind_at: is_late.then(Instant::now) });
        self.binds += 1;
        Some(())
    }

    fn check(&mut self) {
        let mut nodes = BTreeMap::<_, (usize, bool)>::new();
        for pod in self.bound.values() {
            let (cpus, has_late) = nodes.entry(&pod.node).or_default();
            *cpus += pod.cpus;
            *has_late |= pod.late_bind_at.is_some_and(|at| at.elapsed() < LATE_BIND_WINDOW);
        }
        for (node, (_, has_late)) in nodes.into_iter().filter(|(_, (cpus, _))| *cpus > CPUS_PER_NODE) {
            *self.overcommitted.entry(node.clone()).or_insert(true) &= has_late;
        }
    }
}

pub(super) async fn observe(client: Client, history: watch::Sender<BindHistory>) {
    let mut events =
        watcher(Api::<Pod>::default_namespaced(client), Default::default()).default_backoff().boxed();
    let mut listed = BTreeSet::new();
    while let Some(event) = events.next().await {
        // The watcher tries again, and lists again where it must.
        let Ok(event) = event else { continue };
        history.send_modify(|history| match event {
            watcher::Event::Apply(pod) => {
                if history.record_bind(&pod).is_some() {
                    history.check();
                }
            }
            watcher::Event::Delete(pod) => _ = history.bound.remove(&pod.name_any()),
            watcher::Event::Init => listed.clear(),
            watcher::Event::InitApply(pod) => {
                history.record_bind(&pod);
                listed.insert(pod.name_any());
            }
            watcher::Event::InitDone => {
                history.bound.retain(|name, _| listed.contains(name));
                history.check();
            }
        });
    }
}
