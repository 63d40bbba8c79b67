use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::{Node, NodeCondition, NodeStatus},
    },
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{MicroTime, ObjectMeta, Time},
    },
};

/// The description of a node that exists only in the API server.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimulatedNode {
    pub(super) name: String,
    labels: BTreeMap<String, String>,
    resources: BTreeMap<String, Quantity>,
}

impl SimulatedNode {
    /// A Linux node with a hostname label, a capacity of 110 pods and no other resource.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name: name.clone(), labels: BTreeMap::new(), resources: BTreeMap::new() }
            .label("kubernetes.io/hostname", &hostname(&name))
            .label("kubernetes.io/os", "linux")
            .resource("pods", "110")
    }

    /// Sets a label.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Sets both the capacity and the allocatable amount of a resource.
    pub fn resource(mut self, name: &str, quantity: &str) -> Self {
        self.resources.insert(name.to_owned(), Quantity(quantity.to_owned()));
        self
    }

    pub(super) fn object(&self, now: Timestamp) -> Node {
        let ready = NodeCondition {
            type_: "Ready".into(),
            status: "True".into(),
            reason: Some("KubeletReady".into()),
            message: Some("the kubelet is simulated".into()),
            last_heartbeat_time: Some(Time(now)),
            last_transition_time: Some(Time(now)),
        };
        Node {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                labels: Some(self.labels.clone()),
                ..ObjectMeta::default()
            },
            spec: None,
            status: Some(NodeStatus {
                capacity: Some(self.resources.clone()),
                allocatable: Some(self.resources.clone()),
                conditions: Some(vec![ready]),
                ..NodeStatus::default()
            }),
        }
    }
}

/// A node's name may be longer than a label's value.
fn hostname(name: &str) -> String {
    name.chars().take(63).collect::<String>().trim_end_matches(['-', '.']).to_owned()
}

pub(super) fn lease(node: &str, now: Timestamp) -> Lease {
    Lease {
        metadata: ObjectMeta { name: Some(node.to_owned()), ..ObjectMeta::default() },
        spec: Some(LeaseSpec {
            holder_identity: Some(node.to_owned()),
            lease_duration_seconds: Some(40),
            renew_time: Some(MicroTime(now)),
            ..LeaseSpec::default()
        }),
    }
}
