//! PersistentVolumeClaims and PersistentVolumes.

mod drivers;

use kube::api::{ApiResource, ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::{
    LabelSelector, Labels, Name, NodeSelector, NodeSelectorTerm, Operator, Requirement, VolumeShape,
};

pub use self::drivers::{Attachment, Capacity, Class, CsiDriver, CsiNode};
use crate::{
    Decode, Kind, Object,
    object::{ResourceList, labels_of, name_of, namespaced_key},
    raw::{RawLabelSelector, Selector, fields},
};

/// On a claim: the node for which its volume is to be provisioned.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// On a volume: its `claimRef` was written by a controller.
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
/// On a claim: Kubernetes has bound the claim.
pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const OLD_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
/// Each deprecated topology label, with the label that has replaced it.
const ZONE_LABELS: [(&str, &str); 2] = [
    ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
];

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// `NAMESPACE/NAME`.
    pub key: Name,
    /// The claim's UID.
    pub uid: Name,
    /// The object's `resourceVersion`.
    pub resource_version: Name,
    /// The UIDs of the claim's owners.
    pub owners: Vec<Name>,
    /// The class, size and modes that the claim requests.
    pub shape: VolumeShape,
    /// Selects among the existing volumes.
    pub selector: LabelSelector,
    /// The claim's `volumeName`.
    pub volume: Option<Name>,
    /// Kubernetes has bound the claim to that volume.
    pub is_bound: bool,
    /// The claim is being deleted, or its volume is gone.
    pub is_unusable: bool,
    /// The claim's [`SELECTED_NODE`].
    pub selected_node: Option<Name>,
}

/// A PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// The volume's name.
    pub name: Name,
    /// The object's `resourceVersion`.
    pub resource_version: Name,
    /// The volume's class, size, modes, labels and node affinity.
    pub model: ullage_model::Volume,
    /// The node selectors that the volume's zone and region labels imply.
    pub zones: Vec<NodeSelector>,
    /// The CSI driver that attaches the volume. Empty if there is none.
    pub driver: Name,
    /// The volume's `claimRef`: the claim's `NAMESPACE/NAME`, and its UID, which may be empty.
    pub claim: Option<(Name, Name)>,
    /// Any claim may be bound to the volume.
    pub is_available: bool,
}

fields! {
    #[doc(hidden)]
    pub struct Spec {
        access_modes: Vec<Name>,
        storage_class_name: Name,
        volume_attributes_class_name: Name,
        volume_mode: Name,
        // Of a claim.
        resources: Requirements,
        selector: RawLabelSelector,
        volume_name: Option<Name>,
        // Of a volume.
        capacity: ResourceList,
        claim_ref: Option<Reference>,
        node_affinity: Affinity,
        csi: Csi,
        #[serde(flatten)]
        others: std::collections::BTreeMap<Name, IgnoredAny>,
    }
    #[doc(hidden)]
    pub struct Status {
        phase: Name,
    }
    pub(crate) struct Requirements {
        requests: ResourceList,
    }
    pub(crate) struct Reference {
        namespace: Name,
        name: Name,
        uid: Name,
    }
    pub(crate) struct Affinity {
        required: Option<Selector>,
    }
    pub(crate) struct Csi {
        driver: Name,
    }
}

fn shape(object: &Object<Spec, Status>, size: &ResourceList) -> VolumeShape {
    let spec = &object.spec;
    VolumeShape {
        class: object.annotation(OLD_CLASS).map_or_else(|| spec.storage_class_name.clone(), Name::from),
        attributes_class: spec.volume_attributes_class_name.clone(),
        bytes: size.amounts().get("storage").unwrap_or(0),
        modes: spec.access_modes.clone(),
        is_block: spec.volume_mode == "Block",
    }
}

impl Kind for Claim {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::PersistentVolumeClaim>(&())
    }
}

impl Decode for Claim {
    type Spec = Spec;
    type Status = Status;

    fn key(metadata: &ObjectMeta) -> Name {
        namespaced_key(metadata)
    }

