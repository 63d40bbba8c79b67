use super::*;

fn nodes() -> [Node; 1] {
    [Node { name: "n".into(), allocatable: Amounts::of_cpu(2000), ..Node::default() }]
}

/// The cluster's first two pods fill the node.
fn web(replicas: usize) -> Workload {
    Workload {
        name: "web".into(),
        replicas,
        requests: Amounts::of_cpu(1000),
        max_unavailable: Some(1),
        running_on: vec![0, 0],
        ..Workload::default()
    }
}

fn see(cluster: &mut Cluster, name: &str, state: PodState) -> Vec<Write> {
    let phase = match state {
        PodState::Waiting | PodState::Bound => "Pending",
        PodState::Succeeded => "Succeeded",
        _ => "Running",
    };
    let deleted = (state == PodState::Terminating).then_some("2026-01-01T00:00:00Z");
    let pod = json!({
        "metadata": {"name": name, "resourceVersion": "1", "deletionTimestamp": deleted},
        "spec": {"nodeName": (state != PodState::Waiting).then_some("n")},
        "status": {"phase": phase},
    });
    cluster.observe(&serde_json::from_value(pod).unwrap(), state == PodState::Gone, Instant::now()).unwrap()
}

#[test]
fn a_bind_fails_the_audit_unless_a_pod_has_left_the_node() {
    let nodes = nodes();
    for (other, fits) in [
        (PodState::Running, false),
        (PodState::Terminating, false),
        (PodState::Succeeded, true),
        (PodState::Gone, true),
    ] {
        let mut cluster = Cluster::new(&nodes);
        cluster.create(&web(3)).unwrap();
        see(&mut cluster, "web-0", other);
        see(&mut cluster, "web-2", PodState::Bound);
        assert_eq!(cluster.findings.is_empty(), fits, "{other:?}");
    }
}

#[test]
fn an_evicted_pod_is_replaced_once_and_is_a_victim_unless_it_was_drained() {
    let nodes = nodes();
    let mut cluster = Cluster::new(&nodes);
    cluster.create(&web(2)).unwrap();
    let writes = see(&mut cluster, "web-0", PodState::Terminating);
    assert_eq!(writes, [Write::Remove("web-0".into()), Write::Create("web-2".into())]);
    assert_eq!(see(&mut cluster, "web-0", PodState::Gone), []);
    assert_eq!(cluster.drain(0), Write::Drain { node: 0, pods: vec!["web-1".into()] });
    see(&mut cluster, "web-1", PodState::Terminating);
    assert_eq!((cluster.victims, cluster.drained, cluster.waits("web").len()), (1, 1, 2));
}

#[test]
fn a_complete_workload_ends_late_pods_and_replaces_none() {
    let nodes = nodes();
    let mut cluster = Cluster::new(&nodes);
    cluster.create(&web(3)).unwrap();
    assert_eq!(cluster.complete("web").unwrap().len(), 2);
    assert_eq!(see(&mut cluster, "web-0", PodState::Gone), []);
    assert_eq!(see(&mut cluster, "web-2", PodState::Bound), [Write::Start("web-2".into())]);
    assert_eq!(see(&mut cluster, "web-2", PodState::Running), [Write::Succeed("web-2".into())]);
}

#[test]
fn a_budget_counts_an_eviction_that_the_watch_has_not_shown_yet() {
    let nodes = nodes();
    let mut cluster = Cluster::new(&nodes);
    cluster.create(&web(2)).unwrap();
    let allowed = |cluster: &Cluster, disrupted: &[&str]| {
        let disrupted = disrupted.iter().map(|&name| (name.into(), Value::Null)).collect();
        cluster.budget_status("web", disrupted).unwrap()["disruptionsAllowed"].clone()
    };
    assert_eq!([allowed(&cluster, &[]), allowed(&cluster, &["web-0"])], [1, 0]);
    see(&mut cluster, "web-0", PodState::Gone);
    assert_eq!(allowed(&cluster, &["web-0"]), 0);
    see(&mut cluster, "web-2", PodState::Running);
    assert_eq!(allowed(&cluster, &["web-0"]), 1);
}
