//! Sends the writes of users, controllers, kubelets and a provisioner, from one watch of pods and one of claims.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    mem,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, channel::mpsc, future::try_join_all, stream};
use k8s_openapi::{api::core::v1::PersistentVolumeClaim, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use ullage_k8s::storage::{BIND_COMPLETED, SELECTED_NODE};
use ullage_simulator::{
    manifest::{self, REVISION},
    scenario::{Action, Node, Scenario, Workload},
};

use super::cluster::{Cluster, Write};
use crate::{
    observer::{SlimPod, follow},
    test_cluster::{CONCURRENCY, NODES, TestCluster, status_code},
};

const PODS: &str = "/api/v1/namespaces/default/pods";
const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
const VOLUMES: &str = "/api/v1/persistentvolumes";

/// From a pod's bind until it is Running and Ready.
const START_TIME: Duration = Duration::from_millis(500);
/// From a pod's eviction until it is removed.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The changes to a budget's pods within this time make one write.
const BUDGET_INTERVAL: Duration = Duration::from_millis(200);

/// Plays every client of the API server except the scheduler.
pub(super) struct Driver<'a> {
    test_cluster: &'a TestCluster,
    nodes: &'a [Node],
    scheduler_name: &'a str,
    pub(super) cluster: RefCell<Cluster<'a>>,
    /// As the API server last returned them.
    budgets: RefCell<HashMap<String, Value>>,
    queue: mpsc::UnboundedSender<Write>,
    /// Writes that are queued, delayed or being sent.
    pub(super) unfinished: Cell<usize>,
}

/// The other end of the driver's queue, and the versions from which it watches pods and claims.
pub(super) struct Inputs {
    writes: mpsc::UnboundedReceiver<Write>,
    versions: (String, String),
}

impl<'a> Driver<'a> {
    /// Creates the nodes, the classes and the workloads that run already. Nothing watches yet, which is faster.
    pub(super) async fn set_up(
        test_cluster: &'a TestCluster,
        scenario: &'a Scenario,
        scheduler_name: &'a str,
        progress: impl Fn(usize, usize),
    ) -> Result<(Self, Inputs)> {
        let (queue, writes) = mpsc::unbounded();
        let driver = Self {
            test_cluster,
            nodes: &scenario.nodes,
            scheduler_name,
            cluster: RefCell::new(Cluster::new(&scenario.nodes)),
            budgets: RefCell::default(),
            queue,
            unfinished: Cell::new(0),
        };
        driver.create_classes(scenario).await?;
        let create = async |node| test_cluster.send("POST", NODES, &manifest::node(node)).await.map(drop);
        stream::iter(&scenario.nodes).map(Ok).try_for_each_concurrent(CONCURRENCY, create).await?;
        let running = scenario.workloads.iter().filter(|workload| !workload.running_on.is_empty());
        driver.create_all(running, progress).await?;
        driver.update_budgets().await?;
        let versions = (test_cluster.version_of(PODS).await?, test_cluster.version_of(CLAIMS).await?);
        Ok((driver, Inputs { writes, versions }))
    }

    async fn create_classes(&self, scenario: &Scenario) -> Result<()> {
        let mut workloads = Vec::from_iter(&scenario.workloads);
        for (_, action) in &scenario.steps {
            if let Action::Create(workload) = action {
                workloads.push(workload);
            }
        }
        let mut created = BTreeSet::new();
        for workload in workloads {
            if created.insert(priority_class(workload)) {
                let class = json!({
                    "metadata": {"name": priority_class(workload)},
                    "value": workload.priority,
                    "preemptionPolicy": manifest::pod(workload, "", "")["spec"]["preemptionPolicy"],
                });
                self.test_cluster.send("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", &class).await?;
            }
        }
        self.test_cluster
            .send("POST", "/apis/storage.k8s.io/v1/storageclasses", &manifest::storage_class())
            .await?;
        Ok(())
    }

    /// Creates workloads as fast as the API server allows. `progress` is called with the number created and the total.
    pub(super) async fn create_all(
        &self,
        workloads: impl Iterator<Item = &Workload>,
        progress: impl Fn(usize, usize),
    ) -> Result<()> {
        let mut writes = Vec::new();
        for workload in workloads {
            writes.extend(self.cluster.borrow_mut().create(workload)?);
        }
        let total = writes.len();
        let mut results =
            stream::iter(writes).map(|write| self.send(write)).buffer_unordered(CONCURRENCY).enumerate();
        while let Some((index, result)) = results.next().await {
            result?;
            progress(index + 1, total);
        }
        Ok(())
    }

    /// Queues the action's writes, and waits for no answer.
    pub(super) fn act(&self, action: &Action) -> Result<()> {
        let writes = self.cluster.borrow_mut().act(action)?;
        self.enqueue(writes)
    }

