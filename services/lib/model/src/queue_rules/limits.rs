//! What refuses a placement: a queue's limit, and what other queues have reserved and do not use.

use std::fmt;

use super::QueueRequest;
use crate::{
    Cluster, Member, Name, Node, NodePool, Queues, Resources, Unit,
    cluster::account::{AccountId, ROOT, narrow, path},
    derived_labels,
};

/// When a request has to fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Horizon {
    /// Beside the pods that are terminating.
    Now,
    /// Once the pods that are terminating have gone.
    AfterTermination,
}

/// The kinds of amount that refuse a placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LimitKind {
    /// The queue's limit.
    Limit,
    /// The queue's guarantee, which its pods that opt out of preemption must fit in.
    NonPreemptible,
    /// The cluster's capacity, less what other queues have reserved. More nodes would help.
    ReservedByOthers,
}

/// Why a queue cannot take a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OverLimit {
    /// The kind of amount.
    pub kind: LimitKind,
    /// The key of the queue that has the amount: the request's own, or one above it. Empty for the cluster.
    pub queue: Name,
    /// The amount's name.
    pub resource: Name,
    /// The amount.
    pub limit: i64,
    /// How much of it the request could have.
    pub left: i64,
    /// How much the request asks for.
    pub asked: i64,
}

impl fmt::Display for OverLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, queue, resource, limit, left, asked } = self;
        let [limit, left, asked] = [limit, left, asked].map(|&it| Resources::quantity(resource, it));
        match kind {
            LimitKind::Limit => write!(f, "the queue {queue} has a limit of {limit} {resource}"),
            LimitKind::NonPreemptible => write!(
                f,
                "pods that cannot be preempted must fit in the queue {queue}'s guarantee of {limit} {resource}"
            ),
            LimitKind::ReservedByOthers => write!(f, "other queues have reserved {limit} idle {resource}"),
        }?;
        write!(f, ": {left} left, {asked} needed")
    }
}

/// What bears on one request beside the queues' use.
#[derive(Clone, Copy)]
struct Terms<'a> {
    horizon: Horizon,
    /// What is reserved for the request's own unit. `None` if no reservation is to count.
    own: Option<i128>,
    /// What else is taken of a queue's resource.
    beside: &'a dyn Fn(AccountId) -> i128,
}

impl Queues {
    /// Whether any amount could refuse `request`, whatever is in use.
    pub fn has_limit_for(&self, request: &QueueRequest) -> bool {
        let Some(leaf) = self.id(&request.queue) else { return false };
        path(&self.accounts, leaf).map(|id| &self.accounts[id]).any(|account| {
            request.is_non_preemptible && account.queue.guarantee_limits_non_preemptible
                || request.amounts.iter().any(|(name, _)| account.row(name).limit.is_some())
        })
    }

    /// Whether `request` is more than a limit, so that it cannot be placed whatever ends.
    pub fn is_too_large(&self, request: &QueueRequest) -> bool {
        let Some(leaf) = self.id(&request.queue) else { return false };
        path(&self.accounts, leaf).map(|id| &self.accounts[id]).any(|account| {
            let is_bounded = request.is_non_preemptible && account.queue.guarantee_limits_non_preemptible;
            request.amounts.iter().any(|(name, amount)| {
                let row = account.row(name);
                row.limit
                    .into_iter()
                    .chain(row.guaranteed.filter(|_| is_bounded))
                    .any(|most| most < amount.into())
            })
        })
    }

    /// Whether an amount on a node pool could keep the queue's pods off some nodes, whatever is in use.
    pub fn has_pool_limits(&self, key: &str) -> bool {
        let Some(leaf) = self.id(key).filter(|_| !self.pools.is_empty()) else { return false };
        let mut rows = path(&self.accounts, leaf).flat_map(|id| &self.accounts[id].rows);
        self.is_any_pool_reserved
            || rows.any(|(name, row)| NodePool::is_amount_name(name) && row.limit.is_some())
    }

