//! The arithmetic of a tree of queues. Where the rules leave a doubt, each function says on which side it errs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Reserved, fit::Occupancy};
use crate::{
    objects::{Objects, PodId},
    scenario::{Amounts, Queue, Quota, Resource, Workload},
};

pub(super) const DEFAULT_QUEUE: &str = "default";

/// A node pool, by its zone, or with `None` the whole cluster.
pub(super) type Scope = Option<u32>;
/// By queue: its share of each resource of which it gets less than it asks for.
pub(super) type Shares = BTreeMap<String, BTreeMap<Resource, i64>>;

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    WithinPool,
    WithinGuarantee,
    WithinShare,
    Over,
}

/// The name of the workload's queue, unless it is the other scheduler's.
pub(super) fn queue_of(workload: &Workload) -> Option<&str> {
    (!workload.is_for_other_scheduler).then(|| workload.queue.as_deref().unwrap_or(DEFAULT_QUEUE))
}

fn asked(requests: Amounts) -> impl Iterator<Item = Resource> {
    Resource::ALL.into_iter().filter(move |&resource| requests.of(resource) > 0)
}

fn quota(queue: &Queue, scope: Scope) -> Option<&Quota> {
    scope.map_or(Some(&queue.quota), |zone| queue.pools.get(&zone))
}

fn limit(queue: &Queue, scope: Scope, resource: Resource) -> Option<i64> {
    quota(queue, scope)?.limit.get(&resource).copied()
}

/// What is charged to each queue itself, by zone.
#[derive(Clone, Default)]
pub(super) struct Usage<'a>(BTreeMap<(&'a str, Scope), Amounts>);

impl<'a> Usage<'a> {
    /// Of the pods that `counts` accepts.
    pub(super) fn of(occupancy: &Occupancy, counts: impl Fn(PodId) -> bool, objects: &'a Objects) -> Self {
        let mut usage = Self::default();
        for (_, workload, node) in occupancy.pods().filter(|&(pod, ..)| counts(pod)) {
            let spec = objects.spec(workload);
            usage.add(spec, Some(objects.zone(node)), spec.requests);
        }
        usage
    }

    pub(super) fn add(&mut self, workload: &'a Workload, scope: Scope, amounts: Amounts) {
        if let Some(queue) = queue_of(workload) {
            self.add_to(queue, scope, amounts);
        }
    }

    pub(super) fn add_to(&mut self, queue: &'a str, scope: Scope, amounts: Amounts) {
        let sum = self.0.entry((queue, scope)).or_default();
        *sum = *sum + amounts;
    }

    pub(super) fn with(&self, workload: &'a Workload, scope: Scope, amounts: Amounts) -> Self {
        let mut usage = self.clone();
        usage.add(workload, scope, amounts);
        usage
    }

    pub(super) fn with_reserved<'r>(
        &self,
        reserved: impl IntoIterator<Item = &'r Reserved>,
        objects: &'a Objects,
    ) -> Self {
        let mut usage = self.clone();
        for it in reserved {
            if let Some(workload) = it.workload {
                usage.add(objects.spec(workload), Some(objects.zone(it.node)), it.amounts);
            }
        }
        usage
    }
}

/// The queues by name, with `default` if there is any other.
#[derive(Clone, Default)]
pub(super) struct Tree(BTreeMap<String, Queue>);

