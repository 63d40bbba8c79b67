//! The reporter, with plugins on real sockets and a real API server.

mod faults;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Api,
    api::{DynamicObject, Patch, PatchParams},
};
use loadtest::plugin::{Conduct, Plugin, field};
use serde_json::{Value, json};
use tonic::{Code, transport::Channel};
use ullage_proto::{
    plugin::{GroupVersionKind, ReportContent, ReportField},
    reporter::{
        ListPluginsRequest, ListPluginsResponse, Plugin as Listed, PluginState, PushContentsRequest,
        reporter_service_client::ReporterServiceClient,
    },
};
use ullage_sandbox::Process;

use crate::harness::*;

const PREFIX: &str = "node.katalyst.kubewharf.io";

impl Cluster {
    /// With no informer, and so no built-in plugins.
    pub(crate) fn start_lone_reporter(&self, flags: &[&str]) -> Result<Process> {
        let plugins = self.path("plugins");
        let state = self.path("state");
        let listen = self.addr("reporter");
        let usual = [
            "reporter",
            "--node-name",
            NODE,
            "--plugin-dir",
            &plugins,
            "--state-dir",
            &state,
            "--listen",
            &listen,
        ];
        self.run("reporter", &[&usual, flags].concat())
    }

    pub(crate) fn plugin(&self, name: &str, conduct: Conduct) -> Result<Plugin> {
        Ok(Plugin::start(&PathBuf::from(self.path("plugins")), name, conduct)?)
    }

    pub(crate) async fn reporter(&self) -> Result<ReporterServiceClient<Channel>> {
        Ok(ReporterServiceClient::new(self.channel("reporter").await?))
    }

    /// Waits for `pick` to make something of the reporter's list.
    async fn list_where<T>(&self, what: &str, pick: impl Fn(ListPluginsResponse) -> Option<T>) -> Result<T> {
        let mut client = self.reporter().await?;
        eventually(what, async || Ok(pick(client.list_plugins(ListPluginsRequest {}).await?.into_inner())))
            .await
    }

    async fn listed(&self, name: &str, is_right: impl Fn(&Listed) -> bool) -> Result<Listed> {
        let pick = |list: ListPluginsResponse| {
            list.plugins.into_iter().find(|p| p.name.ends_with(name) && is_right(p))
        };
        self.list_where(&format!("the plugin {name}"), pick).await
    }

    async fn labelled(&self, key: &str, value: impl Into<Value>) -> Result<Value> {
        let value = value.into();
        self.cnr_where(&format!("the label {key}: {value}"), |cnr| {
            cnr.is_object() && cnr["metadata"]["labels"][key] == value
        })
        .await
    }

    fn nrts(&self) -> Api<DynamicObject> {
        Api::all_with(self.sandbox.client(), &ullage_k8s::nrt::resource())
    }

    pub(crate) async fn nrt_where(&self, what: &str, is_right: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(what, async || Ok(Some(json!(self.nrts().get_opt(NODE).await?)).filter(&is_right))).await
    }

    pub(crate) async fn edit_cnr(&self, patch: Value) -> Result<()> {
        let cnrs = self.cnrs();
        let params = PatchParams::default();
        match patch.get("status") {
            Some(_) => cnrs.patch_status(NODE, &params, &Patch::Merge(patch)).await?,
            None => cnrs.patch(NODE, &params, &Patch::Merge(patch)).await?,
        };
        Ok(())
    }
}

pub(crate) fn label(key: &str, value: &str) -> ReportField {
    field("Metadata.Labels", json!({key: value}))
}

fn amount(resource: &str, amount: impl Into<Value>) -> ReportField {
    field("Status.Resources", json!({"allocatable": {resource: amount.into()}}))
}

fn for_nrt(version: &str, field: Vec<ReportField>) -> ReportContent {
    let [group, version, kind] = ["topology.node.k8s.io", version, "NodeResourceTopology"].map(Into::into);
    ReportContent { group_version_kind: Some(GroupVersionKind { group, version, kind }), field }
}

#[tokio::test]
async fn every_field_is_written_repaired_and_cleared_beside_other_writers() -> Result<()> {
    every_field_comes_and_goes(&ullage_k8s::crds()?).await
}

