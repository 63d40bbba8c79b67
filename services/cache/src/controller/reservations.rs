//! Keeps a unit's reservation in the cluster state, charged to the unit's queue.

use ullage_model::{Change, Occupant};

use crate::{
    cluster_state::ClusterState,
    context::Context,
    key::UnitKey,
    lost_member::LostMember,
    queues::membership,
    unit::{is_for_replacement, occupant_for, reservation_for},
};

/// Adds a lost member's resources to the unit's reservation.
pub(super) fn reserve_for_replacement(key: &UnitKey, member: &LostMember, cx: &mut Context) {
    let reservation = reservation_for(key, member, cx.cluster.reserved_for(key).next());
    cx.cluster.apply(Change::Occupant(occupant_for(member, &reservation)));
    if cx.cluster.queues().of_reservation(key).is_none() {
        charge_reservation(key, cx);
    }
}

/// Charges the unit's reservation, if it has one, to the queue that the unit is in now.
pub(super) fn charge_reservation(key: &UnitKey, cx: &mut Context) {
    if !cx.cluster.queues().is_empty()
        && cx.store.has_unit(key)
        && cx.cluster.reserved_for(key).next().is_some()
        && let Ok(Some(queue)) = membership::queue_of(&cx.pods(key), cx.store, cx.cluster)
    {
        cx.cluster.charge_reservation(key, Some(queue));
    }
}

pub(super) fn reserved_beside_replacements<'a>(
    key: &UnitKey,
    cluster: &'a ClusterState,
) -> impl Iterator<Item = &'a Occupant> + use<'a> {
    cluster.reserved_for(key).filter(|occupant| !is_for_replacement(occupant))
}
