//! What only the leader does: it hands out units, checks decisions, and holds room until binds settle.

mod decisions;
mod dispatch;
mod disruption;
mod exclusions;
mod groups;
mod inquiry;
mod landings;
mod nominations;
mod notices;
mod pace;
mod preparations;
mod queue;
mod refresh;
mod repairs;
mod reservations;

use std::{collections::BTreeMap, fmt, sync::Arc};

use foldhash::{HashMap, HashSet};
use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use ullage_k8s::{Condition, Pod, PodId};
use ullage_mesh::Span;
use ullage_mirror::{MAX_UNIT_BYTES, Wire};
use ullage_model::{Change, Name, Zones};
use ullage_proto::cache::{Assignment, Hello, SchedulerSettings};

use self::{
    dispatch::{Dispatch, InFlightAssignment, Lost},
    disruption::{Disruption, Failed},
    exclusions::Exclusions,
    groups::Groups,
    nominations::Nomination,
    notices::PodStatus,
    pace::Pace,
    preparations::Preparation,
    queue::{Cause, Next, Queue, Starvation},
    repairs::Repair,
};
pub(crate) use self::{
    dispatch::{MAX_WINDOW, Outbox, SchedulerId},
    disruption::{Eviction, EvictionOutcome, EvictionResult, Step},
    groups::{GroupResult, GroupWrite},
    notices::{ConditionWrite, NoticeResult, PatchOutcome, ScheduledEvent},
    preparations::{VolumeResult, VolumeWrite},
};
pub(super) use self::{inquiry::Inquiry, landings::ObservedBind};
use super::{
    ClusterState, PodStore, Times,
    store::{condition, unit_key},
};
use crate::{feed::BATCH_BYTES, metrics::Metrics};

/// No more units are handed out while this many binds are unanswered. The API server is the limit then, and
/// a unit that stays in the queue can still be passed by a more urgent one.
const MAX_BINDS_AHEAD: usize = 512;
const BACKLOG: usize = 128;

/// Names a pod to the API server.
#[derive(Clone, Debug)]
pub(crate) struct PodRef {
    pub(crate) namespace: Name,
    pub(crate) name: Name,
    pub(crate) uid: Name,
}

impl PodRef {
    pub(crate) fn id(&self) -> PodId<'_> {
        PodId { namespace: &self.namespace, name: &self.name, uid: &self.uid }
    }
}

impl From<&Pod> for PodRef {
    fn from(pod: &Pod) -> Self {
        Self { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug)]
pub(crate) struct Bind {
    pub(crate) pod: PodRef,
    pub(crate) node: Name,
    pub(crate) term: u64,
    pub(crate) commit: Name,
    /// The UID of the next pod in the commit, if there is another.
    pub(crate) next: Option<Name>,
    pub(crate) zones: Zones,
    pub(crate) commit_span: Span,
}

pub(crate) struct BindResult {
    pub(crate) uid: Name,
    pub(crate) term: u64,
    /// Its commit has other pods too.
    pub(crate) has_siblings: bool,
    /// The API server's words, if it said no.
    pub(crate) denial: Option<String>,
}

/// What the watch has just shown of a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PodState {
    Pending,
    Bound,
    /// Its kubelet has just refused it.
    Rejected,
    /// It is deleted, or can never be bound.
    Gone,
}

/// The API writes to start.
#[derive(Default)]
pub(crate) struct Writes {
    pub(crate) binds: Vec<Bind>,
    pub(crate) volumes: Vec<VolumeWrite>,
    pub(crate) evictions: Vec<Eviction>,
    pub(crate) notices: Vec<ConditionWrite>,
    pub(crate) announcements: Vec<ScheduledEvent>,
    pub(crate) groups: Vec<GroupWrite>,
}

