//! The kinds of `resource.k8s.io/v1`.
//!
//! The API server drops the fields of a feature that is off, so what is stored is obeyed. A field from a newer
//! Kubernetes may be a constraint, so a claim or a device that has one is named and left alone.

mod claim;
mod slice;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use kube::{api::ApiResource, core::GroupVersionKind};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use ullage_model::{Name, Quantity, Resources, Taint, devices as model, with_fields};

pub use self::{
    claim::{BindingState, ClaimConsumer, ResourceClaim},
    slice::ResourceSlice,
};
use crate::{
    object::{Decode, Kind, Object, name_of},
    raw::fields,
};

pub(crate) const GROUP: &str = "resource.k8s.io";

/// The finalizer without which Kubernetes never clears an allocation.
pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// Marks the claim that a scheduler has made for a pod's extended resources.
pub const EXTENDED_RESOURCE_CLAIM: &str = "resource.kubernetes.io/extended-resource-claim";

/// A DeviceClass.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceClass {
    /// The class's name.
    pub name: Name,
    /// What schedulers read of it.
    pub model: model::DeviceClass,
    /// `spec.config`, which is copied into allocations.
    pub config: Vec<Value>,
    /// A field that Ullage does not implement.
    pub unsupported: Option<Name>,
}

/// A DeviceTaintRule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceTaintRule {
    /// The rule's name.
    pub name: Name,
    /// `None` if it selects nothing, or has an effect that does not concern scheduling.
    taint: Option<Taint>,
    /// The driver, pool and device. `None` is any.
    selector: [Option<Name>; 3],
}

/// The fields of an object that were not asked for.
type Others = BTreeMap<Name, IgnoredAny>;

fields! {
    #[allow(missing_docs)]
    pub struct RawClass {
        selectors: Vec<RawSelector>,
        config: Vec<Value>,
        extended_resource_name: Name,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawSelector {
        cel: RawCel,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawCel {
        expression: String,
    }
    #[allow(missing_docs)]
    pub struct RawRule {
        device_selector: Option<RawRuleSelector>,
        taint: slice::RawTaint,
    }
    pub(crate) struct RawRuleSelector {
        driver: Option<Name>,
        pool: Option<Name>,
        device: Option<Name>,
    }
}

impl Kind for DeviceClass {
    fn resource() -> ApiResource {
        resource("DeviceClass")
    }
}

impl Decode for DeviceClass {
    type Spec = RawClass;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<RawClass, IgnoredAny>) -> Result<Self, String> {
        Ok(Self {
            name: name_of(&metadata.name),
            unsupported: first_of(spec.selectors.iter().map(|it| &it.others).chain([&spec.others])),
            model: with_fields!(model::DeviceClass {
                selectors: selectors(&spec.selectors),
                extended_resource: spec.extended_resource_name,
                created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            }),
            config: spec.config,
        })
    }
}

impl DeviceTaintRule {
    /// The taint that the rule gives the device with this id.
    pub fn taint_for(&self, id: &str) -> Option<&Taint> {
        let mut parts = self.selector.iter().zip(model::split_id(id));
        self.taint
            .as_ref()
            .filter(|_| parts.all(|(wanted, part)| wanted.as_ref().is_none_or(|it| it == part)))
    }
}

impl Kind for DeviceTaintRule {
    fn resource() -> ApiResource {
        resource("DeviceTaintRule")
    }
}

impl Decode for DeviceTaintRule {
    type Spec = RawRule;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<RawRule, IgnoredAny>) -> Result<Self, String> {
        let taint = spec.taint.model().filter(|_| spec.device_selector.is_some());
        let RawRuleSelector { driver, pool, device } = spec.device_selector.unwrap_or_default();
        Ok(Self { name: name_of(&metadata.name), taint, selector: [driver, pool, device] })
    }
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind))
}

fn selectors(all: &[RawSelector]) -> Vec<model::DeviceSelector> {
    all.iter().map(|it| model::DeviceSelector::new(&it.cel.expression)).collect()
}

fn first_of<'a>(all: impl IntoIterator<Item = &'a Others>) -> Option<Name> {
    all.into_iter().find_map(|others| others.keys().next()).cloned()
}

/// A quantity in thousandths. One that is too large counts as the greatest.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Thousandths(i64);

impl TryFrom<Value> for Thousandths {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        // The API server writes strings, and a manifest may have a number.
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        match text.parse::<Quantity>() {
            Ok(quantity) => Ok(Self(quantity.millis().try_into().unwrap_or(i64::MAX))),
            Err(ullage_model::QuantityError::TooLarge) => Ok(Self(i64::MAX)),
            Err(ullage_model::QuantityError::Negative) => Ok(Self(0)),
            Err(error) => Err(format!("{text:?} {error}")),
        }
    }
}

fn amounts(all: &BTreeMap<Name, Thousandths>) -> Resources {
    all.iter().map(|(name, amount)| (name.clone(), amount.0)).collect()
}
