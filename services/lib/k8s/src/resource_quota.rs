//! ResourceQuotas, and whether the API server would admit a pod under one.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use ullage_model::{
    Name, Quantity, Resources,
    resources::{CPU, MEMORY},
};

use crate::{
    Decode, Kind, Object, Pod, QosClass,
    object::{name_of, namespaced_key},
    raw::fields,
};

const EPHEMERAL_STORAGE: &str = "ephemeral-storage";

/// A ResourceQuota, as its status has it: admission reads the amounts there, and not in the spec.
#[derive(Clone, Debug, Default)]
pub struct ResourceQuota {
    /// The quota's namespace.
    pub namespace: Name,
    /// The quota's name.
    pub name: Name,
    /// The quota counts the pods that are in all of these.
    scopes: Vec<Scope>,
    items: Vec<Item>,
}

/// An entry of `status.hard` that pods count against.
#[derive(Clone, Debug)]
struct Item {
    key: Name,
    counted: Counted,
    hard: i64,
    used: i64,
}

#[derive(Clone, Debug)]
enum Counted {
    Pods,
    Requests(Name),
    Limits(Name),
}

fields! {
    pub struct Spec {
        scopes: Vec<Name>,
        scope_selector: ScopeSelector,
    }
    pub(crate) struct ScopeSelector {
        match_expressions: Vec<Scope>,
    }
    pub(crate) struct Scope {
        scope_name: Name,
        operator: Name,
        values: Vec<Name>,
    }
    pub struct Status {
        hard: BTreeMap<Name, Name>,
        used: BTreeMap<Name, Name>,
    }
}

impl ResourceQuota {
    /// Each amount that one more pod would take past its limit, in words. Without a pod to go by, that is only the
    /// count of pods, and only if the quota has no scopes.
    pub fn exceeded_by(&self, like: Option<&Pod>) -> Vec<String> {
        if !self.scopes.iter().all(|scope| like.is_some_and(|pod| scope.includes(pod))) {
            return Vec::new();
        }
        let mut exceeded = Vec::new();
        for Item { key, counted, hard, used } in &self.items {
            let asked = match counted {
                Counted::Pods => Some(1),
                Counted::Requests(resource) => like.and_then(|pod| pod.spec().requests.get(resource)),
                Counted::Limits(resource) => like.and_then(|pod| pod.limits.get(resource)),
            };
            if let Some(asked) = asked.filter(|&asked| asked > 0 && asked > hard - used) {
                let [asked, used, hard] = [asked, *used, *hard].map(|amount| counted.format(amount));
                exceeded.push(format!("{key}: {asked} more, with {used} of {hard} used"));
            }
        }
        exceeded
    }
}

impl Scope {
    /// A scope that is not for pods, or is from a newer Kubernetes, includes none.
    fn includes(&self, pod: &Pod) -> bool {
        let class = &pod.priority_class;
        match (self.scope_name.as_str(), self.operator.as_str()) {
            ("Terminating", _) => pod.has_deadline,
            ("NotTerminating", _) => !pod.has_deadline,
            ("BestEffort", _) => pod.qos_class == QosClass::BestEffort,
            ("NotBestEffort", _) => pod.qos_class != QosClass::BestEffort,
            ("CrossNamespacePodAffinity", _) => pod.has_cross_namespace_affinity,
            ("PriorityClass", "Exists") => !class.is_empty(),
            ("PriorityClass", "DoesNotExist") => class.is_empty(),
            ("PriorityClass", "In") => !class.is_empty() && self.values.contains(class),
            ("PriorityClass", "NotIn") => class.is_empty() || !self.values.contains(class),
            _ => false,
        }
    }
}

impl Counted {
    /// `None` for a key that Kubernetes counts no pod against, such as `services` or `limits.nvidia.com/gpu`.
    fn of(key: &str) -> Option<Self> {
        let is_basic = |resource| matches!(resource, CPU | MEMORY | EPHEMERAL_STORAGE);
        let is_huge_pages = |resource: &str| resource.starts_with("hugepages-");
        let is_extended = |resource: &str| resource.contains('/') && !resource.contains("kubernetes.io/");
        match key.split_once('.') {
            _ if key == "pods" || key == "count/pods" => Some(Self::Pods),
            Some(("requests", it)) if is_basic(it) || is_huge_pages(it) || is_extended(it) => {
                Some(Self::Requests(it.into()))
            }
            Some(("limits", it)) if is_basic(it) => Some(Self::Limits(it.into())),
            _ if is_basic(key) || is_huge_pages(key) => Some(Self::Requests(key.into())),
            _ => None,
        }
    }

    fn resource(&self) -> &str {
        match self {
            Self::Pods => "pods",
            Self::Requests(resource) | Self::Limits(resource) => resource,
        }
    }

    fn parse(&self, quantity: &str) -> Option<i64> {
        quantity.parse::<Quantity>().ok()?.amount_of(self.resource()).ok()
    }

    fn format(&self, amount: i64) -> String {
        if amount == 0 {
            return "0".into();
        }
        let text = Resources::from([(self.resource(), amount)]).to_string();
        text.rsplit(' ').next().unwrap_or_default().into()
    }
}

impl Kind for ResourceQuota {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::ResourceQuota>(&())
    }
}

impl Decode for ResourceQuota {
    type Spec = Spec;
    type Status = Status;

    fn key(metadata: &ObjectMeta) -> Name {
        namespaced_key(metadata)
    }

    fn decode(Object { metadata, spec, status }: Object<Spec, Status>) -> Result<Self, String> {
        let mut scopes = spec.scope_selector.match_expressions;
        let exists = |scope_name| Scope { scope_name, operator: "Exists".into(), values: Vec::new() };
        scopes.extend(spec.scopes.into_iter().map(exists));
        let item = |(key, hard): (&Name, &Name)| {
            let counted = Counted::of(key)?;
            let (hard, used) = (counted.parse(hard)?, counted.parse(status.used.get(key)?)?);
            Some(Item { key: key.clone(), counted, hard, used })
        };
        let items = status.hard.iter().filter_map(item).collect();
        Ok(Self { namespace: name_of(&metadata.namespace), name: name_of(&metadata.name), scopes, items })
    }
}
