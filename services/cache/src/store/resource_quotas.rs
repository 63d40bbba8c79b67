//! The namespaces' ResourceQuotas.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ullage_k8s::ResourceQuota;
use ullage_model::Name;

/// By namespace, and then by name.
#[derive(Default)]
pub(crate) struct ResourceQuotas(HashMap<Name, BTreeMap<Name, ResourceQuota>>);

impl ResourceQuotas {
    pub(crate) fn set(&mut self, quota: ResourceQuota) {
        self.0.entry(quota.namespace.clone()).or_default().insert(quota.name.clone(), quota);
    }

    pub(crate) fn remove(&mut self, namespace: &str, name: &str) {
        if self.0.get_mut(namespace).is_some_and(|quotas| quotas.remove(name).is_some() && quotas.is_empty())
        {
            self.0.remove(namespace);
        }
    }

    pub(crate) fn of(&self, namespace: &str) -> impl Iterator<Item = &ResourceQuota> + use<'_> {
        self.0.get(namespace).into_iter().flat_map(BTreeMap::values)
    }
}
