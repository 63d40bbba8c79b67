//! The informer beside a real kubelet, with every path left at its default.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tonic::transport::Channel;
use ullage_proto::informer::{informer_service_client::InformerServiceClient, *};
use ullage_sandbox::real_node::{KUBELET_CA, RealNode};

use super::{delete, isolated, reaches, real_pod};
use crate::harness::*;

type Informer = InformerServiceClient<Channel>;

const SLEEP: &str = "sleep 1d";
const SAMPLES: usize = 10;

/// One test, because a kubelet is slow to start.
#[tokio::test]
#[ignore = "tier real-node: needs root and cgroup v1"]
async fn the_informer_agrees_with_the_kubelet_and_the_kernel() -> Result<()> {
    isolated(async || {
        let cluster = Cluster::bare().await?;
        let settings = [("cpuManagerPolicy", json!("static")), ("reservedSystemCPUs", json!("0"))];
        let mut node = RealNode::start(&cluster.sandbox, NODE, settings).await?;
        let _service = cluster.start("informer", &["--kubelet-ca", KUBELET_CA])?;
        let informer = &mut Informer::new(cluster.channel("informer").await?);

        settings_come_from_configz_or_else_the_file(&cluster, informer).await?;
        every_cgroup_is_the_one_that_the_kernel_has(&cluster, &node, informer).await?;
        a_pod_at_its_limit_reads_as_its_limit(&cluster, informer).await?;
        // A machine with two CPUs has only one to give.
        delete(&cluster, &["guaranteed", "burstable", "burner"]).await?;
        a_pinned_cpu_is_taken_until_its_pod_finishes(&cluster, informer).await?;
        a_pinned_cpu_outlasts_the_kubelet_but_not_its_pod(&cluster, &mut node, informer).await
    })
    .await
}

/// Limits alone make a pod Guaranteed.
fn guaranteed(cpu: &str) -> Value {
    json!({"limits": {"cpu": cpu, "memory": "64Mi"}})
}

async fn topology(informer: &mut Informer) -> Result<Topology> {
    informer.get_node_topo(GetNodeTopoRequest {}).await?.into_inner().topology.context("no topology")
}

async fn settings_come_from_configz_or_else_the_file(
    cluster: &Cluster,
    trusting: &mut Informer,
) -> Result<()> {
    let _service =
        cluster.run("wary", &["informer", "--node-name", NODE, "--listen", &cluster.addr("wary")])?;
    let wary = &mut Informer::new(cluster.channel("wary").await?);

    let served = eventually("settings from /configz", async || {
        Ok(topology(trusting).await?.kubelet.filter(|config| config.origin() == KubeletConfigOrigin::Configz))
    })
    .await?;
    assert!(served.location.ends_with(":10250/configz") && served.configz_error.is_empty(), "{served:?}");

    // Until the Node has been read, the reason is another.
    let written = eventually("a refusal of the kubelet's certificate", async || {
        Ok(topology(wary).await?.kubelet.filter(|config| config.configz_error.contains("certificate")))
    })
    .await?;
    assert!(written.configz_error.starts_with(&served.location), "{written:?}");
    assert_eq!(written.origin(), KubeletConfigOrigin::File);
    assert_eq!(written.location, "/var/lib/kubelet/config.yaml");

    // The file leaves the driver to the kubelet's default.
    assert_eq!((&*served.cgroup_driver, &*written.cgroup_driver), ("cgroupfs", ""));
    for config in [served, written] {
        assert_eq!((&*config.cpu_manager_policy, &*config.reserved_cpus), ("static", &[0][..]));
    }
    Ok(())
}