    fn decode(claim: Object<Spec, Status>) -> Result<Self, String> {
        let Object { metadata, spec, status } = &claim;
        let volume = spec.volume_name.clone().filter(|name| !name.is_empty());
        Ok(Self {
            key: Self::key(metadata),
            uid: name_of(&metadata.uid),
            resource_version: name_of(&metadata.resource_version),
            owners: metadata
                .owner_references
                .iter()
                .flatten()
                .map(|owner| owner.uid.as_str().into())
                .collect(),
            shape: shape(&claim, &spec.resources.requests),
            selector: spec.selector.model(),
            is_bound: volume.is_some() && claim.annotation(BIND_COMPLETED).is_some(),
            volume,
            is_unusable: metadata.deletion_timestamp.is_some() || status.phase == "Lost",
            selected_node: claim.annotation(SELECTED_NODE).map(Name::from),
        })
    }
}

impl Kind for Volume {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::PersistentVolume>(&())
    }
}

impl Decode for Volume {
    type Spec = Spec;
    type Status = Status;

    fn decode(volume: Object<Spec, Status>) -> Result<Self, String> {
        let Object { metadata, spec, status } = &volume;
        let labels = labels_of(metadata);
        let migrated = spec.others.keys().find_map(|source| drivers::migrated_driver(source));
        let mut nodes = spec.node_affinity.required.as_ref().map(Selector::model);
        if migrated.is_some()
            && let Some(nodes) = &mut nodes
        {
            accept_current_zone_labels(nodes);
        }
        let claim = spec
            .claim_ref
            .as_ref()
            .map(|it| (format!("{}/{}", it.namespace, it.name).into(), it.uid.clone()));
        Ok(Self {
            name: name_of(&metadata.name),
            resource_version: name_of(&metadata.resource_version),
            zones: zones(&labels),
            model: ullage_model::Volume { shape: shape(&volume, &spec.capacity), labels, nodes },
            driver: migrated.map_or_else(|| spec.csi.driver.clone(), Name::new_static),
            is_available: claim.is_none()
                && status.phase == "Available"
                && metadata.deletion_timestamp.is_none(),
            claim,
        })
    }
}

/// Kubernetes translates an in-tree volume's node affinity, since that cannot be edited and new nodes lack the
/// deprecated labels.
fn accept_current_zone_labels(nodes: &mut NodeSelector) {
    for mut term in nodes.terms.clone() {
        for requirement in term.labels.iter_mut().filter(|it| it.operator == Operator::In) {
            if let Some(&(_, new)) = ZONE_LABELS.iter().find(|(old, _)| requirement.key == *old) {
                requirement.key = new.into();
            }
        }
        if !nodes.terms.contains(&term) {
            nodes.terms.push(term);
        }
    }
}

/// A node passes if it has none of these labels at all, as in a cluster of one zone.
fn zones(labels: &Labels) -> Vec<NodeSelector> {
    let absent =
        |key: &str| Requirement { key: key.into(), operator: Operator::DoesNotExist, values: Vec::new() };
    let term = |labels| NodeSelectorTerm { labels, fields: Vec::new() };
    let keys = ZONE_LABELS.into_iter().flat_map(|(old, new)| [(old, new), (new, new)]);
    let selector = |(key, new): (&str, &str)| {
        let values = labels.get(key)?.split("__").map(str::trim);
        let one_of = |key| Requirement::one_of(key, values.clone());
        let unzoned = keys.clone().map(|(key, _)| absent(key)).collect();
        Some(NodeSelector {
            terms: [vec![one_of(key)], vec![absent(key), one_of(new)], unzoned].map(term).into(),
        })
    };
    keys.clone().filter_map(selector).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use ullage_model::Node;

    use super::*;

    #[test]
    fn an_in_tree_volumes_deprecated_keys_match_the_current_labels_too() {
        let [(old_zone, zone), (old_region, region)] = ZONE_LABELS;
        let expressions = [(old_zone, "a"), (old_region, "r")]
            .map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}));
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}});
        for (source, labels, is_reached) in [
            ("awsElasticBlockStore", [(zone, "a"), (region, "r")], true),
            ("awsElasticBlockStore", [(old_zone, "a"), (old_region, "r")], true),
            ("awsElasticBlockStore", [(zone, "b"), (region, "r")], false),
            ("gcePersistentDisk", [(zone, "a"), (region, "s")], false),
            // The kubelet would refuse to mount it.
            ("csi", [(zone, "a"), (region, "r")], false),
        ] {
            let volume = json!({"metadata": {}, "spec": {source: {}, "nodeAffinity": affinity}});
            let nodes = crate::decode::<Volume>(&volume).unwrap().model.nodes.unwrap();
            let node = Node {
                labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
                ..Node::default()
            };
            assert_eq!(nodes.matches(&node), is_reached, "{source} {labels:?}");
        }
    }
}
