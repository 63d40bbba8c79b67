//! Dynamic Resource Allocation, with Kubernetes' own claim controller.
//!
//! The cases run together on one control plane, which is slow to start. Each has a node, a driver and a class of its own.

mod recipes;

use anyhow::{Context, Result, ensure};
use futures::{FutureExt, future::join_all};
use k8s_openapi::api::{core::v1::Node, scheduling::v1::PriorityClass};
use kube::{Api, api::Patch};
use serde_json::{Value, json};
use ullage_sandbox::SimulatedNode;

use crate::harness::{devices::*, *};

const NODES: [&str; 6] = ["writes", "gang", "conditions", "extended", "gpu-40gi", "gpu-80gi"];

#[tokio::test]
async fn devices_are_allocated_shared_and_freed() -> Result<()> {
    let cluster = &Cluster::for_devices(&["MutatingAdmissionPolicy"]).await?;
    let nodes = NODES.map(|name| SimulatedNode::new(name).label("rack", name).resource("cpu", "8"));
    let _kubelets = cluster.sandbox.simulate_nodes(nodes.into()).await?;
    let _services = cluster.start_scheduling_as("ullage")?;
    let cases = [
        ("writes", a_claim_is_protected_allocated_and_reserved(cluster).boxed_local()),
        ("gang", a_gang_gets_all_of_its_devices_or_none(cluster).boxed_local()),
        ("preemption", a_preemptor_gets_a_device_once_its_claim_is_cleared(cluster).boxed_local()),
        ("conditions", a_bind_waits_for_binding_conditions(cluster).boxed_local()),
        ("extended", an_extended_resource_is_served_by_a_claim(cluster).boxed_local()),
        ("recipes", recipes::work_as_written(cluster).boxed_local()),
    ];
    let outcomes = join_all(cases.map(async |(name, case)| case.await.context(name))).await;
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|it| format!("{it:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn driver_of(case: &str) -> String {
    format!("{case}.example.com")
}

impl Cluster {
    /// Gives the case's node these devices, and makes a class and a template for one of them, all of the case's name.
    async fn equip(&self, case: &str, devices: Value) -> Result<()> {
        self.set_spec("DeviceClass", case, all_of(&driver_of(case))).await?;
        self.create_claim_template(case, one_of(case)).await?;
        self.publish(&driver_of(case), case, devices).await
    }

    /// Binds a later pod, so that a write which should not be made has had its chance.
    async fn settle(&self, case: &str) -> Result<()> {
        let marker = format!("{case}-marker");
        self.create(pod(&marker, json!({}))).await?;
        self.bound(&marker).await.map(drop)
    }

    async fn is_unbound(&self, name: &str) -> Result<bool> {
        Ok(node_of(&self.pods().get(name).await?).is_none())
    }

    async fn is_unallocated(&self, claim: &str) -> Result<bool> {
        let status = self.resource_claim(claim).await?["status"].take();
        Ok(status["allocation"].is_null() && status["reservedFor"].is_null())
    }
}

async fn a_claim_is_protected_allocated_and_reserved(cluster: &Cluster) -> Result<()> {
    let driver = driver_of("writes");
    let opaque = |from: &str| json!({"driver": driver, "parameters": {"from": from}});
    let tainted = |name: &str| json!({"name": name, "taints": [{"key": name, "effect": "NoSchedule"}]});
    cluster.publish(&driver, "writes", json!([tainted("broken"), tainted("slow")])).await?;
    let mut class = all_of(&driver);
    class["config"] = json!([{"opaque": opaque("class")}]);
    cluster.set_spec("DeviceClass", "writes", class).await?;
    let tolerations = json!([{"key": "slow", "operator": "Exists", "effect": "NoSchedule"}]);
    let mut devices = one_of("writes");
    devices["requests"][0]["exactly"]["tolerations"] = tolerations.clone();
    devices["config"] = json!([{"requests": ["device"], "opaque": opaque("claim")}]);
    cluster.create_resource_claim("writes", devices).await?;

    let user = async |name: &str| -> Result<_> {
        cluster.create(with_claim(pod(name, json!({})), "writes")).await?;
        assert_eq!(cluster.bound(name).await?, "writes");
        Ok(json!({"resource": "pods", "name": name, "uid": cluster.pods().get(name).await?.metadata.uid}))
    };
    let first = user("first-user").await?;
    let claim = cluster.resource_claim("writes").await?;
    let allocation = &claim["status"]["allocation"];
    assert_eq!(claim["metadata"]["finalizers"], json!(["resource.kubernetes.io/delete-protection"]));
    assert_eq!(claim["status"]["reservedFor"], json!([first]));
    assert_eq!(
        allocation["devices"]["config"],
        json!([
            {"source": "FromClass", "requests": ["device"], "opaque": opaque("class")},
            {"source": "FromClaim", "requests": ["device"], "opaque": opaque("claim")},
        ])
    );
    let on_the_node =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["writes"]}]});
    assert_eq!(allocation["nodeSelector"], json!({"nodeSelectorTerms": [on_the_node]}));
    assert_eq!(
        results(&claim),
        [
            json!({"request": "device", "driver": driver, "pool": "writes", "device": "slow", "tolerations": tolerations})
        ]
    );

    let second = user("second-user").await?;
    let status = cluster.resource_claim("writes").await?["status"].take();
    let users = items(&status["reservedFor"]);
    assert!(users.len() == 2 && users.contains(&first) && users.contains(&second), "{users:?}");
    assert_eq!(&status["allocation"], allocation);

    cluster.remove("first-user").await?;
    cluster.remove("second-user").await?;
    until("the claim to be cleared", async || cluster.is_unallocated("writes").await).await
}

