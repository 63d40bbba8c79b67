//! Lists of resources, and the names that Ullage knows.

use std::sync::Arc;

use crate::Name;

/// CPU, in millicores.
pub const CPU: &str = "cpu";
/// Memory, in bytes.
pub const MEMORY: &str = "memory";
/// The number of pods. Every pod takes one.
pub const PODS: &str = "pods";
/// Idle CPU on offer, in millicores.
pub const RECLAIMED_MILLICPU: &str = "resource.katalyst.kubewharf.io/reclaimed_millicpu";
/// Idle memory on offer, in bytes.
pub const RECLAIMED_MEMORY: &str = "resource.katalyst.kubewharf.io/reclaimed_memory";

/// Whether `resource` is idle capacity, which may be taken back.
pub fn is_reclaimed(resource: &str) -> bool {
    resource == RECLAIMED_MILLICPU || resource == RECLAIMED_MEMORY
}

/// Amounts by resource name: sorted, never negative, and cheap to clone.
///
/// A listed zero is kept, because a Node that lists a resource as zero overrides its report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources(Arc<[(Name, i64)]>);

impl Resources {
    /// The amount of `resource`, if it is listed.
    pub fn get(&self, resource: &str) -> Option<i64> {
        self.0.binary_search_by(|(name, _)| name.as_str().cmp(resource)).ok().map(|index| self.0[index].1)
    }

    /// Each resource with its amount, by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, i64)> {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }

    /// Whether this asks for, or offers, any reclaimed resource.
    pub fn any_reclaimed(&self) -> bool {
        self.iter().any(|(name, amount)| amount > 0 && is_reclaimed(name))
    }

    /// The resources for which `keep` holds.
    pub fn filter(&self, keep: impl Fn(&str, i64) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, amount)| keep(name, *amount)).cloned().collect())
    }

    /// The sum for each resource, saturating.
    pub fn plus(&self, other: &Self) -> Self {
        self.merge(other, i64::saturating_add)
    }

    /// The larger amount for each resource.
    pub fn max(&self, other: &Self) -> Self {
        self.merge(other, i64::max)
    }

    /// These resources, and those of `fallback` that they do not list.
    pub fn or(&self, fallback: &Self) -> Self {
        self.merge(fallback, |ours, _| ours)
    }

    fn merge(&self, other: &Self, combine: fn(i64, i64) -> i64) -> Self {
        match (self.0.is_empty(), other.0.is_empty()) {
            (_, true) => self.clone(),
            (true, _) => other.clone(),
            _ => Self::combining(self.0.iter().chain(other.0.iter()).cloned().collect(), combine),
        }
    }

    fn combining(mut entries: Vec<(Name, i64)>, combine: fn(i64, i64) -> i64) -> Self {
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|later, earlier| {
            let same = later.0 == earlier.0;
            if same {
                earlier.1 = combine(earlier.1, later.1);
            }
            same
        });
        Self(entries.into())
    }
}

/// Repeated names add up, and a negative amount counts as zero.
impl<N: Into<Name>> FromIterator<(N, i64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (N, i64)>>(entries: I) -> Self {
        let entries = entries.into_iter().map(|(name, amount)| (name.into(), amount.max(0))).collect();
        Self::combining(entries, i64::saturating_add)
    }
}

impl<const N: usize> From<[(&str, i64); N]> for Resources {
    fn from(entries: [(&str, i64); N]) -> Self {
        entries.into_iter().collect()
    }
}
