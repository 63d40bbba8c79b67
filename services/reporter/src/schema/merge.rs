//! How two checked values become one. Amounts are never added up: where both give one, the earlier stands.

use serde_json::Value;
use ullage_model::Quantity;

use super::Schema;

impl Schema {
    /// Adds `later` to `earlier`. Returns the paths at which `later` said something else, and lost.
    pub(crate) fn merge(&self, earlier: &mut Value, later: Value) -> Vec<String> {
        let under =
            |step: String, paths: Vec<String>| paths.into_iter().map(move |path| format!("{step}{path}"));
        let mut lost = Vec::new();
        match (self, earlier, later) {
            (_, _, Value::Null) => {}
            (_, earlier @ Value::Null, later) => *earlier = later,
            (Self::Nested(schema) | Self::Normalized(schema, _), earlier, later) => {
                return schema.merge(earlier, later);
            }
            (Self::Map(_, schema), Value::Object(earlier), Value::Object(later)) => {
                for (key, value) in later {
                    let paths = schema.merge(earlier.entry(&key).or_insert(Value::Null), value);
                    lost.extend(under(format!("[{key}]"), paths));
                }
            }
            (Self::Object(properties), Value::Object(earlier), Value::Object(mut later)) => {
                for property in *properties {
                    if let Some(value) = later.remove(property.name) {
                        let paths =
                            property.schema.merge(earlier.entry(property.name).or_insert(Value::Null), value);
                        lost.extend(under(format!(".{}", property.name), paths));
                    }
                }
            }
            (Self::List(_), Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
            (Self::ListMap(keys, schema), Value::Array(earlier), Value::Array(later)) => {
                // The earlier list is sorted already, so many small reports cost no more than one large.
                for item in later {
                    match earlier.binary_search_by(|other| key_of(other, keys).cmp(key_of(&item, keys))) {
                        Err(index) => earlier.insert(index, item),
                        Ok(index) => {
                            let step = format!("[{}]", key_of(&item, keys).collect::<Vec<_>>().join(" "));
                            lost.extend(under(step, schema.merge(&mut earlier[index], item)));
                        }
                    }
                }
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

fn key_of<'a>(item: &'a Value, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
    keys.iter().map(|&key| item[key].as_str().unwrap_or_default())
}
