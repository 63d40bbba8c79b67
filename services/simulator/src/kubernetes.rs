//! A model of the API server's objects, and of the kubelets and controllers that act on them.

use std::time::Duration;

use crate::{
    clock::Clock,
    event::{Event, Task},
    objects::{Change, Claim, Controller, NodeState, Objects, Phase, Pod, PodId},
    scenario::{Action, Kind, Scenario, Workload},
};

/// The most that each of these takes.
const CONTROLLER_DELAY: Duration = Duration::from_millis(100);
const START_TIME: Duration = Duration::from_secs(1);
const PROVISION_TIME: Duration = Duration::from_secs(1);
/// For this long after the other scheduler's bind, one of Ullage's that was decided without it may still arrive.
const RACE_TIME: Duration = Duration::from_secs(10);

/// Why the API server does not carry out a request.
pub(crate) enum Refusal {
    /// The object is gone or has changed.
    Conflict,
    Budget,
}

/// What a Binding puts on its pod.
pub(crate) struct Annotations {
    pub(crate) term: u64,
    pub(crate) next_in_commit: Option<PodId>,
    pub(crate) minimum: Option<u32>,
    pub(crate) queue: Option<String>,
    pub(crate) backfilled_for: Option<String>,
}

/// The modelled API server, kubelets and controllers.
pub(crate) struct Kubernetes {
    objects: Objects,
    grace: Duration,
    last_pod: PodId,
    /// The changes that have not been sent to any watch yet.
    changes: Vec<Change>,
}

impl Kubernetes {
    pub(crate) fn new(scenario: &Scenario, grace: Duration, clock: &mut Clock) -> Self {
        let nodes =
            scenario.nodes.iter().map(|node| NodeState { spec: node.clone(), ..NodeState::default() });
        let queues = scenario.queues.iter().map(|queue| (queue.name.clone(), queue.clone())).collect();
        let objects = Objects { nodes: nodes.collect(), queues, ..Objects::default() };
        let mut kubernetes = Self { objects, grace, last_pod: 0, changes: Vec::new() };
        for workload in &scenario.workloads {
            kubernetes.create(workload.clone(), clock);
        }
        kubernetes.changes.clear();
        kubernetes
    }

    pub(crate) fn objects(&self) -> &Objects {
        &self.objects
    }

    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn act(&mut self, action: Action, clock: &mut Clock) {
        match action {
            Action::Create(workload) => self.create(workload, clock),
            Action::Delete(name) => {
                let Some(&index) = self.objects.by_name.get(&name) else { return };
                self.objects.controllers[index].is_deleted = true;
                self.changes.extend(self.objects.controllers[index].job(index));
                for id in self.pods_of(&name) {
                    self.delete(id, clock);
                }
            }
            Action::Complete(name) => {
                let Some(&index) = self.objects.by_name.get(&name) else { return };
                self.objects.controllers[index].is_complete = true;
                self.changes.extend(self.objects.controllers[index].job(index));
                for id in self.pods_of(&name) {
                    self.end(id, Phase::Succeeded, clock);
                }
            }
            Action::FailPod(name) => {
                if let Some(id) = self.running_pod_of(&name) {
                    self.end(id, Phase::Failed, clock);
                }
            }
            Action::FinishPod(name) => {
                if let Some(id) = self.running_pod_of(&name) {
                    self.end(id, Phase::Succeeded, clock);
                }
            }
            Action::DeletePod(name) => {
                if let Some(id) = self.running_pod_of(&name) {
                    self.delete(id, clock);
                }
            }
            Action::SetQueue(queue) => {
                self.objects.queues.insert(queue.name.clone(), queue.clone());
                self.changes.push(Change::Queue(queue.name.clone(), Some(queue.into())));
            }
            Action::DeleteQueue(name) => {
                if self.objects.queues.remove(&name).is_some() {
                    self.changes.push(Change::Queue(name, None));
                }
            }
            Action::Relabel(node) => self.change_node(node, |node| node.revision += 1),
            Action::Uncordon(node) => self.change_node(node, |node| node.is_cordoned = false),
            Action::Drain(node) => {
                self.change_node(node, |node| node.is_cordoned = true);
                let here = self.objects.pods.values().filter(|pod| pod.node == Some(node) && pod.is_live());
                for id in Vec::from_iter(here.map(|pod| pod.id)) {
                    let _ = self.evict(id, false, clock);
                }
            }
        }
    }

