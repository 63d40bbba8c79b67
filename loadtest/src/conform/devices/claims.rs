//! Random pods and their claims.
//!
//! These are left out, because kube-scheduler 1.34.3 differs from later releases or from the API's rules:
//!
//! - A capacity named with its driver's domain, which it does not find.
//! - `distinctAttribute` on a value that two devices have, or over several shares of one request. It compares the
//!   values' addresses, and remembers one device for each request.
//! - A constraint on `All`, which it treats as an error when it is not met.
//! - A constraint on devices with counters. It keeps the counters of a device that it passes over.
//! - `All` in any alternative but the first. It goes on with the first's devices.
//! - `All` on shared devices. It skips those that lack room, and does not count the pod's own shares.
//! - Admin access to shared devices or those with counters, which it charges as any other use.
//! - Admin access before a pod's last claim. It keeps the device from the claims that follow.
//! - Extended resources in init containers, whose devices it does not reuse, or named
//!   `deviceclass.resource.kubernetes.io/CLASS`, which it does not know.
//! - A device plugin's resource in a pod that needs any claim. It allocates devices for that resource as well.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, NAMESPACE},
    selectors::{Class, EXTENDED, GPUS, SELECTORS, cel},
    slices::{NUMA, PCIE_ROOT, TAINT_KEYS},
};
use crate::{
    conform::pods::{chance, pick},
    json::{items, text},
};

/// A pod with no name, and the claims that it needs.
pub(super) struct Case {
    pub(super) pod: Value,
    /// Those that are not allocated.
    pub(super) claims: Vec<Value>,
    /// One that a bound pod has reserved.
    pub(super) shared: Option<Value>,
}

impl Case {
    pub(super) fn random(index: u64, cluster: &Cluster, rng: &mut Rng) -> Self {
        let limits = |resources: &[(&str, &str)], rng: &mut Rng| {
            let container = |_| json!({resources[rng.usize(..resources.len())].0: rng.u8(1..3)});
            Vec::from_iter((0..=index % 2).map(container))
        };
        if chance(rng, 6) {
            return Self::new(limits(&EXTENDED[..1], rng), Vec::new(), None);
        }
        let is_extended = chance(rng, 10);
        let containers = if is_extended { limits(&EXTENDED[1..], rng) } else { vec![json!({})] };
        let reserved = cluster.allocated.iter().filter(|it| it.is_shareable()).map(|it| &it.claim);
        let shared = chance(rng, 10).then(|| rng.choice(Vec::from_iter(reserved)).cloned()).flatten();
        let count = match rng.u8(..20) {
            0..10 if is_extended || shared.is_some() => 0,
            0..15 => 1,
            15..19 => 2,
            _ => 3,
        };
        // The claim for extended resources comes after the pod's own.
        let claim = |number| claim(&format!("c{index}-{number}"), number == count && !is_extended, rng);
        Self::new(containers, (1..=count).map(claim).collect(), shared)
    }

    /// Each of `limits` is a container's.
    pub(super) fn new(limits: Vec<Value>, claims: Vec<Value>, shared: Option<Value>) -> Self {
        let container = |(index, limits)| json!({"name": format!("c{index}"), "image": "none", "resources": {"limits": limits}});
        let names = claims.iter().chain(&shared).map(|claim| &claim["metadata"]["name"]);
        let spec = json!({
            "containers": Value::from_iter(limits.into_iter().enumerate().map(container)),
            "resourceClaims": Value::from_iter(names.map(|name| json!({"name": name, "resourceClaimName": name}))),
        });
        Self { pod: json!({"metadata": {"namespace": NAMESPACE}, "spec": spec}), claims, shared }
    }
}

pub(super) fn claim_of(name: &str, requests: Vec<Value>) -> Value {
    json!({"metadata": {"namespace": NAMESPACE, "name": name}, "spec": {"devices": {"requests": requests}}})
}

