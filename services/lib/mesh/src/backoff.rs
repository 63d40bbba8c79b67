//! Exponential backoff, without I/O.

use std::time::Duration;

/// Delays that double with each failure in a row, up to a limit.
///
/// The delays have no jitter, so that the cache's state is repeatable. [`Retry`](crate::Retry) adds jitter for
/// connections.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    max: Duration,
}

impl Backoff {
    /// Delays from `first` up to `max`.
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { first, max }
    }

    /// The delay after a failure that has `earlier_failures` in a row before it.
    pub fn delay(self, earlier_failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(earlier_failures)).min(self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_however_many_failures_there_are() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([0, 1, 2, 3, u32::MAX].map(|failures| backoff.delay(failures).as_secs()), [1, 2, 4, 5, 5]);
    }
}
