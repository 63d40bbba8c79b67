//! The scores for replicas and GPUs, which pods get without asking, and which pods each is for.

use std::ops::Deref;

use ullage_model::{
    AffinityKind, Cluster, FilterFailure, Member, Name, NodeId, SchedulingSpec, Unit, derived_labels,
};

use crate::{Policy, Strategy, claims, load::NodeLoads};

/// Which scores pods get without asking for them. [`Default`] is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DefaultScores {
    /// One owner's replicas prefer the hosts and zones that have few of them.
    pub spread_replicas: bool,
    /// A pod with GPUs prefers the node that has the largest share of its GPUs in use.
    pub pack_gpus: bool,
    /// A pod without GPUs prefers nodes that have none.
    pub avoid_gpu_nodes: bool,
}

impl DefaultScores {
    /// What a scheduler without a configuration uses. `pack` gets none, as it has its own rule for GPUs, and is
    /// chosen in order to use few nodes.
    pub fn for_strategy(strategy: Strategy) -> Self {
        let is_on = strategy == Strategy::Spread;
        Self { spread_replicas: is_on, pack_gpus: is_on, avoid_gpu_nodes: is_on }
    }
}

/// A policy with its default scores.
pub(crate) struct Scoring {
    pub(crate) policy: Policy,
    pub(crate) defaults: DefaultScores,
    /// Counts as GPUs in place of the policy's resource, in a cluster whose pods get their GPUs by claims.
    pub(crate) claimed_gpus: Option<Name>,
    pub(crate) loads: Option<NodeLoads>,
}

impl Deref for Scoring {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl Scoring {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { policy, defaults: DefaultScores::default(), claimed_gpus: None, loads: None }
    }

    /// Applies every filter whose result stays the same throughout a unit's cycle.
    pub(crate) fn check_static_filters(
        &self,
        spec: &SchedulingSpec,
        id: NodeId,
        cluster: &Cluster,
    ) -> Result<(), FilterFailure> {
        self.policy.check_node(spec, id, cluster)?;
        self.loads.as_ref().map_or(Ok(()), |loads| loads.check(spec, id))
    }

    /// The resource that counts as GPUs.
    pub(crate) fn gpus(&self) -> &Name {
        self.claimed_gpus.as_ref().unwrap_or(&self.gpu_resource)
    }

    /// Whether a pod with ResourceClaims goes where it strands the least.
    pub(crate) fn packs_devices(&self) -> bool {
        self.defaults.pack_gpus || self.strategy == Strategy::Pack
    }

    pub(crate) fn packs_gpus_of(&self, spec: &SchedulingSpec) -> bool {
        self.defaults.pack_gpus && self.has_gpus(spec)
    }

    /// What a node gains for the pod by having no GPUs.
    pub(crate) fn points_without_gpus(&self, spec: &SchedulingSpec) -> u32 {
        if !self.defaults.avoid_gpu_nodes || self.has_gpus(spec) {
            return 0;
        }
        let weights = &self.weights;
        if prefers_some_nodes(spec) {
            // Less than a preference earns, since that may be for a GPU node.
            return weights.allocation.points(1.0);
        }
        // More than any difference in load and spread can make up for.
        weights.allocation.points(1.0) + weights.balance.points(1.0) + weights.topology_spread.points(1.0)
    }

    /// The owner from whose other replicas the member is spread, if it is spread by default.
    pub(crate) fn spread_from<'a>(&self, unit: &Unit, member: &'a Member) -> Option<&'a Name> {
        let spec = member.spec();
        if !self.defaults.spread_replicas
            || !spec.spread.is_empty()
            || unit.affinity.has_topology()
            || self.packs_gpus_of(spec)
            || self.defaults.pack_gpus && claims::has_claims(member)
        {
            return None;
        }
        derived_labels::replica_of(&member.labels)
    }

    fn has_gpus(&self, spec: &SchedulingSpec) -> bool {
        spec.requests.get(self.gpus()).is_some_and(|amount| amount > 0)
    }
}

/// Whether the pod has a preferred node affinity or a preferred pod affinity. Anti-affinity does not count.
pub(crate) fn prefers_some_nodes(spec: &SchedulingSpec) -> bool {
    !spec.preferred_nodes.is_empty()
        || spec.affinity_terms().iter().any(|term| matches!(term.kind(), AffinityKind::Preferred(1..)))
}
