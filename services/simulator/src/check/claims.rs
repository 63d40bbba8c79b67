//! What a waiting unit is plainly due among queues. Where that is not simple, the answer is nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Reserved,
    fit::{Occupancy, Victims, Waiting},
    tree::{Scope, Shares, Standing, Tree, Usage, fork, queue_of},
};
use crate::{
    objects::{Objects, PodId},
    scenario::{Kind, Queue},
};

/// One state of the cluster, against which units are tried.
#[derive(Clone, Copy)]
pub(super) struct Claims<'a> {
    pub(super) tree: &'a Tree,
    pub(super) occupancy: &'a Occupancy,
    pub(super) reserved: &'a [&'a Reserved],
    pub(super) objects: &'a Objects,
}

/// A lone pod or a whole gang.
struct Victim {
    workload: usize,
    /// Each with its node.
    pods: Vec<(PodId, usize)>,
}

impl<'a> Claims<'a> {
    /// Whether the unit fits the nodes as they are, and its queue takes it.
    pub(super) fn fits(self, unit: &Waiting) -> bool {
        self.fits_in(unit, None)
    }

    fn fits_in(self, unit: &Waiting, only: Scope) -> bool {
        let Self { tree, occupancy, reserved, objects } = self;
        let fits =
            |zones: &dyn Fn(u32) -> bool| unit.fits_in(zones, occupancy, reserved, Victims::None, objects);
        if tree.is_empty() || !fits(&|_| true) {
            return tree.is_empty() && fits(&|_| true);
        }
        let spec = objects.spec(unit.workload);
        let Some(path) = tree.path(spec) else { return false };
        let pods = Usage::of(occupancy, |_| true, objects);
        let admits = |scope: Scope| {
            let kept = self.others(unit).filter(|it| scope.is_none_or(|zone| zone == objects.zone(it.node)));
            let free =
                occupancy.free_in(scope, objects) - kept.map(|it| it.amounts).sum() - unit.total(objects);
            // A reservation may or may not count as the use of a reserved amount.
            [pods.clone(), pods.with_reserved(self.others(unit), objects)].iter().all(|it| {
                tree.admits(&path, scope, spec.requests, &it.with(spec, scope, unit.total(objects)), free)
            })
        };
        let zones =
            Vec::from_iter(self.zones().filter(|&it| only.is_none_or(|only| only == it) && admits(Some(it))));
        admits(None) && fits(&|zone| zones.contains(&zone))
    }

    /// Whether the unit would fit without some lone pods of a lower priority in its own queue.
    pub(super) fn could_preempt(self, unit: &Waiting) -> bool {
        let own = self.objects.spec(unit.workload);
        if self.tree.is_empty() {
            return unit.fits(self.occupancy, self.reserved, Victims::Lower, self.objects);
        }
        self.fits_without(unit, None, |victims| {
            victims.iter().map(|it| self.objects.spec(it.workload)).all(|spec| {
                let is_gang = matches!(spec.kind, Kind::Gang { .. });
                queue_of(spec) == queue_of(own) && spec.priority < own.priority && !is_gang
            })
        })
    }

    /// Whether the unit is within its guarantee, and would fit without some pods that are past their queues'. Every
    /// minimum run time must have passed.
    pub(super) fn could_take_back(self, unit: &Waiting) -> bool {
        let Self { tree, occupancy, objects, .. } = self;
        let Some(own) = tree.path(objects.spec(unit.workload)) else { return false };
        let are_borrowers = |victims: &[&Victim]| {
            let stays = |pod| victims.iter().flat_map(|it| &it.pods).all(|it| it.0 != pod);
            let left = Usage::of(occupancy, stays, objects);
            victims.iter().all(|victim| {
                let spec = objects.spec(victim.workload);
                let Some(theirs) = tree.path(spec) else { return false };
                let below_fork = &theirs[fork(&own, &theirs)..];
                !below_fork.is_empty()
                    && below_fork.iter().all(|it| self.is_past_guarantee(it, victim, &left))
            })
        };
        let mut scopes = self.zones().map(Some).chain([None]);
        scopes.any(|scope| {
            self.is_within_guarantee(unit, scope) && self.fits_without(unit, scope, are_borrowers)
        })
    }

