//! What a unit's ResourceClaims ask for.

use std::{collections::BTreeSet, sync::Arc};

use ullage_model::{
    Cluster, Member, Preemption, Unit, derived_labels,
    devices::{ClaimSpec, DeviceRequest, PodClaims},
};

/// Whether the member has ResourceClaims. Extended resources are scored alike on all nodes, whatever serves them.
pub(crate) fn has_claims(member: &Member) -> bool {
    PodClaims::of(&member.labels).is_some_and(|it| !it.claims.is_empty())
}

pub(crate) fn needs_devices(unit: &Unit) -> bool {
    unit.members.iter().any(|member| member.labels.contains_key(derived_labels::CLAIMS))
}

/// Whether only some devices of a class will do for the member.
pub(crate) fn selects_devices(member: &Member, cluster: &Cluster) -> bool {
    specs_of(member, cluster)
        .any(|spec| !spec.constraints.is_empty() || spec.requests.iter().any(|it| !it.selectors.is_empty()))
}

/// Whether a member's requests may say far less than its queue will be charged.
pub(crate) fn has_unknown_charge(unit: &Unit, cluster: &Cluster) -> bool {
    let is_unknown = |all: &[DeviceRequest]| all.iter().any(|it| it.count == 0 || it.class != all[0].class);
    unit.members
        .iter()
        .flat_map(|member| specs_of(member, cluster))
        .any(|spec| spec.alternatives().any(is_unknown))
}

/// The first member that shares a claim with an earlier one, if that claim has no devices yet.
pub(crate) fn sharing_a_new_claim<'a>(unit: &'a Unit, cluster: &Cluster) -> Option<&'a Member> {
    let mut keys = BTreeSet::new();
    unit.members.iter().find(|member| {
        let claims = PodClaims::of(&member.labels).into_iter().flat_map(|it| it.claims);
        claims
            .filter_map(|(_, key)| key)
            .any(|key| cluster.devices().claim(&key).is_none() && !keys.insert(key))
    })
}

fn specs_of<'c>(member: &Member, cluster: &'c Cluster) -> impl Iterator<Item = &'c Arc<ClaimSpec>> + use<'c> {
    let claims = PodClaims::of(&member.labels).into_iter().flat_map(|it| it.claims);
    claims.filter_map(|(id, _)| cluster.devices().spec(id))
}

/// The unit with its members passing over their first alternative, then their first two, and so on. None may preempt.
/// A gang whose first members take their preferred alternatives may leave nothing for the rest.
pub(crate) fn more_modest<'a>(unit: &'a Unit, cluster: &Cluster) -> impl Iterator<Item = Unit> + use<'a> {
    let gang = if unit.members.len() > 1 { &unit.members[..] } else { &[] };
    let specs = gang.iter().flat_map(|member| specs_of(member, cluster));
    let most = specs.flat_map(|spec| spec.alternatives()).map(<[_]>::len).max().unwrap_or(0);
    (1..most).map(|skipped| Unit {
        members: unit.members.iter().map(|member| skipping(skipped, member)).collect(),
        preemption: Preemption::Never,
        is_starving: false,
        ..unit.clone()
    })
}

fn skipping(alternatives: usize, member: &Member) -> Member {
    let mut member = member.clone();
    if let Some(mut needs) = PodClaims::of(&member.labels) {
        needs.skipped_alternatives = alternatives;
        Arc::make_mut(&mut member.labels).extend([needs.to_label()]);
    }
    member
}
