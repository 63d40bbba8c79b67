//! Judges schedulers' decisions, and commits those that hold.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_mesh::{Span, clip};
use ullage_mirror::{Malformed, Wire};
use ullage_model::{Change, Name, Place, Unit, Violation, Wait, WaitReason};
use ullage_proto::cache::{Decision, Refusal, RefusalReason, Wake, decision::Outcome};

use super::{
    Bind, Leader, SchedulerId,
    dispatch::InFlightAssignment,
    queue::{Cause, Failure},
    repairs::Repair,
};
use crate::state::{
    ClusterState, PodStore,
    store::{UnitPods, condition, occupant, role_of},
};

impl Leader {
    pub(in crate::state) fn decide(
        &mut self,
        id: SchedulerId,
        decisions: Vec<Decision>,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        self.dispatch.receive(id, decisions, now);
        self.judge_due(cluster_state, store, now);
    }

    /// Judges the decisions that no longer wait for a more urgent unit's.
    pub(super) fn judge_due(&mut self, cluster_state: &mut ClusterState, store: &PodStore, now: Instant) {
        while let Some((id, decision, in_flight)) = self.dispatch.next_decision(now) {
            let decision_id = decision.id;
            let result = self.judge(decision, in_flight, cluster_state, store, now);
            self.metrics.decisions.count(match &result {
                Ok(outcome) => outcome,
                Err(refusal) if refusal.reason() == RefusalReason::Stale => "stale",
                Err(refusal) if refusal.reason() == RefusalReason::Conflict => "conflict",
                Err(_) => "invalid",
            });
            self.dispatch.verdict(id, decision_id, result.err());
        }
    }

    /// Takes all of a decision or none of it. Returns the name of its outcome.
    fn judge(
        &mut self,
        decision: Decision,
        in_flight: Option<InFlightAssignment>,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> Result<&'static str, Refusal> {
        let stale = |why: &str| refusal(RefusalReason::Stale, why);
        let in_flight =
            in_flight.ok_or_else(|| stale("this scheduler does not have that generation of the unit"))?;
        let key = &in_flight.key;
        if self.changed.remove(key) {
            self.refresh(key, cluster_state, store, now);
        }
        let unit =
            self.queue.assigned(key, decision.generation).ok_or_else(|| stale("the unit has changed"))?;
        let parent = if decision.traceparent.is_empty() {
            in_flight.span.clone()
        } else {
            Span::remote(&decision.traceparent)
        };

        let result = match decision.outcome {
            _ if decision.term != self.term => Err(stale("the term is not this leader's")),
            None => Err(refusal(RefusalReason::Invalid, "the decision has no outcome that this cache knows")),
            Some(Outcome::Place(_))
                if self.is_repairing() && !self.repairs.get(key).is_some_and(Repair::is_completing) =>
            {
                self.queue.requeue(key, Cause::Undecided, now);
                return Err(stale("a part-bound gang gets room first"));
            }
            Some(Outcome::Place(place)) => {
                let place = Place::from_wire(place).map_err(malformed);
                let nodes = place.iter().flat_map(|place| &place.placements).map(|placement| &placement.node);
                if self.queue.make_yield(key, nodes, cluster_state, now) {
                    return Err(refusal(RefusalReason::Conflict, "a more urgent unit gets room first"));
                }
                let span = parent.child("cache.commit");
                let result = place.and_then(|place| match place.victims.is_empty() {
                    true => self.commit(&unit, &place, &span, cluster_state, store, now).map(|()| "placed"),
                    false => self
                        .preempt(&unit, &place, cluster_state, store, now)
                        .map(|()| "preempting")
                        .map_err(violated),
                });
                result.inspect_err(|refusal| span.fail(&refusal.message))
            }
            Some(Outcome::Wait(wait)) => {
                let _span = parent.child("cache.park");
                let is_conclusive =
                    wait.wake_on().any(|wake| wake == Wake::NothingElse) && wait.retry_after_seconds == 0;
                Wait::from_wire(wait).map_err(malformed).and_then(|wait| {
                    let failure = Failure { wait: wait.into(), is_conclusive, position: in_flight.position };
                    self.park(&unit, failure, &in_flight, cluster_state, store, now).map(|()| "waiting")
                })
            }
        };
        result.inspect_err(|refusal| {
            self.queue.requeue(key, cause_of(refusal, &in_flight, cluster_state), now);
            if !self.queue.awaits_decision(key) {
                let why = format!("the cache refused a scheduler's decision: {}", refusal.message);
                self.notices.post_all(&unit, store, &condition("Refused", &why), now);
            }
        })
    }

