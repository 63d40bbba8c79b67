//! How a queue's use compares with what it is given. That decides which unit is next, and who may preempt whom.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use super::QueueRequest;
use crate::{
    Cluster, Name, NodePool, Occupant, Purpose, Queues, Reservation, ReservationAccess, Resources, Unit,
    cluster::account::{Account, AccountId, Row, path},
    resources::is_device,
};

/// Where some pods leave their queue, counting them as used. The best is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Standing {
    /// A guarantee on a node pool names something that they use only there, and the queue is within each such amount.
    PoolGuaranteed,
    /// The guarantee names something that they use, and the queue is within each such amount and its share of it.
    /// Unless that is a device, they also keep out of what other queues are guaranteed.
    Guaranteed,
    /// The queue is within its share of all that they use.
    Share,
    /// None of those.
    Over,
}

/// To follow "it is".
impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PoolGuaranteed => "within its guarantee on a node pool",
            Self::Guaranteed => "within its guarantee",
            Self::Share => "within its share",
            Self::Over => "over its share",
        })
    }
}

/// A queue's place among its siblings, for one request. The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueRank {
    standing: Standing,
    order: Reverse<i32>,
    /// The most that it uses of its share of any resource, in millionths.
    share_used: u64,
}

impl Account {
    /// The standing for pods that ask for `amounts`, if the use of each resource were greater by `more`.
    pub(super) fn standing(&self, amounts: &Resources, more: impl Fn(&Name, i64) -> i128) -> Standing {
        // `None` until a guarantee names something.
        let (mut on_pools, mut on_cluster, mut is_within_share) = (None, None, true);
        let (mut has_guaranteed_device, mut uses_others_guarantee) = (false, false);
        for (name, amount) in amounts.iter().filter(|&(_, amount)| amount > 0) {
            let row = self.row(name);
            let used = row.settled() + more(name, amount);
            let is_entitled = row.entitlement().is_none_or(|most| used <= most);
            is_within_share &= is_entitled;
            let is_within =
                row.guaranteed.filter(|&amount| amount > 0).map(|most| is_entitled && used <= most);
            match is_within {
                Some(is_within) if NodePool::is_amount_name(name) => {
                    let is_all = amounts.get(NodePool::resource_of(name)).is_none_or(|all| all <= amount);
                    on_pools = Some(on_pools.unwrap_or(true) && is_within && is_all);
                }
                Some(is_within) => {
                    on_cluster = Some(on_cluster.unwrap_or(true) && is_within);
                    has_guaranteed_device |= is_device(name);
                }
                None => {
                    uses_others_guarantee |= (is_device(name) || !is_entitled) && self.promised.contains(name)
                }
            }
        }
        match (on_pools, on_cluster) {
            (Some(true), _) => Standing::PoolGuaranteed,
            // A GPU brings the CPU that its pod needs with it. But a guarantee of CPU is no claim on GPUs.
            (_, Some(true)) if has_guaranteed_device || !uses_others_guarantee => Standing::Guaranteed,
            _ if is_within_share => Standing::Share,
            _ => Standing::Over,
        }
    }

    /// The standing once `amounts` are added.
    pub(super) fn standing_with(&self, amounts: &Resources, own: &Resources) -> Standing {
        self.standing(amounts, |name, amount| i128::from(amount) - i128::from(own.get(name).unwrap_or(0)))
    }
}

/// The two children of the common ancestor. `None` if one of the queues is above the other, or they are the same.
pub(super) fn sides(
    accounts: &[Arc<Account>],
    ours: AccountId,
    theirs: AccountId,
) -> Option<(AccountId, AccountId)> {
    path(accounts, ours)
        .find_map(|our_side| {
            let their_side =
                path(accounts, theirs).find(|&id| accounts[id].parent == accounts[our_side].parent)?;
            Some((our_side, their_side))
        })
        .filter(|(our_side, their_side)| our_side != their_side)
}

impl Queues {
    /// The rank of the queue with this key for a request of its own or from below it. `beside` says how much more it
    /// is about to use of a resource.
    pub fn rank(&self, key: &str, amounts: &Resources, beside: impl Fn(&Name) -> i64) -> QueueRank {
        let Some(account) = self.id(key).map(|id| &self.accounts[id]) else {
            return QueueRank { standing: Standing::Over, order: Reverse(0), share_used: u64::MAX };
        };
        let share_used = |(name, row): &(Name, Row)| {
            let used = row.settled() + i128::from(beside(name));
            Some((used * 1_000_000 / row.share?.max(1)).try_into().unwrap_or(u64::MAX))
        };
        QueueRank {
            standing: account.standing(amounts, |name, amount| i128::from(amount) + i128::from(beside(name))),
            order: Reverse(account.queue.order),
            share_used: account.rows.iter().filter_map(share_used).max().unwrap_or(0),
        }
    }

