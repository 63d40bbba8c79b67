//! One bad plugin, kind or process hurts no other.

use std::{fs, os::unix::net::UnixListener};

use tokio::time::Instant;

use super::*;

fn is_refused(why: &'static str) -> impl Fn(&Listed) -> bool {
    move |plugin| plugin.refusals.iter().any(|refusal| refusal.reason.contains(why))
}

#[tokio::test]
async fn hung_garbled_and_flooding_plugins_do_not_keep_a_fourth_from_being_published() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let _others = [cluster.plugin("a-hung", Conduct::Hung)?, cluster.plugin("a-flood", Conduct::Flooding)?];
    let _deaf = UnixListener::bind(cluster.path("plugins/a-deaf.sock"))?;
    let garbled = cluster.plugin("a-garbled", Conduct::Prompt)?;
    let good = cluster.plugin("good", Conduct::Prompt)?;
    garbled.report_cnr([amount("a/b", 1), label("garbled", "1")]);
    let _reporter = cluster.start_lone_reporter(&["--plugin-grace", "15s"])?;
    let start = Instant::now();
    cluster.offers("a/b", Some(1)).await?;

    garbled.report_cnr([field("Status.Resources", "{\"allocatable\": NaN}"), label("garbled", "2")]);
    assert_eq!(cluster.labelled("garbled", "2").await?["status"]["resources"]["allocatable"]["a/b"], "1");
    cluster.listed("a-garbled", is_refused("the value is not JSON")).await?;
    cluster.listed("a-flood", |plugin| plugin.error.contains("so it is polled instead")).await?;
    for change in ["1", "2", "3"] {
        good.report_cnr([label("good", change)]);
        assert!(cluster.labelled("good", change).await?["metadata"]["labels"]["flood"].is_string());
    }
    for name in ["a-hung", "a-deaf.sock"] {
        cluster.listed(name, |plugin| plugin.state() == PluginState::Failing).await?;
    }
    assert_eq!(cluster.offers("a/b", None).await?["metadata"]["labels"]["garbled"], "2");

    for (bytes, why) in [(300 << 10, "the limit is 256 KiB"), (5 << 20, "too large")] {
        garbled.report_cnr([field("Metadata.Annotations", json!({"a": "x".repeat(bytes)}))]);
        cluster.listed("a-garbled", |plugin| is_refused(why)(plugin) || plugin.error.contains(why)).await?;
    }
    let writes = cluster.writes("customnoderesources").await?;
    let seconds = start.elapsed().as_secs();
    assert!(writes <= 30 + 2 * seconds, "a flood caused {writes} writes in {seconds} s");
    Ok(())
}