async fn every_cgroup_is_the_one_that_the_kernel_has(
    cluster: &Cluster,
    node: &RealNode,
    informer: &mut Informer,
) -> Result<()> {
    // Each container leaves its pod's name in its command line.
    let named = |name: &str, resources| real_pod(name, resources, &format!("{SLEEP}; : default/{name}"));
    cluster.create(named("guaranteed", guaranteed("100m"))).await?;
    cluster.create(named("burstable", json!({"requests": {"cpu": "10m"}}))).await?;
    cluster.create(named("best-effort", json!({}))).await?;
    let mirror = format!("static-{NODE}");
    let mut file = named(&mirror, json!({}));
    file["metadata"]["name"] = "static".into();
    node.add_static_pod(&serde_json::from_value(file)?)?;

    let expected = [
        ("guaranteed", "Guaranteed"),
        ("burstable", "Burstable"),
        ("best-effort", "BestEffort"),
        (&mirror, "BestEffort"),
    ];
    for (name, class) in expected {
        reaches(cluster, name, "Running").await?;
        let key = format!("default/{name}");
        let pod = eventually(&format!("the cgroups of {name}"), async || {
            let pods = informer.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods;
            let is_placed = |pod: &PodMeta| {
                !pod.cgroup_dir.is_empty()
                    && pod.containers.iter().all(|container| !container.cgroup_dir.is_empty())
            };
            Ok(pods.into_iter().find(|pod| pod.key == key && pod.phase == "Running" && is_placed(pod)))
        })
        .await?;
        assert_eq!(pod.qos_class, class);
        let [container] = &pod.containers[..] else { panic!("{pod:?}") };
        assert_eq!(Path::new(&container.cgroup_dir).parent(), Some(Path::new(&pod.cgroup_dir)));
        for controller in ["cpu", "cpuacct", "cpuset", "memory"] {
            let file = format!("/sys/fs/cgroup/{controller}/{}/cgroup.procs", container.cgroup_dir);
            let members = fs::read_to_string(&file).context(file)?;
            let is_its_own = |pid| {
                fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(&key))
            };
            assert!(members.lines().any(is_its_own), "{container:?} holds no process of {key}");
        }
    }
    let all = informer.get_all_pods(GetAllPodsRequest {}).await?.into_inner();
    assert_eq!(all.pods.len(), expected.len());
    assert_eq!(
        all.cgroups,
        Some(CgroupLayout {
            version: 1,
            driver: "cgroupfs".into(),
            pods_dir: "kubepods".into(),
            mount: "/sys/fs/cgroup".into()
        })
    );
    Ok(())
}

async fn a_pod_at_its_limit_reads_as_its_limit(cluster: &Cluster, informer: &mut Informer) -> Result<()> {
    cluster.create(real_pod("burner", guaranteed("200m"), "while :; do :; done")).await?;
    reaches(cluster, "burner", "Running").await?;
    let mut passes = informer.watch_usage(WatchUsageRequest {}).await?.into_inner();
    let mut samples = Vec::new();
    until("samples of the burner", async || {
        let pass = passes.message().await?.context("the usage stream ended")?;
        let is_burner = |usage: &PodUsage| usage.pod.as_ref().is_some_and(|pod| pod.key == "default/burner");
        samples.extend(pass.pods.into_iter().find(is_burner).and_then(|usage| usage.used));
        Ok(samples.len() == SAMPLES + 2)
    })
    .await?;
    // The first two passes may have begun before the container did.
    let samples = &samples[2..];
    let millicpu: Vec<_> = samples.iter().map(|used| used.millicpu).collect();
    let mean = millicpu.iter().sum::<i64>() / SAMPLES as i64;
    // The test runner would hide a `println!` of a test that passes.
    writeln!(io::stdout(), "a pod burning a limit of 200m reads {mean}m, the mean of {millicpu:?}")?;
    assert!((170..=230).contains(&mean));
    assert!(samples.iter().all(|used| (1..=64 << 20).contains(&used.memory_bytes)), "{samples:?}");
    Ok(())
}

