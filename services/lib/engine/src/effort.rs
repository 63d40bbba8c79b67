//! Bounds the work that is done for one unit. It is counted and not timed, so that a decision is repeatable.

use std::{cell::Cell, rc::Rc};

use ullage_model::Unit;

/// A step takes about a tenth of a microsecond.
const STEPS: u64 = 3_000_000;
const STEPS_FOR_EACH_MEMBER: u64 = 2_000;
/// For considering one pod as a victim.
pub(crate) const TO_CONSIDER: usize = 4;
/// For putting a pod on a node or taking it off, and undoing that.
pub(crate) const TO_MOVE: usize = 30;

/// What the search for one unit took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// A step takes about a tenth of a microsecond.
    pub steps: u64,
    /// A search stopped at a limit, and so may have missed a placement.
    pub is_cut_off: bool,
}

/// Its clones count together.
#[derive(Clone)]
pub(crate) struct Effort {
    done: Rc<Cell<Work>>,
    limit: u64,
}

impl Effort {
    /// With the unit's own limit, unless `most` is lower.
    pub(crate) fn new(unit: &Unit, most: Option<u64>) -> Self {
        let own = STEPS + STEPS_FOR_EACH_MEMBER * unit.members.len() as u64;
        Self { done: Rc::default(), limit: most.map_or(own, |most| most.min(own)) }
    }

    pub(crate) fn spend(&self, steps: usize) {
        self.done.update(|done| Work { steps: done.steps + steps as u64, ..done });
    }

    /// Ask only when there is more to do: a no counts as being cut off.
    pub(crate) fn may_go_on(&self) -> bool {
        let has_steps_left = self.done.get().steps <= self.limit;
        if !has_steps_left {
            self.cut_off();
        }
        has_steps_left
    }

    /// The same for work that only prepares a search, which must leave half of the steps to it.
    pub(crate) fn may_prepare(&self) -> bool {
        Self { limit: self.limit / 2, ..self.clone() }.may_go_on()
    }

    /// With its whole limit again, for a further search that must not be crowded out.
    pub(crate) fn renewed(&self) -> Self {
        Self { limit: self.work().steps + self.limit, ..self.clone() }
    }

    pub(crate) fn cut_off(&self) {
        self.done.update(|done| Work { is_cut_off: true, ..done });
    }

    pub(crate) fn work(&self) -> Work {
        self.done.get()
    }
}
