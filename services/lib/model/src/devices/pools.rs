//! Puts slices together into pools, and finds the devices that a node reaches.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};

use super::{CounterSet, Device, Slice};
use crate::{Name, Node};

/// A pool's highest generation.
#[derive(Debug, Default)]
pub(super) struct Pool {
    pub(super) key: Name,
    pub(super) devices: Vec<Arc<Device>>,
    pub(super) counter_sets: Vec<CounterSet>,
    /// Why nothing is allocated from it, as in "is incomplete".
    pub(super) problem: Option<String>,
}

/// A device with its pool.
#[derive(Clone, Debug)]
pub struct Listed {
    pub(super) device: Arc<Device>,
    pub(super) pool: Arc<Pool>,
}

impl Listed {
    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Why the device is never allocated, if that is so.
    pub fn problem(&self) -> Option<String> {
        match &self.pool.problem {
            Some(problem) => Some(format!("its pool {problem}")),
            None if self.is_usable() => None,
            None => Some(format!("it has {}, which Ullage does not implement", self.device.unsupported)),
        }
    }

    pub(super) fn is_usable(&self) -> bool {
        self.pool.problem.is_none() && self.device.unsupported.is_empty()
    }
}

type SlicesByName = BTreeMap<Name, Arc<Slice>>;

#[derive(Debug, Default)]
pub(super) struct Pools {
    /// By name: the key of the slice's pool.
    pool_of_slice: HashMap<Name, Name>,
    /// By pool key: its slices of all generations by name, and what they add up to.
    pools: HashMap<Name, (SlicesByName, Arc<Pool>)>,
    /// By node name, in the order of their pools. Network-attached devices have the empty name.
    by_node: HashMap<Name, Vec<Listed>>,
    by_id: HashMap<Name, Listed>,
}

impl Pools {
    pub(super) fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    pub(super) fn slice(&self, name: &str) -> Option<&Arc<Slice>> {
        self.pools.get(self.pool_of_slice.get(name)?)?.0.get(name)
    }

    pub(super) fn slices(&self) -> impl Iterator<Item = (&Name, &Arc<Slice>)> {
        self.pools.values().flat_map(|(slices, _)| slices)
    }

    pub(super) fn device(&self, id: &str) -> Option<&Listed> {
        self.by_id.get(id)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Listed> {
        self.by_node.values().flatten()
    }

    /// The node's own devices, and then the network-attached ones that it reaches.
    pub(super) fn on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Listed> {
        let [own, network] =
            [node.name.as_str(), ""].map(|name| self.by_node.get(name).map_or(&[][..], |it| it));
        own.iter().chain(network.iter().filter(|it| it.device.reaches(node)))
    }

    /// Returns each pool that has changed, as it was and as it is.
    pub(super) fn set_slice(&mut self, name: &Name, slice: Option<Arc<Slice>>) -> Vec<[Arc<Pool>; 2]> {
        let mut changed = BTreeSet::from_iter(self.pool_of_slice.remove(name));
        if let Some((slices, _)) = changed.first().and_then(|key| self.pools.get_mut(key)) {
            slices.remove(name);
        }
        if let Some(slice) = slice {
            self.pool_of_slice.insert(name.clone(), slice.pool.clone());
            changed.insert(slice.pool.clone());
            self.pools.entry(slice.pool.clone()).or_default().0.insert(name.clone(), slice);
        }
        changed.into_iter().filter_map(|key| self.rebuild(key)).collect()
    }

    fn rebuild(&mut self, key: Name) -> Option<[Arc<Pool>; 2]> {
        let (slices, old) = self.pools.remove(&key)?;
        let mut new = Pool::of(key.clone(), &slices);
        // An unchanged device keeps the results of its selectors.
        for device in &mut new.devices {
            if let Some(known) = self.by_id.get(&device.id).filter(|it| it.device == *device) {
                *device = known.device.clone();
            }
        }
        let new = Arc::new(new);
        for device in &old.devices {
            self.by_id.remove(&device.id);
        }
        for node in old.nodes() {
            let listed = self.by_node.entry(node.clone()).or_default();
            listed.retain(|it| it.pool.key != key);
            if listed.is_empty() {
                self.by_node.remove(node);
            }
        }
        for device in &new.devices {
            let entry = Listed { device: device.clone(), pool: new.clone() };
            let listed = self.by_node.entry(device.node.clone()).or_default();
            listed.insert(listed.partition_point(|it| it.pool.key <= key), entry.clone());
            self.by_id.insert(device.id.clone(), entry);
        }
        if !slices.is_empty() {
            self.pools.insert(key, (slices, new.clone()));
        }
        Some([old, new])
    }
}

impl Pool {
    fn of(key: Name, slices: &BTreeMap<Name, Arc<Slice>>) -> Self {
        let generation = slices.values().map(|it| it.generation).max();
        let current = Vec::from_iter(slices.values().filter(|it| Some(it.generation) == generation));
        let mut pool = Self {
            key,
            devices: current.iter().flat_map(|it| &it.devices).cloned().collect(),
            counter_sets: current.iter().flat_map(|it| &it.counter_sets).cloned().collect(),
            problem: None,
        };
        let is_complete = current.iter().all(|it| it.slice_count == current.len() as i64);
        pool.problem = if is_complete { pool.fault() } else { Some("is incomplete".into()) };
        pool
    }

    /// The names of the devices' nodes. Network-attached devices have the empty name.
    pub(super) fn nodes(&self) -> BTreeSet<&Name> {
        self.devices.iter().map(|device| &device.node).collect()
    }

    fn fault(&self) -> Option<String> {
        let mut ids = HashSet::default();
        if let Some(repeated) = self.devices.iter().find(|device| !ids.insert(&device.id)) {
            return Some(format!("has the device {} twice", super::split_id(&repeated.id)[2]));
        }
        let mut sets = HashMap::default();
        if let Some(repeated) =
            self.counter_sets.iter().find(|it| sets.insert(&it.name, &it.counters).is_some())
        {
            return Some(format!("has the counter set {} twice", repeated.name));
        }
        self.devices.iter().flat_map(|device| &device.consumes).find_map(|used| {
            let is_defined = |name: &Name| sets.get(&used.name).is_some_and(|set| set.get(name).is_some());
            let (name, _) = used.counters.iter().find(|(name, _)| !is_defined(name))?;
            Some(format!("does not define the counter {}/{name}", used.name))
        })
    }
}
