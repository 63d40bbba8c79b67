//! The members that a running gang has lost, and the resources that are reserved for their replacements.
//!
//! A lost member's resources are reserved from the moment that it leaves its node, so they are never counted twice and
//! never free. The reservation ends when a pod takes its place, when none is expected any more, or when its time is up.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;
use ullage_k8s::Pod;
use ullage_model::{Cluster, LifetimeClass, Name, Occupant, Purpose, Reservation, SchedulingSpec};

use crate::{
    cluster_state::events::ClusterEvent, context::Context, key::UnitKey, lost_member::LostMember,
    store::Jobs, unit_pods::UnitPods,
};

/// Starts the UID of each occupant that is reserved for a replacement.
const UID_PREFIX: &str = "replacement/";
/// A gang whose PodGroup has been gone this long is being deleted. Volcano's controller deletes the PodGroup and creates
/// it again whenever it restarts one pod.
const GROUP_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Entry {
    member: LostMember,
    /// The member no longer takes its resources.
    has_left: bool,
    /// `None` if the member has been terminating for too long to wait for.
    until: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Replacements {
    /// By the lost member's UID.
    lost: BTreeMap<Name, Entry>,
    /// No entry's time is up before this.
    next_deadline: Option<Instant>,
    /// The gang's PodGroup is gone, and no replacement is expected unless it is back by then.
    group_due: Option<Instant>,
}

pub(crate) fn is_for_replacement(occupant: &Occupant) -> bool {
    occupant.uid.starts_with(UID_PREFIX)
}

impl Replacements {
    pub(super) const NONE: Self = Self { lost: BTreeMap::new(), next_deadline: None, group_due: None };

    pub(super) fn len(&self) -> usize {
        self.lost.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lost.is_empty()
    }

    pub(super) fn add(&mut self, member: LostMember, has_left: bool, until: Instant) {
        if self.is_empty() {
            *self = Self::NONE;
        }
        self.next_deadline = self.next_deadline.into_iter().chain([until]).min();
        self.lost.insert(member.uid.clone(), Entry { member, has_left, until: Some(until) });
    }

    /// The lost member with this UID, if it was still on its node when last seen.
    pub(super) fn terminating(&self, uid: &str) -> Option<&LostMember> {
        self.lost.get(uid).filter(|entry| !entry.has_left).map(|entry| &entry.member)
    }

    /// Takes out one lost member for each pod that has been placed, on its node if there is one. Returns how many.
    pub(super) fn replace(&mut self, placed: &[(&Pod, &Name)]) -> usize {
        let before = self.lost.len();
        let mut by_node = BTreeMap::<Name, Vec<Name>>::new();
        for (uid, entry) in self.lost.iter().filter(|(_, entry)| entry.has_left) {
            by_node.entry(entry.member.node.clone()).or_default().push(uid.clone());
        }
        let mut elsewhere = Vec::new();
        for &(pod, node) in placed {
            match by_node.get_mut(node).filter(|uids| !uids.is_empty()) {
                Some(uids) => {
                    let alike = uids.iter().position(|uid| self.lost[uid].member.is_like(pod));
                    self.lost.remove(&uids.swap_remove(alike.unwrap_or(0)));
                }
                None => elsewhere.push(pod),
            }
        }
        for pod in elsewhere {
            self.lost.extract_if(.., |_, entry| entry.member.is_like(pod)).next();
        }
        before - self.lost.len()
    }

    /// Takes out the members for which no replacement is expected any more. Returns how many.
    pub(super) fn drop_unexpected(&mut self, pods: &UnitPods, jobs: &Jobs, now: Instant) -> usize {
        let before = self.lost.len();
        self.group_due = pods.has_lost_group().then(|| self.group_due.unwrap_or(now + GROUP_GRACE));
        let is_over = pods.is_ending() || self.group_due.is_some_and(|due| due <= now);
        // Without its PodGroup, the gang's minimum is not known.
        let mut missing = if self.group_due.is_some() { before } else { pods.shortfall().members };
        self.lost.retain(|_, Entry { member, .. }| {
            let job = member.owner.as_ref().and_then(|owner| jobs.get(owner));
            // Members often fail together, and their Job then creates them all again.
            let is_retried = job.is_some() && !member.was_only_deleted;
            if is_over && !is_retried || job.is_some_and(|job| job.is_stopped) {
                return false;
            }
            // Operators delete the members that still run once others have succeeded. A Job says if it has stopped.
            let is_needed = (missing > 0 || member.is_head) && (job.is_some() || pods.succeeded.is_empty());
            missing = missing.saturating_sub(1);
            is_needed || !member.was_only_deleted
        });
        before - self.lost.len()
    }

    /// Takes out the members that have left these nodes, as another reservation of the gang now covers them.
    pub(super) fn drop_on(&mut self, reserved: &[Occupant]) {
        let nodes = foldhash::HashSet::from_iter(reserved.iter().map(|occupant| &occupant.node));
        self.lost.retain(|_, entry| !entry.has_left || !nodes.contains(&entry.member.node));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        [self.next_deadline, self.group_due].into_iter().flatten().min().filter(|_| !self.is_empty())
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|due| due <= now)
    }

    /// Takes out the members whose time is up, and returns how many. One that is still terminating stays.
    pub(super) fn expire(&mut self, now: Instant) -> usize {
        let before = self.lost.len();
        self.lost.retain(|_, entry| entry.until.take_if(|until| *until <= now).is_none() || !entry.has_left);
        self.next_deadline = self.lost.values().filter_map(|entry| entry.until).min();
        before - self.lost.len()
    }

    /// Whether any member's time is not up yet.
    pub(super) fn are_awaited(&self) -> bool {
        self.lost.values().any(|entry| entry.until.is_some())
    }

    /// Whether a member is about to leave a node that a pod with `spec` could use.
    pub(super) fn will_free_node_for(&self, spec: &SchedulingSpec, cluster: &Cluster) -> bool {
        let leaving = self.lost.values().filter(|entry| !entry.has_left && entry.until.is_some());
        leaving
            .filter_map(|entry| cluster.id(&entry.member.node))
            .any(|id| cluster.check_static_filters(spec, id).is_ok())
    }

    /// The members that are awaited on nodes which their replacements cannot use.
    pub(super) fn without_node(&self, cluster: &Cluster) -> impl Iterator<Item = &LostMember> {
        let awaited = self.lost.values().filter(|entry| entry.until.is_some()).map(|entry| &entry.member);
        awaited.filter(|member| member.needs_another_node(cluster))
    }

    /// Makes `node` the place of the lost member with this UID, and returns that member.
    pub(super) fn move_to(&mut self, uid: &str, node: Name) -> Option<&LostMember> {
        let entry = self.lost.get_mut(uid)?;
        (entry.member.node, entry.has_left) = (node, true);
        Some(&entry.member)
    }

    /// The members whose resources are to be reserved.
    pub(super) fn departed(&self) -> impl Iterator<Item = &LostMember> {
        self.lost.values().filter(|entry| entry.has_left).map(|entry| &entry.member)
    }
}

