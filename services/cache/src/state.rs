//! Everything that the cache knows and decides, with no I/O and with time passed in.
//!
//! Every replica keeps the [`ClusterState`] of the cluster and the [`PodStore`] of its own pods. Only the leader has
//! a [`Leader`], with the queue and the holds. It is built from the roster when a term begins and dropped when
//! the term ends, so nothing carries over from one term to the next.

mod cluster_state;
mod events;
pub(crate) mod handlers;
mod leader;
mod lookup;
mod offers;
mod rejections;
mod store;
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
    Bind, BindResult, ConditionWrite, Eviction, EvictionOutcome, EvictionResult, GroupResult, GroupWrite,
    MAX_WINDOW, NoticeResult, Outbox, PatchOutcome, PodRef, ScheduledEvent, SchedulerId, Step, VolumeResult,
    VolumeWrite, Writes,
};
pub use self::what_if::WhatIf;
use self::{
    cluster_state::ClusterState, handlers::Progress, leader::Leader, offers::NodeReports,
    rejections::Rejections, store::PodStore,
};
use crate::{
    actor::Input,
    election::LeaseStatus,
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
    cluster_state: ClusterState,
    offers: NodeReports,
    store: PodStore,
    rejections: Rejections,
    /// By node.
    attach_limits: HashMap<Name, Resources>,
    /// By handler.
    watches: BTreeMap<&'static str, Progress>,
    lease_status: LeaseStatus,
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
            cluster_state: ClusterState::new(feed),
            offers: NodeReports::new(settings.namespace),
            store: PodStore::new(settings.scheduler_names),
            rejections: Rejections::default(),
            attach_limits: HashMap::default(),
            watches: BTreeMap::new(),
            lease_status: LeaseStatus::default(),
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
        let has_ended = self.ended_term.is_some() && self.ended_term == self.lease_status.term();
        self.leader.is_some() || !has_ended && self.watches.values().all(can_list)
    }

    pub(crate) fn snapshot(&mut self) -> Result<Snapshot, Status> {
        self.require_synced().map(|()| self.cluster_state.snapshot())
    }

    pub(crate) fn set_standing(&mut self, lease_status: LeaseStatus) {
        if let Some(leader) = self.leader.take_if(|leader| Some(leader.term()) != lease_status.term()) {
            tracing::warn!(term = leader.term(), "no longer leading");
            self.ended_term = Some(leader.term());
            leader.resign(&mut self.cluster_state);
        }
        self.lease_status = lease_status;
    }

    pub(crate) fn apply(&mut self, input: Input, now: Instant) {
        match input {
            Input::Call(call) => call(self, now),
            Input::Decisions(id, decisions) => self.lead(|leader, cluster_state, store| {
                leader.decide(id, decisions, cluster_state, store, now);
            }),
            Input::Leave(id) => self.lead(|leader, _, _| leader.dismiss(id, "its stream ended", now)),
            Input::Bound(result) => {
                self.lead(|leader, cluster_state, store| leader.bound(result, cluster_state, store, now))
            }
            Input::Stalled { uid, term, why } => {
                self.lead(|leader, _, store| leader.stalled(&uid, term, &why, store, now))
            }
            Input::Noticed(result) => self.lead(|leader, _, _| leader.noticed(result, now)),
            Input::GroupWritten(result) => self.lead(|leader, _, _| leader.group_written(result, now)),
            Input::VolumeWritten(result) => self.lead(|leader, _, _| leader.volume_written(result)),
            Input::Announced { term } => self.lead(|leader, _, _| leader.announced(term)),
            Input::Evicted(result) => {
                self.lead(|leader, cluster_state, _| leader.evicted(result, cluster_state, now))
            }
        }
    }

    /// Acts on everything applied so far, and returns the API writes to start.
    pub(crate) fn settle(&mut self, now: Instant) -> Writes {
        self.offers.settle(now, &mut self.cluster_state);
        self.rejections.settle(now, &mut self.cluster_state);
        let is_current = |term| {
            self.watches
                .values()
                .all(|watch| !watch.is_awaited() && watch.listed_in_term.is_none_or(|t| t == term))
        };
        if self.leader.is_none()
            && let Some(term) =
                self.lease_status.term().filter(|&term| is_current(term) && self.ended_term != Some(term))
        {
            tracing::info!(term, "leading");
            self.leader = Some(Leader::new(term, &self.store, self.times, self.metrics.clone()));
        }
        let writes =
            self.leader.as_mut().map(|leader| leader.settle(&mut self.cluster_state, &self.store, now));
        self.cluster_state.publish();
        self.cluster_state.trim_events();
        self.measure(now);
        writes.unwrap_or_default()
    }

    pub(crate) fn are_binds_backlogged(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::are_binds_backlogged)
    }

    pub(crate) fn are_writes_backlogged(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::are_writes_backlogged)
    }

    fn measure(&mut self, now: Instant) {
        self.metrics.nodes.set(self.cluster_state.cluster().node_count() as i64);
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
    fn lead(&mut self, act: impl FnOnce(&mut Leader, &mut ClusterState, &PodStore)) {
        if let Some(leader) = &mut self.leader {
            act(leader, &mut self.cluster_state, &self.store);
        }
    }

    /// `None` if the scheduler was sent elsewhere.
    pub(crate) fn join(&mut self, hello: Hello, outbox: Outbox) -> Result<Option<SchedulerId>, Status> {
        match (&mut self.leader, &self.lease_status) {
            (Some(leader), _) => leader.welcome(hello, outbox).map(Some),
            (None, LeaseStatus::Following(address)) => {
                let greeting = Some(Greeting::Redirect(Redirect { address: address.clone() }));
                let _ = outbox.try_send(Ok(WorkResponse { greeting, ..WorkResponse::default() }));
                Ok(None)
            }
            (None, LeaseStatus::Leading { .. }) => {
                Err(Status::unavailable("the leader is still listing the cluster"))
            }
            (None, LeaseStatus::Undecided) => Err(Status::unavailable("no cache holds the Lease yet")),
        }
    }
}
