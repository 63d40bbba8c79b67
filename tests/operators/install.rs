//! A cluster with Ullage and one operator, each set up as its recipe says.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, TypeMeta},
};
use serde_json::{Value, json};
use ullage_sandbox::{Kubelets, Process, SimulatedNode, private_network};

use super::{
    job::{Job, PRIORITIES},
    recipe::{Operator, Recipe},
};
use crate::harness::*;

/// training-operator looks for its certificate below this, and has no flag for it.
pub(super) const WEBHOOK_DIR: &str = "/tmp/k8s-webhook-server";
pub(super) const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
pub(super) const GPU: &str = "nvidia.com/gpu";
const CRD: &str = "CustomResourceDefinition";

pub(super) struct Installation {
    pub(super) recipe: Recipe,
    pub(super) operator: Process,
    /// How many scenarios have ended.
    pub(super) round: usize,
    cache: Process,
    cache_flags: [String; 2],
    _processes: Vec<Process>,
    _kubelets: Kubelets,
    pub(super) cluster: Cluster,
}

impl Installation {
    pub(super) async fn start(recipe: Recipe) -> Result<Self> {
        let (program, source) = built(recipe.operator.name(), recipe.version)?;
        let cluster = Cluster::bare().await?;
        let node = |name| SimulatedNode::new(name).resource("cpu", "32").resource("memory", "256Gi");
        let kubelets =
            cluster.sandbox.simulate_nodes(NODES.map(|it| node(it).resource(GPU, "8")).into()).await?;
        for (name, value) in PRIORITIES {
            let mut class = object("scheduling.k8s.io/v1", "PriorityClass", name);
            class["value"] = value.into();
            apply(&cluster, &class).await?;
        }

        let mut command = Command::new(program);
        match recipe.operator {
            Operator::Training => prepare_training(&cluster, &recipe, &source, &mut command).await?,
            Operator::KubeRay => prepare_kuberay(&cluster, &recipe, &source, &mut command).await?,
            Operator::Volcano => prepare_volcano(&cluster, &recipe, &source, &mut command).await?,
        }
        let cache_flags = prepare_cache(&cluster, &recipe.values).await?;
        let cache = cluster.start("cache", &[&cache_flags[0], &cache_flags[1]])?;
        let mut processes = vec![cluster.start("scheduler", &[])?];
        for object in &recipe.prerequisites {
            apply(&cluster, object).await?;
        }
        let operator = cluster.sandbox.spawn(recipe.operator.name(), command)?;
        processes.push(cluster.sandbox.start_controller_manager().await?);
        processes.push(cluster.sandbox.start_kube_scheduler(&[]).await?);
        cluster.ready("cache").await?;
        Ok(Self {
            recipe,
            operator,
            round: 0,
            cache,
            cache_flags,
            _processes: processes,
            _kubelets: kubelets,
            cluster,
        })
    }

    /// Each scenario has names of its own. Volcano's controller can forget a job that has the name of a deleted one.
    pub(super) fn name_of(&self, job: Job) -> String {
        format!("{}-{}", job.name, self.round)
    }

    pub(super) fn manifest(&self, job: Job) -> Result<Value> {
        job.manifest(&self.recipe, &self.name_of(job))
    }

    pub(super) async fn restart_cache_with(&mut self, flag: &str) -> Result<()> {
        self.cache.terminate(PATIENCE).await?;
        self.cache = self.cluster.start("cache", &[&self.cache_flags[0], &self.cache_flags[1], flag])?;
        self.cluster.ready("cache").await
    }
}

/// The program and the source directory of the operator with this name, which must be of this release.
pub(super) fn built(name: &str, version: &str) -> Result<(PathBuf, String)> {
    ensure!(private_network::is_isolated(), "an operator may start only in a private network");
    let built = env::var("E2E_OPERATORS").context("`.ci/run operators` builds the operators")?;
    let built = Path::new(&built).join(name);
    let source = fs::read_link(built.join("source"))?.display().to_string();
    ensure!(source.ends_with(&format!("@v{version}")), "the manual names another release than {source}");
    Ok((built.join("program"), source))
}

/// Installs the CRDs and the rights that the chart renders from `values`. Returns the flags that give a cache
/// those rights, and the chart's scheduler names.
pub(super) async fn prepare_cache(cluster: &Cluster, values: &[&str]) -> Result<[String; 2]> {
    let objects = render(cluster, CHART, values).await?;
    install_rendered_crds(cluster, &objects).await?;
    for object in objects.iter().filter(|it| it["apiVersion"] == "rbac.authorization.k8s.io/v1") {
        apply(cluster, object).await?;
    }
    let cache = deployment(&objects, "cache").context("the chart has no cache")?;
    let account =
        format!("system:serviceaccount:default:{}", cache["serviceAccountName"].as_str().unwrap_or_default());
    let kubeconfig =
        cluster.edited_kubeconfig("cache", |config| config["users"][0]["user"]["as"] = account.into())?;
    let names =
        arguments(cache).find(|it| it.starts_with("--scheduler-name")).context("no scheduler names")?;
    Ok([names.to_owned(), format!("--kubeconfig={kubeconfig}")])
}

