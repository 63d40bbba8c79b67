//! Adds a gang's subgroups in one domain: first a minimum, and then as many more as fit.
//!
//! Many steps are tried together, and halved if they do not fit. A step that is like one that failed is not tried.

use std::collections::BTreeSet;

use foldhash::HashSet;
use ullage_model::{Cluster, Member, Name, Resources, SubgroupTree, Transaction};

use super::{
    arranger::{Arrangement, Arranger, Mode},
    members::requests_of,
    selection::{Selection, Step},
};
use crate::{Domain, cycle::Attempt};

/// At most this many times in one domain, all members are placed afresh to fit further ones.
const MAX_REARRANGEMENTS: usize = 16;
/// A gang is tried without each of its subgroups that fit, if there are at most this many.
const MAX_LEFT_OUT: usize = 4;

/// What is equal for steps of which all fail if one does.
#[derive(Clone, PartialEq, Eq, Hash)]
struct StepShape<'s> {
    /// The innermost subgroup that ties the step to some domain, or has subgroups of its own.
    within: Option<usize>,
    required: &'s [Name],
    missing: usize,
    /// The pod classes of the members that the step may choose from.
    classes: Vec<usize>,
}

/// Each method takes the same transaction, in which nothing else may have been done.
pub(super) struct Placer<'s, 'a> {
    arranger: Arranger<'s, 'a>,
    domain: &'s Domain,
    selection: Selection<'s>,
    placed: Arrangement,
    failed: HashSet<StepShape<'s>>,
    /// The members of the last step that failed.
    blocked: Vec<usize>,
    rearrangements: usize,
    /// A subgroup that may not be chosen for now.
    left_out: Option<usize>,
}

impl<'s, 'a> Placer<'s, 'a> {
    pub(super) fn new(arranger: Arranger<'s, 'a>, domain: &'s Domain) -> Self {
        Self {
            selection: Selection::new(arranger.cycle.unit, arranger.tree, arranger.members),
            arranger,
            domain,
            placed: Arrangement::default(),
            failed: HashSet::default(),
            blocked: Vec::new(),
            rearrangements: 0,
            left_out: None,
        }
    }

    pub(super) fn placed(&self) -> &Arrangement {
        &self.placed
    }

    /// Tries the lightest members with which the gang could start, all together.
    pub(super) fn add_lightest_minimum(&mut self, cluster: &mut Transaction) -> bool {
        self.arranger.cycle.effort.spend(self.arranger.cycle.unit.members.len());
        self.selection.lightest_minimum().is_some_and(|members| self.add(&members, cluster))
    }

    /// Tries subgroups one after another until the gang could start. A failure leaves those that fit.
    pub(super) fn add_any_minimum(&mut self, cluster: &mut Transaction) -> bool {
        if self.complete(SubgroupTree::ROOT, cluster) {
            self.add_further(Selection::towards_quorum, cluster);
        }
        if !self.selection.is_met() && self.arranger.mode == Mode::Free {
            self.retry_without_each(cluster);
        }
        // The members that failed may have to join one that the minimum does not need.
        if !self.selection.is_met() && self.arranger.cycle.unit.members.iter().any(Member::has_peer_rules) {
            for _ in 0..2 {
                self.failed.clear();
                self.add_further(|_, steps| steps, cluster);
            }
        }
        self.selection.is_met()
    }

    /// Tries other members than the lightest only if there are any, and they differ.
    pub(super) fn add_minimum(&mut self, cluster: &mut Transaction) -> bool {
        let cycle = &self.arranger.cycle;
        let is_varied = cycle.classes.len() > 1 || self.has_topology();
        let has_choice = is_varied && cycle.unit.needed.members < cycle.unit.members.len();
        self.add_lightest_minimum(cluster) || has_choice && self.add_any_minimum(cluster)
    }

    pub(super) fn add_surplus(&mut self, cluster: &mut Transaction) {
        let rest = self.selection.all_the_rest();
        if !rest.is_empty() && !self.add(&rest, cluster) && !self.rearrange(&rest, cluster) {
            self.add_further(|_, steps| steps, cluster);
        }
    }

    /// Adds the surplus that needs no victim of a higher priority than the minimum does.
    pub(super) fn add_surplus_at_same_priority(&mut self, cluster: &mut Transaction) {
        // Such a member's victims could preempt it in turn.
        let unit = self.arranger.cycle.unit;
        if self.selection.all_the_rest().iter().any(|&member| unit.members[member].has_lower_priority()) {
            return;
        }
        let highest = self.placed.cost.0.unwrap_or(i32::MIN);
        self.arranger.priority = self.arranger.priority.min(highest.saturating_add(1));
        self.add_surplus(cluster);
    }

