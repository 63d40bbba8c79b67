//! The example plugins and the manual's push, against a real reporter.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use tokio::time::timeout;
use ullage_proto::plugin::{Empty, reporter_plugin_client::ReporterPluginClient};

use super::*;

const GRACE: Duration = Duration::from_secs(5);

/// An example plugin, which reports a number that the test can change.
struct Example<'a> {
    name: &'a str,
    start: &'a dyn Fn() -> Result<Process>,
    set: &'a dyn Fn(u32) -> std::io::Result<()>,
    /// Where the number shows in the CustomNodeResource, as a JSON pointer.
    pointer: &'a str,
}

impl Example<'_> {
    async fn shows(&self, cluster: &Cluster, number: Option<u32>) -> Result<Value> {
        let wanted = number.map(|number| json!(number.to_string()));
        let is_right = |cnr: &Value| cnr.is_object() && cnr.pointer(self.pointer) == wanted.as_ref();
        cluster.cnr_where(&format!("{number:?} at {}", self.pointer), is_right).await
    }

    async fn changes_to(&self, cluster: &Cluster, number: u32) -> Result<Value> {
        (self.set)(number)?;
        self.shows(cluster, Some(number)).await
    }

    /// Kills the plugin and then the reporter. Returns both, restarted, and the object that they healed.
    async fn survives_kills(&self, cluster: &Cluster) -> Result<(Process, Process, Value)> {
        (self.set)(1)?;
        let mut plugin = (self.start)()?;
        let mut reporter = start_reporter(cluster)?;
        self.shows(cluster, Some(1)).await?;
        until("the plugin to be registered", async || Ok(plugin.log().contains("registered\n"))).await?;
        self.changes_to(cluster, 2).await?;

        let killed = Instant::now();
        plugin.kill();
        self.shows(cluster, None).await?;
        assert!(killed.elapsed() >= GRACE, "the report stood for only {:?}", killed.elapsed());
        listed(cluster, &format!("{} socket failing", self.name)).await?;
        assert!(self.socket_exists(cluster), "there is no stale socket to replace");
        plugin = (self.start)()?;
        self.shows(cluster, Some(2)).await?;

        // The checkpoint cannot know of a change that is made while the reporter is down.
        reporter.kill();
        (self.set)(3)?;
        reporter = start_reporter(cluster)?;
        self.shows(cluster, Some(3)).await?;
        let cnr = self.changes_to(cluster, 4).await?;
        Ok((plugin, reporter, cnr))
    }

    async fn leaves_on_sigterm(&self, cluster: &Cluster, mut plugin: Process) -> Result<()> {
        assert_eq!(plugin.exit_status(), None);
        assert!(plugin.terminate(PATIENCE).await?.success(), "{}", plugin.log());
        assert!(!self.socket_exists(cluster), "it left its socket");
        Ok(())
    }

    fn socket_exists(&self, cluster: &Cluster) -> bool {
        Path::new(&cluster.path(&format!("plugins/{}.sock", self.name))).exists()
    }
}

fn start_reporter(cluster: &Cluster) -> Result<Process> {
    cluster.start("reporter", &["--plugin-grace", &format!("{}s", GRACE.as_secs())])
}

/// Waits for `ullage plugins` to print these words, however they are spaced.
async fn listed(cluster: &Cluster, words: &str) -> Result<()> {
    until(&format!("the list to show {words:?}"), async || {
        let mut command = tokio::process::Command::new(ULLAGE);
        let list = command.args(["plugins", "--reporter", &cluster.addr("reporter")]).output().await?.stdout;
        Ok(String::from_utf8(list)?.split_whitespace().collect::<Vec<_>>().join(" ").contains(words))
    })
    .await
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn the_python_plugin_reports_streams_and_heals() -> Result<()> {
    reports_streams_and_heals(EXAMPLES).await
}

pub(crate) async fn reports_streams_and_heals(examples: &str) -> Result<()> {
    let cluster = Cluster::with_node().await?;
    generate(&cluster, examples).await?;
    let (labels, draft) = (cluster.path("labels"), cluster.path("labels.new"));
    let write = |text: &str| fs::write(&draft, text).and_then(|()| fs::rename(&draft, &labels));
    let example = Example {
        name: "python-labels",
        start: &|| python(&cluster, examples, "reporter_plugin.py", &[&cluster.path("plugins"), &labels]),
        set: &|number| write(&format!("\nexample.com/shelf = {number}\n")),
        pointer: "/metadata/labels/example.com~1shelf",
    };
    let (plugin, _reporter, cnr) = example.survives_kills(&cluster).await?;
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = json!({"propertyName": "kernel", "propertyValues": [release.trim()]});
    assert_eq!(cnr["spec"]["nodeResourceProperties"], json!([kernel]));

    // Polls alone would have passed so far.
    let mut client = ReporterPluginClient::new(cluster.channel("plugins/python-labels").await?);
    let mut stream = client.list_and_watch_report_content(Empty {}).await?.into_inner();
    for number in [4, 5] {
        (example.set)(number)?;
        let report = timeout(PATIENCE, stream.message()).await??.context("the stream ended")?;
        let streamed: Value = serde_json::from_slice(&report.content[0].field[0].value)?;
        assert_eq!(streamed, json!({"example.com/shelf": number.to_string()}));
    }

    write("example.com/shelf=top left\n")?;
    listed(&cluster, "refused CustomNodeResource.Metadata.Labels: [example.com/shelf]: \"top left\"").await?;
    fs::remove_file(&labels)?;
    listed(&cluster, &format!("No such file or directory: '{labels}'")).await?;
    example.changes_to(&cluster, 6).await?;
    example.leaves_on_sigterm(&cluster, plugin).await
}

#[tokio::test]
#[ignore = "tier clients: needs Go and buf"]
async fn the_go_plugin_is_polled_and_heals() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let program = cluster.path("reporter-plugin");
    let devices = cluster.path("devices");
    // With no deadline, because a cold build also compiles Go's standard library.
    for arguments in [&["generate"][..], &["build", "-o", &program]] {
        let mut go = tokio::process::Command::new("go");
        let ran = go.args(arguments).current_dir(format!("{EXAMPLES}/go")).output().await.context(INSTALL)?;
        ensure!(ran.status.success(), "go {} failed: {}", arguments[0], String::from_utf8_lossy(&ran.stderr));
    }
    fs::create_dir(&devices)?;
    fs::write(format!("{devices}/control"), "")?;
    let example = Example {
        name: "go-devices",
        start: &|| {
            let mut command = Command::new(&program);
            command.args([&cluster.path("plugins"), "example.com/card", &format!("{devices}/card*")]);
            spawn(&cluster, "go-devices", command)
        },
        // The number only ever rises by one.
        set: &|number| fs::write(format!("{devices}/card{number}"), ""),
        pointer: "/status/resources/allocatable/example.com~1card",
    };
    let (plugin, _reporter, cnr) = example.survives_kills(&cluster).await?;
    assert_eq!(cnr["status"]["resources"]["capacity"], json!({"example.com/card": "4"}));
    example.leaves_on_sigterm(&cluster, plugin).await
}

