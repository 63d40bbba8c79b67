//! The handler of ResourceQuotas, which only explain why a gang lacks members.

use tokio::time::Instant;
use ullage_k8s::ResourceQuota;
use ullage_model::Name;

use super::Handler;
use crate::{objects::Objects, store::NeededBy, unit_change::UnitChange};

pub(crate) struct ResourceQuotas;

impl Handler for ResourceQuotas {
    type Object = ResourceQuota;
    const NAME: &'static str = "resourcequotas";
    const NEEDED_BY: NeededBy = NeededBy::Nothing;
    const IS_SIMULATED: bool = false;

    fn add(objects: &mut Objects, quota: ResourceQuota, _: Instant) {
        objects.unit_changes.push(UnitChange::ResourceQuota(quota.namespace.clone()));
        objects.store.resource_quotas_mut().set(quota);
    }

    fn delete(objects: &mut Objects, key: Name, _: Instant) {
        if let Some((namespace, name)) = key.split_once('/') {
            objects.store.resource_quotas_mut().remove(namespace, name);
            objects.unit_changes.push(UnitChange::ResourceQuota(namespace.into()));
        }
    }
}