    fn enqueue(&self, writes: Vec<Write>) -> Result<()> {
        for write in writes {
            self.unfinished.update(|count| count + 1);
            self.queue.unbounded_send(write).context("the driver has stopped")?;
        }
        Ok(())
    }

    /// Keeps the cluster going. Returns only a failure.
    pub(super) async fn run(&self, Inputs { writes, versions }: Inputs) -> Result<Infallible> {
        let (pod_sender, mut pods) = mpsc::unbounded();
        let (claim_sender, claims) = mpsc::unbounded();
        let on_pod = move |pod: SlimPod, is_deleted| {
            let version = pod.metadata.resource_version.clone();
            let _ = pod_sender.unbounded_send((pod, is_deleted, Instant::now()));
            version
        };
        let mut provisioned = BTreeSet::new();
        let on_claim = |claim: PersistentVolumeClaim, _| {
            if let Some(node) = claim.annotations().get(SELECTED_NODE)
                && provisioned.insert(claim.name_any())
            {
                let _ = claim_sender.unbounded_send((claim.name_any(), claim.uid(), node.clone()));
            }
            claim.resource_version().unwrap_or_default()
        };
        let client = &self.test_cluster.client;
        // A task of its own, so that nothing done here delays its timestamps.
        let pod_watch =
            AbortOnDropHandle::new(tokio::spawn(follow(client.clone(), PODS.into(), versions.0, on_pod)));
        let react = async {
            while let Some((pod, is_deleted, at)) = pods.next().await {
                let writes = self.cluster.borrow_mut().observe(&pod, is_deleted, at)?;
                self.enqueue(writes)?;
            }
            match pod_watch.await?.context("cannot watch the pods")? {}
        };
        let send = async |write| {
            self.send(write).await?;
            self.unfinished.update(|count| count - 1);
            anyhow::Ok(())
        };
        let provision = async |(claim, uid, node): (String, Option<String>, String)| {
            let zone = self.cluster.borrow().node_named(&node).map(|node| node.zone);
            let zone =
                zone.with_context(|| format!("the claim {claim} selects {node}, which does not exist"))?;
            self.provision(&claim, &uid.unwrap_or_default(), zone).await
        };
        let keep_budgets = async {
            loop {
                sleep(BUDGET_INTERVAL).await;
                self.update_budgets().await?;
            }
        };
        let ended: Result<()> = tokio::select! {
            ended = react => ended,
            ended = keep_budgets => ended,
            ended = writes.map(Ok).try_for_each_concurrent(None, send) => ended,
            ended = claims.map(Ok).try_for_each_concurrent(None, provision) => ended,
            ended = follow(client.clone(), CLAIMS.into(), versions.1, on_claim) => {
                ended.map(drop).context("cannot watch the claims")
            }
        };
        ended?;
        bail!("the driver has stopped")
    }

    async fn send(&self, write: Write) -> Result<()> {
        match write {
            Write::Create(name) => self.create_pod(&name).await,
            Write::CreateBudget(name) => self.create_budget(name).await,
            Write::Start(name) => {
                sleep(START_TIME).await;
                self.set_phase(&name, "Running").await
            }
            Write::Succeed(name) => self.set_phase(&name, "Succeeded").await,
            Write::Remove(name) => {
                sleep(GRACE_PERIOD).await;
                let path = format!("{PODS}/{name}?gracePeriodSeconds=0");
                unless_gone(self.test_cluster.send("DELETE", &path, &Value::Null).await.map(drop))
            }
            Write::Relabel { node, revision } => {
                self.patch_node(node, json!({"metadata": {"labels": {REVISION: revision.to_string()}}})).await
            }
            Write::Drain { node, pods } => {
                let taint = json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"});
                self.patch_node(node, json!({"spec": {"unschedulable": true, "taints": [taint]}})).await?;
                try_join_all(pods.iter().map(|name| self.evict(name))).await.map(drop)
            }
            Write::Uncordon { node } => {
                self.patch_node(node, json!({"spec": {"unschedulable": null, "taints": null}})).await
            }
        }
    }

    async fn patch_node(&self, node: usize, patch: Value) -> Result<()> {
        self.test_cluster.patch(&format!("{NODES}/{}", self.nodes[node].name), &patch).await
    }

