//! What a pod needs of a node.

use std::{hash::Hash, sync::Arc};

use crate::{
    Alignment, Cluster, Details, FilterFailure, HostPort, Labels, Name, Node, NodeSelector, NodeSelectorTerm,
    PodConstraints, PodInfo, PodSelector, PodTerm, Resources, Spread, Taint, TaintEffect,
};

const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

/// What decides where a pod can go, but for its labels and claims, which replicas do not share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SchedulingSpec {
    /// The room that the pod takes.
    pub requests: Resources,
    /// Labels that the node must have.
    pub node_selector: Labels,
    /// Required node affinity.
    pub node_affinity: Option<NodeSelector>,
    /// The taints that it tolerates.
    pub tolerations: Vec<Toleration>,
    /// Katalyst's QoS level, which says which of a report's taints are for it.
    pub qos_level: Name,
    /// Preferred node affinity, with each term's weight.
    pub preferred_nodes: Vec<(i32, NodeSelectorTerm)>,
    /// Its topology spread constraints.
    pub spread: Vec<Spread>,
    /// What goes on mattering once it is placed.
    pub presence: Arc<PodConstraints>,
}

/// A Kubernetes toleration.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Toleration {
    /// The taint key. Empty matches every key.
    pub key: Name,
    /// The taint value. `None` matches every value.
    pub value: Option<Name>,
    /// The taint effect. `None` matches every effect.
    pub effect: Option<TaintEffect>,
}

impl SchedulingSpec {
    /// The pod's host ports, affinity terms and NUMA alignment.
    pub fn constraints(&self) -> &Arc<PodConstraints> {
        &self.presence
    }

    /// The pod's host ports.
    pub fn host_ports(&self) -> &[HostPort] {
        &self.presence.ports
    }

    /// The pod's inter-pod affinity and anti-affinity terms.
    pub fn affinity_terms(&self) -> &[PodTerm] {
        &self.presence.terms
    }

    /// What the pod needs of NUMA zones, if it could need anything.
    pub fn numa_alignment(&self) -> Option<&Alignment> {
        self.presence.alignment.as_ref()
    }

    /// The selectors of the pod's required affinity, required anti-affinity and `DoNotSchedule` spread.
    pub fn required_pod_selectors(&self) -> impl Iterator<Item = &PodSelector> {
        let terms = self.affinity_terms().iter().filter(|term| term.is_required());
        let spread = self.spread.iter().filter(|spread| spread.is_required);
        terms.map(|term| &term.pods).chain(spread.map(|spread| &spread.pods))
    }

    pub(crate) fn has_required_rule_about(&self, pod: &PodInfo, cluster: &Cluster) -> bool {
        self.required_pod_selectors().any(|selector| selector.matches(&pod.namespace, &pod.labels, cluster))
    }

    /// Equal for templates that the same nodes admit, and that prefer the same ones, whatever runs there.
    pub fn admission(&self) -> impl Eq + Hash {
        let Self {
            node_selector,
            node_affinity,
            tolerations,
            qos_level,
            preferred_nodes,
            requests: _,
            spread: _,
            presence: _,
        } = self;
        (node_selector, node_affinity, tolerations, qos_level, preferred_nodes)
    }

    /// Whether it has a node selector or a required node affinity.
    pub fn selects_nodes(&self) -> bool {
        !self.node_selector.is_empty() || self.node_affinity.is_some()
    }

    /// Applies the rules that do not depend on what else runs on the node.
    pub fn check_node(&self, node: &Node) -> Result<(), FilterFailure> {
        self.tolerated_on(node)?;
        match (self.selects(node), node.backed_off) {
            (false, _) => Err(FilterFailure::NotSelected),
            (true, true) => Err(FilterFailure::BackedOff),
            (true, false) => Ok(()),
        }
    }

    /// Applies only the node's cordon and taints.
    pub fn tolerated_on(&self, node: &Node) -> Result<(), FilterFailure> {
        if node.unschedulable && !self.tolerates(CORDON_TAINT, "", TaintEffect::NoSchedule) {
            return Err(FilterFailure::Cordoned);
        }
        self.tolerates_all(node.taints.iter()).then_some(()).ok_or(FilterFailure::Tainted)
    }

