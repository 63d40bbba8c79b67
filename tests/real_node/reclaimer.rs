//! All five services beside a real kubelet under the quota policy, with batch pods and a service that really compete.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::informer::{informer_service_client::InformerServiceClient, *};
use ullage_sandbox::{Process, real_node::RealNode};

use super::{delete, isolated, reaches, real_pod};
use crate::harness::*;

/// Every pod sees this directory at the same path, and acts on the files that the test makes there.
const SIGNALS: &str = "/run/signals";
const ASKED: i64 = 200;
/// The control plane runs on the node too, so the defaults would leave little.
const HIGH_THRESHOLDS: [&str; 8] = [
    "--cpu-policy",
    "quota",
    "--cpu-reclaim-threshold-percent",
    "85",
    "--cpu-suppress-threshold-percent",
    "85",
    "--growth-window",
    "2s",
];
const CLASSES: &str = "
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: lowest}, value: -30}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: low}, value: -20}
";

struct Rig {
    cluster: Cluster,
    node: RealNode,
    reclaimer: Process,
}

/// One test, because a kubelet is slow to start.
#[tokio::test]
#[ignore = "tier real-node: needs root and cgroup v1"]
async fn batch_work_gets_idle_capacity_and_gives_it_back() -> Result<()> {
    isolated(async || {
        let cluster = Cluster::bare().await?;
        cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
        fs::create_dir_all(SIGNALS)?;
        let node = RealNode::start(&cluster.sandbox, NODE, []).await?;
        let _informer = cluster.start("informer", &[])?;
        let mut reporter = cluster.start("reporter", &[])?;
        let _scheduling = cluster.start_scheduling()?;
        let rig = &mut Rig { reclaimer: cluster.start("reclaimer", &HIGH_THRESHOLDS)?, cluster, node };

        rig.pods_are_limited_to_their_requests().await?;
        rig.a_busy_service_cuts_batch_work_until_it_rests().await?;
        rig.node.restart_kubelet(&rig.cluster.sandbox).await?;
        rig.restart_reclaimer(&[])?;
        rig.a_busy_service_cuts_batch_work_until_it_rests().await?;
        rig.turning_reclaim_off_restores_the_kubelets_limits().await?;
        rig.memory_pressure_evicts_one_pod_and_without_an_api_server_kills_it().await?;

        rig.restart_reclaimer(&[])?;
        rig.run(batch("before-1", 1, 32 << 20, "sleep 1d")).await?;
        rig.reclaimer.kill();
        rig.cluster.offers(RECLAIMED_MILLICPU, None).await?;
        rig.only_ordinary_pods_are_placed(1).await?;
        rig.restart_reclaimer(&[])?;
        rig.cluster.bound("waits-1").await?;
        // After a SIGKILL it is the same, once its Lease has lapsed.
        reporter.terminate(DRAIN).await?;
        rig.only_ordinary_pods_are_placed(2).await
    })
    .await
}

/// For Ullage to place.
fn scheduled(name: &str, resources: Value, script: &str) -> Value {
    let mut pod = real_pod(name, resources, script);
    let spec = &mut pod["spec"];
    spec["nodeName"] = Value::Null;
    spec["schedulerName"] = "ullage".into();
    spec["volumes"] = json!([{"name": "signals", "hostPath": {"path": SIGNALS}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "signals", "mountPath": SIGNALS}]);
    pod
}

fn batch(name: &str, millicpu: i64, bytes: i64, script: &str) -> Value {
    let limits = json!({RECLAIMED_MILLICPU: millicpu.to_string(), RECLAIMED_MEMORY: bytes.to_string()});
    scheduled(name, json!({"limits": limits}), script)
}

/// Takes so much memory once the file `signal` exists, and keeps it.
fn holding(bytes: i64, signal: &str) -> String {
    let hold = format!("dd if=/dev/zero bs={}k count=1 | sleep 1d", bytes >> 10);
    format!("until [ -e {SIGNALS}/{signal} ]; do sleep 0.2; done; {hold}")
}

