//! The rules for one bind, and for one commit.

use std::{cmp::Reverse, time::Duration};

use super::{
    AFTER_FAULT, Checker, LAG, Rule,
    fit::{Victims, Waiting},
    is_within,
    leader::Commit,
};
use crate::{
    kubernetes::{Objects, Phase, Pod},
    scenario::{Kind, Topology},
};

impl Checker {
    /// A pod has come, gone, been bound, or changed its phase.
    pub(super) fn note_pod(
        &mut self,
        before: Option<&Pod>,
        after: Option<&Pod>,
        objects: &Objects,
        now: Duration,
    ) {
        let Some(pod) = after.or(before) else { return };
        let (spec, history) = (objects.spec(pod.workload), &mut self.histories[pod.workload]);
        history.changed = Some(now);
        self.leader.note_pod(pod.id, pod.workload);
        let [waited, waits] = [before, after].map(|pod| pod.is_some_and(|pod| pod.node.is_none()));
        if waits && !waited {
            *self.waiting.entry(pod.workload).or_default() += 1;
        } else if waited && !waits {
            history.waited = Some(now);
            if let Some(count @ 2..) = self.waiting.remove(&pod.workload) {
                self.waiting.insert(pod.workload, count - 1);
            }
        }
        let [ran, runs] =
            [before, after].map(|pod| pod.is_some_and(|pod| pod.node.is_some() && pod.is_live()));
        let is_victim = ran && !runs && self.victims.remove(&pod.id);
        if ran && !runs && !is_victim {
            history.disturbed = Some(now);
        }
        if history.disturbed == Some(now) || history.evicted.is_none() && before.is_none() {
            self.last_outside_change = now;
        }

        match [before, after].map(|pod| pod.and_then(Pod::occupies)) {
            [None, Some(node)] => {
                if let Some((rule, why)) =
                    self.violation_in_bind(pod, node, objects, now).filter(|_| before.is_some())
                {
                    self.violated(
                        rule,
                        format!("pod {} of {} is bound to node {node}: {why}", pod.id, spec.name),
                        now,
                    );
                }
                self.bound.add(pod.id, pod.workload, node, objects);
            }
            [Some(_), None] => self.bound.remove(pod.id, objects),
            _ => {}
        }
        if let Kind::Gang { min_member, .. } = spec.kind
            && ran != runs
        {
            self.note_gang(pod.workload, min_member, objects, now);
        }
    }

    fn note_gang(&mut self, gang: usize, min_member: usize, objects: &Objects, now: Duration) {
        let history = &mut self.histories[gang];
        let running =
            self.bound.pods_of(gang).filter(|(id, _)| objects.pods.get(id).is_some_and(Pod::is_live)).count();
        let is_whole = running + objects.controllers[gang].succeeded.len() >= min_member;
        let is_ours = !history.was_whole || history.evicted == Some(now);
        // A gang that loses a member to anything else waits for its replacement.
        if running == 0 || is_whole || is_within(history.disturbed, 3 * LAG, now) {
            self.partial_gangs.remove(&gang);
        } else if is_ours {
            self.partial_gangs.entry(gang).or_insert(now);
        }
        history.was_whole =
            running > 0 && (is_whole || history.was_whole || is_within(history.disturbed, 3 * LAG, now));
    }

    fn violation_in_bind(
        &self,
        pod: &Pod,
        node: usize,
        objects: &Objects,
        now: Duration,
    ) -> Option<(Rule, &'static str)> {
        let (controller, here) = (&objects.controllers[pod.workload], &objects.nodes[node].spec);
        let spec = &controller.spec;
        let is_live = |id| objects.pods.get(&id).is_some_and(Pod::is_live);
        let is_beside = |topology: Topology| {
            let mut siblings = self.bound.pods_of(pod.workload);
            siblings.any(|(_, other)| {
                objects.nodes[other].spec.domain(other, topology) == here.domain(node, topology)
            })
        };
        let is_in_another_rack =
            |(id, other): (_, usize)| is_live(id) && objects.nodes[other].spec.rack != here.rack;
        let why = if !spec.requests.fits_in(self.bound.free(node, objects)) {
            return Some((Rule::Capacity, "it does not fit"));
        } else if spec.zone.is_some_and(|zone| zone != here.zone) {
            "that is not in its zone"
        } else if spec.anti_affinity.is_some_and(is_beside) {
            "it must avoid a pod there"
        } else if spec.has_claims && controller.claims[pod.ordinal].zone != Some(here.zone) {
            "it has no volume there"
        } else if self.cordoned.get(&node).is_some_and(|&since| now > since + 2 * LAG) {
            "that has long been cordoned"
        } else if matches!(spec.kind, Kind::Gang { one_rack: true, .. })
            && self.bound.pods_of(pod.workload).any(is_in_another_rack)
        {
            "its gang is in another rack"
        } else {
            return None;
        };
        Some((Rule::Constraint, why))
    }

