//! The `cgroup-v2` tier: the node services beside a real kubelet with the systemd driver, on Debian's kernel.
//!
//! The machine is emulated, so nothing here depends on how long something takes. `.ci/run cgroup-v2` installs what it needs.

use std::{env, fs, path::Path};

use anyhow::{Context, Result};
use kube::{ResourceExt, api::Patch};
use serde_json::{Value, json};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::real_node::VirtualNode;

use crate::{
    harness::*,
    real_node::{delete, reaches, real_pod},
};

const PODS: &str = "/sys/fs/cgroup/kubepods.slice";
const BURSTABLE: &str = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice";
const SPIN: &str = "while :; do :; done & while :; do :; done";

struct Rig {
    node: VirtualNode,
    cluster: Cluster,
}

/// One test, because the machine is slow to start.
#[tokio::test]
#[ignore = "tier cgroup-v2: needs QEMU and a Debian kernel"]
async fn batch_work_gives_way_on_cgroup_v2() -> Result<()> {
    let kernel = env::var("E2E_KERNEL").context("set E2E_KERNEL, as .ci/run cgroup-v2 does")?;
    let cluster = Cluster::bare().await?;
    cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
    let node = VirtualNode::start(&cluster.sandbox, NODE, Path::new(&kernel), []).await?;
    let rig = &mut Rig { node, cluster };
    let plugin = "--informer unix:/run/informer.sock --plugin-dir /run/plugins";
    for (service, flags) in [
        ("informer", "--listen unix:/run/informer.sock".to_owned()),
        ("reporter", format!("{plugin} --state-dir /run/reporter")),
        ("reclaimer", format!("{plugin} --admin 127.0.0.1:7114")),
    ] {
        let kubeconfig = rig.node.kubeconfig();
        let command =
            format!("{ULLAGE} {service} --node-name {NODE} --kubeconfig {} {flags}", kubeconfig.display());
        rig.node.start_service(service, &command).await?;
    }
    rig.weights_outlast_a_restart_and_a_resize_and_are_restored().await?;
    rig.a_small_guaranteed_service_has_batch_work_throttled().await?;
    rig.cache_is_taken_and_nobody_is_evicted().await
}

fn batch(requests: Value) -> Value {
    json!({"requests": requests, "limits": {RECLAIMED_MILLICPU: "100", RECLAIMED_MEMORY: "64Mi"}})
}

