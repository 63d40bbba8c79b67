//! The registry of event handlers: one for each kind that is watched.
//!
//! A handler makes the state a function of the objects. It cannot count on the order of different kinds, nor
//! on seeing every version, nor on an update being news. A delete that shows only at a relist comes like any.

mod policies;
mod storage;

use kube::Client;
use tokio::time::Instant;
use ullage_k8s::{Event, Kind, Lease, Node, Pod, Watch, cnr, nrt};
use ullage_mesh::{Span, clip};
use ullage_model::{Allocation, Change, Name};

pub(crate) use self::{policies::*, storage::*};
use super::{
    State,
    leader::{ObservedBind, PodState},
    store::{NeededBy, occupant},
};

/// What is done with each handler, such as starting its watch.
pub(crate) trait Registry {
    fn add<H: Handler>(&mut self);
}

/// To watch another kind, write its handler and add it here.
pub(crate) fn register_all(registry: &mut impl Registry) {
    registry.add::<Nodes>();
    registry.add::<Reports>();
    registry.add::<Leases>();
    registry.add::<Pods>();
    registry.add::<Topologies>();
    policies::register_all(registry);
    storage::register_all(registry);
}

pub(crate) trait Handler: 'static {
    type Object: Kind;
    /// In metrics and messages.
    const NAME: &'static str;
    /// What must wait if the kind cannot be listed.
    const NEEDED_BY: NeededBy = NeededBy::Everything;
    /// A standby's watch may lag behind the old leader's writes to this kind, so each term lists it again.
    const IS_LISTED_EACH_TERM: bool = false;

    fn watch(client: &Client) -> Watch<Self::Object> {
        Watch::all(client)
    }

    fn add(state: &mut State, object: Self::Object, now: Instant);

    fn update(state: &mut State, object: Self::Object, now: Instant) {
        Self::add(state, object, now);
    }

    fn delete(state: &mut State, key: Name, now: Instant);
}

/// How one handler's watch is doing.
#[derive(Default)]
pub(super) struct Progress {
    /// A whole list has been applied.
    pub(super) is_listed: bool,
    /// For a kind that is listed each term: the term of the last list, with 0 for none.
    pub(super) listed_in_term: Option<u64>,
    pub(super) heard: Option<Instant>,
    pub(super) failure: Option<String>,
    is_required: bool,
    /// Its first list has failed, and the cache goes on without it until one succeeds.
    is_skipped: bool,
}

impl Progress {
    /// Nothing is scheduled until it has been listed.
    pub(super) fn is_awaited(&self) -> bool {
        !self.is_listed && !self.is_skipped
    }
}

impl Registry for State {
    fn add<H: Handler>(&mut self) {
        self.watches.insert(
            H::NAME,
            Progress {
                listed_in_term: H::IS_LISTED_EACH_TERM.then_some(0),
                is_required: H::NEEDED_BY == NeededBy::Everything,
                ..Progress::default()
            },
        );
    }
}

impl State {
    /// `term` is the one whose winning started the list that this event comes after.
    pub(crate) fn handle<H: Handler>(&mut self, event: Event<H::Object>, term: Option<u64>, now: Instant) {
        if matches!(event, Event::Failed(_) | Event::Synced) {
            self.review_skipping::<H>(matches!(event, Event::Synced));
        }
        let progress = self.watches.entry(H::NAME).or_default();
        match &event {
            Event::Failed(why) => progress.failure = Some(clip(why)),
            _ => (progress.failure, progress.heard) = (None, Some(now)),
        }
        let label = match event {
            Event::Added(object) => {
                H::add(self, object, now);
                "add"
            }
            Event::Updated(object) => {
                H::update(self, object, now);
                "update"
            }
            Event::Deleted(key) => {
                H::delete(self, key, now);
                "delete"
            }
            Event::Synced => {
                progress.is_listed = true;
                progress.listed_in_term = H::IS_LISTED_EACH_TERM.then_some(term.unwrap_or(0));
                "list"
            }
            Event::Skipped => "skip",
            Event::Failed(_) => "failure",
            Event::Alive => return,
        };
        self.metrics.watch_events.get_or_create(&[("kind", H::NAME), ("event", label)]).inc();
    }

    /// A kind is skipped only if it fails once the required ones are listed, and so not while the API server is down.
    fn review_skipping<H: Handler>(&mut self, is_listed: bool) {
        let is_up = self.watches.values().all(|watch| watch.is_listed || !watch.is_required);
        let progress = self.watches.entry(H::NAME).or_default();
        let is_skipped = !is_listed && !progress.is_listed && (is_up || progress.is_skipped);
        if std::mem::replace(&mut progress.is_skipped, is_skipped) != is_skipped {
            if is_skipped {
                tracing::warn!("going on without {}; the pods that need them wait", H::NAME);
            }
            self.store.set_unlisted(H::NAME, is_skipped.then_some(H::NEEDED_BY));
            self.lead(|leader, _, store| leader.terms_changed(store.unit_keys().cloned()));
        }
    }

    fn is_listed<H: Handler>(&self) -> bool {
        self.watches.get(H::NAME).is_some_and(|progress| progress.is_listed)
    }
}

pub(crate) struct Nodes;

impl Handler for Nodes {
    type Object = Node;
    const NAME: &'static str = "nodes";

