//! The state machine of a unit: what the leader has decided for it, beside its place in the [queue](crate::queue).
//!
//! [`UnitState::step`] is the only transition function. It takes an [`UnitEvent`] and returns [`Action`]s, which the
//! [controller](crate::controller) carries out. A unit's state has two independent parts. The first says why resources
//! are reserved for the unit:
//!
//! ```text
//!                 StarvationReserved                  Nominated
//!   Starving ◀───────────────────────── Nothing ─────────────────────▶ Nominated
//!      │                                 │ ▲ ▲                            │
//!      └─────────────────────────────────┼─┘ └────────────────────────────┘
//!        Placed, StarvationEnded         │     Placed, NoFit, NominatedNodeLost,
//!                                        │     PreemptionFailed, or its time is up
//!                    LateMembersReserved ▼
//!                                   LateMembers ──▶ Nothing, once they are placed or its time is up
//! ```
//!
//! The second says whether the unit is a [partially bound gang](partial_gang). Such a gang may preempt, so it can be
//! in any of the states above too. So can a running gang that has lost members, whose resources are reserved for their
//! [replacements] beside whatever else is.

mod exclusions;
mod interference;
pub(crate) mod late_members;
mod nomination;
mod partial_gang;
mod replacements;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::Instant;
use ullage_k8s::{Condition, Pod, annotations::ON_BROKEN};
use ullage_model::{Cluster, Name, NodeId, Occupant, Preemption, Unit};

use self::{
    exclusions::Exclusions,
    interference::Interference,
    partial_gang::{PartialGang, Review},
    replacements::Replacements,
};
pub(crate) use self::{
    nomination::{Nomination, eviction_batches},
    partial_gang::GangStatus,
    replacements::{is_for_replacement, node_for_replacement, occupant_for, reservation_for},
};
use crate::{
    context::Timeouts,
    lost_member::LostMember,
    metrics::{GangOutcome, ReservationOutcome},
    reason::Reason,
    store::PodStore,
    unit_pods::UnitPods,
};

/// A gang that lacks members says so only once none has been created for this long.
const ARRIVAL_GAP: Duration = Duration::from_secs(2);
const UNKNOWN_SCHEDULER: Name = Name::new_static("another scheduler");

/// A unit's reservation, whether it is partially bound, and what has lately failed for it. Most units stay in the initial state.
#[derive(Debug)]
pub(crate) struct UnitState {
    reserved: Reserved,
    partial_gang: Option<PartialGang>,
    replacements: Replacements,
    /// When the gang is evicted if it is still below its minimum. Only a gang that asks for that has a time.
    evict_at: Option<Instant>,
    /// Members are still being created, unless none is until then.
    arriving_until: Option<Instant>,
    /// The last leader had reserved resources for the unit, so its first decision comes before others of its priority.
    is_resuming: bool,
    interference: Option<Interference>,
    exclusions: Option<Exclusions>,
    /// The unit's last victims did not terminate in time, so its next preemption does not count on terminating pods.
    victims_timed_out: bool,
}

/// Why resources are reserved for a unit. The reservation itself is in the cluster state, where schedulers see it.
#[derive(Debug, Default)]
enum Reserved {
    #[default]
    Nothing,
    /// The gang has waited too long, and collects capacity as that is freed.
    Starving,
    /// Pods are being preempted for the unit.
    Nominated(Box<Nomination>),
    /// The gang has started, and the rest of its `minResources` is reserved for members that do not exist yet.
    LateMembers { until: Instant },
}

