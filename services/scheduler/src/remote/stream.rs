//! One gRPC stream to a remote plugin. A failed stream is not reused: its owner opens another.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use foldhash::HashMap;
use prost::Message;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use ullage_mesh::{Channel, Fatal, causes, clip, long_lived};
use ullage_mirror::Wire;
use ullage_model::Cluster;
use ullage_proto::{
    cache::Unit,
    unit_plugin::{
        AdviseRequest, AdviseResponse, Question, unit_plugin_service_client::UnitPluginServiceClient,
    },
};

use super::sent_nodes::SentNodes;

/// A request is sent once it is this large, so that the largest unit still fits in the same message.
const BATCH_BYTES: usize = 512 << 10;

pub(super) struct Stream {
    /// Unbounded, but cannot grow for long: a plugin that stops reading fails within one timeout.
    requests: mpsc::UnboundedSender<AdviseRequest>,
    /// The plugin's arguments. Only the first request carries them, and leaves this empty.
    args_json: String,
    sent_nodes: SentNodes,
    last_question: u64,
    shared_state: SharedState,
    _reader: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct SharedState(Arc<Mutex<StreamState>>);

/// What the sender shares with the task that reads the answers.
#[derive(Default)]
struct StreamState {
    plugin: String,
    /// The unanswered questions, by id.
    questions: HashMap<u64, oneshot::Sender<AdviseResponse>>,
    /// When an answer last came in time.
    answered: Option<Instant>,
    failure: Option<(Instant, String)>,
}

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, StreamState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StreamState {
    fn fail(&mut self, why: &str) {
        if self.failure.is_none() {
            tracing::warn!(plugin = self.plugin, error = clip(why), "a unit plugin failed");
            self.failure = Some((Instant::now(), why.into()));
        }
        self.questions.clear();
    }
}

impl Stream {
    pub(super) fn open(plugin: &str, mut client: UnitPluginServiceClient<Channel>, args_json: &str) -> Self {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let shared_state = SharedState(Arc::new(Mutex::new(StreamState {
            plugin: plugin.into(),
            ..StreamState::default()
        })));
        let shared = shared_state.clone();
        let reader = tokio::spawn(async move {
            let read = async {
                let mut answers =
                    client.advise(long_lived(UnboundedReceiverStream::new(outgoing))).await?.into_inner();
                while let Some(answer) = answers.message().await? {
                    let mut state = shared.lock();
                    if let Some(sender) = state.questions.remove(&answer.id) {
                        state.answered = Some(Instant::now());
                        let _ = sender.send(answer);
                    }
                }
                Ok::<_, Fatal>("it ended the stream".to_owned())
            };
            let why = read.await.unwrap_or_else(|error| format!("its stream is down: {}", causes(&*error)));
            shared.lock().fail(&why);
        });
        Self {
            requests,
            args_json: args_json.into(),
            sent_nodes: SentNodes::default(),
            last_question: 0,
            shared_state,
            _reader: AbortOnDropHandle::new(reader),
        }
    }

    pub(super) fn failed_at(&self) -> Option<Instant> {
        self.shared_state.lock().failure.as_ref().map(|(at, _)| *at)
    }

    /// Sends the question now, after whatever has changed in `cluster`.
    pub(super) fn ask(
        &mut self,
        unit: &Unit,
        traceparent: String,
        cluster: &Cluster,
        timeout: Duration,
    ) -> impl Future<Output = Result<AdviseResponse, String>> + use<> {
        self.last_question += 1;
        let id = self.last_question;
        let (sender, answer) = oneshot::channel();
        let shared_state = self.shared_state.clone();
        if self.failed_at().is_none() {
            shared_state.lock().questions.insert(id, sender);
            self.send(Question { id, unit: Some(unit.clone()), traceparent }, cluster);
        }
        let asked = Instant::now();
        async move {
            let outcome = timeout_at(asked + timeout, answer).await;
            let mut state = shared_state.lock();
            match outcome {
                Ok(Ok(answer)) => Ok(answer),
                Ok(Err(_)) => Err(state.failure.as_ref().map(|(_, why)| why.clone()).unwrap_or_default()),
                Err(_) => {
                    let why = format!("it gave no answer within {timeout:?}");
                    state.questions.remove(&id);
                    // One slow answer is no reason to fail the others, or to send every node again.
                    if state.answered.is_none_or(|answered| answered < asked) {
                        state.fail(&why);
                    }
                    Err(why)
                }
            }
        }
    }

    /// Ignores send errors, because the reader task reports why the stream ended.
    fn send(&mut self, question: Question, cluster: &Cluster) {
        let mut request =
            AdviseRequest { args_json: std::mem::take(&mut self.args_json), ..AdviseRequest::default() };
        let mut bytes = request.args_json.len();
        for change in self.sent_nodes.take_changes(cluster).iter().map(Wire::to_wire) {
            bytes += change.encoded_len();
            request.changes.push(change);
            if bytes >= BATCH_BYTES {
                let _ = self.requests.send(std::mem::take(&mut request));
                bytes = 0;
            }
        }
        let _ = self.requests.send(AdviseRequest { question: Some(question), ..request });
    }
}
