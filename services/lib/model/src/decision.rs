//! What can be decided about a unit, and the checks that a decision must pass.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::{
    Allocation, Change, Cluster, Counter, FilterFailure, FilterState, Member, Name, NodeId, NodeResources,
    Purpose, Resources, Unit,
};

/// Nodes for a unit's members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// At most one for each member. Each must fit beside those before it.
    pub placements: Vec<Placement>,
    /// Free room to keep for late members: what the placed ones leave of the unit's minimum resources.
    pub reserve: Vec<NodeResources>,
    /// The UIDs of the pods that must go first. If there are any, the rest is only a plan.
    pub victims: Vec<Name>,
}

impl Place {
    /// All the room that it would take on each node.
    pub fn resources_by_node(&self, unit: &Unit) -> Vec<NodeResources> {
        let requests: HashMap<_, _> = unit.members.iter().map(|it| (&it.uid, &it.spec().requests)).collect();
        let placed = self.placements.iter().filter_map(|it| Some((&it.node, *requests.get(&it.uid)?)));
        let mut on_nodes = BTreeMap::<&Name, Resources>::new();
        for (node, resources) in
            placed.chain(self.reserve.iter().map(|on_node| (&on_node.node, &on_node.resources)))
        {
            on_nodes
                .entry(node)
                .and_modify(|sum| *sum = sum.plus(resources))
                .or_insert_with(|| resources.clone());
        }
        on_nodes
            .into_iter()
            .map(|(node, resources)| NodeResources { node: node.clone(), resources })
            .collect()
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
    /// The reason, for people.
    pub message: String,
    /// It may help if a node comes to fit one of the unit's templates.
    pub wake_on_room: bool,
    /// It may help if any node comes, goes or changes its labels.
    pub wake_on_topology: bool,
    /// It may help if pods that its rules are about come or go, or if volumes or budgets change.
    pub wake_on_peers: bool,
    /// It may help to try again after this long, whatever changes.
    pub retry_after: Option<Duration>,
    /// Room to keep for a starving unit as it is freed.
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
    /// It covers too few members.
    #[error("{placed} pods are placed and {needed} are needed")]
    TooFew {
        /// Members with a node.
        placed: usize,
        /// The unit's minimum.
        needed: usize,
    },
    /// It covers too few members of this role.
    #[error("too few pods of the role {0} are placed")]
    RoleShort(Name),
    /// It names a pod twice, or one outside the unit.
    #[error("pod {0} is placed twice or is not in the unit")]
    NotAMember(Name),
    /// A node cannot take its pod.
    #[error("pod {} does not fit node {}: {misfit}", placement.uid, placement.node)]
    DoesNotFit {
        /// The first pod that does not fit.
        placement: Placement,
        /// Why.
        misfit: FilterFailure,
    },
    /// It leaves the required topology domain.
    #[error("node {0} is outside the group's required topology domain")]
    OutsideDomain(Name),
    /// It uses a node that the gang's own selector rules out.
    #[error("node {0} does not match the group's node selector")]
    NotSelected(Name),
    /// It places and reserves this much less than the unit's minimum resources.
    #[error("the placed pods and the reserved room fall short of the group's minimum resources by {0}")]
    TooLittle(Resources),
    /// It reserves more than the unit could use, an empty room, or two on one node.
    #[error("the reserved room is more than the unit may keep, or is empty or repeated on a node")]
    BadReservation,
    /// A pod may not be evicted for the unit.
    #[error("pod {uid} may not be preempted: {why}")]
    BadVictim {
        /// The pod's UID.
        uid: Name,
        /// The rule.
        why: &'static str,
    },
    /// A node cannot give the room to be reserved.
    #[error("room cannot be reserved on node {node}: {misfit}")]
    NoRoomToReserve {
        /// The node's name.
        node: Name,
        /// Why.
        misfit: FilterFailure,
    },
}

impl Unit {
    /// Checks that `cluster` can take all of `place` together once its victims are gone, and leaves it as it was.
    /// Returns what each placement is granted.
    pub fn check(
        &self,
        place: &Place,
        cluster: &mut Cluster,
        counter: &mut Counter,
    ) -> Result<Vec<Allocation>, Violation> {
        if place.placements.len() < self.needed.members {
            return Err(Violation::TooFew { placed: place.placements.len(), needed: self.needed.members });
        }
        let mut unplaced: HashMap<&Name, &Member> =
            self.members.iter().map(|member| (&member.uid, member)).collect();
        let member =
            |it: &Placement| unplaced.remove(&it.uid).ok_or_else(|| Violation::NotAMember(it.uid.clone()));
        let members = place.placements.iter().map(member).collect::<Result<Vec<_>, _>>()?;
        if let Some(role) =
            self.needed.less(members.iter().map(|member| &member.role)).roles.into_keys().next()
        {
            return Err(Violation::RoleShort(role));
        }
        let remainder = match self.min_resources.is_empty() {
            true => Resources::default(),
            false => {
                self.min_resources.minus(&Resources::total(members.iter().map(|it| &it.spec().requests)))
            }
        };
        let unreserved =
            remainder.minus(&Resources::total(place.reserve.iter().map(|on_node| &on_node.resources)));
        if !unreserved.is_empty() {
            return Err(Violation::TooLittle(unreserved));
        }
        let usable =
            cluster.reservations().filter(|it| it.purpose == Purpose::Preempting && self.may_take(it));
        let nominated = usable.flat_map(|it| cluster.reserved_for(&it.unit)).filter(|it| it.pod.is_some());
        let absent = Vec::from_iter(nominated.map(|it| &it.uid).chain(&place.victims).cloned());
        let allocations = cluster.without(&absent, |cluster| {
            let mut allocations = Vec::new();
            let seated = self.seat(place, &members, &mut allocations, cluster, counter).and_then(|()| {
                check_reserve_on_nodes(&place.reserve, &remainder, cluster, |id, resources| {
                    cluster.check_free(id, resources, |reservation| self.may_take(reservation))
                })
            });
            members[..allocations.len()].iter().rev().for_each(|member| _ = cluster.take(&member.uid));
            seated.map(|()| allocations)
        })?;
        let nodes = place.placements.iter().map(|placement| &placement.node);
        self.check_affinity(nodes.chain(place.reserve.iter().map(|on_node| &on_node.node)), cluster)
            .map(|()| allocations)
    }

