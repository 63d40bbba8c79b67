//! Nodes and occupants.

use std::collections::BTreeMap;

use ullage_model::{
    Change, Labels, Node, Occupant, Purpose, Reservation, Resources, Taint, TaintEffect, Tenure,
};
use ullage_proto::cache::{self as pb, change::Kind};

use super::{Malformed, Wire};

impl Wire for Change {
    type Message = pb::Change;

    fn to_wire(&self) -> pb::Change {
        let kind = match self {
            Self::Node(node) => Kind::Node(node.to_wire()),
            Self::NodeRemoved(name) => Kind::NodeRemoved(name.to_wire()),
            Self::Report(report) => Kind::Report(report.to_wire()),
            Self::ReportRemoved(name) => Kind::ReportRemoved(name.to_wire()),
            Self::Occupant(occupant) => Kind::Occupant(occupant.to_wire()),
            Self::OccupantRemoved(uid) => Kind::OccupantRemoved(uid.to_wire()),
        };
        pb::Change { kind: Some(kind) }
    }

    fn from_wire(change: pb::Change) -> Result<Self, Malformed> {
        Ok(match change.kind.ok_or(Malformed("a change of no known kind"))? {
            Kind::Node(node) => Self::Node(Node::from_wire(node)?.into()),
            Kind::NodeRemoved(name) => Self::NodeRemoved(name.into()),
            Kind::Report(report) => Self::Report(Wire::from_wire(report)?),
            Kind::ReportRemoved(name) => Self::ReportRemoved(name.into()),
            Kind::Occupant(occupant) => Self::Occupant(Wire::from_wire(occupant)?),
            Kind::OccupantRemoved(uid) => Self::OccupantRemoved(uid.into()),
        })
    }
}

impl Wire for Occupant {
    type Message = pb::Occupant;

    fn to_wire(&self) -> pb::Occupant {
        let tenure = match self.tenure {
            Tenure::Batch | Tenure::Reserved(_) => pb::Tenure::Unspecified,
            Tenure::Service => pb::Tenure::Service,
            Tenure::Resident => pb::Tenure::Resident,
        };
        pb::Occupant {
            uid: self.uid.to_wire(),
            node: self.node.to_wire(),
            requests: self.requests.to_wire(),
            held: self.held,
            tenure: tenure.into(),
            reservation: self.reservation().map(Wire::to_wire),
        }
    }

    fn from_wire(occupant: pb::Occupant) -> Result<Self, Malformed> {
        let tenure = match (occupant.tenure(), occupant.reservation) {
            (_, Some(reservation)) => Tenure::Reserved(Reservation::from_wire(reservation)?.into()),
            (pb::Tenure::Unspecified, None) => Tenure::Batch,
            (pb::Tenure::Service, None) => Tenure::Service,
            (pb::Tenure::Resident, None) => Tenure::Resident,
        };
        let (uid, node, held) = (occupant.uid.into(), occupant.node.into(), occupant.held);
        Ok(Self { uid, node, requests: Wire::from_wire(occupant.requests)?, held, tenure })
    }
}

impl Wire for Reservation {
    type Message = pb::Reservation;

    fn to_wire(&self) -> pb::Reservation {
        let purpose = match self.purpose {
            Purpose::Starving => pb::Purpose::Starving,
            Purpose::LateMembers => pb::Purpose::LateMembers,
        };
        pb::Reservation { unit: self.unit.to_wire(), priority: self.priority, purpose: purpose.into() }
    }

    fn from_wire(reservation: pb::Reservation) -> Result<Self, Malformed> {
        let purpose = match reservation.purpose() {
            pb::Purpose::Starving => Purpose::Starving,
            pb::Purpose::Unspecified | pb::Purpose::LateMembers => Purpose::LateMembers,
        };
        Ok(Self { unit: reservation.unit.into(), priority: reservation.priority, purpose })
    }
}

impl Wire for Node {
    type Message = pb::Node;

    fn to_wire(&self) -> pb::Node {
        pb::Node {
            name: self.name.to_wire(),
            labels: self.labels.to_wire(),
            taints: self.taints.to_wire(),
            unschedulable: self.unschedulable,
            backed_off: self.backed_off,
            allocatable: self.allocatable.to_wire(),
        }
    }

    fn from_wire(node: pb::Node) -> Result<Self, Malformed> {
        Ok(Self {
            name: node.name.into(),
            labels: Wire::from_wire(node.labels)?,
            taints: Wire::from_wire(node.taints)?,
            unschedulable: node.unschedulable,
            backed_off: node.backed_off,
            allocatable: Wire::from_wire(node.allocatable)?,
        })
    }
}

impl Wire for Taint {
    type Message = pb::Taint;

    fn to_wire(&self) -> pb::Taint {
        pb::Taint {
            key: self.key.to_wire(),
            value: self.value.to_wire(),
            effect: Some(self.effect).to_wire(),
        }
    }

    fn from_wire(taint: pb::Taint) -> Result<Self, Malformed> {
        let effect = Option::<TaintEffect>::from_wire(taint.effect)?.unwrap_or(TaintEffect::NoSchedule);
        Ok(Self { key: taint.key.into(), value: taint.value.into(), effect })
    }
}

impl Wire for Option<TaintEffect> {
    type Message = i32;

    fn to_wire(&self) -> i32 {
        i32::from(match self {
            None => pb::TaintEffect::Unspecified,
            Some(TaintEffect::NoSchedule) => pb::TaintEffect::NoSchedule,
            Some(TaintEffect::PreferNoSchedule) => pb::TaintEffect::PreferNoSchedule,
            Some(TaintEffect::NoExecute) => pb::TaintEffect::NoExecute,
        })
    }

    fn from_wire(effect: i32) -> Result<Self, Malformed> {
        Ok(match pb::TaintEffect::try_from(effect) {
            Ok(pb::TaintEffect::Unspecified) => None,
            Ok(pb::TaintEffect::NoSchedule) | Err(_) => Some(TaintEffect::NoSchedule),
            Ok(pb::TaintEffect::PreferNoSchedule) => Some(TaintEffect::PreferNoSchedule),
            Ok(pb::TaintEffect::NoExecute) => Some(TaintEffect::NoExecute),
        })
    }
}

impl Wire for Resources {
    type Message = Vec<pb::Resource>;

    fn to_wire(&self) -> Self::Message {
        self.iter().map(|(name, amount)| pb::Resource { name: name.to_wire(), amount }).collect()
    }

    fn from_wire(resources: Self::Message) -> Result<Self, Malformed> {
        Ok(resources.into_iter().map(|resource| (resource.name, resource.amount)).collect())
    }
}

impl Wire for Labels {
    type Message = BTreeMap<String, String>;

    fn to_wire(&self) -> Self::Message {
        self.iter().map(|(key, value)| (key.to_wire(), value.to_wire())).collect()
    }

    fn from_wire(labels: Self::Message) -> Result<Self, Malformed> {
        Ok(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}
