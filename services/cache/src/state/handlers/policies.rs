//! The handlers of what governs pods: groups, priorities, budgets and namespaces.

use tokio::time::Instant;
use ullage_k8s::{
    Budget, Namespace, PriorityClass,
    group::{Dialect, InDialect, PodGroup},
};
use ullage_model::{Change, Name};

use super::{Handler, NeededBy, Registry};
use crate::state::{State, store::group_key};

pub(super) fn register_all(registry: &mut impl Registry) {
    registry.add::<Namespaces>();
    registry.add::<Budgets>();
    registry.add::<PriorityClasses>();
    registry.add::<Groups<{ Dialect::Godel as usize }>>();
    registry.add::<Groups<{ Dialect::Coscheduling as usize }>>();
    registry.add::<Groups<{ Dialect::Volcano as usize }>>();
}

pub(crate) struct Namespaces;

impl Handler for Namespaces {
    type Object = Namespace;
    const NAME: &'static str = "namespaces";

    fn add(state: &mut State, Namespace { name, labels }: Namespace, _: Instant) {
        state.cluster_state.apply(Change::Namespace(name, Some(labels)));
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.cluster_state.apply(Change::Namespace(name, None));
    }
}

pub(crate) struct Budgets;

impl Handler for Budgets {
    type Object = Budget;
    const NAME: &'static str = "poddisruptionbudgets";
    const NEEDED_BY: NeededBy = NeededBy::Preemption;

    fn add(state: &mut State, Budget { key, model }: Budget, _: Instant) {
        state.cluster_state.apply(Change::Budget(key, model));
    }

    fn delete(state: &mut State, key: Name, _: Instant) {
        state.cluster_state.apply(Change::Budget(key, None));
    }
}

pub(crate) struct PriorityClasses;

impl Handler for PriorityClasses {
    type Object = PriorityClass;
    const NAME: &'static str = "priorityclasses";
    const NEEDED_BY: NeededBy = NeededBy::GroupPriorities;

    fn add(state: &mut State, class: PriorityClass, _: Instant) {
        let units = state.store.set_priority(class.name, Some(class.value));
        state.lead(|leader, _, _| leader.terms_changed(units));
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        let units = state.store.set_priority(name, None);
        state.lead(|leader, _, _| leader.terms_changed(units));
    }
}

/// The PodGroups of the dialect at this index.
pub(crate) struct Groups<const INDEX: usize>;

impl<const INDEX: usize> Handler for Groups<INDEX> {
    type Object = InDialect<INDEX>;
    const NAME: &'static str = Dialect::ALL[INDEX].crd_name();
    const NEEDED_BY: NeededBy = NeededBy::Groups(Dialect::ALL[INDEX]);

    fn add(state: &mut State, InDialect(group): InDialect<INDEX>, _: Instant) {
        Self::set(state, &format!("{}/{}", group.namespace, group.name), Some(group));
    }

    fn delete(state: &mut State, key: Name, _: Instant) {
        Self::set(state, &key, None);
    }
}

impl<const INDEX: usize> Groups<INDEX> {
    fn set(state: &mut State, key: &str, group: Option<PodGroup>) {
        let unit = group_key(key);
        state.store.set_group((Dialect::ALL[INDEX], unit.clone()), group);
        state.lead(|leader, _, _| leader.terms_changed([unit]));
    }
}
