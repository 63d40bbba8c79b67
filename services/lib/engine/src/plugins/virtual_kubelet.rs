//! Keeps a unit that asks for virtual nodes on those nodes.

use serde::Deserialize;
use ullage_model::{Cluster, Labels, Name, Unit};

use crate::{Domain, Key, Refusal, UnitPlugin};

/// The label that marks a virtual node.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct VirtualKubelet {
    label_key: Key,
    label_value: Name,
}

impl Default for VirtualKubelet {
    fn default() -> Self {
        Self { label_key: Key("type".into()), label_value: "virtual-kubelet".into() }
    }
}

impl UnitPlugin for VirtualKubelet {
    fn locate(&mut self, unit: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        let is_virtual = |labels: &Labels| labels.get(&self.label_key.0) == Some(&self.label_value);
        if unit.members.iter().all(|member| is_virtual(&member.spec().node_selector)) {
            Ok(located.filtered(cluster, |node| is_virtual(&node.labels)))
        } else {
            Ok(located)
        }
    }
}
