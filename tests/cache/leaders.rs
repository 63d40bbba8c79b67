//! What an old leader did, or goes on doing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use ullage_k8s::{Event, Pod, Watch};

use super::*;

const SHORT_LEASE: [&str; 2] = ["--lease-duration", "5s"];

/// A leader called `first`, a standby called `second` and a scheduler for both.
async fn two_caches(cluster: &Cluster, proxy: &Proxy) -> Result<[Process; 3]> {
    let first = cluster.start_cache_behind(proxy, "first", &SHORT_LEASE)?;
    cluster.admin_shows("first", "/metrics", "ullage_cache_leading 1").await?;
    let second = cluster.start_cache_behind(proxy, "second", &SHORT_LEASE)?;
    cluster.ready("second").await?;
    let caches = format!("{},{}", cluster.addr("first"), cluster.addr("second"));
    Ok([first, second, cluster.run("scheduler", &["scheduler", "--cache", &caches])?])
}

#[tokio::test]
async fn a_standby_whose_watch_lags_catches_up_without_a_list_and_does_not_fill_the_node_again() -> Result<()>
{
    let cluster = Cluster::with_node().await?;
    watches::create_many(&cluster).await?;
    let proxy = Proxy::start(&cluster.sandbox).await?;
    let lists = Arc::new(Mutex::new(BTreeMap::new()));
    let noted = lists.clone();
    proxy.set_rule(move |call| {
        if call.path.contains("limit=500") && !call.path.contains("continue=") {
            let kind = call.path.split('?').next().unwrap().to_owned();
            *noted.lock().unwrap().entry((call.client.clone(), kind)).or_insert(0) += 1;
        }
        Treatment::Pass
    });
    let mut later = taking("later", 8);
    later["spec"]["nodeSelector"] = json!({"open": "yes"});
    cluster.create(later).await?;
    let [mut first, _second, _scheduler] = two_caches(&cluster, &proxy).await?;
    until("the standby's watch", async || {
        Ok(proxy.set_flow(Flow::Silent, |call| call.client == "second" && call.watches("pods")) > 0)
    })
    .await?;
    cluster.create(taking("filler", 8)).await?;
    cluster.bound("filler").await?;

    first.kill();
    let nodes = Api::<k8s_openapi::api::core::v1::Node>::all(cluster.sandbox.client());
    nodes
        .patch(NODE, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"labels": {"open": "yes"}}})))
        .await?;
    until("the new leader's verdict", async || {
        Ok(cluster.waits("later", "Unschedulable").await?.contains("insufficient cpu"))
    })
    .await?;
    let lists = lists.lock().unwrap();
    let of_pods = lists.keys().filter(|(_, kind)| kind == "/api/v1/pods").map(|(cache, _)| cache);
    assert_eq!(Vec::from_iter(of_pods), ["first", "second"]);
    // This version does not serve Kubernetes' own PodGroups or DeviceTaintRules, and a new leader lists claims that fit in one page.
    let may_repeat = |kind: &str| {
        kind.contains("/scheduling.k8s.io/") && kind.ends_with("/podgroups")
            || ["/devicetaintrules", "/resourceclaims"].iter().any(|it| kind.ends_with(it))
    };
    assert!(lists.iter().all(|((_, kind), &count)| count == 1 || may_repeat(kind)), "{lists:#?}");
    Ok(())
}

#[tokio::test]
async fn a_watch_that_cannot_prove_that_it_has_caught_up_lists() -> Result<()> {
    let cluster = Cluster::bare().await?;
    watches::create_many(&cluster).await?;
    let proxy = Proxy::start(&cluster.sandbox).await?;
    let config = kube::config::Kubeconfig::read_from(proxy.kubeconfig("watch")?)?;
    let mut watch = Watch::<Pod>::all(
        &kube::Config::from_custom_kubeconfig(config, &Default::default()).await?.try_into()?,
    );
    while !matches!(watch.next().await, Event::Synced) {}
    proxy.set_rule(|call| if call.watches("pods") { Treatment::Refuse(429) } else { Treatment::Pass });
    cluster.create(taking("unseen", 1)).await?;
    watch.catch_up();
    let mut added = Vec::new();
    loop {
        match tokio::time::timeout(PATIENCE, watch.next()).await? {
            Event::Added(pod) => added.push(pod.name),
            Event::Synced => break,
            _ => {}
        }
    }
    assert_eq!(added, ["unseen"]);
    Ok(())
}

#[tokio::test]
async fn a_frozen_leaders_late_bind_is_counted_and_its_excess_evicted() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let proxy = Proxy::start(&cluster.sandbox).await?;
    let frozen = Gate::default();
    let gate = frozen.clone();
    proxy.set_rule(move |call| {
        if call.client == "first" && call.binding().is_some() {
            Treatment::Hold(gate.clone())
        } else {
            Treatment::Pass
        }
    });
    let [mut first, _second, _scheduler] = two_caches(&cluster, &proxy).await?;
    cluster.kubectl_apply(r#"{"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}"#).await?;
    cluster.create(taking("late", 8)).await?;
    frozen.reached_by(1).await?;
    first.freeze()?;
    let mut urgent = taking("urgent", 8);
    urgent["spec"]["priorityClassName"] = "high".into();
    cluster.create(urgent).await?;
    cluster.bound("urgent").await?;

    first.thaw()?;
    frozen.open(Treatment::Pass);
    assert!(cluster.events("late", "LateBind").await?[0].ends_with("took the node past its cpu"));
    cluster.is_gone("late").await?;
    cluster.admin_shows("second", "/metrics", "ullage_cache_late_binds_total{outcome=\"undone\"} 1").await?;
    cluster.admin_shows("first", "/metrics", "ullage_cache_leading 0").await?;
    cluster.bound("urgent").await.map(drop)
}

#[tokio::test]
async fn a_leader_that_cannot_renew_its_lease_stops_sending_binds() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let proxy = Proxy::start(&cluster.sandbox).await?;
    let binds = Gate::default();
    let _services =
        [cluster.start_cache_behind(&proxy, "cache", &SHORT_LEASE)?, cluster.start("scheduler", &[])?];
    // The bind fails in a way that has it sent again and again.
    binds.open(Treatment::Refuse(503));
    let rule = |is_cut_off: bool, gate: Gate| {
        move |call: &loadtest::proxy::Call| match call.binding() {
            Some(_) => Treatment::Hold(gate.clone()),
            None if is_cut_off && call.path.contains("/leases/ullage-cache") => Treatment::Refuse(503),
            None => Treatment::Pass,
        }
    };
    proxy.set_rule(rule(false, binds.clone()));
    cluster.create(taking("p", 1)).await?;
    binds.reached_by(1).await?;
    proxy.set_rule(rule(true, binds));
    cluster.admin_shows("cache", "/metrics", "ullage_cache_leading 0").await?;

    let after = Gate::default();
    proxy.set_rule(rule(true, after.clone()));
    let longest_pause = std::time::Duration::from_secs(6);
    assert!(
        tokio::time::timeout(longest_pause, after.reached_by(1)).await.is_err(),
        "it sent a bind without a Lease"
    );
    proxy.set_rule(|_| Treatment::Pass);
    cluster.bound("p").await.map(drop)
}
