//! Checks a cluster's objects after the last step.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use ullage_simulator::{
    busy::{ARRIVAL, BACKLOG},
    scenario::Scenario,
};

use crate::{
    Audit, Finding, SchedulerUnderTest,
    audit::{GROUP, list},
    test_cluster::{NODES, TestCluster},
};

/// kube-scheduler takes a gang's members for plain pods.
pub(super) fn understands_gangs(scheduler: &SchedulerUnderTest) -> bool {
    matches!(scheduler, SchedulerUnderTest::Ullage(..))
}

pub(super) async fn of_cluster(
    test_cluster: &TestCluster,
    scenario: &Scenario,
    checks_gangs: bool,
) -> Result<Audit> {
    let nodes = list(&test_cluster.client, NODES, "").await?;
    let pods = list(&test_cluster.client, &test_cluster.pods_url(), "").await?;
    let backlog = scenario.workloads.iter().filter(|workload| workload.name.starts_with(BACKLOG));
    audit_objects(&nodes, pods, backlog.map(|workload| workload.replicas).sum(), checks_gangs)
}

fn audit_objects(nodes: &[Node], mut pods: Vec<Pod>, backlog: usize, checks_gangs: bool) -> Result<Audit> {
    let is_about_gang =
        |finding: &Finding| matches!(finding, Finding::PartBound { .. } | Finding::Split { .. });
    let mut findings = Vec::new();
    let mut found = 0;
    for pod in &pods {
        let name = pod.name_any();
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
        found += usize::from(name.starts_with(BACKLOG));
        match node {
            Some(node) if name.starts_with(BACKLOG) => {
                findings.push(Finding::BacklogBound { pod: name, node })
            }
            None if name.starts_with(ARRIVAL) => findings.push(Finding::ArrivalWaiting { pod: name }),
            _ => {}
        }
    }
    if found != backlog {
        findings.push(Finding::Miscounted { objects: "pods of the backlog", created: backlog, found });
    }
    if checks_gangs {
        // Members that have succeeded still show where their gang ran.
        let members =
            Vec::from_iter(pods.iter().filter(|pod| pod.annotations().contains_key(GROUP)).cloned());
        findings.extend(Audit::of(nodes, &members)?.findings.into_iter().filter(is_about_gang));
    }

    pods.retain(|pod| pod.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Succeeded"));
    let mut audit = Audit::of(nodes, &pods)?;
    // The shared audit knows nothing of volumes or nominated nodes, so it cannot tell here whether a pod would fit.
    audit.findings.retain(|finding| {
        !is_about_gang(finding) && !matches!(finding, Finding::WouldFit { .. } | Finding::GangWouldFit { .. })
    });
    audit.findings.append(&mut findings);
    Ok(audit)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use ullage_simulator::{
        manifest,
        scenario::{self, Amounts, Kind, Topology, Workload},
    };

    use super::*;

    /// Against nodes `a` and `b` of two CPUs, in different racks.
    fn findings(pods: &[Value], backlog: usize, checks_gangs: bool) -> Vec<String> {
        let nodes = [("a", 0), ("b", 1)].map(|(name, rack)| {
            let node =
                scenario::Node { name: name.into(), zone: 0, rack, allocatable: Amounts::of_cpu(2000) };
            from_value(manifest::node(&node)).unwrap()
        });
        let audit = audit_objects(&nodes, from_value(pods.into()).unwrap(), backlog, checks_gangs).unwrap();
        audit.findings.iter().map(Finding::to_string).collect()
    }

    fn workload(name: &str) -> Workload {
        Workload { name: name.into(), requests: Amounts::of_cpu(1000), ..Workload::default() }
    }

    fn pod(workload: &Workload, node: Option<&str>, phase: &str) -> Value {
        let mut pod = manifest::pod(workload, &workload.name, "any");
        pod["spec"]["nodeName"] = json!(node);
        pod["status"] = json!({"phase": phase});
        pod
    }

    #[test]
    fn catches_a_node_over_capacity_unless_a_pod_has_succeeded() {
        let job = workload("job");
        let pods = |last| ["Running", "Running", last].map(|phase| pod(&job, Some("a"), phase));
        assert_eq!(findings(&pods("Succeeded"), 0, true), [""; 0]);
        let want = "node a is over its capacity of cpu: 3 requested, 2 allocatable";
        assert_eq!(findings(&pods("Pending"), 0, true)[0], want);
    }

    #[test]
    fn catches_a_broken_anti_affinity() {
        let web = Workload { anti_affinity: Some(Topology::Host), ..workload("web") };
        let on = |nodes: [&str; 2]| findings(&nodes.map(|node| pod(&web, Some(node), "Running")), 0, true);
        assert_eq!(on(["a", "b"]), [""; 0]);
        assert_eq!(on(["a", "a"]), ["2 pods like web share a, which their anti-affinity forbids"]);
    }

    #[test]
    fn catches_a_partially_bound_or_split_gang_only_where_gangs_are_understood() {
        let gang = Workload { kind: Kind::Gang { min_member: 2, one_rack: true }, ..workload("g") };
        for (second, want) in [
            (Some("a"), None),
            (None, Some("gang g has 1 pods bound, and needs 2")),
            (Some("b"), Some("gang g is not within one domain of its required topology")),
        ] {
            for phase in ["Running", "Succeeded"] {
                let pods = [pod(&gang, Some("a"), phase), pod(&gang, second, "Pending")];
                assert_eq!(findings(&pods, 0, true), want.as_slice());
                assert_eq!(findings(&pods, 0, false), [""; 0]);
            }
        }
    }

    #[test]
    fn catches_a_bound_or_missing_backlog_and_a_waiting_arrival() {
        let backlog = workload("backlog-0");
        let arrival = workload("arrival-0");
        for (backlog_node, arrival_node, created, want) in [
            (None, Some("a"), 1, None),
            (
                Some("b"),
                Some("a"),
                1,
                Some("pod backlog-0 of the backlog is bound to b, although it should fit on no node"),
            ),
            (
                None,
                None,
                1,
                Some("pod arrival-0 arrived to a cluster with capacity for it, and is still waiting"),
            ),
            (None, Some("a"), 2, Some("2 pods of the backlog were created, but there are 1")),
        ] {
            let pods = [pod(&backlog, backlog_node, "Pending"), pod(&arrival, arrival_node, "Pending")];
            assert_eq!(findings(&pods, created, true), want.as_slice());
        }
    }
}
