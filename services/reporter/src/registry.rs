//! The reporters and converters, by group, version and kind.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use kube::api::ApiResource;
use serde_json::Value;
use ullage_model::Name;
use ullage_proto::plugin::FieldType;

use crate::schema::Schema;

/// Adds one kind's reporter or converter to the registry.
pub(crate) type Initialiser = fn(&mut Registry, &Context) -> Result<(), String>;

/// What an [`Initialiser`] may know.
pub(crate) struct Context {
    /// `NAMESPACE/NAME` of the node's Lease.
    pub(crate) lease: String,
}

/// The keys or items of a field that the reporter wrote, and so must remove when they are no longer reported.
pub(crate) type Owned = BTreeSet<String>;
/// All plugins' values merged, by the field's label.
pub(crate) type Merged = BTreeMap<&'static str, Value>;
/// Applies what is `reported` (if any plugin names the field) to what is `stored`. Returns the new value, and the
/// parts of it that the reporter then owns.
pub(crate) type Apply = fn(stored: &Value, reported: Option<&Value>, owned: &Owned) -> (Value, Owned);
/// Edits the whole object after every field has been applied.
pub(crate) type PostProcess = Box<dyn Fn(&mut Value, &Merged) + Send + Sync>;

/// How one kind of object is made from reports. The object has the node's name and no namespace.
pub(crate) struct Reporter {
    pub(crate) resource: ApiResource,
    pub(crate) fields: &'static [&'static Field],
    pub(crate) post_process: PostProcess,
    /// The cache reads this kind, so the object exists even while nothing is reported, and carries sampled traces.
    pub(crate) is_read_by_cache: bool,
}

/// A first-level field that plugins may report.
pub(crate) struct Field {
    /// `Spec.Taints` is `spec.taints`. A label with no dot is at the top of the object, under any field type.
    pub(crate) label: &'static str,
    pub(crate) schema: &'static Schema,
    pub(crate) apply: Apply,
}

impl Field {
    /// A field that the reporter owns completely for as long as any plugin reports it.
    pub(crate) const fn whole(label: &'static str, schema: &'static Schema) -> Self {
        Self { label, schema, apply: |_, reported, _| (reported.cloned().unwrap_or_default(), Owned::new()) }
    }

    pub(crate) fn is_named(&self, part: FieldType, name: &str) -> bool {
        self.label.split_once('.').map_or(self.label == name, |label| label == (part.as_str_name(), name))
    }

    /// The field's JSON keys, from the top of the object.
    pub(crate) fn path(&self) -> Vec<String> {
        self.label.split('.').map(|name| name[..1].to_lowercase() + &name[1..]).collect()
    }
}

/// A field of a kind.
#[derive(Clone)]
pub(crate) struct FieldId {
    pub(crate) kind: Name,
    pub(crate) field: &'static Field,
}

impl Ord for FieldId {
    fn cmp(&self, other: &Self) -> Ordering {
        (&self.kind, self.field.label).cmp(&(&other.kind, other.field.label))
    }
}

impl PartialOrd for FieldId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for FieldId {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for FieldId {}

impl fmt::Display for FieldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.kind, self.field.label)
    }
}

/// A field as a plugin gave it: parsed, but not checked.
pub(crate) struct ReportedField {
    pub(crate) part: FieldType,
    pub(crate) name: String,
    pub(crate) value: Result<Value, String>,
}

/// Converts fields of one group, version and kind into those of another. A failure becomes the error of each field
/// that it affects.
pub(crate) struct Converter {
    pub(crate) to: ApiResource,
    pub(crate) convert: fn(ReportedField) -> Vec<ReportedField>,
}

/// Why content of some group, version and kind is not accepted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RouteError {
    #[error("this group, version and kind is unknown")]
    Unknown,
    #[error("this kind is skipped by --skip-kind")]
    Skipped,
}

/// The kinds of object that the reporter writes, and the other versions in which plugins may report them.
#[derive(Default)]
pub(crate) struct Registry {
    /// The keys of the reporters that `--skip-kind` has removed.
    skipped: BTreeSet<String>,
    reporters: BTreeMap<String, Arc<Reporter>>,
    converters: BTreeMap<String, Converter>,
}

