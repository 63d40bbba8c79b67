//! Keeps schedulers that decide at the same time from choosing the same nodes.
//!
//! Each tries its own share of the nodes, or of the topology domains, before the rest. That decides only among places
//! that the unit has no stated preference between.

use foldhash::HashSet;
use ullage_model::{Bond, Cluster, Member, Share, Unit};

use crate::Domain;

/// What to try before `domains`.
pub(crate) fn own_domains(share: Share, domains: &[Domain], unit: &Unit, cluster: &Cluster) -> Vec<Domain> {
    if unit.members.iter().any(has_preferences) || !unit.affinity.sort_rules.is_empty() {
        return Vec::new();
    }
    if let [only] = domains {
        let is_divisible = only.circles.is_empty() && !unit.affinity.has_topology();
        return Vec::from_iter(is_divisible.then(|| only.filtered(cluster, |node| share.has(&node.name))));
    }
    let (mut own, mut seen) = (Vec::new(), HashSet::default());
    for domain in domains {
        // One that overlaps an earlier one is of a coarser level, which the unit likes less.
        if !domain.ids(cluster).iter().all(|&id| seen.insert(id)) {
            break;
        }
        if share.has(&domain.name) {
            own.push(domain.clone());
        }
    }
    own
}

fn has_preferences(member: &Member) -> bool {
    let mut terms = member.template.presence.terms.iter();
    !member.template.preferred_nodes.is_empty() || terms.any(|term| matches!(term.bond, Bond::Preferred(_)))
}
