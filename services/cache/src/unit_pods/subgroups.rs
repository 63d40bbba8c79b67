//! What a gang's subgroups lack, and how a scheduler is told of them.

use std::sync::Arc;

use foldhash::HashSet;
use ullage_k8s::{
    Condition, Pod,
    group::{PodGroup, SubgroupSpec, Subgroups},
};
use ullage_model::{Affinity, Cluster, Member, Name, Node, Subgroup, SubgroupTree, Unit};

use super::{UnitPods, gang_spec};
use crate::{reason::Reason, store::PodStore};

/// A PodGroup's subgroups, and some of its pods in them.
pub(crate) struct SubgroupCounts<'a> {
    stated: &'a Subgroups,
    tree: SubgroupTree,
    pods: Vec<&'a Pod>,
}

impl<'a> SubgroupCounts<'a> {
    /// With no pods yet. `None` if the group has no subgroups.
    pub(crate) fn new(group: Option<&'a PodGroup>) -> Option<Self> {
        let stated = Some(&group?.terms.subgroups).filter(|stated| !stated.is_empty())?;
        let mut tree = SubgroupTree::default();
        for (_, path) in stated.iter() {
            tree.add_subgroups(path);
        }
        Some(Self { stated, tree, pods: Vec::new() })
    }

    pub(crate) fn add(&mut self, pod: &'a Pod) {
        let id = self.tree.add_subgroups(&pod.subgroups);
        self.tree.add_pod(id);
        self.pods.push(pod);
    }

    fn with(mut self, pods: impl Iterator<Item = &'a Pod>) -> Self {
        for pod in pods {
            self.add(pod);
        }
        self
    }

    /// By subgroup: what it lacks beside all the pods.
    fn missing(&self) -> Vec<usize> {
        self.tree.missing_beside(0..self.pods.len())
    }

    /// The fewest further pods that could make enough subgroups complete.
    pub(crate) fn pods_lacking(&self) -> usize {
        self.pods_lacking_in(SubgroupTree::ROOT, &self.missing())
    }

    fn pods_lacking_in(&self, id: usize, missing: &[usize]) -> usize {
        let incomplete = self.tree.children(id).iter().filter(|&&child| missing[child] > 0);
        let mut lacking = Vec::from_iter(incomplete.map(|&child| self.pods_lacking_in(child, missing)));
        lacking.sort_unstable();
        lacking.truncate(missing[id]);
        // The rest are pods, or children that have no pod yet.
        let size = self.splitting(id).map_or(1, |spec| spec.min_pods as usize);
        let rest = (missing[id] - lacking.len()).saturating_mul(size);
        lacking.into_iter().fold(rest, usize::saturating_add)
    }

