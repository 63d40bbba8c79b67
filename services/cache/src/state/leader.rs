//! What only the leader does: it hands out units, checks decisions, and holds room until binds settle.

mod notices;
mod queue;
mod schedulers;

use std::fmt;

use foldhash::HashSet;
use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use ullage_k8s::Pod;
use ullage_mesh::{MAX_MESSAGE_BYTES, Span};
use ullage_mirror::Wire;
use ullage_model::{Change, Name, Occupant, Placement, Unit, Violation, Wait, WaitReason};
use ullage_proto::cache::{Assignment, Decision, Hello, Refusal, RefusalReason, decision::Outcome};

use self::{
    notices::Notices,
    queue::{Queue, Setback},
    schedulers::Schedulers,
};
pub(crate) use self::{
    notices::{Notice, NoticeOutcome, NoticeResult},
    schedulers::{MAX_WINDOW, Outbox, SchedulerId},
};
use super::{
    Picture, Roster,
    roster::{Need, condition, unit_key},
};
use crate::{feed::BATCH_BYTES, metrics::Metrics};

/// No more units are handed out while this many binds are unanswered. The API server is the limit then, and
/// a unit that stays in the queue can still be passed by a more urgent one.
const MAX_BINDS_AHEAD: usize = 1024;
/// What is left of a message once it is nearly full, less room for the assignment's other fields.
const MAX_UNIT_BYTES: usize = MAX_MESSAGE_BYTES - BATCH_BYTES - (64 << 10);

/// Names a pod to the API server.
#[derive(Clone, Debug)]
pub(crate) struct PodRef {
    pub(crate) namespace: Name,
    pub(crate) name: Name,
    pub(crate) uid: Name,
}

