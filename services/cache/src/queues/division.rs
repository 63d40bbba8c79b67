//! Divides one resource among sibling queues.
//!
//! A share is `max(reserved, min(demand, guaranteed + level × weight))`, at the highest level for which all fit.

use std::cmp::Reverse;

/// One queue's terms for one resource.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sibling {
    pub(super) demand: i64,
    pub(super) guaranteed: i64,
    pub(super) reserved: i64,
    /// The guarantee is larger than the cluster, and counts only after the others.
    pub(super) is_oversized: bool,
    pub(super) weight: f64,
    pub(super) tier: i32,
    /// As a fraction of the cluster.
    pub(super) past_use: f64,
    /// Breaks ties in rounding, so that the last unit is not taken from one queue to be given to its equal.
    pub(super) used: i64,
}

/// Each sibling's share of `total`. Remaining ties go to the first.
pub(super) fn divide(total: i64, siblings: &[Sibling]) -> Vec<i64> {
    let wanted = |it: &Sibling| it.demand.max(it.reserved);
    if siblings.iter().map(|it| i128::from(wanted(it))).sum::<i128>() <= total.into() {
        return siblings.iter().map(wanted).collect();
    }
    let mut shares = vec![0.0; siblings.len()];
    let left = |shares: &[f64]| (total as f64 - shares.iter().sum::<f64>()).max(0.0);
    for is_oversized in [false, true] {
        let promised = |it: &Sibling| {
            if it.is_oversized == is_oversized {
                it.demand.min(it.guaranteed).max(it.reserved) as f64
            } else {
                0.0
            }
        };
        let scale = (left(&shares) / siblings.iter().map(promised).sum::<f64>()).min(1.0);
        for (share, sibling) in shares.iter_mut().zip(siblings) {
            *share += promised(sibling) * scale;
        }
    }
    let mut tiers = Vec::from_iter(siblings.iter().map(|it| it.tier));
    tiers.sort_by_key(|&tier| Reverse(tier));
    tiers.dedup();
    for tier in tiers {
        // What a weight that past use has brought to zero leaves over is divided by the weights as they were written.
        for counts_past_use in [true, false] {
            let weights = weights(siblings, &shares, tier, counts_past_use);
            let left = left(&shares);
            raise(&mut shares, siblings, &weights, left);
        }
    }
    round(&shares, siblings, total)
}

/// The weights of the tier's siblings that want more, as fractions of their sum. Zero for any other.
fn weights(siblings: &[Sibling], shares: &[f64], tier: i32, counts_past_use: bool) -> Vec<f64> {
    let written = |(it, &share): (&Sibling, &f64)| {
        if it.tier == tier && it.demand as f64 > share { it.weight } else { 0.0 }
    };
    let written = Vec::from_iter(siblings.iter().zip(shares).map(written));
    let sum = written.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let adjusted = |(weight, it): (f64, &Sibling)| {
        if counts_past_use { (2.0 * weight / sum - it.past_use).max(0.0) } else { weight / sum }
    };
    written.into_iter().zip(siblings).map(adjusted).collect()
}

/// Adds up to `left` to `shares`, by `weights`.
fn raise(shares: &mut [f64], siblings: &[Sibling], weights: &[f64], left: f64) {
    // A reserved amount is a lower bound, and no addition: the level has to reach it before it adds anything.
    let added = |at: usize, level: f64| {
        let (it, share) = (&siblings[at], shares[at]);
        let base = if share > it.reserved as f64 { share } else { share.min(it.guaranteed as f64) };
        ((base + level * weights[at]).min(it.demand as f64) - share).max(0.0)
    };
    let wanting = Vec::from_iter((0..shares.len()).filter(|&at| weights[at] > 0.0));
    if left < 0.5 || wanting.is_empty() {
        return;
    }
    // Positive numbers are in the order of their bits, so this finds the level exactly whatever the weights' sizes.
    let (mut low, mut high) = (0, f64::MAX.to_bits());
    while high - low > 1 {
        let level = u64::midpoint(low, high);
        if wanting.iter().map(|&at| added(at, f64::from_bits(level))).sum::<f64>() <= left {
            low = level
        } else {
            high = level
        }
    }
    let additions = Vec::from_iter(wanting.iter().map(|&at| (at, added(at, f64::from_bits(low)))));
    for (at, more) in additions {
        shares[at] += more;
    }
}

