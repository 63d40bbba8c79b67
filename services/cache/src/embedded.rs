//! One cache's state for the simulator, which stands in for its watches, its election, its gRPC and its writers.
//!
//! It is public only for that, and may change in any release.

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream::BoxStream};
use tokio::{sync::mpsc, time::Instant};
use tonic::Status;
use ullage_k8s::{Budget, Condition, Event, Node, Pod, storage};
use ullage_model::Name;
use ullage_proto::cache::{Cursor, Decision, Hello, WatchResponse, WorkResponse};

use crate::{
    actor::Input,
    election::LeaseStatus,
    feed::Feed,
    service::OUTBOX_LEN,
    state::{
        BindResult, Eviction, EvictionOutcome, EvictionResult, NoticeResult, PatchOutcome, Settings, State,
        Step, Times, VolumeResult, Writes,
        handlers::{self, Handler, Registry},
    },
};

/// What a watch gives.
#[allow(missing_docs)]
pub enum Observed {
    Node(Event<Node>),
    Pod(Box<Event<Pod>>),
    Budget(Event<Budget>),
    Class(Event<storage::Class>),
    Claim(Box<Event<storage::Claim>>),
    Volume(Box<Event<storage::Volume>>),
}

/// What the cache asks of the API server. Pods are named by UID.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Request {
    Bind { pod: Name, node: Name, term: u64, next_in_commit: Option<Name> },
    Evict { pod: Name, is_dry_run: bool, why: Condition },
    SetDisruptionTarget { pod: Name, condition: Option<Condition> },
    SetUnschedulable { pod: Name, version: Name, condition: Condition, nominated: Option<Name> },
    SelectNode { claim: Name, version: Name, node: Name },
    RecordEvent,
}

/// What came of a request. A bind is repeated until it is answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// It was done.
    Done,
    /// The object is gone, or has changed.
    Outdated,
    /// With the API server's words.
    Refused(String),
    /// It may or may not have been done.
    Unanswered,
}

/// Turns the reply to one request into the cache's input.
pub struct Pending(Box<dyn FnOnce(Reply) -> Option<Input>>);

