//! Units.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use ullage_model::{Affinity, Dimension, Member, Precedence, Quorum, SortResource, SortRule, Template, Unit};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, optional};

const SORT_RESOURCES: [(SortResource, pb::SortResource); 3] = [
    (SortResource::Cpu, pb::SortResource::Cpu),
    (SortResource::Memory, pb::SortResource::Memory),
    (SortResource::Gpu, pb::SortResource::Gpu),
];

impl Wire for Unit {
    type Message = pb::Unit;

    fn to_wire(&self) -> pb::Unit {
        let mut templates = Vec::new();
        let mut indices = HashMap::new();
        let member = |member: &Member| {
            let template = *indices.entry(member.template.clone()).or_insert_with(|| {
                templates.push(member.template.to_wire());
                templates.len() as u32 - 1
            });
            pb::Member {
                uid: member.uid.to_wire(),
                template,
                role: member.role.to_wire(),
                daemon: member.is_daemon,
            }
        };
        let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let precedence = match self.precedence {
            Precedence::Ordinary => pb::Precedence::Unspecified,
            Precedence::Running => pb::Precedence::Running,
            Precedence::PartBound => pb::Precedence::PartBound,
        };
        pb::Unit {
            key: self.key.to_wire(),
            namespace: self.namespace.to_wire(),
            name: self.name.to_wire(),
            labels: self.labels.to_wire(),
            priority: self.priority,
            precedence: precedence.into(),
            members: self.members.iter().map(member).collect(),
            templates,
            needed: count(self.needed.members),
            needed_by_role: self.needed.roles.iter().map(|(role, &n)| (role.to_wire(), count(n))).collect(),
            min_resources: self.min_resources.to_wire(),
            required_topology: self.affinity.required_topology.to_wire(),
            preferred_topology: self.affinity.preferred_topology.to_wire(),
            node_selector: self.affinity.node_selector.as_ref().map(Wire::to_wire),
            sort_rules: self.affinity.sort_rules.iter().map(rule_to_wire).collect(),
            anchors: self.anchors.to_wire(),
            starving: self.is_starving,
        }
    }

    fn from_wire(unit: pb::Unit) -> Result<Self, Malformed> {
        let precedence = match unit.precedence() {
            pb::Precedence::Unspecified => Precedence::Ordinary,
            pb::Precedence::Running => Precedence::Running,
            pb::Precedence::PartBound => Precedence::PartBound,
        };
        let templates: Vec<Arc<Template>> =
            Vec::from_wire(unit.templates)?.into_iter().map(Arc::new).collect();
        let member = |member: pb::Member| {
            let template =
                templates.get(member.template as usize).ok_or(Malformed("a member has no template"))?;
            let (uid, role) = (member.uid.into(), member.role.into());
            Ok(Member { uid, template: template.clone(), role, is_daemon: member.daemon })
        };
        let roles = unit.needed_by_role.into_iter().map(|(role, count)| (role.into(), count as usize));
        Ok(Self {
            key: unit.key.into(),
            namespace: unit.namespace.into(),
            name: unit.name.into(),
            labels: Arc::new(Wire::from_wire(unit.labels)?),
            priority: unit.priority,
            precedence,
            members: unit.members.into_iter().map(member).collect::<Result<_, _>>()?,
            needed: Quorum::new(unit.needed as usize, roles),
            min_resources: Wire::from_wire(unit.min_resources)?,
            affinity: Affinity {
                required_topology: Wire::from_wire(unit.required_topology)?,
                preferred_topology: Wire::from_wire(unit.preferred_topology)?,
                node_selector: optional(unit.node_selector)?,
                sort_rules: unit.sort_rules.iter().filter_map(rule_from_wire).collect(),
            },
            anchors: Wire::from_wire(unit.anchors)?,
            is_starving: unit.starving,
        })
    }
}

fn rule_to_wire(rule: &SortRule) -> pb::SortRule {
    let resource = SORT_RESOURCES.iter().find(|pair| pair.0 == rule.resource).map(|pair| pair.1);
    pb::SortRule {
        resource: resource.unwrap_or_default().into(),
        available: rule.dimension == Dimension::Available,
        descending: rule.descending,
    }
}

/// A rule is only a preference, so one from a newer cache can be skipped.
fn rule_from_wire(rule: &pb::SortRule) -> Option<SortRule> {
    Some(SortRule {
        resource: SORT_RESOURCES.iter().find(|pair| pair.1 == rule.resource())?.0,
        dimension: if rule.available { Dimension::Available } else { Dimension::Capacity },
        descending: rule.descending,
    })
}