    pub(crate) fn run(&mut self, task: Task, clock: &mut Clock) {
        match task {
            Task::Start(id) => self.start(id, clock),
            Task::Succeed(id) => self.end(id, Phase::Succeeded, clock),
            Task::Remove(id) => self.remove(id, clock),
            Task::Reconcile(workload) => self.reconcile(workload, clock),
            Task::Provision(workload, ordinal) => {
                let Some(node) = self.objects.controllers[workload].claims[ordinal].selected_node else {
                    return;
                };
                let zone = self.objects.nodes[node].spec.zone;
                self.changes.push(Change::Volume { workload, ordinal, zone });
                self.change_claim(workload, ordinal, |claim| claim.zone = Some(zone));
            }
        }
    }

    pub(crate) fn bind(
        &mut self,
        id: PodId,
        node: usize,
        Annotations { term, next_in_commit, minimum, queue, backfilled_for }: Annotations,
        clock: &mut Clock,
    ) -> Result<(), Refusal> {
        let workload =
            self.objects.pods.get(&id).filter(|pod| pod.node.is_none()).ok_or(Refusal::Conflict)?.workload;
        let is_rejected = self.has_lost_race(workload, node, clock.now);
        if is_rejected {
            clock.after(self.grace, Event::Kubernetes(Task::Remove(id)));
            self.reconcile_soon(workload, clock);
        } else {
            let start = clock.up_to(START_TIME);
            clock.after(start, Event::Kubernetes(Task::Start(id)));
        }
        self.change_pod(id, |pod| {
            pod.node = Some(node);
            pod.bound = Some(clock.now);
            pod.term = Some(term);
            pod.charged_queue = queue;
            pod.backfilled_for = backfilled_for;
            pod.next_in_commit = next_in_commit;
            pod.minimum_at_commit = minimum;
            pod.unscheduled = None;
            if is_rejected {
                (pod.phase, pod.is_rejected) = (Phase::Failed, true);
            }
        })
    }

    pub(crate) fn bind_for_other_scheduler(&mut self, id: PodId, node: usize, clock: &mut Clock) {
        self.objects.nodes[node].last_foreign_bind = Some(clock.now);
        let start = clock.up_to(START_TIME);
        clock.after(start, Event::Kubernetes(Task::Start(id)));
        let _ = self.change_pod(id, |pod| pod.node = Some(node));
    }

    /// Whether the other scheduler has just taken the capacity that a pod of this workload needs on the node. Any other
    /// bind that does not fit is admitted, for the checker to find.
    fn has_lost_race(&self, workload: usize, node: usize, now: Duration) -> bool {
        let here = &self.objects.nodes[node];
        here.last_foreign_bind.is_some_and(|at| now < at + RACE_TIME) && {
            let on_node = self.objects.pods.values().filter(|pod| pod.occupies() == Some(node));
            let taken = on_node.map(|pod| self.objects.spec(pod.workload).requests).sum();
            !self.objects.spec(workload).requests.fits_in(here.spec.allocatable - taken)
        }
    }

    pub(crate) fn evict(&mut self, id: PodId, is_dry_run: bool, clock: &mut Clock) -> Result<(), Refusal> {
        let pod = self.objects.pods.get(&id).ok_or(Refusal::Conflict)?;
        let is_healthy = pod.phase == Phase::Running && !pod.is_terminating;
        if is_healthy && self.objects.controllers[pod.workload].allowed == Some(0) {
            return Err(Refusal::Budget);
        }
        if !is_dry_run {
            self.delete(id, clock);
        }
        Ok(())
    }

    /// Notes for the report why the pod was evicted. No watch shows that.
    pub(crate) fn mark_moved(&mut self, id: PodId) {
        self.objects.pods.entry(id).and_modify(|pod| pod.is_moved = true);
    }