#[tokio::test]
async fn a_value_that_the_api_server_rejects_is_traced_to_its_plugin() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let policy = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "p"}, "spec": spec});
    let rule =
        json!({"apiGroups": [PREFIX], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]});
    let validation = json!({"expression": "object.?status.?topologyPolicy.orValue('') != 'Banned'", "message": "banned here"});
    let items = [
        policy(
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        ),
        policy("ValidatingAdmissionPolicyBinding", json!({"policyName": "p", "validationActions": ["Deny"]})),
    ];
    cluster.kubectl_apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await?;
    let _reporter = cluster.start_lone_reporter(&[])?;
    let bad = cluster.plugin("bad", Conduct::Prompt)?;
    let good = cluster.plugin("good", Conduct::Prompt)?;
    let policy = |name: &str| field("Status.TopologyPolicy", json!(name));
    bad.report_cnr([policy("Fine")]);
    cluster.cnr_where("the policy", |cnr| cnr["status"]["topologyPolicy"] == "Fine").await?;
    let params = PatchParams::default().dry_run();
    let banned = Patch::Merge(json!({"status": {"topologyPolicy": "Banned"}}));
    until("the policy to apply", async || {
        Ok(cluster.cnrs().patch_status(NODE, &params, &banned).await.is_err())
    })
    .await?;

    bad.report_cnr([policy("Banned"), amount("a/bad", 1)]);
    good.report_cnr([amount("a/good", 1)]);
    cluster.listed("bad", is_refused("banned here")).await?;
    cluster.offers("a/good", Some(1)).await?;
    assert_eq!(cluster.offers("a/bad", Some(1)).await?["status"]["topologyPolicy"], "Fine");
    assert_eq!(cluster.listed("good", |_| true).await?.refusals, []);

    // The largest gives way, even if it came first.
    let note =
        |kib: usize| field("Metadata.Annotations", json!({format!("note-{kib}"): "x".repeat(kib << 10)}));
    bad.report_cnr([note(90)]);
    cluster.cnr_where("the first note", |cnr| cnr["metadata"]["annotations"]["note-90"].is_string()).await?;
    good.report_cnr([note(10)]);
    cluster.listed("bad", is_refused("would pass 96 KiB")).await?;
    cluster.cnr_where("the second note", |cnr| cnr["metadata"]["annotations"]["note-10"].is_string()).await?;

    // The API server stores each of these characters as six bytes.
    let values = |kib: usize| json!([{"propertyName": "p", "propertyValues": ["<".repeat(kib << 10)]}]);
    let large: Vec<_> =
        (0..3).map(|n| cluster.plugin(&format!("large-{n}"), Conduct::Prompt)).collect::<Result<_>>()?;
    for (plugin, kib) in large.iter().zip([40, 250, 50]) {
        plugin.report_cnr([field("Spec.NodeResourceProperties", values(kib))]);
    }
    cluster.listed("large-1", is_refused("would pass 768 KiB")).await?;
    cluster
        .cnr_where("the others", |cnr| {
            cnr["spec"]["nodeResourceProperties"].as_array().is_some_and(|all| all.len() == 2)
        })
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_kind_that_cannot_be_written_blocks_no_other_and_blames_no_plugin() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let rules = json!([
        {"apiGroups": ["", "topology.node.k8s.io"], "resources": ["nodes", "noderesourcetopologies"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [PREFIX], "resources": ["customnoderesources"], "verbs": ["get", "list", "watch", "create", "patch"]},
        {"apiGroups": [PREFIX], "resources": ["customnoderesources/status"], "verbs": ["patch"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create", "patch", "delete"]},
    ]);
    let _reporter =
        cluster.start_lone_reporter(&["--kubeconfig", &cluster.account("reporter", rules).await?])?;
    let plugin = cluster.plugin("p", Conduct::Prompt)?;
    plugin.report(vec![
        for_nrt("v1alpha2", vec![label("a", "b")]),
        ReportContent::for_cnr(vec![amount("a/b", 1)]),
    ]);
    cluster.offers("a/b", Some(1)).await?;
    let list = cluster
        .list_where("the refusal", |list| {
            Some(list).filter(|list| list.targets[1].error.contains("cannot create"))
        })
        .await?;
    assert_eq!((list.targets[0].error.as_str(), list.plugins[0].refusals.len()), ("", 0));
    Ok(())
}

#[tokio::test]
async fn killing_the_reporter_or_the_api_server_heals_with_the_right_object() -> Result<()> {
    let mut cluster = Cluster::with_node().await?;
    let stays = cluster.plugin("stays", Conduct::Prompt)?;
    let leaves = cluster.plugin("leaves", Conduct::Prompt)?;
    stays.report_cnr([label("stays", "1"), amount("a/b", 1)]);
    leaves.report_cnr([label("leaves", "1")]);
    let mut reporter = cluster.start_lone_reporter(&[])?;
    cluster.labelled("leaves", "1").await?;
    let version = |cnr: Value| cnr["metadata"]["resourceVersion"].clone();
    let before = version(cluster.offers("a/b", Some(1)).await?);
    let checkpoint = cluster.path("state/reports.json");
    let is_saved = async || {
        Ok(fs::read_to_string(&checkpoint).is_ok_and(|text| text.contains("leaves") && text.contains("a/b")))
    };
    until("the checkpoint", is_saved).await?;

    reporter.kill();
    drop(leaves);
    let mut reporter = cluster.start_lone_reporter(&[])?;
    cluster.listed("leaves", |plugin| plugin.state() == PluginState::Gone).await?;
    let leases =
        Api::<k8s_openapi::api::coordination::v1::Lease>::default_namespaced(cluster.sandbox.client());
    let renewed = async || anyhow::Ok(leases.get_opt("ullage-node-node-a").await?.map(|lease| lease.spec));
    let last = renewed().await?;
    until("it to renew its Lease", async || Ok(renewed().await? != last)).await?;
    assert_eq!(version(json!(cluster.cnrs().get(NODE).await?)), before, "the object flapped");

    // What it wrote is noted on the object, so it is cleared even without the checkpoint.
    reporter.kill();
    fs::write(&checkpoint, "{\"version\": 1, \"plug")?;
    let reporter = cluster.start_lone_reporter(&[])?;
    cluster.labelled("leaves", Value::Null).await?;
    assert!(
        reporter.log().contains("reports.unusable") && fs::exists(cluster.path("state/reports.unusable"))?
    );

    cluster.sandbox.kill_api_server();
    stays.report_cnr([label("stays", "2"), amount("a/b", 2)]);
    cluster
        .list_where("the failure", |list| list.targets[0].error.contains("no answer from").then_some(()))
        .await?;
    cluster.sandbox.restart_api_server().await?;
    assert_eq!(cluster.offers("a/b", Some(2)).await?["metadata"]["labels"], json!({"stays": "2"}));
    cluster.cnrs().delete(NODE, &Default::default()).await?;
    cluster.offers("a/b", Some(2)).await.map(drop)
}

#[tokio::test]
async fn dead_sockets_do_not_crowd_out_a_plugin_and_a_rival_writer_is_noticed() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    fs::create_dir(cluster.path("plugins"))?;
    for pid in 0..70 {
        UnixListener::bind(cluster.path(&format!("plugins/crashed-{pid}.sock")))?;
    }
    let reporter = cluster.start_lone_reporter(&[])?;
    let plugin = cluster.plugin("good", Conduct::Prompt)?;
    plugin.report_cnr([label("good", "1")]);
    cluster.labelled("good", "1").await?;
    until("a warning", async || {
        cluster.edit_cnr(json!({"metadata": {"labels": {"good": "rival"}}})).await?;
        Ok(reporter.log().contains("is another agent running?"))
    })
    .await?;
    cluster.labelled("good", "1").await.map(drop)
}
