//! Everything that the cache knows and decides, with no I/O and with time passed in.
//!
//! Every replica keeps the [`Picture`] of the cluster and the [`Roster`] of its own pods. Only the leader has
//! a [`Leader`], with the queue and the holds. It is built from the roster when a term begins and dropped when
//! the term ends, so nothing carries over from one term to the next.

mod events;
pub(crate) mod handlers;
mod leader;
mod lookup;
mod offers;
mod picture;
mod rejections;
mod roster;
#[cfg(test)]
mod tests;
mod volumes;
mod what_if;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use tonic::Status;
use ullage_model::{Name, Resources};
use ullage_proto::cache::{Hello, Redirect, WorkResponse, work_response::Greeting};

pub(crate) use self::leader::{
    Announcement, Bind, BindResult, Eviction, EvictionOutcome, EvictionResult, GroupResult, GroupWrite,
    MAX_WINDOW, Notice, NoticeOutcome, NoticeResult, Outbox, PodRef, SchedulerId, Step, VolumeResult,
    VolumeWrite, Writes,
};
pub use self::what_if::WhatIf;
use self::{
    handlers::Progress, leader::Leader, offers::Offers, picture::Picture, rejections::Rejections,
    roster::Roster,
};
use crate::{
    actor::Input,
    election::Standing,
    feed::{Feed, Snapshot},
    metrics::Metrics,
};

pub(crate) struct Settings {
    pub(crate) scheduler_names: Vec<Name>,
    /// Where the Leases are.
    pub(crate) namespace: Name,
    pub(crate) times: Times,
}

/// How long a leader waits for gangs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    /// For a part-bound gang to be completed.
    pub(crate) repair: Duration,
    /// Before room is kept for a gang that does not fit, and then for that room to be freed.
    pub(crate) reserve_after: Duration,
    pub(crate) reserve: Duration,
    /// For the members that a gang's minimum resources are kept for.
    pub(crate) late_members: Duration,
    /// For the volumes of a commit to be bound.
    pub(crate) volumes: Duration,
}

pub(crate) struct State {
    picture: Picture,
    offers: Offers,
    roster: Roster,
    rejections: Rejections,
    /// By node.
    attach_limits: HashMap<Name, Resources>,
    /// By handler.
    watches: BTreeMap<&'static str, Progress>,
    standing: Standing,
    leader: Option<Leader>,
    /// A renewal may arrive just after this term was given up. Its holds are gone, so it cannot be taken up again.
    ended_term: Option<u64>,
    ages_measured: Option<Instant>,
    times: Times,
    metrics: Arc<Metrics>,
}

impl State {
    pub(crate) fn new(settings: Settings, feed: Feed, metrics: Arc<Metrics>) -> Self {
        let mut state = Self {
            picture: Picture::new(feed),
            offers: Offers::new(settings.namespace),
            roster: Roster::new(settings.scheduler_names),
            rejections: Rejections::default(),
            attach_limits: HashMap::default(),
            watches: BTreeMap::new(),
            standing: Standing::default(),
            leader: None,
            ended_term: None,
            ages_measured: None,
            times: settings.times,
            metrics,
        };
        handlers::register_all(&mut state);
        state
    }

    /// Fails, naming what is missing, until a list of every kind has been applied or, if it is optional, has failed.
    pub(crate) fn require_synced(&self) -> Result<(), Status> {
        let unlisted: Vec<_> =
            self.watches.iter().filter(|(_, watch)| watch.is_awaited()).map(|(&name, _)| name).collect();
        match unlisted.is_empty() {
            true => Ok(()),
            false => {
                Err(Status::unavailable(format!("the cache has not yet listed {}", unlisted.join(", "))))
            }
        }
    }

    /// Whether holding the Lease would be of use. A cache that cannot list must leave it to one that can.
    pub(crate) fn can_lead(&self) -> bool {
        let can_list = |watch: &Progress| {
            !watch.is_awaited() && (watch.failure.is_none() || watch.listed_in_term.is_none())
        };
        let has_ended = self.ended_term.is_some() && self.ended_term == self.standing.term();
        self.leader.is_some() || !has_ended && self.watches.values().all(can_list)
    }

