//! PodGroups' status and events.
//!
//! The status is a function of the members, and is written only if the stored one differs. Why a group waits is read
//! from its pods' conditions.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{
    Condition,
    group::{GroupKind, PodGroup},
};
use ullage_model::Name;

use super::{attempts::Attempts, progress::GroupProgress};
use crate::{
    context::Context,
    key::{GroupKey, UnitKey},
    writes::{EventType, GroupWrite, PatchOutcome, Write},
};

/// Changes within this time become one write.
const DELAY: Duration = Duration::from_millis(300);
const MAX_IN_FLIGHT: usize = 8;
/// These writes do not wait for binds to end, as an operator may be waiting for the status.
const MAX_IN_FLIGHT_BESIDE_BINDS: usize = 2;
const MAX_UNSENT_EVENTS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct GroupStatusUpdater {
    /// One for each PodGroup.
    records: HashMap<GroupKey, Record>,
    /// The groups to compare with their stored status, by when.
    queue: BTreeSet<(Instant, GroupKey)>,
    in_flight: usize,
}

#[derive(Debug, Default)]
struct Record {
    uid: Name,
    progress: GroupProgress,
    events: Vec<(EventType, Condition)>,
    /// The group's time in the queue.
    due: Option<Instant>,
    attempts: Attempts,
}

impl GroupStatusUpdater {
    /// The unit's pods have changed, or a PodGroup with its name has.
    pub(crate) fn mark_changed(&mut self, unit: &UnitKey, cx: &Context) {
        for key in GroupKind::ALL.iter().map(|&kind| (kind, unit.clone())) {
            let uid = cx.store.group(&key).map(|group| &group.uid);
            if self.records.get(&key).is_some_and(|record| Some(&record.uid) != uid) {
                self.dequeue(&key);
                self.records.remove(&key);
            }
            if let Some(uid) = uid {
                self.records
                    .entry(key.clone())
                    .or_insert_with(|| Record { uid: uid.clone(), ..Record::default() });
                self.enqueue(&key, cx.now + DELAY);
            }
        }
    }

    /// Records an event on the unit's PodGroup, if it has one.
    pub(crate) fn record_event(
        &mut self,
        unit: &UnitKey,
        group: Option<&PodGroup>,
        event: (EventType, Condition),
        now: Instant,
    ) {
        let Some(key) = group.map(|group| (group.kind, unit.clone())) else { return };
        if let Some(record) = self.records.get_mut(&key)
            && record.events.len() < MAX_UNSENT_EVENTS
        {
            record.events.push(event);
            self.enqueue(&key, now + DELAY);
        }
    }

    /// The unit's bound members are being evicted. Its PodGroup goes on saying why once they are gone.
    pub(crate) fn record_eviction(
        &mut self,
        unit: &UnitKey,
        group: Option<&PodGroup>,
        why: &Condition,
        now: Instant,
    ) {
        let record = group.and_then(|group| self.records.get_mut(&(group.kind, unit.clone())));
        if record.is_some_and(|record| record.progress.set_eviction_reason(why)) {
            self.record_event(unit, group, (EventType::Warning, why.clone()), now);
        }
    }

    /// Adds the writes to start now.
    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, is_binding: bool, cx: &Context) {
        let limit = if is_binding { MAX_IN_FLIGHT_BESIDE_BINDS } else { MAX_IN_FLIGHT };
        while self.in_flight < limit
            && self.queue.first().is_some_and(|(due, _)| *due <= cx.now)
            && let Some((_, key)) = self.queue.pop_first()
        {
            let Some(record) = self.records.get_mut(&key) else { continue };
            record.due = None;
            let (Some(group), false) = (cx.store.group(&key), record.attempts.is_in_flight) else { continue };
            let mut events = std::mem::take(&mut record.events);
            let progress = record.progress.update(&key.1, group, &mut events, cx);
            let is_current = !record.attempts.is_outdated(&group.resource_version);
            let progress = progress.filter(|progress| is_current && !group.shows(progress));
            if progress.is_some() || !events.is_empty() {
                record.attempts.is_in_flight = true;
                self.in_flight += 1;
                writes.push(Write::Group(GroupWrite { key, group: group.clone(), progress, events }.into()));
            } else if let Some(timeout) = record.progress.times_out_at().filter(|&at| at > cx.now) {
                self.enqueue(&key, timeout);
            }
        }
    }

    /// `version` is the resource version that was patched, and `status` is `None` if only events were written.
    pub(crate) fn finish(
        &mut self,
        key: &GroupKey,
        version: Name,
        status: Option<PatchOutcome>,
        now: Instant,
    ) {
        self.in_flight -= 1;
        let Some(record) = self.records.get_mut(key) else { return };
        record.attempts.finish(version, status, now);
        if status == Some(PatchOutcome::Written) {
            record.progress.count_write();
        }
        self.dequeue(key);
        self.enqueue(key, now + DELAY);
    }

    /// Does nothing if the group is due sooner.
    fn enqueue(&mut self, key: &GroupKey, at: Instant) {
        let Some(record) = self.records.get_mut(key) else { return };
        let at = record.attempts.not_before.map_or(at, |earliest| at.max(earliest));
        if record.due.is_none_or(|due| at < due) {
            if let Some(due) = record.due.replace(at) {
                self.queue.remove(&(due, key.clone()));
            }
            self.queue.insert((at, key.clone()));
        }
    }

    fn dequeue(&mut self, key: &GroupKey) {
        if let Some(due) = self.records.get_mut(key).and_then(|record| record.due.take()) {
            self.queue.remove(&(due, key.clone()));
        }
    }
}
