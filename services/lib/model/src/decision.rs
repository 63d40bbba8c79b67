//! What can be decided about a unit, and the checks that a decision must pass.

mod subgroups;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::{
    Allocation, Cluster, FilterFailure, FilterState, Horizon, Member, Name, NodeId, NodeResources,
    OccupantKind, PodCountCache, PodDevices, Purpose, Resources, Transaction, Unit, UsableReservations,
    devices::Proposal,
};

/// Nodes for a unit's members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// At most one for each member. Each pod must fit once those before it are placed.
    pub placements: Vec<Placement>,
    /// Free capacity to reserve for late members: what the placed ones leave of the unit's minimum resources.
    pub reserve: Vec<NodeResources>,
    /// The UIDs of the pods that must be evicted first. If there are any, the placements are only nominations.
    pub victims: Vec<Name>,
}

impl Place {
    fn horizon(&self) -> Horizon {
        if self.victims.is_empty() { Horizon::Now } else { Horizon::AfterTermination }
    }

    /// The resources that the placed pods and the reservation would take on each node.
    pub fn resources_by_node(&self, unit: &Unit) -> Vec<NodeResources> {
        let requests: HashMap<_, _> = unit.members.iter().map(|it| (&it.uid, &it.spec().requests)).collect();
        let placed = self.placements.iter().filter_map(|it| Some((&it.node, *requests.get(&it.uid)?)));
        let mut sums = BTreeMap::<&Name, Resources>::new();
        for (node, resources) in placed.chain(self.reserve.iter().map(|it| (&it.node, &it.resources))) {
            sums.entry(node)
                .and_modify(|sum| *sum = sum.plus(resources))
                .or_insert_with(|| resources.clone());
        }
        sums.into_iter().map(|(node, resources)| NodeResources { node: node.clone(), resources }).collect()
    }
}

/// A node for one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The pod's UID.
    pub uid: Name,
    /// The node's name.
    pub node: Name,
}

/// Why a unit cannot be placed now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    /// The kind of reason.
    pub reason: WaitReason,
    /// The reason, for users.
    pub message: String,
    /// Requeue the unit when a node comes to have the free capacity for one of its pods.
    pub wake_on_room: bool,
    /// Requeue the unit when any node comes, goes or changes its labels.
    pub wake_on_topology: bool,
    /// Requeue the unit when pods that its rules select come or go, or when volumes or budgets change.
    pub wake_on_peers: bool,
    /// Requeue the unit after this long, whatever changes.
    pub retry_after: Option<Duration>,
    /// Resources to reserve for a starving unit, which it gets as they are freed.
    pub reserve: Vec<NodeResources>,
}

/// The kinds of reason to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitReason {
    /// No node or domain fits.
    #[default]
    NoFit,
    /// Only reclaimed capacity is short.
    ReclaimedShortage,
    /// A unit plugin refused the unit, or none handles one of its constraints.
    Refused,
}

/// Why a decision cannot be committed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// The decision places too few members.
    #[error("{placed} pods are placed and {needed} are needed")]
    TooFew {
        /// How many members have a node.
        placed: usize,
        /// The unit's minimum.
        needed: usize,
    },
    /// The decision places too few members of this role, or of this subgroup. [`describe`](Self::describe) says which.
    #[error("too few pods of the role {0} are placed")]
    RoleShort(Name),
    /// The decision places a pod twice, or a pod outside the unit. [`describe`](Self::describe) says which.
    #[error("pod {0} is not an unplaced member of the unit")]
    NotAMember(Name),
    /// A node cannot take its pod.
    #[error("pod {} does not fit node {}: {misfit}", placement.uid, placement.node)]
    DoesNotFit {
        /// The first pod that does not fit.
        placement: Placement,
        /// The filter that fails.
        misfit: FilterFailure,
    },
    /// The decision uses a node outside the required topology domain.
    #[error("node {0} is outside the group's required topology domain")]
    OutsideDomain(Name),
    /// The decision uses a node that the gang's own selector rules out.
    #[error("node {0} does not match the group's node selector")]
    NotSelected(Name),
    /// The decision places and reserves this much less than the unit's minimum resources.
    #[error("the placed pods and the reserved resources fall short of the group's minimum resources by {0}")]
    TooLittle(Resources),
    /// The decision reserves more than the unit could use, nothing on a node, or twice on a node.
    /// [`describe`](Self::describe) says which.
    #[error("the reservation is not one that the unit may have")]
    BadReservation,
    /// A pod may not be evicted for the unit.
    #[error("pod {uid} may not be preempted: {why}")]
    BadVictim {
        /// The pod's UID.
        uid: Name,
        /// The rule that forbids it.
        why: &'static str,
    },
    /// A node does not have the resources that are to be reserved on it.
    #[error("resources cannot be reserved on node {node}: {misfit}")]
    NoRoomToReserve {
        /// The node's name.
        node: Name,
        /// The filter that fails.
        misfit: FilterFailure,
    },
}

