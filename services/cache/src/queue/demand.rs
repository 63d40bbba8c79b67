//! The capacity that a unit cannot do without, and how much of it a node could give.
//!
//! This is the queueing hint for freed capacity. Everything here errs on the side of "it may fit", since a unit that is not woken is not looked at again.

use std::sync::Arc;

use foldhash::HashMap;
use ullage_model::{
    Cluster, FilterFailure, FilterState, Member, Name, NodeId, Occupant, PodCountCache, PodInfo, Preemption,
    Purpose, ReservationAccess, Resources, SchedulingSpec, Unit,
    derived_labels::{DEVICES, ENDS},
};

use super::ordinals::is_ordinal_significant;

const HOSTNAME: &str = "kubernetes.io/hostname";

/// What is equal for units that the same capacity could help.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Demand {
    /// A node that cannot take this helps no member.
    pub(super) smallest_pod: PodShape,
    /// The unit needs `count` of these within one domain of `topology`.
    pub(super) commonest_pod: PodShape,
    pub(super) count: usize,
    pub(super) topology: Vec<Name>,
    /// The unit's minimum resources, if they are more than its members ask for.
    pub(super) total: Resources,
    /// Every victim is below this.
    priority: i32,
    preemption: Preemption,
    precedence: ReservationAccess,
    /// The unit's key, if what it may take or evict differs from other units of its priority.
    owner: Option<Name>,
    /// The key of the unit's queue.
    queue: Option<Name>,
    /// If the unit may backfill: at most the seconds that it takes. It is rounded down, so that there are few demands.
    run_time: Option<i64>,
}

/// What a pod needs of a node, without its inter-pod constraints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct PodShape {
    pub(super) requests: Resources,
    /// The node must pass the static filters of this spec. `None` is any node.
    static_filters: Option<Arc<SchedulingSpec>>,
    /// Two such pods cannot share a node.
    pub(super) is_one_per_node: bool,
}

impl PodShape {
    fn of(unit: &Unit, member: &Member, cluster: &Cluster) -> Self {
        let (spec, labels) = (member.spec(), &member.labels);
        let mut apart = spec.affinity_terms().iter().filter(|term| term.is_required_anti_affinity());
        let avoids_itself = apart
            .any(|term| term.topology_key == HOSTNAME && term.pods.matches(&unit.namespace, labels, cluster));
        let static_filters = SchedulingSpec {
            node_selector: spec.node_selector.clone(),
            node_affinity: spec.node_affinity.clone(),
            tolerations: spec.tolerations.clone(),
            qos_level: spec.qos_level.clone(),
            ..SchedulingSpec::default()
        };
        Self {
            requests: spec.requests.filter(|_, amount| amount > 0),
            static_filters: Some(static_filters.into()),
            is_one_per_node: avoids_itself || !spec.host_ports().is_empty(),
        }
    }
}

impl Demand {
    pub(super) fn of(unit: &Unit, cluster: &Cluster) -> Self {
        let mut kinds = HashMap::<&Arc<SchedulingSpec>, (usize, usize)>::default();
        for (index, member) in unit.members.iter().enumerate() {
            kinds.entry(member.spec()).or_insert((0, index)).0 += 1;
        }
        let (most, index) = kinds.values().copied().max().unwrap_or_default();
        let mut commonest_pod =
            unit.members.get(index).map(|it| PodShape::of(unit, it, cluster)).unwrap_or_default();
        commonest_pod.is_one_per_node &=
            unit.members.iter().all(|member| member.labels == unit.members[index].labels);
        let mut count = most.saturating_sub(unit.members.len().saturating_sub(unit.needed.members));
        let mut smallest_pod = commonest_pod.clone();
        if kinds.len() > 1 {
            let smallest = |name: &str| kinds.keys().map(|it| it.requests.get(name).unwrap_or(0)).min();
            let requests =
                commonest_pod.requests.iter().map(|(name, _)| (name.clone(), smallest(name).unwrap_or(0)));
            smallest_pod =
                PodShape { requests: requests.filter(|it| it.1 > 0).collect(), ..PodShape::default() };
        }
        if count == 0 {
            (commonest_pod, count) = (smallest_pod.clone(), 1);
        }
        let mut total = Resources::default();
        if !unit.min_resources.is_empty()
            && let requests = Resources::total(unit.members.iter().map(|it| &it.spec().requests))
            && !unit.min_resources.minus(&requests).is_empty()
        {
            // The rest may be found in pieces too small for any member, or on nodes that no member can use.
            (total, smallest_pod) = (unit.min_resources.clone(), PodShape::default());
        }
        Self {
            smallest_pod,
            commonest_pod,
            count,
            topology: unit.affinity.required_topology.clone(),
            total,
            priority: if unit.displaces_surplus() { i32::MAX } else { unit.priority },
            preemption: unit.preemption,
            precedence: unit.precedence,
            owner: (is_unique(unit, cluster) && !waits_only_for_victims(unit, cluster))
                .then(|| unit.key.clone()),
            queue: unit.queue().cloned(),
            run_time: least_run_time(unit),
        }
    }

