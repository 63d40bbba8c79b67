//! A unit's pods, sorted by how far each has got.
//!
//! A gang's minimum counts the members of one [run] that are assumed, bound or have succeeded. So a restarted job is a
//! gang again, and the retry of one failed member does not wait for siblings that are done.

pub(crate) mod gang_spec;
mod run;
mod subgroups;

use ullage_k8s::{Condition, Phase, Pod, group::PodGroup};
use ullage_model::{Affinity, Cluster, Gang, Name, Quorum, Unit};

use self::{
    run::{AllRuns, Run},
    subgroups::SubgroupCounts,
};
use crate::{
    key::UnitKey,
    reason::{PodStage, Reason},
    store::{PodStore, role_of},
};

/// A view of one unit's pods that are not terminating. Each list is in order of name.
#[derive(Default)]
pub(crate) struct UnitPods<'a> {
    /// How many members the unit needs, in all and in each role.
    pub(crate) quorum: Quorum,
    /// The PodGroup that the pods name, if it exists.
    pub(crate) group: Option<&'a PodGroup>,
    /// These pods have a node and have not finished.
    pub(crate) bound: Vec<&'a Pod>,
    pub(crate) assumed: Vec<&'a Pod>,
    /// These pods are not assumed and have no scheduling gates.
    pub(crate) pending: Vec<&'a Pod>,
    pub(crate) succeeded: Vec<&'a Pod>,
    pub(crate) failed: Vec<&'a Pod>,
    /// How many have scheduling gates.
    pub(crate) gated: usize,
    /// How many more members have succeeded, by their Jobs' count, than are in `succeeded`.
    succeeded_and_deleted: usize,
    /// The pods of the gang's other runs that have a node.
    pub(crate) other_runs: Vec<&'a Pod>,
    /// The pending pods of the gang's other runs, which wait for this one.
    pub(crate) later_runs: Vec<&'a Pod>,
}

impl<'a> UnitPods<'a> {
    /// `cluster` says which of the pods are assumed or bound.
    pub(crate) fn of(key: &UnitKey, store: &'a PodStore, cluster: &Cluster) -> Self {
        let mut pods = Self::default();
        for pod in store.members(key).filter(|pod| !pod.terminating) {
            match (cluster.occupant(&pod.uid), pod.phase) {
                (Some(occupant), _) if occupant.is_assumed() => pods.assumed.push(pod),
                (Some(_), _) => pods.bound.push(pod),
                (None, Phase::Succeeded) => pods.succeeded.push(pod),
                (None, Phase::Failed) => pods.failed.push(pod),
                (None, _) if pod.gated => pods.gated += 1,
                (None, _) => pods.pending.push(pod),
            }
        }
        // PodGroups of two kinds may have one name, and the members of one do not count for the other.
        let kind = |pod: &Pod| pod.gang_terms.as_ref().map(|terms| terms.kind());
        if let Some(own) = pods.pending.iter().chain(&pods.assumed).find_map(|pod| kind(pod)) {
            for list in [&mut pods.bound, &mut pods.succeeded, &mut pods.failed] {
                list.retain(|pod| kind(pod).is_none_or(|theirs| theirs == own));
            }
        }
        pods.read_spec(key, store);
        if key.is_group() {
            pods.keep_current_run(key, store);
            let unfinished = pods.on_nodes().chain(pods.pending.iter().copied());
            pods.succeeded_and_deleted =
                run::succeeded_and_deleted(unfinished, &pods.succeeded, store.jobs());
        }
        pods
    }

    /// The pods that have no node yet define the gang, as older ones may be of an earlier run.
    fn read_spec(&mut self, key: &UnitKey, store: &'a PodStore) {
        let Self { pending, assumed, bound, succeeded, failed, .. } = &*self;
        let newest = [pending, assumed, bound, succeeded, failed].into_iter().find(|list| !list.is_empty());
        let oldest_first = [succeeded, bound, assumed, pending].into_iter().flatten().copied();
        (self.group, self.quorum) =
            gang_spec::group_and_quorum(key, newest.into_iter().flatten().copied(), oldest_first, store);
        let in_subgroups = SubgroupCounts::new(self.group).map_or(0, |counts| counts.pods_lacking());
        self.quorum.members = self.quorum.members.max(in_subgroups);
    }

