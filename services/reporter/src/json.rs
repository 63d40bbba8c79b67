//! Edits to JSON that serde_json lacks.

use serde_json::{Map, Value};
use ullage_model::resources::is_reclaimed;

pub(crate) fn get<'a>(object: &'a Value, path: &[impl AsRef<str>]) -> &'a Value {
    path.iter().fold(object, |value, key| &value[key.as_ref()])
}

/// Setting `null` removes the key, and makes no parents.
pub(crate) fn set(object: &mut Value, path: &[impl AsRef<str>], value: Value) {
    let [key, rest @ ..] = path else {
        *object = value;
        return;
    };
    if value.is_null() && get(object, path).is_null() {
        return;
    }
    if !object.is_object() {
        *object = Map::new().into();
    }
    match object.as_object_mut() {
        Some(entries) if rest.is_empty() && value.is_null() => {
            entries.remove(key.as_ref());
        }
        _ => set(&mut object[key.as_ref()], rest, value),
    }
}

/// The JSON merge patch that turns `old` into `new`, if they differ.
pub(crate) fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old_entries), Value::Object(new_entries)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let keys = old_entries.keys().chain(new_entries.keys().filter(|key| !old_entries.contains_key(*key)));
    let patch: Map<_, _> =
        keys.filter_map(|key| Some((key.clone(), merge_patch(&old[key], &new[key])?))).collect();
    (!patch.is_empty()).then(|| patch.into())
}

/// Removes reclaimed resources wherever they are: as the key of an amount, or as the name of a list's item.
pub(crate) fn drop_reclaimed(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|key, _| !is_reclaimed(key));
            for value in entries.values_mut() {
                drop_reclaimed(value);
            }
        }
        Value::Array(items) => {
            items.retain(|item| !item["name"].as_str().is_some_and(is_reclaimed));
            for item in items {
                drop_reclaimed(item);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_has_only_what_differs() {
        let old = json!({"same": {"a": 1}, "map": {"kept": 1, "gone": 2}, "list": [1, 2], "text": "x"});
        let mut new = old.clone();
        set(&mut new, &["absent", "child"], Value::Null);
        assert_eq!(merge_patch(&old, &new), None);
        set(&mut new, &["map", "gone"], Value::Null);
        set(&mut new, &["list"], json!([1]));
        set(&mut new, &["text", "child"], json!(3));
        assert_eq!(
            merge_patch(&old, &new),
            Some(json!({"map": {"gone": null}, "list": [1], "text": {"child": 3}}))
        );
    }
}
