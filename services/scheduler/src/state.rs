//! Turns assignments into decisions. It does no I/O and reads no clock.

use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;
use ullage_engine::{Advice, Engine, Work, consolidate};
use ullage_mesh::Span;
use ullage_mirror::{Malformed, Mirror, Wire, propose_devices};
use ullage_model::{Cluster, Horizon, Movable, Place, Share, Unit, Wait};
use ullage_proto::cache::{Assignment, Decision, Wake, WorkResponse, decision::Outcome};

/// The step limit of a search while the scheduler is throttled, which is about 2 ms. A search of twice as many steps
/// counts as costly.
const CHEAP_STEPS: u64 = 20_000;
/// Costly searches get half of the time, and may exceed that by this much. Beyond it they are deferred, so that the
/// units behind them are decided.
const COSTLY_BURST: Duration = Duration::from_millis(200);
const DEFERRAL: Duration = Duration::from_secs(1);
const DEFERRED_MESSAGE: &str = "a quick search found no free capacity, and the full search is deferred for a second because the scheduler is busy";

/// A scheduler's mirror of the cache and its engine, which together decide where a unit goes. Public only for the
/// simulator, and may change in any release.
pub struct SchedulerState {
    mirror: Mirror,
    engine: Engine,
    last_decision: u64,
    /// The time by which costly searches will again have used no more than half of the time.
    throttled_until: Option<Instant>,
}

impl SchedulerState {
    /// Starts with an empty mirror.
    pub fn new(engine: Engine) -> Self {
        Self { mirror: Mirror::default(), engine, last_decision: 0, throttled_until: None }
    }

    /// The mirror, to which the caller applies the cache's changes.
    pub fn mirror(&mut self) -> &mut Mirror {
        &mut self.mirror
    }

    /// Applies a response's verdicts and share of the nodes. Returns how many decisions were refused.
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

    /// Decides one unit. The mirror must have reached the assignment's cursor. Call
    /// [`record_duration`](Self::record_duration) afterwards.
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
        let movable = Vec::<Movable>::from_wire(assignment.movable)?;
        // The cache checks a backfill by its own clock. An older one sends no date.
        let since_epoch =
            u64::try_from(assignment.date).ok().filter(|&seconds| seconds > 0).map(Duration::from_secs);
        if let Some(date) = since_epoch.and_then(|time| UNIX_EPOCH.checked_add(time)) {
            self.mirror.set_date(date);
        }
        // A member that is already on a node was bound or assumed after the assignment was made, so the cache will
        // refuse this decision. Leaving the member out keeps its real node in the mirror.
        unit.members.retain(|member| self.mirror.cluster().occupant(&member.uid).is_none());

        // Two kinds of unit are never deferred. A starving unit would lose its reservation to another, and a
        // preemptor would lose its nomination after its victims were evicted.
        let has_reservation = self.mirror.cluster().reserved_for(&unit.key).next().is_some();
        let is_throttled = !unit.is_starving
            && !has_reservation
            && self.throttled_until.is_some_and(|until| until > now + COSTLY_BURST);
        // A remote plugin may answer differently for each unit, and each time.
        let is_advised = !advice.is_empty();
        self.last_decision += 1;
        let (mut moves, mut work) = (Vec::new(), Work::default());
        let search = |cluster: &mut Cluster| {
            let for_moves = if movable.is_empty() { Vec::new() } else { advice.clone() };
            let outcome = search(&mut self.engine, &unit, advice, is_throttled, cluster);
            work = self.engine.last_work();
            if outcome.is_err()
                && !movable.is_empty()
                && !is_throttled
                && let Some(plan) = consolidate(&mut self.engine, (&unit, &for_moves), &movable, cluster)
                && plan.moves.len() <= assignment.max_moves as usize
            {
                moves = plan.moves;
                return Ok(plan.place);
            }
            outcome
        };
        let outcome = match self.mirror.assume(self.last_decision, &unit, search) {
            Ok(place) => {
                span.set("ullage.placed", || place.placements.len() as i64);
                tracing::debug!(unit = unit.key.as_str(), pods = place.placements.len(), "placed");
                let mut message = place.to_wire();
                message.moves = moves.to_wire();
                propose_devices(&mut message, self.mirror.cluster());
                Outcome::Place(message)
            }
            Err(wait) => {
                span.set("ullage.wait", || wait.message.clone());
                tracing::debug!(unit = unit.key.as_str(), why = wait.message, "cannot place");
                let mut message = wait.to_wire();
                if !is_advised && !work.is_cut_off && wait.retry_after.is_none() {
                    message.push_wake_on(Wake::NothingElse);
                }
                let cluster = self.mirror.cluster();
                if let Some(request) = unit.queue_request(cluster.queues())
                    && unit.check_limits(&request, Horizon::Now, cluster).is_err()
                {
                    message.push_wake_on(Wake::QueueLimit);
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

    /// The work that the last decision's search did.
    pub fn last_work(&self) -> Work {
        self.engine.last_work()
    }

    /// Records that the last decision began at `start` and took `time`, to throttle costly searches.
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
    // A search that was cut off may have found worse victims than a full search would.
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

    /// A scheduler with 200 nodes, each full with 32 pods of one CPU.
    fn state() -> SchedulerState {
        let mut changes = Vec::new();
        for node in (0..200).map(|n| format!("n{n}")) {
            let name = node.as_str().into();
            let allocatable = [("cpu", 32)].into();
            changes.push(Change::Node(Node { name, allocatable, ..Node::default() }.into()));
            changes.extend((0..32).map(|index| {
                let uid = format!("{node}-{index}").into();
                let requests = [("cpu", 1)].into();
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
        let members = (0..pods).map(member).collect();
        let preemption = Preemption::Allowed;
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
                .filter(|it| it.pod_info().is_some_and(|pod| pod.is_terminating()))
                .count()
        };
        decide(state, "urgent", 1, 3, Instant::now());
        assert_eq!(terminating(state), 3);
        let verdicts = vec![Verdict { id: 1, refusal: Some(pb::Refusal::default()) }];
        assert_eq!(state.handle_response(&WorkResponse { verdicts, ..WorkResponse::default() }), 1);
        assert_eq!((terminating(state), state.mirror().cluster().occupants().count()), (0, 6400));
    }
}
