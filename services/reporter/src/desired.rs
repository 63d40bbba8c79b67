//! Works out the desired object from the plugins' values and the stored object. Nothing here does I/O.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use ullage_k8s::annotations;
use ullage_mesh::clip;
use ullage_proto::reporter::Conflict;

use crate::{
    json::{get, set},
    owner::Owner,
    registry::{Merged, Owned, Reporter},
    store::Contribution,
};

const MAX_CONFLICTS: usize = 32;
const OWNERSHIP_PATH: [&str; 3] = ["metadata", "annotations", annotations::REPORTED];

/// The fields that the reporter wrote, by label. This is kept in an annotation, so it survives the loss of the state
/// directory.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ownership(BTreeMap<String, Owned>);

impl Ownership {
    /// An annotation that cannot be read counts as owning nothing.
    pub(crate) fn of(object: &Value) -> Self {
        let annotation = get(object, &OWNERSHIP_PATH).as_str();
        Self(annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn union(mut self, other: &Self) -> Self {
        for (label, owned) in &other.0 {
            self.0.entry(label.clone()).or_default().extend(owned.iter().cloned());
        }
        self
    }

    /// The fields that a write to the status subresource changes.
    pub(crate) fn in_status(&self) -> Self {
        Self(self.0.clone().into_iter().filter(|(label, _)| label.starts_with("Status.")).collect())
    }

    pub(crate) fn annotate(&self, object: &mut Value) {
        let annotation = if self.is_empty() { Value::Null } else { json!(self.0).to_string().into() };
        set(object, &OWNERSHIP_PATH, annotation);
    }
}

/// Merges the plugins' values, and lists where they disagree. `contributions` are in the order of precedence.
pub(crate) fn merge(contributions: &[Contribution]) -> (Merged, Vec<Conflict>) {
    let mut merged = Merged::new();
    let mut conflicts = Vec::new();
    for (index, later) in contributions.iter().enumerate() {
        let field = later.id.field;
        let lost_to = |earlier: &mut Value| field.schema.merge(earlier, Value::clone(&later.value));
        let mut unexplained = lost_to(merged.entry(field.label).or_default());
        unexplained.truncate(MAX_CONFLICTS - conflicts.len());
        // The winner at a path is the first plugin that would have won there alone.
        for earlier in contributions[..index].iter().filter(|earlier| earlier.id == later.id) {
            if unexplained.is_empty() {
                break;
            }
            let lost = lost_to(&mut Value::clone(&earlier.value));
            conflicts.extend(unexplained.extract_if(.., |path| lost.contains(path)).map(|path| Conflict {
                path: clip(&format!("{}{path}", field.label)),
                winner: earlier.plugin.to_string(),
                loser: later.plugin.to_string(),
            }));
        }
    }
    (merged, conflicts)
}

/// The `stored` object with the `merged` reports applied. A field that is neither reported nor `owned` is left as it
/// is.
pub(crate) fn object(
    reporter: &Reporter,
    stored: &Value,
    merged: &Merged,
    owned: &Ownership,
    owner: &Owner,
) -> Value {
    let mut object = stored.clone();
    let mut ownership = Ownership::default();
    for field in reporter.fields {
        let reported = merged.get(field.label);
        let owned = owned.0.get(field.label);
        if reported.is_some() || owned.is_some() {
            let (value, owned) =
                (field.apply)(get(stored, &field.path()), reported, owned.unwrap_or(&Owned::new()));
            set(&mut object, &field.path(), value);
            if reported.is_some() {
                ownership.0.insert(field.label.into(), owned);
            }
        }
    }
    (reporter.post_process)(&mut object, merged);
    ownership.annotate(&mut object);
    if let Some(reference) = owner.reference() {
        adopt(&mut object, reference);
    }
    object
}

/// Makes the Node an owner of the object. Other owners stay, and an object can have only one controller.
fn adopt(object: &mut Value, mut node: Value) {
    let path = ["metadata", "ownerReferences"];
    let mut owners = get(object, &path).as_array().cloned().unwrap_or_default();
    if owners.iter().all(|owner| owner["uid"] != node["uid"]) {
        owners.retain(|owner| owner["kind"] != "Node");
        node["controller"] = owners.iter().all(|owner| owner["controller"] != true).into();
        owners.push(node);
        set(object, &path, owners.into());
    }
}
