//! How two checked values become one. Amounts are never added up: where both give one, the earlier stands.

use std::collections::{BTreeMap, btree_map::Entry};

use serde_json::Value;
use ullage_model::Quantity;

use super::Shape;

impl Shape {
    /// Adds `later` to `earlier`. Returns the paths at which `later` said something else, and lost.
    pub(crate) fn merge(&self, earlier: &mut Value, later: Value) -> Vec<String> {
        let under =
            |step: String, paths: Vec<String>| paths.into_iter().map(move |path| format!("{step}{path}"));
        let mut lost = Vec::new();
        match (self, earlier, later) {
            (_, _, Value::Null) => {}
            (_, earlier @ Value::Null, later) => *earlier = later,
            (Self::Nested(shape) | Self::Revised(shape, _), earlier, later) => {
                return shape.merge(earlier, later);
            }
            (Self::Map(_, shape), Value::Object(earlier), Value::Object(later)) => {
                for (key, value) in later {
                    let paths = shape.merge(earlier.entry(&key).or_insert(Value::Null), value);
                    lost.extend(under(format!("[{key}]"), paths));
                }
            }
            (Self::Object(members), Value::Object(earlier), Value::Object(mut later)) => {
                for member in *members {
                    if let Some(value) = later.remove(member.name) {
                        let paths =
                            member.shape.merge(earlier.entry(member.name).or_insert(Value::Null), value);
                        lost.extend(under(format!(".{}", member.name), paths));
                    }
                }
            }
            (Self::List(_), Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
            (Self::Keyed(keys, shape), Value::Array(earlier), Value::Array(later)) => {
                let mut items = BTreeMap::new();
                for item in earlier.drain(..).chain(later) {
                    let key: Vec<String> =
                        keys.iter().map(|&key| item[key].as_str().unwrap_or_default().into()).collect();
                    match items.entry(key) {
                        Entry::Vacant(entry) => _ = entry.insert(item),
                        Entry::Occupied(mut entry) => {
                            let paths = shape.merge(entry.get_mut(), item);
                            lost.extend(under(format!("[{}]", entry.key().join(" ")), paths));
                        }
                    }
                }
                earlier.extend(items.into_values());
            }
            (_, earlier, later) => lost.extend((!self.is_same(earlier, &later)).then(String::new)),
        }
        lost
    }

    fn is_same(&self, a: &Value, b: &Value) -> bool {
        let quantity = |value: &Value| value.as_str()?.parse::<Quantity>().ok();
        a == b
            || matches!(self, Self::Amount | Self::Number)
                && quantity(a).is_some_and(|a| Some(a) == quantity(b))
    }
}
