//! Takes reservations out of a dry run.

use ullage_model::{Transaction, UsableReservations};

/// Removes the reserved resources and nominated pods of the unit with the key `owner`.
pub(crate) fn remove_reservation(owner: &str, cluster: &mut Transaction) {
    for uid in Vec::from_iter(cluster.reserved_for(owner).map(|occupant| occupant.uid.clone())) {
        cluster.remove(&uid);
    }
}

pub(crate) fn remove_reservations(usable: &UsableReservations, cluster: &mut Transaction) {
    for owner in Vec::from_iter(usable.all(cluster).map(|it| it.unit.clone())) {
        remove_reservation(&owner, cluster);
    }
}
