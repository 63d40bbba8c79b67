//! The watch loop: list, watch, and list again, as one stream of whole truths.
//!
//! kube's watcher does the protocol. This adds what a consumer needs to mirror a kind: deletes for objects
//! that vanished between lists, backoff, a deadline on lists, and CRDs that come and go.

use std::{collections::VecDeque, pin::Pin, time::Duration};

use foldhash::HashSet;
use futures::{StreamExt, stream::BoxStream};
use kube::{Api, Client, runtime::watcher};
use tokio::time::{Instant, Sleep, timeout_at};
use ullage_mesh::Retry;
use ullage_model::Name;

use crate::{Kind, Object, RequestError};

/// The server ends each watch after this, and one that stays silent for 5 s more is reopened.
const WATCH_SECONDS: u32 = 55;
const LIST_PAGE_DEADLINE: Duration = Duration::from_secs(70);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

type Raw<K> = Object<<K as Kind>::Spec, <K as Kind>::Status>;

/// What a [`Watch`] yields.
#[derive(Debug)]
pub enum Event<K> {
    /// An object exists, with this content.
    Applied(K),
    /// The object with this [key](Kind::key) is gone, or can no longer be read.
    Deleted(Name),
    /// The events so far add up to a consistent list, taken after the last [`relist`](Watch::relist).
    Synced,
    /// The watch failed, and will be retried. Already logged.
    Failed(String),
}

/// Follows all objects of one kind, for ever.
pub struct Watch<K: Kind> {
    api: Api<Raw<K>>,
    config: watcher::Config,
    stream: BoxStream<'static, watcher::Result<watcher::Event<Raw<K>>>>,
    known: HashSet<Name>,
    /// While listing: the keys listed so far, and when to give up on the next page.
    listing: Option<(HashSet<Name>, Instant)>,
    ready: VecDeque<Event<K>>,
    retry: Retry,
    backoff: Option<Pin<Box<Sleep>>>,
    served: bool,
}

impl<K: Kind> Watch<K> {
    /// Every object in the cluster.
    pub fn all(client: &Client) -> Self {
        Self::new(Api::all_with(client.clone(), &K::resource()), watcher::Config::default())
    }

    /// Every object in the client's namespace.
    pub fn in_own_namespace(client: &Client) -> Self {
        Self::new(Api::default_namespaced_with(client.clone(), &K::resource()), watcher::Config::default())
    }

    /// The objects whose `field` is `value`.
    pub fn with_field(client: &Client, field: &str, value: &str) -> Self {
        let config = watcher::Config::default().fields(&format!("{field}={value}"));
        Self::new(Api::all_with(client.clone(), &K::resource()), config)
    }

    fn new(api: Api<Raw<K>>, config: watcher::Config) -> Self {
        let config = config.timeout(WATCH_SECONDS);
        Self {
            stream: watcher(api.clone(), config.clone()).boxed(),
            api,
            config,
            known: HashSet::default(),
            listing: None,
            ready: VecDeque::new(),
            retry: Retry::new(format!("watching {}", K::resource().plural), MAX_BACKOFF),
            backoff: None,
            served: true,
        }
    }

    /// Starts over with a consistent list.
    pub fn relist(&mut self) {
        self.ready.retain(|event| !matches!(event, Event::Synced));
        self.restart();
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
            let item = match self.listing {
                Some((_, deadline)) => timeout_at(deadline, self.stream.next()).await.ok().flatten(),
                None => self.stream.next().await,
            };
            match item {
                Some(Ok(event)) => self.step(event),
                Some(Err(error)) => self.recover(error),
                None => {
                    self.restart();
                    self.fail("a page of the list did not come".into());
                }
            }
        }
    }

    fn restart(&mut self) {
        self.stream = watcher(self.api.clone(), self.config.clone()).boxed();
        self.listing = None;
    }

    fn step(&mut self, event: watcher::Event<Raw<K>>) {
        let page_deadline = || Instant::now() + LIST_PAGE_DEADLINE;
        match event {
            watcher::Event::Init => self.listing = Some((HashSet::default(), page_deadline())),
            watcher::Event::InitApply(object) => {
                if let Some((listed, deadline)) = &mut self.listing {
                    listed.insert(K::key(&object.metadata));
                    *deadline = page_deadline();
                }
                self.apply(object);
            }
            watcher::Event::InitDone => {
                if !std::mem::replace(&mut self.served, true) {
                    tracing::info!("the API server now serves {}", K::resource().plural);
                }
                self.retry.succeeded();
                let (listed, _) = self.listing.take().unzip();
                self.sweep(&listed.unwrap_or_default());
            }
            watcher::Event::Apply(object) => {
                self.retry.succeeded();
                self.apply(object);
            }
            watcher::Event::Delete(object) => self.delete(K::key(&object.metadata)),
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
                let (kind, error) = (K::resource().kind, ullage_mesh::clip(&error));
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

    fn recover(&mut self, error: watcher::Error) {
        use watcher::Error::*;
        self.listing = None;
        let error = match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => RequestError::Answered(status),
            NoResourceVersion => RequestError::Unanswered(error.to_string()),
        };
        // A watch that was answered with an error is not resumed: the same request would fail the same way.
        if error.code().is_some_and(|code| code != 429) {
            self.restart();
        }
        match error.code() {
            Some(404) => self.not_served(),
            Some(410) => self.backoff = Some(Box::pin(self.retry.pause())),
            _ => self.fail(error.to_string()),
        }
    }

    /// A missing CRD is an empty list, which is tried again until the CRD is installed.
    fn not_served(&mut self) {
        if std::mem::replace(&mut self.served, false) {
            let kind = K::resource().kind;
            tracing::warn!("the {kind} CRD is not installed, so its features are off (see `ullage crds`)");
            self.sweep(&HashSet::default());
        }
        self.backoff = Some(Box::pin(self.retry.pause()));
    }

    fn fail(&mut self, error: String) {
        self.backoff = Some(Box::pin(self.retry.failed(&error)));
        self.ready.push_back(Event::Failed(error));
    }
}
