//! Says why a unit waits.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use ullage_model::{
    Cluster, FilterFailure, Member, Name, Resources, SchedulingSpec, Unit, Wait, WaitReason,
    resources::is_reclaimed,
};

use crate::{
    Domain, Refusal,
    cycle::{Attempt, Cycle, EngineState},
    gang,
};

const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Only so much reserved room is looked at, so that a long backlog does not pay for a large reservation.
const MAX_RESERVED_NODES: usize = 256;

/// How near a unit came to fitting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shortage {
    /// The nearest domain. Empty for the whole cluster.
    pub domain: Name,
    /// How many nodes that has.
    pub nodes: usize,
    /// How many of the needed members it holds.
    pub holds: usize,
    /// What the others ask for, of the resources that its nodes are short of. If it holds them all, what it lacks
    /// of the group's minimum resources.
    pub lacking: Resources,
    /// How many of its nodes each rule rules out for the next member. A node may count under several.
    pub ruled_out: Vec<(FilterFailure, usize)>,
    /// The key of a unit whose reserved room would fit that member.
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

/// What stopped `attempt`, whose seats are held.
pub(crate) fn shortage(cycle: &mut Cycle, attempt: &Attempt, domain: &Domain, cluster: &Cluster) -> Wait {
    let unit = cycle.unit;
    let place = match domain.name.as_str() {
        "" => "the cluster".to_owned(),
        name => format!("the nearest domain, {name},"),
    };
    let reason = |is_reclaimed| if is_reclaimed { WaitReason::ReclaimedShortage } else { WaitReason::NoFit };
    let nodes = domain.nodes.as_deref();
    let (count, needed) = (nodes.map_or(cluster.node_count(), <[_]>::len), unit.needed.members);
    let found = needed - attempt.missing.members;
    let outline = Shortage { domain: domain.name.clone(), nodes: count, holds: found, ..Shortage::default() };
    let mut classes = cycle.classes.iter().zip(gang::counts(&cycle.classes, &attempt.assignments));
    let stuck = classes.find(|(class, assigned)| {
        *assigned < class.members.len() && attempt.missing.clone().count(class.role)
    });
    let Some(member) = stuck.map(|(class, assigned)| class.members[assigned]) else {
        let lacking: Vec<_> = attempt.lacking.iter().map(|(name, _)| name.as_str()).collect();
        let (names, minimum) = (lacking.join(" and "), &unit.min_resources);
        let message = format!("{place} has too little {names} free for the group's minResources ({minimum})");
        cycle.shortage = Some(Shortage { lacking: attempt.lacking.clone(), ..outline });
        return wait(unit, reason(lacking.into_iter().all(is_reclaimed)), message);
    };

    let mut message = match (domain.name.as_str(), unit.members.len()) {
        ("", 1) => format!("0/{count} nodes fit"),
        (name, 1) => format!("0/{count} nodes fit in {name}, the nearest of the domains that it may use"),
        ("", _) => {
            format!("{place} has room for {found} of the {needed} pods needed; 0/{count} nodes fit the next")
        }
        _ => format!(
            "{place} has room for {found} of the {needed} pods needed; 0/{count} of its nodes fit the next"
        ),
    };
    let (spec, filters) = (member.spec(), cycle.pre_filter(member, cluster));
    let EngineState { policy, rankings, .. } = &mut *cycle.state;
    let (ranking, mut by_peers) =
        (rankings.get(spec, policy, cluster), BTreeMap::<FilterFailure, usize>::new());
    if !filters.is_empty(cluster) {
        let roomy = ranking
            .node_scores()
            .iter()
            .filter_map(|node_score| node_score.node())
            .filter(|&id| domain.contains(id));
        roomy
            .filter_map(|id| filters.check(id, cluster).err())
            .for_each(|failure| *by_peers.entry(failure).or_default() += 1);
    }

    let wake_on_peers = by_peers.keys().any(|failure| failure.remedy().needs_peer_events())
        || unit.members.len() > 1 && unit.members.iter().any(Member::has_peer_rules);
    let mut ruled_out = ranking.ruled_out(spec, nodes);
    ruled_out.extend(by_peers);
    for (index, (failure, count)) in ruled_out.iter().enumerate() {
        let _ = write!(message, "{} {count} {failure}", if index == 0 { ":" } else { "," });
    }
    let reserved_for = kept_for_another(spec, domain, cluster).cloned();
    if let Some(owner) = &reserved_for {
        let _ = write!(message, "; room that would fit is reserved for {owner}");
    }
    let wait = wait(unit, reason(ranking.lacks_only_reclaimed(spec, nodes)), message);
    let is_short = |name: &str| {
        ruled_out.iter().any(|(it, _)| matches!(it, FilterFailure::Insufficient(short) if short == name))
    };
    let lacking = unassigned_requests(cycle, attempt).filter(|name, _| is_short(name));
    cycle.shortage = Some(Shortage { lacking, ruled_out, reserved_for, ..outline });
    Wait { wake_on_peers, wake_on_topology: wait.wake_on_topology || wake_on_peers, ..wait }
}

/// What the members that the quorum still lacks ask for together.
fn unassigned_requests(cycle: &Cycle, attempt: &Attempt) -> Resources {
    let mut missing = attempt.missing.clone();
    let classes = cycle.classes.iter().zip(gang::counts(&cycle.classes, &attempt.assignments));
    let unassigned = classes.flat_map(|(class, assigned)| &class.members[assigned..]);
    Resources::total(unassigned.filter(|it| missing.count(&it.role)).map(|it| &it.spec().requests))
}

fn kept_for_another<'a>(spec: &SchedulingSpec, domain: &Domain, cluster: &'a Cluster) -> Option<&'a Name> {
    let reserved = cluster.reservations().flat_map(|reservation| cluster.reserved_for(&reservation.unit));
    let would_fit = |id| {
        domain.contains(id)
            && cluster.fit(spec, id, |_| true).is_ok()
            && cluster.fit(spec, id, |_| false).is_err()
    };
    let kept =
        reserved.take(MAX_RESERVED_NODES).find(|kept| cluster.id(&kept.node).is_some_and(would_fit))?;
    Some(&kept.reservation()?.unit)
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
