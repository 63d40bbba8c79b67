//! Scheduling specs and selectors.

use ullage_model::{
    LabelSelector, NodeSelector, NodeSelectorTerm, Operator, Requirement, SchedulingSpec, Toleration,
};
use ullage_proto::cache as pb;

use super::{
    Malformed, Wire, or_default,
    state::{effect_from_wire, effect_to_wire},
    wire,
};

const OPERATORS: [(Operator, pb::Operator); 6] = [
    (Operator::In, pb::Operator::In),
    (Operator::NotIn, pb::Operator::NotIn),
    (Operator::Exists, pb::Operator::Exists),
    (Operator::DoesNotExist, pb::Operator::DoesNotExist),
    (Operator::Gt, pb::Operator::Gt),
    (Operator::Lt, pb::Operator::Lt),
];

wire! {
    SchedulingSpec => pb::Template,
    convert { requests, node_selector, node_affinity, tolerations, qos_level, preferred_nodes, spread }
    copy {}
    always { presence }
}
wire! { NodeSelector => pb::NodeSelector, convert { terms } copy {} always {} }
wire! { NodeSelectorTerm => pb::NodeSelectorTerm, convert { labels, fields } copy {} always {} }

impl Wire for (i32, NodeSelectorTerm) {
    type Message = pb::PreferredNodes;

    fn to_wire(&self) -> pb::PreferredNodes {
        pb::PreferredNodes { weight: self.0, term: Some(self.1.to_wire()) }
    }

    fn from_wire(preferred: pb::PreferredNodes) -> Result<Self, Malformed> {
        Ok((preferred.weight, or_default(preferred.term)?))
    }
}

impl Wire for LabelSelector {
    type Message = pb::LabelSelector;

    fn to_wire(&self) -> pb::LabelSelector {
        pb::LabelSelector { requirements: self.0.to_wire() }
    }

    fn from_wire(selector: pb::LabelSelector) -> Result<Self, Malformed> {
        Wire::from_wire(selector.requirements).map(Self)
    }
}

impl Wire for Requirement {
    type Message = pb::Requirement;

    fn to_wire(&self) -> pb::Requirement {
        let operator =
            OPERATORS.iter().find(|pair| pair.0 == self.operator).map(|pair| pair.1).unwrap_or_default();
        pb::Requirement { key: self.key.to_wire(), operator: operator.into(), values: self.values.to_wire() }
    }

    fn from_wire(requirement: pb::Requirement) -> Result<Self, Malformed> {
        let operator = OPERATORS.iter().find(|pair| pair.1 == requirement.operator());
        Ok(Self {
            operator: operator.map_or(Operator::Unknown, |pair| pair.0),
            key: requirement.key.into(),
            values: Wire::from_wire(requirement.values)?,
        })
    }
}

impl Wire for Toleration {
    type Message = pb::Toleration;

    fn to_wire(&self) -> pb::Toleration {
        let value = self.value.as_ref().map(Wire::to_wire);
        pb::Toleration { key: self.key.to_wire(), value, effect: effect_to_wire(self.effect) }
    }

    fn from_wire(pb::Toleration { key, value, effect }: pb::Toleration) -> Result<Self, Malformed> {
        Ok(Self { key: key.into(), value: value.map(Into::into), effect: effect_from_wire(effect) })
    }
}
