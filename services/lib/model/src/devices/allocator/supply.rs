//! What is left of one node's devices and of their pools' counters, as a search takes them and gives them back.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::{
    Name, Node, Resources,
    devices::{Device, Devices, Listed},
};

/// An amount for each of a device's capacities, in their order.
pub(super) type Amounts = SmallVec<[i64; 2]>;

/// An index into [`Supply::devices`].
pub(super) type Slot = usize;

pub(super) struct Supply<'a> {
    pub(super) devices: Vec<Offered<'a>>,
    /// What is left of each counter that some device takes.
    counters: Vec<i64>,
}

/// One device, and how much of it is held.
pub(super) struct Offered<'a> {
    pub(super) listed: &'a Listed,
    /// How many results hold all of the device, and how many a share.
    wholes: usize,
    shares: usize,
    free: Amounts,
    /// Indices into [`Supply::counters`], with the amounts that the device takes.
    counters: Vec<(usize, i64)>,
}

impl Offered<'_> {
    pub(super) fn device(&self) -> &Device {
        &self.listed.device
    }

    /// Equal for devices that any request takes or leaves alike. `None` for one that takes counters.
    pub(super) fn state(&self) -> Option<(usize, usize, Amounts)> {
        self.counters.is_empty().then(|| (self.wholes, self.shares, self.free.clone()))
    }

    pub(super) fn amounts(&self, consumed: &Resources) -> Amounts {
        let device = self.device();
        device.capacities.iter().map(|it| device.shape().amount_in(consumed, it).unwrap_or(0)).collect()
    }

    /// How many times the device could be given, whole or as this share, but for counters.
    pub(super) fn times(&self, share: Option<&Amounts>) -> usize {
        match share {
            _ if self.wholes > 0 => 0,
            None => usize::from(self.shares == 0),
            Some(share) => {
                let each = self.free.iter().zip(share).filter(|(_, amount)| **amount > 0);
                each.map(|(free, amount)| (free.max(&0) / amount) as usize).min().unwrap_or(usize::MAX)
            }
        }
    }

    fn is_allocated(&self) -> bool {
        self.wholes + self.shares > 0
    }

    fn add(&mut self, share: Option<&Amounts>, sign: isize) {
        let count = if share.is_some() { &mut self.shares } else { &mut self.wholes };
        *count = count.saturating_add_signed(sign);
        for (free, amount) in self.free.iter_mut().zip(share.into_iter().flatten()) {
            *free = free.saturating_sub(sign as i64 * amount);
        }
    }
}

impl<'a> Supply<'a> {
    pub(super) fn on(node: &'a Node, devices: &'a Devices) -> Self {
        let mut supply = Self { devices: Vec::new(), counters: Vec::new() };
        let (mut indices, mut indexed_pool) = (HashMap::default(), None);
        for listed in devices.on(node) {
            let free = listed.device.capacities.iter().map(|it| it.value).collect();
            let mut offered = Offered { listed, wholes: 0, shares: 0, free, counters: Vec::new() };
            for holder in devices.holders(&listed.device.id) {
                offered.add(holder.result().consumed.as_ref().map(|it| offered.amounts(it)).as_ref(), 1);
            }
            if !listed.device.consumes.is_empty() {
                if indexed_pool.replace(&listed.pool.key) != Some(&listed.pool.key) {
                    supply.add_counters(listed, devices, &mut indices);
                }
                let taken = counters_of(&listed.device);
                offered.counters = taken
                    .filter_map(|(key, amount)| Some((*indices.get(&(&listed.pool.key, key))?, amount)))
                    .collect();
            }
            supply.devices.push(offered);
        }
        supply
    }

    /// Adds the counters of the device's pool, less what its allocated devices take on any node.
    fn add_counters(
        &mut self,
        listed: &'a Listed,
        devices: &Devices,
        indices: &mut HashMap<(&'a Name, Counter<'a>), usize>,
    ) {
        let (pool, first) = (&listed.pool, self.counters.len());
        for set in &pool.counter_sets {
            for (name, amount) in set.counters.iter() {
                indices.entry((&pool.key, (&set.name, name))).or_insert_with(|| {
                    self.counters.push(amount);
                    self.counters.len() - 1
                });
            }
        }
        let allocated = pool.devices.iter().filter(|it| !devices.holders(&it.id).is_empty());
        for (key, amount) in allocated.flat_map(|device| counters_of(device)) {
            if let Some(&index) = indices.get(&(&pool.key, key)).filter(|&&index| index >= first) {
                self.counters[index] = self.counters[index].saturating_sub(amount);
            }
        }
    }

    /// Whether the device is charged already, as a shared one is once, or its counters have enough left.
    pub(super) fn has_counters_for(&self, slot: Slot) -> bool {
        let offered = &self.devices[slot];
        offered.is_allocated()
            || offered.counters.iter().all(|&(index, amount)| amount <= self.counters[index])
    }

    /// Takes (`sign` 1) or gives back (`sign` -1) a device, or a share of it.
    pub(super) fn take(&mut self, slot: Slot, share: Option<&Amounts>, sign: isize) {
        let offered = &mut self.devices[slot];
        let was_allocated = offered.is_allocated();
        offered.add(share, sign);
        if offered.is_allocated() != was_allocated {
            for &(index, amount) in &offered.counters {
                self.counters[index] -= sign as i64 * amount;
            }
        }
    }
}

/// The names of a set and of a counter in it.
type Counter<'a> = (&'a Name, &'a Name);

fn counters_of(device: &Device) -> impl Iterator<Item = (Counter<'_>, i64)> {
    device
        .consumes
        .iter()
        .flat_map(|set| set.counters.iter().map(|(name, amount)| ((&set.name, name), amount)))
}
