//! Turns assignments into decisions, with no I/O and with time passed in.

use std::time::Duration;

use tokio::time::Instant;
use ullage_engine::{Advice, Engine, Work};
use ullage_mesh::Span;
use ullage_mirror::{Malformed, Mirror, Wire};
use ullage_model::{Cluster, Place, Share, Unit, Wait};
use ullage_proto::cache::{Assignment, Decision, Wake, WorkResponse, decision::Outcome};

/// While searches are put off, one may take so many steps, which is about 2 ms. One of twice as many is costly.
const CHEAP_STEPS: u64 = 20_000;
/// Costly searches get half of the time, and may run ahead of that by this much. Past it they are put off, so that the
/// units behind them are decided.
const COSTLY_BURST: Duration = Duration::from_millis(200);
const DEFERRAL: Duration = Duration::from_secs(1);
const DEFERRED_MESSAGE: &str = "it does not fit in free capacity at first sight, and a longer search is put off for a second \
                       because the scheduler is busy with others";

/// A scheduler's mirror and engine. It is public only for the simulator, and may change in any release.
pub struct SchedulerState {
    mirror: Mirror,
    engine: Engine,
    last_decision: u64,
    /// When costly searches will have had no more than their half of the time.
    throttled_until: Option<Instant>,
}

impl SchedulerState {
    /// With an empty mirror.
    pub fn new(engine: Engine) -> Self {
        Self { mirror: Mirror::default(), engine, last_decision: 0, throttled_until: None }
    }

    /// For keeping it up to date.
    pub fn mirror(&mut self) -> &mut Mirror {
        &mut self.mirror
    }

    /// Takes in a response's verdicts and share. Returns how many decisions were refused.
    pub fn handle_response(&mut self, response: &WorkResponse) -> u64 {
        self.engine.set_share(response.share.and_then(|share| Share::new(share.index, share.count)));
        let mut refusals = 0;
        for verdict in &response.verdicts {
            if let Some(refusal) = &verdict.refusal {
                tracing::debug!(reason = ?refusal.reason(), why = refusal.message, "the cache refused a decision");
                self.mirror.forget(verdict.id);
                refusals += 1;
            }
        }
        refusals
    }

    /// The mirror must have reached the assignment's cursor. Follow it with [`record_duration`](Self::record_duration).
    pub fn decide(
        &mut self,
        term: u64,
        assignment: Assignment,
        advice: Vec<Advice>,
        now: Instant,
    ) -> Result<Decision, Malformed> {
        let span = Span::remote(&assignment.traceparent).child("scheduler.decide");
        let _entered = span.enter();
        let mut unit = Unit::from_wire(assignment.unit.unwrap_or_default())?;
        // A member with room was bound or placed since the assignment was made, so the cache will refuse
        // whatever is decided. Its true place in the mirror must not be overwritten meanwhile.
        unit.members.retain(|member| self.mirror.cluster().occupant(&member.uid).is_none());

        // Only one gang starves at a time, and an answer with no reservation would end its turn.
        // A wait would end the unit's nomination, and its victims would have gone for nothing.
        let has_reservation = self.mirror.cluster().reserved_for(&unit.key).next().is_some();
        let is_throttled = !unit.is_starving
            && !has_reservation
            && self.throttled_until.is_some_and(|until| until > now + COSTLY_BURST);
        // A remote plugin may answer differently for each unit, and each time.
        let is_advised = !advice.is_empty();
        self.last_decision += 1;
        let search = |cluster: &mut Cluster| search(&mut self.engine, &unit, advice, is_throttled, cluster);
        let outcome = match self.mirror.assume(self.last_decision, &unit, search) {
            Ok(place) => {
                span.set("ullage.placed", || place.placements.len() as i64);
                tracing::debug!(unit = unit.key.as_str(), pods = place.placements.len(), "placed");
                Outcome::Place(place.to_wire())
            }
            Err(wait) => {
                span.set("ullage.wait", || wait.message.clone());
                tracing::debug!(unit = unit.key.as_str(), why = wait.message, "cannot place");
                let mut message = wait.to_wire();
                if !is_advised && !self.last_work().is_cut_off && wait.retry_after.is_none() {
                    message.push_wake_on(Wake::NothingElse);
                }
                Outcome::Wait(message)
            }
        };
        Ok(Decision {
            id: self.last_decision,
            term,
            unit: unit.key.into(),
            generation: assignment.generation,
            cursor: self.mirror.cursor(),
            traceparent: span.traceparent(),
            outcome: Some(outcome),
        })
    }

    /// What the last decision's search took.
    pub fn last_work(&self) -> Work {
        self.engine.last_work()
    }

    /// The last decision began at `start`, and took `time`.
    pub fn record_duration(&mut self, start: Instant, time: Duration) {
        if self.last_work().steps > 2 * CHEAP_STEPS {
            self.throttled_until =
                Some(self.throttled_until.map_or(start, |until| until.max(start)) + 2 * time);
        }
    }
}

