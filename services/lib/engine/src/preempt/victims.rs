//! The pods that a plan has evicted so far, and which others it could evict by the model's victim policy.

use std::{cmp::Reverse, collections::BTreeSet, rc::Rc, sync::Arc};

use foldhash::HashMap;
use ullage_model::{
    BudgetUse, Cluster, GangSurplus, Losses, Name, NodeId, Occupant, PodInfo, Preemptor, Resources, TakeBack,
    Transaction, Unit, derived_labels::SUBGROUPS,
};

use crate::{
    cycle::Cycle,
    effort::{self, StepCounter},
};

/// The highest priority among some victims, then the work that they lose, and then their number. Terminating pods cost
/// nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub(super) priority: Option<i32>,
    /// Zero unless capacity is taken back.
    lost_work: u64,
    pub(super) count: usize,
}

impl Cost {
    pub(super) const HIGHEST: Self =
        Self { priority: Some(i32::MAX), lost_work: u64::MAX, count: usize::MAX };

    /// No plan that has victims costs less than this.
    pub(super) fn least(preemptor: Preemptor, cluster: &Cluster) -> Self {
        let of_named = preemptor.has_named_victims().then_some(0);
        if let Some(priority) = of_named.or_else(|| preemptor.take_back().and_then(TakeBack::least_cost)) {
            return Self::of_pod(priority, cluster.priorities().any(|(_, is_terminating)| is_terminating));
        }
        let unit = preemptor.unit();
        let preemptible = cluster.priorities().filter(|&(priority, _)| unit.may_preempt(priority));
        preemptible
            .map(|(priority, is_terminating)| Self::of_pod(priority, is_terminating))
            .min()
            .unwrap_or_default()
    }

    /// `None` if `occupant` may not be evicted.
    pub(super) fn of_victim(occupant: &Occupant, preemptor: Preemptor, cluster: &Cluster) -> Option<Self> {
        let priority = preemptor.victim_priority(occupant, cluster).ok()?;
        let cost = Self::of_pod(priority, occupant.pod_info()?.is_terminating());
        let take_back = preemptor.take_back().filter(|_| cost.count > 0);
        Some(Self { lost_work: take_back.map_or(0, |it| it.lost_work(occupant, cluster)), ..cost })
    }

    fn of_pod(priority: i32, is_terminating: bool) -> Self {
        if is_terminating {
            Self::default()
        } else {
            Self { priority: Some(priority), lost_work: 0, count: 1 }
        }
    }

    pub(super) fn total(costs: impl IntoIterator<Item = Self>) -> Self {
        costs.into_iter().fold(Self::default(), Self::plus)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            priority: self.priority.max(other.priority),
            lost_work: self.lost_work + other.lost_work,
            count: self.count + other.count,
        }
    }

    /// The lost work where that counts, and otherwise the number of victims.
    pub(super) fn amount(self) -> u64 {
        self.lost_work.max(self.count as u64)
    }

    /// Whether only lost work could be less than in a plan of this cost, which has no known least.
    pub(super) fn reaches(self, least: Self) -> bool {
        Self { lost_work: 0, ..self } <= least
    }

    /// The cost if all priorities up to `base_priority` cost the same.
    pub(super) fn raised_to(self, base_priority: Option<i32>) -> Self {
        if self.priority.is_some() {
            Self { priority: self.priority.max(base_priority), ..self }
        } else {
            self
        }
    }

    /// The least that a node of this cost could cost if all priorities up to `base_priority` cost the same.
    pub(super) fn lower_bound(self, base_priority: Option<i32>) -> Self {
        match (self.priority, base_priority) {
            (Some(_), Some(_)) => Self { lost_work: 0, count: 1, ..self.raised_to(base_priority) },
            _ => self,
        }
    }
}

/// What a gang loses when a pod of it is in the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    /// Only members that it can do without, each on its own.
    Members,
    /// Those, or else their whole subgroups.
    Subgroups,
    /// All of its members.
    Gangs,
}

impl Loss {
    /// The kinds of loss that are worth trying for these pods.
    pub(super) fn kinds_for<'c>(mut pods: impl Iterator<Item = &'c Occupant>) -> &'static [Self] {
        if pods.any(|it| it.pod_info().is_some_and(|pod| pod.labels.contains_key(SUBGROUPS))) {
            &[Self::Members, Self::Subgroups, Self::Gangs]
        } else {
            &[Self::Members, Self::Gangs]
        }
    }
}