    async fn create_pod(&self, name: &str) -> Result<()> {
        let (workload, first, node) = {
            let mut cluster = self.cluster.borrow_mut();
            let pod = cluster.pod_mut(name)?;
            (pod.workload.clone(), pod.first.clone(), pod.node.map(|node| &self.nodes[node]))
        };
        let mut pod = manifest::pod(&workload, name, self.scheduler_name);
        // Admission refuses a priority that does not come from a class.
        pod["spec"]["priorityClassName"] = priority_class(&workload).into();
        pod["spec"]["nodeName"] = json!(node.map(|node| &node.name));
        if workload.has_claims {
            match first {
                Some(first) => pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = first.into(),
                None => self.create_claim(name, node).await?,
            }
        }
        self.cluster.borrow_mut().pod_mut(name)?.sent = Some(Instant::now());
        self.test_cluster.send("POST", PODS, &pod).await?;
        if node.is_some() {
            // A creation drops the status. An update costs the API server less than a patch.
            let running = json!({"metadata": pod["metadata"], "status": pod_status("Running")});
            self.test_cluster.send("PUT", &format!("{PODS}/{name}/status"), &running).await?;
        }
        Ok(())
    }

    async fn set_phase(&self, name: &str, phase: &str) -> Result<()> {
        let patch = json!({"status": pod_status(phase)});
        unless_gone(self.test_cluster.patch(&format!("{PODS}/{name}/status"), &patch).await)
    }

    /// Asks once. A pod whose budget refuses stays.
    async fn evict(&self, name: &str) -> Result<()> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        match self.test_cluster.send("POST", &format!("{PODS}/{name}/eviction"), &eviction).await {
            Err(error) if status_code(&error) == Some(429) => {
                self.cluster.borrow_mut().pod_mut(name)?.is_drained = false;
                Ok(())
            }
            result => unless_gone(result.map(drop)),
        }
    }

    async fn create_claim(&self, name: &str, node: Option<&Node>) -> Result<()> {
        let claim: PersistentVolumeClaim =
            serde_json::from_str(&self.test_cluster.send("POST", CLAIMS, &manifest::claim(name)).await?)?;
        match node {
            Some(node) => self.provision(name, &claim.uid().unwrap_or_default(), node.zone).await,
            None => Ok(()),
        }
    }

    /// Makes a claim's volume, and binds the two.
    async fn provision(&self, claim: &str, uid: &str, zone: u32) -> Result<()> {
        let is_bound = json!({"status": {"phase": "Bound"}});
        self.test_cluster.send("POST", VOLUMES, &manifest::volume(claim, uid, zone)).await?;
        self.test_cluster.patch(&format!("{VOLUMES}/{claim}/status"), &is_bound).await?;
        let binding =
            json!({"metadata": {"annotations": {BIND_COMPLETED: "yes"}}, "spec": {"volumeName": claim}});
        self.test_cluster.patch(&format!("{CLAIMS}/{claim}"), &binding).await?;
        self.test_cluster.patch(&format!("{CLAIMS}/{claim}/status"), &is_bound).await
    }

    async fn create_budget(&self, name: String) -> Result<()> {
        let workload = self.cluster.borrow().workload(&name)?;
        let budget = manifest::budget(&workload).with_context(|| format!("{name} has no budget"))?;
        let budget = serde_json::from_str(&self.test_cluster.send("POST", BUDGETS, &budget).await?)?;
        self.budgets.borrow_mut().insert(name.clone(), budget);
        self.cluster.borrow_mut().stale_budgets.insert(name);
        Ok(())
    }

    async fn update_budgets(&self) -> Result<()> {
        let stale = mem::take(&mut self.cluster.borrow_mut().stale_budgets);
        stream::iter(stale)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENCY, |name| self.update_budget(name))
            .await
    }

    async fn update_budget(&self, name: String) -> Result<()> {
        // One that is still being created is marked as stale again once it exists.
        let Some(mut budget) = self.budgets.borrow_mut().remove(&name) else { return Ok(()) };
        let path = format!("{BUDGETS}/{name}/status");
        loop {
            let disrupted = budget["status"]["disruptedPods"].as_object().cloned().unwrap_or_default();
            budget["status"] = self.cluster.borrow().budget_status(&name, disrupted)?;
            match self.test_cluster.send("PUT", &path, &budget).await {
                // The Eviction API writes the status too.
                Err(error) if status_code(&error) == Some(409) => {
                    budget =
                        serde_json::from_str(&self.test_cluster.send("GET", &path, &Value::Null).await?)?;
                }
                written => {
                    self.budgets.borrow_mut().insert(name, serde_json::from_str(&written?)?);
                    return Ok(());
                }
            }
        }
    }
}

fn priority_class(workload: &Workload) -> String {
    format!("priority{}{}", workload.priority, if workload.never_preempts { "-never" } else { "" })
}

fn pod_status(phase: &str) -> Value {
    let is_running = phase == "Running";
    let ready = json!({"type": "Ready", "status": if is_running { "True" } else { "False" }});
    let mut status = json!({"phase": phase, "conditions": [ready]});
    if is_running {
        status["startTime"] = format!("{:.0}", Timestamp::now()).into();
    }
    status
}

/// A scheduler may delete a pod at any time.
fn unless_gone(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if status_code(&error) == Some(404) => Ok(()),
        result => result,
    }
}
