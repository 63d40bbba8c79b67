//! Pods and gangs, from creation to bind.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Event, Node},
};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use ullage_k8s::annotations;
use ullage_sandbox::{Options, Sandbox, SimulatedNode};

use crate::harness::*;

#[tokio::test]
async fn with_no_configuration_replicas_spread_and_a_whole_gpu_node_stays_free() -> Result<()> {
    let cluster = Cluster::bare().await?;
    let plain = [("large", "64"), ("medium", "4"), ("small", "2")];
    cluster
        .sandbox
        .create_nodes(&plain.map(|(name, cpu)| SimulatedNode::new(name).resource("cpu", cpu)))
        .await?;
    cluster.sandbox.create_nodes(&racks()[..2]).await?;
    let _services = cluster.start_scheduling()?;
    let node_for = async |name: &str, owner: &str, requests| {
        let mut pod = pod(name, requests);
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner, "controller": true}]);
        cluster.create(pod).await?;
        cluster.bound(name).await
    };

    for (index, want) in ["large", "medium", "small", "large"].into_iter().enumerate() {
        assert_eq!(node_for(&format!("web-{index}"), "web", json!({"cpu": "500m"})).await?, want);
    }
    let gpus = |count| json!({"cpu": "1", "nvidia.com/gpu": count});
    let first = node_for("model-0", "model", gpus("1")).await?;
    assert_eq!(node_for("model-1", "model", gpus("1")).await?, first);
    assert_ne!(node_for("whole", "whole", gpus("8")).await?, first);
    Ok(())
}

#[tokio::test]
async fn a_gang_is_bound_whole_inside_one_rack_or_not_at_all() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&racks()).await?;
    let _services = cluster.start_scheduling()?;
    let create = async |group, index, size| {
        cluster.create(member(group, index, size, json!({"nvidia.com/gpu": "8"}))).await
    };

    create("pair", 0, 2).await?;
    assert_eq!(cluster.waits("pair-0", "MissingMembers").await?, "the group needs 2 members and lacks 1");
    create("pair", 1, 2).await?;
    assert_eq!([cluster.bound("pair-0").await?, cluster.bound("pair-1").await?], ["b1", "b2"]);
    let commit = async |name| {
        anyhow::Ok(cluster.pods().get(name).await?.metadata.annotations.unwrap()[annotations::COMMIT].clone())
    };
    assert_eq!(commit("pair-0").await?, commit("pair-1").await?);

    // Rack a is empty, and a replacement stays with its gang all the same.
    cluster.remove("pair-0").await?;
    create("pair", 2, 2).await?;
    assert_eq!(cluster.bound("pair-2").await?, "b1");

    for index in 0..4 {
        create("four", index, 4).await?;
    }
    for index in 0..4 {
        let message = cluster.waits(&format!("four-{index}"), "Unschedulable").await?;
        assert!(message.starts_with("the nearest domain, rack=a, fits 3 of the 4 pods needed"), "{message}");
    }
    let events = Api::<Event>::default_namespaced(cluster.sandbox.client());
    let is_reported = |event: &Event| {
        event.reason.as_deref() == Some("FailedScheduling")
            && event.involved_object.name.as_deref() == Some("four-3")
    };
    until("an event", async || Ok(events.list(&Default::default()).await?.iter().any(is_reported))).await?;

    // The gang that does not fit reserves nothing.
    cluster.create(pod("small", json!({"nvidia.com/gpu": "8"}))).await?;
    cluster.bound("small").await?;
    cluster.remove("small").await?;
    let fourth = SimulatedNode::new("a4").label("rack", "a").resource("nvidia.com/gpu", "8");
    cluster.sandbox.create_nodes(&[fourth]).await?;
    let nodes = futures::future::try_join_all(
        ["four-0", "four-1", "four-2", "four-3"].map(|name| cluster.bound(name)),
    )
    .await?;
    assert_eq!(BTreeSet::from_iter(nodes), ["a1", "a2", "a3", "a4"].map(String::from).into());
    Ok(())
}

