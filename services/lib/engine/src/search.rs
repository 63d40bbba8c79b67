//! A bounded backtracking search for nodes for a gang whose members differ.
//!
//! Pod classes go in order of how few slots they have, and each member takes the first row that fits, so the first
//! descent is first-fit decreasing. Members of a class, and rows that are alike, are tried in one order only.

use ullage_model::Quorum;

use crate::{
    capacity_matrix::CapacityMatrix,
    effort::StepCounter,
    gang::{Assignment, PodClass},
};

/// How many rows all of a unit's searches may look at, beyond their first descents. That takes milliseconds.
const MAX_ROWS: usize = 2_000_000;
/// This many of the classes to come have their slots counted before the search goes on to them.
const LOOK_AHEAD: usize = 4;

/// What is left of the rows that a unit's searches may look at.
pub(crate) struct SearchLimit {
    rows: usize,
    effort: StepCounter,
}

impl SearchLimit {
    pub(crate) fn new(effort: &StepCounter) -> Self {
        Self { rows: MAX_ROWS, effort: effort.clone() }
    }
}

/// Nodes for just enough members to meet `quorum`.
pub(crate) fn assign(
    matrix: &CapacityMatrix,
    classes: &[PodClass],
    quorum: &Quorum,
    search_limit: &mut SearchLimit,
) -> Option<Vec<Assignment>> {
    let slots =
        |class| (0..matrix.nodes().len()).map(|row| matrix.slots(class, row)).fold(0, usize::saturating_add);
    let mut by_slots: Vec<_> = (0..classes.len()).map(|class| (slots(class), class)).collect();
    by_slots.sort_unstable();
    let roles: Vec<_> = quorum.roles.keys().collect();
    let stage = |&(slots, class): &(usize, usize)| {
        let role = roles.binary_search(&classes[class].role).unwrap_or(roles.len());
        Stage { class, role, max_members: classes[class].members.len().min(slots) }
    };
    let stages: Vec<_> = by_slots.iter().map(stage).collect();

    // Backtracking would never get from the hardest members of a large gang to its easiest quorum.
    let mut easiest = stages.clone();
    let mut missing = quorum.clone();
    for stage in easiest.iter_mut().rev() {
        let mut needed = 0;
        while needed < stage.max_members && missing.consume(classes[stage.class].role) {
            needed += 1;
        }
        stage.max_members = needed;
    }
    if !missing.is_met() {
        return None;
    }
    let mut search = |stages| Search::new(matrix.clone(), stages, quorum).solve(search_limit);
    let found = search(&easiest);
    if found.is_none() && easiest != stages { search(&stages) } else { found }
}

/// One pod class, at its place in the search's order.
#[derive(Clone, PartialEq)]
struct Stage {
    class: usize,
    /// An index into [`Search::missing`].
    role: usize,
    /// How many of the class's members may be assigned.
    max_members: usize,
}

/// One assigned member, with what it takes to backtrack.
struct Choice {
    stage: usize,
    member: usize,
    row: usize,
    /// The entry of [`Search::missing`] that the member counted towards.
    credit: usize,
}

struct Search<'a> {
    matrix: CapacityMatrix,
    stages: &'a [Stage],
    /// How many members are still needed for each role, and last of any role.
    missing: Vec<usize>,
    wanted: usize,
    choices: Vec<Choice>,
    steps: usize,
}

impl<'a> Search<'a> {
    fn new(matrix: CapacityMatrix, stages: &'a [Stage], quorum: &Quorum) -> Self {
        let mut missing: Vec<_> = quorum.roles.values().copied().collect();
        missing.push(quorum.members - missing.iter().sum::<usize>());
        Self { matrix, stages, missing, wanted: quorum.members, choices: Vec::new(), steps: 0 }
    }

    fn solve(mut self, search_limit: &mut SearchLimit) -> Option<Vec<Assignment>> {
        let first_descent =
            self.stages.len() * (self.matrix.nodes().len() * (LOOK_AHEAD + 1) + self.stages.len());
        // Each search leaves most of the limit to the domains after it.
        let limit = first_descent + self.wanted + search_limit.rows / 4;
        let (mut stage, mut from) = (0, 0);
        while self.choices.len() < self.wanted && self.steps <= limit {
            if let Some(row) = self.assign_next(stage, from) {
                from = row;
            } else if self.could_finish_from(stage + 1) {
                (stage, from) = (stage + 1, 0);
            } else {
                let Some(last) = self.choices.pop() else { break };
                self.matrix.add(self.stages[last.stage].class, last.row, -1);
                self.missing[last.credit] += 1;
                (stage, from) = (last.stage, last.row + 1);
            }
        }
        search_limit.rows = search_limit.rows.saturating_sub(self.steps.saturating_sub(first_descent));
        search_limit.effort.spend(self.steps / 16);
        if self.choices.len() < self.wanted && self.steps > limit {
            search_limit.effort.cut_off();
        }
        let assignment = |choice: &Choice| Assignment {
            class: self.stages[choice.stage].class,
            member: choice.member,
            node: self.matrix.nodes()[choice.row],
        };
        (self.choices.len() == self.wanted).then(|| self.choices.iter().map(assignment).collect())
    }

    /// Assigns the stage's next member to a row at or after `from`, if that would bring the quorum nearer.
    fn assign_next(&mut self, stage: usize, from: usize) -> Option<usize> {
        let &Stage { class, role, max_members } = self.stages.get(stage)?;
        let previous = self.choices.last().filter(|choice| choice.stage == stage);
        let (member, first_row) = previous.map_or((0, 0), |choice| (choice.member + 1, choice.row));
        let credit = [role, self.missing.len() - 1]
            .into_iter()
            .find(|&at| member < max_members && self.missing[at] > 0)?;
        let row = (from..self.matrix.nodes().len()).find(|&row| {
            self.steps += 1;
            self.matrix.fits(class, row) && !(row > first_row && self.matrix.are_alike(row - 1, row))
        })?;
        self.matrix.add(class, row, 1);
        self.missing[credit] -= 1;
        self.choices.push(Choice { stage, member, row, credit });
        Some(row)
    }

    /// False only if the stages from `first` on cannot supply what is missing.
    fn could_finish_from(&mut self, first: usize) -> bool {
        let mut missing = self.missing.clone();
        let any = missing.len() - 1;
        for (ahead, stage) in self.stages.iter().skip(first).enumerate() {
            self.steps += 1;
            let mut supply = if ahead < LOOK_AHEAD { self.slots_for(stage) } else { stage.max_members };
            for at in [stage.role, any] {
                let used = supply.min(missing[at]);
                supply -= used;
                missing[at] -= used;
            }
        }
        missing.iter().all(|&count| count == 0)
    }

    fn slots_for(&mut self, stage: &Stage) -> usize {
        let mut slots = 0_usize;
        let mut rows = 0..self.matrix.nodes().len();
        while slots < stage.max_members
            && let Some(row) = rows.next()
        {
            self.steps += 1;
            slots = slots.saturating_add(self.matrix.slots(stage.class, row));
        }
        slots.min(stage.max_members)
    }
}