    /// What a starving gang would add to its reservation: free capacity for any one member.
    pub(super) fn of_one_member(&self) -> Self {
        let (commonest_pod, total) = (self.smallest_pod.clone(), Resources::default());
        Self { commonest_pod, count: 1, total, preemption: Preemption::Never, ..self.clone() }
    }

    /// Pods below this priority may be evicted for it.
    pub(super) fn preempts_below(&self) -> i32 {
        self.preemption.threshold(self.priority)
    }

    /// How many pods of `shape` the node could take for `unit`, beside what is `reserved` for other units.
    pub(super) fn slots(
        &self,
        shape: &PodShape,
        unit: &Unit,
        id: NodeId,
        reserved: Option<&Resources>,
        cluster: &Cluster,
    ) -> usize {
        let end = self.run_time.map(|seconds| cluster.date().saturating_add(seconds));
        self.slots_until(end, shape, unit, (id, reserved), cluster)
    }

    /// For a lone pod that the node has a slot for by the rounded run time: whether it has none by its own.
    pub(super) fn ends_too_late(
        &self,
        unit: &Unit,
        id: NodeId,
        reserved: Option<&Resources>,
        cluster: &Cluster,
    ) -> bool {
        self.run_time.is_some()
            && cluster.reserved_on(id).next().is_some()
            && self.slots_until(
                unit.backfill_end(cluster.date()),
                &self.smallest_pod,
                unit,
                (id, reserved),
                cluster,
            ) == 0
    }

    fn slots_until(
        &self,
        end: Option<i64>,
        shape: &PodShape,
        unit: &Unit,
        (id, reserved): (NodeId, Option<&Resources>),
        cluster: &Cluster,
    ) -> usize {
        let below = self.preempts_below();
        if cluster.node(id).is_none()
            || shape.requests.iter().any(|(name, amount)| at_most(id, name, below, cluster) < amount.into())
            || shape
                .static_filters
                .as_ref()
                .is_some_and(|spec| cluster.check_static_filters(spec, id).is_err())
        {
            return 0;
        }
        let mut usable = Vec::from_iter(cluster.reserved_on(id));
        if !usable.is_empty() {
            let reservations = unit.usable_reservations(cluster).with_backfill(end);
            usable.retain(|reserved| {
                reserved.reservation().is_some_and(|it| reservations.includes(it, cluster))
            });
        }
        if shape.requests.iter().any(|(name, _)| cluster.requested_below(id, name, below) > 0) {
            usable.extend(victims_on(id, unit, cluster).map(|(occupant, _)| occupant));
        }
        let slots = |(name, amount): (&Name, i64)| {
            let freed: i128 = usable.iter().filter_map(|it| it.requests.get(name)).map(i128::from).sum();
            let reserved = reserved.and_then(|it| it.get(name)).unwrap_or(0);
            let left = cluster.signed_free(id, name) + freed - i128::from(reserved);
            usize::try_from(left.max(0) / i128::from(amount)).unwrap_or(usize::MAX)
        };
        let slots = shape.requests.iter().map(slots).min().unwrap_or(usize::MAX);
        // Without the label, a node is in no domain and takes any number.
        let is_domain = || cluster.node(id).is_some_and(|node| node.labels.get(HOSTNAME).is_some());
        if shape.is_one_per_node && is_domain() { slots.min(1) } else { slots }
    }

