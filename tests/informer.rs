//! The informer's API, against a real API server and a machine made of files.

mod faults;
mod kubelet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::{Code, Streaming, transport::Channel};
use ullage_k8s::{Kind as _, slo};
use ullage_proto::informer::{
    informer_service_client::InformerServiceClient, watch_response::Value as Watched, *,
};
use ullage_sandbox::Process;

use crate::harness::*;

type Client = InformerServiceClient<Channel>;

async fn start(cluster: &Cluster, host: &HostTree, flags: &[&str]) -> Result<(Process, Client)> {
    let informer = cluster.start("informer", &[&["--host-root", host.root()], flags].concat())?;
    Ok((informer, Client::new(cluster.channel("informer").await?)))
}

async fn subscribe(client: &mut Client, name: &str, kinds: &[Kind]) -> Result<Streaming<WatchResponse>> {
    let kinds = kinds.iter().map(|&kind| kind.into()).collect();
    Ok(client
        .watch(WatchRequest { name: name.into(), description: "a test".into(), kinds })
        .await?
        .into_inner())
}

async fn next<T>(stream: &mut Streaming<T>) -> Result<T> {
    timeout(PATIENCE, stream.message()).await.context("nothing was sent")??.context("the stream ended")
}

/// The first message of which `pick` makes something.
async fn first<T, U>(stream: &mut Streaming<T>, mut pick: impl FnMut(T) -> Option<U>) -> Result<U> {
    eventually("a fitting message", async || Ok(pick(next(stream).await?))).await
}

/// Waits for a source to be as `is_right` wants it.
async fn source(client: &mut Client, name: &str, is_right: impl Fn(&Source) -> bool) -> Result<Source> {
    eventually(&format!("the source {name}"), async || {
        let sources = client.has_synced(HasSyncedRequest {}).await?.into_inner().sources;
        Ok(sources.into_iter().find(|source| source.name == name && is_right(source)))
    })
    .await
}

fn pod_on(node: &str, name: &str) -> Value {
    let mut pod = pod(name, json!({}));
    pod["spec"]["nodeName"] = node.into();
    pod
}

impl Cluster {
    fn nodes(&self) -> Api<core::Node> {
        Api::all(self.sandbox.client())
    }

    async fn set_pod_status(&self, name: &str, status: Value) -> Result<()> {
        self.pods()
            .patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status})))
            .await?;
        Ok(())
    }

    async fn set_node_status(&self, status: Value) -> Result<()> {
        self.nodes()
            .patch_status(NODE, &PatchParams::default(), &Patch::Merge(json!({"status": status})))
            .await?;
        Ok(())
    }

    async fn annotate_node(&self, value: &str) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {"note": value}}}));
        self.nodes().patch(NODE, &PatchParams::default(), &patch).await?;
        Ok(())
    }

    async fn apply_node_slo(&self, spec: Value) -> Result<()> {
        let slo = json!({"apiVersion": "slo.koordinator.sh/v1alpha1", "kind": "NodeSLO", "metadata": {"name": NODE}, "spec": spec});
        self.kubectl_apply(&slo.to_string()).await
    }
}

