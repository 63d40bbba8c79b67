//! Keeps schedulers that decide at the same time from choosing the same nodes.
//!
//! Each scheduler tries its own share of the nodes, or of the topology domains, before the rest. That decides only among places
//! that the unit has no stated preference between.

use foldhash::HashSet;
use ullage_model::{Cluster, Member, Share, Unit};

use crate::Domain;

/// The parts of `domains` that are in `share`, which are tried first.
pub(crate) fn own_domains(share: Share, domains: &[Domain], unit: &Unit, cluster: &Cluster) -> Vec<Domain> {
    if !is_indifferent(unit) {
        return Vec::new();
    }
    if let [only] = domains {
        if !only.subdomains().is_empty() || unit.affinity.has_topology() {
            return Vec::new();
        }
        return vec![only.filtered(cluster, |node| share.has(&node.name))];
    }
    // A domain that overlaps an earlier one is of a coarser level, which the unit likes less.
    let mut seen = HashSet::default();
    let level =
        Vec::from_iter(domains.iter().take_while(|it| it.ids(cluster).iter().all(|&id| seen.insert(id))));
    // On its own nodes a scheduler races with no other, and in its own domains only with their lone pods.
    let parts = level
        .iter()
        .filter(|it| it.subdomains().is_empty())
        .map(|it| it.filtered(cluster, |node| share.has(&node.name)));
    let whole = level.iter().filter(|it| share.has(&it.name)).map(|&it| it.clone());
    parts.filter(|part| !part.is_empty()).chain(whole).collect()
}

/// Whether the unit has no stated preference between places.
pub(crate) fn is_indifferent(unit: &Unit) -> bool {
    !unit.members.iter().any(has_preferences) && unit.affinity.sort_rules.is_empty()
}

fn has_preferences(member: &Member) -> bool {
    let mut terms = member.spec().affinity_terms().iter();
    !member.spec().preferred_nodes.is_empty() || terms.any(|term| !term.is_required())
}
