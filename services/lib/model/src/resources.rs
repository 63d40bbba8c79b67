//! Lists of resources, and the names that Ullage knows.

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::{Name, Shared, shared::pooled};

/// CPU, in millicores.
pub const CPU: &str = "cpu";
/// Memory, in bytes.
pub const MEMORY: &str = "memory";
/// The number of pods. Every pod takes one.
pub const PODS: &str = "pods";
/// Reclaimed CPU, in millicores.
pub const RECLAIMED_MILLICPU: &str = "resource.katalyst.kubewharf.io/reclaimed_millicpu";
/// Reclaimed memory, in bytes.
pub const RECLAIMED_MEMORY: &str = "resource.katalyst.kubewharf.io/reclaimed_memory";
/// Koordinator's name for reclaimed CPU, in millicores.
pub const BATCH_CPU: &str = "kubernetes.io/batch-cpu";
/// Koordinator's name for reclaimed memory, in bytes.
pub const BATCH_MEMORY: &str = "kubernetes.io/batch-memory";
/// Each of Koordinator's resources, with the reclaimed resource that it is taken from.
pub const BATCH_RESOURCES: [(&str, &str); 2] =
    [(BATCH_CPU, RECLAIMED_MILLICPU), (BATCH_MEMORY, RECLAIMED_MEMORY)];

/// Whether `resource` is reclaimed capacity, which its owners may take back.
pub fn is_reclaimed(resource: &str) -> bool {
    matches!(resource, RECLAIMED_MILLICPU | RECLAIMED_MEMORY | BATCH_CPU | BATCH_MEMORY)
}

/// Whether `resource` is an extended one that is not reclaimed capacity, such as a GPU.
pub fn is_device(resource: &str) -> bool {
    resource.contains('/') && !is_reclaimed(resource)
}

/// Follows a DeviceClass's name, as in a ResourceQuota.
const DEVICE_CLASS: &str = ".deviceclass.resource.k8s.io/devices";

/// The resource that counts the devices of a DeviceClass, in thousandths.
pub fn device_class_resource(class: &str) -> Name {
    [class, DEVICE_CLASS].concat().into()
}

/// The DeviceClass that `resource` counts the devices of, if it does.
pub fn device_class_of(resource: &str) -> Option<&str> {
    resource.strip_suffix(DEVICE_CLASS)
}

/// Whether `resource` counts the devices of a DeviceClass.
pub fn is_device_class(resource: &str) -> bool {
    resource.ends_with(DEVICE_CLASS)
}

/// Whether the model's amounts of `resource` are thousandths.
pub fn is_in_thousandths(resource: &str) -> bool {
    resource == CPU || is_device_class(resource)
}

/// The resource that an amount is of. One on a node pool has the pool's selector after that, in braces.
pub(crate) fn without_pool(amount_name: &str) -> &str {
    amount_name.split_once('{').map_or(amount_name, |(resource, _)| resource)
}

/// Amounts by resource name: sorted, never negative, and cheap to clone.
///
/// A listed zero is kept, because a Node that lists a resource as zero overrides its report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources(Arc<[(Name, i64)]>);

pooled!([(Name, i64)]);

impl Resources {
    /// The amount of `resource`, if it is listed.
    pub fn get(&self, resource: &str) -> Option<i64> {
        self.0.binary_search_by(|(name, _)| name.as_str().cmp(resource)).ok().map(|index| self.0[index].1)
    }

    /// Each resource with its amount, by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, i64)> + Clone {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }

    /// An equal list, interned so that equal lists share their memory.
    #[must_use]
    pub fn shared(self) -> Self {
        Self(self.0.shared())
    }

    /// Whether nothing is listed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any reclaimed resource is listed with an amount above zero.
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

    /// What is left of these once `other` is taken. Resources with nothing left are not listed.
    pub fn minus(&self, other: &Self) -> Self {
        let left = self.iter().map(|(name, amount)| (name.clone(), amount - other.get(name).unwrap_or(0)));
        Self(left.filter(|&(_, amount)| amount > 0).collect())
    }

    /// The sum of `all` for each resource, saturating.
    pub fn total<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sums = BTreeMap::<&Name, i64>::new();
        for (name, amount) in all.into_iter().flat_map(Self::iter) {
            let sum = sums.entry(name).or_default();
            *sum = sum.saturating_add(amount);
        }
        Self(sums.into_iter().map(|(name, sum)| (name.clone(), sum)).collect())
    }

    /// The larger amount for each resource.
    pub fn max(&self, other: &Self) -> Self {
        self.merge(other, i64::max)
    }

    /// These resources, and those of `fallback` that they do not list.
    pub fn or(&self, fallback: &Self) -> Self {
        self.merge(fallback, |ours, _| ours)
    }

    /// An amount of `resource`, on a node pool or not, as it is written in a manifest: `1500m`, `4Gi`.
    pub fn quantity(resource: &str, amount: i64) -> String {
        let units: &[(i64, &str)] = match without_pool(resource) {
            resource if is_in_thousandths(resource) => &[(1000, ""), (1, "m")],
            _ if amount == 0 => &[],
            _ => &[(1 << 30, "Gi"), (1 << 20, "Mi")],
        };
        let (size, suffix) = units.iter().find(|(size, _)| amount % size == 0).unwrap_or(&(1, ""));
        format!("{}{suffix}", amount / size)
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

/// As quantities are written in a manifest: `cpu 1500m, memory 4Gi`.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, amount)) in self.iter().enumerate() {
            write!(f, "{}{name} {}", if index == 0 { "" } else { ", " }, Self::quantity(name, amount))?;
        }
        Ok(())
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
