//! The binding cycle: assumes the pods of an accepted placement, runs its pre-bind steps, and binds them.
//!
//! ```text
//! assume ──▶ pre-bind steps ──▶ bind ──▶ the watch shows the pod bound
//!                 │ fail          │ denied
//!                 └──▶ forget ◀───┘
//! ```
//!
//! An assumed pod takes its resources in the cluster state. It stays assumed until the watch shows it bound or deleted,
//! or it is forgotten. So a bind whose outcome is unknown never frees its node.

mod commit_order;
mod devices;
pub(crate) mod late;
mod pre_bind;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashSet;
use ullage_k8s::Condition;
use ullage_mesh::Span;
use ullage_model::{
    Allocation, Change, Cluster, Name, NodeResources, Occupant, Place, PodDevices, Purpose, Resources, Unit,
    batch,
};

pub(crate) use self::{commit_order::CommitOrder, pre_bind::PreBindFailure};
use self::{
    devices::DeviceBinding,
    pre_bind::{PreBind, PreBindStep},
    volumes::VolumeBinding,
};
use crate::{
    claims::{ClaimUpdater, Finished},
    cluster_state::ClusterState,
    context::Context,
    key::{CommitId, UnitKey},
    queues::membership,
    reason::Reason,
    store::occupant,
    throttle::Throttle,
    writes::{Bind, ClaimResult, ClaimUser, Write},
};

/// The pre-bind steps that these binds need. To add a kind of step, implement [`PreBindStep`] and list it here.
fn pre_bind_steps(
    unit: &UnitKey,
    binds: &[Bind],
    claims: Vec<(Name, Name)>,
    cx: &Context,
) -> Vec<Box<dyn PreBindStep>> {
    [VolumeBinding::for_binds(unit, binds, cx), DeviceBinding::for_claims(claims, cx)]
        .into_iter()
        .flatten()
        .collect()
}

/// By node: the key of the starving unit whose reservation `place` uses only because it ends in time.
fn backfilled(unit: &Unit, place: &Place, cluster: &Cluster) -> BTreeMap<Name, Name> {
    if cluster.backfill_dates().is_empty() {
        return BTreeMap::new();
    }
    let usable = unit.usable_reservations(cluster);
    let on_node = |taken: NodeResources| {
        let id = cluster.id(&taken.node)?;
        cluster.check_free(id, &taken.resources, |it| usable.includes(it, cluster)).err()?;
        let starving = cluster
            .reserved_on(id)
            .filter_map(Occupant::reservation)
            .find(|it| it.purpose == Purpose::Starving)?;
        Some((taken.node, starving.unit.clone()))
    };
    place.resources_by_node(unit).into_iter().filter_map(on_node).collect()
}

fn unlisted(requests: &Resources, node: &str, cluster: &Cluster) -> Option<Resources> {
    let id = requests.any_reclaimed().then(|| cluster.id(node))??;
    batch::unlisted(requests, &cluster.node(id)?.allocatable, &cluster.allocatable(id))
}

/// The pods that are assumed, and how far the bind of each has got.
#[derive(Debug)]
pub(crate) struct BindingCycle {
    last_commit: CommitId,
    /// UIDs.
    assumed: HashSet<Name>,
    pre_binds: BTreeMap<UnitKey, PreBind>,
    /// Something that a pre-bind step may wait for has changed.
    are_pre_binds_stale: bool,
    pre_bind_throttle: Throttle,
    /// The units whose own claims have changed, which need not wait for the throttle.
    due: BTreeSet<UnitKey>,
    claims: ClaimUpdater,
    /// The UIDs of the pods whose binds have been started, and are neither answered nor stalled.
    unanswered: HashSet<Name>,
    writes: Vec<Write>,
}

/// A commit whose pre-bind steps have ended.
pub(crate) struct PreBindResult {
    pub(crate) key: UnitKey,
    /// The UIDs of its pods.
    pub(crate) pods: Vec<Name>,
    /// `None` if the steps succeeded, and the binds have been started.
    pub(crate) failure: Option<PreBindFailure>,
}

