//! What only KAI's PodGroups have.

pub(super) mod topology;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use ullage_model::{Name, NodeSelector, NodeSelectorTerm, Requirement};

use self::topology::TopologyConstraint;
use super::{
    GroupSpec,
    spec::{field, invalid},
};
use crate::{Object, SpecError};

/// On a pod or a PodGroup: the value that its nodes must have for this label.
pub(crate) const NODE_POOL: &str = "kai.scheduler/node-pool";
const DEFAULT_QUEUES: [&str; 3] = ["", "default", "default-queue"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SubGroup {
    name: Name,
    parent: Option<Name>,
    min_member: Option<u32>,
    min_sub_group: Option<usize>,
}

impl SubGroup {
    /// Empty for a child of the group itself.
    fn parent(&self) -> &str {
        self.parent.as_deref().unwrap_or_default()
    }
}

pub(super) fn read(object: &Object<Value, Value>, terms: &mut GroupSpec) -> Result<(), SpecError> {
    let spec = &object.spec;
    terms.queue = Some(field::<Name>(spec, "queue")?).filter(|name| !DEFAULT_QUEUES.contains(&name.as_str()));
    terms.topology_constraint =
        Some(field::<TopologyConstraint>(spec, "topologyConstraint")?).filter(TopologyConstraint::is_set);
    if let Some(pool) = object.label(NODE_POOL).filter(|pool| !pool.is_empty()) {
        let term =
            NodeSelectorTerm { labels: vec![Requirement::one_of(NODE_POOL, [pool])], fields: Vec::new() };
        terms.affinity.node_selector = Some(NodeSelector { terms: vec![term] });
    }
    let subgroups: Vec<SubGroup> = field(spec, "subGroups")?;
    if !subgroups.is_empty() {
        check_tree(&subgroups)?;
        terms.min_roles = leaf_minimums(&subgroups, field(spec, "minSubGroup")?)?;
        // Beside subgroups KAI does not use the group's own minimum.
        terms.min_member = terms.min_roles.values().copied().fold(0, u32::saturating_add);
    }
    Ok(())
}

fn check_tree(subgroups: &[SubGroup]) -> Result<(), SpecError> {
    let wrong = |why: String| Err(invalid("subGroups", why));
    let mut parents = BTreeMap::new();
    for subgroup in subgroups {
        if subgroup.name.is_empty() || parents.insert(subgroup.name.as_str(), subgroup.parent()).is_some() {
            return wrong(format!("each needs a name of its own, not {:?}", subgroup.name));
        }
    }
    for (name, &parent) in &parents {
        if !parent.is_empty() && !parents.contains_key(parent) {
            return wrong(format!("the parent of {name}, {parent}, does not exist"));
        }
        let mut ancestors = std::iter::successors(Some(parent), |ancestor| parents.get(ancestor).copied());
        if ancestors.nth(parents.len()).is_some() {
            return wrong(format!("the parents of {name} form a cycle"));
        }
    }
    Ok(())
}

/// Only leaves have pods. While every child is needed, the tree asks for no more than each leaf's minimum.
fn leaf_minimums(subgroups: &[SubGroup], of_group: Option<usize>) -> Result<BTreeMap<Name, u32>, SpecError> {
    let children = |name: &str| subgroups.iter().filter(|it| it.parent() == name).count();
    let needs_all = |path: &str, minimum: Option<usize>, children: usize| match minimum {
        Some(minimum) if minimum > children => {
            Err(invalid(path, format!("there are only {children} subgroups")))
        }
        Some(minimum) if minimum < children => {
            Err(SpecError::Unsupported(format!("spec.{path} below the number of subgroups").into()))
        }
        _ => Ok(()),
    };
    needs_all("minSubGroup", of_group, children(""))?;
    let mut minimums = BTreeMap::new();
    for subgroup in subgroups {
        match children(&subgroup.name) {
            0 => _ = minimums.insert(subgroup.name.clone(), subgroup.min_member.unwrap_or(1)),
            count => needs_all("subGroups[].minSubGroup", subgroup.min_sub_group, count)?,
        }
    }
    Ok(minimums)
}
