//! Installs CRDs, and waits until they are served.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    error::{During, Error},
    process::POLL_INTERVAL,
};

const SERVING_TIME: Duration = Duration::from_secs(60);

pub(crate) async fn install(client: &Client, yaml: &str) -> Result<(), Error> {
    let api = Api::<Crd>::all(client.clone());
    let params = PatchParams::apply("ullage-sandbox").force();
    let documents = parse(yaml)?;
    for (name, document) in &documents {
        api.patch(name, &params, &Patch::Apply(document)).await.during(format!("apply the CRD {name}"))?;
    }
    let deadline = Instant::now() + SERVING_TIME;
    for (name, _) in documents {
        loop {
            let crd = api.get(&name).await.during(format!("read the CRD {name}"))?;
            match check_served(client, &crd).await {
                Ok(()) => break,
                Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                Err(state) => return Err(Error::CrdNotServed { name, within: SERVING_TIME, state }),
            }
        }
    }
    Ok(())
}

/// Each CRD's name and document. Documents stay untyped, so that the API server sees them as written.
fn parse(yaml: &str) -> Result<Vec<(String, Value)>, Error> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(yaml).map_err(|error| Error::InvalidCrds(error.to_string()))?;
    let mut named = Vec::new();
    for (number, document) in (1..).zip(documents.into_iter().filter(|document| !document.is_null())) {
        if document["kind"] != "CustomResourceDefinition" {
            return Err(Error::InvalidCrds(format!("document {number} has another kind")));
        }
        let Some(name) = document["metadata"]["name"].as_str() else {
            return Err(Error::InvalidCrds(format!("document {number} has no name")));
        };
        named.push((name.to_owned(), document));
    }
    Ok(named)
}

/// Discovery and the handlers each learn of a CRD a moment after it is established.
async fn check_served(client: &Client, crd: &Crd) -> Result<(), String> {
    let conditions = crd.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    if !conditions.iter().any(|condition| condition.type_ == "Established" && condition.status == "True") {
        let messages: Vec<_> =
            conditions.iter().filter_map(|condition| condition.message.as_deref()).collect();
        return Err(format!("it is not established ({})", messages.join("; ")));
    }
    let (group, names) = (&crd.spec.group, &crd.spec.names);
    for version in crd.spec.versions.iter().filter(|version| version.served) {
        let kind = GroupVersionKind::gvk(group, &version.name, &names.kind);
        let resource = ApiResource::from_gvk_with_plural(&kind, &names.plural);
        let discovered = client
            .list_api_group_resources(&resource.api_version)
            .await
            .map_err(|error| error.to_string())?;
        if !discovered.resources.iter().any(|found| found.name == names.plural) {
            return Err(format!("discovery does not list {} in {}", crd.name_any(), version.name));
        }
        let objects = Api::<DynamicObject>::all_with(client.clone(), &resource);
        objects.list(&ListParams::default().limit(1)).await.map_err(|error| error.to_string())?;
    }
    Ok(())
}
