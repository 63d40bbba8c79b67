//! Parses and validates a report. An invalid field is refused without affecting the others.

#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, btree_map::Entry};

use prost::Message;
use serde_json::Value;
use ullage_mesh::clip;
use ullage_proto::{
    plugin::{FieldType, ReportContent},
    reporter::Refusal,
};

use crate::registry::{self, FieldId, Registry, ReportedField, Reporter};

const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_UNKNOWN_FIELDS: usize = 16;

#[derive(Default)]
pub(crate) struct Report {
    /// Each known field in the report, with its validated value or why it is refused.
    pub(crate) fields: BTreeMap<FieldId, Result<Value, String>>,
    /// The kinds and fields in the report that the registry does not have.
    pub(crate) unknown_fields: Vec<Refusal>,
}

/// An error refuses the report as a whole.
pub(crate) fn report(registry: &Registry, contents: &[ReportContent]) -> Result<Report, String> {
    let bytes: usize = contents.iter().map(Message::encoded_len).sum();
    if bytes > MAX_REPORT_BYTES {
        return Err(format!("the report has {bytes} bytes, and the limit is 256 KiB"));
    }
    let mut report = Report::default();
    for content in contents {
        let kind = content.group_version_kind.clone().unwrap_or_default();
        let key = registry::key(&kind.group, &kind.version, &kind.kind);
        let (reporter, converter) = match registry.route(&key) {
            Ok(route) => route,
            Err(error) => {
                report.add_unknown(&key, error.to_string());
                continue;
            }
        };
        for field in &content.field {
            let Ok(part) = FieldType::try_from(field.field_type) else {
                let why = format!("{} is not a field type", field.field_type);
                report.add_unknown(&format!("{}.{}", kind.kind, field.field_name), why);
                continue;
            };
            let value = serde_json::from_slice(&field.value)
                .map_err(|error| format!("the value is not JSON: {error}"));
            let reported = ReportedField { part, name: field.field_name.clone(), value };
            let converted = match converter {
                Some(converter) => (converter.convert)(reported),
                None => vec![reported],
            };
            for reported in converted {
                report.add(reporter, reported);
            }
        }
    }
    Ok(report)
}

impl Report {
    fn add(&mut self, reporter: &Reporter, ReportedField { part, name, value }: ReportedField) {
        let kind = &reporter.resource.kind;
        let Some(field) = reporter.fields.iter().find(|field| field.is_named(part, &name)) else {
            let known: Vec<_> = reporter.fields.iter().map(|field| field.label).collect();
            let why = format!("this field cannot be reported; the fields are {}", known.join(", "));
            return self.add_unknown(&format!("{kind}.{}.{name}", part.as_str_name()), why);
        };
        let value = value.and_then(|value| field.schema.check(&value)).map_err(|why| clip(&why));
        match self.fields.entry(FieldId { kind: kind.into(), field }) {
            Entry::Vacant(entry) => {
                entry.insert(value);
            }
            Entry::Occupied(mut entry) => match (entry.get_mut(), value) {
                (Ok(earlier), Ok(later)) => {
                    field.schema.merge(earlier, later);
                }
                (earlier @ Ok(_), refused) => *earlier = refused,
                (Err(_), _) => {}
            },
        }
    }

    fn add_unknown(&mut self, field: &str, reason: String) {
        if self.unknown_fields.len() < MAX_UNKNOWN_FIELDS {
            self.unknown_fields.push(Refusal { field: clip(field), reason });
        }
    }
}