    /// Whether `first` would be served before `second`. False if they are of one queue, or tie.
    pub fn goes_before(&self, first: &QueueRequest, second: &QueueRequest) -> bool {
        let ids = self.id(&first.queue).zip(self.id(&second.queue));
        ids.and_then(|(ours, theirs)| sides(&self.accounts, ours, theirs)).is_some_and(|(ours, theirs)| {
            let rank =
                |id: AccountId, it: &QueueRequest| self.rank(&self.accounts[id].key, &it.amounts, |_| 0);
            rank(ours, first) < rank(theirs, second)
        })
    }

    /// The standing of the queue with this key for pods that are in it or below it already, and that use `charge`.
    pub fn standing_of_running(&self, key: &str, charge: &Resources) -> Option<Standing> {
        Some(self.accounts[self.id(key)?].standing(charge, |_, _| 0))
    }
}

/// Which reservations one unit may use. It stays right while the unit's members are assumed.
pub struct UsableReservations<'a> {
    unit: &'a Unit,
    /// `None` if the unit is in no queue.
    queue: Option<&'a Name>,
    /// The keys of the starving gangs whose queues have a worse standing.
    outranked: Vec<Name>,
    /// The keys of the starving gangs that have reserved the unit's nominated nodes. Its victims were not evicted for
    /// them, so only a higher priority in the same queue keeps those.
    on_nominated_nodes: BTreeSet<Name>,
    /// The date by which the unit has ended, if it may backfill.
    end: Option<i64>,
}

impl UsableReservations<'_> {
    /// These, and the reservations of starving units that do not start before `end`.
    #[must_use]
    pub fn with_backfill(self, end: Option<i64>) -> Self {
        Self { end, ..self }
    }

    /// Priority counts only within a queue.
    pub fn includes(&self, reservation: &Reservation, cluster: &Cluster) -> bool {
        if let Some(end) = self.end
            && reservation.purpose == Purpose::Starving
            && cluster.backfill_dates().get(&reservation.unit).is_some_and(|&date| end <= date)
        {
            return true;
        }
        let is_in_the_way =
            reservation.purpose == Purpose::Starving && self.on_nominated_nodes.contains(&reservation.unit);
        match self.queue.and_then(|ours| Some((ours, cluster.queues().of_reservation(&reservation.unit)?))) {
            Some((ours, theirs)) if ours != theirs && reservation.unit != self.unit.key => {
                is_in_the_way
                    || self.unit.precedence.allows(reservation.purpose)
                    || reservation.purpose == Purpose::Starving && self.outranked.contains(&reservation.unit)
            }
            _ => {
                self.unit.may_take(reservation) || is_in_the_way && reservation.priority == self.unit.priority
            }
        }
    }

    /// Each of the cluster's reservations that the unit may use, in the order of the units' keys.
    pub fn all<'c>(&'c self, cluster: &'c Cluster) -> impl Iterator<Item = &'c Reservation> {
        let Unit { key, priority, precedence, .. } = self.unit;
        let may_be_usable = |theirs, purpose| {
            theirs < *priority
                || precedence.allows(purpose)
                || purpose == Purpose::Starving
                    && !(self.outranked.is_empty()
                        && self.on_nominated_nodes.is_empty()
                        && self.end.is_none())
        };
        cluster.reservations_like(key, may_be_usable).filter(|it| self.includes(it, cluster))
    }

    /// Whether the unit has a higher priority in the same queue as a starving gang, or else a better standing.
    pub fn outranks(&self, starving: &Reservation, cluster: &Cluster) -> bool {
        match self.queue.zip(cluster.queues().of_reservation(&starving.unit)) {
            Some((ours, theirs)) if ours != theirs => self.outranked.contains(&starving.unit),
            _ => starving.priority < self.unit.priority,
        }
    }

    /// Whether the unit may use another queue's reservation because of its standing.
    pub fn has_any_by_standing(&self) -> bool {
        !self.outranked.is_empty()
    }
}