    fn park(
        &mut self,
        unit: &Arc<Unit>,
        failure: Failure,
        in_flight: &InFlightAssignment,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> Result<(), Refusal> {
        if !failure.wait.reserve.is_empty() {
            unit.check_reserve(&failure.wait.reserve, cluster_state.cluster()).map_err(violated)?;
        }
        // A refused pod may have made another domain look nearer. Moving there would free the same node for it again.
        let has_turn = unit.is_starving && cluster_state.cluster().reserved_for(&unit.key).next().is_some();
        if !(in_flight.may_be_stale && has_turn) {
            self.record_wait(unit, &failure.wait, cluster_state, store, now);
        }
        if !failure.is_conclusive {
            self.starvation.reconsider(&unit.key);
        }
        if in_flight.may_be_stale {
            self.queue.requeue(&unit.key, Cause::Undecided, now);
        } else {
            self.queue.park(&unit.key, failure, cluster_state, now);
        }
        Ok(())
    }

    /// Does all that follows from a unit's not fitting, but for its place in the queue.
    pub(super) fn record_wait(
        &mut self,
        unit: &Unit,
        wait: &Wait,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        if let Some(why) = self.awaits_victims(&unit.key).cloned() {
            return self.notices.post_all(unit, store, &why, now);
        }
        self.end_nomination(&unit.key, "given up", cluster_state);
        self.take_prepared_room(unit, cluster_state.cluster());
        let mut message = self.reserve_for_starving(unit, wait, cluster_state, store, now);
        self.exclusions.explain(&unit.key, &mut message);
        store.explain_preemption(&mut message);
        self.notices.post_all(unit, store, &condition(reason_name(wait.reason), &message), now);
    }

    fn commit(
        &mut self,
        unit: &Unit,
        place: &Place,
        span: &Span,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> Result<(), Refusal> {
        let allocations = cluster_state.check(unit, place).map_err(violated)?;
        self.end_nomination(&unit.key, "used", cluster_state);
        let census = store.census(&unit.key, cluster_state.cluster());
        let ring = ring(place, &census, store);
        let successors: HashMap<_, _> = ring.iter().copied().zip(ring.iter().copied().skip(1)).collect();
        self.commits += 1;
        let commit = Name::from(format!("{}.{}", self.term, self.commits));
        let mut binds = Vec::new();
        for (placement, allocation) in place.placements.iter().zip(allocations) {
            let (Some(pod), node) = (store.pod(&placement.uid), placement.node.clone()) else { continue };
            let (zones, commit) = (allocation.zones.clone(), commit.clone());
            self.notices.withdraw(&pod.uid);
            self.holds.insert(pod.uid.clone());
            cluster_state.apply(Change::Occupant(occupant(pod, node.clone(), allocation)));
            binds.push(Bind {
                zones,
                pod: pod.into(),
                node,
                term: self.term,
                commit,
                next: successors
                    .get(&pod.uid)
                    .or(ring.first())
                    .copied()
                    .filter(|&next| *next != pod.uid)
                    .cloned(),
                commit_span: span.as_parent(),
            });
        }
        self.bind_when_ready(unit, binds, cluster_state, store, now);
        self.reserve_for_late_members(unit, place, &census, cluster_state, now);
        self.queue.suspend(&unit.key);
        self.changed.insert(unit.key.clone());
        Ok(())
    }
}

/// The members that the gang cannot do without, placed ones first. Each names the next in its Binding, and the
/// last and any others name the first. So if some land and too few, one of those names a pod that still waits.
fn ring<'a>(place: &'a Place, census: &UnitPods<'a>, store: &PodStore) -> Vec<&'a Name> {
    let (mut missing, mut placed) =
        (census.shortfall(), place.placements.iter().map(|placement| &placement.uid));
    if missing.is_met() {
        // If these join on the strength of holds, they are part-bound themselves should those never land.
        let held = census.held.first().filter(|_| !census.is_confirmed());
        return Vec::from_iter(held.map(|pod| &pod.uid).or(placed.next()));
    }
    let mut ring: Vec<_> =
        placed.clone().filter(|uid| store.pod(uid).is_some_and(|pod| missing.count(role_of(pod)))).collect();
    // A part-bound gang takes what it can get, so it may need more than its unit says.
    if !missing.is_met() {
        let placed: HashSet<_> = placed.collect();
        let mut unplaced = census.waiting.iter().filter(|pod| !placed.contains(&pod.uid));
        ring.extend(unplaced.find(|pod| missing.count(role_of(pod))).map(|pod| &pod.uid));
    } else {
        // These complete it only if the holds of earlier commits land too.
        ring.extend(census.held.first().map(|pod| &pod.uid));
    }
    ring
}

/// A conflict on a node that has changed since the assignment is a race, which is nobody's fault.
fn cause_of(refusal: &Refusal, in_flight: &InFlightAssignment, cluster_state: &ClusterState) -> Cause {
    if refusal.reason() != RefusalReason::Conflict {
        return Cause::Fault;
    }
    let victim = cluster_state.cluster().occupant(&refusal.uid).map(|victim| victim.node.as_str());
    let node = victim.unwrap_or(&refusal.node);
    let has_changed = cluster_state.events().since(in_flight.position).is_none_or(|mut events| {
        events.any(|(_, event)| event.node().is_some_and(|changed| changed == node))
    });
    if has_changed { Cause::LostRace } else { Cause::Conflict }
}

fn violated(violation: Violation) -> Refusal {
    let (reason, uid, node) = match &violation {
        Violation::TooFew { .. }
        | Violation::RoleShort(_)
        | Violation::TooLittle(_)
        | Violation::BadReservation => (RefusalReason::Invalid, "", ""),
        Violation::NotAMember(uid) => (RefusalReason::Invalid, &**uid, ""),
        Violation::BadVictim { uid, .. } => (RefusalReason::Conflict, &**uid, ""),
        Violation::DoesNotFit { placement, .. } => {
            (RefusalReason::Conflict, &*placement.uid, &*placement.node)
        }
        Violation::OutsideDomain(node)
        | Violation::NotSelected(node)
        | Violation::NoRoomToReserve { node, .. } => (RefusalReason::Conflict, "", &**node),
    };
    Refusal { uid: clip(uid), node: clip(node), ..refusal(reason, &violation.to_string()) }
}

fn malformed(error: Malformed) -> Refusal {
    refusal(RefusalReason::Invalid, &error.to_string())
}

fn refusal(reason: RefusalReason, message: &str) -> Refusal {
    Refusal { reason: reason.into(), message: clip(message), ..Refusal::default() }
}

/// Autoscalers buy nodes for `Unschedulable`, so it is kept for when nodes would help.
fn reason_name(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::NoFit => "Unschedulable",
        WaitReason::ReclaimedShortage => "InsufficientReclaimed",
        WaitReason::Refused => "Refused",
    }
}
