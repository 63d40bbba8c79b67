//! Decides a gang whose members are in subgroups.
//!
//! The [selection](selection) says which members may be placed next, so that no subgroup is left incomplete. The
//! [arranger](arranger) finds nodes for those, and treats each subgroup in each domain as a plain gang. The
//! [placer](placer) drives the two. All three serve for free capacity, for preemption and for a starving gang.
//!
//! A gang without subgroups takes the plain paths, unless its members' [affinity](affinity) implies some.

mod affinity;
mod arranger;
mod members;
mod placer;
mod selection;
mod shortage;

use ullage_model::{Cluster, Name, NodeResources, Subgroup, SubgroupTree, Transaction, Wait};

use self::{
    affinity::ImpliedTree,
    arranger::{Arrangement, Arranger, Mode},
    members::Members,
    placer::Placer,
};
use crate::{
    Domain, Shortage,
    cycle::{Attempt, Cycle},
    explain,
    preempt::{self, RecentCosts},
    starving,
};

/// One unit's subgroups. Each method takes the plain path if there are none.
#[derive(Default)]
pub(crate) struct Subgroups<'a> {
    declared: Option<SubgroupTree>,
    implied: Option<ImpliedTree>,
    /// Empty if there is no tree.
    members: Members<'a>,
}

impl<'a> Subgroups<'a> {
    /// None of the unit's members may be in `cluster` yet.
    pub(crate) fn new(cycle: &Cycle<'a>, cluster: &Cluster) -> Self {
        let declared = cycle.unit.subgroups();
        let implied = affinity::implied_tree(cycle.unit, declared.as_ref(), cluster);
        if declared.is_none() && implied.is_none() {
            return Self::default();
        }
        Self { declared, implied, members: Members::new(cycle, cluster) }
    }

    /// Whether any subgroup that the unit states has a topology.
    pub(crate) fn has_topology(&self) -> bool {
        self.declared.iter().flat_map(SubgroupTree::subgroups).any(Subgroup::has_topology)
    }

    /// Assumes as many members as fit in `domain`. The transaction must not have changed anything yet.
    pub(crate) fn attempt(
        &self,
        cycle: &mut Cycle<'a>,
        costs: &mut RecentCosts,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Attempt {
        let mut by_tree = |tree, cycle: &mut Cycle<'a>, cluster: &mut Transaction| {
            let mut placer =
                Placer::new(Arranger::new(cycle, costs, &self.members, tree, Mode::Free), domain);
            if placer.add_lightest_minimum(cluster) || placer.add_any_minimum(cluster) {
                placer.add_surplus(cluster);
            }
            placer.to_attempt(cluster)
        };
        let first = match &self.declared {
            Some(tree) => by_tree(tree, cycle, cluster),
            None => cycle.attempt(domain, cluster),
        };
        let Some(implied) = &self.implied else { return first };
        if first.assignments.len() == cycle.unit.members.len() {
            return first;
        }
        cluster.undo();
        let second = by_tree(&implied.tree, cycle, cluster);
        if second.is_viable() && (!first.is_viable() || second.assignments.len() > first.assignments.len()) {
            return second;
        }
        cluster.undo();
        cycle.assume_all(&first.assignments, cluster);
        first
    }

    /// What stopped `attempt`, whose members are assumed.
    pub(crate) fn shortage(
        &self,
        cycle: &mut Cycle<'a>,
        costs: &mut RecentCosts,
        attempt: &Attempt,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> (Wait, Shortage) {
        match &self.declared {
            Some(tree) if !attempt.missing.is_met() => {
                let arranger = Arranger::new(cycle, costs, &self.members, tree, Mode::Free);
                shortage::explain(arranger, attempt, domain, cluster)
            }
            _ => explain::shortage(cycle, attempt, domain, cluster),
        }
    }

    /// The cheapest plan that is found in any of `domains`, and the UIDs of its victims. `cluster` is left as it was.
    pub(crate) fn preempt(
        &self,
        cycle: &mut Cycle<'a>,
        costs: &mut RecentCosts,
        domains: &[Domain],
        cluster: &mut Transaction,
    ) -> Option<(Attempt, Vec<Name>)> {
        let first = match &self.declared {
            Some(tree) => self.preempt_by(tree, cycle, costs, domains, cluster),
            None => preempt::plan(cycle, costs, domains, cluster).map(|plan| (plan.attempt, plan.victims)),
        };
        first.or_else(|| self.preempt_by(&self.implied.as_ref()?.tree, cycle, costs, domains, cluster))
    }

    fn preempt_by(
        &self,
        tree: &SubgroupTree,
        cycle: &mut Cycle<'a>,
        costs: &mut RecentCosts,
        domains: &[Domain],
        cluster: &mut Transaction,
    ) -> Option<(Attempt, Vec<Name>)> {
        let mut best: Option<(Arrangement, &Domain)> = None;
        for domain in domains {
            if !cycle.effort.may_continue() {
                break;
            }
            let mut dry_run = cluster.nested();
            let mut placer =
                Placer::new(Arranger::new(cycle, costs, &self.members, tree, Mode::Preempt), domain);
            if placer.add_minimum(&mut dry_run)
                && best.as_ref().is_none_or(|(best, _)| placer.placed().cost < best.cost)
                && placer.checked_attempt(&mut dry_run).is_some()
            {
                best = Some((placer.placed().clone(), domain));
            }
        }
        let (minimum, domain) = best?;
        let mut dry_run = cluster.nested();
        let mut placer = Placer::new(Arranger::new(cycle, costs, &self.members, tree, Mode::Preempt), domain);
        placer.start_from(minimum.clone(), &mut dry_run);
        // Otherwise the subgroups past the minimum would preempt one after another, each waiting for its own victims.
        placer.add_surplus_at_same_priority(&mut dry_run);
        let attempt = placer.checked_attempt(&mut dry_run).or_else(|| {
            placer.start_from(minimum, &mut dry_run);
            placer.checked_attempt(&mut dry_run)
        })?;
        Some((attempt, placer.placed().victims.clone()))
    }

    /// The resources to reserve for a starving gang. Empty if no domain could ever fit it.
    pub(crate) fn reserve(
        &self,
        cycle: &mut Cycle<'a>,
        costs: &mut RecentCosts,
        domains: &[Domain],
        cluster: &mut Transaction,
    ) -> Vec<NodeResources> {
        let mut by_tree = |tree, cycle: &mut Cycle<'a>, cluster: &mut Transaction| {
            starving::reserve_by(cycle, domains, cluster, |cycle, domain, services_stay, cluster| {
                let arranger =
                    Arranger::new(cycle, costs, &self.members, tree, Mode::Reserve { services_stay });
                let mut placer = Placer::new(arranger, domain);
                placer
                    .add_minimum(&mut cluster.nested())
                    .then(|| self.members.assignments(&placer.placed().nodes))
            })
        };
        if let Some(implied) = &self.implied {
            let reserve = by_tree(&implied.tree, cycle, cluster);
            if implied.is_exact || !reserve.is_empty() {
                return reserve;
            }
        }
        match &self.declared {
            Some(tree) => by_tree(tree, cycle, cluster),
            None => starving::reserve(cycle, domains, cluster),
        }
    }
}
