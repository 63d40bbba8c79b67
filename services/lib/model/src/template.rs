//! What a pod needs of a node.

use crate::{Labels, Name, Node, NodeSelector, Resources, TaintEffect};

const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

/// Everything about a pod that decides where it can go. Pods with equal templates are interchangeable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Template {
    /// The room that the pod takes.
    pub requests: Resources,
    /// Labels that the node must have.
    pub node_selector: Labels,
    /// Required node affinity.
    pub node_affinity: Option<NodeSelector>,
    /// The taints that it tolerates.
    pub tolerations: Vec<Toleration>,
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

/// Why a node cannot take a pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    /// There is no such Node.
    #[error("no such node")]
    Absent,
    /// The node is cordoned.
    #[error("cordoned")]
    Cordoned,
    /// The node has a taint that the pod does not tolerate.
    #[error("untolerated taint")]
    Tainted,
    /// The node fails the pod's node selector or affinity.
    #[error("node selector or affinity not matched")]
    NotSelected,
    /// The node's kubelet has rejected a pod lately.
    #[error("backed off after its kubelet rejected a pod")]
    BackedOff,
    /// The node has too little of this resource free.
    #[error("insufficient {0}")]
    Insufficient(Name),
}

impl Template {
    /// Applies the rules that do not depend on what else runs on the node.
    pub fn admitted_by(&self, node: &Node) -> Result<(), Misfit> {
        self.tolerated_on(node)?;
        let selected = self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.node_affinity.as_ref().is_none_or(|affinity| affinity.matches(node));
        match (selected, node.backed_off) {
            (false, _) => Err(Misfit::NotSelected),
            (true, true) => Err(Misfit::BackedOff),
            (true, false) => Ok(()),
        }
    }

    /// Applies only the node's cordon and taints.
    pub fn tolerated_on(&self, node: &Node) -> Result<(), Misfit> {
        if node.unschedulable && !self.tolerates(CORDON_TAINT, "", TaintEffect::NoSchedule) {
            return Err(Misfit::Cordoned);
        }
        let mut repelling = node.taints.iter().filter(|taint| taint.effect != TaintEffect::PreferNoSchedule);
        if repelling.any(|taint| !self.tolerates(&taint.key, &taint.value, taint.effect)) {
            return Err(Misfit::Tainted);
        }
        Ok(())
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
    use crate::{Taint, TaintEffect::*};

    fn tolerating(key: &str, value: Option<&str>, effect: Option<TaintEffect>) -> Template {
        let toleration = Toleration { key: key.into(), value: value.map(Name::from), effect };
        Template { tolerations: vec![toleration], ..Template::default() }
    }

    fn tainted(effect: TaintEffect) -> Node {
        Node { taints: vec![Taint { key: "gpu".into(), value: "a100".into(), effect }], ..Node::default() }
    }

    #[test]
    fn taints_repel_unless_tolerated() {
        for (template, effect, admitted) in [
            (Template::default(), NoSchedule, false),
            (Template::default(), NoExecute, false),
            (Template::default(), PreferNoSchedule, true),
            (tolerating("", None, None), NoExecute, true),
            (tolerating("gpu", None, None), NoSchedule, true),
            (tolerating("gpu", Some("a100"), Some(NoSchedule)), NoSchedule, true),
            (tolerating("gpu", Some(""), None), NoSchedule, false),
            (tolerating("gpu", None, Some(NoExecute)), NoSchedule, false),
            (tolerating("other", None, None), NoSchedule, false),
        ] {
            let want = if admitted { Ok(()) } else { Err(Misfit::Tainted) };
            assert_eq!(template.admitted_by(&tainted(effect)), want, "{template:?} on {effect:?}");
        }
    }

    #[test]
    fn a_cordon_can_be_tolerated() {
        let node = Node { unschedulable: true, ..Node::default() };
        assert_eq!(Template::default().admitted_by(&node), Err(Misfit::Cordoned));
        assert_eq!(tolerating(CORDON_TAINT, None, Some(NoSchedule)).admitted_by(&node), Ok(()));
    }

    #[test]
    fn the_node_selector_needs_the_same_value() {
        let template =
            Template { node_selector: [("zone".into(), "a".into())].into(), ..Template::default() };
        let node = |zone: &str| Node { labels: [("zone".into(), zone.into())].into(), ..Node::default() };
        assert_eq!(template.admitted_by(&node("a")), Ok(()));
        assert_eq!(template.admitted_by(&node("b")), Err(Misfit::NotSelected));
        assert_eq!(template.admitted_by(&Node::default()), Err(Misfit::NotSelected));
    }
}
