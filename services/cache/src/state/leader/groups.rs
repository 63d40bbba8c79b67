//! Which PodGroups are to have their status or an event written, and when.
//!
//! The status is a function of the members, and is written only if the stored one differs. Why a group waits is
//! read from its pods' conditions. So a new leader has nothing to write.

mod progress;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{
    Condition,
    group::{Dialect, PodGroup, Progress},
};
use ullage_model::{Cluster, Name};

use self::progress::Memory;
use super::PatchOutcome;
use crate::state::{PodStore, store::GroupKey};

/// Changes within this time become one write.
const DELAY: Duration = Duration::from_millis(300);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_IN_FLIGHT: usize = 8;
/// They do not wait for binds to end, as an operator may be waiting for the status.
const MAX_IN_FLIGHT_BESIDE_BINDS: usize = 2;
const MAX_UNSENT_EVENTS: usize = 8;

/// An event's type, and what it says.
type Event = (&'static str, Condition);

#[derive(Debug)]
pub(crate) struct GroupWrite {
    pub(crate) key: GroupKey,
    pub(crate) group: Arc<PodGroup>,
    /// `None` if the stored status is right.
    pub(crate) progress: Option<Progress>,
    pub(crate) events: Vec<Event>,
    pub(crate) term: u64,
}

pub(crate) struct GroupResult {
    pub(crate) key: GroupKey,
    /// Of the object that was to be changed.
    pub(crate) version: Name,
    pub(crate) status: Option<PatchOutcome>,
    pub(crate) term: u64,
}

#[derive(Default)]
struct Record {
    uid: Name,
    memory: Memory,
    events: Vec<Event>,
    /// When it is next looked at.
    due: Option<Instant>,
    /// After a failure: the end of the pause, and its length.
    backoff: Option<(Instant, Duration)>,
    is_in_flight: bool,
    /// A version that is known to be out of date. The watch will bring the next.
    outdated: Option<Name>,
}

#[derive(Default)]
pub(super) struct Groups {
    /// One for each PodGroup.
    records: HashMap<GroupKey, Record>,
    line: BTreeSet<(Instant, GroupKey)>,
    in_flight: usize,
}

impl Groups {
    /// The pods of this unit have changed, or a PodGroup with its name has.
    pub(super) fn touch(&mut self, unit: &Name, store: &PodStore, now: Instant) {
        for key in Dialect::ALL.map(|dialect| (dialect, unit.clone())) {
            let uid = store.group(&key).map(|group| &group.uid);
            if self.records.get(&key).is_some_and(|record| Some(&record.uid) != uid)
                && let Some(Record { due: Some(due), .. }) = self.records.remove(&key)
            {
                self.line.remove(&(due, key.clone()));
            }
            if let Some(uid) = uid {
                self.records
                    .entry(key.clone())
                    .or_insert_with(|| Record { uid: uid.clone(), ..Record::default() });
                self.look_again(&key, now + DELAY);
            }
        }
    }

    /// Records an event on the unit's PodGroup, if it has one.
    pub(super) fn tell(&mut self, unit: &Name, group: Option<&PodGroup>, event: Event, now: Instant) {
        let Some(key) = group.map(|group| (group.dialect, unit.clone())) else { return };
        if let Some(record) =
            self.records.get_mut(&key).filter(|record| record.events.len() < MAX_UNSENT_EVENTS)
        {
            record.events.push(event);
            self.look_again(&key, now + DELAY);
        }
    }

    /// The unit's bound members are being evicted, which their group goes on saying once they are gone.
    pub(super) fn blame(&mut self, unit: &Name, group: Option<&PodGroup>, verdict: &Condition, now: Instant) {
        let record = group.and_then(|group| self.records.get_mut(&(group.dialect, unit.clone())));
        if record.is_some_and(|record| record.memory.blame(verdict)) {
            self.tell(unit, group, ("Warning", verdict.clone()), now);
        }
    }

    /// The writes to start now.
    pub(super) fn due(
        &mut self,
        term: u64,
        store: &PodStore,
        cluster: &Cluster,
        is_binding: bool,
        now: Instant,
    ) -> Vec<GroupWrite> {
        let (limit, mut writes) =
            (if is_binding { MAX_IN_FLIGHT_BESIDE_BINDS } else { MAX_IN_FLIGHT }, Vec::new());
        while self.in_flight < limit
            && self.line.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.line.pop_first()
        {
            let Some(record) = self.records.get_mut(&key) else { continue };
            record.due = None;
            let Some(group) = store.group(&key).filter(|_| !record.is_in_flight) else { continue };
            let mut events = std::mem::take(&mut record.events);
            let progress = record.memory.review(&key.1, group, store, cluster, &mut events, now);
            let is_current = record.outdated.as_ref() != Some(&group.resource_version);
            let progress = progress.filter(|progress| is_current && !group.shows(progress));
            if progress.is_some() || !events.is_empty() {
                (record.is_in_flight, self.in_flight) = (true, self.in_flight + 1);
                writes.push(GroupWrite { key, group: group.clone(), progress, events, term });
            } else if let Some(timeout) = record.memory.overdue_at.filter(|&at| at > now) {
                self.look_again(&key, timeout);
            }
        }
        writes
    }

    pub(super) fn finish(&mut self, GroupResult { key, version, status, .. }: GroupResult, now: Instant) {
        self.in_flight -= 1;
        let Some(record) = self.records.get_mut(&key) else { return };
        record.is_in_flight = false;
        match status {
            Some(PatchOutcome::Failed) => {
                let pause = record.backoff.map_or(FIRST_BACKOFF, |(_, pause)| (pause * 2).min(MAX_BACKOFF));
                record.backoff = Some((now + pause, pause));
            }
            Some(outcome) => {
                (record.outdated, record.backoff) = (Some(version), None);
                let is_written = matches!(outcome, PatchOutcome::Written);
                record.memory.writes_left = record.memory.writes_left.saturating_sub(is_written.into());
            }
            None => {}
        }
        self.line.remove(&(record.due.take().unwrap_or(now), key.clone()));
        self.look_again(&key, now + DELAY);
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.records.len() + self.line.len()
    }

    /// Unless it is due sooner.
    fn look_again(&mut self, key: &GroupKey, at: Instant) {
        let Some(record) = self.records.get_mut(key) else { return };
        let at = record.backoff.map_or(at, |(earliest, _)| at.max(earliest));
        if record.due.is_none_or(|due| at < due) {
            record.due.replace(at).into_iter().for_each(|due| _ = self.line.remove(&(due, key.clone())));
            self.line.insert((at, key.clone()));
        }
    }
}
