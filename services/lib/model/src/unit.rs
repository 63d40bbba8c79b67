//! Units of scheduling, what can be decided about one, and the check of a placement.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use crate::{Cluster, Misfit, Name, NodeId, Resources, Template};

/// What is placed in one decision: a lone pod, or the waiting pods of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    /// `pod/UID` or `group/NAMESPACE/NAME`.
    pub key: Name,
    /// The pods to place.
    pub members: Vec<Member>,
    /// How many members a placement must cover. At least 1.
    pub needed: usize,
    /// Label keys. Every node used must have all of them, with the same values.
    pub required_topology: Vec<Name>,
    /// Nodes that already hold members of the group.
    pub anchors: Vec<Name>,
}

/// One pod of a unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The pod's UID.
    pub uid: Name,
    /// What it needs.
    pub template: Arc<Template>,
}

/// A node for one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The pod's UID.
    pub uid: Name,
    /// The node's name.
    pub node: Name,
}

/// Why a unit cannot be placed now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The kind of reason.
    pub reason: WaitReason,
    /// The reason, for people.
    pub message: String,
    /// It may help if a node comes to fit one of the unit's templates.
    pub wake_on_room: bool,
    /// It may help if any node comes, goes or changes its labels.
    pub wake_on_topology: bool,
}

/// The kinds of reason to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// No node or domain fits.
    NoFit,
    /// Only reclaimed capacity is short.
    ReclaimedShortage,
    /// A unit plugin refused the unit, or none handles one of its constraints.
    Refused,
}

/// Why a placement cannot be committed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// It covers too few members.
    #[error("{placed} pods are placed and {needed} are needed")]
    TooFew {
        /// Members with a node.
        placed: usize,
        /// The unit's minimum.
        needed: usize,
    },
    /// It names a pod twice, or one outside the unit.
    #[error("pod {0} is placed twice or is not in the unit")]
    NotAMember(Name),
    /// A node cannot take its pod.
    #[error("pod {} does not fit node {}: {misfit}", placement.uid, placement.node)]
    DoesNotFit {
        /// The first pod that does not fit.
        placement: Placement,
        /// Why.
        misfit: Misfit,
    },
    /// It leaves the required topology domain.
    #[error("node {0} is outside the group's required topology domain")]
    OutsideDomain(Name),
}

impl Unit {
    /// Checks that `cluster` can take all of `placements` together.
    pub fn check(&self, placements: &[Placement], cluster: &Cluster) -> Result<(), Violation> {
        if placements.len() < self.needed {
            return Err(Violation::TooFew { placed: placements.len(), needed: self.needed });
        }
        let mut unplaced: HashMap<&Name, &Template> =
            self.members.iter().map(|member| (&member.uid, &*member.template)).collect();
        let mut taken: HashMap<NodeId, Resources> = HashMap::new();
        for placement in placements {
            let template = unplaced
                .remove(&placement.uid)
                .ok_or_else(|| Violation::NotAMember(placement.uid.clone()))?;
            let does_not_fit = |misfit| Violation::DoesNotFit { placement: placement.clone(), misfit };
            let id = cluster.id(&placement.node).ok_or_else(|| does_not_fit(Misfit::Absent))?;
            let taken = taken.entry(id).or_default();
            cluster.fit_beside(template, id, taken).map_err(does_not_fit)?;
            *taken = taken.plus(&template.requests);
        }
        self.check_topology(placements, cluster)
    }

    /// Checks only that `placements` and the anchors share one domain of the required topology.
    pub fn check_topology(&self, placements: &[Placement], cluster: &Cluster) -> Result<(), Violation> {
        if self.required_topology.is_empty() {
            return Ok(());
        }
        // An anchor whose Node is gone pins nothing: its pods are about to be collected.
        let names = self.anchors.iter().chain(placements.iter().map(|placement| &placement.node));
        let mut first = None;
        for node in names.filter_map(|name| cluster.node_named(name)) {
            match node.domain(&self.required_topology) {
                Some(domain) if *first.get_or_insert_with(|| domain.clone()) == domain => {}
                _ => return Err(Violation::OutsideDomain(node.name.clone())),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, Node};

    /// Nodes of 4 CPUs: a1 and a2 in one rack, b1 in another, and x in none.
    fn cluster() -> Cluster {
        let mut cluster = Cluster::default();
        for (name, rack) in [("a1", Some("a")), ("a2", Some("a")), ("b1", Some("b")), ("x", None)] {
            let labels = rack.map(|rack| ("rack".into(), rack.into())).into_iter().collect();
            let node =
                Node { name: name.into(), labels, allocatable: [("cpu", 4)].into(), ..Node::default() };
            cluster.apply(Change::Node(node.into()));
        }
        cluster
    }

    /// Checks a one-rack gang of three pods of 2 CPUs, of which two are needed.
    fn check(anchors: &[&str], placements: &[(&str, &str)]) -> Result<(), String> {
        let template = Arc::new(Template { requests: [("cpu", 2)].into(), ..Template::default() });
        let unit = Unit {
            key: "group/ns/g".into(),
            members: ["p", "q", "r"].map(|uid| Member { uid: uid.into(), template: template.clone() }).into(),
            needed: 2,
            required_topology: vec!["rack".into()],
            anchors: anchors.iter().copied().map(Name::from).collect(),
        };
        let placements: Vec<_> =
            placements.iter().map(|&(uid, node)| Placement { uid: uid.into(), node: node.into() }).collect();
        unit.check(&placements, &cluster()).map_err(|violation| violation.to_string())
    }

    #[test]
    fn a_whole_placement_passes() {
        assert_eq!(check(&[], &[("p", "a1"), ("q", "a1"), ("r", "a2")]), Ok(()));
        assert_eq!(check(&["a2", "deleted"], &[("p", "a1"), ("q", "a1")]), Ok(()));
    }

    #[test]
    fn each_violation_is_named() {
        for (anchors, placements, want) in [
            (&[][..], &[("p", "a1")][..], "1 pods are placed and 2 are needed"),
            (&[], &[("p", "a1"), ("p", "a2")], "pod p is placed twice"),
            (&[], &[("p", "a1"), ("z", "a2")], "pod z is placed twice or is not in the unit"),
            (&[], &[("p", "a1"), ("q", "nowhere")], "no such node"),
            (&[], &[("p", "a1"), ("q", "a1"), ("r", "a1")], "pod r does not fit node a1: insufficient cpu"),
            (&[], &[("p", "a1"), ("q", "b1")], "node b1 is outside"),
            (&[], &[("p", "x"), ("q", "x")], "node x is outside"),
            (&["b1"], &[("p", "a1"), ("q", "a2")], "node a1 is outside"),
        ] {
            let got = check(anchors, placements).unwrap_err();
            assert!(got.contains(want), "{got}");
        }
    }
}
