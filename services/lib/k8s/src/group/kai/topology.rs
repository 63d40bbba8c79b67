//! KAI's Topology, and the levels of one that a PodGroup names.

use kube::api::{ApiResource, GroupVersionKind};
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::{Affinity, Name};

use crate::{Decode, Kind, Object, object::name_of, raw::fields};

/// As in KAI's own CRD.
const MAX_LEVELS: usize = 16;

/// KAI's Topology: node labels, coarsest first.
#[derive(Clone, Debug)]
pub struct KaiTopology {
    /// The Topology's name.
    pub name: Name,
    levels: Vec<Level>,
}

/// A PodGroup's `topologyConstraint`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyConstraint {
    /// The name of the [`KaiTopology`].
    pub topology: Name,
    required_topology_level: Name,
    preferred_topology_level: Name,
}

fields! {
    pub struct Spec {
        levels: Vec<Level>,
    }
    pub(crate) struct Level {
        node_label: Name,
        alias: Name,
    }
}

impl TopologyConstraint {
    /// Without a Topology KAI ignores the levels.
    pub(super) fn is_set(&self) -> bool {
        let has_level = !self.required_topology_level.is_empty() || !self.preferred_topology_level.is_empty();
        has_level && !self.topology.is_empty()
    }
}

impl KaiTopology {
    /// Adds the node label keys that `constraint` stands for, or says what is wrong. A level's domains are those of its
    /// own label and all coarser ones.
    pub fn constrain(&self, constraint: &TopologyConstraint, affinity: &mut Affinity) -> Result<(), String> {
        if self.levels.len() > MAX_LEVELS {
            return Err(format!("has more than {MAX_LEVELS} levels"));
        }
        let depth = |level: &Name| {
            if level.is_empty() {
                return Ok(0);
            }
            let index = self.levels.iter().position(|it| it.node_label == *level || it.alias == *level);
            index.map(|index| index + 1).ok_or_else(|| format!("has no level {level}"))
        };
        let required = depth(&constraint.required_topology_level)?;
        let preferred = depth(&constraint.preferred_topology_level)?.max(required);
        let keys = Vec::from_iter(self.levels.iter().map(|level| level.node_label.clone()));
        affinity.add_topology(&keys[..required], &keys[required..preferred]);
        Ok(())
    }
}

impl Kind for KaiTopology {
    fn resource() -> ApiResource {
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk("kai.scheduler", "v1alpha1", "Topology"),
            "topologies",
        )
    }
}

impl Decode for KaiTopology {
    type Spec = Spec;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<Spec, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { name: name_of(&metadata.name), levels: spec.levels })
    }
}
