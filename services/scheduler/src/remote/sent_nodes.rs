//! The nodes and reports that a plugin has been sent, so that it is sent only what has changed.

use std::sync::Arc;

use ullage_model::{Change, Cluster, Node, NodeId, Report, Version};

#[derive(Default)]
pub(super) struct SentNodes {
    version: Option<Version>,
    /// By node id.
    slots: Vec<(Option<Arc<Node>>, Option<Report>)>,
}

impl SentNodes {
    /// Returns the changes to nodes and reports since the last call, and records them as sent.
    pub(super) fn take_changes(&mut self, cluster: &Cluster) -> Vec<Change> {
        self.slots.resize(self.slots.len().max(cluster.id_limit()), (None, None));
        let touched: Vec<NodeId> = match self.version.and_then(|version| cluster.touched_since(version)) {
            Some(touched) => touched.map(|(id, _)| id).collect(),
            None => (0..self.slots.len()).collect(),
        };
        self.version = Some(cluster.version());
        let (mut removed, mut set) = (Vec::new(), Vec::new());
        for id in touched {
            let (old_node, old_report) = &mut self.slots[id];
            let node = cluster.shared_node(id);
            if old_node.as_ref() != node {
                if let Some(old) = std::mem::replace(old_node, node.cloned())
                    && node.is_none_or(|node| node.name != old.name)
                {
                    removed.push(Change::NodeRemoved(old.name.clone()));
                }
                if let Some(node) = node {
                    set.push(Change::Node(node.clone()));
                }
            }
            let report = cluster.report(id);
            if old_report.as_ref() != report {
                if let Some(old) = std::mem::replace(old_report, report.cloned())
                    && report.is_none_or(|report| report.node != old.node)
                {
                    removed.push(Change::ReportRemoved(old.node));
                }
                if let Some(report) = report {
                    set.push(Change::Report(report.clone()));
                }
            }
        }
        // A name may have moved to another id, so removals go first.
        removed.extend(set);
        removed
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use ullage_model::Occupant;

    use super::*;

    fn objects(cluster: &Cluster) -> Vec<String> {
        let kept = cluster.snapshot().into_iter().filter(|change| !matches!(change, Change::Occupant(_)));
        let mut objects: Vec<_> = kept.map(|change| format!("{change:?}")).collect();
        objects.sort();
        objects
    }

    #[derive(Clone, Debug)]
    enum Step {
        Apply(Change),
        /// Rebuilds the cluster from its snapshot, rotated by this much, so that nodes get other ids.
        Relist(usize),
        Send,
    }

    fn step() -> impl Strategy<Value = Step> {
        let change = (0..4_u8, 0..6_u8, 0..3_i64).prop_map(|(kind, node, cpu)| {
            let name = node.to_string().into();
            let allocatable = [("cpu", cpu)].into();
            match kind {
                0 => Change::Node(Node { name, allocatable, ..Node::default() }.into()),
                1 => Change::NodeRemoved(name),
                2 => Change::Report(Report { node: name, allocatable, ..Report::default() }),
                _ => Change::ReportRemoved(name),
            }
        });
        prop_oneof![40 => change.prop_map(Step::Apply), 1 => (0..12_usize).prop_map(Step::Relist), 5 => Just(Step::Send)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 100,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_changes_make_a_copy_and_pods_cause_none(steps in vec(step(), 1..400)) {
            let mut cluster = Cluster::default();
            let mut copy = Cluster::default();
            let mut sent_nodes = SentNodes::default();
            for step in steps.into_iter().chain([Step::Send]) {
                match step {
                    Step::Apply(change) => _ = cluster.apply(change),
                    Step::Relist(rotation) => {
                        let mut snapshot = std::mem::take(&mut cluster).snapshot();
                        let middle = rotation % snapshot.len().max(1);
                        snapshot.rotate_left(middle);
                        for change in snapshot {
                            cluster.apply(change);
                        }
                    }
                    Step::Send => {
                        for change in sent_nodes.take_changes(&cluster) {
                            copy.apply(change);
                        }
                        prop_assert_eq!(objects(&copy), objects(&cluster));
                    }
                }
            }
            for uid in (0..100).map(|uid| uid.to_string().into()) {
                cluster.apply(Change::Occupant(Occupant { uid, node: "0".into(), ..Occupant::default() }));
            }
            prop_assert_eq!(sent_nodes.take_changes(&cluster), []);
        }
    }
}
