//! Everything that is served, as one snapshot that all readers share.

mod messages;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::block_in_place,
    time::{sleep, timeout},
};
use ullage_k8s::slo;
use ullage_mesh::Mesh;
use ullage_proto::informer::{CgroupLayout, Kind, Node, NodeSlo, PodMeta, Topology};

use crate::{
    health::{Health, Sourced},
    host::{CgroupArgs, Cgroups, Host},
    sources::Sources,
    zones,
};

/// Changes within this time make one view.
const BURST: Duration = Duration::from_millis(50);
/// Cgroups come and go with no event.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(crate) type Views = watch::Receiver<Arc<View>>;

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) node: Sourced<Option<Node>>,
    pub(crate) node_slo: Sourced<NodeSlo>,
    pub(crate) pods: Sourced<Vec<PodMeta>>,
    pub(crate) layout: Sourced<Option<CgroupLayout>>,
    pub(crate) topology: Sourced<Topology>,
    pub(crate) pod_resources: Health,
    pub(crate) kubelet_config: Health,
    /// `None` only in the first view, which is made before anything has been read.
    pub(crate) cgroups: Option<Cgroups>,
    /// For each kind, the number of the view in which it last changed. Zero until it has a value.
    revisions: [u64; KINDS.len()],
    number: u64,
}

const KINDS: [Kind; 4] = [Kind::NodeSloSpec, Kind::AllPods, Kind::NodeTopology, Kind::NodeMetadata];

impl View {
    pub(crate) fn empty() -> Self {
        let unread = || Health::new("");
        Self {
            node: Sourced::new(unread()),
            node_slo: Sourced::new(unread()),
            pods: Sourced::new(unread()),
            layout: Sourced::new(Health::of_kubelet("cgroups")),
            topology: Sourced::new(unread()),
            pod_resources: unread(),
            kubelet_config: unread(),
            cgroups: None,
            revisions: Default::default(),
            number: 0,
        }
    }

    pub(crate) fn revision(&self, kind: Kind) -> u64 {
        KINDS
            .into_iter()
            .zip(self.revisions)
            .find(|&(known, _)| known == kind)
            .map_or(0, |(_, revision)| revision)
    }

    /// Until then the topology would lack, for a moment, what the kubelet has handed out.
    pub(crate) fn is_topology_settled(&self) -> bool {
        [&self.topology.health, &self.pod_resources, &self.kubelet_config, &self.pods.health]
            .iter()
            .all(|part| part.is_settled())
    }

    /// Numbers this view, and the kinds that differ from those of the view before it.
    pub(crate) fn following(mut self, previous: &Self) -> Self {
        self.number = previous.number + 1;
        self.revisions = KINDS.map(|kind| {
            let (has_value, is_same) = self.compare(previous, kind);
            match previous.revision(kind) {
                0 if !has_value => 0,
                revision if revision > 0 && is_same => revision,
                _ => self.number,
            }
        });
        self
    }

    fn compare(&self, other: &Self, kind: Kind) -> (bool, bool) {
        match kind {
            Kind::NodeSloSpec => {
                (self.node_slo.health.is_synced(), self.node_slo.value == other.node_slo.value)
            }
            Kind::AllPods => (self.pods.health.is_synced(), self.pods.value == other.pods.value),
            Kind::NodeTopology => {
                // The wording of an error is no change to the machine.
                let settings = |view: &Self| {
                    let mut topology = view.topology.value.clone();
                    topology.kubelet.iter_mut().for_each(|kubelet| kubelet.configz_error.clear());
                    topology
                };
                (
                    self.topology.health.is_synced() && self.is_topology_settled(),
                    settings(self) == settings(other),
                )
            }
            Kind::NodeMetadata => {
                let [ours, theirs] = [self, other].map(|view| {
                    view.node.value.as_ref().map(|node| (&node.uid, &node.labels, &node.annotations))
                });
                (self.node.health.is_synced(), ours == theirs)
            }
            Kind::Unspecified => (false, true),
        }
    }
}

struct Viewer {
    host: Host,
    cgroup_args: CgroupArgs,
    sources: Sources,
    /// The last that could be used, and the same over the defaults. `None` if there is no NodeSLO.
    node_slo: Option<(slo::Settings, slo::Settings)>,
}

/// Keeps a view of `sources` up to date.
pub(crate) fn maintain(mesh: &Mesh, host: Host, cgroup_args: CgroupArgs, sources: Sources) -> Views {
    let mut viewer = Viewer { host, cgroup_args, sources, node_slo: None };
    let (sender, receiver) = watch::channel(Arc::new(viewer.view(&View::empty())));
    mesh.spawn(async move {
        loop {
            if timeout(MAX_AGE, viewer.sources.changed()).await.is_ok() {
                sleep(BURST).await;
            }
            let previous = sender.borrow().clone();
            sender.send_replace(Arc::new(block_in_place(|| viewer.view(&previous))));
        }
    });
    receiver
}

impl Viewer {
    fn view(&mut self, previous: &View) -> View {
        let node = self.sources.node.borrow_and_update().clone();
        let pods = self.sources.pods.borrow_and_update().clone();
        let machine = self.sources.machine.borrow_and_update().clone();
        let answers = self.sources.pod_resources.borrow_and_update().clone();
        let kubelet = self.sources.kubelet_config.borrow_and_update().clone();
        let slo_health = self.read_node_slo();

        let common: Vec<_> = pods.value.values().map(|pod| &pod.common).collect();
        let cgroups = self.host.cgroups(&self.cgroup_args, kubelet.value.as_ref(), &common);
        let mut layout = previous.layout.clone();
        // A root that only the kubelet's settings name is not missing before they are read.
        if kubelet.health.is_settled() || cgroups.describe().is_ok() {
            layout.value = layout.health.record(cgroups.describe());
        }
        if let Some(found) = layout.value.as_ref().filter(|_| layout.value != previous.layout.value) {
            tracing::info!(found.version, found.driver, found.pods_dir, "found the pods' cgroups");
        }
        let topology =
            zones::assemble(&machine.value, kubelet.value.as_ref(), answers.value.as_ref(), &common);
        let view = View {
            node: Sourced {
                value: node.value.values().next().map(|node| messages::node(node)),
                health: node.health,
            },
            node_slo: Sourced {
                value: messages::node_slo(self.node_slo.as_ref(), &cgroups),
                health: slo_health,
            },
            pods: Sourced { value: messages::pods(&pods.value, &cgroups), health: pods.health },
            layout,
            topology: Sourced { value: topology, health: machine.health },
            pod_resources: answers.health,
            kubelet_config: kubelet.health,
            cgroups: Some(cgroups),
            ..View::empty()
        };
        view.following(previous)
    }

    /// A spec that cannot be used leaves the last one standing: the defaults might undo what it says.
    fn read_node_slo(&mut self) -> Health {
        let Sourced { value, mut health } = self.sources.node_slo.borrow_and_update().clone();
        let merge = |written: &slo::Settings| (written.clone(), written.merged());
        match value.values().next().map(|observed| &observed.spec) {
            None => self.node_slo = None,
            Some(Ok(written)) if self.node_slo.as_ref().is_some_and(|(known, _)| known == written) => {}
            Some(Ok(written)) => self.node_slo = Some(merge(written)),
            Some(Err(error)) => {
                self.node_slo.get_or_insert_with(|| merge(&slo::Settings::default()));
                health.failed(&format!("the NodeSLO cannot be used: {error}"));
            }
        }
        health
    }
}
