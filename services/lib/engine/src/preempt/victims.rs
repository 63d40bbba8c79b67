//! The pods that a plan has taken out of the cluster so far, and which others it could take.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use foldhash::HashMap;
use ullage_model::{Change, Cluster, Name, NodeId, Occupant, PodInfo, Resources, Unit};

use crate::effort::{self, Effort};

/// Pods that are leaving anyway cost nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub(super) priority: Option<i32>,
    pub(super) count: usize,
}

impl Cost {
    pub(super) const HIGHEST: Self = Self { priority: Some(i32::MAX), count: usize::MAX };

    /// No plan that evicts costs less.
    pub(super) fn least(unit: &Unit, cluster: &Cluster) -> Self {
        let each = |(priority, is_leaving): (i32, bool)| Self::of(priority, usize::from(!is_leaving));
        cluster
            .priorities()
            .filter(|&(priority, _)| priority < unit.priority)
            .map(each)
            .min()
            .unwrap_or_default()
    }

    fn of(priority: i32, count: usize) -> Self {
        Self { priority: (count > 0).then_some(priority), count }
    }

    /// The least that this could come to if all priorities up to `base_priority` cost alike.
    pub(super) fn least_with(self, base_priority: Option<i32>) -> Self {
        match (self.priority, base_priority) {
            (Some(priority), Some(base_priority)) => {
                Self { priority: Some(priority.max(base_priority)), count: 1 }
            }
            _ => self,
        }
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self { priority: self.priority.max(other.priority), count: self.count + other.count }
    }
}

/// One pod, or all of a gang, as seen from one node.
#[derive(Clone)]
pub(super) struct Item {
    pub(super) uids: Rc<[Name]>,
    /// What it frees on that node.
    pub(super) frees: Resources,
    pub(super) cost: Cost,
    pub(super) is_head: bool,
    pub(super) created: i64,
}

/// What a gang has to give, as it is now.
#[derive(Default)]
struct Spare {
    /// How many members it could lose, in all and of each role that has a minimum.
    members: usize,
    roles: BTreeMap<Name, usize>,
    /// Its members and what they would take of each budget, if all of them may be evicted.
    whole: Option<(Rc<[Name]>, Spending)>,
    cost: Cost,
}

/// By budget: how many evictions, and how many it allows.
type Spending = BTreeMap<Name, (u32, u32)>;

pub(super) struct Victims<'a> {
    pub(super) unit: &'a Unit,
    pub(super) effort: Effort,
    /// No priority costs less than this.
    pub(super) base_priority: Option<i32>,
    pub(super) taken: Vec<(Occupant, Cost)>,
    /// The nodes that they were on.
    pub(super) nodes: BTreeSet<NodeId>,
    spent: Spending,
    gangs: HashMap<Name, Spare>,
}

/// `None` if the pod has two budgets, which the Eviction API refuses.
fn spending_of(pod: &PodInfo, cluster: &Cluster) -> Option<Spending> {
    let budgets = cluster.budgets_of(pod).filter(|_| !pod.is_terminating());
    Some(budgets.map(|(key, budget)| (key.clone(), (1, budget.allowed))).collect::<Spending>())
        .filter(|it| it.len() < 2)
}

fn add(spent: &mut Spending, more: &Spending) {
    more.iter()
        .for_each(|(key, &(count, allowed))| spent.entry(key.clone()).or_insert((0, allowed)).0 += count);
}

impl<'a> Victims<'a> {
    pub(super) fn new(unit: &'a Unit, base_priority: Option<i32>, effort: &Effort) -> Self {
        let (taken, nodes, spent, gangs) = Default::default();
        Self { unit, effort: effort.clone(), base_priority, taken, nodes, spent, gangs }
    }

    pub(super) fn cost_of(&self, occupant: &Occupant, cluster: &Cluster) -> Option<Cost> {
        Some(Cost::of(
            self.unit.victim_priority(occupant, cluster)?,
            usize::from(!occupant.pod.as_ref()?.is_terminating()),
        ))
    }

