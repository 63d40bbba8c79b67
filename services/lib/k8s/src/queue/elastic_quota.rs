//! Reads the ElasticQuotas of scheduler-plugins and of Koordinator, which have one schema.

use serde_json::Value;
use ullage_model::{Name, Resources};

use super::{
    QueueFormat, QueueSpec,
    reader::{Field, Reader},
};
use crate::{Object, object::name_of};

const ROOT: &str = "koordinator-root-quota";
const SYSTEM: &str = "koordinator-system-quota";
const PARENT: &str = "quota.scheduling.koordinator.sh/parent";
const LENDS: &str = "quota.scheduling.koordinator.sh/allow-lent-resource";
const WEIGHTS: &str = "quota.scheduling.koordinator.sh/shared-weight";
const NAMESPACES: &str = "quota.scheduling.koordinator.sh/namespaces";

fn amounts(reader: &mut Reader, spec: &Field) -> QueueSpec {
    reader.allow_only(spec, &["min", "max"]);
    QueueSpec {
        guaranteed: reader.amounts(&spec.at("min")),
        limit: reader.amounts(&spec.at("max")),
        ..QueueSpec::default()
    }
}

pub(super) fn scheduler_plugins(
    reader: &mut Reader,
    object: &Object<Value, Value>,
    spec: &Field,
) -> QueueSpec {
    let own = vec![name_of(&object.metadata.namespace)];
    QueueSpec { namespaces: own.clone(), default_for: own, ..amounts(reader, spec) }
}

pub(super) fn koordinator(reader: &mut Reader, object: &Object<Value, Value>, spec: &Field) -> QueueSpec {
    let mut queue = amounts(reader, spec);
    let name = name_of(&object.metadata.name);
    queue.is_root = name == ROOT;
    queue.parent = object.label(PARENT).filter(|&parent| !matches!(parent, "" | ROOT)).map(Name::from);
    if object.label(LENDS) == Some("false") {
        queue.reserved = queue.guaranteed.clone();
    }
    queue.guarantee_limits_non_preemptible = true;

    let mut weights = reader.amounts(&Field::new(WEIGHTS, &json_annotation(object, WEIGHTS)));
    if weights.iter().all(|(_, weight)| weight == 0) {
        weights = queue.limit.clone();
    }
    // Koordinator serves these two before it shares out the rest, and gives them a `max` that stands for no limit.
    if name == SYSTEM || Some(name.as_str()) == QueueFormat::Koordinator.default_name() {
        queue.tier = 1;
        queue.guarantee_limits_non_preemptible = false;
        weights = Resources::default();
    }
    queue.weights = weights.iter().map(|(name, weight)| (name.clone(), weight as f64)).collect();

    queue.default_for = reader.namespaces(&Field::new(NAMESPACES, &json_annotation(object, NAMESPACES)));
    if name == name_of(&object.metadata.namespace) && !queue.default_for.contains(&name) {
        queue.default_for.push(name);
    }
    queue
}

/// Text that is not JSON is read as a string, which the caller then refuses.
fn json_annotation(object: &Object<Value, Value>, key: &str) -> Value {
    let text = object.annotation(key).filter(|text| !text.is_empty());
    text.map_or(Value::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| text.into()))
}
