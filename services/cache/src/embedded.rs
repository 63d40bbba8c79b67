//! One cache's state for the simulator, which replaces its watches, its election, its gRPC and its writers.
//!
//! It is public only for that, and may change in any release.

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream::BoxStream};
use tokio::{sync::mpsc, time::Instant};
use tonic::Status;
use ullage_k8s::{Condition, Event};
use ullage_model::{Name, QueuePreemption};
use ullage_proto::cache::{Cursor, Decision, Hello, WatchResponse, WorkResponse};

pub use crate::input::WatchEvent;
use crate::{
    context::Timeouts,
    feed::Feed,
    flags::{BackfillFlags, MoveFlags},
    handlers::{self, Handler, Registry},
    input::{Input, LeaderState},
    service::OUTBOX_LEN,
    state::{Settings, State},
    writes::{EvictionOutcome, EvictionRequest, EvictionStep, PatchOutcome, Write, WriteResult},
};

/// What the cache asks of the API server. Pods are named by UID.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Request {
    Bind {
        pod: Name,
        node: Name,
        term: u64,
        next_in_commit: Option<Name>,
        minimum: Option<u32>,
        queue: Option<Name>,
        backfilled_for: Option<Name>,
    },
    Evict {
        pod: Name,
        is_dry_run: bool,
        why: Condition,
    },
    SetDisruptionTarget {
        pod: Name,
        condition: Option<Condition>,
    },
    SetUnschedulable {
        pod: Name,
        version: Name,
        condition: Condition,
        nominated: Option<Name>,
    },
    SelectNode {
        claim: Name,
        version: Name,
        node: Name,
    },
    RecordEvent,
}

/// What came of a request. A bind is repeated until it is answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The request was done.
    Done,
    /// The object is gone, or has changed.
    Outdated,
    /// With the API server's message.
    Refused(String),
    /// The request may or may not have been done.
    Unanswered,
}

/// Turns the reply to one request into the cache's input.
pub struct Pending {
    term: u64,
    result_of: ResultOf,
}

type ResultOf = Box<dyn FnOnce(Reply) -> Option<WriteResult>>;

/// A cache, with the default flags but for those that it is given.
pub struct Replica {
    state: State,
    feed: Feed,
    /// The term that its pods were last listed for.
    listed_for: Option<u64>,
}

/// A scheduler's work stream.
pub struct Work {
    /// What the cache knows the scheduler by.
    pub id: u64,
    responses: mpsc::Receiver<Result<WorkResponse, Status>>,
}

/// A stream of the cache's state.
pub struct Watch(BoxStream<'static, Result<WatchResponse, Status>>);

impl Replica {
    /// A cache that has listed nothing.
    pub fn new(
        reserve_after: Duration,
        reserve: Duration,
        backfill: BackfillFlags,
        moves: MoveFlags,
    ) -> Self {
        let [partial_gang, late_members, replacement, pre_bind] = [30, 120, 60, 600].map(Duration::from_secs);
        let settings = Settings {
            scheduler_names: vec!["ullage".into()],
            namespace: Name::default(),
            timeouts: Timeouts {
                partial_gang,
                reserve_after,
                reserve,
                late_members,
                replacement,
                pre_bind,
                grouping: Duration::ZERO,
            },
            is_preemption_off: false,
            backfill,
            moves,
            queues: Default::default(),
        };
        let feed = Feed::default();
        Self { state: State::new(settings, feed.clone(), Default::default()), feed, listed_for: None }
    }

    /// Sets `--queue-preemption`.
    pub fn set_queue_preemption(&mut self, preemption: QueuePreemption) {
        self.state.set_queue_preemption(preemption);
    }

    /// Sets the date, against which the times in objects are read.
    pub fn set_date(&mut self, since_epoch: Duration) {
        self.state.set_date(jiff::Timestamp::UNIX_EPOCH + since_epoch);
    }

    /// Applies one event.
    pub fn observe(&mut self, event: WatchEvent, now: Instant) {
        self.state.handle(event, self.listed_for, now);
    }

    /// Every kind has been listed, and pods since `term` was won.
    pub fn finish_lists(&mut self, term: Option<u64>, now: Instant) {
        struct Lists<'a>(&'a mut Replica, Instant);
        impl Registry for Lists<'_> {
            fn add<H: Handler>(&mut self, wrap: fn(Event<H::Object>) -> WatchEvent) {
                self.0.observe(wrap(Event::Synced), self.1);
            }
        }
        self.listed_for = term;
        handlers::register_all(&mut Lists(self, now));
    }

    /// This cache holds the Lease in this term from now on, or does not hold it.
    pub fn set_term(&mut self, term: Option<u64>, now: Instant) {
        self.state
            .set_leader_state(term.map_or(LeaderState::Unknown, |term| LeaderState::Leading { term }), now);
    }

    /// Opens a scheduler's work stream, if it leads.
    pub fn join(&mut self, hello: Hello) -> Option<Work> {
        let (outbox, responses) = mpsc::channel(OUTBOX_LEN);
        let id = self.state.join(hello, outbox).ok()??;
        Some(Work { id, responses })
    }

    /// Opens a watch, once it has listed every kind.
    pub fn watch(&mut self, resume_from: Option<Cursor>) -> Option<Watch> {
        Some(Watch(match resume_from.filter(|&cursor| self.feed.can_resume(cursor)) {
            Some(cursor) => self.feed.changes_after(cursor).boxed(),
            None => self.feed.starting_with(self.state.snapshot().ok()?).boxed(),
        }))
    }

    /// A scheduler's request has come.
    pub fn receive(&mut self, scheduler: u64, decisions: Vec<Decision>, now: Instant) {
        self.state.apply(Input::Decisions(scheduler, decisions, None), now);
    }

    /// The API server has answered.
    pub fn finish(&mut self, Pending { term, result_of }: Pending, reply: Reply, now: Instant) {
        if let Some(result) = result_of(reply) {
            self.state.apply(Input::Written(term, result), now);
        }
    }

    /// Acts on everything applied so far, and returns the requests to send.
    pub fn reconcile(&mut self, now: Instant) -> Vec<(Request, Pending)> {
        let Some((term, writes)) = self.state.reconcile(now) else { return Vec::new() };
        let requests = writes.into_iter().filter_map(request);
        requests.map(|(request, result_of)| (request, Pending { term, result_of })).collect()
    }
}

