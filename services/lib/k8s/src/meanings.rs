//! Finds the keys of other schedulers that Ullage can neither honour nor ignore, by the [table] of them all.

mod conditions;
mod row;
pub(crate) mod table;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::LazyLock};

use foldhash::HashMap;
use serde_json::Value;
use ullage_mesh::clip;
use ullage_model::Name;

pub(crate) use self::row::Subject;
use self::row::{Condition, Entry, Place, Row, Treatment};
use crate::{Object, json::is_blank, object::namespaced_key};

/// Keys, each of which may have a `*`, with their conditions.
type Candidates = Vec<(&'static str, Condition)>;

/// The keys that wait, by their place and [prefix](prefix_of). So a key of no such project costs one lookup.
static WAITING: LazyLock<HashMap<(Place, &str), Candidates>> = LazyLock::new(|| {
    let mut index = HashMap::<_, Candidates>::default();
    for row in table::PROJECTS.iter().flat_map(|(_, rows)| *rows) {
        if let Treatment::Waits(condition) = row.treatment {
            for &key in row.keys {
                index.entry((row.place, prefix_of(key))).or_default().push((key, condition));
            }
        }
    }
    index
});

/// The first annotation, label or request that makes a pod wait.
pub(crate) fn unsupported_in_pod<Spec, Status>(
    pod: &Object<Spec, Status>,
    subject: &Subject,
) -> Option<Name> {
    let requests =
        subject.requests.iter().filter(|&(_, amount)| amount > 0).map(|(name, _)| (name.as_str(), ""));
    first_waiting(Place::PodAnnotation, entries(pod.metadata.annotations.as_ref()), subject)
        .or_else(|| first_waiting(Place::PodLabel, entries(pod.metadata.labels.as_ref()), subject))
        .or_else(|| first_waiting(Place::Request, requests, subject))
}

/// The first field or annotation that makes a PodGroup wait. `rows` are those of its project.
pub(crate) fn unsupported_in_group(group: &Object<Value, Value>, rows: &[Row]) -> Option<Name> {
    let subject = Subject { group_key: &namespaced_key(&group.metadata), ..Subject::default() };
    unsupported_field("spec", &group.spec, rows, &subject)
        .or_else(|| first_waiting(Place::Group, entries(group.metadata.annotations.as_ref()), &subject))
}

/// The first label or annotation for which a queue takes no pods.
pub(crate) fn unsupported_in_queue(queue: &Object<Value, Value>) -> Option<Name> {
    let all = entries(queue.metadata.labels.as_ref()).chain(entries(queue.metadata.annotations.as_ref()));
    first_waiting(Place::Queue, all, &Subject::default())
}

/// Whether a pod's label or annotation is another scheduler's, and Ullage places the pod as if it were absent.
pub fn is_ignored_on_pod(key: &str) -> bool {
    let rows = table::PROJECTS.iter().flat_map(|(_, rows)| *rows);
    let mut rows = rows
        .filter(|row| matches!(row.place, Place::Pod | Place::PodAnnotation | Place::PodLabel))
        .filter(|row| row.keys.iter().any(|pattern| matches(pattern, key)))
        .peekable();
    rows.peek().is_some() && rows.all(|row| matches!(row.treatment, Treatment::Ignored))
}

fn entries(map: Option<&BTreeMap<String, String>>) -> impl Iterator<Item = (&str, &str)> {
    map.into_iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()))
}

fn first_waiting<'a>(
    place: Place,
    entries: impl Iterator<Item = (&'a str, &'a str)>,
    subject: &Subject,
) -> Option<Name> {
    let index: &HashMap<(Place, &str), Candidates> = &WAITING;
    for (key, value) in entries {
        for (pattern, condition) in index.get(&(place, prefix_of(key))).into_iter().flatten() {
            if matches(pattern, key) && condition(&Entry { key, value, subject }) {
                return Some(key.into());
            }
        }
    }
    None
}

/// The part before the slash, or all of a key that has none.
fn prefix_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(prefix, _)| prefix)
}

fn matches(pattern: &str, key: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => key == pattern,
    }
}

/// A field that the table does not have may be a newer constraint, so it waits too.
fn unsupported_field(path: &str, value: &Value, rows: &[Row], subject: &Subject) -> Option<Name> {
    if table::COMMON_FIELDS.contains(&path) || is_blank(value) {
        return None;
    }
    let fields = || rows.iter().filter(|row| row.place == Place::Field);
    if let Some(row) = fields().find(|row| row.keys.contains(&path)) {
        let entry = Entry { key: path, value: value.as_str().unwrap_or_default(), subject };
        return matches!(row.treatment, Treatment::Waits(condition) if condition(&entry))
            .then(|| path.into());
    }
    let is_inside = |key: &&str| key.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'));
    let has_known_fields = fields().any(|row| row.keys.iter().any(is_inside));
    match value {
        Value::Array(items) if has_known_fields => {
            items.iter().find_map(|item| unsupported_field(path, item, rows, subject))
        }
        Value::Object(inner) if has_known_fields => inner
            .iter()
            .find_map(|(key, value)| unsupported_field(&format!("{path}.{key}"), value, rows, subject)),
        _ => Some(clip(path).into()),
    }
}