pub(super) struct Leader {
    term: u64,
    queue: Queue,
    dispatch: Dispatch,
    /// Of the scheduler that joined last.
    settings: Option<SchedulerSettings>,
    /// The schedulers that joined before this one may have other settings.
    settings_since: SchedulerId,
    notices: PodStatus,
    groups: Groups,
    starvation: Starvation,
    /// By unit key: until when room is kept for its late members.
    late_members: HashMap<Name, Instant>,
    /// By unit key.
    nominations: BTreeMap<Name, Nomination>,
    /// Units whose victims did not go.
    waited_in_vain: HashSet<Name>,
    exclusions: Exclusions,
    /// The position in the cluster's events when nominated nodes were last looked at.
    nominations_reviewed: u64,
    /// The keys of the gangs whose terms are in the picture.
    gangs: HashSet<Name>,
    /// By unit key.
    preparations: BTreeMap<Name, Preparation>,
    are_volumes_changed: bool,
    preparations_pace: Pace,
    volume_writes: Vec<VolumeWrite>,
    /// Units whose pods or groups have changed since the queue last saw them.
    changed: HashSet<Name>,
    /// By unit key, for the large gangs that have just been looked at.
    refresh_paces: HashMap<Name, Pace>,
    /// Pods with room held. A hold ends when the watch shows the pod bound or gone, or its bind is denied.
    holds: HashSet<Name>,
    /// By unit key.
    repairs: BTreeMap<Name, Repair>,
    times: Times,
    /// By UID: pods whose late binds must be undone, and why.
    excess: BTreeMap<Name, (PodRef, Condition)>,
    disruption: Disruption,
    commits: u64,
    new_binds: Vec<Bind>,
    unanswered_binds: HashSet<Name>,
    metrics: Arc<Metrics>,
}

impl Leader {
    pub(super) fn new(term: u64, store: &PodStore, times: Times, metrics: Arc<Metrics>) -> Self {
        metrics.leading.set(1);
        Self {
            term,
            queue: Queue::default(),
            dispatch: Dispatch::default(),
            settings: None,
            settings_since: 0,
            notices: PodStatus::default(),
            groups: Groups::default(),
            starvation: Starvation::new(times),
            late_members: HashMap::default(),
            nominations: BTreeMap::new(),
            waited_in_vain: HashSet::default(),
            exclusions: Exclusions::default(),
            nominations_reviewed: 0,
            gangs: HashSet::default(),
            preparations: BTreeMap::new(),
            preparations_pace: Pace::default(),
            refresh_paces: HashMap::default(),
            are_volumes_changed: false,
            volume_writes: Vec::new(),
            changed: store.unit_keys().chain(store.groups().map(|((_, unit), _)| unit)).cloned().collect(),
            holds: HashSet::default(),
            repairs: BTreeMap::new(),
            times,
            excess: BTreeMap::new(),
            disruption: Disruption::new(term),
            commits: 0,
            new_binds: Vec::new(),
            unanswered_binds: HashSet::default(),
            metrics,
        }
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    /// There are enough binds to keep the API server busy for a while.
    pub(super) fn are_binds_backlogged(&self) -> bool {
        self.unanswered_binds.len() > BACKLOG
    }

    /// The same, or enough conditions and events.
    pub(super) fn are_writes_backlogged(&self) -> bool {
        self.are_binds_backlogged() || self.notices.is_at_full_speed()
    }

    /// How many things it remembers about pods and units.
    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.queue.entries()
            + self.holds.len()
            + self.repairs.len()
            + self.excess.len()
            + self.notices.entries()
            + self.groups.entries()
            + self.starvation.entries()
            + self.late_members.len()
            + self.nominations.len()
            + self.disruption.entries()
            + self.refresh_paces.len()
            + self.waited_in_vain.len()
            + self.gangs.len()
            + self.preparations.len()
    }

    #[cfg(test)]
    pub(super) fn repairs(&self) -> usize {
        self.repairs.len()
    }

    pub(super) fn resign(self, cluster_state: &mut ClusterState) {
        self.metrics.events.add("dropped", self.notices.unannounced());
        for uid in sorted(self.holds) {
            cluster_state.apply(Change::OccupantRemoved(uid));
        }
        cluster_state.cancel_all_evictions();
        for key in Vec::from_iter(cluster_state.cluster().reservations().map(|kept| kept.unit.clone())) {
            reservations::replace(&key, std::iter::empty(), cluster_state);
        }
        for key in sorted(self.gangs) {
            cluster_state.apply(Change::Gang(key, None));
        }
        let Metrics { leading, schedulers, units, holds, reserving, .. } = &*self.metrics;
        for gauge in [leading, schedulers, units, holds, reserving] {
            gauge.set(0);
        }
    }

