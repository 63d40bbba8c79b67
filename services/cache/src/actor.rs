//! The task that owns the state: it applies a batch of inputs, and then starts what the state asks for.

use std::time::Duration;

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior},
};
use tonic::Status;
use ullage_k8s::{Event, Lease, Node, Pod, cnr};
use ullage_mesh::Pending;
use ullage_proto::cache::{Decision, Hello};

use crate::{
    binder::Binder,
    election::Standing,
    feed::Snapshot,
    notifier::Notifier,
    state::{BindResult, NoticeResult, Outbox, SchedulerId, State},
};

const BATCH_LEN: usize = 512;
/// The resolution of backoffs and deadlines.
const TICK: Duration = Duration::from_millis(100);

pub(crate) type Inbox = mpsc::Sender<Input>;

pub(crate) enum Input {
    Node(Event<Node>),
    Report(Event<cnr::Observed>),
    Lease(Event<Lease>),
    /// `listed_for` is the term whose winning started the list that this event comes after.
    Pod {
        event: Event<Pod>,
        listed_for: Option<u64>,
    },
    Snapshot(oneshot::Sender<Result<Snapshot, Status>>),
    Join {
        hello: Hello,
        outbox: Outbox,
        reply: oneshot::Sender<Result<Option<SchedulerId>, Status>>,
    },
    Decisions(SchedulerId, Vec<Decision>),
    Leave(SchedulerId),
    Bound(BindResult),
    Noticed(NoticeResult),
}

pub(crate) struct Actor {
    pub(crate) state: State,
    pub(crate) inputs: mpsc::Receiver<Input>,
    pub(crate) standing: watch::Receiver<Standing>,
    pub(crate) binder: Binder,
    pub(crate) notifier: Notifier,
    pub(crate) unlisted: Option<Pending>,
}

impl Actor {
    pub(crate) async fn run(mut self) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                _ = self.inputs.recv_many(&mut batch, BATCH_LEN) => {}
                _ = ticks.tick() => {}
            }
            let now = Instant::now();
            self.state.set_standing(self.standing.borrow().clone());
            for input in batch.drain(..) {
                self.state.apply(input, now);
            }
            let (binds, notices) = self.state.settle(now);
            binds.into_iter().for_each(|bind| self.binder.start(bind));
            notices.into_iter().for_each(|notice| self.notifier.start(notice));
            if self.state.is_synced() {
                self.unlisted = None;
            }
        }
    }
}