impl Tree {
    pub(super) fn new(objects: &Objects) -> Self {
        let mut queues = objects.queues.clone();
        if !queues.is_empty() {
            let default = Queue { name: DEFAULT_QUEUE.into(), ..Queue::default() };
            queues.entry(DEFAULT_QUEUE.into()).or_insert(default);
        }
        Self(queues)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn longest_min_runtime(&self) -> Duration {
        self.0.values().filter_map(|queue| queue.min_runtime).max().unwrap_or_default()
    }

    /// With `None`, the queues at the top.
    fn children(&self, parent: Option<&Queue>) -> impl Iterator<Item = &Queue> {
        self.0.values().filter(move |queue| queue.parent.as_ref() == parent.map(|it| &it.name))
    }

    /// The queues from the top down to the workload's, if that takes pods.
    pub(super) fn path(&self, workload: &Workload) -> Option<Vec<&Queue>> {
        let leaf = self.0.get(queue_of(workload)?)?;
        let mut path = vec![leaf];
        while let Some(parent) = &path[0].parent {
            if path.len() > self.0.len() {
                return None;
            }
            path.insert(0, self.0.get(parent)?);
        }
        self.children(Some(leaf)).next().is_none().then_some(path)
    }

    pub(super) fn used(&self, queue: &Queue, scope: Scope, usage: &Usage) -> Amounts {
        let own = usage
            .0
            .iter()
            .filter(|((name, zone), _)| *name == queue.name && (scope.is_none() || scope == *zone));
        let below = self.children(Some(queue)).map(|child| self.used(child, scope, usage));
        own.map(|(_, &amounts)| amounts).chain(below).sum()
    }

    /// The queue's own guaranteed amount or else its children's sum, and at least its reserved amount.
    fn guarantee(&self, queue: &Queue, scope: Scope, resource: Resource) -> Option<i64> {
        let own = quota(queue, scope);
        let below = self.children(Some(queue)).filter_map(|it| self.guarantee(it, scope, resource));
        let guaranteed = own.and_then(|it| it.guaranteed.get(&resource).copied());
        let guaranteed = guaranteed.or_else(|| below.reduce(|sum, amount| sum + amount));
        guaranteed.max(own.and_then(|it| it.reserved.get(&resource).copied()))
    }

    /// Whether a queue below this one is guaranteed more than there is. That adds nothing to its parents' guarantees.
    pub(super) fn has_oversized_below(&self, queue: &Queue, scope: Scope, capacity: Amounts) -> bool {
        self.children(Some(queue)).any(|child| {
            Resource::ALL.into_iter().any(|it| self.guarantee(child, scope, it) > Some(capacity.of(it)))
                || self.has_oversized_below(child, scope, capacity)
        })
    }

    /// The most that the queue's amounts could take from its siblings. Those on pools count in the whole cluster too.
    fn claim(&self, queue: &Queue, scope: Scope, resource: Resource) -> i64 {
        let reserved = self.unused(queue, scope, resource, &Usage::default());
        let zones =
            BTreeSet::from_iter(self.0.values().flat_map(|it| it.pools.keys()).filter(|_| scope.is_none()));
        let on_pools = zones.into_iter().map(|&zone| self.claim(queue, Some(zone), resource)).sum();
        self.guarantee(queue, scope, resource).unwrap_or(0).max(reserved).max(on_pools)
    }

    /// The guarantee of the last queue in `path`, unless that or one above it has to shrink.
    pub(super) fn firm_guarantee(
        &self,
        path: &[&Queue],
        (scope, resource): (Scope, Resource),
        capacity: Amounts,
    ) -> Option<i64> {
        let (mut parent, mut available) = (None, capacity.of(resource));
        for &queue in path {
            let claim = |it| self.claim(it, scope, resource);
            if self.children(parent).map(claim).sum::<i64>() > available {
                return None;
            }
            available = self.guarantee(queue, scope, resource)?;
            available = available.min(limit(queue, scope, resource).unwrap_or(i64::MAX));
            parent = Some(queue);
        }
        Some(available)
    }

    /// The resources in `requests` of which the queue is guaranteed more than nothing. A guarantee of CPU is no claim
    /// on GPUs that others are guaranteed.
    pub(super) fn guaranteed_resources(
        &self,
        queue: &Queue,
        scope: Scope,
        requests: Amounts,
    ) -> Vec<Resource> {
        let is_guaranteed = |&resource: &Resource| self.guarantee(queue, scope, resource) > Some(0);
        let names_gpus =
            |it: &Quota| it.guaranteed.get(&Resource::Gpu).max(it.reserved.get(&Resource::Gpu)).is_some();
        let mut quotas = self.0.values().flat_map(|it| it.pools.values().chain([&it.quota]));
        if scope.is_none() && requests.gpus > 0 && !is_guaranteed(&Resource::Gpu) && quotas.any(names_gpus) {
            return Vec::new();
        }
        asked(requests).filter(is_guaranteed).collect()
    }

    /// Whether the last queue in `path` is within its guarantee for a unit that `usage` includes. If in doubt, no.
    pub(super) fn is_within_guarantee(
        &self,
        path: &[&Queue],
        scope: Scope,
        requests: Amounts,
        usage: &Usage,
        capacity: Amounts,
    ) -> bool {
        let Some(queue) = path.last() else { return false };
        let (named, used) =
            (self.guaranteed_resources(queue, scope, requests), self.used(queue, scope, usage));
        let is_within =
            |&it| self.firm_guarantee(path, (scope, it), capacity).is_some_and(|firm| used.of(it) <= firm);
        !named.is_empty() && named.iter().all(is_within)
    }

    /// The queue's standing for a unit on `pool` that `usage` includes. With no `shares` it errs for the queue.
    pub(super) fn standing(
        &self,
        queue: &Queue,
        pool: Scope,
        requests: Amounts,
        usage: &Usage,
        shares: &Shares,
    ) -> Standing {
        let is_within = |scope: Scope| {
            let (named, used) =
                (self.guaranteed_resources(queue, scope, requests), self.used(queue, scope, usage));
            !named.is_empty() && named.iter().all(|&it| Some(used.of(it)) <= self.guarantee(queue, scope, it))
        };
        let used = self.used(queue, None, usage);
        let is_within_share = |resource: Resource| {
            let share = shares.get(&queue.name).and_then(|it| it.get(&resource));
            share
                .copied()
                .into_iter()
                .chain(limit(queue, None, resource))
                .all(|most| used.of(resource) <= most)
        };
        if pool.is_some() && is_within(pool) && self.past_limit(&[queue], pool, requests, usage).is_none() {
            Standing::WithinPool
        } else if is_within(None)
            && self.guaranteed_resources(queue, None, requests).into_iter().all(is_within_share)
        {
            Standing::WithinGuarantee
        } else if asked(requests).all(is_within_share) {
            Standing::WithinShare
        } else {
            Standing::Over
        }
    }

    /// The first queue in `path` that `usage` takes past its limit for something in `requests`.
    pub(super) fn past_limit<'a>(
        &self,
        path: &[&'a Queue],
        scope: Scope,
        requests: Amounts,
        usage: &Usage,
    ) -> Option<&'a Queue> {
        path.iter().copied().find(|queue| {
            let used = self.used(queue, scope, usage);
            asked(requests).any(|it| limit(queue, scope, it).is_some_and(|limit| used.of(it) > limit))
        })
    }

