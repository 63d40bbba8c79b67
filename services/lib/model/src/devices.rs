//! Dynamic Resource Allocation: the devices that drivers publish, the claims that hold them, and the search that gives
//! a pod some.

mod allocator;
mod claim;
mod classes;
mod holders;
mod pod_claims;
mod pools;
mod selector;
mod slice;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

pub(crate) use self::allocator::{MAX_RESULTS, Wanted, allocate};
pub use self::{
    allocator::{DeviceCost, Proposal},
    claim::{
        AllocatedClaim, AllocatedDevice, ClaimSpec, DEPARTED_USERS, DeviceClass, DeviceConstraint,
        DeviceRequest,
    },
    classes::IMPLICIT_RESOURCE,
    holders::Holder,
    pod_claims::{ClaimAllocation, PodClaims},
    pools::Listed,
    selector::DeviceSelector,
    slice::{Attribute, Capacity, CounterSet, Device, Scalar, Slice, split_id},
};
use self::{classes::Classes, holders::Holders, pools::Pools};
use crate::{
    Name, Node, NodeSelector, NodeSelectorTerm, PodInfo, Requirement, Resources,
    resources::device_class_resource,
};

/// Devices are counted in thousandths, so that shares count too.
pub const WHOLE_DEVICE: i64 = 1000;

/// An amount of a capacity or a counter, as it is written in a manifest.
pub fn thousandths_as_quantity(amount: i64) -> String {
    if amount % 1000 == 0 { Resources::quantity("", amount / 1000) } else { format!("{amount}m") }
}