    fn keep_current_run(&mut self, key: &UnitKey, store: &'a PodStore) {
        let Self { pending, assumed, bound, succeeded, failed, .. } = &*self;
        let all = AllRuns { assumed, bound, pending, finished: [succeeded, failed] };
        let Some(run) = Run::current(&all, self.quorum.members, store.jobs()) else { return };
        for list in [&mut self.bound, &mut self.assumed] {
            self.other_runs.extend(list.extract_if(.., |pod| !run.includes(pod)));
        }
        self.later_runs.extend(self.pending.extract_if(.., |pod| !run.includes(pod)));
        for list in [&mut self.succeeded, &mut self.failed] {
            list.retain(|pod| run.includes(pod));
        }
        self.read_spec(key, store);
    }

    /// The bound and the assumed pods.
    pub(crate) fn on_nodes(&self) -> impl Iterator<Item = &'a Pod> {
        self.bound.iter().chain(&self.assumed).copied()
    }

    /// What the quorum lacks beside `members` and the pods that have succeeded.
    pub(crate) fn missing_beside(&self, members: impl Iterator<Item = &'a Pod>) -> Quorum {
        let no_role = Name::default();
        let deleted = std::iter::repeat_n(&no_role, self.succeeded_and_deleted.min(self.quorum.members));
        let mut subgroups = SubgroupCounts::new(self.group);
        let present = members.chain(self.succeeded.iter().copied()).inspect(|pod| {
            if let Some(counts) = &mut subgroups {
                counts.add(pod);
            }
        });
        let mut missing = self.quorum.remaining_after(present.map(role_of));
        missing.members = missing.members.max(subgroups.map_or(0, |counts| counts.pods_lacking()));
        missing.remaining_after(deleted)
    }

    /// How many more members need a node.
    pub(crate) fn shortfall(&self) -> Quorum {
        self.missing_beside(self.on_nodes())
    }

    /// Whether the quorum is met without the assumed pods.
    pub(crate) fn has_minimum_bound(&self) -> bool {
        self.missing_beside(self.bound.iter().copied()).is_met()
    }

    /// Whether some of the gang is bound, and too few of its members have a node.
    pub(crate) fn is_below_minimum(&self) -> bool {
        !self.bound.is_empty() && !self.shortfall().is_met()
    }

    /// Whether the gang is below its minimum because a pod that was placed with its bound members was never bound, or
    /// because its eviction was left half done. A gang that lost a member later, or is finishing, is not.
    pub(crate) fn is_partially_bound(&self, store: &PodStore, cluster: &Cluster) -> bool {
        let is_next_pending = |pod: &Pod| {
            let next = pod.next_in_commit.as_ref().and_then(|uid| store.pod(uid));
            next.is_some_and(|next| {
                next.node.is_none() && !next.terminating && cluster.occupant(&next.uid).is_none()
            })
        };
        let mut placed = self.bound.iter().chain(&self.succeeded).chain(&self.failed);
        self.is_below_minimum() && placed.any(|pod| is_being_evicted(pod) || is_next_pending(pod))
    }

    /// Whether some of the gang runs, and the commit that started it has been bound whole. It then stays started,
    /// whatever members it loses.
    pub(crate) fn has_started(&self, store: &PodStore) -> bool {
        let is_next_unbound = |pod: &Pod| {
            let next = pod.next_in_commit.as_ref().and_then(|uid| store.pod(uid));
            next.is_some_and(|next| next.node.is_none() && !next.terminating)
        };
        let mut placed = self.bound.iter().chain(&self.succeeded).chain(&self.failed);
        !self.bound.is_empty()
            && (self.has_minimum_bound() || !placed.any(|pod| is_being_evicted(pod) || is_next_unbound(pod)))
    }

    /// The largest minimum that the gang is known to have had. It is below the quorum if that has been raised since.
    pub(crate) fn minimum_reached(&self) -> usize {
        let reached = |pod: &&Pod| match (pod.minimum_at_commit, pod.term) {
            (Some(minimum), _) => minimum as usize,
            // Release 1 did not record it.
            (None, Some(_)) => usize::MAX,
            (None, None) => 0,
        };
        self.bound.iter().chain(&self.succeeded).map(reached).max().unwrap_or(0).min(self.quorum.members)
    }

    /// How many members a gang that has started lacks of the minimum that it once had.
    pub(crate) fn to_replace(&self, store: &PodStore) -> usize {
        let missing = self.shortfall().members;
        if missing == 0 || !self.has_started(store) {
            return 0;
        }
        missing.saturating_sub(self.quorum.members - self.minimum_reached())
    }

    /// Whether the gang is finishing or being deleted, so that no member is expected any more.
    pub(crate) fn is_ending(&self) -> bool {
        let has_head_succeeded =
            self.succeeded.iter().any(|pod| pod.is_head) && !self.on_nodes().any(|pod| pod.is_head);
        has_head_succeeded || self.on_nodes().next().is_none() && self.other_runs.is_empty()
    }

    /// Whether the members on nodes name a PodGroup that does not exist.
    pub(crate) fn has_lost_group(&self) -> bool {
        let terms = self.on_nodes().find_map(|pod| pod.gang_terms.as_ref());
        self.group.is_none() && terms.is_some_and(|terms| terms.kind().is_some())
    }

    /// Whether the gang is to be evicted whole if a member cannot be replaced.
    pub(crate) fn evicts_if_broken(&self) -> bool {
        let mut members = self.on_nodes().chain(self.pending.iter().copied());
        self.group.is_some_and(|group| group.terms.evicts_if_broken)
            || members.any(|pod| pod.gang_terms.as_ref().is_some_and(|terms| terms.evicts_if_broken))
    }

    /// The gang's topology keys, node selector and sort rules.
    pub(crate) fn affinity(&self, store: &PodStore) -> Result<Affinity, Condition> {
        let mut affinity = gang_spec::affinity(self.group, &self.pending, [&self.bound, &self.assumed])?;
        if let Some(group) = self.group {
            gang_spec::add_kai_topology(
                &mut affinity,
                group.terms.topology_constraint.as_ref(),
                group,
                store,
            )?;
            gang_spec::add_network_topology(
                &mut affinity,
                group.terms.network_topology.as_ref(),
                group,
                store,
            )?;
        }
        Ok(affinity)
    }

    /// Says of a node whether the gang's topology and node selector allow it beside the bound members.
    pub(crate) fn allows_node<'c>(
        &self,
        store: &PodStore,
        cluster: &'c Cluster,
    ) -> impl Fn(&Name) -> bool + use<'c> {
        let anchors = Vec::from_iter(self.bound.first().and_then(|pod| pod.node.clone()));
        let unit = Unit { affinity: self.affinity(store).unwrap_or_default(), anchors, ..Unit::default() };
        move |node| unit.check_affinity(std::iter::once(node), cluster).is_ok()
    }

    /// The value of the PodGroup's PriorityClass, or else the highest priority of `pods`.
    pub(crate) fn priority<'b>(&self, pods: impl Iterator<Item = &'b Pod>, store: &PodStore) -> i32 {
        let of_class = self.group.and_then(|group| store.priority_of(group.terms.priority_class.as_ref()?));
        of_class.or_else(|| pods.map(|pod| pod.priority).max()).unwrap_or(0)
    }

    /// What a preemptor must know of the gang. `None` if no member has a node, or if the gang's PodGroup or priority
    /// cannot be listed: it could then be cut below its minimum, or preempted by a unit of lower priority.
    pub(crate) fn as_gang(&self, store: &PodStore) -> Option<Gang> {
        let members = || self.on_nodes().chain(self.other_runs.iter().copied());
        let member = members().min_by_key(|pod| pod.priority)?;
        let mut quorum = self.missing_beside(std::iter::empty());
        // Schedulers cannot tell runs apart, so one run's members must not count as another's surplus.
        if !self.other_runs.is_empty() {
            quorum.members = quorum.members.max(members().count());
        }
        // Without a class, members keep their own priorities. But a pending member lends its priority to the others
        // when they preempt, so they have it as victims too: else they and their victims would evict each other.
        let priority = self.priority(self.pending.iter().copied().chain([member]), store);
        store.unsynced_kinds().knows_group(member, self.group).then_some(Gang { quorum, priority })
    }
}

/// Whether a leader has marked the pod for eviction.
fn is_being_evicted(pod: &Pod) -> bool {
    pod.disruption
        .as_ref()
        .and_then(Reason::of)
        .is_some_and(|reason| reason.pod_stage() == PodStage::Evicting)
}