#[tokio::test]
async fn a_subscriber_gets_each_kind_at_once_and_then_only_its_changes() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    host.add_cgroup("kubepods", 0)?;
    let (_informer, mut client) = start(&cluster, &host, &[]).await?;
    cluster.ready("informer").await?;
    assert!(client.has_synced(HasSyncedRequest {}).await?.into_inner().synced, "a node without pods syncs");
    let kinds = [Kind::NodeSloSpec, Kind::AllPods, Kind::NodeTopology, Kind::NodeMetadata];
    let mut all = subscribe(&mut client, "all", &kinds).await?;
    let mut replayed = Vec::new();
    for _ in kinds {
        replayed.push(next(&mut all).await?.kind());
    }
    replayed.sort();
    assert_eq!(replayed, kinds);
    let listed = client.list_subscribers(ListSubscribersRequest {}).await?.into_inner().subscribers;
    assert_eq!(
        (listed[0].name.as_str(), listed[0].description.as_str(), listed[0].sent),
        ("all", "a test", 4)
    );

    // Had any of the first three fired, it would come before the fourth.
    cluster.set_node_status(json!({"capacity": {"cpu": "7"}})).await?;
    cluster.create(pod_on("another-node", "far")).await?;
    cluster.create(pod("unbound", json!({}))).await?;
    cluster.create(pod_on(NODE, "near")).await?;
    let response = next(&mut all).await?;
    assert_eq!(response.kind(), Kind::AllPods);
    let [meta] = &response.target.unwrap().pods[..] else { panic!("one pod is local") };
    assert_eq!(
        (meta.key.as_str(), meta.phase.as_str(), meta.running_or_pending),
        ("default/near", "Pending", true)
    );
    assert_eq!((meta.qos_level(), meta.cgroup_dir.as_str()), (QosLevel::SharedCores, ""));

    let dir = format!("kubepods/besteffort/pod{}", meta.uid);
    host.add_cgroup(&format!("{dir}/abc"), 0)?;
    host.add_cgroup(&dir, 4096)?;
    let container = json!({"name": "main", "containerID": "containerd://abc", "image": "", "imageID": "", "ready": true, "restartCount": 0});
    cluster.set_pod_status("near", json!({"phase": "Running", "containerStatuses": [container]})).await?;
    let meta =
        first(&mut all, |response| response.target?.pods.pop().filter(|pod| pod.phase == "Running")).await?;
    assert_eq!((&meta.cgroup_dir, &meta.containers[0].cgroup_dir), (&dir, &format!("{dir}/abc")));
    let mut usage = client.watch_usage(WatchUsageRequest {}).await?.into_inner();
    let used = first(&mut usage, |mut sample| sample.pods.pop()?.used).await?;
    assert_eq!(used, Amounts { millicpu: 0, memory_bytes: 4096 });

    let uid = meta.uid.clone();
    cluster.annotate_node("x").await?;
    let response = next(&mut all).await?;
    assert!(matches!(response.value, Some(Watched::Node(node)) if node.annotations["note"] == "x"));
    assert_eq!(response.target.unwrap().pods, [meta]);
    host.write("sys/devices/system/cpu/online", "0-5\n")?;
    assert!(
        matches!(next(&mut all).await?.value, Some(Watched::Topology(topology)) if topology.cpus.len() == 6)
    );

    cluster.remove("near").await?;
    let response = next(&mut all).await?;
    assert_eq!(response.pod_changes, Some(PodChanges { removed: vec![uid], ..Default::default() }));
    assert!(
        response.revision > 0 && response.sources.iter().any(|source| source.name == "pods" && source.synced)
    );
    assert_eq!(response.target.unwrap().pods, []);
    cluster.nodes().delete(NODE, &Default::default()).await?;
    let response = next(&mut all).await?;
    assert_eq!((response.kind(), response.value), (Kind::NodeMetadata, None));
    assert_eq!(client.get_node(GetNodeRequest {}).await.unwrap_err().code(), Code::NotFound);

    drop(all);
    until("the subscriber to be gone", async || {
        Ok(client.list_subscribers(ListSubscribersRequest {}).await?.into_inner().subscribers.is_empty())
    })
    .await
}

#[tokio::test]
async fn a_node_slo_is_served_as_written_and_merged_until_it_is_deleted() -> Result<()> {
    node_slo_comes_and_goes(&ullage_k8s::crds()?).await
}

