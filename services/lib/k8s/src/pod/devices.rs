//! A pod's ResourceClaims, and the extended resources that devices could serve.

use serde::Deserialize;
use ullage_model::{Name, resources::is_device};

use super::Raw;
use crate::{object::name_of, raw::fields};

/// What a pod needs of devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodDeviceNeeds {
    /// Its claims, without repeats and without those that Kubernetes has found it does not need.
    pub claims: Vec<PodClaim>,
    /// While the pod has no node: what each container requests of each extended resource.
    pub extended: Vec<ExtendedRequest>,
    /// `NAMESPACE/NAME` of the claim that its status names for those.
    pub extended_claim: Option<Name>,
}

/// An entry of `spec.resourceClaims`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodClaim {
    /// The claim's `NAMESPACE/NAME`. `None` until Kubernetes has made it from its template.
    pub key: Option<Name>,
    /// The name of the ResourceClaimTemplate, if the claim is made from one. The pod must then control it.
    pub template: Option<Name>,
}

/// One container's request for one extended resource.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExtendedRequest {
    /// The container's name.
    pub container: Name,
    /// The container's index, with init containers first.
    pub index: usize,
    /// The resource's name.
    pub resource: Name,
    /// How many.
    pub count: u32,
}

fields! {
    pub(crate) struct RawClaim {
        name: Name,
        resource_claim_name: Option<Name>,
        resource_claim_template_name: Option<Name>,
    }
    pub(crate) struct RawClaimStatus {
        name: Name,
        resource_claim_name: Option<Name>,
    }
    pub(crate) struct RawExtendedStatus {
        resource_claim_name: Name,
    }
}

impl PodDeviceNeeds {
    /// `None` for most pods, which need nothing.
    pub(crate) fn of(pod: &Raw, requests: &ullage_model::Resources) -> Option<Box<Self>> {
        let Raw { metadata, spec, status } = pod;
        let key = |name: &Name| Name::from(format!("{}/{name}", name_of(&metadata.namespace)));
        let mut needs = Self::default();
        for RawClaim { name, resource_claim_name, resource_claim_template_name } in &spec.resource_claims {
            let made = status.resource_claim_statuses.iter().find(|it| it.name == *name);
            let claim_name =
                resource_claim_name.as_ref().or(made.and_then(|it| it.resource_claim_name.as_ref()));
            let claim = PodClaim { key: claim_name.map(key), template: resource_claim_template_name.clone() };
            let is_needed = claim.key.is_some() || made.is_none();
            if is_needed && needs.claims.iter().all(|other| other.key != claim.key) {
                needs.claims.push(claim);
            }
        }
        if spec.node_name.is_empty() && requests.iter().any(|(name, _)| is_device(name)) {
            for (index, container) in spec.init_containers.iter().chain(&spec.containers).enumerate() {
                let requests = container.resources.requests.amounts();
                let extended = requests.iter().filter(|&(name, count)| count > 0 && is_device(name));
                needs.extended.extend(extended.map(|(resource, count)| ExtendedRequest {
                    container: container.name.clone(),
                    index,
                    resource: resource.clone(),
                    count: count.try_into().unwrap_or(u32::MAX),
                }));
            }
        }
        needs.extended_claim =
            status.extended_resource_claim_status.as_ref().map(|it| key(&it.resource_claim_name));
        (needs != Self::default()).then(|| needs.into())
    }

    /// The keys of the claims that the pod's spec names, and that exist by now.
    pub fn claim_keys(&self) -> impl Iterator<Item = &Name> {
        self.claims.iter().filter_map(|claim| claim.key.as_ref())
    }
}
