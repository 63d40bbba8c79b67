//! Labels that the cache adds to the model's pods and nodes, for facts that their released types have no field for.
//!
//! A label travels wherever its pod or node does, and selectors, topology keys and indexes work on it unchanged. Every
//! key has a colon, which Kubernetes allows in no label key, so a user can neither set one nor select by one.

/// What every derived key starts with.
const PREFIX: &str = "ullage:";

/// Whether the cache added the label with this key, so that it is not on the object in Kubernetes.
pub fn is_derived(key: &str) -> bool {
    key.starts_with(PREFIX)
}
