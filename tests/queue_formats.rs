//! Queues in each format: limits, taking back, and the status that each project's tools read.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams},
};
use serde_json::{Value, json};
use ullage_k8s::queue::QueueFormat;
use ullage_sandbox::{Process, SimulatedNode};

use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";

/// The team's queue, which has the name of its namespace and is guaranteed 2 GPUs.
fn queue(format: QueueFormat, team: &str, limit: u32) -> Value {
    let (two, most) = (json!({GPU: 2}), json!({GPU: limit}));
    let spec = match format {
        QueueFormat::Ullage => json!({"guaranteed": two, "limit": most, "namespaces": [team]}),
        QueueFormat::Volcano => json!({"deserved": two, "capability": most}),
        QueueFormat::Kai => json!({"resources": {"gpu": {"quota": 2, "limit": limit, "overQuotaWeight": 1}}}),
        _ => json!({"min": two, "max": most}),
    };
    let resource = format.resource();
    let metadata = json!({"name": team, "namespace": format.is_namespaced().then_some(team)});
    json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec})
}

impl Cluster {
    /// One node of 4 GPUs, and the namespaces of the teams `a` and `b`.
    async fn with_two_teams(crds: &str, flags: &[&str]) -> Result<(Self, [Process; 2])> {
        let cluster = Self::bare().await?;
        cluster.sandbox.install_crds(crds).await?;
        cluster.sandbox.create_nodes(&[SimulatedNode::new(NODE).resource(GPU, "4")]).await?;
        for team in ["a", "b"] {
            cluster.kubectl(&format!("create namespace {team}")).await?;
        }
        let services = [cluster.start("scheduler", &[])?, cluster.start("cache", flags)?];
        Ok((cluster, services))
    }

    fn pods_of(&self, team: &str) -> Api<Pod> {
        Api::namespaced(self.sandbox.client(), team)
    }

    async fn submit_to(&self, format: QueueFormat, team: &str, names: &[&str]) -> Result<()> {
        for name in names {
            let mut pod = pod(name, json!({GPU: 1}));
            match format {
                QueueFormat::Volcano => {
                    pod["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"] = team.into()
                }
                QueueFormat::Kai => pod["metadata"]["labels"]["kai.scheduler/queue"] = team.into(),
                _ => {}
            }
            self.pods_of(team).create(&Default::default(), &serde_json::from_value(pod)?).await?;
        }
        Ok(())
    }

    /// Waits for the team's pods to be in these states, in any order: running, terminating, or why they wait.
    async fn team_has(&self, team: &str, wanted: &[&str]) -> Result<()> {
        let state = |pod: Pod| {
            if pod.metadata.deletion_timestamp.is_some() {
                return "terminating".to_owned();
            }
            if node_of(&pod).is_some() {
                return "running".to_owned();
            }
            let conditions = pod.status.and_then(|status| status.conditions).unwrap_or_default();
            conditions.into_iter().find_map(|it| it.reason).unwrap_or_default()
        };
        until(&format!("the pods of {team} to be {wanted:?}"), async || {
            let mut states =
                Vec::from_iter(self.pods_of(team).list(&Default::default()).await?.into_iter().map(state));
            states.sort();
            Ok(states == wanted)
        })
        .await
    }

    async fn remove_all_of(&self, team: &str) -> Result<()> {
        let at_once = DeleteParams::default().grace_period(0);
        self.pods_of(team).delete_collection(&at_once, &ListParams::default()).await?;
        Ok(())
    }

    async fn queue_where(
        &self,
        format: QueueFormat,
        team: &str,
        is_right: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let api = Api::<DynamicObject>::all_with(self.sandbox.client(), &format.resource());
        eventually(&format!("the status of the {format} queue {team}"), async || {
            let found = api.list(&Default::default()).await?.into_iter().find(|it| it.name_any() == team);
            Ok(Some(json!(found)).filter(&is_right))
        })
        .await
    }

    /// Ends with two pods of `b` running, and one over its limit.
    async fn limits_hold_and_capacity_is_taken_back(&self, format: QueueFormat) -> Result<()> {
        for (team, limit) in [("a", 4), ("b", 2)] {
            self.kubectl_apply(&queue(format, team, limit).to_string()).await?;
        }
        self.says("queues", &[&format!("{} ", format.key("a")), &format!("{} ", format.key("b"))]).await?;
        self.submit_to(format, "a", &["p0", "p1", "p2", "p3", "p4"]).await?;
        self.team_has("a", &["QueueLimit", "running", "running", "running", "running"]).await?;

        self.submit_to(format, "b", &["p0", "p1", "p2"]).await?;
        let victims = eventually("two victims", async || {
            let mut pods = self.pods_of("a").list(&Default::default()).await?.items;
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_some());
            Ok((pods.len() == 2).then_some(pods))
        });
        for victim in victims.await? {
            self.pods_of("a").delete(&victim.name_any(), &DeleteParams::default().grace_period(0)).await?;
        }
        self.team_has("b", &["QueueLimit", "running", "running"]).await?;
        self.team_has("a", &["Unschedulable", "running", "running"]).await?;

