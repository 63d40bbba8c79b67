//! Keeps the offer from following every small change in idle capacity, because each change is an API write.
//!
//! The offer stays below `idle` by the node's usual jitter, so that jitter alone does not shrink it. It grows only
//! to what was idle for a whole window, and only after a whole window without a change to either resource.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;
use ullage_proto::reclaimer::Terms;

/// Changes up to the capacity divided by this are ignored.
const TOLERANCE_DIVISOR: i64 = 100;
/// With fewer differences than this, a single step would be mistaken for jitter.
const MIN_DIFFERENCES: usize = 3;

/// Smooths the offer of CPU and memory, like the stabilization window of a HorizontalPodAutoscaler.
pub(crate) struct Stabilizer {
    window: Duration,
    /// The idle figures within the window.
    recent: VecDeque<(Instant, [i64; 2])>,
    /// The offer, and when it last changed.
    offer: Option<([i64; 2], Instant)>,
}

impl Stabilizer {
    pub(crate) fn new(window: Duration) -> Self {
        Self { window, recent: VecDeque::new(), offer: None }
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.window);
    }

    /// Takes a sample's terms, and fills in what to offer.
    pub(crate) fn update(&mut self, terms: &mut [Terms; 2], now: Instant) {
        let idle = terms.map(|terms| terms.idle);
        while self.recent.pop_front_if(|(at, _)| *at + self.window < now).is_some() {}
        self.recent.push_back((now, idle));
        let (before, changed) = *self.offer.get_or_insert((idle, now));
        for (index, terms) in terms.iter_mut().enumerate() {
            let recent: Vec<_> = self.recent.iter().map(|(_, idle)| idle[index]).collect();
            let tolerance = terms.capacity / TOLERANCE_DIVISOR;
            let jitter = jitter(&recent);
            let safe = recent.iter().min().map_or(0, |least| (least - jitter).max(0));
            let must_shrink = terms.idle == 0 || before[index] - terms.idle > tolerance;
            let may_grow = changed + self.window <= now && safe - before[index] > tolerance.max(jitter);
            terms.offered = if must_shrink || may_grow { safe } else { before[index] };
        }
        let after = terms.map(|terms| terms.offered);
        if after != before {
            self.offer = Some((after, now));
        }
    }
}

/// Twice the median difference between one sample and the next.
fn jitter(samples: &[i64]) -> i64 {
    let mut differences: Vec<_> = samples.windows(2).map(|pair| (pair[0] - pair[1]).abs()).collect();
    differences.sort_unstable();
    if differences.len() < MIN_DIFFERENCES {
        0
    } else {
        differences[(differences.len() - 1) / 2].saturating_mul(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a sample each second, on a node of 1000 and 1000.
    fn offers(idle: impl IntoIterator<Item = [i64; 2]>) -> Vec<[i64; 2]> {
        let mut stabilizer = Stabilizer::new(Duration::from_secs(60));
        let start = Instant::now();
        let offer = |(second, idle): (usize, [i64; 2])| {
            let mut terms = idle.map(|idle| Terms { idle, capacity: 1000, ..Terms::default() });
            stabilizer.update(&mut terms, start + Duration::from_secs(second as u64));
            terms.map(|terms| terms.offered)
        };
        idle.into_iter().enumerate().map(offer).collect()
    }

    #[test]
    fn the_offer_shrinks_at_once_and_grows_only_to_what_has_lasted() {
        let idle = [[500; 10].as_slice(), &[492, 300, 8, 0, 900, 800], &[900; 70]].concat();
        let offers: Vec<_> = offers(idle.into_iter().map(|idle| [idle, 0])).iter().map(|it| it[0]).collect();
        assert_eq!(offers[9..14], [500, 500, 300, 8, 0]);
        assert_eq!((&offers[14..74], &offers[74..]), (&[0; 60][..], &[800; 12][..]));
    }

    #[test]
    fn a_steady_noisy_load_changes_the_offer_at_most_twice_in_any_minute() {
        type Noise = fn(&mut fastrand::Rng, usize) -> f64;
        let noises: [Noise; 5] = [
            |rng, _| rng.f64() * 2.0 - 1.0,
            |rng, _| (0..12).map(|_| rng.f64() - 0.5).sum::<f64>() / 2.0,
            |_, second| (second as f64 / 7.0).sin(),
            |_, second| -f64::from(second % 40 == 0),
            |_, second| -f64::from(second % 67 == 0),
        ];
        for (seed, (kind, size)) in
            (0..5).flat_map(|kind| [5.0, 20.0, 50.0, 150.0].map(|size| (kind, size))).enumerate()
        {
            let rng = &mut fastrand::Rng::with_seed(seed as u64);
            let idle: Vec<_> =
                (0..1800).map(|at| [(); 2].map(|()| 600 + (noises[kind](rng, at) * size) as i64)).collect();
            let offers = offers(idle.clone());
            // In the first minute the stabilizer is still finding out how low the idle capacity goes.
            for minute in offers[60..].windows(61) {
                assert!(minute.windows(2).filter(|pair| pair[0] != pair[1]).count() <= 2, "{kind} {size}");
            }
            assert!(offers.iter().zip(&idle).all(|(offer, idle)| offer[0] <= idle[0] + 10));
            assert!(offers[1799][0] as f64 >= 590.0 - 3.0 * size, "{kind} {size}: {:?}", offers[1799]);
        }
    }
}