/// What can happen to a unit.
pub(crate) enum UnitEvent<'a> {
    /// The unit's pods have been read again.
    Synced {
        /// The unit has pods that a scheduler is to place.
        is_schedulable: bool,
        /// Enough of its members are assumed, bound or have succeeded.
        has_minimum: bool,
        has_members_on_nodes: bool,
    },
    /// The pods of a gang have been read again. This follows `Synced`.
    GangSynced {
        pods: &'a UnitPods<'a>,
        store: &'a PodStore,
        /// The gang cannot be tried, because some of its pods or its PodGroup do not exist.
        is_incomplete: bool,
    },
    /// A pod of the gang has been created.
    MemberArrived,
    /// The last leader had reserved resources for the unit.
    Resumed,
    /// Some time has passed, or a victim may have gone.
    Tick,
    /// A placement was accepted, and its pods have been assumed.
    Placed,
    /// A scheduler found no place for it.
    NoFit,

    /// A placement with victims was accepted. The occupants are its reservation.
    Nominated(Box<Nomination>, Vec<Occupant>),
    /// A nominated node will not fit its members even once the victims have gone.
    NominatedNodeLost,
    /// The same, because the scheduler with this name has bound a pod of a lower priority there.
    NominatedNodeTaken(Name),
    /// One of its victims was not evicted. If the API server refused, that victim's UID and the message.
    PreemptionFailed(Option<(Name, String)>),

    StarvationReserved(Vec<Occupant>),
    /// The unit is no longer the one starving gang that may have a reservation.
    StarvationEnded(ReservationOutcome),
    LateMembersReserved {
        until: Instant,
        occupants: Vec<Occupant>,
    },
    /// Some late members were assumed, and this is what they leave of the reservation.
    LateMembersPlaced(Vec<Occupant>),

    /// A member that was bound has failed or is being deleted. Its resources are reserved for this long once it has left.
    MemberLost(LostMember, Duration),
    /// The lost member with this UID no longer takes its resources.
    LostMemberLeft(&'a Name),
    /// The lost member with this UID cannot be replaced on its own node, and would fit this one.
    LostMemberMoved(&'a Name, Name),
    /// These pods of a gang that has lost members were assumed on these nodes.
    ReplacementsPlaced(&'a [(&'a Pod, &'a Name)]),
    /// The gang's time to get back to its minimum is up, and its last attempt has failed.
    ReplacementFailed(&'a UnitPods<'a>),

    PreBindFailed {
        /// The UIDs of the commit's pods that are still assumed.
        assumed: Vec<Name>,
        why: Condition,
        /// The node, if provisioning would fail there again.
        failed_node: Option<Name>,
    },
    BindDenied {
        uid: Name,
        why: Condition,
        /// The pod's commit has other pods too.
        has_siblings: bool,
    },
    /// The member with this UID was assumed or bound, and was deleted or rejected before it could start.
    MemberDidNotStart(Name),
    /// Some of its members are bound, and the rest of their commit never was.
    FoundPartiallyBound,
    /// The gang cannot stay as it is bound.
    MustBeEvicted(Condition),
    GangEvictionFailed,
    /// Sent at each reconcile to a gang that is or may be partially bound.
    GangChecked(GangStatus<'a>),
}

/// What the controller is to do about a unit, in order.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// Read its pods again and update the queue, before more units are assigned.
    SyncLater,
    SyncNow,
    /// Put it back in the queue after a backoff.
    BackOff,
    /// Make these occupants its whole reservation, beside what is reserved for replacements.
    SetReservation(Vec<Occupant>),
    ClearReservation(ReservationOutcome),
    /// Reserve this member's resources for its replacement.
    ReserveForReplacement(LostMember),
    /// So many replacements no longer have a reservation.
    ReleaseForReplacements(usize, ReservationOutcome),
    /// Set or clear the `nominatedNodeName` of the pods with these UIDs.
    SetNominatedNodes(Vec<(Name, Option<Name>)>),
    /// The unit no longer needs the pods with these UIDs to be evicted.
    ReleaseVictims(Vec<Name>),
    /// Set the `PodScheduled` condition of the pod with this UID.
    SetCondition(Name, Condition),
    /// Stop assuming these pods, sync, and set their conditions.
    Forget(Vec<(Name, Condition)>),
    /// Evict its bound members.
    EvictGang(Condition),
    /// The unit is not partially bound, or no longer is. The outcome is `None` if it never was.
    EndPartialGang(Option<GangOutcome>),
}

/// What a transition may read.
pub(crate) struct Environment<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) timeouts: &'a Timeouts,
    pub(crate) now: Instant,
}

impl UnitState {
    /// The state of a unit for which nothing is under way.
    pub(crate) const INITIAL: Self = Self {
        reserved: Reserved::Nothing,
        partial_gang: None,
        replacements: Replacements::NONE,
        evict_at: None,
        arriving_until: None,
        is_resuming: false,
        interference: None,
        exclusions: None,
        victims_timed_out: false,
    };

