//! Kubernetes quantities as exact integers.

use std::str::FromStr;

use crate::resources::is_in_thousandths;

/// Longer than any quantity that the API server writes back.
const MAX_LEN: usize = 128;
const MAX_MILLIS: i128 = i64::MAX as i128 * 1000;

/// An amount that is not negative, rounded up to thousandths as Kubernetes' scheduler does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    millis: i128,
}

/// Why a text is not a usable quantity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    /// The text does not follow Kubernetes' grammar.
    #[error("is not a quantity such as 500m, 2 or 1Gi")]
    Malformed,
    /// The amount is below zero.
    #[error("is negative")]
    Negative,
    /// The amount does not fit in 63 bits.
    #[error("is too large (the limit is 2^63 - 1)")]
    TooLarge,
}

impl Quantity {
    /// The amount in thousandths.
    pub fn millis(self) -> i128 {
        self.millis
    }

    /// The model's amount for `resource`: thousandths for CPU and for a class's devices, else whole units, rounded up.
    pub fn amount_of(self, resource: &str) -> Result<i64, QuantityError> {
        let amount = if is_in_thousandths(resource) { self.millis } else { (self.millis + 999) / 1000 };
        i64::try_from(amount).map_err(|_| QuantityError::TooLarge)
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let number_len = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(number_len);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if text.len() > MAX_LEN || whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err(QuantityError::Malformed);
        }
        let (power_of_ten, power_of_1024) = scale(suffix).ok_or(QuantityError::Malformed)?;

        // Least significant first. Working on digits keeps a number of any length exact.
        let mut digits = Vec::with_capacity(number.len() + 4 * usize::from(power_of_1024));
        digits.extend(whole.bytes().chain(fraction.bytes()).rev().map(|b| b - b'0'));
        if digits.iter().all(|&digit| digit == 0) {
            return Ok(Self { millis: 0 });
        }
        if text.starts_with('-') {
            return Err(QuantityError::Negative);
        }
        for _ in 0..power_of_1024 {
            multiply_by_1024(&mut digits);
        }
        let exponent = i64::from(power_of_ten) + 3 - fraction.len() as i64;
        shift(&digits, exponent)
            .filter(|&millis| millis <= MAX_MILLIS)
            .map(|millis| Self { millis })
            .ok_or(QuantityError::TooLarge)
    }
}

/// The suffix as powers of 10 and of 1024.
fn scale(suffix: &str) -> Option<(i32, u8)> {
    Some(match suffix {
        "n" => (-9, 0),
        "u" => (-6, 0),
        "m" => (-3, 0),
        "" => (0, 0),
        "k" => (3, 0),
        "M" => (6, 0),
        "G" => (9, 0),
        "T" => (12, 0),
        "P" => (15, 0),
        "E" => (18, 0),
        "Ki" => (0, 1),
        "Mi" => (0, 2),
        "Gi" => (0, 3),
        "Ti" => (0, 4),
        "Pi" => (0, 5),
        "Ei" => (0, 6),
        _ => (suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 0),
    })
}

fn multiply_by_1024(digits: &mut Vec<u8>) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        carry += u32::from(*digit) * 1024;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
}

/// `digits` times 10 to the `exponent`, rounded up, or `None` on overflow.
fn shift(digits: &[u8], exponent: i64) -> Option<i128> {
    let (dropped, kept) = digits.split_at(usize::try_from(-exponent).unwrap_or(0).min(digits.len()));
    let value =
        kept.iter().rev().try_fold(0i128, |sum, &digit| sum.checked_mul(10)?.checked_add(digit.into()))?;
    let factor = 10i128.checked_pow(u32::try_from(exponent.max(0)).ok()?)?;
    value.checked_mul(factor)?.checked_add(dropped.iter().any(|&digit| digit != 0).into())
}

#[cfg(test)]
mod tests {
    use super::{QuantityError::*, *};

    fn amount(resource: &str, text: &str) -> Result<i64, QuantityError> {
        text.parse::<Quantity>()?.amount_of(resource)
    }

    #[test]
    fn every_spelling_is_exact() {
        for (resource, text, want) in [
            ("cpu", "1", 1000),
            ("cpu", "+1.5", 1500),
            ("cpu", ".1", 100),
            ("cpu", "2.", 2000),
            ("cpu", "250m", 250),
            ("cpu", "1n", 1),
            ("cpu", "1001u", 2),
            ("cpu", "1e-3", 1),
            ("cpu", "1e-2000000000", 1),
            ("cpu", "-0", 0),
            ("cpu", "0e999", 0),
            ("memory", "2k", 2000),
            ("memory", "1Gi", 1 << 30),
            ("memory", "1.5Gi", 3 << 29),
            ("memory", "0.1Ki", 103),
            ("memory", "12E3", 12_000),
            ("memory", "1e+3", 1000),
            ("memory", "1E", 1_000_000_000_000_000_000),
            ("memory", "7Ei", 7 << 60),
            ("memory", "100m", 1),
            ("memory", "9007199254740993", (1 << 53) + 1),
            ("memory", "9223372036854775807", i64::MAX),
            ("memory", "1.00000000000000000000000000000000000000000000000001", 2),
        ] {
            assert_eq!(amount(resource, text), Ok(want), "{text}");
        }
    }

    #[test]
    fn bad_quantities_say_what_is_wrong() {
        for text in [
            "",
            " 1",
            "1 ",
            "Gi",
            ".",
            "1..2",
            "1K",
            "1gi",
            "1e",
            "1e1.5",
            "NaN",
            "--1",
            "١",
            "1e99999999999",
        ] {
            assert_eq!(amount("memory", text), Err(Malformed), "{text}");
        }
        assert_eq!(amount("memory", &"0".repeat(MAX_LEN + 1)), Err(Malformed));
        assert_eq!(amount("cpu", "-1m"), Err(Negative));
        for text in ["8Ei", "1e999", "9223372036854775808", "1e2147483647"] {
            assert_eq!(amount("memory", text), Err(TooLarge), "{text}");
        }
        assert_eq!(amount("cpu", "1E"), Err(TooLarge));
    }
}
