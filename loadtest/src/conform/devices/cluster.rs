//! A random cluster of devices, some of which are allocated.

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    claims::{self, Case},
    inventory::Inventory,
    reference::{self, Pick},
    selectors::{CLASSES, EXTENDED},
    slices,
};
use crate::{
    conform::{
        objects::{NODES, ZONE, ZONES},
        pods::{chance, pick},
    },
    devices::{API, FINALIZER},
    json::{items, text},
    test_cluster::{self, TestCluster},
};

pub(super) const NAMESPACE: &str = "devices";
/// Those that do not fit are dropped.
const CLAIMS_TRIED_PER_NODE: usize = 4;
const EXTENDED_CLAIM: &str = "resource.kubernetes.io/extended-resource-claim";

#[derive(Default)]
pub(super) struct Cluster {
    pub(super) nodes: Vec<Value>,
    pub(super) slices: Vec<Value>,
    pub(super) allocated: Vec<Allocated>,
    /// Bound pods that use a device plugin's resource.
    pub(super) plugin_pods: Vec<Value>,
}

pub(super) struct Allocated {
    pub(super) claim: Value,
    /// The bound pod that has reserved it.
    holder: Option<Value>,
}

impl Allocated {
    /// kube-scheduler deallocates a claim that ties a pod down and that nobody has reserved, which would change the
    /// cluster.
    pub(super) fn is_shareable(&self) -> bool {
        self.holder.is_some() && self.claim["metadata"]["annotations"].is_null()
    }
}

fn bound(mut pod: Value, name: &str, node: usize) -> Value {
    pod["metadata"]["name"] = name.into();
    pod["spec"]["nodeName"] = format!("n{node}").into();
    pod
}