    /// The leader's view does not have the commit yet, and has it afterwards.
    pub(super) fn check_commit(&mut self, commit: &Commit, objects: &Objects, now: Duration) {
        let (spec, view) = (objects.spec(commit.workload), self.leader.occupancy());
        let has_begun = view.pods_of(commit.workload).next().is_some()
            || objects.pods_of(commit.workload).any(|pod| pod.phase == Phase::Succeeded);
        let mut may_go_first = false;
        if let Kind::Gang { min_member, .. } = spec.kind {
            // The missing members of a gang that has begun go before others.
            may_go_first = has_begun;
            let is_disturbed = is_within(self.histories[commit.workload].disturbed, LAG, now);
            if !has_begun && !is_disturbed && commit.pods.len() < min_member {
                let message =
                    format!("{} of the {min_member} pods of {} are held", commit.pods.len(), spec.name);
                self.violated(Rule::Gang, message, now);
            }
        }
        let mut more_urgent_units = Vec::new();
        if !may_go_first && !is_within(self.last_fault, AFTER_FAULT, now) {
            more_urgent_units = self.more_urgent_units(commit, objects, now);
        }
        self.leader.assume(commit, objects);
        let (view, reserved) = (self.leader.occupancy(), self.leader.reserved());
        if let Some(unit) =
            more_urgent_units.iter().find(|it| !it.fits(view, &reserved, Victims::None, objects))
        {
            let message = format!("{} takes capacity that {} waited for", spec.name, unit.describe(objects));
            self.violated(Rule::Order, message, now);
        }
    }

    /// The more urgent units that the leader knows of, and that fit as it sees the cluster.
    fn more_urgent_units(&self, commit: &Commit, objects: &Objects, now: Duration) -> Vec<Waiting> {
        let (view, reserved) = (self.leader.occupancy(), self.leader.reserved_before(commit, objects));
        let own = objects.spec(commit.workload).priority;
        let created = objects.pods_of(commit.workload).filter(|pod| pod.node.is_none() && !view.has(pod.id));
        let Some(created) = created.map(|pod| pod.created.as_secs()).min() else { return Vec::new() };
        let is_gang = matches!(objects.spec(commit.workload).kind, Kind::Gang { .. });
        let first = commit.pods.first().and_then(|(id, _)| objects.pods.get(id));
        let created = first.filter(|_| !is_gang).map_or(created, |pod| pod.created.as_secs());
        let could_compete = |&workload: &usize| {
            let spec = objects.spec(workload);
            spec.priority >= own
                && workload != commit.workload
                && commit.pods.iter().any(|&(_, node)| spec.requests.fits_in(view.free(node, objects)))
        };
        let is_known = |unit: &Waiting| {
            let is_assigned = |&(pod, _): &(_, _)| self.leader.was_assigned_by(unit.first, pod);
            unit.is_marked_unschedulable && !is_within(self.histories[unit.workload].changed, LAG, now)
                || !objects.spec(unit.workload).has_claims && commit.pods.iter().any(is_assigned)
        };
        let units =
            self.waiting.keys().copied().filter(could_compete).flat_map(|it| Waiting::of(it, view, objects));
        let fits = |unit: &Waiting| unit.fits(view, &reserved, Victims::None, objects);
        // What a gang needs on other nodes may be due to a unit that is more urgent still.
        let is_next = |gang: &Waiting| {
            let mut others = self.waiting.keys().flat_map(|&it| Waiting::of(it, view, objects));
            !others.any(|it| {
                it.workload != gang.workload && it.urgency(objects) <= gang.urgency(objects) && fits(&it)
            })
        };
        units
            .filter(|unit| unit.urgency(objects) < (Reverse(own), created) && is_known(unit))
            .filter(|unit| fits(unit) && (unit.is_one_pod() || is_next(unit)))
            .collect()
    }
}
