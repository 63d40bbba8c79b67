//! What each plugin last said, and whether that still counts.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};
use ullage_mesh::Span;
use ullage_proto::{
    plugin::GetReportContentResponse,
    reporter::{Plugin, PluginState},
};

use crate::fields::Fields;

/// Idle capacity is only safe while something watches it, so it outlives its plugin by no more than this.
const RECLAIMED_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Entry {
    fields: Fields,
    errors: Vec<String>,
    heard: Instant,
    /// The id of the [`Voice`] that spoke last.
    voice: u64,
    /// Since when the plugin has been gone or failing.
    gone: Option<Instant>,
}

#[derive(Debug, Default)]
pub(crate) struct Entries {
    by_name: BTreeMap<String, Entry>,
    /// The trace to continue when the changes so far are written.
    cause: Span,
}

/// Subscribers are woken only when the fields change.
#[derive(Clone, Debug)]
pub(crate) struct Board {
    entries: watch::Sender<Entries>,
    grace: Duration,
}

impl Board {
    /// The `restored` reports count as those of plugins that have just gone.
    pub(crate) fn new(grace: Duration, restored: BTreeMap<String, Fields>) -> Self {
        let now = Instant::now();
        let errors = || vec!["not heard from since the reporter started".into()];
        let entry = |(name, fields)| {
            (name, Entry { fields, errors: errors(), heard: now, voice: 0, gone: Some(now) })
        };
        let entries = Entries { by_name: restored.into_iter().map(entry).collect(), cause: Span::default() };
        Self { entries: watch::Sender::new(entries), grace }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Entries> {
        self.entries.subscribe()
    }

    /// A way to report as `name`. It overrules any older voice of that name for as long as it is live.
    pub(crate) fn voice(&self, name: &str) -> Voice {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Voice { board: self.clone(), name: name.into(), id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }
    }

    /// Drops what has outlived its plugin for too long.
    pub(crate) fn expire(&self) {
        self.entries.send_if_modified(|entries| {
            let mut has_changed = false;
            entries.by_name.retain(|name, entry| {
                let gone_for = entry.gone.map(|since| since.elapsed());
                has_changed |= gone_for >= Some(RECLAIMED_GRACE) && entry.fields.drop_reclaimed();
                let is_over = gone_for >= Some(self.grace);
                if is_over {
                    tracing::info!(plugin = name, "clearing the report of a plugin that is gone");
                }
                has_changed |= is_over;
                !is_over
            });
            has_changed
        });
    }

    /// All reports as one, in the order of their plugins' names, and the trace that led to it.
    pub(crate) fn take_merged(&self) -> (Fields, Span) {
        let mut taken = (Fields::default(), Span::default());
        self.entries.send_if_modified(|entries| {
            entries.by_name.values().for_each(|entry| taken.0.absorb(entry.fields.clone()));
            taken.1 = std::mem::take(&mut entries.cause);
            false
        });
        taken
    }

    /// Each plugin's report, without what must not outlive this process.
    pub(crate) fn durable(&self) -> BTreeMap<String, Fields> {
        let entries = self.entries.borrow();
        let durable = entries.by_name.iter().map(|(name, entry)| {
            let mut fields = entry.fields.clone();
            fields.drop_reclaimed();
            (name.clone(), fields)
        });
        durable.filter(|(_, fields)| *fields != Fields::default()).collect()
    }

    pub(crate) fn plugins(&self) -> Vec<Plugin> {
        let describe = |(name, entry): (&String, &Entry)| Plugin {
            name: name.clone(),
            state: if entry.gone.is_some() { PluginState::Gone } else { PluginState::Live }.into(),
            age: entry.heard.elapsed().try_into().ok(),
            fields: entry.fields.names(),
            errors: entry.errors.clone(),
        };
        self.entries.borrow().by_name.iter().map(describe).collect()
    }
}

/// One plugin's hold on its place on the board. Dropping it marks the plugin as gone.
pub(crate) struct Voice {
    board: Board,
    name: String,
    id: u64,
}

impl Voice {
    /// Replaces the plugin's whole report.
    pub(crate) fn report(&self, report: &GetReportContentResponse) {
        let (fields, errors) = Fields::parse(&report.content);
        self.board.entries.send_if_modified(|entries| {
            let old = entries.by_name.get(&self.name);
            if old.is_some_and(|old| old.voice > self.id && old.gone.is_none()) {
                return false;
            }
            if !errors.is_empty() && old.is_none_or(|old| old.errors != errors) {
                tracing::warn!(plugin = self.name, errors = errors.join("; "), "refusing part of a report");
            }
            let has_changed = old.is_none_or(|old| old.fields != fields);
            if has_changed {
                let span = Span::remote(&report.traceparent).child("reporter.accept");
                span.set("ullage.plugin", || self.name.clone());
                // Several reports may share a write, which can continue only one trace. A sampled one comes
                // first, and most of all one that began in another service.
                if !entries.cause.is_sampled() || span.is_sampled() && !report.traceparent.is_empty() {
                    entries.cause = span.as_parent();
                }
            }
            let entry = Entry { fields, errors, heard: Instant::now(), voice: self.id, gone: None };
            entries.by_name.insert(self.name.clone(), entry);
            has_changed
        });
    }

