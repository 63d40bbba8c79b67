//! The schema of a reported value. One schema drives both [validation](Schema::check) and [merging](Schema::merge).
//!
//! Values are read as Go reads them, because plugins were written against that: keys match in any case, unknown keys
//! beside known ones are dropped, and `null` is the same as absent. A validated value has no empty maps or lists, and
//! is itself `null` if nothing is left.

pub(crate) mod names;

use serde_json::{Map, Value};
use ullage_model::{Quantity, QuantityError};

/// How deep zones may nest.
const MAX_DEPTH: usize = 8;

/// Validates a string. The error is the rest of a sentence whose subject is the string.
pub(crate) type Validator = fn(&str) -> Result<(), String>;

/// The type of a value, and how two plugins' values of that type are merged. The merge rules are like those of
/// Kubernetes' `x-kubernetes-list-type`.
pub(crate) enum Schema {
    Text(Validator),
    Integer,
    Time,
    /// A quantity that is not negative.
    Amount,
    /// Any quantity. -1 is a common way to say "none".
    Number,
    /// Reports are merged key by key.
    Map(Validator, &'static Schema),
    /// Reports are merged property by property.
    Object(&'static [Property]),
    /// Reports are appended.
    List(&'static Schema),
    /// A list sorted by these properties, in which items that agree on them are merged.
    ListMap(&'static [&'static str], &'static Schema),
    /// Reports are not merged, whatever the inner schema.
    Atomic(&'static Schema),
    /// One level down in a recursive schema.
    Nested(&'static Schema),
    /// Rewritten after validation.
    Normalized(&'static Schema, fn(&mut Value)),
}

pub(crate) struct Property {
    pub(crate) name: &'static str,
    pub(crate) schema: &'static Schema,
    pub(crate) when_absent: WhenAbsent,
}

pub(crate) enum WhenAbsent {
    LeaveOut,
    Refuse,
    /// The CRD requires the property, and Go would have written its zero value.
    Zero(fn() -> Value),
}

pub(crate) const fn optional(name: &'static str, schema: &'static Schema) -> Property {
    Property { name, schema, when_absent: WhenAbsent::LeaveOut }
}

pub(crate) const fn required(name: &'static str, schema: &'static Schema) -> Property {
    Property { name, schema, when_absent: WhenAbsent::Refuse }
}

pub(crate) const fn or_zero(name: &'static str, schema: &'static Schema, zero: fn() -> Value) -> Property {
    Property { name, schema, when_absent: WhenAbsent::Zero(zero) }
}

pub(crate) static TEXT: Schema = Schema::Text(|_| Ok(()));

/// What is wrong, and where. The path is built as the error returns, so a valid value allocates none.
struct Invalid {
    path: String,
    why: String,
}

impl Invalid {
    fn new(why: impl Into<String>) -> Self {
        Self { path: String::new(), why: why.into() }
    }

    fn within(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

impl Schema {
    /// The value as it will be written, or what is wrong with it.
    pub(crate) fn check(&self, value: &Value) -> Result<Value, String> {
        self.check_at(value, 1).map_err(|Invalid { path, why }| match path.trim_start_matches('.') {
            "" => why,
            path => format!("{path}: {why}"),
        })
    }

    fn check_at(&self, value: &Value, depth: usize) -> Result<Value, Invalid> {
        let about = |text: &str, why: String| Invalid::new(format!("{} {why}", quoted(text)));
        match (self, value) {
            (_, Value::Null) => Ok(Value::Null),
            (Self::Text(validate), Value::String(text)) => {
                validate(text).map(|()| value.clone()).map_err(|why| about(text, why))
            }
            (Self::Integer, Value::Number(number)) if number.is_i64() => Ok(value.clone()),
            (Self::Time, Value::String(text)) => match text.parse::<jiff::Timestamp>() {
                Ok(time) => Ok(time.to_string().into()),
                Err(_) => Err(about(text, "is not a time such as 2030-01-02T03:04:05Z".into())),
            },
            (Self::Amount | Self::Number, Value::String(_) | Value::Number(_)) => {
                // The API server takes a fraction only as text.
                let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
                match text.parse::<Quantity>() {
                    Err(QuantityError::Negative) if matches!(self, Self::Number) => {
                        match text[1..].parse::<Quantity>() {
                            Ok(_) => Ok(text.into()),
                            Err(error) => Err(about(&text, error.to_string())),
                        }
                    }
                    Err(error) => Err(about(&text, error.to_string())),
                    Ok(_) => Ok(text.into()),
                }
            }
            (Self::Map(validate, schema), Value::Object(entries)) => {
                let mut checked = Map::new();
                for (key, value) in entries {
                    validate(key).map_err(|why| about(key, why))?;
                    let within = |invalid: Invalid| invalid.within(&format!("[{key}]"));
                    // Go would read zero, but a gauge that has no value is not a measured zero.
                    match schema.check_at(value, depth).map_err(within)? {
                        Value::Null => return Err(within(Invalid::new("the value is null"))),
                        value => checked.insert(key.clone(), value),
                    };
                }
                Ok(null_if_empty(checked.into()))
            }
            (Self::Object(properties), Value::Object(given)) => check_properties(properties, given, depth),
            (Self::List(schema) | Self::ListMap(_, schema), Value::Array(items)) => {
                let mut checked = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    let item = schema
                        .check_at(item, depth)
                        .map_err(|invalid| invalid.within(&format!("[{index}]")))?;
                    if !item.is_null() {
                        checked.push(item);
                    }
                }
                // Merging into nothing sorts a keyed list and merges its repeated items.
                let mut list = Value::Array(Vec::new());
                self.merge(&mut list, checked.into());
                Ok(null_if_empty(list))
            }
            (Self::Atomic(schema), _) => schema.check_at(value, depth),
            (Self::Nested(_), Value::Array(items)) if depth >= MAX_DEPTH && !items.is_empty() => {
                Err(Invalid::new(format!("zones are nested more than {MAX_DEPTH} deep")))
            }
            (Self::Nested(schema), _) => schema.check_at(value, depth + 1),
            (Self::Normalized(schema, normalize), _) => {
                let mut checked = schema.check_at(value, depth)?;
                normalize(&mut checked);
                Ok(checked)
            }
            _ => Err(Invalid::new(format!(
                "expected {}, found {}",
                self.description(),
                quoted(&value.to_string())
            ))),
        }
    }

    /// Merges the validated value `later` into `earlier`. Amounts are never added up: where both give one, the
    /// earlier wins. Returns the paths at which `later` had a different value.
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
            (_, earlier, later) => {
                if !self.is_same(earlier, &later) {
                    lost.push(String::new());
                }
            }
        }
        lost
    }

    fn is_same(&self, a: &Value, b: &Value) -> bool {
        let quantity = |value: &Value| value.as_str()?.parse::<Quantity>().ok();
        a == b
            || matches!(self, Self::Amount | Self::Number)
                && quantity(a).is_some_and(|a| Some(a) == quantity(b))
    }

    fn description(&self) -> &'static str {
        match self {
            Self::Text(_) | Self::Time => "a string",
            Self::Integer => "a whole number",
            Self::Amount | Self::Number => "a quantity",
            Self::Map(..) | Self::Object(_) => "an object",
            Self::List(_) | Self::ListMap(..) => "a list",
            Self::Atomic(schema) | Self::Nested(schema) | Self::Normalized(schema, _) => schema.description(),
        }
    }
}

fn check_properties(
    properties: &[Property],
    given: &Map<String, Value>,
    depth: usize,
) -> Result<Value, Invalid> {
    // Read as empty, a misspelt key or a missing wrapper would clear the last good value in silence.
    let is_known = |key: &String| properties.iter().any(|property| key.eq_ignore_ascii_case(property.name));
    if let Some(key) = given.keys().next()
        && !given.keys().any(is_known)
    {
        let known: Vec<_> = properties.iter().map(|property| property.name).collect();
        return Err(Invalid::new(format!("{} is not one of the keys {}", quoted(key), known.join(", "))));
    }
    let mut checked = Map::new();
    for Property { name, schema, when_absent } in properties {
        let in_any_case =
            || given.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
        let value =
            given.get(*name).or_else(in_any_case).filter(|value| *value != "").unwrap_or(&Value::Null);
        let value = schema.check_at(value, depth).map_err(|invalid| invalid.within(&format!(".{name}")))?;
        let value = match (value, when_absent) {
            (Value::Null, WhenAbsent::LeaveOut) => continue,
            (Value::Null, WhenAbsent::Refuse) => return Err(Invalid::new(format!("{name} is required"))),
            (Value::Null, WhenAbsent::Zero(zero)) => zero(),
            (value, _) => value,
        };
        checked.insert((*name).into(), value);
    }
    Ok(null_if_empty(checked.into()))
}

pub(crate) fn null_if_empty(value: Value) -> Value {
    match &value {
        Value::Object(entries) if entries.is_empty() => Value::Null,
        Value::Array(items) if items.is_empty() => Value::Null,
        _ => value,
    }
}

/// Quotes the start of `text`, so that the cause after it is not cut off.
fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

fn key_of<'a>(item: &'a Value, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
    keys.iter().map(|&key| item[key].as_str().unwrap_or_default())
}
