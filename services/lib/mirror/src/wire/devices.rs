//! Slices, classes and claims, and the devices that a scheduler proposes.

use ullage_model::{
    Cluster, Name, Occupant,
    devices::{
        AllocatedClaim, AllocatedDevice, Attribute, Capacity, ClaimAllocation, ClaimSpec, CounterSet, Device,
        DeviceChange, DeviceClass, DeviceConstraint, DeviceRequest, DeviceSelector, Holder, Listed, Proposal,
        Scalar, Slice,
    },
    with_fields,
};
use ullage_proto::cache::{self as pb, attribute_value, change::Kind};

use super::{Malformed, Wire};

/// Like `wire!`, for a struct that can gain fields.
macro_rules! wire_open {
    ($model:ty => $message:ty, convert { $($field:ident as $wire:ident),* } copy { $($plain:ident as $plain_wire:ident),* }) => {
        impl Wire for $model {
            type Message = $message;

            fn to_wire(&self) -> $message {
                with_fields!($message { $($wire: self.$field.to_wire(),)* $($plain_wire: self.$plain.clone(),)* })
            }

            fn from_wire(message: $message) -> Result<Self, Malformed> {
                Ok(with_fields!($model { $($field: Wire::from_wire(message.$wire)?,)* $($plain: message.$plain_wire,)* }))
            }
        }
    };
}

wire_open! {
    Slice => pb::Slice,
    convert { pool as pool, devices as devices, counter_sets as counter_sets }
    copy { generation as generation, slice_count as slice_count }
}
wire_open! {
    Device => pb::Device,
    convert {
        id as id, node as node, node_selector as node_selector, attributes as attributes, capacities as capacities,
        consumes as consumes, taints as taints, binding_conditions as binding_conditions,
        binding_failure_conditions as binding_failure_conditions, unsupported as unsupported
    }
    copy { is_shareable as shareable, binds_to_node as binds_to_node }
}
wire_open! { Attribute => pb::DeviceAttribute, convert { name as name, values as values } copy { is_list as list } }
wire_open! {
    Capacity => pb::DeviceCapacity,
    convert { name as name }
    copy { value as value, default as default_value, valid_values as valid_values, min as min, max as max, step as step }
}
wire_open! { CounterSet => pb::CounterSet, convert { name as name, counters as counters } copy {} }
wire_open! {
    DeviceClass => pb::DeviceClass,
    convert { selectors as selectors, extended_resource as extended_resource } copy { created as created }
}
wire_open! { ClaimSpec => pb::ClaimSpec, convert { requests as requests, constraints as constraints } copy {} }
wire_open! {
    DeviceRequest => pb::DeviceRequest,
    convert { name as name, class as device_class, selectors as selectors, tolerations as tolerations, capacity as capacity }
    copy { count as count, is_admin as admin }
}
wire_open! {
    DeviceConstraint => pb::DeviceConstraint,
    convert { requests as requests, attribute as attribute } copy { is_distinct as distinct }
}
wire_open! {
    AllocatedClaim => pb::AllocatedClaim,
    convert { devices as devices, node_selector as node_selector, users as users } copy {}
}

impl Wire for DeviceSelector {
    type Message = String;

    fn to_wire(&self) -> String {
        self.text().to_wire()
    }

    fn from_wire(text: String) -> Result<Self, Malformed> {
        Ok(Self::new(&text))
    }
}

impl Wire for Scalar {
    type Message = pb::AttributeValue;

    fn to_wire(&self) -> pb::AttributeValue {
        let kind = match self {
            Self::Bool(value) => Some(attribute_value::Kind::BoolValue(*value)),
            Self::Int(value) => Some(attribute_value::Kind::IntValue(*value)),
            Self::String(text) => Some(attribute_value::Kind::StringValue(text.to_wire())),
            Self::Version(text) => Some(attribute_value::Kind::VersionValue(text.to_wire())),
            _ => None,
        };
        pb::AttributeValue { kind }
    }

    /// A kind of value from a newer cache matches no selector that is written for it, and the cache checks each choice.
    fn from_wire(value: pb::AttributeValue) -> Result<Self, Malformed> {
        Ok(match value.kind {
            Some(attribute_value::Kind::BoolValue(value)) => Self::Bool(value),
            Some(attribute_value::Kind::IntValue(value)) => Self::Int(value),
            Some(attribute_value::Kind::StringValue(text)) => Self::String(text.into()),
            Some(attribute_value::Kind::VersionValue(text)) => Self::Version(text.into()),
            None => Self::String(Name::default()),
        })
    }
}

impl Wire for AllocatedDevice {
    type Message = pb::AllocatedDevice;