    /// Checks that the queue with this key could be charged `amounts` more. No reservation counts.
    pub(crate) fn check_charge(
        &self,
        key: &str,
        amounts: &Resources,
        horizon: Horizon,
    ) -> Result<(), OverLimit> {
        let Some(leaf) = self.id(key) else { return Ok(()) };
        let terms = Terms { horizon, own: None, beside: &|_| 0 };
        amounts.iter().try_for_each(|(name, amount)| self.check_amount(leaf, name, amount, terms))
    }

    /// The lowest amount on the way up from `leaf` that has less than `asked` left.
    fn check_amount(&self, leaf: AccountId, name: &Name, asked: i64, terms: Terms) -> Result<(), OverLimit> {
        // What the queues so far have reserved and do not use. Taking it costs those above them nothing.
        let mut own_unused = 0;
        // The same, were it not for the unit's own reservation, and with terminating pods as the horizon has them.
        let (mut covered, own) = (0, terms.own.unwrap_or(0));
        for id in path(&self.accounts, leaf).chain([ROOT]) {
            let row = self.accounts[id].row(name);
            let unused_by_others = row.unused_below - own_unused;
            let terminating = if terms.horizon == Horizon::Now { row.terminating } else { 0 };
            let (kind, limit) = match id {
                ROOT if unused_by_others > 0 => {
                    (LimitKind::ReservedByOthers, Some(self.capacity.get(name).copied().unwrap_or(0)))
                }
                _ => (LimitKind::Limit, row.limit),
            };
            if let Some(limit) = limit {
                let pods = row.staying + terminating;
                let awaited = terms.own.map_or(0, |_| row.awaited);
                let beside = if id == ROOT { 0 } else { (terms.beside)(id) };
                let free = (limit - pods - awaited - row.unused_below).max(0) + own_unused - beside;
                // The unit's own reservation is no use while other pods are still in its place, and does not let it wait in
                // what others have reserved.
                let vacant = (limit - pods - unused_by_others).max(covered).min(limit - pods);
                let left = (own + free.max(0)).min(vacant);
                if left < asked.into() {
                    return Err(OverLimit {
                        kind,
                        queue: self.accounts[id].key.clone(),
                        resource: name.clone(),
                        limit: narrow(if id == ROOT { unused_by_others } else { limit }),
                        left: narrow(left),
                        asked,
                    });
                }
            }
            own_unused = (own_unused + row.unused_here()).min(row.unused());
            covered = covered.max(row.reserved - (row.settled() + terminating - own) - unused_by_others);
        }
        Ok(())
    }

    fn check_non_preemptible(&self, leaf: AccountId, name: &Name, asked: i64) -> Result<(), OverLimit> {
        for account in path(&self.accounts, leaf).map(|id| &self.accounts[id]) {
            let row = account.row(name);
            if let Some(limit) = row.guaranteed.filter(|_| account.queue.guarantee_limits_non_preemptible)
                && limit - row.non_preemptible < asked.into()
            {
                return Err(OverLimit {
                    kind: LimitKind::NonPreemptible,
                    queue: account.key.clone(),
                    resource: name.clone(),
                    limit: narrow(limit),
                    left: narrow(limit - row.non_preemptible),
                    asked,
                });
            }
        }
        Ok(())
    }
}

impl Unit {
    /// Checks that the queues can take `request`, which is this unit's.
    pub fn check_limits(
        &self,
        request: &QueueRequest,
        horizon: Horizon,
        cluster: &Cluster,
    ) -> Result<(), OverLimit> {
        self.check_limits_beside(request, horizon, |_, _| 0, cluster)
    }

