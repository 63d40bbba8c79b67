//! Reports.

use ullage_model::{Details, Name, Property, Report, Resources, Taint, Zone};
use ullage_proto::cache as pb;

use super::{Malformed, Wire};

impl Wire for Report {
    type Message = pb::Report;

    fn to_wire(&self) -> pb::Report {
        let Details { properties, taints, topology_policy, zones } = &*self.details;
        pb::Report {
            node: self.node.to_wire(),
            allocatable: self.allocatable.to_wire(),
            properties: properties.to_wire(),
            taints: taints.to_wire(),
            topology_policy: topology_policy.to_wire(),
            zones: zones.to_wire(),
        }
    }

    fn from_wire(report: pb::Report) -> Result<Self, Malformed> {
        let details = Details {
            properties: Wire::from_wire(report.properties)?,
            taints: Wire::from_wire(report.taints)?,
            topology_policy: report.topology_policy.into(),
            zones: Wire::from_wire(report.zones)?,
        };
        Ok(Self {
            node: report.node.into(),
            allocatable: Wire::from_wire(report.allocatable)?,
            details: details.into(),
        })
    }
}

impl Wire for Property {
    type Message = pb::Property;

    fn to_wire(&self) -> pb::Property {
        let quantity = self.quantity.as_ref().map(Wire::to_wire);
        pb::Property { name: self.name.to_wire(), values: self.values.to_wire(), quantity }
    }

    fn from_wire(pb::Property { name, values, quantity }: pb::Property) -> Result<Self, Malformed> {
        Ok(Self { name: name.into(), values: Wire::from_wire(values)?, quantity: quantity.map(Into::into) })
    }
}

impl Wire for (Name, Taint) {
    type Message = pb::ReportedTaint;

    fn to_wire(&self) -> pb::ReportedTaint {
        pb::ReportedTaint { qos_level: self.0.to_wire(), taint: Some(self.1.to_wire()) }
    }

    fn from_wire(pb::ReportedTaint { qos_level, taint }: pb::ReportedTaint) -> Result<Self, Malformed> {
        Ok((qos_level.into(), Wire::from_wire(taint.unwrap_or_default())?))
    }
}

impl Wire for Zone {
    type Message = pb::Zone;

    fn to_wire(&self) -> pb::Zone {
        pb::Zone {
            id: self.id,
            socket: self.socket,
            allocatable: self.allocatable.to_wire(),
            allocations: self.allocations.to_wire(),
        }
    }

    fn from_wire(pb::Zone { id, socket, allocatable, allocations }: pb::Zone) -> Result<Self, Malformed> {
        Ok(Self {
            id,
            socket,
            allocatable: Wire::from_wire(allocatable)?,
            allocations: Wire::from_wire(allocations)?,
        })
    }
}

impl Wire for (Name, Resources) {
    type Message = pb::ZoneAllocation;

    fn to_wire(&self) -> pb::ZoneAllocation {
        pb::ZoneAllocation { consumer: self.0.to_wire(), requests: self.1.to_wire() }
    }

    fn from_wire(pb::ZoneAllocation { consumer, requests }: pb::ZoneAllocation) -> Result<Self, Malformed> {
        Ok((consumer.into(), Wire::from_wire(requests)?))
    }
}
