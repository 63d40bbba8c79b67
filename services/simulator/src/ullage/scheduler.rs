//! One scheduler: it takes in what has come, decides one unit, and is busy for as long as that takes.

use std::{collections::VecDeque, time::Duration};

use ullage_engine::{DefaultScores, Engine, Registry};
use ullage_proto::cache::{Assignment, Decision, WatchResponse, WorkResponse, decision::Outcome};
use ullage_scheduler::SchedulerState;

use super::{Cache, timed};
use crate::{
    Cost, Rule,
    clock::Fifo,
    event::{CacheEvent, Event, SchedulerEvent},
    world::World,
};

const RECONNECT: Duration = Duration::from_millis(200);
const STEP: Duration = Duration::from_nanos(100);

/// Where its decisions go.
struct Leader {
    index: usize,
    incarnation: u64,
    term: u64,
    fifo: Fifo,
}

/// A real [`SchedulerState`], with modelled streams to the leading cache.
pub(crate) struct Scheduler {
    index: usize,
    /// Grows each time that it loses its streams.
    incarnation: u64,
    state: SchedulerState,
    leader: Option<Leader>,
    responses: Vec<WorkResponse>,
    changes: Vec<WatchResponse>,
    assignments: VecDeque<Assignment>,
    busy_until: Duration,
    is_working: bool,
}

impl Scheduler {
    pub(crate) fn start(index: usize, incarnation: u64, world: &mut World) -> Self {
        let plugins = Registry::in_tree().enable_all().unwrap_or_default();
        let strategy = world.options.strategy;
        let engine =
            Engine::new(strategy, plugins).with_default_scores(DefaultScores::for_strategy(strategy));
        let state = SchedulerState::new(engine);
        world.clock.after(RECONNECT, Event::Scheduler(index, incarnation, SchedulerEvent::Connect));

        Self {
            index,
            incarnation,
            state,
            leader: None,
            responses: Vec::new(),
            changes: Vec::new(),
            assignments: VecDeque::new(),
            busy_until: Duration::ZERO,
            is_working: false,
        }
    }

    pub(crate) fn restart(&mut self, world: &mut World) {
        *self = Self::start(self.index, self.incarnation + 1, world);
    }

    pub(crate) fn freeze(&mut self, until: Duration) {
        self.busy_until = self.busy_until.max(until);
    }

    pub(crate) fn handle(
        &mut self,
        incarnation: u64,
        event: SchedulerEvent,
        caches: &mut [Cache],
        world: &mut World,
    ) {
        match event {
            _ if incarnation != self.incarnation => return,
            SchedulerEvent::Connect => return self.connect(caches, world),
            SchedulerEvent::Disconnected => {
                let next = Self::start(self.index, self.incarnation + 1, world);
                let last = std::mem::replace(self, next);
                self.state = last.state;
                self.busy_until = last.busy_until;
                return;
            }
            SchedulerEvent::Response(response) => self.responses.push(*response),
            SchedulerEvent::Changes(changes) => self.changes.push(*changes),
            SchedulerEvent::Work => {
                self.is_working = false;
                if self.busy_until <= world.clock.now && !self.work(world) {
                    return;
                }
            }
        }
        if !std::mem::replace(&mut self.is_working, true) {
            let delay = self.busy_until.saturating_sub(world.clock.now);
            world.clock.after(delay, Event::Scheduler(self.index, self.incarnation, SchedulerEvent::Work));
        }
    }

    fn connect(&mut self, caches: &mut [Cache], world: &mut World) {
        self.state.mirror().forget_all();
        let cursor = self.state.mirror().cursor();
        if self.busy_until <= world.clock.now
            && let Some((index, cache)) = caches.iter_mut().enumerate().find(|(_, cache)| cache.leads())
            && let Some(term) = cache.connect(self.index, self.incarnation, cursor, world)
        {
            self.leader =
                Some(Leader { index, incarnation: cache.incarnation(), term, fifo: Fifo::default() });
        } else {
            world
                .clock
                .after(RECONNECT, Event::Scheduler(self.index, self.incarnation, SchedulerEvent::Connect));
        }
    }

    /// Says whether it decided a unit.
    fn work(&mut self, world: &mut World) -> bool {
        let Some(leader) = &mut self.leader else { return false };
        for verdict in self.responses.iter().flat_map(|response| &response.verdicts) {
            if let Some(refusal) = &verdict.refusal {
                world.log(|_| {
                    format!(
                        "scheduler {}, decision {} is refused: {}",
                        self.index, verdict.id, refusal.message
                    )
                });
            }
        }
        let start = world.clock.instant();
        let counts = &mut world.report.counts;
        let mut cpu = Duration::ZERO;
        let decision = timed(&mut cpu, || {
            for response in self.responses.drain(..) {
                counts.refused += self.state.handle_response(&response);
                self.assignments.extend(response.assignments);
            }
            let mirror = self.state.mirror();
            self.changes.drain(..).try_for_each(|changes| mirror.apply(changes))?;
            let next =
                self.assignments.pop_front_if(|next| mirror.has_reached(next.cursor.unwrap_or_default()));
            next.map(|assignment| self.state.decide(leader.term, assignment, Vec::new(), start)).transpose()
        });
        world.report.scheduler_cpu += cpu;
        let steps = if matches!(decision, Ok(Some(_))) { self.state.last_work().steps } else { 0 };
        let took = match (world.options.cost, &decision) {
            (Cost::Measured, _) => cpu,
            (Cost::Counted(each), Ok(Some(_))) => each + STEP * steps as u32,
            (Cost::Counted(_), _) => Duration::ZERO,
        };
        self.busy_until = world.clock.now + took;
        let decision = match decision {
            Ok(Some(decision)) => decision,
            Ok(None) => return false,
            Err(error) => {
                world.checker.violated(Rule::Protocol, error.to_string(), world.clock.now);
                return false;
            }
        };
        self.state.record_duration(start, took);
        counts.decisions += 1;
        counts.steps += steps;
        counts.preemptions +=
            u64::from(matches!(&decision.outcome, Some(Outcome::Place(it)) if !it.victims.is_empty()));
        world.log(|_| format!("scheduler {}, decision {}: {}", self.index, decision.id, describe(&decision)));
        world.checker.note_work("a decision", world.kubernetes.objects(), world.clock.now);
        let delay = took + world.clock.up_to(world.options.stream_delay);
        let event = CacheEvent::Decision(self.index, self.incarnation, decision.into());
        world.clock.send(&mut leader.fifo, delay, Event::Cache(leader.index, leader.incarnation, event));
        true
    }
}

fn describe(Decision { unit, outcome, .. }: &Decision) -> String {
    let unit =
        unit.strip_prefix("pod/").map_or(unit.clone(), |uid| format!("pod {}", uid.trim_start_matches('0')));
    match outcome {
        Some(Outcome::Place(place)) => {
            let nodes = Vec::from_iter(place.placements.iter().map(|it| it.node.as_str())).join(", ");
            let victims =
                Vec::from_iter(place.victims.iter().map(|uid| uid.trim_start_matches('0'))).join(", ");
            format!(
                "{unit} goes to {nodes}{}{victims}",
                if victims.is_empty() { "" } else { ", with the victims " }
            )
        }
        Some(Outcome::Wait(wait)) => {
            let nodes = Vec::from_iter(wait.reserve.iter().map(|it| it.node.as_str())).join(", ");
            format!(
                "{unit} waits{}{nodes}: {}",
                if nodes.is_empty() { "" } else { " and reserves " },
                wait.message
            )
        }
        None => unit,
    }
}
