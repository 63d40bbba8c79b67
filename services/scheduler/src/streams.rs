//! The streams to and from the cache. They are served on the I/O thread, even while a decision takes long.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use prost::Message;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;
use ullage_mesh::Fatal;
use ullage_proto::cache::{Decision, Hello, WatchResponse, WorkRequest, WorkResponse};

/// How many undecided units this scheduler takes at once.
pub(crate) const WINDOW: u32 = 128;
/// A batch is sent once it is this large, so that the largest decision still fits in the same message.
const BATCH_BYTES: usize = 512 << 10;
/// How long a decision may wait to be batched with those that follow it.
const BATCH_DELAY: Duration = Duration::from_millis(1);
/// A leader sends a message every second. A Unix socket has no keepalive that would detect a frozen leader.
const MAX_SILENCE: Duration = Duration::from_secs(4);
/// How many responses and changes are read ahead. HTTP/2 closes a connection whose small messages go unread.
const RESPONSES_AHEAD: usize = 8 * WINDOW as usize;
const CHANGES_AHEAD: usize = 4096;
/// An idle scheduler leaves no more changes than this to be applied before its next decision.
const CHANGES_UNREAD: usize = 64;

/// The sending half of the work stream, which batches decisions.
pub(crate) struct Decisions {
    sender: mpsc::Sender<(Decision, bool)>,
    batch_complete: Arc<Notify>,
}

impl Decisions {
    /// Also returns the stream of requests: the hello, and then the batches of decisions.
    pub(crate) fn open(hello: Hello) -> (Self, impl Stream<Item = WorkRequest>) {
        let (sender, receiver) = mpsc::channel(WINDOW as usize);
        let batch_complete = Arc::new(Notify::new());
        let batches =
            stream::unfold((receiver, batch_complete.clone()), async |(mut receiver, batch_complete)| {
                let (first, more_follow): (Decision, _) = receiver.recv().await?;
                if more_follow {
                    let _ = timeout(BATCH_DELAY, batch_complete.notified()).await;
                }
                let mut bytes = first.encoded_len();
                let mut decisions = vec![first];
                while bytes < BATCH_BYTES
                    && let Ok((next, _)) = receiver.try_recv()
                {
                    bytes += next.encoded_len();
                    decisions.push(next);
                }
                Some((WorkRequest { hello: None, decisions }, (receiver, batch_complete)))
            });
        let first = WorkRequest { hello: Some(hello), decisions: Vec::new() };
        (Self { sender, batch_complete }, stream::iter([first]).chain(batches))
    }

    /// Never waits, because the channel holds a whole window of decisions.
    pub(crate) fn send(&self, decision: Decision, more_follow: bool) -> Result<(), Fatal> {
        self.sender.try_send((decision, more_follow)).or(Err("the cache takes no more decisions"))?;
        if !more_follow {
            self.batch_complete.notify_waiters();
        }
        Ok(())
    }
}

/// The responses of a work stream. Nothing follows an error.
pub(crate) struct Responses {
    pub(crate) receiver: mpsc::Receiver<Result<WorkResponse, Fatal>>,
    _reader: AbortOnDropHandle<()>,
}

impl Responses {
    pub(crate) fn read(mut stream: Streaming<WorkResponse>) -> Self {
        let (sender, receiver) = mpsc::channel(RESPONSES_AHEAD);
        let reader = tokio::spawn(async move {
            loop {
                let response: Result<_, Fatal> = match timeout(MAX_SILENCE, stream.message()).await {
                    Ok(Ok(response)) => response.ok_or_else(|| "the cache ended the work stream".into()),
                    Ok(Err(status)) => Err(status.into()),
                    Err(_) => Err(format!("the cache sent nothing for {MAX_SILENCE:?}").into()),
                };
                let is_last = response.is_err();
                if sender.send(response).await.is_err() || is_last {
                    return;
                }
            }
        });
        Self { receiver, _reader: AbortOnDropHandle::new(reader) }
    }
}

/// The messages of a watch.
pub(crate) struct Changes {
    pub(crate) receiver: mpsc::UnboundedReceiver<Result<(WatchResponse, OwnedSemaphorePermit), Fatal>>,
    /// Notified when many messages are unread or the watch has ended, so that an idle scheduler need not wake for each.
    pub(crate) must_be_read: Arc<Notify>,
    _reader: AbortOnDropHandle<()>,
}

impl Changes {
    pub(crate) fn read(mut stream: Streaming<WatchResponse>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let must_be_read = Arc::new(Notify::new());
        let notify = must_be_read.clone();
        let permits = Arc::new(Semaphore::new(CHANGES_AHEAD));
        let reader = tokio::spawn(async move {
            let mut next = async || {
                let response = stream.message().await?.ok_or("the cache ended the watch")?;
                let size = response.changes.len().clamp(1, CHANGES_AHEAD / 2);
                Ok::<_, Fatal>((response, permits.clone().acquire_many_owned(size as u32).await?))
            };
            loop {
                let message = next().await;
                let is_last = message.is_err();
                let _ = sender.send(message);
                if is_last || permits.available_permits() < CHANGES_AHEAD - CHANGES_UNREAD {
                    notify.notify_one();
                }
                if is_last {
                    return;
                }
            }
        });
        Self { receiver, must_be_read, _reader: AbortOnDropHandle::new(reader) }
    }
}
