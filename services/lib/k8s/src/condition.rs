//! Why a pod or a PodGroup is not scheduled.

use serde_json::Value;
use ullage_model::Name;

/// Why a pod or a group cannot be scheduled whatever the cluster's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SpecError {
    /// The object has this hard constraint, which Ullage does not implement and must not ignore.
    Unsupported(Name),
    /// The object's gang settings are invalid, for this reason.
    InvalidGroup(String),
}

/// The reason and message of a pod condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// A machine-readable reason.
    pub reason: Name,
    /// A human-readable message.
    pub message: Name,
}

impl Condition {
    /// Whether the two conditions differ only in the numbers in their messages. An expected start is not such a number.
    pub fn is_like(&self, other: &Self) -> bool {
        fn words(condition: &Condition) -> impl Iterator<Item = char> {
            condition.message.chars().filter(|c| !c.is_ascii_digit())
        }
        fn start(condition: &Condition) -> Option<&str> {
            condition.message.split_once("expected to start by ")?.1.split(';').next()
        }
        self.reason == other.reason && words(self).eq(words(other)) && start(self) == start(other)
    }

    /// The same, for a condition as it is stored.
    pub(crate) fn is_like_stored(&self, stored: &Value) -> bool {
        let [reason, message] =
            ["reason", "message"].map(|key| stored[key].as_str().unwrap_or_default().into());
        self.is_like(&Self { reason, message })
    }
}
