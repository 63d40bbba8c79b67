//! Reads KAI's Queue.

use ullage_model::resources::{CPU, MEMORY};

use super::{
    QueueSpec,
    reader::{Field, Reader},
};

const DEFAULT_PRIORITY: i32 = 100;
const UNLIMITED: f64 = -1.0;
/// Each key of `spec.resources`, the resources that it stands for, and how many of the model's units are in its unit.
const RESOURCES: [(&str, &[&str], f64); 3] =
    [("cpu", &[CPU], 1.0), ("memory", &[MEMORY], 1e6), ("gpu", &["nvidia.com/gpu", "amd.com/gpu"], 1.0)];

pub(super) fn read(reader: &mut Reader, spec: &Field) -> QueueSpec {
    let known =
        ["parentQueue", "resources", "priority", "reclaimMinRuntime", "preemptMinRuntime", "displayName"];
    reader.allow_only(spec, &known);
    reader.allow_only(&spec.at("resources"), &RESOURCES.map(|(key, ..)| key));
    let (mut quotas, mut limits, mut weights) = (Vec::new(), Vec::new(), Vec::new());
    for (key, names, unit) in RESOURCES {
        let entry = spec.at("resources").at(key);
        reader.allow_only(&entry, &["quota", "limit", "overQuotaWeight"]);
        let quota = amount(reader, &entry.at("quota"), unit);
        let limit = amount(reader, &entry.at("limit"), unit);
        let weight = reader.weight(&entry.at("overQuotaWeight")).unwrap_or(0.0);
        for &name in names {
            quotas.push((name, quota));
            limits.push((name, limit));
            weights.push((name.into(), weight));
        }
    }
    let priority: i32 = reader.get(&spec.at("priority")).unwrap_or(DEFAULT_PRIORITY);
    let tier = priority.saturating_sub(DEFAULT_PRIORITY);
    QueueSpec {
        parent: reader.name(&spec.at("parentQueue")),
        guaranteed: quotas.into_iter().collect(),
        limit: limits.into_iter().collect(),
        weights,
        tier,
        order: tier,
        min_runtime: reader.duration(&spec.at("reclaimMinRuntime")),
        min_runtime_within: reader.duration(&spec.at("preemptMinRuntime")),
        guarantee_limits_non_preemptible: true,
        ..QueueSpec::default()
    }
}

/// An absent amount is zero, even a limit. No pod can use a part of a unit, so that is dropped, unless it is only the
/// error of floating point.
fn amount(reader: &mut Reader, field: &Field, unit: f64) -> i64 {
    const TOLERANCE: f64 = 1e-3;
    let number: f64 = reader.get(field).unwrap_or(0.0);
    if number == UNLIMITED {
        return i64::MAX;
    }
    if number < 0.0 {
        reader.refuse(&field.path, format!("expected -1 or a number that is not negative, not {number}"));
        return 0;
    }
    (number * unit + TOLERANCE) as i64
}