/// By largest remainder.
fn round(shares: &[f64], siblings: &[Sibling], total: i64) -> Vec<i64> {
    // In millionths, so that errors of the arithmetic decide nothing.
    let exact = Vec::from_iter(shares.iter().map(|share| (share * 1e6).round() as i128));
    let mut rounded =
        Vec::from_iter(exact.iter().map(|exact| i64::try_from(exact / 1_000_000).unwrap_or(i64::MAX)));
    let sum = ((exact.iter().sum::<i128>() + 500_000) / 1_000_000).min(total.into());
    let spare = sum - rounded.iter().map(|&it| i128::from(it)).sum::<i128>();
    let mut order = Vec::from_iter((0..shares.len()).filter(|&at| exact[at] % 1_000_000 > 0));
    order.sort_by_key(|&at| (Reverse(exact[at] % 1_000_000), siblings[at].used <= rounded[at]));
    for at in order.into_iter().take(spare.try_into().unwrap_or(0)) {
        rounded[at] += 1;
    }
    rounded
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(guaranteed: i64, weight: f64, demand: i64) -> Sibling {
        Sibling { guaranteed, weight, demand, ..Sibling::default() }
    }

    fn example() -> [Sibling; 3] {
        [queue(30, 1.0, 100), queue(20, 1.0, 10), queue(10, 2.0, 100)]
    }

    #[test]
    fn what_guarantees_leave_goes_by_weight() {
        assert_eq!(divide(100, &example()), [47, 10, 43]);
        assert_eq!(divide(300, &example()), [100, 10, 100]);
    }

    #[test]
    fn a_reserved_amount_is_a_lower_bound_and_is_never_lent() {
        let [a, b, c] = example();
        assert_eq!(divide(100, &[a, Sibling { reserved: 20, ..b }, c]), [43, 20, 37]);
        let reserving = |reserved, weight, demand| Sibling { reserved, ..queue(0, weight, demand) };
        assert_eq!(divide(100, &[reserving(20, 1.0, 100), reserving(0, 1.0, 100)]), [50, 50]);
        assert_eq!(
            divide(100, &[reserving(30, 1.0, 100), reserving(10, 1.0, 10), reserving(10, 2.0, 100)]),
            [30, 10, 60]
        );
    }

    #[test]
    fn a_higher_tier_gets_all_that_it_wants_first() {
        let [a, b, c] = example();
        assert_eq!(divide(100, &[a, b, Sibling { tier: 1, ..c }]), [30, 10, 60]);
    }

    #[test]
    fn past_use_lowers_a_weight() {
        let [a, b, c] = example();
        assert_eq!(
            divide(100, &[Sibling { past_use: 0.6, ..a }, b, Sibling { past_use: 0.2, ..c }]),
            [33, 10, 57]
        );
        assert_eq!(
            divide(100, &[Sibling { past_use: 1.0, ..queue(0, 1.0, 100) }, queue(0, 1.0, 10)]),
            [90, 10]
        );
    }

    #[test]
    fn guarantees_past_the_total_shrink_in_proportion_and_an_oversized_one_comes_last() {
        assert_eq!(divide(24, &[queue(24, 1.0, 99), queue(8, 1.0, 99)]), [18, 6]);
        assert_eq!(
            divide(24, &[Sibling { is_oversized: true, ..queue(i64::MAX, 1.0, 99) }, queue(8, 1.0, 99)]),
            [16, 8]
        );
    }

    #[test]
    fn the_last_unit_stays_with_the_queue_that_has_it() {
        assert_eq!(divide(3, &[queue(0, 1.0, 2), Sibling { used: 2, ..queue(0, 1.0, 2) }]), [1, 2]);
        assert_eq!(divide(3, &[queue(0, 1.0, 2); 2]), [2, 1]);
    }

    #[test]
    fn shares_stay_within_the_total_and_the_demand_and_leave_nothing_that_is_wanted() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let scale = [1, 1 << 30][rng.usize(..2)];
            let siblings = Vec::from_iter((0..rng.usize(1..7)).map(|_| Sibling {
                reserved: rng.i64(-20..10).max(0) * scale,
                tier: rng.i32(0..2),
                past_use: rng.f64(),
                ..queue(
                    rng.i64(0..30) * scale,
                    [1e-40, 1.0, 3.0, 65535.0][rng.usize(..4)],
                    rng.i64(0..60) * scale,
                )
            }));
            let total = rng.i64(0..150) * scale;
            let shares = divide(total, &siblings);
            let wanted = Vec::from_iter(siblings.iter().map(|it| it.demand.max(it.reserved)));
            assert_eq!(shares.iter().sum::<i64>(), total.min(wanted.iter().sum()), "{total} {siblings:?}");
            assert!(shares.iter().zip(&wanted).all(|(share, most)| share <= most), "{total} {siblings:?}");
        }
    }
}
