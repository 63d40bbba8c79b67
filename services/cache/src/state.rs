//! Everything that the cache knows and decides, with no I/O and with time passed in.
//!
//! Every replica keeps the [`Picture`] of the cluster and the [`Roster`] of its own pods. Only the leader has
//! a [`Leader`], with the queue and the holds. It is built from the roster when a term begins and dropped when
//! the term ends, so nothing carries over from one term to the next.

mod leader;
mod offers;
mod picture;
mod roster;
#[cfg(test)]
mod tests;

use tokio::time::Instant;
use tonic::Status;
use ullage_k8s::{Event, Pod};
use ullage_model::{Change, Name, Occupant};
use ullage_proto::cache::{Hello, Redirect, WorkResponse, work_response::Greeting};

pub(crate) use self::leader::{
    Bind, BindResult, MAX_WINDOW, Notice, NoticeOutcome, NoticeResult, Outbox, SchedulerId,
};
use self::{leader::Leader, offers::Offers, picture::Picture, roster::Roster};
use crate::{actor::Input, election::Standing, feed::Feed, metrics::Metrics};

/// Which kinds have been listed and applied.
#[derive(Default)]
struct Listed {
    nodes: bool,
    reports: bool,
    leases: bool,
    pods: bool,
    /// The latest term in which the pods were.
    pods_in_term: Option<u64>,
}

pub(crate) struct State {
    picture: Picture,
    offers: Offers,
    roster: Roster,
    listed: Listed,
    standing: Standing,
    leader: Option<Leader>,
    metrics: Metrics,
}

impl State {
    pub(crate) fn new(scheduler_names: Vec<Name>, namespace: Name, feed: Feed, metrics: Metrics) -> Self {
        Self {
            picture: Picture::new(feed),
            offers: Offers::new(namespace),
            roster: Roster::new(scheduler_names),
            listed: Listed::default(),
            standing: Standing::default(),
            leader: None,
            metrics,
        }
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.listed.nodes && self.listed.reports && self.listed.leases && self.listed.pods
    }

    pub(crate) fn set_standing(&mut self, standing: Standing) {
        if let Some(leader) = self.leader.take_if(|leader| Some(leader.term()) != standing.term()) {
            tracing::warn!(term = leader.term(), "no longer leading");
            leader.resign(&mut self.picture);
        }
        self.standing = standing;
    }

    pub(crate) fn apply(&mut self, input: Input, now: Instant) {
        match input {
            Input::Node(Event::Applied(node)) => self.picture.apply(Change::Node(node.model.into())),
            Input::Node(Event::Deleted(name)) => self.picture.apply(Change::NodeRemoved(name)),
            Input::Node(Event::Synced) => self.listed.nodes = true,
            Input::Report(Event::Applied(cnr)) => {
                self.offers.set_report(&cnr, self.listed.reports, &mut self.picture)
            }
            Input::Report(Event::Deleted(node)) => self.offers.remove_report(node, &mut self.picture),
            Input::Report(Event::Synced) => self.listed.reports = true,
            Input::Lease(Event::Applied(lease)) => self.offers.set_lease(lease, self.listed.leases, now),
            Input::Lease(Event::Deleted(name)) => self.offers.remove_lease(&name),
            Input::Lease(Event::Synced) => self.listed.leases = true,
            Input::Pod { event: Event::Applied(pod), .. } => self.set_pod(pod),
            Input::Pod { event: Event::Deleted(uid), .. } => self.remove_pod(uid),
            Input::Pod { event: Event::Synced, listed_for } => {
                (self.listed.pods, self.listed.pods_in_term) = (true, listed_for);
            }
            Input::Node(Event::Alive | Event::Failed(_))
            | Input::Report(Event::Alive | Event::Failed(_))
            | Input::Lease(Event::Alive | Event::Failed(_))
            | Input::Pod { event: Event::Alive | Event::Failed(_), .. } => {}

            Input::Snapshot(reply) => {
                let unlisted = || Status::unavailable("the cache has not yet listed the cluster");
                let _ = reply.send(self.is_synced().then(|| self.picture.snapshot()).ok_or_else(unlisted));
            }
            Input::Join { hello, outbox, reply } => _ = reply.send(self.join(hello, outbox)),
            Input::Decisions(id, decisions) => self.lead(|leader, picture, roster| {
                leader.decide(id, decisions, picture, roster, now);
            }),
            Input::Leave(id) => self.lead(|leader, _, _| leader.dismiss(id, "its stream ended")),
            Input::Bound(result) => {
                self.lead(|leader, picture, roster| leader.bound(result, picture, roster, now))
            }
            Input::Noticed(result) => self.lead(|leader, _, _| leader.noticed(result, now)),
        }
    }

    /// Acts on everything applied so far, and returns the API writes to start.
    pub(crate) fn settle(&mut self, now: Instant) -> (Vec<Bind>, Vec<Notice>) {
        self.offers.settle(now, &mut self.picture);
        if self.leader.is_none()
            && self.is_synced()
            && let Some(term) = self.standing.term().filter(|&term| self.listed.pods_in_term == Some(term))
        {
            tracing::info!(term, "leading");
            self.leader = Some(Leader::new(term, &self.roster, self.metrics.clone()));
        }
        self.picture.publish();
        self.metrics.nodes.set(self.picture.cluster().node_count() as i64);
        self.leader.as_mut().map(|leader| leader.settle(&self.picture, &self.roster, now)).unwrap_or_default()
    }

    /// What comes for a term that has ended is dropped.
    fn lead(&mut self, act: impl FnOnce(&mut Leader, &mut Picture, &Roster)) {
        if let Some(leader) = &mut self.leader {
            act(leader, &mut self.picture, &self.roster);
        }
    }

    fn join(&mut self, hello: Hello, outbox: Outbox) -> Result<Option<SchedulerId>, Status> {
        match (&mut self.leader, &self.standing) {
            (Some(leader), _) => leader.welcome(hello, outbox).map(Some),
            (None, Standing::Following(address)) => {
                let greeting = Some(Greeting::Redirect(Redirect { address: address.clone() }));
                let _ = outbox.try_send(Ok(WorkResponse { greeting, ..WorkResponse::default() }));
                Ok(None)
            }
            (None, Standing::Leading { .. }) => {
                Err(Status::unavailable("the leader is still listing the cluster"))
            }
            (None, Standing::Undecided) => Err(Status::unavailable("no cache holds the Lease yet")),
        }
    }

    fn set_pod(&mut self, pod: Pod) {
        let uid = pod.uid.clone();
        let is_pending = pod.node.is_none() && !pod.phase.is_terminal();
        if pod.phase.is_terminal() {
            self.picture.apply(Change::OccupantRemoved(uid.clone()));
        } else if let Some(node) = pod.node.clone() {
            let requests = pod.template.requests.clone();
            self.picture.apply(Change::Occupant(Occupant { uid: uid.clone(), node, requests, held: false }));
        }
        let units = self.roster.set(pod);
        self.lead(|leader, _, _| leader.pod_changed(&uid, is_pending, units));
    }

    fn remove_pod(&mut self, uid: Name) {
        self.picture.apply(Change::OccupantRemoved(uid.clone()));
        let unit = self.roster.remove(&uid);
        self.lead(|leader, _, _| leader.pod_changed(&uid, false, unit));
    }
}