pub(crate) async fn every_field_comes_and_goes(crds: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.install_crds(crds).await?;
    cluster.add_node().await?;
    let time = "2030-01-02T03:04:05Z";
    let taint = |key: &str| json!({"key": key, "effect": "NoSchedule", "qosLevel": "reclaimed_cores"});
    let amounts = json!({"cpu": "2"});
    let attributes = json!([{"name": "a", "value": ""}]);
    let numa =
        json!({"type": "Numa", "name": "0", "allocations": [{"consumer": "ns/p/u", "requests": amounts}]});
    let usage = json!([{"numaId": 0, "usage": amounts}]);
    let spec = json!({
        "nodeResourceProperties": [{"propertyName": "nbw", "propertyQuantity": "-1", "propertyValues": ["v"]}],
        "taints": [taint("example.com/ours"), taint(&format!("{PREFIX}/ours"))],
    });
    let status = json!({
        "conditions": [{"type": "AgentReady", "status": "True", "lastHeartbeatTime": time}],
        "nodeMetricStatus": {"updateTime": time, "nodeMetric": {"numaUsage": usage}, "groupMetric": [{"QoSLevel": "shared_cores"}]},
        "resources": {"allocatable": amounts, "resourcePackages": [{"packageName": "p"}], "resourcePools": [{"poolName": "p"}]},
        "topologyPolicy": "SingleNUMANodePodLevel",
        "topologyZone": [{"type": "Socket", "name": "0", "attributes": attributes, "children": [numa], "siblings": [{"type": "Socket", "name": "1"}]}],
    });
    let mut fields = vec![label("ours", "x"), field("Metadata.Annotations", json!({"ours": "y z"}))];
    for (part, values) in [("Spec", &spec), ("Status", &status)] {
        let name = |key: &str| format!("{part}.{}{}", key[..1].to_uppercase(), &key[1..]);
        fields.extend(values.as_object().unwrap().iter().map(|(key, value)| field(&name(key), value)));
    }
    let resources = json!([{"name": "cpu", "capacity": "4", "allocatable": "3", "available": "1"}]);
    let zones = json!([{"name": "node-0", "type": "Node", "costs": [{"name": "node-0", "value": 10}], "resources": resources}]);
    let topology = for_nrt(
        "v1alpha1",
        vec![field("Zones", &zones), field("TopologyPolicies", json!(["RestrictedPodLevel"]))],
    );
    let plugin = cluster.plugin("all", Conduct::Prompt)?;
    plugin.report(vec![ReportContent::for_cnr(fields), topology]);
    let _reporter = cluster.start_lone_reporter(&[])?;

    let is_whole = |cnr: &Value| {
        cnr["spec"] == spec && cnr["status"] == status && cnr["metadata"]["labels"]["ours"] == "x"
    };
    let cnr = cluster.cnr_where("every field", is_whole).await?;
    let nrt = cluster.nrt_where("the zones", |nrt| nrt["zones"] == zones).await?;
    assert_eq!(nrt["attributes"][1], json!({"name": "topologyManagerScope", "value": "pod"}));
    for object in [cnr, nrt] {
        assert_eq!(object["metadata"]["ownerReferences"][0]["kind"], "Node");
    }
    assert!(plugin.verdict().unwrap().plugin_registered);

    cluster.cnrs().delete(NODE, &Default::default()).await?;
    cluster.nrts().patch(NODE, &PatchParams::default(), &Patch::Merge(json!({"zones": []}))).await?;
    cluster.cnr_where("the deleted object to be back", is_whole).await?;
    cluster.nrt_where("the zones to be back", |nrt| nrt["zones"] == zones).await?;
    cluster.edit_cnr(json!({"status": {"resources": {"allocatable": {"cpu": "9", "extra": "1"}}}})).await?;
    cluster.cnr_where("the status to be repaired", is_whole).await?;
    let theirs = taint("node.kubernetes.io/unschedulable");
    let metadata = json!({"labels": {"ours": "edited", "theirs": "t"}, "annotations": {"theirs": "t", "ullage.dev/reported": null}});
    cluster.edit_cnr(json!({"metadata": metadata, "spec": {"taints": [theirs]}})).await?;
    let cnr = cluster.labelled("ours", "x").await?;
    assert_eq!(cnr["spec"]["taints"], json!([spec["taints"][0], spec["taints"][1], theirs]));

    plugin.report(Vec::new());
    let annotations = json!({"theirs": "t", "ullage.dev/lease": "default/ullage-node-node-a"});
    let cnr =
        cluster.cnr_where("all of ours to go", |cnr| cnr["metadata"]["annotations"] == annotations).await?;
    assert_eq!(
        (&cnr["metadata"]["labels"], &cnr["spec"]),
        (&json!({"theirs": "t"}), &json!({"taints": [theirs]}))
    );
    assert!([json!({}), json!({"topologyPolicy": "none"})].contains(&cnr["status"]), "{cnr}");
    cluster
        .nrt_where("the zones to go", |nrt| nrt["zones"] == json!([]) && nrt["attributes"].is_null())
        .await?;
    Ok(())
}

#[tokio::test]
async fn the_informers_topology_reaches_both_kinds() -> Result<()> {
    topology_is_published(&ullage_k8s::crds()?).await
}

