//! Builds a new snapshot whenever a source changes.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::block_in_place,
    time::{sleep, timeout},
};
use ullage_k8s::{Pod, slo};
use ullage_mesh::Mesh;

use super::{Snapshot, Snapshots, messages};
use crate::{
    health::{Health, WithHealth},
    host::{CgroupArgs, Cgroups, Host},
    sources::{PodResources, Sources},
    zones,
};

/// Changes within this time go into one snapshot.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// Cgroups are created and removed with no event. A new one must be found soon, so that it can be limited.
const MAX_AGE: Duration = Duration::from_secs(5);
const MAX_AGE_WHILE_AWAITING: Duration = Duration::from_secs(1);

struct SnapshotBuilder {
    host: Host,
    cgroup_args: CgroupArgs,
    sources: Sources,
    /// The last usable NodeSLO spec, and the same merged over the defaults. `None` if there is no NodeSLO.
    node_slo: Option<(slo::Settings, slo::Settings)>,
    /// Pods that have finished and that the kubelet still lists, even if they have been deleted since.
    finished: Vec<Pod>,
}

/// Keeps a snapshot of `sources` up to date.
pub(crate) fn maintain(mesh: &Mesh, host: Host, cgroup_args: CgroupArgs, sources: Sources) -> Snapshots {
    let mut builder = SnapshotBuilder { host, cgroup_args, sources, node_slo: None, finished: Vec::new() };
    let (sender, receiver) = watch::channel(Arc::new(builder.build(&Snapshot::empty())));
    mesh.spawn(async move {
        loop {
            let previous = sender.borrow().clone();
            let max_age = if previous.awaits_cgroups() { MAX_AGE_WHILE_AWAITING } else { MAX_AGE };
            if timeout(max_age, builder.sources.changed()).await.is_ok() {
                sleep(DEBOUNCE).await;
            }
            sender.send_replace(Arc::new(block_in_place(|| builder.build(&previous))));
        }
    });
    receiver
}

impl SnapshotBuilder {
    fn build(&mut self, previous: &Snapshot) -> Snapshot {
        let node = self.sources.node.borrow_and_update().clone();
        let pods = self.sources.pods.borrow_and_update().clone();
        let machine = self.sources.machine.borrow_and_update().clone();
        let pod_resources = self.sources.pod_resources.borrow_and_update().clone();
        let kubelet = self.sources.kubelet_config.borrow_and_update().clone();
        let slo_health = self.read_node_slo(previous);

        let common: Vec<_> = pods.value.values().map(|pod| &pod.common).collect();
        let cgroups = Cgroups::detect(&self.host, &self.cgroup_args, kubelet.value.as_ref(), &common);
        let mut layout = previous.layout.clone();
        // A root that only the kubelet's settings name is not missing before they are read.
        if kubelet.health.is_done_waiting() || cgroups.describe().is_ok() {
            layout.value = layout.health.record(cgroups.describe());
        }
        if let Some(found) = &layout.value
            && layout.value != previous.layout.value
        {
            tracing::info!(found.version, found.driver, found.pods_dir, "found the pods' cgroups");
        }
        if node.health.is_synced()
            && node.value.is_empty()
            && (previous.node.value.is_some() || !previous.node.health.is_synced())
        {
            tracing::warn!("no Node has this node's name; check --node-name, unless it has yet to register");
        }
        self.remember_finished(&common, pod_resources.value.as_ref());
        let known: Vec<_> = self.finished.iter().chain(common).collect();
        let topology =
            zones::assemble(&machine.value, kubelet.value.as_ref(), pod_resources.value.as_ref(), &known);
        let snapshot = Snapshot {
            node: WithHealth {
                value: node.value.values().next().map(|node| messages::node(node)),
                health: node.health,
            },
            node_slo: WithHealth {
                value: messages::node_slo(self.node_slo.as_ref(), &cgroups),
                health: slo_health,
            },
            pods: WithHealth { value: messages::pods(&pods.value, &cgroups), health: pods.health },
            layout,
            topology: WithHealth { value: topology, health: machine.health },
            pod_resources: pod_resources.health,
            kubelet_config: kubelet.health,
            cgroups: Some(cgroups),
            ..Snapshot::empty()
        };
        snapshot.numbered_after(previous)
    }

    fn remember_finished(&mut self, pods: &[&Pod], pod_resources: Option<&PodResources>) {
        let is_listed = |pod: &Pod| {
            let mut listed = pod_resources.iter().flat_map(|pod_resources| &pod_resources.pods);
            listed.any(|listed| listed.name == pod.name && listed.namespace == pod.namespace)
        };
        let is_name_reused =
            |old: &Pod| pods.iter().any(|pod| pod.name == old.name && pod.namespace == old.namespace);
        self.finished.retain(|pod| is_listed(pod) && !is_name_reused(pod));
        self.finished
            .extend(pods.iter().copied().filter(|pod| pod.phase.is_terminal() && is_listed(pod)).cloned());
    }

    /// A spec that cannot be used leaves the last usable one in force, because the defaults might contradict it.
    fn read_node_slo(&mut self, previous: &Snapshot) -> Health {
        let WithHealth { value, mut health } = self.sources.node_slo.borrow_and_update().clone();
        let merge = |written: &slo::Settings| (written.clone(), written.merged());
        match value.values().next().map(|observed| &observed.spec) {
            None => self.node_slo = None,
            Some(Ok(written)) if self.node_slo.as_ref().is_some_and(|(known, _)| known == written) => {}
            Some(Ok(written)) => self.node_slo = Some(merge(written)),
            Some(Err(error)) => {
                if !previous.node_slo.health.is_synced() {
                    health = Health::new("node_slo");
                }
                health.failed(&format!("the NodeSLO cannot be used: {error}"));
                if previous.node_slo.health.describe().error != health.describe().error {
                    tracing::warn!(error, "the NodeSLO cannot be used");
                }
            }
        }
        health
    }
}