fn signal(name: &str) -> Result<()> {
    Ok(fs::write(Path::new(SIGNALS).join(name), "")?)
}

pub(super) fn number(controller: &str, dir: &str, file: &str) -> Result<i64> {
    Ok(fs::read_to_string(format!("/sys/fs/cgroup/{controller}/{dir}/{file}"))?.trim().parse()?)
}

/// In millicores. Below zero is none.
pub(super) fn quota(dir: &str) -> Result<i64> {
    Ok(number("cpu", dir, "cpu.cfs_quota_us")?.div_euclid(100))
}

fn used(sample: &WatchUsageResponse, name: &str) -> Option<Amounts> {
    sample
        .pods
        .iter()
        .find(|it| it.pod.as_ref().is_some_and(|pod| pod.key == format!("default/{name}")))?
        .used
}

impl Rig {
    fn restart_reclaimer(&mut self, more: &[&str]) -> Result<()> {
        self.reclaimer.kill();
        self.reclaimer = self.cluster.start("reclaimer", &[&HIGH_THRESHOLDS, more].concat())?;
        Ok(())
    }

    async fn run(&self, pod: Value) -> Result<()> {
        let name = pod["metadata"]["name"].as_str().context("no name")?.to_owned();
        self.cluster.create(pod).await?;
        reaches(&self.cluster, &name, "Running").await.map(drop)
    }

    async fn informer(&self) -> Result<InformerServiceClient<tonic::transport::Channel>> {
        Ok(InformerServiceClient::new(self.cluster.channel("informer").await?))
    }

    async fn meta(&self, name: &str) -> Result<PodMeta> {
        eventually(&format!("the cgroups of {name}"), async || {
            let pods = self.informer().await?.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods;
            let has_cgroups =
                |pod: &PodMeta| pod.containers.last().is_some_and(|it| !it.cgroup_dir.is_empty());
            Ok(pods.into_iter().find(|pod| pod.key == format!("default/{name}") && has_cgroups(pod)))
        })
        .await
    }

    async fn sample_where(
        &self,
        what: &str,
        is_right: impl Fn(&WatchUsageResponse) -> bool,
    ) -> Result<WatchUsageResponse> {
        let mut samples = self.informer().await?.watch_usage(WatchUsageRequest {}).await?.into_inner();
        eventually(what, async || Ok(samples.message().await?.filter(&is_right))).await
    }

    async fn have_their_share(&self) -> Result<[String; 2]> {
        let dirs = [self.meta("plain").await?.cgroup_dir, self.meta("burstable").await?.cgroup_dir];
        until("the batch pods to have their share", async || {
            Ok([quota(&dirs[0])?, quota(&dirs[1])?] == [ASKED; 2])
        })
        .await?;
        Ok(dirs)
    }

