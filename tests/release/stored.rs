//! Today's services take over the objects and the checkpoint that a release left at the end of the scenario.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch},
};
use ullage_k8s::{Pod, cnr, decode};
use ullage_model::{Name, resources::RECLAIMED_MILLICPU};

use super::{
    scenario::{RUN_DIR, STORED, marks},
    *,
};

pub(super) fn objects(release: Release, file: &str) -> Result<Vec<Value>> {
    Ok(items(&serde_json::from_str::<Value>(&release.read(file)?)?["items"]).into())
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name).unwrap()
}

impl Cluster {
    /// Creates the wanted objects, and checks that today's CRDs drop nothing of them.
    pub(super) async fn restore(
        &self,
        objects: &[Value],
        is_wanted: impl Fn(&str, &str) -> bool,
    ) -> Result<()> {
        let client = self.sandbox.client();
        let is_wanted =
            |it: &&Value| is_wanted(it["kind"].as_str().unwrap(), it["metadata"]["name"].as_str().unwrap());
        let objects = Vec::from_iter(objects.iter().filter(is_wanted));
        let api = |object: &Value| {
            let typed: DynamicObject = serde_json::from_value(object.clone())?;
            let resource = ApiResource::from_gvk(&typed.types.as_ref().context("no kind")?.try_into()?);
            anyhow::Ok(match typed.namespace() {
                Some(namespace) => {
                    Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &resource)
                }
                None => Api::all_with(client.clone(), &resource),
            })
        };
        // The API server gives out new UIDs, so references to the old ones are put right afterwards.
        let mut renamed = vec![(RUN_DIR.to_owned(), self.sandbox.dir().display().to_string())];
        for &object in &objects {
            let mut new = object.clone();
            new["metadata"] =
                json!({"name": object["metadata"]["name"], "labels": object["metadata"]["labels"]});
            let created = api(object)?.create(&Default::default(), &serde_json::from_value(new)?).await?;
            renamed.push((object["metadata"]["uid"].as_str().unwrap().into(), created.uid().unwrap()));
        }
        for object in objects {
            let text = renamed.iter().fold(object.to_string(), |text, (old, new)| text.replace(old, new));
            let (api, old) = (api(object)?, serde_json::from_str::<Value>(&text)?);
            let (name, metadata) = (old["metadata"]["name"].as_str().unwrap(), &old["metadata"]);
            let rest = json!({"annotations": metadata["annotations"], "ownerReferences": metadata["ownerReferences"]});
            let mut new =
                api.patch(name, &Default::default(), &Patch::Merge(json!({"metadata": rest}))).await?;
            // A kind with no status subresource has had its status since it was created.
            if old["status"] != new.data["status"] {
                new = api
                    .patch_status(name, &Default::default(), &Patch::Merge(json!({"status": old["status"]})))
                    .await?;
            }
            if old["kind"] == "Node" {
                // A new Node is tainted as not ready.
                new = api
                    .patch(
                        name,
                        &Default::default(),
                        &Patch::Merge(json!({"spec": {"taints": old["spec"]["taints"]}})),
                    )
                    .await?;
            }
            let lost = Vec::from_iter(fields(&old).difference(&fields(&json!(new))).cloned());
            ensure!(lost.is_empty(), "the API server has dropped parts of {name}: {lost:#?}");
        }
        Ok(())
    }
}

pub(super) async fn with_crds() -> Result<Cluster> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
    Ok(cluster)
}