impl Violation {
    /// The message for a decision about `unit` that reserves `reserve`. Unlike `Display`, this names the exact cause of
    /// `RoleShort`, `NotAMember` and `BadReservation`, whose released shapes cannot hold it.
    pub fn describe(&self, unit: &Unit, reserve: &[NodeResources]) -> String {
        match self {
            Self::RoleShort(name) if unit.needed.roles.contains_key(name) => self.to_string(),
            Self::RoleShort(name) if name.is_empty() => "too few subgroups are complete".into(),
            Self::RoleShort(name) => format!("the subgroup {name} is left incomplete"),
            Self::NotAMember(uid) if unit.members.iter().any(|member| member.uid == *uid) => {
                format!("pod {uid} is placed twice")
            }
            Self::NotAMember(uid) => format!("pod {uid} is not in the unit"),
            Self::BadReservation => match malformed_entry(reserve) {
                Some((node, fault)) => format!("the reservation on node {node} {fault}"),
                None => "the reservation is larger than the unit may have".into(),
            },
            _ => self.to_string(),
        }
    }
}

impl Unit {
    /// Checks that `cluster` can take all of `place` together once its victims are gone, and leaves it as it was.
    /// Returns each placement's allocation.
    pub fn check(
        &self,
        place: &Place,
        cluster: &mut Cluster,
        counter: &mut PodCountCache,
    ) -> Result<Vec<Allocation>, Violation> {
        let checked = self.check_with_devices(place, &[], cluster, counter)?;
        Ok(checked.into_iter().map(|(allocation, _)| allocation).collect())
    }

