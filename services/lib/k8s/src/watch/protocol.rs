//! The API server's list and watch protocol.
//!
//! ```text
//! List ──last page──▶ Open ──▶ Read ──ended, silent, cut off or 429──▶ Open, from the last version seen
//!  ▲ └─next page─┐      └───────┴──any other error──▶ List
//!  └─────────────┘
//! ```
//!
//! kube's own watcher hides that a quiet watch was reopened, so its users cannot tell "nothing has changed"
//! from "nothing is known".

use std::{fmt::Debug, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::{RequestError, within_deadline};

/// A watch that outlives its timeout by this much has been dropped somewhere on the network.
const OVERDUE: Duration = Duration::from_secs(5);
/// Keeps a server that ends every watch at once from being asked in a tight loop.
const REOPEN_PERIOD: Duration = Duration::from_secs(1);
const PAGE_SIZE: u32 = 500;
const PAGE_DEADLINE: Duration = Duration::from_secs(70);

pub(super) enum Step<T> {
    Page {
        objects: Vec<T>,
        first: bool,
        last: bool,
    },
    Applied(T),
    Deleted(T),
    /// The server has confirmed that the watch is open.
    Alive,
}

impl<T> Step<T> {
    pub(super) fn map<U>(self, read: impl Fn(T) -> U) -> Step<U> {
        match self {
            Self::Page { objects, first, last } => {
                Step::Page { objects: objects.into_iter().map(read).collect(), first, last }
            }
            Self::Applied(object) => Step::Applied(read(object)),
            Self::Deleted(object) => Step::Deleted(read(object)),
            Self::Alive => Step::Alive,
        }
    }
}

enum State<T> {
    List { next_page: Option<String> },
    Open,
    Read(BoxStream<'static, kube::Result<WatchEvent<T>>>),
}

struct Protocol<T> {
    api: Api<T>,
    fields: Option<String>,
    /// The server ends each watch after this.
    seconds: u32,
    state: State<T>,
    version: String,
    opened: Option<Instant>,
    last_event: Instant,
}

/// Starts with a consistent list, and never ends. The caller backs off after an error.
pub(super) fn steps<T>(
    api: Api<T>,
    fields: Option<String>,
    seconds: u32,
) -> BoxStream<'static, Result<Step<T>, RequestError>>
where
    T: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let state = State::List { next_page: None };
    let protocol = Protocol {
        api,
        fields,
        seconds,
        state,
        version: String::new(),
        opened: None,
        last_event: Instant::now(),
    };
    stream::unfold(protocol, async |mut protocol| {
        let step = match protocol.step().await {
            Err(error) if error.code() == Some(404) => Err(protocol.check_not_found(error).await),
            step => step,
        };
        Some((step, protocol))
    })
    .boxed()
}

impl<T: Resource + Clone + Debug + DeserializeOwned + Send + 'static> Protocol<T> {
    async fn step(&mut self) -> Result<Step<T>, RequestError> {
        loop {
            // A step that fails without setting the next state leads to a new list.
            match std::mem::replace(&mut self.state, State::List { next_page: None }) {
                State::List { next_page } => return self.list(next_page).await,
                State::Open => return self.open().await,
                State::Read(events) => {
                    if let Some(step) = self.read(events).await? {
                        return Ok(step);
                    }
                }
            }
        }
    }

    async fn list(&mut self, continue_token: Option<String>) -> Result<Step<T>, RequestError> {
        let first = continue_token.is_none();
        let field_selector = self.fields.clone();
        let params =
            ListParams { field_selector, continue_token, limit: Some(PAGE_SIZE), ..Default::default() };
        let page = timeout(PAGE_DEADLINE, self.api.list(&params)).await;
        let page = page.map_err(|_| RequestError::Unanswered("a page of the list did not come".into()))??;
        let next_page = page.metadata.continue_.filter(|token| !token.is_empty());
        let last = next_page.is_none();
        let version = page.metadata.resource_version.filter(|version| !version.is_empty());
        self.version = version.ok_or_else(|| RequestError::Unanswered("the list has no version".into()))?;
        self.state = if last { State::Open } else { State::List { next_page } };
        Ok(Step::Page { objects: page.items, first, last })
    }

    async fn open(&mut self) -> Result<Step<T>, RequestError> {
        if let Some(opened) = self.opened {
            sleep_until(opened + REOPEN_PERIOD).await;
        }
        self.opened = Some(Instant::now());
        let params = WatchParams { field_selector: self.fields.clone(), ..Default::default() };
        let events = within_deadline(self.api.watch(&params.timeout(self.seconds), &self.version)).await;
        self.state = State::Read(events.map_err(|error| self.resume_after(error))?.boxed());
        self.last_event = Instant::now();
        Ok(Step::Alive)
    }

    /// `None` when the watch is over.
    async fn read(
        &mut self,
        mut events: BoxStream<'static, kube::Result<WatchEvent<T>>>,
    ) -> Result<Option<Step<T>>, RequestError> {
        let silence = Duration::from_secs(self.seconds.into()) + OVERDUE;
        let event = match timeout_at(self.last_event + silence, events.next()).await {
            Ok(Some(event)) => event,
            Ok(None) => {
                self.state = State::Open;
                return Ok(None);
            }
            Err(_) => return Err(self.resume_after(RequestError::Unanswered("the watch went silent".into()))),
        };
        let version_of = |object: &T| object.meta().resource_version.clone();
        let (version, step) = match event {
            Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                (version_of(&object), Step::Applied(object))
            }
            Ok(WatchEvent::Deleted(object)) => (version_of(&object), Step::Deleted(object)),
            Ok(WatchEvent::Bookmark(bookmark)) => (Some(bookmark.metadata.resource_version), Step::Alive),
            Ok(WatchEvent::Error(status)) => return Err(self.resume_after(RequestError::Answered(status))),
            // Resuming would meet the same event again.
            Err(error @ kube::Error::SerdeError(_)) => return Err(error.into()),
            Err(error) => return Err(self.resume_after(error.into())),
        };
        self.version = version.ok_or_else(|| RequestError::Unanswered("an event has no version".into()))?;
        self.state = State::Read(events);
        self.last_event = Instant::now();
        Ok(Some(step))
    }

    /// A proxy with no backend may answer 404 too, and that must not be taken for a missing CRD.
    async fn check_not_found(&mut self, error: RequestError) -> RequestError {
        match within_deadline(self.api.clone().into_client().apiserver_version()).await {
            Ok(_) => error,
            Err(_) => RequestError::Unanswered("something else answered 404 in its place".into()),
        }
    }

    /// A watch that was refused for any cause but load is not resumed: it would be refused again.
    fn resume_after(&mut self, error: RequestError) -> RequestError {
        if error.code().is_none_or(|code| code == 429) {
            self.state = State::Open;
        }
        error
    }
}