#[test]
fn every_annotation_of_a_pod_and_of_a_report_is_decoded() -> Result<()> {
    for release in RELEASES {
        let objects = objects(release, STORED)?;
        let pod = |name| decode::<Pod>(find(&objects, "Pod", name)).unwrap();
        let names = |name: &str| vec![Name::from(name)];

        let (first, second) = (pod("cut-0"), pod("cut-1"));
        assert_eq!((first.term, first.next_in_commit), (Some(1), Some(second.uid)));
        let terms = first.gang_terms.unwrap();
        assert_eq!(
            (first.group, terms.min_member, terms.required_topology),
            (Some("cut".into()), 2, names("rack"))
        );
        assert_eq!([pod("spark-0").is_head, pod("spark-1").is_head], [true, false]);
        assert_eq!(pod("spark-0").gang_terms.unwrap().preferred_topology, names("kubernetes.io/hostname"));

        let aligned = pod("aligned");
        assert_eq!(aligned.zones, [(0, [("cpu", 2000), ("memory", 1 << 30)].into())]);
        let alignment = aligned.template.presence.alignment.clone().unwrap();
        assert_eq!(
            (alignment.binding, alignment.also_bound),
            (ullage_model::NumaBinding::Bound, names("example.com/disk"))
        );

        let stored = find(&objects, "CustomNodeResource", NODE);
        let report = decode::<cnr::Observed>(stored).unwrap();
        assert_eq!(report.lease.as_deref(), Some("default/ullage-node-node-a"));
        assert_eq!(
            report.traceparent.unwrap(),
            stored["metadata"]["annotations"]["ullage.dev/traceparent"].as_str().unwrap()
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "tier release: needs an API server of its own"]
async fn the_cache_finishes_what_the_releases_leader_left_half_done() -> Result<()> {
    for release in RELEASES {
        let (cluster, objects) = (with_crds().await?, objects(release, STORED)?);
        // The API server has its own classes. The preemptor would have its last victim evicted, marked or not.
        let is_wanted =
            |kind: &str, name: &str| !name.starts_with("system-") && (kind, name) != ("Pod", "urgent");
        cluster.restore(&objects, is_wanted).await?;
        // The Lease's own duration would only make the test wait.
        cluster.kubectl(r#"patch lease ullage-cache -p {"spec":{"leaseDurationSeconds":2}}"#).await?;
        // Nothing answers at the old leader's addresses, which a command takes from the Lease.
        assert!(!cluster.says("nodes", &[&cluster.addr("read")]).await?);
        let _services =
            [cluster.start("scheduler", &[])?, cluster.start("cache", &["--part-bound-deadline", "2s"])?];

        assert_eq!(cluster.bound("cut-1").await?, "b1");
        assert_eq!(cluster.pods().get("cut-1").await?.annotations()["ullage.dev/term"], "2");
        cluster
            .admin_shows("cache", "/metrics", "ullage_cache_repairs_total{outcome=\"completed\"} 1\n")
            .await?;
        // Only their conditions show that these gangs were being evicted.
        for reason in ["PartBound", "LateBind", "Preempted"] {
            let marked = Vec::from_iter(objects.iter().filter(|it| marks(it).any(|mark| mark == reason)));
            assert!(!marked.is_empty(), "no pod is marked {reason}");
            for pod in marked {
                cluster.is_gone(pod["metadata"]["name"].as_str().unwrap()).await?;
            }
        }
        for pod in ["aligned", "reclaimed", "spark-0", "spark-1", "cut-0"] {
            assert_eq!(cluster.pods().get(pod).await?.metadata.deletion_timestamp, None, "{pod} was evicted");
        }
        let shortage = cluster.ask_json("explain group/too-big").await?["now"]["shortage"].take();
        assert_eq!(
            json!([shortage["domain"], shortage["holds"], shortage["needed"]]),
            json!(["rack=a", 3, 4])
        );

        // The report counts only while the Lease that it names is renewed.
        let offers = async |millicpu: i64| {
            until(&format!("the cache to offer {millicpu}"), async || {
                let node = cluster.ask_json(&format!("nodes {NODE}")).await?;
                ensure!(
                    node["allocatable"]["example.com/disk"] == 2 && node["zones"][0]["id"] == 0,
                    "{node}"
                );
                Ok(node["allocatable"][RECLAIMED_MILLICPU].as_i64().unwrap_or(0) == millicpu)
            })
            .await
        };
        offers(0).await?;
        let renewal = json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}});
        cluster.kubectl(&format!("patch lease ullage-node-{NODE} -p {renewal}")).await?;
        let offer = &find(&objects, "CustomNodeResource", NODE)["status"]["resources"]["allocatable"];
        offers(offer[RECLAIMED_MILLICPU].as_str().unwrap().parse()?).await?;
    }
    Ok(())
}

/// What plugins have reported of an object, without the reclaimed resources, which no checkpoint has.
fn reported(object: &Value) -> Facts {
    let leaves = walk("", object).into_iter().filter(|(_, value)| !value.is_object() && !value.is_array());
    let is_reported = |path: &str| {
        let is_own = path.starts_with(".metadata") && !path.contains(".example.com/");
        !is_own && !path.contains("/reclaimed_")
    };
    leaves.filter(|(path, _)| is_reported(path)).map(|(path, value)| format!("{path} is {value}")).collect()
}

#[tokio::test]
#[ignore = "tier release: needs an API server of its own"]
async fn the_reporter_clears_what_the_release_wrote_and_restores_it_from_the_checkpoint() -> Result<()> {
    for release in RELEASES {
        let (cluster, objects) = (with_crds().await?, objects(release, STORED)?);
        cluster.restore(&objects, |_, name| name == NODE).await?;

        // With no checkpoint, only the annotation says which label is the reporter's.
        let mut reporter = cluster.start_lone_reporter(&["--plugin-grace", "1s"])?;
        let is_cleared = |cnr: &Value| {
            cnr["metadata"]["labels"] == json!({"example.com/owner": "someone"})
                && items(&cnr["spec"]["taints"]).is_empty()
                && items(&cnr["spec"]["nodeResourceProperties"]).is_empty()
        };
        cluster.cnr_where("the release's reports to be cleared", is_cleared).await?;
        cluster.nrt_where("the release's zones to be cleared", |nrt| nrt["zones"] == json!([])).await?;
        reporter.terminate(DRAIN).await?;

        // A push is restored only until it expires.
        let checkpoint = release.read("stored/reports.json")?;
        let expired = serde_json::from_str::<Value>(&checkpoint)?;
        let (_, expiry) =
            walk("", &expired).into_iter().find(|(path, _)| path.ends_with(".expires")).unwrap();
        let later = Timestamp::now() + SignedDuration::from_mins(30);
        fs::write(
            cluster.path("state/reports.json"),
            checkpoint.replace(expiry.as_str().unwrap(), &later.to_string()),
        )?;
        let _reporter = cluster.start_lone_reporter(&["--plugin-grace", "1h"])?;
        let [cnr, nrt] =
            ["CustomNodeResource", "NodeResourceTopology"].map(|kind| reported(find(&objects, kind, NODE)));
        cluster.cnr_where(&format!("{cnr:#?}"), |now| reported(now).is_superset(&cnr)).await?;
        cluster.nrt_where(&format!("{nrt:#?}"), |now| reported(now).is_superset(&nrt)).await?;
    }
    Ok(())
}
