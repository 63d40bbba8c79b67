//! Labels that the cache adds to the model's pods and nodes, for facts that their released types have no field for.
//!
//! A label travels wherever its pod or node does, and selectors, topology keys and indexes work on it unchanged. Every
//! key has a colon, which Kubernetes allows in no label key, so a user can neither set one nor select by one.

use crate::{Labels, Name};

/// What every derived key starts with.
const PREFIX: &str = "ullage:";

/// Whether the cache added the label with this key, so that it is not on the object in Kubernetes.
pub fn is_derived(key: &str) -> bool {
    key.starts_with(PREFIX)
}

/// On a pod of a ReplicaSet, a StatefulSet or a ReplicationController: that owner's UID.
pub const REPLICA_OF: &str = "ullage:replica-of";

/// The UID of the owner that a pod with these labels is a replica of.
pub fn replica_of(labels: &Labels) -> Option<&Name> {
    labels.get(REPLICA_OF)
}
