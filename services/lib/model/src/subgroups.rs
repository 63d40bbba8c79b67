//! Subgroups: parts of a gang that are all or nothing themselves, and may each have a topology.
//!
//! Each pod carries the path from its gang down to its own subgroup, as a derived label. The paths of some pods add up
//! to a tree.

mod surplus;
#[cfg(test)]
mod tests;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub(crate) use self::surplus::SubgroupSurplus;
use crate::{Labels, Name, Unit, derived_labels::SUBGROUPS};

/// One step of a pod's path. The first step is the gang itself, and has no name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Subgroup {
    /// The name that users see. No sibling has the same.
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub name: Name,
    /// How many pods make the subgroup complete, or how many complete children if it has children. A child with a
    /// minimum of zero does not count. For a unit's member, what is placed already has been subtracted.
    pub min: usize,
    /// Label keys. All of the subgroup's nodes must have them, with the same values.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<Name>,
    /// Label keys, coarse first. The subgroup should share the values of as many as it can.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preferred: Vec<Name>,
    /// Nodes that already have pods of the subgroup: enough of them to show which domains those pods share.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub anchors: Vec<Name>,
}

impl Subgroup {
    /// A subgroup without a topology.
    pub fn new(name: impl Into<Name>, min: usize) -> Self {
        Self { name: name.into(), min, ..Self::default() }
    }

    /// Whether the subgroup has any topology key.
    pub fn has_topology(&self) -> bool {
        !self.required.is_empty() || !self.preferred.is_empty()
    }

    /// The derived label of a pod with this path. `None` if the path is empty.
    pub fn label(path: &[Self]) -> Option<(Name, Name)> {
        path.first()?;
        Some((SUBGROUPS.into(), serde_json::to_string(path).ok()?.into()))
    }

    /// The path of the pod with these labels. Empty if the pod is in no subgroup.
    pub fn path_in(labels: &Labels) -> Vec<Self> {
        labels.get(SUBGROUPS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

/// The subgroups of some pods of one gang. Both are numbered in the order in which they were added, so a parent comes
/// before its children.
#[derive(Clone, Debug)]
pub struct SubgroupTree {
    entries: Vec<Entry>,
    /// By parent and name.
    ids: HashMap<(usize, Name), usize>,
    /// By pod: its innermost subgroup.
    innermost: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
struct Entry {
    subgroup: Subgroup,
    parent: Option<usize>,
    children: Vec<usize>,
    pods: Vec<usize>,
}

impl Default for SubgroupTree {
    fn default() -> Self {
        Self { entries: vec![Entry::default()], ids: HashMap::default(), innermost: Vec::new() }
    }
}

impl SubgroupTree {
    /// The gang itself. Its own pods are in no subgroup, and do not count towards its minimum of children.
    pub const ROOT: usize = 0;

    /// The tree of the pods with these labels. `None` if none of them is in a subgroup.
    pub fn of_labels<'a>(pods: impl Iterator<Item = &'a Labels> + Clone) -> Option<Self> {
        pods.clone().find(|labels| labels.contains_key(SUBGROUPS))?;
        let mut tree = Self::default();
        let mut known = HashMap::default();
        for labels in pods {
            let entry = known.entry(labels.get(SUBGROUPS));
            let id = *entry.or_insert_with(|| tree.add_subgroups(&Subgroup::path_in(labels)));
            tree.add_pod(id);
        }
        Some(tree)
    }

    /// Adds the subgroups on `path` that are new, and returns the last.
    pub fn add_subgroups(&mut self, path: &[Subgroup]) -> usize {
        let Some((root, rest)) = path.split_first() else { return Self::ROOT };
        self.entries[Self::ROOT].subgroup.clone_from(root);
        let mut id = Self::ROOT;
        for subgroup in rest {
            let (parent, next) = (id, self.entries.len());
            id = *self.ids.entry((parent, subgroup.name.clone())).or_insert(next);
            if id == next {
                self.entries[parent].children.push(id);
                self.entries.push(Entry {
                    subgroup: subgroup.clone(),
                    parent: Some(parent),
                    ..Entry::default()
                });
            }
        }
        id
    }

    /// Adds a pod whose innermost subgroup is `id`.
    pub fn add_pod(&mut self, id: usize) {
        self.entries[id].pods.push(self.innermost.len());
        self.innermost.push(id);
    }

    /// Every subgroup, by its number.
    pub fn subgroups(&self) -> impl ExactSizeIterator<Item = &Subgroup> {
        self.entries.iter().map(|entry| &entry.subgroup)
    }

    /// The subgroup with this number.
    pub fn subgroup(&self, id: usize) -> &Subgroup {
        &self.entries[id].subgroup
    }

    /// The subgroups directly below `id`.
    pub fn children(&self, id: usize) -> &[usize] {
        &self.entries[id].children
    }

    /// The pods whose innermost subgroup is `id`.
    pub fn pods(&self, id: usize) -> &[usize] {
        &self.entries[id].pods
    }

    /// The pod's innermost subgroup.
    pub fn innermost(&self, pod: usize) -> usize {
        self.innermost[pod]
    }

    /// `id`, and then each subgroup above it up to the root.
    pub fn ancestry(&self, id: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(id), |&id| self.entries[id].parent)
    }

    /// By subgroup: what it lacks of its minimum once `pods` are counted.
    pub fn missing_beside(&self, pods: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut missing = Vec::from_iter(self.subgroups().map(|subgroup| subgroup.min));
        for pod in pods {
            self.count(pod, &mut missing);
        }
        missing
    }

    /// Subtracts one more pod from `missing`.
    pub fn count(&self, pod: usize, missing: &mut [usize]) {
        if self.innermost[pod] == Self::ROOT {
            return;
        }
        for id in self.ancestry(self.innermost[pod]) {
            let is_completed = missing[id] == 1;
            missing[id] = missing[id].saturating_sub(1);
            if !is_completed {
                break;
            }
        }
    }

    /// The lightest pods that would complete the subgroup. A pod without a `weight` may not be chosen.
    pub fn completion(
        &self,
        id: usize,
        missing: &[usize],
        weight: &impl Fn(usize) -> Option<u64>,
    ) -> Option<Vec<usize>> {
        let mut options = Vec::new();
        if id != Self::ROOT {
            options.extend(self.pods(id).iter().filter(|&&pod| weight(pod).is_some()).map(|&pod| vec![pod]));
        }
        let incomplete = self.children(id).iter().filter(|&&child| missing[child] > 0);
        options.extend(incomplete.filter_map(|&child| self.completion(child, missing, weight)));
        options.sort_by_cached_key(|pods| pods.iter().filter_map(|&pod| weight(pod)).sum::<u64>());
        options.get(..missing[id]).map(<[_]>::concat)
    }
}

impl Unit {
    /// The members' subgroups, with each member under its index. `None` if no member is in one.
    pub fn subgroups(&self) -> Option<SubgroupTree> {
        SubgroupTree::of_labels(self.members.iter().map(|member| &*member.labels))
    }

    /// Whether some member is in a subgroup that has a topology of its own.
    pub fn has_subgroup_topology(&self) -> bool {
        self.subgroups().is_some_and(|tree| tree.subgroups().any(Subgroup::has_topology))
    }
}
