//! The recent changes, and the streams that watchers read them through.
//!
//! There is one log for all watchers, and each has only a position in it. So a slow watcher costs nothing
//! until it falls off the end, and is then cut off.

use futures::{Stream, StreamExt, stream};
use prost::Message;
use tokio::sync::watch;
use tonic::Status;
use ullage_mirror::Wire;
use ullage_model::{Change, Log, Name, QueueChange, devices::DeviceChange};
use ullage_proto::cache::{self as pb, Cursor, WatchResponse};

const LOG_LEN: usize = 16_384;
const BATCH_LEN: usize = 1024;
/// A message is closed once it is this large. No one object takes it from there past the message limit,
/// because Kubernetes stores none above 1.5 MiB.
pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// One change to the cluster state.
#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Objects(Change),
    Queues(QueueChange),
    Devices(DeviceChange),
    /// Until when the reservation of the starving unit with this key may be used.
    Backfill(Name, Option<i64>),
}

impl Entry {
    fn to_wire(&self) -> pb::Change {
        match self {
            Self::Objects(change) => change.to_wire(),
            Self::Queues(change) => change.to_wire(),
            Self::Devices(change) => change.to_wire(),
            Self::Backfill(unit, until) => {
                let change = pb::BackfillChange { unit: unit.to_string(), until: until.unwrap_or(0) };
                pb::Change { kind: Some(pb::change::Kind::Backfill(change)) }
            }
        }
    }
}

/// The whole state at one position.
pub(crate) struct Snapshot {
    pub(crate) changes: Vec<Entry>,
    pub(crate) cursor: Cursor,
}

/// The changes of one cache process, numbered from its start.
#[derive(Clone, Debug)]
pub(crate) struct Feed {
    incarnation: u64,
    log: watch::Sender<Log<Entry>>,
}

impl Default for Feed {
    fn default() -> Self {
        Self { incarnation: fastrand::u64(1..), log: watch::Sender::default() }
    }
}

impl Feed {
    pub(crate) fn cursor(&self, sequence: u64) -> Cursor {
        Cursor { incarnation: self.incarnation, sequence }
    }

    pub(crate) fn publish(&self, changes: &mut Vec<Entry>) {
        if !changes.is_empty() {
            self.log.send_modify(|log| {
                for change in changes.drain(..) {
                    // First, so that the buffer never grows past the limit.
                    log.trim(LOG_LEN - 1);
                    log.push(change);
                }
            });
        }
    }

    pub(crate) fn can_resume(&self, cursor: Cursor) -> bool {
        cursor.incarnation == self.incarnation && self.log.borrow().since(cursor.sequence).is_some()
    }

    /// Every change after `cursor`, in batches, for ever.
    pub(crate) fn changes_after(
        &self,
        cursor: Cursor,
    ) -> impl Stream<Item = Result<WatchResponse, Status>> + use<> {
        stream::try_unfold((self.log.subscribe(), cursor), async |(mut log, mut cursor)| {
            // Cloned under the lock and encoded outside it, so that no watcher holds up the actor.
            let batch: Option<Vec<Entry>> = match log.wait_for(|log| log.end() > cursor.sequence).await {
                Ok(log) => {
                    log.since(cursor.sequence).map(|changes| changes.take(BATCH_LEN).cloned().collect())
                }
                Err(_) => return Ok(None),
            };
            let batch = batch.ok_or_else(|| {
                Status::out_of_range(format!(
                    "this watch fell more than {LOG_LEN} changes behind; watch again"
                ))
            })?;
            let mut response = fill(&mut batch.into_iter());
            cursor.sequence += response.changes.len() as u64;
            response.cursor = Some(cursor);
            Ok(Some((response, (log, cursor))))
        })
    }

    /// The snapshot in chunks, and then every change after it.
    pub(crate) fn starting_with(
        &self,
        snapshot: Snapshot,
    ) -> impl Stream<Item = Result<WatchResponse, Status>> + use<> {
        let Snapshot { changes, cursor } = snapshot;
        let mut first = true;
        let mut remaining = changes.into_iter();
        let chunks = std::iter::from_fn(move || {
            let reset = std::mem::take(&mut first);
            (reset || remaining.len() > 0).then(|| {
                let chunk = fill(&mut remaining);
                Ok(WatchResponse { reset, cursor: (remaining.len() == 0).then_some(cursor), ..chunk })
            })
        });
        stream::iter(chunks).chain(self.changes_after(cursor))
    }
}

/// Takes changes until the message is full.
fn fill(changes: &mut impl Iterator<Item = Entry>) -> WatchResponse {
    let (mut response, mut bytes) = (WatchResponse::default(), 0);
    while bytes < BATCH_BYTES
        && response.changes.len() < BATCH_LEN
        && let Some(change) = changes.next()
    {
        let change = change.to_wire();
        bytes += change.encoded_len();
        response.changes.push(change);
    }
    response
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use ullage_model::Node;

    use super::*;

    fn removals(count: usize) -> Vec<Entry> {
        (0..count).map(|n| Entry::Objects(Change::OccupantRemoved(n.to_string().into()))).collect()
    }

    #[tokio::test]
    async fn a_large_snapshot_is_chunked_and_changes_follow_it() {
        let labels = [("big".into(), "x".repeat(700_000).into())].into();
        let changes = vec![Change::Node(Node { labels, ..Node::default() }.into()); 10];
        let feed = Feed::default();
        let changes = changes.into_iter().map(Entry::Objects).collect();
        let mut stream = pin!(feed.starting_with(Snapshot { changes, cursor: feed.cursor(0) }));
        feed.publish(&mut removals(3));
        for index in 0..5 {
            let chunk = stream.next().await.unwrap().unwrap();
            assert!(chunk.encoded_len() < ullage_mesh::MAX_MESSAGE_BYTES);
            assert_eq!(
                (chunk.changes.len(), chunk.reset, chunk.cursor.is_some()),
                (2, index == 0, index == 4)
            );
        }
        let batch = stream.next().await.unwrap().unwrap();
        assert_eq!(
            (batch.changes, batch.cursor),
            (removals(3).iter().map(Entry::to_wire).collect(), Some(feed.cursor(3)))
        );
    }

    #[tokio::test]
    async fn an_empty_snapshot_still_resets() {
        let feed = Feed::default();
        let mut stream = pin!(feed.starting_with(Snapshot { changes: vec![], cursor: feed.cursor(0) }));
        let chunk = stream.next().await.unwrap().unwrap();
        assert_eq!((chunk.reset, chunk.cursor), (true, Some(feed.cursor(0))));
    }

    #[tokio::test]
    async fn a_watcher_that_falls_off_the_log_is_cut_off() {
        let feed = Feed::default();
        feed.publish(&mut removals(LOG_LEN + 1));
        let end = LOG_LEN as u64 + 1;
        assert_eq!([0, 1, end, end + 1].map(|n| feed.can_resume(feed.cursor(n))), [false, true, true, false]);
        assert!(!feed.can_resume(Feed::default().cursor(1)));
        let status = pin!(feed.changes_after(feed.cursor(0))).next().await.unwrap().unwrap_err();
        assert_eq!(status.code(), tonic::Code::OutOfRange);
    }
}
