//! The driver's view of the cluster, and what controllers and kubelets would write. It does no I/O.
//!
//! A pod goes from `Waiting` through `Bound` and `Running` to `Succeeded`. An eviction or a deletion takes it
//! through `Terminating` to `Gone`, and its workload replaces it. Only the watch moves a pod to another state.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use ullage_simulator::scenario::{Action, Amounts, Node, Workload};

use crate::{Finding, observer::SlimPod};

/// Something to send to the API server. A string is a pod's name, unless its variant says otherwise.
#[derive(Debug, PartialEq)]
pub(super) enum Write {
    Create(String),
    /// Of the workload with this name.
    CreateBudget(String),
    Start(String),
    Succeed(String),
    Remove(String),
    Relabel {
        node: usize,
        revision: usize,
    },
    Drain {
        node: usize,
        pods: Vec<String>,
    },
    Uncordon {
        node: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PodState {
    Waiting,
    Bound,
    Running,
    Terminating,
    Succeeded,
    Gone,
}

impl PodState {
    fn of(pod: &SlimPod, is_deleted: bool) -> Self {
        match pod.status.phase.as_str() {
            _ if is_deleted => Self::Gone,
            "Succeeded" => Self::Succeeded,
            _ if pod.spec.node_name.is_none() => Self::Waiting,
            _ if pod.metadata.deletion_timestamp.is_some() => Self::Terminating,
            "Running" => Self::Running,
            _ => Self::Bound,
        }
    }

    fn uses_node(self) -> bool {
        matches!(self, Self::Bound | Self::Running | Self::Terminating)
    }
}

/// A pod that the driver has made. The record outlives the pod.
pub(super) struct Pod {
    pub(super) workload: Rc<Workload>,
    /// The pod that this one replaces, or that one's own `first`. They share a claim, which has that name.
    pub(super) first: Option<String>,
    pub(super) state: PodState,
    pub(super) node: Option<usize>,
    pub(super) sent: Option<Instant>,
    /// When the watch first showed it.
    seen: Option<Instant>,
    bound: Option<Instant>,
    /// A scheduler has marked the pod unschedulable.
    pub(super) is_unschedulable: bool,
    /// A scheduler has preempted for it.
    pub(super) was_nominated: bool,
    /// A drain has asked for its eviction, so it is no scheduler's victim.
    pub(super) is_drained: bool,
}

/// A workload's controller.
struct Controller {
    workload: Rc<Workload>,
    /// Every pod that the controller has made.
    pods: Vec<String>,
    is_complete: bool,
}

/// Every pod and workload that the driver has made, as its watch last showed them.
#[derive(Default)]
pub(super) struct Cluster<'a> {
    nodes: &'a [Node],
    node_indices: HashMap<&'a str, usize>,
    requested: Vec<Amounts>,
    controllers: HashMap<String, Controller>,
    pub(super) pods: HashMap<String, Pod>,
    /// Workloads whose budget's status has to be written.
    pub(super) stale_budgets: BTreeSet<String>,
    revision: usize,
    /// Pods that a scheduler evicted or deleted.
    pub(super) victims: usize,
    /// Pods that a drain evicted.
    pub(super) drained: usize,
    /// Binds that took a node over its capacity. The pods may have ended before the objects are read back.
    pub(super) findings: Vec<Finding>,
}

impl<'a> Cluster<'a> {
    pub(super) fn new(nodes: &'a [Node]) -> Self {
        let node_indices =
            nodes.iter().enumerate().map(|(index, node)| (node.name.as_str(), index)).collect();
        Self { nodes, node_indices, requested: vec![Amounts::default(); nodes.len()], ..Self::default() }
    }

    pub(super) fn node_named(&self, name: &str) -> Option<&'a Node> {
        Some(&self.nodes[*self.node_indices.get(name)?])
    }

    pub(super) fn workload(&self, name: &str) -> Result<Rc<Workload>> {
        let controller =
            self.controllers.get(name).with_context(|| format!("there is no workload {name}"))?;
        Ok(controller.workload.clone())
    }

