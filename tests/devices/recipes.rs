//! The recipes of docs/using/gpu-sharing.md, as they are in `examples/`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::PostParams};
use serde_json::{Value, json};

use crate::harness::{devices::*, *};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

pub(super) async fn work_as_written(cluster: &Cluster) -> Result<()> {
    cluster.set_spec("DeviceClass", NVIDIA, all_of(NVIDIA)).await?;
    cluster.publish(NVIDIA, "gpu-40gi", json!([shared_gpu("gpu-0", "40Gi")])).await?;
    cluster
        .kubectl(&format!("apply -f {EXAMPLES}/gpu-sharing.yaml -f {EXAMPLES}/kai-gpu-fraction.yaml"))
        .await?;
    replicas_share_a_gpu_until_it_is_full(cluster).await?;

    cluster.publish(NVIDIA, "gpu-80gi", json!([shared_gpu("gpu-0", "80Gi")])).await?;
    until("the policies to apply", async || {
        let admits =
            async |value| cluster.admit("default", &kai(json!({"gpu-fraction": value}))).await.is_ok();
        Ok(!admits("0.3").await && admits("0.5").await)
    })
    .await?;
    annotations_become_claims(cluster).await?;
    other_pods_are_left_alone(cluster).await?;
    what_has_no_template_is_refused(cluster).await?;
    a_fraction_is_of_the_gpu_that_the_pod_gets(cluster).await
}

async fn replicas_share_a_gpu_until_it_is_full(cluster: &Cluster) -> Result<()> {
    const REPLICAS: &str = "app=inference";
    cluster.bound_claims("default", REPLICAS, 4).await?;
    cluster.kubectl("scale deployment inference --replicas 6").await?;
    cluster.bound_claims("default", REPLICAS, 5).await?;
    cluster.pending("default", REPLICAS, 1, NVIDIA).await?;
    let claims = cluster.bound_claims("default", REPLICAS, 5).await?;
    for claim in &claims {
        assert_eq!((allocated(claim, "device"), consumed_memory(claim)), (vec!["gpu-0"], "8Gi"));
    }
    assert_eq!(BTreeSet::from_iter(claims.iter().flat_map(|claim| allocated(claim, "shareID"))).len(), 5);
    cluster.kubectl("delete deployment inference").await.map(drop)
}

/// A pod with these annotations, and the containers `main` and `second`.
fn kai(annotations: Value) -> Value {
    let mut pod = pod("kai", json!({}));
    pod["metadata"]["annotations"] = annotations;
    pod["spec"]["containers"] =
        json!([{"name": "main", "image": "none"}, {"name": "second", "image": "none"}]);
    pod
}

impl Cluster {
    /// The spec that the API server would store.
    async fn admit(&self, namespace: &str, pod: &Value) -> Result<Value> {
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let pods = Api::<Pod>::namespaced(self.sandbox.client(), namespace);
        Ok(json!(pods.create(&dry_run, &serde_json::from_value(pod.clone())?).await?.spec))
    }
}

/// Each container's name and claims.
fn users(spec: &Value) -> Value {
    items(&spec["containers"]).iter().map(|it| json!([it["name"], it["resources"]["claims"]])).collect()
}

async fn annotations_become_claims(cluster: &Cluster) -> Result<()> {
    let share = json!({"name": "gpu-share"});
    for (key, value, template) in [
        ("gpu-fraction", "0.5", "gpu-fraction-0.5"),
        ("gpu-fraction", ".5", "gpu-fraction-0.5"),
        ("gpu-fraction", "0.50", "gpu-fraction-0.5"),
        ("gpu-fraction", "0.25", "gpu-fraction-0.25"),
        ("gpu-memory", "4096", "gpu-memory-4096"),
        ("gpu-memory", "08192", "gpu-memory-8192"),
    ] {
        let spec = cluster.admit("default", &kai(json!({key: value}))).await.context(value)?;
        let claim = json!({"name": "gpu-share", "resourceClaimTemplateName": template});
        assert_eq!(spec["resourceClaims"], json!([claim]), "{value}");
        assert_eq!(users(&spec), json!([["main", [share]], ["second", null]]), "{value}");
    }

    let annotations = json!({"gpu-fraction": "0.5", "gpu-fraction-container-name": "second", "gpu-fraction-num-devices": "1"});
    let mut pod = with_claim(kai(annotations), "network");
    pod["spec"]["schedulerName"] = "kai-scheduler".into();
    pod["spec"]["containers"][1]["resources"] = json!({"limits": {"cpu": "1", "nvidia.com/gpu": "0"}});
    let spec = cluster.admit("default", &pod).await?;
    assert_eq!(users(&spec), json!([["main", [{"name": "devices"}]], ["second", [share]]]));
    assert_eq!(spec["containers"][1]["resources"]["limits"]["cpu"], "1");
    pod["spec"] = spec.clone();
    assert_eq!(cluster.admit("default", &pod).await?, spec, "a copy of the pod is not changed again");
    Ok(())
}