    /// As much on the node as may be evicted together, up to the priority `level`. Where a budget or a gang's
    /// surplus allows only some, those of most `use_of` go. With `takes_gangs`, gangs go whole or not at all.
    pub(super) fn evictable_on(
        &mut self,
        id: NodeId,
        level: Option<i32>,
        takes_gangs: bool,
        use_of: impl Fn(&Resources) -> f64,
        cluster: &Cluster,
    ) -> Vec<Item> {
        let candidate =
            |occupant| Some((occupant, Occupant::pod_info(occupant)?, self.cost_of(occupant, cluster)?));
        let mut pods: Vec<_> =
            cluster.occupants_on(id).filter_map(candidate).filter(|it| it.2.priority <= level).collect();
        self.effort.spend(pods.len() * effort::TO_CONSIDER);
        pods.sort_by(|a, b| {
            (a.1.is_head.cmp(&b.1.is_head).then(use_of(&b.0.requests).total_cmp(&use_of(&a.0.requests))))
                .then((a.2, Reverse(a.1.created), &a.0.uid).cmp(&(b.2, Reverse(b.1.created), &b.0.uid)))
        });
        let (mut items, mut spent) = (Vec::new(), Spending::new());
        let (mut losses, mut whole) = (Vec::<(&Name, &Name)>::new(), BTreeSet::new());
        for &(occupant, pod, cost) in &pods {
            let (uids, frees) = (Rc::from([occupant.uid.clone()]), occupant.requests.clone());
            let mut item = Item { uids, frees, cost, is_head: pod.is_head, created: pod.created };
            let mut spending = spending_of(pod, cluster);
            if !pod.gang.is_empty() && !pod.is_terminating() {
                let (unit, effort) = (self.unit, &self.effort);
                let spare = self
                    .gangs
                    .entry(pod.gang.clone())
                    .or_insert_with(|| Spare::new(&pod.gang, unit, effort, cluster));
                let lost = losses.iter().filter(|(gang, _)| **gang == pod.gang);
                if takes_gangs {
                    let is_new = spare.cost.priority <= level && whole.insert(&pod.gang);
                    let Some((uids, all)) = spare.whole.clone().filter(|_| is_new) else { continue };
                    let here = pods.iter().filter(|it| it.1.gang == pod.gang && !it.1.is_terminating());
                    let frees = Resources::total(here.map(|it| &it.0.requests));
                    (item, spending) =
                        (Item { uids, frees, cost: spare.cost, is_head: false, ..item }, Some(all));
                } else if pod.is_head
                    || lost.clone().count() >= spare.members
                    || spare
                        .roles
                        .get(&pod.role)
                        .is_some_and(|&most| lost.filter(|it| *it.1 == pod.role).count() >= most)
                {
                    continue;
                }
            }
            let so_far =
                |key| [&spent, &self.spent].iter().filter_map(|it| it.get(key)).map(|it| it.0).sum::<u32>();
            if let Some(spending) = spending
                && spending.iter().all(|(key, &(count, allowed))| so_far(key) + count <= allowed)
            {
                add(&mut spent, &spending);
                losses.extend((!pod.is_terminating()).then_some((&pod.gang, &pod.role)));
                items.push(item);
            }
        }
        items
    }

    /// Takes them out of the cluster. Returns the nodes that they were on.
    pub(super) fn evict(&mut self, items: &[Item], cluster: &mut Cluster) -> BTreeSet<NodeId> {
        let mut nodes = BTreeSet::new();
        for uid in items.iter().flat_map(|item| item.uids.iter()) {
            let Some(occupant) = cluster.take(uid) else { continue };
            if let Some(pod) = &occupant.pod {
                add(&mut self.spent, &spending_of(pod, cluster).unwrap_or_default());
                self.gangs.remove(&pod.gang);
            }
            nodes.extend(cluster.id(&occupant.node));
            let cost = self.cost_of(&occupant, cluster).unwrap_or_default();
            self.taken.push((occupant, cost));
            self.effort.spend(effort::TO_MOVE);
        }
        self.nodes.extend(&nodes);
        nodes
    }

    /// Puts them back. Returns their UIDs in the order to evict them, which is heads last.
    pub(super) fn restore(mut self, cluster: &mut Cluster) -> (Vec<Name>, Cost) {
        self.taken.sort_by_key(|(occupant, _)| occupant.pod_info().is_some_and(|pod| pod.is_head));
        let cost = self.taken.iter().map(|it| it.1).fold(Cost::default(), Cost::and);
        let uids = self.taken.iter().map(|(occupant, _)| occupant.uid.clone()).collect();
        self.taken.into_iter().for_each(|(occupant, _)| _ = cluster.apply(Change::Occupant(occupant)));
        (uids, cost)
    }
}

impl Spare {
    fn new(key: &str, unit: &Unit, effort: &Effort, cluster: &Cluster) -> Self {
        let Some(gang) = cluster.gang(key) else { return Self::default() };
        let (members, mut spending, mut cost) =
            (Vec::from_iter(cluster.gang_members(key)), Spending::new(), Cost::default());
        effort.spend(members.len() * effort::TO_CONSIDER);
        let is_evictable = members.iter().all(|(member, pod)| {
            let found = unit.victim_priority(member, cluster).zip(spending_of(pod, cluster));
            found.iter().for_each(|(priority, own)| {
                cost = cost.and(Cost::of(*priority, 1));
                add(&mut spending, own);
            });
            found.is_some()
        });
        // A hold may never land, so it is not counted on.
        let bound = || members.iter().filter(|(member, _)| !member.held).map(|(_, pod)| &pod.role);
        let is_whole = gang.quorum.less(bound()).is_met();
        let surplus = |(role, least): (&Name, &usize)| {
            (role.clone(), bound().filter(|it| *it == role).count().saturating_sub(*least))
        };
        Self {
            members: if is_whole { bound().count() - gang.quorum.members } else { 0 },
            roles: gang.quorum.roles.iter().map(surplus).collect(),
            whole: is_evictable
                .then(|| (members.iter().map(|(member, _)| member.uid.clone()).collect(), spending)),
            cost,
        }
    }
}