async fn a_gang_gets_all_of_its_devices_or_none(cluster: &Cluster) -> Result<()> {
    cluster.equip("gang", json!([{"name": "a"}, {"name": "b"}, {"name": "c"}])).await?;
    cluster.create(with_template(pod("in-the-way", json!({})), "gang")).await?;
    cluster.bound("in-the-way").await?;
    let members = ["trio-0", "trio-1", "trio-2"];
    for (index, name) in members.into_iter().enumerate() {
        cluster.create_resource_claim(name, one_of("gang")).await?;
        cluster.create(with_claim(member("trio", index, 3, json!({})), name)).await?;
    }
    for name in members {
        cluster.waits(name, "Unschedulable").await?;
    }
    cluster.settle("gang").await?;
    for name in members {
        assert!(cluster.is_unbound(name).await? && cluster.is_unallocated(name).await?, "{name}");
    }

    cluster.remove("in-the-way").await?;
    let mut devices = Vec::new();
    for name in members {
        devices.push(allocated(&cluster.bound_claim(name).await?, "device").concat());
    }
    devices.sort();
    assert_eq!(devices, ["a", "b", "c"]);
    Ok(())
}

async fn a_preemptor_gets_a_device_once_its_claim_is_cleared(cluster: &Cluster) -> Result<()> {
    // With no kubelet an evicted pod stays, and keeps its claim, until the test removes it. The controller manager
    // does not taint a node that has never had a condition.
    let node =
        json!({"metadata": {"name": "preemption"}, "status": {"allocatable": {"cpu": "8", "pods": "110"}}});
    Api::<Node>::all(cluster.sandbox.client())
        .create(&Default::default(), &serde_json::from_value(node)?)
        .await?;
    cluster.equip("preemption", json!([{"name": "only"}])).await?;
    let class = serde_json::from_value(json!({"metadata": {"name": "high"}, "value": 10}))?;
    Api::<PriorityClass>::all(cluster.sandbox.client()).create(&Default::default(), &class).await?;
    for name in ["low", "high"] {
        cluster.create_resource_claim(name, one_of("preemption")).await?;
    }
    let mut bystander = pod("bystander", json!({"cpu": "1"}));
    bystander["spec"]["nodeName"] = "preemption".into();
    cluster.create(bystander).await?;
    cluster.create(with_claim(pod("low", json!({})), "low")).await?;
    cluster.bound("low").await?;

    let mut high = with_claim(pod("high", json!({})), "high");
    high["spec"]["priorityClassName"] = "high".into();
    cluster.create(high).await?;
    let is_evicted = async |name| Ok(cluster.pods().get(name).await?.metadata.deletion_timestamp.is_some());
    until("low to be evicted", async || is_evicted("low").await).await?;
    cluster.settle("preemption").await?;
    assert!(cluster.is_unbound("high").await? && cluster.is_unallocated("high").await?);
    assert_eq!(allocated(&cluster.resource_claim("low").await?, "device"), ["only"]);

    cluster.remove("low").await?;
    assert_eq!(allocated(&cluster.bound_claim("high").await?, "device"), ["only"]);
    assert!(cluster.is_unallocated("low").await? && !is_evicted("bystander").await?);
    Ok(())
}

