//! Room that is kept for a starving gang or for late members. Like holds, it ends with the term.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashSet;
use humantime::format_duration;
use tokio::time::Instant;
use ullage_model::{Change, Name, Occupant, Place, Purpose, Resources, Unit, Wait, WaitReason};

use super::{Leader, sorted};
use crate::state::{
    ClusterState, PodStore,
    store::{UnitPods, condition, is_group},
};

/// A group's own timeout is a user's word, and must not keep the cluster's room for longer.
const MAX_LATE_MEMBER_TIME: Duration = Duration::from_secs(3600);

impl Leader {
    /// After a commit: keeps what `place` reserves, or shrinks what was kept by what it places.
    pub(super) fn reserve_for_late_members(
        &mut self,
        unit: &Unit,
        place: &Place,
        census: &UnitPods,
        cluster_state: &mut ClusterState,
        now: Instant,
    ) {
        self.stop_starving(&unit.key, "used", cluster_state);
        if !place.reserve.is_empty() {
            let timeout = census.group.and_then(|group| group.terms.timeout);
            let time = timeout.map_or(self.times.late_members, |time| time.min(MAX_LATE_MEMBER_TIME));
            self.late_members.insert(unit.key.clone(), now + time);
            replace(
                &unit.key,
                unit.reservation(Purpose::LateMembers).occupants(&place.reserve),
                cluster_state,
            );
            let total = Resources::total(place.reserve.iter().map(|room| &room.resources));
            let message =
                format!("the rest of minResources is kept for up to {}: {total}", format_duration(time));
            self.groups.tell(&unit.key, census.group, ("Normal", condition("Reserved", &message)), now);
        } else if self.late_members.contains_key(&unit.key) {
            let cluster = cluster_state.cluster();
            let placed = place.placements.iter().filter_map(|placement| cluster.occupant(&placement.uid));
            let left = shrunk(cluster.reserved_for(&unit.key), placed);
            if left.is_empty() {
                self.late_members.remove(&unit.key);
                self.metrics.reservations.count("used");
            }
            replace(&unit.key, left.into_iter(), cluster_state);
        }
    }

    /// After a wait: counts it towards the gang's turn, or keeps the room that it names. Returns its message.
    pub(super) fn reserve_for_starving(
        &mut self,
        unit: &Unit,
        wait: &Wait,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> String {
        let key = &unit.key;
        if unit.is_starving && !wait.reserve.is_empty() {
            if let Some(outranked) = self.starvation.begin_turn(key, now) {
                self.unreserve(&outranked, "given up", cluster_state);
            }
            replace(key, unit.reservation(Purpose::Starving).occupants(&wait.reserve), cluster_state);
            let (nodes, time) = (wait.reserve.len(), format_duration(self.starvation.length_of_turn(key)));
            return format!(
                "room on {nodes} node(s) is reserved for this group, for up to {time}; {}",
                wait.message
            );
        }
        if unit.is_starving {
            self.starvation.pass(key, now);
            self.unreserve(key, "given up", cluster_state);
        } else if let Some(rank) = self.queue.rank(key).filter(|rank| rank.is_ordinary)
            && wait.reason != WaitReason::Refused
            && is_group(key)
            && !self.late_members.contains_key(key)
            && !store.census(key, cluster_state.cluster()).shortfall().is_met()
        {
            self.starvation.waits(key, rank, now);
        }
        wait.message.clone()
    }

    /// Ends what is kept for a gang that no longer has use for it.
    pub(super) fn drop_unused_room(
        &mut self,
        key: &Name,
        census: &UnitPods,
        is_placing: bool,
        cluster_state: &mut ClusterState,
    ) {
        if !is_placing || census.shortfall().is_met() {
            self.stop_starving(key, "given up", cluster_state);
        }
        if census.live().next().is_none() && self.late_members.remove(key).is_some() {
            self.unreserve(key, "given up", cluster_state);
        }
    }

    pub(super) fn review_reservations(&mut self, cluster_state: &mut ClusterState, now: Instant) {
        for key in sorted(self.late_members.extract_if(|_, until| *until <= now).map(|(key, _)| key)) {
            self.unreserve(&key, "lapsed", cluster_state);
        }
        self.starvation
            .end_lapsed_turn(now)
            .into_iter()
            .for_each(|key| self.unreserve(&key, "lapsed", cluster_state));
        self.changed.extend(self.starvation.call_next(cluster_state.events().lasting_changes(), now));
    }

    pub(super) fn stop_starving(
        &mut self,
        key: &Name,
        outcome: &'static str,
        cluster_state: &mut ClusterState,
    ) {
        if self.starvation.forget(key) {
            self.unreserve(key, outcome, cluster_state);
        }
    }

    pub(super) fn unreserve(&mut self, key: &Name, outcome: &'static str, cluster_state: &mut ClusterState) {
        if cluster_state.cluster().reserved_for(key).next().is_some() {
            self.metrics.reservations.count(outcome);
        }
        replace(key, std::iter::empty(), cluster_state);
        self.changed.insert(key.clone());
    }
}

/// Makes `occupants` all that is kept for the unit. What stays the same causes no change.
pub(super) fn replace(
    key: &str,
    occupants: impl Iterator<Item = Occupant>,
    cluster_state: &mut ClusterState,
) {
    let mut gone: HashSet<Name> =
        cluster_state.cluster().reserved_for(key).map(|kept| kept.uid.clone()).collect();
    for occupant in occupants {
        gone.remove(&occupant.uid);
        cluster_state.apply(Change::Occupant(occupant));
    }
    for uid in sorted(gone) {
        cluster_state.apply(Change::OccupantRemoved(uid));
    }
}

/// Takes each pod's requests from what is kept on its own node, and the rest from the others.
fn shrunk<'a>(
    kept: impl Iterator<Item = &'a Occupant>,
    placed: impl Iterator<Item = &'a Occupant>,
) -> Vec<Occupant> {
    let mut kept: BTreeMap<&Name, Occupant> = kept.map(|kept| (&kept.node, kept.clone())).collect();
    let pay = |kept: &mut Occupant, owed: &Resources| {
        let unpaid = owed.minus(&kept.requests);
        kept.requests = kept.requests.minus(owed);
        unpaid
    };
    let mut owed = Resources::default();
    for pod in placed {
        owed = owed.plus(
            &kept.get_mut(&pod.node).map_or_else(|| pod.requests.clone(), |own| pay(own, &pod.requests)),
        );
    }
    kept.values_mut().rev().for_each(|other| owed = pay(other, &owed));
    kept.into_values().filter(|kept| !kept.requests.is_empty()).collect()
}
