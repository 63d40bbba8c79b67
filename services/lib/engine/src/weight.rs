//! The weight of one part of a node's score.

use serde::Deserialize;

/// The points for a part that scores 1 and weighs 1.
const POINTS: f64 = 1e6;

/// How much one part of a score counts, from 0 to 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight(pub(crate) u8);

impl<'de> Deserialize<'de> for Weight {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Text that is no number gets the same message as a number out of range.
        Self::try_from(f64::deserialize(deserializer).unwrap_or(f64::NAN)).map_err(serde::de::Error::custom)
    }
}

impl TryFrom<f64> for Weight {
    type Error = &'static str;

    fn try_from(weight: f64) -> Result<Self, Self::Error> {
        let is_valid = (0.0..=100.0).contains(&weight) && weight.fract() == 0.0;
        is_valid.then_some(Self(weight as u8)).ok_or("expected a whole number from 0 to 100")
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1)
    }
}

impl Weight {
    #[inline]
    pub(crate) fn points(self, score: f64) -> u32 {
        // Adding 2^52 leaves the rounded number in the low bits. A cast must check its range, and is not vectorized.
        let points = f64::from(self.0) * POINTS * score;
        (if points > 0.0 { points } else { 0.0 } + (1_u64 << 52) as f64).to_bits() as u32
    }
}
