//! Lists and watches one kind, and lists again when the watch expires.
//!
//! On top of the protocol, this adds what a consumer needs to mirror a kind: deletes for objects that
//! vanished between lists, backoff, objects that cannot be read, and CRDs that come and go.

mod protocol;
mod tracker;

use std::{fmt::Debug, pin::Pin, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use kube::{Api, Client, Resource, api::ApiResource, core::DynamicResourceScope};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Sleep;
use ullage_mesh::{Retry, clip};
use ullage_model::Name;

use self::{
    protocol::Step,
    tracker::{KeyTracker, Read},
};
use crate::{Decode, Kind, Object, RequestError, devices};

/// The built-in API groups that Ullage watches. A 404 for one of these never means a missing CRD.
const BUILT_IN_GROUPS: [&str; 7] =
    ["", "apps", "batch", "coordination.k8s.io", "policy", "scheduling.k8s.io", "storage.k8s.io"];
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const DEFAULT_SECONDS: u32 = 55;

/// What a [`Watch`] yields.
#[derive(Debug)]
pub enum Event<K> {
    /// An object was added.
    Added(K),
    /// A known object has this content, which may be unchanged.
    Updated(K),
    /// The object with this [key](Decode::key) is gone, or can no longer be read.
    Deleted(Name),
    /// An object cannot be read, and counts as absent. Already logged.
    Skipped,
    /// The events so far add up to a consistent list, taken after the last [`relist`](Watch::relist).
    Synced,
    /// Nothing has changed, and the API server has just confirmed it. Comes whenever the watch is reopened.
    Alive,
    /// The watch failed, and will be retried. Already logged.
    Failed(String),
}

type Steps<K> = BoxStream<'static, Result<Step<Read<K>>, RequestError>>;

/// Lists and watches the objects of one kind for ever, like client-go's reflector.
pub struct Watch<K> {
    client: Client,
    resource: ApiResource,
    namespace: Option<String>,
    fields: Option<String>,
    seconds: u32,
    /// Objects are parsed one by one, which is slower, because an invalid one has failed a whole list.
    decodes_individually: bool,
    /// `None` when a list is due.
    steps: Option<Steps<K>>,
    tracker: KeyTracker<K>,
    retry: Retry,
    backoff: Option<Pin<Box<Sleep>>>,
    served: bool,
    /// A list has been asked for, which a kind that is not served owes too.
    is_list_due: bool,
}

impl<K: Kind> Watch<K> {
    /// Every object in the cluster.
    pub fn all(client: &Client) -> Self {
        Self::new(client, K::resource(), None, None)
    }

    /// Every object in the client's namespace.
    pub fn in_own_namespace(client: &Client) -> Self {
        Self::new(client, K::resource(), Some(client.default_namespace()), None)
    }

    /// The objects whose `field` is `value`.
    pub fn with_field(client: &Client, field: &str, value: &str) -> Self {
        Self::new(client, K::resource(), None, Some((field, value)))
    }

    /// The one object with this namespace and name.
    pub fn named(client: &Client, namespace: &str, name: &str) -> Self {
        Self::new(client, K::resource(), Some(namespace), Some(("metadata.name", name)))
    }
}

impl<K: Decode> Watch<K> {
    /// The one object with this name, of a kind that has no namespaces.
    pub fn of_resource(client: &Client, resource: ApiResource, name: &str) -> Self {
        Self::new(client, resource, None, Some(("metadata.name", name)))
    }

    fn new(
        client: &Client,
        resource: ApiResource,
        namespace: Option<&str>,
        field: Option<(&str, &str)>,
    ) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.map(Into::into),
            fields: field.map(|(field, value)| format!("{field}={}", escaped(value))),
            seconds: DEFAULT_SECONDS,
            decodes_individually: false,
            steps: None,
            tracker: KeyTracker::default(),
            retry: Retry::new(format!("watching {}", resource.plural), MAX_BACKOFF),
            resource,
            backoff: None,
            served: true,
            is_list_due: false,
        }
    }

    /// Reopens the watch after this many seconds, instead of 55. A silently dropped watch is noticed 5 s after that.
    #[must_use]
    pub fn reopened_every(self, seconds: u32) -> Self {
        Self { seconds, ..self }
    }

    /// Starts over with a consistent list.
    pub fn relist(&mut self) {
        self.tracker.discard_synced();
        self.steps = None;
        self.is_list_due = true;
        if !self.served {
            self.backoff = None;
        }
    }

    /// False while the kind's CRD is known to be missing.
    pub fn is_served(&self) -> bool {
        self.served
    }

    /// The next event. Safe to cancel.
    pub async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(event) = self.tracker.pop() {
                return event;
            }
            if let Some(backoff) = &mut self.backoff {
                backoff.await;
                self.backoff = None;
            }
            let steps = match self.steps.take() {
                Some(steps) => steps,
                None if K::IS_FLAT => self.start(|object| K::decode(Object::flat(object).typed()?)),
                None if self.decodes_individually => {
                    self.start(|object: Object<Value, Value>| K::decode(object.typed()?))
                }
                None => self.start(K::decode),
            };
            match self.steps.insert(steps).next().await {
                Some(Ok(step)) => self.step(step),
                Some(Err(error)) => self.recover(&error),
                None => self.relist(),
            }
        }
    }

    /// Every event, for ever.
    pub fn into_stream(self) -> impl Stream<Item = Event<K>> {
        futures::stream::unfold(self, async |mut watch| Some((watch.next().await, watch)))
    }

    fn start<T>(&self, decode: fn(T) -> Result<K, String>) -> Steps<K>
    where
        T: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
        T: Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
            None => Api::all_with(self.client.clone(), &self.resource),
        };
        let kind = self.resource.kind.clone();
        let read = move |object: T| {
            let key = K::key(object.meta());
            let decoded = decode(object);
            if let Err(error) = &decoded {
                tracing::warn!(
                    kind,
                    key = key.as_str(),
                    error = clip(error),
                    "skipping an object that cannot be read"
                );
            }
            (key, decoded)
        };
        protocol::steps(api, self.fields.clone(), self.seconds).map_ok(move |step| step.map(&read)).boxed()
    }

    fn step(&mut self, step: Step<Read<K>>) {
        match step {
            Step::Page { .. } if !self.served => {
                self.served = true;
                tracing::info!("the API server now serves {}", self.resource.plural);
            }
            // A list alone does not end the backoff, as each watch after it may be refused.
            Step::Alive => self.retry.succeeded(),
            _ => {}
        }
        self.tracker.step(step);
    }

    fn recover(&mut self, error: &RequestError) {
        match error.code() {
            Some(404) if !BUILT_IN_GROUPS.contains(&self.resource.group.as_str()) => self.not_served(),
            Some(410) => self.backoff = Some(Box::pin(self.retry.pause())),
            _ if matches!(error, RequestError::Undecodable(error) if error.is_data())
                && !self.decodes_individually =>
            {
                self.decodes_individually = true;
                self.relist();
            }
            _ => {
                self.backoff = Some(Box::pin(self.retry.failed(&error.to_string())));
                self.tracker.push(Event::Failed(error.to_string()));
            }
        }
    }

    /// A missing CRD is an empty list, which is tried again until the CRD is installed.
    fn not_served(&mut self) {
        let ApiResource { kind, group, api_version, .. } = &self.resource;
        if self.served && group != devices::GROUP {
            tracing::warn!(
                "the {kind} CRD of {group} is not installed, so its features are off (see `ullage crds`)"
            );
        } else if self.served && kind == "DeviceClass" {
            // One line stands for the whole group. DeviceTaintRules came to it later than the other kinds.
            tracing::warn!(
                "the API server does not serve {api_version}, so ResourceClaims are off; they need Kubernetes 1.34"
            );
        }
        if std::mem::take(&mut self.served) | std::mem::take(&mut self.is_list_due) {
            self.tracker.step(Step::Page { objects: Vec::new(), first: true, last: true });
        }
        self.tracker.step(Step::Alive);
        self.backoff = Some(Box::pin(self.retry.pause()));
    }
}

/// A value as a field selector spells it.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=")
}