    /// Like [`check`](Self::check), and returns each placement's devices too. `proposals` has those that the scheduler
    /// chose, for each placement and each of its claims. Where it has none, the first that fit are taken.
    pub fn check_with_devices(
        &self,
        place: &Place,
        proposals: &[Vec<Proposal>],
        cluster: &mut Cluster,
        counter: &mut PodCountCache,
    ) -> Result<Vec<(Allocation, PodDevices)>, Violation> {
        let members = self.placed_members(place)?;
        self.check_subgroups(place, cluster)?;
        let remainder = if self.min_resources.is_empty() {
            Resources::default()
        } else {
            self.min_resources.minus(&Resources::total(members.iter().map(|member| &member.spec().requests)))
        };
        let unreserved = remainder.minus(&Resources::total(place.reserve.iter().map(|it| &it.resources)));
        if !unreserved.is_empty() {
            return Err(Violation::TooLittle(unreserved));
        }

        // Victims and late members take a time that no end counts.
        let may_backfill =
            place.victims.is_empty() && place.reserve.is_empty() && !cluster.backfill_dates().is_empty();
        let end = if may_backfill { self.backfill_end(cluster.date()) } else { None };
        let usable = self.usable_reservations(cluster).with_backfill(end);
        let mut cluster = Transaction::new(cluster);
        for uid in displaceable_nominated_pods(&usable, &cluster).iter().chain(&place.victims) {
            cluster.remove(uid);
        }
        if !place.victims.is_empty() {
            cluster.free_unused_claims();
        }
        self.check_queue(place, &cluster)?;
        if self.queue().is_some_and(|queue| cluster.queues().has_pool_limits(queue)) {
            // The filter for limits on pools counts every reservation.
            let reserved = usable.all(&cluster).flat_map(|it| cluster.reserved_for(&it.unit));
            for uid in Vec::from_iter(reserved.map(|it| it.uid.clone())) {
                cluster.remove(&uid);
            }
        }
        let mut allocations = Vec::new();
        for (index, (placement, member)) in place.placements.iter().zip(&members).enumerate() {
            let proposal = (proposals.get(index).map_or(&[][..], |it| it), place.horizon());
            let (allocation, devices) = self
                .check_member(member, &placement.node, proposal, &usable, &cluster, counter)
                .map_err(|misfit| Violation::DoesNotFit { placement: placement.clone(), misfit })?;
            // A lone pod need not be assumed, since nothing is checked after it.
            if members.len() > 1 || !place.reserve.is_empty() {
                let pod = self.assumed_pod(member, placement.node.clone(), allocation.clone());
                cluster.assume(pod.with_devices(&devices.claims, &devices.charge));
            }
            allocations.push((allocation, devices));
        }
        check_reserve_on_nodes(&place.reserve, &remainder, &cluster, |id, resources| {
            cluster.check_free(id, resources, |reservation| usable.includes(reservation, &cluster))
        })?;
        let nodes = place.placements.iter().map(|placement| &placement.node);
        self.check_affinity(nodes.chain(place.reserve.iter().map(|it| &it.node)), &cluster)?;
        Ok(allocations)
    }

    /// The member for each placement, if together they meet the quorum.
    fn placed_members(&self, place: &Place) -> Result<Vec<&Member>, Violation> {
        if place.placements.len() < self.needed.members {
            return Err(Violation::TooFew { placed: place.placements.len(), needed: self.needed.members });
        }
        let mut unplaced: HashMap<&Name, &Member> =
            self.members.iter().map(|member| (&member.uid, member)).collect();
        let mut members = Vec::with_capacity(place.placements.len());
        for Placement { uid, .. } in &place.placements {
            members.push(unplaced.remove(uid).ok_or_else(|| Violation::NotAMember(uid.clone()))?);
        }
        match self.needed.remaining_after(members.iter().map(|member| &member.role)).roles.into_keys().next()
        {
            Some(role) => Err(Violation::RoleShort(role)),
            None => Ok(members),
        }
    }

    /// Checks the limits of the unit's queue. `cluster` is without the victims.
    fn check_queue(&self, place: &Place, cluster: &Cluster) -> Result<(), Violation> {
        let (Some(request), Some(first)) = (
            self.queue_request_of(place.placements.iter().map(|it| &it.uid), cluster),
            place.placements.first(),
        ) else {
            return Ok(());
        };
        self.check_limits(&request, place.horizon(), cluster).map_err(|over| Violation::DoesNotFit {
            placement: first.clone(),
            misfit: FilterFailure::Insufficient(over.lacking()),
        })
    }

    fn check_member(
        &self,
        member: &Member,
        node: &str,
        (proposals, horizon): (&[Proposal], Horizon),
        usable: &UsableReservations,
        cluster: &Cluster,
        counter: &mut PodCountCache,
    ) -> Result<(Allocation, PodDevices), FilterFailure> {
        let id = cluster.id(node).ok_or(FilterFailure::Absent)?;
        cluster.fit(member.spec(), id, |reservation| usable.includes(reservation, cluster))?;
        let mut filters = FilterState::new(&self.namespace, member, cluster, counter);
        let allocator = filters.take_devices();
        let allocation = filters.check(id, cluster)?;
        let devices = allocator.map(|it| it.check(id, proposals, horizon, cluster)).transpose()?;
        Ok((allocation, devices.unwrap_or_default()))
    }

