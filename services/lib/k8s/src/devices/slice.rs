//! ResourceSlices.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::ApiResource;
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::{
    Name, Taint, TaintEffect,
    devices::{Attribute, Capacity, CounterSet, Device, Scalar, Slice},
    with_fields,
};

use super::{Others, Thousandths, first_of, resource};
use crate::{
    object::{Decode, Kind, Object, name_of},
    raw::{Selector, fields},
};

/// A ResourceSlice.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ResourceSlice {
    /// The slice's name.
    pub name: Name,
    /// Its devices, without the taints of DeviceTaintRules.
    pub model: Arc<Slice>,
}

fields! {
    pub struct RawSlice {
        driver: Name,
        pool: RawPool,
        node_name: Name,
        node_selector: Option<Selector>,
        all_nodes: bool,
        per_device_node_selection: bool,
        devices: Vec<RawDevice>,
        shared_counters: Vec<RawCounters>,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawPool {
        name: Name,
        generation: i64,
        resource_slice_count: i64,
    }
    pub(crate) struct RawDevice {
        name: Name,
        attributes: BTreeMap<Name, RawAttribute>,
        capacity: BTreeMap<Name, RawCapacity>,
        allow_multiple_allocations: bool,
        consumes_counters: Vec<RawCounters>,
        taints: Vec<RawTaint>,
        binds_to_node: bool,
        binding_conditions: Vec<Name>,
        binding_failure_conditions: Vec<Name>,
        node_name: Name,
        node_selector: Option<Selector>,
        all_nodes: bool,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawAttribute {
        int: Option<i64>,
        bool: Option<bool>,
        string: Option<Name>,
        version: Option<Name>,
        ints: Vec<i64>,
        bools: Vec<bool>,
        strings: Vec<Name>,
        versions: Vec<Name>,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawCapacity {
        value: Thousandths,
        request_policy: RawPolicy,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawPolicy {
        default: Option<Thousandths>,
        valid_values: Vec<Thousandths>,
        valid_range: RawRange,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawRange {
        min: Thousandths,
        max: Option<Thousandths>,
        step: Thousandths,
    }
    pub(crate) struct RawCounters {
        #[serde(alias = "counterSet")]
        name: Name,
        counters: BTreeMap<Name, RawCounter>,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawCounter {
        value: Thousandths,
        #[serde(flatten)]
        others: Others,
    }
    pub(crate) struct RawTaint {
        key: Name,
        value: Name,
        effect: Name,
    }
}

impl Kind for ResourceSlice {
    fn resource() -> ApiResource {
        resource("ResourceSlice")
    }
}

impl Decode for ResourceSlice {
    type Spec = RawSlice;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<RawSlice, IgnoredAny>) -> Result<Self, String> {
        let pool = Name::from(format!("{}/{}", spec.driver, spec.pool.name));
        // A set that cannot be read is left undefined, so that no device which takes of it is allocated.
        let known_sets = spec.shared_counters.iter().filter(|it| first_of(it.all_others()).is_none());
        let slice = with_fields!(Slice {
            generation: spec.pool.generation,
            slice_count: spec.pool.resource_slice_count,
            devices: spec.devices.iter().map(|device| device.model(&pool, &spec).into()).collect(),
            counter_sets: known_sets.map(RawCounters::model).collect(),
            pool,
        });
        Ok(Self { name: name_of(&metadata.name), model: slice.into() })
    }
}

impl RawDevice {
    fn model(&self, pool: &str, slice: &RawSlice) -> Device {
        let (node, selector, is_everywhere) = match slice.per_device_node_selection {
            true => (&self.node_name, &self.node_selector, self.all_nodes),
            false => (&slice.node_name, &slice.node_selector, slice.all_nodes),
        };
        let others = [&slice.others, &self.others].into_iter();
        let others = others
            .chain(self.attributes.values().map(|it| &it.others))
            .chain(self.capacity.values().flat_map(|it| [&it.others, &it.request_policy.others]))
            .chain(self.consumes_counters.iter().flat_map(RawCounters::all_others));
        // With no way to select its nodes, a device is on none.
        let node_selector =
            (node.is_empty() && !is_everywhere).then(|| selector.clone().unwrap_or_default().model());
        with_fields!(Device {
            id: format!("{pool}/{}", self.name).into(),
            node: node.clone(),
            node_selector,
            attributes: self.attributes.iter().map(|(name, it)| it.model(name)).collect(),
            capacities: self.capacity.iter().map(|(name, it)| it.model(name)).collect(),
            is_shareable: self.allow_multiple_allocations,
            consumes: self.consumes_counters.iter().map(RawCounters::model).collect(),
            taints: self.taints.iter().filter_map(RawTaint::model).collect(),
            binds_to_node: self.binds_to_node,
            binding_conditions: self.binding_conditions.clone(),
            binding_failure_conditions: self.binding_failure_conditions.clone(),
            unsupported: first_of(others).unwrap_or_default(),
        })
    }
}

impl RawAttribute {
    fn model(&self, name: &Name) -> Attribute {
        let is_list =
            self.int.is_none() && self.bool.is_none() && self.string.is_none() && self.version.is_none();
        let values = (self.int.iter().chain(&self.ints).copied().map(Scalar::Int))
            .chain(self.bool.iter().chain(&self.bools).copied().map(Scalar::Bool))
            .chain(self.string.iter().chain(&self.strings).cloned().map(Scalar::String))
            .chain(self.version.iter().chain(&self.versions).cloned().map(Scalar::Version));
        let mut values = Vec::from_iter(values);
        values.shrink_to_fit();
        with_fields!(Attribute { name: name.clone(), values, is_list })
    }
}

impl RawCapacity {
    fn model(&self, name: &Name) -> Capacity {
        let RawPolicy { default, valid_values, valid_range, .. } = &self.request_policy;
        let mut valid_values = Vec::from_iter(valid_values.iter().map(|it| it.0));
        valid_values.sort_unstable();
        with_fields!(Capacity {
            name: name.clone(),
            value: self.value.0,
            default: default.map(|it| it.0),
            valid_values,
            min: valid_range.min.0,
            max: valid_range.max.map(|it| it.0),
            step: valid_range.step.0,
        })
    }
}

impl RawCounters {
    fn model(&self) -> CounterSet {
        let counters = self.counters.iter().map(|(name, it)| (name.clone(), it.value.0));
        with_fields!(CounterSet {
            name: self.name.clone(),
            counters: ullage_model::Resources::from_iter(counters).shared()
        })
    }

    fn all_others(&self) -> impl Iterator<Item = &Others> {
        self.counters.values().map(|it| &it.others).chain([&self.others])
    }
}

impl RawTaint {
    /// Kubernetes asks that an unknown effect be taken for `None`.
    pub(super) fn model(&self) -> Option<Taint> {
        let effect = match self.effect.as_str() {
            "NoSchedule" => TaintEffect::NoSchedule,
            "NoExecute" => TaintEffect::NoExecute,
            _ => return None,
        };
        Some(Taint { key: self.key.clone(), value: self.value.clone(), effect })
    }
}