#[tokio::test]
async fn constraints_are_honoured_or_named_and_other_schedulers_pods_left_alone() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&racks()).await?;
    let nodes = Api::<Node>::all(cluster.sandbox.client());
    let set_spec = async |name, spec| {
        nodes.patch(name, &PatchParams::default(), &Patch::Merge(json!({"spec": spec}))).await
    };
    set_spec("b1", json!({"taints": [{"key": "special", "effect": "NoSchedule"}]})).await?;
    set_spec("b2", json!({"unschedulable": true})).await?;
    let _services = cluster.start_scheduling()?;
    let create = async |name, field: &str, value| {
        let mut pod = pod(name, json!({}));
        pod["spec"]["nodeSelector"] = json!({"rack": "b"});
        pod["spec"][field] = value;
        cluster.create(pod).await
    };

    create("theirs", "schedulerName", json!("default-scheduler")).await?;
    create("gated", "schedulingGates", json!([{"name": "example.com/gate"}])).await?;
    let disk = json!({"targetPortal": "127.0.0.1", "iqn": "iqn.2001-04.com.example:disk", "lun": 0});
    create("disk", "volumes", json!([{"name": "disk", "iscsi": disk}])).await?;
    create("tolerant", "tolerations", json!([{"key": "special", "operator": "Exists"}])).await?;
    create("plain", "tolerations", json!([])).await?;
    assert_eq!(cluster.bound("tolerant").await?, "b1");
    assert!(cluster.waits("disk", "Unsupported").await?.contains("spec.volumes[].iscsi"));
    assert!(cluster.events("disk", "FailedScheduling").await?[0].contains("spec.volumes[].iscsi"));
    assert_eq!(
        cluster.waits("plain", "Unschedulable").await?,
        "0/5 nodes fit: 1 cordoned, 1 untolerated taint, 3 node selector or affinity not matched"
    );
    set_spec("b2", json!({"unschedulable": false})).await?;
    assert_eq!(cluster.bound("plain").await?, "b2");

    cluster.waits("gated", "SchedulingGated").await?;
    cluster
        .pods()
        .patch("gated", &PatchParams::default(), &Patch::Merge(json!({"spec": {"schedulingGates": []}})))
        .await?;
    assert_eq!(cluster.bound("gated").await?, "b2");
    assert_eq!(node_of(&cluster.pods().get("theirs").await?), None);
    Ok(())
}

#[tokio::test]
async fn the_strategy_comes_from_the_flag_or_else_the_file() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&racks()).await?;
    let _cache = cluster.start("cache", &[])?;
    let config = cluster.path("config.yaml");
    fs::write(&config, "strategy: pack\nunitPlugins:\n  - name: JobLevelAffinity\n")?;
    for (flags, nodes_used) in
        [(&["--config", &config][..], 1), (&["--config", &config, "--strategy", "spread"], 3)]
    {
        let _scheduler = cluster.start("scheduler", flags)?;
        let mut used = BTreeSet::new();
        for name in (0..3).map(|index| format!("on-{nodes_used}-{index}")) {
            cluster.create(pod(&name, json!({"cpu": "1"}))).await?;
            used.insert(cluster.bound(&name).await?);
        }
        assert_eq!(used.len(), nodes_used, "{flags:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_denied_bind_says_why_and_frees_the_capacity_for_the_next_pod() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    cluster.deny_binds_of_denied().await?;
    let _services = cluster.start_scheduling()?;
    cluster.create(pod("denied", json!({"cpu": "8"}))).await?;
    assert!(cluster.waits("denied", "BindDenied").await?.contains("not this one"));
    cluster.create(pod("next", json!({"cpu": "8"}))).await?;
    cluster.bound("next").await?;
    Ok(())
}

#[tokio::test]
async fn gang_jobs_run_one_after_another_on_one_rack_until_all_complete() -> Result<()> {
    let sandbox = Sandbox::start(Options { controller_manager: true, kube_scheduler: false }).await?;
    let cluster = Cluster { sandbox, env: Vec::new() };
    let _kubelets = cluster.sandbox.simulate_nodes(racks()).await?;
    let _services = cluster.start_scheduling()?;
    let jobs = Api::<Job>::default_namespaced(cluster.sandbox.client());
    for name in ["first", "second"] {
        let mut template = member(name, 0, 3, json!({"nvidia.com/gpu": "8"}));
        template["spec"]["restartPolicy"] = "Never".into();
        let job = json!({"metadata": {"name": name}, "spec": {"parallelism": 3, "completions": 3, "template": template}});
        jobs.create(&Default::default(), &serde_json::from_value(job)?).await?;
    }
    let is_complete = |job: &Job| job.status.as_ref().is_some_and(|status| status.succeeded == Some(3));
    until("both jobs", async || Ok(jobs.list(&Default::default()).await?.iter().all(is_complete))).await?;
    let pods = cluster.pods().list(&Default::default()).await?;
    assert_eq!(pods.items.len(), 6);
    assert!(pods.iter().all(|pod| node_of(pod).is_some_and(|node| node.starts_with('a'))));
    Ok(())
}

#[tokio::test]
async fn a_small_trace_passes_the_load_drivers_audit() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let nodes = dir.path().join("nodes.csv");
    let pods = dir.path().join("pods.csv");
    let rows = |count, row: fn(usize) -> String| (0..count).map(row).collect::<String>();
    fs::write(
        &nodes,
        "sn,cpu_milli,memory_mib,gpu\n".to_owned() + &rows(10, |n| format!("n{n},16000,65536,{}\n", n % 5)),
    )?;
    fs::write(
        &pods,
        "name,cpu_milli,memory_mib,num_gpu\n".to_owned()
            + &rows(120, |n| format!("p{n},{},512,{}\n", 500 * (n % 7), n % 3)),
    )?;
    let contenders =
        vec![loadtest::SchedulerUnderTest::Ullage(loadtest::Launcher::new(ULLAGE)?, Default::default())];
    let options =
        loadtest::Options { contenders, rounds: 1, deadline: Duration::from_secs(120), target: None };
    let report = loadtest::run(&loadtest::Trace::read(&nodes, &pods)?.into(), &options).await?;
    let audit = &report.outcomes[0].audit;
    assert!(report.passed() && audit.bound > 0 && audit.waiting > 0, "{report}");
    Ok(())
}

