//! What a placement takes, and so which more urgent units it could wrong.
//!
//! Without this, each of many preemptors would give way to the others, which have capacity of their own.

use ullage_model::{Cluster, Occupant, Place, Purpose, Resources, Unit};

use crate::key::{QueueOrder, UnitKey};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// Any unit could have used it.
    FreeCapacity,
    /// A unit that is nominated already has no need of it.
    Victims,
    /// Only a unit of a higher priority could have used it.
    OwnNomination,
}

impl Claim {
    pub(super) fn of(unit: &Unit, place: &Place, cluster: &Cluster) -> Self {
        let is_reserved = |node: &str, resources: &Resources| {
            let Some(id) = cluster.id(node) else { return false };
            let own =
                cluster.reserved_on(id).filter(|it| it.reservation().is_some_and(|it| it.unit == unit.key));
            resources.minus(&Resources::total(own.map(|it| &it.requests))).is_empty()
        };
        if is_nominated(&unit.key, cluster)
            && place.resources_by_node(unit).iter().all(|it| is_reserved(&it.node, &it.resources))
        {
            Self::OwnNomination
        } else if place.victims.is_empty() {
            Self::FreeCapacity
        } else {
            Self::Victims
        }
    }

    /// Whether a unit of the rank `order` must consider `other`, which is ahead of it in the queue.
    pub(super) fn concerns(
        self,
        order: &QueueOrder,
        other: &(QueueOrder, UnitKey),
        cluster: &Cluster,
    ) -> bool {
        match self {
            Self::FreeCapacity => true,
            Self::Victims => !is_nominated(&other.1, cluster),
            Self::OwnNomination => other.0.priority() > order.priority(),
        }
    }
}

fn is_nominated(key: &str, cluster: &Cluster) -> bool {
    let reservation = cluster.reserved_for(key).find_map(Occupant::reservation);
    reservation.is_some_and(|it| it.purpose == Purpose::Preempting)
}
