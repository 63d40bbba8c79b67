//! The pods that are ours to schedule, and the units that they form.

use std::{cmp::Reverse, collections::BTreeSet};

use foldhash::HashMap;
use ullage_k8s::{Condition, GangTerms, Obstacle, Phase, Pod, annotations};
use ullage_model::{Cluster, Member, Name, Unit};

/// The reasons for which a leader evicts.
pub(super) const PART_BOUND: &str = "PartBound";
pub(super) const LATE_BIND: &str = "LateBind";

/// More waiting members than this would not fit in a message.
const MAX_MEMBERS: usize = 10_000;

/// A unit's place in the queue: part-bound gangs, then the highest priority, then the oldest. The name makes it a
/// total order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) is_ordinary: bool,
    priority: Reverse<i32>,
    created: i64,
    name: Name,
}

/// What a unit's pods call for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// None of them waits.
    Nothing,
    /// These wait, and no scheduler could help.
    Blocked(Vec<Name>, Condition),
    Placing(Unit, Rank),
}

/// How far a gang has got.
#[derive(Default)]
pub(super) struct Census<'a> {
    pub(super) minimum: usize,
    /// Members that have a node and are neither finished nor leaving.
    pub(super) bound: Vec<&'a Pod>,
    pub(super) held: Vec<&'a Pod>,
    pub(super) succeeded: usize,
}

impl<'a> Census<'a> {
    /// A held member, if the gang's minimum still rests on those.
    pub(super) fn unconfirmed(&self) -> Option<&'a Pod> {
        self.held.first().copied().filter(|_| self.bound.len() + self.succeeded < self.minimum)
    }

    /// How many more members need room.
    pub(super) fn shortfall(&self) -> usize {
        self.minimum.saturating_sub(self.bound.len() + self.held.len() + self.succeeded)
    }
}

pub(super) struct Roster {
    scheduler_names: Vec<Name>,
    /// By UID: our pending pods, and all members of our groups.
    pods: HashMap<Name, Pod>,
    /// By unit key: the name and UID of each pod.
    units: HashMap<Name, BTreeSet<(Name, Name)>>,
}

impl Roster {
    pub(super) fn new(scheduler_names: Vec<Name>) -> Self {
        Self { scheduler_names, pods: HashMap::default(), units: HashMap::default() }
    }

    pub(super) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.get(uid)
    }

    pub(super) fn is_ours(&self, pod: &Pod) -> bool {
        self.scheduler_names.contains(&pod.scheduler_name)
    }

    pub(super) fn members(&self, key: &str) -> impl Iterator<Item = &Pod> + use<'_> {
        self.units.get(key).into_iter().flatten().filter_map(|(_, uid)| self.pods.get(uid))
    }

    pub(super) fn census(&self, key: &str, cluster: &Cluster) -> Census<'_> {
        let mut census = Census::default();
        for pod in self.members(key).filter(|pod| !pod.terminating) {
            census.minimum =
                census.minimum.max(pod.gang_terms.as_ref().map_or(1, |terms| terms.min_member as usize));
            match cluster.occupant(&pod.uid) {
                Some(occupant) if occupant.held => census.held.push(pod),
                Some(_) => census.bound.push(pod),
                None => census.succeeded += usize::from(pod.phase == Phase::Succeeded),
            }
        }
        census
    }

    /// Some of the gang is bound, and too little of it has room.
    pub(super) fn is_short(&self, key: &str, cluster: &Cluster) -> bool {
        let census = self.census(key, cluster);
        !census.bound.is_empty() && census.shortfall() > 0
    }

    /// The gang is short because a pod that was placed with its bound members never got its bind, or because
    /// its eviction was left half done. One that lost a member later, or is finishing, is not.
    pub(super) fn is_part_bound(&self, key: &str, cluster: &Cluster) -> bool {
        let is_marked = |pod: &Pod| {
            pod.disruption.as_ref().is_some_and(|mark| [PART_BOUND, LATE_BIND].contains(&&*mark.reason))
        };
        let mut staying = self.members(key).filter(|pod| !pod.terminating);
        staying.any(|pod| is_marked(pod) || self.next_waits(pod, cluster)) && self.is_short(key, cluster)
    }

    fn next_waits(&self, pod: &Pod, cluster: &Cluster) -> bool {
        let next =
            pod.next_in_commit.as_ref().filter(|_| pod.node.is_some()).and_then(|uid| self.pods.get(uid));
        next.is_some_and(|next| {
            next.node.is_none() && !next.terminating && cluster.occupant(&next.uid).is_none()
        })
    }

    pub(super) fn has_unit(&self, key: &str) -> bool {
        self.units.contains_key(key)
    }

    pub(super) fn unit_keys(&self) -> impl Iterator<Item = &Name> {
        self.units.keys()
    }

    /// Returns the keys of the units that the pod left or is in.
    pub(super) fn set(&mut self, pod: Pod) -> impl Iterator<Item = Name> + use<> {
        let left = self.remove(&pod.uid);
        let matters = pod.group.is_some() || pod.node.is_none();
        let joined = (matters && self.is_ours(&pod)).then(|| {
            let key = unit_key(&pod);
            self.units.entry(key.clone()).or_default().insert((pod.name.clone(), pod.uid.clone()));
            self.pods.insert(pod.uid.clone(), pod);
            key
        });
        left.into_iter().chain(joined)
    }

    /// Returns the key of the unit that the pod left.
    pub(super) fn remove(&mut self, uid: &str) -> Option<Name> {
        let pod = self.pods.remove(uid)?;
        let key = unit_key(&pod);
        let members = self.units.get_mut(&key)?;
        members.remove(&(pod.name, pod.uid));
        if members.is_empty() {
            self.units.remove(&key);
        }
        Some(key)
    }

    /// Works out a unit from its pods as they are now. `cluster` says which of them have room.
    ///
    /// A gang's quorum counts the members that have room or have succeeded. So a restarted job is a gang
    /// again, and the retry of one failed member is not left waiting for siblings that are done.
    pub(super) fn need(&self, key: &Name, cluster: &Cluster) -> Need {
        let (mut waiting, mut anchors, mut settled) = (Vec::new(), BTreeSet::new(), 0);
        for pod in self.members(key).filter(|pod| !pod.terminating) {
            if let Some(occupant) = cluster.occupant(&pod.uid) {
                anchors.insert(&occupant.node);
                settled += 1;
            } else if pod.phase == Phase::Succeeded {
                settled += 1;
            } else if pod.node.is_none() && !pod.gated && !pod.phase.is_terminal() {
                waiting.push(pod);
            }
        }
        let Some(rank) = waiting.iter().map(|pod| rank(pod)).min() else { return Need::Nothing };
        match needed(&waiting, settled) {
            Err(condition) => Need::Blocked(waiting.iter().map(|pod| pod.uid.clone()).collect(), condition),
            Ok((needed, required_topology)) => {
                let member = |pod: &&Pod| Member { uid: pod.uid.clone(), template: pod.template.clone() };
                let anchors =
                    anchors.into_iter().filter(|_| !required_topology.is_empty()).cloned().collect();
                let members = waiting.iter().map(member).collect();
                Need::Placing(Unit { key: key.clone(), members, needed, required_topology, anchors }, rank)
            }
        }
    }
}

