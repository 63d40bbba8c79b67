//! Which waiting units are `Unschedulable`, and which wait for their queue's limit.
//!
//! Autoscalers add nodes for every `Unschedulable` pod. So only as many units have that reason as their queues' limits
//! could hold. The others are tried all the same, since those may never fit.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_model::{Cluster, Horizon, LimitKind, Name, QueueRequest, Unit, Version};

use crate::{key::UnitKey, queue::Queue, queues::tally::Tally};

/// Each review reads every waiting unit that has a limit.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct LimitReasons {
    /// Each unit that has a limit and did not fit, with how many of its members wait for that limit.
    units: HashMap<UnitKey, usize>,
    /// What the other members ask for.
    unschedulable: Tally,
    /// When they were last reviewed, with the versions of the queues and of the backlog.
    reviewed: Option<(Instant, (Version, u64))>,
}

/// The members of a unit that a limit could not hold.
pub(crate) struct Excess {
    pub(crate) uids: Vec<Name>,
    pub(crate) message: String,
}

impl LimitReasons {
    /// For a unit that does not fit: the members that are not to be `Unschedulable`, if there are any.
    pub(crate) fn check(&mut self, unit: &Unit, cluster: &Cluster) -> Option<Excess> {
        let queues = cluster.queues();
        let whole = unit.whole_queue_request(queues).filter(|request| queues.has_limit_for(request))?;
        let key = UnitKey::of(unit);
        self.unschedulable.remove(&key);
        let over = |request: &QueueRequest, beside: &Tally| {
            let result = unit.check_limits_beside(
                request,
                Horizon::Now,
                |queue, name| beside.get(queue, name),
                cluster,
            );
            result.err().filter(|over| over.kind != LimitKind::ReservedByOthers)
        };
        let trimmed = unit.trimmed_to(queues, |request| over(request, &self.unschedulable).is_none());
        let request = trimmed.whole_queue_request(queues)?;
        let is_held = over(&request, &self.unschedulable).is_none();
        let refused = if is_held { &whole } else { &request };
        let message =
            over(refused, &self.unschedulable).map(|beside_others| match over(refused, &Tally::default()) {
                Some(over) => over.to_string(),
                None => format!("{beside_others}, counting its pods that wait for nodes"),
            });
        let mut held = HashSet::default();
        if is_held {
            self.unschedulable.add(&key, &request, queues);
            held.extend(trimmed.members.iter().map(|member| &member.uid));
        }
        self.units.insert(key, unit.members.len() - held.len());
        let uids = unit.members.iter().map(|member| &member.uid).filter(|uid| !held.contains(uid));
        Some(Excess { message: message?, uids: uids.cloned().collect() })
    }

    /// Returns the unschedulable units whose reason has changed, as use and the backlog have.
    pub(crate) fn review(&mut self, queue: &Queue, cluster: &Cluster, now: Instant) -> Vec<UnitKey> {
        if self.units.is_empty() || self.reviewed.is_some_and(|(at, _)| now < at + PERIOD) {
            return Vec::new();
        }
        let versions = (cluster.queues().version(), queue.backlog().version());
        if self.reviewed.is_some_and(|(_, reviewed)| reviewed == versions) {
            return Vec::new();
        }
        self.reviewed = Some((now, versions));
        self.unschedulable = Tally::default();
        let units = std::mem::take(&mut self.units).into_iter();
        // Those that are `Unschedulable` stay so if they can, since nodes may be on their way.
        let mut units = Vec::from_iter(
            units.filter_map(|(key, excess)| Some((excess > 0, queue.order(&key)?, key, excess))),
        );
        units.sort_unstable();
        let mut changed = Vec::new();
        for (_, _, key, excess) in units {
            // A nominated unit's reservation counts as use.
            if let Some((unit, _)) = queue
                .find(&key)
                .filter(|(unit, _)| unit.is_starving || cluster.reserved_for(&key).next().is_none())
                && self.check(unit, cluster).map_or(0, |it| it.uids.len()) != excess
            {
                changed.push(key);
            }
        }
        changed
    }
}
