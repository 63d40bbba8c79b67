//! Checks a finished run from the API server's objects.
//!
//! It shares no code with any scheduler, so that a mistake in one cannot hide itself. It knows the rules
//! that the workloads use: containers' requests, the pod count, required node affinity with `In`, reclaimed
//! capacity, gangs, and anti-affinity and spread among pods with the same labels.

mod amounts;
mod gangs;
mod peers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, Pod};
use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ListParams, ObjectList},
    core::Request,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub(crate) use self::gangs::GROUP;
use self::{
    amounts::{Amounts, RESOURCES},
    peers::Peers,
};
use crate::{
    error::Error,
    test_cluster::{CNRS, NODES, TestCluster},
    workload::{Entry, Workload},
};

const PAGE_SIZE: u32 = 500;

/// The state that a run left behind, and what is wrong with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Audit {
    /// Pods that have a node.
    pub bound: usize,
    /// Pods that have no node.
    pub waiting: usize,
    /// GPUs that bound pods ask for.
    pub gpus_allocated: u64,
    /// The nodes' allocatable GPUs.
    pub gpus: u64,
    /// Empty if the run passed.
    pub findings: Vec<Finding>,
}

/// Something that a correct scheduler would not have left behind.
#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Finding {
    #[error("the run did not finish: {error}")]
    Unfinished { error: String },
    #[error("{pods} pods were neither bound nor marked unschedulable by the deadline")]
    Undecided { pods: usize },
    #[error("{created} {objects} were created, but there are {found}")]
    Miscounted { objects: &'static str, created: usize, found: usize },
    #[error(
        "node {node} is over its capacity of {resource}: {requested} requested, {allocatable} allocatable"
    )]
    OverCapacity { node: String, resource: &'static str, requested: f64, allocatable: f64 },
    #[error("pod {pod} is bound to {node}, which does not exist")]
    NoSuchNode { pod: String, node: String },
    #[error("pod {pod} is bound to {node}, which its node affinity forbids")]
    AffinityBroken { pod: String, node: String },
    #[error("{pods} pods like {pod} share {domain}, which their anti-affinity forbids")]
    Together { pod: String, domain: String, pods: usize },
    #[error("pods like {pod} have a skew of {skew} over {key}, which their spread forbids")]
    Skewed { pod: String, key: String, skew: usize },
    #[error("pod {pod} is waiting, but fits on {node}")]
    WouldFit { pod: String, node: String },
    #[error("gang {gang} has {bound} pods bound, and needs {minimum}")]
    PartBound { gang: String, bound: usize, minimum: usize },
    #[error("gang {gang} is not within one domain of its required topology")]
    Split { gang: String },
    #[error("gang {gang} is waiting, but fits in the domain {domain:?}")]
    GangWouldFit { gang: String, domain: String },
    #[error("node {node} was over its capacity for a while, and no frozen leader had bound a pod there")]
    WasOvercommitted { node: String },
    #[error("pod {pod} was bound to {node}, which had too little free capacity for it")]
    DidNotFit { pod: String, node: String },
    #[error("pod {pod} of the backlog is bound to {node}, although it should fit on no node")]
    BacklogBound { pod: String, node: String },
    #[error("pod {pod} arrived to a cluster with capacity for it, and is still waiting")]
    ArrivalWaiting { pod: String },
    #[error("pod {pod} is bound, and is not charged to its queue {queue}")]
    NotCharged { pod: String, queue: String },
    #[error(
        "{waiting} pods waited for their guarantee, {bound} of them were bound, and {evicted} were evicted"
    )]
    NotTakenBack { waiting: usize, bound: usize, evicted: usize },
    #[error("pod {pod} is bound to {node}, but its claim {fault}")]
    ClaimUnusable { pod: String, node: String, fault: String },
    #[error("claim {claim} is allocated, but its pod is not bound")]
    ClaimLeaked { claim: String },
    #[error("device {device} is allocated to both {first} and {second}")]
    DeviceGivenTwice { device: String, first: String, second: String },
}

impl Audit {
    /// Whether nothing is wrong.
    pub fn passed(&self) -> bool {
        self.findings.is_empty()
    }

    pub(crate) async fn of_run(test_cluster: &TestCluster, workload: &Workload) -> Result<Self, Error> {
        let client = &test_cluster.client;
        let selector = test_cluster.selector();
        let mut nodes: Vec<Node> = list(client, NODES, &selector).await?;
        if workload.nodes.iter().any(|node| node.reclaimed.is_some()) {
            let cnrs: Vec<DynamicObject> = list(client, CNRS, &selector).await?;
            let cnrs = BTreeMap::from_iter(
                cnrs.iter().map(|cnr| (cnr.name_any(), &cnr.data["status"]["resources"]["allocatable"])),
            );
            for node in &mut nodes {
                let reported =
                    cnrs.get(&node.name_any()).and_then(|reported| BTreeMap::deserialize(*reported).ok());
                node.status
                    .get_or_insert_default()
                    .allocatable
                    .get_or_insert_default()
                    .extend(reported.unwrap_or_default());
            }
        }
        let pods = list(client, &test_cluster.pods_url(), "").await?;
        let mut audit = Self::of(&nodes, &pods)?;
        let undeleted = workload
            .pods
            .iter()
            .filter(|pod| !matches!(pod.entry, Entry::Arrival { deleted_at: Some(_), .. }));
        for (objects, created, found) in
            [("nodes", workload.nodes.len(), nodes.len()), ("pods", undeleted.count(), pods.len())]
        {
            if created != found {
                audit.findings.push(Finding::Miscounted { objects, created, found });
            }
        }
        Ok(audit)
    }