    pub(super) fn pod_mut(&mut self, name: &str) -> Result<&mut Pod> {
        self.pods.get_mut(name).with_context(|| format!("there is no pod {name}"))
    }

    pub(super) fn act(&mut self, action: &Action) -> Result<Vec<Write>> {
        match *action {
            Action::Create(ref workload) => self.create(workload),
            Action::Complete(ref name) => self.complete(name),
            Action::Relabel(node) => {
                self.revision += 1;
                Ok(vec![Write::Relabel { node, revision: self.revision }])
            }
            Action::Drain(node) => Ok(vec![self.drain(node)]),
            Action::Uncordon(node) => Ok(vec![Write::Uncordon { node }]),
            _ => bail!("the driver cannot play {action:?}"),
        }
    }

    pub(super) fn create(&mut self, workload: &Workload) -> Result<Vec<Write>> {
        ensure!(workload.run_time.is_none(), "the driver cannot play the run time of {}", workload.name);
        let mut controller =
            Controller { workload: Rc::new(workload.clone()), pods: Vec::new(), is_complete: false };
        let mut writes = Vec::new();
        for index in 0..workload.replicas {
            let (name, mut pod) = controller.new_pod(None);
            if let Some(&node) = workload.running_on.get(index) {
                (pod.state, pod.node) = (PodState::Running, Some(node));
                self.requested[node] = self.requested[node] + workload.requests;
            }
            self.pods.insert(name.clone(), pod);
            writes.push(Write::Create(name));
        }
        if workload.max_unavailable.is_some() {
            writes.push(Write::CreateBudget(workload.name.clone()));
        }
        self.controllers.insert(workload.name.clone(), controller);
        Ok(writes)
    }

    /// A pod that does not run yet succeeds as soon as it does.
    fn complete(&mut self, name: &str) -> Result<Vec<Write>> {
        let controller =
            self.controllers.get_mut(name).with_context(|| format!("there is no workload {name}"))?;
        controller.is_complete = true;
        let running = controller.pods.iter().filter(|&name| self.pods[name].state == PodState::Running);
        Ok(running.cloned().map(Write::Succeed).collect())
    }

    fn drain(&mut self, node: usize) -> Write {
        let mut pods = Vec::new();
        for (name, pod) in &mut self.pods {
            if pod.node == Some(node) && matches!(pod.state, PodState::Bound | PodState::Running) {
                pod.is_drained = true;
                pods.push(name.clone());
            }
        }
        pods.sort();
        Write::Drain { node, pods }
    }

    /// Applies a change that the watch showed at the time `now`.
    pub(super) fn observe(&mut self, seen: &SlimPod, is_deleted: bool, now: Instant) -> Result<Vec<Write>> {
        let name = &seen.metadata.name;
        let pod =
            self.pods.get_mut(name).with_context(|| format!("the driver did not create the pod {name}"))?;
        pod.seen.get_or_insert(now);
        pod.is_unschedulable |= seen.is_unschedulable();
        pod.was_nominated |= seen.status.nominated_node_name.is_some();
        let state = PodState::of(seen, is_deleted);
        let workload = pod.workload.clone();
        let before = mem::replace(&mut pod.state, state);
        if before == state {
            return Ok(Vec::new());
        }

        if let (None, Some(node_name)) = (pod.node, &seen.spec.node_name) {
            let node = self.node_indices.get(node_name.as_str());
            let &node =
                node.with_context(|| format!("pod {name} is bound to {node_name}, which does not exist"))?;
            (pod.node, pod.bound) = (Some(node), Some(now));
        }
        if let Some(node) = pod.node {
            let requested = &mut self.requested[node];
            if before.uses_node() && !state.uses_node() {
                *requested = *requested - workload.requests;
            } else if state.uses_node() && !before.uses_node() {
                *requested = *requested + workload.requests;
                if !requested.fits_in(self.nodes[node].allocatable) {
                    self.findings
                        .push(Finding::DidNotFit { pod: name.clone(), node: self.nodes[node].name.clone() });
                }
            }
        }
        if workload.max_unavailable.is_some() && [before, state].contains(&PodState::Running) {
            self.stale_budgets.insert(workload.name.clone());
        }

        let controller = self.controllers.get_mut(&workload.name).context("a pod has no workload")?;
        let mut writes = match state {
            PodState::Bound => vec![Write::Start(name.clone())],
            PodState::Running if controller.is_complete => vec![Write::Succeed(name.clone())],
            PodState::Terminating => vec![Write::Remove(name.clone())],
            _ => Vec::new(),
        };
        let was_active = matches!(before, PodState::Waiting | PodState::Bound | PodState::Running);
        if was_active && matches!(state, PodState::Terminating | PodState::Gone) {
            if pod.is_drained {
                self.drained += 1;
            } else {
                self.victims += 1;
            }
            if !controller.is_complete {
                let (name, pod) = controller.new_pod(Some(pod.first.as_ref().unwrap_or(name).clone()));
                self.pods.insert(name.clone(), pod);
                writes.push(Write::Create(name));
            }
        }
        Ok(writes)
    }

