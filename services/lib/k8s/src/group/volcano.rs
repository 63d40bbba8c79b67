//! Reads Volcano's `subGroupPolicy` and `networkTopology`.

use serde::Deserialize;
use serde_json::Value;
use ullage_model::Name;

use super::{
    SubgroupSpec, Subgroups,
    spec::{field, invalid},
};
use crate::{NetworkTopology, SpecError, raw::RawLabelSelector};

/// Ullage's own CRD sets no defaults.
const DEFAULT_SIZE: u32 = 1;
const DEFAULT_MINIMUM: u32 = 0;

pub(super) fn subgroups(spec: &Value) -> Result<Subgroups, SpecError> {
    let mut specs = Vec::new();
    for (index, entry) in field::<Vec<Value>>(spec, "subGroupPolicy")?.iter().enumerate() {
        specs.push(
            subgroup(entry, index).map_err(|error| within(&format!("subGroupPolicy[{index}]"), error))?,
        );
    }
    Subgroups::new(&specs, None).map_err(|why| invalid("subGroupPolicy", why))
}

fn subgroup(entry: &Value, index: usize) -> Result<SubgroupSpec, SpecError> {
    let name: Name = field(entry, "name")?;
    let selector = field::<RawLabelSelector>(entry, "labelSelector")?.checked();
    let keys: Vec<Name> = field(entry, "matchLabelKeys")?;
    let min_children = field::<Option<u32>>(entry, "minSubGroups")?.unwrap_or(DEFAULT_MINIMUM);
    if keys.is_empty() && min_children > 1 {
        return Err(invalid("minSubGroups", "without matchLabelKeys there is only one subgroup"));
    }
    Ok(SubgroupSpec {
        name: if name.is_empty() { format!("subGroupPolicy[{index}]").into() } else { name },
        parent: Name::default(),
        selector: Some(selector.map_err(|why| invalid("labelSelector", why))?),
        split_by: Some(keys),
        min_pods: field::<u32>(entry, "subGroupSize")?.max(DEFAULT_SIZE),
        min_children: Some(min_children),
        network_topology: network_topology(entry)?,
        topology_constraint: None,
    })
}

/// The same error, for a field below `path` and not directly in the spec.
fn within(path: &str, error: SpecError) -> SpecError {
    match error {
        SpecError::InvalidGroup(why) => {
            SpecError::InvalidGroup(why.replacen("spec.", &format!("spec.{path}."), 1))
        }
        SpecError::Unsupported(_) => error,
    }
}

/// Reads the `networkTopology` of a spec or of one of its subgroups.
pub(super) fn network_topology(parent: &Value) -> Result<Option<NetworkTopology>, SpecError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Mode {
        #[serde(alias = "")]
        Hard,
        Soft,
    }
    if field::<Option<serde_json::Map<String, Value>>>(parent, "networkTopology")?.is_none() {
        return Ok(None);
    }
    let mode: Option<Mode> = field(parent, "networkTopology.mode")?;
    let tier: Option<i64> = field(parent, "networkTopology.highestTierAllowed")?;
    let name: Name = field(parent, "networkTopology.highestTierName")?;
    Ok(Some(match (mode, tier) {
        (Some(Mode::Soft), _) => NetworkTopology::Preferred,
        (_, Some(tier)) => NetworkTopology::UpToTier(tier),
        (_, None) if name.is_empty() => NetworkTopology::Preferred,
        (_, None) => NetworkTopology::UpToTierNamed(name),
    }))
}
