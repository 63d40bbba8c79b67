//! Checks that queue objects are read and valid, and that no pod must pass both Kueue's quota and a queue's.

use anyhow::Result;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use ullage_k8s::{
    Kind, Pod, decode,
    queue::{QUEUE_LABEL, QueueFormat},
    within_deadline,
};
use ullage_proto::cache::{GetStatusResponse, ListQueuesResponse};

use super::Findings;
use crate::{
    output::{counted, some_of},
    pages::{self, PAGE_LEN},
};

/// Further queues with problems, or with warnings, are only named.
const MAX_DETAILED: usize = 5;
/// Kueue gives this label to the pods of a job that it has admitted.
const KUEUE_LABEL: &str = "kueue.x-k8s.io/podset";
/// The other projects make these objects themselves, so they are no sign that anyone uses queues.
const BUILT_IN: [&str; 7] = [
    "root",
    "default",
    "default-queue",
    "default-parent-queue",
    "koordinator-root-quota",
    "koordinator-default-quota",
    "koordinator-system-quota",
];

/// The formats that the cache reads. A standby knows them too.
pub(super) fn formats(status: &GetStatusResponse) -> Vec<QueueFormat> {
    let is_watched =
        |format: &QueueFormat| status.watches.iter().any(|watch| watch.kind == format.crd_name());
    QueueFormat::ALL.iter().copied().filter(is_watched).collect()
}

pub(super) async fn check_unread(findings: &mut Findings, client: &Client, status: &GetStatusResponse) {
    let read = formats(status);
    for &format in QueueFormat::ALL.iter().filter(|format| !read.contains(format)) {
        let api = Api::<DynamicObject>::all_with(client.clone(), &format.resource());
        let objects = match within_deadline(api.list_metadata(&ListParams::default().limit(PAGE_LEN))).await {
            Ok(objects) => objects,
            Err(error) if error.code() == Some(404) => continue,
            Err(error) => return findings.unchecked("queues", error),
        };
        let is_users = |name: &String| format == QueueFormat::Ullage || !BUILT_IN.contains(&name.as_str());
        let names = Vec::from_iter(objects.iter().map(ResourceExt::name_any).filter(is_users));
        if !names.is_empty() {
            let detail = format!(
                "{} is not read, so these limit none of Ullage's pods: {}",
                format.crd_name(),
                some_of(&names)
            );
            let remedy = format!(
                "To enforce them, add {format} to the chart's queues.formats, or to --queue-formats."
            );
            findings.warn("queues", detail, &remedy);
        }
    }
}

pub(super) fn check_problems(
    findings: &mut Findings,
    ListQueuesResponse { queues, .. }: &ListQueuesResponse,
) {
    let invalid = queues.iter().filter(|it| !it.problem.is_empty());
    let errors = details(invalid.map(|it| (&it.key, format!("takes no pods: {}", it.problem))));
    let doubtful = queues.iter().filter(|it| !it.warnings.is_empty());
    let warnings =
        details(doubtful.map(|it| (&it.key, format!("has a warning: {}", it.warnings.join("; ")))));
    if queues.is_empty() {
        findings.ok("queues", "none is read, so pods go by priority and age".into());
    } else if errors.is_empty() && warnings.is_empty() {
        findings.ok("queues", format!("{}, and none has a problem", counted(queues.len(), "queue")));
    }
    for detail in errors {
        findings.error("queues", detail, "Correct the queue's object. Its running pods stay meanwhile.");
    }
    for detail in warnings {
        findings.warn("queues", detail, "`ullage queues` shows what each queue gets.");
    }
}

fn details<'a>(mut all: impl Iterator<Item = (&'a String, String)>) -> Vec<String> {
    let mut details =
        Vec::from_iter(all.by_ref().take(MAX_DETAILED).map(|(key, text)| format!("{key} {text}")));
    let rest = Vec::from_iter(all.map(|(key, _)| key));
    if !rest.is_empty() {
        details.push(format!("and likewise {}", some_of(&rest)));
    }
    details
}

pub(super) async fn check_kueue(findings: &mut Findings, client: &Client, status: &GetStatusResponse) {
    match under_both(client, status).await {
        Ok(pods) if pods.is_empty() => {}
        Ok(pods) => {
            let detail = format!(
                "these were admitted by Kueue, and must pass a queue's limit too: {}",
                some_of(&pods)
            );
            let remedy = format!(
                "Let one of the two decide: take {QUEUE_LABEL} or its like off these jobs, and their namespaces off the queues."
            );
            findings.warn("kueue", detail, &remedy);
        }
        Err(error) => findings.unchecked("kueue", error),
    }
}

/// Our unfinished pods that Kueue has admitted, and that name a queue or are charged to one other than `default`.
async fn under_both(client: &Client, status: &GetStatusResponse) -> Result<Vec<String>> {
    let read = formats(status);
    let api = Api::<DynamicObject>::all_with(client.clone(), &Pod::resource());

    let mut names = Vec::new();
    pages::each(&api, ListParams::default().labels(KUEUE_LABEL), |object| {
        let Ok(pod) = decode::<Pod>(&serde_json::json!(object)) else { return };
        let is_ours = status.scheduler_names.iter().any(|name| *name == pod.scheduler_name);
        let is_in_queue = pod.queue_names.iter().any(|name| read.contains(&name.format))
            || pod.charged_queue.is_some_and(|key| key != "default");
        if is_ours && is_in_queue && !pod.phase.is_terminal() {
            names.push(format!("{}/{}", pod.namespace, pod.name));
        }
    })
    .await?;
    Ok(names)
}