    pub(crate) fn step(&mut self, event: UnitEvent, env: &Environment) -> Vec<Action> {
        use ReservationOutcome::{Expired, GivenUp, Used};

        let mut actions = Vec::new();
        let out = &mut actions;
        let ends_nomination = match event {
            UnitEvent::NoFit => self.waiting_for_victims().is_none(),
            UnitEvent::Nominated(..) | UnitEvent::NominatedNodeLost => true,
            _ => false,
        };
        if ends_nomination && self.nomination().is_some_and(|it| it.has_lost_unreserved_capacity(env.cluster))
        {
            self.interference =
                Some(Interference::after(self.interference.as_ref(), UNKNOWN_SCHEDULER, env.now));
        }
        match event {
            UnitEvent::Synced { is_schedulable, has_minimum, has_members_on_nodes } => {
                let is_needed = match self.reserved {
                    Reserved::Nothing => true,
                    Reserved::Starving => is_schedulable && !has_minimum,
                    Reserved::Nominated(_) => is_schedulable,
                    Reserved::LateMembers { .. } => has_members_on_nodes,
                };
                if !is_needed {
                    self.clear_reservation(GivenUp, out);
                }
                self.victims_timed_out &= is_schedulable;
                self.is_resuming &= is_schedulable;
                self.interference.take_if(|_| !is_schedulable);
            }
            UnitEvent::GangSynced { pods, store, is_incomplete } => {
                self.arriving_until.take_if(|_| !is_incomplete);
                if !self.replacements.is_empty() {
                    release(self.replacements.drop_unexpected(pods, store.jobs(), env.now), GivenUp, out);
                }
                self.check_broken(pods, store, env);
            }
            UnitEvent::MemberArrived => self.arriving_until = Some(env.now + ARRIVAL_GAP),
            UnitEvent::Resumed => self.is_resuming = true,
            UnitEvent::Tick => {
                if let Reserved::Nominated(nomination) = &mut self.reserved
                    && nomination.note_deleted_victims(env.cluster, env.now)
                {
                    out.push(Action::SyncLater);
                }
                if self.reserved.deadline().is_some_and(|deadline| deadline <= env.now) {
                    self.victims_timed_out |= self.has_victims_left();
                    self.clear_reservation(Expired, out);
                }
                if self.exclusions.take_if(|it| it.deadline() <= env.now).is_some() {
                    out.push(Action::SyncLater);
                }
                if self.arriving_until.take_if(|until| *until <= env.now).is_some() {
                    out.push(Action::SyncLater);
                }
                if let Some(interference) = self.interference.as_mut().filter(|it| it.is_due(env.now)) {
                    interference.end_pause();
                    out.push(Action::SyncLater);
                }
                if self.replacements.is_due(env.now) {
                    release(self.replacements.expire(env.now), Expired, out);
                    out.push(Action::SyncLater);
                }
            }
            UnitEvent::Placed => {
                self.is_resuming = false;
                self.interference = None;
                match self.reserved {
                    Reserved::Starving | Reserved::Nominated(_) => self.clear_reservation(Used, out),
                    Reserved::Nothing | Reserved::LateMembers { .. } => {}
                }
            }
            UnitEvent::NoFit => {
                if std::mem::take(&mut self.is_resuming) {
                    out.push(Action::SyncLater);
                }
                if self.nomination().is_some_and(|it| it.waiting_condition().is_none()) {
                    self.clear_reservation(GivenUp, out);
                }
            }

            UnitEvent::Nominated(nomination, occupants) => {
                match self.reserved {
                    Reserved::Starving | Reserved::Nominated(_) => self.clear_reservation(GivenUp, out),
                    Reserved::Nothing | Reserved::LateMembers { .. } => {}
                }
                self.is_resuming = false;
                self.replacements.drop_on(&occupants);
                let nodes = nomination.nodes().map(|(uid, node)| (uid.clone(), Some(node.clone())));
                out.extend([
                    Action::SetNominatedNodes(nodes.collect()),
                    Action::SetReservation(occupants),
                    Action::SyncLater,
                ]);
                self.reserved = Reserved::Nominated(nomination);
            }
            UnitEvent::NominatedNodeLost => {
                if self.is_nominated() {
                    self.clear_reservation(GivenUp, out);
                }
            }
            UnitEvent::NominatedNodeTaken(scheduler) => {
                if self.is_nominated() {
                    self.interference =
                        Some(Interference::after(self.interference.as_ref(), scheduler, env.now));
                    self.clear_reservation(GivenUp, out);
                    out.push(Action::BackOff);
                }
            }
            UnitEvent::PreemptionFailed(refusal) => {
                if self.is_nominated() {
                    if let Some((victim, message)) = refusal {
                        Exclusions::renew(&mut self.exclusions, env.now).add_victim(victim, message);
                    }
                    self.clear_reservation(GivenUp, out);
                    out.push(Action::BackOff);
                }
            }

            UnitEvent::StarvationReserved(occupants) => {
                debug_assert!(!self.is_nominated(), "NoFit comes first, and ends a nomination");
                self.reserved = Reserved::Starving;
                self.replacements.drop_on(&occupants);
                out.push(Action::SetReservation(occupants));
            }
            UnitEvent::StarvationEnded(outcome) => match self.reserved {
                Reserved::Starving => self.clear_reservation(outcome, out),
                // Schedulers must hear that it may no longer reserve.
                _ => out.push(Action::SyncLater),
            },
            UnitEvent::LateMembersReserved { until, occupants } => {
                debug_assert!(!self.is_nominated(), "Placed comes first, and ends a nomination");
                self.reserved = Reserved::LateMembers { until };
                out.push(Action::SetReservation(occupants));
            }
            UnitEvent::LateMembersPlaced(left) => match self.reserved {
                Reserved::LateMembers { .. } if left.is_empty() => self.clear_reservation(Used, out),
                Reserved::LateMembers { .. } => out.push(Action::SetReservation(left)),
                _ => {}
            },

            UnitEvent::MemberLost(member, time) => {
                if self.eviction_reason().is_none() {
                    self.add_lost_member(member, time, env, out);
                }
            }
            UnitEvent::LostMemberLeft(uid) => {
                if let Some(member) = self.replacements.terminating(uid).cloned() {
                    self.add_lost_member(member, env.timeouts.replacement, env, out);
                }
            }
            UnitEvent::LostMemberMoved(uid, node) => {
                out.extend(self.replacements.move_to(uid, node).cloned().map(Action::ReserveForReplacement));
            }
            UnitEvent::ReplacementsPlaced(placed) => release(self.replacements.replace(placed), Used, out),
            UnitEvent::ReplacementFailed(pods) => {
                self.evict_at = None;
                let (needed, time) = (pods.quorum.members, env.timeouts.replacement);
                self.partial_gang(env).start_evicting(Reason::BrokenGang.with(format!(
                    "the group has lacked {} of the {needed} members that it needs for {}, and has {ON_BROKEN}: evict",
                    pods.shortfall().members,
                    humantime::format_duration(time),
                )));
                out.push(Action::SyncLater);
            }

            UnitEvent::PreBindFailed { assumed, why, failed_node } => {
                if let Some(node) = failed_node {
                    Exclusions::renew(&mut self.exclusions, env.now).add_node(node);
                }
                out.push(Action::Forget(assumed.into_iter().map(|uid| (uid, why.clone())).collect()));
                out.push(Action::BackOff);
            }
            // A single replacement that is denied leaves its gang no worse than it was.
            UnitEvent::BindDenied { uid, why, has_siblings: false } if self.partial_gang.is_none() => {
                out.extend([Action::Forget(vec![(uid, why)]), Action::BackOff]);
            }
            UnitEvent::BindDenied { uid, why, .. } => {
                out.push(Action::SetCondition(uid.clone(), why.clone()));
                self.partial_gang(env).add_denied(uid, why, env.now);
            }
            UnitEvent::MemberDidNotStart(uid) => self.partial_gang(env).add_missing(uid),
            UnitEvent::FoundPartiallyBound => {
                if self.partial_gang(env).start_completing() {
                    out.push(Action::SyncLater);
                }
            }
            UnitEvent::MustBeEvicted(why) => {
                self.partial_gang(env).start_evicting(why);
                out.push(Action::SyncLater);
            }
            UnitEvent::GangEvictionFailed => {
                // A disruption budget may not allow the eviction until the gang has been completed.
                if let Some(gang) = &mut self.partial_gang {
                    gang.resume_completing(env.now + env.timeouts.partial_gang);
                    out.push(Action::SyncLater);
                }
            }
            UnitEvent::GangChecked(status) => self.review_partial_gang(&status, env, out),
        }
        actions
    }

