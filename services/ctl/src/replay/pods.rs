//! Reads jobs from a dump of finished pods. A gang is one job, from its first member's start to its last one's end.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;
use ullage_k8s::Pod;

use super::{
    cluster::amounts,
    records::{MAX_PODS, MAX_TIME, Record},
};
use crate::{manifest, output::counted};

pub(super) fn read(path: &Path, notes: &mut Vec<String>) -> Result<Vec<Record>> {
    // By namespace and name: the job, and when it started and ended.
    let mut jobs = BTreeMap::<_, (Record, i64, i64)>::new();
    let mut left_out = 0;
    for mut object in manifest::read(path)?.into_iter().filter(|object| object.is("v1", "Pod")) {
        object.normalize()?;
        let pod: Pod = ullage_k8s::decode(&object.value).map_err(|why| object.error_at("", &why))?;
        let Some((start, end)) = run_of(&object.value["status"]).filter(|_| pod.phase.is_terminal()) else {
            left_out += 1;
            continue;
        };
        if pod.created == 0 {
            return Err(object.error_at("/metadata", "it has no creationTimestamp"));
        }
        let times = pod.times.as_deref();
        let seconds = times.and_then(|it| it.expected_seconds.into_iter().chain(it.deadline_seconds).min());
        let first = Record {
            place: format!("the pod {}/{}", pod.namespace, pod.name),
            team: pod.queue_names.first().map_or(&pod.namespace, |queue| &queue.name).to_string(),
            submitted: pod.created,
            estimate: seconds
                .and_then(|it| it.try_into().ok())
                .map(Duration::from_secs)
                .filter(|it| *it <= MAX_TIME),
            priority: pod.priority,
            is_movable: times.and_then(|it| it.is_movable),
            ..Record::default()
        };
        let owner = pod.owner.as_ref().map(|owner| owner.uid.clone()).filter(|_| pod.group.is_some());
        let key = (
            pod.namespace.clone(),
            pod.group.clone().ok_or_else(|| (pod.name.clone(), pod.uid.clone())),
            owner,
        );
        let (record, started, ended) = jobs.entry(key).or_insert((first, start, end));
        (*started, *ended) = (start.min(*started), end.max(*ended));
        record.submitted = record.submitted.min(pod.created);
        record.run_time = Duration::from_secs(ended.abs_diff(*started));
        record.total = record.total + amounts(&pod.spec().requests);
        record.pods = Some(record.pods.unwrap_or(0) + 1);
        if end < start || record.run_time > MAX_TIME || record.pods > Some(MAX_PODS as usize) {
            let why = format!(
                "its job must end after its start, by up to 400 days, and have up to {MAX_PODS} pods"
            );
            return Err(object.error_at("/status", &why));
        }
    }
    if left_out > 0 {
        notes.push(format!("{} had not finished, and so left out", counted(left_out, "pod")));
    }
    Ok(jobs.into_values().map(|(record, ..)| record).collect())
}

/// When the pod started, and when its last container ended.
fn run_of(status: &Value) -> Option<(i64, i64)> {
    let seconds = |date: &Value| Some(date.as_str()?.parse::<Timestamp>().ok()?.as_second());
    let containers = status["containerStatuses"].as_array()?.iter();
    Some((
        seconds(&status["startTime"])?,
        containers.filter_map(|it| seconds(&it["state"]["terminated"]["finishedAt"])).max()?,
    ))
}