#[tokio::test]
async fn ullage_and_the_real_kube_scheduler_allow_random_pods_on_the_same_nodes() -> Result<()> {
    let options = loadtest::ConformOptions { seed: 7, clusters: 2, pods: 120 };
    let found = loadtest::conform(&loadtest::Launcher::new(ULLAGE)?, &options).await?;
    assert!(found.passed() && found.discerning > 100, "{found}");
    Ok(())
}

#[tokio::test]
async fn replicas_keep_to_their_rules_in_a_burst_and_one_that_waits_for_another_pod_follows_it() -> Result<()>
{
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&racks()).await?;
    let with_rule = |name: &str, app: &str, kind: &str, about: &str| {
        let term = json!({"labelSelector": {"matchLabels": {"app": about}}, "topologyKey": "kubernetes.io/hostname"});
        let mut pod = pod(name, json!({}));
        pod["metadata"]["labels"]["app"] = app.into();
        pod["spec"]["affinity"][kind]["requiredDuringSchedulingIgnoredDuringExecution"] = json!([term]);
        pod
    };
    cluster.create(with_rule("clingy", "cache", "podAffinity", "db")).await?;
    for index in 0..6 {
        cluster.create(with_rule(&format!("web-{index}"), "web", "podAntiAffinity", "web")).await?;
    }
    // Two schedulers each think every node is free, so it is the cache that must keep the replicas apart.
    let second =
        cluster.run("second", &["scheduler", "--cache", &cluster.addr("cache"), "--strategy", "pack"])?;
    let _services = (cluster.start_scheduling()?, second);
    let nodes = eventually("five replicas to be bound", async || {
        let nodes: Vec<_> =
            cluster.pods().list(&Default::default()).await?.iter().filter_map(node_of).collect();
        Ok((nodes.len() >= 5).then_some(nodes))
    });
    assert_eq!(BTreeSet::from_iter(nodes.await?).len(), 5);
    assert_eq!(cluster.waits("clingy", "Unschedulable").await?, "0/5 nodes fit: 5 pod affinity not matched");
    cluster.create(with_rule("db", "db", "podAntiAffinity", "db")).await?;
    assert_eq!(cluster.bound("clingy").await?, cluster.bound("db").await?);
    assert_eq!(cluster.pods().list(&Default::default()).await?.iter().filter_map(node_of).count(), 7);
    Ok(())
}
