//! Templates and selectors.

use ullage_model::{NodeSelector, NodeSelectorTerm, Operator, Requirement, Template, Toleration};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, optional};

const OPERATORS: [(Operator, pb::Operator); 6] = [
    (Operator::In, pb::Operator::In),
    (Operator::NotIn, pb::Operator::NotIn),
    (Operator::Exists, pb::Operator::Exists),
    (Operator::DoesNotExist, pb::Operator::DoesNotExist),
    (Operator::Gt, pb::Operator::Gt),
    (Operator::Lt, pb::Operator::Lt),
];

impl Wire for Template {
    type Message = pb::Template;

    fn to_wire(&self) -> pb::Template {
        pb::Template {
            requests: self.requests.to_wire(),
            node_selector: self.node_selector.to_wire(),
            node_affinity: self.node_affinity.as_ref().map(Wire::to_wire),
            tolerations: self.tolerations.to_wire(),
        }
    }

    fn from_wire(template: pb::Template) -> Result<Self, Malformed> {
        Ok(Self {
            requests: Wire::from_wire(template.requests)?,
            node_selector: Wire::from_wire(template.node_selector)?,
            node_affinity: optional(template.node_affinity)?,
            tolerations: Wire::from_wire(template.tolerations)?,
        })
    }
}

impl Wire for NodeSelector {
    type Message = pb::NodeSelector;

    fn to_wire(&self) -> pb::NodeSelector {
        pb::NodeSelector { terms: self.terms.to_wire() }
    }

    fn from_wire(selector: pb::NodeSelector) -> Result<Self, Malformed> {
        Ok(Self { terms: Wire::from_wire(selector.terms)? })
    }
}

impl Wire for NodeSelectorTerm {
    type Message = pb::NodeSelectorTerm;

    fn to_wire(&self) -> pb::NodeSelectorTerm {
        pb::NodeSelectorTerm { labels: self.labels.to_wire(), fields: self.fields.to_wire() }
    }

    fn from_wire(term: pb::NodeSelectorTerm) -> Result<Self, Malformed> {
        Ok(Self { labels: Wire::from_wire(term.labels)?, fields: Wire::from_wire(term.fields)? })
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
        pb::Toleration { key: self.key.to_wire(), value, effect: self.effect.to_wire() }
    }

    fn from_wire(pb::Toleration { key, value, effect }: pb::Toleration) -> Result<Self, Malformed> {
        Ok(Self { key: key.into(), value: value.map(Into::into), effect: Wire::from_wire(effect)? })
    }
}