impl From<&Pod> for PodRef {
    fn from(pod: &Pod) -> Self {
        Self { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug)]
pub(crate) struct Bind {
    pub(crate) pod: PodRef,
    pub(crate) node: Name,
    pub(crate) term: u64,
    pub(crate) commit: Name,
    pub(crate) commit_span: Span,
}

pub(crate) struct BindResult {
    pub(crate) uid: Name,
    pub(crate) term: u64,
    /// The API server's words, if it said no.
    pub(crate) denial: Option<String>,
}

pub(super) struct Leader {
    term: u64,
    queue: Queue,
    schedulers: Schedulers,
    notices: Notices,
    /// Units whose pods have changed since the queue last saw them.
    changed: HashSet<Name>,
    /// Pods with room held. A hold ends when the watch shows the pod bound or gone, or its bind is denied.
    holds: HashSet<Name>,
    commits: u64,
    new_binds: Vec<Bind>,
    unanswered_binds: usize,
    metrics: Metrics,
}

impl Leader {
    pub(super) fn new(term: u64, roster: &Roster, metrics: Metrics) -> Self {
        metrics.leading.set(1);
        Self {
            term,
            queue: Queue::default(),
            schedulers: Schedulers::default(),
            notices: Notices::default(),
            changed: roster.unit_keys().cloned().collect(),
            holds: HashSet::default(),
            commits: 0,
            new_binds: Vec::new(),
            unanswered_binds: 0,
            metrics,
        }
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    pub(super) fn resign(self, picture: &mut Picture) {
        self.holds.into_iter().for_each(|uid| picture.apply(Change::OccupantRemoved(uid)));
        for gauge in [self.metrics.leading, self.metrics.schedulers, self.metrics.units, self.metrics.holds] {
            gauge.set(0);
        }
    }

    pub(super) fn welcome(&mut self, hello: Hello, outbox: Outbox) -> Result<SchedulerId, Status> {
        self.schedulers.welcome(hello, outbox, self.term)
    }

    pub(super) fn dismiss(&mut self, id: SchedulerId, why: &str) {
        for (key, generation) in self.schedulers.remove(id, why) {
            if self.queue.assigned(&key, generation).is_some() {
                self.queue.retry(&key);
            }
        }
    }

    pub(super) fn pod_changed(
        &mut self,
        uid: &Name,
        is_pending: bool,
        units: impl IntoIterator<Item = Name>,
    ) {
        if !is_pending {
            self.holds.remove(uid);
            self.notices.withdraw(uid);
        }
        self.changed.extend(units);
    }

    pub(super) fn decide(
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

    pub(super) fn bound(&mut self, result: BindResult, picture: &mut Picture, roster: &Roster, now: Instant) {
        let BindResult { uid, term, denial } = result;
        if term != self.term {
            return;
        }
        self.unanswered_binds -= 1;
        if let Some(denial) = denial
            && self.holds.remove(&uid)
            && let Some(pod) = roster.pod(&uid)
        {
            picture.apply(Change::OccupantRemoved(uid));
            let key = unit_key(pod);
            self.refresh(&key, picture, roster, now);
            self.queue.set_back(&key, Setback::Fault, now);
            self.notices.post(pod, condition("BindDenied", &denial), now);
        }
    }

    pub(super) fn noticed(&mut self, result: NoticeResult, now: Instant) {
        if result.notice.term == self.term {
            self.notices.finish(result, now);
        }
    }

    /// Brings the queue up to date, hands out units, and returns the API writes to start.
    pub(super) fn settle(
        &mut self,
        picture: &Picture,
        roster: &Roster,
        now: Instant,
    ) -> (Vec<Bind>, Vec<Notice>) {
        for key in std::mem::take(&mut self.changed) {
            self.refresh(&key, picture, roster, now);
        }
        self.queue.wake(picture, now);
        self.hand_out(picture, roster, now);
        for (id, why) in self.schedulers.flush(now) {
            self.dismiss(id, why);
        }
        self.metrics.schedulers.set(self.schedulers.len() as i64);
        self.metrics.units.set(self.queue.len() as i64);
        self.metrics.holds.set(self.holds.len() as i64);
        let notices = self.notices.due(self.term, roster, self.unanswered_binds > 0, now);
        (std::mem::take(&mut self.new_binds), notices)
    }

    /// Tells the queue what a unit's pods now call for.
    fn refresh(&mut self, key: &Name, picture: &Picture, roster: &Roster, now: Instant) {
        match roster.need(key, picture.cluster()) {
            Need::Nothing if roster.has_unit(key) => self.queue.suspend(key),
            Need::Nothing => self.queue.remove(key),
            Need::Blocked(uids, condition) => {
                self.queue.suspend(key);
                uids.iter()
                    .filter_map(|uid| roster.pod(uid))
                    .for_each(|pod| self.notices.post(pod, condition.clone(), now));
            }
            Need::Placing(unit, rank) => {
                if let Some(unit) = self.queue.offer(unit, rank) {
                    unit.members.iter().for_each(|member| self.notices.withdraw(&member.uid));
                }
            }
        }
    }

    fn hand_out(&mut self, picture: &Picture, roster: &Roster, now: Instant) {
        while self.unanswered_binds < MAX_BINDS_AHEAD
            && let Some(scheduler) = self.schedulers.least_busy()
            && let Some((unit, generation)) = self.queue.assign_next()
        {
            let message = unit.to_wire();
            if message.encoded_len() > MAX_UNIT_BYTES {
                let why = format!(
                    "the group's pods differ too much: together they take over {MAX_UNIT_BYTES} bytes to describe"
                );
                self.notices.post_all(&unit, roster, &condition("InvalidGroup", &why), now);
                self.queue.suspend(&unit.key);
                continue;
            }
            let span = Span::root("cache.assign");
            span.set("ullage.unit", || unit.key.to_string());
            let (cursor, traceparent) = (Some(picture.cursor()), span.traceparent());
            scheduler.assign(
                unit.key.clone(),
                Assignment { unit: Some(message), generation, cursor, traceparent },
                span,
                now,
            );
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
            let reason = match violation {
                Violation::TooFew { .. } | Violation::NotAMember(_) => RefusalReason::Invalid,
                Violation::DoesNotFit { .. } | Violation::OutsideDomain(_) => RefusalReason::Conflict,
            };
            refusal(reason, &violation.to_string())
        })?;
        self.commits += 1;
        let commit = Name::from(format!("{}.{}", self.term, self.commits));
        for (pod, node) in placements.iter().filter_map(|place| Some((roster.pod(&place.uid)?, &place.node)))
        {
            let (uid, requests) = (pod.uid.clone(), pod.template.requests.clone());
            self.notices.withdraw(&uid);
            self.holds.insert(uid.clone());
            picture.apply(Change::Occupant(Occupant { uid, node: node.clone(), requests, held: true }));
            self.unanswered_binds += 1;
            let (node, commit) = (node.clone(), commit.clone());
            self.new_binds.push(Bind {
                pod: pod.into(),
                node,
                term: self.term,
                commit,
                commit_span: span.as_parent(),
            });
        }
        self.queue.suspend(&unit.key);
        self.changed.insert(unit.key.clone());
        Ok(())
    }
}

fn refusal(reason: RefusalReason, message: &str) -> Refusal {
    Refusal { reason: reason.into(), message: ullage_mesh::clip(message) }
}

/// Autoscalers buy nodes for `Unschedulable`, so it is kept for when nodes would help.
fn reason_name(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::NoFit => "Unschedulable",
        WaitReason::ReclaimedShortage => "InsufficientReclaimed",
        WaitReason::Refused => "Refused",
    }
}
