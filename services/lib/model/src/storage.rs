//! PersistentVolumeClaims, PersistentVolumes and their mounts.

use std::sync::Arc;

use crate::{LabelSelector, Labels, Name, Node, NodeSelector};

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

    pub(crate) fn satisfies(&self, requested: &Self) -> bool {
        (&self.attributes_class, self.is_block) == (&requested.attributes_class, requested.is_block)
            && self.class == requested.class
            && self.bytes >= requested.bytes
            && requested.modes.iter().all(|mode| self.modes.contains(mode))
    }
}

impl Volume {
    /// Whether the volume's node affinity matches `node`.
    pub(crate) fn reaches(&self, node: &Node) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.matches(node))
    }
}
