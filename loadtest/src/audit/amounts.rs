//! Exact arithmetic on the resources that the audit checks.

use std::{array, collections::BTreeMap};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::workload::GPU;

pub(super) const RESOURCES: [&str; 6] = [
    GPU,
    "cpu",
    "memory",
    "pods",
    "resource.katalyst.kubewharf.io/reclaimed_millicpu",
    "resource.katalyst.kubewharf.io/reclaimed_memory",
];

/// Thousandths of a unit of each of [`RESOURCES`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Amounts([u128; RESOURCES.len()]);

impl Amounts {
    pub(super) const ONE_POD: Self = Self([0, 0, 0, 1000, 0, 0]);

    /// A resource that is not listed is zero.
    pub(super) fn parse(list: Option<&BTreeMap<String, Quantity>>) -> Result<Self, String> {
        let mut amounts = Self::default();
        for (amount, name) in amounts.0.iter_mut().zip(RESOURCES) {
            if let Some(Quantity(text)) = list.and_then(|list| list.get(name)) {
                *amount = thousandths(text).ok_or_else(|| format!("its {name} is {text:?}"))?;
            }
        }
        Ok(amounts)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self(array::from_fn(|index| self.0[index].saturating_add(other.0[index])))
    }

    /// The indices of the resources in which this exceeds `limit`.
    pub(super) fn beyond(self, limit: Self) -> impl Iterator<Item = usize> {
        (0..RESOURCES.len()).filter(move |&index| self.0[index] > limit.0[index])
    }

    /// For display only, as it may round.
    pub(super) fn units(self, index: usize) -> f64 {
        self.0[index] as f64 / 1000.0
    }

    pub(super) fn gpus(self) -> u64 {
        let [gpus, ..] = self.0;
        u64::try_from(gpus / 1000).unwrap_or(u64::MAX)
    }
}

/// Reads a quantity in the form that the API server returns: a whole number and a suffix.
pub(super) fn thousandths(quantity: &str) -> Option<u128> {
    let (digits, suffix) = quantity.split_at(quantity.bytes().take_while(u8::is_ascii_digit).count());
    let power =
        |suffixes: [&str; 6]| (1..).zip(suffixes).find_map(|(power, each)| (each == suffix).then_some(power));
    let scale = match suffix {
        "m" => 1,
        "" => 1000,
        _ if suffix.ends_with('i') => 1000 * 1024_u128.pow(power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])?),
        _ => 1000 * 1000_u128.pow(power(["k", "M", "G", "T", "P", "E"])?),
    };
    digits.parse::<u128>().ok()?.checked_mul(scale)
}
