//! A limit on how often one source may change its report.

use std::time::Duration;

use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_millis(500);

/// A token bucket that allows a burst, and then two changes a second.
pub(crate) struct RateLimiter {
    burst: u32,
    /// When the bucket will be full again.
    refilled_at: Instant,
}

impl RateLimiter {
    pub(crate) fn new(burst: u32) -> Self {
        Self { burst, refilled_at: Instant::now() }
    }

    /// How long until the next change is allowed.
    pub(crate) fn delay(&self) -> Duration {
        self.refilled_at.duration_since(Instant::now()).saturating_sub(INTERVAL * (self.burst - 1))
    }

    pub(crate) fn take(&mut self) {
        self.refilled_at = self.refilled_at.max(Instant::now()) + INTERVAL;
    }
}