impl Cluster {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let mut cluster = Self { slices: slices::fabric(rng), ..Self::default() };
        let (resource, _) = EXTENDED[0];
        for index in 0..NODES {
            let name = format!("n{index}");
            let labels = chance(rng, 90).then(|| json!({ZONE: pick(rng, &ZONES)}));
            let mut allocatable = json!({"cpu": 16, "memory": "64Gi", "pods": 110});
            // Never zero: kube-scheduler 1.34.3 would not turn to the slices, as later releases do.
            if chance(rng, 25) {
                allocatable[resource] = rng.u8(1..4).into();
                let pod = Case::new(vec![json!({resource: 1})], Vec::new(), None).pod;
                cluster
                    .plugin_pods
                    .extend(chance(rng, 50).then(|| bound(pod, &format!("plugin-{index}"), index)));
            }
            cluster.slices.extend(slices::local(&name, rng));
            let status = json!({"capacity": allocatable, "allocatable": allocatable});
            cluster.nodes.push(json!({"metadata": {"name": name, "labels": labels}, "status": status}));
        }
        for number in 0..NODES * CLAIMS_TRIED_PER_NODE {
            cluster.try_to_allocate(&format!("held-{number}"), number % NODES, rng);
        }
        cluster
    }

    fn try_to_allocate(&mut self, name: &str, node: usize, rng: &mut Rng) {
        let (resource, class) = EXTENDED[0];
        let is_extended = self.nodes[node]["status"]["allocatable"][resource].is_null() && chance(rng, 10);
        let mut claim = if is_extended {
            let request = json!({"name": "container-0-request-0", "exactly": {"deviceClassName": class}});
            claims::claim_of(name, vec![request])
        } else {
            claims::claim(name, true, rng)
        };
        let mut case = Case::new(vec![json!({})], vec![claim.clone()], None);
        let inventory = Inventory::new(self);
        let Some(picks) = reference::allocate(&inventory, &case, node, None).picks else { return };
        // Every node tries the fabric, which would leave none of it free.
        if picks.iter().any(|pick| pick.device.reach["nodeName"].is_null()) && chance(rng, 70) {
            return;
        }
        claim["status"]["allocation"] = allocation(&picks, node, rng);
        claim["metadata"]["finalizers"] = json!([FINALIZER]);
        if is_extended {
            claim["metadata"]["annotations"] = json!({EXTENDED_CLAIM: "true"});
            case = Case::new(vec![json!({resource: 1})], Vec::new(), None);
            let mapping =
                json!({"containerName": "c0", "resourceName": resource, "requestName": picks[0].request});
            case.pod["status"]["extendedResourceClaimStatus"] =
                json!({"resourceClaimName": name, "requestMappings": [mapping]});
        }
        let holder = (is_extended || chance(rng, 75)).then(|| bound(case.pod, name, node));
        self.allocated.push(Allocated { claim, holder });
    }

    /// Creates the cluster's objects, and the claims that are `waiting`.
    pub(super) async fn create(
        &self,
        test_cluster: &TestCluster,
        waiting: impl Iterator<Item = &Value>,
    ) -> Result<()> {
        let post = async |url: &str, object: &Value| {
            let created = test_cluster.send("POST", url, object).await;
            let created: Value =
                serde_json::from_str(&created.with_context(|| format!("cannot create {object}"))?)?;
            if !object["status"].is_null() {
                let url = format!("{url}/{}/status", text(&object["metadata"]["name"]));
                let set = test_cluster.merge_patch(&url, &json!({"status": object["status"]})).await;
                set.with_context(|| format!("cannot set the status of {object}"))?;
            }
            anyhow::Ok(created["metadata"]["uid"].clone())
        };
        let labels = json!({"resource.kubernetes.io/admin-access": "true"});
        post("/api/v1/namespaces", &json!({"metadata": {"name": NAMESPACE, "labels": labels}})).await?;
        let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods");
        let claims = format!("{API}/namespaces/{NAMESPACE}/resourceclaims");
        for (url, objects) in [
            (test_cluster::NODES, &self.nodes),
            (&format!("{API}/deviceclasses"), &CLASSES.iter().map(|class| class.object()).collect()),
            (&format!("{API}/resourceslices"), &self.slices),
            (&pods, &self.plugin_pods),
            (&claims, &waiting.cloned().collect()),
        ] {
            for object in objects {
                post(url, object).await?;
            }
        }
        for Allocated { claim, holder } in &self.allocated {
            let mut claim = claim.clone();
            if let Some(pod) = holder {
                let (name, uid) = (&pod["metadata"]["name"], post(&pods, pod).await?);
                claim["status"]["reservedFor"] = json!([{"resource": "pods", "name": name, "uid": uid}]);
                if claim["metadata"]["annotations"][EXTENDED_CLAIM] == "true" {
                    claim["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": true}]);
                }
            }
            post(&claims, &claim).await?;
        }
        Ok(())
    }
}

fn allocation(picks: &[Pick], node: usize, rng: &mut Rng) -> Value {
    let result = |pick: &Pick| {
        let [driver, pool, device] = pick.device.id;
        let mut result = json!({"request": pick.request, "driver": driver, "pool": pool, "device": device});
        if pick.is_admin {
            result["adminAccess"] = true.into();
        }
        if pick.device.is_shared {
            result["shareID"] = format!("00000000-0000-4000-8000-{:012x}", rng.u64(..1 << 48)).into();
            result["consumedCapacity"] =
                pick.consumed.iter().map(|(name, it)| (*name, it.to_string())).collect();
        }
        result
    };
    let mut allocation = json!({"devices": {"results": Value::from_iter(picks.iter().map(result))}});
    let terms = picks.iter().map(|pick| &pick.device.reach["nodeSelector"]["nodeSelectorTerms"][0]);
    let requirements = Vec::from_iter(terms.flat_map(|term| items(&term["matchExpressions"])));
    if picks.iter().any(|pick| pick.device.reach["nodeName"].is_string()) {
        let name = json!({"key": "metadata.name", "operator": "In", "values": [format!("n{node}")]});
        allocation["nodeSelector"] = json!({"nodeSelectorTerms": [{"matchFields": [name]}]});
    } else if !requirements.is_empty() {
        allocation["nodeSelector"] = json!({"nodeSelectorTerms": [{"matchExpressions": requirements}]});
    }
    allocation
}
