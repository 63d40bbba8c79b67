//! The names that items had in release 1.
//!
//! An enum's old name is a re-export, because variants cannot be imported through a type alias.

#![allow(missing_docs)]

use std::hash::Hash;

use crate::{
    Allocation, Change, ClaimRequest, Cluster, FilterFailure, FilterState, Member, Name, Node, NodeId,
    NodeResources, Occupant, Place, PodConstraints, PodCountCache, PodInfo, PreferenceScores, Quorum,
    Reservation, Resources, SchedulingSpec, Taint, Unit,
};

#[deprecated = "renamed to `AffinityKind`"]
pub use crate::AffinityKind as Bond;
#[deprecated = "renamed to `FilterFailure`"]
pub use crate::FilterFailure as Misfit;
#[deprecated = "renamed to `LifetimeClass`"]
pub use crate::LifetimeClass as Tenure;
#[deprecated = "renamed to `ReservationAccess`"]
pub use crate::ReservationAccess as Precedence;

#[deprecated = "renamed to `PodCountCache`"]
pub type Counter = PodCountCache;
#[deprecated = "renamed to `Allocation`"]
pub type Grant = Allocation;
#[deprecated = "renamed to `PreferenceScores`"]
pub type Leanings = PreferenceScores;
#[deprecated = "renamed to `FilterState`"]
pub type Needs<'a> = FilterState<'a>;
#[deprecated = "renamed to `PodConstraints`"]
pub type Presence = PodConstraints;
#[deprecated = "renamed to `PodInfo`"]
pub type Profile = PodInfo;
#[deprecated = "renamed to `NodeResources`"]
pub type Room = NodeResources;
#[deprecated = "renamed to `SchedulingSpec`"]
pub type Template = SchedulingSpec;
#[deprecated = "renamed to `ClaimRequest`"]
pub type Wanted = ClaimRequest;

impl Cluster {
    #[deprecated = "renamed to `signed_free`"]
    pub fn slack(&self, id: NodeId, resource: &str) -> i128 {
        self.signed_free(id, resource)
    }

    /// Takes these occupants out while `act` runs. `act` must leave the cluster as it found it.
    #[deprecated = "use a `Transaction`"]
    pub fn without<T>(&mut self, uids: &[Name], act: impl FnOnce(&mut Self) -> T) -> T {
        let removed: Vec<_> = uids.iter().filter_map(|uid| self.take(uid)).collect();
        let result = act(self);
        for occupant in removed {
            self.apply(Change::Occupant(occupant));
        }
        result
    }

    #[deprecated = "renamed to `check_static_filters`"]
    pub fn admits(&self, spec: &SchedulingSpec, id: NodeId) -> Result<(), FilterFailure> {
        self.check_static_filters(spec, id)
    }

    #[deprecated = "renamed to `check_free`"]
    pub fn has_room(
        &self,
        id: NodeId,
        wanted: &Resources,
        may_take: impl Fn(&Reservation) -> bool,
    ) -> Result<(), FilterFailure> {
        self.check_free(id, wanted, may_take)
    }

    #[deprecated = "renamed to `allocatable`"]
    pub fn offered(&self, id: NodeId) -> Resources {
        self.allocatable(id)
    }
}

impl Occupant {
    #[deprecated = "renamed to `pod_info`"]
    pub fn profile(&self) -> Option<&PodInfo> {
        self.pod_info()
    }
}

impl Place {
    #[deprecated = "renamed to `resources_by_node`"]
    pub fn rooms(&self, unit: &Unit) -> Vec<NodeResources> {
        self.resources_by_node(unit)
    }
}

impl PreferenceScores {
    #[deprecated = "renamed to `topology_spread`"]
    pub fn crowding(&self, id: NodeId) -> Option<f64> {
        self.topology_spread(id)
    }
}

impl Quorum {
    #[deprecated = "renamed to `consume`"]
    pub fn count(&mut self, role: &str) -> bool {
        self.consume(role)
    }

    #[deprecated = "renamed to `remaining_after`"]
    pub fn less<'a>(&self, roles: impl IntoIterator<Item = &'a Name>) -> Self {
        self.remaining_after(roles)
    }
}

impl Reservation {
    #[deprecated = "renamed to `nominated_pod`"]
    pub fn stand_in(self, assumed: Occupant) -> Occupant {
        self.nominated_pod(assumed)
    }
}

impl SchedulingSpec {
    #[deprecated = "renamed to `static_key`"]
    pub fn admission(&self) -> impl Eq + Hash {
        self.static_key()
    }

    #[deprecated = "renamed to `count_untolerated_soft_taints`"]
    pub fn unwelcome<'a>(&self, taints: impl Iterator<Item = &'a Taint>) -> usize {
        self.count_untolerated_soft_taints(taints)
    }

    #[deprecated = "renamed to `check_node`"]
    pub fn admitted_by(&self, node: &Node) -> Result<(), FilterFailure> {
        self.check_node(node)
    }
}

impl Unit {
    #[deprecated = "renamed to `assumed_pod`"]
    pub fn hold(&self, member: &Member, node: Name, allocation: Allocation) -> Occupant {
        self.assumed_pod(member, node, allocation)
    }

    #[deprecated = "renamed to `victim_priority`"]
    pub fn outranks(&self, occupant: &Occupant, cluster: &Cluster) -> Option<i32> {
        self.victim_priority(occupant, cluster)
    }
}
