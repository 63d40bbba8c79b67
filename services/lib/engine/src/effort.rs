//! Bounds the work that is done for one unit. Work is counted and not timed, so that a decision is repeatable.

use std::{cell::Cell, rc::Rc};

use ullage_model::Unit;

/// A step takes about a tenth of a microsecond.
const STEPS: u64 = 3_000_000;
const STEPS_FOR_EACH_MEMBER: u64 = 2_000;
/// The steps for considering one pod as a victim.
pub(crate) const TO_CONSIDER: usize = 4;
/// The steps for reading which subgroups one pod is in.
pub(crate) const TO_READ_SUBGROUPS: usize = 10;
/// The steps for putting a pod on a node or taking it off, and undoing that.
pub(crate) const TO_MOVE: usize = 30;

/// The steps for finding which of a node's devices a pod's requests could take.
pub(crate) const TO_LIST_DEVICES: usize = 20;

/// What the search for one unit took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// A step takes about a tenth of a microsecond.
    pub steps: u64,
    /// A search stopped at a limit, and so may have missed a placement.
    pub is_cut_off: bool,
}

/// A counter of one unit's steps, with a limit. Clones share the count.
#[derive(Clone)]
pub(crate) struct StepCounter {
    done: Rc<Cell<Work>>,
    limit: u64,
}

impl StepCounter {
    /// A counter with the unit's own limit, unless `max_steps` is lower.
    pub(crate) fn new(unit: &Unit, max_steps: Option<u64>) -> Self {
        let own = STEPS + STEPS_FOR_EACH_MEMBER * unit.members.len() as u64;
        Self { done: Rc::default(), limit: max_steps.map_or(own, |max_steps| max_steps.min(own)) }
    }

    pub(crate) fn spend(&self, steps: usize) {
        self.done.update(|done| Work { steps: done.steps + steps as u64, ..done });
    }

    /// Whether steps are left. Call this only when there is more to do, since `false` marks the search as cut off.
    pub(crate) fn may_continue(&self) -> bool {
        let has_steps_left = self.done.get().steps <= self.limit;
        if !has_steps_left {
            self.cut_off();
        }
        has_steps_left
    }

    /// Like [`may_continue`](Self::may_continue), for work that only prepares a search, which must leave half of the steps to it.
    pub(crate) fn may_prepare(&self) -> bool {
        Self { limit: self.limit / 2, ..self.clone() }.may_continue()
    }

    /// The same counter with its whole limit again, for a further search that must not be crowded out.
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
