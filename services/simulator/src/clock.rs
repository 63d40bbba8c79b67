//! Virtual time, what is due in it, and the only source of randomness.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use tokio::time::Instant;

use crate::event::Event;

/// The queue of future events, and the random generator that all delays come from.
pub(crate) struct Clock {
    pub(crate) now: Duration,
    pub(crate) rng: Rng,
    start: Instant,
    due: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
}

/// Delivers in the order of sending, however long each message takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fifo(Duration);

impl Clock {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        let start = Instant::now();
        Self { now: Duration::ZERO, rng, start, due: BTreeMap::new(), scheduled: 0 }
    }

    /// The present, as an `Instant` for Ullage's code.
    pub(crate) fn instant(&self) -> Instant {
        self.start + self.now
    }

    /// From a fifth of `most` up to all of it.
    pub(crate) fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(0.2 + 0.8 * self.rng.f64())
    }

    pub(crate) fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.due.insert((self.now + delay, self.scheduled), event);
    }

    pub(crate) fn send(&mut self, fifo: &mut Fifo, delay: Duration, event: Event) {
        fifo.0 = fifo.0.max(self.now + delay);
        self.after(fifo.0 - self.now, event);
    }

    /// Moves on to the next event, or to `end` if there is none until then.
    pub(crate) fn next(&mut self, end: Duration) -> Option<Event> {
        let next = self.due.first_entry().filter(|entry| entry.key().0 <= end);
        self.now = next.as_ref().map_or(end.max(self.now), |entry| entry.key().0);
        next.map(|entry| entry.remove())
    }
}