impl Rig {
    /// Runs pods that have the machine's files under `/host`, and returns their cgroups.
    async fn run<const N: usize>(&self, pods: [(&str, Value, &str); N]) -> Result<Vec<String>> {
        for (name, resources, script) in &pods {
            let mut pod = real_pod(name, resources.clone(), script);
            pod["spec"]["hostNetwork"] = true.into();
            pod["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
            pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
            self.cluster.create(pod).await?;
        }
        let mut dirs = Vec::new();
        for (name, ..) in pods {
            let pod = reaches(&self.cluster, name, "Running").await?;
            let uid = pod.uid().unwrap_or_default().replace('-', "_");
            dirs.push(
                match pod.status.and_then(|it| it.qos_class).unwrap_or_default().to_lowercase().as_str() {
                    "guaranteed" => format!("{PODS}/kubepods-pod{uid}.slice"),
                    class => format!("{PODS}/kubepods-{class}.slice/kubepods-{class}-pod{uid}.slice"),
                },
            );
        }
        Ok(dirs)
    }

    async fn shows(&mut self, files: &[(&str, &str, &str)]) -> Result<()> {
        let paths = Vec::from_iter(files.iter().map(|(dir, file, _)| format!("{dir}/{file}"))).join(" ");
        let (want, mut seen) = (Vec::from_iter(files.iter().map(|it| it.2)), String::new());
        let outcome = until(&format!("{paths} to be {want:?}"), async || {
            seen = self.node.run(&format!("sleep 0.5; cat {paths}")).await?;
            Ok(seen.lines().eq(want.iter().copied()))
        })
        .await;
        outcome.with_context(|| format!("they are {seen:?}"))
    }

    async fn metric(&mut self, series: &str) -> Result<f64> {
        let text = self.node.run("sleep 0.5; busybox wget -qO- http://127.0.0.1:7114/metrics").await?;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("ullage_reclaimer_{series} ")));
        Ok(value.map_or(Ok(0.0), str::parse)?)
    }

    /// The microseconds of CPU time that each cgroup uses in the same three seconds.
    async fn cpu_times(&mut self, dirs: &[&str]) -> Result<Vec<f64>> {
        let read = format!(
            "head -qn1 {}",
            Vec::from_iter(dirs.iter().map(|dir| format!("{dir}/cpu.stat"))).join(" ")
        );
        let text = self.node.run(&format!("{read}; sleep 3; {read}")).await?;
        let times = Vec::from_iter(text.split_whitespace().filter_map(|word| word.parse::<f64>().ok()));
        Ok(times.iter().zip(&times[dirs.len()..]).map(|(before, after)| after - before).collect())
    }

    async fn weights_outlast_a_restart_and_a_resize_and_are_restored(&mut self) -> Result<()> {
        let dirs = self
            .run([
                ("plain", batch(json!({})), "sleep 1d"),
                ("burstable", batch(json!({"cpu": "500m"})), "sleep 1d"),
                ("web", json!({"requests": {"cpu": "100m"}}), "sleep 1d"),
            ])
            .await?;
        let (plain, burstable, web) = (&*dirs[0], &*dirs[1], &*dirs[2]);
        let lowered = [
            (plain, "cpu.idle", "1"),
            (plain, "cpu.max", "max 100000"),
            (plain, "memory.max", "67108864"),
            (burstable, "cpu.idle", "1"),
            (web, "cpu.weight", "4"),
            (BURSTABLE, "cpu.weight", "51"),
        ];
        self.shows(&lowered).await?;
        self.node.run("systemctl restart node-kubelet").await?;
        let resize =
            json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]}});
        self.cluster
            .pods()
            .patch_subresource("resize", "burstable", &Default::default(), &Patch::Strategic(resize))
            .await?;
        until("the resize", async || {
            let status = &json!(self.cluster.pods().get("burstable").await?)["status"];
            Ok(status["containerStatuses"][0]["resources"]["requests"]["cpu"] == "1"
                && !status.to_string().contains("PodResize"))
        })
        .await?;
        self.shows(&lowered).await?;

        self.cluster.set_thresholds(json!({"enable": false})).await?;
        self.shows(&[
            (plain, "cpu.weight", "1"),
            (plain, "memory.max", "max"),
            (burstable, "cpu.idle", "0"),
            (burstable, "cpu.weight", "39"),
            (BURSTABLE, "cpu.weight", "43"),
        ])
        .await?;
        self.cluster.set_thresholds(json!({})).await?;
        delete(&self.cluster, &["plain", "burstable", "web"]).await
    }

    /// Its weight is only four times that of BestEffort pods, so pressure stall information has to protect it.
    async fn a_small_guaranteed_service_has_batch_work_throttled(&mut self) -> Result<()> {
        let ours = json!({"limits": {"cpu": "100m", "memory": "64Mi"}});
        let script = format!("until [ -e /host/run/busy ]; do sleep 1; done; {SPIN}");
        let dirs = self.run([("spinner", batch(json!({})), SPIN), ("small", ours, &script)]).await?;
        let (spinner, small) = (&*dirs[0], &*dirs[1]);
        // As under a kubelet with `cpuCFSQuota: false`.
        self.node
            .run(&format!(
                "for max in {small}/cpu.max {small}/*/cpu.max; do echo max >$max; done; touch /run/busy"
            ))
            .await?;
        let events = self.cluster.events(NODE, "ReclaimedPodsThrottled").await?;
        assert!(events[0].starts_with("default/small waits for CPU"), "{events:?}");
        until("the service to have 50 times the batch pod's CPU", async || {
            let times = self.cpu_times(&[small, spinner]).await?;
            Ok(times[0] > 50.0 * times[1])
        })
        .await?;
        delete(&self.cluster, &["small"]).await?;
        self.cluster.events(NODE, "ReclaimedPodsReleased").await?;
        self.shows(&[(spinner, "cpu.max", "max 100000")]).await?;
        delete(&self.cluster, &["spinner"]).await
    }

    async fn cache_is_taken_and_nobody_is_evicted(&mut self) -> Result<()> {
        let data = tempfile::NamedTempFile::new_in("/var/tmp")?;
        fs::File::create(&data)?.set_len(500 << 20)?;
        let read = format!("dd if=/host{} of=/dev/null bs=1M", data.path().display());
        let script = format!("{read}; {read}; busybox touch /host/run/read; sleep 1d");
        let unlimited = json!({"limits": {RECLAIMED_MILLICPU: "100"}});
        let dirs =
            self.run([("sleeper", batch(json!({})), "sleep 1d"), ("reader", unlimited, &script)]).await?;
        self.node.run("until [ -e /run/read ]; do sleep 1; done").await?;
        let mib = async |rig: &mut Self| -> Result<i64> {
            Ok(rig
                .node
                .run(&format!("sleep 0.5; cat {}/memory.current", dirs[1]))
                .await?
                .trim()
                .parse::<i64>()?
                >> 20)
        };
        assert!(mib(self).await? >= 500);

        // The node is past this threshold by about half of the reader's cache.
        let system = r#"terms{resource="memory_bytes",term="system"}"#;
        let before = self.metric(system).await?;
        let capacity = self.metric(r#"terms{resource="memory_bytes",term="capacity"}"#).await?;
        let percent = ((before + f64::from(300 << 20)) * 100.0 / capacity) as i64;
        self.cluster.set_thresholds(json!({"memoryEvictThresholdPercent": percent})).await?;
        self.cluster.events(NODE, "PageCacheReclaimed").await?;
        let left = mib(self).await?;
        // The kernel may take more than it is asked to.
        assert!((32..400).contains(&left), "{left}");
        self.shows(&[(&dirs[1], "memory.high", "max")]).await?;

        // What the reader leaves behind belongs to nobody.
        delete(&self.cluster, &["reader"]).await?;
        self.node.run("sleep 3").await?;
        assert!(self.metric(system).await? < before + f64::from(75 << 20));
        assert_eq!(self.metric(r#"evictions_total{outcome="evicted"}"#).await?, 0.0);
        reaches(&self.cluster, "sleeper", "Running").await.map(drop)
    }
}