pub(super) fn unit_key(pod: &Pod) -> Name {
    match &pod.group {
        Some(group) => format!("group/{}/{group}", pod.namespace).into(),
        None => format!("pod/{}", pod.uid).into(),
    }
}

/// A condition with a message that is safe to store and show.
pub(super) fn condition(reason: &'static str, message: &str) -> Condition {
    Condition { reason: Name::new_static(reason), message: ullage_mesh::clip(message).into() }
}

fn rank(pod: &Pod) -> Rank {
    Rank { is_ordinary: true, priority: Reverse(pod.priority), created: pod.created, name: pod.name.clone() }
}

/// How many of the `waiting` pods must be placed together and within which topology, or why none can be.
fn needed(waiting: &[&Pod], settled: usize) -> Result<(usize, Vec<Name>), Condition> {
    if let Some((pod, obstacle)) = waiting.iter().find_map(|pod| Some((pod, pod.obstacle.as_ref()?))) {
        let name = &pod.name;
        return Err(match obstacle {
            Obstacle::InvalidGroup(why) => condition("InvalidGroup", &format!("pod {name}: {why}")),
            Obstacle::Unsupported(field) => condition(
                "Unsupported",
                &format!(
                    "pod {name} uses {field}, which Ullage does not implement; use another scheduler for it"
                ),
            ),
        });
    }
    let Some((first, terms)) = waiting.first().and_then(|pod| Some((pod, pod.gang_terms.as_ref()?))) else {
        return Ok((1, Vec::new()));
    };
    if let Some(other) = waiting.iter().find(|pod| pod.gang_terms.as_ref() != Some(terms)) {
        let (min, topology) = (annotations::MIN_MEMBER, annotations::REQUIRED_TOPOLOGY);
        let message =
            format!("pods {} and {} of one group differ in {min} or {topology}", first.name, other.name);
        return Err(condition("InvalidGroup", &message));
    }
    if waiting.len() > MAX_MEMBERS {
        return Err(condition(
            "InvalidGroup",
            &format!("a group may have at most {MAX_MEMBERS} pods waiting"),
        ));
    }
    let GangTerms { min_member, required_topology } = terms;
    let needed = (*min_member as usize).saturating_sub(settled).max(1);
    if waiting.len() < needed {
        let message =
            format!("the group needs {min_member} members and {} are missing", needed - waiting.len());
        return Err(condition("MissingMembers", &message));
    }
    Ok((needed, required_topology.clone()))
}
