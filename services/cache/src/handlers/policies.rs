//! The handlers of what governs pods: groups, priorities, budgets and namespaces.

use tokio::time::Instant;
use ullage_k8s::{
    Budget, Namespace, PriorityClass,
    group::{GroupKind, InDialect, KaiTopology, PodGroup},
};
use ullage_model::{Change, Name};

use super::{Handler, subgroups::reassign_members};
use crate::{key::UnitKey, objects::Objects, store::NeededBy, unit_change::UnitChange};

pub(crate) struct Namespaces;

impl Handler for Namespaces {
    type Object = Namespace;
    const NAME: &'static str = "namespaces";

    fn add(objects: &mut Objects, Namespace { name, labels }: Namespace, _: Instant) {
        objects.cluster.apply(Change::Namespace(name, Some(labels)));
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        objects.cluster.apply(Change::Namespace(name, None));
    }
}

pub(crate) struct Budgets;

impl Handler for Budgets {
    type Object = Budget;
    const NAME: &'static str = "poddisruptionbudgets";
    const NEEDED_BY: NeededBy = NeededBy::Preemption;

    fn add(objects: &mut Objects, budget: Budget, _: Instant) {
        objects.victim_labels.set_budget(budget, &objects.store, &mut objects.cluster);
    }

    fn delete(objects: &mut Objects, key: Name, now: Instant) {
        Self::add(objects, Budget { key, ..Budget::default() }, now);
    }
}

pub(crate) struct PriorityClasses;

impl Handler for PriorityClasses {
    type Object = PriorityClass;
    const NAME: &'static str = "priorityclasses";
    const NEEDED_BY: NeededBy = NeededBy::GroupPriorities;

    fn add(objects: &mut Objects, class: PriorityClass, _: Instant) {
        objects.victim_labels.set_class(&class.name, class.protections, &objects.store, &mut objects.cluster);
        let units = objects.store.set_priority(class.name, Some(class.value));
        objects.unit_changes.push(UnitChange::Units(units));
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        objects.victim_labels.set_class(&name, Vec::new(), &objects.store, &mut objects.cluster);
        let units = objects.store.set_priority(name, None);
        objects.unit_changes.push(UnitChange::Units(units));
    }
}

pub(crate) struct KaiTopologies;

impl Handler for KaiTopologies {
    type Object = KaiTopology;
    const NAME: &'static str = "topologies.kai.scheduler";
    const NEEDED_BY: NeededBy = NeededBy::TopologyConstraints;

    fn add(objects: &mut Objects, topology: KaiTopology, _: Instant) {
        let units = objects.store.set_kai_topology(topology.name.clone(), Some(topology));
        objects.unit_changes.push(UnitChange::Units(units));
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        let units = objects.store.set_kai_topology(name, None);
        objects.unit_changes.push(UnitChange::Units(units));
    }
}

/// The PodGroups of the kind at this index.
pub(crate) struct Groups<const INDEX: usize>;

impl<const INDEX: usize> Handler for Groups<INDEX> {
    type Object = InDialect<INDEX>;
    const NAME: &'static str = GroupKind::ALL[INDEX].crd_name();
    const NEEDED_BY: NeededBy = NeededBy::Groups(GroupKind::ALL[INDEX]);

    fn add(objects: &mut Objects, InDialect(group): InDialect<INDEX>, _: Instant) {
        Self::set(objects, &format!("{}/{}", group.namespace, group.name), Some(group));
    }

    fn delete(objects: &mut Objects, key: Name, _: Instant) {
        Self::set(objects, &key, None);
    }
}

impl<const INDEX: usize> Groups<INDEX> {
    fn set(objects: &mut Objects, key: &str, group: Option<PodGroup>) {
        let unit = UnitKey::of_group(key);
        let key = (GroupKind::ALL[INDEX], unit.clone());
        let keeps_subgroups = objects.store.group(&key).map(|it| &it.terms.subgroups)
            == group.as_ref().map(|it| &it.terms.subgroups);
        objects.store.set_group(key, group);
        if !keeps_subgroups {
            reassign_members(objects, &unit);
        }
        objects.unit_changes.push(UnitChange::Units(vec![unit]));
    }
}
