//! From a machine's idle capacity to a bound pod, and what happens when one of the services in between stops.

use std::{fs, os::unix::net::UnixListener, time::Duration};

use anyhow::Result;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::{
    informer::{informer_service_client::InformerServiceClient, *},
    reclaimer::{GetOfferRequest, reclaimer_service_client::ReclaimerServiceClient},
    reporter::{ListPluginsRequest, PluginState, reporter_service_client::ReporterServiceClient},
};

use crate::harness::*;

fn reclaimed(name: &str, millicpu: i64) -> Value {
    pod(name, json!({RECLAIMED_MILLICPU: millicpu.to_string()}))
}

#[tokio::test]
async fn this_machines_idle_memory_reaches_a_pod_whatever_order_things_start_in() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.create(pod("batch", json!({RECLAIMED_MEMORY: "1Mi"}))).await?;
    let _scheduler = cluster.start("scheduler", &[])?;
    cluster.admin_shows("scheduler", "/readyz", "waiting for a leading cache").await?;
    let _reclaimer =
        cluster.start("reclaimer", &["--memory-reclaim-threshold-percent", "100", "--mode", "unenforced"])?;
    cluster.admin_shows("reclaimer", "/readyz", "waiting for a usage sample").await?;
    let _others =
        [cluster.start("cache", &[])?, cluster.start("reporter", &[])?, cluster.start("informer", &[])?];

    // No CRD, no Node and no kubelet: the machine is measured all the same.
    cluster.ready("reclaimer").await?;
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let total = meminfo.split_whitespace().nth(1).unwrap().parse::<i64>()? * 1024;
    let mut reclaimer = ReclaimerServiceClient::new(cluster.channel("reclaimer").await?);
    let memory = reclaimer.get_offer(GetOfferRequest {}).await?.into_inner().memory_bytes.unwrap();
    assert_eq!((memory.capacity, memory.idle), (total, total - memory.system));
    assert!(memory.system > 0 && memory.offered > 0, "{memory:?}");
    cluster.waits("batch", "Unschedulable").await?;

    let node = ullage_sandbox::SimulatedNode::new(NODE).resource("memory", &total.to_string());
    cluster.sandbox.create_nodes(&[node]).await?;
    cluster.waits("batch", "InsufficientReclaimed").await?;
    cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
    assert_eq!(cluster.bound("batch").await?, NODE);

    let size = json!({"propertyName": "memory", "propertyQuantity": total.to_string()});
    let cnr = cluster
        .cnr_where("the machine's size", |cnr| cnr["spec"]["nodeResourceProperties"][1] == size)
        .await?;
    assert_eq!(cnr["metadata"]["ownerReferences"][0]["name"], NODE);
    let mut informer = InformerServiceClient::new(cluster.channel("informer").await?);
    assert!(informer.has_synced(HasSyncedRequest {}).await?.into_inner().synced);
    assert_eq!(
        informer.get_node(GetNodeRequest {}).await?.into_inner().node.unwrap().capacity["memory"],
        total
    );
    let seen = async || Ok(informer.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods.pop());
    let meta = eventually("the informer to see the pod", seen).await?;
    assert_eq!(
        (meta.key.as_str(), meta.reclaimed, meta.requests[RECLAIMED_MEMORY]),
        ("default/batch", true, 1 << 20)
    );
    Ok(())
}

#[tokio::test]
async fn the_offer_follows_the_formula_and_bounds_what_is_placed() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    fs::create_dir(cluster.path("plugins"))?;
    let _hung_plugin = UnixListener::bind(cluster.path("plugins/a-hung.sock"))?;
    let _services = (cluster.start_node_services(&host)?, cluster.start_scheduling()?);
    cluster.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU)).await?;

    // Nothing measures this pod, so it counts its request.
    cluster.create(pod("service", json!({"cpu": "2"}))).await?;
    cluster.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU - 2000)).await?;
    cluster.create(reclaimed("fits", HostTree::IDLE_MILLICPU - 2000)).await?;
    cluster.bound("fits").await?;
    cluster.create(reclaimed("later", 1)).await?;
    cluster.waits("later", "InsufficientReclaimed").await?;
    cluster.remove("service").await?;
    cluster.bound("later").await?;
    Ok(())
}