/// The eviction of one pod, of a subgroup or of a whole gang, to free resources on one node.
pub(super) struct VictimSet {
    pub(super) uids: Rc<[Name]>,
    /// What the eviction frees on that node.
    pub(super) frees: Resources,
    pub(super) cost: Cost,
    pub(super) is_head: bool,
    pub(super) created: i64,
}

/// A pod that a plan evicts.
pub(super) struct Victim {
    pub(super) uid: Name,
    pub(super) node: Name,
    pub(super) pod: Arc<PodInfo>,
    pub(super) cost: Cost,
}

/// The victims of one plan, which its transaction has removed from the cluster.
pub(super) struct Victims<'a> {
    unit: &'a Unit,
    take_back: Option<Arc<TakeBack>>,
    movable: Option<Arc<BTreeSet<Name>>>,
    pub(super) effort: StepCounter,
    /// All priorities up to this one cost the same.
    pub(super) base_priority: Option<i32>,
    pub(super) evicted: Vec<Victim>,
    /// The nodes that the victims were on.
    pub(super) nodes: BTreeSet<NodeId>,
    budget_use: BudgetUse,
    /// What the victims take from other queues.
    losses: Losses,
    breaks_budgets: bool,
    /// A cache, by gang key. A gang is dropped from it when it loses a member.
    gangs: HashMap<Name, EvictableGang>,
    /// The gangs that may not go whole because of a member that is among the victims already.
    never_whole: BTreeSet<Name>,
}

impl<'a> Victims<'a> {
    pub(super) fn new(cycle: &Cycle<'a>, base_priority: Option<i32>) -> Self {
        Self {
            unit: cycle.unit,
            take_back: cycle.take_back.clone(),
            movable: cycle.movable.clone(),
            losses: Losses::default(),
            effort: cycle.effort.clone(),
            breaks_budgets: cycle.breaks_budgets,
            base_priority,
            evicted: Vec::new(),
            nodes: BTreeSet::new(),
            budget_use: BudgetUse::default(),
            gangs: HashMap::default(),
            never_whole: BTreeSet::new(),
        }
    }

