use super::*;

/// The node r1a has two GPUs, and the pod `holder` has g0.
fn cluster() -> String {
    let holder = pod("holder", "nodeName: r1a\n  resourceClaims: [{name: c, resourceClaimName: held}]", "");
    let devices = "---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: r1a}
spec:
  driver: d
  nodeName: r1a
  pool: {name: r1a, generation: 1, resourceSliceCount: 1}
  devices:
  - {name: g0, attributes: {index: {int: 0}}}
  - {name: g1, attributes: {index: {int: 1}}, allowMultipleAllocations: true, capacity: {memory: {value: 10}}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: held}
spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu}}]}}
status:
  allocation: {devices: {results: [{request: gpu, driver: d, pool: r1a, device: g0}]}}
  reservedFor: [{resource: pods, name: holder, uid: holder}]
";
    racks() + &holder.replace("{name: holder,", "{name: holder, namespace: default, uid: holder,") + devices
}

/// A Deployment whose pods each get a claim with `request`.
fn claiming(replicas: u32, spec: &str, request: &str) -> String {
    let spec = format!("{spec}\n      resourceClaims: [{{name: c, resourceClaimTemplateName: t}}]");
    workload("Deployment", &format!("replicas: {replicas}"), "", &spec, "")
        + &format!(
            "---\napiVersion: resource.k8s.io/v1\nkind: ResourceClaimTemplate\nmetadata: {{name: t}}\n\
             spec: {{spec: {{devices: {{requests: [{{name: gpu, exactly: {{deviceClassName: gpu, {request}}}}}]}}}}}}\n"
        )
}

#[test]
fn each_pod_gets_a_claim_from_its_template_and_is_shown_with_its_devices() {
    let files = claiming(3, "", "capacity: {requests: {memory: 4}}");
    assert_eq!(counts(&cluster(), &files), [2, 1, 0]);
    let text = text(&cluster(), &files);
    assert_eq!(text.matches("d/r1a/g1 (memory 4)").count(), 2, "{text}");
    assert!(text.contains("memory 4/10"), "{text}");
}

#[test]
fn a_pod_that_waits_is_shown_with_the_selector_and_the_holder() {
    let selecting =
        |index| format!("selectors: [{{cel: {{expression: device.attributes.d.index == {index}}}}}]");
    let unmatched = text(&cluster(), &claiming(1, "", &selecting(2)));
    assert!(unmatched.contains("ruled out by the selector `device.attributes.d.index == 2`"), "{unmatched}");
    let held = text(&cluster(), &claiming(1, "", &selecting(0)));
    let row = held.lines().find(|line| line.starts_with("d/r1a/g0")).expect(&held);
    assert_eq!(
        Vec::from_iter(row.split_whitespace()),
        ["d/r1a/g0", "gpu", "default/held", "default/holder", "all"]
    );
    assert_eq!(counts(&cluster(), &claiming(1, "priority: 1", &selecting(0))), [1, 0, 1]);
}

#[test]
fn a_missing_template_or_another_version_is_named() {
    let files = claiming(1, "", "");
    for (from, to, part) in [
        ("metadata: {name: t}", "metadata: {name: other}", "ResourceClaimTemplate t"),
        ("resource.k8s.io/v1", "resource.k8s.io/v1beta1", "Ullage reads only resource.k8s.io/v1"),
    ] {
        let text = text(&cluster(), &files.replace(from, to));
        assert!(text.contains(part), "{text}");
    }
}