    pub(crate) fn select_node(
        &mut self,
        (workload, ordinal): (usize, usize),
        version: u64,
        node: usize,
        clock: &mut Clock,
    ) -> Result<(), Refusal> {
        if self.objects.controllers[workload].claims[ordinal].version != version {
            return Err(Refusal::Conflict);
        }
        self.change_claim(workload, ordinal, |claim| claim.selected_node = Some(node));
        let time = clock.up_to(PROVISION_TIME);
        clock.after(time, Event::Kubernetes(Task::Provision(workload, ordinal)));
        Ok(())
    }

    pub(crate) fn change_pod(&mut self, id: PodId, change: impl FnOnce(&mut Pod)) -> Result<(), Refusal> {
        let pod = self.objects.pods.get_mut(&id).ok_or(Refusal::Conflict)?;
        let before = pod.clone();
        change(pod);
        pod.version += 1;
        self.changes.push(Change::Pod { before: Some(before.into()), after: Some(pod.clone().into()) });
        let workload = pod.workload;
        self.update_budget(workload);
        Ok(())
    }

    fn pods_of(&self, name: &str) -> Vec<PodId> {
        self.objects
            .by_name
            .get(name)
            .into_iter()
            .flat_map(|&index| &self.objects.controllers[index].pods)
            .copied()
            .collect()
    }

    fn running_pod_of(&self, name: &str) -> Option<PodId> {
        let is_running = |pod: &Pod| pod.phase == Phase::Running && pod.is_live();
        self.pods_of(name).into_iter().find(|id| is_running(&self.objects.pods[id]))
    }

    fn create(&mut self, spec: Workload, clock: &mut Clock) {
        let index = self.objects.controllers.len();
        let running_on = spec.running_on.clone();
        self.objects.by_name.insert(spec.name.clone(), index);
        let claims = vec![Claim::default(); if spec.has_claims { spec.replicas } else { 0 }];
        self.objects.controllers.push(Controller { spec, claims, ..Controller::default() });
        self.changes.extend(self.objects.controllers[index].job(index));
        for ordinal in 0..self.objects.controllers[index].claims.len() {
            let zone = running_on.get(ordinal).map(|&node| self.objects.nodes[node].spec.zone);
            self.change_claim(index, ordinal, |claim| claim.zone = zone);
        }
        for (ordinal, node) in running_on.into_iter().enumerate() {
            let id = self.add_pod(index, ordinal, Some(node), clock);
            self.start(id, clock);
        }
        self.reconcile(index, clock);
        self.update_budget(index);
    }

    fn reconcile(&mut self, index: usize, clock: &mut Clock) {
        let controller = &self.objects.controllers[index];
        if controller.is_deleted || controller.is_complete || clock.now < controller.backs_off_until {
            return;
        }
        let mut is_missing = vec![true; controller.spec.replicas];
        let live = self.objects.pods_of(index).filter(|pod| pod.is_live()).map(|pod| pod.ordinal);
        for ordinal in live.chain(controller.succeeded.iter().copied()) {
            is_missing[ordinal] = false;
        }
        for ordinal in (0..is_missing.len()).filter(|&ordinal| is_missing[ordinal]) {
            self.add_pod(index, ordinal, None, clock);
        }
    }

    fn add_pod(&mut self, workload: usize, ordinal: usize, node: Option<usize>, clock: &Clock) -> PodId {
        self.last_pod += 1;
        let (created, bound) = (clock.now, node.map(|_| clock.now));
        let pod = Pod { id: self.last_pod, workload, ordinal, node, created, bound, ..Pod::default() };
        self.objects.controllers[workload].pods.insert(pod.id);
        self.changes.push(Change::Pod { before: None, after: Some(pod.clone().into()) });
        self.objects.pods.insert(pod.id, pod);
        self.last_pod
    }

