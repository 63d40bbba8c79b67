//! Random pods, with any of the constraints that both schedulers know.

use fastrand::Rng;
use serde_json::{Value, json};

use super::objects::{BOUND_CLAIMS, CLAIMS, HOST, NAMESPACES, ZONE, ZONES, node_name};
use crate::workload::GPU;

const APPS: [&str; 5] = ["web", "db", "queue", "batch", "rare"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub(super) fn chance(rng: &mut Rng, percent: u8) -> bool {
    rng.u8(..100) < percent
}

pub(super) fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn some(rng: &mut Rng, most: usize, make: impl Fn(&mut Rng) -> Value) -> Value {
    (0..rng.usize(1..=most)).map(|_| make(rng)).collect()
}

fn container(name: &str, rng: &mut Rng, largest: u32) -> Value {
    let mut limits = json!({"cpu": format!("{}m", rng.u32(..largest * 1000)), "memory": format!("{}Mi", rng.u32(..largest * 2048))});
    if chance(rng, 12) {
        limits[GPU] = rng.u8(1..3).into();
    }
    let mut container = json!({"name": name, "image": "none", "resources": {"limits": limits}});
    if chance(rng, 18) {
        // Each container has a port of its own, as the API server demands.
        let port = 8000 + name.len() as u32;
        let ip = pick(rng, &["", "0.0.0.0", "192.0.2.1", "192.0.2.2"]);
        container["ports"] = json!([{"containerPort": 80, "hostPort": port, "hostIP": ip, "protocol": pick(rng, &["TCP", "TCP", "UDP"])}]);
    }
    container
}

fn base(rng: &mut Rng, apps: &[&str], largest: u32) -> Value {
    let labels = json!({"app": pick(rng, apps), "version": pick(rng, &["1", "2"])});
    let mut pod = json!({
        "metadata": {"namespace": pick(rng, &NAMESPACES), "labels": labels},
        "spec": {"containers": [container("main", rng, largest)]},
    });
    if chance(rng, 25) {
        let mut inits = ["first", "second"].map(|name| container(name, rng, largest));
        for init in &mut inits {
            if rng.bool() {
                init["restartPolicy"] = "Always".into();
            }
        }
        pod["spec"]["initContainers"] = json!(inits);
    }
    pod
}

fn mount(pod: &mut Value, claims: impl Iterator<Item = usize>) {
    let claims = std::collections::BTreeSet::from_iter(claims);
    let volume = |index| json!({"name": format!("v{index}"), "persistentVolumeClaim": {"claimName": format!("claim-{index}")}});
    pod["spec"]["volumes"] = claims.into_iter().map(volume).collect();
}

/// Ullage requires a pod's new volumes to fit the reported storage capacity together, and kube-scheduler only each
/// alone. So a pod keeps only its first claim of the class that reports capacity.
pub(super) fn keep_one_sized_claim(pod: &mut Value, claims: &[Value]) {
    let namespace = pod["metadata"]["namespace"].clone();
    let is_sized = |volume: &Value| {
        claims.iter().any(|claim| {
            claim["metadata"]["namespace"] == namespace
                && claim["metadata"]["name"] == volume["persistentVolumeClaim"]["claimName"]
                && claim["spec"]["storageClassName"] == "sized"
        })
    };
    if let Some(Value::Array(volumes)) = pod.pointer_mut("/spec/volumes") {
        let mut has_one = false;
        volumes.retain(|volume| !is_sized(volume) || !std::mem::replace(&mut has_one, true));
    }
}

/// None has the last of the apps, and some are being deleted.
pub(super) fn running(index: usize, rng: &mut Rng) -> Value {
    let mut pod = base(rng, &APPS[..4], 1);
    pod["metadata"]["name"] = format!("running-{index}").into();
    pod["spec"]["nodeName"] = node_name(rng).into();
    if chance(rng, 12) {
        let mut term = pod_term(rng);
        term["labelSelector"] = json!({"matchLabels": {"app": pick(rng, &APPS)}});
        term["matchLabelKeys"] = Value::Null;
        pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED] = json!([term]);
    }
    if chance(rng, 40) {
        mount(&mut pod, [rng.usize(..BOUND_CLAIMS - 1)].into_iter());
    }
    if chance(rng, 15) {
        pod["metadata"]["finalizers"] = json!(["example.com/stay"]);
    }
    pod
}

