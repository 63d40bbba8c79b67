//! One run of all five services, whose metrics, JSON output and stored objects a release keeps.
//!
//! It ends as a crash would, with binds and evictions half done. Add to it, but remove and rename nothing: later
//! runs are compared with what it gave in each release.

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use loadtest::{
    plugin::{Conduct, Plugin, field},
    proxy::{Gate, Proxy, Treatment},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use ullage_k8s::PodId;
use ullage_model::resources::RECLAIMED_MILLICPU;
use ullage_proto::{plugin::ReportContent, reporter::PushContentsRequest};
use ullage_sandbox::Collector;

use super::*;
use crate::{cache::taking, reclaim::run_batch, reporter::label, tracing::export_everything_to};

/// Stands for the sandbox's directory in what is recorded.
pub(super) const RUN_DIR: &str = "/run/ullage";
const SERVICES: [&str; 5] = ["informer", "reporter", "reclaimer", "cache", "scheduler"];
const KINDS: &str =
    "nodes,priorityclasses,podgroups.scheduling.volcano.sh,pods,kcnr,noderesourcetopologies,leases";
pub(super) const GPU: &str = "nvidia.com/gpu";
pub(super) const STORED: &str = "stored/objects.json";

const OBJECTS: &str = "
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 100
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata: {name: spark, annotations: {ullage.dev/required-topology: rack}}
spec: {minMember: 1, minResources: {cpu: 2}}
";

/// Member `index` of a gang that runs on `node`.
fn on(node: &str, group: &str, index: usize, min_member: usize, cpus: u32) -> Value {
    let mut pod = taking(&format!("{group}-{index}"), cpus);
    pod["metadata"] = member(group, index, min_member, json!({}))["metadata"].take();
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    pod
}

/// The reasons for which a pod is a `DisruptionTarget`.
pub(super) fn marks(pod: &Value) -> impl Iterator<Item = &Value> {
    let conditions = items(&pod["status"]["conditions"]).iter();
    conditions.filter(|it| it["type"] == "DisruptionTarget").map(|it| &it["reason"])
}

/// The binds and evictions that never reach the API server.
fn cut_short(proxy: &Proxy) {
    let (never, mut preemptions) = (Gate::default(), 0);
    proxy.set_rule(move |call| {
        let is = |pod: &str, action: &str| call.path.contains(pod) && call.path.contains(action);
        preemptions += usize::from(is("/victim-", "/eviction"));
        // Two dry runs come before the first victim's eviction.
        let is_spared = call.path.contains("/eviction") && !(is("/victim-", "") && preemptions <= 3);
        match () {
            () if is("/denied-2/", "/binding") => Treatment::Refuse(403),
            () if is("/cut-1/", "/binding") || is_spared => Treatment::Hold(never.clone()),
            () => Treatment::Pass,
        }
    });
}

impl Cluster {
    fn record(&self, file: &str, text: &str) -> Result<()> {
        record(file, &text.replace(&self.sandbox.dir().display().to_string(), RUN_DIR))
    }

    pub(super) async fn metrics_of(&self, service: &str) -> Result<String> {
        Ok(self.admin(service, "/metrics").await?.split_once("\r\n\r\n").context("no body")?.1.into())
    }

    async fn is_marked(&self, pod: &str, reason: &str) -> Result<()> {
        until(&format!("{pod} to be marked {reason}"), async || {
            Ok(marks(&json!(self.pods().get(pod).await?)).any(|mark| mark == reason))
        })
        .await
    }

    /// A directory for `--tls-dir`, without which there is no metric of the certificate.
    async fn make_tls_dir(&self) -> Result<String> {
        self.ask("certs").await?;
        let secret =
            Api::<Secret>::default_namespaced(self.sandbox.client()).get("ullage-scheduler-tls").await?;
        fs::create_dir(self.path("tls"))?;
        for (name, bytes) in secret.data.context("no data")? {
            fs::write(self.path(&format!("tls/{name}")), bytes.0)?;
        }
        Ok(self.path("tls"))
    }

    /// A plugin and a push that disagree, and a field that is refused.
    async fn report(&self) -> Result<Plugin> {
        let plugin = self.plugin("disks", Conduct::Prompt)?;
        let property = json!([{"propertyName": "disk", "propertyValues": ["ssd"], "propertyQuantity": "2"}]);
        plugin.report_cnr([
            label("example.com/disk", "fast"),
            field("Metadata.Annotations", json!({"example.com/vendor": "acme"})),
            field("Spec.NodeResourceProperties", property),
            field("Spec.Taints", json!([{"key": "example.com/worn", "effect": "PreferNoSchedule"}])),
            field("Status.Resources", json!({"allocatable": {"example.com/disk": "2"}})),
            field("Status.Conditions", json!([{"type": "DiskReady", "status": "True"}])),
            field("Status.Unknown", "1"),
        ]);
        let labels = field("Metadata.Labels", json!({"example.com/disk": "slow", "example.com/shelf": "7"}));
        let content = vec![ReportContent::for_cnr(vec![labels])];
        let push = PushContentsRequest { source: "script".into(), content, ttl: None };
        self.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU)).await?;
        self.reporter().await?.push_contents(push).await?;
        self.offers("example.com/disk", Some(2)).await?;
        self.edit_cnr(json!({"metadata": {"labels": {"example.com/owner": "someone"}}})).await?;
        Ok(plugin)
    }

    /// Pods that are bound or wait, with every annotation that a user writes.
    async fn schedule(&self) -> Result<()> {
        let mut aligned = pod("aligned", json!({"cpu": 2, "memory": "1Gi"}));
        aligned["metadata"]["annotations"] = json!({
            "katalyst.kubewharf.io/memory_enhancement": r#"{"numa_binding": "true"}"#,
            "ullage.dev/numa-aligned": "example.com/disk",
        });
        self.create(aligned).await?;
        self.create(pod("reclaimed", json!({RECLAIMED_MILLICPU: "500"}))).await?;
        for index in 0..2 {
            let mut pod = on("b2", "spark", index, 1, 1);
            pod["metadata"]["annotations"] = json!({
                "scheduling.k8s.io/group-name": "spark",
                "ullage.dev/preferred-topology": "kubernetes.io/hostname",
                "ullage.dev/head": (index == 0).to_string(),
            });
            self.create(pod).await?;
            self.bound(&format!("spark-{index}")).await?;
        }
        for index in 0..4 {
            self.create(member("too-big", index, 4, json!({GPU: "8"}))).await?;
        }
        self.waits("too-big-3", "Unschedulable").await?;
        self.bound("aligned").await?;
        self.events("reclaimed", "Scheduled").await.map(drop)
    }

    /// Four gangs that a leader leaves short: in mid-commit, and in mid-eviction for each reason.
    async fn leave_gangs_short(&self) -> Result<()> {
        for (node, group, size, cpus) in [("a1", "denied", 3, 1), ("a2", "victim", 2, 4)] {
            for index in 0..size {
                self.create(on(node, group, index, size, cpus)).await?;
            }
            self.bound(&format!("{group}-1")).await?;
        }
        self.is_marked("denied-1", "PartBound").await?;
        self.remove("denied-2").await?;

        for index in 0..3 {
            let mut pod = on("a3", "late", index, 3, 3);
            if index < 2 {
                pod["spec"]["nodeName"] = "a3".into();
            }
            self.create(pod).await?;
        }
        self.waits("late-2", "Unschedulable").await?;
        let uid = self.pods().get("late-2").await?.uid().context("no UID")?;
        let (late, term) = (PodId { namespace: "default", name: "late-2", uid: &uid }, "ullage.dev/term");
        late.bind(&self.sandbox.client(), "a3", [(term.into(), "0".into())].into(), PATIENCE).await?;
        for pod in ["late-0", "late-1"] {
            self.is_marked(pod, "LateBind").await?;
        }
        self.remove("late-2").await?;

        for index in 0..2 {
            self.create(on("b1", "cut", index, 2, 4)).await?;
        }
        self.bound("cut-0").await?;

        // Last, because its capacity is reserved only until the eviction times out.
        let mut urgent = taking("urgent", 8);
        urgent["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "a2"});
        urgent["spec"]["priorityClassName"] = "urgent".into();
        fs::write(
            self.path("urgent.json"),
            json!({"apiVersion": "v1", "kind": "PodList", "items": [urgent]}).to_string(),
        )?;
        self.record("output/simulate-preempting.json", &self.ask("simulate -f urgent.json -o json").await?)?;
        self.create(urgent).await?;
        self.admin_shows("cache", "/metrics", r#"evictions_total{outcome="evicted"}"#).await
    }

    async fn record_output(&self) -> Result<()> {
        let pods = [pod("fits", json!({"cpu": 1})), pod("huge", json!({"cpu": 9}))];
        fs::write(
            self.path("pods.json"),
            json!({"apiVersion": "v1", "kind": "PodList", "items": pods}).to_string(),
        )?;
        for (name, line) in [
            ("nodes", "nodes"),
            ("node", "nodes node-a"),
            ("explain-waiting", "explain group/too-big"),
            ("explain-bound", "explain pod/aligned"),
            ("simulate", "simulate -f pods.json"),
            ("doctor", "doctor"),
            ("plugins", &format!("plugins --reporter {}", self.addr("reporter"))),
        ] {
            // An error makes the doctor fail, and it still prints its findings.
            let (_, output, errors) = self.attempt(ULLAGE, &format!("{line} -o json")).await?;
            ensure!(!output.is_empty(), "{line} failed: {errors}");
            self.record(&format!("output/{name}.json"), &output)?;
        }
        Ok(())
    }

    async fn record_stored(&self) -> Result<()> {
        self.record(STORED, &self.kubectl(&format!("get {KINDS} -o json")).await?)?;
        self.record("stored/reports.json", &fs::read_to_string(self.path("state/reports.json"))?)
    }
}

async fn play() -> Result<()> {
    let (mut cluster, host) = (Cluster::with_node().await?, HostTree::new()?);
    let (proxy, collector) = (Proxy::start(&cluster.sandbox).await?, Collector::start().await?);
    cut_short(&proxy);
    cluster.env = export_everything_to(collector.endpoint());
    cluster.env.extend([("HOSTNAME", "scheduler-0".into()), ("ULLAGE_PLUGIN_GRACE", "1h".into())]);
    cluster.sandbox.create_nodes(&racks()).await?;
    cluster.kubectl_apply(OBJECTS).await?;

    let absent =
        json!({"name": "absent", "remote": {"address": cluster.addr("absent"), "failurePolicy": "Ignore"}});
    let config = cluster.path("config.yaml");
    fs::write(&config, json!({"unitPlugins": [absent, {"name": "JobLevelAffinity"}]}).to_string())?;
    let flags = ["--read-listen", &cluster.addr("read"), "--part-bound-deadline", "1s"];
    let _services = (
        cluster.start_cache_behind(&proxy, "cache", &flags)?,
        cluster.start("scheduler", &["--config", &config, "--tls-dir", &cluster.make_tls_dir().await?])?,
        cluster.start_node_services(&host)?,
    );
    let _plugin = cluster.report().await?;
    cluster.schedule().await?;
    cluster.leave_gangs_short().await?;
    cluster.record_output().await?;
    cluster.record_stored().await?;

    // A counter by outcome is not served until it has counted.
    cluster.remove("denied-0").await?;
    cluster.remove("denied-1").await?;
    cluster.admin_shows("cache", "/metrics", "ullage_cache_repairs_total{").await?;
    run_batch(&cluster, &host).await?;
    host.use_memory_gib(12)?;
    cluster.admin_shows("reclaimer", "/metrics", "ullage_reclaimer_evictions_total{").await?;
    for service in SERVICES {
        HealthClient::new(cluster.channel(service).await?).check(HealthCheckRequest::default()).await?;
        cluster.record(&format!("metrics/{service}.txt"), &cluster.metrics_of(service).await?)?;
    }
    Ok(())
}

fn metrics(text: &str) -> Result<Facts> {
    let mut facts = Facts::new();
    for line in text.lines() {
        if let Some(rest) = line.strip_prefix("# TYPE ") {
            facts.insert(rest.replace(' ', " is a "));
        } else if !line.starts_with('#') {
            let (name, labels) = line.split_once(['{', ' ']).context("a sample has no value")?;
            facts.insert(format!("{name} is served"));
            let keys = labels.split("\",").filter_map(|label| Some(label.split_once('=')?.0));
            facts.extend(keys.map(|key| format!("{name} has the label {key}")));
        }
    }
    Ok(facts)
}

/// Others' programs read these too.
fn annotations(objects: &str) -> Result<Facts> {
    let objects: Value = serde_json::from_str(objects)?;
    let mut facts = Facts::new();
    for object in items(&objects["items"]) {
        let keys = object["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys());
        let kind = &object["kind"];
        facts.extend(
            keys.filter(|key| key.starts_with("ullage.dev/")).map(|key| format!("a {kind} has {key}")),
        );
        facts.extend(marks(object).map(|reason| format!("a {kind} is a DisruptionTarget for {reason}")));
    }
    Ok(facts)
}

#[tokio::test]
#[ignore = "tier release: needs an API server of its own"]
async fn every_metric_json_field_and_annotation_is_still_written() -> Result<()> {
    // What an earlier run recorded must not pass for today's.
    for dir in ["metrics", "output", "stored"] {
        let _ = fs::remove_dir_all(format!("{}/release/{dir}", env!("CARGO_TARGET_TMPDIR")));
    }
    play().await?;
    queues::play().await?;
    for release in RELEASES {
        let holds =
            |file: &str, facts: fn(&str) -> Result<Facts>| release.holds(file, &recorded(file)?, facts);
        for service in release.list("metrics")? {
            holds(&format!("metrics/{service}.txt"), metrics)?;
        }
        for name in release.list("output")? {
            holds(&format!("output/{name}.json"), |text| Ok(fields(&serde_json::from_str(text)?)))?;
        }
        holds(STORED, annotations)?;
    }
    for release in &RELEASES[1..] {
        release.holds(queues::STORED, &recorded(queues::STORED)?, annotations)?;
    }
    Ok(())
}
