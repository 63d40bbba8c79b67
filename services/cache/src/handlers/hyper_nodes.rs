//! The handler of Volcano's HyperNodes.

use tokio::time::Instant;
use ullage_k8s::HyperNode;
use ullage_model::{Change, Name, Node};

use super::Handler;
use crate::{objects::Objects, store::NeededBy, unit_change::UnitChange};

pub(crate) struct HyperNodes;

impl Handler for HyperNodes {
    type Object = HyperNode;
    const NAME: &'static str = "hypernodes";
    const NEEDED_BY: NeededBy = NeededBy::HardNetworkTopology;

    fn add(objects: &mut Objects, hyper_node: HyperNode, _: Instant) {
        set(objects, &hyper_node.name.clone(), Some(hyper_node));
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        set(objects, &name, None);
    }
}

fn set(Objects { cluster, store, unit_changes, .. }: &mut Objects, name: &Name, new: Option<HyperNode>) {
    let effects = store.hyper_nodes_mut().set(name, new, cluster);
    for name in &effects.nodes {
        let Some(node) = cluster.node_named(name) else { continue };
        let labels = store.hyper_nodes().labels_of(node);
        if labels != node.labels {
            let node = Node { labels, ..node.clone() };
            cluster.apply(Change::Node(node.into()));
        }
    }
    if effects.changes_keys {
        let groups = store.groups().filter(|(_, group)| group.terms.network_topologies().next().is_some());
        unit_changes.push(UnitChange::Units(groups.map(|((_, unit), _)| unit.clone()).collect()));
    }
}

/// Gives a node that has come or changed the labels for its HyperNodes.
pub(super) fn label_node(Objects { cluster, store, .. }: &mut Objects, node: &mut Node) {
    if !store.hyper_nodes().is_empty() {
        store.hyper_nodes_mut().set_node(node, cluster);
        node.labels = store.hyper_nodes().labels_of(node);
    }
}
