//! Reads Ullage's own Queue.

use serde_json::Value;
use ullage_model::{Labels, Name};

use super::{
    PoolSpec, QueueSpec,
    reader::{Field, Reader},
};
use crate::object::is_label_key;

const MAX_POOLS: usize = 16;
const MAX_SELECTOR_LABELS: usize = 8;
const MAX_LABEL_VALUE_BYTES: usize = 63;

pub(super) fn read(reader: &mut Reader, spec: &Field) -> QueueSpec {
    let known = [
        "parent",
        "guaranteed",
        "reserved",
        "limit",
        "weight",
        "namespaces",
        "minRuntime",
        "movable",
        "pools",
    ];
    reader.allow_only(spec, &known);
    let namespaces = reader.namespaces(&spec.at("namespaces"));
    QueueSpec {
        parent: reader.name(&spec.at("parent")),
        guaranteed: reader.amounts(&spec.at("guaranteed")),
        reserved: reader.amounts(&spec.at("reserved")),
        limit: reader.amounts(&spec.at("limit")),
        weight: reader.weight(&spec.at("weight")).unwrap_or(1.0),
        default_for: namespaces.clone(),
        namespaces,
        min_runtime: reader.duration(&spec.at("minRuntime")),
        movable: reader.get(&spec.at("movable")),
        pools: pools(reader, &spec.at("pools")),
        ..QueueSpec::default()
    }
}

fn pools(reader: &mut Reader, field: &Field) -> Vec<PoolSpec> {
    let entries = reader.get::<Vec<Value>>(field).unwrap_or_default();
    if entries.len() > MAX_POOLS {
        reader.refuse(&field.path, format!("it has more than {MAX_POOLS} pools"));
        return Vec::new();
    }
    let mut pools = Vec::<PoolSpec>::new();
    for (index, entry) in entries.iter().enumerate() {
        let entry = Field::new(format!("{}[{index}]", field.path), entry);
        let Some(pool) = pool(reader, &entry) else { continue };
        match pools.iter().find(|other| other.name == pool.name || other.node_selector == pool.node_selector)
        {
            Some(other) => {
                reader.refuse(
                    &entry.path,
                    format!("the pool {} has the same name or nodeSelector", other.name),
                );
            }
            None => pools.push(pool),
        }
    }
    pools
}

fn pool(reader: &mut Reader, entry: &Field) -> Option<PoolSpec> {
    reader.allow_only(entry, &["name", "nodeSelector", "guaranteed", "reserved", "limit"]);
    let Some(name) = reader.name(&entry.at("name")) else {
        reader.refuse(&entry.at("name").path, "a pool needs a name");
        return None;
    };
    Some(PoolSpec {
        name,
        node_selector: node_selector(reader, &entry.at("nodeSelector"))?,
        guaranteed: reader.amounts(&entry.at("guaranteed")),
        reserved: reader.amounts(&entry.at("reserved")),
        limit: reader.amounts(&entry.at("limit")),
    })
}

fn node_selector(reader: &mut Reader, field: &Field) -> Option<Labels> {
    let is_label = |key: &Name, value: &Name| {
        !key.is_empty()
            && is_label_key(key)
            && value.len() <= MAX_LABEL_VALUE_BYTES
            && is_label_key(value)
            && !value.contains('/')
    };
    let labels = reader.get::<Labels>(field).unwrap_or_default();
    if !(1..=MAX_SELECTOR_LABELS).contains(&labels.iter().count()) {
        reader.refuse(&field.path, format!("expected from 1 to {MAX_SELECTOR_LABELS} node labels"));
        return None;
    }
    if let Some((key, value)) = labels.iter().find(|(key, value)| !is_label(key, value)) {
        reader.refuse(&field.path, format!("{key:?}: {value:?} is not a node label"));
        return None;
    }
    Some(labels)
}