    pub(crate) async fn of_objects(client: &Client) -> Result<Self, Error> {
        Self::of(&list(client, NODES, "").await?, &list(client, "/api/v1/pods", "").await?)
    }

    pub(crate) fn of(nodes: &[Node], pods: &[Pod]) -> Result<Self, Error> {
        let usages = nodes.iter().map(|node| Ok((node.name_any(), NodeUsage::new(node)?)));
        let mut usages = usages.collect::<Result<BTreeMap<_, _>, Error>>()?;
        let mut audit = Self::default();
        let mut waiting = Vec::new();

        for pod in pods {
            let requirements = PodRequirements::new(pod)?;
            let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else {
                waiting.push((pod, requirements));
                continue;
            };
            audit.bound += 1;
            let Some(usage) = usages.get_mut(&node) else {
                audit.findings.push(Finding::NoSuchNode { pod: pod.name_any(), node });
                continue;
            };
            usage.requested = usage.requested.plus(requirements.requests);
            if !requirements.allows(usage.labels) {
                audit.findings.push(Finding::AffinityBroken { pod: pod.name_any(), node });
            }
        }

        for (node, usage) in &usages {
            audit.gpus = audit.gpus.saturating_add(usage.allocatable.gpus());
            audit.gpus_allocated = audit.gpus_allocated.saturating_add(usage.requested.gpus());
            audit.findings.extend(usage.requested.beyond(usage.allocatable).map(|index| {
                Finding::OverCapacity {
                    node: node.clone(),
                    resource: RESOURCES[index],
                    requested: usage.requested.units(index),
                    allocatable: usage.allocatable.units(index),
                }
            }));
        }

        let peers = Peers::new(&usages, pods)?;
        audit.findings.extend(peers.findings());
        audit.waiting = waiting.len();
        for (pod, requirements) in
            waiting.into_iter().filter(|(pod, _)| !pod.annotations().contains_key(GROUP))
        {
            if let Some((node, _)) = usages
                .iter()
                .find(|(_, usage)| usage.count_fitting(&requirements, 1) > 0 && peers.allow(pod, usage))
            {
                audit.findings.push(Finding::WouldFit { pod: pod.name_any(), node: node.clone() });
            }
        }
        audit.findings.extend(gangs::findings(&usages, pods)?);
        Ok(audit)
    }
}

/// A node's allocatable and requested resources.
struct NodeUsage<'a> {
    labels: &'a BTreeMap<String, String>,
    allocatable: Amounts,
    requested: Amounts,
}

impl<'a> NodeUsage<'a> {
    fn new(node: &'a Node) -> Result<Self, Error> {
        let allocatable = Amounts::parse(node.status.as_ref().and_then(|status| status.allocatable.as_ref()))
            .map_err(|cause| Error::Unauditable { object: format!("node {}", node.name_any()), cause })?;
        Ok(Self { labels: node.labels(), allocatable, requested: Amounts::default() })
    }

    /// How many more such pods fit on the node, up to `most`.
    fn count_fitting(&self, requirements: &PodRequirements, most: usize) -> usize {
        let totals =
            std::iter::successors(Some(self.requested), |total| Some(total.plus(requirements.requests)))
                .skip(1);
        let fits = |total: &Amounts| {
            total.beyond(self.allocatable).next().is_none() && requirements.allows(self.labels)
        };
        totals.take(most).take_while(fits).count()
    }
}

/// What a pod needs of a node.
struct PodRequirements<'a> {
    requests: Amounts,
    /// The terms of its required node affinity, of which one must match. `None` allows every node.
    affinity: Option<&'a [NodeSelectorTerm]>,
}

impl<'a> PodRequirements<'a> {
    fn new(pod: &'a Pod) -> Result<Self, Error> {
        let unauditable = |cause| Error::Unauditable { object: format!("pod {}", pod.name_any()), cause };
        let mut requests = Amounts::ONE_POD;
        for resources in pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|each| &each.resources) {
            requests = requests.plus(Amounts::parse(resources.requests.as_ref()).map_err(unauditable)?);
        }
        let affinity = required_affinity(pod);
        match affinity.into_iter().flatten().flat_map(expressions).find(|rule| rule.operator != "In") {
            Some(rule) => Err(unauditable(format!("its node affinity uses {}", rule.operator))),
            None => Ok(Self { requests, affinity }),
        }
    }

    fn allows(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |rule: &NodeSelectorRequirement| {
            labels.get(&rule.key).is_some_and(|value| rule.values.iter().flatten().any(|each| each == value))
        };
        self.affinity.is_none_or(|terms| terms.iter().any(|term| expressions(term).all(holds)))
    }
}

fn required_affinity(pod: &Pod) -> Option<&[NodeSelectorTerm]> {
    let affinity = pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
    Some(&affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms)
}

fn expressions(term: &NodeSelectorTerm) -> impl Iterator<Item = &NodeSelectorRequirement> {
    term.match_expressions.iter().flatten()
}

/// Every object of a kind. The pages of a list are all from one moment.
pub(crate) async fn list<K: Clone + DeserializeOwned>(
    client: &Client,
    url: &str,
    labels: &str,
) -> Result<Vec<K>, Error> {
    let mut params = ListParams::default().labels(labels).limit(PAGE_SIZE);
    let mut objects = Vec::new();
    loop {
        let page = async {
            client.request(Request::new(url).list(&params).map_err(kube::Error::BuildRequest)?).await
        };
        let page: ObjectList<K> = page.await.map_err(|error| Error::api(format!("list {url}"), error))?;
        objects.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(objects);
        }
    }
}
