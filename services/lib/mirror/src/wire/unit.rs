//! Units.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashMapExt};
use prost::Message;
use ullage_model::{
    Affinity, Claim, ClaimRequest, Dimension, Labels, Member, Preemption, Quorum, ReservationAccess,
    SchedulingSpec, Shared, SortResource, SortRule, Unit,
};
use ullage_proto::cache as pb;

use super::{Malformed, Wire};

/// The most that a unit may take: what is left of a message that has 1 MiB of others, less its assignment's fields.
pub const MAX_UNIT_BYTES: usize = ullage_mesh::MAX_MESSAGE_BYTES - (1 << 20) - (64 << 10);

const SORT_RESOURCES: [(SortResource, pb::SortResource); 3] = [
    (SortResource::Cpu, pb::SortResource::Cpu),
    (SortResource::Memory, pb::SortResource::Memory),
    (SortResource::Gpu, pb::SortResource::Gpu),
];

impl Wire for Unit {
    type Message = pb::Unit;

    fn to_wire(&self) -> pb::Unit {
        let mut specs = Vec::new();
        let mut indices = HashMap::new();
        let mut shared_requests = Vec::new();
        let mut request_indices = HashMap::new();
        let mut claim = |claim: &Claim| {
            // By address, as comparing would read a list of nodes for each claim.
            let index = claim.request().map(|request| {
                *request_indices.entry(Arc::as_ptr(request)).or_insert_with(|| {
                    shared_requests.push(request.to_wire());
                    shared_requests.len() as u32 - 1
                })
            });
            pb::Claim { shared_wanted: index, ..Claim { wanted: None, ..claim.clone() }.to_wire() }
        };
        let member = |member: &Member| {
            let spec_index = *indices.entry(member.spec().clone()).or_insert_with(|| {
                specs.push(member.spec().to_wire());
                specs.len() as u32 - 1
            });
            let own = member.labels.iter().filter(|(key, _)| !self.labels.contains_key(key));
            pb::Member {
                uid: member.uid.to_wire(),
                template: spec_index,
                role: member.role.to_wire(),
                daemon: member.is_daemon,
                labels: own.map(|(key, value)| (key.to_wire(), value.to_wire())).collect(),
                claims: member.claims.iter().map(&mut claim).collect(),
            }
        };
        let (needed, needed_by_role) = counts_to_wire(&self.needed);
        let preemption = match self.preemption {
            Preemption::Never => pb::Preemption::Unspecified,
            Preemption::Allowed => pb::Preemption::Allowed,
            Preemption::OfStaying => pb::Preemption::OfStaying,
        };
        let precedence = match self.precedence {
            ReservationAccess::Ordinary => pb::Precedence::Unspecified,
            ReservationAccess::Running => pb::Precedence::Running,
            ReservationAccess::PartBound => pb::Precedence::PartBound,
        };
        let mut unit = pb::Unit {
            key: self.key.to_wire(),
            namespace: self.namespace.to_wire(),
            name: self.name.to_wire(),
            labels: self.labels.to_wire(),
            priority: self.priority,
            precedence: precedence.into(),
            members: self.members.iter().map(member).collect(),
            templates: specs,
            needed,
            needed_by_role,
            preemption: preemption.into(),
            spared: self.spared.to_wire(),
            min_resources: self.min_resources.to_wire(),
            required_topology: self.affinity.required_topology.to_wire(),
            preferred_topology: self.affinity.preferred_topology.to_wire(),
            node_selector: self.affinity.node_selector.as_ref().map(Wire::to_wire),
            sort_rules: self.affinity.sort_rules.iter().map(rule_to_wire).collect(),
            anchors: self.anchors.to_wire(),
            starving: self.is_starving,
            shared_wanted: shared_requests,
        };
        inline_claim_requests(&mut unit);
        unit
    }

