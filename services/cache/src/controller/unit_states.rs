//! The state of every unit, with indexes so that a reconcile reads only the units that have something to do.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Cluster, Name};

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
    /// The gangs that have lost members, or are to be evicted for that.
    broken_gangs: BTreeSet<UnitKey>,
    /// Each unit's [next deadline](UnitState::next_deadline).
    deadlines: BTreeSet<(Instant, UnitKey)>,
    /// By a victim's UID: the nominated units that wait for it.
    preemptors: HashMap<Name, BTreeSet<UnitKey>>,
    /// The nominated units of which a victim has gone since the last ticks.
    with_victim_gone: BTreeSet<UnitKey>,
    nominations: usize,
}

impl UnitStates {
    pub(super) fn get(&self, key: &str) -> &UnitState {
        static INITIAL: UnitState = UnitState::INITIAL;
        self.states.get(key).unwrap_or(&INITIAL)
    }

    pub(super) fn step(&mut self, key: &UnitKey, event: UnitEvent, env: &Environment) -> Vec<Action> {
        let mut state = self.states.remove(key).unwrap_or(UnitState::INITIAL);
        let (was_completing, old_deadline) = (state.is_completing(), state.next_deadline());
        let has_new_victims = matches!(event, UnitEvent::Nominated(..));
        self.nominations -= usize::from(state.is_nominated());
        let actions = state.step(event, env);
        self.nominations += usize::from(state.is_nominated());
        if state.is_completing() && !was_completing {
            tracing::warn!(unit = &**key, "completing a gang that is partially bound");
        }

        set_membership(&mut self.partial_gangs, key, state.may_be_partially_bound());
        set_membership(&mut self.broken_gangs, key, state.is_broken());
        if state.next_deadline() != old_deadline {
            if let Some(deadline) = old_deadline {
                self.deadlines.remove(&(deadline, key.clone()));
            }
            self.deadlines.extend(state.next_deadline().map(|deadline| (deadline, key.clone())));
        }
        for action in &actions {
            if let Action::ReleaseVictims(victims) = action {
                self.remove_preemptor(key, victims);
            }
        }
        if has_new_victims {
            for uid in state.victims() {
                self.preemptors.entry(uid.clone()).or_default().insert(key.clone());
            }
        }
        if !state.is_initial() {
            self.states.insert(key.clone(), state);
        }
        actions
    }

    fn remove_preemptor(&mut self, key: &UnitKey, victims: &[Name]) {
        for uid in victims {
            if self.preemptors.get_mut(uid).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.preemptors.remove(uid);
            }
        }
    }

    /// The pod with this UID may have left its node.
    pub(super) fn pod_changed(&mut self, uid: &str, cluster: &Cluster) {
        if let Some(keys) = self.preemptors.get(uid)
            && cluster.occupant(uid).is_none()
        {
            self.with_victim_gone.extend(keys.iter().cloned());
        }
    }

    /// The units that [need a tick](UnitState::needs_tick), in order.
    pub(super) fn take_due(&mut self, cluster: &Cluster, now: Instant) -> BTreeSet<UnitKey> {
        let mut due = std::mem::take(&mut self.with_victim_gone);
        due.extend(self.deadlines.iter().take_while(|(at, _)| *at <= now).map(|(_, key)| key.clone()));
        due.retain(|key| self.get(key).needs_tick(cluster, now));
        debug_assert_eq!(due.len(), self.states.values().filter(|it| it.needs_tick(cluster, now)).count());
        due
    }

    pub(super) fn has_nominations(&self) -> bool {
        self.nominations > 0
    }

    /// The nominated units that wait for any of `victims`, in order.
    pub(super) fn preemptors_of(&self, victims: &[Name]) -> BTreeSet<UnitKey> {
        victims.iter().filter_map(|uid| self.preemptors.get(uid)).flatten().cloned().collect()
    }

    /// The keys of the [broken](UnitState::is_broken) gangs that `is_wanted` accepts, in order.
    pub(super) fn find_broken(&self, is_wanted: impl Fn(&UnitState) -> bool) -> Vec<UnitKey> {
        self.broken_gangs.iter().filter(|key| is_wanted(self.get(key))).cloned().collect()
    }

    pub(super) fn partial_gangs(&self) -> impl Iterator<Item = &UnitKey> {
        self.partial_gangs.iter()
    }
}

fn set_membership(keys: &mut BTreeSet<UnitKey>, key: &UnitKey, is_member: bool) {
    if is_member {
        keys.insert(key.clone());
    } else {
        keys.remove(key);
    }
}
