//! What only KAI's PodGroups have.

pub(super) mod topology;

use serde::Deserialize;
use serde_json::Value;
use ullage_model::{LabelSelector, Name, NodeSelector, NodeSelectorTerm, Requirement};

use self::topology::TopologyConstraint;
use super::{
    GroupSpec, SubgroupSpec, Subgroups,
    spec::{field, invalid},
};
use crate::{Object, SpecError};

/// On a pod or a PodGroup: the value that its nodes must have for this label.
pub(crate) const NODE_POOL: &str = "kai.scheduler/node-pool";
/// On a pod: the name of its subgroup.
const SUBGROUP: &str = "kai.scheduler/subgroup-name";
const DEFAULT_QUEUES: [&str; 3] = ["", "default", "default-queue"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SubGroup {
    name: Name,
    parent: Option<Name>,
    min_member: Option<u32>,
    min_sub_group: Option<u32>,
    topology_constraint: Option<TopologyConstraint>,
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
        terms.subgroups = tree(&subgroups, field(spec, "minSubGroup")?)?;
        // Beside subgroups KAI does not use the group's own minimum.
        terms.min_member = 0;
    }
    Ok(())
}

/// Only leaves have pods.
fn tree(subgroups: &[SubGroup], of_group: Option<u32>) -> Result<Subgroups, SpecError> {
    let children = |name: &str| subgroups.iter().filter(|it| it.parent() == name).count();
    let check_minimum = |path: &str, minimum: Option<u32>, children: usize| match minimum {
        Some(minimum) if minimum as usize > children => {
            Err(invalid(path, format!("there are only {children} subgroups")))
        }
        _ => Ok(()),
    };
    check_minimum("minSubGroup", of_group, children(""))?;
    let mut specs = Vec::new();
    for subgroup in subgroups {
        let is_leaf = children(&subgroup.name) == 0;
        if !is_leaf {
            check_minimum("subGroups[].minSubGroup", subgroup.min_sub_group, children(&subgroup.name))?;
        }
        specs.push(SubgroupSpec {
            name: subgroup.name.clone(),
            parent: subgroup.parent().into(),
            selector: is_leaf
                .then(|| LabelSelector(vec![Requirement::one_of(SUBGROUP, [subgroup.name.clone()])])),
            min_pods: subgroup.min_member.unwrap_or(1),
            min_children: subgroup.min_sub_group,
            topology_constraint: subgroup.topology_constraint.clone().filter(TopologyConstraint::is_set),
            ..SubgroupSpec::default()
        });
    }
    Subgroups::new(&specs, of_group).map_err(|why| invalid("subGroups", why))
}
