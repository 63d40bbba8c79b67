//! The pods that are ours to schedule, and the units that they form.

use std::{cmp::Reverse, collections::BTreeSet};

use foldhash::HashMap;
use ullage_k8s::{Condition, GangTerms, Obstacle, Phase, Pod, annotations};
use ullage_model::{Cluster, Member, Name, Unit};

/// More waiting members than this would not fit in a message.
const MAX_MEMBERS: usize = 10_000;

/// A unit's place in the queue: highest priority first, then oldest. The name makes it a total order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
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
        let joined = (matters && self.scheduler_names.contains(&pod.scheduler_name)).then(|| {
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
        let pods = self.units.get(key).into_iter().flatten().filter_map(|(_, uid)| self.pods.get(uid));
        let (mut waiting, mut anchors, mut settled) = (Vec::new(), BTreeSet::new(), 0);
        for pod in pods.filter(|pod| !pod.terminating) {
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
    Rank { priority: Reverse(pod.priority), created: pod.created, name: pod.name.clone() }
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
