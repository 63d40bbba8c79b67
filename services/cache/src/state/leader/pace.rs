//! Spaces out work whose cost follows the size of a gang.
//!
//! Looking at all of a gang's pods each time that one of them changes would be quadratic in its size.

use std::time::Duration;

use tokio::time::Instant;

/// Fewer pods than this are looked at as often as they change.
const FEW: usize = 256;
/// About thirty times what looking at a pod takes.
const PAUSE_FOR_EACH: Duration = Duration::from_micros(25);

#[derive(Clone, Copy, Default)]
pub(super) struct Pace(Option<Instant>);

impl Pace {
    /// So many pods have just been looked at.
    pub(super) fn after(pods: usize, now: Instant) -> Self {
        Self((pods >= FEW).then(|| now + PAUSE_FOR_EACH * pods as u32))
    }

    pub(super) fn is_due(self, now: Instant) -> bool {
        self.0.is_none_or(|due| due <= now)
    }
}