    pub(super) fn preemptor(&self) -> Preemptor<'_> {
        Preemptor::new(self.unit, self.take_back.as_deref()).of_only(self.movable.as_deref())
    }

    /// As much on the node as may be evicted together, up to `max_priority`. Where a budget, a gang's surplus or a
    /// queue allows only some pods, those of the most `usefulness` go.
    pub(super) fn evictable_on(
        &mut self,
        id: NodeId,
        max_priority: Option<i32>,
        loss: Loss,
        usefulness: impl Fn(&Resources) -> f64,
        cluster: &Cluster,
    ) -> Vec<VictimSet> {
        let pods = self.candidates_on(id, max_priority, usefulness, cluster);
        let mut evictions = Vec::new();
        let mut budget_use = BudgetUse::default();
        let mut lost_members: Vec<&PodInfo> = Vec::new();
        let mut whole_gangs = BTreeSet::new();
        let mut losses = self.losses.clone();
        let preemptor = Preemptor::new(self.unit, self.take_back.as_deref()).of_only(self.movable.as_deref());
        for &(occupant, pod, cost) in &pods {
            let is_member = !pod.gang.is_empty() && !pod.is_terminating();
            let mut whole = None;
            let subgroup;
            if is_member {
                let entry = self.gangs.entry(pod.gang.clone());
                let gang =
                    entry.or_insert_with(|| EvictableGang::new(&pod.gang, preemptor, &self.effort, cluster));
                let lost = lost_members.iter().copied().filter(|lost| lost.gang == pod.gang);
                if loss == Loss::Gangs {
                    match gang.whole.as_ref().filter(|_| !self.never_whole.contains(&pod.gang)) {
                        Some(all) if all.cost.priority <= max_priority && whole_gangs.insert(&pod.gang) => {
                            whole = Some(all);
                        }
                        _ => continue,
                    }
                } else if loss == Loss::Subgroups && lost.clone().any(|lost| std::ptr::eq(lost, pod)) {
                    continue;
                } else if loss == Loss::Subgroups
                    && let Some(members) = gang.subgroup_to_lose(occupant, lost.clone(), cluster)
                {
                    self.effort.spend(members.len() * effort::TO_CONSIDER);
                    subgroup = WholeGang::of(&members, preemptor, cluster);
                    let Some(all) = subgroup.as_ref().filter(|all| all.cost.priority <= max_priority) else {
                        continue;
                    };
                    whole = Some(all);
                } else if !gang.surplus.covers(lost.chain([pod])) {
                    continue;
                }
            }
            let own_use = match whole {
                _ if self.breaks_budgets => Some(BudgetUse::default()),
                Some(all) => all.budget_use.clone(),
                None => BudgetUse::of(pod, cluster),
            };
            let Some(own_use) = own_use else { continue };
            if !own_use.is_allowed_after(&[&self.budget_use, &budget_use]) {
                continue;
            }
            if let Some(take_back) = &self.take_back {
                let uids = whole.map_or(std::slice::from_ref(&occupant.uid), |all| &all.uids);
                if take_back
                    .try_add(&mut losses, uids.iter().filter_map(|uid| cluster.occupant(uid)), cluster)
                    .is_err()
                {
                    continue;
                }
            }
            budget_use.add(&own_use);
            match whole {
                Some(all) if loss == Loss::Subgroups => {
                    lost_members.extend(all.uids.iter().filter_map(|uid| cluster.occupant(uid)?.pod_info()));
                }
                _ if is_member => lost_members.push(pod),
                _ => {}
            }
            let created = pod.created;
            evictions.push(if let Some(all) = whole {
                let here =
                    pods.iter().filter(|(_, other, _)| other.gang == pod.gang && !other.is_terminating());
                let here = here.filter(|(member, ..)| loss == Loss::Gangs || all.uids.contains(&member.uid));
                let frees = Resources::total(here.map(|(member, ..)| &member.requests));
                VictimSet { uids: all.uids.clone(), frees, cost: all.cost, is_head: false, created }
            } else {
                let uids = Rc::from([occupant.uid.clone()]);
                VictimSet { uids, frees: occupant.requests.clone(), cost, is_head: pod.is_head, created }
            });
        }
        evictions
    }

    /// The node's pods up to `max_priority` that the unit may evict. Heads come last, and otherwise the most useful,
    /// the cheapest and the youngest come first.
    fn candidates_on<'c>(
        &self,
        id: NodeId,
        max_priority: Option<i32>,
        usefulness: impl Fn(&Resources) -> f64,
        cluster: &'c Cluster,
    ) -> Vec<(&'c Occupant, &'c PodInfo, Cost)> {
        let mut pods = Vec::new();
        for occupant in cluster.occupants_on(id) {
            if let Some(pod) = occupant.pod_info()
                && let Some(cost) = Cost::of_victim(occupant, self.preemptor(), cluster)
                && cost.priority <= max_priority
            {
                pods.push((occupant, pod, cost));
            }
        }
        self.effort.spend(pods.len() * effort::TO_CONSIDER);
        pods.sort_by(|(a, a_pod, a_cost), (b, b_pod, b_cost)| {
            (a_pod.is_head.cmp(&b_pod.is_head))
                .then(usefulness(&b.requests).total_cmp(&usefulness(&a.requests)))
                .then((a_cost, Reverse(a_pod.created), &a.uid).cmp(&(b_cost, Reverse(b_pod.created), &b.uid)))
        });
        pods
    }

    /// Removes the pods from the cluster. Returns the nodes that they were on.
    pub(super) fn remove(&mut self, evictions: &[VictimSet], cluster: &mut Transaction) -> BTreeSet<NodeId> {
        if let Some(take_back) = &self.take_back {
            for eviction in evictions {
                // The sets were chosen to be allowed together, and the whole plan is checked once more.
                let pods = eviction.uids.iter().filter_map(|uid| cluster.occupant(uid));
                let _ = take_back.try_add(&mut self.losses, pods, cluster);
            }
        }
        let mut nodes = BTreeSet::new();
        for uid in evictions.iter().flat_map(|eviction| eviction.uids.iter()) {
            let Some(occupant @ Occupant { pod: Some(pod), .. }) = cluster.occupant(uid) else { continue };
            let cost = Cost::of_victim(occupant, self.preemptor(), cluster).unwrap_or_default();
            if !pod.is_terminating() && !self.unit.may_evict_whole(&pod.gang, &[(occupant, pod)]) {
                self.never_whole.insert(pod.gang.clone());
            }
            let victim = Victim { uid: uid.clone(), node: occupant.node.clone(), pod: pod.clone(), cost };
            cluster.remove(uid);
            self.budget_use.add(&BudgetUse::of(&victim.pod, cluster).unwrap_or_default());
            self.gangs.remove(&victim.pod.gang);
            nodes.extend(cluster.id(&victim.node));
            self.evicted.push(victim);
            self.effort.spend(effort::TO_MOVE);
        }
        self.nodes.extend(&nodes);
        nodes
    }

    /// Removes the victims of another plan, unless they are terminating.
    pub(super) fn remove_all(&mut self, uids: &[Name], cluster: &mut Transaction) {
        let set = |batch: Vec<&Occupant>| VictimSet {
            uids: batch.iter().map(|victim| victim.uid.clone()).collect(),
            frees: Resources::default(),
            cost: Cost::default(),
            is_head: false,
            created: 0,
        };
        let sets = Vec::from_iter(cluster.eviction_batches(uids).into_iter().map(set));
        self.remove(&sets, cluster);
    }

    /// The victims' UIDs with heads last, and their total cost.
    pub(super) fn into_eviction_order(mut self) -> (Vec<Name>, Cost) {
        self.evicted.sort_by_key(|victim| victim.pod.is_head);
        let cost = Cost::total(self.evicted.iter().map(|victim| victim.cost));
        (self.evicted.into_iter().map(|victim| victim.uid).collect(), cost)
    }
}

