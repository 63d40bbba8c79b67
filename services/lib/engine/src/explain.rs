//! Says why a unit waits.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use ullage_model::{
    Cluster, FilterFailure, Member, Name, Resources, SchedulingSpec, Unit, Wait, WaitReason,
    resources::is_reclaimed,
};

use crate::{
    Domain, Refusal,
    cycle::{Attempt, Cycle},
    gang,
};

const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Only this many reserved nodes are examined, so that a long backlog does not pay for a large reservation.
const MAX_RESERVED_NODES: usize = 256;

/// How near a unit came to fitting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shortage {
    /// The nearest domain. Empty for the whole cluster.
    pub domain: Name,
    /// How many nodes the domain has.
    pub nodes: usize,
    /// How many of the needed members fit in the domain.
    pub holds: usize,
    /// What the other members request, of the resources that the nodes are short of. If all members fit, what the
    /// domain lacks of the group's minimum resources.
    pub lacking: Resources,
    /// How many of the domain's nodes each filter rules out for the next member. A node may count under several.
    pub ruled_out: Vec<(FilterFailure, usize)>,
    /// The key of a unit whose reserved resources would fit that member.
    pub reserved_for: Option<Name>,
}

pub(crate) fn refusal(unit: &Unit, plugin: &str, refusal: Refusal) -> Wait {
    match refusal {
        Refusal::NoFit(why) => wait(unit, WaitReason::NoFit, why),
        Refusal::Refused(why) => wait(unit, WaitReason::Refused, format!("{plugin}: {why}")),
        Refusal::Failed(why) => Wait {
            retry_after: Some(RETRY_AFTER_FAILURE),
            ..wait(unit, WaitReason::Refused, format!("the unit plugin {plugin} failed: {why}"))
        },
    }
}

/// What stopped `attempt`, whose members are assumed.
pub(crate) fn shortage(
    cycle: &mut Cycle,
    attempt: &Attempt,
    domain: &Domain,
    cluster: &Cluster,
) -> (Wait, Shortage) {
    let unit = cycle.unit;
    let mut shortage = Shortage {
        domain: domain.name.clone(),
        nodes: domain.node_count(cluster),
        holds: unit.needed.members - attempt.missing.members,
        ..Shortage::default()
    };
    let Some(member) = unassigned_members(cycle, attempt).next() else {
        let lacking: Vec<_> = attempt.lacking.iter().map(|(name, _)| name.as_str()).collect();
        let message = format!(
            "{} has too little {} free for the group's minResources ({})",
            subject(&domain.name),
            lacking.join(" and "),
            unit.min_resources
        );
        shortage.lacking = attempt.lacking.clone();
        return (wait(unit, no_fit(lacking.into_iter().all(is_reclaimed)), message), shortage);
    };

    let spec = member.spec();
    let filters = cycle.pre_filter(member, cluster);
    let ranking = cycle.rankings.get(spec, cycle.policy, cluster);
    let mut by_constraints = BTreeMap::<FilterFailure, usize>::new();
    if !filters.is_empty(cluster) {
        for id in ranking.node_scores().iter().filter_map(|score| score.node()) {
            if domain.contains(id)
                && let Err(failure) = filters.check(id, cluster)
            {
                *by_constraints.entry(failure).or_default() += 1;
            }
        }
    }
    let wake_on_peers = by_constraints.keys().any(|failure| failure.remedy().needs_peer_events())
        || unit.members.len() > 1 && unit.members.iter().any(Member::has_peer_rules);
    let reason = no_fit(ranking.lacks_only_reclaimed(spec, domain.nodes.as_deref()));
    shortage.ruled_out = ranking.ruled_out(spec, domain.nodes.as_deref());
    shortage.ruled_out.extend(by_constraints);
    shortage.reserved_for = blocking_reservation(spec, domain, cluster).cloned();
    let is_short = |name: &str| {
        shortage
            .ruled_out
            .iter()
            .any(|(it, _)| matches!(it, FilterFailure::Insufficient(short) if short == name))
    };
    let requests = Resources::total(unassigned_members(cycle, attempt).map(|member| &member.spec().requests));
    shortage.lacking = requests.filter(|name, _| is_short(name));

    let mut wait = wait(unit, reason, message(unit, &shortage));
    wait.wake_on_peers = wake_on_peers;
    wait.wake_on_topology |= wake_on_peers;
    (wait, shortage)
}

/// The message for a unit one of whose members fits no node.
fn message(unit: &Unit, Shortage { domain, nodes, holds, ruled_out, reserved_for, .. }: &Shortage) -> String {
    let mut message = if unit.members.len() > 1 {
        format!(
            "{} fits {holds} of the {} pods needed; the next pod fits 0/{nodes} nodes{}",
            subject(domain),
            unit.needed.members,
            if domain.is_empty() { "" } else { " there" }
        )
    } else if domain.is_empty() {
        format!("0/{nodes} nodes fit")
    } else {
        format!("0/{nodes} nodes fit in {domain}, the nearest of the domains that it may use")
    };
    for (index, (failure, count)) in ruled_out.iter().enumerate() {
        let _ = write!(message, "{} {count} {failure}", if index == 0 { ":" } else { "," });
    }
    if let Some(owner) = reserved_for {
        let _ = write!(message, "; capacity that would fit the pod is reserved for {owner}");
    }
    message
}

/// A domain as the subject of a sentence.
fn subject(domain: &str) -> String {
    if domain.is_empty() { "the cluster".into() } else { format!("the nearest domain, {domain},") }
}

fn no_fit(lacks_only_reclaimed: bool) -> WaitReason {
    if lacks_only_reclaimed { WaitReason::ReclaimedShortage } else { WaitReason::NoFit }
}

/// The next members that would complete the quorum.
fn unassigned_members<'a>(cycle: &Cycle<'a>, attempt: &Attempt) -> impl Iterator<Item = &'a Member> {
    let mut missing = attempt.missing.clone();
    let classes = cycle.classes.iter().zip(gang::counts(&cycle.classes, &attempt.assignments));
    let unassigned = classes.flat_map(|(class, assigned)| &class.members[assigned..]).copied();
    unassigned.filter(move |member| missing.consume(&member.role))
}

/// The key of a unit that has a reservation on a node which would otherwise fit `spec`.
fn blocking_reservation<'a>(
    spec: &SchedulingSpec,
    domain: &Domain,
    cluster: &'a Cluster,
) -> Option<&'a Name> {
    let reserved = cluster.reservations().flat_map(|reservation| cluster.reserved_for(&reservation.unit));
    let would_fit = |id| {
        domain.contains(id)
            && spec
                .requests
                .iter()
                .all(|(name, amount)| cluster.free_without_reservations(id, name).max(0) >= amount.into())
            && cluster.check_static_filters(spec, id).is_ok()
            && cluster.fit(spec, id, |_| false).is_err()
    };
    let blocking =
        reserved.take(MAX_RESERVED_NODES).find(|it| cluster.id(&it.node).is_some_and(would_fit))?;
    Some(&blocking.reservation()?.unit)
}

fn wait(unit: &Unit, reason: WaitReason, message: String) -> Wait {
    Wait {
        reason,
        message,
        wake_on_room: true,
        wake_on_topology: unit.affinity.has_topology(),
        ..Wait::default()
    }
}