    /// Whether the queue of the workload which got these pods is past its guarantee, and the unit's is within its own.
    /// A queue is ranked for its next unit, so the same must hold for each of the `waiting` that might be next instead.
    pub(super) fn goes_before(
        self,
        unit: &Waiting,
        (workload, pods): (usize, &[(PodId, usize)]),
        mut waiting: impl Iterator<Item = Waiting>,
    ) -> bool {
        let path = |workload| self.tree.path(self.objects.spec(workload));
        let (Some(own), Some(theirs)) = (path(unit.workload), path(workload)) else { return false };
        let depth = fork(&own, &theirs);
        let might_be_next = |other: &Waiting| match path(other.workload).map(|path| fork(&own, &path)) {
            Some(shared) if shared == own.len() => other.urgency(self.objects) <= unit.urgency(self.objects),
            shared => shared > Some(depth),
        };
        let (taker, usage) =
            (Victim { workload, pods: pods.into() }, Usage::of(self.occupancy, |_| true, self.objects));
        theirs.get(depth).is_some_and(|queue| self.is_past_guarantee(queue, &taker, &usage))
            && waiting.all(|other| !might_be_next(&other) || self.is_within_guarantee(&other, None))
    }

    /// The unit's queue and all above it are.
    fn is_within_guarantee(self, unit: &Waiting, scope: Scope) -> bool {
        let Self { tree, occupancy, objects, .. } = self;
        let spec = objects.spec(unit.workload);
        let Some(path) = tree.path(spec) else { return false };
        let usage = Usage::of(occupancy, |_| true, objects).with_reserved(self.others(unit), objects);
        let (usage, capacity) =
            (usage.with(spec, scope, unit.total(objects)), tree.capacity(scope, occupancy, objects));
        (1..=path.len())
            .all(|depth| tree.is_within_guarantee(&path[..depth], scope, spec.requests, &usage, capacity))
    }

    /// `usage` is without the victim.
    fn is_past_guarantee(self, queue: &Queue, victim: &Victim, usage: &Usage<'a>) -> bool {
        let spec = self.objects.spec(victim.workload);
        let zones = || victim.pods.iter().map(|&(_, node)| self.objects.zone(node));
        let mut usage = usage.clone();
        for zone in zones() {
            usage.add(spec, Some(zone), spec.requests);
        }
        let standing = |zone| self.tree.standing(queue, Some(zone), spec.requests, &usage, &Shares::new());
        zones().all(|zone| standing(zone) > Standing::WithinGuarantee)
    }

    /// Takes victims while budgets and `are_allowed` let it: for a lone pod on one node, and for a gang on all.
    fn fits_without(self, unit: &Waiting, only: Scope, are_allowed: impl Fn(&[&Victim]) -> bool) -> bool {
        let Self { occupancy, objects, .. } = self;
        if objects.spec(unit.workload).never_preempts {
            return false;
        }
        let candidates = self.candidates();
        let nodes =
            if unit.is_one_pod() { Vec::from_iter((0..objects.nodes.len()).map(Some)) } else { vec![None] };
        nodes.into_iter().any(|node| {
            let is_here =
                |victim: &&Victim| victim.pods.iter().any(|it| node.is_none_or(|node| node == it.1));
            let mut victims = Vec::<&Victim>::new();
            for victim in candidates.iter().filter(is_here) {
                victims.push(victim);
                let spent = victims.iter().filter(|it| it.workload == victim.workload).count();
                // A gang's members would share a budget over several nodes.
                let allowed = objects.controllers[victim.workload].allowed;
                if allowed.is_some_and(|allowed| node.is_none() || spent > allowed) || !are_allowed(&victims)
                {
                    victims.pop();
                }
            }
            let mut emptied = occupancy.clone();
            for &(pod, _) in victims.iter().flat_map(|it| &it.pods) {
                emptied.remove(pod, objects);
            }
            for other in (0..objects.nodes.len()).filter(|&it| node.is_some_and(|node| node != it)) {
                emptied.exclude(other);
            }
            !victims.is_empty() && Claims { occupancy: &emptied, ..self }.fits_in(unit, only)
        })
    }

    fn candidates(self) -> Vec<Victim> {
        let mut victims = BTreeMap::new();
        for (pod, workload, node) in self.occupancy.pods() {
            let is_gang = matches!(self.objects.spec(workload).kind, Kind::Gang { .. });
            let victim = victims.entry((workload, (!is_gang).then_some(pod)));
            victim.or_insert(Victim { workload, pods: Vec::new() }).pods.push((pod, node));
        }
        victims.into_values().collect()
    }

    fn others(self, unit: &Waiting) -> impl Iterator<Item = &'a Reserved> {
        self.reserved
            .iter()
            .copied()
            .filter(move |it| !it.is_for(unit.first, self.objects.spec(unit.workload)))
    }

    fn zones(self) -> impl Iterator<Item = u32> {
        BTreeSet::from_iter(self.objects.nodes.iter().map(|it| it.spec.zone)).into_iter()
    }
}
