//! What a gang asks for, put together from its PodGroup and from its pods' annotations.

use std::collections::BTreeMap;

use ullage_k8s::{
    Condition, GangSpec, NetworkTopology, Pod, annotations,
    group::{PodGroup, TopologyConstraint},
};
use ullage_model::{Affinity, Name, Quorum};

use crate::{
    key::UnitKey,
    reason::{Reason, invalid_spec},
    store::PodStore,
};

/// Each pod that says something about its gang, with what it says.
fn with_terms<'a>(pods: impl Iterator<Item = &'a Pod>) -> impl Iterator<Item = (&'a Pod, &'a GangSpec)> {
    pods.filter_map(|pod| Some((pod, pod.gang_terms.as_deref()?)))
}

/// The first of `defining` says which kind of group it is. Of `all`, the last pod of each role gives its minimum.
pub(super) fn group_and_quorum<'a>(
    key: &UnitKey,
    defining: impl Iterator<Item = &'a Pod>,
    all: impl Iterator<Item = &'a Pod>,
    store: &'a PodStore,
) -> (Option<&'a PodGroup>, Quorum) {
    let Some((_, first)) = with_terms(defining).next() else { return (None, 1.into()) };
    if !first.peers.is_empty() {
        let mut roles: BTreeMap<_, _> = first.peers.iter().map(|peer| (peer.clone(), 1)).collect();
        for (_, terms) in with_terms(all) {
            if let Some(count) = roles.get_mut(&terms.role) {
                *count = terms.min_member as usize;
            }
        }
        return (None, Quorum::new(1, roles));
    }
    let group = first.kinds().find_map(|kind| store.group(&(kind, key.clone()))).map(|group| &**group);
    let members = first.min_member.max(group.map_or(0, |group| group.terms.min_member)).max(1);
    let roles = group.iter().flat_map(|group| &group.terms.min_roles);
    (group, Quorum::new(members as usize, roles.map(|(role, &count)| (role.clone(), count as usize))))
}

/// Fails if the pending pods disagree about their gang, or their PodGroup is missing or invalid.
pub(crate) fn validate(pending: &[&Pod], group: Option<&PodGroup>) -> Result<(), Condition> {
    let (mut first, mut minimums) = (None, BTreeMap::new());
    for (pod, terms) in with_terms(pending.iter().copied()) {
        let (other, theirs) = *first.get_or_insert((pod, terms));
        if (theirs.kind(), &theirs.peers) != (terms.kind(), &terms.peers) {
            return Err(differ(other, pod, "the kind of group that they name"));
        }
        let role = (!terms.peers.is_empty()).then_some(&terms.role);
        let (other, minimum) = *minimums.entry(role).or_insert((pod, terms.min_member));
        if minimum != terms.min_member {
            return Err(differ(other, pod, "their minimum"));
        }
    }
    match (group, first.and_then(|(pod, terms)| Some((terms.kinds().last()?, pod.group.as_ref()?)))) {
        (Some(group @ PodGroup { obstacle: Some(error), .. }), _) => {
            Err(invalid_spec(&group.to_string(), error))
        }
        (None, Some((kind, name))) => {
            Err(Reason::MissingGroup.with(format!("{}/{name} does not exist yet", kind.crd_name())))
        }
        _ => Ok(()),
    }
}

/// A pod without a topology annotation follows those that have it, as Spark's executors follow their driver.
pub(super) fn affinity(
    group: Option<&PodGroup>,
    pending: &[&Pod],
    on_nodes: [&[&Pod]; 2],
) -> Result<Affinity, Condition> {
    let keys = |annotation, of: fn(&GangSpec) -> &Vec<Name>| {
        let has_keys = |(_, terms): &(&Pod, &GangSpec)| !of(terms).is_empty();
        let mut pending = with_terms(pending.iter().copied()).filter(has_keys);
        let placed = || with_terms(on_nodes.into_iter().flatten().copied()).find(has_keys);
        let Some((first, terms)) = pending.next().or_else(placed) else { return Ok(&[][..]) };
        match pending.find(|(_, other)| of(other) != of(terms)) {
            Some((other, _)) => Err(differ(first, other, annotation)),
            None => Ok(&of(terms)[..]),
        }
    };
    let mut affinity = group.map(|group| group.terms.affinity.clone()).unwrap_or_default();
    affinity.add_topology(
        keys(annotations::REQUIRED_TOPOLOGY, |terms| &terms.required_topology)?,
        keys(annotations::PREFERRED_TOPOLOGY, |terms| &terms.preferred_topology)?,
    );
    Ok(affinity)
}

/// Adds the keys for the levels of the Topology that a KAI PodGroup or one of its subgroups names.
pub(super) fn add_kai_topology(
    affinity: &mut Affinity,
    constraint: Option<&TopologyConstraint>,
    group: &PodGroup,
    store: &PodStore,
) -> Result<(), Condition> {
    let Some(constraint) = constraint else { return Ok(()) };
    let name = &constraint.topology;
    let added = match store.kai_topology(name) {
        Some(topology) => topology.constrain(constraint, affinity),
        None => Err("does not exist".into()),
    };
    added.map_err(|why| {
        Reason::InvalidGroup.with(format!("{group}: spec.topologyConstraint: the Topology {name} {why}"))
    })
}

/// Adds the keys for the tiers of HyperNodes that `group` or one of its subgroups asks for.
pub(super) fn add_network_topology(
    affinity: &mut Affinity,
    topology: Option<&NetworkTopology>,
    group: &PodGroup,
    store: &PodStore,
) -> Result<(), Condition> {
    let Some(topology) = topology else { return Ok(()) };
    let added = store.hyper_nodes().constrain(topology, affinity);
    added.map_err(|why| {
        Reason::HyperNodesNotReady.with(format!("{group} has a hard networkTopology, and {why}"))
    })
}

fn differ(a: &Pod, b: &Pod, what: &str) -> Condition {
    Reason::InvalidGroup.with(format!("pods {} and {} of one group differ in {what}", a.name, b.name))
}
