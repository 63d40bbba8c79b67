use std::path::Path;

use super::*;

const NODES: &str = "nodes: {count: 50, resources: {cpu: 1.5, memory: 1Gi}}\n";

fn parse(text: &str, scale: f64) -> Result<Workload, String> {
    Workload::parse(text, Path::new(""), Adjustments { scale, rate: None })
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn scaling_keeps_racks_and_gangs_whole_and_arrivals_come_last() {
    let pods = "pods:\n- {count: 100, requests: {}, perSecond: 2, lifetime: 2s}\n- {count: 40, requests: {gpus: 1}, gangSize: 8}";
    let workload = parse(&format!("\u{feff}{NODES}{pods}").replace('\n', "\r\n"), 0.1).unwrap();
    assert_eq!((workload.nodes.len(), workload.pods.len()), (20, 18));
    assert_eq!(workload.nodes[0].row.size, Size { cpu_milli: 1500, memory_mib: 1024, gpus: 0 });
    assert_eq!(workload.pods[7].grouping, Grouping::Gang("s1-f0".into(), 8));
    let at = |millis| Duration::from_millis(millis);
    assert_eq!(workload.pods[13].entry, Entry::Arrival { at: at(2500), deleted_at: Some(at(4500)) });
    assert_eq!(workload.pods[14].entry, Entry::Arrival { at: at(3000), deleted_at: None });
}

#[test]
fn no_two_distinct_pods_are_alike() {
    let workload =
        parse(&format!("{NODES}pods: [{{count: 999, requests: {{}}, distinct: true}}]"), 1.0).unwrap();
    let sizes = workload.pods.iter().map(|pod| (pod.row.size.cpu_milli, pod.row.size.memory_mib));
    assert_eq!(std::collections::BTreeSet::from_iter(sizes).len(), 999);
}

#[test]
fn a_bad_file_is_refused_with_the_cause() {
    for (fields, want) in [
        ("count: 0, requests: {}", "expected a nonzero usize at line 2"),
        ("count: 1, requests: {cpu: lots}", "cpu: is not a quantity"),
        ("count: 1, requests: {memory: -1}", "memory: is negative"),
        ("count: 1, requests: {gpu: 1}", "unknown field `gpu`, expected one of cpu, memory, gpus"),
        ("count: 1, requests: {}, rate: 5", "unknown field `rate`, expected one of count,"),
        ("count: 2, requests: {}, running: true, gangSize: 2", "running pods cannot have a gangSize"),
        ("count: 2, requests: {}, running: true, spreadSize: 2", "running pods cannot have a spreadSize"),
        ("count: 2, requests: {}, running: true, perSecond: 2", "running pods cannot have a rate"),
        ("count: 1, requests: {}, perSecond: 0", "in pods[0]: the rate must be"),
        ("count: 1, requests: {}, lifetime: 5s", "needs perSecond"),
        ("count: 1, requests: {}, perSecond: 1, lifetime: 5", "with its unit"),
        ("count: 9, requests: {}, gangSize: 2", "multiple of gangSize"),
        ("count: 51, requests: {cpu: 1}, running: true", "do not fit"),
        ("count: 1, requests: {}, reclaimed: true", "has no `reclaimed`"),
        ("count: 99999999999999, requests: {}", "more than 1000000 pods"),
    ] {
        let error = parse(&format!("{NODES}pods: [{{{fields}}}]"), 1.0).unwrap_err();
        assert!(error.contains(want), "{fields}: {error}");
    }
    assert!(parse(NODES, 1.0).unwrap_err().contains("both `nodes` and `pods`"));
    assert!(parse("", 1.0).unwrap_err().contains("exactly one document"));
}

#[test]
fn scaling_adds_no_pod_by_rounding() {
    let text = format!("{NODES}pods: [{{count: 100, requests: {{}}}}]");
    assert_eq!([0.07, 0.071, 1e-30].map(|scale| parse(&text, scale).unwrap().pods.len()), [7, 8, 1]);
}

#[test]
fn the_ceiling_reuses_the_capacity_of_deleted_pods() {
    let text = format!("{NODES}pods: [{{count: 500, requests: {{cpu: 1}}, perSecond: 10, lifetime: 5s}}]");
    assert_eq!(super::plan::plan(&parse(&text, 1.0).unwrap()).iter().flatten().count(), 500);
}