/// Builds a value of a type that can gain fields, from its default and the fields that are given.
#[macro_export]
macro_rules! with_fields {
    ($kind:ty { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut built = <$kind>::default();
        $(built.$field = $crate::with_fields!(@value $field $($value)?);)*
        built
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}

/// Creates, replaces or removes one object of [`Devices`]. It is no [`Change`](crate::Change), because that type is released
/// and cannot grow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChange {
    /// A ResourceSlice by name.
    Slice(Name, Option<Arc<Slice>>),
    /// A DeviceClass by name.
    Class(Name, Option<Arc<DeviceClass>>),
    /// The spec that some ResourceClaims have, by its [id](ClaimSpec::id).
    Spec(u64, Option<Arc<ClaimSpec>>),
    /// A ResourceClaim by `NAMESPACE/NAME`, or `None` if it is not allocated.
    Claim(Name, Option<Arc<AllocatedClaim>>),
}

/// The nodes whose devices a change is about.
#[derive(Debug, Default)]
pub(crate) struct Reach {
    pub(crate) nodes: BTreeSet<Name>,
    /// A class or a network-attached device has changed.
    pub(crate) is_everywhere: bool,
}

/// A cluster's devices, classes and allocated claims.
#[derive(Debug, Default)]
pub struct Devices {
    pools: Pools,
    classes: Classes,
    specs: HashMap<u64, Arc<ClaimSpec>>,
    holders: Holders,
    network_version: u64,
}

/// Reading.
impl Devices {
    /// Whether no driver has published a slice.
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    /// The devices that pods on `node` could use, its own first.
    pub fn on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Listed> {
        self.pools.on(node)
    }

    /// The device with this [id](Device::id), in its pool's highest generation.
    pub fn device(&self, id: &str) -> Option<&Device> {
        self.pools.device(id).map(Listed::device)
    }

    /// The claims that hold the device with this id.
    pub fn holders(&self, id: &str) -> &[Holder] {
        self.holders.of(id)
    }

    /// The DeviceClass with this name.
    pub fn class(&self, name: &str) -> Option<&Arc<DeviceClass>> {
        self.classes.get(name)
    }

    /// Every DeviceClass, by name.
    pub fn classes(&self) -> impl Iterator<Item = (&Name, &Arc<DeviceClass>)> {
        self.classes.iter()
    }

    /// The name of the class that serves an extended resource on the nodes that have none of their own.
    pub fn class_serving(&self, resource: &str) -> Option<&Name> {
        self.classes.serving(resource)
    }

    /// The spec with this [id](ClaimSpec::id).
    pub fn spec(&self, id: u64) -> Option<&Arc<ClaimSpec>> {
        self.specs.get(&id)
    }

    /// The claim `NAMESPACE/NAME`, if it is allocated.
    pub fn claim(&self, key: &str) -> Option<&Arc<AllocatedClaim>> {
        self.holders.allocated(key)
    }

    /// The allocated claims that have this UID among their users, in no order.
    pub fn claims_of(&self, uid: &str) -> impl Iterator<Item = (&Name, &Arc<AllocatedClaim>)> + use<'_> {
        self.holders.allocated_for(uid)
    }

    /// The least that a claim with this spec is charged, by [class](device_class_resource).
    pub fn least_requests(&self, spec: &ClaimSpec) -> Resources {
        self.classes.least_requests(spec)
    }

    /// It changes whenever [`least_requests`](Self::least_requests) or [`class_serving`](Self::class_serving) may.
    pub fn class_version(&self) -> u64 {
        self.classes.version()
    }

    /// It changes with the holders of network-attached devices, which the cluster's journal of nodes leaves out.
    pub fn network_version(&self) -> u64 {
        self.network_version
    }

    /// Whether some devices of the class are network-attached.
    pub fn has_network_attached(&self, class: &str) -> bool {
        self.classes.has_network_attached(class)
    }

    /// What these results count as, by [class](device_class_resource). Like a node's allocatable, that leaves out devices
    /// which are no longer published or in the class.
    pub fn charge<'a>(&self, results: impl IntoIterator<Item = &'a AllocatedDevice>) -> Resources {
        let charge = |result: &AllocatedDevice| {
            let listed = self.pools.device(&result.device).filter(|it| it.is_usable() && !result.is_admin)?;
            let amount = listed.device.thousandths(result.consumed.as_ref());
            let is_counted = amount > 0 && self.class(&result.class)?.matches(&listed.device);
            is_counted.then(|| (device_class_resource(&result.class), amount))
        };
        results.into_iter().filter_map(charge).collect()
    }

    /// The thousandths that are free of each usable device of the class on `node`.
    pub fn free_on(&self, node: &Node, class: &str) -> Vec<i64> {
        let Some(class) = self.class(class) else { return Vec::new() };
        let devices = self.on(node).filter(|it| it.is_usable() && class.matches(&it.device));
        devices.map(|it| self.free_of(&it.device)).collect()
    }

    /// The thousandths of the device that no claim holds.
    pub fn free_of(&self, device: &Device) -> i64 {
        let held =
            self.holders(&device.id).iter().map(|it| device.thousandths(it.result().consumed.as_ref()));
        (WHOLE_DEVICE - held.sum::<i64>()).max(0)
    }

    /// A device of the claim `NAMESPACE/NAME` of which allocated claims together hold more than there is. Nothing in
    /// Kubernetes keeps two schedulers from doing that.
    pub fn overallocated_by(&self, key: &str) -> Option<&Name> {
        let own = self.claim(key)?.devices.iter().filter(|it| !it.is_admin);
        own.map(|it| &it.device).find(|id| {
            let allocated = self.holders(id).iter().filter(|it| self.claim(it.claim()).is_some());
            let shares = Vec::from_iter(allocated.map(|it| it.result().consumed.as_ref()));
            let total = Resources::total(shares.iter().copied().flatten());
            let is_exceeded = |device: &Device| {
                device.capacities.iter().any(|it| device.shape().amount_in(&total, it) > Some(it.value))
            };
            shares.len() > 1 && (shares.contains(&None) || self.device(id).is_some_and(is_exceeded))
        })
    }

    /// The nodes that can use `results`, which were allocated for a pod on `node`. `None` is all nodes.
    pub fn node_selector(&self, results: &[AllocatedDevice], node: &Name) -> Option<NodeSelector> {
        let mut joined = NodeSelectorTerm::default();
        for result in results {
            let Some(device) =
                self.device(&result.device).filter(|it| it.node.is_empty() && !it.binds_to_node)
            else {
                let fields = vec![Requirement::one_of("metadata.name", [node.clone()])];
                return Some(NodeSelector { terms: vec![NodeSelectorTerm { labels: Vec::new(), fields }] });
            };
            for term in device.node_selector.iter().flat_map(|it| &it.terms) {
                for (all, more) in [(&mut joined.labels, &term.labels), (&mut joined.fields, &term.fields)] {
                    all.extend(Vec::from_iter(more.iter().filter(|it| !all.contains(it)).cloned()));
                }
            }
        }
        (joined != NodeSelectorTerm::default()).then(|| NodeSelector { terms: vec![joined] })
    }

    /// The changes that build this state from nothing.
    pub fn snapshot(&self) -> Vec<DeviceChange> {
        let classes = self.classes().map(|(name, it)| DeviceChange::Class(name.clone(), Some(it.clone())));
        let slices =
            self.pools.slices().map(|(name, it)| DeviceChange::Slice(name.clone(), Some(it.clone())));
        let specs = self.specs.iter().map(|(&id, it)| DeviceChange::Spec(id, Some(it.clone())));
        let claims =
            self.holders.all_allocated().map(|(key, it)| DeviceChange::Claim(key.clone(), Some(it.clone())));
        classes.chain(slices).chain(specs).chain(claims).collect()
    }

    /// The allocation that a further user of the claim would get, in a dry run too.
    pub(crate) fn current(&self, key: &str) -> Option<&Arc<AllocatedClaim>> {
        self.holders.current(key)
    }

    /// What the devices add to the allocatable of `node`.
    pub(crate) fn allocatable(&self, node: &Node) -> Resources {
        self.classes
            .allocatable(&Vec::from_iter(self.on(node).filter(|it| it.is_usable()).map(Listed::device)))
    }
}