    fn start(&mut self, id: PodId, clock: &mut Clock) {
        let Some(pod) = self.objects.pods.get(&id).filter(|pod| pod.is_live()) else { return };
        let controller = &self.objects.controllers[pod.workload];
        if let Some(time) =
            if controller.is_complete { Some(Duration::ZERO) } else { controller.spec.run_time }
        {
            clock.after(time, Event::Kubernetes(Task::Succeed(id)));
        }
        let _ = self.change_pod(id, |pod| pod.phase = Phase::Running);
    }

    /// A gang's pods that have succeeded are usually kept until all have. Any other is removed soon.
    fn end(&mut self, id: PodId, phase: Phase, clock: &mut Clock) {
        let pod = self.objects.pods.get(&id).filter(|pod| pod.phase == Phase::Running && pod.is_live());
        let Some(&Pod { workload, ordinal, .. }) = pod else { return };
        let _ = self.change_pod(id, |pod| pod.phase = phase);
        let controller = &mut self.objects.controllers[workload];
        let mut removed = vec![id];
        if phase == Phase::Succeeded {
            controller.succeeded.push(ordinal);
            self.changes.extend(controller.job(workload));
            if matches!(controller.spec.kind, Kind::Gang { .. }) && !controller.spec.deletes_succeeded {
                let is_over = controller.succeeded.len() == controller.spec.replicas;
                removed = if is_over { controller.pods.iter().copied().collect() } else { Vec::new() };
            }
        }
        let delay = controller.spec.replacement_delay;
        if phase == Phase::Failed && !delay.is_zero() {
            controller.backs_off_until = clock.now + delay;
            clock.after(delay, Event::Kubernetes(Task::Reconcile(workload)));
        }
        for id in removed {
            clock.after(self.grace, Event::Kubernetes(Task::Remove(id)));
        }
        self.reconcile_soon(workload, clock);
    }

    pub(crate) fn delete(&mut self, id: PodId, clock: &mut Clock) {
        let Some(pod) = self.objects.pods.get(&id).filter(|pod| !pod.is_terminating) else { return };
        if pod.node.is_none() || !pod.is_live() {
            return self.remove(id, clock);
        }
        self.reconcile_soon(pod.workload, clock);
        let grace_ends = Some(clock.now + self.grace);
        let _ = self.change_pod(id, |pod| (pod.is_terminating, pod.grace_ends) = (true, grace_ends));
        let grace = clock.up_to(self.grace);
        clock.after(grace, Event::Kubernetes(Task::Remove(id)));
    }

    fn remove(&mut self, id: PodId, clock: &mut Clock) {
        let Some(pod) = self.objects.pods.remove(&id) else { return };
        let workload = pod.workload;
        self.objects.controllers[workload].pods.remove(&id);
        self.changes.push(Change::Pod { before: Some(pod.into()), after: None });
        self.update_budget(workload);
        self.reconcile_soon(workload, clock);
    }

    fn reconcile_soon(&self, workload: usize, clock: &mut Clock) {
        let delay = clock.up_to(CONTROLLER_DELAY);
        clock.after(delay, Event::Kubernetes(Task::Reconcile(workload)));
    }

    fn update_budget(&mut self, workload: usize) {
        let controller = &self.objects.controllers[workload];
        let max_unavailable = if controller.is_deleted { None } else { controller.spec.max_unavailable };
        let allowed = max_unavailable.map(|most| {
            let healthy =
                self.objects.pods_of(workload).filter(|pod| pod.is_live() && pod.phase == Phase::Running);
            (most + healthy.count()).saturating_sub(controller.spec.replicas)
        });
        if std::mem::replace(&mut self.objects.controllers[workload].allowed, allowed) != allowed {
            self.changes.push(Change::Budget { workload, allowed });
        }
    }

    fn change_node(&mut self, index: usize, change: impl FnOnce(&mut NodeState)) {
        change(&mut self.objects.nodes[index]);
        self.changes.push(Change::Node(index, self.objects.nodes[index].clone()));
    }

    fn change_claim(&mut self, workload: usize, ordinal: usize, change: impl FnOnce(&mut Claim)) {
        let claim = &mut self.objects.controllers[workload].claims[ordinal];
        change(claim);
        claim.version += 1;
        self.changes.push(Change::Claim { workload, ordinal, claim: *claim });
    }
}
