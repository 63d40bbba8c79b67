//! What a unit's ResourceClaims ask for.

use std::sync::Arc;

use ullage_model::{Cluster, Member, Preemption, Unit, derived_labels, devices::PodClaims};

/// Whether the member has ResourceClaims. Extended resources are scored alike on all nodes, whatever serves them.
pub(crate) fn has_claims(member: &Member) -> bool {
    PodClaims::of(&member.labels).is_some_and(|it| !it.claims.is_empty())
}

pub(crate) fn needs_devices(unit: &Unit) -> bool {
    unit.members.iter().any(|member| member.labels.contains_key(derived_labels::CLAIMS))
}

/// The unit with its members passing over their first alternative, then their first two, and so on. None may preempt.
/// A gang whose first members take their preferred alternatives may leave nothing for the rest.
pub(crate) fn more_modest<'a>(unit: &'a Unit, cluster: &Cluster) -> impl Iterator<Item = Unit> + use<'a> {
    let gang = if unit.members.len() > 1 { &unit.members[..] } else { &[] };
    let claims = gang.iter().filter_map(|member| PodClaims::of(&member.labels)).flat_map(|it| it.claims);
    let specs = claims.filter_map(|(id, _)| cluster.devices().spec(id));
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
