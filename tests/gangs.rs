//! Gangs in every dialect, and the bugs that other gang schedulers have had.

pub(crate) mod operators;
mod other_kinds;
mod pressure;

use anyhow::Result;
use kube::{
    Api,
    api::{DynamicObject, Patch},
};
use serde_json::{Value, json};
use ullage_k8s::{
    HyperNode, Kind, annotations,
    group::Dialect::{self, *},
};

use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";

impl Cluster {
    async fn with_racks(crds: &str) -> Result<Self> {
        let cluster = Self::bare().await?;
        cluster.sandbox.install_crds(crds).await?;
        cluster.sandbox.create_nodes(&racks()).await?;
        Ok(cluster)
    }

    pub(crate) fn groups(&self, dialect: Dialect) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.sandbox.client(), &dialect.resource())
    }

    /// Creates the group, or merges `object` into it.
    async fn set_group(&self, dialect: Dialect, name: &str, mut object: Value) -> Result<()> {
        let groups = self.groups(dialect);
        if groups.get_opt(name).await?.is_some() {
            groups.patch(name, &Default::default(), &Patch::Merge(object)).await?;
        } else {
            object["apiVersion"] = dialect.resource().api_version.into();
            object["kind"] = "PodGroup".into();
            object["metadata"]["name"] = name.into();
            groups.create(&Default::default(), &serde_json::from_value(object)?).await?;
        }
        Ok(())
    }

    /// Waits for the group to be in `phase`, and returns its status.
    pub(crate) async fn group_is(&self, dialect: Dialect, name: &str, phase: &str) -> Result<Value> {
        eventually(&format!("{name} to be {phase}"), async || {
            let status = self.groups(dialect).get(name).await?.data["status"].take();
            Ok(Some(status).filter(|status| status["phase"] == phase))
        })
        .await
    }

    /// The nodes of the pods, in order of name.
    async fn all_bound(&self, pods: &[&str]) -> Result<Vec<String>> {
        let mut nodes = futures::future::try_join_all(pods.iter().map(|name| self.bound(name))).await?;
        nodes.sort();
        Ok(nodes)
    }
}

/// The pod goes at once when it is deleted or evicted.
fn with_gpus(name: &str, gpus: u32) -> Value {
    let mut pod = pod(name, json!({GPU: gpus}));
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    pod
}

/// A pod that names a PodGroup in the way that is usual for the dialect.
fn member_of(dialect: Dialect, group: &str, name: &str, gpus: u32) -> Value {
    let (place, key) = match dialect {
        Godel => ("annotations", "godel.bytedance.com/pod-group-name"),
        Coscheduling => ("labels", "scheduling.x-k8s.io/pod-group"),
        Volcano => ("annotations", "scheduling.k8s.io/group-name"),
    };
    let mut pod = with_gpus(name, gpus);
    pod["metadata"][place][key] = group.into();
    pod
}

#[tokio::test]
async fn pods_may_come_before_their_group_and_its_crd_and_stay_in_their_rack_after_a_restart() -> Result<()> {
    let cluster = Cluster::with_racks("").await?;
    let services = cluster.start_scheduling()?;
    for name in ["p", "q"] {
        cluster.create(member_of(Godel, "pair", name, 8)).await?;
    }
    let message = cluster.waits("q", "MissingGroup").await?;
    assert_eq!(message, "podgroups.scheduling.godel.kubewharf.io/pair does not exist yet");

    cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
    let metadata = json!({"annotations": {annotations::REQUIRED_TOPOLOGY: "rack"}});
    cluster.set_group(Godel, "pair", json!({"metadata": metadata, "spec": {"minMember": 2}})).await?;
    assert_eq!(cluster.all_bound(&["p", "q"]).await?, ["b1", "b2"]);
    cluster.group_is(Godel, "pair", "Scheduled").await?;

    for mut service in services {
        service.terminate(DRAIN).await?;
    }
    let node = cluster.bound("p").await?;
    let writes = cluster.writes("podgroups").await?;
    cluster.remove("p").await?;
    cluster.create(member_of(Godel, "pair", "replacement", 8)).await?;
    let _services = cluster.start_scheduling()?;
    assert_eq!(cluster.bound("replacement").await?, node);
    cluster.create(member_of(Godel, "pair", "later", 8)).await?;
    assert!(cluster.waits("later", "Unschedulable").await?.contains("rack=b"));
    cluster.group_is(Godel, "pair", "Scheduled").await?;
    assert!(cluster.writes("podgroups").await? <= writes + 2, "at most there and back");
    Ok(())
}

#[tokio::test]
async fn koordinators_gangs_start_whole_and_those_that_are_listed_together_start_together() -> Result<()> {
    let cluster = Cluster::with_racks("").await?;
    let _services = cluster.start_scheduling()?;
    let create = async |name: &str, gang: &str, minimum: &str| {
        let mut pod = with_gpus(name, 8);
        pod["metadata"]["annotations"] = json!({
            "gang.scheduling.koordinator.sh/name": gang,
            "gang.scheduling.koordinator.sh/min-available": minimum,
            "gang.scheduling.koordinator.sh/groups": r#"["default/master", "default/workers"]"#,
            annotations::PREFERRED_TOPOLOGY: "rack",
        });
        cluster.create(pod).await
    };
    create("w1", "workers", "2").await?;
    create("w2", "workers", "2").await?;
    let message = cluster.waits("w2", "MissingMembers").await?;
    assert_eq!(message, "the group needs 3 members and lacks 1, among them 1 of master");
    create("m", "master", "1").await?;
    assert_eq!(cluster.all_bound(&["m", "w1", "w2"]).await?, ["a1", "a2", "a3"]);
    Ok(())
}

