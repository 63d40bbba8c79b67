//! How a source is doing.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use ullage_mesh::clip;
use ullage_proto::informer::Source;

/// How long a first attempt that hangs may hold up the calls and the sources that would like its result.
pub(crate) const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Health {
    name: &'static str,
    needs_kubelet: bool,
    started: Instant,
    /// When it was last known to be current. `None` until it has been read whole.
    confirmed: Option<Instant>,
    error: String,
}

impl Health {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, needs_kubelet: false, started: Instant::now(), confirmed: None, error: String::new() }
    }

    /// For a source that a machine without a kubelet lacks.
    pub(crate) fn of_kubelet(name: &'static str) -> Self {
        Self { needs_kubelet: true, ..Self::new(name) }
    }

    pub(crate) fn succeeded(&mut self) {
        self.confirmed = Some(Instant::now());
        self.error.clear();
    }

    pub(crate) fn failed(&mut self, error: &str) {
        self.error = clip(error);
    }

    /// As [`succeeded`](Self::succeeded) or [`failed`](Self::failed), and logs what is news.
    pub(crate) fn record<T>(&mut self, outcome: Result<T, String>) -> Option<T> {
        let source = self.name;
        match outcome.map_err(|error| clip(&error)) {
            Ok(value) => {
                if !self.error.is_empty() {
                    tracing::info!(source, "a source works now");
                }
                self.succeeded();
                return Some(value);
            }
            Err(error) if error == self.error => {}
            Err(error) => {
                tracing::warn!(source, error, "cannot read a source; the others are still served");
                self.error = error;
            }
        }
        None
    }

    /// Makes this no fresher and no healthier than a `part` that it rests on.
    pub(crate) fn limit_to(&mut self, part: &Self) {
        if part.is_synced() {
            self.confirmed = self.confirmed.min(part.confirmed);
        }
        if self.error.is_empty() {
            self.error.clone_from(&part.error);
        }
    }

    pub(crate) fn renamed(&self, name: &'static str) -> Self {
        Self { name, ..self.clone() }
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.confirmed.is_some()
    }

    /// The first attempt has ended, one way or the other, or is not worth waiting for any longer.
    pub(crate) fn is_done_waiting(&self) -> bool {
        self.is_synced() || !self.error.is_empty() || self.started.elapsed() >= FIRST_READ_TIMEOUT
    }

    pub(crate) fn describe(&self) -> Source {
        let overdue = !self.is_synced() && self.error.is_empty() && self.is_done_waiting();
        Source {
            name: self.name.into(),
            synced: self.is_synced(),
            age: self.confirmed.and_then(|at| at.elapsed().try_into().ok()),
            error: if overdue { "no answer yet".into() } else { self.error.clone() },
            needs_kubelet: self.needs_kubelet,
        }
    }

    /// The description, or why there is nothing to serve.
    pub(crate) fn require(&self) -> Result<Source, Status> {
        match self.describe() {
            source if source.synced => Ok(source),
            Source { name, error, .. } => Err(Status::unavailable(format!("{name} was never read: {error}"))),
        }
    }
}

/// The last good value of a source.
#[derive(Clone, Debug)]
pub(crate) struct WithHealth<T> {
    pub(crate) value: T,
    pub(crate) health: Health,
}

impl<T: Default> WithHealth<T> {
    pub(crate) fn new(health: Health) -> Self {
        Self { value: T::default(), health }
    }

    /// A failure keeps the value.
    pub(crate) fn record(&mut self, outcome: Result<T, String>) {
        if let Some(value) = self.health.record(outcome) {
            self.value = value;
        }
    }
}
