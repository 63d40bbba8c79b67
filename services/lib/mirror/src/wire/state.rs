//! Nodes and occupants.

use std::collections::BTreeMap;

use ullage_model::{
    Change, Labels, LifetimeClass, Node, Occupant, PodInfo, Purpose, Reservation, Resources, Shared, Taint,
    TaintEffect,
};
use ullage_proto::cache::{self as pb, change::Kind};

use super::{Malformed, Wire, wire};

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
            Self::Namespace(name, labels) => Kind::Namespace(pb::NamespaceChange {
                name: name.to_wire(),
                labels: labels.to_wire().unwrap_or_default(),
                removed: labels.is_none(),
            }),
            Self::Volume(name, it) => {
                Kind::Volume(pb::VolumeChange { name: name.to_wire(), volume: it.to_wire() })
            }
            Self::Budget(key, it) => {
                Kind::Budget(pb::BudgetChange { key: key.to_wire(), budget: it.to_wire() })
            }
            Self::Gang(key, it) => Kind::Gang(pb::GangChange { key: key.to_wire(), gang: it.to_wire() }),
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
            Kind::Namespace(it) => {
                Self::Namespace(it.name.into(), Wire::from_wire((!it.removed).then_some(it.labels))?)
            }
            Kind::Volume(it) => Self::Volume(it.name.into(), Wire::from_wire(it.volume)?),
            Kind::Budget(it) => Self::Budget(it.key.into(), Wire::from_wire(it.budget)?),
            Kind::Gang(it) => Self::Gang(it.key.into(), Wire::from_wire(it.gang)?),
            Kind::Slice(_) | Kind::DeviceClass(_) | Kind::ClaimSpec(_) | Kind::AllocatedClaim(_) => {
                return Err(Malformed("a change to the devices is no change to an object"));
            }
            Kind::Backfill(_) => return Err(Malformed("a date for backfill is no change to an object")),
            Kind::Queue(_) | Kind::QueueShare(_) | Kind::ReservationQueue(_) => {
                return Err(Malformed("a change to the queues is no change to an object"));
            }
        })
    }
}

impl Wire for Occupant {
    type Message = pb::Occupant;

    fn to_wire(&self) -> pb::Occupant {
        let tenure = match self.lifetime_class() {
            LifetimeClass::Batch | LifetimeClass::Reserved(_) => pb::Tenure::Unspecified,
            LifetimeClass::Service => pb::Tenure::Service,
            LifetimeClass::Resident => pb::Tenure::Resident,
        };
        pb::Occupant {
            uid: self.uid.to_wire(),
            node: self.node.to_wire(),
            requests: self.requests.to_wire(),
            held: self.is_assumed(),
            tenure: tenure.into(),
            reservation: self.reservation().map(Wire::to_wire),
            pod: self.pod.to_wire(),
            mounts: self.mounts.to_wire(),
            zones: self.zones.to_wire(),
        }
    }

    fn from_wire(occupant: pb::Occupant) -> Result<Self, Malformed> {
        let tenure = match (occupant.tenure(), occupant.reservation) {
            (_, Some(reservation)) => LifetimeClass::Reserved(Reservation::from_wire(reservation)?.into()),
            (pb::Tenure::Unspecified, None) => LifetimeClass::Batch,
            (pb::Tenure::Service, None) => LifetimeClass::Service,
            (pb::Tenure::Resident, None) => LifetimeClass::Resident,
        };
        let shared = |pod: PodInfo| {
            PodInfo { labels: pod.labels.shared(), presence: pod.presence.shared(), ..pod }.into()
        };
        Ok(Self {
            uid: occupant.uid.into(),
            node: occupant.node.into(),
            requests: Wire::from_wire(occupant.requests)?,
            held: occupant.held,
            tenure,
            pod: Option::from_wire(occupant.pod)?.map(shared),
            mounts: Wire::from_wire(occupant.mounts)?,
            zones: Wire::from_wire(occupant.zones)?,
        })
    }
}

impl Wire for Reservation {
    type Message = pb::Reservation;

    fn to_wire(&self) -> pb::Reservation {
        let purpose = match self.purpose {
            Purpose::Starving => pb::Purpose::Starving,
            Purpose::Preempting => pb::Purpose::Preempting,
            Purpose::LateMembers => pb::Purpose::LateMembers,
        };
        pb::Reservation { unit: self.unit.to_wire(), priority: self.priority, purpose: purpose.into() }
    }

    fn from_wire(reservation: pb::Reservation) -> Result<Self, Malformed> {
        let purpose = match reservation.purpose() {
            pb::Purpose::Preempting => Purpose::Preempting,
            pb::Purpose::Starving => Purpose::Starving,
            pb::Purpose::Unspecified | pb::Purpose::LateMembers => Purpose::LateMembers,
        };
        Ok(Self { unit: reservation.unit.into(), priority: reservation.priority, purpose })
    }
}

wire! {
    Node => pb::Node,
    convert { name, labels, taints, allocatable, attach_limits }
    copy { unschedulable as unschedulable, backed_off as backed_off }
    always {}
}

impl Wire for Taint {
    type Message = pb::Taint;

    fn to_wire(&self) -> pb::Taint {
        pb::Taint {
            key: self.key.to_wire(),
            value: self.value.to_wire(),
            effect: effect_to_wire(Some(self.effect)),
        }
    }

    fn from_wire(taint: pb::Taint) -> Result<Self, Malformed> {
        let effect = effect_from_wire(taint.effect).unwrap_or(TaintEffect::NoSchedule);
        Ok(Self { key: taint.key.into(), value: taint.value.into(), effect })
    }
}

pub(super) fn effect_to_wire(effect: Option<TaintEffect>) -> i32 {
    i32::from(match effect {
        None => pb::TaintEffect::Unspecified,
        Some(TaintEffect::NoSchedule) => pb::TaintEffect::NoSchedule,
        Some(TaintEffect::PreferNoSchedule) => pb::TaintEffect::PreferNoSchedule,
        Some(TaintEffect::NoExecute) => pb::TaintEffect::NoExecute,
    })
}

pub(super) fn effect_from_wire(effect: i32) -> Option<TaintEffect> {
    match pb::TaintEffect::try_from(effect) {
        Ok(pb::TaintEffect::Unspecified) => None,
        Ok(pb::TaintEffect::NoSchedule) | Err(_) => Some(TaintEffect::NoSchedule),
        Ok(pb::TaintEffect::PreferNoSchedule) => Some(TaintEffect::PreferNoSchedule),
        Ok(pb::TaintEffect::NoExecute) => Some(TaintEffect::NoExecute),
    }
}

impl Wire for Resources {
    type Message = Vec<pb::Resource>;

    fn to_wire(&self) -> Self::Message {
        self.iter().map(|(name, amount)| pb::Resource { name: name.to_wire(), amount }).collect()
    }

    fn from_wire(resources: Self::Message) -> Result<Self, Malformed> {
        Ok(Self::from_iter(resources.into_iter().map(|resource| (resource.name, resource.amount))).shared())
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