/// `None` for what a simulated cluster does not store: ResourceClaims, the status of PodGroups and queues, and the usage history.
fn request(write: Write) -> Option<(Request, ResultOf)> {
    Some(match write {
        Write::Bind(bind) => {
            let request = Request::Bind {
                pod: bind.pod.uid.clone(),
                node: bind.node.clone(),
                term: bind.commit.term,
                next_in_commit: bind.next.clone(),
                minimum: bind.minimum,
                queue: bind.queue.clone(),
                backfilled_for: bind.backfilled_for.clone(),
            };
            (request, Box::new(|reply| Some(bind.result(reply.refusal()))))
        }
        Write::Volume(write) => {
            let failure = WriteResult::PreBindFailed {
                unit: write.unit,
                commit: write.commit,
                error: "cannot bind a claim".into(),
            };
            let request = Request::SelectNode {
                claim: write.claim.key,
                version: write.claim.resource_version,
                node: write.node,
            };
            (request, Box::new(|reply| (reply != Reply::Done).then_some(failure)))
        }
        Write::Eviction(EvictionRequest { attempt, step, pod, why, .. }) => {
            let request = match step {
                EvictionStep::DryRun => Request::Evict { pod: pod.uid, is_dry_run: true, why },
                EvictionStep::Evict => Request::Evict { pod: pod.uid, is_dry_run: false, why },
                EvictionStep::SetDisruptionTarget => {
                    Request::SetDisruptionTarget { pod: pod.uid, condition: Some(why) }
                }
                EvictionStep::ClearDisruptionTarget => {
                    Request::SetDisruptionTarget { pod: pod.uid, condition: None }
                }
            };
            (
                request,
                Box::new(move |reply| Some(WriteResult::Eviction { attempt, outcome: reply.of_eviction() })),
            )
        }
        Write::Condition(write) => {
            let request = Request::SetUnschedulable {
                pod: write.pod.uid.clone(),
                version: write.resource_version.clone(),
                condition: write.condition.clone(),
                nominated: write.nominated.clone(),
            };
            (request, Box::new(|reply| Some(WriteResult::Condition { write, outcome: reply.of_patch() })))
        }
        Write::ScheduledEvent { .. } => {
            (Request::RecordEvent, Box::new(|_| Some(WriteResult::ScheduledEvent)))
        }
        Write::Claim(_) | Write::Group(_) | Write::Queue(_) | Write::Usage(_) => return None,
    })
}

impl Reply {
    fn refusal(self) -> Option<String> {
        if let Self::Refused(message) = self { Some(message) } else { None }
    }

    fn of_eviction(self) -> EvictionOutcome {
        match self {
            Self::Done | Self::Outdated => EvictionOutcome::Done,
            Self::Refused(message) => EvictionOutcome::Refused(message),
            Self::Unanswered => EvictionOutcome::Unanswered,
        }
    }

    fn of_patch(self) -> PatchOutcome {
        match self {
            Self::Done => PatchOutcome::Written,
            Self::Outdated => PatchOutcome::Outdated,
            Self::Refused(_) => PatchOutcome::Denied,
            Self::Unanswered => PatchOutcome::Failed,
        }
    }
}

impl Work {
    /// What the cache has sent since the last call. `None` once it has ended the stream.
    pub fn read(&mut self) -> Option<Vec<WorkResponse>> {
        let responses = std::iter::from_fn(|| self.responses.try_recv().ok()).collect::<Result<_, _>>();
        if self.responses.is_closed() { None } else { responses.ok() }
    }
}

impl Watch {
    /// What the cache has sent since the last call. `None` if it has cut the stream off.
    pub fn read(&mut self) -> Option<Vec<WatchResponse>> {
        std::iter::from_fn(|| self.0.next().now_or_never().flatten()).collect::<Result<_, _>>().ok()
    }
}