    /// The rule that makes the subgroup's children, if they are not stated one by one.
    fn splitting(&self, id: usize) -> Option<&'a SubgroupSpec> {
        self.stated.named(&self.tree.subgroup(id).name).filter(|spec| spec.split_by.is_some())
    }

    /// What states the subgroup's topology.
    fn spec_of(&self, id: usize) -> Option<&'a SubgroupSpec> {
        let own = || self.stated.named(&self.tree.subgroup(id).name).filter(|spec| spec.split_by.is_none());
        self.splitting(self.tree.ancestry(id).nth(1)?).or_else(own)
    }

    /// What the incomplete subgroup lacks, for users.
    fn describe(&self, id: usize, missing: &[usize]) -> String {
        let Subgroup { name, min, .. } = self.tree.subgroup(id);
        let (has, lacks) = (min - missing[id], missing[id]);
        if let Some(spec) = self.splitting(id) {
            return format!(
                "{name} has {has} of the {min} subgroups of {} pod(s) that it needs",
                spec.min_pods
            );
        }
        match self.tree.children(id).iter().find(|&&child| missing[child] > 0) {
            Some(&child) => self.describe(child, missing),
            None if id == SubgroupTree::ROOT => format!("the group lacks {lacks} subgroup(s)"),
            None => format!("the subgroup {name} has {has} of the {min} pods that it needs"),
        }
    }

    /// The innermost subgroup of the pod that is incomplete.
    fn first_incomplete(&self, pod: usize, missing: &[usize]) -> Option<usize> {
        self.tree.ancestry(self.tree.innermost(pod)).find(|&id| missing[id] > 0)
    }

    /// By subgroup: its topology keys, and the nodes that tie it to a domain.
    fn topologies(
        &self,
        group: &PodGroup,
        store: &PodStore,
        cluster: &Cluster,
    ) -> Result<Vec<Subgroup>, Condition> {
        let mut subgroups = Vec::from_iter(self.tree.subgroups().cloned());
        for (id, subgroup) in subgroups.iter_mut().enumerate() {
            let Some(spec) = self.spec_of(id) else { continue };
            let mut affinity = Affinity::default();
            gang_spec::add_kai_topology(&mut affinity, spec.topology_constraint.as_ref(), group, store)?;
            gang_spec::add_network_topology(&mut affinity, spec.network_topology.as_ref(), group, store)?;
            (subgroup.required, subgroup.preferred) =
                (affinity.required_topology, affinity.preferred_topology);
        }
        let mut nodes = vec![Vec::new(); subgroups.len()];
        for (index, pod) in self.pods.iter().enumerate() {
            let node = cluster.occupant(&pod.uid).and_then(|occupant| cluster.node_named(&occupant.node));
            for id in
                self.tree.ancestry(self.tree.innermost(index)).filter(|&id| subgroups[id].has_topology())
            {
                nodes[id].extend(node);
            }
        }
        for (subgroup, nodes) in subgroups.iter_mut().zip(nodes) {
            subgroup.anchors = furthest_apart(&nodes, subgroup);
        }
        Ok(subgroups)
    }
}

/// One or two of `nodes` that share only those of the subgroup's domains that all of them share.
fn furthest_apart(nodes: &[&Node], subgroup: &Subgroup) -> Vec<Name> {
    let Some(first) = nodes.first() else { return Vec::new() };
    let shared = |node: &Node| {
        let is_same =
            |key: &&Name| node.labels.get(key).is_some_and(|value| first.labels.get(key) == Some(value));
        subgroup.required.iter().chain(&subgroup.preferred).take_while(is_same).count()
    };
    let furthest = nodes.iter().min_by_key(|node| shared(node)).filter(|node| node.name != first.name);
    [first].into_iter().chain(furthest).map(|node| node.name.clone()).collect()
}

