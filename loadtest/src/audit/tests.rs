use serde_json::{Value, from_value, json};

use super::*;
use crate::workload::GPU;

/// Audits pods against one node, `n`, with a GPU of the model `H1`.
fn audit(pods: &[Value]) -> Result<Audit, Error> {
    let node = json!({
        "metadata": { "name": "n", "labels": { "model": "H1" } },
        "status": { "allocatable": { "cpu": "2", "memory": "1Gi", GPU: "1", "pods": "3" } },
    });
    Audit::of(&[from_value(node).unwrap()], &from_value::<Vec<Pod>>(pods.into()).unwrap())
}

fn findings(pods: &[Value]) -> Vec<String> {
    audit(pods).unwrap().findings.iter().map(Finding::to_string).collect()
}

fn pod(node: Option<&str>, resource: &str, quantity: &str) -> Value {
    let container = json!({ "name": "main", "resources": { "requests": { resource: quantity } } });
    json!({ "metadata": { "name": "p" }, "spec": { "nodeName": node, "containers": [container] } })
}

fn picky(node: Option<&str>, operator: &str, models: &[&str]) -> Value {
    let mut pod = pod(node, GPU, "1");
    let term = json!({ "matchExpressions": [{ "key": "model", "operator": operator, "values": models }] });
    pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
        json!({ "nodeSelectorTerms": [term] });
    pod
}

#[test]
fn passes_a_node_that_is_exactly_full() {
    let full = [("cpu", "2000m"), ("memory", "1024Mi"), (GPU, "1")];
    let mut pods = Vec::from(full.map(|(resource, all)| pod(Some("n"), resource, all)));
    pods.push(pod(None, "cpu", "0"));
    let want = Audit { bound: 3, waiting: 1, gpus_allocated: 1, gpus: 1, findings: Vec::new() };
    assert_eq!(audit(&pods).unwrap(), want);
}

#[test]
fn catches_a_node_over_capacity() {
    for (resource, quantities, want) in [
        ("cpu", &["2", "1m"][..], "cpu: 2.001 requested, 2 allocatable"),
        ("memory", &["1Gi", "1"], "memory: 1073741825 requested, 1073741824 allocatable"),
        (GPU, &["1", "1"], "nvidia.com/gpu: 2 requested, 1 allocatable"),
        ("cpu", &["0"; 4], "pods: 4 requested, 3 allocatable"),
    ] {
        let pods: Vec<_> = quantities.iter().map(|quantity| pod(Some("n"), resource, quantity)).collect();
        assert_eq!(findings(&pods), [format!("node n is over its capacity of {want}")]);
    }
}

#[test]
fn catches_a_waiting_pod_only_if_it_fits() {
    for (resource, taken, fits, too_much) in
        [("cpu", "1500m", "500m", "501m"), ("memory", "1Mi", "1023Mi", "1Gi"), (GPU, "0", "1", "2")]
    {
        let beside = |quantity| findings(&[pod(None, resource, quantity), pod(Some("n"), resource, taken)]);
        assert_eq!(beside(fits), ["pod p is waiting, but fits on n"], "{resource}");
        assert_eq!(beside(too_much), [""; 0], "{resource}");
    }
}

#[test]
fn checks_node_affinity() {
    assert_eq!(findings(&[picky(Some("n"), "In", &["H2", "H1"])]), [""; 0]);
    assert_eq!(findings(&[picky(None, "In", &["H2"])]), [""; 0]);
    assert_eq!(findings(&[picky(None, "In", &["H1"])]), ["pod p is waiting, but fits on n"]);
    assert_eq!(
        findings(&[picky(Some("n"), "In", &["H2"])]),
        ["pod p is bound to n, which its node affinity forbids"]
    );
}

#[test]
fn catches_a_bind_to_nowhere() {
    assert_eq!(findings(&[pod(Some("gone"), "cpu", "1")]), ["pod p is bound to gone, which does not exist"]);
}

#[test]
fn does_not_pass_what_it_cannot_check() {
    for pod in [pod(None, "cpu", "1e3"), picky(None, "NotIn", &["H1"])] {
        assert!(matches!(audit(&[pod]), Err(Error::Unauditable { .. })));
    }
}

#[test]
fn reads_canonical_quantities() {
    for (quantity, want) in [
        ("0", Some(0)),
        ("3152m", Some(3152)),
        ("1k", Some(1_000_000)),
        ("2G", Some(2_000_000_000_000)),
        ("3Ti", Some(3000 << 40)),
        ("-1", None),
        ("1Xi", None),
        ("", None),
        ("99999999999999999999999999Ei", None),
    ] {
        assert_eq!(amounts::thousandths(quantity), want, "{quantity}");
    }
}

#[test]
fn catches_a_gang_that_is_partially_bound_split_or_would_fit() {
    let gang = |topology: &str, cpu, nodes: &[Option<&str>]| {
        let annotations = json!({"ullage.dev/group": "g", "ullage.dev/min-member": "2", "ullage.dev/required-topology": topology});
        let mut pods: Vec<_> = nodes.iter().map(|&node| pod(node, "cpu", cpu)).collect();
        for pod in &mut pods {
            pod["metadata"]["annotations"] = annotations.clone();
        }
        findings(&pods).join("; ")
    };
    assert_eq!(gang("model", "1", &[Some("n"), Some("n"), None]), "");
    assert_eq!(
        [gang("model", "2", &[None, None]), gang("model", "1", &[None]), gang("rack", "1", &[None, None])],
        [""; 3]
    );
    assert_eq!(gang("model", "2", &[Some("n"), None]), "gang g has 1 pods bound, and needs 2");
    assert_eq!(
        gang("rack", "1", &[Some("n"), Some("n")]),
        "gang g is not within one domain of its required topology"
    );
    assert_eq!(gang("model", "1", &[None, None]), "gang g is waiting, but fits in the domain \"H1\"");
}

#[test]
fn catches_broken_anti_affinity_and_spread_and_knows_why_a_pod_waits() {
    let node = |(name, zone)| {
        let labels = json!({"host": name, "zone": zone});
        from_value(
            json!({"metadata": {"name": name, "labels": labels}, "status": {"allocatable": {"pods": "9"}}}),
        )
        .unwrap()
    };
    let nodes: [Node; 4] = [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")].map(node);
    let replica = |node: &&str| {
        let mut pod = pod(Some(*node).filter(|it| !it.is_empty()), "cpu", "0");
        let selector = json!({"matchLabels": {"app": "x"}});
        pod["metadata"]["labels"] = json!({"app": "x"});
        pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!([{"labelSelector": selector, "topologyKey": "host"}]);
        pod["spec"]["topologySpreadConstraints"] = json!([{"labelSelector": selector, "topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]);
        from_value(pod).unwrap()
    };
    for (placed, want) in [
        (&["a1", "a2", "b1", ""][..], None),
        (&["a1", "b1", ""], Some("pod p is waiting, but fits on a2")),
        (&["a1", "a1", "b1"], Some("2 pods like p share a1, which their anti-affinity forbids")),
        (&["a1", "a2"], Some("pods like p have a skew of 2 over zone, which their spread forbids")),
    ] {
        let audit = Audit::of(&nodes, &Vec::from_iter(placed.iter().map(replica))).unwrap();
        assert_eq!(Vec::from_iter(audit.findings.iter().map(Finding::to_string)), want.as_slice());
    }
}
