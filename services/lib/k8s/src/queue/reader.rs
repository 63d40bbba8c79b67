//! Reads the fields of a queue object one by one, and keeps the first that is wrong.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use ullage_mesh::clip;
use ullage_model::{
    Name, QuantityError, Resources,
    resources::{CPU, is_device, is_in_thousandths},
};

use super::QueueFormat;
use crate::{cnr::QuantityText, json::is_blank, object::is_label_key, times::parse_duration};

const MAX_RESOURCES: usize = 64;
const MAX_NAMESPACES: usize = 1000;
const MAX_NAMESPACE_BYTES: usize = 63;
/// Far below what a sum of weights could overflow at.
const MAX_WEIGHT: f64 = 1e9;

/// A value, and the path by which users know it.
pub(super) struct Field<'a> {
    pub(super) path: String,
    pub(super) value: &'a Value,
}

impl<'a> Field<'a> {
    pub(super) fn new(path: impl Into<String>, value: &'a Value) -> Self {
        Self { path: path.into(), value }
    }

    pub(super) fn at(&self, key: &str) -> Self {
        Self::new(format!("{}.{key}", self.path), &self.value[key])
    }
}

pub(super) struct Reader {
    format: QueueFormat,
    pub(super) problem: Option<String>,
}

impl Reader {
    pub(super) fn new(format: QueueFormat) -> Self {
        Self { format, problem: None }
    }

    pub(super) fn refuse(&mut self, path: &str, why: impl Display) {
        self.problem.get_or_insert_with(|| clip(&format!("{path}: {why}")));
    }

    pub(super) fn unsupported(&mut self, path: &str) {
        self.refuse(path, "Ullage does not support this constraint");
    }

    /// `None` if the field is absent or wrong.
    pub(super) fn get<T: DeserializeOwned>(&mut self, field: &Field) -> Option<T> {
        Option::deserialize(field.value).unwrap_or_else(|error| {
            self.refuse(&field.path, error);
            None
        })
    }

    /// An unknown field may be a misspelt limit, or a newer constraint. Programs in Go write blank ones unasked.
    pub(super) fn allow_only(&mut self, field: &Field, known: &[&str]) {
        for (key, value) in self.get::<BTreeMap<String, Value>>(field).unwrap_or_default() {
            if !known.contains(&key.as_str()) && (self.format == QueueFormat::Ullage || !is_blank(&value)) {
                let why = format!("unknown field, expected one of {}", known.join(", "));
                self.refuse(&field.at(&key).path, why);
            }
        }
    }

    /// `None` for an empty name.
    pub(super) fn name(&mut self, field: &Field) -> Option<Name> {
        self.get::<String>(field).filter(|name| !name.is_empty()).map(|name| clip(&name).into())
    }

    /// A list of resources, without the entries that are wrong.
    pub(super) fn amounts(&mut self, field: &Field) -> Resources {
        let entries = self.get::<BTreeMap<String, QuantityText>>(field).unwrap_or_default();
        if entries.len() > MAX_RESOURCES {
            self.refuse(&field.path, format!("it has more than {MAX_RESOURCES} resources"));
        }
        let mut amounts = Vec::new();
        for (name, quantity) in entries.iter().take(MAX_RESOURCES) {
            let path = field.at(name).path;
            let is_ours = self.format == QueueFormat::Ullage;
            if name.starts_with("deviceclass/") {
                self.unsupported(&path);
            } else if !is_label_key(name) || is_ours && !can_be_requested(name) {
                self.refuse(
                    &path,
                    "expected a resource that pods request, such as cpu, memory or nvidia.com/gpu",
                );
            } else {
                match amount(name, quantity) {
                    Ok(amount) => amounts.push((name.as_str(), amount)),
                    // Koordinator itself writes such amounts, to mean no limit.
                    Err(QuantityError::TooLarge) if !is_ours => amounts.push((name, i64::MAX)),
                    Err(error) => self.refuse(&path, format!("{:?} {error}", quantity.0)),
                }
            }
        }
        amounts.into_iter().collect()
    }

    pub(super) fn weight(&mut self, field: &Field) -> Option<f64> {
        let weight = self.get(field)?;
        if (0.0..=MAX_WEIGHT).contains(&weight) {
            return Some(weight);
        }
        self.refuse(&field.path, format!("expected a number from 0 to {MAX_WEIGHT}, not {}", field.value));
        None
    }

    pub(super) fn duration(&mut self, field: &Field) -> Option<Duration> {
        let text = self.name(field)?;
        let duration = parse_duration(&text);
        if duration.is_none() {
            self.refuse(&field.path, format!("expected a duration such as 90s, 10m or 1h30m, not {text:?}"));
        }
        duration
    }

    /// Sorted, and without repeats or the names that are wrong.
    pub(super) fn namespaces(&mut self, field: &Field) -> Vec<Name> {
        let is_namespace = |name: &str| {
            (1..=MAX_NAMESPACE_BYTES).contains(&name.len())
                && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        };
        let mut names = self.get::<Vec<Name>>(field).unwrap_or_default();
        if let Some(name) = names.iter().find(|name| !is_namespace(name)) {
            self.refuse(&field.path, format!("{name:?} is not the name of a namespace"));
        }
        names.retain(|name| is_namespace(name));
        names.sort();
        names.dedup();
        if names.len() > MAX_NAMESPACES {
            self.refuse(&field.path, format!("it has more than {MAX_NAMESPACES} namespaces"));
            names.truncate(MAX_NAMESPACES);
        }
        names
    }
}

/// A limit on any other name, such as `gpu` or a ResourceQuota's `requests.cpu`, would limit nothing.
fn can_be_requested(name: &str) -> bool {
    if ["requests.", "limits.", "count/"].iter().any(|prefix| name.starts_with(prefix)) {
        return false;
    }
    name.contains('/')
        || name.starts_with("hugepages-")
        || ["cpu", "memory", "pods", "ephemeral-storage", "numa"].contains(&name)
}

/// A part of a device plugin's device is dropped, since rounding up would let pods pass a limit.
fn amount(name: &str, quantity: &QuantityText) -> Result<i64, QuantityError> {
    match quantity.amount_of(CPU) {
        Ok(millis) if is_device(name) && !is_in_thousandths(name) => Ok(millis / 1000),
        _ => quantity.amount_of(name),
    }
}
