//! Keeps the queues' usage history for `--usage-half-life`, and decides when it is read and saved.

mod history;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;
use ullage_mesh::{Backoff, clip};
use ullage_model::Name;

pub(crate) use self::history::Fractions;
use self::history::{Saved, UsageHistory};
use crate::{
    context::Context,
    writes::{UsageRequest, UsageResult, Write},
};

const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), SAVE_INTERVAL);
/// The averages are worked out this many times in a half-life, within the limits below.
const STEPS: u32 = 100;
const MIN_STEP: Duration = Duration::from_secs(1);
const MAX_STEP: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct UsageKeeper {
    history: UsageHistory,
    step: Duration,
    /// The averages that shares are worked out from, and when the next are due.
    averages: Fractions,
    next_step: Option<Instant>,
    stored: Stored,
    /// Some read has been answered, or has failed.
    has_tried: bool,
    is_unsaved: bool,
    is_in_flight: bool,
    failures: u32,
    not_before: Option<Instant>,
    warning: Option<UsageRequest>,
}

/// What is known of the ConfigMap.
#[derive(Debug)]
enum Stored {
    /// It may have an earlier leader's history, so it must not be written.
    Unread,
    /// Someone else has changed or deleted it. This leader's history stands, and needs the new version.
    Changed,
    /// Its resource version, if it exists.
    Known(Option<Name>),
}

/// Gives a queue's past use of a resource, which is zero if no history is kept.
pub(crate) fn past_use(keeper: Option<&UsageKeeper>) -> impl Fn(&str, &str) -> f64 {
    move |key, resource| keeper.and_then(|it| it.averages_of(key)?.get(resource).copied()).unwrap_or(0.0)
}

impl UsageKeeper {
    pub(crate) fn new(half_life: Duration, date: Timestamp) -> Self {
        Self {
            history: UsageHistory::new(half_life, date),
            step: (half_life / STEPS).clamp(MIN_STEP, MAX_STEP),
            averages: Fractions::new(),
            next_step: None,
            stored: Stored::Unread,
            has_tried: false,
            is_unsaved: false,
            is_in_flight: false,
            failures: 0,
            not_before: None,
            warning: None,
        }
    }

    /// Shares are not yet what the last leader had, so a decision could preempt the wrong queue.
    pub(crate) fn awaits_first_read(&self) -> bool {
        !self.has_tried
    }

    pub(crate) fn set_use(&mut self, current: &Fractions, date: Timestamp) {
        self.is_unsaved |= self.history.set_use(current, date);
    }

    /// Brings the past use up to date if it is time for that, and says whether it has changed.
    pub(crate) fn step(&mut self, cx: &Context) -> bool {
        if self.next_step.is_some_and(|at| at > cx.now) {
            return false;
        }
        self.next_step = Some(cx.now + self.step);
        let before = std::mem::replace(&mut self.averages, self.history.averages(cx.date));
        before != self.averages
    }

    /// The queue's past use of each resource, as of the last step.
    pub(crate) fn averages_of(&self, key: &str) -> Option<&BTreeMap<Name, f64>> {
        self.averages.get(key)
    }

    /// Adds the requests to start now.
    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, cx: &Context) {
        writes.extend(self.warning.take().map(Write::Usage));
        if self.is_in_flight || self.not_before.is_some_and(|at| at > cx.now) {
            return;
        }
        let request = match &self.stored {
            Stored::Unread | Stored::Changed => UsageRequest::Read,
            Stored::Known(version) if self.is_unsaved => {
                let (text, left_out) = self.history.save(cx.date);
                if left_out > 0 {
                    tracing::warn!(
                        left_out,
                        "the usage history is too large, so the least used queues are not saved"
                    );
                }
                self.is_unsaved = false;
                self.not_before = Some(cx.now + SAVE_INTERVAL);
                UsageRequest::Save { text, version: version.clone() }
            }
            Stored::Known(_) => return,
        };
        self.is_in_flight = true;
        writes.push(Write::Usage(request));
    }

    pub(crate) fn finish(&mut self, result: UsageResult, cx: &Context) {
        self.is_in_flight = false;
        self.has_tried = true;
        match result {
            UsageResult::Absent => self.stored = Stored::Known(None),
            UsageResult::Found { uid, version, text } => {
                if matches!(self.stored, Stored::Unread) {
                    self.add_earlier(uid, &text, cx);
                }
                self.stored = Stored::Known(Some(version));
            }
            UsageResult::Saved(version) => self.stored = Stored::Known(Some(version)),
            UsageResult::Outdated => {
                self.stored = Stored::Changed;
                self.is_unsaved = true;
            }
            UsageResult::Failed => {
                self.is_unsaved = true;
                self.not_before = self.not_before.max(Some(cx.now + BACKOFF.delay(self.failures)));
                self.failures = self.failures.saturating_add(1);
            }
        }
    }

    fn add_earlier(&mut self, uid: Name, text: &str, cx: &Context) {
        match Saved::parse(text) {
            Ok(saved) => {
                self.is_unsaved = self.history.add_earlier(&saved);
                self.not_before =
                    Some(cx.now + SAVE_INTERVAL.saturating_sub(cx.time_since(Some(saved.date))));
                self.next_step = None;
            }
            Err(why) => {
                let message =
                    clip(&format!("the queues' usage history cannot be read, and starts again: {why}"));
                self.warning = Some(UsageRequest::Warn { uid, message });
                self.is_unsaved = true;
            }
        }
    }
}
