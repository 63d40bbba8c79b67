//! Which waiting units are `Unschedulable`, and which wait for their queue's limit.
//!
//! Autoscalers add nodes for every `Unschedulable` pod. So only as many units have that reason as their queues' limits
//! could hold. The others are tried all the same, since those may never fit.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Cluster, Horizon, LimitKind, Unit, Version};

use super::tally::Tally;
use crate::{key::UnitKey, queue::Queue};

/// Each review reads every waiting unit that has a limit.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct LimitReasons {
    /// Each unit that has a limit and did not fit, with whether it waits for that limit.
    units: HashMap<UnitKey, bool>,
    /// The others.
    unschedulable: Tally,
    /// When they were last reviewed, with the versions of the queues and of the backlog.
    reviewed: Option<(Instant, (Version, u64))>,
}

impl LimitReasons {
    /// For a unit that does not fit: the limit that it waits for, unless it is to be `Unschedulable`.
    pub(crate) fn check(&mut self, unit: &Unit, cluster: &Cluster) -> Option<String> {
        let queues = cluster.queues();
        let request = unit.queue_request(queues).filter(|request| queues.has_limit_for(request))?;
        let key = UnitKey::of(unit);
        self.unschedulable.remove(&key);
        let check = |beside: &Tally| {
            let result = unit.check_limits_beside(
                &request,
                Horizon::Now,
                |queue, name| beside.get(queue, name),
                cluster,
            );
            result.err().filter(|over| over.kind != LimitKind::ReservedByOthers)
        };
        let message = match check(&self.unschedulable) {
            None => None,
            Some(over) => Some(match check(&Tally::default()) {
                Some(over) => over.to_string(),
                None => format!("{over} beside its pods that wait for nodes"),
            }),
        };
        if message.is_none() {
            self.unschedulable.add(&key, &request, queues);
        }
        self.units.insert(key, message.is_some());
        message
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
        let mut units =
            Vec::from_iter(units.filter_map(|(key, was_over)| Some((was_over, queue.order(&key)?, key))));
        units.sort_unstable();
        let mut changed = Vec::new();
        for (was_over, _, key) in units {
            // A nominated unit's reservation counts as use.
            if let Some((unit, _)) = queue
                .find(&key)
                .filter(|(unit, _)| unit.is_starving || cluster.reserved_for(&key).next().is_none())
                && self.check(unit, cluster).is_some() != was_over
            {
                changed.push(key);
            }
        }
        changed
    }
}