    /// Goes on from `placed` instead of what has been added so far. Says whether each of its members fits.
    pub(super) fn start_from(&mut self, placed: Arrangement, cluster: &mut Transaction) -> bool {
        self.selection = Selection::new(self.arranger.cycle.unit, self.arranger.tree, self.arranger.members);
        self.selection.add(&Vec::from_iter(placed.nodes.iter().map(|&(member, _)| member)));
        if let Some(id) = self.left_out {
            self.selection.leave_out(id);
        }
        self.placed = placed;
        self.arranger.start_from(&self.placed, cluster)
    }

    pub(super) fn to_attempt(&self, cluster: &Cluster) -> Attempt {
        let cycle = &self.arranger.cycle;
        let assignments = self.arranger.members.assignments(&self.placed.nodes);
        if self.selection.is_met() {
            return cycle.complete(assignments, self.domain, cluster);
        }
        let missing = cycle.unit.needed.members.saturating_sub(assignments.len()).max(1).into();
        Attempt { assignments, missing, blocked: self.blocked.clone(), ..Attempt::default() }
    }

    /// The attempt, if it is viable once all victims are gone. A later subgroup's victim may be a pod that an earlier one
    /// has affinity to.
    pub(super) fn checked_attempt(&mut self, cluster: &mut Transaction) -> Option<Attempt> {
        cluster.undo();
        self.arranger
            .cycle
            .preemptor()
            .check_victims(&self.placed.victims, std::iter::empty(), cluster)
            .ok()?;
        let fits = self.arranger.start_from(&self.placed, cluster);
        Some(self.to_attempt(cluster)).filter(|attempt| fits && attempt.is_viable())
    }

    fn has_topology(&self) -> bool {
        self.arranger.tree.subgroups().any(|subgroup| subgroup.has_topology())
    }

    /// A subgroup that fits may take the only place of several others, so the gang is tried without each in turn.
    fn retry_without_each(&mut self, cluster: &mut Transaction) {
        let (tree, unit) = (self.arranger.tree, self.arranger.cycle.unit);
        let fresh = Selection::new(unit, tree, self.arranger.members);
        let chosen = BTreeSet::from_iter(self.placed.nodes.iter().map(|&(member, _)| tree.innermost(member)));
        if chosen.len() > MAX_LEFT_OUT || self.arranger.cycle.classes.len() == 1 {
            return;
        }
        let before = (self.placed.clone(), self.blocked.clone());
        for id in chosen.into_iter().filter(|&id| id != SubgroupTree::ROOT && !fresh.is_needed(id)) {
            self.left_out = Some(id);
            self.start_from(Arrangement::default(), cluster);
            self.failed.clear();
            if self.complete(SubgroupTree::ROOT, cluster) {
                self.add_further(Selection::towards_quorum, cluster);
            }
            self.left_out = None;
            let placed = if self.selection.is_met() { self.placed.clone() } else { before.0.clone() };
            self.start_from(placed, cluster);
            self.blocked.clone_from(&before.1);
            if self.selection.is_met() {
                return;
            }
        }
    }

    /// Adds all of `members`, or none.
    fn add(&mut self, members: &[usize], cluster: &mut Transaction) -> bool {
        let unit = self.arranger.cycle.unit;
        let mut rest = Resources::default();
        if self.arranger.mode == Mode::Preempt && !self.selection.is_met() {
            rest = unit.min_resources.minus(&requests_of(unit, self.placed.nodes.iter().map(|it| it.0)));
        }
        let Some(found) = self.arranger.add(members, &rest, self.domain, cluster) else { return false };
        self.selection.add(members);
        self.placed.append(found);
        true
    }

    /// Tries `more` together with the members that are placed, which may then move.
    fn rearrange(&mut self, more: &[usize], cluster: &mut Transaction) -> bool {
        if self.arranger.mode != Mode::Free
            || self.placed.nodes.is_empty()
            || self.rearrangements == MAX_REARRANGEMENTS
            || self.arranger.cycle.classes.len() == 1 && !self.has_topology()
        {
            return false;
        }
        self.rearrangements += 1;
        let before = std::mem::take(&mut self.placed);
        let all = Vec::from_iter(before.nodes.iter().map(|&(member, _)| member).chain(more.iter().copied()));
        self.start_from(Arrangement::default(), cluster);
        let fits = self.add(&all, cluster);
        if !fits {
            self.start_from(before, cluster);
        }
        fits
    }

