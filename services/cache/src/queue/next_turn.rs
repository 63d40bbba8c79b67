//! Chooses the starving unit that has the next turn, in a cluster that has queues.

use std::sync::Arc;

use foldhash::HashSet;
use ullage_model::{Cluster, Horizon, LimitKind, Unit};

use super::starvation::Choice;
use crate::{key::UnitKey, queues::backlog::Waiting};

/// While every turn is taken, only so many units are asked whether they outrank one.
const MAX_RIVALS: usize = 64;

/// The unit whose queue is served first. `find` gives a unit, and what it asks of its queue.
pub(super) fn by_standing<'q>(
    Choice { due, holders, to_end }: Choice,
    find: impl Fn(&UnitKey) -> Option<(&'q Unit, Option<&'q Arc<Waiting>>)>,
    cluster: &Cluster,
) -> Option<UnitKey> {
    let queues = cluster.queues();
    let request = |key: &UnitKey| Some(&find(key)?.1?.minimum);
    let reservation = to_end.and_then(|(_, key)| cluster.reserved_for(key).next()?.reservation());
    let may_end_turn = |key: &&UnitKey| {
        let is_outranked =
            |it| find(key).is_some_and(|(unit, _)| unit.usable_reservations(cluster).outranks(it, cluster));
        to_end.is_none() || reservation.is_some_and(is_outranked)
    };
    // Of the units that ask the same of one queue, only the first could be chosen.
    let mut seen = HashSet::default();
    let is_first =
        |key: &&UnitKey| find(key).and_then(|it| it.1).is_none_or(|it| seen.insert(Arc::as_ptr(it)));
    // Each reservation counts against a limit for the others, so two that it cannot both hold would wait for each other.
    let staying =
        Vec::from_iter(holders.into_iter().filter(|&key| to_end.is_none_or(|(_, other)| key != other)));
    let mut held_up = HashSet::default();
    let may_join = |key: &&UnitKey| {
        let Some(((unit, _), request)) = find(key).zip(request(key)) else { return true };
        let is_beside_holder = unit.check_limits(request, Horizon::Now, cluster).is_err_and(|over| {
            let is_below = |holder: &&UnitKey| {
                queues
                    .of_reservation(holder)
                    .is_some_and(|queue| queues.path(queue).any(|it| *it == over.queue))
            };
            staying.iter().any(|holder| over.kind == LimitKind::ReservedByOthers || is_below(holder))
        });
        held_up.extend(is_beside_holder.then_some(&request.queue));
        !held_up.contains(&request.queue)
    };
    let is_before = |a, b| request(a).zip(request(b)).is_some_and(|(a, b)| queues.goes_before(a, b));
    let rivals = due.map(|(_, key)| key).take(if to_end.is_some() { MAX_RIVALS } else { usize::MAX });
    let rivals = rivals.filter(is_first).filter(may_end_turn).filter(may_join);
    rivals.reduce(|best, key| if is_before(key, best) { key } else { best }).cloned()
}
