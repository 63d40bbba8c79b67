//! One plugin's entry in the report store.
//!
//! ```text
//! Live ──a call fails──▶ Failing ──its socket goes──▶ Gone ──the grace period ends──▶ removed
//!  ▲────────a report────────┴───────────────────────────┘
//! ```

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;
use ullage_mesh::clip;
use ullage_proto::reporter::{Plugin, PluginOrigin, PluginState, Refusal};

use super::field_state::FieldState;
use crate::{
    json::drop_reclaimed,
    parse::Report,
    rate_limit::RateLimiter,
    registry::{FieldId, Registry},
};

/// Idle capacity is only safe while something watches it, so it outlives a good report by no more than this.
const RECLAIMED_GRACE: Duration = Duration::from_secs(5);
const WARNING_DURATION: Duration = Duration::from_secs(10);
const PUSH_BURST: u32 = 20;

/// Tells apart the sessions that report under one name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SessionId {
    /// Higher for a newer session. Zero for a push or a restored report, which have no session.
    pub(super) number: u64,
    pub(super) origin: PluginOrigin,
}

impl SessionId {
    pub(super) const PUSH: Self = Self { number: 0, origin: PluginOrigin::Push };
    const RESTORED: Self = Self { number: 0, origin: PluginOrigin::Unspecified };
}

/// The part of one report that the checkpoint keeps over a restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Saved {
    /// By the field's displayed name.
    pub(crate) fields: BTreeMap<String, Value>,
    /// When a pushed report expires.
    pub(crate) expires: Option<Instant>,
}

/// The last report under one plugin name, and the health of the session that sent it.
pub(super) struct PluginEntry {
    owner: SessionId,
    state: PluginState,
    fields: BTreeMap<FieldId, FieldState>,
    /// The kinds and fields in the last report that the registry does not have.
    unknown_fields: Vec<Refusal>,
    /// Why the last report was refused as a whole.
    report_refusal: Option<String>,
    last_report: Option<Instant>,
    /// When a pushed report expires.
    expires: Option<Instant>,
    push_limit: RateLimiter,
    /// When the plugin stopped being live.
    unresponsive_since: Option<Instant>,
    /// Why the plugin is not live.
    error: Option<String>,
    /// A problem that does not stop the plugin's reports, and when it was last seen.
    warning: Option<(Instant, String)>,
}

impl PluginEntry {
    pub(super) fn new(owner: SessionId) -> Self {
        Self {
            owner,
            state: PluginState::Live,
            fields: BTreeMap::new(),
            unknown_fields: Vec::new(),
            report_refusal: None,
            last_report: None,
            expires: None,
            push_limit: RateLimiter::new(PUSH_BURST),
            unresponsive_since: None,
            error: None,
            warning: None,
        }
    }

    /// Fields that the `registry` no longer has are dropped.
    pub(super) fn restore(Saved { fields, expires }: Saved, registry: &Registry) -> Self {
        let mut entry = Self::new(if expires.is_some() { SessionId::PUSH } else { SessionId::RESTORED });
        for (name, value) in fields {
            if let Some(id) = registry.field(&name) {
                let value = id.field.schema.check(&without_reclaimed(&id, &value.into()));
                entry.fields.insert(id, FieldState::new(value));
            }
        }
        entry.expires = expires;
        if expires.is_none() {
            entry.start_grace_period(PluginState::Gone, "not heard from since the reporter started");
        }
        entry
    }

    pub(super) fn save(&self) -> Saved {
        let mut fields = BTreeMap::new();
        for (id, value) in self.values() {
            let value = without_reclaimed(id, value);
            if !value.is_null() {
                fields.insert(id.to_string(), Value::clone(&value));
            }
        }
        Saved { fields, expires: self.expires }
    }

    pub(super) fn origin(&self) -> PluginOrigin {
        self.owner.origin
    }

    pub(super) fn is_gone(&self) -> bool {
        self.state == PluginState::Gone
    }

    pub(super) fn unresponsive_since(&self) -> Option<Instant> {
        self.unresponsive_since
    }

    pub(super) fn has_fields(&self) -> bool {
        !self.fields.is_empty()
    }

    pub(super) fn has_untried_value(&self) -> bool {
        self.fields.values().any(FieldState::is_untried)
    }

    pub(super) fn field(&self, id: &FieldId) -> Option<&FieldState> {
        self.fields.get(id)
    }

    pub(super) fn field_mut(&mut self, id: &FieldId) -> Option<&mut FieldState> {
        self.fields.get_mut(id)
    }

    /// The values to publish.
    pub(super) fn values(&self) -> impl Iterator<Item = (&FieldId, &Arc<Value>)> {
        self.fields.iter().filter_map(|(id, field)| Some((id, field.value()?)))
    }

    pub(super) fn may_push(&self) -> bool {
        self.push_limit.delay().is_zero()
    }

    pub(super) fn start_push(&mut self, ttl: Duration) {
        self.owner = SessionId::PUSH;
        self.expires = Some(Instant::now() + ttl);
        self.push_limit.take();
    }

