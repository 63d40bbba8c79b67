//! Chooses a pod's devices on a node so as to strand the least, and scores the node by that.

use std::cell::RefCell;

use ullage_model::{
    Cluster, DeviceAllocator, FilterFailure, Name, NodeId, PodDevices, Resources,
    devices::WHOLE_DEVICE,
    resources::{CPU, MEMORY, device_class_of},
};

use super::mix::{Free, Mix};

/// Stranding this many thousandths of a device scores 0, and making as many usable scores 1.
const RANGE: f64 = 16.0 * WHOLE_DEVICE as f64;
/// A node whose devices are all free counts as stranding this many thousandths more than a full one.
const EMPTY_NODE: f64 = 1.0;

/// One pod's view of one node.
pub(super) struct Packing<'a> {
    mix: &'a Mix,
    requests: &'a Resources,
    id: NodeId,
    cluster: &'a Cluster,
    /// By class, made when first needed.
    free: RefCell<Vec<(Name, Free)>>,
}

impl<'a> Packing<'a> {
    pub(super) fn new(mix: &'a Mix, requests: &'a Resources, id: NodeId, cluster: &'a Cluster) -> Self {
        Self { mix, requests, id, cluster, free: RefCell::default() }
    }

    /// The pod's devices. Each share is taken of the device that leaves the most usable.
    pub(super) fn allocate(&self, allocator: &DeviceAllocator) -> Result<PodDevices, FilterFailure> {
        let known = RefCell::new(Vec::<((Name, i64, i64), i64)>::new());
        let cost = |class: &Name, free: i64, taken: i64| {
            let key = (class.clone(), free, taken);
            if let Some(&(_, cost)) = known.borrow().iter().find(|(other, _)| *other == key) {
                return cost;
            }
            let usable = self.mix.usable(class, &self.after(class, [(free, taken)]));
            // Of devices that leave as much, the fullest.
            let cost = (-usable * 1e3) as i64 * 2 * WHOLE_DEVICE + free;
            known.borrow_mut().push((key, cost));
            cost
        };
        // The order of the devices may decide whether the search ends within its limit.
        allocator
            .allocate(self.id, Some(&cost), self.cluster)
            .or_else(|_| allocator.allocate(self.id, None, self.cluster))
    }

    /// From 0 to 1. A node scores higher the less these devices strand, and then the fuller it is.
    pub(super) fn score(&self, given: &PodDevices) -> f64 {
        let devices = self.cluster.devices();
        let mut stranded = 0.0;
        for (class, charge) in given.charge.iter().filter_map(|(name, it)| Some((device_class_of(name)?, it)))
        {
            let results =
                given.claims.iter().flat_map(|it| &it.devices).filter(|it| it.class == class && !it.is_admin);
            let taken = results.filter_map(|result| {
                let device = devices.device(&result.device)?;
                Some((devices.free_of(device), device.thousandths(result.consumed.as_ref())))
            });
            let (before, after) = (self.before(class), self.after(class, taken));
            let free_part = after.devices.iter().sum::<i64>() as f64
                / (before.devices.len().max(8) as i64 * WHOLE_DEVICE) as f64;
            stranded += self.mix.usable(class, &before) - self.mix.usable(class, &after) - charge as f64
                + EMPTY_NODE * free_part;
        }
        (0.5 - stranded / (2.0 * RANGE)).clamp(0.0, 1.0)
    }

    fn before(&self, class: &str) -> Free {
        let mut all = self.free.borrow_mut();
        if let Some((_, free)) = all.iter().find(|(other, _)| other == class) {
            return free.clone();
        }
        let [cpu, memory] = [CPU, MEMORY].map(|name| self.cluster.column(name).free(self.id));
        let devices = self.cluster.node(self.id).map(|node| self.cluster.devices().free_on(node, class));
        all.push_mut((class.into(), Free { cpu, memory, devices: devices.unwrap_or_default() })).1.clone()
    }

    /// `taken` has, for each device, the thousandths that are free and those that the pod takes.
    fn after(&self, class: &str, taken: impl IntoIterator<Item = (i64, i64)>) -> Free {
        let mut free = self.before(class);
        free.cpu -= self.requests.get(CPU).unwrap_or(0);
        free.memory -= self.requests.get(MEMORY).unwrap_or(0);
        for (level, amount) in taken {
            if let Some(device) = free.devices.iter_mut().find(|it| **it == level) {
                *device = (level - amount).max(0);
            }
        }
        free
    }
}
