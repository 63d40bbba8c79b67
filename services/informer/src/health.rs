//! The health of a data source, such as a watch or the kubelet's socket.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use ullage_mesh::clip;
use ullage_proto::informer::Source;

/// How long calls and other sources wait for a source whose first read hangs.
pub(crate) const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether one source has been read, how long ago, and why it is failing.
#[derive(Clone, Debug)]
pub(crate) struct Health {
    name: &'static str,
    needs_kubelet: bool,
    started: Instant,
    /// When the source was last known to be current. `None` until it has been read completely.
    confirmed: Option<Instant>,
    error: Option<String>,
}

impl Health {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, needs_kubelet: false, started: Instant::now(), confirmed: None, error: None }
    }

    /// For a source that a machine without a kubelet lacks.
    pub(crate) fn of_kubelet(name: &'static str) -> Self {
        Self { needs_kubelet: true, ..Self::new(name) }
    }

    pub(crate) fn succeeded(&mut self) {
        self.confirmed = Some(Instant::now());
        self.error = None;
    }

    pub(crate) fn failed(&mut self, error: &str) {
        self.error = Some(clip(error));
    }

    /// As [`succeeded`](Self::succeeded) or [`failed`](Self::failed), and logs a change of error.
    pub(crate) fn record<T>(&mut self, outcome: Result<T, String>) -> Option<T> {
        let source = self.name;
        match outcome.map_err(|error| clip(&error)) {
            Ok(value) => {
                if self.error.is_some() {
                    tracing::info!(source, "a source works now");
                }
                self.succeeded();
                return Some(value);
            }
            Err(error) if self.error.as_ref() == Some(&error) => {}
            Err(error) => {
                tracing::warn!(source, error, "cannot read a source; the others are still served");
                self.error = Some(error);
            }
        }
        None
    }

    /// Makes this no fresher and no healthier than a `part` that it depends on.
    pub(crate) fn limit_to(&mut self, part: &Self) {
        if part.is_synced() {
            self.confirmed = self.confirmed.min(part.confirmed);
        }
        if self.error.is_none() {
            self.error.clone_from(&part.error);
        }
    }

    pub(crate) fn renamed(&self, name: &'static str) -> Self {
        Self { name, ..self.clone() }
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.confirmed.is_some()
    }

    /// Whether the first read has succeeded, failed or timed out, so that callers need not wait for it any longer.
    pub(crate) fn is_done_waiting(&self) -> bool {
        self.is_synced() || self.error.is_some() || self.started.elapsed() >= FIRST_READ_TIMEOUT
    }

    pub(crate) fn describe(&self) -> Source {
        let error = match &self.error {
            Some(error) => error.clone(),
            None if !self.is_synced() && self.is_done_waiting() => "no answer yet".into(),
            None => String::new(),
        };
        Source {
            name: self.name.into(),
            synced: self.is_synced(),
            age: self.confirmed.and_then(|at| at.elapsed().try_into().ok()),
            error,
            needs_kubelet: self.needs_kubelet,
        }
    }

    /// The description, or an error if the source has never been read.
    pub(crate) fn require(&self) -> Result<Source, Status> {
        match self.describe() {
            source if source.synced => Ok(source),
            Source { name, error, .. } => Err(Status::unavailable(format!("{name} was never read: {error}"))),
        }
    }
}

/// The last good value of a source, and the source's health.
#[derive(Clone, Debug)]
pub(crate) struct WithHealth<T> {
    pub(crate) value: T,
    pub(crate) health: Health,
}

impl<T: Default> WithHealth<T> {
    pub(crate) fn new(health: Health) -> Self {
        Self { value: T::default(), health }
    }

    /// Records the outcome of a read. A failure keeps the last good value.
    pub(crate) fn record(&mut self, outcome: Result<T, String>) {
        if let Some(value) = self.health.record(outcome) {
            self.value = value;
        }
    }
}