    /// Starts the plugin's grace period, unless it has begun.
    pub(crate) fn fail(&self, why: &str) {
        self.board.entries.send_if_modified(|entries| {
            if let Some(entry) =
                entries.by_name.get_mut(&self.name).filter(|e| e.voice == self.id && e.gone.is_none())
            {
                (entry.gone, entry.errors) = (Some(Instant::now()), vec![ullage_mesh::clip(why)]);
            }
            false
        });
    }
}

impl Drop for Voice {
    fn drop(&mut self) {
        self.fail("its socket was removed");
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;
    use ullage_model::resources::RECLAIMED_MILLICPU;
    use ullage_proto::plugin::ReportContent;

    use super::*;
    use crate::fields::tests::resources;

    fn offering(amounts: serde_json::Value) -> GetReportContentResponse {
        let field = resources(&serde_json::json!({"allocatable": amounts}).to_string());
        GetReportContentResponse { content: vec![ReportContent::for_cnr(vec![field])], ..Default::default() }
    }

    fn merged(board: &Board) -> Vec<String> {
        board.expire();
        board.take_merged().0.allocatable.into_values().map(|amount| amount.0).collect()
    }

    fn board() -> Board {
        Board::new(Duration::from_secs(60), BTreeMap::new())
    }

    #[tokio::test(start_paused = true)]
    async fn reclaimed_resources_go_after_five_seconds_and_the_rest_after_the_grace() {
        let board = board();
        let (stays, leaves) = (board.voice("a"), board.voice("b"));
        stays.report(&offering(serde_json::json!({"a": 1})));
        leaves.report(&offering(serde_json::json!({"b": 2, RECLAIMED_MILLICPU: 3})));
        assert_eq!(board.durable()["b"].allocatable.len(), 1);
        drop(leaves);
        for (seconds, want) in [(4, &["1", "2", "3"][..]), (1, &["1", "2"]), (54, &["1", "2"]), (1, &["1"])] {
            advance(Duration::from_secs(seconds)).await;
            assert_eq!(merged(&board), want);
        }
    }

    #[test]
    fn names_decide_a_conflict_whatever_the_order_of_arrival() {
        for order in [["a", "b"], ["b", "a"]] {
            let board = board();
            order.iter().for_each(|name| {
                board.voice(name).report(&offering(serde_json::json!({"x": name.as_bytes()[0]})))
            });
            assert_eq!(merged(&board), [b'a'.to_string()]);
        }
    }

    #[test]
    fn a_newcomer_overrules_its_namesake_while_it_lives() {
        let board = board();
        let (old, new) = (board.voice("p"), board.voice("p"));
        new.report(&offering(serde_json::json!({"x": 2})));
        old.report(&offering(serde_json::json!({"x": 1})));
        old.fail("broken");
        assert_eq!((merged(&board), board.plugins()[0].state()), (vec!["2".into()], PluginState::Live));
        drop(new);
        old.report(&offering(serde_json::json!({"x": 1})));
        assert_eq!(merged(&board), ["1"]);
    }
}
