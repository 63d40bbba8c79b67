//! PriorityClasses, which PodGroups name, and which may protect their pods.

use kube::api::ApiResource;
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::Name;

use crate::{Decode, Kind, Object, Protection, object::name_of, protection};

/// A PriorityClass.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct PriorityClass {
    /// The class's name.
    #[serde(skip)]
    pub name: Name,
    /// The class's priority.
    pub value: i32,
    /// What the class's annotations say about preempting its pods.
    #[serde(skip)]
    pub protections: Vec<Protection>,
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
        let protections = protection::of_class(&class);
        Ok(Self { name: name_of(&class.metadata.name), protections, ..class.spec })
    }
}
