//! The task that owns the state: it applies a batch of inputs, and then starts what the state asks for.

use std::time::Duration;

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior},
};
use ullage_mesh::{Mesh, Pending};
use ullage_model::Name;
use ullage_proto::cache::Decision;

use crate::{
    binder::Binder,
    election::{Eligibility, LeaseStatus},
    evictor::Evictor,
    state::{BindResult, EvictionResult, GroupResult, NoticeResult, SchedulerId, State, VolumeResult},
    status_writer::StatusWriter,
};

const BATCH_LEN: usize = 512;
/// The resolution of backoffs and deadlines.
const TICK: Duration = Duration::from_millis(100);
/// While the API server has plenty to do, nothing is gained by acting on each input as it comes.
const GATHERING: Duration = Duration::from_millis(10);

pub(crate) type Inbox = mpsc::Sender<Input>;
type Call = Box<dyn FnOnce(&mut State, Instant) + Send>;

pub(crate) enum Input {
    /// An event for a handler, or a question.
    Call(Call),
    Decisions(SchedulerId, Vec<Decision>),
    Leave(SchedulerId),
    Bound(BindResult),
    /// A bind's outcome is still unknown after several attempts.
    Stalled {
        uid: Name,
        term: u64,
        why: String,
    },
    VolumeWritten(VolumeResult),
    Noticed(NoticeResult),
    GroupWritten(GroupResult),
    Announced {
        term: u64,
    },
    Evicted(EvictionResult),
}

impl Input {
    pub(crate) fn call(call: impl FnOnce(&mut State, Instant) + Send + 'static) -> Self {
        Self::Call(Box::new(call))
    }
}

pub(crate) struct Actor {
    pub(crate) state: State,
    pub(crate) inputs: mpsc::Receiver<Input>,
    pub(crate) lease_status: watch::Receiver<LeaseStatus>,
    pub(crate) eligibility: watch::Sender<Eligibility>,
    pub(crate) binder: Binder,
    pub(crate) evictor: Evictor,
    pub(crate) status_writer: StatusWriter,
    pub(crate) unlisted: Option<Pending>,
}

impl Actor {
    pub(crate) async fn run(mut self, mesh: Mesh) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                _ = self.inputs.recv_many(&mut batch, BATCH_LEN) => {}
                _ = ticks.tick() => {}
            }
            let now = Instant::now();
            self.state.set_standing(self.lease_status.borrow().clone());
            for input in batch.drain(..) {
                self.state.apply(input, now);
            }
            let writes = self.state.settle(now);
            writes.binds.into_iter().for_each(|bind| self.binder.start(bind));
            writes.volumes.into_iter().for_each(|write| self.binder.prepare(write));
            writes.evictions.into_iter().for_each(|eviction| self.evictor.start(eviction));
            writes.notices.into_iter().for_each(|notice| self.status_writer.start(notice));
            writes
                .announcements
                .into_iter()
                .for_each(|announcement| self.status_writer.announce(announcement));
            writes.groups.into_iter().for_each(|write| self.status_writer.write_group(write));
            let eligibility = Eligibility { can_lead: self.state.can_lead(), as_of: now };
            self.eligibility.send_if_modified(|last| {
                std::mem::replace(last, eligibility).can_lead != eligibility.can_lead
            });
            self.unlisted.take_if(|_| self.state.require_synced().is_ok());
            mesh.coalesce_wakeups(self.state.are_writes_backlogged());
            if self.state.are_binds_backlogged() && self.inputs.len() < BATCH_LEN {
                tokio::time::sleep(GATHERING).await;
            }
        }
    }
}
