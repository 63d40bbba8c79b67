//! Lenient readers for JSON that has no Rust type.

use serde_json::Value;
use ullage_model::Name;

/// The items of a list. Any other value has none.
pub(crate) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A string. Any other value is read as the empty string.
pub(crate) fn text(value: &Value) -> Name {
    value.as_str().unwrap_or_default().into()
}

/// Whether a value is only what Go writes for a field that is not set.
pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_true) => !is_true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.values().all(is_blank),
    }
}