    pub(super) fn welcome(&mut self, mut hello: Hello, outbox: Outbox) -> Result<SchedulerId, Status> {
        let settings = hello.settings.take();
        let id = self.dispatch.welcome(&hello, outbox, self.term)?;
        if settings != self.settings {
            self.settings_since = id;
            self.queue.wake_all();
        }
        self.settings = settings.filter(|settings| settings.encoded_len() <= 2 * BATCH_BYTES);
        Ok(id)
    }

    pub(super) fn dismiss(&mut self, id: SchedulerId, why: &str, now: Instant) {
        // During a rollout the old schedulers go on answering by the old settings.
        if id < self.settings_since {
            self.queue.wake_all();
        }
        let mut is_first = true;
        for Lost { key, generation, was_answered } in self.dispatch.remove(id, why) {
            let cause = match was_answered {
                true => Cause::Undecided,
                false => Cause::SchedulerLost { was_first: std::mem::take(&mut is_first) },
            };
            if self.queue.assigned(&key, generation).is_some() {
                self.queue.requeue(&key, cause, now);
            }
        }
    }

    /// `units` are those that the pod left or is in.
    pub(super) fn pod_changed(
        &mut self,
        uid: &Name,
        pod_state: PodState,
        units: impl IntoIterator<Item = Name>,
        now: Instant,
    ) {
        let was_held = pod_state != PodState::Pending && self.holds.remove(uid);
        if pod_state != PodState::Pending {
            self.notices.withdraw(uid);
        }
        for key in units {
            if pod_state == PodState::Rejected || pod_state == PodState::Gone && was_held {
                self.suspect(&key, uid.clone(), now);
            }
            self.are_volumes_changed |= was_held && self.preparations.contains_key(&key);
            self.changed.insert(key);
        }
    }

    /// A PodGroup with the name of each of `units` has changed, or its PriorityClass has.
    pub(super) fn terms_changed(&mut self, units: impl IntoIterator<Item = Name>) {
        self.changed.extend(units);
    }

    /// The bind goes on being sent, but no longer holds up the queue or the notices.
    pub(super) fn stalled(&mut self, uid: &Name, term: u64, why: &str, store: &PodStore, now: Instant) {
        if term == self.term && self.unanswered_binds.remove(uid) && self.holds.contains(uid) {
            let why =
                condition("BindStalled", &format!("its room is held, and its bind is being repeated: {why}"));
            store.pod(uid).into_iter().for_each(|pod| self.notices.post(pod, why.clone(), now));
        }
    }

    pub(super) fn bound(
        &mut self,
        result: BindResult,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let BindResult { uid, term, has_siblings, denial } = result;
        if term != self.term {
            return;
        }
        self.unanswered_binds.remove(&uid);
        if let Some(denial) = denial
            && let Some(pod) = store.pod(&uid).filter(|_| self.holds.contains(&uid))
        {
            let (key, denial) = (unit_key(pod), condition("BindDenied", &denial));
            // A lone replacement that is denied leaves its gang no worse than it was.
            if has_siblings || self.repairs.contains_key(&key) {
                self.notices.post(pod, denial.clone(), now);
                self.keep_room_for(&key, uid, denial, now);
            } else {
                self.release(&key, vec![(uid, denial)], cluster_state, store, now);
                self.queue.requeue(&key, Cause::Fault, now);
            }
        }
    }

    pub(super) fn announced(&mut self, term: u64) {
        if term == self.term {
            self.notices.finish_announcement();
        }
    }

    pub(super) fn evicted(&mut self, result: EvictionResult, cluster_state: &mut ClusterState, now: Instant) {
        if result.term != self.term {
            return;
        }
        match self.disruption.finish(result, now) {
            Some(Failed::Preemption { victims, refusal }) => {
                self.preemption_failed(&victims, refusal, cluster_state, now)
            }
            Some(Failed::Requested(key)) => {
                if let Some(repair) = self.repairs.get_mut(&key) {
                    repair.reprieve(now + self.times.repair);
                    self.changed.insert(key);
                }
            }
            None => {}
        }
    }