    fn add_lost_member(
        &mut self,
        member: LostMember,
        time: Duration,
        env: &Environment,
        out: &mut Vec<Action>,
    ) {
        let has_left = env.cluster.occupant(&member.uid).is_none();
        if has_left {
            out.push(Action::ReserveForReplacement(member.clone()));
        }
        self.replacements.add(member, has_left, env.now + time);
    }

    /// Starts or stops the time after which a gang that has lost a member is evicted.
    fn check_broken(&mut self, pods: &UnitPods, store: &PodStore, env: &Environment) {
        // A gang may also be short because its minimum was raised, or because members succeeded and were deleted.
        let has_lost_member = || {
            self.evict_at.is_some()
                || !self.replacements.is_empty()
                || !pods.pending.is_empty() && pods.to_replace(store) > 0
        };
        let is_job_backing_off = || {
            let mut owners = pods.bound.iter().map(|pod| pod.owner.as_ref().map(|owner| &owner.uid));
            pods.pending.is_empty() && owners.any(|uid| store.jobs().is_active(uid))
        };
        let is_broken = pods.is_below_minimum()
            && self.eviction_reason().is_none()
            && pods.evicts_if_broken()
            && !pods.is_ending()
            && has_lost_member()
            && !is_job_backing_off();
        self.evict_at = is_broken.then(|| self.evict_at.unwrap_or(env.now + env.timeouts.replacement));
    }

