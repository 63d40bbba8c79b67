//! Units, their templates, and what is decided about them.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use ullage_model::{
    Member, NodeSelector, NodeSelectorTerm, Operator, Placement, Requirement, Template, Toleration, Unit,
    Wait, WaitReason,
};
use ullage_proto::cache as pb;

use super::{Malformed, Wire};

const OPERATORS: [(Operator, pb::Operator); 6] = [
    (Operator::In, pb::Operator::In),
    (Operator::NotIn, pb::Operator::NotIn),
    (Operator::Exists, pb::Operator::Exists),
    (Operator::DoesNotExist, pb::Operator::DoesNotExist),
    (Operator::Gt, pb::Operator::Gt),
    (Operator::Lt, pb::Operator::Lt),
];

impl Wire for Unit {
    type Message = pb::Unit;

    fn to_wire(&self) -> pb::Unit {
        let mut templates = Vec::new();
        let mut indices = HashMap::new();
        let member = |member: &Member| {
            let template = *indices.entry(member.template.clone()).or_insert_with(|| {
                templates.push(member.template.to_wire());
                templates.len() as u32 - 1
            });
            pb::Member { uid: member.uid.to_wire(), template }
        };
        pb::Unit {
            key: self.key.to_wire(),
            members: self.members.iter().map(member).collect(),
            templates,
            needed: self.needed.try_into().unwrap_or(u32::MAX),
            required_topology: self.required_topology.to_wire(),
            anchors: self.anchors.to_wire(),
        }
    }

    fn from_wire(unit: pb::Unit) -> Result<Self, Malformed> {
        let templates: Vec<Arc<Template>> =
            Vec::from_wire(unit.templates)?.into_iter().map(Arc::new).collect();
        let member = |member: pb::Member| {
            let template =
                templates.get(member.template as usize).ok_or(Malformed("a member has no template"))?;
            Ok(Member { uid: member.uid.into(), template: template.clone() })
        };
        Ok(Self {
            key: unit.key.into(),
            members: unit.members.into_iter().map(member).collect::<Result<_, _>>()?,
            needed: unit.needed as usize,
            required_topology: Wire::from_wire(unit.required_topology)?,
            anchors: Wire::from_wire(unit.anchors)?,
        })
    }
}

impl Wire for Template {
    type Message = pb::Template;

    fn to_wire(&self) -> pb::Template {
        pb::Template {
            requests: self.requests.to_wire(),
            node_selector: self.node_selector.to_wire(),
            node_affinity: self
                .node_affinity
                .as_ref()
                .map(|selector| pb::NodeSelector { terms: selector.terms.to_wire() }),
            tolerations: self.tolerations.to_wire(),
        }
    }

    fn from_wire(template: pb::Template) -> Result<Self, Malformed> {
        let terms = template.node_affinity.map(|selector| Wire::from_wire(selector.terms)).transpose()?;
        Ok(Self {
            requests: Wire::from_wire(template.requests)?,
            node_selector: Wire::from_wire(template.node_selector)?,
            node_affinity: terms.map(|terms| NodeSelector { terms }),
            tolerations: Wire::from_wire(template.tolerations)?,
        })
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

impl Wire for Placement {
    type Message = pb::Placement;

    fn to_wire(&self) -> pb::Placement {
        pb::Placement { uid: self.uid.to_wire(), node: self.node.to_wire() }
    }

    fn from_wire(placement: pb::Placement) -> Result<Self, Malformed> {
        Ok(Self { uid: placement.uid.into(), node: placement.node.into() })
    }
}

impl Wire for Wait {
    type Message = pb::Wait;

    fn to_wire(&self) -> pb::Wait {
        let reason = match self.reason {
            WaitReason::NoFit => pb::WaitReason::NoFit,
            WaitReason::ReclaimedShortage => pb::WaitReason::ReclaimedShortage,
            WaitReason::Refused => pb::WaitReason::Refused,
        };
        let wakes = [(self.wake_on_room, pb::Wake::Room), (self.wake_on_topology, pb::Wake::Topology)];
        pb::Wait {
            reason: reason.into(),
            message: ullage_mesh::clip(&self.message),
            wake_on: wakes.into_iter().filter(|wake| wake.0).map(|wake| wake.1.into()).collect(),
        }
    }

    fn from_wire(wait: pb::Wait) -> Result<Self, Malformed> {
        Ok(Self {
            reason: match wait.reason() {
                pb::WaitReason::Unspecified | pb::WaitReason::NoFit => WaitReason::NoFit,
                pb::WaitReason::ReclaimedShortage => WaitReason::ReclaimedShortage,
                pb::WaitReason::Refused => WaitReason::Refused,
            },
            message: ullage_mesh::clip(&wait.message),
            wake_on_room: wait.wake_on().any(|wake| wake == pb::Wake::Room),
            wake_on_topology: wait.wake_on().any(|wake| wake == pb::Wake::Topology),
        })
    }
}