    async fn pods_are_limited_to_their_requests(&self) -> Result<()> {
        // Its second container has a limit above the pod's quota, and starts only once that could have been set.
        let mut burstable = batch("burstable", ASKED, 64 << 20, "yes >/dev/null");
        let main = &mut burstable["spec"]["containers"][0];
        main["resources"]["requests"] = json!({"cpu": "500m"});
        main["resources"]["limits"]["cpu"] = "1".into();
        let image = main["image"].clone();
        burstable["spec"]["initContainers"] =
            json!([{"name": "first", "image": image, "command": ["sleep", "3"]}]);
        self.cluster.create(batch("greedy", 10, 32 << 20, &holding(100 << 20, ""))).await?;
        self.run(batch("plain", ASKED, 64 << 20, "yes >/dev/null")).await?;
        self.run(burstable).await?;
        self.run(scheduled("bystander", json!({}), "sleep 1d")).await?;
        let spin = format!("while :; do while [ -e {SIGNALS}/busy ]; do :; done; sleep 0.1; done");
        let cpus = std::thread::available_parallelism()?;
        let script = format!("for _ in $(busybox seq {cpus}); do {spin} & done; wait");
        self.run(scheduled("service", json!({"requests": {"cpu": "500m"}}), &script)).await?;

        for dir in self.have_their_share().await? {
            assert_eq!(number("memory", &dir, "memory.limit_in_bytes")?, 64 << 20);
            let start = Instant::now();
            let before = number("cpuacct", &dir, "cpuacct.usage")?;
            sleep(Duration::from_secs(2)).await;
            let millicpu =
                (number("cpuacct", &dir, "cpuacct.usage")? - before) / start.elapsed().as_micros() as i64;
            assert!((1..ASKED * 5 / 4).contains(&millicpu), "{millicpu}");
        }
        // The kernel stops it if its limit came first, and otherwise the reclaimer does.
        until("the greedy pod to be stopped", async || {
            let Some(pod) = self.cluster.pods().get_opt("greedy").await? else { return Ok(true) };
            let dir =
                format!("/sys/fs/cgroup/memory/kubepods/besteffort/pod{}", pod.uid().unwrap_or_default());
            let refused =
                fs::read_to_string(format!("{dir}/memory.failcnt")).is_ok_and(|count| count != "0\n");
            Ok(refused || json!(pod)["status"]["phase"] == "Failed")
        })
        .await?;
        self.cluster.remove("greedy").await.ok();
        Ok(())
    }

    /// Time is counted in samples, which come a second apart, so that a slow machine does not fail it.
    async fn a_busy_service_cuts_batch_work_until_it_rests(&self) -> Result<()> {
        let dirs = self.have_their_share().await?;
        let mut samples = self.informer().await?.watch_usage(WatchUsageRequest {}).await?.into_inner();
        samples.message().await?;
        signal("busy")?;
        for _ in 0..2 {
            samples.message().await?;
        }
        let is_cut = || anyhow::Ok(quota(&dirs[0])? <= ASKED / 2 && quota(&dirs[1])? <= ASKED / 2);
        tokio::select! {
            cut = until("the cut", async || is_cut()) => cut?,
            _ = samples.message() => anyhow::bail!("two samples did not cut the batch work"),
        }

        // Nothing more is admitted, nothing is evicted, and no other cgroup is touched.
        self.cluster.offers(RECLAIMED_MILLICPU, Some(0)).await?;
        let others = [self.meta("service").await?.cgroup_dir, self.meta("bystander").await?.cgroup_dir];
        for dir in others.iter().map(String::as_str).chain(["kubepods/besteffort", "kubepods/burstable"]) {
            assert!(quota(dir)? < 0, "{dir}");
        }
        fs::remove_file(Path::new(SIGNALS).join("busy"))?;
        self.have_their_share().await.map(drop)
    }

    async fn turning_reclaim_off_restores_the_kubelets_limits(&self) -> Result<()> {
        let dirs = self.have_their_share().await?;
        self.cluster.set_thresholds(json!({"enable": false})).await?;
        self.cluster.offers(RECLAIMED_MEMORY, Some(0)).await?;
        let main = self.meta("burstable").await?.containers.pop().context("no container")?.cgroup_dir;
        assert_eq!([quota(&dirs[0])?, quota(&dirs[1])?, quota(&main)?], [-1, -1, 1000]);
        assert!(number("memory", &dirs[0], "memory.limit_in_bytes")? > 1 << 60);
        self.cluster.set_thresholds(json!({})).await?;
        self.have_their_share().await?;
        delete(&self.cluster, &["plain", "burstable", "service"]).await
    }

