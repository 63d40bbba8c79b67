//! The unschedulable units, in equivalence classes: the units of a class would get the same decision.

use std::{
    collections::BTreeSet,
    hash::{Hash, Hasher},
    sync::Arc,
};

use foldhash::HashMap;
use ullage_model::{
    Cluster, Horizon, Labels, Member, Name, OverLimit, QueueRequest, Unit, Wait, derived_labels,
};

use super::{
    demand::{Demand, is_unique},
    demands::{DemandId, Demands},
    hints::{Hints, Subscription},
    ordinals::without_ordinals,
};
use crate::{
    key::{QueueOrder, UnitKey},
    queues::tally::Tally,
};

pub(super) type ClassId = u64;

/// A key that no unit has.
const NO_UNIT: &str = "pod/";

/// A scheduler's answer that a unit does not fit.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) wait: Arc<Wait>,
    /// The answer follows from the unit's constraints and the cluster's state alone.
    pub(crate) is_cacheable: bool,
    /// The unit was over a limit of its queue, so the answer says nothing about nodes.
    pub(crate) is_over_limit: bool,
    /// The answer takes account of the cluster's events up to this position.
    pub(crate) position: u64,
}

#[derive(Debug)]
pub(super) struct EquivalenceClass {
    /// One of its units, present or past, which stands for them all.
    pub(super) example: Arc<Unit>,
    /// The latest for any of its units.
    pub(super) failure: Failure,
    /// The position of the last event, other than freed capacity, that may help.
    pub(super) hinted: u64,
    pub(super) demands: Vec<DemandId>,
    /// What each of its units asks of its queue, if it is in one.
    pub(super) request: Option<QueueRequest>,
    /// The class was last held back by a limit, and is to be tried once that has enough left.
    pub(super) waits_for_limit: bool,
    /// The position up to which changes in other queues are known not to help.
    pub(super) queues_checked: u64,
    units: BTreeSet<(QueueOrder, UnitKey)>,
}

/// The key of a class: a unit without its name, its pods' UIDs and owners, and a lone pod's ordinal.
#[derive(Debug)]
struct Signature(Arc<Unit>);

/// A pod's labels, compared without the one that names its owner, which only scores read.
struct WithoutOwner<'a>(&'a Labels);

#[derive(Debug, Default)]
pub(super) struct Classes {
    all: HashMap<ClassId, EquivalenceClass>,
    /// The classes that equivalent units may join.
    by_signature: HashMap<Signature, ClassId>,
    of_unit: HashMap<UnitKey, (ClassId, QueueOrder)>,
    demands: Demands,
    hints: Hints,
    last_id: ClassId,
}

impl EquivalenceClass {
    pub(super) fn first(&self) -> Option<&(QueueOrder, UnitKey)> {
        self.units.first()
    }

    /// Something other than freed capacity may have helped since it last failed.
    pub(super) fn is_hinted(&self) -> bool {
        self.hinted > self.failure.position
    }

    /// The limit that a unit of the class would be over, beside the units that are `woken`.
    pub(super) fn over_limit(&self, woken: &Tally, cluster: &Cluster) -> Option<OverLimit> {
        let beside = |queue: &Name, resource: &Name| woken.get(queue, resource);
        self.example.check_limits_beside(self.request.as_ref()?, Horizon::Now, beside, cluster).err()
    }

    /// Whether its queue's standing lets it have capacity that is not free, and that its priority would not give it.
    pub(super) fn may_gain_by_queue(&self, cluster: &Cluster) -> bool {
        let unit = &self.example;
        self.request.is_some()
            && match self.over_limit(&Tally::default(), cluster) {
                Some(over) => unit.may_preempt_for_limit(&over, cluster),
                None => {
                    unit.may_take_back(cluster) || unit.usable_reservations(cluster).has_any_by_standing()
                }
            }
    }
}

impl Classes {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &UnitKey> {
        self.of_unit.keys()
    }

    pub(super) fn get(&mut self, id: ClassId) -> Option<&mut EquivalenceClass> {
        self.all.get_mut(&id)
    }