    fn add(state: &mut State, Node { mut model, .. }: Node, _: Instant) {
        model.attach_limits = state.attach_limits.get(&model.name).cloned().unwrap_or_default();
        model.backed_off = state.rejections.is_backed_off(&model.name);
        state.cluster_state.apply(Change::Node(model.into()));
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.rejections.forget(&name);
        state.cluster_state.apply(Change::NodeRemoved(name));
    }
}

pub(crate) struct Reports;

impl Handler for Reports {
    type Object = cnr::Observed;
    const NAME: &'static str = "reports";
    const NEEDED_BY: NeededBy = NeededBy::Reports;

    fn add(state: &mut State, cnr: cnr::Observed, now: Instant) {
        state.offers.set_report(&cnr, &mut state.cluster_state, now);
    }

    fn update(state: &mut State, cnr: cnr::Observed, now: Instant) {
        // The annotation stays until the next sampled report, so only a new value continues a trace.
        let parent = cnr.traceparent.as_ref().filter(|&new| state.offers.traceparent(&cnr.node) != Some(new));
        let span = parent.map(|parent| Span::remote(parent).child("cache.report")).unwrap_or_default();
        span.set("k8s.node.name", || cnr.node.to_string());
        Self::add(state, cnr, now);
    }

    fn delete(state: &mut State, node: Name, _: Instant) {
        state.offers.remove_report(node, &mut state.cluster_state);
    }
}

pub(crate) struct Topologies;

impl Handler for Topologies {
    type Object = nrt::Observed;
    const NAME: &'static str = "topologies";
    const NEEDED_BY: NeededBy = NeededBy::Zones;

    fn add(state: &mut State, nrt: nrt::Observed, _: Instant) {
        state.offers.set_topology(nrt.node, Some(nrt.details), &mut state.cluster_state);
    }

    fn delete(state: &mut State, node: Name, _: Instant) {
        state.offers.set_topology(node, None, &mut state.cluster_state);
    }
}

pub(crate) struct Leases;

impl Handler for Leases {
    type Object = Lease;
    const NAME: &'static str = "leases";
    const NEEDED_BY: NeededBy = NeededBy::Reclaimed;

    fn watch(client: &Client) -> Watch<Lease> {
        Watch::in_own_namespace(client)
    }

    fn add(state: &mut State, lease: Lease, now: Instant) {
        state.offers.set_lease(lease, state.is_listed::<Self>(), now);
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.offers.remove_lease(&name);
    }
}

pub(crate) struct Pods;

impl Handler for Pods {
    type Object = Pod;
    const NAME: &'static str = "pods";
    const IS_LISTED_EACH_TERM: bool = true;

    fn add(state: &mut State, pod: Pod, now: Instant) {
        Self::set(state, pod, false, now);
    }

    fn update(state: &mut State, pod: Pod, now: Instant) {
        let occupant = state.cluster_state.cluster().occupant(&pod.uid);
        let held_on = occupant.filter(|occupant| occupant.held).map(|occupant| occupant.node.clone());
        let was_pending = state.store.pod(&pod.uid).is_some_and(|known| known.node.is_none());
        let is_news = was_pending || occupant.is_some();
        let observed = ObservedBind::of(&pod, held_on).filter(|_| was_pending);
        let is_rejected = pod.rejected && is_news && state.store.answers_to(&pod.scheduler_name);
        if let Some(node) = pod.node.as_ref().filter(|_| is_rejected) {
            state.rejections.add(node, &mut state.cluster_state, now);
        }
        Self::set(state, pod, is_rejected, now);
        if let Some(observed) = observed {
            state.lead(|leader, cluster_state, store| leader.landed(observed, cluster_state, store, now));
        }
    }

    fn delete(state: &mut State, uid: Name, now: Instant) {
        state.cluster_state.apply(Change::OccupantRemoved(uid.clone()));
        let unit = state.store.remove(&uid);
        state.lead(|leader, _, _| leader.pod_changed(&uid, PodState::Gone, unit, now));
    }
}

impl Pods {
    fn set(state: &mut State, pod: Pod, is_rejected: bool, now: Instant) {
        let uid = pod.uid.clone();
        let pod_state = match pod.node {
            Some(_) if is_rejected => PodState::Rejected,
            Some(_) => PodState::Bound,
            // One that is deleted before it has a node can never be bound, however long its finalizers keep it.
            None if pod.terminating || pod.phase.is_terminal() => PodState::Gone,
            None => PodState::Pending,
        };
        if pod.terminating {
            state.cluster_state.confirm_eviction(&uid);
        }
        let is_held = state.cluster_state.cluster().occupant(&uid).is_some_and(|occupant| occupant.held);
        match pod.node.clone().filter(|_| !pod.phase.is_terminal()) {
            Some(node) => {
                let mounts = pod.claims.iter().map(|claim| state.store.volumes.mount(&claim.key)).collect();
                let allocation = Allocation { mounts, zones: pod.zones.clone() };
                state.cluster_state.apply(Change::Occupant(occupant(&pod, node, allocation)));
            }
            None if pod_state == PodState::Pending && is_held => {}
            None => state.cluster_state.apply(Change::OccupantRemoved(uid.clone())),
        }
        let units = state.store.set(pod);
        state.lead(|leader, _, _| leader.pod_changed(&uid, pod_state, units, now));
    }
}
