//! Lists objects without holding all of them at once.

use std::fmt::Debug;

use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ullage_k8s::{RequestError, within_deadline};

pub(crate) const PAGE_LEN: u32 = 500;

/// Calls `take` with each object that `params` selects.
pub(crate) async fn each<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    params: ListParams,
    mut take: impl FnMut(K),
) -> Result<(), RequestError> {
    let mut params = params.limit(PAGE_LEN);
    loop {
        let page = within_deadline(api.list(&params)).await?;
        page.items.into_iter().for_each(&mut take);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Calls `take` with each object, as a file would have it.
pub(crate) async fn each_as_json(
    api: &Api<DynamicObject>,
    resource: &ApiResource,
    mut take: impl FnMut(Value),
) -> Result<(), RequestError> {
    each(api, ListParams::default(), |object| {
        let mut object = json!(object);
        object["apiVersion"] = json!(resource.api_version);
        object["kind"] = json!(resource.kind);
        take(object);
    })
    .await
}
