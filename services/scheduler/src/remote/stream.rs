//! One stream to a plugin. Once it has failed it stays failed, and its owner opens another.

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

use super::told::Told;

/// A request is closed once it is this large. The largest unit then still fits in a message.
const BATCH_BYTES: usize = 512 << 10;

pub(super) struct Stream {
    /// What is unsent cannot pile up: a plugin that has stopped reading fails within one timeout.
    requests: mpsc::UnboundedSender<AdviseRequest>,
    /// Until the first request has taken them.
    args_json: String,
    told: Told,
    last_question: u64,
    exchange: Exchange,
    _reader: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Exchange(Arc<Mutex<Open>>);

#[derive(Default)]
struct Open {
    plugin: String,
    /// By id.
    questions: HashMap<u64, oneshot::Sender<AdviseResponse>>,
    /// When an answer last came in time.
    answered: Option<Instant>,
    failure: Option<(Instant, String)>,
}

impl Exchange {
    fn lock(&self) -> MutexGuard<'_, Open> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Open {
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
        let exchange = Exchange(Arc::new(Mutex::new(Open { plugin: plugin.into(), ..Open::default() })));
        let shared = exchange.clone();
        let reader = tokio::spawn(async move {
            let read = async {
                let mut answers =
                    client.advise(long_lived(UnboundedReceiverStream::new(outgoing))).await?.into_inner();
                while let Some(answer) = answers.message().await? {
                    let mut open = shared.lock();
                    if let Some(asker) = open.questions.remove(&answer.id) {
                        open.answered = Some(Instant::now());
                        let _ = asker.send(answer);
                    }
                }
                Ok::<_, Fatal>("it ended the stream".to_owned())
            };
            let why = read.await.unwrap_or_else(|error| format!("its stream is down: {}", causes(&*error)));
            shared.lock().fail(&why);
        });
        let (args_json, told, _reader) = (args_json.into(), Told::default(), AbortOnDropHandle::new(reader));
        Self { requests, args_json, told, last_question: 0, exchange, _reader }
    }

    pub(super) fn failed_at(&self) -> Option<Instant> {
        self.exchange.lock().failure.as_ref().map(|(at, _)| *at)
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
        let (id, (asker, answer), exchange) = (self.last_question, oneshot::channel(), self.exchange.clone());
        if self.failed_at().is_none() {
            exchange.lock().questions.insert(id, asker);
            self.send(Question { id, unit: Some(unit.clone()), traceparent }, cluster);
        }
        let asked = Instant::now();
        async move {
            let outcome = timeout_at(asked + timeout, answer).await;
            let mut open = exchange.lock();
            match outcome {
                Ok(Ok(answer)) => Ok(answer),
                Ok(Err(_)) => Err(open.failure.as_ref().map(|(_, why)| why.clone()).unwrap_or_default()),
                Err(_) => {
                    let why = format!("it gave no answer within {timeout:?}");
                    open.questions.remove(&id);
                    // One slow answer is no reason to fail the others, or to send every node again.
                    if open.answered.is_none_or(|answered| answered < asked) {
                        open.fail(&why);
                    }
                    Err(why)
                }
            }
        }
    }

    /// If the call has ended, the reader says why.
    fn send(&mut self, question: Question, cluster: &Cluster) {
        let mut request =
            AdviseRequest { args_json: std::mem::take(&mut self.args_json), ..AdviseRequest::default() };
        let mut bytes = request.args_json.len();
        for change in self.told.catch_up(cluster).iter().map(Wire::to_wire) {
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
