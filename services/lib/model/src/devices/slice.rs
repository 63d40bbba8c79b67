//! ResourceSlices and their devices. Capacities and counters are in thousandths.

use std::sync::Arc;

use super::{WHOLE_DEVICE, selector::Results};
use crate::{Name, Node, NodeSelector, Resources, Taint};

/// A ResourceSlice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// `DRIVER/POOL`.
    pub pool: Name,
    /// Only the slices of a pool's highest generation count.
    pub generation: i64,
    /// How many slices that generation has.
    pub slice_count: i64,
    /// The devices, in the order in which they are tried.
    pub devices: Vec<Arc<Device>>,
    /// The counter sets that the slice defines for its pool.
    pub counter_sets: Vec<CounterSet>,
}

/// One device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// `DRIVER/POOL/NAME`.
    pub id: Name,
    /// The node that the device is in. Empty for a network-attached device.
    pub node: Name,
    /// The nodes that reach a network-attached device. `None` is all nodes.
    pub node_selector: Option<NodeSelector>,
    /// The attributes, under the names that the slice has.
    pub attributes: Vec<Attribute>,
    /// The capacities, by name.
    pub capacities: Vec<Capacity>,
    /// `allowMultipleAllocations`.
    pub is_shareable: bool,
    /// What the device takes of its pool's counters while it is allocated.
    pub consumes: Vec<CounterSet>,
    /// Its `NoSchedule` and `NoExecute` taints, with those of DeviceTaintRules.
    pub taints: Vec<Taint>,
    /// An allocation of the device is for one node only.
    pub binds_to_node: bool,
    /// The conditions that must be true before a pod is bound.
    pub binding_conditions: Vec<Name>,
    /// The conditions that end an allocation.
    pub binding_failure_conditions: Vec<Name>,
    /// A field of the device or its slice that Ullage does not implement, so that it is never allocated.
    pub unsupported: Name,
    pub(super) results: Results,
}

/// A device's attribute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attribute {
    /// A name without a domain has the driver's.
    pub name: Name,
    /// One value, unless it is a list.
    pub values: Vec<Scalar>,
    /// The attribute is a list.
    pub is_list: bool,
}

/// One value of an attribute.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Scalar {
    Bool(bool),
    Int(i64),
    String(Name),
    Version(Name),
}

/// A device's capacity, with its `requestPolicy`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Capacity {
    /// A name without a domain has the driver's.
    pub name: Name,
    /// How much the device has.
    pub value: i64,
    /// What a share takes if it does not ask. `None` is all.
    pub default: Option<i64>,
    /// `validValues`, in ascending order.
    pub valid_values: Vec<i64>,
    /// `validRange.min`.
    pub min: i64,
    /// `validRange.max`.
    pub max: Option<i64>,
    /// `validRange.step`. Zero if there is none.
    pub step: i64,
}

/// Some counters of one set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CounterSet {
    /// The set's name in its pool.
    pub name: Name,
    /// The amounts.
    pub counters: Resources,
}

impl Device {
    /// The driver's name.
    pub fn driver(&self) -> &str {
        split_id(&self.id)[0]
    }

    /// Whether pods on `node` can use the device.
    pub fn reaches(&self, node: &Node) -> bool {
        match &self.node_selector {
            _ if !self.node.is_empty() => self.node == node.name,
            selector => selector.as_ref().is_none_or(|it| it.matches(node)),
        }
    }

    /// The values of the attribute with this name.
    pub(super) fn attribute(&self, name: &str) -> Option<&[Scalar]> {
        let driver = self.driver();
        self.attributes.iter().find(|it| is_same_name(driver, &it.name, name)).map(|it| &*it.values)
    }

    pub(super) fn shape(&self) -> Shape<'_> {
        Shape { driver: self.driver(), capacities: &self.capacities, is_shareable: self.is_shareable }
    }

    /// The thousandths of the device that a share counts as, or 1000 for `None`.
    pub fn thousandths(&self, consumed: Option<&Resources>) -> i64 {
        self.shape().thousandths(consumed)
    }
}

/// The driver, pool and name in a device's id. Only a pool's name can have slashes.
pub fn split_id(id: &str) -> [&str; 3] {
    let (driver, rest) = id.split_once('/').unwrap_or((id, ""));
    let (pool, name) = rest.rsplit_once('/').unwrap_or((rest, ""));
    [driver, pool, name]
}

/// All of a device that decides how much of it a request takes.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub(super) driver: &'a str,
    pub(super) capacities: &'a [Capacity],
    pub(super) is_shareable: bool,
}

impl Shape<'_> {
    /// What a request for `asked` takes of each capacity, or `None` for the whole device. Fails with the name of a
    /// capacity of which the device can never give that much.
    pub(super) fn consumption(self, asked: &Resources) -> Result<Option<Resources>, Name> {
        for (name, amount) in asked.iter() {
            if self.capacity(name).is_none_or(|it| it.value < amount) {
                return Err(name.clone());
            }
        }
        if !self.is_shareable {
            return Ok(None);
        }
        let consumed = self.capacities.iter().map(|capacity| {
            let amount = match self.amount_in(asked, capacity) {
                Some(amount) => capacity.rounded_up(amount),
                None => Some(capacity.default.unwrap_or(capacity.value)),
            };
            let amount = amount.filter(|&it| it <= capacity.value).ok_or_else(|| capacity.name.clone())?;
            Ok((capacity.name.clone(), amount))
        });
        consumed.collect::<Result<_, _>>().map(Some)
    }

    pub(super) fn amount_in(self, amounts: &Resources, capacity: &Capacity) -> Option<i64> {
        amounts.iter().find(|(name, _)| is_same_name(self.driver, name, &capacity.name)).map(|it| it.1)
    }

    /// A share counts by one capacity and is rounded down, so that a device's shares never add up to more than 1000.
    pub(super) fn thousandths(self, consumed: Option<&Resources>) -> i64 {
        let Some(consumed) = consumed else { return WHOLE_DEVICE };
        // Other shares would take all of such a capacity too, unless they asked for none of it.
        let is_taken =
            |it: &Capacity| it.default.is_none() && self.amount_in(consumed, it) == Some(it.value.max(1));
        if self.capacities.iter().any(is_taken) {
            return WHOLE_DEVICE;
        }
        let Some(capacity) = self.capacity("memory").or(self.capacities.first()) else { return 0 };
        let amount = i128::from(self.amount_in(consumed, capacity).unwrap_or(0).min(capacity.value));
        (amount * i128::from(WHOLE_DEVICE) / i128::from(capacity.value.max(1))) as i64
    }

    fn capacity(&self, name: &str) -> Option<&Capacity> {
        self.capacities.iter().find(|it| is_same_name(self.driver, &it.name, name))
    }
}

impl Capacity {
    /// The least amount that the policy allows and that covers `asked`.
    fn rounded_up(&self, asked: i64) -> Option<i64> {
        if !self.valid_values.is_empty() {
            return self.valid_values.iter().copied().find(|&it| it >= asked);
        }
        let (above_min, step) =
            (asked.saturating_sub(self.min).max(0).unsigned_abs(), self.step.max(1).unsigned_abs());
        let amount = self.min.checked_add_unsigned(above_min.checked_next_multiple_of(step)?)?;
        self.max.is_none_or(|max| amount <= max).then_some(amount)
    }
}

fn is_same_name(driver: &str, a: &str, b: &str) -> bool {
    let is_qualified = |long: &str, short: &str| long.split_once('/') == Some((driver, short));
    a == b || is_qualified(a, b) || is_qualified(b, a)
}