impl ReservationAccess {
    /// Whether a unit may use such a reservation whatever their priorities.
    pub(crate) fn allows(self, purpose: Purpose) -> bool {
        match self {
            Self::Ordinary => false,
            Self::Running => purpose == Purpose::Starving,
            Self::PartBound => purpose != Purpose::Preempting,
        }
    }
}

impl Unit {
    /// The standing of the unit's own queue, were its minimum placed.
    pub fn standing(&self, cluster: &Cluster) -> Option<Standing> {
        let queues = cluster.queues();
        let request = self.queue_request(queues)?;
        Some(
            queues.accounts[queues.id(&request.queue)?]
                .standing_with(&request.amounts, &self.awaited(cluster)),
        )
    }

    /// Whether `request`, which is this unit's, would take its queue or one above it over its share.
    pub fn would_be_over(&self, request: &QueueRequest, cluster: &Cluster) -> bool {
        let (queues, own) = (cluster.queues(), self.awaited(cluster));
        let mut path = queues.id(&request.queue).into_iter().flat_map(|leaf| path(&queues.accounts, leaf));
        path.any(|id| queues.accounts[id].standing_with(&request.amounts, &own) == Standing::Over)
    }

    /// Like [`may_take`](Self::may_take), for a cluster that may have queues. No member may be in it yet.
    pub fn usable_reservations(&self, cluster: &Cluster) -> UsableReservations<'_> {
        let queues = cluster.queues();
        let queue = if queues.is_empty() { None } else { self.queue() };
        let request = if queues.starving.is_empty() { None } else { self.queue_request(queues) };
        let outranked = request.map(|request| self.outranked_gangs(&request, cluster)).unwrap_or_default();
        UsableReservations {
            unit: self,
            queue,
            outranked,
            on_nominated_nodes: self.starving_on_nominated_nodes(cluster),
            end: None,
        }
    }

    fn starving_on_nominated_nodes(&self, cluster: &Cluster) -> BTreeSet<Name> {
        let own = cluster.reserved_for(&self.key);
        let nominated = own.filter(|it| it.reservation().is_some_and(|it| it.purpose == Purpose::Preempting));
        let nodes = BTreeSet::from_iter(nominated.filter_map(|it| cluster.id(&it.node)));
        let there =
            nodes.into_iter().flat_map(|id| cluster.reserved_on(id)).filter_map(Occupant::reservation);
        there.filter(|it| it.purpose == Purpose::Starving).map(|it| it.unit.clone()).collect()
    }

    /// The queue and the amounts of each starving gang's reservation that this unit may not use.
    pub(super) fn starving_to_respect<'c>(
        &self,
        request: &QueueRequest,
        cluster: &'c Cluster,
    ) -> Vec<(AccountId, &'c BTreeMap<Name, i128>)> {
        let starving = &cluster.queues().starving;
        if starving.is_empty() {
            return Vec::new();
        }
        let usable = UsableReservations {
            unit: self,
            queue: self.queue(),
            outranked: self.outranked_gangs(request, cluster),
            on_nominated_nodes: self.starving_on_nominated_nodes(cluster),
            end: None,
        };
        let is_usable = |key: &Name| {
            let mut reservations = cluster.reserved_for(key).filter_map(|it| it.reservation());
            reservations.next().is_some_and(|it| usable.includes(it, cluster))
        };
        starving.iter().filter(|(key, _)| !is_usable(key)).map(|(_, (id, amounts))| (*id, amounts)).collect()
    }

    fn outranked_gangs(&self, request: &QueueRequest, cluster: &Cluster) -> Vec<Name> {
        let queues = cluster.queues();
        let Some(leaf) = queues.id(&request.queue) else { return Vec::new() };
        let (own, none) = (self.awaited(cluster), Resources::default());
        let is_outranked = |(gang, amounts): &(AccountId, BTreeMap<Name, i128>)| {
            let amounts = amounts
                .iter()
                .map(|(name, &amount)| (name.clone(), crate::cluster::account::narrow(amount)))
                .collect();
            sides(&queues.accounts, leaf, *gang).is_some_and(|(ours, theirs)| {
                queues.accounts[ours].standing_with(&request.amounts, &own)
                    < queues.accounts[theirs].standing_with(&amounts, &none)
            })
        };
        queues.starving.iter().filter(|(_, gang)| is_outranked(gang)).map(|(key, _)| key.clone()).collect()
    }
}