pub(super) fn pending(rng: &mut Rng) -> Value {
    let largest = rng.u32(1..9);
    let mut pod = base(rng, &APPS, largest);
    if chance(rng, 35) {
        // One past the last claim does not exist.
        mount(&mut pod, (0..rng.usize(1..3)).map(|_| rng.usize(..=CLAIMS)));
    }
    let spec = &mut pod["spec"];
    if chance(rng, 12) {
        spec["nodeSelector"] = json!({"disk": "ssd"});
    }
    if chance(rng, 25) {
        spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] = some(rng, 2, node_term);
    }
    if chance(rng, 45) {
        spec["tolerations"] = some(rng, 3, toleration);
    }
    for kind in ["podAffinity", "podAntiAffinity"] {
        if chance(rng, 22) {
            spec["affinity"][kind][REQUIRED] = some(rng, 2, pod_term);
        }
    }
    if chance(rng, 35) {
        let keys = [&[ZONE][..], &[HOST], &[ZONE, "disk"], &[HOST, ZONE]][rng.usize(..4)];
        spec["topologySpreadConstraints"] = keys.iter().map(|key| spread(key, rng)).collect();
    }
    if chance(rng, 2) {
        spec["schedulingGates"] = json!([{"name": "example.com/gate"}]);
    }
    pod
}

fn node_term(rng: &mut Rng) -> Value {
    let expression = |rng: &mut Rng| match rng.u8(..4) {
        0 => {
            json!({"key": "generation", "operator": pick(rng, &["Gt", "Lt"]), "values": [rng.u8(1..6).to_string()]})
        }
        1 => json!({"key": "disk", "operator": pick(rng, &["Exists", "DoesNotExist"])}),
        _ => {
            json!({"key": ZONE, "operator": pick(rng, &["In", "NotIn"]), "values": [pick(rng, &ZONES), pick(rng, &ZONES)]})
        }
    };
    if chance(rng, 15) {
        json!({"matchFields": [{"key": "metadata.name", "operator": pick(rng, &["In", "NotIn"]), "values": [node_name(rng)]}]})
    } else {
        json!({"matchExpressions": some(rng, 2, expression)})
    }
}

fn toleration(rng: &mut Rng) -> Value {
    let key = pick(rng, &["special", "spot", "node.kubernetes.io/unschedulable"]);
    let effect = pick(rng, &["", "NoSchedule", "NoExecute"]);
    match rng.u8(..5) {
        0 => json!({"operator": "Exists", "effect": effect}),
        1 | 2 => json!({"key": key, "operator": "Exists", "effect": effect}),
        _ => json!({"key": key, "value": pick(rng, &["", "yes"]), "effect": effect}),
    }
}

/// A selector may be absent, which matches nothing, or empty, which matches everything.
fn pod_selector(rng: &mut Rng) -> Value {
    match rng.u8(..16) {
        0 => Value::Null,
        1 => json!({}),
        2..6 => {
            let values = [pick(rng, &APPS), pick(rng, &APPS)];
            json!({"matchExpressions": [{"key": "app", "operator": pick(rng, &["In", "NotIn"]), "values": values}]})
        }
        _ => json!({"matchLabels": {"app": pick(rng, &APPS)}}),
    }
}

fn pod_term(rng: &mut Rng) -> Value {
    let mut term =
        json!({"labelSelector": pod_selector(rng), "topologyKey": pick(rng, &[ZONE, HOST, HOST, "disk"])});
    if chance(rng, 25) {
        term["namespaces"] = json!([pick(rng, &NAMESPACES)]);
    }
    if chance(rng, 30) {
        term["namespaceSelector"] =
            if rng.bool() { json!({}) } else { json!({"matchLabels": {"team": pick(rng, &NAMESPACES)}}) };
    }
    if !term["labelSelector"].is_null() && chance(rng, 20) {
        term[pick(rng, &["matchLabelKeys", "mismatchLabelKeys"])] = json!(["version"]);
    }
    term
}

fn spread(key: &str, rng: &mut Rng) -> Value {
    let is_required = chance(rng, 85);
    let mut spread = json!({
        "topologyKey": key,
        "maxSkew": if chance(rng, 75) { 1 } else { 2 },
        "whenUnsatisfiable": if is_required { "DoNotSchedule" } else { "ScheduleAnyway" },
        "labelSelector": pod_selector(rng),
        "minDomains": (is_required && chance(rng, 30)).then(|| rng.u8(2..6)),
        "nodeAffinityPolicy": rng.bool().then(|| pick(rng, &["Honor", "Ignore"])),
        "nodeTaintsPolicy": rng.bool().then(|| pick(rng, &["Honor", "Ignore"])),
    });
    if !spread["labelSelector"].is_null() && chance(rng, 25) {
        spread["matchLabelKeys"] = json!(["version", "absent"]);
    }
    spread
}