impl BindingCycle {
    pub(crate) fn new(term: u64) -> Self {
        Self {
            last_commit: CommitId { term, number: 0 },
            assumed: HashSet::default(),
            pre_binds: BTreeMap::new(),
            are_pre_binds_stale: false,
            pre_bind_throttle: Throttle::default(),
            due: BTreeSet::new(),
            claims: ClaimUpdater::default(),
            unanswered: HashSet::default(),
            writes: Vec::new(),
        }
    }

    /// Assumes the pods of a placement that has passed its checks, and starts their binds or their pre-bind steps.
    /// In the latter case, returns any condition that the pods are to show meanwhile.
    pub(crate) fn assume(
        &mut self,
        unit: &Unit,
        (place, order): (&Place, &CommitOrder),
        allocations: Vec<(Allocation, PodDevices)>,
        span: &Span,
        cx: &mut Context,
    ) -> Option<Condition> {
        self.last_commit.number += 1;
        let (mut binds, mut claims) = (Vec::new(), Vec::new());
        let backfilled = backfilled(unit, place, cx.cluster);
        cx.metrics.backfills.inc_by((!backfilled.is_empty()).into());
        for (placement, (allocation, devices)) in place.placements.iter().zip(allocations) {
            let Some(pod) = cx.store.pod(&placement.uid) else { continue };
            binds.push(Bind {
                pod: pod.into(),
                node: placement.node.clone(),
                commit: self.last_commit,
                next: order.next_after(&pod.uid),
                minimum: order.minimum(),
                queue: unit.queue().cloned(),
                zones: allocation.zones.clone(),
                backfilled_for: backfilled.get(&placement.node).cloned(),
                unlisted: unlisted(&pod.spec().requests, &placement.node, cx.cluster),
                commit_span: span.as_parent(),
            });
            self.assumed.insert(pod.uid.clone());
            let keys = self.claims.reserve(pod, &placement.node, devices, self.last_commit, cx);
            claims.extend(keys.into_iter().map(|key| (key, pod.uid.clone())));
            let mut assumed = occupant(pod, placement.node.clone(), allocation);
            if let Some(info) = assumed.pod.as_mut().map(Arc::make_mut) {
                info.labels = cx.store.with_end(info.labels.clone(), pod);
                if let Some(queue) = unit.queue() {
                    info.labels =
                        membership::labels_in(queue, &info.labels, cx.store.is_non_preemptible(pod));
                }
            }
            cx.cluster.apply(Change::Occupant(assumed));
        }
        let key = UnitKey::of(unit);
        let steps = pre_bind_steps(&key, &binds, claims, cx);
        if steps.is_empty() {
            self.start(binds);
            return None;
        }
        let condition = steps.iter().find_map(|step| step.condition());
        let deadline = cx.now + cx.timeouts.pre_bind;
        self.pre_binds.insert(key.clone(), PreBind::new(unit.priority, binds, steps, deadline));
        self.due.insert(key);
        condition
    }

    /// Stops assuming the pod, which frees its resources. Its devices are free once its claims have been written.
    pub(crate) fn forget(&mut self, uid: &Name, cx: &mut Context) {
        self.assumed.remove(uid);
        cx.cluster.apply(Change::OccupantRemoved(uid.clone()));
        if let Some(pod) = cx.store.pod(uid).filter(|pod| pod.node.is_none()) {
            self.claims.release(pod, false, cx);
        }
    }

    pub(crate) fn claims(&self) -> &ClaimUpdater {
        &self.claims
    }

    pub(crate) fn claims_mut(&mut self) -> &mut ClaimUpdater {
        &mut self.claims
    }

    pub(crate) fn claim_written(&mut self, result: ClaimResult, cx: &mut Context) {
        let Some(Finished { users, error }) = self.claims.finish(result, cx) else { return };
        for ClaimUser { unit, commit, .. } in users {
            match (commit, &error) {
                (None, _) => {}
                (Some(commit), Some(error)) => {
                    self.fail_pre_bind(&unit, commit, Reason::DeviceBindingFailed, error.clone())
                }
                (Some(_), None) => self.recheck_pre_bind(&unit),
            }
        }
    }

    pub(crate) fn forget_all(self, cluster: &mut ClusterState) {
        let mut uids = Vec::from_iter(self.assumed);
        uids.sort_unstable();
        for uid in uids {
            cluster.apply(Change::OccupantRemoved(uid));
        }
    }

