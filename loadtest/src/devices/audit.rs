//! Checks the claims that a run left behind, from the API server's objects and with no scheduler's code.
//!
//! It knows this workload: each pod has one claim of its own name, for one GPU of 80Gi, and only GPUs run out.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{API, CLAIMS, FINALIZER};
use crate::{
    Audit, Error, Finding, SchedulerUnderTest,
    audit::list,
    json::{items, text},
    test_cluster::{NODES, TestCluster},
};

pub(super) struct Objects {
    nodes: Vec<Node>,
    pods: Vec<Pod>,
    slices: Vec<Value>,
    claims: Vec<Value>,
}

struct Device<'a> {
    node: &'a str,
    is_match: bool,
}

/// The devices that a claim has, each as `driver/pool/device`.
fn allocated(claim: &Value) -> impl Iterator<Item = String> {
    let results = items(&claim["status"]["allocation"]["devices"]["results"]);
    results.iter().map(|result| ["driver", "pool", "device"].map(|key| text(&result[key])).join("/"))
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

impl Objects {
    pub(super) async fn read(test_cluster: &TestCluster) -> Result<Self, Error> {
        let client = &test_cluster.client;
        Ok(Self {
            nodes: list(client, NODES, "").await?,
            pods: list(client, &test_cluster.pods_url(), "").await?,
            slices: list(client, &format!("{API}/resourceslices"), "").await?,
            claims: list(client, CLAIMS, "").await?,
        })
    }

    /// `created` is how many pods there should be, and how many claims.
    pub(super) fn audit(&self, created: usize) -> Result<Audit, Error> {
        let mut audit = Audit::of(&self.nodes, &self.pods)?;
        let findings = &mut audit.findings;
        // That audit knows nothing of devices, so to it every waiting pod would fit.
        findings.retain(|finding| !matches!(finding, Finding::WouldFit { .. }));
        for (objects, found) in [("pods", self.pods.len()), ("claims", self.claims.len())] {
            findings.extend((found != created).then_some(Finding::Miscounted { objects, created, found }));
        }

        let devices = self.devices();
        let claims = BTreeMap::from_iter(self.claims.iter().map(|it| (text(&it["metadata"]["name"]), it)));
        let bound =
            BTreeSet::from_iter(self.pods.iter().filter(|pod| node_of(pod).is_some()).map(Pod::name_any));
        let mut holders = BTreeMap::new();
        for (&name, claim) in &claims {
            if !claim["status"]["allocation"].is_null() && !bound.contains(name) {
                findings.push(Finding::ClaimLeaked { claim: name.into() });
            }
            for device in allocated(claim) {
                if let Some(first) = holders.insert(device.clone(), name) {
                    findings.push(Finding::DeviceGivenTwice {
                        device,
                        first: first.into(),
                        second: name.into(),
                    });
                }
            }
        }

        let free = devices.iter().find(|(name, device)| device.is_match && !holders.contains_key(*name));
        for object in &self.pods {
            let pod = object.name_any();
            findings.extend(match node_of(object) {
                None => free.map(|(_, device)| Finding::WouldFit { pod, node: device.node.into() }),
                Some(node) => {
                    let claim = claims.get(pod.as_str()).copied().unwrap_or(&Value::Null);
                    let fault = fault(object, node, claim, &devices);
                    fault.map(|fault| Finding::ClaimUnusable { pod, node: node.into(), fault })
                }
            });
        }
        Ok(Audit { gpus: devices.len() as u64, gpus_allocated: holders.len() as u64, ..audit })
    }

    fn devices(&self) -> BTreeMap<String, Device<'_>> {
        let mut devices = BTreeMap::new();
        for spec in self.slices.iter().map(|slice| &slice["spec"]) {
            for device in items(&spec["devices"]) {
                let name = [&spec["driver"], &spec["pool"]["name"], &device["name"]].map(text).join("/");
                let is_match = device["attributes"]["architecture"]["string"] == "Ampere"
                    && device["capacity"]["memory"]["value"] == "80Gi";
                devices.insert(name, Device { node: text(&spec["nodeName"]), is_match });
            }
        }
        devices
    }
}

/// kube-scheduler 1.34.3 sometimes gives a device twice in a burst, which would leave it no score to compare with. This
/// takes those findings out of its audit, and of no other scheduler's, and returns how many there were.
pub(super) fn excuse_known_race(scheduler: &SchedulerUnderTest, audit: &mut Audit) -> usize {
    let is_kube_scheduler = matches!(scheduler, SchedulerUnderTest::KubeScheduler(_));
    let is_excused = |it: &mut Finding| is_kube_scheduler && matches!(it, Finding::DeviceGivenTwice { .. });
    audit.findings.extract_if(.., is_excused).count()
}

/// The first thing that is wrong with a bound pod's claim.
fn fault(pod: &Pod, node: &str, claim: &Value, devices: &BTreeMap<String, Device>) -> Option<String> {
    let (status, names) = (&claim["status"], Vec::from_iter(allocated(claim)));
    let [name] = &names[..] else {
        return Some(format!("is allocated {} devices, and not one", names.len()));
    };
    let Some(device) = devices.get(name) else { return Some(format!("has {name}, which is in no slice")) };
    let result = &status["allocation"]["devices"]["results"][0];
    let user = json!({"resource": "pods", "name": pod.name_any(), "uid": pod.uid()});
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    Some(if device.node != node {
        format!("has {name}, which is on {}", device.node)
    } else if !device.is_match {
        format!("has {name}, which its selector rules out")
    } else if result["adminAccess"] == true {
        format!("has {name} with admin access, which leaves it free for others")
    } else if status["allocation"]["nodeSelector"]["nodeSelectorTerms"] != json!([term]) {
        "has an allocation that does not select just that node".into()
    } else if !items(&claim["metadata"]["finalizers"]).contains(&FINALIZER.into()) {
        "lacks the finalizer".into()
    } else if items(&status["reservedFor"]) != [user] {
        "is not reserved for just that pod".into()
    } else {
        return None;
    })
}