async fn prepare_training(
    cluster: &Cluster,
    recipe: &Recipe,
    source: &str,
    command: &mut Command,
) -> Result<()> {
    install_crds_in(cluster, &format!("{source}/manifests/base/crds")).await?;
    // Its webhook only validates, and is not registered. But no controller starts without its Secret and certificate.
    apply(cluster, &object("v1", "Secret", "training-operator-webhook-cert")).await?;
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let dir = Path::new(WEBHOOK_DIR).join("serving-certs");
    fs::create_dir(&dir)?;
    fs::write(dir.join("tls.crt"), certified.cert.pem())?;
    fs::write(dir.join("tls.key"), certified.signing_key.serialize_pem())?;
    command.args(&recipe.settings).env("MY_POD_NAMESPACE", "default").env("TMPDIR", "/tmp");
    Ok(())
}

async fn prepare_kuberay(
    cluster: &Cluster,
    recipe: &Recipe,
    source: &str,
    command: &mut Command,
) -> Result<()> {
    command.args(&recipe.settings).arg("--leader-election-namespace=default");
    install_crds_in(cluster, &format!("{source}/config/crd/bases")).await
}

/// The CRDs and the controller's flags come from Volcano's own chart.
async fn prepare_volcano(
    cluster: &Cluster,
    recipe: &Recipe,
    source: &str,
    command: &mut Command,
) -> Result<()> {
    let objects =
        render(cluster, &format!("{source}/installer/helm/chart/volcano"), &recipe.settings).await?;
    ensure!(deployment(&objects, "scheduler").is_none(), "the recipe leaves Volcano's scheduler on");
    command.args(arguments(deployment(&objects, "controllers").context("the chart has no controller")?));
    command.arg("--kubeconfig").arg(cluster.sandbox.kubeconfig());
    install_rendered_crds(cluster, &objects).await
}

async fn render(cluster: &Cluster, chart: &str, values: &[&str]) -> Result<Vec<Value>> {
    let line = format!("template test {chart} --kube-version 1.33.0 --set {}", values.join(" --set "));
    parse(&cluster.call("helm", &line).await?)
}

/// The pod spec of the Deployment whose name ends in `component`.
fn deployment<'a>(objects: &'a [Value], component: &str) -> Option<&'a Value> {
    let is_named = |it: &Value| it["metadata"]["name"].as_str().is_some_and(|name| name.ends_with(component));
    let found = objects.iter().find(|it| it["kind"] == "Deployment" && is_named(it))?;
    Some(&found["spec"]["template"]["spec"])
}

fn arguments(pod_spec: &Value) -> impl Iterator<Item = &str> {
    pod_spec["containers"][0]["args"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub(super) fn parse(yaml: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(yaml)?)
}

pub(super) async fn install_rendered_crds(cluster: &Cluster, objects: &[Value]) -> Result<()> {
    for crd in objects.iter().filter(|it| it["kind"] == CRD) {
        cluster.sandbox.install_crds(&crd.to_string()).await?;
    }
    Ok(())
}

async fn install_crds_in(cluster: &Cluster, dir: &str) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if !path.ends_with("kustomization.yaml") {
            cluster.sandbox.install_crds(&fs::read_to_string(path)?).await?;
        }
    }
    Ok(())
}

pub(super) fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

/// The API of the object's kind, in the default namespace if the kind has namespaces.
pub(super) fn api_of(cluster: &Cluster, object: &Value) -> Result<Api<DynamicObject>> {
    const CLUSTER_SCOPED: [&str; 7] = [
        "ClusterQueue",
        "ClusterRole",
        "ClusterRoleBinding",
        "Node",
        "PriorityClass",
        "Queue",
        "ResourceFlavor",
    ];
    let kind = GroupVersionKind::try_from(serde_json::from_value::<TypeMeta>(object.clone())?)?;
    let resource = ApiResource::from_gvk(&kind);
    if CLUSTER_SCOPED.contains(&&*kind.kind) {
        return Ok(Api::all_with(cluster.sandbox.client(), &resource));
    }
    Ok(Api::default_namespaced_with(cluster.sandbox.client(), &resource))
}

/// A server-side apply, which refuses unknown fields.
pub(super) async fn apply(cluster: &Cluster, object: &Value) -> Result<()> {
    let name = object["metadata"]["name"].as_str().context("the object has no name")?;
    let params = PatchParams::apply("test").force();
    let applied = api_of(cluster, object)?.patch(name, &params, &Patch::Apply(object)).await;
    applied.map(drop).with_context(|| format!("cannot apply the {} {name}", object["kind"]))
}