    /// The watch shows the pod bound or deleted. Says whether it was assumed.
    pub(crate) fn observe(&mut self, uid: &Name, units: &[Option<UnitKey>]) -> bool {
        let was_assumed = self.assumed.remove(uid);
        self.are_pre_binds_stale |= was_assumed && units.iter().flatten().any(|key| self.is_pre_binding(key));
        was_assumed
    }

    /// Says whether the bind was still counted as unanswered.
    pub(crate) fn mark_answered(&mut self, uid: &Name) -> bool {
        self.unanswered.remove(uid)
    }

    pub(crate) fn is_assumed(&self, uid: &Name) -> bool {
        self.assumed.contains(uid)
    }

    pub(crate) fn assumed_count(&self) -> usize {
        self.assumed.len()
    }

    /// The binds that are under way, and the writes to claims that others wait for.
    pub(crate) fn unanswered_count(&self) -> usize {
        self.unanswered.len() + self.claims.reserving()
    }

    pub(crate) fn is_pre_binding(&self, key: &UnitKey) -> bool {
        self.pre_binds.contains_key(key)
    }

    /// An object that a pre-bind step may wait for has changed.
    pub(crate) fn recheck_pre_binds(&mut self) {
        self.are_pre_binds_stale = true;
    }

    /// The same, for one unit's steps.
    pub(crate) fn recheck_pre_bind(&mut self, key: &UnitKey) {
        if self.is_pre_binding(key) {
            self.due.insert(key.clone());
        }
    }

    pub(crate) fn fail_pre_bind(&mut self, key: &UnitKey, commit: CommitId, reason: Reason, error: String) {
        if let Some(pre_bind) = self.pre_binds.get_mut(key).filter(|it| it.is_for(commit)) {
            pre_bind.fail(Some(reason), error);
            self.due.insert(key.clone());
        }
    }

    /// Fails the pre-bind of a commit of lower priority that keeps `unit` off a node. None of its pods runs yet, so
    /// nothing is evicted.
    pub(crate) fn preempt_pre_bind(&mut self, unit: &Unit, cluster: &Cluster) {
        if let Some(pre_bind) = self.pre_binds.values_mut().find(|it| it.blocks(unit, cluster)) {
            pre_bind.fail(None, "its node went to a pod of higher priority before it could be bound".into());
            self.are_pre_binds_stale = true;
        }
    }

    /// Advances the pre-bind steps, and returns the commits whose steps have ended.
    pub(crate) fn advance_pre_binds(&mut self, cx: &Context) -> Vec<PreBindResult> {
        let are_all_due =
            self.pre_bind_throttle.is_due(cx.now) && std::mem::take(&mut self.are_pre_binds_stale);
        if are_all_due {
            self.pre_bind_throttle = Throttle::after(self.pre_binds.values().map(PreBind::len).sum(), cx.now);
        }
        let named = std::mem::take(&mut self.due);
        let due = self
            .pre_binds
            .extract_if(.., |key, it| are_all_due || it.has_timed_out(cx.now) || named.contains(key));
        let mut results = Vec::new();
        for (key, mut pre_bind) in Vec::from_iter(due) {
            let Some(result) = pre_bind.advance(cx, &mut self.writes) else {
                self.pre_binds.insert(key, pre_bind);
                continue;
            };
            let binds = pre_bind.into_binds();
            let pods = binds.iter().map(|bind| bind.pod.uid.clone()).collect();
            if result.is_ok() {
                self.start(binds);
            }
            results.push(PreBindResult { key, pods, failure: result.err() });
        }
        results
    }

    /// The binds, and then the other writes, since the last call.
    pub(crate) fn take_writes(&mut self, cx: &Context) -> Vec<Write> {
        self.claims.add_due(&mut self.writes, cx);
        self.writes.sort_by_key(|write| !matches!(write, Write::Bind(_)));
        std::mem::take(&mut self.writes)
    }

    fn start(&mut self, binds: Vec<Bind>) {
        self.unanswered.extend(binds.iter().map(|bind| bind.pod.uid.clone()));
        self.writes.extend(binds.into_iter().map(Write::Bind));
    }
}
