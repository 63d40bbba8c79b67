//! Writes how a queue is doing as each format's own status.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use ullage_mesh::clip;
use ullage_model::Resources;
use ullage_proto::cache::{QueueStatus, Resource};

use super::{QueueFormat, QueueObject};
use crate::{Condition, cnr::QuantityText, json::list};

const KOORDINATOR_PREFIX: &str = "quota.scheduling.koordinator.sh/";
const KOORDINATOR_KEYS: [&str; 6] =
    ["runtime", "request", "child-request", "guaranteed", "allocated", "non-preemptible-used"];
const READY: &str = "Ready";
const WARNING: &str = "Warning";

/// Those of an object's annotations that are a part of Koordinator's status.
pub(super) fn annotations_in(mut all: BTreeMap<String, String>) -> BTreeMap<String, String> {
    all.retain(|key, _| {
        key.strip_prefix(KOORDINATOR_PREFIX).is_some_and(|it| KOORDINATOR_KEYS.contains(&it))
    });
    all
}

impl QueueObject {
    /// A merge patch with the parts of the stored status that differ from `status`, or `None` if none does.
    pub fn status_patch(&self, status: &QueueStatus, now: Timestamp) -> Option<Value> {
        let mut patch = Patch { stored: &self.status, fields: Map::new() };
        let mut annotations = Map::new();
        let (allocated, waiting) = (amounts(&status.allocated), amounts(&status.waiting));
        let requested = allocated.plus(&waiting);
        match self.format {
            QueueFormat::Ullage => {
                patch.amounts("used", &amounts(&status.used));
                patch.amounts("waiting", &waiting);
                patch.amounts("share", &amounts(&status.share));
                patch.set("runningPods", json!(status.running_pods));
                patch.set("waitingPods", json!(status.waiting_pods));
                patch.set("conditions", self.conditions_for(status, now));
            }
            QueueFormat::Volcano => {
                patch.amounts("allocated", &allocated);
                // Any other state is Volcano's controller's, or the user's.
                if self.status["state"].as_str().unwrap_or_default().is_empty() {
                    patch.set("state", json!("Open"));
                }
            }
            QueueFormat::Kai => {
                patch.amounts("allocated", &allocated);
                patch.amounts("allocatedNonPreemptible", &amounts(&status.non_preemptible));
                patch.amounts("requested", &requested);
                let names = status.children.iter().map(|key| key.rsplit('/').next());
                patch.set("childQueues", json!(Some(Vec::from_iter(names)).filter(|it| !it.is_empty())));
                patch.set("conditions", self.conditions_for(status, now));
            }
            QueueFormat::Koordinator => {
                patch.amounts("used", &allocated);
                let values = [
                    amounts(&status.share),
                    requested.max(&self.spec.reserved),
                    requested,
                    allocated.max(&self.spec.guaranteed),
                    allocated,
                    amounts(&status.non_preemptible),
                ];
                for (key, wanted) in KOORDINATOR_KEYS.into_iter().zip(values) {
                    let key = format!("{KOORDINATOR_PREFIX}{key}");
                    let text = self.status_annotations.get(&key).map_or("{}", String::as_str);
                    if !serde_json::from_str(text).is_ok_and(|stored| has_amounts(&stored, &wanted)) {
                        annotations.insert(key, quantities(&wanted).to_string().into());
                    }
                }
            }
            QueueFormat::SchedulerPlugins => patch.amounts("used", &allocated),
        }
        if annotations.is_empty() {
            return (!patch.fields.is_empty()).then(|| json!({"status": patch.fields}));
        }
        Some(json!({"metadata": {"annotations": annotations}, "status": patch.fields}))
    }

    /// The queue's problem and its warnings, as events give them.
    pub fn complaints(status: &QueueStatus) -> Vec<Condition> {
        problem(status).into_iter().chain(warning(status)).collect()
    }

    /// Whether the stored status has this condition, ignoring the numbers in its message.
    pub fn explains(&self, why: &Condition) -> bool {
        list(&self.status["conditions"]).any(|stored| why.is_like_stored(stored))
    }

    /// Conditions of other types are kept, and so is the time of one whose status has not changed.
    fn conditions_for(&self, status: &QueueStatus, now: Timestamp) -> Value {
        let ready = match problem(status) {
            Some(why) => (READY, "False", why),
            None => {
                (READY, "True", Condition { reason: "Valid".into(), message: "the queue is in force".into() })
            }
        };
        let wanted =
            Vec::from_iter([ready].into_iter().chain(warning(status).map(|why| (WARNING, "True", why))));
        let mut conditions = Vec::from_iter(list(&self.status["conditions"]).cloned());
        conditions.retain(|it| it["type"] != WARNING || !status.warnings.is_empty());
        for (kind, state, why) in wanted {
            let mut condition = json!({
                "type": kind,
                "status": state,
                "reason": why.reason,
                "message": why.message,
                "lastTransitionTime": format!("{now:.0}"),
            });
            match conditions.iter_mut().find(|stored| stored["type"] == kind) {
                Some(stored) => {
                    if stored["status"] == state && stored["lastTransitionTime"].is_string() {
                        condition["lastTransitionTime"] = stored["lastTransitionTime"].take();
                    }
                    *stored = condition;
                }
                None => conditions.push(condition),
            }
        }
        conditions.into()
    }
}

fn problem(status: &QueueStatus) -> Option<Condition> {
    let message = clip(&status.problem).into();
    (!status.problem.is_empty()).then(|| Condition { reason: "InvalidQueue".into(), message })
}

fn warning(status: &QueueStatus) -> Option<Condition> {
    let message = clip(&status.warnings.join("; ")).into();
    (!status.warnings.is_empty()).then(|| Condition { reason: "QueueWarning".into(), message })
}

/// The fields of a status that differ from the stored ones.
struct Patch<'a> {
    stored: &'a Value,
    fields: Map<String, Value>,
}

impl Patch<'_> {
    fn set(&mut self, key: &str, wanted: Value) {
        if self.stored[key] != wanted {
            self.fields.insert(key.into(), wanted);
        }
    }

    fn amounts(&mut self, key: &str, wanted: &Resources) {
        if has_amounts(&self.stored[key], wanted) {
            return;
        }
        let mut value = quantities(wanted);
        // A merge patch leaves what it does not name.
        for name in self.stored[key].as_object().into_iter().flat_map(Map::keys) {
            if wanted.get(name).is_none() {
                value[name] = Value::Null;
            }
        }
        self.fields.insert(key.into(), value);
    }
}

/// Without zeros, and without the amounts on node pools, which would count their pods twice.
fn amounts(list: &[Resource]) -> Resources {
    let listed = list.iter().filter(|it| it.amount > 0 && !it.name.contains('{'));
    listed.map(|it| (it.name.as_str(), it.amount)).collect()
}

/// Programs in Go spell quantities in their own way, and list zeros.
fn has_amounts(stored: &Value, wanted: &Resources) -> bool {
    let Ok(stored) = Option::<BTreeMap<String, QuantityText>>::deserialize(stored) else { return false };
    let read = stored.iter().flatten().map(|(name, text)| Some((name.as_str(), text.amount_of(name).ok()?)));
    read.collect::<Option<Resources>>().is_some_and(|stored| stored.filter(|_, amount| amount > 0) == *wanted)
}

fn quantities(amounts: &Resources) -> Value {
    Value::from_iter(amounts.iter().map(|(name, amount)| (name.as_str(), Resources::quantity(name, amount))))
}
