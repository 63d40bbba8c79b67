//! What a running gang may lose of its subgroups: each one either stays complete or goes whole.

use foldhash::{HashMap, HashSet};

use super::{Subgroup, SubgroupTree};
use crate::{Cluster, Name, Occupant, PodInfo, derived_labels::SUBGROUPS};

/// The subgroups of a gang's members on nodes.
#[derive(Clone, Debug)]
pub(crate) struct SubgroupSurplus {
    tree: SubgroupTree,
    /// By the value of a pod's label: its innermost subgroup.
    innermost: HashMap<Name, usize>,
    /// By subgroup: the UIDs of the pods in it or below it.
    uids: Vec<Vec<Name>>,
    /// By subgroup: how many bound pods or complete children it has.
    counts: Vec<usize>,
}

impl SubgroupSurplus {
    /// `None` if no member is in a subgroup.
    pub(crate) fn new(members: &[(&Occupant, &PodInfo)]) -> Option<Self> {
        let tree = SubgroupTree::of_labels(members.iter().map(|(_, pod)| &*pod.labels))?;
        let len = tree.subgroups().len();
        let (mut innermost, mut uids, mut counts) = (HashMap::default(), vec![Vec::new(); len], vec![0; len]);
        for (index, (member, pod)) in members.iter().enumerate() {
            let Some(label) = pod.labels.get(SUBGROUPS) else { continue };
            innermost.insert(label.clone(), tree.innermost(index));
            let mut adds_one = !member.is_assumed();
            for id in tree.ancestry(tree.innermost(index)) {
                uids[id].push(member.uid.clone());
                counts[id] += usize::from(adds_one);
                adds_one &= counts[id] == tree.subgroup(id).min;
            }
        }
        Some(Self { tree, innermost, uids, counts })
    }

    fn ancestry(&self, pod: &PodInfo) -> impl Iterator<Item = usize> {
        let innermost = pod.labels.get(SUBGROUPS).and_then(|label| self.innermost.get(label));
        self.tree.ancestry(innermost.copied().unwrap_or(SubgroupTree::ROOT))
    }

    /// The UIDs of each subgroup that the pod is in, innermost first.
    pub(crate) fn around(&self, pod: &PodInfo) -> Vec<&[Name]> {
        self.ancestry(pod).filter(|&id| id != SubgroupTree::ROOT).map(|id| &self.uids[id][..]).collect()
    }

    pub(crate) fn check<'a>(&self, evicted: impl Iterator<Item = &'a PodInfo>) -> Result<(), &'static str> {
        // By subgroup: how many of its pods would be left, and its count.
        let mut left = HashMap::default();
        for pod in evicted {
            let mut takes_one = pod.labels.contains_key(SUBGROUPS);
            for id in self.ancestry(pod) {
                let (pods, count) = left.entry(id).or_insert((self.uids[id].len(), self.counts[id]));
                *pods = pods.saturating_sub(1);
                if takes_one {
                    takes_one = *count > 0 && *count == self.tree.subgroup(id).min;
                    *count = count.saturating_sub(1);
                }
            }
        }
        let is_short = |id: usize, count: usize| count < self.tree.subgroup(id).min;
        if left.get(&SubgroupTree::ROOT).is_some_and(|&(_, count)| is_short(SubgroupTree::ROOT, count)) {
            return Err("its gang would be left running with too few complete subgroups");
        }
        if left.iter().any(|(&id, &(pods, count))| pods > 0 && is_short(id, count)) {
            return Err("a subgroup of its gang would be left running incomplete");
        }
        Ok(())
    }
}

impl Cluster {
    /// For each of `victims`, a key that it shares with the others of its subgroup, if that must go whole. `stays`
    /// says by UID which of the cluster's pods are not victims.
    pub fn subgroups_lost_with<'a>(
        &self,
        victims: impl Iterator<Item = &'a PodInfo>,
        stays: impl Fn(&Name) -> bool,
    ) -> Vec<Option<Name>> {
        let mut seen_gangs = HashSet::default();
        let mut kept = HashSet::default();
        let mut lost = Vec::new();
        for victim in victims {
            let mut keys = indivisible_subgroups(victim);
            if !keys.is_empty() && seen_gangs.insert(&victim.gang) {
                let staying = self.gang_members(&victim.gang).filter(|(member, _)| stays(&member.uid));
                kept.extend(staying.flat_map(|(_, pod)| indivisible_subgroups(pod)));
            }
            keys.retain(|key| !kept.contains(key));
            lost.push(keys.into_iter().next());
        }
        lost
    }
}

/// A key for each of the pod's subgroups that one pod alone may not complete, outermost first.
fn indivisible_subgroups(pod: &PodInfo) -> Vec<Name> {
    let path = Subgroup::path_in(&pod.labels);
    let mut key = pod.gang.to_string();
    let mut keys = Vec::new();
    for (depth, subgroup) in path.iter().enumerate().skip(1) {
        key = format!("{key}/{}", subgroup.name);
        let is_innermost = depth + 1 == path.len();
        if subgroup.min > usize::from(is_innermost) {
            keys.push(key.as_str().into());
        }
    }
    keys
}
