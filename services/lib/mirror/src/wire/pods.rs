//! Pods as other pods' constraints and preemption see them.

use ullage_model::{
    AffinityKind, Alignment, Budget, Container, Gang, HostPort, NumaBinding, PodConstraints, PodInfo,
    PodSelector, PodTerm, Quorum, Resources, Spread,
};
use ullage_proto::cache as pb;

use super::{Malformed, Wire, or_default, unit::counts_to_wire, wire};

wire! {
    PodInfo => pb::Profile,
    convert { namespace, name, labels, gang, role }
    copy {
        priority as priority, created as created, is_leaving as leaving, is_head as head,
        is_nominated as nominated
    }
    always { presence }
}
wire! { PodConstraints => pb::Presence, convert { ports, terms, alignment } copy {} always {} }
wire! { HostPort => pb::HostPort, convert { ip, protocol } copy { port as port } always {} }
wire! { PodSelector => pb::PodSelector, convert { labels, namespaces, namespace_selector } copy {} always {} }
wire! {
    Spread => pb::Spread,
    convert { topology_key }
    copy {
        max_skew as max_skew, min_domains as min_domains, is_required as required,
        honours_affinity as honours_affinity, honours_taints as honours_taints
    }
    always { pods }
}
wire! { Container => pb::Container, convert { requests } copy { is_passing as passing } always {} }
wire! { Budget => pb::Budget, convert {} copy { allowed as allowed } always { selector } }

impl Wire for PodTerm {
    type Message = pb::PodTerm;

    fn to_wire(&self) -> pb::PodTerm {
        let (required, weight) = match self.kind() {
            AffinityKind::Together => (true, 1),
            AffinityKind::Apart => (true, -1),
            AffinityKind::Preferred(weight) => (false, weight),
        };
        pb::PodTerm {
            pods: Some(self.pods.to_wire()),
            topology_key: self.topology_key.to_wire(),
            required,
            weight,
        }
    }

    fn from_wire(term: pb::PodTerm) -> Result<Self, Malformed> {
        let kind = match (term.required, term.weight) {
            (false, weight) => AffinityKind::Preferred(weight),
            (true, ..0) => AffinityKind::Apart,
            (true, _) => AffinityKind::Together,
        };
        Ok(Self { pods: or_default(term.pods)?, topology_key: term.topology_key.into(), bond: kind })
    }
}

impl Wire for Alignment {
    type Message = pb::Alignment;

    fn to_wire(&self) -> pb::Alignment {
        pb::Alignment {
            containers: self.containers.to_wire(),
            guaranteed: self.is_guaranteed,
            bound: self.binding != NumaBinding::None,
            exclusive: self.binding == NumaBinding::Exclusive,
            also_bound: self.also_bound.to_wire(),
        }
    }

    fn from_wire(alignment: pb::Alignment) -> Result<Self, Malformed> {
        Ok(Self {
            containers: Wire::from_wire(alignment.containers)?,
            is_guaranteed: alignment.guaranteed,
            binding: match (alignment.exclusive, alignment.bound) {
                (true, _) => NumaBinding::Exclusive,
                (false, true) => NumaBinding::Bound,
                (false, false) => NumaBinding::None,
            },
            also_bound: Wire::from_wire(alignment.also_bound)?,
        })
    }
}

impl Wire for (u32, Resources) {
    type Message = pb::ZoneShare;

    fn to_wire(&self) -> pb::ZoneShare {
        pb::ZoneShare { zone: self.0, resources: self.1.to_wire() }
    }

    fn from_wire(share: pb::ZoneShare) -> Result<Self, Malformed> {
        Ok((share.zone, Wire::from_wire(share.resources)?))
    }
}

impl Wire for Gang {
    type Message = pb::Gang;

    fn to_wire(&self) -> pb::Gang {
        let (needed, needed_by_role) = counts_to_wire(&self.quorum);
        pb::Gang { needed, needed_by_role, priority: self.priority }
    }

    fn from_wire(gang: pb::Gang) -> Result<Self, Malformed> {
        let roles = gang.needed_by_role.into_iter().map(|(role, count)| (role.into(), count as usize));
        Ok(Self { quorum: Quorum::new(gang.needed as usize, roles), priority: gang.priority })
    }
}