    fn to_wire(&self) -> pb::AllocatedDevice {
        pb::AllocatedDevice {
            request: self.request.to_wire(),
            device_class: self.class.to_wire(),
            device: self.device.to_wire(),
            admin: self.is_admin,
            share: self.consumed.is_some(),
            consumed: self.consumed.to_wire().unwrap_or_default(),
        }
    }

    fn from_wire(result: pb::AllocatedDevice) -> Result<Self, Malformed> {
        Ok(with_fields!(Self {
            request: result.request.into(),
            class: result.device_class.into(),
            device: result.device.into(),
            is_admin: result.admin,
            consumed: Wire::from_wire(result.share.then_some(result.consumed))?,
        }))
    }
}

impl Wire for DeviceChange {
    type Message = pb::Change;

    fn to_wire(&self) -> pb::Change {
        let kind = match self {
            Self::Slice(name, it) => {
                Some(Kind::Slice(pb::SliceChange { name: name.to_wire(), slice: it.to_wire() }))
            }
            Self::Class(name, it) => Some(Kind::DeviceClass(pb::DeviceClassChange {
                name: name.to_wire(),
                device_class: it.to_wire(),
            })),
            Self::Spec(id, it) => Some(Kind::ClaimSpec(pb::ClaimSpecChange { id: *id, spec: it.to_wire() })),
            Self::Claim(key, it) => Some(Kind::AllocatedClaim(pb::AllocatedClaimChange {
                key: key.to_wire(),
                claim: it.to_wire(),
            })),
            _ => None,
        };
        pb::Change { kind }
    }

    fn from_wire(change: pb::Change) -> Result<Self, Malformed> {
        match change.kind {
            Some(Kind::Slice(it)) => Ok(Self::Slice(it.name.into(), Wire::from_wire(it.slice)?)),
            Some(Kind::DeviceClass(it)) => Ok(Self::Class(it.name.into(), Wire::from_wire(it.device_class)?)),
            Some(Kind::ClaimSpec(it)) => Ok(Self::Spec(it.id, Wire::from_wire(it.spec)?)),
            Some(Kind::AllocatedClaim(it)) => Ok(Self::Claim(it.key.into(), Wire::from_wire(it.claim)?)),
            _ => Err(Malformed("the change is not to the devices")),
        }
    }
}

/// Adds to each placement the devices that its pod has been assumed with in `cluster`.
pub fn propose_devices(place: &mut pb::Place, cluster: &Cluster) {
    for placement in &mut place.placements {
        let pod = cluster.occupant(&placement.uid).and_then(Occupant::pod_info);
        let claims = pod.into_iter().flat_map(|pod| ClaimAllocation::all_of(&pod.labels));
        let proposed = |it: &AllocatedDevice| pb::ProposedDevice {
            request: it.request.to_wire(),
            device: it.device.to_wire(),
        };
        placement.claims = claims
            .map(|claim| pb::ProposedDevices { devices: claim.devices.iter().map(proposed).collect() })
            .collect();
    }
}

/// The devices that are proposed for each placement and each of its claims. Empty if there are none.
pub fn proposed_devices(place: &pb::Place) -> Vec<Vec<Proposal>> {
    if place.placements.iter().all(|placement| placement.claims.is_empty()) {
        return Vec::new();
    }
    let of_claim = |claim: &pb::ProposedDevices| {
        claim.devices.iter().map(|it| (Name::from(&it.request), Name::from(&it.device))).collect()
    };
    place.placements.iter().map(|placement| placement.claims.iter().map(of_claim).collect()).collect()
}

/// A device with its classes and holders, for people.
pub fn device_state(listed: &Listed, cluster: &Cluster) -> pb::DeviceState {
    const MAX_PODS: usize = 8;
    let (device, devices) = (listed.device(), cluster.devices());
    let holder = |it: &Holder| {
        let pods = it
            .users()
            .iter()
            .filter_map(|uid| cluster.occupant(uid)?.pod_info())
            .filter(|pod| !pod.name.is_empty());
        pb::DeviceHolder {
            claim: if devices.claim(it.claim()).is_some() { it.claim().to_wire() } else { String::new() },
            pods: pods.take(MAX_PODS).map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect(),
            result: Some(it.result().to_wire()),
        }
    };
    pb::DeviceState {
        device: Some(pb::Device { attributes: Vec::new(), ..device.to_wire() }),
        classes: devices
            .classes()
            .filter(|(_, it)| it.matches(device))
            .map(|(name, _)| name.to_wire())
            .collect(),
        problem: listed.problem().unwrap_or_default(),
        holders: devices.holders(&device.id).iter().map(holder).collect(),
    }
}
