//! A copy of a cache's state, with the owner's own unconfirmed placements on top.

use std::time::SystemTime;

use foldhash::HashMap;
use tonic::{Status, Streaming};
use ullage_mesh::{Channel, long_lived};
use ullage_model::{
    Allocation, Change, Cluster, Name, Occupant, Place, Purpose, QueueChange, Unit, Wait,
    devices::DeviceChange,
};
use ullage_proto::cache::{
    BackfillChange, Cursor, WatchRequest, WatchResponse, cache_service_client::CacheServiceClient,
    change::Kind,
};

use crate::{Malformed, Wire};

/// Why a mirror stopped following its cache.
#[derive(Debug, thiserror::Error)]
pub enum MirrorError {
    /// The call failed.
    #[error("the watch failed")]
    Failed(#[from] Status),
    /// The cache ended the stream.
    #[error("the cache ended the watch")]
    Ended,
    /// The cache sent something that cannot be read.
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

/// A scheduler's copy of a cache's cluster state, kept up to date by a watch.
///
/// The scheduler's own decisions are assumed at once, and last until the cache confirms or refuses them.
#[derive(Debug, Default)]
pub struct Mirror {
    cluster: Cluster,
    /// `None` until a snapshot is whole.
    cursor: Option<Cursor>,
    /// By UID: the occupants that the cache has not yet confirmed, with the decision that added each.
    assumed: HashMap<Name, u64>,
    /// By UID: the victims that only this mirror counts as terminating so far.
    victims: HashMap<Name, Victim>,
    /// By UID: the reservations that only this mirror counts as used so far, with the decision that used each.
    used: HashMap<Name, (u64, Occupant)>,
    /// By unit key: the reservations that only this mirror charges to a queue so far, with the decision that made each.
    charged: HashMap<Name, u64>,
    stream: Option<Streaming<WatchResponse>>,
}

/// What it takes to undo an assumed eviction.
#[derive(Debug)]
struct Victim {
    decision: u64,
    before: Occupant,
    /// The keys of the budgets that the eviction was counted against.
    budgets: Vec<Name>,
}

impl Mirror {
    /// Starts following `cache`, from where this mirror left off if the cache still can.
    ///
    /// Whatever was assumed is dropped: if the cache took it, it is in the stream.
    pub async fn follow(&mut self, cache: &mut CacheServiceClient<Channel>) -> Result<(), MirrorError> {
        self.stream = None;
        self.forget_all();
        self.stream =
            Some(cache.watch(long_lived(WatchRequest { resume_from: self.cursor })).await?.into_inner());
        Ok(())
    }

    /// Applies the next message from the cache. Safe to cancel.
    pub async fn advance(&mut self) -> Result<(), MirrorError> {
        let stream = self.stream.as_mut().ok_or(MirrorError::Ended)?;
        let response = stream.message().await?.ok_or(MirrorError::Ended)?;
        Ok(self.apply(response)?)
    }

    /// Applies one message of a watch.
    pub fn apply(&mut self, response: WatchResponse) -> Result<(), Malformed> {
        if response.reset {
            self.cluster = Cluster::default();
            self.assumed.clear();
            self.victims.clear();
            self.used.clear();
            self.charged.clear();
        }
        // A message that is only half applied leaves nothing to resume from.
        self.cursor = None;
        // A kind of change from a newer cache concerns rules that this mirror's owner does not apply.
        let mut to_queues = Vec::new();
        for change in response.changes.into_iter().filter(|change| change.kind.is_some()) {
            if matches!(change.kind, Some(Kind::Queue(_) | Kind::QueueShare(_) | Kind::ReservationQueue(_))) {
                let change = QueueChange::from_wire(change)?;
                if let QueueChange::Reservation(unit, _) = &change {
                    self.charged.remove(unit);
                }
                to_queues.push(change);
                continue;
            }
            if matches!(
                change.kind,
                Some(Kind::Slice(_) | Kind::DeviceClass(_) | Kind::ClaimSpec(_) | Kind::AllocatedClaim(_))
            ) {
                self.cluster.apply_to_devices(DeviceChange::from_wire(change)?);
                continue;
            }
            if let Some(Kind::Backfill(BackfillChange { unit, until })) = change.kind {
                self.cluster.set_backfill_date(unit.into(), (until != 0).then_some(until));
                continue;
            }
            let change = Change::from_wire(change)?;
            match &change {
                Change::Occupant(Occupant { uid, .. }) | Change::OccupantRemoved(uid) => {
                    self.assumed.remove(uid);
                    self.used.remove(uid);
                    if let Some(victim) = self.victims.remove(uid) {
                        refund_budgets(&victim.budgets, &mut self.cluster);
                    }
                }
                Change::Budget(key, _) => {
                    for victim in self.victims.values_mut() {
                        victim.budgets.retain(|spent| spent != key);
                    }
                }
                _ => {}
            }
            self.cluster.apply(change);
        }
        // Together, because a change to the tree counts every pod again. The result does not depend on the order.
        self.cluster.apply_to_queues(to_queues);
        self.cursor = response.cursor;
        Ok(())
    }

    /// The position in the cache's history, once a snapshot is whole.
    pub fn cursor(&self) -> Option<Cursor> {
        self.cursor
    }

    /// Whether the mirror has everything up to `position`.
    pub fn has_reached(&self, position: Cursor) -> bool {
        self.cursor
            .is_some_and(|own| own.incarnation == position.incarnation && own.sequence >= position.sequence)
    }

    /// The cluster state, with the assumed decisions.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// See [`Cluster::set_date`]. A snapshot undoes it.
    pub fn set_date(&mut self, date: SystemTime) {
        self.cluster.set_date(date);
    }

    /// The cluster state, with no more changes to come.
    pub fn into_cluster(self) -> Cluster {
        self.cluster
    }

    /// A copy of the cluster state, to try things on.
    pub fn copy(&self) -> Cluster {
        let (own, mut copy) = (&self.cluster, Cluster::default());
        copy.set_date(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(own.date().unsigned_abs()));
        copy.apply_to_queues(own.queues().snapshot());
        for change in own.devices().snapshot() {
            copy.apply_to_devices(change);
        }
        for change in own.snapshot() {
            copy.apply(change);
        }
        for (unit, &date) in own.backfill_dates() {
            copy.set_backfill_date(unit.clone(), Some(date));
        }
        copy
    }

    /// Lets `place` assume the pods of `unit`, adds the resources that it reserves, and marks its victims as
    /// terminating. That lasts until a change from the cache replaces it, or until `decision` is [forgotten](Self::forget).
    pub fn assume(
        &mut self,
        decision: u64,
        unit: &Unit,
        place: impl FnOnce(&mut Cluster) -> Result<Place, Wait>,
    ) -> Result<Place, Wait> {
        let outcome = place(&mut self.cluster);
        let (placements, to_reserve, purpose) = match &outcome {
            Ok(place) if !place.victims.is_empty() => {
                (&[][..], place.resources_by_node(unit), Purpose::Preempting)
            }
            Ok(place) => (&place.placements[..], place.reserve.clone(), Purpose::LateMembers),
            Err(wait) => (&[][..], wait.reserve.clone(), Purpose::Starving),
        };
        self.assumed.extend(placements.iter().map(|placement| (placement.uid.clone(), decision)));
        let plan = outcome.as_ref().ok().filter(|place| !place.victims.is_empty());
        if !placements.is_empty() {
            self.assume_used(unit, decision);
        }
        // Only the cache may change a reservation that it has made, since a refusal could not restore it.
        if !to_reserve.is_empty() && self.cluster.reserved_for(&unit.key).next().is_none() {
            if let Some(queue) = unit.queue()
                && self.cluster.queues().of_reservation(&unit.key).is_none()
            {
                self.charged.insert(unit.key.clone(), decision);
                self.cluster
                    .apply_to_queues([QueueChange::Reservation(unit.key.clone(), Some(queue.clone()))]);
            }
            let nominated = plan.map(|place| nominated(unit, place)).unwrap_or_default();
            for occupant in unit.reservation(purpose).occupants(&to_reserve).chain(nominated) {
                self.assumed.insert(occupant.uid.clone(), decision);
                self.cluster.apply(Change::Occupant(occupant));
            }
        }
        for uid in plan.iter().flat_map(|place| &place.victims) {
            self.assume_evicted(uid, decision);
        }
        outcome
    }

    /// Undoes a decision that the cache refused.
    pub fn forget(&mut self, decision: u64) {
        self.forget_where(|made_by| made_by == decision);
    }

    /// Undoes every decision that the cache has not confirmed. Call it before following another stream.
    pub fn forget_all(&mut self) {
        self.forget_where(|_| true);
    }

    /// A commit ends what was reserved for its pods. Counted twice, they would make the next unit preempt for nothing.
    fn assume_used(&mut self, unit: &Unit, decision: u64) {
        let is_ended = |reserved: &&Occupant| {
            !self.assumed.contains_key(&reserved.uid)
                && reserved.reservation().is_some_and(|it| it.purpose != Purpose::LateMembers)
        };
        for reserved in Vec::from_iter(self.cluster.reserved_for(&unit.key).filter(is_ended).cloned()) {
            self.cluster.apply(Change::OccupantRemoved(reserved.uid.clone()));
            self.used.insert(reserved.uid.clone(), (decision, reserved));
        }
    }

    fn assume_evicted(&mut self, uid: &Name, decision: u64) {
        let changes = self.cluster.changes_of_evicting(uid);
        if changes.is_empty() {
            return;
        }
        let Some(before) = self.cluster.occupant(uid).cloned() else { return };
        let mut budgets = Vec::new();
        for change in changes {
            if let Change::Budget(key, _) = &change {
                budgets.push(key.clone());
            }
            self.cluster.apply(change);
        }
        self.victims.insert(uid.clone(), Victim { decision, before, budgets });
    }

    fn forget_where(&mut self, is_forgotten: impl Fn(u64) -> bool) {
        for (uid, _) in self.assumed.extract_if(|_, decision| is_forgotten(*decision)) {
            self.cluster.apply(Change::OccupantRemoved(uid));
        }
        let charged = self.charged.extract_if(|_, decision| is_forgotten(*decision));
        self.cluster.apply_to_queues(charged.map(|(unit, _)| QueueChange::Reservation(unit, None)));
        for (_, (_, reserved)) in self.used.extract_if(|_, (decision, _)| is_forgotten(*decision)) {
            self.cluster.apply(Change::Occupant(reserved));
        }
        for (_, victim) in self.victims.extract_if(|_, victim| is_forgotten(victim.decision)) {
            refund_budgets(&victim.budgets, &mut self.cluster);
            self.cluster.apply(Change::Occupant(victim.before));
        }
    }
}

/// The members as nominated pods, so that the next unit respects their ports and anti-affinity.
fn nominated(unit: &Unit, place: &Place) -> Vec<Occupant> {
    let members: HashMap<_, _> = unit.members.iter().map(|member| (&member.uid, member)).collect();
    let assumed = place.placements.iter().filter_map(|placement| {
        Some(unit.assumed_pod(members.get(&placement.uid)?, placement.node.clone(), Allocation::default()))
    });
    assumed.map(|pod| unit.reservation(Purpose::Preempting).nominated_pod(pod)).collect()
}

/// Lets each of the budgets allow one more eviction.
fn refund_budgets(budgets: &[Name], cluster: &mut Cluster) {
    for key in budgets {
        if let Some(budget) = cluster.budget(key) {
            cluster.apply(Change::Budget(key.clone(), Some(budget.after_cancelled_eviction())));
        }
    }
}
