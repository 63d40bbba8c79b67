//! What a cluster has at the start, and what happens to it. Nothing here comes from the scheduler's own model.

use std::{
    collections::BTreeMap,
    iter::Sum,
    ops::{Add, Sub},
    time::Duration,
};

/// A cluster and its future.
#[derive(Clone, Debug, Default)]
pub struct Scenario {
    /// Other parts name a node by its index here.
    pub nodes: Vec<Node>,
    /// The queues that exist before any scheduler starts.
    pub queues: Vec<Queue>,
    /// The workloads that exist before any scheduler starts.
    pub workloads: Vec<Workload>,
    /// In order of time, which counts from when the first workloads have been decided.
    pub steps: Vec<(Duration, Action)>,
}

/// Amounts of the resources that scenarios use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Amounts {
    pub millicpu: i64,
    pub memory_mib: i64,
    pub gpus: i64,
}

/// One of the resources in [`Amounts`], in the same unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Resource {
    Cpu,
    Memory,
    Gpu,
}

/// One of Ullage's own Queues.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// Unique among the queues that exist at one time.
    pub name: String,
    /// The name of its parent, which need not exist.
    pub parent: Option<String>,
    /// Its amounts in the whole cluster.
    pub quota: Quota,
    /// Its node pools, each of which is a zone.
    pub pools: BTreeMap<u32, Quota>,
    /// `None` is the default.
    pub weight: Option<u32>,
    /// `None` is the parent's.
    pub min_runtime: Option<Duration>,
}

/// A queue's amounts of the resources that it names.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Quota {
    pub guaranteed: BTreeMap<Resource, i64>,
    pub reserved: BTreeMap<Resource, i64>,
    pub limit: BTreeMap<Resource, i64>,
}

/// A Node.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Node {
    pub name: String,
    pub zone: u32,
    pub rack: u32,
    pub allocatable: Amounts,
}

/// A controller and the pods that it keeps. It replaces a pod that is evicted or fails.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// Unique in a scenario. It is the value of its pods' label `app`.
    pub name: String,
    /// How its pods relate to each other.
    pub kind: Kind,
    /// How many pods it keeps.
    pub replicas: usize,
    /// What each pod asks for.
    pub requests: Amounts,
    /// The queue that its pods name.
    pub queue: Option<String>,
    /// The workload's pods' priority.
    pub priority: i32,
    /// The workload's pods have `preemptionPolicy: Never`.
    pub never_preempts: bool,
    /// The zone in its pods' node selector.
    pub zone: Option<u32>,
    /// Required anti-affinity among its own pods.
    pub anti_affinity: Option<Topology>,
    /// The workload's pods have a `ScheduleAnyway` constraint over zones.
    pub soft_spread: bool,
    /// The `maxUnavailable` of its PodDisruptionBudget, if it has one.
    pub max_unavailable: Option<usize>,
    /// Each pod has a claim of its own, whose volume is made in the zone of the pod's first node.
    pub has_claims: bool,
    /// Each pod succeeds once it has run this long.
    pub run_time: Option<Duration>,
    /// How long its pods say that they run.
    pub estimate: Option<Duration>,
    /// Its pods have opted in to being moved.
    pub is_movable: bool,
    /// How long the controller takes to replace a pod that has failed, as a Job does while it backs off.
    pub replacement_delay: Duration,
    /// A gang's pod that has succeeded is deleted soon, and not only once all have.
    pub deletes_succeeded: bool,
    /// A gang has `ullage.dev/on-broken: evict`.
    pub evicts_if_broken: bool,
    /// A model of kube-scheduler places the pods, by their requests and priority alone.
    pub is_for_other_scheduler: bool,
    /// The node of each pod that runs at the start.
    pub running_on: Vec<usize>,
}

/// How a workload's pods relate to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Each is scheduled alone, and restarts for ever.
    #[default]
    Deployment,
    /// Each is scheduled alone, and may finish.
    Job,
    /// A Job whose pods form a gang.
    Gang {
        /// How many must start together.
        min_member: usize,
        /// The pods must share a rack.
        one_rack: bool,
    },
}

/// A node label whose values are topology domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Topology {
    Host,
    Zone,
}

/// Something that a user or another controller does.
#[derive(Clone, Debug)]
pub enum Action {
    /// Creates a workload.
    Create(Workload),
    /// Deletes the workload of this name, with its pods and its budget.
    Delete(String),
    /// The running pods of the workload of this name succeed, and it makes no more.
    Complete(String),
    /// One running pod of the workload of this name fails.
    FailPod(String),
    /// One running pod of the workload of this name succeeds.
    FinishPod(String),
    /// One running pod of the workload of this name is deleted.
    DeletePod(String),
    /// Gives the node a new value for a label that no pod reads.
    Relabel(usize),
    /// Cordons the node, and evicts its pods as far as their budgets allow.
    Drain(usize),
    /// Uncordons the node.
    Uncordon(usize),
    /// Creates a queue, or replaces the one of its name.
    SetQueue(Queue),
    /// Deletes the queue of this name.
    DeleteQueue(String),
}

impl Resource {
    /// Every resource.
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Gpu];
}

impl Amounts {
    /// The amount of one resource.
    pub fn of(self, resource: Resource) -> i64 {
        match resource {
            Resource::Cpu => self.millicpu,
            Resource::Memory => self.memory_mib,
            Resource::Gpu => self.gpus,
        }
    }

    /// So many times each amount.
    pub fn times(self, count: i64) -> Self {
        Self { millicpu: self.millicpu * count, memory_mib: self.memory_mib * count, gpus: self.gpus * count }
    }

    /// With 4 GiB for each CPU.
    pub fn of_cpu(millicpu: i64) -> Self {
        Self { millicpu, memory_mib: millicpu * 4096 / 1000, gpus: 0 }
    }

    /// Whether none is more than in `free`, of the resources that `other` asks for.
    pub(crate) fn fits_beside(self, other: Self, free: Self) -> bool {
        Self { gpus: if other.gpus > 0 { self.gpus } else { free.gpus }, ..self }.fits_in(free)
    }

    /// Whether none is more than in `other`. An amount of zero always fits.
    pub fn fits_in(self, other: Self) -> bool {
        Resource::ALL.into_iter().all(|resource| self.of(resource) <= other.of(resource).max(0))
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            millicpu: self.millicpu + other.millicpu,
            memory_mib: self.memory_mib + other.memory_mib,
            gpus: self.gpus + other.gpus,
        }
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, Self { millicpu, memory_mib, gpus }: Self) -> Self {
        self + Self { millicpu: -millicpu, memory_mib: -memory_mib, gpus: -gpus }
    }
}

impl Sum for Amounts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

impl Node {
    /// The node's domain, as a number. `index` is its own.
    pub fn domain(&self, index: usize, topology: Topology) -> usize {
        match topology {
            Topology::Host => index,
            Topology::Zone => self.zone as usize,
        }
    }
}
