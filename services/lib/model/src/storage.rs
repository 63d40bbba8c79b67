//! Claims, the free volumes that they may be bound to, and which of those a pod gets on a node.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use hashlink::LruCache;

use crate::{
    Cluster, FilterFailure, LabelSelector, Labels, Name, Node, NodeId, NodeSelector, Operator, Version,
};

/// For how many kinds of claim the volumes that would do are kept.
const MAX_KINDS: usize = 64;

/// A PersistentVolumeClaim, as the cache has resolved it for one pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// How it is mounted, but for the volume that is yet to be chosen.
    pub mount: Mount,
    /// It is ReadWriteOncePod.
    pub is_exclusive: bool,
    /// The node must match all of these.
    pub nodes: Vec<NodeSelector>,
    /// What it asks for, if its volume is chosen with its first pod's node.
    pub wanted: Option<Arc<ClaimRequest>>,
}

impl Claim {
    /// What the claim asks for, if it is unbound and waits for its first consumer.
    pub fn request(&self) -> Option<&Arc<ClaimRequest>> {
        self.wanted.as_ref()
    }
}

/// What an unbound claim asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClaimRequest {
    /// The least that will do.
    pub shape: VolumeShape,
    /// Which free volumes will do.
    pub selector: LabelSelector,
    /// A new volume can be made on a node that matches all of these. `None` if none can be made.
    pub provision_on: Option<Vec<NodeSelector>>,
}

/// What a volume is, or a claim needs it to be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VolumeShape {
    /// The StorageClass.
    pub class: Name,
    /// The VolumeAttributesClass.
    pub attributes_class: Name,
    /// The size.
    pub bytes: i64,
    /// The access modes.
    pub modes: Vec<Name>,
    /// It is a block device, and no file system.
    pub is_block: bool,
}

/// A PersistentVolume that is available.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// What it is.
    pub shape: VolumeShape,
    /// Its labels.
    pub labels: Labels,
    /// The nodes that can reach it. `None` is all.
    pub nodes: Option<NodeSelector>,
}

/// A volume on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// The claim's `NAMESPACE/NAME`. Empty for a volume that is attached for no pod.
    pub claim: Name,
    /// The CSI driver whose attach limit it counts against. Empty if there is none.
    pub driver: Name,
    /// Tells that driver's volumes apart.
    pub handle: Name,
    /// The free volume that has been chosen for the claim, until it is bound.
    pub chosen: Name,
}

impl VolumeShape {
    /// Whether several nodes may mount it at once.
    pub fn is_for_many_nodes(&self) -> bool {
        self.modes.iter().any(|mode| mode.ends_with("Many"))
    }

    fn satisfies(&self, wanted: &Self) -> bool {
        (&self.attributes_class, self.is_block) == (&wanted.attributes_class, wanted.is_block)
            && self.class == wanted.class
            && self.bytes >= wanted.bytes
            && wanted.modes.iter().all(|mode| self.modes.contains(mode))
    }
}

/// One pod's claims, with what each could be bound to.
pub(crate) struct Storage<'a>(Vec<(&'a Claim, Source)>);

enum Source {
    /// There is nothing to choose.
    Settled,
    InUse,
    /// A pod that shares the claim is having a volume made on this node.
    MadeOn(Name),
    /// A pod that shares the claim has chosen this one.
    Chosen(Name),
    Open(Arc<Candidates>),
}

/// The available volumes that would do for a claim, smallest first.
#[derive(Default)]
struct Candidates {
    volumes: Vec<(Name, Arc<Volume>)>,
    /// Local volumes are as many as the nodes, so they are found by label and value.
    by_label: HashMap<Name, HashMap<Name, Vec<usize>>>,
    others: Vec<usize>,
}

impl<'a> Storage<'a> {
    pub(crate) fn new(claims: &'a [Claim], cluster: &Cluster, recent: &mut RecentVolumes) -> Self {
        let mut source = |claim: &Claim| {
            let sharer = cluster.users_of(&claim.mount.claim).next();
            let chosen =
                sharer.and_then(|pod| pod.mounts.iter().find(|mount| mount.claim == claim.mount.claim));
            match (sharer, &claim.wanted, chosen.filter(|mount| !mount.chosen.is_empty())) {
                (Some(_), ..) if claim.is_exclusive => Source::InUse,
                (_, None, _) => Source::Settled,
                (_, _, Some(mount)) => Source::Chosen(mount.chosen.clone()),
                (Some(pod), ..) => Source::MadeOn(pod.node.clone()),
                (None, Some(wanted), _) => Source::Open(recent.get(wanted, cluster)),
            }
        };
        let mut claims: Vec<_> = claims.iter().map(|claim| (claim, source(claim))).collect();
        claims.sort_by_key(|(claim, _)| claim.wanted.as_ref().map(|wanted| wanted.shape.bytes));
        Self(claims)
    }

