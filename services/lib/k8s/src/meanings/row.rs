//! What a row of the table says.

use ullage_model::Resources;

/// Keys of one project that are in one place and get one treatment.
pub(crate) struct Row {
    pub(super) place: Place,
    pub(super) treatment: Treatment,
    pub(super) keys: &'static [&'static str],
}

/// Where a key is. On an object, it is a label or an annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    /// In a PodGroup's spec or status.
    Field,
    Group,
    Pod,
    PodAnnotation,
    PodLabel,
    /// A resource that a pod requests.
    Request,
    Owner,
    PriorityClass,
    Node,
    Queue,
}

#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// Other code reads the key.
    Honoured,
    /// The pod waits if the condition holds.
    Waits(Condition),
    /// The pod runs properly without it.
    Ignored,
}

pub(super) type Condition = fn(&Entry) -> bool;

/// A key that an object has.
pub(super) struct Entry<'a> {
    pub(super) key: &'a str,
    /// Empty for a request, and for a field that is not a string.
    pub(super) value: &'a str,
    pub(super) subject: &'a Subject<'a>,
}

/// What conditions must know of the pod or PodGroup that has the key.
#[derive(Default)]
pub(crate) struct Subject<'a> {
    /// A PodGroup's `NAMESPACE/NAME`.
    pub(crate) group_key: &'a str,
    pub(crate) requests: Resources,
    /// The pod has the claim that `examples/kai-gpu-fraction.yaml` makes of KAI's annotations.
    pub(crate) has_gpu_share: bool,
    pub(crate) is_guaranteed: bool,
    /// The pod has an owner, and so may have siblings, and names no group.
    pub(crate) is_ungrouped_sibling: bool,
    /// The pod's `volcano.sh/network-topology-mode`.
    pub(crate) topology_mode: &'a str,
}

pub(super) const fn honoured(place: Place, keys: &'static [&'static str]) -> Row {
    Row { place, treatment: Treatment::Honoured, keys }
}

pub(super) const fn waits(place: Place, condition: Condition, keys: &'static [&'static str]) -> Row {
    Row { place, treatment: Treatment::Waits(condition), keys }
}

pub(super) const fn ignored(place: Place, keys: &'static [&'static str]) -> Row {
    Row { place, treatment: Treatment::Ignored, keys }
}
