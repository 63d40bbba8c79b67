//! A PodGroup's subgroups, in one form for every kind of PodGroup.

use ullage_model::{LabelSelector, Labels, Name, Subgroup};

use super::TopologyConstraint;
use crate::NetworkTopology;

/// One subgroup as a PodGroup states it, or one rule that makes many.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubgroupSpec {
    /// No other subgroup of the PodGroup has this name.
    pub name: Name,
    /// The parent's name. Empty for a child of the group itself.
    pub parent: Name,
    /// A pod joins the first subgroup that selects it. `None` for a subgroup that has children instead.
    pub selector: Option<LabelSelector>,
    /// With these label keys, the selected pods form one child for each set of values. A pod that lacks one is not
    /// selected. `min_pods` and the topology then hold for each child on its own.
    pub split_by: Option<Vec<Name>>,
    /// How many pods make the subgroup complete.
    pub min_pods: u32,
    /// How many children must be complete. `None` is all that are stated.
    pub min_children: Option<u32>,
    /// The HyperNodes that the subgroup should stay in.
    pub network_topology: Option<NetworkTopology>,
    /// The levels of one of KAI's Topologies that the subgroup should stay in.
    pub topology_constraint: Option<TopologyConstraint>,
}

/// A PodGroup's subgroups, which are known to form a tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subgroups {
    /// Each with its path from the group.
    stated: Vec<(SubgroupSpec, Vec<Subgroup>)>,
}

impl Subgroups {
    /// `min_children` is the group's own. Fails if the subgroups do not form a tree.
    pub fn new(specs: &[SubgroupSpec], min_children: Option<u32>) -> Result<Self, String> {
        let named = |name: &str| specs.iter().find(|spec| spec.name == name);
        let mut ancestries = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            let SubgroupSpec { name, parent, .. } = spec;
            if name.is_empty() || specs[..index].iter().any(|other| other.name == *name) {
                return Err(format!("each needs a name of its own, not {name:?}"));
            }
            if !parent.is_empty() && named(parent).is_none() {
                return Err(format!("the parent of {name}, {parent}, does not exist"));
            }
            let ancestry = std::iter::successors(Some(spec), |spec| named(&spec.parent));
            let ancestry = Vec::from_iter(ancestry.take(specs.len() + 1));
            if ancestry.len() > specs.len() {
                return Err(format!("the parents of {name} form a cycle"));
            }
            ancestries.push(ancestry);
        }
        let root = Subgroup::new("", children_needed("", min_children, specs));
        let stated = specs.iter().zip(ancestries).map(|(spec, ancestry)| {
            let below =
                ancestry.into_iter().rev().map(|spec| Subgroup::new(spec.name.clone(), minimum(spec, specs)));
            (spec.clone(), [root.clone()].into_iter().chain(below).collect())
        });
        Ok(Self { stated: stated.collect() })
    }

    /// Whether the PodGroup states no subgroup.
    pub fn is_empty(&self) -> bool {
        self.stated.is_empty()
    }

    /// Each subgroup that the PodGroup states, with its path from the group.
    pub fn iter(&self) -> impl Iterator<Item = (&SubgroupSpec, &[Subgroup])> {
        self.stated.iter().map(|(spec, path)| (spec, &path[..]))
    }

    /// The stated subgroup with this name.
    pub fn named(&self, name: &str) -> Option<&SubgroupSpec> {
        self.iter().map(|(spec, _)| spec).find(|spec| spec.name == name)
    }

    /// The path of a pod with these labels, without topologies. Empty if no subgroup selects the pod.
    pub fn path_of(&self, labels: &Labels) -> Vec<Subgroup> {
        for (spec, path) in self.iter() {
            if !spec.selector.as_ref().is_some_and(|selector| selector.matches(labels)) {
                continue;
            }
            let Some(keys) = &spec.split_by else { return path.into() };
            let values =
                keys.iter().map(|key| labels.get(key).map(Name::as_str).filter(|value| !value.is_empty()));
            if let Some(values) = values.collect::<Option<Vec<_>>>() {
                // No label value has a comma, so different values give different names.
                let name = format!("{}[{}]", spec.name, values.join(","));
                return [path, &[Subgroup::new(name, spec.min_pods as usize)]].concat();
            }
        }
        Vec::new()
    }
}

fn minimum(spec: &SubgroupSpec, all: &[SubgroupSpec]) -> usize {
    match (&spec.selector, &spec.split_by) {
        (Some(_), None) => spec.min_pods as usize,
        _ => children_needed(&spec.name, spec.min_children, all),
    }
}

/// A child that needs nothing is complete from the start, and so is subtracted.
fn children_needed(parent: &str, stated: Option<u32>, all: &[SubgroupSpec]) -> usize {
    let minimums =
        Vec::from_iter(all.iter().filter(|spec| spec.parent == parent).map(|spec| minimum(spec, all)));
    let complete = minimums.iter().filter(|&&minimum| minimum == 0).count();
    stated.map_or(minimums.len(), |stated| stated as usize).saturating_sub(complete)
}