    pub(crate) fn mount(&self, id: NodeId, cluster: &Cluster) -> Result<Vec<Mount>, FilterFailure> {
        let (Some(node), mut mounts) = (cluster.node(id), Vec::<Mount>::new()) else {
            return Err(FilterFailure::Absent);
        };
        let all_match =
            |selectors: &Vec<NodeSelector>| selectors.iter().all(|selector| selector.matches(node));
        for (claim, source) in &self.0 {
            let can_provision =
                || claim.wanted.as_ref().and_then(|w| w.provision_on.as_ref()).is_some_and(all_match);
            let is_for_many_nodes = || claim.wanted.as_ref().is_some_and(|it| it.shape.is_for_many_nodes());
            let chosen = match source {
                Source::InUse => return Err(FilterFailure::ClaimInUse),
                _ if !all_match(&claim.nodes) => return Err(FilterFailure::VolumeElsewhere),
                Source::Settled => Name::default(),
                Source::MadeOn(name) if *name == node.name => Name::default(),
                // How far the volume reaches is known once it is made, and is checked before any bind.
                Source::MadeOn(_) if is_for_many_nodes() && can_provision() => Name::default(),
                Source::Chosen(name) if cluster.volume(name).is_some_and(|it| it.reaches(node)) => {
                    name.clone()
                }
                Source::MadeOn(_) | Source::Chosen(_) => return Err(FilterFailure::VolumeElsewhere),
                Source::Open(candidates) => (candidates.smallest_on(node, &mounts, cluster))
                    .or_else(|| can_provision().then(Name::default))
                    .ok_or(FilterFailure::NoVolume)?,
            };
            mounts.push(Mount { chosen, ..claim.mount.clone() });
        }
        for (driver, limit) in node.attach_limits.iter().filter(|_| !mounts.is_empty()) {
            let attached = || cluster.attached(id).iter().filter(|it| it.0 == *driver);
            // As for kube-scheduler, a volume that is attached for no pod counts again for a pod that wants it.
            let is_new = |handle: &&Name| !attached().any(|(_, other, is_used)| *is_used && other == *handle);
            let own = mounts.iter().filter(|mount| mount.driver == *driver).map(|mount| &mount.handle);
            let new = BTreeSet::from_iter(own.filter(is_new)).len();
            if new > 0 && (BTreeSet::from_iter(attached().map(|it| &it.1)).len() + new) as i64 > limit {
                return Err(FilterFailure::AttachLimit);
            }
        }
        Ok(mounts)
    }
}

impl Volume {
    fn reaches(&self, node: &Node) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.matches(node))
    }
}

/// The candidates for the claims that were asked about lately.
pub(crate) struct RecentVolumes(LruCache<(VolumeShape, LabelSelector), (Version, Arc<Candidates>)>);

impl Default for RecentVolumes {
    fn default() -> Self {
        Self(LruCache::new(MAX_KINDS))
    }
}

impl RecentVolumes {
    fn get(&mut self, wanted: &ClaimRequest, cluster: &Cluster) -> Arc<Candidates> {
        let (key, version) = ((wanted.shape.clone(), wanted.selector.clone()), cluster.volume_version());
        if let Some((_, candidates)) = self.0.get(&key).filter(|(made_at, _)| *made_at == version) {
            return candidates.clone();
        }
        let candidates = Arc::new(Candidates::new(wanted, cluster));
        self.0.insert(key, (version, candidates.clone()));
        candidates
    }
}

impl Candidates {
    fn new(wanted: &ClaimRequest, cluster: &Cluster) -> Self {
        let will_do = |volume: &Volume| {
            volume.shape.satisfies(&wanted.shape) && wanted.selector.matches(&volume.labels)
        };
        let free = cluster.volumes().filter(|(_, volume)| will_do(volume));
        let mut found = Self {
            volumes: free.map(|(name, volume)| (name.clone(), volume.clone())).collect(),
            ..Self::default()
        };
        found.volumes.sort_by_key(|(_, volume)| volume.shape.bytes);
        for (index, (_, volume)) in found.volumes.iter().enumerate() {
            let only_term =
                volume.nodes.as_ref().filter(|nodes| nodes.terms.len() == 1).map(|nodes| &nodes.terms[0]);
            match only_term.and_then(|term| term.labels.iter().find(|label| label.operator == Operator::In)) {
                Some(label) => {
                    let by_value = found.by_label.entry(label.key.clone()).or_default();
                    label
                        .values
                        .iter()
                        .for_each(|value| by_value.entry(value.clone()).or_default().push(index));
                }
                None => found.others.push(index),
            }
        }
        found
    }

    fn smallest_on(&self, node: &Node, taken: &[Mount], cluster: &Cluster) -> Option<Name> {
        let lists = self.by_label.iter().filter_map(|(key, by_value)| by_value.get(node.labels.get(key)?));
        let will_do = |&index: &usize| {
            let (name, volume) = &self.volumes[index];
            !cluster.is_chosen(name)
                && volume.reaches(node)
                && taken.iter().all(|mount| mount.chosen != *name)
        };
        let first =
            lists.chain([&self.others]).filter_map(|list| list.iter().copied().find(will_do)).min()?;
        Some(self.volumes[first].0.clone())
    }
}
