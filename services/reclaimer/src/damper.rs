//! Keeps the offer from following every wobble of the idle figure, because each change is an API write.

use std::collections::VecDeque;

/// The offer grows only to what was idle in all of this many samples.
const WINDOW: usize = 10;
/// Changes up to the capacity divided by this are ignored.
const TOLERANCE_DIVISOR: i64 = 100;

#[derive(Default)]
pub(crate) struct Damper {
    offered: i64,
    recent: VecDeque<i64>,
}

impl Damper {
    /// Takes a sample, and returns what to offer.
    pub(crate) fn update(&mut self, idle: i64, capacity: i64) -> i64 {
        let is_first = self.recent.is_empty();
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(idle);
        let sustained = self.recent.iter().copied().min().unwrap_or(0);
        let tolerance = capacity / TOLERANCE_DIVISOR;
        if is_first || idle == 0 || self.offered - idle > tolerance {
            self.offered = idle;
        } else if sustained - self.offered > tolerance {
            self.offered = sustained;
        }
        self.offered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offers(idle: &[i64]) -> Vec<i64> {
        let mut damper = Damper::default();
        idle.iter().map(|&idle| damper.update(idle, 1000)).collect()
    }

    #[test]
    fn it_shrinks_at_once_and_ignores_jitter() {
        assert_eq!(offers(&[500, 495, 508, 490, 300, 8, 0]), [500, 500, 500, 500, 300, 8, 0]);
    }

    #[test]
    fn it_grows_only_to_what_has_lasted() {
        let offers = offers(&[100, 900, 800, 900, 900, 900, 900, 900, 900, 900, 900]);
        assert_eq!(offers[..WINDOW], [100; WINDOW]);
        assert_eq!(offers[WINDOW], 800);
    }
}
