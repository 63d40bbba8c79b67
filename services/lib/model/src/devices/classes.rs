//! The DeviceClasses, and how devices are counted by class.
//!
//! A node's allocatable has its devices of each class, and pods request and are charged some, like any other
//! resource. The counts never rule out a node that has the devices. They let rankings, reservations, queues and the
//! search for victims pass over most nodes without looking at a device.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{Capacity, ClaimSpec, Device, DeviceClass, DeviceRequest, Listed, WHOLE_DEVICE, slice::Shape};
use crate::{Name, Resources, resources::device_class_resource};

/// Followed by a class's name: the extended resource that every class serves.
pub const IMPLICIT_RESOURCE: &str = "deviceclass.resource.kubernetes.io/";

/// A [`Shape`] that outlives its device.
type ShapeKey = (Name, Vec<Capacity>, bool);

#[derive(Debug)]
struct Entry {
    class: Arc<DeviceClass>,
    /// How many usable devices have each shape.
    shapes: HashMap<ShapeKey, usize>,
    network_attached: usize,
}

#[derive(Debug, Default)]
pub(super) struct Classes {
    all: BTreeMap<Name, Entry>,
    /// By `extendedResourceName`: the class that serves it.
    serving: BTreeMap<Name, Name>,
    /// Grows whenever [`least_requests`](Self::least_requests) or [`serving`](Self::serving) may have changed.
    version: u64,
}

impl Classes {
    pub(super) fn get(&self, name: &str) -> Option<&Arc<DeviceClass>> {
        self.all.get(name).map(|entry| &entry.class)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Name, &Arc<DeviceClass>)> {
        self.all.iter().map(|(name, entry)| (name, &entry.class))
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn serving(&self, resource: &str) -> Option<&Name> {
        match resource.strip_prefix(IMPLICIT_RESOURCE) {
            Some(class) => self.all.get_key_value(class).map(|(name, _)| name),
            None => self.serving.get(resource),
        }
    }

    pub(super) fn has_network_attached(&self, class: &str) -> bool {
        self.all.get(class).is_some_and(|entry| entry.network_attached > 0)
    }

    /// `devices` are all that there are.
    pub(super) fn set<'a>(
        &mut self,
        name: Name,
        class: Option<Arc<DeviceClass>>,
        devices: impl Iterator<Item = &'a Listed>,
    ) {
        self.version += 1;
        self.all.remove(&name);
        if let Some(class) = class {
            let mut entry = Entry { class, shapes: HashMap::default(), network_attached: 0 };
            for listed in devices.filter(|it| it.is_usable()) {
                entry.count(&listed.device, 1);
            }
            self.all.insert(name, entry);
        }
        let mut oldest_first = Vec::from_iter(self.iter().filter(|(_, it)| !it.extended_resource.is_empty()));
        oldest_first.sort_by_key(|&(name, class)| (class.created, std::cmp::Reverse(name)));
        self.serving =
            oldest_first.into_iter().map(|(name, it)| (it.extended_resource.clone(), name.clone())).collect();
    }

    /// Adds (`sign` 1) or removes (`sign` -1) a usable device.
    pub(super) fn count(&mut self, device: &Device, sign: isize) {
        for entry in self.all.values_mut() {
            self.version += u64::from(entry.count(device, sign));
        }
    }

    /// The allocatable that these usable devices give a node: of their classes, and of the extended resources that those serve.
    pub(super) fn allocatable(&self, devices: &[&Device]) -> Resources {
        let mut amounts = Vec::new();
        for (name, class) in self.iter() {
            let matching = Vec::from_iter(devices.iter().filter(|device| class.matches(device)));
            let plain_requests = matching.iter().map(|device| {
                let consumed = device.shape().consumption(&Resources::default()).unwrap_or_default();
                WHOLE_DEVICE / device.thousandths(consumed.as_ref()).max(1)
            });
            let plain_requests = plain_requests.sum();
            amounts.push((device_class_resource(name), matching.len() as i64 * WHOLE_DEVICE));
            amounts.push((format!("{IMPLICIT_RESOURCE}{name}").into(), plain_requests));
            if self.serving.get(&class.extended_resource) == Some(name) {
                amounts.push((class.extended_resource.clone(), plain_requests));
            }
        }
        amounts.into_iter().filter(|&(_, amount)| amount > 0).collect()
    }

    /// No allocation for `spec` is charged less than this.
    pub(super) fn least_requests(&self, spec: &ClaimSpec) -> Resources {
        let of_request = |alternatives: &[DeviceRequest]| {
            let class = &alternatives.first()?.class;
            let amounts =
                alternatives.iter().map(|it| if it.class == *class { self.least_amount(it) } else { 0 });
            Some((device_class_resource(class), amounts.min().filter(|&it| it > 0)?))
        };
        spec.alternatives().filter_map(of_request).collect()
    }

    /// A request that no device can serve gets zero, so that the filter names the cause.
    fn least_amount(&self, request: &DeviceRequest) -> i64 {
        let shapes = self
            .all
            .get(&request.class)
            .filter(|_| !request.is_admin)
            .into_iter()
            .flat_map(|it| it.shapes.keys());
        let amounts = shapes.filter_map(|(driver, capacities, is_shareable)| {
            let shape = Shape { driver, capacities, is_shareable: *is_shareable };
            Some(shape.thousandths(shape.consumption(&request.capacity).ok()?.as_ref()))
        });
        amounts.min().unwrap_or(0) * i64::from(request.count.max(1))
    }
}

impl Entry {
    /// Says whether the class has gained or lost a shape.
    fn count(&mut self, device: &Device, sign: isize) -> bool {
        if !self.class.matches(device) {
            return false;
        }
        if device.node.is_empty() {
            self.network_attached = self.network_attached.saturating_add_signed(sign);
        }
        let key = (device.driver().into(), device.capacities.clone(), device.is_shareable);
        let before = self.shapes.remove(&key).unwrap_or(0);
        let after = before.saturating_add_signed(sign);
        if after > 0 {
            self.shapes.insert(key, after);
        }
        before == 0 || after == 0
    }
}
