//! How many schedulers get units at once.
//!
//! One does until it falls behind, and then all do. As free capacity runs out they choose the same nodes, and work that
//! is refused gains nothing. So their number is halved when conflicts pass a limit, and grows by one while they stay
//! within it.

use std::time::Duration;

use tokio::time::Instant;

/// Several get units until none has been behind for this long.
const CAUGHT_UP: Duration = Duration::from_secs(1);
/// A conflict adds this much debt, and any other decision pays off one. That allows for one conflict in 50.
const CONFLICT: u32 = 50;
const MAX_DEBT: u32 = 2 * CONFLICT;

#[derive(Debug, Default)]
pub(super) struct Parallelism {
    until: Option<Instant>,
    /// `None` is all of them.
    limit: Option<usize>,
    debt: u32,
}

impl Parallelism {
    pub(super) fn fell_behind(&mut self, now: Instant) {
        if self.limit(now).is_none() {
            *self = Self::default();
        }
        self.until = Some(now + CAUGHT_UP);
    }

    /// The most schedulers to use. `None` while one keeps up.
    pub(super) fn limit(&self, now: Instant) -> Option<usize> {
        self.until.filter(|&until| now < until).map(|_| self.limit.unwrap_or(usize::MAX))
    }

    pub(super) fn count_decision(&mut self, is_conflict: bool, schedulers: usize) {
        let in_use = self.limit.unwrap_or(schedulers).min(schedulers);
        if is_conflict {
            self.debt += CONFLICT;
            if self.debt > MAX_DEBT {
                (self.limit, self.debt) = (Some((in_use / 2).max(1)), MAX_DEBT);
            }
        } else if self.debt > 0 {
            self.debt -= 1;
        } else if in_use < schedulers {
            // The debt spaces the steps out.
            (self.limit, self.debt) = (Some(in_use + 1), CONFLICT / 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_halve_the_schedulers_and_decisions_without_any_bring_them_back() {
        let (now, mut parallelism) = (Instant::now(), Parallelism::default());
        assert_eq!(parallelism.limit(now), None);
        parallelism.fell_behind(now);
        let mut limit_after = |decisions, conflicts: usize| {
            for index in 0..decisions {
                parallelism.count_decision(index % 100 < conflicts, 8);
            }
            parallelism.limit(now).unwrap().min(8)
        };
        assert_eq!(limit_after(1000, 1), 8);
        assert_eq!([3, 1, 1, 1].map(|decisions| limit_after(decisions, 100)), [4, 2, 1, 1]);
        assert_eq!([100, 1, 200].map(|decisions| limit_after(decisions, 0)), [1, 2, 8]);
        assert_eq!(limit_after(9, 100), 1);

        let later = now + CAUGHT_UP;
        assert_eq!(parallelism.limit(later), None);
        parallelism.fell_behind(later);
        assert_eq!(parallelism.limit(later), Some(usize::MAX));
    }
}
