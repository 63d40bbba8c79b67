//! Judges schedulers' decisions, and commits those that hold.

use foldhash::HashSet;
use tokio::time::Instant;
use ullage_mesh::{Span, clip};
use ullage_mirror::Wire;
use ullage_model::{Change, Name, Occupant, Placement, Unit, Violation, Wait, WaitReason};
use ullage_proto::cache::{Decision, Refusal, RefusalReason, decision::Outcome};

use super::{Bind, Leader, SchedulerId, queue::Setback, repairs::Repair};
use crate::state::{Picture, Roster, roster::condition};

impl Leader {
    pub(in crate::state) fn decide(
        &mut self,
        id: SchedulerId,
        decisions: Vec<Decision>,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) {
        for decision in decisions {
            let decision_id = decision.id;
            if self.schedulers.is_new_decision(id, decision_id) {
                let result = self.judge(id, decision, picture, roster, now);
                self.metrics.decisions.count(match &result {
                    Ok(outcome) => outcome,
                    Err(refusal) if refusal.reason() == RefusalReason::Stale => "stale",
                    Err(refusal) if refusal.reason() == RefusalReason::Conflict => "conflict",
                    Err(_) => "invalid",
                });
                self.schedulers.answer(id, decision_id, result.err());
            }
        }
    }

    /// Takes all of a decision or none of it. Returns the name of its outcome.
    fn judge(
        &mut self,
        id: SchedulerId,
        decision: Decision,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) -> Result<&'static str, Refusal> {
        let key = Name::from(decision.unit);
        let stale = |why: &str| refusal(RefusalReason::Stale, why);
        let ticket = self.schedulers.redeem(id, &key, decision.generation, now);
        let ticket =
            ticket.ok_or_else(|| stale("this scheduler does not have that generation of the unit"))?;
        if self.changed.remove(&key) {
            self.refresh(&key, picture, roster, now);
        }
        let unit =
            self.queue.assigned(&key, decision.generation).ok_or_else(|| stale("the unit has changed"))?;
        let parent =
            if decision.traceparent.is_empty() { ticket.span } else { Span::remote(&decision.traceparent) };

        let result = match decision.outcome {
            _ if decision.term != self.term => Err(stale("the term is not this leader's")),
            None => Err(refusal(RefusalReason::Invalid, "the decision has no outcome that this cache knows")),
            Some(Outcome::Place(_))
                if self.is_repairing() && !self.repairs.get(&key).is_some_and(Repair::is_completing) =>
            {
                self.queue.retry(&key);
                return Err(stale("a part-bound gang gets room first"));
            }
            Some(Outcome::Place(place)) => {
                let span = parent.child("cache.commit");
                let placements = Vec::from_wire(place.placements).unwrap_or_default();
                let result = self.commit(&unit, &placements, &span, picture, roster);
                result.map(|()| "placed").inspect_err(|refusal| span.fail(&refusal.message))
            }
            Some(Outcome::Wait(wait)) => {
                let _span = parent.child("cache.park");
                let wait = Wait::from_wire(wait)
                    .map_err(|error| refusal(RefusalReason::Invalid, &error.to_string()));
                wait.map(|wait| {
                    self.notices.post_all(
                        &unit,
                        roster,
                        &condition(reason_name(wait.reason), &wait.message),
                        now,
                    );
                    // The scheduler may have counted room that it has since been refused.
                    match ticket.is_shadowed {
                        true => self.queue.retry(&key),
                        false => self.queue.park(&key, &wait, ticket.sequence, picture, now),
                    }
                    "waiting"
                })
            }
        };
        result.inspect_err(|refusal| {
            let is_race = refusal.reason() == RefusalReason::Conflict;
            self.queue.set_back(&key, if is_race { Setback::Race } else { Setback::Fault }, now);
            if !self.queue.is_in_play(&key) {
                let why = format!("the cache refused a scheduler's decision: {}", refusal.message);
                self.notices.post_all(&unit, roster, &condition("Refused", &why), now);
            }
        })
    }

    fn commit(
        &mut self,
        unit: &Unit,
        placements: &[Placement],
        span: &Span,
        picture: &mut Picture,
        roster: &Roster,
    ) -> Result<(), Refusal> {
        unit.check(placements, picture.cluster()).map_err(|violation| {
            let (reason, uid, node) = match &violation {
                Violation::TooFew { .. } => (RefusalReason::Invalid, "", ""),
                Violation::NotAMember(uid) => (RefusalReason::Invalid, &**uid, ""),
                Violation::DoesNotFit { placement, .. } => {
                    (RefusalReason::Conflict, &*placement.uid, &*placement.node)
                }
                Violation::OutsideDomain(node) => (RefusalReason::Conflict, "", &**node),
            };
            Refusal { uid: clip(uid), node: clip(node), ..refusal(reason, &violation.to_string()) }
        })?;
        let census = roster.census(&unit.key, picture.cluster());
        let ring = match (census.shortfall(), census.unconfirmed()) {
            // These join on the strength of holds, and are part-bound themselves if those never land.
            (0, Some(held)) => vec![&held.uid],
            // A part-bound gang takes what it can get, so it may need more than its unit says.
            (shortfall, _) => ring(unit, placements, shortfall.max(1)),
        };
        self.commits += 1;
        let commit = Name::from(format!("{}.{}", self.term, self.commits));
        for (index, place) in placements.iter().enumerate() {
            let (Some(pod), node) = (roster.pod(&place.uid), &place.node) else { continue };
            let (uid, requests) = (pod.uid.clone(), pod.template.requests.clone());
            self.notices.withdraw(&uid);
            self.holds.insert(uid.clone());
            picture.apply(Change::Occupant(Occupant { uid, node: node.clone(), requests, held: true }));
            self.unanswered_binds.insert(pod.uid.clone());
            let (node, commit) = (node.clone(), commit.clone());
            self.new_binds.push(Bind {
                pod: pod.into(),
                node,
                term: self.term,
                commit,
                next: ring.get(index + 1).or(ring.first()).copied().filter(|&next| *next != pod.uid).cloned(),
                commit_span: span.as_parent(),
            });
        }
        self.queue.suspend(&unit.key);
        self.changed.insert(unit.key.clone());
        Ok(())
    }
}

/// The members that the gang cannot do without, placed ones first. Each names the next in its Binding, and the
/// last and any others name the first. So if some land and too few, one of those names a pod that still waits.
fn ring<'a>(unit: &'a Unit, placements: &'a [Placement], shortfall: usize) -> Vec<&'a Name> {
    let mut ring: Vec<_> = placements.iter().map(|place| &place.uid).take(shortfall).collect();
    if ring.len() < shortfall {
        let placed: HashSet<_> = ring.iter().copied().collect();
        ring.extend(unit.members.iter().map(|member| &member.uid).find(|uid| !placed.contains(uid)));
    }
    ring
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