    fn from_wire(unit: pb::Unit) -> Result<Self, Malformed> {
        let precedence = match unit.precedence() {
            pb::Precedence::Unspecified => ReservationAccess::Ordinary,
            pb::Precedence::Running => ReservationAccess::Running,
            pb::Precedence::PartBound => ReservationAccess::PartBound,
        };
        let preemption = match unit.preemption() {
            pb::Preemption::Unspecified => Preemption::Never,
            pb::Preemption::Allowed => Preemption::Allowed,
            pb::Preemption::OfStaying => Preemption::OfStaying,
        };
        let shared = Arc::<Labels>::from_wire(unit.labels)?.shared();
        let specs = Vec::<Arc<SchedulingSpec>>::from_wire(unit.templates)?;
        let specs = Vec::from_iter(specs.into_iter().map(Shared::shared));
        let shared_requests = Vec::<Arc<ClaimRequest>>::from_wire(unit.shared_wanted)?;
        let claim = |claim: pb::Claim| {
            let shared = claim.shared_wanted.map(|index| shared_requests.get(index as usize).cloned());
            let mut claim = Claim::from_wire(claim)?;
            claim.wanted = match shared {
                Some(shared) => Some(shared.ok_or(Malformed("a claim's shared_wanted is out of range"))?),
                None => claim.wanted.map(Shared::shared),
            };
            Ok(claim)
        };
        let member = |member: pb::Member| {
            let spec = specs
                .get(member.template as usize)
                .ok_or(Malformed("a member's template index is out of range"))?;
            let mut labels = shared.clone();
            if !member.labels.is_empty() {
                let own = member.labels.into_iter().map(|(key, value)| (key.into(), value.into()));
                Arc::make_mut(&mut labels).extend(own);
            }
            let claims = member.claims.into_iter().map(claim).collect::<Result<_, _>>()?;
            Ok(Member {
                uid: member.uid.into(),
                template: spec.clone(),
                labels,
                claims,
                role: member.role.into(),
                is_daemon: member.daemon,
            })
        };
        let roles = unit.needed_by_role.into_iter().map(|(role, count)| (role.into(), count as usize));
        Ok(Self {
            key: unit.key.into(),
            namespace: unit.namespace.into(),
            name: unit.name.into(),
            labels: shared.clone(),
            preemption,
            spared: Wire::from_wire(unit.spared)?,
            priority: unit.priority,
            precedence,
            members: unit.members.into_iter().map(member).collect::<Result<_, _>>()?,
            needed: Quorum::new(unit.needed as usize, roles),
            min_resources: Wire::from_wire(unit.min_resources)?,
            affinity: Affinity {
                required_topology: Wire::from_wire(unit.required_topology)?,
                preferred_topology: Wire::from_wire(unit.preferred_topology)?,
                node_selector: Wire::from_wire(unit.node_selector)?,
                sort_rules: unit.sort_rules.iter().filter_map(rule_from_wire).collect(),
            },
            anchors: Wire::from_wire(unit.anchors)?,
            is_starving: unit.starving,
        })
    }
}

/// Gives each claim its own copy of its request if the unit then still fits, as every scheduler reads that form.
fn inline_claim_requests(unit: &mut pb::Unit) {
    if unit.shared_wanted.is_empty() {
        return;
    }
    let sizes = Vec::from_iter(unit.shared_wanted.iter().map(Message::encoded_len));
    let indices =
        unit.members.iter().flat_map(|member| &member.claims).filter_map(|claim| claim.shared_wanted);
    // Each copy may lengthen the three lengths that frame it.
    let added: usize = indices.map(|index| sizes[index as usize] + 8).sum();
    if unit.encoded_len() + added <= MAX_UNIT_BYTES + sizes.iter().sum::<usize>() {
        let shared = std::mem::take(&mut unit.shared_wanted);
        for claim in unit.members.iter_mut().flat_map(|member| &mut member.claims) {
            claim.wanted = claim.shared_wanted.take().map(|index| shared[index as usize].clone());
        }
    }
}

/// The total, and the minimum of each role.
pub(super) fn counts_to_wire(quorum: &Quorum) -> (u32, BTreeMap<String, u32>) {
    let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
    (count(quorum.members), quorum.roles.iter().map(|(role, &n)| (role.to_wire(), count(n))).collect())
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