impl<'a> UnitPods<'a> {
    /// The pods that count towards the minimum already.
    fn counted(&self) -> impl Iterator<Item = &'a Pod> {
        self.on_nodes().chain(self.succeeded.iter().copied())
    }

    /// What the gang's minimum of subgroups would lack even if every pending pod had a node.
    pub(crate) fn describe_missing_subgroups(&self) -> Option<String> {
        let counts =
            SubgroupCounts::new(self.group)?.with(self.counted().chain(self.pending.iter().copied()));
        let missing = counts.missing();
        (missing[SubgroupTree::ROOT] > 0).then(|| counts.describe(SubgroupTree::ROOT, &missing))
    }

    /// Tells each of the unit's members what its subgroups lack, and takes out those whose subgroups have too few pods.
    pub(crate) fn apply_subgroups(
        &self,
        unit: &mut Unit,
        store: &PodStore,
        cluster: &Cluster,
    ) -> Result<(), Condition> {
        let (Some(group), Some(counts)) = (self.group, SubgroupCounts::new(self.group)) else {
            return Ok(());
        };
        let counts = counts.with(self.counted());
        let placed = counts.pods.len();
        let counts = counts.with(unit.members.iter().filter_map(|member| store.pod(&member.uid)));
        let tree = &counts.tree;
        let mut missing = tree.missing_beside(0..placed);
        // A gang that runs below its minimum takes what it can get, as does each of its subgroups that has started.
        if self.is_below_minimum() {
            let rules = (0..missing.len()).filter(|&id| counts.splitting(id).is_some());
            let started = (0..placed).flat_map(|pod| tree.ancestry(tree.innermost(pod)));
            for id in rules.chain(started).chain([SubgroupTree::ROOT]) {
                missing[id] = 0;
            }
        }
        // Nothing says which subgroups the pods were in that have succeeded and been deleted.
        if self.succeeded_and_deleted > 0 {
            for (missing, beside_all) in missing.iter_mut().zip(counts.missing()) {
                *missing = if beside_all > 0 { 0 } else { *missing };
            }
        }
        let mut subgroups = counts.topologies(group, store, cluster)?;
        for (subgroup, &min) in subgroups.iter_mut().zip(&missing) {
            subgroup.min = min;
        }
        for pod in placed..counts.pods.len() {
            tree.count(pod, &mut missing);
        }
        let mut first_incomplete = Some(SubgroupTree::ROOT).filter(|&root| missing[root] > 0);
        for (pod, member) in (placed..).zip(std::mem::take(&mut unit.members)) {
            match counts.first_incomplete(pod, &missing) {
                Some(id) => _ = first_incomplete.get_or_insert(id),
                None => {
                    let path = tree.ancestry(tree.innermost(pod)).map(|id| subgroups[id].clone());
                    unit.members.push(with_path(member, path.collect()));
                }
            }
        }
        let are_enough = unit.needed.remaining_after(unit.members.iter().map(|it| &it.role)).is_met();
        match first_incomplete.filter(|_| !are_enough) {
            Some(id) => Err(Reason::MissingMembers.with(counts.describe(id, &counts.missing()))),
            None => Ok(()),
        }
    }

    /// The UIDs of the pending pods that are not in `unit` because their subgroups have too few, each with its condition.
    pub(crate) fn left_out_by_subgroups(&self, unit: &Unit) -> Vec<(&'a Name, Condition)> {
        let counts = SubgroupCounts::new(self.group).filter(|_| unit.members.len() < self.pending.len());
        let Some(counts) = counts else { return Vec::new() };
        let counts = counts.with(self.pending.iter().copied().chain(self.counted()));
        let missing = counts.missing();
        let members: HashSet<_> = unit.members.iter().map(|member| &member.uid).collect();
        let mut left_out = Vec::new();
        for (index, pod) in self.pending.iter().enumerate().filter(|(_, pod)| !members.contains(&pod.uid)) {
            if let Some(id) = counts.first_incomplete(index, &missing) {
                left_out.push((&pod.uid, Reason::MissingMembers.with(counts.describe(id, &missing))));
            }
        }
        left_out
    }

    /// Whether the pod with this UID is outside the required domain of others in one of its subgroups.
    pub(crate) fn splits_subgroup(&self, uid: &str, store: &PodStore, cluster: &Cluster) -> bool {
        let (Some(group), Some(counts)) = (self.group, SubgroupCounts::new(self.group)) else { return false };
        let counts = counts.with(self.on_nodes());
        let Some(pod) = counts.pods.iter().position(|pod| pod.uid == uid) else { return false };
        let Ok(subgroups) = counts.topologies(group, store, cluster) else { return false };
        let mut own = counts.tree.ancestry(counts.tree.innermost(pod)).map(|id| &subgroups[id]);
        own.any(|it| {
            it.anchors.len() > 1 && cluster.check_one_domain(&it.required, it.anchors.iter()).is_err()
        })
    }
}

/// `ancestry` ends with the root, which is all of it for a pod in no subgroup.
fn with_path(mut member: Member, mut ancestry: Vec<Subgroup>) -> Member {
    if ancestry.len() > 1 {
        ancestry.reverse();
        Arc::make_mut(&mut member.labels).extend(Subgroup::label(&ancestry));
    }
    member
}