pub(crate) async fn topology_is_published(crds: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    let host = HostTree::new()?;
    cluster.sandbox.install_crds(crds).await?;
    let _services =
        [cluster.start("reporter", &[])?, cluster.start("informer", &["--host-root", host.root()])?];
    let cpus = |nrt: &Value| nrt["zones"][0]["resources"][0]["allocatable"].clone();
    let nrt = cluster.nrt_where("the zones", |nrt| cpus(nrt) == "8").await?;
    assert_eq!((&nrt["zones"][0]["name"], &nrt["attributes"]), (&json!("node-0"), &Value::Null));

    let settings =
        "kind: KubeletConfiguration\ntopologyManagerPolicy: single-numa-node\nreservedSystemCPUs: '0'\n";
    host.write("var/lib/kubelet/config.yaml", settings)?;
    let nrt = cluster.nrt_where("the reservation", |nrt| cpus(nrt) == "7").await?;
    let policy = json!({"name": "topologyManagerPolicy", "value": "single-numa-node"});
    assert!(nrt["attributes"].as_array().unwrap().contains(&policy), "{nrt}");
    let cnr = cluster
        .cnr_where("the policy", |cnr| cnr["status"]["topologyPolicy"] == "SingleNUMANodeContainerLevel")
        .await?;
    let size = json!({"cpu": "8", "memory": (16i64 << 30).to_string()});
    assert_eq!(cnr["status"]["topologyZone"][0]["children"][0]["resources"]["capacity"], size);

    // The Node registers late, and later still is replaced.
    let nodes = Api::<k8s_openapi::api::core::v1::Node>::all(cluster.sandbox.client());
    for _ in 0..2 {
        cluster.add_node().await?;
        let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": nodes.get(NODE).await?.metadata.uid, "controller": true}]);
        cluster.cnr_where("its owner", |cnr| cnr["metadata"]["ownerReferences"] == owner).await?;
        cluster.nrt_where("its owner", |nrt| nrt["metadata"]["ownerReferences"] == owner).await?;
        nodes.delete(NODE, &Default::default()).await?;
        cluster
            .list_where("writing to stop", |list| {
                let has_stopped = list.targets.iter().all(|target| target.error == "the Node was deleted");
                (has_stopped && !list.targets.is_empty()).then_some(())
            })
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_push_is_answered_replaced_and_expired() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let _reporter = cluster.start_lone_reporter(&["--skip-kind", "NodeResourceTopology"])?;
    cluster.cnr_where("the object", Value::is_object).await?;
    let mut client = cluster.reporter().await?;
    let mut push = async |source: &str, fields: Vec<ReportField>, seconds| {
        let content = vec![ReportContent::for_cnr(fields), for_nrt("v1alpha2", Vec::new())];
        let ttl = Duration::from_secs(seconds).try_into().ok();
        client
            .push_contents(PushContentsRequest { source: source.into(), content, ttl })
            .await
            .map(|reply| reply.into_inner())
    };

    let reply = push("script", vec![label("first", "1"), amount("a/b", -1)], 600).await?;
    let refusals: Vec<_> =
        reply.refusals.iter().map(|refusal| format!("{}: {}", refusal.field, refusal.reason)).collect();
    assert_eq!(
        refusals,
        [
            "CustomNodeResource.Status.Resources: allocatable[a/b]: \"-1\" is negative",
            "topology.node.k8s.io/v1alpha2 NodeResourceTopology: this kind is skipped by --skip-kind",
        ]
    );
    until("a push to be confirmed", async || {
        Ok(push("script", vec![label("second", "2")], 600).await?.written)
    })
    .await?;
    assert_eq!(json!(cluster.cnrs().get(NODE).await?.metadata.labels), json!({"second": "2"}));

    push("script", vec![label("second", "2")], 1).await?;
    cluster.labelled("second", Value::Null).await?;
    for (source, seconds) in [("", 1), ("a\nb", 1), ("script", 0), ("script", 3601)] {
        assert_eq!(push(source, Vec::new(), seconds).await.unwrap_err().code(), Code::InvalidArgument);
    }
    Ok(())
}

#[tokio::test]
async fn the_plugins_command_shows_states_refusals_and_conflicts() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let plugins = async || {
        let mut command = tokio::process::Command::new(ULLAGE);
        let output = command.args(["plugins", "--reporter", &cluster.addr("reporter")]).output().await?;
        anyhow::Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    };
    assert!(matches!(plugins().await?, (false, text) if text.contains("cannot ask the reporter at unix:")));

    let _reporter = cluster.start_lone_reporter(&[])?;
    // It is in a directory that is made after the reporter has started, and is only ever polled.
    let polled = Plugin::start(&PathBuf::from(cluster.path("plugins/a/b")), "first", Conduct::Unstreaming)?;
    cluster.listed("first", |plugin| plugin.age.is_some()).await?;
    polled.report_cnr([label("zone", "a")]);
    let second = cluster.plugin("second", Conduct::Prompt)?;
    let old = cluster.plugin("old", Conduct::Incompatible)?;
    second.report_cnr([label("zone", "b"), field("Spec.\u{1b}[2J", "1")]);
    cluster.list_where("the conflict", |list| list.targets[0].conflicts.first().cloned()).await?;
    cluster.labelled("zone", "a").await?;
    assert!(
        old.verdict()
            .context("it got no registration status")?
            .error
            .contains("must support version v1alpha1")
    );

    let (is_success, text) = plugins().await?;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for shown in [
        "old.sock socket failing - error the plugin has not registered: a plugin must support version v1alpha1",
        "second socket live",
        "field CustomNodeResource.Metadata.Labels refused CustomNodeResource.Spec. [2J: this field cannot be reported",
        "CustomNodeResource: up to date conflict Metadata.Labels[zone]: first overrules second",
    ] {
        assert!(is_success && words.contains(shown), "no {shown:?} in:\n{text}");
    }
    Ok(())
}
