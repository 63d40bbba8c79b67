//! The unit that some pods make, or why they make none.

use std::{cmp::Reverse, collections::BTreeSet, fmt::Write, sync::Arc};

use ullage_k8s::{Condition, Pod};
use ullage_model::{
    Affinity, AffinityKind, Cluster, Gang, Labels, Member, Name, Precedence, Preemption, Quorum, Resources,
    Unit,
};

use super::{PodStore, UnitPods, condition, role_of};

pub(in crate::state) const MISSING_MEMBERS: &str = "MissingMembers";
/// More waiting members than this would not fit in a message.
const MAX_MEMBERS: usize = 10_000;

/// A unit's place in the queue: part-bound gangs, then the highest priority, then the oldest. The name makes it a
/// total order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::state) struct Rank {
    pub(in crate::state) is_ordinary: bool,
    pub(in crate::state) priority: Reverse<i32>,
    created: i64,
    name: Name,
}

impl Rank {
    pub(in crate::state) fn new(priority: i32, oldest: &Pod) -> Self {
        Self {
            is_ordinary: true,
            priority: Reverse(priority),
            created: oldest.created,
            name: oldest.name.clone(),
        }
    }
}

/// What a unit's pods call for.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::state) enum PreEnqueue {
    /// None of them waits.
    Nothing,
    /// Those that wait cannot be helped by any scheduler.
    Blocked(Condition),
    Schedulable(Box<Unit>, Rank),
}

impl PodStore {
    pub(in crate::state) fn need(&self, key: &Name, census: &UnitPods, cluster: &Cluster) -> PreEnqueue {
        let Some(oldest) = census.waiting.iter().min_by_key(|pod| pod.created) else {
            return PreEnqueue::Nothing;
        };
        match self.unit(key, oldest, census, cluster) {
            Err(why) => PreEnqueue::Blocked(why),
            Ok(unit) => {
                let rank = Rank::new(unit.priority, oldest);
                PreEnqueue::Schedulable(unit.into(), rank)
            }
        }
    }

    /// What a gang with members on nodes cannot do without, should it be preempted.
    pub(in crate::state) fn gang(&self, census: &UnitPods) -> Option<Gang> {
        // Without its PodGroup or its priority, it could be cut below its minimum or by a unit that it outranks.
        let first = census.live().next().filter(|&pod| self.unlisted.knows_group(pod, census));
        first.map(|_| Gang {
            quorum: census.missing_beside(std::iter::empty()),
            priority: self.priority(census, census.live()),
        })
    }

    /// The group's class's, or else the highest of `pods`.
    pub(in crate::state) fn priority<'a>(
        &self,
        census: &UnitPods,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> i32 {
        let class = census.group.and_then(|group| self.priority_of(group.terms.priority_class.as_ref()?));
        class.or_else(|| pods.map(|pod| pod.priority).max()).unwrap_or(0)
    }

