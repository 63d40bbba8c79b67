//! What a reported value must look like. One description drives both the check and the [merge](Shape::merge).
//!
//! Values are read as Go reads them, because plugins were written against that: keys match in any case, unknown
//! keys beside known ones are dropped, and `null` is the same as absent. A checked value has no empty maps or lists, and is itself
//! `null` if nothing is left.

mod merge;
pub(crate) mod names;

use serde_json::{Map, Value};
use ullage_model::{Quantity, QuantityError};

/// How deep zones may nest.
const MAX_DEPTH: usize = 8;

/// Says what is wrong with a text, as the rest of a sentence about it.
pub(crate) type Validator = fn(&str) -> Result<(), String>;

pub(crate) enum Schema {
    Text(Validator),
    Integer,
    Time,
    /// A quantity that is not negative.
    Amount,
    /// Any quantity. -1 is a common way to say "none".
    Number,
    /// Reports are united key by key.
    Map(Validator, &'static Schema),
    /// Reports are united member by member.
    Object(&'static [Property]),
    /// Reports are appended.
    List(&'static Schema),
    /// A list sorted by these members, in which items that agree on them are united.
    ListMap(&'static [&'static str], &'static Schema),
    /// Reports are not united, whatever the shape.
    Atomic(&'static Schema),
    /// One level down in a recursive shape.
    Nested(&'static Schema),
    /// Rewritten after the check.
    Normalized(&'static Schema, fn(&mut Value)),
}

pub(crate) struct Property {
    name: &'static str,
    schema: &'static Schema,
    when_absent: WhenAbsent,
}

enum WhenAbsent {
    LeaveOut,
    Refuse,
    /// The CRD requires it, and Go would have written its zero value.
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

/// What is wrong, and where. The path is built on the way out, so a good value costs no text.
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
                        Value::Null => return Err(within(Invalid::new("it is null"))),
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
                    checked.extend((!item.is_null()).then_some(item));
                }
                // Merging into nothing sorts a keyed list and unites its repeats.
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
    if let Some(key) = given.keys().next().filter(|_| !given.keys().any(is_known)) {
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
            (Value::Null, WhenAbsent::Refuse) => return Err(Invalid::new(format!("it has no {name}"))),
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

/// Short enough to leave room for the cause after it.
fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
