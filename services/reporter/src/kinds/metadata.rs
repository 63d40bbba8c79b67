//! Labels and annotations, which any kind may have and which other writers share.

use serde_json::Value;

use crate::{
    registry::{Field, Owned},
    schema::{Schema, TEXT, names, null_if_empty},
};

pub(super) static LABELS: Field = Field {
    label: "Metadata.Labels",
    schema: &Schema::Map(names::qualified, &Schema::Text(names::label_value)),
    apply: by_key,
};

pub(super) static ANNOTATIONS: Field =
    Field { label: "Metadata.Annotations", schema: &Schema::Map(annotation_key, &TEXT), apply: by_key };

fn annotation_key(key: &str) -> Result<(), String> {
    // The API server also ignores case when it validates an annotation's key.
    let key = key.to_ascii_lowercase();
    if key.starts_with("ullage.dev/") { Err("is Ullage's own".into()) } else { names::qualified(&key) }
}

fn by_key(stored: &Value, reported: Option<&Value>, owned: &Owned) -> (Value, Owned) {
    let reported = reported.and_then(Value::as_object).cloned().unwrap_or_default();
    let mut entries = stored.as_object().cloned().unwrap_or_default();
    entries.retain(|key, _| !owned.contains(key));
    let owned = reported.keys().cloned().collect();
    entries.extend(reported);
    (null_if_empty(entries.into()), owned)
}
