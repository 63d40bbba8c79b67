//! The cache's metrics. None has a label for each pod, group or node.

mod capacity;
mod queues;

use std::marker::PhantomData;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ullage_mesh::Mesh;

pub(crate) use self::capacity::CapacityMetrics;
use self::queues::QueueMetrics;

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// A counter for each value of the label `outcome`.
#[derive(Debug)]
pub(crate) struct Outcomes<T>(Family<Labels<1>, Counter>, PhantomData<fn(T)>);

impl<T> Default for Outcomes<T> {
    fn default() -> Self {
        Self(Family::default(), PhantomData)
    }
}

impl<T: Into<&'static str>> Outcomes<T> {
    fn register(mesh: &Mesh, name: &str, help: &str) -> Self {
        Self(mesh.metric(name, help, Family::default()), PhantomData)
    }

    pub(crate) fn count(&self, outcome: T) {
        self.add(outcome, 1);
    }

    pub(crate) fn add(&self, outcome: T, count: usize) {
        self.0.get_or_create(&[("outcome", outcome.into())]).inc_by(count as u64);
    }

    #[cfg(test)]
    pub(crate) fn get(&self, label: &'static str) -> u64 {
        self.0.get_or_create(&[("outcome", label)]).get()
    }
}

/// Declares the values of each `outcome` label. The texts are released, and never change.
macro_rules! outcomes {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meaning:meta])* $variant:ident = $label:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
        pub(crate) enum $name {
            $($(#[$meaning])* #[strum(serialize = $label)] $variant),*
        }
    )*};
}

outcomes! {
    DecisionOutcome {
        Placed = "placed",
        Preempting = "preempting",
        Waiting = "waiting",
        Stale = "stale",
        Conflict = "conflict",
        Invalid = "invalid",
    }
    BindOutcome {
        Bound = "bound",
        /// The watch will show which, and the pod stays assumed until then.
        AlreadyBoundOrDeleted = "overtaken",
        Denied = "denied",
        /// The bind may have taken effect, or may yet.
        Unknown = "unknown",
    }
    ClaimOutcome { Written = "written", Failed = "failed" }
    LateBindOutcome { Harmless = "harmless", Undone = "undone" }
    /// How a gang stopped being partially bound.
    GangOutcome { Completed = "completed", Gone = "gone", Evicted = "evicted" }
    EvictOutcome { Evicted = "evicted", AlreadyDeleted = "overtaken", Failed = "failed" }
    StatusOutcome { Written = "written", Outdated = "overtaken", Failed = "failed" }
    EventOutcome { Written = "written", Dropped = "dropped", Failed = "failed" }
    /// Why a reservation ended.
    ReservationOutcome { Used = "used", GivenUp = "given up", Expired = "lapsed" }
    /// How a move ended.
    MoveOutcome { Replaced = "replaced", Cancelled = "cancelled", Expired = "lapsed" }
}

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) leading: Gauge,
    pub(crate) nodes: Gauge,
    pub(crate) nodes_backed_off: Gauge,
    pub(crate) schedulers: Gauge,
    pub(crate) units: Gauge,
    pub(crate) assumed: Gauge,
    pub(crate) reserving: Gauge,
    pub(crate) queues: QueueMetrics,
    pub(crate) watch_age: Family<Labels<1>, Gauge>,
    pub(crate) watch_events: Family<Labels<2>, Counter>,
    pub(crate) decisions: Outcomes<DecisionOutcome>,
    pub(crate) equivalence_hits: Counter,
    pub(crate) binds: Outcomes<BindOutcome>,
    pub(crate) claim_writes: Outcomes<ClaimOutcome>,
    pub(crate) overallocations: Counter,
    pub(crate) late_binds: Outcomes<LateBindOutcome>,
    pub(crate) partial_gangs: Outcomes<GangOutcome>,
    pub(crate) evictions: Outcomes<EvictOutcome>,
    pub(crate) conditions: Outcomes<StatusOutcome>,
    pub(crate) events: Outcomes<EventOutcome>,
    pub(crate) reservations: Outcomes<ReservationOutcome>,
    pub(crate) backfills: Counter,
    pub(crate) overdue_evictions: Counter,
    pub(crate) moves: Outcomes<MoveOutcome>,
    pub(crate) group_writes: Outcomes<StatusOutcome>,
    pub(crate) queue_writes: Outcomes<StatusOutcome>,
}

impl Metrics {
    pub(crate) fn register(mesh: &Mesh) -> Self {
        let gauge = |name, help| mesh.metric(name, help, Gauge::default());
        Self {
            leading: gauge("cache_leading", "1 while this cache leads and assigns units"),
            nodes: gauge("cache_nodes", "Nodes known"),
            nodes_backed_off: gauge(
                "cache_nodes_backed_off",
                "Nodes whose kubelets have rejected a pod lately",
            ),
            schedulers: gauge("cache_schedulers", "Schedulers taking work"),
            units: gauge("cache_units", "Units in the leader's queue, in any state"),
            assumed: gauge(
                "cache_holds",
                "Assumed pods: they have a node, and their bind is not yet confirmed",
            ),
            reserving: gauge("cache_reserving", "Units that have a reservation"),
            queues: QueueMetrics::register(mesh),
            watch_age: mesh.metric(
                "cache_watch_age_seconds",
                "Time since a watch was last heard from",
                Family::default(),
            ),
            watch_events: mesh.metric(
                "cache_watch_events",
                "Events received from watches",
                Family::default(),
            ),
            decisions: Outcomes::register(mesh, "cache_decisions", "Schedulers' decisions"),
            equivalence_hits: mesh.metric(
                "cache_remembered_waits",
                "Units found unschedulable without a decision, because an equivalent unit is",
                Counter::default(),
            ),
            binds: Outcomes::register(mesh, "cache_binds", "Bind requests"),
            claim_writes: Outcomes::register(
                mesh,
                "cache_claim_writes",
                "ResourceClaims that were to be allocated, reserved or released",
            ),
            overallocations: mesh.metric(
                "cache_device_overallocations",
                "Times that ResourceClaims came to hold more of a device than there is",
                Counter::default(),
            ),
            late_binds: Outcomes::register(
                mesh,
                "cache_late_binds",
                "Binds that took effect after their pod was forgotten or their term had ended",
            ),
            partial_gangs: Outcomes::register(mesh, "cache_repairs", "Gangs that were left partially bound"),
            evictions: Outcomes::register(mesh, "cache_evictions", "Eviction requests"),
            conditions: Outcomes::register(
                mesh,
                "cache_notices",
                "Attempts to write a pod's PodScheduled condition",
            ),
            events: Outcomes::register(mesh, "cache_events", "Events about pods and groups"),
            reservations: Outcomes::register(mesh, "cache_reservations", "Reservations that have ended"),
            backfills: mesh.metric(
                "cache_backfills",
                "Units that were let into a reservation because they end in time",
                Counter::default(),
            ),
            overdue_evictions: mesh.metric(
                "cache_overdue_evictions",
                "Pods of such units that were to be evicted for outliving their estimates",
                Counter::default(),
            ),
            moves: Outcomes::register(
                mesh,
                "cache_moves",
                "Pods that were to be evicted so that their replacements run elsewhere",
            ),
            queue_writes: Outcomes::register(
                mesh,
                "cache_queue_writes",
                "Attempts to write a queue's status",
            ),
            group_writes: Outcomes::register(
                mesh,
                "cache_group_writes",
                "Attempts to write a PodGroup's status",
            ),
        }
    }
}
