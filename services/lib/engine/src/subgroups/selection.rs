//! Which members have been chosen, and which could be next without leaving a subgroup incomplete.

use ullage_model::{Quorum, SubgroupTree, Unit};

use super::members::Members;

/// Members that are added together or not at all.
pub(super) struct Step {
    /// The subgroup that the members complete. `None` for one further pod of a subgroup that is complete.
    pub(super) subgroup: Option<usize>,
    pub(super) members: Vec<usize>,
}

#[derive(Clone)]
pub(super) struct Selection<'s> {
    unit: &'s Unit,
    tree: &'s SubgroupTree,
    members: &'s Members<'s>,
    /// By subgroup: what it lacks of its minimum.
    missing: Vec<usize>,
    quorum: Quorum,
    /// By member.
    is_chosen: Vec<bool>,
}

impl<'s> Selection<'s> {
    pub(super) fn new(unit: &'s Unit, tree: &'s SubgroupTree, members: &'s Members<'s>) -> Self {
        let is_chosen = vec![false; unit.members.len()];
        Self { unit, tree, members, missing: tree.missing_beside([]), quorum: unit.needed.clone(), is_chosen }
    }

    pub(super) fn add(&mut self, members: &[usize]) {
        for &member in members {
            self.is_chosen[member] = true;
            self.tree.count(member, &mut self.missing);
            self.quorum.consume(&self.unit.members[member].role);
        }
    }

    /// Keeps the subgroup's own pods from being chosen.
    pub(super) fn leave_out(&mut self, subgroup: usize) {
        for &member in self.tree.pods(subgroup) {
            self.is_chosen[member] = true;
        }
    }

    pub(super) fn missing(&self, subgroup: usize) -> usize {
        self.missing[subgroup]
    }

    /// Whether the gang could start with the chosen members.
    pub(super) fn is_met(&self) -> bool {
        self.missing[SubgroupTree::ROOT] == 0 && self.quorum.is_met()
    }

    /// Whether the gang cannot start without this incomplete subgroup.
    pub(super) fn is_needed(&self, subgroup: usize) -> bool {
        self.tree.ancestry(subgroup).skip(1).all(|parent| {
            let incomplete = self.tree.children(parent).iter().filter(|&&child| self.missing[child] > 0);
            incomplete.count() <= self.missing[parent]
        })
    }

    /// The subgroup's own pods that are not chosen.
    pub(super) fn unchosen(&self, subgroup: usize) -> impl Iterator<Item = usize> {
        self.tree.pods(subgroup).iter().copied().filter(|&member| !self.is_chosen[member])
    }

    fn completion(&self, subgroup: usize) -> Option<Step> {
        let weight = |member: usize| (!self.is_chosen[member]).then(|| self.members.weight(member));
        Some(Step {
            subgroup: Some(subgroup),
            members: self.tree.completion(subgroup, &self.missing, &weight)?,
        })
    }

    /// A step for each incomplete child that could be completed, lightest first.
    pub(super) fn steps_below(&self, subgroup: usize) -> Vec<Step> {
        let incomplete = self.tree.children(subgroup).iter().filter(|&&child| self.missing[child] > 0);
        let mut steps = Vec::from_iter(incomplete.filter_map(|&child| self.completion(child)));
        steps.sort_by_cached_key(|step| self.members.total_weight(&step.members));
        steps
    }

    /// Every step that could be next, lightest pods first. No two share a member.
    pub(super) fn further_steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        let mut complete = vec![SubgroupTree::ROOT];
        while let Some(subgroup) = complete.pop() {
            steps
                .extend(self.unchosen(subgroup).map(|member| Step { subgroup: None, members: vec![member] }));
            steps.extend(self.steps_below(subgroup));
            complete
                .extend(self.tree.children(subgroup).iter().rev().filter(|&&child| self.missing[child] == 0));
        }
        steps.sort_by_cached_key(|step| {
            (self.members.total_weight(&step.members) / step.members.len() as u64, step.members.len())
        });
        steps
    }

    /// The first of `steps` that together meet the unit's quorum, or bring it as near as they can.
    pub(super) fn towards_quorum(&self, mut steps: Vec<Step>) -> Vec<Step> {
        let mut quorum = self.quorum.clone();
        steps.retain(|step| {
            let before = quorum.members;
            for &member in &step.members {
                quorum.consume(&self.unit.members[member].role);
            }
            quorum.members < before
        });
        steps
    }

    /// The lightest further members with which the gang could start.
    pub(super) fn lightest_minimum(&self) -> Option<Vec<usize>> {
        let mut selection = self.clone();
        let mut members = self.completion(SubgroupTree::ROOT)?.members;
        selection.add(&members);
        members
            .extend(selection.add_while_any(|selection| selection.towards_quorum(selection.further_steps())));
        selection.is_met().then_some(members)
    }

    /// Every further member that could be chosen.
    pub(super) fn all_the_rest(&self) -> Vec<usize> {
        self.clone().add_while_any(Self::further_steps)
    }

    /// Returns the members that were added.
    fn add_while_any(&mut self, next: impl Fn(&Self) -> Vec<Step>) -> Vec<usize> {
        let mut added = Vec::new();
        loop {
            let members = Vec::from_iter(next(self).into_iter().flat_map(|step| step.members));
            if members.is_empty() {
                return added;
            }
            self.add(&members);
            added.extend(members);
        }
    }
}