async fn a_hyper_node_that_is_created_later_is_used(cluster: &Cluster) -> Result<()> {
    cluster
        .set_group(Volcano, "leaf", json!({"spec": {"networkTopology": {"highestTierName": "leaf"}}}))
        .await?;
    cluster.create(member_of(Volcano, "leaf", "leaf-0", 1)).await?;
    cluster.waits("leaf-0", "HyperNodesNotReady").await?;
    let (resource, node) = (HyperNode::resource(), "b2");
    let members = json!([{"type": "Node", "selector": {"regexMatch": {"pattern": format!("^{node}$")}}}]);
    let leaf = DynamicObject::new("leaf", &resource)
        .data(json!({"spec": {"tier": 1, "tierName": "leaf", "members": members}}));
    Api::all_with(cluster.sandbox.client(), &resource).create(&Default::default(), &leaf).await?;
    assert_eq!(cluster.bound("leaf-0").await?, node);
    Ok(())
}

pub(crate) async fn what_cannot_be_honoured_is_named(crds: &str) -> Result<()> {
    let cluster = Cluster::with_racks(crds).await?;
    let _services = cluster.start_scheduling()?;
    let anti = json!({"podGroupAntiAffinity": {"required": [{"topologyKey": "rack"}]}});
    let sorted = json!({"podGroupAffinity": {"sortRules": [{"resource": "Disk", "order": "Ascending"}]}});
    let groups = [
        (Godel, "anti", json!({"affinity": anti}), "Unsupported", "spec.affinity.podGroupAntiAffinity"),
        (Godel, "sorted", json!({"affinity": sorted}), "InvalidGroup", "sortRules[0].resource"),
        (
            Volcano,
            "sub",
            json!({"subGroupPolicy": [{"name": "s", "minSubGroups": 2}]}),
            "InvalidGroup",
            "minSubGroups",
        ),
        (Coscheduling, "few", json!({"minMember": 4}), "MissingMembers", "lacks 3"),
    ];
    for (dialect, name, spec, ..) in &groups {
        cluster.set_group(*dialect, name, json!({"spec": spec})).await?;
        cluster.create(member_of(*dialect, name, &format!("{name}-0"), 1)).await?;
    }
    for (dialect, name, _, reason, field) in groups {
        let pod = format!("{name}-0");
        assert!(cluster.waits(&pod, reason).await?.contains(field));
        assert!(cluster.events(&pod, "FailedScheduling").await?.iter().any(|event| event.contains(field)));
        assert!(cluster.events(name, reason).await?[0].contains(field));
        cluster.group_is(dialect, name, "Pending").await?;
    }

    cluster
        .set_group(Volcano, "net", json!({"spec": {"networkTopology": {"highestTierAllowed": 1}}}))
        .await?;
    cluster.create(member_of(Volcano, "net", "net-0", 1)).await?;
    assert!(cluster.waits("net-0", "HyperNodesNotReady").await?.contains("no HyperNode has a tier of 1"));
    let soft = json!({"spec": {"networkTopology": {"mode": "soft"}, "queue": "research"}});
    cluster.set_group(Volcano, "net", soft).await?;
    cluster.bound("net-0").await?;
    assert_eq!(cluster.events("net", "QueueNotEnforced").await?.len(), 1);
    if crds.contains("hypernodes") {
        a_hyper_node_that_is_created_later_is_used(&cluster).await?;
    }

    cluster.create_class("nowhere", "nobody.example.com").await?;
    cluster.create_claim("unprovisioned", "nowhere").await?;
    cluster.set_group(Volcano, "claims", json!({"spec": {"minMember": 2}})).await?;
    let mut claiming = member_of(Volcano, "claims", "claiming", 1);
    claiming["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "unprovisioned"}}]);
    cluster.create(claiming).await?;
    cluster.create(member_of(Volcano, "claims", "sibling", 1)).await?;
    cluster.waits("sibling", "BindingVolumes").await?;
    cluster.events("claims", "BindingVolumes").await?;
    cluster.group_is(Volcano, "claims", "Inqueue").await.map(drop)
}

#[tokio::test]
async fn a_group_that_cannot_be_honoured_waits_and_names_the_field() -> Result<()> {
    what_cannot_be_honoured_is_named(&ullage_k8s::crds()?).await
}

#[tokio::test]
async fn a_gang_whose_member_cannot_be_bound_is_evicted_and_its_group_says_why() -> Result<()> {
    // Later releases of Volcano's CRD may have a status subresource, so this one is given one.
    let crds = ullage_k8s::crds()?.replace("subresources: {}", "subresources: {status: {}}");
    assert_ne!(crds, ullage_k8s::crds()?);
    let cluster = Cluster::with_racks(&crds).await?;
    cluster.deny_binds_of_denied().await?;
    let _services =
        [cluster.start("cache", &["--part-bound-deadline", "3s"])?, cluster.start("scheduler", &[])?];
    cluster.set_group(Volcano, "pair", json!({"spec": {"minMember": 2}})).await?;
    for name in ["denied", "sibling"] {
        cluster.create(member_of(Volcano, "pair", name, 8)).await?;
    }
    cluster.is_gone("sibling").await?;
    assert!(cluster.events("pair", "PartBound").await?[0].contains("not this one"));
    cluster.waits("denied", "MissingMembers").await?;
    let condition = &cluster.group_is(Volcano, "pair", "Inqueue").await?["conditions"][0];
    assert_eq!(condition["reason"], "PartBound");
    Ok(())
}

#[tokio::test]
async fn operators_work_on_our_own_crds() -> Result<()> {
    operators::each_starts_its_job(&ullage_k8s::crds()?).await
}
