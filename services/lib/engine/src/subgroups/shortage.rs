//! Says which subgroup keeps a gang from starting, and why.

use ullage_model::{Member, SubgroupTree, Transaction, Wait};

use super::{arranger::Arranger, members::part_of};
use crate::{Domain, Refusal, Shortage, cycle::Attempt, explain, nearest::nearest};

/// What stopped `attempt`, whose members are assumed.
pub(super) fn explain(
    mut arranger: Arranger,
    attempt: &Attempt,
    domain: &Domain,
    cluster: &mut Transaction,
) -> (Wait, Shortage) {
    let (unit, tree) = (arranger.cycle.unit, arranger.tree);
    let (mut wait, shortage) = of_blocked(&mut arranger, attempt, domain, cluster).unwrap_or_else(|why| {
        let (Refusal::NoFit(why) | Refusal::Refused(why) | Refusal::Failed(why)) = why;
        (explain::refusal(unit, "", Refusal::NoFit(why)), Shortage::default())
    });
    let subject = match attempt.blocked.first().map(|&member| tree.innermost(member)) {
        None => "the group".into(),
        Some(SubgroupTree::ROOT) => "a pod outside the subgroups".into(),
        Some(id) => format!("the subgroup {}", tree.subgroup(id).name),
    };
    let beside = match attempt.assignments.len() {
        0 => String::new(),
        placed => format!(" beside {placed} other pod(s) of the group"),
    };
    wait.message = format!("{subject} does not fit{beside}: {}", wait.message);
    wait.wake_on_peers |= unit.members.iter().any(Member::has_peer_rules);
    wait.wake_on_topology |=
        wait.wake_on_peers || unit.affinity.has_topology() || tree.subgroups().any(|it| it.has_topology());
    let holds = (attempt.assignments.len() + shortage.holds).min(unit.needed.members.saturating_sub(1));
    (wait, Shortage { domain: domain.name.clone(), holds, ..shortage })
}

/// Tries the members that failed last as a plain gang, in the nearest of their subgroup's domains.
fn of_blocked(
    arranger: &mut Arranger,
    attempt: &Attempt,
    domain: &Domain,
    cluster: &mut Transaction,
) -> Result<(Wait, Shortage), Refusal> {
    let not_found = || Refusal::NoFit("no nodes were found for enough complete subgroups".into());
    let tree = arranger.tree;
    let &first = attempt.blocked.first().ok_or_else(not_found)?;
    let placed =
        attempt.assignments.iter().map(|it| (arranger.members.index_of(arranger.cycle.member(it)), it.node));
    arranger.anchor(&Vec::from_iter(placed));
    let part = part_of(arranger.cycle.unit, &attempt.blocked);
    let mut domain = domain.clone();
    let tied = tree.ancestry(tree.innermost(first)).filter(|&id| !tree.subgroup(id).required.is_empty());
    for id in Vec::from_iter(tied).into_iter().rev() {
        let domains = arranger.domains(id, &attempt.blocked, &domain, cluster)?;
        let mut cycle = arranger.cycle.for_part(&part, cluster);
        domain = nearest(&mut cycle, domains.iter(), cluster).ok_or_else(not_found)?.clone();
    }
    let mut cycle = arranger.cycle.for_part(&part, cluster);
    let mut dry_run = cluster.nested();
    let attempt = cycle.attempt(&domain, &mut dry_run);
    if attempt.is_viable() {
        return Err(not_found());
    }
    Ok(explain::shortage(&mut cycle, &attempt, &domain, &dry_run))
}
