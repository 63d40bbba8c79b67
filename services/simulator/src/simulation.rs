//! The event loop.

use std::{collections::HashMap, time::Duration};

use crate::{
    Fault, Options, Report, Started,
    check::Checker,
    clock::Clock,
    event::Event,
    kubernetes::Kubernetes,
    objects::{Change, Phase, Pod, PodId},
    other_scheduler,
    scenario::{Action, Scenario},
    translate::Translator,
    ullage::{Cache, Scheduler},
    world::World,
};

/// From when a leader goes until another wins. Every request that it has sent has been served by then.
const LEASE: Duration = Duration::from_secs(5);
const CHECK_PERIOD: Duration = Duration::from_secs(10);

/// A scenario that is being played.
pub struct Simulation {
    world: World,
    caches: Vec<Cache>,
    schedulers: Vec<Scheduler>,
    term: u64,
    /// For each pod that was bound and is on its node: its index in the report's `started`.
    started: HashMap<PodId, usize>,
    /// For each pod that waits: the first start that it was told.
    told: HashMap<PodId, Duration>,
    /// `None` while the other scheduler has no workload, and else whether it is about to try its pods.
    is_other_scheduler_due: Option<bool>,
}

impl Simulation {
    /// At time zero, with the scenario's first workloads in the API server.
    ///
    /// # Panics
    ///
    /// If the scenario names a node that it does not have.
    pub fn new(scenario: Scenario, options: Options) -> Self {
        let mut clock = Clock::new(options.seed);
        let created = scenario.steps.iter().filter_map(|(_, action)| match action {
            Action::Create(workload) => Some(workload),
            _ => None,
        });
        let has_other_scheduler =
            scenario.workloads.iter().chain(created).any(|it| it.is_for_other_scheduler);
        let kubernetes = Kubernetes::new(&scenario, options.grace, &mut clock);
        let translator = Translator::new(&scenario.nodes);
        let checker = Checker::new(kubernetes.objects(), &options);
        clock.after(Duration::ZERO, Event::Election);
        if options.is_checked {
            clock.after(CHECK_PERIOD, Event::Check);
        }
        for (at, action) in scenario.steps {
            clock.after(options.lead_in + at, Event::Step(action.into()));
        }
        for &(at, fault) in &options.faults {
            clock.after(at, Event::Fault(fault));
        }
        let caches = options.caches.max(1);
        let schedulers = options.schedulers.max(1);
        let mut world =
            World { clock, options, kubernetes, translator, checker, report: Report::default(), log: None };
        let caches = (0..caches).map(|index| Cache::start(index, 0, &mut world)).collect();
        let schedulers = (0..schedulers).map(|index| Scheduler::start(index, 0, &mut world)).collect();
        Self {
            world,
            caches,
            schedulers,
            term: 0,
            started: HashMap::new(),
            told: HashMap::new(),
            is_other_scheduler_due: has_other_scheduler.then_some(false),
        }
    }

    /// From now on, `log` is called for each step, fault, change to a pod, decision and refusal, with its time.
    pub fn log_to(&mut self, log: impl FnMut(Duration, String) + 'static) {
        self.world.log = Some(Box::new(log));
    }

    /// Plays on until this virtual time.
    pub fn run_until(&mut self, end: Duration) -> &Report {
        while let Some(event) = self.world.clock.next(end) {
            self.handle(event);
            for change in self.world.kubernetes.take_changes() {
                self.publish(&change);
            }
        }
        self.world.report.violations.clone_from(self.world.checker.violations());
        &self.world.report
    }

    /// For each pod that has no node: the name of its workload, and the message that it has been given.
    pub fn waiting(&self) -> Vec<(&str, &str)> {
        let objects = self.world.kubernetes.objects();
        let pods = objects.pods.values().filter(|pod| pod.node.is_none());
        pods.map(|pod| (&*objects.spec(pod.workload).name, pod.unscheduled.as_ref().map_or("", |it| &it.1)))
            .collect()
    }

