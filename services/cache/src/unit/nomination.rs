//! A unit for which pods are being preempted.
//!
//! Resources are reserved on its nominated nodes, and it may not preempt again until its victims have gone. It is then
//! scheduled again, and may go wherever it fits. A new leader knows no nominations. But the victims are terminating by
//! then, and a scheduler counts on terminating pods before it evicts any others.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{
    Allocation, Cluster, Horizon, LimitKind, Name, NodeId, Occupant, Place, PodDevices, PodInfo, Purpose,
    Unit, derived_labels,
};

use crate::{
    reason::{HAS_MOVES, Reason},
    writes::PodRef,
};

/// A unit waits no longer than this for its victims, whatever their grace periods.
const VICTIM_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a node's report may go on showing NUMA zones as a victim's. Exporters commonly write once a minute.
const REPORT_LAG: Duration = Duration::from_secs(90);

#[derive(Debug)]
pub(crate) struct Nomination {
    unit: Arc<Unit>,
    /// By node: indices into the unit's members.
    members: BTreeMap<Name, Vec<usize>>,
    /// The placement counts on NUMA zones or devices, which are free only once the node reports that or the victims'
    /// claims have been cleared.
    needs_report: bool,
    /// UIDs.
    victims: Vec<Name>,
    /// Only the first so many victims may still exist.
    victims_left: usize,
    /// Some victim is in no queue, so its replacement does not keep out of what queues have reserved.
    has_unqueued_victim: bool,
    condition: Condition,
    deadline: Instant,
}

impl Nomination {
    /// Returns it with the occupants that make up its reservation. `allocations` has one for each placement.
    pub(crate) fn new(
        unit: &Arc<Unit>,
        place: &Place,
        allocations: Vec<(Allocation, PodDevices)>,
        cluster: &Cluster,
        now: Instant,
    ) -> (Self, Vec<Occupant>) {
        let needs_report = allocations
            .iter()
            .any(|(allocation, devices)| !allocation.zones.is_empty() || !devices.claims.is_empty());
        let indices: HashMap<_, _> = unit.members.iter().enumerate().map(|(at, it)| (&it.uid, at)).collect();
        let reservation = unit.reservation(Purpose::Preempting);
        let mut occupants = Vec::from_iter(reservation.clone().occupants(&place.resources_by_node(unit)));
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (placement, (allocation, devices)) in place.placements.iter().zip(allocations) {
            let Some(&index) = indices.get(&placement.uid) else { continue };
            let assumed = unit.assumed_pod(&unit.members[index], placement.node.clone(), allocation);
            occupants.push(
                reservation.clone().nominated_pod(assumed.with_devices(&devices.claims, &devices.charge)),
            );
            members.entry(placement.node.clone()).or_default().push(index);
        }
        let victims_left = place.victims.len();
        let mut victims = place.victims.iter().filter_map(|uid| cluster.occupant(uid)?.pod_info());
        let nomination = Self {
            unit: unit.clone(),
            members,
            needs_report,
            victims: place.victims.clone(),
            victims_left,
            has_unqueued_victim: victims.any(|pod| derived_labels::queue_of(&pod.labels).is_none()),
            condition: Reason::Unschedulable.with(format!(
                "waiting for {victims_left} preempted pod(s) to terminate; their resources are reserved"
            )),
            deadline: now + VICTIM_TIMEOUT,
        };
        (nomination, occupants)
    }

    /// The same, where the victims are moved and not preempted.
    pub(crate) fn by_moves(self) -> Self {
        let message = format!("waiting for {} {HAS_MOVES}; their resources are reserved", self.victims.len());
        Self { condition: Reason::Unschedulable.with(message), ..self }
    }

    /// The condition for the unit's pods, while the victims' resources are not known to be free.
    pub(crate) fn waiting_condition(&self) -> Option<&Condition> {
        (self.needs_report || self.has_victims_left()).then_some(&self.condition)
    }

