//! KAI's and Koordinator's kinds, and the owners that Volcano's controller reads, on a real API server.

use super::*;

const OBJECTS: &str = "
apiVersion: kai.scheduler/v1alpha1
kind: Topology
metadata: {name: dc}
spec: {levels: [{nodeLabel: rack, alias: shelf}]}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: kai}
spec: {minMember: 3, topologyConstraint: {topology: dc, requiredTopologyLevel: shelf}}
---
apiVersion: scheduling.sigs.k8s.io/v1alpha1
kind: PodGroup
metadata: {name: old}
spec: {minMember: 1}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: web, annotations: {scheduling.volcano.sh/group-min-member: '3'}}
spec:
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: none}]}}
";

#[tokio::test]
async fn their_groups_start_and_get_a_status_and_an_owners_minimum_holds_its_pods() -> Result<()> {
    let cluster = Cluster::with_racks(&ullage_k8s::crds()?).await?;
    cluster.kubectl_apply(OBJECTS).await?;
    let _services =
        [cluster.start("cache", &["--scheduler-name", "ullage,volcano"])?, cluster.start("scheduler", &[])?];
    let has_status = async |group: &str, path: &str, want: &str| {
        let line = format!("get podgroups.scheduling.{group} -o jsonpath={{.status.{path}}}");
        until(&line, async || Ok(cluster.kubectl(&line).await? == want)).await
    };
    let of_kai = |name| {
        let mut pod = with_gpus(name, 8);
        pod["metadata"]["annotations"]["pod-group-name"] = "kai".into();
        pod
    };
    let mut old = with_gpus("old", 0);
    old["metadata"]["labels"]["pod-group.scheduling.sigs.k8s.io"] = "old".into();
    let mut web = with_gpus("web", 0);
    let uid = cluster.kubectl("get replicaset web -o jsonpath={.metadata.uid}").await?;
    web["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": uid}]);
    web["spec"]["schedulerName"] = "volcano".into();
    for pod in [of_kai("p"), of_kai("q"), old, web] {
        cluster.create(pod).await?;
    }

    assert!(cluster.waits("web", "MissingGroup").await?.contains("Volcano's controller"));
    has_status("sigs.k8s.io/old", "phase", "Running").await?;
    has_status("run.ai/kai", "schedulingConditions[*].reasons[*].reason", "MissingMembers").await?;
    cluster.create(of_kai("r")).await?;
    assert_eq!(cluster.all_bound(&["p", "q", "r"]).await?, ["a1", "a2", "a3"]);
    has_status("run.ai/kai", "schedulingConditions", "[]").await
}