    fn could_use(&self, nodes: &[NodeId], filters: &DynamicFilters, cluster: &Cluster) -> bool {
        let has_slot = |id| self.slots(&self.smallest_pod, filters.unit, id, None, cluster) > 0;
        nodes.iter().any(|&id| has_slot(id) && filters.check(id, cluster).is_ok())
    }

    /// Whether the domain of one of `nodes` could take the pods that are counted.
    fn could_fit_around(&self, nodes: &[NodeId], unit: &Unit, cluster: &Cluster) -> bool {
        let domain_of = |id| cluster.node(id)?.domain(&self.topology);
        let mut missing =
            HashMap::from_iter(nodes.iter().filter_map(|&id| Some((domain_of(id)?, self.count))));
        cluster.nodes().any(|(id, _)| {
            domain_of(id).and_then(|domain| missing.get_mut(&domain)).is_some_and(|missing| {
                *missing = missing.saturating_sub(self.slots(&self.commonest_pod, unit, id, None, cluster));
                *missing == 0
            })
        })
    }

    /// Whether all the nodes together could give its minimum resources.
    pub(super) fn could_reach_total(&self, cluster: &Cluster) -> bool {
        self.total.iter().all(|(name, amount)| {
            let mut sums = cluster.nodes().scan(0, |sum, (id, _)| {
                *sum += at_most(id, name, self.preempts_below(), cluster).max(0);
                Some(*sum)
            });
            sums.any(|sum| sum >= amount.into())
        })
    }
}

fn least_run_time(unit: &Unit) -> Option<i64> {
    let seconds = unit.backfill_end(0)?;
    // A deadline comes nearer while the unit waits.
    let has_deadline = unit.members.iter().any(|member| member.labels.contains_key(ENDS));
    Some(if has_deadline { 0 } else { 1 << seconds.max(1).ilog2() })
}

/// Whether the unit is equivalent to no other: it has a reservation, members on nodes, other victims than its priority
/// gives, or a constraint that tells it from its siblings.
pub(super) fn is_unique(unit: &Unit, cluster: &Cluster) -> bool {
    unit.is_starving
        || !unit.spared.is_empty()
        || unit.may_break_budgets()
        || cluster.gang(&unit.key).is_some()
        || cluster.reserved_for(&unit.key).next().is_some()
        || is_ordinal_significant(unit, cluster)
}

/// Such a unit is tried again when its victims have gone, so only capacity that any unit could use need wake it. Thousands
/// of preemptors then have one demand. NUMA zones and devices are free only some time after the victims have gone.
fn waits_only_for_victims(unit: &Unit, cluster: &Cluster) -> bool {
    let is_nominated = |it: &Occupant| it.reservation().is_some_and(|it| it.purpose == Purpose::Preempting);
    unit.preemption == Preemption::Never
        && cluster.reserved_for(&unit.key).next().is_some_and(is_nominated)
        && cluster.reserved_for(&unit.key).all(|it| {
            it.zones.is_empty() && it.pod_info().is_none_or(|pod| !pod.labels.contains_key(DEVICES))
        })
}

/// What the node would have free with no reservation, and no pod below the priority `below`.
pub(super) fn at_most(id: NodeId, resource: &str, below: i32, cluster: &Cluster) -> i128 {
    cluster.free_without_reservations(id, resource) + cluster.requested_below(id, resource, below)
}

/// The pods on the node that `unit` may preempt, without those whose disruption budget allows no eviction.
fn victims_on<'a>(
    id: NodeId,
    unit: &'a Unit,
    cluster: &'a Cluster,
) -> impl Iterator<Item = (&'a Occupant, &'a PodInfo)> {
    let preemptible = cluster.occupants_on(id).filter(|it| unit.victim_priority(it, cluster).is_some());
    preemptible
        .filter_map(|occupant| Some((occupant, occupant.pod_info()?)))
        .filter(|(_, pod)| unit.may_break_budgets() || !cluster.is_protected_by_budget(pod))
}

/// The filters of a single pod that depend on other pods, volumes and NUMA zones.
pub(super) struct DynamicFilters<'a> {
    unit: &'a Unit,
    /// `None` where they cannot be applied without trying the unit, and so are taken to hold.
    state: Option<FilterState<'a>>,
}