    pub(super) fn noticed(&mut self, result: NoticeResult, now: Instant) {
        if result.notice.term == self.term {
            self.notices.finish(result, now);
        }
    }

    pub(super) fn group_written(&mut self, result: GroupResult, now: Instant) {
        if result.term == self.term {
            self.groups.finish(result, now);
        }
    }

    /// Brings the queue up to date, hands out units, and returns the API writes to start.
    pub(super) fn settle(
        &mut self,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) -> Writes {
        self.judge_due(cluster_state, store, now);
        self.refresh_changed(cluster_state, store, now);
        self.review_preparations(cluster_state, store, now);
        self.review_nominations(cluster_state, now);
        self.review_reservations(cluster_state, now);
        self.changed.extend(self.exclusions.expire(now));
        self.refresh_changed(cluster_state, store, now);
        self.review_repairs(cluster_state, store, now);
        self.evict_excess(cluster_state, store, now);
        cluster_state.log_preemptible(now);
        self.queue.wake(cluster_state, now);
        self.hand_out(cluster_state, store, now);
        for (id, why) in self.dispatch.flush(now) {
            self.dismiss(id, why, now);
        }
        self.metrics.schedulers.set(self.dispatch.len() as i64);
        self.metrics.units.set(self.queue.len() as i64);
        self.metrics.holds.set(self.holds.len() as i64);
        self.metrics.reserving.set(cluster_state.cluster().reservations().len() as i64);
        let is_binding = !self.unanswered_binds.is_empty();
        Writes {
            binds: std::mem::take(&mut self.new_binds),
            volumes: std::mem::take(&mut self.volume_writes),
            evictions: self.disruption.due(now),
            notices: self.notices.due(self.term, store, is_binding, now),
            announcements: self.notices.due_announcements(self.term, is_binding, now),
            groups: self.groups.due(self.term, store, cluster_state.cluster(), is_binding, now),
        }
    }

    fn hand_out(&mut self, cluster_state: &mut ClusterState, store: &PodStore, now: Instant) {
        let only_repairs = self.is_repairing();
        while self.unanswered_binds.len() < MAX_BINDS_AHEAD && self.queue.has_ready(only_repairs) {
            if !self.dispatch.has_place(now) {
                return;
            }
            let (unit, rank, generation, node) = match self.queue.pop(cluster_state) {
                Some(Next::Assign { unit, rank, generation, node }) => (unit, rank, generation, node),
                Some(Next::Known(unit, failure)) => {
                    self.metrics.remembered.inc();
                    self.record_wait(&unit, &failure.wait, cluster_state, store, now);
                    continue;
                }
                None => break,
            };
            let message = unit.to_wire();
            if message.encoded_len() > MAX_UNIT_BYTES {
                let why = format!(
                    "the group's pods differ too much: together they take over {MAX_UNIT_BYTES} bytes to describe"
                );
                self.notices.post_all(&unit, store, &condition("InvalidGroup", &why), now);
                self.queue.suspend(&unit.key);
                continue;
            }
            let span = Span::root("cache.assign");
            span.set("ullage.unit", || unit.key.to_string());
            let (cursor, traceparent) = (Some(cluster_state.cursor()), span.traceparent());
            let assignment = Assignment { unit: Some(message), generation, cursor, traceparent };
            let (key, position) = (unit.key.clone(), cluster_state.events().position());
            let node = node.and_then(|id| cluster_state.cluster().node(id)).map(|node| &node.name);
            self.dispatch.assign(
                assignment,
                InFlightAssignment { key, rank, span, position, may_be_stale: false },
                node,
                now,
            );
        }
        self.dispatch.caught_up();
    }
}

/// So that what the leader does never depends on the order of a hash table.
fn sorted(names: impl IntoIterator<Item = Name>) -> Vec<Name> {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names
}