    fn handle(&mut self, event: Event) {
        let world = &mut self.world;
        match event {
            Event::Step(action) => {
                world.log(|_| format!("{action:?}"));
                world.kubernetes.act(*action, &mut world.clock);
            }
            Event::Kubernetes(task) => world.kubernetes.run(task, &mut world.clock),
            Event::Cache(index, incarnation, event) => self.caches[index].handle(incarnation, event, world),
            Event::Scheduler(index, incarnation, event) => {
                self.schedulers[index].handle(incarnation, event, &mut self.caches, world)
            }
            Event::OtherScheduler => {
                self.is_other_scheduler_due = Some(false);
                let preempted = other_scheduler::schedule(&mut world.kubernetes, &mut world.clock);
                world.report.counts.foreign_preemptions += preempted;
            }
            Event::Fault(fault) => self.inject(fault),
            Event::Election => {
                world.report.counts.failovers = self.term;
                self.term += 1;
                let winner = world.clock.rng.usize(..self.caches.len());
                self.caches[winner].win(self.term, world);
            }
            Event::Check => {
                world.checker.check_progress(world.kubernetes.objects(), world.clock.now);
                world.clock.after(CHECK_PERIOD, Event::Check);
            }
        }
    }

    fn publish(&mut self, change: &Change) {
        if let Change::Pod { before: Some(before), after } = change {
            self.report_pod(before, after.as_deref());
        }
        let world = &mut self.world;
        match change {
            Change::Pod { after: Some(pod), .. } => world.log(|objects| pod.describe(objects)),
            Change::Pod { before: Some(pod), .. } => world.log(|_| format!("pod {} is gone", pod.id)),
            _ => {}
        }
        world.checker.note_change(change, world.kubernetes.objects(), world.clock.now);
        for cache in &mut self.caches {
            cache.send_watch_event(change, world);
        }
        if self.is_other_scheduler_due == Some(false) {
            self.is_other_scheduler_due = Some(true);
            let delay = world.clock.up_to(2 * world.options.api_delay);
            world.clock.after(delay, Event::OtherScheduler);
        }
    }

    fn report_pod(&mut self, before: &Pod, after: Option<&Pod>) {
        let World { report, kubernetes, clock, .. } = &mut self.world;
        match (before.node, after.and_then(Pod::occupies)) {
            (None, Some(node)) => {
                self.started.insert(before.id, report.started.len());
                report.started.push(Started {
                    workload: kubernetes.objects().spec(before.workload).name.clone(),
                    node,
                    created: before.created,
                    bound: clock.now,
                    ended: None,
                    has_succeeded: false,
                    was_moved: false,
                    told: self.told.remove(&before.id),
                });
            }
            (Some(_), None) => {
                if let Some(index) = self.started.remove(&before.id) {
                    report.started[index].ended = Some(clock.now);
                    report.started[index].was_moved = before.is_moved;
                    report.started[index].has_succeeded =
                        after.is_some_and(|it| it.phase == Phase::Succeeded);
                }
            }
            (None, None) => {
                if let Some(start) = after.and_then(Pod::expected_start) {
                    self.told.entry(before.id).or_insert(start);
                }
            }
            (Some(_), Some(_)) => {}
        }
    }

    fn inject(&mut self, fault: Fault) {
        let world = &mut self.world;
        let count = self.schedulers.len();
        let mut lasts = Duration::ZERO;
        world.log(|_| format!("{fault:?}"));
        match fault {
            Fault::KillLeader | Fault::LoseLease => {
                let Some(leader) = self.caches.iter_mut().find(|cache| cache.leads()) else { return };
                if matches!(fault, Fault::KillLeader) {
                    leader.restart(world);
                } else {
                    leader.lose(world);
                }
                lasts = LEASE;
                world.clock.after(LEASE, Event::Election);
            }
            Fault::KillScheduler(index) | Fault::Disconnect(index) => {
                for cache in &mut self.caches {
                    cache.disconnect(index % count, world);
                }
                if matches!(fault, Fault::KillScheduler(_)) {
                    self.schedulers[index % count].restart(world);
                }
            }
            Fault::Freeze(index, time) => {
                lasts = time;
                self.schedulers[index % count].freeze(world.clock.now + time);
            }
        }
        world.checker.note_fault(world.clock.now + lasts);
    }
}
