//! Reads a queue's spec in any format.

use serde_json::Value;

use super::{
    QueueFormat, QueueSpec, elastic_quota, kai,
    reader::{Field, Reader},
    ullage, volcano,
};
use crate::{Object, annotations::NAMESPACES, meanings};

/// The fields that could be read, and the first that could not.
pub(super) fn read(format: QueueFormat, object: &Object<Value, Value>) -> (QueueSpec, Option<String>) {
    let mut reader = Reader::new(format);
    let field = Field::new("spec", &object.spec);
    let mut spec = match format {
        QueueFormat::Ullage => ullage::read(&mut reader, &field),
        QueueFormat::Volcano => volcano::read(&mut reader, object, &field),
        QueueFormat::Kai => kai::read(&mut reader, &field),
        QueueFormat::Koordinator => elastic_quota::koordinator(&mut reader, object, &field),
        QueueFormat::SchedulerPlugins => elastic_quota::scheduler_plugins(&mut reader, object, &field),
    };
    if format != QueueFormat::Ullage {
        // To these projects a guarantee of zero is the same as none.
        spec.guaranteed = spec.guaranteed.filter(|_, amount| amount > 0);
        spec.reserved = spec.reserved.filter(|_, amount| amount > 0);
        spec.limit = spec.limit.filter(|_, amount| amount < i64::MAX);
    }
    match (object.annotation(NAMESPACES), format) {
        (None, _) | (_, QueueFormat::SchedulerPlugins) => {}
        (Some(_), QueueFormat::Ullage) => reader.refuse(NAMESPACES, "use spec.namespaces on this kind"),
        (Some(text), _) => {
            let names = Value::from_iter(text.split(',').map(str::trim).filter(|name| !name.is_empty()));
            spec.namespaces = reader.namespaces(&Field::new(NAMESPACES, &names));
            if spec.namespaces.is_empty() {
                reader.refuse(NAMESPACES, "expected namespaces separated by commas");
            }
        }
    }
    if let Some(key) = meanings::unsupported_in_queue(object) {
        reader.unsupported(&key);
    }
    (spec, reader.problem)
}
