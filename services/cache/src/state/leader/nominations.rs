//! Units for which pods are being evicted.
//!
//! The room is reserved where the plan put the unit, and the unit may not preempt again until its victims have
//! gone. It is then decided afresh, and may go wherever fits. A new leader knows nothing of this, but the victims
//! are leaving by then, and a scheduler counts on such pods before it evicts any others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{Cluster, Member, Name, NodeId, Occupant, Place, Preemption, Purpose, Unit, Violation};

use super::{Leader, PodRef, queue::Cause, reservations::replace};
use crate::state::{
    ClusterState, PodStore,
    store::{PREEMPTED, condition},
};

/// After this long, victims that are still there are taken for stuck.
const PATIENCE: Duration = Duration::from_secs(600);
/// How long a node's report may go on showing zones as a victim's. Exporters commonly write once a minute.
const REPORT_LAG: Duration = Duration::from_secs(90);

pub(super) struct Nomination {
    unit: Arc<Unit>,
    /// By node: indices into the unit's members.
    members: BTreeMap<Name, Vec<usize>>,
    /// The plan counts on NUMA zones, which are free only once the node reports it.
    needs_report: bool,
    /// Their UIDs. Those from `remaining` on have gone.
    victims: Vec<Name>,
    remaining: usize,
    why: Condition,
    deadline: Instant,
}

impl Leader {
    pub(super) fn preempt(
        &mut self,
        unit: &Arc<Unit>,
        place: &Place,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> Result<(), Violation> {
        let key = &unit.key;
        unit.check_victims(&place.victims, std::iter::empty(), cluster_state.cluster())?;
        let allocations = cluster_state.check(unit, place)?;
        let groups = victim_groups(&place.victims, cluster_state.cluster());
        for pod in groups.iter().flatten() {
            cluster_state.assume_evicted(&pod.uid);
            self.gang_changed(&pod.uid, cluster_state.cluster());
        }
        // The preemptor's name is not for those who may read only the victim's namespace.
        let verdict = condition(PREEMPTED, &format!("preempted for a unit of priority {}", unit.priority));
        self.disruption.preempt(&place.victims, groups, verdict);

        self.end_nomination(key, "given up", cluster_state);
        self.stop_starving(key, "given up", cluster_state);
        self.late_members.remove(key);
        let needs_report = allocations.iter().any(|allocation| !allocation.zones.is_empty());
        let indices: HashMap<_, _> = unit.members.iter().enumerate().map(|(at, it)| (&it.uid, at)).collect();
        let (reservation, mut members) =
            (unit.reservation(Purpose::Preempting), BTreeMap::<_, Vec<_>>::new());
        let mut occupants = Vec::from_iter(reservation.clone().occupants(&place.resources_by_node(unit)));
        for (placement, allocation) in place.placements.iter().zip(allocations) {
            let Some(&index) = indices.get(&placement.uid) else { continue };
            let hold = unit.assumed_pod(&unit.members[index], placement.node.clone(), allocation);
            occupants.push(reservation.clone().nominated_pod(hold));
            members.entry(placement.node.clone()).or_default().push(index);
            self.notices.nominate(&placement.uid, Some(placement.node.clone()));
        }
        replace(key, occupants.into_iter(), cluster_state);

        let remaining = place.victims.len();
        let why = condition(
            "Unschedulable",
            &format!("its room is reserved, and it waits for {remaining} preempted pod(s) to go"),
        );
        self.notices.post_all(unit, store, &why, now);
        let (unit, victims, deadline) = (unit.clone(), place.victims.clone(), now + PATIENCE);
        let nomination = Nomination { unit, members, needs_report, victims, remaining, why, deadline };
        self.nominations.insert(key.clone(), nomination);
        self.changed.insert(key.clone());
        Ok(())
    }

    /// Why the unit waits, if it is for its victims.
    pub(super) fn awaits_victims(&self, key: &Name) -> Option<&Condition> {
        self.nominations
            .get(key)
            .filter(|nomination| nomination.needs_report || nomination.remaining > 0)
            .map(|nomination| &nomination.why)
    }

    /// Whether the unit may preempt now, given that its pods' policy is `own`.
    pub(super) fn preemption(&self, key: &Name, own: Preemption) -> Preemption {
        match own {
            _ if self.awaits_victims(key).is_some() => Preemption::Never,
            Preemption::Allowed if self.waited_in_vain.contains(key) => Preemption::OfStaying,
            own => own,
        }
    }

    /// These victims could not be evicted, so every plan that counts on one of them has failed.
    pub(super) fn preemption_failed(
        &mut self,
        victims: &[Name],
        refusal: Option<(Name, String)>,
        cluster_state: &mut ClusterState,
        now: Instant,
    ) {
        self.cancel_evictions(victims, cluster_state);
        let victims = HashSet::from_iter(victims);
        let failed =
            self.nominations.iter().filter(|(_, it)| it.victims.iter().any(|uid| victims.contains(uid)));
        for key in Vec::from_iter(failed.map(|(key, _)| key.clone())) {
            if let Some((victim, words)) = refusal.clone() {
                self.exclusions.spare(&key, victim, words, now);
            }
            self.end_nomination(&key, "given up", cluster_state);
            self.queue.requeue(&key, Cause::Fault, now);
        }
    }

    pub(super) fn review_nominations(&mut self, cluster_state: &mut ClusterState, now: Instant) {
        let since = std::mem::replace(&mut self.nominations_reviewed, cluster_state.events().position());
        if self.nominations.is_empty() {
            return;
        }
        let events = cluster_state.events().since(since).into_iter().flatten();
        for node in BTreeSet::from_iter(events.filter_map(|(_, event)| event.node().cloned())) {
            let Some(id) = cluster_state.cluster().id(&node) else { continue };
            let reserved = cluster_state.cluster().reserved_on(id).filter_map(Occupant::reservation);
            // The lowest priority first, as ending one may leave enough for the others.
            for (_, key) in BTreeSet::from_iter(reserved.map(|it| (it.priority, it.unit.clone()))) {
                if self
                    .nominations
                    .get(&key)
                    .is_some_and(|it| !it.can_use(&node, id, cluster_state.cluster()))
                {
                    self.end_nomination(&key, "given up", cluster_state);
                }
            }
        }
        let mut lapsed = Vec::new();
        for (key, nomination) in &mut self.nominations {
            if nomination.drop_gone(cluster_state.cluster()) {
                nomination.deadline = now + REPORT_LAG;
                self.changed.insert(key.clone());
            }
            if nomination.deadline <= now {
                if nomination.remaining > 0 {
                    self.waited_in_vain.insert(key.clone());
                }
                lapsed.push(key.clone());
            }
        }
        for key in lapsed {
            self.end_nomination(&key, "lapsed", cluster_state);
        }
    }

    /// Victims that no other unit counts on, and that have not begun to go, stay.
    pub(super) fn end_nomination(
        &mut self,
        key: &Name,
        outcome: &'static str,
        cluster_state: &mut ClusterState,
    ) {
        let Some(Nomination { unit, victims, .. }) = self.nominations.remove(key) else { return };
        for member in &unit.members {
            self.notices.nominate(&member.uid, None);
        }
        let staying = self.disruption.release(&victims);
        self.cancel_evictions(&staying, cluster_state);
        self.unreserve(key, outcome, cluster_state);
    }

    fn cancel_evictions(&mut self, uids: &[Name], cluster_state: &mut ClusterState) {
        for uid in uids {
            cluster_state.cancel_eviction(uid);
            self.gang_changed(uid, cluster_state.cluster());
        }
    }

    fn gang_changed(&mut self, member: &Name, cluster: &Cluster) {
        if let Some(pod) =
            cluster.occupant(member).and_then(Occupant::pod_info).filter(|pod| !pod.gang.is_empty())
        {
            self.changed.insert(pod.gang.clone());
        }
    }
}

impl Nomination {
    /// Whether the node will take its members once the pods that are leaving have gone.
    fn can_use(&self, node: &Name, id: NodeId, cluster: &Cluster) -> bool {
        let mut members =
            self.members.get(node).into_iter().flatten().map(|&index| &self.unit.members[index]);
        let is_in_the_way = |other: &Occupant| match other.reservation() {
            Some(kept) => kept.unit == self.unit.key || !self.unit.may_take(kept),
            None => !other.pod_info().is_some_and(|pod| pod.is_leaving),
        };
        let will_be_free = |name: &Name| {
            let going = cluster.occupants_on(id).filter(|other| !is_in_the_way(other));
            cluster.slack(id, name)
                + going.filter_map(|it| it.requests.get(name)).map(i128::from).sum::<i128>()
                >= 0
        };
        members.all(|Member { template, .. }| {
            cluster.check_static_filters(template, id).is_ok()
                && template.requests.iter().all(|(name, amount)| amount == 0 || will_be_free(name))
        })
    }

