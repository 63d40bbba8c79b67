//! One plugin's one field: what it offers, and what stands in for that while it is refused.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

/// How long after the API server has rejected a value the same one, or another, is tried.
const RETRY_SAME: Duration = Duration::from_secs(30);
const RETRY_OTHER: Duration = Duration::from_secs(1);

pub(super) struct FieldState {
    reported: Result<Arc<Value>, String>,
    last_good: Option<Arc<Value>>,
    rejection: Option<Rejection>,
    /// Since when no good value has come.
    bad_since: Option<Instant>,
}

struct Rejection {
    value: Arc<Value>,
    why: String,
    at: Instant,
}

impl FieldState {
    pub(super) fn new(value: Result<Value, String>) -> Self {
        let bad_since = value.is_err().then(Instant::now);
        Self { reported: value.map(Arc::new), last_good: None, rejection: None, bad_since }
    }

    pub(super) fn update(&mut self, value: Result<Value, String>) {
        match (&value, &self.reported) {
            (Ok(new), Ok(old)) if *new == **old => return,
            (Ok(new), _) if self.rejection.is_none() || self.last_good.as_deref() == Some(new) => {
                (self.rejection, self.bad_since) = (None, None);
            }
            (Err(_), Ok(old)) if self.rejection.is_none() => {
                (self.last_good, self.bad_since) = (Some(old.clone()), Some(Instant::now()));
            }
            _ => {}
        }
        self.reported = value.map(Arc::new);
    }

    /// The value to publish.
    pub(super) fn value(&self) -> Option<&Arc<Value>> {
        let is_backing_off = |reported: &Arc<Value>| {
            let pause =
                |rejection: &Rejection| if rejection.value == *reported { RETRY_SAME } else { RETRY_OTHER };
            self.rejection.as_ref().is_some_and(|rejection| rejection.at.elapsed() < pause(rejection))
        };
        self.reported.as_ref().ok().filter(|reported| !is_backing_off(reported)).or(self.last_good.as_ref())
    }

    /// What to publish instead if the API server will not take [`value`](Self::value).
    pub(super) fn last_good(&self) -> Option<&Arc<Value>> {
        self.last_good.as_ref()
    }

    pub(super) fn refusal(&self) -> Option<&str> {
        self.reported
            .as_ref()
            .err()
            .or(self.rejection.as_ref().map(|rejection| &rejection.why))
            .map(String::as_str)
    }

    /// An earlier value was rejected, and the one on offer has not been tried yet.
    pub(super) fn is_untried(&self) -> bool {
        matches!((&self.reported, &self.rejection), (Ok(reported), Some(rejection)) if rejection.value != *reported)
    }

    pub(super) fn bad_since(&self) -> Option<Instant> {
        self.bad_since
    }

    pub(super) fn record_write(&mut self, value: &Arc<Value>) {
        if self.reported.as_ref() == Ok(value) {
            (self.last_good, self.rejection, self.bad_since) = (Some(value.clone()), None, None);
        }
    }

    pub(super) fn record_rejection(&mut self, value: &Arc<Value>, why: String) {
        self.last_good.take_if(|good| good == value);
        self.rejection = Some(Rejection { value: value.clone(), why, at: Instant::now() });
        self.bad_since.get_or_insert_with(Instant::now);
    }

    pub(super) fn edit_last_good(&mut self, edit: impl FnOnce(&Arc<Value>) -> Option<Arc<Value>>) {
        self.last_good = self.last_good.as_ref().and_then(edit);
    }

    pub(super) fn edit_reported(&mut self, edit: impl FnOnce(&Arc<Value>) -> Arc<Value>) {
        if let Ok(reported) = &mut self.reported {
            *reported = edit(reported);
        }
    }
}