/// The reservation that `member`'s resources become part of. Schedulers take a unit to have only one, so that is the
/// one of `existing`, which is reserved for the same unit.
pub(crate) fn reservation_for(key: &str, member: &LostMember, existing: Option<&Occupant>) -> Reservation {
    match existing.and_then(Occupant::reservation) {
        Some(reservation) => reservation.clone(),
        None => Reservation { unit: key.into(), priority: member.priority, purpose: Purpose::LateMembers },
    }
}

/// Another node for `member`, by the cluster's events since a position. All nodes are tried if its own has changed.
pub(crate) fn node_for_replacement(
    key: &UnitKey,
    member: &LostMember,
    since: u64,
    cx: &Context,
) -> Option<Name> {
    let events = || cx.cluster.events().since(since).into_iter().flatten().map(|(_, event)| event);
    let candidates = if events().any(|event| event.node() == Some(&member.node)) {
        Vec::from_iter(cx.cluster.nodes().map(|(_, node)| &node.name))
    } else {
        events().filter_map(|it| if let ClusterEvent::Freed(node) = it { Some(node) } else { None }).collect()
    };
    let fits = |node: &&Name| cx.cluster.id(node).is_some_and(|id| member.fits(id, cx.cluster));
    let mut fitting = candidates.into_iter().filter(fits).peekable();
    fitting.peek()?;
    // A replacement that exists is first in the queue, and gets its node from a scheduler.
    let pods = Some(cx.pods(key)).filter(|pods| pods.pending.is_empty())?;
    let is_allowed = pods.allows_node(cx.store, cx.cluster);
    fitting.filter(|node| is_allowed(node)).min().cloned()
}

/// What is reserved in the place of `member`.
pub(crate) fn occupant_for(member: &LostMember, reservation: &Reservation) -> Occupant {
    Occupant {
        uid: format!("{UID_PREFIX}{}", member.uid).into(),
        node: member.node.clone(),
        requests: member.spec.requests.clone(),
        tenure: LifetimeClass::Reserved(reservation.clone().into()),
        ..Occupant::default()
    }
}
