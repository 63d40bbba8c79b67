//! What is decided about a unit.

use std::time::Duration;

use ullage_model::{Place, Placement, Room, Wait, WaitReason};
use ullage_proto::cache as pb;

use super::{Malformed, Wire};

impl Wire for Place {
    type Message = pb::Place;

    fn to_wire(&self) -> pb::Place {
        pb::Place { placements: self.placements.to_wire(), reserve: self.reserve.to_wire() }
    }

    fn from_wire(place: pb::Place) -> Result<Self, Malformed> {
        Ok(Self { placements: Wire::from_wire(place.placements)?, reserve: Wire::from_wire(place.reserve)? })
    }
}

impl Wire for Room {
    type Message = pb::Room;

    fn to_wire(&self) -> pb::Room {
        pb::Room { node: self.node.to_wire(), resources: self.resources.to_wire() }
    }

    fn from_wire(room: pb::Room) -> Result<Self, Malformed> {
        Ok(Self { node: room.node.into(), resources: Wire::from_wire(room.resources)? })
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
            retry_after_seconds: self.retry_after.map_or(0, |time| time.as_secs().try_into().unwrap_or(0)),
            reserve: self.reserve.to_wire(),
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
            retry_after: Some(Duration::from_secs(wait.retry_after_seconds.into()))
                .filter(|time| !time.is_zero()),
            reserve: Wire::from_wire(wait.reserve)?,
        })
    }
}