    pub(crate) fn snapshot(&mut self) -> Result<Snapshot, Status> {
        self.require_synced().map(|()| self.picture.snapshot())
    }

    pub(crate) fn set_standing(&mut self, standing: Standing) {
        if let Some(leader) = self.leader.take_if(|leader| Some(leader.term()) != standing.term()) {
            tracing::warn!(term = leader.term(), "no longer leading");
            self.ended_term = Some(leader.term());
            leader.resign(&mut self.picture);
        }
        self.standing = standing;
    }

    pub(crate) fn apply(&mut self, input: Input, now: Instant) {
        match input {
            Input::Call(call) => call(self, now),
            Input::Decisions(id, decisions) => self.lead(|leader, picture, roster| {
                leader.decide(id, decisions, picture, roster, now);
            }),
            Input::Leave(id) => self.lead(|leader, _, _| leader.dismiss(id, "its stream ended", now)),
            Input::Bound(result) => {
                self.lead(|leader, picture, roster| leader.bound(result, picture, roster, now))
            }
            Input::Stalled { uid, term, why } => {
                self.lead(|leader, _, roster| leader.stalled(&uid, term, &why, roster, now))
            }
            Input::Noticed(result) => self.lead(|leader, _, _| leader.noticed(result, now)),
            Input::GroupWritten(result) => self.lead(|leader, _, _| leader.group_written(result, now)),
            Input::VolumeWritten(result) => self.lead(|leader, _, _| leader.volume_written(result)),
            Input::Announced { term } => self.lead(|leader, _, _| leader.announced(term)),
            Input::Evicted(result) => self.lead(|leader, picture, _| leader.evicted(result, picture, now)),
        }
    }

    /// Acts on everything applied so far, and returns the API writes to start.
    pub(crate) fn settle(&mut self, now: Instant) -> Writes {
        self.offers.settle(now, &mut self.picture);
        self.rejections.settle(now, &mut self.picture);
        let is_current = |term| {
            self.watches
                .values()
                .all(|watch| !watch.is_awaited() && watch.listed_in_term.is_none_or(|t| t == term))
        };
        if self.leader.is_none()
            && let Some(term) =
                self.standing.term().filter(|&term| is_current(term) && self.ended_term != Some(term))
        {
            tracing::info!(term, "leading");
            self.leader = Some(Leader::new(term, &self.roster, self.times, self.metrics.clone()));
        }
        let writes = self.leader.as_mut().map(|leader| leader.settle(&mut self.picture, &self.roster, now));
        self.picture.publish();
        self.picture.trim_events();
        self.measure(now);
        writes.unwrap_or_default()
    }

    pub(crate) fn is_backlogged(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::is_backlogged)
    }

    pub(crate) fn is_swamped(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::is_swamped)
    }

    fn measure(&mut self, now: Instant) {
        self.metrics.nodes.set(self.picture.cluster().node_count() as i64);
        self.metrics.nodes_backed_off.set(self.rejections.backed_off() as i64);
        if self.ages_measured.is_some_and(|at| now < at + Duration::from_millis(250)) {
            return;
        }
        self.ages_measured = Some(now);
        for (&kind, heard) in self.watches.iter().filter_map(|(kind, watch)| Some((kind, watch.heard?))) {
            self.metrics.watch_age.get_or_create(&[("kind", kind)]).set((now - heard).as_secs() as i64);
        }
    }

    /// What comes for a term that has ended is dropped.
    fn lead(&mut self, act: impl FnOnce(&mut Leader, &mut Picture, &Roster)) {
        if let Some(leader) = &mut self.leader {
            act(leader, &mut self.picture, &self.roster);
        }
    }

    /// `None` if the scheduler was sent elsewhere.
    pub(crate) fn join(&mut self, hello: Hello, outbox: Outbox) -> Result<Option<SchedulerId>, Status> {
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
}
