//! Filters and scores on the properties that plugins report for a node.

use serde::Deserialize;
use ullage_model::{Name, Property, Quantity, Report, resources::CPU};

use crate::Weight;

const NAMELESS: &str = "a property's name cannot be empty";

/// Keeps pods off the nodes whose property is out of bounds.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "FilterFields")]
pub struct PropertyFilter(FilterFields);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct FilterFields {
    name: Name,
    min: Option<Number>,
    max: Option<Number>,
    #[serde(default)]
    one_of: Vec<Name>,
    #[serde(default)]
    when_missing: Missing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
enum Missing {
    #[default]
    Reject,
    Allow,
}

/// Prefers the nodes whose property is nearer to one value than to another.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "ScoreFields")]
pub struct PropertyScore(ScoreFields);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ScoreFields {
    name: Name,
    worst: Number,
    best: Number,
    #[serde(default)]
    weight: Weight,
    /// The value of a node that lacks the property. The default is `worst`.
    when_missing: Option<Number>,
}

/// A value that is written as a number or as a Kubernetes quantity.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Number(f64);

impl Number {
    /// Parses to a precision of a thousandth.
    fn parse(text: &str) -> Option<Self> {
        let (sign, magnitude) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
        let quantity: Quantity = magnitude.parse().ok()?;
        let fine = quantity.amount_of(CPU).map(|milli| milli as f64 / 1000.0);
        Some(Self(sign * fine.or(quantity.amount_of("").map(|whole| whole as f64)).ok()?))
    }
}

impl TryFrom<serde_json::Value> for Number {
    type Error = &'static str;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        Self::parse(&text).ok_or("expected a number or a quantity, such as 0.5 or 10Gi")
    }
}

impl TryFrom<FilterFields> for PropertyFilter {
    type Error = String;

    fn try_from(fields: FilterFields) -> Result<Self, String> {
        match (fields.min, fields.max) {
            _ if fields.name.is_empty() => Err(NAMELESS.into()),
            (None, None) if fields.one_of.is_empty() => {
                Err(format!("the filter on {:?} needs min, max or oneOf", fields.name))
            }
            (Some(min), Some(max)) if min > max => {
                Err(format!("the filter on {:?} has min above max", fields.name))
            }
            _ => Ok(Self(fields)),
        }
    }
}

impl TryFrom<ScoreFields> for PropertyScore {
    type Error = String;

    fn try_from(fields: ScoreFields) -> Result<Self, String> {
        if fields.name.is_empty() {
            return Err(NAMELESS.into());
        }
        if fields.worst == fields.best {
            return Err(format!(
                "the score on {:?} needs worst and best to differ by 0.001 or more",
                fields.name
            ));
        }
        Ok(Self(fields))
    }
}

/// The report's first property of that name.
fn find<'a>(report: Option<&'a Report>, name: &str) -> Option<&'a Property> {
    report?.details.properties.iter().find(|property| property.name == name)
}

fn number(property: Option<&Property>) -> Option<Number> {
    Number::parse(property?.quantity.as_ref()?)
}

impl PropertyFilter {
    pub(crate) fn passes(&self, report: Option<&Report>) -> bool {
        let FilterFields { name, min, max, one_of, when_missing } = &self.0;
        let property = find(report, name);
        let if_missing = *when_missing == Missing::Allow;
        let is_within = |value| min.is_none_or(|min| min <= value) && max.is_none_or(|max| value <= max);
        let texts = property.map(|property| &property.values).filter(|values| !values.is_empty());
        (min.or(*max).is_none() || number(property).map_or(if_missing, is_within))
            && (one_of.is_empty()
                || texts.map_or(if_missing, |texts| texts.iter().any(|text| one_of.contains(text))))
    }
}

impl PropertyScore {
    pub(crate) fn points(&self, report: Option<&Report>) -> u32 {
        let ScoreFields { name, worst, best, weight, when_missing } = &self.0;
        let value = number(find(report, name)).or(*when_missing).unwrap_or(*worst);
        weight.points(((value.0 - worst.0) / (best.0 - worst.0)).clamp(0.0, 1.0))
    }
}
