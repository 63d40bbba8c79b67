//! The report store's contents. Nothing here waits or does I/O.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tonic::Status;
use ullage_mesh::{Span, clip};
use ullage_model::Name;
use ullage_proto::reporter::{Conflict, ListPluginsResponse, PluginOrigin, Refusal, Target};

use super::{
    field_state::FieldState,
    plugin_entry::{PluginEntry, Saved, SessionId},
};
use crate::{
    parse::Report,
    registry::{FieldId, Registry},
};

const MAX_PUSH_SOURCES: usize = 64;
/// Plugins that keep coming back under new names must not fill the store.
const MAX_GONE: usize = 64;

/// One plugin's value for one field.
#[derive(Clone, PartialEq)]
pub(crate) struct Contribution {
    pub(crate) id: FieldId,
    pub(crate) plugin: Name,
    pub(crate) value: Arc<Value>,
}

/// Every plugin's report, and how writing each kind of object is going.
pub(crate) struct State {
    entries: BTreeMap<Name, PluginEntry>,
    kinds: BTreeMap<Name, WriteStatus>,
}

/// How writing one kind is going.
#[derive(Default)]
struct WriteStatus {
    /// What the object had after the last write that succeeded.
    written: Option<Vec<Contribution>>,
    conflicts: Vec<Conflict>,
    /// Why the object cannot be written now.
    error: Option<String>,
    /// The trace to continue when the changes so far are written.
    parent_span: Span,
}

/// Whether the accepted fields of one report have reached the API server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteProgress {
    /// A write is still to be tried.
    Pending,
    Written,
    Failed,
}

impl State {
    pub(super) fn new(kinds: impl Iterator<Item = Name>) -> Self {
        Self { entries: BTreeMap::new(), kinds: kinds.map(|kind| (kind, WriteStatus::default())).collect() }
    }

    /// The values to publish in the object of this `kind`: by field, and then by plugin name, which is the order of
    /// precedence.
    pub(crate) fn contributions(&self, kind: &str) -> Vec<Contribution> {
        let mut all: Vec<_> = self.entries.keys().flat_map(|plugin| self.contributions_of(plugin)).collect();
        all.retain(|contribution| contribution.id.kind == kind);
        all.sort_by(|a, b| a.id.cmp(&b.id));
        all
    }

    fn contributions_of(&self, plugin: &Name) -> Vec<Contribution> {
        let Some(entry) = self.entries.get(plugin) else { return Vec::new() };
        let values = entry.values();
        values
            .map(|(id, value)| Contribution { id: id.clone(), plugin: plugin.clone(), value: value.clone() })
            .collect()
    }

    /// The same contribution with its last good value, if it has one.
    pub(crate) fn last_good(&self, contribution: &Contribution) -> Option<Contribution> {
        let value = self.entries.get(&contribution.plugin)?.field(&contribution.id)?.last_good()?.clone();
        Some(Contribution { value, ..contribution.clone() })
    }

    pub(crate) fn last_written(&self, kind: &str) -> Option<&Vec<Contribution>> {
        self.kinds.get(kind)?.written.as_ref()
    }

    /// Whether the last attempt to write `kind` succeeded.
    pub(crate) fn is_written(&self, kind: &str) -> bool {
        self.kinds.get(kind).is_some_and(|status| status.written.is_some() && status.error.is_none())
    }

    pub(crate) fn describe(&self) -> ListPluginsResponse {
        let target = |(kind, status): (&Name, &WriteStatus)| Target {
            kind: kind.to_string(),
            error: status.error.clone().unwrap_or_default(),
            conflicts: status.conflicts.clone(),
        };
        ListPluginsResponse {
            plugins: self.entries.iter().map(|(name, entry)| entry.describe(name)).collect(),
            targets: self.kinds.iter().map(target).collect(),
        }
    }

    pub(super) fn refusals(&self, plugin: &Name) -> Vec<Refusal> {
        self.entries.get(plugin).map(PluginEntry::refusals).unwrap_or_default()
    }

    pub(super) fn write_progress(&self, plugin: &Name) -> WriteProgress {
        if self.entries.get(plugin).is_some_and(PluginEntry::has_untried_value) {
            return WriteProgress::Pending;
        }
        let desired = self.contributions_of(plugin);
        let mut progress = WriteProgress::Written;
        for (kind, status) in &self.kinds {
            let written =
                status.written.iter().flatten().filter(|contribution| contribution.plugin == *plugin);
            if !written.eq(desired.iter().filter(|contribution| contribution.id.kind == *kind)) {
                if status.error.is_none() {
                    return WriteProgress::Pending;
                }
                progress = WriteProgress::Failed;
            }
        }
        progress
    }

    /// The entry of this name, which may belong to another session. A new entry belongs to `session`.
    pub(super) fn entry_for(&mut self, name: &Name, session: SessionId) -> &mut PluginEntry {
        self.entries.entry(name.clone()).or_insert_with(|| PluginEntry::new(session))
    }

    pub(super) fn end_session(&mut self, name: &Name, session: SessionId) {
        let Some(entry) = self.entries.get_mut(name) else { return };
        if !entry.end_session(session) {
            return;
        }
        self.entries.retain(|_, entry| !entry.is_gone() || entry.has_fields());
        let gone = || self.entries.iter().filter(|(_, entry)| entry.is_gone());
        if gone().count() > MAX_GONE
            && let Some((oldest, _)) = gone().min_by_key(|(_, entry)| entry.unresponsive_since())
        {
            let oldest = oldest.clone();
            self.entries.remove(&oldest);
        }
    }

