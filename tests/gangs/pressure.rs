//! Gangs on a cluster that is too small for all of them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use ullage_sandbox::{RUN_TIME_ANNOTATION, SimulatedNode};

use super::*;

fn two_nodes() -> Vec<SimulatedNode> {
    racks().split_off(3)
}

fn in_gang(group: &str, index: usize, size: usize, gpus: u32) -> Value {
    let mut pod = member(group, index, size, json!({GPU: gpus}));
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    pod
}

fn lasting(mut pod: Value, time: &str) -> Value {
    pod["metadata"]["annotations"][RUN_TIME_ANNOTATION] = time.into();
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

fn has_succeeded(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Succeeded"))
}

#[tokio::test]
async fn sixty_gangs_with_interleaved_pods_all_run_to_completion_on_two_nodes() -> Result<()> {
    let cluster = Cluster::bare().await?;
    let _kubelets = cluster.sandbox.simulate_nodes(two_nodes()).await?;
    let _services = cluster.start_scheduling()?;
    let size = |gang: usize| 1 + gang * 5 % 8;
    for index in 0..8 {
        for gang in (0..60).filter(|&gang| index < size(gang)) {
            cluster.create(lasting(in_gang(&format!("g{gang}"), index, size(gang), 1), "0s")).await?;
        }
    }
    let pods = eventually("every pod to succeed", async || {
        let pods = cluster.pods().list(&Default::default()).await?.items;
        for node in ["b1", "b2"] {
            let is_there = |pod: &&Pod| node_of(pod).as_deref() == Some(node) && !has_succeeded(pod);
            assert!(pods.iter().filter(is_there).count() <= 8, "{node} is overcommitted");
        }
        Ok(Some(pods).filter(|pods| pods.iter().all(has_succeeded)))
    })
    .await?;
    let mut commits = BTreeMap::new();
    for notes in pods.iter().map(ResourceExt::annotations) {
        let commit = &notes[annotations::COMMIT];
        assert_eq!(
            *commits.entry(&notes[annotations::GROUP]).or_insert(commit),
            commit,
            "a gang started in parts"
        );
    }
    assert_eq!((commits.len(), pods.len()), (60, (0..60).map(size).sum()));
    Ok(())
}

#[tokio::test]
async fn a_gang_that_does_not_fit_never_gets_a_single_bind_and_holds_up_no_plain_pod() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&two_nodes()).await?;
    let _services = cluster.start_scheduling()?;
    cluster.create(with_gpus("first", 7)).await?;
    cluster.bound("first").await?;
    for index in 0..10 {
        cluster.create(in_gang("ten", index, 10, 1)).await?;
    }
    assert!(cluster.waits("ten-9", "Unschedulable").await?.contains("fits 9 of the 10"));
    for round in (0..20).map(|round| format!("pair{round}")) {
        cluster.create(in_gang(&round, 0, 2, 8)).await?;
        cluster.create(in_gang(&round, 1, 2, 8)).await?;
    }
    cluster.waits("pair19-1", "Unschedulable").await?;
    cluster.create(with_gpus("plain", 8)).await?;
    cluster.bound("plain").await?;
    assert_eq!(cluster.pods().list(&Default::default()).await?.iter().filter_map(node_of).count(), 2);
    Ok(())
}

#[tokio::test]
async fn a_whole_cluster_gang_starts_behind_a_steady_stream_of_small_jobs() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&two_nodes()).await?;
    let _services = [cluster.start("cache", &["--reserve-after", "5s"])?, cluster.start("scheduler", &[])?];
    let small = |index: usize| format!("small-{index}");
    for index in 0..4 {
        cluster.create(with_gpus(&small(index), 4)).await?;
        cluster.bound(&small(index)).await?;
    }
    // The older gang could never fit, and must not get the reservation.
    for (gang, size) in [("huge", 3), ("whole", 2)] {
        for index in 0..size {
            cluster.create(in_gang(gang, index, size, 8)).await?;
        }
    }
    cluster.waits("whole-1", "Unschedulable").await?;

    // Each small job ends only once the next is waiting for its capacity, so the cluster is never empty by chance.
    let mut ended = 0;
    until("the gang to start", async || {
        let pods = cluster.pods().list(&Default::default()).await?;
        let running: Vec<_> =
            pods.iter().filter(|pod| node_of(pod).is_some()).map(ResourceExt::name_any).collect();
        if let Some(job) = running.iter().find(|name| name.starts_with("small")) {
            cluster.create(with_gpus(&small(4 + ended), 4)).await?;
            cluster.waits(&small(4 + ended), "Unschedulable").await.ok();
            cluster.remove(job).await?;
            ended += 1;
        }
        Ok(running == ["whole-0", "whole-1"])
    })
    .await?;
    let events = cluster.events("whole-0", "FailedScheduling").await?;
    assert!(
        events.iter().any(|event| event.starts_with("resources on 2 node(s) are reserved for this group")),
        "{events:?}"
    );
    cluster.admin_shows("cache", "/metrics", "ullage_cache_reservations_total{outcome=\"used\"} 1").await
}

#[tokio::test]
async fn a_gang_names_the_resource_quota_that_refuses_its_last_member() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&two_nodes()).await?;
    let _services = cluster.start_scheduling()?;
    // The status is a controller's work, and none runs here. Admission then keeps it up to date.
    cluster.kubectl("create quota team --hard=limits.cpu=5 --scopes=NotTerminating").await?;
    let status = json!({"status": {"hard": {"limits.cpu": "5"}, "used": {"limits.cpu": "0"}}});
    cluster.kubectl(&format!("patch quota team --subresource=status --type=merge --patch={status}")).await?;
    let with_limit = |index| {
        let mut pod = member("g", index, 3, json!({"cpu": "2"}));
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "1"});
        pod
    };
    for index in 0..2 {
        cluster.create(with_limit(index)).await?;
    }
    let refusal = cluster.create(with_limit(2)).await.unwrap_err().to_string();
    assert!(
        refusal.contains("requested: limits.cpu=2, used: limits.cpu=4, limited: limits.cpu=5"),
        "{refusal}"
    );
    let cause = "like g-0 would exceed ResourceQuota team (limits.cpu: 2 more, with 4 of 5 used)";
    until("the cause", async || Ok(cluster.waits("g-1", "MissingMembers").await?.ends_with(cause))).await?;
    cluster.kubectl("delete quota team").await?;
    until("no cause", async || Ok(cluster.waits("g-1", "MissingMembers").await?.ends_with("lacks 1"))).await
}
