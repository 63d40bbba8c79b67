//! The task that owns the state: it applies a batch of inputs, and then starts the writes that the state asks for.

use std::time::Duration;

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior},
};
use ullage_mesh::{Mesh, Pending};

use crate::{
    api::{Eligibility, LeaseStatus, Writers},
    input::Input,
    metrics::CapacityMetrics,
    state::State,
};

const BATCH_LEN: usize = 512;
/// The resolution of backoffs and deadlines.
const TICK: Duration = Duration::from_millis(100);
/// While binds and evictions are backlogged, inputs are collected for this long. Acting on each as it comes would gain nothing.
const BATCH_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct Actor {
    pub(crate) state: State,
    pub(crate) inputs: mpsc::Receiver<Input>,
    pub(crate) lease_status: watch::Receiver<LeaseStatus>,
    pub(crate) eligibility: watch::Sender<Eligibility>,
    pub(crate) writers: Writers,
    /// The process is not ready until this is dropped.
    pub(crate) first_lists: Option<Pending>,
}

impl Actor {
    pub(crate) async fn run(mut self, mesh: Mesh) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut batch, mut capacity) = (Vec::new(), CapacityMetrics::register(&mesh));
        loop {
            tokio::select! {
                _ = self.inputs.recv_many(&mut batch, BATCH_LEN) => {}
                _ = ticks.tick() => {}
            }
            let now = Instant::now();
            self.state.set_date(jiff::Timestamp::now());
            self.state.set_leader_state(self.lease_status.borrow().current(), now);
            for input in batch.drain(..) {
                self.state.apply(input, now);
            }
            if let Some((term, writes)) = self.state.reconcile(now) {
                for write in writes {
                    self.writers.start(write, term);
                }
            }
            capacity.advance(self.state.cluster_if_leading(), now);
            let eligibility = Eligibility { can_lead: self.state.can_lead(), as_of: now };
            self.eligibility.send_if_modified(|last| {
                std::mem::replace(last, eligibility).can_lead != eligibility.can_lead
            });
            if self.first_lists.is_some() && self.state.require_synced().is_ok() {
                self.first_lists = None;
            }
            mesh.coalesce_wakeups(self.state.are_writes_backlogged());
            if self.state.is_far_ahead() && self.inputs.len() < BATCH_LEN {
                tokio::time::sleep(BATCH_DELAY).await;
            }
        }
    }
}
