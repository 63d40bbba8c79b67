//! Retries with jitter, for clients that reconnect.

use std::time::Duration;

use crate::{Backoff, clip};

const FIRST_DELAY: Duration = Duration::from_millis(50);

/// Backs off between the attempts at one operation, and logs each distinct failure once.
#[derive(Debug)]
pub struct Retry {
    what: String,
    backoff: Backoff,
    /// Consecutive failures.
    failures: u32,
    last_error: Option<String>,
}

impl Retry {
    /// Retries `what` (as in "watching pods") after 50 ms, doubling up to `max_delay`.
    pub fn new(what: impl Into<String>, max_delay: Duration) -> Self {
        Self {
            what: what.into(),
            backoff: Backoff::new(FIRST_DELAY, max_delay),
            failures: 0,
            last_error: None,
        }
    }

    /// Records a failure, and returns a sleep until the next attempt is due.
    pub fn failed(&mut self, error: &str) -> tokio::time::Sleep {
        let error = clip(error);
        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!(error, "{} failed; retrying", self.what);
            self.last_error = Some(error);
        }
        self.pause()
    }

    /// A sleep until the next attempt is due, for a failure that is not worth a warning.
    pub fn pause(&mut self) -> tokio::time::Sleep {
        // Jitter, so that the clients of a restarted server do not all return together.
        let delay = self.backoff.delay(self.failures).mul_f64(0.75 + fastrand::f64() / 4.0);
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(delay)
    }

    /// Records a success, which resets the backoff.
    pub fn succeeded(&mut self) {
        self.failures = 0;
        if self.last_error.take().is_some() {
            tracing::info!("{} works now", self.what);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn delays_double_to_the_limit_and_start_over_on_success() {
        let mut retry = Retry::new("testing", Duration::from_millis(300));
        for full in [50, 100, 200, 300, 300, 50] {
            if full == 50 {
                retry.succeeded();
            }
            let delay = (retry.failed("no").deadline() - Instant::now()).as_millis();
            assert!((full * 3 / 4..=full).contains(&delay), "{delay} ms for {full}");
        }
    }
}