pub(crate) async fn node_slo_comes_and_goes(crd: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    let host = HostTree::new()?;
    host.add_cgroup("host-latency-sensitive/proxy", 8192)?;
    let (_informer, mut client) = start(&cluster, &host, &[]).await?;
    let mut changes = subscribe(&mut client, "slo", &[Kind::NodeSloSpec]).await?;
    let mut next_slo = async || match next(&mut changes).await? {
        WatchResponse { value: Some(Watched::NodeSlo(slo)), target: Some(target), .. } => Ok((slo, target)),
        other => anyhow::bail!("{other:?}"),
    };
    let thresholds = |spec: &Option<NodeSloSpec>| {
        let thresholds = spec.clone().unwrap().thresholds.unwrap_or_default();
        (
            thresholds.enable,
            thresholds.cpu_suppress_threshold_percent,
            thresholds.memory_evict_threshold_percent,
        )
    };
    let (defaults, _) = next_slo().await?;
    assert_eq!((defaults.exists, thresholds(&defaults.written)), (false, (None, None, None)));
    assert_eq!(thresholds(&defaults.merged), (Some(false), Some(65), Some(70)));

    cluster.sandbox.install_crds(crd).await?;
    let escape = json!({"name": "escape", "cgroupPath": {"base": "CgroupRoot", "parentDir": "../../..", "relativePath": "proc"}});
    let mut spec = json!({
        "resourceUsedThresholdWithBE": {"enable": true, "cpuSuppressThresholdPercent": 0},
        "cpuBurstStrategy": {"policy": "auto"},
        "hostApplications": [{"name": "proxy", "qos": "LS"}, escape],
    });
    cluster.apply_node_slo(spec.clone()).await?;
    let (slo, target) = next_slo().await?;
    assert_eq!(serde_json::from_str::<Value>(&slo.written.as_ref().unwrap().json)?, spec);
    assert_eq!(thresholds(&slo.written), (Some(true), Some(0), None));
    assert_eq!(thresholds(&slo.merged), (Some(true), Some(0), Some(70)));
    let [proxy, escape] = &target.host_applications[..] else { panic!("{target:?}") };
    assert_eq!((proxy.cgroup_dir.as_str(), escape.cgroup_dir.as_str()), ("host-latency-sensitive/proxy", ""));
    assert!(escape.error.contains("may not contain \"..\""), "{escape:?}");
    let mut usage = client.watch_usage(WatchUsageRequest {}).await?.into_inner();
    assert_eq!(first(&mut usage, |sample| sample.host_applications.first()?.used).await?.memory_bytes, 8192);

    spec["hostApplications"] = vec![json!({"name": "many"}); 257].into();
    cluster.apply_node_slo(spec).await?;
    source(&mut client, "node_slo", |source| source.error.contains("more than 256")).await?;
    assert_eq!(client.get_node_slo(GetNodeSloRequest {}).await?.into_inner().node_slo, Some(slo));
    let listen = cluster.addr("late");
    let _late = cluster
        .run("late", &["informer", "--node-name", NODE, "--listen", &listen, "--host-root", host.root()])?;
    let refusal =
        Client::new(cluster.channel("late").await?).get_node_slo(GetNodeSloRequest {}).await.unwrap_err();
    assert!(
        refusal.message().contains("more than 256"),
        "with no good spec there is none to serve: {refusal}"
    );

    cluster
        .apply_node_slo(json!({"resourceUsedThresholdWithBE": {"memoryEvictThresholdPercent": 75}}))
        .await?;
    assert_eq!(thresholds(&next_slo().await?.0.merged), (Some(false), Some(65), Some(75)));
    let slos = Api::<DynamicObject>::all_with(cluster.sandbox.client(), &slo::Observed::resource());
    slos.delete(NODE, &Default::default()).await?;
    assert_eq!(next_slo().await?.0, defaults);
    Ok(())
}

#[tokio::test]
async fn volumes_are_known_for_the_claims_of_local_pods_alone() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let claims = Api::<core::PersistentVolumeClaim>::default_namespaced(cluster.sandbox.client());
    for (node, name, volume) in [(NODE, "near", "pv-1"), (NODE, "late", ""), ("another-node", "far", "pv-2")]
    {
        let spec = json!({"volumeName": volume, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
        claims
            .create(
                &Default::default(),
                &serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?,
            )
            .await?;
        let mut pod = pod_on(node, name);
        pod["spec"]["volumes"] = json!([{"name": "v", "persistentVolumeClaim": {"claimName": name}}]);
        cluster.create(pod).await?;
    }
    let (_informer, mut client) = start(&cluster, &host, &[]).await?;
    let mut volume = async |claim: &str| {
        let request = GetVolumeNameRequest { namespace: "default".into(), claim: claim.into() };
        anyhow::Ok(client.get_volume_name(request).await?.into_inner().volume_name)
    };
    assert_eq!([volume("near").await?, volume("late").await?, volume("far").await?], ["pv-1", "", ""]);

    let patch =
        async |patch: Value| claims.patch("late", &PatchParams::default(), &Patch::Merge(patch)).await;
    patch(json!({"spec": {"volumeName": "pv-3"}, "metadata": {"finalizers": null}})).await?;
    until("the claim to be bound", async || Ok(volume("late").await? == "pv-3")).await?;
    claims.delete("late", &Default::default()).await?;
    until("the deleted claim to be dropped", async || Ok(volume("late").await?.is_empty())).await?;
    cluster.remove("near").await?;
    until("the unused claim to be dropped", async || Ok(volume("near").await?.is_empty())).await?;

    let mut greedy = pod_on(NODE, "greedy");
    let mount = |n| json!({"name": format!("v{n}"), "persistentVolumeClaim": {"claimName": format!("c{n}")}});
    greedy["spec"]["volumes"] = (0..513).map(mount).collect();
    cluster.create(greedy).await?;
    source(&mut client, "claims", |claims| claims.error.contains("more than 512 claims")).await.map(drop)
}
