//! Chooses the domain to report for a unit that fits none, without trying it in each.

use ullage_model::{Cluster, NodeId};

use crate::{Domain, cycle::Cycle};

/// Only this many of the hardest pod classes are counted.
const MAX_CLASSES: usize = 4;

/// The domain whose nodes fit the most members, by their static filters and resources. On a tie the later domain is the
/// wider one, which is the one to report.
pub(crate) fn nearest<'d>(
    cycle: &mut Cycle,
    domains: impl Iterator<Item = &'d Domain>,
    cluster: &Cluster,
) -> Option<&'d Domain> {
    let mut domains = Vec::from_iter(domains.map(|domain| (domain, 0)));
    if domains.len() <= 1 {
        return domains.pop().map(|(domain, _)| domain);
    }
    for class in cycle.classes.iter().take(MAX_CLASSES) {
        let ranking = cycle.rankings.get(class.spec, cycle.policy, cluster);
        let requests = class.spec.requests.iter().filter(|&(_, amount)| amount > 0);
        let requests = Vec::from_iter(requests.map(|(name, amount)| (cluster.column(name), amount)));
        let slots = |id: NodeId| {
            let slots = requests.iter().map(|(column, amount)| (column.free(id) / amount) as usize);
            slots.fold(class.members.len(), usize::min)
        };
        for (domain, fitting) in &mut domains {
            let ids = domain.ids(cluster);
            let slots = ids.iter().filter_map(|&id| ranking.node_score(id).node()).map(slots);
            *fitting += slots.sum::<usize>().min(class.members.len());
        }
    }
    let ranked =
        domains.into_iter().map(|(domain, fitting)| (domain, (fitting, is_usable(cycle, domain, cluster))));
    let best = ranked.max_by(|(a, a_rank), (b, b_rank)| a_rank.cmp(b_rank).then(b.load.total_cmp(&a.load)));
    best.map(|(domain, _)| domain)
}

/// Whether some node of the domain passes the static filters of the hardest member, so that freeing it could help.
pub(crate) fn is_usable(cycle: &Cycle, domain: &Domain, cluster: &Cluster) -> bool {
    let (Some(nodes), Some(class)) = (&domain.nodes, cycle.classes.first()) else { return true };
    nodes.iter().any(|&id| cycle.policy.check_static_filters(class.spec, id, cluster).is_ok())
}
