//! A random cluster: nodes, storage and running pods.

use anyhow::{Context, Result};
use fastrand::Rng;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};

use super::pods::{self, chance, pick};
use crate::workload::GPU;

pub(super) const NODES: usize = 12;
pub(super) const NAMESPACES: [&str; 3] = ["default", "red", "blue"];
pub(super) const ZONE: &str = "topology.kubernetes.io/zone";
pub(super) const HOST: &str = "kubernetes.io/hostname";
pub(super) const ZONES: [&str; 3] = ["z0", "z1", "z2"];
/// In each namespace, `claim-0` and so on. Running pods use only those below [`BOUND_CLAIMS`].
pub(super) const CLAIMS: usize = 16;
pub(super) const BOUND_CLAIMS: usize = 7;
const RUNNING_PODS: usize = 36;
const STORAGE: &str = "storage.k8s.io/v1";
const DRIVERS: [&str; 2] = ["disks.example.com", "sized.example.com"];

fn api(client: &Client, api_version: &str, kind: &str, object: &Value) -> Api<DynamicObject> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

pub(crate) async fn create(client: &Client, api_version: &str, kind: &str, mut object: Value) -> Result<()> {
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
    let api = api(client, api_version, kind, &object);
    let created = api.create(&Default::default(), &serde_json::from_value(object.clone())?).await;
    let name = created.with_context(|| format!("cannot create {object}"))?.metadata.name.unwrap_or_default();
    if kind.starts_with("PersistentVolume") && !object["status"].is_null() {
        api.patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": object["status"]})))
            .await?;
    }
    if !object["metadata"]["finalizers"].is_null() {
        api.delete(&name, &Default::default()).await?;
    }
    Ok(())
}

pub(super) fn node_name(rng: &mut Rng) -> String {
    format!("n{}", rng.usize(..NODES))
}

pub(super) async fn create_cluster(client: &Client, rng: &mut Rng) -> Result<()> {
    let mut objects = Vec::new();
    for name in &NAMESPACES[1..] {
        objects.push(("v1", "Namespace", json!({"metadata": {"name": name, "labels": {"team": name}}})));
    }
    for index in 0..NODES {
        objects.push(("v1", "Node", node(index, rng)));
        let limit = |name| json!({"name": name, "nodeID": "id", "allocatable": chance(rng, 70).then(|| json!({"count": rng.u8(1..4)}))});
        let spec = json!({"drivers": DRIVERS.map(limit)});
        objects.push((STORAGE, "CSINode", json!({"metadata": {"name": format!("n{index}")}, "spec": spec})));
    }
    classes(rng, &mut objects);
    for index in 0..14 {
        let mut free = volume(&format!("free-{index}"), pick(rng, &["local", "local", "zonal"]), rng);
        free["status"] = json!({"phase": if chance(rng, 90) { "Available" } else { "Released" }});
        objects.push(("v1", "PersistentVolume", free));
    }
    for (namespace, index) in
        NAMESPACES.into_iter().flat_map(|name| (0..CLAIMS).map(move |index| (name, index)))
    {
        claim(namespace, index, rng, &mut objects);
    }
    objects.extend((0..RUNNING_PODS).map(|index| ("v1", "Pod", pods::running(index, rng))));
    for (api_version, kind, object) in objects {
        create(client, api_version, kind, object).await?;
    }
    Ok(())
}

/// The first is cordoned and the second allows only one pod, so that even one cluster has every rule in play.
fn node(index: usize, rng: &mut Rng) -> Value {
    let name = format!("n{index}");
    let mut labels = json!({HOST: name, "generation": rng.u8(1..6).to_string()});
    for (key, values) in [(ZONE, &ZONES[..]), ("disk", &["ssd", "hdd"])] {
        if chance(rng, 88) {
            labels[key] = pick(rng, values).into();
        }
    }
    let taint = |rng: &mut Rng| {
        let effect = pick(rng, &["NoSchedule", "NoExecute", "PreferNoSchedule"]);
        json!({"key": pick(rng, &["special", "spot"]), "value": pick(rng, &["", "yes"]), "effect": effect})
    };
    let taints = Vec::from_iter(chance(rng, 25).then(|| taint(rng)));
    let pods = if index == 1 { 1 } else { rng.u8(4..12) };
    let allocatable = json!({"cpu": rng.u8(4..17), "memory": format!("{}Gi", rng.u8(6..33)), "pods": pods, GPU: rng.u8(..5)});
    json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"unschedulable": index == 0, "taints": taints},
        "status": {"capacity": allocatable, "allocatable": allocatable},
    })
}

type Objects = Vec<(&'static str, &'static str, Value)>;