pub(super) fn claim(name: &str, may_be_admin: bool, rng: &mut Rng) -> Value {
    // Requests of one class compete for devices.
    let usual = class(rng);
    let request = |index| {
        let class = if chance(rng, 50) { usual } else { class(rng) };
        let name = format!("r{index}");
        if chance(rng, 18) {
            let alternative = |number| {
                let class = if number == 0 { class } else { self::class(rng) };
                let mut alternative = devices(class, number == 0, rng);
                alternative["name"] = format!("a{number}").into();
                alternative
            };
            return json!({"name": name, "firstAvailable": Value::from_iter((0..2 + index % 2).map(alternative))});
        }
        let mut exactly = devices(class, true, rng);
        if may_be_admin && is_whole(class) && chance(rng, 15) {
            exactly["adminAccess"] = true.into();
        }
        json!({"name": name, "exactly": exactly})
    };
    let mut requests = Vec::from_iter((0..3).map(request));
    rng.shuffle(&mut requests);
    requests.truncate([1, 1, 1, 1, 2, 2, 2, 3][rng.usize(..8)]);
    let constraints = [chance(rng, 35).then_some(false), chance(rng, 30).then_some(true)];
    let constraints = constraints.into_iter().flatten().filter_map(|it| constraint(&requests, it, rng));
    let constraints = Value::from_iter(constraints);
    let mut claim = claim_of(name, requests);
    claim["spec"]["devices"]["constraints"] = constraints;
    claim
}

fn class(rng: &mut Rng) -> &'static Class {
    let names = [
        "gpu",
        "gpu",
        "gpu",
        "large-gpu",
        "mig",
        "mig",
        "shared-gpu",
        "shared-gpu",
        "any-gpu",
        "nic",
        "fabric",
    ];
    Class::named(pick(rng, &names))
}

/// Its devices are neither shared nor partitions.
fn is_whole(class: &Class) -> bool {
    !class.types.contains(&"shared") && !class.types.contains(&"mig")
}

/// The fields that a request and an alternative have in common.
fn devices(class: &Class, may_be_all: bool, rng: &mut Rng) -> Value {
    let mut request = json!({"deviceClassName": class.name});
    let is_shared = class.types.contains(&"shared");
    if may_be_all && !is_shared && chance(rng, 10) {
        request["allocationMode"] = "All".into();
    } else if chance(rng, 30) {
        request["count"] = [2, 2, 3][rng.usize(..3)].into();
    }
    let selectors = Vec::from_iter(SELECTORS.iter().filter(|selector| selector.driver == class.driver));
    let count = [0, 0, 0, 1, 1, 1, 2][rng.usize(..7)];
    request["selectors"] =
        (0..count).filter_map(|_| rng.choice(&selectors)).map(|it| cel(it.expression)).collect();
    if class.driver == GPUS && chance(rng, if is_shared { 80 } else { 15 }) {
        let memory = pick(rng, &["1Gi", "5Gi", "7000Mi", "8Gi", "13Gi", "16Gi", "20Gi", "38Gi"]);
        request["capacity"]["requests"]["memory"] = memory.into();
        if is_shared && chance(rng, 30) {
            request["capacity"]["requests"]["cores"] = pick(rng, &["5", "33", "50", "61"]).into();
        }
    }
    if chance(rng, 30) {
        let mut toleration = match rng.u8(..3) {
            0 => json!({"operator": "Exists"}),
            1 => json!({"key": pick(rng, &TAINT_KEYS), "operator": "Exists"}),
            _ => {
                json!({"key": pick(rng, &TAINT_KEYS), "operator": "Equal", "value": pick(rng, &["", "yes"])})
            }
        };
        if chance(rng, 40) {
            toleration["effect"] = pick(rng, &["NoSchedule", "NoExecute"]).into();
        }
        request["tolerations"] = json!([toleration]);
    }
    request
}

/// `None` if no request may have one.
fn constraint(requests: &[Value], is_distinct: bool, rng: &mut Rng) -> Option<Value> {
    let may_have = |request: &Value| {
        let class = Class::named(text(&request["deviceClassName"]));
        let has_several_shares = class.types.contains(&"shared") && !request["count"].is_null();
        request["allocationMode"] != "All" && class.name != "mig" && !(is_distinct && has_several_shares)
    };
    let mut names = Vec::new();
    let mut whole_requests = 0;
    for request in requests {
        let (name, alternatives) = (text(&request["name"]), items(&request["firstAvailable"]));
        let may_all = request.get("exactly").into_iter().chain(alternatives).all(may_have);
        if may_all && chance(rng, 85) {
            names.push(name.to_owned());
            whole_requests += 1;
        } else if let Some(alternative) = alternatives.iter().rfind(|it| may_have(it)) {
            names.push(format!("{name}/{}", text(&alternative["name"])));
        }
    }
    names.first()?;
    if whole_requests == requests.len() && chance(rng, 70) {
        names.clear();
    }
    Some(if is_distinct {
        json!({"requests": names, "distinctAttribute": "gpu.example.com/uuid"})
    } else {
        let attributes =
            [PCIE_ROOT, PCIE_ROOT, NUMA, "gpu.example.com/driverVersion", "gpu.example.com/nvlink"];
        json!({"requests": names, "matchAttribute": pick(rng, &attributes)})
    })
}