#[tokio::test]
#[ignore = "tier clients: needs grpcurl"]
async fn the_manuals_push_works_as_printed() -> Result<()> {
    let script = include_str!("../../docs/extending/reporter-plugins.md")
        .split_once("\n## Pushing\n")
        .and_then(|(_, section)| section.split_once("```sh\n")?.1.split_once("```"))
        .context("the manual has no script under \"Pushing\"")?
        .0;
    let (before, after) =
        script.split_once("unix:/tmp/ullage/reporter.sock").context("its address changed")?;

    let cluster = Cluster::with_node().await?;
    let _reporter = start_reporter(&cluster)?;
    cluster.cnr_where("the object", Value::is_object).await?;
    let mut command = Command::new("sh");
    command.arg("-ec").arg(format!("{before}{}{after}", cluster.addr("reporter")));
    let reply: Value = serde_json::from_str(&output(spawn(&cluster, "push", command)?).await?)?;
    assert_eq!(reply["refusals"], Value::Null);
    cluster.cnr_where("the label", |cnr| cnr["metadata"]["labels"]["example.com/disk"] == "fast").await?;
    listed(&cluster, "my-script push live").await
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn a_python_plugins_number_changes_where_a_pod_goes() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let silent = ullage_sandbox::SimulatedNode::new("silent").resource("cpu", "8").resource("memory", "16Gi");
    cluster.sandbox.create_nodes(&[silent]).await?;
    let manual = include_str!("../../docs/operating/configuration.md").split("```yaml\n");
    let config =
        manual.filter_map(|block| block.split("```").next()).find(|block| block.contains("propertyScores:"));
    fs::write(cluster.path("config.yaml"), config.context("no configuration")?)?;
    let _services = [
        start_reporter(&cluster)?,
        cluster.start("cache", &[])?,
        cluster.start("scheduler", &["--config", &cluster.path("config.yaml")])?,
    ];

    let [plugins, labels, number, draft] =
        ["plugins", "labels", "temperature", "draft"].map(|name| cluster.path(name));
    [&labels, &number].into_iter().try_for_each(|file| fs::write(file, ""))?;
    generate(&cluster, EXAMPLES).await?;
    let _plugin = python(&cluster, EXAMPLES, "reporter_plugin.py", &[&plugins, &labels, &number])?;
    let cache =
        ullage_proto::cache::cache_service_client::CacheServiceClient::new(cluster.channel("cache").await?);
    let place_at = async |temperature: &str, mut pod: Value| {
        fs::write(&draft, temperature).and_then(|()| fs::rename(&draft, &number))?;
        until("the cache to have the number", async || {
            let node =
                cache.clone().get_node(ullage_proto::cache::GetNodeRequest { name: NODE.into() }).await;
            let report = node.ok().and_then(|node| node.into_inner().state?.report).unwrap_or_default();
            Ok(report.properties.iter().any(|property| property.quantity() == temperature))
        })
        .await?;
        pod["metadata"]["name"] = format!("at-{temperature}").into();
        cluster.create(pod).await
    };
    for (temperature, want) in [("40", NODE), ("80", "silent"), ("45", NODE)] {
        place_at(temperature, pod("", json!({}))).await?;
        assert_eq!(cluster.bound(&format!("at-{temperature}")).await?, want);
    }
    let mut pinned = pod("", json!({}));
    pinned["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": NODE});
    place_at("95", pinned).await?;
    assert!(cluster.waits("at-95", "Unschedulable").await?.ends_with("1 ruled out by a property filter"));
    place_at("60", pod("", json!({}))).await?;
    assert_eq!(cluster.bound("at-95").await?, NODE);
    Ok(())
}
