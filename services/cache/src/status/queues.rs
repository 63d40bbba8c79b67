//! Queues' status and events.
//!
//! Nearly every bind changes a queue and its ancestors. So the statuses are sampled, and the queues whose objects
//! differ take turns at a fixed rate of writes.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Condition, queue::QueueObject};
use ullage_model::Name;
use ullage_proto::cache::QueueStatus;

use super::attempts::Attempts;
use crate::{
    context::Context,
    writes::{PatchOutcome, QueueWrite, Write},
};

const INTERVAL: Duration = Duration::from_millis(20);
/// These writes do not wait for binds to end, which on a busy cluster may be never.
const INTERVAL_BESIDE_BINDS: Duration = Duration::from_millis(500);
/// Turns that were not used within this time are lost.
const BURST: Duration = Duration::from_millis(200);
const MAX_IN_FLIGHT: usize = 4;
/// A project's own controller may keep a status too. Two writers that disagree would otherwise never rest.
const MAX_WRITES_OF_ONE_STATUS: u8 = 3;

#[derive(Debug, Default)]
pub(crate) struct QueueStatusUpdater {
    /// By the object's UID.
    records: HashMap<Name, Record>,
    /// The objects to compare with their status, in turn.
    queue: VecDeque<Name>,
    /// The objects whose last write failed.
    backing_off: Vec<Name>,
    next_write: Option<Instant>,
    in_flight: usize,
}

#[derive(Debug)]
struct Record {
    object: Arc<QueueObject>,
    status: QueueStatus,
    is_queued: bool,
    /// The queue has had pods of ours since its status last said that it has none.
    has_had_pods: bool,
    writes_left: u8,
    /// What events have said.
    complaints: Vec<Condition>,
    attempts: Attempts,
}

impl QueueStatusUpdater {
    /// Takes a sample of every object's status.
    pub(crate) fn set_all(&mut self, all: impl IntoIterator<Item = (Arc<QueueObject>, QueueStatus)>) {
        let mut before = std::mem::take(&mut self.records);
        for (object, mut status) in all {
            // No format shows this, and it changes without end.
            status.past_usage.clear();
            let uid = object.uid.clone();
            let (mut record, has_changed) = match before.remove(&uid) {
                Some(mut record) => {
                    let is_new_status = record.status != status;
                    if is_new_status {
                        record.writes_left = MAX_WRITES_OF_ONE_STATUS;
                    }
                    let has_changed =
                        is_new_status || record.object.resource_version != object.resource_version;
                    (Record { object, status, ..record }, has_changed)
                }
                None => (Record::new(object, status), true),
            };
            record.has_had_pods |= has_pods(&record.status);
            self.records.insert(uid.clone(), record);
            if has_changed {
                self.enqueue(&uid);
            }
        }
        if !before.is_empty() {
            self.queue.retain(|uid| self.records.contains_key(uid));
        }
    }

    /// Adds the writes to start now.
    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, is_binding: bool, cx: &Context) {
        if self.in_flight >= MAX_IN_FLIGHT || self.next_write.is_some_and(|at| at > cx.now) {
            return;
        }
        let is_due =
            |uid: &mut Name| self.records.get(uid).and_then(|it| it.attempts.not_before) <= Some(cx.now);
        for uid in Vec::from_iter(self.backing_off.extract_if(.., is_due)) {
            self.enqueue(&uid);
        }
        while self.in_flight < MAX_IN_FLIGHT
            && self.next_write.is_none_or(|at| at <= cx.now)
            && let Some(uid) = self.queue.pop_front()
        {
            let Some(write) = self.records.get_mut(&uid).and_then(|record| record.take_turn(cx)) else {
                continue;
            };
            writes.push(Write::Queue(write.into()));
            self.in_flight += 1;
            let earliest = cx.now.checked_sub(BURST).unwrap_or(cx.now);
            let turn = self.next_write.map_or(earliest, |at| at.max(earliest));
            self.next_write = Some(if is_binding { cx.now + INTERVAL_BESIDE_BINDS } else { turn + INTERVAL });
        }
    }

    /// `version` is the resource version that was patched, and `status` is `None` if only events were written.
    pub(crate) fn finish(&mut self, uid: &Name, version: Name, status: Option<PatchOutcome>, now: Instant) {
        self.in_flight -= 1;
        let Some(record) = self.records.get_mut(uid) else { return };
        record.attempts.finish(version, status, now);
        match status {
            Some(PatchOutcome::Failed) => self.backing_off.push(uid.clone()),
            Some(PatchOutcome::Written) => record.writes_left = record.writes_left.saturating_sub(1),
            _ => {}
        }
        self.enqueue(uid);
    }

    fn enqueue(&mut self, uid: &Name) {
        if let Some(record) = self.records.get_mut(uid)
            && !std::mem::replace(&mut record.is_queued, true)
        {
            self.queue.push_back(uid.clone());
        }
    }
}

impl Record {
    fn new(object: Arc<QueueObject>, status: QueueStatus) -> Self {
        Self {
            object,
            status,
            is_queued: false,
            has_had_pods: false,
            writes_left: MAX_WRITES_OF_ONE_STATUS,
            complaints: Vec::new(),
            attempts: Attempts::default(),
        }
    }

    fn take_turn(&mut self, cx: &Context) -> Option<QueueWrite> {
        self.is_queued = false;
        if self.attempts.is_in_flight || self.attempts.not_before > Some(cx.now) {
            return None;
        }
        let complaints = QueueObject::complaints(&self.status);
        let is_new = |why: &&Condition| {
            !self.complaints.iter().any(|it| it.is_like(why)) && !self.object.explains(why)
        };
        let warnings = Vec::from_iter(complaints.iter().filter(is_new).cloned());
        self.complaints = complaints;

        let scheduler_name = self.object.format.scheduler_name();
        let is_ours =
            self.has_had_pods || scheduler_name.is_none_or(|name| cx.store.is_own_scheduler_name(name));
        let mut patch = None;
        if is_ours && self.writes_left > 0 && !self.attempts.is_outdated(&self.object.resource_version) {
            patch = self.object.status_patch(&self.status, cx.date);
            if patch.is_none() {
                self.has_had_pods = has_pods(&self.status);
            }
        }
        self.attempts.is_in_flight = patch.is_some() || !warnings.is_empty();
        self.attempts.is_in_flight.then(|| QueueWrite { queue: self.object.clone(), patch, warnings })
    }
}

fn has_pods(status: &QueueStatus) -> bool {
    status.running_pods > 0 || status.waiting_pods > 0
}