    fn clear_reservation(&mut self, outcome: ReservationOutcome, out: &mut Vec<Action>) {
        if let Reserved::Nominated(nomination) = std::mem::take(&mut self.reserved) {
            out.push(Action::SetNominatedNodes(
                nomination.members().map(|uid| (uid.clone(), None)).collect(),
            ));
            out.push(Action::ReleaseVictims(nomination.into_victims()));
        }
        out.extend([Action::ClearReservation(outcome), Action::SyncLater]);
    }

    fn review_partial_gang(&mut self, status: &GangStatus, env: &Environment, out: &mut Vec<Action>) {
        let Some(gang) = &mut self.partial_gang else { return };
        match gang.review(status, env.timeouts.partial_gang, env.cluster, env.now) {
            Review::Confirmed => out.extend([Action::SyncLater, Action::SyncNow]),
            Review::Continues { evict, forget } => {
                out.extend(evict.map(Action::EvictGang));
                out.extend(forget.map(Action::Forget));
            }
            Review::Ended { outcome, denied } => {
                self.partial_gang = None;
                let was_denied = !denied.is_empty();
                out.extend([Action::EndPartialGang(outcome), Action::Forget(denied)]);
                if was_denied {
                    out.push(Action::BackOff);
                }
            }
        }
    }

    fn partial_gang(&mut self, env: &Environment) -> &mut PartialGang {
        self.partial_gang.get_or_insert_with(|| PartialGang::new(env.now + env.timeouts.partial_gang))
    }

    fn nomination(&self) -> Option<&Nomination> {
        match &self.reserved {
            Reserved::Nominated(nomination) => Some(nomination),
            _ => None,
        }
    }

    pub(crate) fn is_initial(&self) -> bool {
        matches!(
            self,
            Self {
                reserved: Reserved::Nothing,
                partial_gang: None,
                replacements,
                evict_at: None,
                arriving_until: None,
                is_resuming: false,
                interference: None,
                exclusions: None,
                victims_timed_out: false
            } if replacements.is_empty()
        )
    }

    /// Whether [`UnitEvent::Tick`] would change anything.
    pub(crate) fn needs_tick(&self, cluster: &Cluster, now: Instant) -> bool {
        self.next_deadline().is_some_and(|deadline| deadline <= now)
            || self.nomination().is_some_and(|it| it.has_newly_deleted_victim(cluster))
    }

    /// When time alone will next give [`UnitEvent::Tick`] something to change.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.reserved.deadline(),
            self.exclusions.as_ref().map(Exclusions::deadline),
            self.arriving_until,
            self.interference.as_ref().and_then(Interference::deadline),
            self.replacements.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Whether the gang has lost members, or has a time at which it is evicted for that.
    pub(crate) fn is_broken(&self) -> bool {
        !self.replacements.is_empty() || self.evict_at.is_some()
    }

    /// Whether the gang is to be evicted once an attempt to replace its lost members has failed.
    pub(crate) fn is_out_of_time_to_replace(&self, now: Instant) -> bool {
        self.evict_at.is_some_and(|at| at <= now) && !self.is_nominated() && !self.replacements.are_awaited()
    }

    /// The lost members whose replacements cannot use their nodes.
    pub(crate) fn lost_without_node(&self, cluster: &Cluster) -> impl Iterator<Item = &LostMember> {
        self.replacements.without_node(cluster)
    }

    pub(crate) fn count_lost_members(&self) -> usize {
        self.replacements.len()
    }