    /// The node is the whole machine, so sizes and thresholds are in hundredths of it, from what it uses now.
    async fn memory_pressure_evicts_one_pod_and_without_an_api_server_kills_it(&mut self) -> Result<()> {
        self.cluster.kubectl_apply(CLASSES).await?;
        let percent =
            self.sample_where("a sample", |_| true).await?.capacity.context("no capacity")?.memory_bytes
                / 100;
        for (name, class) in [("worker", "low"), ("driver", "lowest")] {
            let mut pod = batch(name, 500, 5 * percent, &holding(4 * percent, ""));
            pod["spec"]["priorityClassName"] = class.into();
            pod["metadata"]["labels"]["spark-role"] = name.into();
            self.run(pod).await?;
        }
        for (name, bytes) in [("first", percent * 3), ("second", percent * 4)] {
            let mut pod = scheduled(name, json!({}), &holding(bytes, name));
            pod["spec"]["priorityClassName"] = "lowest".into();
            self.run(pod).await?;
        }
        let holds =
            |sample: &_, name, bytes| used(sample, name).is_some_and(|used| used.memory_bytes >= bytes);
        let level = |sample: WatchUsageResponse| sample.used.unwrap_or_default().memory_bytes / percent;
        let are_full = |sample: &_| {
            holds(sample, "worker", 4 * percent - 4096) && holds(sample, "driver", 4 * percent - 4096)
        };
        let now = level(self.sample_where("the batch pods to fill up", are_full).await?);
        self.cluster
            .set_thresholds(
                json!({"memoryEvictThresholdPercent": now + 2, "memoryEvictLowerPercent": now + 1}),
            )
            .await?;
        signal("first")?;
        let events = self.cluster.events("worker", "Evicted").await?;
        assert!(
            events[0].contains(&format!("its threshold is {}%; this reclaimed pod uses", now + 2)),
            "{events:?}"
        );
        until("the worker to go", async || Ok(self.cluster.pods().get_opt("worker").await?.is_none()))
            .await?;

        self.sample_where("its memory to be free", |sample| used(sample, "worker").is_none()).await?;
        assert!(self.cluster.pods().get("driver").await?.metadata.deletion_timestamp.is_none());
        self.cluster.set_thresholds(json!({})).await?;
        let is_unset = |sample: &WatchUsageResponse| {
            sample.thresholds.clone().unwrap_or_default() == Thresholds::default()
        };
        self.sample_where("the old thresholds to be forgotten", is_unset).await?;
        self.cluster.sandbox.kill_api_server();
        // That frees more than a hundredth of a small machine.
        let mut samples = self.informer().await?.watch_usage(WatchUsageRequest {}).await?.into_inner();
        for _ in 0..2 {
            samples.message().await?;
        }
        let now = level(samples.message().await?.context("no sample")?);
        let [evict, kill] = [1, 2].map(|more| (now + more).to_string());
        self.restart_reclaimer(&[
            "--memory-evict-threshold-percent",
            &evict,
            "--memory-kill-threshold-percent",
            &kill,
        ])?;
        signal("second")?;
        let is_over = |sample: &_| holds(sample, "second", 2 * percent) && !holds(sample, "driver", percent);
        assert!(holds(&self.sample_where("the driver to be killed", is_over).await?, "first", 2 * percent));
        self.cluster.sandbox.restart_api_server().await?;
        assert!(self.cluster.events("driver", "Killed").await?[0].starts_with("memory is running out"));
        for name in ["first", "second", "bystander"] {
            assert!(reaches(&self.cluster, name, "Running").await?.metadata.deletion_timestamp.is_none());
        }
        Ok(())
    }

    async fn only_ordinary_pods_are_placed(&self, round: u8) -> Result<()> {
        self.run(scheduled(&format!("ordinary-{round}"), json!({}), "sleep 1d")).await?;
        let name = format!("waits-{round}");
        self.cluster.create(batch(&name, 1, 32 << 20, "sleep 1d")).await?;
        self.cluster.waits(&name, "InsufficientReclaimed").await.map(drop)
    }
}
