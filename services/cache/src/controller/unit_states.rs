//! The state of every unit.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    key::UnitKey,
    unit::{Action, Environment, UnitEvent, UnitState},
};

/// Stores only the states that differ from the initial one.
#[derive(Debug, Default)]
pub(super) struct UnitStates {
    states: BTreeMap<UnitKey, UnitState>,
    /// The gangs that are or may be partially bound. Every placement looks at them.
    partial_gangs: BTreeSet<UnitKey>,
    nominations: usize,
}

impl UnitStates {
    pub(super) fn get(&self, key: &str) -> &UnitState {
        static INITIAL: UnitState = UnitState::INITIAL;
        self.states.get(key).unwrap_or(&INITIAL)
    }

    pub(super) fn step(&mut self, key: &UnitKey, event: UnitEvent, env: &Environment) -> Vec<Action> {
        let mut state = self.states.remove(key).unwrap_or(UnitState::INITIAL);
        let was_completing = state.is_completing();
        self.nominations -= usize::from(state.is_nominated());
        let actions = state.step(event, env);
        self.nominations += usize::from(state.is_nominated());
        if state.is_completing() && !was_completing {
            tracing::warn!(unit = &**key, "completing a gang that is partially bound");
        }
        if state.may_be_partially_bound() {
            self.partial_gangs.insert(key.clone());
        } else {
            self.partial_gangs.remove(key);
        }
        if !state.is_initial() {
            self.states.insert(key.clone(), state);
        }
        actions
    }

    pub(super) fn has_nominations(&self) -> bool {
        self.nominations > 0
    }

    /// The keys of the units that are not in the initial state and that `is_wanted` accepts, in order.
    pub(super) fn find(&self, is_wanted: impl Fn(&UnitState) -> bool) -> Vec<UnitKey> {
        self.states.iter().filter(|(_, state)| is_wanted(state)).map(|(key, _)| key.clone()).collect()
    }

    pub(super) fn partial_gangs(&self) -> impl Iterator<Item = &UnitKey> {
        self.partial_gangs.iter()
    }
}
