//! One plugin's place on the board.
//!
//! ```text
//! Live ──a call fails──▶ Failing ──its socket goes──▶ Gone ──the grace ends──▶ off the board
//!  ▲────────a report────────┴───────────────────────────┘
//! ```

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;
use ullage_mesh::clip;
use ullage_proto::reporter::{Plugin, PluginOrigin, PluginState, Refusal};

use super::slot::Slot;
use crate::{intake::Report, json::drop_reclaimed, pace::Pace, registry::FieldId};

/// Idle capacity is only safe while something watches it, so it outlives a good report by no more than this.
const RECLAIMED_GRACE: Duration = Duration::from_secs(5);
const NOTICE_TIME: Duration = Duration::from_secs(10);
const PUSH_BURST: u32 = 20;

pub(super) struct Entry {
    pub(super) origin: PluginOrigin,
    pub(super) state: PluginState,
    /// The id of the voice that spoke last.
    pub(super) voice: u64,
    pub(super) slots: BTreeMap<FieldId, Slot>,
    /// For a push.
    pub(super) expires: Option<Instant>,
    pub(super) pushes: Pace,
    /// Since when it has not been live.
    pub(super) silent_since: Option<Instant>,
    strays: Vec<Refusal>,
    heard: Option<Instant>,
    error: String,
    /// A fault that does not stop its reports.
    notice: Option<(Instant, String)>,
}

impl Entry {
    pub(super) fn new(origin: PluginOrigin) -> Self {
        Self {
            origin,
            state: PluginState::Live,
            voice: 0,
            slots: BTreeMap::new(),
            expires: None,
            pushes: Pace::new(PUSH_BURST),
            silent_since: None,
            strays: Vec::new(),
            heard: None,
            error: String::new(),
            notice: None,
        }
    }

    /// Replaces its whole report. One that is refused as a whole refuses each field that it had.
    pub(super) fn report(&mut self, report: Result<Report, String>) {
        match report {
            Ok(Report { fields, strays }) => {
                self.slots.retain(|id, _| fields.contains_key(id));
                for (id, value) in fields {
                    match self.slots.get_mut(&id) {
                        Some(slot) => slot.offer(value),
                        None => _ = self.slots.insert(id, Slot::new(value)),
                    }
                }
                self.strays = strays;
            }
            Err(reason) => {
                self.slots.values_mut().for_each(|slot| slot.offer(Err(reason.clone())));
                self.strays = vec![Refusal { field: String::new(), reason }];
            }
        }
        (self.state, self.silent_since, self.heard) = (PluginState::Live, None, Some(Instant::now()));
        self.error.clear();
    }

    /// Starts its grace period, unless that has begun.
    pub(super) fn fall_silent(&mut self, state: PluginState, why: &str) {
        self.silent_since.get_or_insert_with(Instant::now);
        (self.state, self.error) = (state, clip(why));
    }

    pub(super) fn note(&mut self, notice: &str) {
        self.notice = Some((Instant::now(), clip(notice)));
    }

    /// Drops what has stood for too long. Returns whether the entry itself stays.
    pub(super) fn expire(&mut self, grace: Duration) -> bool {
        let has_lasted = |since: Option<Instant>, time| since.is_some_and(|since| since.elapsed() >= time);
        if has_lasted(self.silent_since, grace) {
            self.slots.clear();
            self.strays.clear();
        }
        for (id, slot) in &mut self.slots {
            if has_lasted(slot.bad_since(), grace) {
                slot.edit_last_good(|_| None);
            }
            if has_lasted(self.silent_since, RECLAIMED_GRACE) {
                slot.edit_offered(|value| without_reclaimed(id, value));
            }
            if has_lasted(self.silent_since, RECLAIMED_GRACE) || has_lasted(slot.bad_since(), RECLAIMED_GRACE)
            {
                slot.edit_last_good(|value| Some(without_reclaimed(id, value)));
            }
        }
        let is_over = self.state == PluginState::Gone && self.slots.is_empty();
        !is_over && self.expires.is_none_or(|expires| Instant::now() < expires)
    }

    /// Nothing about it depends on the time.
    pub(super) fn is_steady(&self) -> bool {
        let is_waiting =
            self.silent_since.is_some() && (self.state == PluginState::Gone || !self.slots.is_empty());
        !is_waiting && self.expires.is_none() && self.slots.values().all(|slot| slot.bad_since().is_none())
    }

    pub(super) fn refusals(&self) -> Vec<Refusal> {
        let of_slot = |(id, slot): (&FieldId, &Slot)| {
            Some(Refusal { field: id.to_string(), reason: slot.refusal()?.into() })
        };
        let is_whole = self.strays.first().is_some_and(|stray| stray.field.is_empty());
        self.slots
            .iter()
            .filter(|_| !is_whole)
            .filter_map(of_slot)
            .chain(self.strays.iter().cloned())
            .collect()
    }

    pub(super) fn describe(&self, name: &str) -> Plugin {
        let notice =
            self.notice.as_ref().filter(|(at, _)| self.error.is_empty() && at.elapsed() < NOTICE_TIME);
        Plugin {
            name: name.into(),
            origin: self.origin.into(),
            state: self.state.into(),
            age: self.heard.and_then(|heard| heard.elapsed().try_into().ok()),
            fields: self
                .slots
                .iter()
                .filter(|(_, slot)| slot.value().is_some())
                .map(|(id, _)| id.to_string())
                .collect(),
            error: notice.map_or(&self.error, |(_, notice)| notice).clone(),
            refusals: self.refusals(),
        }
    }
}

pub(super) fn without_reclaimed(id: &FieldId, value: &Arc<Value>) -> Arc<Value> {
    let mut rest = Value::clone(value);
    drop_reclaimed(&mut rest);
    // The check tidies away the maps that are now empty.
    if rest == **value { value.clone() } else { Arc::new(id.field.shape.check(&rest).unwrap_or_default()) }
}