    /// The taints in a node's report that are for this pod's QoS level.
    pub fn reported_taints<'a>(&'a self, details: &'a Details) -> impl Iterator<Item = &'a Taint> {
        details.taints.iter().filter(|(level, _)| *level == self.qos_level).map(|(_, taint)| taint)
    }

    /// How many of `taints` would rather not have this pod.
    pub fn unwelcome<'a>(&self, taints: impl Iterator<Item = &'a Taint>) -> usize {
        let soft = taints.filter(|taint| taint.effect == TaintEffect::PreferNoSchedule);
        soft.filter(|taint| !self.tolerates(&taint.key, &taint.value, taint.effect)).count()
    }

    pub(crate) fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.node_affinity.as_ref().is_none_or(|affinity| affinity.matches(node))
    }

    pub(crate) fn tolerates_all<'a>(&self, taints: impl Iterator<Item = &'a Taint>) -> bool {
        let mut repelling = taints.filter(|taint| taint.effect != TaintEffect::PreferNoSchedule);
        repelling.all(|taint| self.tolerates(&taint.key, &taint.value, taint.effect))
    }

    fn tolerates(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        self.tolerations.iter().any(|toleration| {
            (toleration.key.is_empty() || toleration.key == key)
                && toleration.value.as_ref().is_none_or(|wanted| wanted == value)
                && toleration.effect.is_none_or(|wanted| wanted == effect)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TaintEffect::*;

    fn tolerating(key: &str, value: Option<&str>, effect: Option<TaintEffect>) -> SchedulingSpec {
        let toleration = Toleration { key: key.into(), value: value.map(Name::from), effect };
        SchedulingSpec { tolerations: vec![toleration], ..SchedulingSpec::default() }
    }

    fn tainted(effect: TaintEffect) -> Node {
        Node { taints: vec![Taint { key: "gpu".into(), value: "a100".into(), effect }], ..Node::default() }
    }

    #[test]
    fn taints_repel_unless_tolerated() {
        for (spec, effect, admitted) in [
            (SchedulingSpec::default(), NoSchedule, false),
            (SchedulingSpec::default(), NoExecute, false),
            (SchedulingSpec::default(), PreferNoSchedule, true),
            (tolerating("", None, None), NoExecute, true),
            (tolerating("gpu", None, None), NoSchedule, true),
            (tolerating("gpu", Some("a100"), Some(NoSchedule)), NoSchedule, true),
            (tolerating("gpu", Some(""), None), NoSchedule, false),
            (tolerating("gpu", None, Some(NoExecute)), NoSchedule, false),
            (tolerating("other", None, None), NoSchedule, false),
        ] {
            let want = if admitted { Ok(()) } else { Err(FilterFailure::Tainted) };
            assert_eq!(spec.check_node(&tainted(effect)), want, "{spec:?} on {effect:?}");
        }
    }

    #[test]
    fn a_cordon_can_be_tolerated() {
        let node = Node { unschedulable: true, ..Node::default() };
        assert_eq!(SchedulingSpec::default().check_node(&node), Err(FilterFailure::Cordoned));
        assert_eq!(tolerating(CORDON_TAINT, None, Some(NoSchedule)).check_node(&node), Ok(()));
    }

    #[test]
    fn the_node_selector_needs_the_same_value() {
        let spec = SchedulingSpec {
            node_selector: [("zone".into(), "a".into())].into(),
            ..SchedulingSpec::default()
        };
        let node = |zone: &str| Node { labels: [("zone".into(), zone.into())].into(), ..Node::default() };
        assert_eq!(spec.check_node(&node("a")), Ok(()));
        assert_eq!(spec.check_node(&node("b")), Err(FilterFailure::NotSelected));
        assert_eq!(spec.check_node(&Node::default()), Err(FilterFailure::NotSelected));
    }
}