    pub(crate) fn is_lost_member_terminating(&self, uid: &str) -> bool {
        self.replacements.terminating(uid).is_some()
    }

    /// The unit's whole reservation: `occupants`, and what is reserved for replacements.
    pub(crate) fn with_replacements(&self, key: &str, mut occupants: Vec<Occupant>) -> Vec<Occupant> {
        if let Some(highest) = self.replacements.departed().max_by_key(|member| member.priority) {
            let reservation = reservation_for(key, highest, occupants.first());
            occupants.extend(self.replacements.departed().map(|member| occupant_for(member, &reservation)));
        }
        occupants
    }

    pub(crate) fn are_members_arriving(&self) -> bool {
        self.arriving_until.is_some()
    }

    pub(crate) fn is_resuming(&self) -> bool {
        self.is_resuming
    }

    /// The condition for its pods, if it waits for victims to terminate.
    pub(crate) fn waiting_for_victims(&self) -> Option<&Condition> {
        self.nomination()?.waiting_condition()
    }

    /// Whether it is nominated, and some of its victims still exist.
    pub(crate) fn has_victims_left(&self) -> bool {
        self.nomination().is_some_and(Nomination::has_victims_left)
    }

    /// The condition for its pods, if it is nominated and will be within its limits once pods have terminated.
    pub(crate) fn waiting_for_limit(&self, cluster: &Cluster) -> Option<Condition> {
        let nomination = self.nomination().filter(|it| it.waits_for_limit(cluster))?;
        let why = "waiting for pods of its queue to terminate; their resources are reserved";
        Some(nomination.waiting_condition().cloned().unwrap_or_else(|| Reason::Unschedulable.with(why)))
    }

    /// Whether it is nominated to this node, and will no longer fit there.
    pub(crate) fn has_lost_node(&self, node: &Name, id: NodeId, cluster: &Cluster) -> bool {
        self.nomination().is_some_and(|it| !it.will_fit(node, id, cluster))
    }

    /// The UIDs of the pods that are being preempted for it.
    pub(crate) fn victims(&self) -> &[Name] {
        self.nomination().map_or(&[], Nomination::victims)
    }

    pub(crate) fn is_nominated(&self) -> bool {
        self.nomination().is_some()
    }

    pub(crate) fn has_late_members(&self) -> bool {
        matches!(self.reserved, Reserved::LateMembers { .. })
    }

    pub(crate) fn may_be_partially_bound(&self) -> bool {
        self.partial_gang.is_some()
    }

    /// Whether it is a partially bound gang whose missing members go before every other unit.
    pub(crate) fn is_completing(&self) -> bool {
        self.partial_gang.as_ref().is_some_and(PartialGang::is_completing)
    }

    /// Why the gang's bound members are being evicted, if they are.
    pub(crate) fn eviction_reason(&self) -> Option<&Condition> {
        self.partial_gang.as_ref()?.eviction_reason()
    }

    /// Limits what a scheduler may preempt and choose for `unit`, by what has happened to it.
    pub(crate) fn restrict(&self, unit: &mut Unit, cluster: &Cluster) {
        let waits_for_lost_member =
            unit.members.first().is_some_and(|it| self.replacements.will_free_node_for(it.spec(), cluster));
        if self.waiting_for_victims().is_some()
            || waits_for_lost_member
            || self.interference.as_ref().is_some_and(Interference::forbids_preemption)
        {
            unit.preemption = Preemption::Never;
        } else if self.victims_timed_out && unit.preemption == Preemption::Allowed {
            unit.preemption = Preemption::OfStaying;
        }
        if let Some(exclusions) = &self.exclusions {
            exclusions.apply_to(unit);
        }
    }

    /// Adds those limits to the message that says why the unit waits.
    pub(crate) fn explain(&self, message: &mut String) {
        if let Some(exclusions) = &self.exclusions {
            exclusions.explain(message);
        }
        if let Some(interference) = &self.interference {
            interference.explain(message);
        }
    }
}

fn release(count: usize, outcome: ReservationOutcome, out: &mut Vec<Action>) {
    if count > 0 {
        out.push(Action::ReleaseForReplacements(count, outcome));
    }
}

impl Reserved {
    /// When it lapses. A starving gang's time is kept by the queue, which gives one gang a turn at a time.
    fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Nothing | Self::Starving => None,
            Self::Nominated(nomination) => Some(nomination.deadline()),
            Self::LateMembers { until } => Some(*until),
        }
    }
}
