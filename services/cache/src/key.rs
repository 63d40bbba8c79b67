//! The identifiers of units, groups and commits.

use std::{borrow::Borrow, cmp::Reverse, fmt, ops::Deref};

use ullage_k8s::{Pod, group::GroupKind};
use ullage_model::{Name, Unit};

const GROUP_PREFIX: &str = "group/";

/// Identifies a unit. Schedulers and users see it as `pod/UID` or `group/NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UnitKey(Name);

impl UnitKey {
    /// The key of the unit that `pod` belongs to.
    pub(crate) fn of_pod(pod: &Pod) -> Self {
        match &pod.group {
            Some(group) => Self::of_group(format_args!("{}/{group}", pod.namespace)),
            None => Self::of_single_pod(&pod.uid),
        }
    }

    pub(crate) fn of_single_pod(uid: &str) -> Self {
        Self(format!("pod/{uid}").into())
    }

    /// `id` is `NAMESPACE/NAME`.
    pub(crate) fn of_group(id: impl fmt::Display) -> Self {
        Self(format!("{GROUP_PREFIX}{id}").into())
    }

    pub(crate) fn of(unit: &Unit) -> Self {
        Self(unit.key.clone())
    }

    /// From the model or the protobuf API, which have keys as text.
    pub(crate) fn from_text(text: impl Into<Name>) -> Self {
        Self(text.into())
    }

    pub(crate) fn to_name(&self) -> Name {
        self.0.clone()
    }

    pub(crate) fn namespace_of_group(&self) -> Option<&str> {
        Some(self.0.strip_prefix(GROUP_PREFIX)?.split_once('/')?.0)
    }

    pub(crate) fn is_group(&self) -> bool {
        self.0.starts_with(GROUP_PREFIX)
    }
}

impl Deref for UnitKey {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for UnitKey {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Identifies a PodGroup: its kind, and the key of the unit that has its name.
pub(crate) type GroupKey = (GroupKind, UnitKey);

/// Identifies the binds of one accepted placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CommitId {
    pub(crate) term: u64,
    pub(crate) number: u64,
}

/// As in the `ullage.dev/commit` annotation.
impl fmt::Display for CommitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.number)
    }
}

/// A unit's sort key in the queue. The least goes first: partially bound gangs, then the highest priority, then
/// running gangs that are below their minimum, then the oldest. The pod's name breaks ties.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueOrder {
    is_partially_bound: Reverse<bool>,
    priority: Reverse<i32>,
    is_first_of_priority: Reverse<bool>,
    created: i64,
    name: Name,
}

impl QueueOrder {
    pub(crate) fn new(priority: i32, oldest: &Pod) -> Self {
        Self {
            is_partially_bound: Reverse(false),
            priority: Reverse(priority),
            is_first_of_priority: Reverse(false),
            created: oldest.created,
            name: oldest.name.clone(),
        }
    }

    pub(crate) fn priority(&self) -> i32 {
        self.priority.0
    }

    /// When the oldest pod was created, in Unix seconds.
    pub(crate) fn created(&self) -> i64 {
        self.created
    }

    pub(crate) fn is_partially_bound(&self) -> bool {
        self.is_partially_bound.0
    }

    pub(crate) fn set_created(&mut self, created: i64) {
        self.created = created;
    }

    pub(crate) fn set_first_of_priority(&mut self) {
        self.is_first_of_priority = Reverse(true);
    }

    pub(crate) fn set_partially_bound(&mut self) {
        self.is_partially_bound = Reverse(true);
    }
}
