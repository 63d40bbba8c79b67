//! Watches every bind as it lands, so that an overcommit is caught even if it is soon undone.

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

use crate::fleet::{CPUS_PER_NODE, UNIT_LABEL};

/// A late bind explains an overcommit for this long.
const EXCUSE: Duration = Duration::from_secs(20);

struct Bound {
    unit: String,
    node: String,
    cpus: usize,
    /// When it landed, if it was bound by a leader that had been frozen.
    landed_late: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Testimony {
    /// By name.
    bound: HashMap<String, Bound>,
    pub(super) frozen_terms: BTreeSet<u64>,
    /// Each node that was ever over, and whether a frozen leader's bind was on it every time.
    pub(super) overcommitted: BTreeMap<String, bool>,
    pub(super) binds: usize,
}

impl Testimony {
    pub(super) fn bound_units(&self) -> BTreeSet<String> {
        self.bound.values().map(|pod| pod.unit.clone()).collect()
    }

    fn see(&mut self, pod: &Pod) -> Option<()> {
        let spec = pod.spec.as_ref().filter(|_| !self.bound.contains_key(&pod.name_any()))?;
        let cpus =
            spec.containers.first()?.resources.as_ref()?.requests.as_ref()?.get("cpu")?.0.parse().ok()?;
        let is_late = self.frozen_terms.contains(&pod.annotations().get("ullage.dev/term")?.parse().ok()?);
        let (unit, node) = (pod.labels().get(UNIT_LABEL)?.clone(), spec.node_name.clone()?);
        self.bound
            .insert(pod.name_any(), Bound { unit, node, cpus, landed_late: is_late.then(Instant::now) });
        self.binds += 1;
        Some(())
    }

    fn check(&mut self) {
        let mut nodes = BTreeMap::<_, (usize, bool)>::new();
        for pod in self.bound.values() {
            let (cpus, has_late) = nodes.entry(&pod.node).or_default();
            (*cpus, *has_late) =
                (*cpus + pod.cpus, *has_late || pod.landed_late.is_some_and(|at| at.elapsed() < EXCUSE));
        }
        for (node, (_, has_late)) in nodes.into_iter().filter(|(_, (cpus, _))| *cpus > CPUS_PER_NODE) {
            *self.overcommitted.entry(node.clone()).or_insert(true) &= has_late;
        }
    }
}

pub(super) async fn observe(client: Client, testimony: watch::Sender<Testimony>) {
    let mut events =
        watcher(Api::<Pod>::default_namespaced(client), Default::default()).default_backoff().boxed();
    let mut listed = BTreeSet::new();
    while let Some(event) = events.next().await {
        // The watcher tries again, and lists again where it must.
        let Ok(event) = event else { continue };
        testimony.send_modify(|testimony| match event {
            watcher::Event::Apply(pod) => testimony.see(&pod).into_iter().for_each(|()| testimony.check()),
            watcher::Event::Delete(pod) => _ = testimony.bound.remove(&pod.name_any()),
            watcher::Event::Init => listed.clear(),
            watcher::Event::InitApply(pod) => {
                testimony.see(&pod);
                listed.insert(pod.name_any());
            }
            watcher::Event::InitDone => {
                testimony.bound.retain(|name, _| listed.contains(name));
                testimony.check();
            }
        });
    }
}
