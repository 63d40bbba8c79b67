//! Claims that wait for their first pod, with Kubernetes' own volume controller.

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use ullage_k8s::storage::SELECTED_NODE;
use ullage_sandbox::{Options, Sandbox};

use crate::harness::*;

fn claim_spec(class: &str) -> Value {
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}})
}

impl Cluster {
    fn claims(&self) -> Api<PersistentVolumeClaim> {
        Api::default_namespaced(self.sandbox.client())
    }

    pub(crate) async fn create_class(&self, name: &str, provisioner: &str) -> Result<()> {
        let class = json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
        Api::<StorageClass>::all(self.sandbox.client())
            .create(&Default::default(), &serde_json::from_value(class)?)
            .await?;
        Ok(())
    }

    pub(crate) async fn create_claim(&self, name: &str, class: &str) -> Result<()> {
        let claim = json!({"metadata": {"name": name}, "spec": claim_spec(class)});
        self.claims().create(&Default::default(), &serde_json::from_value(claim)?).await?;
        Ok(())
    }

    async fn create_volume(
        &self,
        name: &str,
        class: &str,
        size: &str,
        node: &str,
        claim: Value,
    ) -> Result<()> {
        let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let spec = json!({
            "storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}, "claimRef": claim,
            "local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        });
        let volume = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        Api::<PersistentVolume>::all(self.sandbox.client()).create(&Default::default(), &volume).await?;
        Ok(())
    }

    /// Plays a provisioner, and returns the node that the claim was sent to.
    async fn provision(&self, name: &str) -> Result<String> {
        let selected = async || {
            Ok(self.claims().get_opt(name).await?.filter(|it| it.annotations().contains_key(SELECTED_NODE)))
        };
        let claim = eventually(&format!("a node for {name}"), selected).await?;
        let node = &claim.annotations()[SELECTED_NODE];
        let reference = json!({"namespace": "default", "name": name, "uid": claim.uid()});
        self.create_volume(&format!("made-{name}"), "made", "2Gi", node, reference).await?;
        Ok(node.clone())
    }
}

fn claiming(mut pod: Value, claim: &str) -> Value {
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]);
    pod
}

#[tokio::test]
async fn volumes_are_matched_or_made_before_any_member_is_bound() -> Result<()> {
    let sandbox = Sandbox::start(Options { controller_manager: true, kube_scheduler: false }).await?;
    let cluster = Cluster { sandbox, env: Vec::new() };
    let _kubelets = cluster.sandbox.simulate_nodes(racks()).await?;
    let _services = cluster.start_scheduling()?;
    cluster.create_class("local", "kubernetes.io/no-provisioner").await?;
    cluster.create_class("made", "disks.example.com").await?;

    cluster.create(claiming(pod("lone", json!({})), "lone")).await?;
    assert!(cluster.waits("lone", "VolumeNotReady").await?.ends_with("default/lone does not exist"));
    cluster.create_claim("lone", "local").await?;
    assert_eq!(
        cluster.waits("lone", "Unschedulable").await?,
        "0/5 nodes fit: 5 no volume to bind or provision"
    );
    cluster.create_volume("tiny", "local", "1Gi", "a1", Value::Null).await?;
    cluster.create_volume("right", "local", "2Gi", "b2", Value::Null).await?;
    assert_eq!(cluster.bound("lone").await?, "b2");
    assert_eq!(cluster.claims().get("lone").await?.spec.unwrap().volume_name.as_deref(), Some("right"));
    cluster.create(claiming(pod("sharer", json!({})), "lone")).await?;
    assert_eq!(cluster.bound("sharer").await?, "b2");

    cluster.create_claim("first", "made").await?;
    cluster.create(claiming(member("pair", 0, 2, json!({"cpu": "8"})), "first")).await?;
    let mut second = member("pair", 1, 2, json!({"cpu": "8"}));
    second["spec"]["volumes"] =
        json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec("made")}}}]);
    cluster.create(second).await?;
    let first = cluster.provision("first").await?;
    let is_bound =
        |claim: PersistentVolumeClaim| claim.status.is_some_and(|it| it.phase.as_deref() == Some("Bound"));
    until("the first claim to be bound", async || Ok(is_bound(cluster.claims().get("first").await?))).await?;
    cluster.waits("pair-0", "BindingVolumes").await?;
    let second = cluster.provision("pair-1-scratch").await?;
    assert_eq!([cluster.bound("pair-0").await?, cluster.bound("pair-1").await?], [first, second]);
    Ok(())
}
