//! The verdicts on decisions that the leader does not accept.

use std::fmt::Display;

use ullage_mesh::clip;
use ullage_model::{NodeResources, Unit, Violation};
use ullage_proto::cache::{Refusal, RefusalReason};

use crate::{cluster_state::ClusterState, metrics::DecisionOutcome, queue::Cause};

/// The decision is about a unit or a term that has changed.
pub(super) fn stale(message: &str) -> Refusal {
    refusal(RefusalReason::Stale, message)
}

/// The decision does not fit the cluster as it is now.
pub(super) fn conflict(message: &str) -> Refusal {
    refusal(RefusalReason::Conflict, message)
}

/// The decision is wrong in any cluster.
pub(super) fn invalid(message: impl Display) -> Refusal {
    refusal(RefusalReason::Invalid, &message.to_string())
}

pub(super) fn of_violation(violation: &Violation, unit: &Unit, reserve: &[NodeResources]) -> Refusal {
    let (reason, uid, node) = match violation {
        Violation::TooFew { .. }
        | Violation::RoleShort(_)
        | Violation::TooLittle(_)
        | Violation::BadReservation => (RefusalReason::Invalid, "", ""),
        Violation::NotAMember(uid) => (RefusalReason::Invalid, &**uid, ""),
        Violation::BadVictim { uid, .. } => (RefusalReason::Conflict, &**uid, ""),
        Violation::DoesNotFit { placement, .. } => {
            (RefusalReason::Conflict, &*placement.uid, &*placement.node)
        }
        Violation::OutsideDomain(node)
        | Violation::NotSelected(node)
        | Violation::NoRoomToReserve { node, .. } => (RefusalReason::Conflict, "", &**node),
    };
    Refusal { uid: clip(uid), node: clip(node), ..refusal(reason, &violation.describe(unit, reserve)) }
}

pub(super) fn outcome(refusal: &Refusal) -> DecisionOutcome {
    match refusal.reason() {
        RefusalReason::Stale => DecisionOutcome::Stale,
        RefusalReason::Conflict => DecisionOutcome::Conflict,
        _ => DecisionOutcome::Invalid,
    }
}

/// Why the unit goes back to the queue. `assigned_at` is the position in the cluster's events when it was assigned.
pub(super) fn cause(refusal: &Refusal, assigned_at: u64, cluster: &ClusterState) -> Cause {
    if refusal.reason() != RefusalReason::Conflict {
        return Cause::Error;
    }
    let node = cluster.occupant(&refusal.uid).map_or(refusal.node.as_str(), |victim| &victim.node);
    let has_node_changed = cluster.events().since(assigned_at).is_none_or(|mut events| {
        events.any(|(_, event)| event.node().is_some_and(|changed| changed == node))
    });
    if has_node_changed { Cause::LostRace } else { Cause::Conflict }
}

fn refusal(reason: RefusalReason, message: &str) -> Refusal {
    Refusal { reason: reason.into(), message: clip(message), ..Refusal::default() }
}