    /// Holds each member in turn, as far as they fit.
    fn seat(
        &self,
        place: &Place,
        members: &[&Member],
        allocations: &mut Vec<Allocation>,
        cluster: &mut Cluster,
        counter: &mut Counter,
    ) -> Result<(), Violation> {
        for (placement, member) in place.placements.iter().zip(members) {
            let allocation = cluster.id(&placement.node).ok_or(FilterFailure::Absent).and_then(|id| {
                cluster.fit(member.spec(), id, |reservation| self.may_take(reservation))?;
                FilterState::new(&self.namespace, member, cluster, counter).check(id, cluster)
            });
            let allocation = allocation
                .map_err(|misfit| Violation::DoesNotFit { placement: placement.clone(), misfit })?;
            // Nothing is checked beside a lone pod.
            if members.len() > 1 || !place.reserve.is_empty() {
                cluster.apply(Change::Occupant(self.assumed_pod(
                    member,
                    placement.node.clone(),
                    allocation.clone(),
                )));
            }
            allocations.push(allocation);
        }
        Ok(())
    }

    /// Checks room that is to be kept for this unit while it waits. It need not be free.
    pub fn check_reserve(&self, reserve: &[NodeResources], cluster: &Cluster) -> Result<(), Violation> {
        let requests = Resources::total(self.members.iter().map(|member| &member.spec().requests));
        let most = if self.is_starving { requests.max(&self.min_resources) } else { Resources::default() };
        check_reserve_on_nodes(reserve, &most, cluster, |id, resources| {
            let beyond = resources.minus(&cluster.allocatable(id));
            beyond.iter().next().map_or(Ok(()), |(name, _)| Err(FilterFailure::Insufficient(name.clone())))
        })?;
        self.check_affinity(reserve.iter().map(|on_node| &on_node.node), cluster)
    }

    /// Checks only that `nodes` match the gang's selector, and share a required domain with the anchors.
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
        let keys = &self.affinity.required_topology;
        if keys.is_empty() {
            return Ok(());
        }
        let mut first = None;
        // An anchor whose Node is gone pins nothing: its pods are about to be collected.
        for node in self.anchors.iter().chain(nodes).filter_map(|name| cluster.node_named(name)) {
            match node.domain(keys) {
                Some(domain) if *first.get_or_insert_with(|| domain.clone()) == domain => {}
                _ => return Err(Violation::OutsideDomain(node.name.clone())),
            }
        }
        Ok(())
    }
}

fn check_reserve_on_nodes(
    on_nodes: &[NodeResources],
    most: &Resources,
    cluster: &Cluster,
    can_give: impl Fn(NodeId, &Resources) -> Result<(), FilterFailure>,
) -> Result<(), Violation> {
    let mut seen = HashSet::new();
    let is_proper = |on_node: &NodeResources| {
        !on_node.resources.is_empty() && on_node.resources.iter().all(|(_, amount)| amount > 0)
    };
    if !on_nodes.iter().all(|on_node| is_proper(on_node) && seen.insert(&on_node.node))
        || !Resources::total(on_nodes.iter().map(|on_node| &on_node.resources)).minus(most).is_empty()
    {
        return Err(Violation::BadReservation);
    }
    on_nodes.iter().try_for_each(|NodeResources { node, resources }| {
        let id = cluster.id(node).filter(|&id| cluster.node(id).is_some()).ok_or(FilterFailure::Absent);
        id.and_then(|id| can_give(id, resources))
            .map_err(|misfit| Violation::NoRoomToReserve { node: node.clone(), misfit })
    })
}
