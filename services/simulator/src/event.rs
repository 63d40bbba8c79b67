//! Everything that can be due on the virtual clock.

use ullage_cache::embedded::{Pending, Reply, Request, WatchEvent};
use ullage_proto::cache::{Decision, WatchResponse, WorkResponse};

use crate::{Fault, objects::PodId, scenario::Action};

pub(crate) enum Event {
    Step(Box<Action>),
    Fault(Fault),
    Kubernetes(Task),
    /// With the index of the cache or the scheduler, and the incarnation of it that the event is for.
    Cache(usize, u64, CacheEvent),
    Scheduler(usize, u64, SchedulerEvent),
    /// The other scheduler tries its pending pods.
    OtherScheduler,
    /// Some cache wins the Lease.
    Election,
    /// The checker looks at whether the cluster has come to rest.
    Check,
}

/// What a kubelet or a controller does after a while.
pub(crate) enum Task {
    Start(PodId),
    Succeed(PodId),
    Remove(PodId),
    /// Makes the pods that this workload lacks.
    Reconcile(usize),
    /// Makes the volume for a workload's claim.
    Provision(usize, usize),
}

pub(crate) enum CacheEvent {
    Observed(Box<WatchEvent>),
    /// The cache's pods have been listed since it won this term.
    Listed(u64),
    /// From the scheduler at this index, in this incarnation.
    Decision(usize, u64, Box<Decision>),
    /// A request reaches the API server. Says whether an earlier copy got no reply.
    Request(Box<Request>, Pending, bool),
    Reply(Pending, Reply),
    Reconcile,
    Tick,
}

pub(crate) enum SchedulerEvent {
    Connect,
    Disconnected,
    Response(Box<WorkResponse>),
    Changes(Box<WatchResponse>),
    Work,
}