    /// In no order.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (ClassId, &mut EquivalenceClass)> {
        self.all.iter_mut().map(|(&id, class)| (id, class))
    }

    pub(super) fn demands(&mut self) -> &mut Demands {
        &mut self.demands
    }

    pub(super) fn first_of_each_demand(&self) -> impl Iterator<Item = &(QueueOrder, UnitKey)> {
        self.demands.first_classes().filter_map(|id| self.all.get(&id)?.first())
    }

    pub(super) fn hints(&self) -> &Hints {
        &self.hints
    }

    /// The failure of an equivalent unit, if one is unschedulable.
    pub(super) fn failure_of_equivalent(&self, unit: &Arc<Unit>, cluster: &Cluster) -> Option<&Failure> {
        Some(&self.all.get(&self.equivalent(unit, cluster)?)?.failure)
    }

    /// The equivalent units that show another reason than `failure`, which is newer.
    pub(super) fn outdated_by(&self, unit: &Arc<Unit>, failure: &Failure, cluster: &Cluster) -> Vec<UnitKey> {
        let class = self.equivalent(unit, cluster).and_then(|id| self.all.get(&id)).filter(|class| {
            failure.is_cacheable
                && failure.position >= class.failure.position
                && failure.wait.reason != class.failure.wait.reason
        });
        class.into_iter().flat_map(|class| &class.units).map(|(_, key)| key.clone()).collect()
    }

    pub(super) fn failure_of(&self, key: &UnitKey) -> Option<&Failure> {
        Some(&self.all.get(&self.of_unit.get(key)?.0)?.failure)
    }

    pub(super) fn has(&self, key: &UnitKey) -> bool {
        self.of_unit.contains_key(key)
    }

    pub(super) fn add(
        &mut self,
        unit: &Arc<Unit>,
        order: &QueueOrder,
        failure: Failure,
        cluster: &Cluster,
    ) -> ClassId {
        let equivalent = if failure.is_cacheable { self.equivalent(unit, cluster) } else { None };
        let id = equivalent.unwrap_or_else(|| self.create(unit, failure.clone(), cluster));
        self.of_unit.insert(UnitKey::of(unit), (id, order.clone()));
        self.change(id, |class| {
            class.units.insert((order.clone(), UnitKey::of(unit)));
            if failure.position >= class.failure.position {
                class.failure = failure;
            }
        });
        id
    }

    pub(super) fn remove(&mut self, key: &UnitKey) {
        if let Some((id, order)) = self.of_unit.remove(key) {
            self.change(id, |class| _ = class.units.remove(&(order, key.clone())));
        }
    }

    /// Other pods' anti-affinity may have come to select the class, and has topology keys of its own.
    pub(super) fn update_subscription(&mut self, id: ClassId, cluster: &Cluster) {
        if let Some(class) = self.all.get(&id) {
            self.hints.set(id, Subscription::of(&class.example, &class.failure, cluster));
        }
    }

    fn equivalent(&self, unit: &Arc<Unit>, cluster: &Cluster) -> Option<ClassId> {
        if self.by_signature.is_empty() || is_unique(unit, cluster) {
            return None;
        }
        self.by_signature.get(&Signature::of(unit)).copied()
    }

    fn create(&mut self, unit: &Arc<Unit>, failure: Failure, cluster: &Cluster) -> ClassId {
        self.last_id += 1;
        let (id, mut demands) = (self.last_id, Vec::new());
        if failure.wait.wake_on_room {
            let demand = Demand::of(unit, cluster);
            if unit.is_starving {
                demands.push(self.demands.add(demand.of_one_member()));
            }
            demands.push(self.demands.add(demand));
            demands.dedup();
        }
        let mut example = unit.clone();
        if failure.is_cacheable && !is_unique(unit, cluster) {
            self.by_signature.insert(Signature::of(unit), id);
            // The unit may leave the class and get a reservation, which the others could not use.
            Arc::make_mut(&mut example).key = Name::new_static(NO_UNIT);
        }
        self.all.insert(
            id,
            EquivalenceClass {
                example,
                failure,
                hinted: 0,
                demands,
                request: unit.queue_request(cluster.queues()),
                waits_for_limit: false,
                queues_checked: 0,
                units: BTreeSet::new(),
            },
        );
        self.update_subscription(id, cluster);
        id
    }

    /// Keeps the indexes right. A class goes with its last unit.
    fn change(&mut self, id: ClassId, change: impl FnOnce(&mut EquivalenceClass)) {
        let Some(class) = self.all.get_mut(&id) else { return };
        let before = class.first().map(|(order, _)| order.clone());
        change(class);
        let after = class.first().map(|(order, _)| order);
        if before.as_ref() != after {
            for &demand in &class.demands {
                self.demands.reorder(demand, id, before.as_ref(), after);
            }
        }
        if after.is_none()
            && let Some(class) = self.all.remove(&id)
        {
            self.hints.remove(id);
            let signature = Signature::of(&class.example);
            if self.by_signature.get(&signature) == Some(&id) {
                self.by_signature.remove(&signature);
            }
        }
    }
}

impl Signature {
    fn of(unit: &Arc<Unit>) -> Self {
        Self(without_ordinals(unit))
    }

    fn fields(&self) -> impl Eq {
        let Unit {
            key: _,
            name: _,
            labels: _,
            members: _,
            namespace,
            priority,
            precedence,
            preemption,
            spared,
            needed,
            min_resources,
            affinity,
            anchors,
            is_starving,
        } = &*self.0;
        (
            namespace,
            priority,
            precedence,
            preemption,
            spared,
            needed,
            min_resources,
            affinity,
            anchors,
            is_starving,
        )
    }

    fn members(&self) -> impl Iterator<Item = impl Eq> {
        let members = self.0.members.iter();
        members.map(|Member { uid: _, template: spec, labels, claims, role, is_daemon }| {
            (spec, WithoutOwner(labels), claims, role, is_daemon)
        })
    }
}

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.fields() == other.fields() && self.members().eq(other.members())
    }
}

impl Eq for Signature {}

impl Hash for Signature {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let unit = &self.0;
        let first = unit
            .members
            .first()
            .map(|it| (it.spec(), WithoutOwner(&it.labels), it.claims.first().map(|it| &it.mount.claim)));
        (&unit.namespace, unit.priority, unit.members.len(), first).hash(state);
    }
}

impl WithoutOwner<'_> {
    fn iter(&self) -> impl Iterator<Item = (&Name, &Name)> {
        self.0.iter().filter(|(key, _)| *key != derived_labels::REPLICA_OF)
    }
}

impl PartialEq for WithoutOwner<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for WithoutOwner<'_> {}

impl Hash for WithoutOwner<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for label in self.iter() {
            label.hash(state);
        }
    }
}