    /// Says whether the last of its victims has just gone.
    fn drop_gone(&mut self, cluster: &Cluster) -> bool {
        let had_any = self.remaining > 0;
        while self.remaining > 0 && cluster.occupant(&self.victims[self.remaining - 1]).is_none() {
            self.remaining -= 1;
        }
        had_any && self.remaining == 0
    }
}

/// The victims that are not yet leaving, in order. A gang that goes whole is one group, and any other pod is its own.
fn victim_groups(victims: &[Name], cluster: &Cluster) -> Vec<Vec<PodRef>> {
    let going = HashSet::from_iter(victims);
    let (mut groups, mut gangs) = (Vec::<Vec<_>>::new(), HashMap::<&Name, Option<usize>>::default());
    for uid in victims {
        let pod = cluster.occupant(uid).and_then(Occupant::pod_info);
        let Some(pod) = pod.filter(|pod| !pod.is_leaving) else { continue };
        let of_gang = *gangs.entry(&pod.gang).or_insert_with(|| {
            let mut members = cluster.gang_members(&pod.gang);
            (!pod.gang.is_empty() && members.all(|(member, _)| going.contains(&member.uid)))
                .then_some(groups.len())
        });
        let pod = PodRef { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: uid.clone() };
        match of_gang.and_then(|index| groups.get_mut(index)) {
            Some(group) => group.push(pod),
            None => groups.push(vec![pod]),
        }
    }
    groups
}
