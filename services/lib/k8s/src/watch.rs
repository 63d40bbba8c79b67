//! The watch loop: list, watch, and list again, as one stream of whole truths.
//!
//! On top of the protocol, this adds what a consumer needs to mirror a kind: deletes for objects that
//! vanished between lists, backoff, and CRDs that come and go.

mod protocol;

use std::{collections::VecDeque, pin::Pin, time::Duration};

use foldhash::HashSet;
use futures::{Stream, StreamExt, stream::BoxStream};
use kube::{Api, Client, api::ApiResource};
use tokio::time::Sleep;
use ullage_mesh::Retry;
use ullage_model::Name;

use self::protocol::Step;
use crate::{Decode, Kind, Object, RequestError};

/// Those that are watched here. Their kinds cannot be missing.
const BUILT_IN_GROUPS: [&str; 2] = ["", "coordination.k8s.io"];
const MAX_BACKOFF: Duration = Duration::from_secs(5);

type Raw<K> = Object<<K as Decode>::Spec, <K as Decode>::Status>;

/// What a [`Watch`] yields.
#[derive(Debug)]
pub enum Event<K> {
    /// An object exists, with this content.
    Applied(K),
    /// The object with this [key](Decode::key) is gone, or can no longer be read.
    Deleted(Name),
    /// The events so far add up to a consistent list, taken after the last [`relist`](Watch::relist).
    Synced,
    /// Nothing has changed, and the API server has just confirmed it. Comes at least once a minute.
    Alive,
    /// The watch failed, and will be retried. Already logged.
    Failed(String),
}

/// Follows all objects of one kind, for ever.
pub struct Watch<K: Decode> {
    resource: ApiResource,
    api: Api<Raw<K>>,
    fields: Option<String>,
    steps: BoxStream<'static, Result<Step<Raw<K>>, RequestError>>,
    known: HashSet<Name>,
    /// The keys in the pages so far of a list that is under way.
    listed: HashSet<Name>,
    ready: VecDeque<Event<K>>,
    retry: Retry,
    backoff: Option<Pin<Box<Sleep>>>,
    served: bool,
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
        let api = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        let fields = field.map(|(field, value)| format!("{field}={}", escaped(value)));
        Self {
            steps: protocol::steps(api.clone(), fields.clone()),
            api,
            fields,
            known: HashSet::default(),
            listed: HashSet::default(),
            ready: VecDeque::new(),
            retry: Retry::new(format!("watching {}", resource.plural), MAX_BACKOFF),
            resource,
            backoff: None,
            served: true,
        }
    }

    /// Starts over with a consistent list.
    pub fn relist(&mut self) {
        self.ready.retain(|event| !matches!(event, Event::Synced));
        self.steps = protocol::steps(self.api.clone(), self.fields.clone());
    }

    /// False while the kind's CRD is known to be missing.
    pub fn is_served(&self) -> bool {
        self.served
    }

    /// The next event. Safe to cancel.
    pub async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            if let Some(backoff) = &mut self.backoff {
                backoff.await;
                self.backoff = None;
            }
            match self.steps.next().await {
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

    fn step(&mut self, step: Step<Raw<K>>) {
        match step {
            Step::Page { objects, first, last } => {
                if first {
                    self.listed.clear();
                }
                self.listed.extend(objects.iter().map(|object| K::key(&object.metadata)));
                objects.into_iter().for_each(|object| self.apply(object));
                if last {
                    if !std::mem::replace(&mut self.served, true) {
                        tracing::info!("the API server now serves {}", self.resource.plural);
                    }
                    let listed = std::mem::take(&mut self.listed);
                    self.sweep(&listed);
                }
            }
            Step::Applied(object) => self.apply(object),
            Step::Deleted(object) => self.delete(K::key(&object.metadata)),
            // A list alone does not end the backoff, as each watch after it may be refused.
            Step::Alive => {
                self.retry.succeeded();
                self.ready.push_back(Event::Alive);
            }
        }
    }

    fn apply(&mut self, object: Raw<K>) {
        let key = K::key(&object.metadata);
        match K::decode(object) {
            Ok(decoded) => {
                self.known.insert(key);
                self.ready.push_back(Event::Applied(decoded));
            }
            Err(error) => {
                let (kind, error) = (&self.resource.kind, ullage_mesh::clip(&error));
                tracing::warn!(kind, key = key.as_str(), error, "skipping an object that cannot be read");
                self.delete(key);
            }
        }
    }

    fn delete(&mut self, key: Name) {
        if self.known.remove(&key) {
            self.ready.push_back(Event::Deleted(key));
        }
    }

    /// Ends a list. The API server sends no delete for what vanished while nobody watched.
    fn sweep(&mut self, listed: &HashSet<Name>) {
        self.ready.extend(self.known.extract_if(|key| !listed.contains(key)).map(Event::Deleted));
        self.ready.push_back(Event::Synced);
    }

    fn recover(&mut self, error: &RequestError) {
        match error.code() {
            Some(404) if !BUILT_IN_GROUPS.contains(&self.resource.group.as_str()) => self.not_served(),
            Some(410) => self.backoff = Some(Box::pin(self.retry.pause())),
            _ => self.fail(error.to_string()),
        }
    }

    /// A missing CRD is an empty list, which is tried again until the CRD is installed.
    fn not_served(&mut self) {
        if std::mem::replace(&mut self.served, false) {
            let kind = &self.resource.kind;
            tracing::warn!("the {kind} CRD is not installed, so its features are off (see `ullage crds`)");
            self.sweep(&HashSet::default());
        }
        self.ready.push_back(Event::Alive);
        self.backoff = Some(Box::pin(self.retry.pause()));
    }

    fn fail(&mut self, error: String) {
        self.backoff = Some(Box::pin(self.retry.failed(&error)));
        self.ready.push_back(Event::Failed(error));
    }
}

/// A value as a field selector spells it.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=")
}
