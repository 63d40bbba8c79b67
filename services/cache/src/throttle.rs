//! Spaces out work whose cost follows the size of a gang.
//!
//! Reading all of a gang's pods each time that one of them changes would be quadratic in its size.

use std::time::Duration;

use tokio::time::Instant;

/// Work on fewer pods than this is not throttled.
const MIN_PODS: usize = 256;
/// About thirty times what reading a pod takes.
const PAUSE_PER_POD: Duration = Duration::from_micros(25);

/// When some work may next be done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Throttle(Option<Instant>);

impl Throttle {
    /// The work has just read this many pods.
    pub(crate) fn after(pods: usize, now: Instant) -> Self {
        Self((pods >= MIN_PODS).then(|| now + PAUSE_PER_POD * pods as u32))
    }

    pub(crate) fn is_due(self, now: Instant) -> bool {
        self.0.is_none_or(|due| due <= now)
    }
}