    /// Adds children until the subgroup is complete, or too few are left to try.
    fn complete(&mut self, subgroup: usize, cluster: &mut Transaction) -> bool {
        let steps = self.selection.steps_below(subgroup);
        let mut untried = &steps[..];
        while let missing @ 1.. = self.selection.missing(subgroup) {
            let Some((next, rest)) = untried.split_at_checked(missing) else { return false };
            self.add_steps(next, cluster);
            untried = rest;
        }
        true
    }

    /// Adds the steps that `choose` takes from the possible ones, until it takes none.
    fn add_further(&mut self, choose: fn(&Selection<'s>, Vec<Step>) -> Vec<Step>, cluster: &mut Transaction) {
        loop {
            let mut steps = self.selection.further_steps();
            self.arranger.cycle.effort.spend(self.arranger.cycle.unit.members.len());
            steps.retain(|step| !self.failed.contains(&self.shape(step)));
            let steps = choose(&self.selection, steps);
            if steps.is_empty() || !self.arranger.cycle.effort.may_continue() {
                return;
            }
            self.add_steps(&steps, cluster);
        }
    }

    fn add_steps(&mut self, steps: &[Step], cluster: &mut Transaction) {
        let untried = Vec::from_iter(steps.iter().filter(|step| !self.failed.contains(&self.shape(step))));
        if untried.is_empty() || !self.arranger.cycle.effort.may_continue() {
            return;
        }
        let members = Vec::from_iter(untried.iter().flat_map(|step| &step.members).copied());
        if self.add(&members, cluster) {
            return;
        }
        if let [step] = untried[..] {
            let shape = self.shape(step);
            if !self.add_otherwise(step, cluster) {
                self.failed.insert(shape);
            }
        } else {
            let (first, second) = steps.split_at(steps.len() / 2);
            self.add_steps(first, cluster);
            self.add_steps(second, cluster);
        }
    }

    /// For a step that does not fit as it is: moves the placed members, or completes its subgroup with other pods.
    fn add_otherwise(&mut self, step: &Step, cluster: &mut Transaction) -> bool {
        if let Some(id) = step.subgroup
            && !self.arranger.tree.children(id).is_empty()
        {
            // A needed subgroup stays as it is, since that shows how near the gang came.
            let before = (!self.selection.is_needed(id)).then(|| (self.placed.clone(), self.failed.clone()));
            let is_complete = self.complete(id, cluster);
            if !is_complete && let Some((placed, failed)) = before {
                self.start_from(placed, cluster);
                self.failed = failed;
            }
            return is_complete;
        }
        if self.rearrange(&step.members, cluster) {
            return true;
        }
        self.blocked.clone_from(&step.members);
        let members = self.arranger.members;
        let mut pods = Vec::from_iter(step.subgroup.into_iter().flat_map(|id| self.selection.unchosen(id)));
        pods.sort_by_key(|&member| members.weight(member));
        let size = step.members.len();
        // Each window drops the lightest pod of the last one for the next heavier.
        pods.windows(size + 1).any(|pods| {
            members.class(pods[0]) != members.class(pods[size])
                && self.arranger.cycle.effort.may_continue()
                && (self.add(&pods[1..], cluster) || self.rearrange(&pods[1..], cluster))
        })
    }

    fn shape(&self, step: &Step) -> StepShape<'s> {
        let (tree, members) = (self.arranger.tree, self.arranger.members);
        let is_tied = |id: &usize| !tree.subgroup(*id).required.is_empty();
        let Some(id) = step.subgroup else {
            let within = tree.ancestry(tree.innermost(step.members[0])).find(is_tied);
            return StepShape {
                within,
                required: &[],
                missing: 0,
                classes: vec![members.class(step.members[0])],
            };
        };
        let is_unique = !tree.children(id).is_empty() || is_tied(&id) && self.arranger.is_anchored(id);
        StepShape {
            within: if is_unique { Some(id) } else { tree.ancestry(id).skip(1).find(is_tied) },
            required: &tree.subgroup(id).required,
            missing: self.selection.missing(id),
            classes: members.classes(self.selection.unchosen(id)),
        }
    }
}
