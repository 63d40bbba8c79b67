//! The cluster that a run takes place in, and the driver's writes to it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};
use ullage_sandbox::Sandbox;

use crate::workload::{
    Node,
    objects::{self, RUN, Scope},
};

/// As many requests as Ullage's cache has in flight.
pub(crate) const CONCURRENCY: usize = 32;
pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const CNRS: &str = "/apis/node.katalyst.kubewharf.io/v1alpha1/customnoderesources";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// The node controller waits 40 s or more for a heartbeat.
const HEARTBEAT: Duration = Duration::from_secs(20);
const MAX_DELETE_ATTEMPTS: u32 = 10;

/// A cluster of the user's. Nothing is ever taken from the environment.
#[derive(Clone, Debug)]
pub struct Target {
    /// The file with the cluster's address and credentials.
    pub kubeconfig: PathBuf,
    /// Which context of that file.
    pub context: String,
}

/// The cluster of one run: a fresh sandbox, or a namespace and labelled nodes in a user's cluster.
pub(crate) struct TestCluster {
    pub(crate) client: Client,
    pub(crate) scope: Scope,
    pub(crate) sandbox: Option<Sandbox>,
}

impl TestCluster {
    /// Without a target, a fresh control plane. Nothing is written to a target yet.
    pub(crate) async fn open(target: Option<&Target>) -> Result<Self> {
        let Some(Target { kubeconfig, context }) = target else {
            return Self::with_gates(&[]).await;
        };
        let options = KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
        let config =
            async { Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &options).await };
        let config =
            config.await.with_context(|| format!("cannot use the context {context:?} of {kubeconfig:?}"))?;
        let scope = Scope(Some(format!("loadtest-{:08x}", fastrand::u32(..))));
        Ok(Self { client: config.try_into()?, scope, sandbox: None })
    }

    /// A fresh control plane, with these feature gates on.
    pub(crate) async fn with_gates(gates: &[&str]) -> Result<Self> {
        let sandbox = Sandbox::start_with_gates(Default::default(), gates).await?;
        Ok(Self { client: sandbox.client(), scope: Scope::default(), sandbox: Some(sandbox) })
    }

    pub(crate) fn pods_url(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.scope.namespace())
    }

    pub(crate) fn selector(&self) -> String {
        self.scope.0.as_ref().map(|run| format!("{RUN}={run}")).unwrap_or_default()
    }

    pub(crate) async fn send(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let kind = if method == "PATCH" { "application/apply-patch+yaml" } else { "application/json" };
        self.send_as(kind, method, path, body).await
    }

    /// A strategic merge patch.
    pub(crate) async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        self.send_as("application/strategic-merge-patch+json", "PATCH", path, patch).await.map(drop)
    }

    /// A JSON merge patch. Returns the object as it then is.
    pub(crate) async fn merge_patch(&self, path: &str, patch: &Value) -> Result<String> {
        self.send_as("application/merge-patch+json", "PATCH", path, patch).await
    }

    /// The version from which a watch of the collection sees every later change.
    pub(crate) async fn version_of(&self, path: &str) -> Result<String> {
        let list: Value =
            serde_json::from_str(&self.send("GET", &format!("{path}?limit=1"), &Value::Null).await?)?;
        let version = list["metadata"]["resourceVersion"].as_str();
        Ok(version.with_context(|| format!("the list {path} has no version"))?.to_owned())
    }

    async fn send_as(&self, kind: &str, method: &str, path: &str, body: &Value) -> Result<String> {
        let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.client.request_text(request.body(body)?).await.with_context(|| format!("{method} {path} failed"))
    }

    async fn apply(&self, path: &str, object: &Value) -> Result<()> {
        self.send("PATCH", &format!("{path}?fieldManager=loadtest&force=true"), object).await.map(drop)
    }

    pub(crate) async fn create_nodes(&self, nodes: &[Node]) -> Result<()> {
        if let Some(run) = &self.scope.0 {
            self.send("POST", "/api/v1/namespaces", &json!({"metadata": self.scope.metadata(run)})).await?;
            // Pods are refused until a controller has made it.
            let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}, "automountServiceAccountToken": false});
            self.apply(&format!("/api/v1/namespaces/{run}/serviceaccounts/default"), &account).await?;
        }
        if let Some(sandbox) = &self.sandbox
            && nodes.iter().any(|node| node.reclaimed.is_some())
        {
            sandbox.install_crds(&ullage_k8s::crds()?).await?;
        }
        let create = async |node: &Node| {
            self.send("POST", NODES, &self.scope.node(node)).await?;
            let Some(reclaimed) = node.reclaimed.map(objects::reclaimed) else { return Ok(()) };
            let name = self.scope.node_name(node);
            let version = "node.katalyst.kubewharf.io/v1alpha1";
            let metadata = self.scope.metadata(&name);
            let cnr = json!({"apiVersion": version, "kind": "CustomNodeResource", "metadata": metadata});
            let mut cnr: Value = serde_json::from_str(&self.send("POST", CNRS, &cnr).await?)?;
            cnr["status"] = json!({"resources": {"allocatable": reclaimed, "capacity": reclaimed}});
            self.send("PUT", &format!("{CNRS}/{name}/status"), &cnr).await.map(drop)
        };
        stream::iter(nodes).map(create).buffer_unordered(CONCURRENCY).try_collect().await
    }

    /// Renews the nodes' Leases for ever, where a node controller may be watching. Returns only a failure.
    pub(crate) async fn keep_alive(&self, nodes: &[Node]) -> anyhow::Error {
        let renew = async |node: &Node| {
            let name = self.scope.node_name(node);
            let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", Timestamp::now())});
            let metadata = self.scope.metadata(&name);
            let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec});
            self.apply(&format!("{LEASES}/{name}"), &lease).await
        };
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if self.sandbox.is_some() {
                continue;
            }
            let nodes = stream::iter(nodes);
            if let Err(error) = nodes.map(renew).buffer_unordered(CONCURRENCY).try_collect::<()>().await {
                return error;
            }
        }
    }

    /// Deletes all that the run has made in a user's cluster, going on past any failure.
    pub(crate) async fn clean_up(&self) -> Result<()> {
        let Some(run) = &self.scope.0 else { return Ok(()) };
        let labelled = [NODES, CNRS, LEASES].map(|path| format!("{path}?labelSelector={RUN}%3D{run}"));
        let pods = format!("{}?gracePeriodSeconds=0", self.pods_url());
        let namespace = format!("/api/v1/namespaces/{run}");
        let mut outcome = Ok(());
        for path in [&pods].into_iter().chain(&labelled).chain([&namespace]) {
            outcome = outcome.and(self.delete_all(path).await);
        }
        outcome
    }

    /// A large collection outlasts the server's timeout, and each attempt deletes some of it.
    async fn delete_all(&self, path: &str) -> Result<()> {
        let mut attempts = 1;
        loop {
            let Err(error) = self.send("DELETE", path, &Value::Null).await else { return Ok(()) };
            match status_code(&error).unwrap_or(500) {
                404 => return Ok(()),
                429 | 500.. if attempts < MAX_DELETE_ATTEMPTS => attempts += 1,
                _ => return Err(error),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// What to do if `clean_up` has not finished.
    pub(crate) fn remedy(&self) -> String {
        let run = self.scope.namespace();
        format!("delete the namespace {run}, and all that has the label {RUN}={run}, by hand")
    }
}

/// The HTTP status with which the API server refused a request.
pub(crate) fn status_code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}
