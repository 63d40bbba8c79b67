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
pub(crate) type Rule = fn(&str) -> Result<(), String>;

pub(crate) enum Shape {
    Text(Rule),
    Integer,
    Time,
    /// A quantity that is not negative.
    Amount,
    /// Any quantity. -1 is a common way to say "none".
    Number,
    /// Reports are united key by key.
    Map(Rule, &'static Shape),
    /// Reports are united member by member.
    Object(&'static [Member]),
    /// Reports are appended.
    List(&'static Shape),
    /// A list sorted by these members, in which items that agree on them are united.
    Keyed(&'static [&'static str], &'static Shape),
    /// Reports are not united, whatever the shape.
    Whole(&'static Shape),
    /// One level down in a recursive shape.
    Nested(&'static Shape),
    /// Rewritten after the check.
    Revised(&'static Shape, fn(&mut Value)),
}

pub(crate) struct Member {
    name: &'static str,
    shape: &'static Shape,
    when_absent: WhenAbsent,
}

enum WhenAbsent {
    LeaveOut,
    Refuse,
    /// The CRD requires it, and Go would have written its zero value.
    Zero(fn() -> Value),
}

pub(crate) const fn optional(name: &'static str, shape: &'static Shape) -> Member {
    Member { name, shape, when_absent: WhenAbsent::LeaveOut }
}

pub(crate) const fn required(name: &'static str, shape: &'static Shape) -> Member {
    Member { name, shape, when_absent: WhenAbsent::Refuse }
}

pub(crate) const fn or_zero(name: &'static str, shape: &'static Shape, zero: fn() -> Value) -> Member {
    Member { name, shape, when_absent: WhenAbsent::Zero(zero) }
}

pub(crate) static TEXT: Shape = Shape::Text(|_| Ok(()));

/// What is wrong, and where. The path is built on the way out, so a good value costs no text.
struct Fault {
    path: String,
    why: String,
}

impl Fault {
    fn new(why: impl Into<String>) -> Self {
        Self { path: String::new(), why: why.into() }
    }

    fn within(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

impl Shape {
    /// The value as it will be written, or what is wrong with it.
    pub(crate) fn check(&self, value: &Value) -> Result<Value, String> {
        self.check_at(value, 1).map_err(|Fault { path, why }| match path.trim_start_matches('.') {
            "" => why,
            path => format!("{path}: {why}"),
        })
    }

    fn check_at(&self, value: &Value, depth: usize) -> Result<Value, Fault> {
        let about = |text: &str, why: String| Fault::new(format!("{} {why}", quoted(text)));
        match (self, value) {
            (_, Value::Null) => Ok(Value::Null),
            (Self::Text(rule), Value::String(text)) => {
                rule(text).map(|()| value.clone()).map_err(|why| about(text, why))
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
            (Self::Map(rule, shape), Value::Object(entries)) => {
                let mut checked = Map::new();
                for (key, value) in entries {
                    rule(key).map_err(|why| about(key, why))?;
                    let within = |fault: Fault| fault.within(&format!("[{key}]"));
                    // Go would read zero, but a gauge that has no value is not a measured zero.
                    match shape.check_at(value, depth).map_err(within)? {
                        Value::Null => return Err(within(Fault::new("it is null"))),
                        value => checked.insert(key.clone(), value),
                    };
                }
                Ok(null_if_empty(checked.into()))
            }
            (Self::Object(members), Value::Object(given)) => check_members(members, given, depth),
            (Self::List(shape) | Self::Keyed(_, shape), Value::Array(items)) => {
                let mut checked = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    let item =
                        shape.check_at(item, depth).map_err(|fault| fault.within(&format!("[{index}]")))?;
                    checked.extend((!item.is_null()).then_some(item));
                }
                // Merging into nothing sorts a keyed list and unites its repeats.
                let mut list = Value::Array(Vec::new());
                self.merge(&mut list, checked.into());
                Ok(null_if_empty(list))
            }
            (Self::Whole(shape), _) => shape.check_at(value, depth),
            (Self::Nested(_), Value::Array(items)) if depth >= MAX_DEPTH && !items.is_empty() => {
                Err(Fault::new(format!("zones are nested more than {MAX_DEPTH} deep")))
            }
            (Self::Nested(shape), _) => shape.check_at(value, depth + 1),
            (Self::Revised(shape, revise), _) => {
                let mut checked = shape.check_at(value, depth)?;
                revise(&mut checked);
                Ok(checked)
            }
            _ => Err(Fault::new(format!(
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
            Self::List(_) | Self::Keyed(..) => "a list",
            Self::Whole(shape) | Self::Nested(shape) | Self::Revised(shape, _) => shape.description(),
        }
    }
}

fn check_members(members: &[Member], given: &Map<String, Value>, depth: usize) -> Result<Value, Fault> {
    // Read as empty, a misspelt key or a missing wrapper would clear the last good value in silence.
    let is_known = |key: &String| members.iter().any(|member| key.eq_ignore_ascii_case(member.name));
    if let Some(key) = given.keys().next().filter(|_| !given.keys().any(is_known)) {
        let known: Vec<_> = members.iter().map(|member| member.name).collect();
        return Err(Fault::new(format!("{} is not one of the keys {}", quoted(key), known.join(", "))));
    }
    let mut checked = Map::new();
    for Member { name, shape, when_absent } in members {
        let in_any_case =
            || given.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
        let value =
            given.get(*name).or_else(in_any_case).filter(|value| *value != "").unwrap_or(&Value::Null);
        let value = shape.check_at(value, depth).map_err(|fault| fault.within(&format!(".{name}")))?;
        let value = match (value, when_absent) {
            (Value::Null, WhenAbsent::LeaveOut) => continue,
            (Value::Null, WhenAbsent::Refuse) => return Err(Fault::new(format!("it has no {name}"))),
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
