//! What is decided about a unit.

use std::time::Duration;

use ullage_model::{Movable, NodeResources, Place, Placement, Wait, WaitReason};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, wire};

wire! { Place => pb::Place, convert { placements, reserve, victims } copy {} always {} }
wire! { Placement => pb::Placement, convert { uid, node } copy {} always {} }
wire! { NodeResources => pb::Room, convert { node, resources } copy {} always {} }

impl Wire for Movable {
    type Message = pb::MovablePod;

    fn to_wire(&self) -> pb::MovablePod {
        pb::MovablePod { uid: self.uid.to_wire(), replacement: Some(self.replacement.to_wire()) }
    }

    fn from_wire(message: pb::MovablePod) -> Result<Self, Malformed> {
        Ok(Self::from_parts(message.uid.into(), super::or_default(message.replacement)?))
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
        let wakes = [
            (self.wake_on_room, pb::Wake::Room),
            (self.wake_on_topology, pb::Wake::Topology),
            (self.wake_on_peers, pb::Wake::Peers),
        ];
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
            wake_on_peers: wait.wake_on().any(|wake| wake == pb::Wake::Peers),
            retry_after: Some(Duration::from_secs(wait.retry_after_seconds.into()))
                .filter(|time| !time.is_zero()),
            reserve: Wire::from_wire(wait.reserve)?,
        })
    }
}
