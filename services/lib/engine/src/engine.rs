//! Chooses among a unit's domains.

use ullage_model::{Change, Cluster, Occupant, Place, Placement, Room, Unit, Wait, WaitReason};

use crate::{
    Advice, Domain, Plugins, Refusal, Strategy, explain,
    ranking::Rankings,
    starving,
    trial::{Attempt, Trial},
};

/// Decides where units go.
pub struct Engine {
    rankings: Rankings,
    plugins: Plugins,
}

impl Engine {
    /// An engine that scores by `strategy` and runs `plugins` for each unit.
    pub fn new(strategy: Strategy, plugins: Plugins) -> Self {
        Self { rankings: Rankings::new(strategy), plugins }
    }

    /// Places at least the needed members of `unit`, none of which may be in `cluster` yet. `advice` has one
    /// entry for each [advised plugin](Plugins::push_advised), in order.
    ///
    /// The first domain that holds every member wins, else the one that holds the most. The placed members
    /// stay in `cluster` as holds, so that the next unit sees them. Nothing else there is changed.
    pub fn place(&mut self, unit: &Unit, advice: Vec<Advice>, cluster: &mut Cluster) -> Result<Place, Wait> {
        let mut lifted = lift(cluster.reserved_for(&unit.key).cloned().collect(), cluster);
        let outcome = self.plugins.domains(unit, advice.clone(), cluster).and_then(|domains| {
            let first = self.choose(unit, &domains, cluster);
            if first.is_ok() {
                return first;
            }
            // Others' reserved room is the last resort.
            let usable = cluster.reservations().filter(|reservation| unit.may_take(reservation));
            let usable: Vec<_> =
                usable.flat_map(|reservation| cluster.reserved_for(&reservation.unit)).cloned().collect();
            let (outcome, domains) = if usable.is_empty() {
                (first, domains)
            } else {
                lifted.extend(lift(usable, cluster));
                let domains = self.plugins.domains(unit, advice, cluster)?;
                (self.choose(unit, &domains, cluster), domains)
            };
            outcome.map_err(|wait| match unit.is_starving && wait.reason != WaitReason::Refused {
                true => Wait { reserve: starving::reserve(unit, &domains, cluster), ..wait },
                false => wait,
            })
        });
        lifted.into_iter().for_each(|occupant| _ = cluster.apply(Change::Occupant(occupant)));
        outcome
    }

    fn choose(&mut self, unit: &Unit, domains: &[Domain], cluster: &mut Cluster) -> Result<Place, Wait> {
        let mut trial = Trial::new(unit, &mut self.rankings);
        let (mut best, mut nearest) = (None::<Attempt>, None::<(Attempt, &Domain)>);
        let possible = domains.iter().filter(|domain| domain.load <= 1.0);
        // Trying it fails, and so tells the user how near the gang came.
        let least_short =
            domains.iter().rev().filter(|domain| domain.load > 1.0).min_by(|a, b| a.load.total_cmp(&b.load));
        for domain in possible.chain(least_short) {
            let attempt = trial.attempt(domain, cluster);
            if attempt.is_viable() && attempt.seats.len() == unit.members.len() {
                return keep(&trial, &attempt, cluster);
            }
            trial.release(&attempt.seats, cluster);
            if attempt.is_viable() {
                best = best.filter(|best| best.seats.len() >= attempt.seats.len()).or(Some(attempt));
            } else if nearest
                .as_ref()
                .is_none_or(|(other, _)| attempt.missing.members <= other.missing.members)
            {
                // On a tie the later domain is the wider, which is the one that matters.
                nearest = Some((attempt, domain));
            }
        }
        match (best, nearest) {
            (Some(attempt), _) => {
                trial.hold(&attempt.seats, cluster);
                keep(&trial, &attempt, cluster)
            }
            (None, Some((attempt, domain))) => {
                trial.hold(&attempt.seats, cluster);
                let wait = explain::shortage(&mut trial, &attempt, domain, cluster);
                trial.release(&attempt.seats, cluster);
                Err(wait)
            }
            (None, None) => {
                Err(explain::refusal(unit, "", Refusal::NoFit("there are no nodes to try".into())))
            }
        }
    }
}

fn lift(reserved: Vec<Occupant>, cluster: &mut Cluster) -> Vec<Occupant> {
    reserved.iter().for_each(|occupant| _ = cluster.apply(Change::OccupantRemoved(occupant.uid.clone())));
    reserved
}

/// Turns an attempt that is held into a decision, unless no plugin kept it to the gang's affinity.
fn keep(trial: &Trial, attempt: &Attempt, cluster: &mut Cluster) -> Result<Place, Wait> {
    let name = |id| cluster.node(id).map(|node| node.name.clone()).unwrap_or_default();
    let placements: Vec<_> = attempt
        .seats
        .iter()
        .map(|seat| Placement { uid: trial.uid(seat).clone(), node: name(seat.node) })
        .collect();
    let reserve: Vec<_> = attempt
        .kept
        .iter()
        .map(|(&id, resources)| Room { node: name(id), resources: resources.clone() })
        .collect();
    let nodes =
        placements.iter().map(|placement| &placement.node).chain(reserve.iter().map(|room| &room.node));
    if trial.unit.check_affinity(nodes, cluster).is_err() {
        trial.release(&attempt.seats, cluster);
        let why = "the group has a required topology or a node selector, and this plugin is not enabled";
        return Err(explain::refusal(trial.unit, "JobLevelAffinity", Refusal::Refused(why.into())));
    }
    Ok(Place { placements, reserve })
}
