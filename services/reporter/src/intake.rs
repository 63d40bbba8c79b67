//! From a report as it arrived to checked fields. Whatever is wrong spoils only its own field.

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

use crate::registry::{self, FieldId, Registry, Reporter, Said};

const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_STRAYS: usize = 16;

#[derive(Default)]
pub(crate) struct Report {
    /// Each known field that it names, with the checked value or why there is none.
    pub(crate) fields: BTreeMap<FieldId, Result<Value, String>>,
    /// The kinds and fields that it names and nothing knows.
    pub(crate) strays: Vec<Refusal>,
}

/// An error refuses the report as a whole.
pub(crate) fn read(registry: &Registry, contents: &[ReportContent]) -> Result<Report, String> {
    let bytes: usize = contents.iter().map(Message::encoded_len).sum();
    if bytes > MAX_REPORT_BYTES {
        return Err(format!("the report has {bytes} bytes, and the limit is 256 KiB"));
    }
    let mut report = Report::default();
    for content in contents {
        let kind = content.group_version_kind.clone().unwrap_or_default();
        let key = registry::key(&kind.group, &kind.version, &kind.kind);
        let Some((reporter, converter)) = registry.route(&key) else {
            report.stray(&key, "this group, version and kind is unknown, or is skipped".into());
            continue;
        };
        for field in &content.field {
            let Ok(part) = FieldType::try_from(field.field_type) else {
                let why = format!("{} is not a field type", field.field_type);
                report.stray(&format!("{}.{}", kind.kind, field.field_name), why);
                continue;
            };
            let value =
                serde_json::from_slice(&field.value).map_err(|error| format!("it is not JSON: {error}"));
            let said = Said { part, name: field.field_name.clone(), value };
            match converter {
                Some(converter) => {
                    (converter.convert)(said).into_iter().for_each(|said| report.add(reporter, said))
                }
                None => report.add(reporter, said),
            }
        }
    }
    Ok(report)
}

impl Report {
    fn add(&mut self, reporter: &Reporter, Said { part, name, value }: Said) {
        let kind = &reporter.resource.kind;
        let Some(field) = reporter.fields.iter().find(|field| field.is_named(part, &name)) else {
            let known: Vec<_> = reporter.fields.iter().map(|field| field.label).collect();
            let why = format!("it cannot be reported; the fields are {}", known.join(", "));
            return self.stray(&format!("{kind}.{}.{name}", part.as_str_name()), why);
        };
        let value = value.and_then(|value| field.shape.check(&value)).map_err(|why| clip(&why));
        match self.fields.entry(FieldId { kind: kind.into(), field }) {
            Entry::Vacant(entry) => _ = entry.insert(value),
            Entry::Occupied(mut entry) => match (entry.get_mut(), value) {
                (Ok(earlier), Ok(later)) => _ = field.shape.merge(earlier, later),
                (earlier @ Ok(_), refused) => *earlier = refused,
                (Err(_), _) => {}
            },
        }
    }

    fn stray(&mut self, field: &str, reason: String) {
        if self.strays.len() < MAX_STRAYS {
            self.strays.push(Refusal { field: clip(field), reason });
        }
    }
}