async fn a_bind_waits_for_binding_conditions(cluster: &Cluster) -> Result<()> {
    let driver = driver_of("conditions");
    let attachable = |name: &str| json!({"name": name, "bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]});
    let is_given = async |device: &str| {
        eventually(&format!("{device} to be allocated"), async || {
            Ok(Some(cluster.resource_claim("attached").await?)
                .filter(|it| allocated(it, "device") == [device]))
        })
        .await
    };
    let report = async |device: &str, condition: &str, status: &str| {
        let condition = json!({"type": condition, "status": status, "reason": "Test", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let device =
            json!({"driver": driver, "pool": "conditions", "device": device, "conditions": [condition]});
        let patch = Patch::Merge(json!({"status": {"devices": [device]}}));
        cluster.resource_claims("default").patch_status("attached", &Default::default(), &patch).await
    };
    cluster.equip("conditions", json!([attachable("faulty")])).await?;
    cluster.create_resource_claim("attached", one_of("conditions")).await?;
    cluster.create(with_claim(pod("attached", json!({})), "attached")).await?;
    let claim = is_given("faulty").await?;
    assert_eq!(results(&claim)[0]["bindingConditions"], json!(["Attached"]));
    assert_eq!(results(&claim)[0]["bindingFailureConditions"], json!(["Failed"]));
    assert!(claim["status"]["allocation"]["allocationTimestamp"].is_string(), "{claim}");

    // An allocation cannot be changed, so one that names another device shows that the first was cleared.
    cluster.publish(&driver, "conditions", json!([{"name": "plain"}, attachable("sound")])).await?;
    cluster.create(with_template(pod("unconditional", json!({})), "conditions")).await?;
    assert_eq!(allocated(&cluster.bound_claim("unconditional").await?, "device"), ["plain"]);
    report("faulty", "Failed", "True").await?;
    is_given("sound").await?;

    report("sound", "Attached", "False").await?;
    cluster.settle("conditions").await?;
    assert!(cluster.is_unbound("attached").await?);
    report("sound", "Attached", "True").await?;
    assert_eq!(allocated(&cluster.bound_claim("attached").await?, "device"), ["sound"]);
    Ok(())
}

async fn an_extended_resource_is_served_by_a_claim(cluster: &Cluster) -> Result<()> {
    const RESOURCE: &str = "example.com/accelerator";
    let mut class = all_of(&driver_of("extended"));
    class["extendedResourceName"] = RESOURCE.into();
    cluster.set_spec("DeviceClass", "extended", class).await?;
    cluster.publish(&driver_of("extended"), "extended", json!([{"name": "a"}, {"name": "b"}])).await?;

    cluster.create(pod("plain", json!({RESOURCE: 2}))).await?;
    let claim = cluster.bound_claim("plain").await?;
    let plain = cluster.whole_pod("plain").await?;
    let request = "container-0-request-0";
    assert_eq!(plain["spec"]["nodeName"], "extended");
    assert_eq!(
        plain["status"]["extendedResourceClaimStatus"]["requestMappings"],
        json!([{"containerName": "main", "resourceName": RESOURCE, "requestName": request}])
    );
    assert_eq!(allocated(&claim, "request"), [request; 2]);
    assert_eq!(claim["metadata"]["annotations"]["resource.kubernetes.io/extended-resource-claim"], "true");
    let owner = &claim["metadata"]["ownerReferences"][0];
    assert!(owner["uid"] == plain["metadata"]["uid"] && owner["controller"] == true, "{owner}");

    let mut next = pod("next", json!({RESOURCE: 1}));
    next["metadata"]["annotations"] = json!({"ullage.dev/simulated-run-time": "1s"});
    next["spec"]["restartPolicy"] = "Never".into();
    cluster.create(next).await?;
    cluster.waits("next", "Unschedulable").await?;
    cluster.remove("plain").await?;
    assert_eq!(cluster.bound("next").await?, "extended");

    // Kubernetes would keep the finished pod's device.
    cluster.create(pod("last", json!({RESOURCE: 2}))).await?;
    assert_eq!(allocated(&cluster.bound_claim("last").await?, "device"), ["a", "b"]);
    let next = cluster.whole_pod("next").await?;
    assert_eq!(next["status"]["phase"], "Succeeded");
    let name = text(&next["status"]["extendedResourceClaimStatus"]["resourceClaimName"]);
    let claims = Api::<kube::api::DynamicObject>::default_namespaced_with(
        cluster.sandbox.client(),
        &resource("ResourceClaim"),
    );
    cluster.remove("next").await?;
    until("the claim to go with its pod", async || Ok(claims.get_opt(name).await?.is_none())).await
}
