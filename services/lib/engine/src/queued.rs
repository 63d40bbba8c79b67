//! What a unit's queue adds to its decision: limits, and the grounds on which it may preempt other queues' pods.

use std::{borrow::Cow, sync::Arc};

use ullage_model::{Cluster, Horizon, NodePool, OverLimit, TakeBack, Unit, Wait};

use crate::{Domain, claims};

/// The unit without the members that its queue's limits have no place for, and the limit that its minimum is over.
/// Members that would take the queue over its share are left out too, and get a turn of their own.
pub(crate) fn within_limits<'a>(unit: &'a Unit, cluster: &Cluster) -> (Cow<'a, Unit>, Option<OverLimit>) {
    let queues = cluster.queues();
    let Some(minimum) = unit.queue_request(queues) else { return (Cow::Borrowed(unit), None) };
    let trimmed = unit.trimmed_to(queues, |request| {
        unit.check_limits(request, Horizon::Now, cluster).is_ok()
            && (!unit.would_be_over(request, cluster) || unit.would_be_over(&minimum, cluster))
    });
    (trimmed, unit.check_limits(&minimum, Horizon::Now, cluster).err())
}

/// The answer for a unit that is over a limit.
pub(crate) fn wait_for_limit(over: &OverLimit) -> Wait {
    Wait { message: over.to_string(), wake_on_room: true, ..Wait::default() }
}

/// The parts of `domains` that are in `pool`. A guarantee on a pool is no claim on other nodes.
pub(crate) fn domains_on(pool: &NodePool, domains: &[Domain], cluster: &Cluster) -> Vec<Domain> {
    let nodes = cluster.nodes().filter(|(_, node)| pool.contains(node)).map(|(id, _)| id).collect();
    domains.iter().map(|domain| domain.narrowed_to(&nodes)).filter(|domain| !domain.is_empty()).collect()
}

/// What a unit may take back from other queues.
pub(crate) struct Grounds<'a> {
    /// The unit without the members that would give its queue a worse standing than its minimum does.
    pub(crate) unit: Cow<'a, Unit>,
    /// In the order in which to try them.
    pub(crate) take_backs: Vec<Arc<TakeBack>>,
}

impl<'a> Grounds<'a> {
    /// None of the unit's members may be in `cluster`.
    pub(crate) fn of(unit: &'a Unit, cluster: &Cluster) -> Self {
        let minimum =
            unit.queue_request(cluster.queues()).filter(|_| !claims::has_unknown_charge(unit, cluster));
        let take_backs = minimum.map(|request| unit.take_backs(&request, cluster)).unwrap_or_default();
        if take_backs.is_empty() {
            return Self { unit: Cow::Borrowed(unit), take_backs: Vec::new() };
        }
        let unit = unit.trimmed_to(cluster.queues(), |request| {
            let others = unit.take_backs(request, cluster);
            others.len() == take_backs.len() && others.iter().zip(&take_backs).all(|(a, b)| a.is_like(b))
        });
        Self { unit, take_backs: take_backs.into_iter().map(Arc::new).collect() }
    }
}