        let field = match format {
            QueueFormat::Volcano | QueueFormat::Kai => "allocated",
            _ => "used",
        };
        self.queue_where(format, "a", |it| it["status"][field][GPU] == "2").await?;
        self.remove_all_of("a").await?;
        self.queue_where(format, "a", |it| it["status"][field][GPU].is_null()).await?;
        let is_complete = |queue: &Value| {
            let status = &queue["status"];
            let request =
                queue["metadata"]["annotations"]["quota.scheduling.koordinator.sh/runtime"].as_str();
            status[field][GPU] == "2"
                && match format {
                    QueueFormat::Ullage => status["runningPods"] == 2 && status["waitingPods"] == 1,
                    QueueFormat::Volcano => status["state"] == "Open",
                    QueueFormat::Kai => {
                        status["requested"][GPU] == "3" && status["conditions"][0]["status"] == "True"
                    }
                    QueueFormat::Koordinator => {
                        request.is_some_and(|it| it.contains(r#""nvidia.com/gpu":"2""#))
                    }
                    _ => true,
                }
        };
        self.queue_where(format, "b", is_complete).await?;
        // Two GPUs have been free for as long as the statuses took.
        self.team_has("b", &["QueueLimit", "running", "running"]).await
    }
}

pub(crate) async fn other_projects_queues_work(crds: &str) -> Result<()> {
    let flags = ["--queue-formats", "volcano,kai,koordinator,scheduler-plugins"];
    let (cluster, _services) = Cluster::with_two_teams(crds, &flags).await?;
    for &format in &QueueFormat::ALL[1..] {
        cluster.limits_hold_and_capacity_is_taken_back(format).await?;
        let before = cluster.writes(&format.resource().plural).await?;
        tokio::time::sleep(Duration::from_secs(3)).await;
        assert_eq!(cluster.writes(&format.resource().plural).await?, before, "{format} is written at rest");
        cluster.remove_all_of("b").await?;
        cluster.kubectl(&format!("delete {} --all --all-namespaces", format.crd_name())).await?;
    }
    Ok(())
}

#[tokio::test]
async fn our_queues_limit_and_take_back_and_say_what_is_wrong_with_them() -> Result<()> {
    let flags = ["--usage-half-life", "1h"];
    let (cluster, [_scheduler, mut cache]) = Cluster::with_two_teams(&ullage_k8s::crds()?, &flags).await?;
    cluster.limits_hold_and_capacity_is_taken_back(QueueFormat::Ullage).await?;
    let table = cluster.kubectl("get uq b --no-headers").await?;
    assert_eq!(Vec::from_iter(table.split_whitespace().take(4)), ["b", "True", "2", "1"]);
    let saved = cluster.kubectl("get configmap ullage-queue-usage -o jsonpath={.data}").await?;
    assert!(saved.contains("version") && saved.contains(GPU), "{saved}");

    // The next leader finds a damaged history, and schedules all the same.
    cache.terminate(DRAIN).await?;
    cluster.kubectl(r#"patch configmap ullage-queue-usage -p {"data":{"usage.json":"{"}}"#).await?;
    let _cache = cluster.start("cache", &flags)?;
    let mut typo = queue(QueueFormat::Ullage, "typo", 1);
    typo["spec"] = json!({"limits": {"cpu": 0.5}});
    let objects =
        json!({"apiVersion": "v1", "kind": "List", "items": [typo, queue(QueueFormat::Kai, "unread", 1)]});
    cluster.kubectl_apply(&objects.to_string()).await?;
    cluster.kubectl("-n b label pod p0 kueue.x-k8s.io/podset=main").await?;
    cluster.submit_to(QueueFormat::Ullage, "a", &["p0"]).await?;
    cluster.team_has("a", &["running"]).await?;
    assert!(cluster.events("ullage-queue-usage", "InvalidUsageHistory").await?[0].contains("starts again"));
    assert!(cluster.events("typo", "InvalidQueue").await?[0].contains("spec.limits: unknown field"));
    cluster
        .queue_where(QueueFormat::Ullage, "typo", |it| it["status"]["conditions"][0]["status"] == "False")
        .await?;
    let wanted = [
        "ERROR    queues      typo takes no pods: ",
        "queues.scheduling.run.ai is not read, so these limit none of Ullage's pods: unread",
        "admitted by Kueue, and must pass a queue's limit too: b/p0",
    ];
    assert!(!cluster.says("doctor", &wanted).await?);
    Ok(())
}