    /// Checks resources that are to be reserved for this unit while it waits. They need not be free.
    pub fn check_reserve(&self, reserve: &[NodeResources], cluster: &Cluster) -> Result<(), Violation> {
        let requests = Resources::total(self.members.iter().map(|member| &member.spec().requests));
        let limit = if self.is_starving { requests.max(&self.min_resources) } else { Resources::default() };
        check_reserve_on_nodes(reserve, &limit, cluster, |id, resources| {
            match resources.minus(&cluster.allocatable(id)).iter().next() {
                Some((name, _)) => Err(FilterFailure::Insufficient(name.clone())),
                None => Ok(()),
            }
        })?;
        self.check_affinity(reserve.iter().map(|it| &it.node), cluster)
    }

    /// Checks only that `nodes` match the gang's selector, and share a required domain with the placed members.
    pub fn check_affinity<'a>(
        &'a self,
        nodes: impl Iterator<Item = &'a Name> + Clone,
        cluster: &Cluster,
    ) -> Result<(), Violation> {
        if let Some(selector) = &self.affinity.node_selector
            && let Some(name) = nodes
                .clone()
                .find(|name| cluster.node_named(name).is_some_and(|node| !selector.matches(node)))
        {
            return Err(Violation::NotSelected(name.clone()));
        }
        cluster.check_one_domain(&self.affinity.required_topology, self.anchors.iter().chain(nodes))
    }
}

impl Cluster {
    /// Checks that the nodes with these names have all of the topology `keys`, with the same values.
    pub fn check_one_domain<'a>(
        &self,
        keys: &[Name],
        nodes: impl Iterator<Item = &'a Name>,
    ) -> Result<(), Violation> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut first = None;
        // A placed member whose Node is gone pins no domain, as it is about to be garbage-collected.
        for node in nodes.filter_map(|name| self.node_named(name)) {
            match node.domain(keys) {
                Some(domain) if *first.get_or_insert_with(|| domain.clone()) == domain => {}
                _ => return Err(Violation::OutsideDomain(node.name.clone())),
            }
        }
        Ok(())
    }
}

/// The UIDs of the nominated pods whose place a unit may take.
fn displaceable_nominated_pods(usable: &UsableReservations, cluster: &Cluster) -> Vec<Name> {
    let usable = usable.all(cluster).filter(|it| it.purpose == Purpose::Preempting);
    let reserved = usable.flat_map(|reservation| cluster.reserved_for(&reservation.unit));
    let nominated = reserved.filter(|occupant| matches!(occupant.kind(), OccupantKind::NominatedPod(..)));
    nominated.map(|occupant| occupant.uid.clone()).collect()
}

/// Checks that `reserve` adds up to no more than `limit`, and that `check_node` passes for each of its nodes.
fn check_reserve_on_nodes(
    reserve: &[NodeResources],
    limit: &Resources,
    cluster: &Cluster,
    check_node: impl Fn(NodeId, &Resources) -> Result<(), FilterFailure>,
) -> Result<(), Violation> {
    if malformed_entry(reserve).is_some()
        || !Resources::total(reserve.iter().map(|it| &it.resources)).minus(limit).is_empty()
    {
        return Err(Violation::BadReservation);
    }
    for NodeResources { node, resources } in reserve {
        let outcome = match cluster.id(node) {
            Some(id) if cluster.node(id).is_some() => check_node(id, resources),
            _ => Err(FilterFailure::Absent),
        };
        outcome.map_err(|misfit| Violation::NoRoomToReserve { node: node.clone(), misfit })?;
    }
    Ok(())
}

/// The node of the first entry that no unit may reserve, and what is wrong with that entry.
fn malformed_entry(reserve: &[NodeResources]) -> Option<(&Name, &'static str)> {
    let mut seen = HashSet::new();
    for NodeResources { node, resources } in reserve {
        if resources.is_empty() {
            return Some((node, "is empty"));
        }
        if resources.iter().any(|(_, amount)| amount == 0) {
            return Some((node, "has an amount of zero"));
        }
        if !seen.insert(node) {
            return Some((node, "is listed twice"));
        }
    }
    None
}