/// What the registry is keyed by.
pub(crate) fn key(group: &str, version: &str, kind: &str) -> String {
    format!("{group}/{version} {kind}")
}

fn key_of(resource: &ApiResource) -> String {
    key(&resource.group, &resource.version, &resource.kind)
}

impl Registry {
    /// Runs every initialiser, and then leaves out the `skipped` kinds. The error lists every failure.
    pub(crate) fn new(
        initialisers: &[Initialiser],
        context: &Context,
        skipped: &[String],
    ) -> Result<Self, String> {
        let mut registry = Self::default();
        let mut errors: Vec<_> =
            initialisers.iter().filter_map(|add| add(&mut registry, context).err()).collect();
        for (from, converter) in &registry.converters {
            if !registry.reporters.contains_key(&key_of(&converter.to)) {
                errors
                    .push(format!("{from} is converted to {}, which has no reporter", key_of(&converter.to)));
            }
        }
        let kinds: Vec<_> = registry.reporters().map(|reporter| reporter.resource.kind.clone()).collect();
        let unknown = skipped.iter().filter(|kind| !kinds.contains(kind));
        errors.extend(
            unknown.map(|kind| format!("cannot skip {kind:?}: the kinds are {}", kinds.join(" and "))),
        );
        let removed =
            registry.reporters.extract_if(.., |_, reporter| skipped.contains(&reporter.resource.kind));
        registry.skipped = removed.map(|(key, _)| key).collect();
        if errors.is_empty() { Ok(registry) } else { Err(errors.join("; ")) }
    }

    /// A kind has only one reporter, because two versions of a kind are one object.
    pub(crate) fn add_reporter(&mut self, reporter: Reporter) -> Result<(), String> {
        if self.reporters().any(|other| other.resource.kind == reporter.resource.kind) {
            return Err(format!("{} has two reporters", reporter.resource.kind));
        }
        self.reporters.insert(key_of(&reporter.resource), Arc::new(reporter));
        Ok(())
    }

    pub(crate) fn add_converter(&mut self, from: &ApiResource, converter: Converter) -> Result<(), String> {
        match self.converters.insert(key_of(from), converter) {
            Some(_) => Err(format!("{} has two converters", key_of(from))),
            None => Ok(()),
        }
    }

    pub(crate) fn reporters(&self) -> impl Iterator<Item = &Arc<Reporter>> {
        self.reporters.values()
    }

    /// The reporter for content under `key`, and the one conversion that may come before it.
    pub(crate) fn route(&self, key: &str) -> Result<(&Reporter, Option<&Converter>), RouteError> {
        let converter = self.converters.get(key);
        let key = converter.map_or(key.into(), |converter| key_of(&converter.to));
        match self.reporters.get(&key) {
            Some(reporter) => Ok((reporter, converter)),
            None if self.skipped.contains(&key) => Err(RouteError::Skipped),
            None => Err(RouteError::Unknown),
        }
    }

    /// The field that is displayed as `name`.
    pub(crate) fn field(&self, name: &str) -> Option<FieldId> {
        let (kind, label) = name.split_once('.')?;
        let reporter = self.reporters().find(|reporter| reporter.resource.kind == kind)?;
        Some(FieldId { kind: kind.into(), field: reporter.fields.iter().find(|field| field.label == label)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::INITIALISERS;

    #[test]
    fn every_failure_to_initialise_is_reported() {
        let [cnr, _, converter] = INITIALISERS;
        let initialisers = [cnr, |_: &mut _, _: &_| Err("broken".into()), cnr, converter, converter];
        let error =
            Registry::new(&initialisers, &Context { lease: String::new() }, &["Pod".into()]).err().unwrap();
        for cause in
            ["broken", "two reporters", "two converters", "which has no reporter", "cannot skip \"Pod\""]
        {
            assert!(error.contains(cause), "{error}");
        }
    }
}
