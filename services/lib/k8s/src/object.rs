//! The generic object that every watched object is first read into, and the traits that decode it.

use std::{borrow::Cow, collections::BTreeMap, fmt::Debug};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;
use ullage_model::{Labels, Name, Quantity, QuantityError, Resources};

/// A decoded type that belongs to one Kubernetes kind.
pub trait Kind: Decode {
    /// The kind's API resource.
    fn resource() -> ApiResource;
}

/// A type into which Ullage decodes the objects that it watches.
pub trait Decode: Sized + Send + 'static {
    /// The fields read from `spec`. An object that does not match is skipped.
    type Spec: Part;
    /// The fields read from `status`.
    type Status: Part;
    /// The kind has no `spec`, and [`Spec`](Self::Spec) is read from the object itself.
    const IS_FLAT: bool = false;

    /// The key that identifies an object among those of its kind.
    fn key(metadata: &ObjectMeta) -> Name {
        metadata.name.as_deref().unwrap_or_default().into()
    }

    /// The decoded object, or what is wrong with it.
    fn decode(object: Object<Self::Spec, Self::Status>) -> Result<Self, String>;
}

/// Decodes one object that does not come from a watch.
pub fn decode<K: Decode>(object: &Value) -> Result<K, String> {
    let object = if K::IS_FLAT {
        DynamicObject::deserialize(object).map(Object::flat)
    } else {
        Object::deserialize(object)
    };
    K::decode(object.map_err(|error| error.to_string())?.typed()?)
}

/// Any object, as no more than its `resourceVersion`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(pub Name);

impl Decode for Version {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn decode(object: Object<IgnoredAny, IgnoredAny>) -> Result<Self, String> {
        Ok(Self(name_of(&object.metadata.resource_version)))
    }
}

/// What a [`Decode`]'s spec and status must be.
pub trait Part: DeserializeOwned + Default + Clone + Debug + Send + 'static {}

impl<T: DeserializeOwned + Default + Clone + Debug + Send + 'static> Part for T {}

/// An object with only the metadata that Ullage reads.
#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "Spec: Part, Status: Part")]
pub struct Object<Spec, Status> {
    #[serde(deserialize_with = "slim_metadata")]
    pub(crate) metadata: ObjectMeta,
    #[serde(default)]
    pub(crate) spec: Spec,
    #[serde(default)]
    pub(crate) status: Status,
}

/// Skips `managedFields`, which is often most of an object.
fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<Owner>>,
        finalizers: Option<Vec<String>>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Owner {
        kind: String,
        name: String,
        uid: String,
        controller: Option<bool>,
    }
    let slim = Slim::deserialize(deserializer)?;
    let owner = |Owner { kind, name, uid, controller }| OwnerReference {
        kind,
        name,
        uid,
        controller,
        ..OwnerReference::default()
    };
    Ok(ObjectMeta {
        name: slim.name,
        namespace: slim.namespace,
        uid: slim.uid,
        resource_version: slim.resource_version,
        generation: slim.generation,
        creation_timestamp: slim.creation_timestamp,
        deletion_timestamp: slim.deletion_timestamp,
        labels: slim.labels,
        annotations: slim.annotations,
        finalizers: slim.finalizers,
        owner_references: slim.owner_references.map(|owners| owners.into_iter().map(owner).collect()),
        ..ObjectMeta::default()
    })
}

impl<Spec, Status> Object<Spec, Status> {
    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }
}

impl Object<Value, Value> {
    pub(crate) fn flat(object: DynamicObject) -> Self {
        Self { metadata: object.metadata, spec: object.data, status: Value::Null }
    }

    pub(crate) fn typed<Spec: Part, Status: Part>(&self) -> Result<Object<Spec, Status>, String> {
        fn part<T: Part>(name: &str, value: &Value) -> Result<T, String> {
            Option::deserialize(value)
                .map(Option::unwrap_or_default)
                .map_err(|error| format!("{name}: {error}"))
        }
        Ok(Object {
            metadata: self.metadata.clone(),
            spec: part("spec", &self.spec)?,
            status: part("status", &self.status)?,
        })
    }
}

impl<Spec, Status> Resource for Object<Spec, Status> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// `NAMESPACE/NAME`.
pub(crate) fn namespaced_key(metadata: &ObjectMeta) -> Name {
    format!("{}/{}", name_of(&metadata.namespace), name_of(&metadata.name)).into()
}

pub(crate) fn labels_of(metadata: &ObjectMeta) -> Labels {
    metadata.labels.iter().flatten().map(|(key, value)| (key.into(), value.into())).collect()
}

/// Whether `key` has only the characters of a label's key, and is no longer than one.
pub(crate) fn is_label_key(key: &str) -> bool {
    /// A prefix of 253 bytes, a slash and a name of 63.
    const MAX_LABEL_KEY_BYTES: usize = 317;
    key.len() <= MAX_LABEL_KEY_BYTES && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b))
}

pub(crate) fn name_of(text: &Option<String>) -> Name {
    text.as_deref().unwrap_or_default().into()
}

/// Quantities that the API server has validated and writes as strings.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct ResourceList(BTreeMap<Name, Name>);

impl ResourceList {
    /// An amount past the model's range counts as the greatest, so that its pod or node is not lost.
    pub(crate) fn amounts(&self) -> Resources {
        let amount = |name: &str, text: &str| match text.parse().and_then(|q: Quantity| q.amount_of(name)) {
            Ok(amount) => amount,
            Err(QuantityError::Negative) => 0,
            Err(QuantityError::TooLarge | QuantityError::Malformed) => i64::MAX,
        };
        self.0.iter().map(|(name, text)| (name.clone(), amount(name, text))).collect()
    }
}
