//! PersistentVolumeClaims, PersistentVolumes and their mounts.

use std::sync::Arc;

use crate::{LabelSelector, Labels, Name, Node, NodeSelector, shared::pooled};

/// A PersistentVolumeClaim, as the cache has resolved it for one pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// The claim's mount, without any volume that is yet to be chosen.
    pub mount: Mount,
    /// The claim is ReadWriteOncePod.
    pub is_exclusive: bool,
    /// The node must match all of these.
    pub nodes: Vec<NodeSelector>,
    /// An unbound claim's request. See [`request`](Self::request).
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
    /// The minimum that a volume must provide.
    pub shape: VolumeShape,
    /// The claim's selector on volumes' labels.
    pub selector: LabelSelector,
    /// A new volume can be provisioned on a node that matches all of these. `None` if there is no provisioner.
    pub provision_on: Option<Vec<NodeSelector>>,
}

pooled!(ClaimRequest);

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
    /// The volume mode is `Block`.
    pub is_block: bool,
}

/// A PersistentVolume that is available.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// The volume's class, size and modes.
    pub shape: VolumeShape,
    /// `metadata.labels`.
    pub labels: Labels,
    /// The nodes that can reach the volume. `None` is all nodes.
    pub nodes: Option<NodeSelector>,
}

/// A volume on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// The claim's `NAMESPACE/NAME`. Empty for a volume that is attached for no pod.
    pub claim: Name,
    /// The CSI driver whose attach limit the volume counts against. Empty if there is none.
    pub driver: Name,
    /// Tells that driver's volumes apart.
    pub handle: Name,
    /// The available volume that has been chosen for the claim, until it is bound.
    pub chosen: Name,
}

impl VolumeShape {
    /// Whether several nodes may mount the volume at once.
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