fn search(
    engine: &mut Engine,
    unit: &Unit,
    advice: Vec<Advice>,
    is_throttled: bool,
    cluster: &mut Cluster,
) -> Result<Place, Wait> {
    engine.set_max_steps(is_throttled.then_some(CHEAP_STEPS));
    let outcome = engine.place(unit, advice, cluster);
    // Victims that a short search has found may be worse ones than a whole search would.
    let is_placed = outcome.as_ref().is_ok_and(|place| place.victims.is_empty());
    if is_throttled && engine.last_work().is_cut_off && !is_placed {
        return Err(Wait {
            message: DEFERRED_MESSAGE.into(),
            retry_after: Some(DEFERRAL),
            ..Wait::default()
        });
    }
    outcome
}

#[cfg(test)]
mod tests {
    use ullage_engine::{Plugins, Strategy};
    use ullage_model::{Change, Member, Node, Occupant, PodInfo, Preemption, SchedulingSpec};
    use ullage_proto::cache::{self as pb, Cursor, Verdict, WatchResponse};

    use super::*;

    /// Each of its 200 nodes is full with 32 pods of one CPU.
    fn state() -> SchedulerState {
        let mut changes = Vec::new();
        for node in (0..200).map(|n| format!("n{n}")) {
            let (name, allocatable) = (node.as_str().into(), [("cpu", 32)].into());
            changes.push(Change::Node(Node { name, allocatable, ..Node::default() }.into()));
            changes.extend((0..32).map(|index| {
                let (uid, requests) = (format!("{node}-{index}").into(), [("cpu", 1)].into());
                let pod = Some(PodInfo::default().into());
                Change::Occupant(Occupant {
                    uid,
                    node: node.as_str().into(),
                    requests,
                    pod,
                    ..Occupant::default()
                })
            }));
        }
        let mut state = SchedulerState::new(Engine::new(Strategy::Spread, Plugins::default()));
        let snapshot =
            WatchResponse { reset: true, changes: changes.to_wire(), cursor: Some(Cursor::default()) };
        state.mirror().apply(snapshot).unwrap();
        state
    }

    fn decide(state: &mut SchedulerState, name: &str, pods: usize, cpu: i64, now: Instant) -> Outcome {
        let member = |index| Member {
            uid: format!("{name}-{index}").into(),
            template: SchedulingSpec { requests: [("cpu", cpu)].into(), ..SchedulingSpec::default() }.into(),
            ..Member::default()
        };
        let (members, preemption) = ((0..pods).map(member).collect(), Preemption::Allowed);
        let unit = Unit {
            key: name.into(),
            members,
            needed: pods.into(),
            priority: 1,
            preemption,
            ..Unit::default()
        };
        let assignment = Assignment { unit: Some(unit.to_wire()), ..Assignment::default() };
        let decision = state.decide(1, assignment, Vec::new(), now).unwrap();
        state.record_duration(now, Duration::from_secs(1));
        decision.outcome.unwrap()
    }

    #[test]
    fn costly_searches_leave_half_of_the_time_to_the_units_behind_them() {
        let (state, start) = (&mut state(), Instant::now());
        let [busy, later] = [1, 2].map(|seconds| start + Duration::from_secs(seconds));
        assert!(matches!(decide(state, "first", 20, 32, start), Outcome::Place(_)));
        let Outcome::Wait(deferred) = decide(state, "second", 20, 31, busy) else { panic!() };
        assert_eq!((deferred.retry_after_seconds, deferred.wake_on.len()), (1, 0));
        assert!(matches!(decide(state, "fits", 1, 0, busy), Outcome::Place(_)));
        let Outcome::Wait(too_large) = decide(state, "hopeless", 1, 33, busy) else { panic!() };
        assert!(too_large.wake_on().any(|wake| wake == Wake::NothingElse));
        assert!(matches!(decide(state, "second", 20, 31, later), Outcome::Place(_)));
    }

    #[test]
    fn the_victims_of_a_refused_plan_stay() {
        let state = &mut state();
        let terminating = |state: &mut SchedulerState| {
            state
                .mirror()
                .cluster()
                .occupants()
                .filter(|it| it.pod_info().is_some_and(|pod| pod.is_leaving))
                .count()
        };
        decide(state, "urgent", 1, 3, Instant::now());
        assert_eq!(terminating(state), 3);
        let verdicts = vec![Verdict { id: 1, refusal: Some(pb::Refusal::default()) }];
        assert_eq!(state.handle_response(&WorkResponse { verdicts, ..WorkResponse::default() }), 1);
        assert_eq!((terminating(state), state.mirror().cluster().occupants().count()), (0, 6400));
    }
}