/// The two ways in which a gang can lose members.
#[derive(Default)]
struct EvictableGang {
    surplus: GangSurplus,
    /// `None` if some member may not be evicted.
    whole: Option<WholeGang>,
}

/// Members that go together: a gang, or one of its subgroups.
struct WholeGang {
    uids: Rc<[Name]>,
    /// `None` if some member has several budgets.
    budget_use: Option<BudgetUse>,
    cost: Cost,
}

impl EvictableGang {
    fn new(key: &str, preemptor: Preemptor, effort: &StepCounter, cluster: &Cluster) -> Self {
        let unit = preemptor.unit();
        let Some(gang) = &unit.gang_to_leave(key, cluster) else { return Self::default() };
        let members = Vec::from_iter(cluster.gang_members(key));
        let in_subgroups = members.iter().filter(|(_, pod)| pod.labels.contains_key(SUBGROUPS)).count();
        effort.spend(members.len() * effort::TO_CONSIDER + in_subgroups * effort::TO_READ_SUBGROUPS);

        Self {
            surplus: GangSurplus::new(gang, &members),
            whole: unit
                .may_evict_whole(key, &members)
                .then(|| WholeGang::of(&members, preemptor, cluster))
                .flatten(),
        }
    }

    /// The smallest subgroup around `member` that the gang could lose beside `lost`. `None` too if the pods that its
    /// own subgroup has on its node could go without the rest.
    fn subgroup_to_lose<'c>(
        &self,
        member: &Occupant,
        lost: impl Iterator<Item = &'c PodInfo> + Clone,
        cluster: &'c Cluster,
    ) -> Option<Vec<(&'c Occupant, &'c PodInfo)>> {
        let with_pod = |uid: &Name| cluster.occupant(uid).and_then(|it| Some((it, it.pod_info()?)));
        let is_lost = |pod: &PodInfo| lost.clone().any(|lost| std::ptr::eq(lost, pod));
        for (depth, uids) in self.surplus.subgroups_around(member.pod_info()?).into_iter().enumerate() {
            let members = Vec::from_iter(uids.iter().filter_map(with_pod));
            let here = members.iter().filter(|(other, _)| other.node == member.node).map(|&(_, pod)| pod);
            if members.iter().any(|(_, pod)| is_lost(pod))
                || depth == 0 && self.surplus.covers(lost.clone().chain(here))
            {
                return None;
            }
            if self.surplus.covers(lost.clone().chain(members.iter().map(|&(_, pod)| pod))) {
                return Some(members);
            }
        }
        None
    }
}

impl WholeGang {
    fn of(members: &[(&Occupant, &PodInfo)], preemptor: Preemptor, cluster: &Cluster) -> Option<Self> {
        let mut budget_use = Some(BudgetUse::default());
        let mut cost = Cost::default();
        for (member, pod) in members {
            cost = cost.plus(Cost::of_victim(member, preemptor, cluster)?);
            match (&mut budget_use, BudgetUse::of(pod, cluster)) {
                (Some(total), Some(own)) => total.add(&own),
                _ => budget_use = None,
            }
        }
        Some(Self { uids: members.iter().map(|(member, _)| member.uid.clone()).collect(), budget_use, cost })
    }
}