/// Changes, which only the cluster makes.
impl Devices {
    /// Returns the nodes whose allocatable may have changed, or `None` if the change made no difference.
    pub(crate) fn apply(&mut self, change: DeviceChange) -> Option<Reach> {
        let mut reach = Reach::default();
        match change {
            DeviceChange::Slice(name, slice) if self.pools.slice(&name) != slice.as_ref() => {
                for [old, new] in self.pools.set_slice(&name, slice) {
                    // The new devices first, so that no shape is lost in between.
                    for (pool, sign) in [(new, 1), (old, -1)] {
                        for device in pool
                            .devices
                            .iter()
                            .filter(|it| pool.problem.is_none() && it.unsupported.is_empty())
                        {
                            self.classes.count(device, sign);
                        }
                        reach.nodes.extend(pool.nodes().into_iter().cloned());
                    }
                }
                reach.is_everywhere = reach.nodes.remove("");
            }
            DeviceChange::Class(name, class) if self.class(&name) != class.as_ref() => {
                self.classes.set(name, class, self.pools.all());
                reach.is_everywhere = true;
            }
            DeviceChange::Spec(id, spec) if self.spec(id) != spec.as_ref() => {
                self.specs.remove(&id);
                self.specs.extend(spec.map(|spec| (id, spec)));
            }
            DeviceChange::Claim(key, claim) if self.claim(&key) != claim.as_ref() => {
                self.holders.set_allocated(&key, claim);
            }
            _ => return None,
        }
        Some(reach)
    }

    /// The pod has come to `node`, for the first time or after a dry run.
    pub(crate) fn add_pod(&mut self, uid: &Name, pod: &PodInfo, node: &Name) {
        self.holders.set_removed(uid, false);
        for ClaimAllocation { key, devices } in ClaimAllocation::all_of(&pod.labels) {
            let node_selector = self.node_selector(&devices, node);
            let claim = AllocatedClaim { devices, node_selector, users: vec![uid.clone()] };
            self.holders.assume(uid, key, claim, pod.is_nominated);
        }
    }

    pub(crate) fn remove_pod(&mut self, uid: &Name) {
        self.holders.forget(uid);
    }

    /// Notes that a dry run has removed a user of claims, or has put it back.
    pub(crate) fn set_removed(&mut self, uid: &str, is_removed: bool) {
        self.holders.set_removed(uid, is_removed);
    }

    /// The nodes whose own devices have changed holders since the last call, with repeats.
    pub(crate) fn take_changed_nodes(&mut self) -> Vec<Name> {
        let mut nodes = Vec::new();
        for id in self.holders.take_changed() {
            let Some(listed) = self.pools.device(&id) else { continue };
            // A device that takes counters changes what fits on the nodes of its whole pool.
            let own = BTreeSet::from([&listed.device.node]);
            for node in if listed.device.consumes.is_empty() { own } else { listed.pool.nodes() } {
                if node.is_empty() {
                    self.network_version += 1;
                } else {
                    nodes.push(node.clone());
                }
            }
        }
        nodes
    }
}
