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

use super::field_state::FieldState;
use crate::{json::drop_reclaimed, parse::Report, rate_limit::RateLimiter, registry::FieldId};

/// Idle capacity is only safe while something watches it, so it outlives a good report by no more than this.
const RECLAIMED_GRACE: Duration = Duration::from_secs(5);
const WARNING_DURATION: Duration = Duration::from_secs(10);
const PUSH_BURST: u32 = 20;

pub(super) struct PluginEntry {
    pub(super) origin: PluginOrigin,
    pub(super) state: PluginState,
    /// The id of the voice that spoke last.
    pub(super) session: u64,
    pub(super) fields: BTreeMap<FieldId, FieldState>,
    /// For a push.
    pub(super) expires: Option<Instant>,
    pub(super) pushes: RateLimiter,
    /// Since when it has not been live.
    pub(super) unresponsive_since: Option<Instant>,
    unknown_fields: Vec<Refusal>,
    last_report: Option<Instant>,
    error: String,
    /// A fault that does not stop its reports.
    warning: Option<(Instant, String)>,
}

impl PluginEntry {
    pub(super) fn new(origin: PluginOrigin) -> Self {
        Self {
            origin,
            state: PluginState::Live,
            session: 0,
            fields: BTreeMap::new(),
            expires: None,
            pushes: RateLimiter::new(PUSH_BURST),
            unresponsive_since: None,
            unknown_fields: Vec::new(),
            last_report: None,
            error: String::new(),
            warning: None,
        }
    }

    /// Replaces its whole report. One that is refused as a whole refuses each field that it had.
    pub(super) fn report(&mut self, report: Result<Report, String>) {
        match report {
            Ok(Report { fields, unknown_fields }) => {
                self.fields.retain(|id, _| fields.contains_key(id));
                for (id, value) in fields {
                    match self.fields.get_mut(&id) {
                        Some(field) => field.update(value),
                        None => _ = self.fields.insert(id, FieldState::new(value)),
                    }
                }
                self.unknown_fields = unknown_fields;
            }
            Err(reason) => {
                self.fields.values_mut().for_each(|field| field.update(Err(reason.clone())));
                self.unknown_fields = vec![Refusal { field: String::new(), reason }];
            }
        }
        (self.state, self.unresponsive_since, self.last_report) =
            (PluginState::Live, None, Some(Instant::now()));
        self.error.clear();
    }

    /// Starts its grace period, unless that has begun.
    pub(super) fn start_grace_period(&mut self, state: PluginState, why: &str) {
        self.unresponsive_since.get_or_insert_with(Instant::now);
        (self.state, self.error) = (state, clip(why));
    }

    pub(super) fn warn(&mut self, warning: &str) {
        self.warning = Some((Instant::now(), clip(warning)));
    }

    /// Drops what has stood for too long. Returns whether the entry itself stays.
    pub(super) fn expire(&mut self, grace: Duration) -> bool {
        let has_lasted = |since: Option<Instant>, time| since.is_some_and(|since| since.elapsed() >= time);
        if has_lasted(self.unresponsive_since, grace) {
            self.fields.clear();
            self.unknown_fields.clear();
        }
        for (id, field) in &mut self.fields {
            if has_lasted(field.bad_since(), grace) {
                field.edit_last_good(|_| None);
            }
            if has_lasted(self.unresponsive_since, RECLAIMED_GRACE) {
                field.edit_reported(|value| without_reclaimed(id, value));
            }
            if has_lasted(self.unresponsive_since, RECLAIMED_GRACE)
                || has_lasted(field.bad_since(), RECLAIMED_GRACE)
            {
                field.edit_last_good(|value| Some(without_reclaimed(id, value)));
            }
        }
        let is_over = self.state == PluginState::Gone && self.fields.is_empty();
        !is_over && self.expires.is_none_or(|expires| Instant::now() < expires)
    }

    /// Nothing about it depends on the time.
    pub(super) fn has_no_deadline(&self) -> bool {
        let is_waiting =
            self.unresponsive_since.is_some() && (self.state == PluginState::Gone || !self.fields.is_empty());
        !is_waiting && self.expires.is_none() && self.fields.values().all(|field| field.bad_since().is_none())
    }

    pub(super) fn refusals(&self) -> Vec<Refusal> {
        let of_slot = |(id, field): (&FieldId, &FieldState)| {
            Some(Refusal { field: id.to_string(), reason: field.refusal()?.into() })
        };
        let is_whole = self.unknown_fields.first().is_some_and(|unknown| unknown.field.is_empty());
        self.fields
            .iter()
            .filter(|_| !is_whole)
            .filter_map(of_slot)
            .chain(self.unknown_fields.iter().cloned())
            .collect()
    }

    pub(super) fn describe(&self, name: &str) -> Plugin {
        let warning =
            self.warning.as_ref().filter(|(at, _)| self.error.is_empty() && at.elapsed() < WARNING_DURATION);
        Plugin {
            name: name.into(),
            origin: self.origin.into(),
            state: self.state.into(),
            age: self.last_report.and_then(|last_report| last_report.elapsed().try_into().ok()),
            fields: self
                .fields
                .iter()
                .filter(|(_, field)| field.value().is_some())
                .map(|(id, _)| id.to_string())
                .collect(),
            error: warning.map_or(&self.error, |(_, warning)| warning).clone(),
            refusals: self.refusals(),
        }
    }
}

pub(super) fn without_reclaimed(id: &FieldId, value: &Arc<Value>) -> Arc<Value> {
    let mut rest = Value::clone(value);
    drop_reclaimed(&mut rest);
    // The check tidies away the maps that are now empty.
    if rest == **value { value.clone() } else { Arc::new(id.field.schema.check(&rest).unwrap_or_default()) }
}
