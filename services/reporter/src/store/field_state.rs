//! One field of one plugin: the value that is reported, and the last good value, which replaces a refused one.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

/// How long after the API server has rejected a value the same value, or a different one, is tried.
const RETRY_SAME: Duration = Duration::from_secs(30);
const RETRY_OTHER: Duration = Duration::from_secs(1);

pub(super) struct FieldState {
    reported: Result<Arc<Value>, String>,
    last_good: Option<Arc<Value>>,
    rejection: Option<Rejection>,
    /// When the current run of refused values began.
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
                self.rejection = None;
                self.bad_since = None;
            }
            (Err(_), Ok(old)) if self.rejection.is_none() => {
                self.last_good = Some(old.clone());
                self.bad_since = Some(Instant::now());
            }
            _ => {}
        }
        self.reported = value.map(Arc::new);
    }

    /// The value to publish.
    pub(super) fn value(&self) -> Option<&Arc<Value>> {
        match &self.reported {
            Ok(reported) if !self.is_backing_off(reported) => Some(reported),
            _ => self.last_good.as_ref(),
        }
    }

    fn is_backing_off(&self, value: &Arc<Value>) -> bool {
        let Some(rejection) = &self.rejection else { return false };
        rejection.at.elapsed() < if rejection.value == *value { RETRY_SAME } else { RETRY_OTHER }
    }

    /// What to publish instead if the API server rejects [`value`](Self::value).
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

    /// Whether an earlier value was rejected, and the one that is reported now has not been tried yet.
    pub(super) fn is_untried(&self) -> bool {
        matches!((&self.reported, &self.rejection), (Ok(reported), Some(rejection)) if rejection.value != *reported)
    }

    pub(super) fn bad_since(&self) -> Option<Instant> {
        self.bad_since
    }

    pub(super) fn record_write(&mut self, value: &Arc<Value>) {
        if self.reported.as_ref() == Ok(value) {
            self.last_good = Some(value.clone());
            self.rejection = None;
            self.bad_since = None;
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
