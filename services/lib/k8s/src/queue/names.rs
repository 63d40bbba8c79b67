//! The labels, annotations and fields with which pods and PodGroups name their queues.

use serde_json::Value;
use ullage_mesh::clip;

use super::{QUEUE_LABEL, QueueFormat, QueueName};
use crate::Object;

const VOLCANO: [&str; 2] = ["scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"];
const KAI: &str = "kai.scheduler/queue";
/// This key has no prefix, so on a pod that is not sent to KAI it is the user's own label.
const KAI_PROJECT: &str = "project";
const KOORDINATOR: &str = "quota.scheduling.koordinator.sh/name";

pub(crate) fn of_pod<Spec, Status>(pod: &Object<Spec, Status>, scheduler_name: &str) -> Box<[QueueName]> {
    let is_for_kai = Some(scheduler_name) == QueueFormat::Kai.scheduler_name();
    let project = if is_for_kai { pod.label(KAI_PROJECT) } else { None };
    names(pod, None, project).into()
}

/// `format` is the one that the PodGroup's `spec.queue` is in, if its kind has that field.
pub(crate) fn of_group(group: &Object<Value, Value>, format: Option<QueueFormat>) -> Vec<QueueName> {
    names(group, format.zip(group.spec["queue"].as_str()), None)
}

/// At most one name for each format.
fn names<Spec, Status>(
    object: &Object<Spec, Status>,
    field: Option<(QueueFormat, &str)>,
    project: Option<&str>,
) -> Vec<QueueName> {
    let label = |key| object.label(key).filter(|name| !name.is_empty());
    let either = |key| label(key).or_else(|| object.annotation(key).filter(|name| !name.is_empty()));
    let candidates = [
        either(QUEUE_LABEL).map(|name| (QueueFormat::Ullage, name)),
        field,
        VOLCANO.into_iter().find_map(either).map(|name| (QueueFormat::Volcano, name)),
        label(KAI).or(project).map(|name| (QueueFormat::Kai, name)),
        label(KOORDINATOR).map(|name| (QueueFormat::Koordinator, name)),
    ];
    let mut names = Vec::<QueueName>::new();
    for (format, name) in candidates.into_iter().flatten() {
        if !name.is_empty()
            && Some(name) != format.default_name()
            && names.iter().all(|it| it.format != format)
        {
            names.push(QueueName { format, name: clip(name).into() });
        }
    }
    names
}
