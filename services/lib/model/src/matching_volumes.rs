//! The available PersistentVolumes that satisfy an unbound claim.

use std::sync::Arc;

use foldhash::HashMap;
use hashlink::LruCache;

use crate::{
    ClaimRequest, Cluster, LabelSelector, Mount, Name, Node, Operator, Requirement, Version, Volume,
    VolumeShape,
};

/// The matching volumes are cached for this many distinct requests.
const MAX_REQUESTS: usize = 64;

/// The available volumes that satisfy one request, smallest first.
pub(crate) struct MatchingVolumes {
    volumes: Vec<(Name, Arc<Volume>)>,
    /// Indices by node label and value, since there are as many local volumes as nodes.
    by_label: HashMap<Name, HashMap<Name, Vec<usize>>>,
    /// The indices of the volumes that require no one label.
    others: Vec<usize>,
}

impl MatchingVolumes {
    fn new(request: &ClaimRequest, cluster: &Cluster) -> Self {
        let mut volumes = Vec::new();
        for (name, volume) in cluster.volumes() {
            if volume.shape.satisfies(&request.shape) && request.selector.matches(&volume.labels) {
                volumes.push((name.clone(), volume.clone()));
            }
        }
        volumes.sort_by_key(|(_, volume)| volume.shape.bytes);
        let mut matching = Self { volumes, by_label: HashMap::default(), others: Vec::new() };
        for (index, (_, volume)) in matching.volumes.iter().enumerate() {
            let Some(label) = required_label(volume) else {
                matching.others.push(index);
                continue;
            };
            let by_value = matching.by_label.entry(label.key.clone()).or_default();
            for value in &label.values {
                by_value.entry(value.clone()).or_default().push(index);
            }
        }
        matching
    }

    /// The smallest volume that `node` can reach, and that neither another pod nor one of `earlier` has chosen.
    pub(crate) fn smallest_on(&self, node: &Node, earlier: &[Mount], cluster: &Cluster) -> Option<Name> {
        let lists = self.by_label.iter().filter_map(|(key, by_value)| by_value.get(node.labels.get(key)?));
        let is_usable = |&index: &usize| {
            let (name, volume) = &self.volumes[index];
            !cluster.is_chosen(name)
                && volume.reaches(node)
                && earlier.iter().all(|mount| mount.chosen != *name)
        };
        let first =
            lists.chain([&self.others]).filter_map(|list| list.iter().copied().find(is_usable)).min()?;
        Some(self.volumes[first].0.clone())
    }
}

/// An `In` requirement that every node which reaches the volume must meet.
fn required_label(volume: &Volume) -> Option<&Requirement> {
    let [term] = volume.nodes.as_ref()?.terms.as_slice() else { return None };
    term.labels.iter().find(|label| label.operator == Operator::In)
}

/// The matching volumes of recent requests.
pub(crate) struct RecentVolumes(LruCache<(VolumeShape, LabelSelector), (Version, Arc<MatchingVolumes>)>);

impl Default for RecentVolumes {
    fn default() -> Self {
        Self(LruCache::new(MAX_REQUESTS))
    }
}

impl RecentVolumes {
    pub(crate) fn get(&mut self, request: &ClaimRequest, cluster: &Cluster) -> Arc<MatchingVolumes> {
        let key = (request.shape.clone(), request.selector.clone());
        let version = cluster.volume_version();
        if let Some((cached_at, volumes)) = self.0.get(&key)
            && *cached_at == version
        {
            return volumes.clone();
        }
        let volumes = Arc::new(MatchingVolumes::new(request, cluster));
        self.0.insert(key, (version, volumes.clone()));
        volumes
    }
}