    /// Like [`check_limits`](Self::check_limits). `beside` says how much more is taken of a queue's resource. A
    /// queue's own limit is named before what other queues have reserved.
    pub fn check_limits_beside(
        &self,
        request: &QueueRequest,
        horizon: Horizon,
        beside: impl Fn(&Name, &Name) -> i64,
        cluster: &Cluster,
    ) -> Result<(), OverLimit> {
        let queues = cluster.queues();
        let Some(leaf) = queues.id(&request.queue) else { return Ok(()) };
        let own = self.awaited(cluster);
        let starving = self.starving_to_respect(request, cluster);
        let mut by_others = Ok(());
        for (name, asked) in request.amounts.iter() {
            let beside = |id: AccountId| {
                let below =
                    starving.iter().filter(|(gang, _)| path(&queues.accounts, *gang).any(|it| it == id));
                let kept: i128 = below.filter_map(|(_, amounts)| amounts.get(name)).sum();
                kept + i128::from(beside(&queues.accounts[id].key, name))
            };
            let terms = Terms { horizon, own: Some(own.get(name).unwrap_or(0).into()), beside: &beside };
            if request.is_non_preemptible {
                queues.check_non_preemptible(leaf, name, asked)?;
            }
            match queues.check_amount(leaf, name, asked, terms) {
                Err(over) if over.kind == LimitKind::ReservedByOthers => by_others = by_others.and(Err(over)),
                result => result?,
            }
        }
        by_others
    }

    /// Whether there are pods whose preemption might bring the unit within the limit that it is `over`.
    pub fn may_preempt_for_limit(&self, over: &OverLimit, cluster: &Cluster) -> bool {
        let queues = cluster.queues();
        let Some(request) = self.queue_request(queues).filter(|it| !queues.is_too_large(it)) else {
            return false;
        };
        let has_own_victims = queues
            .id(&request.queue)
            .is_some_and(|leaf| queues.has_own_pods_below(leaf, self.victims_below()));
        over.kind != LimitKind::NonPreemptible
            && (has_own_victims || over.queue != request.queue && self.may_take_back(cluster))
    }
}

/// The node pools on which a pod's queue has too little left for it.
#[derive(Default)]
pub(crate) struct PoolLimits {
    /// Evicting a pod, or putting one back, could change the answer.
    pub(crate) has_limits: bool,
    full: Vec<(NodePool, OverLimit)>,
}

impl PoolLimits {
    /// The pod's own reservation must not be in `queues`. Those of others count once their victims have gone.
    pub(crate) fn of(member: &Member, queues: &Queues) -> Self {
        if queues.pools.is_empty() {
            return Self::default();
        }
        let key = derived_labels::queue_of(&member.labels).filter(|key| queues.has_pool_limits(key));
        let Some(leaf) = key.and_then(|key| queues.id(key)) else { return Self::default() };
        let check = |(name, amount)| {
            queues.check_amount(
                leaf,
                name,
                amount,
                Terms { horizon: Horizon::Now, own: None, beside: &|_| 0 },
            )?;
            queues.check_amount(
                leaf,
                name,
                amount,
                Terms { horizon: Horizon::AfterTermination, own: Some(0), beside: &|_| 0 },
            )
        };
        let full = queues.pools.iter().filter_map(|pool| {
            let mut amounts = pool.charge(&member.spec().requests).filter(|&(_, amount)| amount > 0);
            let over = amounts.find_map(|amount| check(amount).err())?;
            Some((pool.nodes.clone(), over))
        });
        Self { has_limits: true, full: full.collect() }
    }

    /// What keeps the pod off `node`.
    pub(crate) fn on(&self, node: &Node) -> Option<&OverLimit> {
        self.full.iter().find(|(pool, _)| pool.contains(node)).map(|(_, over)| over)
    }
}

impl OverLimit {
    /// What is lacking, to follow "insufficient".
    pub(crate) fn lacking(&self) -> Name {
        match self.kind {
            LimitKind::ReservedByOthers => {
                format!("{} that no other queue has reserved", self.resource).into()
            }
            _ => format!("{} in the queue {}", self.resource, self.queue).into(),
        }
    }
}