    /// Gives the entry to `session` and returns true, unless a newer session owns it and is live.
    pub(super) fn acquire_to_report(&mut self, session: SessionId) -> bool {
        if self.owner.number > session.number && self.state == PluginState::Live {
            self.set_warning("an older plugin has the same name, and its reports are ignored");
            return false;
        }
        self.set_owner(session);
        true
    }

    /// Marks the plugin as failing, unless the entry belongs to another session that has not gone.
    pub(super) fn fail(&mut self, session: SessionId, why: &str) {
        if self.owner == session || self.is_gone() {
            self.set_owner(session);
            self.start_grace_period(PluginState::Failing, why);
        }
    }

    /// Shows a warning, unless the entry belongs to another session.
    pub(super) fn warn(&mut self, session: SessionId, warning: &str) {
        if self.owner == session {
            self.set_warning(warning);
        }
    }

    /// Marks the plugin as gone and returns true, unless the entry belongs to another session.
    pub(super) fn end_session(&mut self, session: SessionId) -> bool {
        if self.owner != session {
            return false;
        }
        self.start_grace_period(PluginState::Gone, "its socket was removed");
        true
    }

    /// Replaces the whole report. If the new one is refused as a whole, so is each field of the old one.
    pub(super) fn replace_report(&mut self, report: Result<Report, String>) {
        match report {
            Ok(Report { fields, unknown_fields }) => {
                self.fields.retain(|id, _| fields.contains_key(id));
                for (id, value) in fields {
                    if let Some(field) = self.fields.get_mut(&id) {
                        field.update(value);
                    } else {
                        self.fields.insert(id, FieldState::new(value));
                    }
                }
                self.unknown_fields = unknown_fields;
                self.report_refusal = None;
            }
            Err(reason) => {
                for field in self.fields.values_mut() {
                    field.update(Err(reason.clone()));
                }
                self.unknown_fields.clear();
                self.report_refusal = Some(reason);
            }
        }
        self.state = PluginState::Live;
        self.last_report = Some(Instant::now());
        self.unresponsive_since = None;
        self.error = None;
    }

    /// Drops the values whose grace period has ended. Returns whether the entry itself stays.
    pub(super) fn expire(&mut self, grace: Duration) -> bool {
        let has_lasted = |since: Option<Instant>, time| since.is_some_and(|since| since.elapsed() >= time);
        if has_lasted(self.unresponsive_since, grace) {
            self.fields.clear();
            self.unknown_fields.clear();
            self.report_refusal = None;
        }
        let is_reclaimed_expired = has_lasted(self.unresponsive_since, RECLAIMED_GRACE);
        for (id, field) in &mut self.fields {
            if has_lasted(field.bad_since(), grace) {
                field.edit_last_good(|_| None);
            }
            if is_reclaimed_expired {
                field.edit_reported(|value| without_reclaimed(id, value));
            }
            if is_reclaimed_expired || has_lasted(field.bad_since(), RECLAIMED_GRACE) {
                field.edit_last_good(|value| Some(without_reclaimed(id, value)));
            }
        }
        let is_over = self.is_gone() && !self.has_fields();
        !is_over && self.expires.is_none_or(|expires| Instant::now() < expires)
    }

    /// Whether anything in the entry will change as time passes.
    pub(super) fn has_deadline(&self) -> bool {
        let is_in_grace = self.unresponsive_since.is_some() && (self.is_gone() || self.has_fields());
        is_in_grace || self.expires.is_some() || self.fields.values().any(|field| field.bad_since().is_some())
    }

    pub(super) fn refusals(&self) -> Vec<Refusal> {
        if let Some(reason) = &self.report_refusal {
            return vec![Refusal { field: String::new(), reason: reason.clone() }];
        }
        let refused = self.fields.iter().filter_map(|(id, field)| {
            Some(Refusal { field: id.to_string(), reason: field.refusal()?.into() })
        });
        refused.chain(self.unknown_fields.iter().cloned()).collect()
    }

    pub(super) fn describe(&self, name: &str) -> Plugin {
        let error = match (&self.error, &self.warning) {
            (Some(error), _) => error.clone(),
            (None, Some((at, warning))) if at.elapsed() < WARNING_DURATION => warning.clone(),
            (None, _) => String::new(),
        };
        Plugin {
            name: name.into(),
            origin: self.origin().into(),
            state: self.state.into(),
            age: self.last_report.and_then(|at| at.elapsed().try_into().ok()),
            fields: self.values().map(|(id, _)| id.to_string()).collect(),
            error,
            refusals: self.refusals(),
        }
    }

    fn set_owner(&mut self, session: SessionId) {
        self.owner = session;
        self.expires = None;
    }

    fn set_warning(&mut self, warning: &str) {
        self.warning = Some((Instant::now(), clip(warning)));
    }

    /// A grace period that has begun is not restarted.
    fn start_grace_period(&mut self, state: PluginState, why: &str) {
        self.unresponsive_since.get_or_insert_with(Instant::now);
        self.state = state;
        self.error = Some(clip(why));
    }
}

fn without_reclaimed(id: &FieldId, value: &Arc<Value>) -> Arc<Value> {
    let mut rest = Value::clone(value);
    drop_reclaimed(&mut rest);
    // Checking the value again removes the maps that are now empty.
    if rest == **value { value.clone() } else { Arc::new(id.field.schema.check(&rest).unwrap_or_default()) }
}
