//! The rules for one bind, and for one commit.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{
    LAG, Rule,
    claims::Claims,
    fit::{Occupancy, Waiting},
    leader::{Commit, LeaderView},
    tree::Tree,
};
use crate::{
    objects::{Objects, Pod},
    scenario::{Kind, Topology},
};

/// The rule that binding `pod` to `node` breaks, and how.
pub(super) fn violation_in_bind(
    pod: &Pod,
    node: usize,
    bound: &Occupancy,
    cordoned_since: Option<Duration>,
    objects: &Objects,
    now: Duration,
) -> Option<(Rule, &'static str)> {
    let controller = &objects.controllers[pod.workload];
    let here = &objects.nodes[node].spec;
    let spec = &controller.spec;
    let is_live = |id| objects.pods.get(&id).is_some_and(Pod::is_live);
    let is_beside = |topology: Topology| {
        let mut siblings = bound.pods_of(pod.workload);
        siblings.any(|(_, other)| {
            objects.nodes[other].spec.domain(other, topology) == here.domain(node, topology)
        })
    };
    let is_in_another_rack =
        |(id, other): (_, usize)| is_live(id) && objects.nodes[other].spec.rack != here.rack;
    let why = if !spec.requests.fits_in(bound.free(node, objects)) {
        return Some((Rule::Capacity, "it does not fit"));
    } else if spec.zone.is_some_and(|zone| zone != here.zone) {
        "that is not in its zone"
    } else if spec.anti_affinity.is_some_and(is_beside) {
        "it must avoid a pod there"
    } else if spec.has_claims && controller.claims[pod.ordinal].zone != Some(here.zone) {
        "it has no volume there"
    } else if cordoned_since.is_some_and(|since| now > since + 2 * LAG) {
        "that has long been cordoned"
    } else if matches!(spec.kind, Kind::Gang { one_rack: true, .. })
        && bound.pods_of(pod.workload).any(is_in_another_rack)
    {
        "its gang is in another rack"
    } else {
        return None;
    };
    Some((Rule::Constraint, why))
}

/// The more urgent units that the leader knows of, and that fit as it sees the cluster.
pub(super) fn more_urgent_units(
    commit: &Commit,
    leader: &LeaderView,
    tree: &Tree,
    waiting: &BTreeMap<usize, usize>,
    has_changed_lately: impl Fn(usize) -> bool,
    objects: &Objects,
) -> Vec<Waiting> {
    let view = leader.occupancy();
    let reserved = leader.reserved_before(commit, objects);
    let own = objects.spec(commit.workload).priority;
    let created = objects.pods_of(commit.workload).filter(|pod| pod.node.is_none() && !view.has(pod.id));
    let Some(created) = created.map(|pod| pod.created.as_secs()).min() else { return Vec::new() };
    let is_gang = matches!(objects.spec(commit.workload).kind, Kind::Gang { .. });
    let first = commit.pods.first().and_then(|(id, _)| objects.pods.get(id));
    let created = match first {
        Some(pod) if !is_gang => pod.created.as_secs(),
        _ => created,
    };
    let shares_queue =
        |one: usize, other: usize| tree.is_empty() || objects.spec(one).queue == objects.spec(other).queue;
    let could_compete = |&workload: &usize| {
        let spec = objects.spec(workload);
        (spec.priority >= own || !shares_queue(workload, commit.workload))
            && workload != commit.workload
            && commit.pods.iter().any(|&(_, node)| spec.requests.fits_in(view.free(node, objects)))
    };
    let is_known = |unit: &Waiting| {
        let is_assigned = |&(pod, _): &(_, _)| leader.was_assigned_by(unit.first, pod);
        // A gang's further members are not tried until the volumes of its assumed ones are bound.
        let is_pre_binding = objects.spec(unit.workload).has_claims
            && objects.pods_of(unit.workload).any(|pod| pod.node.is_none() && view.has(pod.id));
        unit.is_marked_unschedulable && !has_changed_lately(unit.workload) && !is_pre_binding
            || !objects.spec(unit.workload).has_claims && commit.pods.iter().any(is_assigned)
    };
    let units = waiting.keys().copied().filter(could_compete).flat_map(|it| Waiting::of(it, view, objects));
    let claims = Claims { tree, occupancy: view, reserved: &reserved, objects };
    let fits = |unit: &Waiting| claims.fits(unit);
    // What a gang needs on other nodes may be due to a unit that is more urgent still.
    let is_next = |gang: &Waiting| {
        let mut others = waiting.keys().flat_map(|&it| Waiting::of(it, view, objects));
        !others.any(|it| {
            let may_be_ahead =
                !shares_queue(it.workload, gang.workload) || it.urgency(objects) <= gang.urgency(objects);
            it.workload != gang.workload && may_be_ahead && fits(&it)
        })
    };
    let is_ahead = |unit: &Waiting| {
        if shares_queue(unit.workload, commit.workload) {
            unit.urgency(objects) < (Reverse(own), true, created)
        } else {
            let all = waiting.keys().flat_map(|&it| Waiting::of(it, view, objects));
            claims.goes_before(unit, (commit.workload, &commit.pods), all)
        }
    };
    units
        .filter(|unit| is_known(unit) && fits(unit) && is_ahead(unit))
        .filter(|unit| unit.is_one_pod() || is_next(unit))
        .collect()
}
