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
    dispatch::Ticket,
    queue::{Cause, Failure},
    repairs::Repair,
};
use crate::state::{
    Picture, Roster,
    roster::{Census, condition, occupant, role_of},
};

impl Leader {
    pub(in crate::state) fn decide(
        &mut self,
        id: SchedulerId,
        decisions: Vec<Decision>,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) {
        self.dispatch.receive(id, decisions, now);
        self.judge_due(picture, roster, now);
    }

    /// Judges the decisions that no longer wait for a more urgent unit's.
    pub(super) fn judge_due(&mut self, picture: &mut Picture, roster: &Roster, now: Instant) {
        while let Some((id, decision, ticket)) = self.dispatch.next_decision(now) {
            let decision_id = decision.id;
            let result = self.judge(decision, ticket, picture, roster, now);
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
        ticket: Option<Ticket>,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) -> Result<&'static str, Refusal> {
        let stale = |why: &str| refusal(RefusalReason::Stale, why);
        let ticket =
            ticket.ok_or_else(|| stale("this scheduler does not have that generation of the unit"))?;
        let key = &ticket.key;
        if self.changed.remove(key) {
            self.refresh(key, picture, roster, now);
        }
        let unit =
            self.queue.assigned(key, decision.generation).ok_or_else(|| stale("the unit has changed"))?;
        let parent = if decision.traceparent.is_empty() {
            ticket.span.clone()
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
                if self.queue.make_yield(key, nodes, picture, now) {
                    return Err(refusal(RefusalReason::Conflict, "a more urgent unit gets room first"));
                }
                let span = parent.child("cache.commit");
                let result = place.and_then(|place| match place.victims.is_empty() {
                    true => self.commit(&unit, &place, &span, picture, roster, now).map(|()| "placed"),
                    false => self
                        .preempt(&unit, &place, picture, roster, now)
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
                    let failure = Failure { wait: wait.into(), is_conclusive, position: ticket.position };
                    self.park(&unit, failure, &ticket, picture, roster, now).map(|()| "waiting")
                })
            }
        };
        result.inspect_err(|refusal| {
            self.queue.requeue(key, cause_of(refusal, &ticket, picture), now);
            if !self.queue.is_in_play(key) {
                let why = format!("the cache refused a scheduler's decision: {}", refusal.message);
                self.notices.post_all(&unit, roster, &condition("Refused", &why), now);
            }
        })
    }

    fn park(
        &mut self,
        unit: &Arc<Unit>,
        failure: Failure,
        ticket: &Ticket,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) -> Result<(), Refusal> {
        if !failure.wait.reserve.is_empty() {
            unit.check_reserve(&failure.wait.reserve, picture.cluster()).map_err(violated)?;
        }
        // A refused pod may have made another domain look nearer. Moving there would free the same node for it again.
        let has_turn = unit.is_starving && picture.cluster().reserved_for(&unit.key).next().is_some();
        if !(ticket.may_be_stale && has_turn) {
            self.record_wait(unit, &failure.wait, picture, roster, now);
        }
        if !failure.is_conclusive {
            self.starvation.reconsider(&unit.key);
        }
        if ticket.may_be_stale {
            self.queue.requeue(&unit.key, Cause::Undecided, now);
        } else {
            self.queue.park(&unit.key, failure, picture, now);
        }
        Ok(())
    }

    /// Does all that follows from a unit's not fitting, but for its place in the queue.
    pub(super) fn record_wait(
        &mut self,
        unit: &Unit,
        wait: &Wait,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) {
        if let Some(why) = self.awaits_victims(&unit.key).cloned() {
            return self.notices.post_all(unit, roster, &why, now);
        }
        self.end_nomination(&unit.key, "given up", picture);
        self.take_prepared_room(unit, picture.cluster());
        let mut message = self.reserve_for_starving(unit, wait, picture, roster, now);
        self.aversions.explain(&unit.key, &mut message);
        roster.explain_preemption(&mut message);
        self.notices.post_all(unit, roster, &condition(reason_name(wait.reason), &message), now);
    }

    fn commit(
        &mut self,
        unit: &Unit,
        place: &Place,
        span: &Span,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) -> Result<(), Refusal> {
        let grants = picture.check(unit, place).map_err(violated)?;
        self.end_nomination(&unit.key, "used", picture);
        let census = roster.census(&unit.key, picture.cluster());
        let ring = ring(place, &census, roster);
        let successors: HashMap<_, _> = ring.iter().copied().zip(ring.iter().copied().skip(1)).collect();
        self.commits += 1;
        let commit = Name::from(format!("{}.{}", self.term, self.commits));
        let mut binds = Vec::new();
        for (placement, grant) in place.placements.iter().zip(grants) {
            let (Some(pod), node) = (roster.pod(&placement.uid), placement.node.clone()) else { continue };
            let (zones, commit) = (grant.zones.clone(), commit.clone());
            self.notices.withdraw(&pod.uid);
            self.holds.insert(pod.uid.clone());
            picture.apply(Change::Occupant(occupant(pod, node.clone(), grant)));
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
        self.bind_when_ready(unit, binds, picture, roster, now);
        self.reserve_for_late_members(unit, place, &census, picture, now);
        self.queue.suspend(&unit.key);
        self.changed.insert(unit.key.clone());
        Ok(())
    }
}

/// The members that the gang cannot do without, placed ones first. Each names the next in its Binding, and the
/// last and any others name the first. So if some land and too few, one of those names a pod that still waits.
fn ring<'a>(place: &'a Place, census: &Census<'a>, roster: &Roster) -> Vec<&'a Name> {
    let (mut missing, mut placed) =
        (census.shortfall(), place.placements.iter().map(|placement| &placement.uid));
    if missing.is_met() {
        // If these join on the strength of holds, they are part-bound themselves should those never land.
        let held = census.held.first().filter(|_| !census.is_confirmed());
        return Vec::from_iter(held.map(|pod| &pod.uid).or(placed.next()));
    }
    let mut ring: Vec<_> =
        placed.clone().filter(|uid| roster.pod(uid).is_some_and(|pod| missing.count(role_of(pod)))).collect();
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
fn cause_of(refusal: &Refusal, ticket: &Ticket, picture: &Picture) -> Cause {
    if refusal.reason() != RefusalReason::Conflict {
        return Cause::Fault;
    }
    let victim = picture.cluster().occupant(&refusal.uid).map(|victim| victim.node.as_str());
    let node = victim.unwrap_or(&refusal.node);
    let has_changed = picture.events().since(ticket.position).is_none_or(|mut events| {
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