/// Waits for the zones to hold these pods and no others, and for their CPUs to be all that is not available.
async fn zones_hold(informer: &mut Informer, pods: &[&str]) -> Result<Vec<NumaNode>> {
    let zones = eventually(&format!("the NUMA zones to hold {pods:?}"), async || {
        let zones = topology(informer).await?.numa_nodes;
        let pinned = zones.iter().flat_map(|zone| &zone.allocations).map(|allocation| &allocation.pod);
        let is_known =
            zones.iter().flat_map(|zone| &zone.resources).all(|resource| resource.available.is_some());
        Ok((is_known && pinned.eq(pods)).then_some(zones))
    })
    .await?;
    for zone in &zones {
        let cpu = zone.resources.iter().find(|resource| resource.name == "cpu").context("no cpu")?;
        let reserved = if zone.cpus.contains(&0) { 1000 } else { 0 };
        assert_eq!(cpu.allocatable, cpu.capacity - reserved, "{zone:?}");
        assert_eq!(cpu.available, Some(cpu.allocatable - 1000 * zone.allocations.len() as i64), "{zone:?}");
    }
    Ok(zones)
}

async fn a_pinned_cpu_is_taken_until_its_pod_finishes(
    cluster: &Cluster,
    informer: &mut Informer,
) -> Result<()> {
    zones_hold(informer, &[]).await?;
    let signals = cluster.path("signals");
    let mut pod = real_pod("job", guaranteed("1"), "until [ -e /signals/finish ]; do sleep 0.1; done");
    pod["spec"]["volumes"] =
        json!([{"name": "signals", "hostPath": {"path": signals, "type": "DirectoryOrCreate"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "signals", "mountPath": "/signals"}]);
    cluster.create(pod).await?;
    let uid = reaches(cluster, "job", "Running").await?.metadata.uid;

    let zones = zones_hold(informer, &["default/job"]).await?;
    let zone = zones.iter().find(|zone| !zone.allocations.is_empty()).unwrap();
    let allocation = &zone.allocations[0];
    let [cpu] = allocation.cpus[..] else { panic!("{zone:?}") };
    assert!(zone.cpus.contains(&cpu), "{zone:?}");
    assert_eq!((Some(&allocation.uid), allocation.resources["cpu"]), (uid.as_ref(), 1000));
    let cpuset = eventually("the cgroup of the pinned container", async || {
        let pods = informer.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods;
        let mut containers =
            pods.into_iter().filter(|pod| pod.key == "default/job").flat_map(|pod| pod.containers);
        Ok(containers.next().map(|container| container.cgroup_dir).filter(|dir| !dir.is_empty()))
    })
    .await?;
    assert_eq!(
        fs::read_to_string(format!("/sys/fs/cgroup/cpuset/{cpuset}/cpuset.cpus"))?,
        format!("{cpu}\n")
    );

    fs::write(format!("{signals}/finish"), "")?;
    reaches(cluster, "job", "Succeeded").await?;
    zones_hold(informer, &[]).await?;
    Ok(())
}

async fn a_pinned_cpu_outlasts_the_kubelet_but_not_its_pod(
    cluster: &Cluster,
    node: &mut RealNode,
    informer: &mut Informer,
) -> Result<()> {
    cluster.create(real_pod("server", guaranteed("1"), SLEEP)).await?;
    reaches(cluster, "server", "Running").await?;
    zones_hold(informer, &["default/server"]).await?;

    node.stop_kubelet();
    pod_resources_fail(informer, true).await?;
    zones_hold(informer, &["default/server"]).await?;
    node.restart_kubelet(&cluster.sandbox).await?;
    pod_resources_fail(informer, false).await?;
    zones_hold(informer, &["default/server"]).await?;

    delete(cluster, &["server"]).await?;
    zones_hold(informer, &[]).await?;
    Ok(())
}

async fn pod_resources_fail(informer: &mut Informer, fails: bool) -> Result<()> {
    until(&format!("the source pod_resources to have an error: {fails}"), async || {
        let sources = informer.has_synced(HasSyncedRequest {}).await?.into_inner().sources;
        Ok(sources.iter().any(|source| source.name == "pod_resources" && source.error.is_empty() != fails))
    })
    .await
}
