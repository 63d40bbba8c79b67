//! A pod's ResourceClaims get devices that the node can use, and so do its extended resources where no device plugin
//! serves them.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use super::Constraint;
use crate::{
    Allocation, Cluster, FilterFailure, Horizon, Member, Name, Node, NodeId, PodCountCache, Resources,
    derived_labels,
    devices::{
        self, AllocatedDevice, ClaimAllocation, ClaimSpec, DeviceCost, DeviceRequest, MAX_RESULTS, PodClaims,
        Proposal, Wanted,
    },
    filter_failure::{Cause, Shortfall},
};

/// A search on one node looks at no more candidates than this, which takes a few milliseconds.
const MAX_STEPS_ON_NODE: usize = 50_000;
/// Once an allocator has taken this many steps on all nodes, each further node gets only a few.
const MAX_STEPS: usize = 500_000;
const FEW_STEPS: usize = 1000;
/// The operations of selectors that have no result yet: about 10 ms on one node, and 100 ms on all.
const MAX_OPERATIONS_ON_NODE: usize = 200_000;
const MAX_OPERATIONS: usize = 2_000_000;
const OPERATIONS_IN_STEP: usize = 2;
/// The search recurses once for each device.
const MAX_DEVICES: usize = 256;

/// Gives one pod its devices. It is valid only until the cluster changes.
pub struct DeviceAllocator<'a> {
    member: &'a Member,
    needs: PodClaims,
    /// One for each claim. `None` if the claim has gone since the unit was made.
    specs: Vec<Option<Arc<ClaimSpec>>>,
    steps: AtomicUsize,
    operations: AtomicUsize,
    /// Some selector has not been evaluated, for lack of operations.
    has_skipped_selectors: AtomicBool,
}

/// What a pod would get on one node.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PodDevices {
    /// As [`ClaimAllocation::all_of`] has them.
    pub claims: Vec<ClaimAllocation>,
    /// What the pod is charged for them, by class. A claim that has another user is not charged again.
    pub charge: Resources,
    /// How many alternatives were passed over, in all requests together.
    pub passed_over: usize,
}

impl<'a> DeviceAllocator<'a> {
    /// `None` if the member needs no device.
    pub fn of(member: &'a Member, cluster: &Cluster) -> Option<Self> {
        Some(Self::for_needs(member, PodClaims::of(&member.labels)?, cluster))
    }

    /// An allocator for these needs, whatever the member's own are.
    pub fn for_needs(member: &'a Member, needs: PodClaims, cluster: &Cluster) -> Self {
        let specs = needs.claims.iter().map(|&(id, _)| cluster.devices().spec(id).cloned()).collect();
        Self {
            member,
            needs,
            specs,
            steps: 0.into(),
            operations: 0.into(),
            has_skipped_selectors: false.into(),
        }
    }

    /// What the pod needs.
    pub fn needs(&self) -> &PodClaims {
        &self.needs
    }

    /// Every request and alternative of the pod's claims.
    pub fn requests(&self) -> impl Iterator<Item = &DeviceRequest> {
        self.specs.iter().flatten().flat_map(|spec| &spec.requests)
    }

    /// How many candidates its searches have looked at, with as many more as take the time that its selectors did.
    pub fn steps(&self) -> usize {
        self.steps.load(Ordering::Relaxed) + self.operations.load(Ordering::Relaxed) / OPERATIONS_IN_STEP
    }

    /// Whether a node may have been refused only because the searches or the selectors have had their steps, or a claim is not known.
    pub fn is_incomplete(&self) -> bool {
        self.steps.load(Ordering::Relaxed) >= MAX_STEPS
            || self.has_skipped_selectors.load(Ordering::Relaxed)
            || self.specs.contains(&None)
    }

    /// The first devices that fit on the node. Shares are taken of the cheapest device, or with no `cost` of the fullest.
    /// Queues' limits are not checked.
    pub fn allocate(
        &self,
        id: NodeId,
        cost: Option<DeviceCost>,
        cluster: &Cluster,
    ) -> Result<PodDevices, FilterFailure> {
        self.search(id, &[], cost.unwrap_or(&fullest_first), cluster)
    }

    /// Checks the devices that a scheduler has chosen for each claim, or chooses them if it has chosen none.
    pub(crate) fn check(
        &self,
        id: NodeId,
        proposals: &[Proposal],
        horizon: Horizon,
        cluster: &Cluster,
    ) -> Result<PodDevices, FilterFailure> {
        let devices = self.search(id, proposals, &fullest_first, cluster)?;
        self.check_limits(&devices.charge, horizon, cluster).map(|()| devices)
    }