/// A cache, with the default flags but for the times that it is given.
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
    /// It has listed nothing.
    pub fn new(reserve_after: Duration, reserve: Duration) -> Self {
        let [repair, late_members, volumes] = [30, 120, 600].map(Duration::from_secs);
        let times = Times { repair, reserve_after, reserve, late_members, volumes };
        let settings = Settings { scheduler_names: vec!["ullage".into()], namespace: Name::default(), times };
        let feed = Feed::default();
        Self { state: State::new(settings, feed.clone(), Default::default()), feed, listed_for: None }
    }

    /// Applies one event.
    pub fn observe(&mut self, observed: Observed, now: Instant) {
        let (state, term) = (&mut self.state, self.listed_for);
        match observed {
            Observed::Node(event) => state.handle::<handlers::Nodes>(event, term, now),
            Observed::Pod(event) => state.handle::<handlers::Pods>(*event, term, now),
            Observed::Budget(event) => state.handle::<handlers::Budgets>(event, term, now),
            Observed::Class(event) => state.handle::<handlers::Classes>(event, term, now),
            Observed::Claim(event) => state.handle::<handlers::Claims>(*event, term, now),
            Observed::Volume(event) => state.handle::<handlers::Volumes>(*event, term, now),
        }
    }

    /// Every kind has been listed, and pods since `term` was won.
    pub fn finish_lists(&mut self, term: Option<u64>, now: Instant) {
        struct Lists<'a>(&'a mut State, Option<u64>, Instant);
        impl Registry for Lists<'_> {
            fn add<H: Handler>(&mut self) {
                self.0.handle::<H>(Event::Synced, self.1, self.2);
            }
        }
        self.listed_for = term;
        handlers::register_all(&mut Lists(&mut self.state, term, now));
    }

    /// It holds the Lease in this term from now on, or does not hold it.
    pub fn set_term(&mut self, term: Option<u64>) {
        // The election reads the real clock, on which a simulated term must never end.
        let until = Instant::now() + Duration::from_secs(365 * 86_400);
        let lease_status = term.map(|term| LeaseStatus::Leading { term, until, lapses: until });
        self.state.set_standing(lease_status.unwrap_or_default());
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
        self.state.apply(Input::Decisions(scheduler, decisions), now);
    }

    /// The API server has answered.
    pub fn finish(&mut self, pending: Pending, reply: Reply, now: Instant) {
        if let Some(input) = pending.0(reply) {
            self.state.apply(input, now);
        }
    }

    /// Acts on everything applied so far, and returns the requests to send.
    pub fn settle(&mut self, now: Instant) -> Vec<(Request, Pending)> {
        // A simulated cluster has no PodGroups.
        let Writes { binds, volumes, evictions, notices, announcements, groups: _ } = self.state.settle(now);
        let mut requests = Vec::new();
        let mut send = |request, finish| requests.push((request, Pending(finish)));
        for bind in binds {
            let (uid, term, has_siblings) = (bind.pod.uid, bind.term, bind.next.is_some());
            let request =
                Request::Bind { pod: uid.clone(), node: bind.node, term, next_in_commit: bind.next };
            let result = move |reply: Reply| BindResult { uid, term, has_siblings, denial: reply.refusal() };
            send(request, Box::new(move |reply| Some(Input::Bound(result(reply)))));
        }
        for write in volumes {
            let (claim, version) = (write.claim.key, write.claim.resource_version);
            let failure =
                VolumeResult { unit: write.unit, commit: write.commit, why: "cannot bind a claim".into() };
            let finish = move |reply| (reply != Reply::Done).then_some(Input::VolumeWritten(failure));
            send(Request::SelectNode { claim, version, node: write.node }, Box::new(finish));
        }
        for Eviction { attempt, step, pod, why, term } in evictions {
            let request = match step {
                Step::DryRun | Step::Evict => {
                    Request::Evict { pod: pod.uid, is_dry_run: step == Step::DryRun, why }
                }
                Step::Mark => Request::SetDisruptionTarget { pod: pod.uid, condition: Some(why) },
                Step::Unmark => Request::SetDisruptionTarget { pod: pod.uid, condition: None },
            };
            let result = move |reply: Reply| EvictionResult { attempt, term, outcome: reply.of_eviction() };
            send(request, Box::new(move |reply| Some(Input::Evicted(result(reply)))));
        }
        for notice in notices {
            let request = Request::SetUnschedulable {
                pod: notice.pod.uid.clone(),
                version: notice.resource_version.clone(),
                condition: notice.condition.clone(),
                nominated: notice.nominated.clone(),
            };
            let result = move |reply: Reply| NoticeResult { notice, outcome: reply.of_notice() };
            send(request, Box::new(move |reply| Some(Input::Noticed(result(reply)))));
        }
        for announcement in announcements {
            send(Request::RecordEvent, Box::new(move |_| Some(Input::Announced { term: announcement.term })));
        }
        requests
    }
}

impl Reply {
    fn refusal(self) -> Option<String> {
        if let Self::Refused(words) = self { Some(words) } else { None }
    }

    fn of_eviction(self) -> EvictionOutcome {
        match self {
            Self::Done | Self::Outdated => EvictionOutcome::Done,
            Self::Refused(words) => EvictionOutcome::Refused(words),
            Self::Unanswered => EvictionOutcome::Unanswered,
        }
    }

    fn of_notice(self) -> PatchOutcome {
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
        responses.ok().filter(|_| !self.responses.is_closed())
    }
}

impl Watch {
    /// What the cache has sent since the last call. `None` if it has cut the stream off.
    pub fn read(&mut self) -> Option<Vec<WatchResponse>> {
        std::iter::from_fn(|| self.0.next().now_or_never().flatten()).collect::<Result<_, _>>().ok()
    }
}