    /// Whether the unit is over a limit only until pods have terminated. A plan may count on pods that were terminating
    /// anyway.
    pub(super) fn waits_for_limit(&self, cluster: &Cluster) -> bool {
        self.over_limit(Horizon::Now, cluster).is_some()
            && self.over_limit(Horizon::AfterTermination, cluster).is_none()
    }

    /// Whether pods in no queue were evicted for the unit, and others have since taken what it needs beside the amounts
    /// that queues have reserved. They may be on any node.
    pub(super) fn has_lost_unreserved_capacity(&self, cluster: &Cluster) -> bool {
        self.has_unqueued_victim
            && self.over_limit(Horizon::AfterTermination, cluster) == Some(LimitKind::ReservedByOthers)
    }

    fn over_limit(&self, horizon: Horizon, cluster: &Cluster) -> Option<LimitKind> {
        let request = self.unit.queue_request(cluster.queues())?;
        Some(self.unit.check_limits(&request, horizon, cluster).err()?.kind)
    }

    /// The UID and node of each member that has a nominated node.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (&Name, &Name)> {
        let members = &self.unit.members;
        self.members
            .iter()
            .flat_map(move |(node, indices)| indices.iter().map(move |&at| (&members[at].uid, node)))
    }

    /// The UIDs of all the unit's members.
    pub(super) fn members(&self) -> impl Iterator<Item = &Name> {
        self.unit.members.iter().map(|member| &member.uid)
    }

    pub(super) fn victims(&self) -> &[Name] {
        &self.victims
    }

    pub(super) fn into_victims(self) -> Vec<Name> {
        self.victims
    }

    pub(super) fn has_victims_left(&self) -> bool {
        self.victims_left > 0
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Only the last victim is looked up, which is enough to notice when all have gone.
    pub(super) fn has_newly_deleted_victim(&self, cluster: &Cluster) -> bool {
        self.victims[..self.victims_left].last().is_some_and(|uid| cluster.occupant(uid).is_none())
    }

    /// Says whether the last of the victims has just gone.
    pub(super) fn note_deleted_victims(&mut self, cluster: &Cluster, now: Instant) -> bool {
        while self.has_newly_deleted_victim(cluster) {
            self.victims_left -= 1;
            if self.victims_left == 0 {
                self.deadline = now + REPORT_LAG;
                return true;
            }
        }
        false
    }

    /// Whether the node will fit the members that are nominated to it, once its terminating pods have gone. A pod
    /// that is stuck may never go.
    pub(super) fn will_fit(&self, node: &Name, id: NodeId, cluster: &Cluster) -> bool {
        let usable = self.unit.usable_reservations(cluster);
        let gives_way = |other: &&Occupant| match other.reservation() {
            Some(reservation) => reservation.unit != self.unit.key && usable.includes(reservation, cluster),
            None => other.pod_info().is_some_and(|pod| pod.is_terminating() && !pod.is_stuck()),
        };
        let mut stuck = cluster.occupants_on(id).filter(|it| it.pod_info().is_some_and(PodInfo::is_stuck));
        if self.members.contains_key(node) && stuck.any(|pod| self.victims.contains(&pod.uid)) {
            return false;
        }
        let will_be_free = |resource: &Name| {
            let freed = cluster.occupants_on(id).filter(gives_way).filter_map(|it| it.requests.get(resource));
            cluster.signed_free(id, resource) + freed.map(i128::from).sum::<i128>() >= 0
        };
        self.members.get(node).into_iter().flatten().all(|&index| {
            let spec = self.unit.members[index].spec();
            cluster.check_static_filters(spec, id).is_ok()
                && spec.requests.iter().all(|(resource, amount)| amount == 0 || will_be_free(resource))
        })
    }
}

/// The victims to evict, [in batches](Cluster::eviction_batches).
pub(crate) fn eviction_batches(victims: &[Name], cluster: &Cluster) -> Vec<Vec<PodRef>> {
    let pod_ref = |victim: &Occupant| {
        let pod = victim.pod_info()?;
        Some(PodRef { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: victim.uid.clone() })
    };
    cluster
        .eviction_batches(victims)
        .into_iter()
        .map(|batch| batch.into_iter().filter_map(pod_ref).collect())
        .collect()
}
