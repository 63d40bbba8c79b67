//! PriorityClasses, which PodGroups name.

use kube::api::ApiResource;
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::Name;

use crate::{Decode, Kind, Object, object::name_of};

/// A PriorityClass.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct PriorityClass {
    /// The class's name.
    #[serde(skip)]
    pub name: Name,
    /// The class's priority.
    pub value: i32,
}

impl Kind for PriorityClass {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::scheduling::v1::PriorityClass>(&())
    }
}

impl Decode for PriorityClass {
    type Spec = Self;
    type Status = IgnoredAny;
    const IS_FLAT: bool = true;

    fn decode(class: Object<Self, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { name: name_of(&class.metadata.name), ..class.spec })
    }
}
