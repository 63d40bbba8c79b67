//! Which nodes and reports a plugin has been told of, so that it is sent only what has changed.

use std::sync::Arc;

use ullage_model::{Change, Cluster, Node, NodeId, Report, Version};

#[derive(Default)]
pub(super) struct SentNodes {
    version: Option<Version>,
    /// By node id.
    slots: Vec<(Option<Arc<Node>>, Option<Report>)>,
}

impl SentNodes {
    pub(super) fn take_changes(&mut self, cluster: &Cluster) -> Vec<Change> {
        self.slots.resize(self.slots.len().max(cluster.id_limit()), (None, None));
        let touched: Vec<NodeId> = match self.version.and_then(|version| cluster.touched_since(version)) {
            Some(touched) => touched.map(|(id, _)| id).collect(),
            None => (0..self.slots.len()).collect(),
        };
        self.version = Some(cluster.version());
        let (mut removed, mut set) = (Vec::new(), Vec::new());
        for id in touched {
            let ((old_node, old_report), node, report) =
                (&mut self.slots[id], cluster.shared_node(id), cluster.report(id));
            if old_node.as_ref() != node {
                let old = std::mem::replace(old_node, node.cloned());
                let gone = old.filter(|old| node.is_none_or(|node| node.name != old.name));
                removed.extend(gone.map(|old| Change::NodeRemoved(old.name.clone())));
                set.extend(node.cloned().map(Change::Node));
            }
            if old_report.as_ref() != report {
                let old = std::mem::replace(old_report, report.cloned());
                let gone = old.filter(|old| report.is_none_or(|report| report.node != old.node));
                removed.extend(gone.map(|old| Change::ReportRemoved(old.node)));
                set.extend(report.cloned().map(Change::Report));
            }
        }
        // A name may have moved to another id, so removals go first.
        removed.extend(set);
        removed
    }
}

#[cfg(test)]
mod tests {
    use ullage_model::Occupant;

    use super::*;

    fn objects(cluster: &Cluster) -> Vec<String> {
        let kept = cluster.snapshot().into_iter().filter(|change| !matches!(change, Change::Occupant(_)));
        let mut objects: Vec<_> = kept.map(|change| format!("{change:?}")).collect();
        objects.sort();
        objects
    }

    #[test]
    fn the_changes_make_a_copy_and_pods_cause_none() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut cluster, mut copy, mut sent_nodes) =
                (Cluster::default(), Cluster::default(), SentNodes::default());
            for step in 0..200 {
                let (name, allocatable) = (rng.u8(..6).to_string().into(), [("cpu", rng.i64(..3))].into());
                cluster.apply(match rng.u8(..4) {
                    0 => Change::Node(Node { name, allocatable, ..Node::default() }.into()),
                    1 => Change::NodeRemoved(name),
                    2 => Change::Report(Report { node: name, allocatable, ..Report::default() }),
                    _ => Change::ReportRemoved(name),
                });
                if step % 50 == 0 {
                    let mut snapshot = std::mem::take(&mut cluster).snapshot();
                    rng.shuffle(&mut snapshot);
                    snapshot.into_iter().for_each(|change| _ = cluster.apply(change));
                }
                if rng.u8(..8) == 0 {
                    sent_nodes.take_changes(&cluster).into_iter().for_each(|change| _ = copy.apply(change));
                    assert_eq!(objects(&copy), objects(&cluster), "seed {seed}");
                }
            }
            sent_nodes.take_changes(&cluster);
            for uid in (0..100).map(|uid| uid.to_string().into()) {
                cluster.apply(Change::Occupant(Occupant { uid, node: "0".into(), ..Occupant::default() }));
            }
            assert_eq!(sent_nodes.take_changes(&cluster), []);
        }
    }
}