    fn unit(
        &self,
        key: &Name,
        oldest: &Pod,
        census: &UnitPods,
        cluster: &Cluster,
    ) -> Result<Unit, Condition> {
        self.unlisted.check(census)?;
        census.check_terms()?;
        let (mut affinity, shortfall, waiting) = (census.affinity()?, census.shortfall(), &census.waiting);
        if waiting.len() > MAX_MEMBERS {
            return Err(condition(
                "InvalidGroup",
                &format!("a group may have at most {MAX_MEMBERS} pods waiting"),
            ));
        }
        let absent = shortfall.less(waiting.iter().map(|pod| role_of(pod)));
        if !absent.is_met() {
            return Err(missing_members(census, &absent));
        }
        let is_running = census.live().next().is_some();
        let terms = census.group.map(|group| &group.terms);
        let running = || Resources::total(census.live().map(|pod| &pod.template.requests));
        // The job cannot be expected to finish without these members.
        let is_expected = || {
            !shortfall.is_met()
                || census.live().any(|pod| pod.is_head)
                || terms.is_some_and(|terms| !terms.min_resources.minus(&running()).is_empty())
        };
        let precedence = if is_running && is_expected() { Precedence::Running } else { Precedence::Ordinary };
        let member = |pod: &&Pod| {
            Ok(Member {
                uid: pod.uid.clone(),
                template: pod.template.clone(),
                labels: pod.labels.clone(),
                claims: self.volumes.resolve(pod)?,
                role: Some(role_of(pod))
                    .filter(|role| shortfall.roles.contains_key(*role))
                    .cloned()
                    .unwrap_or_default(),
                is_daemon: pod.is_daemon,
            })
        };
        if waiting.len() > 1 {
            prefer_own_affinity(&mut affinity, oldest, cluster);
        }
        let is_starting = !is_running && census.succeeded.is_empty();
        Ok(Unit {
            spared: Vec::new(),
            key: key.clone(),
            namespace: oldest.namespace.clone(),
            name: oldest.group.clone().unwrap_or_else(|| oldest.name.clone()),
            labels: shared_labels(oldest, waiting),
            priority: self.priority(census, waiting.iter().copied()),
            precedence,
            preemption: if waiting.iter().all(|pod| pod.may_preempt)
                && self.unlisted.for_preemption().is_none()
            {
                Preemption::Allowed
            } else {
                Preemption::Never
            },
            members: waiting.iter().map(member).collect::<Result<Box<_>, Condition>>()?.into(),
            needed: if shortfall.is_met() { 1.into() } else { shortfall },
            min_resources: terms
                .filter(|_| is_starting)
                .map(|terms| terms.min_resources.clone())
                .unwrap_or_default(),
            anchors: if affinity.has_topology() { anchors(census, cluster) } else { Vec::new() },
            affinity,
            is_starving: false,
        })
    }
}

/// The first of some pods that must be with each other may go anywhere, and should go where the rest fit too.
fn prefer_own_affinity(affinity: &mut Affinity, pod: &Pod, cluster: &Cluster) {
    let mut terms = pod.template.presence.terms.iter().filter(|term| term.bond == AffinityKind::Together);
    if let Some(term) = terms.find(|term| term.pods.matches(&pod.namespace, &pod.labels, cluster)) {
        affinity.add_topology(&[], std::slice::from_ref(&term.topology_key));
    }
}

/// A retry whose siblings have all finished goes where the last of them ran.
fn anchors(census: &UnitPods, cluster: &Cluster) -> Vec<Name> {
    let nodes: BTreeSet<_> =
        census.live().filter_map(|pod| Some(&cluster.occupant(&pod.uid)?.node)).collect();
    let last = census.succeeded.iter().filter(|_| nodes.is_empty()).max_by_key(|pod| pod.created);
    nodes.into_iter().chain(last.and_then(|pod| pod.node.as_ref())).cloned().collect()
}

fn shared_labels(one: &Pod, all: &[&Pod]) -> Arc<Labels> {
    let is_shared = |(key, value): &(&Name, &Name)| all.iter().all(|pod| pod.labels.get(key) == Some(value));
    match all {
        [_] => one.labels.clone(),
        _ => Arc::new(
            one.labels.iter().filter(is_shared).map(|(key, value)| (key.clone(), value.clone())).collect(),
        ),
    }
}

fn missing_members(census: &UnitPods, absent: &Quorum) -> Condition {
    let mut message =
        format!("the group needs {} members and lacks {}", census.quorum.members, absent.members);
    for (index, (role, count)) in absent.roles.iter().enumerate() {
        let _ = write!(message, "{} {count} of {role}", if index == 0 { ", among them" } else { " and" });
    }
    if census.gated > 0 {
        let _ = write!(message, "; {} with scheduling gates do not count yet", census.gated);
    }
    condition(MISSING_MEMBERS, &message)
}
