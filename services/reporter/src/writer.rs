//! Keeps one kind's object equal to the board. Each kind has a writer of its own, so none waits for another.

mod blame;
mod object;

use std::{sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use ullage_k8s::{Event, RequestError, Version, Watch};
use ullage_mesh::{Mesh, Pending, Retry, Span};
use ullage_model::Name;

use self::object::Object;
use crate::{
    board::{Board, Contribution},
    metrics::Writes,
    owner::Owner,
    pace::Pace,
    plan,
    registry::Reporter,
};

/// Plugins that outlived the last reporter report in this time, so that their fields do not flap.
const START_DELAY: Duration = Duration::from_millis(500);
/// After a write, changes gather for this long.
const PAUSE: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const MAX_RACES_LOST: usize = 4;
const REPAIR_BURST: u32 = 5;

pub(crate) struct Writer {
    kind: String,
    board: Board,
    owner: watch::Receiver<Owner>,
    object: Object,
    versions: Watch<Version>,
    unlisted: Option<Pending>,
    /// What the object was last made from, until someone else touches it. The server may add defaults or drop
    /// fields, so comparing with the object itself could mean writing for ever.
    settled: Option<(Vec<Contribution>, Owner)>,
    cause: Span,
    retry: Retry,
    races_lost: usize,
    repairs: Pace,
    is_contested: bool,
    not_before: Instant,
    writes: Writes,
}

impl Writer {
    pub(crate) fn new(
        mesh: &Mesh,
        client: &Client,
        node_name: &Name,
        reporter: &Arc<Reporter>,
        board: &Board,
        owner: &watch::Receiver<Owner>,
        writes: &Writes,
    ) -> Self {
        let kind = reporter.resource.kind.clone();
        Self {
            board: board.clone(),
            owner: owner.clone(),
            object: Object::new(client.clone(), reporter.clone(), node_name.clone()),
            versions: Watch::of_resource(client, reporter.resource.clone(), node_name),
            unlisted: Some(mesh.pending("the objects that it writes")),
            settled: None,
            cause: Span::default(),
            retry: Retry::new(format!("writing the {kind}"), MAX_BACKOFF),
            races_lost: 0,
            repairs: Pace::new(REPAIR_BURST),
            is_contested: false,
            not_before: Instant::now() + START_DELAY,
            writes: writes.clone(),
            kind,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut states = self.board.subscribe();
        loop {
            let inputs = (
                states.borrow_and_update().contributions(&self.kind),
                self.owner.borrow_and_update().clone(),
            );
            let is_due = self.can_write(&inputs.1) && self.settled.as_ref() != Some(&inputs);
            if is_due && Instant::now() >= self.not_before {
                self.not_before = self.attempt(inputs).await;
                continue;
            }
            tokio::select! {
                event = self.versions.next() => self.observe(event),
                _ = states.changed(), if !is_due => {}
                _ = self.owner.changed() => {}
                () = sleep_until(self.not_before), if is_due => {}
            }
        }
    }

    fn can_write(&mut self, owner: &Owner) -> bool {
        let obstacle = match owner {
            _ if !self.versions.is_served() => "its CRD is not installed",
            Owner::Deleted => "the Node was deleted",
            Owner::Unknown => "the Node has not been read yet",
            _ => return self.unlisted.is_none(),
        };
        self.board.unwritten(&self.kind, obstacle);
        self.unsettle();
        false
    }

    fn observe(&mut self, event: Event<Version>) {
        match event {
            Event::Added(Version(version)) | Event::Updated(Version(version))
                if self.object.has_seen(&version) => {}
            Event::Added(_) | Event::Updated(_) | Event::Deleted(_) => self.unsettle(),
            Event::Synced => self.unlisted = None,
            Event::Failed(error) if self.unlisted.is_some() => self.board.unwritten(&self.kind, &error),
            Event::Failed(_) | Event::Alive | Event::Skipped => {}
        }
    }

    fn unsettle(&mut self) {
        self.settled = None;
        self.object.forget();
    }

    /// Returns when the next attempt may be made.
    async fn attempt(&mut self, (contributions, owner): (Vec<Contribution>, Owner)) -> Instant {
        self.settled = None;
        if blame::refuse_excess(&self.board, &contributions) {
            return Instant::now();
        }
        let cause = self.board.take_cause(&self.kind);
        if cause.is_sampled() || !self.cause.is_sampled() {
            self.cause = cause;
        }
        let (merged, conflicts) = plan::merge(&contributions);
        match self.object.write(&merged, &owner, &self.cause).await {
            Ok(has_written) => {
                self.retry.succeeded();
                self.races_lost = 0;
                let is_repair =
                    self.board.subscribe().borrow().last_written(&self.kind) == Some(&contributions);
                self.board.written(&self.kind, &contributions, conflicts);
                (self.settled, self.cause) = (Some((contributions, owner)), Span::default());
                if !has_written {
                    return Instant::now();
                }
                self.count("written");
                Instant::now() + if is_repair { self.pause_after_repair() } else { PAUSE }
            }
            Err(error) if blame::is_rejection(&error) => {
                self.count("rejected");
                match blame::refuse_culprits(&self.board, &mut self.object, &contributions, &owner).await {
                    Ok(true) => Instant::now(),
                    Ok(false) => self.back_off(&error),
                    Err(error) => self.back_off(&error),
                }
            }
            Err(error) => {
                self.count("failed");
                self.back_off(&error)
            }
        }
    }

    /// Two writers that each undo the other must not do so as fast as they can.
    fn pause_after_repair(&mut self) -> Duration {
        self.repairs.take();
        let is_contested = !self.repairs.delay().is_zero();
        if is_contested && !self.is_contested {
            tracing::warn!(
                "something else keeps changing what is reported in the {}: is another agent running?",
                self.kind
            );
        }
        self.is_contested = is_contested;
        self.repairs.delay().max(PAUSE)
    }

    fn back_off(&mut self, error: &RequestError) -> Instant {
        self.object.forget();
        // Another writer got there first, which is no fault unless it goes on.
        if matches!(error.code(), Some(404 | 409)) && self.races_lost < MAX_RACES_LOST {
            self.races_lost += 1;
            return self.retry.pause().deadline();
        }
        self.board.unwritten(&self.kind, &error.to_string());
        self.retry.failed(&error.to_string()).deadline()
    }

    fn count(&self, outcome: &str) {
        self.writes.get_or_create(&[("kind", self.kind.clone()), ("outcome", outcome.into())]).inc();
    }
}
