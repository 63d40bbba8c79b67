//! The three ways onto the board: a plugin's voice, a push, and the checkpoint.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use serde_json::Value;
use tokio::time::{Instant, timeout};
use tonic::Status;
use ullage_mesh::Span;
use ullage_model::Name;
use ullage_proto::{
    plugin::{GetReportContentResponse, GroupVersionKind, ReportContent},
    reporter::{PluginOrigin, PluginState, PushContentsResponse},
};

use super::{
    ReportStore, State,
    field_state::FieldState,
    plugin_entry::{PluginEntry, without_reclaimed},
};
use crate::{
    parse::{self, Report},
    registry,
};

const MAX_PUSH_SOURCES: usize = 64;
/// Plugins that come back under ever new names must not fill the board.
const MAX_GONE: usize = 64;
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

/// One plugin's hold on its place on the board. Dropping it marks the plugin as gone.
pub(crate) struct PluginSession {
    store: ReportStore,
    name: Name,
    origin: PluginOrigin,
    id: u64,
}

/// What of one source outlives the process.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Saved {
    /// By the name that is displayed.
    pub(crate) fields: BTreeMap<String, Value>,
    /// For a push.
    pub(crate) expires: Option<Instant>,
}

impl ReportStore {
    /// A way to report as `name`. It overrules any older voice of that name for as long as it is live.
    pub(crate) fn session(&self, name: &str, origin: PluginOrigin) -> PluginSession {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        PluginSession {
            store: self.clone(),
            name: name.into(),
            origin,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Whether content of this kind would be written.
    pub(crate) fn accepts_kind(&self, kind: &GroupVersionKind) -> bool {
        self.registry.route(&registry::key(&kind.group, &kind.version, &kind.kind)).is_some()
    }

    pub(crate) fn grace(&self) -> Duration {
        self.grace
    }

    /// Replaces the report of `source`, and waits a little for the API server's verdict.
    pub(crate) async fn push(
        &self,
        source: Name,
        contents: &[ReportContent],
        ttl: Duration,
    ) -> Result<PushContentsResponse, Status> {
        let (report, mut admitted) = (parse::report(&self.registry, contents), Ok(()));
        self.state.send_if_modified(|state| {
            admitted = state.admit_push(&source, ttl);
            if admitted.is_ok() {
                state.accept(&source, report, &Span::current());
                if contents.is_empty() {
                    state.entries.remove(&source);
                }
            }
            admitted.is_ok()
        });
        admitted?;
        let mut states = self.subscribe();
        let _ = timeout(WRITE_TIMEOUT, states.wait_for(|state| state.write_result(&source).is_some())).await;
        let state = states.borrow();
        let refusals = state.entries.get(&source).map(PluginEntry::refusals).unwrap_or_default();
        Ok(PushContentsResponse {
            refusals,
            written: state.write_result(&source) == Some(true),
            ttl: ttl.try_into().ok(),
        })
    }

    /// Each report, without its reclaimed resources.
    pub(crate) fn save(&self) -> BTreeMap<Name, Saved> {
        let state = self.state.borrow();
        let saved = state.entries.iter().map(|(name, entry)| {
            let kept = state
                .contributions_of(name)
                .into_iter()
                .map(|c| (c.id.to_string(), without_reclaimed(&c.id, &c.value)));
            let fields = kept
                .filter(|(_, value)| !value.is_null())
                .map(|(field, value)| (field, Value::clone(&value)));
            (name.clone(), Saved { fields: fields.collect(), expires: entry.expires })
        });
        saved.filter(|(_, saved)| !saved.fields.is_empty()).collect()
    }

    /// A plugin counts as one that has just gone, and a push keeps its time.
    pub(crate) fn restore(&self, name: Name, Saved { fields, expires }: Saved) {
        let mut entry =
            PluginEntry::new(if expires.is_some() { PluginOrigin::Push } else { PluginOrigin::Unspecified });
        for (id, value) in
            fields.into_iter().filter_map(|(field, value)| Some((self.registry.field(&field)?, value)))
        {
            let value = id.field.schema.check(&without_reclaimed(&id, &value.into()));
            entry.fields.insert(id, FieldState::new(value));
        }
        entry.expires = expires;
        if expires.is_none() {
            entry.start_grace_period(PluginState::Gone, "not heard from since the reporter started");
        }
        self.state.send_modify(|state| _ = state.entries.insert(name, entry));
    }
}

impl State {
    fn admit_push(&mut self, source: &Name, ttl: Duration) -> Result<(), Status> {
        let is_push = |entry: &&PluginEntry| entry.origin == PluginOrigin::Push;
        match self.entries.get(source) {
            Some(entry) if is_push(&entry) && !entry.pushes.delay().is_zero() => {
                return Err(Status::resource_exhausted(
                    "a source may push twice a second, after a burst of 20",
                ));
            }
            Some(entry) if is_push(&entry) => {}
            Some(entry) if entry.state != PluginState::Gone => {
                return Err(Status::already_exists(format!("{source:?} is the name of a plugin")));
            }
            _ if self.entries.values().filter(is_push).count() >= MAX_PUSH_SOURCES => {
                return Err(Status::resource_exhausted(format!(
                    "{MAX_PUSH_SOURCES} sources are pushing already"
                )));
            }
            _ => {}
        }
        let entry =
            self.entries.entry(source.clone()).or_insert_with(|| PluginEntry::new(PluginOrigin::Push));
        (entry.origin, entry.session, entry.expires) = (PluginOrigin::Push, 0, Some(Instant::now() + ttl));
        entry.pushes.take();
        Ok(())
    }

    fn accept(&mut self, plugin: &Name, report: Result<Report, String>, parent_span: &Span) {
        let before = self.contributions_of(plugin);
        let Some(entry) = self.entries.get_mut(plugin) else { return };
        let refused_before = entry.refusals();
        entry.report(report);
        // A reason may quote the value, and one line for each value would be a flood of its own.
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
        let changed = before
            .iter()
            .filter(|old| !after.contains(old))
            .chain(after.iter().filter(|new| !before.contains(new)));
        for contribution in changed {
            let status = self.kinds.entry(contribution.id.kind.clone()).or_default();
            // Several reports may share a write, which can continue only one trace. A sampled one comes first,
            // and most of all one that began in another process.
            if !status.parent_span.is_sampled() || parent_span.is_sampled() {
                status.parent_span = span.as_parent();
            }
        }
    }

    /// Whether all that counts of `source` is written. `None` while a write is still to be tried.
    fn write_result(&self, source: &Name) -> Option<bool> {
        let is_untried =
            self.entries.get(source).is_some_and(|entry| entry.fields.values().any(FieldState::is_untried));
        let (wanted, mut is_written) = (self.contributions_of(source), true);
        for (kind, status) in &self.kinds {
            let written =
                status.written.iter().flatten().filter(|contribution| contribution.plugin == *source);
            if !written.eq(wanted.iter().filter(|contribution| contribution.id.kind == *kind)) {
                if status.error.is_empty() {
                    return None;
                }
                is_written = false;
            }
        }
        (!is_untried).then_some(is_written)
    }
}

impl PluginSession {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Replaces the plugin's whole report.
    pub(crate) fn report(&self, response: &GetReportContentResponse) {
        let report = parse::report(&self.store.registry, &response.content);
        self.store.state.send_modify(|state| {
            if self
                .acquire(state, |entry| entry.session < self.id || entry.state != PluginState::Live)
                .is_some()
            {
                state.accept(&self.name, report, &Span::remote(&response.traceparent));
            } else if let Some(entry) = state.entries.get_mut(&self.name) {
                entry.warn("an older plugin has the same name, and its reports are ignored");
            }
        });
    }

    /// Starts the plugin's grace period, unless it has begun.
    pub(crate) fn fail(&self, why: &str) {
        self.store.state.send_modify(|state| {
            if let Some(entry) = self.acquire(state, |entry| entry.state == PluginState::Gone) {
                entry.start_grace_period(PluginState::Failing, why);
            }
        });
    }

    /// Shows a fault that does not stop the plugin's reports.
    pub(crate) fn warn(&self, warning: &str) {
        self.store.state.send_modify(|state| {
            self.acquire(state, |_| false).into_iter().for_each(|entry| entry.warn(warning))
        });
    }

    /// The entry of this name, unless it is another's and may not be taken.
    fn acquire<'a>(
        &self,
        state: &'a mut State,
        may_take: impl Fn(&PluginEntry) -> bool,
    ) -> Option<&'a mut PluginEntry> {
        let entry = state.entries.entry(self.name.clone()).or_insert_with(|| {
            let mut entry = PluginEntry::new(self.origin);
            entry.session = self.id;
            entry
        });
        if entry.session != self.id && !may_take(entry) {
            return None;
        }
        (entry.origin, entry.session, entry.expires) = (self.origin, self.id, None);
        Some(entry)
    }
}

impl Drop for PluginSession {
    fn drop(&mut self) {
        self.store.state.send_modify(|State { entries, .. }| {
            let Some(entry) = entries.get_mut(&self.name).filter(|entry| entry.session == self.id) else {
                return;
            };
            entry.start_grace_period(PluginState::Gone, "its socket was removed");
            entries.retain(|_, entry| entry.state != PluginState::Gone || !entry.fields.is_empty());
            let gone = || entries.iter().filter(|(_, entry)| entry.state == PluginState::Gone);
            let oldest =
                gone().min_by_key(|(_, entry)| entry.unresponsive_since).map(|(name, _)| name.clone());
            if let Some(oldest) = oldest.filter(|_| gone().count() > MAX_GONE) {
                entries.remove(&oldest);
            }
        });
    }
}