async fn other_pods_are_left_alone(cluster: &Cluster) -> Result<()> {
    let [mut whole, mut foreign] = [(); 2].map(|()| kai(json!({"gpu-fraction": "0.5"})));
    whole["spec"]["containers"][1]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
    foreign["spec"]["schedulerName"] = "another".into();
    for pod in [whole, foreign, kai(Value::Null), kai(json!({"team": "vision"}))] {
        assert_eq!(cluster.admit("default", &pod).await?["resourceClaims"], Value::Null, "{pod}");
    }
    Ok(())
}

async fn what_has_no_template_is_refused(cluster: &Cluster) -> Result<()> {
    let refusal = async |namespace, annotations: Value| {
        let outcome = cluster.admit(namespace, &kai(annotations.clone())).await;
        outcome.err().map(|error| error.to_string()).with_context(|| format!("{annotations} was admitted"))
    };
    for (annotations, words) in [
        (json!({"gpu-fraction": "0.3"}), r#"default has no ResourceClaimTemplate for gpu-fraction "0.3""#),
        (json!({"gpu-fraction": "half"}), r#"no ResourceClaimTemplate for gpu-fraction "half""#),
        (json!({"gpu-fraction": ""}), r#"no ResourceClaimTemplate for gpu-fraction """#),
        (json!({"gpu-memory": "4Gi"}), r#"no ResourceClaimTemplate for gpu-memory "4Gi""#),
        (json!({"gpu-memory": "2000"}), "create one named gpu-memory-NUMBER"),
        (json!({"gpu-fraction": "0.5", "gpu-memory": "4096"}), "not both"),
        (json!({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}), "must be 1"),
        (json!({"gpu-fraction": "0.5", "gpu-fraction-container-name": "third"}), "one of spec.containers"),
    ] {
        let message = refusal("default", annotations).await?;
        assert!(message.contains(words), "{message}");
    }

    let half = json!({"gpu-fraction": "0.5"});
    let message = refusal("kube-public", half.clone()).await?;
    assert!(message.contains("kube-public has no ResourceClaimTemplate"), "{message}");
    let applied =
        cluster.kubectl(&format!("apply -n kube-public -l gpu-share -f {EXAMPLES}/gpu-sharing.yaml")).await?;
    assert!(applied.lines().all(|line| line.starts_with("resourceclaimtemplate")), "{applied}");
    until("the templates to count", async || {
        Ok(cluster.admit("kube-public", &kai(half.clone())).await.is_ok())
    })
    .await
}

async fn a_fraction_is_of_the_gpu_that_the_pod_gets(cluster: &Cluster) -> Result<()> {
    let cases = [
        ("gpu-fraction", "0.5", "gpu-40gi", "20Gi"),
        ("gpu-fraction", "0.25", "gpu-40gi", "10Gi"),
        ("gpu-fraction", ".5", "gpu-80gi", "40Gi"),
        ("gpu-fraction", "0.250", "gpu-80gi", "20Gi"),
        ("gpu-memory", "4096", "gpu-80gi", "4Gi"),
    ];
    for (index, (key, value, node, _)) in cases.into_iter().enumerate() {
        let mut pod = kai(json!({key: value}));
        pod["metadata"]["name"] = format!("kai-{index}").into();
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        cluster.create(pod).await?;
    }
    for (index, (_, value, node, memory)) in cases.into_iter().enumerate() {
        let claim = cluster.bound_claim(&format!("kai-{index}")).await?;
        assert_eq!((allocated(&claim, "pool"), consumed_memory(&claim)), (vec![node], memory), "{value}");
    }
    Ok(())
}
