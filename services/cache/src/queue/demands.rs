//! The distinct demands of the unschedulable units, found by the nodes that could meet them.
//!
//! Each is indexed by how much it needs of one resource: the one that a node last had too little of. So a node that
//! frees a little is compared with few of them, however many there are.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use ullage_model::{Cluster, Name, NodeId, Resources, Unit};

use super::{
    classes::ClassId,
    demand::{Demand, at_most},
    soft_reservations::SoftReservation,
};
use crate::key::QueueOrder;

pub(super) type DemandId = u64;
/// The values of a demand's topology keys.
pub(super) type Domain = Vec<Name>;

#[derive(Debug, Default)]
pub(super) struct Demands {
    ids: HashMap<Demand, DemandId>,
    entries: HashMap<DemandId, Entry>,
    /// By the priority below which they preempt, and by resource: the amount that each needs.
    by_amount: BTreeMap<(i32, Name), BTreeSet<(i64, DemandId)>>,
    last_id: DemandId,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) demand: Demand,
    /// By the rank of their first units.
    pub(super) classes: BTreeSet<(QueueOrder, ClassId)>,
    /// The resource that it is indexed by. Empty if it needs none.
    resource: Name,
    /// Every node that could take a counted pod, and some that no longer can. It is made when first needed.
    nodes: Option<BTreeMap<Domain, BTreeSet<NodeId>>>,
}

impl Demands {
    pub(super) fn get(&mut self, id: DemandId) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    /// The most urgent class of each demand.
    pub(super) fn first_classes(&self) -> impl Iterator<Item = ClassId> {
        self.entries.values().filter_map(|entry| Some(entry.classes.first()?.1))
    }

    /// The caller must give the demand a class, with [`reorder`](Self::reorder).
    pub(super) fn add(&mut self, demand: Demand) -> DemandId {
        if let Some(&id) = self.ids.get(&demand) {
            return id;
        }
        self.last_id += 1;
        let resource =
            demand.smallest_pod.requests.iter().next().map(|(name, _)| name.clone()).unwrap_or_default();
        self.ids.insert(demand.clone(), self.last_id);
        self.entries.insert(self.last_id, Entry { demand, classes: BTreeSet::new(), resource, nodes: None });
        self.index(self.last_id, true);
        self.last_id
    }

    /// The class's first unit has changed from `before` to `after`. A demand goes with its last class.
    pub(super) fn reorder(
        &mut self,
        id: DemandId,
        class: ClassId,
        before: Option<&QueueOrder>,
        after: Option<&QueueOrder>,
    ) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if let Some(order) = before {
            entry.classes.remove(&(order.clone(), class));
        }
        if let Some(order) = after {
            entry.classes.insert((order.clone(), class));
        }
        if entry.classes.is_empty() {
            self.index(id, false);
            if let Some(entry) = self.entries.remove(&id) {
                self.ids.remove(&entry.demand);
            }
        }
    }

    /// The demands that the node may have enough for. With `by_preemption`, only those that may preempt.
    pub(super) fn helped_by(
        &mut self,
        node: NodeId,
        by_preemption: bool,
        cluster: &Cluster,
    ) -> Vec<DemandId> {
        let mut ids = Vec::new();
        for ((below, resource), amounts) in &self.by_amount {
            if !by_preemption || *below > i32::MIN {
                let most = at_most(node, resource, *below, cluster).clamp(0, i64::MAX.into()) as i64;
                ids.extend(amounts.range(..=(most, DemandId::MAX)).map(|&(_, id)| id));
            }
        }
        ids.retain(|&id| {
            let Some(entry) = self.entries.get_mut(&id) else { return false };
            let below = entry.demand.preempts_below();
            let is_lacking =
                |&(name, amount): &(&Name, i64)| at_most(node, name, below, cluster) < amount.into();
            let lacking =
                entry.demand.smallest_pod.requests.iter().find(is_lacking).map(|(name, _)| name.clone());
            let Some(resource) = lacking else {
                entry.remember(node, cluster);
                return true;
            };
            self.index(id, false);
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.resource = resource;
            }
            self.index(id, true);
            false
        });
        ids
    }

    fn index(&mut self, id: DemandId, is_indexed: bool) {
        let Some(Entry { demand, resource, .. }) = self.entries.get(&id) else { return };
        let place = (demand.preempts_below(), resource.clone());
        let amount = (demand.smallest_pod.requests.get(resource).unwrap_or(0), id);
        if is_indexed {
            self.by_amount.entry(place).or_default().insert(amount);
        } else if self.by_amount.get_mut(&place).is_some_and(|all| all.remove(&amount) && all.is_empty()) {
            self.by_amount.remove(&place);
        }
    }
}

impl Entry {
    pub(super) fn domain_of(&self, id: NodeId, cluster: &Cluster) -> Option<Domain> {
        domain_of(id, &self.demand, cluster)
    }

    /// Capacity in `domain` for all the counted pods, if there is enough.
    pub(super) fn reserve_in(
        &mut self,
        domain: &Domain,
        unit: &Unit,
        reserved: impl Fn(NodeId) -> Option<Resources>,
        cluster: &Cluster,
    ) -> Option<SoftReservation> {
        self.list_nodes(unit, cluster);
        let (demand, all) = (&self.demand, self.nodes.as_mut()?);
        let nodes = all.get_mut(domain)?;
        let (mut found, mut useless, mut missing) = (Vec::new(), Vec::new(), demand.count);
        for &id in nodes.iter() {
            let slots = |reserved: Option<&Resources>| {
                demand.slots(&demand.commonest_pod, unit, id, reserved, cluster)
            };
            let free = slots(None);
            if free == 0 || domain_of(id, demand, cluster).as_ref() != Some(domain) {
                useless.push(id);
                continue;
            }
            let taken = reserved(id).map_or(free, |reserved| slots(Some(&reserved))).min(missing);
            let amounts =
                demand.commonest_pod.requests.iter().map(|(name, each)| (name.clone(), each * taken as i64));
            if taken > 0 {
                found.push((id, amounts.collect()));
            }
            missing -= taken;
            if missing == 0 {
                break;
            }
        }
        for id in useless {
            nodes.remove(&id);
        }
        if nodes.is_empty() {
            all.remove(domain);
        }
        (missing == 0 && demand.could_reach_total(cluster)).then_some(found)
    }

    /// Whether there may be capacity for it anywhere.
    pub(super) fn could_fit(&mut self, unit: &Unit, cluster: &Cluster) -> bool {
        self.list_nodes(unit, cluster);
        let domains = Vec::from_iter(self.nodes.iter().flatten().map(|(domain, _)| domain.clone()));
        domains.iter().any(|domain| self.reserve_in(domain, unit, |_| None, cluster).is_some())
    }

    fn list_nodes(&mut self, unit: &Unit, cluster: &Cluster) {
        if self.nodes.is_none() {
            self.nodes = Some(BTreeMap::new());
            for (id, _) in cluster.nodes() {
                if self.demand.slots(&self.demand.commonest_pod, unit, id, None, cluster) > 0 {
                    self.remember(id, cluster);
                }
            }
        }
    }

    fn remember(&mut self, id: NodeId, cluster: &Cluster) {
        if let Some(nodes) = &mut self.nodes
            && let Some(domain) = domain_of(id, &self.demand, cluster)
        {
            nodes.entry(domain).or_default().insert(id);
        }
    }
}

fn domain_of(id: NodeId, demand: &Demand, cluster: &Cluster) -> Option<Domain> {
    Some(cluster.node(id)?.domain(&demand.topology)?.into_iter().cloned().collect())
}