    /// The status of a workload's budget. `disrupted` are the pods that the Eviction API has noted in it: as in the
    /// disruption controller, one that the watch still shows as running stays noted, and is not healthy.
    pub(super) fn budget_status(&self, name: &str, mut disrupted: Map<String, Value>) -> Result<Value> {
        let Controller { workload, pods, .. } =
            self.controllers.get(name).with_context(|| format!("there is no workload {name}"))?;
        let is_running =
            |name: &String| self.pods.get(name).is_some_and(|pod| pod.state == PodState::Running);
        disrupted.retain(|name, _| is_running(name));
        let healthy = pods.iter().filter(|&name| is_running(name) && !disrupted.contains_key(name)).count();
        let desired = workload.replicas.saturating_sub(workload.max_unavailable.unwrap_or(0));
        Ok(json!({
            "observedGeneration": 1,
            "expectedPods": workload.replicas,
            "desiredHealthy": desired,
            "currentHealthy": healthy,
            "disruptionsAllowed": healthy.saturating_sub(desired),
            "disruptedPods": disrupted,
        }))
    }

    pub(super) fn count(&self, prefix: &str, condition: impl Fn(&Pod) -> bool) -> usize {
        self.pods.iter().filter(|(name, pod)| name.starts_with(prefix) && condition(pod)).count()
    }

    /// How long each pod whose name begins so waited, or `None` if it was never bound. Replacements are left out.
    pub(super) fn waits(&self, prefix: &str) -> Vec<Option<Duration>> {
        self.originals(prefix).map(|pod| Some(pod.bound? - pod.sent?)).collect()
    }

    /// How long the API server took to create each of those pods and show it. No scheduler has a part in that.
    pub(super) fn creations(&self, prefix: &str) -> Vec<Option<Duration>> {
        self.originals(prefix).map(|pod| Some(pod.seen? - pod.sent?)).collect()
    }

    fn originals(&self, prefix: &str) -> impl Iterator<Item = &Pod> {
        let pods =
            self.pods.iter().filter(move |(name, pod)| name.starts_with(prefix) && pod.first.is_none());
        pods.map(|(_, pod)| pod)
    }
}

impl Controller {
    fn new_pod(&mut self, first: Option<String>) -> (String, Pod) {
        let name = format!("{}-{}", self.workload.name, self.pods.len());
        self.pods.push(name.clone());
        let pod = Pod {
            workload: self.workload.clone(),
            first,
            state: PodState::Waiting,
            node: None,
            sent: None,
            seen: None,
            bound: None,
            is_unschedulable: false,
            was_nominated: false,
            is_drained: false,
        };
        (name, pod)
    }
}
