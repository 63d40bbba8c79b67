//! How Ullage is deployed in a simulation, and what goes wrong with it.

use std::time::Duration;

use ullage_cache::{BackfillFlags, MoveFlags};
use ullage_engine::Strategy;

/// The default is one cache, one scheduler, delays of a few milliseconds, and no faults.
#[derive(Clone, Debug)]
pub struct Options {
    /// Fixes every delay and every lost reply.
    pub seed: u64,
    /// The number of caches. One leads, and the others stand by.
    pub caches: usize,
    /// The number of schedulers.
    pub schedulers: usize,
    /// How the schedulers choose among the nodes that fit.
    pub strategy: Strategy,
    /// How much virtual time Ullage's work takes.
    pub cost: Cost,
    /// The cache's `--reserve-after`.
    pub reserve_after: Duration,
    /// The cache's `--reserve-time`.
    pub reserve_time: Duration,
    /// The cache's flags for backfill.
    pub backfill: BackfillFlags,
    /// The cache's flags for moving pods.
    pub moves: MoveFlags,
    /// The cache's `--queue-preemption`.
    pub queue_preemption: QueuePreemption,
    /// How often the cache looks at its timers.
    pub tick: Duration,
    /// If this is more than `tick`, a cache that gets no input looks ever less often, down to once in this time.
    pub idle_tick: Duration,
    /// The checker watches the run.
    pub is_checked: bool,
    /// A request to the API server takes up to this long each way, and so does a watch event.
    pub api_delay: Duration,
    /// A message between the cache and a scheduler takes up to this long.
    pub stream_delay: Duration,
    /// A deleted pod takes up to this long to stop.
    pub grace: Duration,
    /// The share of requests whose replies are lost. Half of those are carried out all the same.
    pub lost_replies: f64,
    /// The share of binds that a webhook denies.
    pub denied_binds: f64,
    /// When the scenario's steps begin.
    pub lead_in: Duration,
    /// The faults to inject, each with its time.
    pub faults: Vec<(Duration, Fault)>,
}

/// What a queue may preempt other queues' pods for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum QueuePreemption {
    Off,
    Guaranteed,
    Share,
}

/// How much virtual time Ullage's own work takes.
#[derive(Clone, Copy, Debug)]
pub enum Cost {
    /// A decision takes this long, and a tenth of a microsecond for each step of its search. The cache takes none.
    Counted(Duration),
    /// Everything takes as long as it really does, so a run cannot be repeated exactly.
    Measured,
}

/// Something that goes wrong with Ullage's processes.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The leading cache is killed, and starts again with nothing.
    KillLeader,
    /// The leading cache loses its Lease, and keeps its state.
    LoseLease,
    /// The scheduler at this index is killed, and starts again with nothing.
    KillScheduler(usize),
    /// The streams of the scheduler at this index break, and it keeps its mirror.
    Disconnect(usize),
    /// The scheduler at this index does nothing for this long.
    Freeze(usize, Duration),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 0,
            caches: 1,
            schedulers: 1,
            strategy: Strategy::Spread,
            cost: Cost::Counted(Duration::from_micros(20)),
            reserve_after: Duration::from_secs(60),
            reserve_time: Duration::from_secs(600),
            backfill: BackfillFlags::default(),
            moves: MoveFlags::default(),
            queue_preemption: QueuePreemption::Guaranteed,
            tick: Duration::from_millis(100),
            idle_tick: Duration::ZERO,
            is_checked: true,
            api_delay: Duration::from_millis(2),
            stream_delay: Duration::from_micros(200),
            grace: Duration::from_secs(1),
            lost_replies: 0.0,
            denied_binds: 0.0,
            lead_in: Duration::from_secs(10),
            faults: Vec::new(),
        }
    }
}
