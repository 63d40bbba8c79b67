//! Koordinator's defaults for a NodeSLO, and its rules for merging a spec over them.

use std::mem::discriminant;

use serde_json::{Value, json};

const QOS: &str = "resourceQOSStrategy";

/// `written` over fresh defaults.
pub(super) fn under(written: &Value) -> Value {
    let mut merged = defaults();
    overlay(&mut merged, written);
    let neutral = neutral_class();
    for class in ["lsrClass", "lsClass", "beClass"] {
        for block in ["cpuQOS", "memoryQOS", "resctrlQOS"] {
            if let Some(settings) = merged.pointer_mut(&format!("/{QOS}/{class}/{block}"))
                && settings["enable"] != true
            {
                *settings = neutral[block].clone();
            }
        }
    }
    // An extension counts only if it has a default, and none has.
    if let Some(spec) = merged.as_object_mut() {
        spec.remove("extensions");
    }
    merged
}

/// The first place where `written` has a different type of value than the defaults have.
pub(super) fn type_mismatch_in(written: &Value) -> Option<String> {
    fn find(default: &Value, written: &Value) -> Option<String> {
        match (default, written) {
            (_, Value::Null) => None,
            (Value::Object(defaults), Value::Object(_)) => defaults
                .iter()
                .find_map(|(key, default)| Some(format!(".{key}{}", find(default, &written[key])?))),
            // A quantity may be a number.
            (Value::String(default), Value::Number(_)) if default == "0" => None,
            _ => (discriminant(default) != discriminant(written)).then(String::new),
        }
    }
    find(&defaults(), written)
}

/// An explicit 0 or false overrides the default, an empty string does not, and a list replaces the default list.
fn overlay(base: &mut Value, written: &Value) {
    match (base, written) {
        (Value::Object(base), Value::Object(written)) => {
            for (key, value) in written.iter().filter(|(_, value)| !value.is_null() && *value != "") {
                overlay(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, written) => *base = written.clone(),
    }
}

fn defaults() -> Value {
    let latency_sensitive = class((2, true), (95, 20, -25), 100);
    let off = json!({"enable": false});
    json!({
        "resourceUsedThresholdWithBE": {
            "enable": false,
            "cpuSuppressThresholdPercent": 65,
            "cpuSuppressPolicy": "cpuset",
            "memoryEvictThresholdPercent": 70,
            "cpuEvictPolicy": "evictByRealLimit",
        },
        QOS: {
            "policies": {"cpuPolicy": "groupIdentity", "netQOSPolicy": "tc"},
            "lsrClass": latency_sensitive,
            "lsClass": latency_sensitive,
            "beClass": class((-1, false), (95, 20, 50), 30),
            "systemClass": neutral_class(),
            "cgroupRoot": {"cpuQOS": off, "memoryQOS": off, "resctrlQOS": off, "blkioQOS": off, "networkQOS": off},
        },
        "cpuBurstStrategy": {
            "policy": "none",
            "cpuBurstPercent": 1000,
            "cfsQuotaBurstPercent": 300,
            "cfsQuotaBurstPeriodSeconds": -1,
            "sharePoolThresholdPercent": 50,
        },
        "systemStrategy": {"totalNetworkBandwidth": "0"},
    })
}

fn neutral_class() -> Value {
    class((0, false), (0, 50, 0), 100)
}

fn class(
    (group_identity, core_expeller): (i64, bool),
    (wmark_ratio, wmark_scale_permill, wmark_min_adj): (i64, i64, i64),
    cache_range_end_percent: i64,
) -> Value {
    json!({
        "cpuQOS": {"enable": false, "groupIdentity": group_identity, "schedIdle": 0, "coreExpeller": core_expeller},
        "memoryQOS": {
            "enable": false,
            "wmarkRatio": wmark_ratio,
            "wmarkScalePermill": wmark_scale_permill,
            "wmarkMinAdj": wmark_min_adj,
            "minLimitPercent": 0,
            "lowLimitPercent": 0,
            "throttlingPercent": 0,
            "priorityEnable": 0,
            "priority": 0,
            "oomKillGroup": 0,
        },
        "resctrlQOS": {
            "enable": false,
            "catRangeStartPercent": 0,
            "catRangeEndPercent": cache_range_end_percent,
            "mbaPercent": 100,
        },
        "blkioQOS": {"enable": false},
        "networkQOS": {"enable": false},
    })
}
