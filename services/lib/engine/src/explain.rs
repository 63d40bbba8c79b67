//! Says why a unit waits.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use ullage_model::{
    Cluster, Member, Misfit, Name, Template, Unit, Wait, WaitReason, resources::is_reclaimed,
};

use crate::{
    Domain, Refusal, gang,
    trial::{Attempt, Tools, Trial},
};

const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Only so much reserved room is looked at, so that a long backlog does not pay for a large reservation.
const MAX_RESERVED_NODES: usize = 256;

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
pub(crate) fn shortage(trial: &mut Trial, attempt: &Attempt, domain: &Domain, cluster: &Cluster) -> Wait {
    let unit = trial.unit;
    let place = match domain.name.as_str() {
        "" => "the cluster".to_owned(),
        name => format!("the nearest domain, {name},"),
    };
    let reason = |is_reclaimed| if is_reclaimed { WaitReason::ReclaimedShortage } else { WaitReason::NoFit };
    let mut runs = trial.runs.iter().zip(gang::counts(&trial.runs, &attempt.seats));
    let stuck =
        runs.find(|(run, seated)| *seated < run.members.len() && attempt.missing.clone().count(run.role));
    let Some(member) = stuck.map(|(run, seated)| run.members[seated]) else {
        let lacking: Vec<_> = attempt.lacking.iter().map(|(name, _)| name.as_str()).collect();
        let (names, minimum) = (lacking.join(" and "), &unit.min_resources);
        let message = format!("{place} has too little {names} free for the group's minResources ({minimum})");
        return wait(unit, reason(lacking.into_iter().all(is_reclaimed)), message);
    };

    let nodes = domain.nodes.as_deref();
    let (count, needed) = (nodes.map_or(cluster.node_count(), <[_]>::len), unit.needed.members);
    let found = needed - attempt.missing.members;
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
    let (template, needs) = (&member.template, trial.needs(member, cluster));
    let Tools { policy, rankings, .. } = &mut *trial.tools;
    let (ranking, mut by_peers) = (rankings.get(template, policy, cluster), BTreeMap::<Misfit, usize>::new());
    if !needs.is_empty(cluster) {
        let roomy = ranking
            .standings()
            .iter()
            .filter_map(|standing| standing.node())
            .filter(|&id| domain.contains(id));
        roomy
            .filter_map(|id| needs.check(id, cluster).err())
            .for_each(|misfit| *by_peers.entry(misfit).or_default() += 1);
    }
    let has_rules =
        |member: &Member| !member.template.presence.terms.is_empty() || !member.template.spread.is_empty();
    let wake_on_peers = by_peers.keys().any(|misfit| !matches!(misfit, Misfit::PortTaken | Misfit::Numa))
        || unit.members.len() > 1 && unit.members.iter().any(has_rules);
    for (index, (misfit, count)) in ranking.ruled_out(template, nodes).into_iter().chain(by_peers).enumerate()
    {
        let _ = write!(message, "{} {count} {misfit}", if index == 0 { ":" } else { "," });
    }
    if let Some(owner) = kept_for_another(template, domain, cluster) {
        let _ = write!(message, "; room that would fit is reserved for {owner}");
    }
    let wait = wait(unit, reason(ranking.lacks_only_reclaimed(template, nodes)), message);
    Wait { wake_on_peers, wake_on_topology: wait.wake_on_topology || wake_on_peers, ..wait }
}

fn kept_for_another<'a>(template: &Template, domain: &Domain, cluster: &'a Cluster) -> Option<&'a Name> {
    let reserved = cluster.reservations().flat_map(|reservation| cluster.reserved_for(&reservation.unit));
    let would_fit = |id| {
        domain.contains(id)
            && cluster.fit(template, id, |_| true).is_ok()
            && cluster.fit(template, id, |_| false).is_err()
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