    fn search(
        &self,
        id: NodeId,
        proposals: &[Proposal],
        cost: DeviceCost,
        cluster: &Cluster,
    ) -> Result<PodDevices, FilterFailure> {
        let (node, all) = (cluster.node(id).ok_or(FilterFailure::Absent)?, cluster.devices());
        let extended = self.extended_on(id, cluster);
        let specs = self.specs.iter().map(Option::as_deref).chain(extended.as_ref().map(Some));
        let operations = MAX_OPERATIONS
            .saturating_sub(self.operations.load(Ordering::Relaxed))
            .min(MAX_OPERATIONS_ON_NODE);
        let selector_budget = &Cell::new(operations);
        let (mut claims, mut wanted, mut charged) = (Vec::new(), Vec::new(), Vec::new());
        for (index, spec) in specs.enumerate() {
            let key = self.needs.claims.get(index).and_then(|(_, key)| key.clone());
            let (mut devices, spec) =
                (Vec::new(), spec.ok_or_else(|| failure(Cause::NoMatch, "a claim has been deleted".into()))?);
            if let Some((key, allocated)) = key.as_ref().and_then(|key| Some((key, all.current(key)?))) {
                if allocated.node_selector.as_ref().is_some_and(|it| !it.matches(node)) {
                    return Err(failure(
                        Cause::AllocatedElsewhere,
                        format!("the claim {key} is for other nodes"),
                    ));
                }
                charged
                    .extend(allocated.users.first().is_none_or(|it| *it == self.member.uid).then_some(index));
                devices.clone_from(&allocated.devices);
            } else {
                let skipped_alternatives = self.needs.skipped_alternatives;
                wanted.push((
                    index,
                    Wanted { spec, proposal: proposals.get(index), skipped_alternatives, selector_budget },
                ));
                charged.push(index);
            }
            claims.push(ClaimAllocation {
                key: key.unwrap_or_else(|| format!("{}#{index}", self.member.uid).into()),
                devices,
            });
        }
        let (indices, wanted): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let found = self.allocate_all(&wanted, node, cost, cluster);
        self.operations.fetch_add(operations - selector_budget.get(), Ordering::Relaxed);
        self.has_skipped_selectors.fetch_or(selector_budget.get() == 0, Ordering::Relaxed);
        let mut passed_over = 0;
        for ((index, devices), wanted) in indices.into_iter().zip(found?).zip(&wanted) {
            let is_used = |request: &DeviceRequest| devices.iter().any(|it| it.request == request.name);
            passed_over +=
                wanted.spec.alternatives().filter_map(|all| all.iter().position(is_used)).sum::<usize>();
            claims[index].devices = devices;
        }
        let charge = all.charge(charged.into_iter().flat_map(|index| &claims[index].devices));
        Ok(PodDevices { claims, charge, passed_over })
    }

    fn allocate_all(
        &self,
        wanted: &[Wanted],
        node: &Node,
        cost: DeviceCost,
        cluster: &Cluster,
    ) -> Result<Vec<Vec<AllocatedDevice>>, FilterFailure> {
        let most = |all: &[DeviceRequest]| {
            all.iter().map(|it| if it.count == 0 { MAX_RESULTS } else { it.count as usize }).max()
        };
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        if wanted
            .iter()
            .map(|it| it.spec.alternatives().filter_map(most).sum::<usize>().min(MAX_RESULTS))
            .sum::<usize>()
            > MAX_DEVICES
        {
            return Err(failure(Cause::NoMatch, format!("a pod may ask for at most {MAX_DEVICES} devices")));
        }
        let limit =
            if self.steps.load(Ordering::Relaxed) < MAX_STEPS { MAX_STEPS_ON_NODE } else { FEW_STEPS };
        let mut left = limit;
        let found = devices::allocate(wanted, node, cluster.devices(), cost, &mut left);
        self.steps.fetch_add(limit - left, Ordering::Relaxed);
        let found = found.map_err(|Shortfall(cause, why)| failure(cause, why))?;
        let is_as_proposed = |(wanted, results): (&Wanted, &Vec<AllocatedDevice>)| {
            let is_result = |(request, id): &(Name, Name)| {
                results.iter().any(|it| it.request == *request && it.device == *id)
            };
            wanted.proposal.is_none_or(|all| all.len() == results.len() && all.iter().all(is_result))
        };
        if !wanted.iter().zip(&found).all(is_as_proposed) {
            return Err(failure(
                Cause::NoMatch,
                "the proposed devices are not those that the claim asks for".into(),
            ));
        }
        Ok(found)
    }

    /// A claim for the extended resources that devices serve on this node.
    fn extended_on(&self, id: NodeId, cluster: &Cluster) -> Option<ClaimSpec> {
        let served = self.needs.extended.iter().filter(|(resource, _)| !cluster.has_own(id, resource));
        let requests = Vec::from_iter(served.filter_map(|(resource, count)| {
            let class = cluster.devices().class_serving(resource)?.clone();
            Some(DeviceRequest {
                name: DeviceRequest::name_for(resource),
                class,
                count: *count,
                ..DeviceRequest::default()
            })
        }));
        (!requests.is_empty()).then(|| ClaimSpec { requests, constraints: Vec::new() })
    }

    fn check_limits(
        &self,
        charge: &Resources,
        horizon: Horizon,
        cluster: &Cluster,
    ) -> Result<(), FilterFailure> {
        let Some(queue) = derived_labels::queue_of(&self.member.labels) else { return Ok(()) };
        cluster
            .queues()
            .check_charge(queue, charge, horizon)
            .map_err(|over| failure(Cause::OverLimit, over.lacking().into()))
    }
}

impl<'a> Constraint<'a> for Option<DeviceAllocator<'a>> {
    fn pre_filter(_: &Name, member: &'a Member, cluster: &Cluster, _: &mut PodCountCache) -> Self {
        DeviceAllocator::of(member, cluster)
    }

    fn can_fail(&self, cluster: &Cluster) -> bool {
        // Without slices, only device plugins serve extended resources.
        self.as_ref().is_some_and(|it| !it.needs.claims.is_empty() || !cluster.devices().is_empty())
    }

    fn filter(&self, id: NodeId, cluster: &Cluster, _: &mut Allocation) -> Result<(), FilterFailure> {
        let Some(allocator) = self else { return Ok(()) };
        let charge = allocator.allocate(id, None, cluster)?.charge;
        // A unit's requests are checked against the limits before any node is, and may be less than its charge.
        let requests = &allocator.member.spec().requests;
        allocator.check_limits(
            &charge.filter(|name, amount| Some(amount) > requests.get(name)),
            Horizon::Now,
            cluster,
        )
    }
}

fn fullest_first(_class: &Name, free: i64, _taken: i64) -> i64 {
    free
}

fn failure(cause: Cause, why: String) -> FilterFailure {
    FilterFailure::Insufficient(Shortfall(cause, why).to_string().into())
}
