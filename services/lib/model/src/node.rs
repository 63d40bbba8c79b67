//! What is known about a node.

use crate::{Labels, Name, Resources};

/// The parts of a Kubernetes Node that affect placement.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// `metadata.name`.
    pub name: Name,
    /// `metadata.labels`.
    pub labels: Labels,
    /// `spec.taints`.
    pub taints: Vec<Taint>,
    /// Whether the node is cordoned.
    pub unschedulable: bool,
    /// The node's kubelet has rejected a pod recently, so the cache gives it no pods for a while.
    pub backed_off: bool,
    /// `status.allocatable`.
    pub allocatable: Resources,
    /// How many volumes each CSI driver can attach to the node. A driver that is not listed has no limit.
    pub attach_limits: Resources,
}

/// A Kubernetes taint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    /// The taint's key.
    pub key: Name,
    /// The taint's value, which may be empty.
    pub value: Name,
    /// What the taint does to pods that do not tolerate it.
    pub effect: TaintEffect,
}

/// What a taint does to pods that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaintEffect {
    /// The pods are not scheduled to the node.
    NoSchedule,
    /// The node scores lower for the pods.
    PreferNoSchedule,
    /// The pods are not scheduled to the node, and running ones are evicted.
    NoExecute,
}

/// Checks that `text` could be the name of a Node, which makes it safe in a URL or a selector.
pub fn parse_node_name(text: &str) -> Result<Name, &'static str> {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
        is_plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    let is_valid = text.len() <= 253 && text.split('.').all(is_label);
    if is_valid {
        Ok(text.into())
    } else {
        Err("a node's name has up to 253 lower-case letters, digits, '-' and '.'")
    }
}

impl Node {
    /// The node's values for the topology `keys`, or `None` if it lacks one and so is in no domain.
    pub fn domain(&self, keys: &[Name]) -> Option<Vec<&Name>> {
        keys.iter().map(|key| self.labels.get(key)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dns_subdomain_is_a_node_name() {
        assert!(parse_node_name("ip-10-0-0-1.ec2.internal").is_ok());
        for text in ["", "Node", "a..b", "-a", "a/b", "a,b=c", &"a".repeat(254)] {
            assert!(parse_node_name(text).is_err(), "{text}");
        }
    }
}
