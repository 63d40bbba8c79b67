//! Keeps one kind's object in sync with the report store. Each kind has a writer of its own, so none waits for
//! another.

mod object;
mod rejection;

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
    desired,
    metrics::Writes,
    owner::Owner,
    rate_limit::RateLimiter,
    registry::Reporter,
    store::{Contribution, ReportStore},
};

/// The first write waits this long for plugins that outlived the last reporter, so that their fields do not flap.
const START_DELAY: Duration = Duration::from_millis(500);
/// After a write, changes are batched for this long.
const PAUSE: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// This many 404s and 409s in a row are retried without reporting an error.
const MAX_QUIET_CONFLICTS: usize = 4;
/// How often what another writer has changed is rewritten before the rate limit applies.
const REWRITE_BURST: u32 = 5;

/// The controller for one object. It writes when the reports, the owner or the object itself change.
pub(crate) struct Writer {
    kind: String,
    store: ReportStore,
    owner: watch::Receiver<Owner>,
    object: Object,
    versions: Watch<Version>,
    /// Keeps the reporter from being ready until the object has been listed.
    awaiting_list: Option<Pending>,
    /// The inputs of the last write, until someone else changes the object. The server may add defaults or drop
    /// fields, so comparing with the object itself could mean writing for ever.
    synced_inputs: Option<(Vec<Contribution>, Owner)>,
    parent_span: Span,
    retry: Retry,
    write_conflicts: usize,
    rewrite_limit: RateLimiter,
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
        store: &ReportStore,
        owner: &watch::Receiver<Owner>,
        writes: &Writes,
    ) -> Self {
        let kind = reporter.resource.kind.clone();
        Self {
            store: store.clone(),
            owner: owner.clone(),
            object: Object::new(client.clone(), reporter.clone(), node_name.clone()),
            versions: Watch::of_resource(client, reporter.resource.clone(), node_name),
            awaiting_list: Some(mesh.pending("the objects that it writes")),
            synced_inputs: None,
            parent_span: Span::default(),
            retry: Retry::new(format!("writing the {kind}"), MAX_BACKOFF),
            write_conflicts: 0,
            rewrite_limit: RateLimiter::new(REWRITE_BURST),
            is_contested: false,
            not_before: Instant::now() + START_DELAY,
            writes: writes.clone(),
            kind,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut states = self.store.subscribe();
        loop {
            let inputs = (
                states.borrow_and_update().contributions(&self.kind),
                self.owner.borrow_and_update().clone(),
            );
            let is_due = self.can_write(&inputs.1) && self.synced_inputs.as_ref() != Some(&inputs);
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
        let why = match owner {
            _ if !self.versions.is_served() => "the CRD is not installed",
            Owner::Deleted => "the Node was deleted",
            Owner::Unknown => "the Node has not been read yet",
            _ => return self.awaiting_list.is_none(),
        };
        self.store.record_write_error(&self.kind, why);
        self.invalidate();
        false
    }

    fn observe(&mut self, event: Event<Version>) {
        match event {
            Event::Added(Version(version)) | Event::Updated(Version(version))
                if self.object.has_seen(&version) => {}
            Event::Added(_) | Event::Updated(_) | Event::Deleted(_) => self.invalidate(),
            Event::Synced => self.awaiting_list = None,
            Event::Failed(error) if self.awaiting_list.is_some() => {
                self.store.record_write_error(&self.kind, &error)
            }
            Event::Failed(_) | Event::Alive | Event::Skipped => {}
        }
    }

    fn invalidate(&mut self) {
        self.synced_inputs = None;
        self.object.invalidate();
    }

    /// Returns when the next attempt may be made.
    async fn attempt(&mut self, (contributions, owner): (Vec<Contribution>, Owner)) -> Instant {
        self.synced_inputs = None;
        if rejection::refuse_oversized(&self.store, &contributions) {
            return Instant::now();
        }
        let parent_span = self.store.take_parent_span(&self.kind);
        if parent_span.is_sampled() || !self.parent_span.is_sampled() {
            self.parent_span = parent_span;
        }
        let (merged, conflicts) = desired::merge(&contributions);
        match self.object.write(&merged, &owner, &self.parent_span).await {
            Ok(has_written) => {
                self.retry.succeeded();
                self.write_conflicts = 0;
                let is_rewrite =
                    self.store.subscribe().borrow().last_written(&self.kind) == Some(&contributions);
                self.store.record_write(&self.kind, &contributions, conflicts);
                self.synced_inputs = Some((contributions, owner));
                self.parent_span = Span::default();
                if !has_written {
                    return Instant::now();
                }
                self.count("written");
                Instant::now() + if is_rewrite { self.pause_after_rewrite() } else { PAUSE }
            }
            Err(error) if rejection::is_rejection(&error) => {
                self.count("rejected");
                match rejection::refuse_rejected(&self.store, &mut self.object, &contributions, &owner).await
                {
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
    fn pause_after_rewrite(&mut self) -> Duration {
        self.rewrite_limit.take();
        let is_contested = !self.rewrite_limit.delay().is_zero();
        if is_contested && !self.is_contested {
            tracing::warn!(
                "something else keeps changing what is reported in the {}: is another agent running?",
                self.kind
            );
        }
        self.is_contested = is_contested;
        self.rewrite_limit.delay().max(PAUSE)
    }

    fn back_off(&mut self, error: &RequestError) -> Instant {
        self.object.invalidate();
        // A conflict with another writer is not an error unless it keeps happening.
        if matches!(error.code(), Some(404 | 409)) && self.write_conflicts < MAX_QUIET_CONFLICTS {
            self.write_conflicts += 1;
            return self.retry.pause().deadline();
        }
        self.store.record_write_error(&self.kind, &error.to_string());
        self.retry.failed(&error.to_string()).deadline()
    }

    fn count(&self, outcome: &str) {
        self.writes.get_or_create(&[("kind", self.kind.clone()), ("outcome", outcome.into())]).inc();
    }
}
