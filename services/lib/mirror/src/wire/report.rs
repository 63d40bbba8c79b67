//! Reports.

use ullage_model::{Details, Name, Property, Report, Resources, Taint, Zone};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, wire};

impl Wire for Report {
    type Message = pb::Report;

    fn to_wire(&self) -> pb::Report {
        let Details { properties, taints, topology_policy, pins_cpus, pins_memory, zones } = &*self.details;
        pb::Report {
            node: self.node.to_wire(),
            allocatable: self.allocatable.to_wire(),
            properties: properties.to_wire(),
            taints: taints.to_wire(),
            topology_policy: topology_policy.to_wire(),
            pins_cpus: *pins_cpus,
            pins_memory: *pins_memory,
            zones: zones.to_wire(),
        }
    }

    fn from_wire(report: pb::Report) -> Result<Self, Malformed> {
        let details = Details {
            properties: Wire::from_wire(report.properties)?,
            taints: Wire::from_wire(report.taints)?,
            topology_policy: report.topology_policy.into(),
            pins_cpus: report.pins_cpus,
            pins_memory: report.pins_memory,
            zones: Wire::from_wire(report.zones)?,
        };
        Ok(Self {
            node: report.node.into(),
            allocatable: Wire::from_wire(report.allocatable)?,
            details: details.into(),
        })
    }
}

wire! { Property => pb::Property, convert { name, values, quantity } copy {} always {} }
wire! { Zone => pb::Zone, convert { capacity, allocatable, allocations } copy { id as id, socket as socket } always {} }

impl Wire for (Name, Taint) {
    type Message = pb::ReportedTaint;

    fn to_wire(&self) -> pb::ReportedTaint {
        pb::ReportedTaint { qos_level: self.0.to_wire(), taint: Some(self.1.to_wire()) }
    }

    fn from_wire(pb::ReportedTaint { qos_level, taint }: pb::ReportedTaint) -> Result<Self, Malformed> {
        Ok((qos_level.into(), Wire::from_wire(taint.unwrap_or_default())?))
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