    /// Checks the limits on pushes, and makes the entry of `source` a push that expires after `ttl`.
    pub(super) fn admit_push(&mut self, source: &Name, ttl: Duration) -> Result<(), Status> {
        match self.entries.get(source) {
            Some(entry) if entry.origin() == PluginOrigin::Push => {
                if !entry.may_push() {
                    return Err(Status::resource_exhausted(
                        "a source may push twice a second, after a burst of 20",
                    ));
                }
            }
            Some(entry) if !entry.is_gone() => {
                return Err(Status::already_exists(format!("{source:?} is the name of a plugin")));
            }
            _ => {
                let sources = self.entries.values().filter(|entry| entry.origin() == PluginOrigin::Push);
                if sources.count() >= MAX_PUSH_SOURCES {
                    return Err(Status::resource_exhausted(format!(
                        "{MAX_PUSH_SOURCES} sources are pushing already"
                    )));
                }
            }
        }
        self.entry_for(source, SessionId::PUSH).start_push(ttl);
        Ok(())
    }

    /// Replaces the report of a `plugin` that has an entry.
    pub(super) fn accept(&mut self, plugin: &Name, report: Result<Report, String>, parent_span: &Span) {
        let before = self.contributions_of(plugin);
        let Some(entry) = self.entries.get_mut(plugin) else { return };
        let refused_before = entry.refusals();
        entry.replace_report(report);
        // Only a newly refused field is logged. A reason may quote the value, so it can change with every report.
        if let Some(new) =
            entry.refusals().iter().find(|new| refused_before.iter().all(|old| old.field != new.field))
        {
            tracing::warn!(plugin = plugin.as_str(), new.field, new.reason, "refusing part of a report");
        }
        let after = self.contributions_of(plugin);
        if before == after {
            return;
        }
        let span = parent_span.child("reporter.accept");
        span.set("ullage.plugin", || plugin.to_string());
        let removed = before.iter().filter(|old| !after.contains(old));
        let added = after.iter().filter(|new| !before.contains(new));
        for contribution in removed.chain(added) {
            let status = self.kinds.entry(contribution.id.kind.clone()).or_default();
            // Several reports may share a write, which can continue only one trace. A sampled trace is preferred,
            // and most of all one that began in another process.
            if !status.parent_span.is_sampled() || parent_span.is_sampled() {
                status.parent_span = span.as_parent();
            }
        }
    }

    pub(super) fn remove(&mut self, plugin: &Name) {
        self.entries.remove(plugin);
    }

    pub(super) fn save(&self) -> BTreeMap<Name, Saved> {
        let saved = self.entries.iter().map(|(name, entry)| (name.clone(), entry.save()));
        saved.filter(|(_, saved)| !saved.fields.is_empty()).collect()
    }

    pub(super) fn restore(&mut self, name: Name, saved: Saved, registry: &Registry) {
        self.entries.insert(name, PluginEntry::restore(saved, registry));
    }

    /// Whether [`expire`](Self::expire) may have something to do as time passes.
    pub(super) fn has_deadlines(&self) -> bool {
        self.entries.values().any(PluginEntry::has_deadline)
    }

    pub(super) fn expire(&mut self, grace: Duration) {
        self.entries.retain(|name, entry| {
            let had_fields = entry.has_fields();
            let stays = entry.expire(grace);
            if had_fields && !(stays && entry.has_fields()) {
                tracing::info!(plugin = name.as_str(), "clearing a report that was not renewed");
            }
            stays
        });
    }

    pub(super) fn take_parent_span(&mut self, kind: &str) -> Span {
        self.kinds.get_mut(kind).map(|status| std::mem::take(&mut status.parent_span)).unwrap_or_default()
    }

    pub(super) fn record_write(
        &mut self,
        kind: &str,
        contributions: &[Contribution],
        conflicts: Vec<Conflict>,
    ) {
        for contribution in contributions {
            if let Some(field) = self.field_mut(contribution) {
                field.record_write(&contribution.value);
            }
        }
        let status = self.kinds.entry(kind.into()).or_default();
        if let Some(Conflict { path, winner, loser }) =
            conflicts.iter().find(|new| !status.conflicts.contains(new))
        {
            tracing::warn!(kind, path, winner, loser, "two plugins disagree");
        }
        status.written = Some(contributions.into());
        status.conflicts = conflicts;
        status.error = None;
    }

    /// Returns whether the error is new.
    pub(super) fn record_write_error(&mut self, kind: &str, why: &str) -> bool {
        let status = self.kinds.entry(kind.into()).or_default();
        let previous = status.error.replace(clip(why));
        previous != status.error
    }

    pub(super) fn record_rejection(&mut self, contribution: &Contribution, why: &str) {
        let Some(state) = self.field_mut(contribution) else { return };
        let reason = clip(why);
        if state.refusal().is_none() {
            let field = contribution.id.to_string();
            tracing::warn!(plugin = contribution.plugin.as_str(), field, reason, "refusing part of a report");
        }
        state.record_rejection(&contribution.value, reason);
    }

    fn field_mut(&mut self, contribution: &Contribution) -> Option<&mut FieldState> {
        self.entries.get_mut(&contribution.plugin)?.field_mut(&contribution.id)
    }
}