#[tokio::test]
async fn reclaimed_capacity_goes_with_any_node_service_and_ordinary_pods_go_on() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let [mut informer, mut reclaimer, mut reporter] = cluster.start_node_services(&host)?;
    let _scheduling = cluster.start_scheduling()?;
    let offers = async |millicpu| cluster.offers(RECLAIMED_MILLICPU, millicpu).await;
    offers(Some(HostTree::IDLE_MILLICPU)).await?;

    informer.kill();
    offers(Some(0)).await?;
    let _informer = cluster.start("informer", &["--host-root", host.root()])?;
    offers(Some(HostTree::IDLE_MILLICPU)).await?;

    reclaimer.kill();
    offers(None).await?;
    let mut client = ReporterServiceClient::new(cluster.channel("reporter").await?);
    let plugins = client.list_plugins(ListPluginsRequest {}).await?.into_inner().plugins;
    let states: Vec<_> = plugins.iter().map(|plugin| (plugin.name.as_str(), plugin.state())).collect();
    assert_eq!(
        states,
        [
            ("ullage-reclaimer", PluginState::Failing),
            ("ullage-system", PluginState::Live),
            ("ullage-topology", PluginState::Live)
        ]
    );
    let _reclaimer = cluster.start("reclaimer", &[])?;
    offers(Some(HostTree::IDLE_MILLICPU)).await?;

    // The object still reports capacity, but its Lease is stale.
    reporter.terminate(DRAIN).await?;
    cluster.create(pod("ordinary", json!({"memory": "1Mi"}))).await?;
    cluster.bound("ordinary").await?;
    cluster.create(reclaimed("batch", 1)).await?;
    cluster.waits("batch", "InsufficientReclaimed").await?;
    offers(Some(HostTree::IDLE_MILLICPU)).await?;
    let _reporter = cluster.start("reporter", &[])?;
    cluster.bound("batch").await?;
    Ok(())
}

#[tokio::test]
async fn the_reporter_repairs_its_object_and_keeps_reports_over_a_restart() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let [informer, reclaimer, reporter] = cluster.start_node_services(&host)?;
    let has_properties = |cnr: &Value| cnr["spec"]["nodeResourceProperties"][0]["propertyQuantity"] == "8";
    cluster.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU)).await?;
    cluster.cnrs().delete(NODE, &Default::default()).await?;
    cluster.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU)).await?;

    let edit = json!({"metadata": {"labels": {"theirs": "x"}}, "spec": {"nodeResourceProperties": []}});
    cluster.cnrs().patch(NODE, &PatchParams::default(), &Patch::Merge(edit)).await?;
    let cnr = cluster.cnr_where("the properties to be put back", has_properties).await?;
    assert_eq!(cnr["metadata"]["labels"]["theirs"], "x");

    until("a checkpoint", async || {
        Ok(fs::read_to_string(cluster.path("state/reports.json"))
            .is_ok_and(|text| text.contains("ullage-system")))
    })
    .await?;
    drop((reporter, informer, reclaimer));
    let _reporter = cluster.start("reporter", &["--plugin-grace", "8s"])?;
    assert!(has_properties(&cluster.offers(RECLAIMED_MILLICPU, None).await?));
    cluster.cnr_where("the grace to end", |cnr| !has_properties(cnr)).await?;
    Ok(())
}

#[tokio::test]
async fn in_observe_mode_nothing_is_offered() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let _informer = cluster.start("informer", &["--host-root", host.root()])?;
    let _reclaimer = cluster.start("reclaimer", &["--mode", "observe"])?;
    let term =
        |name, value| format!(r#"ullage_reclaimer_terms{{resource="millicpu",term="{name}"}} {value}"#);
    cluster.admin_shows("reclaimer", "/metrics", &term("idle", HostTree::IDLE_MILLICPU)).await?;
    cluster.admin_shows("reclaimer", "/metrics", &term("offered", 0)).await?;
    assert!(!fs::exists(cluster.path("plugins/ullage-reclaimer.sock"))?);
    Ok(())
}

#[tokio::test]
async fn an_unsampled_report_is_one_write_and_at_rest_there_are_none() -> Result<()> {
    let mut cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let collector = ullage_sandbox::Collector::start().await?;
    cluster.env = vec![
        ("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint()),
        ("OTEL_TRACES_SAMPLER", "always_off".into()),
    ];
    let _services = (cluster.start_node_services(&host)?, cluster.start_scheduling()?);
    cluster.create(pod("huge", json!({"cpu": "999"}))).await?;
    cluster.waits("huge", "Unschedulable").await?;
    until("its event", async || Ok(cluster.writes("events").await? > 0)).await?;
    cluster.cnr_where("the properties", |cnr| cnr["spec"]["nodeResourceProperties"].is_array()).await?;
    cluster.offers(RECLAIMED_MEMORY, Some(HostTree::IDLE_MEMORY)).await?;
    until("the zones", async || Ok(cluster.writes("noderesourcetopologies").await? > 0)).await?;
    let writes = async || -> Result<_> {
        Ok([
            cluster.writes("customnoderesources").await?,
            cluster.writes("noderesourcetopologies").await?,
            cluster.writes("pods").await?,
            cluster.writes("events").await?,
        ])
    };
    let [reports, zones, pods, events] = writes().await?;

    host.use_memory_gib(4)?;
    let cnr = cluster.offers(RECLAIMED_MEMORY, Some(HostTree::IDLE_MEMORY - (4 << 30))).await?;
    // Long enough for several samples and a poll of each plugin.
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!(writes().await?, [reports + 1, zones, pods, events]);
    assert_eq!(cnr["metadata"]["annotations"].get(ullage_k8s::annotations::TRACEPARENT), None);
    assert!(collector.spans().is_empty());
    Ok(())
}
