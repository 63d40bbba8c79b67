//! What queues refuse: pods past a limit, pods in what others have reserved, and pods of a queue that takes none.

use std::collections::BTreeSet;

use super::{
    Reserved,
    fit::{Occupancy, Waiting},
    leader::Commit,
    tree::{DEFAULT_QUEUE, Tree, Usage, queue_of},
};
use crate::{
    objects::{Objects, Pod},
    scenario::Kind,
};

/// How binding `pod` to `node` goes against the tree.
pub(super) fn violation_in_bind(
    tree: &Tree,
    pod: &Pod,
    node: usize,
    bound: &Occupancy,
    objects: &Objects,
) -> Option<String> {
    let spec = objects.spec(pod.workload);
    let queue = queue_of(spec).filter(|_| !tree.is_empty())?;
    if pod.charged_queue.as_deref() == Some(DEFAULT_QUEUE)
        && has_started_elsewhere(pod.workload, bound, objects)
    {
        return None;
    }
    let Some(path) = tree.path(spec) else { return Some(format!("{queue} takes no pods")) };
    if pod.charged_queue.as_deref() != Some(queue) {
        return Some(format!("it is charged to {:?}, and not to {queue}", pod.charged_queue));
    }
    let zone = Some(objects.zone(node));
    let usage = Usage::of(bound, |_| true, objects).with(spec, zone, spec.requests);
    let full =
        [None, zone].into_iter().find_map(|scope| tree.past_limit(&path, scope, spec.requests, &usage))?;
    Some(format!("that takes {} past its limit", full.name))
}

/// A gang stays where it started, which is in no particular queue if there were none.
fn has_started_elsewhere(workload: usize, bound: &Occupancy, objects: &Objects) -> bool {
    let spec = objects.spec(workload);
    let is_elsewhere =
        |(id, _)| objects.pods.get(&id).is_some_and(|it| it.charged_queue.as_deref() != queue_of(spec));
    matches!(spec.kind, Kind::Gang { .. }) && bound.pods_of(workload).any(is_elsewhere)
}

/// How the commit, which `view` has, takes what other queues have reserved.
pub(super) fn takes_reserved(
    tree: &Tree,
    commit: &Commit,
    view: &Occupancy,
    reserved: &[&Reserved],
    objects: &Objects,
) -> Option<String> {
    let spec = objects.spec(commit.workload);
    // A starving gang's reservation is not use.
    let others =
        || reserved.iter().copied().filter(|it| !it.is_for_starving && !it.is_for(commit.pods[0].0, spec));
    let is_earlier = |pod| commit.pods.iter().all(|it| it.0 != pod);
    let before = Usage::of(view, is_earlier, objects).with_reserved(others(), objects);
    let after = Usage::of(view, |_| true, objects).with_reserved(others(), objects);
    let zones = Vec::from_iter(commit.pods.iter().map(|&(_, node)| Some(objects.zone(node))));
    BTreeSet::from_iter(zones.iter().copied().chain([None])).into_iter().find_map(|scope| {
        let count = zones.iter().filter(|&&zone| scope.is_none() || zone == scope).count();
        let (free, capacity) = (view.free_in(scope, objects), tree.capacity(scope, view, objects));
        tree.takes_reserved(scope, spec.requests.times(count as i64), [&before, &after], free, capacity)
    })
}

/// Autoscalers add nodes for `Unschedulable` pods, so a queue must be able to take all that it has of those.
pub(super) fn wrongly_unschedulable(
    tree: &Tree,
    units: &[Waiting],
    bound: &Occupancy,
    objects: &Objects,
) -> Option<String> {
    let mut usage = Usage::of(bound, |_| true, objects);
    for unit in units.iter().filter(|_| !tree.is_empty()) {
        let spec = objects.spec(unit.workload);
        if objects.pods[&unit.first].unscheduled.as_ref().is_none_or(|it| it.0 != "Unschedulable")
            || has_started_elsewhere(unit.workload, bound, objects)
        {
            continue;
        }
        usage.add(spec, None, unit.total(objects));
        let why = match tree.path(spec).map(|path| tree.past_limit(&path, None, spec.requests, &usage)) {
            None => "its queue takes no pods".into(),
            Some(Some(full)) => format!("the limit of {} could not hold it", full.name),
            Some(None) => continue,
        };
        return Some(format!("{} is Unschedulable, although {why}", unit.describe(objects)));
    }
    None
}
