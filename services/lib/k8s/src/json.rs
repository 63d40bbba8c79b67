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