impl<'a> DynamicFilters<'a> {
    pub(super) fn of(unit: &'a Unit, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
        // A nominated pod counts for these filters, but not against a unit that may take its place.
        let displaces =
            || unit.usable_reservations(cluster).all(cluster).any(|it| it.purpose == Purpose::Preempting);
        let state = match unit.members.as_slice() {
            // The unit may stand for siblings, to which a constraint on its ordinal does not apply.
            [pod] if unit.min_resources.is_empty() && !is_ordinal_significant(unit, cluster) => {
                Some(FilterState::new(&unit.namespace, pod, cluster, counter))
            }
            _ => None,
        };
        Self { unit, state: state.filter(|state| !state.is_empty(cluster) && !displaces()) }
    }

    /// Fails if the filters rule the node out, and no eviction there could change that.
    pub(super) fn check(&self, id: NodeId, cluster: &Cluster) -> Result<(), FilterFailure> {
        let Some(state) = &self.state else { return Ok(()) };
        let Err(failure) = state.check(id, cluster) else { return Ok(()) };
        let mut victims = victims_on(id, self.unit, cluster);
        if victims.any(|(_, pod)| state.could_eviction_help(&failure, pod, cluster)) {
            Ok(())
        } else {
            Err(failure)
        }
    }
}

/// The selectors of the member's required affinity terms and spread constraints.
pub(super) fn selectors(member: &Member) -> impl Iterator<Item = &ullage_model::PodSelector> {
    let terms = member.spec().affinity_terms().iter().filter(|term| term.is_required());
    let spread = member.spec().spread.iter().filter(|spread| spread.is_required);
    terms.map(|term| &term.pods).chain(spread.map(|spread| &spread.pods))
}

/// Whether one of `nodes` could take a pod of `unit`.
pub(super) fn could_use(
    unit: &Unit,
    nodes: &[NodeId],
    cluster: &Cluster,
    counter: &mut PodCountCache,
) -> bool {
    Demand::of(unit, cluster).could_use(nodes, &DynamicFilters::of(unit, cluster, counter), cluster)
}

/// Whether `unit` could use one of `nodes`, and has too little free capacity elsewhere to do without them.
///
/// `ahead` is how many pods of more urgent units may take that capacity first.
pub(super) fn depends_on(
    unit: &Unit,
    nodes: &[NodeId],
    ahead: usize,
    cluster: &Cluster,
    counter: &mut PodCountCache,
) -> bool {
    let (demand, filters) = (Demand::of(unit, cluster), DynamicFilters::of(unit, cluster, counter));
    if !demand.could_use(nodes, &filters, cluster) {
        return false;
    }
    if demand.smallest_pod != demand.commonest_pod || !unit.anchors.is_empty() || unit.has_subgroup_topology()
    {
        return true;
    }
    if demand.count > 1 && !demand.could_fit_around(nodes, unit, cluster) {
        return false;
    }
    let free = Demand { preemption: Preemption::Never, ..demand };
    let passes = |id| filters.state.as_ref().is_none_or(|state| state.check(id, cluster).is_ok());
    let (mut by_domain, mut places) = (HashMap::<_, usize>::default(), 0);
    for (id, node) in cluster.nodes().filter(|(id, _)| nodes.binary_search(id).is_err()) {
        if free.slots(&free.commonest_pod, unit, id, None, cluster) > 0
            && passes(id)
            && let Some(domain) = node.domain(&free.topology)
        {
            // Nodes are counted and not pods, as a pod that is ahead may take a whole one.
            let found = by_domain.entry(domain).or_default();
            *found += 1;
            places += usize::from(found.is_multiple_of(free.count));
            if places > ahead {
                return false;
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use ullage_model::{Change, Node};

    use super::*;

    #[test]
    fn pods_that_avoid_each_other_by_host_may_share_a_node_that_has_no_hostname() {
        let shape = PodShape { requests: [("cpu", 1)].into(), static_filters: None, is_one_per_node: true };
        let slots = [HOSTNAME, "other"].map(|key| {
            let (labels, allocatable) = ([(key.into(), "a".into())].into(), [("cpu", 4)].into());
            let (mut cluster, unit) = (Cluster::default(), Unit::default());
            cluster.apply(Change::Node(
                Node { name: "a".into(), labels, allocatable, ..Node::default() }.into(),
            ));
            Demand::of(&unit, &cluster).slots(&shape, &unit, cluster.id("a").unwrap(), None, &cluster)
        });
        assert_eq!(slots, [1, 4]);
    }
}