    /// What is reserved for the queue or those below it, and not used. Nothing is kept beyond its limit.
    fn unused(&self, queue: &Queue, scope: Scope, resource: Resource, usage: &Usage) -> i64 {
        let reserved = quota(queue, scope).and_then(|it| it.reserved.get(&resource));
        let used = self.used(queue, scope, usage).of(resource);
        let unused = reserved.map_or(0, |reserved| reserved - used).max(self.unused_below(
            Some(queue),
            scope,
            resource,
            usage,
        ));
        limit(queue, scope, resource).map_or(unused, |limit| unused.min(limit - used).max(0))
    }

    fn unused_below(&self, parent: Option<&Queue>, scope: Scope, resource: Resource, usage: &Usage) -> i64 {
        self.children(parent).map(|child| self.unused(child, scope, resource, usage)).sum()
    }

    /// What others have reserved, and a unit has taken that `after` includes and `before` does not. `free` is what it
    /// has left. If in doubt, nothing.
    pub(super) fn takes_reserved(
        &self,
        scope: Scope,
        requests: Amounts,
        [before, after]: [&Usage; 2],
        free: Amounts,
        capacity: Amounts,
    ) -> Option<String> {
        asked(requests).find_map(|resource| {
            let [all, before, after] = [&Usage::default(), before, after]
                .map(|usage| self.unused_below(None, scope, resource, usage));
            let (free, asked) = (free.of(resource), requests.of(resource));
            (all <= capacity.of(resource) && free.max(0) < after && before - after < asked).then(|| {
                let place = scope.map_or("the cluster".into(), |zone| format!("zone {zone}"));
                format!("it takes {asked} {resource:?} and leaves {free} in {place}, where {after} are reserved and idle")
            })
        })
    }

    /// Whether no limit and no reserved amount refuses a unit that `usage` includes. `free` is what it would leave. If
    /// in doubt, no.
    pub(super) fn admits(
        &self,
        path: &[&Queue],
        scope: Scope,
        requests: Amounts,
        usage: &Usage,
        free: Amounts,
    ) -> bool {
        asked(requests).all(|resource| {
            let unused = |parent| self.unused_below(parent, scope, resource, usage);
            let has_room = |&queue: &&Queue| {
                let taken = self.used(queue, scope, usage).of(resource)
                    + self.unused_below(Some(queue), scope, resource, usage);
                limit(queue, scope, resource).is_none_or(|limit| taken <= limit)
            };
            (unused(None) == 0 || unused(None) <= free.of(resource)) && path.iter().all(has_room)
        })
    }

    /// What the nodes in `scope` offer to the queues that take pods. If in doubt, less.
    pub(super) fn capacity(&self, scope: Scope, occupancy: &Occupancy, objects: &Objects) -> Amounts {
        let counts =
            |node: usize| !occupancy.is_cordoned(node) && scope.is_none_or(|it| it == objects.zone(node));
        let inside =
            occupancy.pods().filter(|&(_, it, node)| counts(node) && self.path(objects.spec(it)).is_some());
        occupancy.free_in(scope, objects) + inside.map(|(_, it, _)| objects.spec(it).requests).sum()
    }
}

/// For how long after its bind other queues may not preempt a pod of the last queue in `path`.
pub(super) fn min_runtime(path: &[&Queue]) -> Duration {
    path.iter().rev().find_map(|queue| queue.min_runtime).unwrap_or_default()
}

/// The index in two leaves' paths of the children of their common ancestor.
pub(super) fn fork(one: &[&Queue], other: &[&Queue]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one.name == other.name).count()
}
