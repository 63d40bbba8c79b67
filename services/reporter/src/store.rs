//! What each plugin last said, whether that still counts, and what has been written of it.
//!
//! It remembers who said what. That is what lets one bad field be refused while the rest is published, and a
//! departed plugin's fields be cleared.

mod field_state;
mod plugin_entry;
mod session;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::{sync::watch, time::sleep};
use ullage_mesh::{Span, clip};
use ullage_model::Name;
use ullage_proto::reporter::{Conflict, ListPluginsResponse, Target};

pub(crate) use self::session::{PluginSession, Saved};
use self::{field_state::FieldState, plugin_entry::PluginEntry};
use crate::registry::{FieldId, Registry};

/// How late a grace period may end.
const TICK: Duration = Duration::from_millis(250);

/// One plugin's value for one field.
#[derive(Clone, PartialEq)]
pub(crate) struct Contribution {
    pub(crate) id: FieldId,
    pub(crate) plugin: Name,
    pub(crate) value: Arc<Value>,
}

#[derive(Default)]
pub(crate) struct State {
    entries: BTreeMap<Name, PluginEntry>,
    kinds: BTreeMap<Name, WriteStatus>,
}

/// How writing one kind is going.
#[derive(Default)]
struct WriteStatus {
    /// What the object held after the last write that succeeded.
    written: Option<Vec<Contribution>>,
    conflicts: Vec<Conflict>,
    error: String,
    /// The trace to continue when the changes so far are written.
    parent_span: Span,
}

impl State {
    /// By field, and then by plugin name, which is the order of precedence.
    pub(crate) fn contributions(&self, kind: &str) -> Vec<Contribution> {
        let mut all: Vec<_> = self.entries.keys().flat_map(|plugin| self.contributions_of(plugin)).collect();
        all.retain(|contribution| contribution.id.kind == kind);
        all.sort_by(|a, b| a.id.cmp(&b.id));
        all
    }

    fn contributions_of(&self, plugin: &Name) -> Vec<Contribution> {
        let fields = self.entries.get(plugin).into_iter().flat_map(|entry| &entry.fields);
        let of = |(id, field): (&FieldId, &FieldState)| {
            Some(Contribution { id: id.clone(), plugin: plugin.clone(), value: field.value()?.clone() })
        };
        fields.filter_map(of).collect()
    }

    /// The same contribution with its last good value, if it has one.
    pub(crate) fn last_good(&self, contribution: &Contribution) -> Option<Contribution> {
        let value =
            self.entries.get(&contribution.plugin)?.fields.get(&contribution.id)?.last_good()?.clone();
        Some(Contribution { value, ..contribution.clone() })
    }

    pub(crate) fn last_written(&self, kind: &str) -> Option<&Vec<Contribution>> {
        self.kinds.get(kind)?.written.as_ref()
    }

    /// The last attempt to write `kind` succeeded.
    pub(crate) fn is_written(&self, kind: &str) -> bool {
        self.kinds.get(kind).is_some_and(|status| status.written.is_some() && status.error.is_empty())
    }

    pub(crate) fn describe(&self) -> ListPluginsResponse {
        let target = |(kind, status): (&Name, &WriteStatus)| Target {
            kind: kind.to_string(),
            error: status.error.clone(),
            conflicts: status.conflicts.clone(),
        };
        ListPluginsResponse {
            plugins: self.entries.iter().map(|(name, entry)| entry.describe(name)).collect(),
            targets: self.kinds.iter().map(target).collect(),
        }
    }

    fn field(&mut self, contribution: &Contribution) -> Option<&mut FieldState> {
        self.entries.get_mut(&contribution.plugin)?.fields.get_mut(&contribution.id)
    }
}

#[derive(Clone)]
pub(crate) struct ReportStore {
    state: watch::Sender<State>,
    registry: Arc<Registry>,
    grace: Duration,
}

impl ReportStore {
    pub(crate) fn new(registry: Arc<Registry>, grace: Duration) -> Self {
        let kinds = registry
            .reporters()
            .map(|reporter| (reporter.resource.kind.as_str().into(), WriteStatus::default()));
        let state = State { entries: BTreeMap::new(), kinds: kinds.collect() };
        Self { state: watch::Sender::new(state), registry, grace }
    }

    /// Subscribers may be woken with nothing new.
    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Ends grace periods, for ever. It sleeps while there are none.
    pub(crate) async fn run_expiry(self) {
        let mut states = self.subscribe();
        while states.wait_for(|state| !state.entries.values().all(PluginEntry::has_no_deadline)).await.is_ok()
        {
            sleep(TICK).await;
            self.expire();
        }
    }

    fn expire(&self) {
        self.state.send_modify(|state| {
            state.entries.retain(|name, entry| {
                let had_fields = !entry.fields.is_empty();
                let stays = entry.expire(self.grace);
                if had_fields && (!stays || entry.fields.is_empty()) {
                    tracing::info!(plugin = name.as_str(), "clearing a report that was not renewed");
                }
                stays
            });
        });
    }

    /// The trace that led to the changes to `kind` since the last call.
    pub(crate) fn take_parent_span(&self, kind: &str) -> Span {
        let mut parent_span = None;
        self.state.send_if_modified(|state| {
            parent_span = state.kinds.get_mut(kind).map(|status| std::mem::take(&mut status.parent_span));
            false
        });
        parent_span.unwrap_or_default()
    }

    /// The object now holds these `contributions`.
    pub(crate) fn record_write(&self, kind: &str, contributions: &[Contribution], conflicts: Vec<Conflict>) {
        self.state.send_modify(|state| {
            for contribution in contributions {
                state
                    .field(contribution)
                    .into_iter()
                    .for_each(|field| field.record_write(&contribution.value));
            }
            let status = state.kinds.entry(kind.into()).or_default();
            if let Some(Conflict { path, winner, loser }) =
                conflicts.iter().find(|new| !status.conflicts.contains(new))
            {
                tracing::warn!(kind, path, winner, loser, "two plugins disagree");
            }
            (status.written, status.conflicts, status.error) =
                (Some(contributions.into()), conflicts, String::new());
        });
    }

    /// The object cannot be written, through no plugin's fault.
    pub(crate) fn record_write_error(&self, kind: &str, why: &str) {
        self.state.send_if_modified(|state| {
            let error = &mut state.kinds.entry(kind.into()).or_default().error;
            std::mem::replace(error, clip(why)) != *error
        });
    }

    /// The object cannot be written with this contribution.
    pub(crate) fn record_rejection(&self, contribution: &Contribution, why: &str) {
        self.state.send_modify(|state| {
            let Some(field) = state.field(contribution) else { return };
            if field.refusal().is_none() {
                let (plugin, field) = (contribution.plugin.as_str(), contribution.id.to_string());
                tracing::warn!(plugin, field, reason = clip(why), "refusing part of a report");
            }
            field.record_rejection(&contribution.value, clip(why));
        });
    }
}
