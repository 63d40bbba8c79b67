//! The rules for a preemptor's plan among queues, in the state in which the leader accepted it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    leader::{LeaderView, Plan, Reserved},
    tree::{DEFAULT_QUEUE, Standing, Tree, Usage, fork, min_runtime, queue_of},
};
use crate::{
    QueuePreemption,
    objects::{Objects, PodId},
    scenario::{Amounts, Kind, Queue, Workload},
};

/// A lone pod, a gang's member past its minimum, or a whole gang.
struct Victim<'a> {
    spec: &'a Workload,
    /// Each with its zone.
    pods: Vec<(PodId, u32)>,
}

/// A plan that the leader has just accepted. Its victims count as terminating.
pub(super) struct Accepted<'a> {
    pub(super) plan: &'a Plan,
    pub(super) leader: &'a LeaderView,
    pub(super) mode: QueuePreemption,
    pub(super) objects: &'a Objects,
    pub(super) now: Duration,
}

impl Accepted<'_> {
    /// How the plan goes against the tree.
    pub(super) fn violation(&self, tree: &Tree) -> Option<String> {
        let Self { plan, leader, objects, .. } = *self;
        let spec = self.preemptor();
        let view = leader.occupancy();
        if spec.never_preempts {
            return Some("it may not preempt".into());
        }
        for &(_, node) in &plan.pods {
            let leaving = view.pods().filter(|&(pod, _, on)| on == node && leader.is_leaving(pod));
            let freed: Amounts = leaving.map(|(_, it, _)| objects.spec(it).requests).sum();
            let count = plan.pods.iter().filter(|it| it.1 == node).count();
            if !spec.requests.times(count as i64).fits_in(view.free(node, objects) + freed) {
                return Some(format!("it would not fit node {node}"));
            }
        }
        let path = tree.path(spec);
        if let Some(path) = &path {
            let usage = self.usage_with_preemptor();
            let mut scopes = plan.pods.iter().map(|&(_, node)| Some(objects.zone(node))).chain([None]);
            if let Some(full) = scopes.find_map(|scope| tree.past_limit(path, scope, spec.requests, &usage)) {
                return Some(format!("it would take {} past its limit", full.name));
            }
        } else if !tree.is_empty() {
            return Some("its queue takes no pods".into());
        }
        self.victims().iter().find_map(|victim| {
            let queue = queue_of(victim.spec);
            let why = if tree.is_empty() || queue.is_none() || queue == queue_of(spec) {
                (victim.spec.priority >= spec.priority).then(|| "its priority is not lower".into())
            } else {
                // The rules do not say who may preempt the pods of a queue that is gone.
                self.violation_across(tree, path.as_ref()?, &tree.path(victim.spec)?, victim)
            };
            Some(format!("pod {} of {} is a victim, and {}", victim.pods[0].0, victim.spec.name, why?))
        })
    }

    fn preemptor(&self) -> &Workload {
        self.objects.spec(self.leader.workload_of(self.plan.pods[0].0))
    }

    /// Of the pods that stay, and of the other preemptors but those whose reservations it may take by priority.
    fn usage(&self) -> Usage<'_> {
        let (reserved, own) = (self.leader.reserved().into_iter(), self.preemptor());
        let is_taken = |it: &Reserved| {
            it.priority < own.priority
                && it.workload.is_some_and(|it| queue_of(self.objects.spec(it)) == queue_of(own))
        };
        let others = reserved
            .filter(|it| it.is_for_preemptor && !it.is_for(self.plan.pods[0].0, own) && !is_taken(it));
        let stays = |pod| !self.leader.is_leaving(pod);
        Usage::of(self.leader.occupancy(), stays, self.objects).with_reserved(others, self.objects)
    }

    fn usage_with_preemptor(&self) -> Usage<'_> {
        let (mut usage, spec) = (self.usage(), self.preemptor());
        for &(_, node) in &self.plan.pods {
            usage.add(spec, Some(self.objects.zone(node)), spec.requests);
        }
        usage
    }

    fn victims(&self) -> Vec<Victim<'_>> {
        let view = self.leader.occupancy();
        let mut by_workload = BTreeMap::<usize, Vec<_>>::new();
        for &pod in &self.plan.victims {
            if let Some((workload, node)) = view.place_of(pod) {
                by_workload.entry(workload).or_default().push((pod, self.objects.zone(node)));
            }
        }
        let mut victims = Vec::new();
        for (workload, pods) in by_workload {
            let spec = self.objects.spec(workload);
            let is_gang = matches!(spec.kind, Kind::Gang { .. });
            if is_gang && view.pods_of(workload).all(|(pod, _)| self.leader.is_leaving(pod)) {
                victims.push(Victim { spec, pods });
            } else {
                victims.extend(pods.into_iter().map(|pod| Victim { spec, pods: vec![pod] }));
            }
        }
        victims
    }

    /// `own` and `theirs` are the paths to the preemptor's queue and to the victim's, which differ.
    fn violation_across(
        &self,
        tree: &Tree,
        own: &[&Queue],
        theirs: &[&Queue],
        victim: &Victim,
    ) -> Option<String> {
        let Self { leader, objects, now, .. } = *self;
        // Times in objects are whole seconds.
        let bound = victim.pods.iter().filter_map(|(pod, _)| objects.pods.get(pod)?.bound).max();
        if bound.is_some_and(|bound| now < Duration::from_secs(bound.as_secs()) + min_runtime(theirs)) {
            return Some("it has not had its minimum run time".into());
        }

        let (fork, shares) = (fork(own, theirs), leader.shares());
        let with_preemptor = self.usage_with_preemptor();
        let zones = BTreeSet::from_iter(self.plan.pods.iter().map(|&(_, node)| objects.zone(node)));
        let standing = |queue| {
            let each = zones.iter().map(|&it| {
                tree.standing(queue, Some(it), self.preemptor().requests, &with_preemptor, shares)
            });
            each.max().unwrap_or(Standing::Over)
        };
        let claim = standing(own[fork]);
        let may_claim = match self.mode {
            QueuePreemption::Off => false,
            QueuePreemption::Guaranteed => claim <= Standing::WithinGuarantee,
            QueuePreemption::Share => claim <= Standing::WithinShare,
        };
        if !may_claim {
            return Some(format!("{} would be {claim:?}", own[fork].name));
        }
        if claim == Standing::WithinShare
            && let Some(over) = own[fork..].iter().find(|queue| standing(queue) == Standing::Over)
        {
            return Some(format!("{} would be over its share", over.name));
        }

        // The room that is kept for a queue's gangs may count as used too.
        let kept = leader.reserved().into_iter().filter(|it| !it.is_for_preemptor);
        let mut without = self.usage().with_reserved(kept, objects);
        // A pod that was bound while there were no queues is in the default one if its own takes no pods.
        for (pod, workload, node) in leader.occupancy().pods() {
            let spec = objects.spec(workload);
            if queue_of(spec).is_some()
                && objects.pods.get(&pod).is_some_and(|it| it.charged_queue.is_none())
                && tree.path(spec).is_none()
            {
                without.add_to(DEFAULT_QUEUE, Some(objects.zone(node)), spec.requests);
            }
        }
        let (mut with, requests) = (without.clone(), victim.spec.requests);
        for &(_, zone) in &victim.pods {
            with.add(victim.spec, Some(zone), requests);
        }
        // A pool's guarantee covers only a gang that is all on that pool.
        let pool = Some(victim.pods[0].1).filter(|&zone| victim.pods.iter().all(|it| it.1 == zone));
        let defence = tree.standing(theirs[fork], pool, requests, &with, shares);
        let capacity = |scope| tree.capacity(scope, leader.occupancy(), objects);
        let is_in_doubt = |scope| tree.has_oversized_below(theirs[fork], scope, capacity(scope));
        if defence <= claim && ![None, pool].into_iter().any(is_in_doubt) {
            return Some(format!(
                "{} is {defence:?} while {} is {claim:?}",
                theirs[fork].name, own[fork].name
            ));
        }
        let leaf = theirs.last()?;
        let is_within = |scope| tree.is_within_guarantee(theirs, scope, requests, &with, capacity(scope));
        if pool.is_some() && is_within(pool) || claim != Standing::WithinPool && is_within(None) {
            return Some(format!("{} is within its guarantee", leaf.name));
        }
        let (named, left) =
            (tree.guaranteed_resources(leaf, None, requests), tree.used(leaf, None, &without));
        let is_short = |&it| Some(left.of(it)) < tree.firm_guarantee(theirs, (None, it), capacity(None));
        (claim == Standing::WithinShare && !named.is_empty() && named.iter().all(is_short))
            .then(|| format!("a share takes {} below its guarantee", leaf.name))
    }
}