fn classes(rng: &mut Rng, objects: &mut Objects) {
    let classes = [
        ("local", "kubernetes.io/no-provisioner"),
        ("zonal", DRIVERS[0]),
        ("sized", DRIVERS[1]),
        ("at-once", DRIVERS[0]),
    ];
    for (name, provisioner) in classes {
        let mode = if name == "at-once" { "Immediate" } else { "WaitForFirstConsumer" };
        let mut class =
            json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": mode});
        if name == "zonal" {
            class["allowedTopologies"] =
                json!([{"matchLabelExpressions": [{"key": ZONE, "values": ZONES[rng.usize(1..3)..]}]}]);
        }
        objects.push((STORAGE, "StorageClass", class));
    }
    objects.push((
        STORAGE,
        "CSIDriver",
        json!({"metadata": {"name": DRIVERS[1]}, "spec": {"storageCapacity": true}}),
    ));
    for index in 0..6 {
        let nodes = if chance(rng, 30) {
            json!({ZONE: pick(rng, &ZONES), "disk": "ssd"})
        } else {
            json!({HOST: node_name(rng)})
        };
        let capacity = json!({
            "metadata": {"namespace": "default", "name": format!("space-{index}")},
            "storageClassName": "sized",
            "nodeTopology": {"matchLabels": nodes},
            "capacity": size(rng),
            "maximumVolumeSize": chance(rng, 30).then(|| size(rng)),
        });
        objects.push((STORAGE, "CSIStorageCapacity", capacity));
    }
}

fn size(rng: &mut Rng) -> String {
    format!("{}Gi", rng.u8(1..9))
}

fn volume(name: &str, class: &str, rng: &mut Rng) -> Value {
    let mut volume = json!({
        "metadata": {"name": name, "labels": {"tier": pick(rng, &["fast", "slow"])}},
        "spec": {
            "storageClassName": class,
            "capacity": {"storage": size(rng)},
            "accessModes": if chance(rng, 50) { &["ReadWriteOnce"][..] } else { &["ReadWriteOnce", "ReadWriteMany"] },
            "volumeMode": if chance(rng, 12) { "Block" } else { "Filesystem" },
            "csi": {"driver": DRIVERS[0], "volumeHandle": name},
        },
    });
    let near = |key: &str, value: String| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}});
    match rng.u8(..6) {
        0 | 1 => volume["spec"]["nodeAffinity"] = near(ZONE, pick(rng, &ZONES).into()),
        _ if class == "local" => volume["spec"]["nodeAffinity"] = near(HOST, node_name(rng)),
        2 => {
            volume["metadata"]["labels"][pick(rng, &[ZONE, "failure-domain.beta.kubernetes.io/zone"])] =
                "z0__z2".into()
        }
        _ => {}
    }
    volume
}

fn claim(namespace: &str, index: usize, rng: &mut Rng, objects: &mut Objects) {
    let name = format!("claim-{index}");
    let volume_name = format!("{namespace}-{index}");
    let class = if index < BOUND_CLAIMS {
        "zonal"
    } else {
        pick(rng, &["local", "local", "local", "zonal", "zonal", "sized", "sized", "at-once"])
    };
    let mode = if index < 2 {
        "ReadWriteOncePod"
    } else {
        pick(rng, &["ReadWriteOnce", "ReadWriteOnce", "ReadWriteMany"])
    };
    let mut claim = json!({
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"storageClassName": class, "accessModes": [mode], "resources": {"requests": {"storage": format!("{}Gi", rng.u8(1..6))}}},
    });
    if index < BOUND_CLAIMS {
        let mut bound = volume(&volume_name, class, rng);
        bound["spec"]["claimRef"] = json!({"namespace": namespace, "name": name});
        bound["status"] = json!({"phase": "Bound"});
        objects.push(("v1", "PersistentVolume", bound));
        claim["spec"]["volumeName"] = volume_name.as_str().into();
        claim["status"] = json!({"phase": "Bound"});
        claim["metadata"]["annotations"] = json!({"pv.kubernetes.io/bind-completed": "yes"});
        if index == BOUND_CLAIMS - 1 {
            let spec = json!({"attacher": DRIVERS[0], "nodeName": node_name(rng), "source": {"persistentVolumeName": volume_name}});
            objects.push((
                STORAGE,
                "VolumeAttachment",
                json!({"metadata": {"name": volume_name}, "spec": spec}),
            ));
        }
    } else if class == "local" && chance(rng, 30) {
        claim["spec"]["selector"] = json!({"matchLabels": {"tier": "fast"}});
    } else if class == "zonal" && chance(rng, 25) {
        claim["metadata"]["annotations"] = json!({"volume.kubernetes.io/selected-node": node_name(rng)});
    }
    objects.push(("v1", "PersistentVolumeClaim", claim));
}
