//! The report store: each plugin's last report, whether that still counts, and what has been written of it.
//!
//! The store remembers which plugin reported each field. So one bad field can be refused while the rest is
//! published, and the fields of a plugin that is gone can be cleared.

mod field_state;
mod plugin_entry;
mod state;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tonic::Status;
use ullage_mesh::Span;
use ullage_model::Name;
use ullage_proto::{
    plugin::{GetReportContentResponse, GroupVersionKind, ReportContent},
    reporter::{Conflict, PluginOrigin, PushContentsResponse},
};

pub(crate) use self::{
    plugin_entry::Saved,
    state::{Contribution, State},
};
use self::{plugin_entry::SessionId, state::WriteProgress};
use crate::{
    parse,
    registry::{self, Registry},
};

/// How late a grace period may end.
const TICK: Duration = Duration::from_millis(250);
/// How long a push waits for its report to be written.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

/// A shared handle on the [`State`], which notifies subscribers of changes. Reports come in through a
/// [`PluginSession`], a [push](Self::push) or the [checkpoint](Self::restore).
#[derive(Clone)]
pub(crate) struct ReportStore {
    state: watch::Sender<State>,
    registry: Arc<Registry>,
    grace: Duration,
}

/// One plugin's connection to the store. Dropping the session marks the plugin as gone.
pub(crate) struct PluginSession {
    store: ReportStore,
    name: Name,
    id: SessionId,
}

impl ReportStore {
    pub(crate) fn new(registry: Arc<Registry>, grace: Duration) -> Self {
        let kinds = registry.reporters().map(|reporter| reporter.resource.kind.as_str().into());
        Self { state: watch::Sender::new(State::new(kinds)), registry, grace }
    }

    /// Subscribers may be notified when nothing has changed.
    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Whether content of this kind would be written.
    pub(crate) fn accepts_kind(&self, kind: &GroupVersionKind) -> bool {
        self.registry.route(&registry::key(&kind.group, &kind.version, &kind.kind)).is_ok()
    }

    pub(crate) fn grace(&self) -> Duration {
        self.grace
    }

    /// Starts a session for the plugin `name`. While it is live, it overrides older sessions of that name.
    pub(crate) fn session(&self, name: &str, origin: PluginOrigin) -> PluginSession {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let id = SessionId { number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed), origin };
        PluginSession { store: self.clone(), name: name.into(), id }
    }

    /// Replaces the report of `source`, and waits a short time for the API server to accept or reject it.
    pub(crate) async fn push(
        &self,
        source: Name,
        contents: &[ReportContent],
        ttl: Duration,
    ) -> Result<PushContentsResponse, Status> {
        let report = parse::report(&self.registry, contents);
        let mut admitted = Ok(());
        self.state.send_if_modified(|state| {
            admitted = state.admit_push(&source, ttl);
            if admitted.is_ok() {
                state.accept(&source, report, &Span::current());
                if contents.is_empty() {
                    state.remove(&source);
                }
            }
            admitted.is_ok()
        });
        admitted?;
        let mut states = self.subscribe();
        let attempted = states.wait_for(|state| state.write_progress(&source) != WriteProgress::Pending);
        let _ = timeout(WRITE_TIMEOUT, attempted).await;
        let state = states.borrow();
        Ok(PushContentsResponse {
            refusals: state.refusals(&source),
            written: state.write_progress(&source) == WriteProgress::Written,
            ttl: ttl.try_into().ok(),
        })
    }

    /// Each report as the checkpoint keeps it, which is without its reclaimed resources.
    pub(crate) fn save(&self) -> BTreeMap<Name, Saved> {
        self.state.borrow().save()
    }

    /// Adds a report from the checkpoint. A plugin counts as having just gone, and a push keeps its expiry time.
    pub(crate) fn restore(&self, name: Name, saved: Saved) {
        self.state.send_modify(|state| state.restore(name, saved, &self.registry));
    }

    /// Ends grace periods as they expire, for ever. The task sleeps while there are none.
    pub(crate) async fn run_expiry(self) {
        let mut states = self.subscribe();
        while states.wait_for(State::has_deadlines).await.is_ok() {
            sleep(TICK).await;
            self.expire();
        }
    }

    fn expire(&self) {
        self.state.send_modify(|state| state.expire(self.grace));
    }

    /// The span that led to the changes to `kind` since the last call.
    pub(crate) fn take_parent_span(&self, kind: &str) -> Span {
        let mut span = Span::default();
        self.state.send_if_modified(|state| {
            span = state.take_parent_span(kind);
            false
        });
        span
    }

    /// Records that the object of this `kind` now has these `contributions`.
    pub(crate) fn record_write(&self, kind: &str, contributions: &[Contribution], conflicts: Vec<Conflict>) {
        self.state.send_modify(|state| state.record_write(kind, contributions, conflicts));
    }

    /// Records that the object cannot be written, through no plugin's fault.
    pub(crate) fn record_write_error(&self, kind: &str, why: &str) {
        self.state.send_if_modified(|state| state.record_write_error(kind, why));
    }

    /// Records that the object cannot be written with this contribution.
    pub(crate) fn record_rejection(&self, contribution: &Contribution, why: &str) {
        self.state.send_modify(|state| state.record_rejection(contribution, why));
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
            if state.entry_for(&self.name, self.id).acquire_to_report(self.id) {
                state.accept(&self.name, report, &Span::remote(&response.traceparent));
            }
        });
    }

    /// Starts the plugin's grace period, unless it has begun.
    pub(crate) fn fail(&self, why: &str) {
        self.store.state.send_modify(|state| state.entry_for(&self.name, self.id).fail(self.id, why));
    }

    /// Shows a problem that does not stop the plugin's reports.
    pub(crate) fn warn(&self, warning: &str) {
        self.store.state.send_modify(|state| state.entry_for(&self.name, self.id).warn(self.id, warning));
    }
}

impl Drop for PluginSession {
    fn drop(&mut self) {
        self.store.state.send_modify(|state| state.end_session(&self.name, self.id));
    }
}
