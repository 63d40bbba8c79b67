//! Tries a unit in each of its domains, and explains why when none holds it.

use std::{collections::BinaryHeap, fmt::Write, sync::Arc};

use ullage_model::{
    Change, Cluster, Misfit, Name, NodeId, Occupant, Placement, Template, Unit, Wait, WaitReason,
};

use crate::{
    Domain, Plugins, Refusal, Strategy,
    gang::{self, Run},
    ranking::{Judge, Rankings},
};

/// Decides where units go.
pub struct Engine {
    rankings: Rankings,
    plugins: Plugins,
}

/// What came of trying a unit in one domain.
#[derive(Default)]
struct Attempt {
    held: Vec<Occupant>,
    /// What ruled out the nodes for the first member that found none.
    stuck: Option<Vec<(Misfit, usize)>>,
    /// More idle capacity alone would have let that member in.
    lacks_only_reclaimed: bool,
}

impl Engine {
    /// An engine that scores by `strategy` and runs `plugins` for each unit.
    pub fn new(strategy: Strategy, plugins: Plugins) -> Self {
        Self { rankings: Rankings::new(strategy), plugins }
    }

    /// Places at least the needed members of `unit`, none of which may be in `cluster` yet.
    ///
    /// The first domain that holds every member wins, else the one that holds the most. The placed members
    /// stay in `cluster` as holds, so that the next unit sees them. A wait leaves it as it was.
    pub fn place(&mut self, unit: &Unit, cluster: &mut Cluster) -> Result<Vec<Placement>, Wait> {
        let domains = self.plugins.domains(unit, cluster).map_err(|(plugin, refusal)| match refusal {
            Refusal::NoFit(why) => wait(unit, WaitReason::NoFit, why),
            Refusal::Refused(why) => wait(unit, WaitReason::Refused, format!("{plugin}: {why}")),
        })?;
        let runs = gang::runs(unit);
        let mut best: Option<(Attempt, &Domain)> = None;
        for domain in &domains {
            let attempt = self.attempt(&runs, domain, cluster);
            if attempt.stuck.is_none() {
                return keep(unit, &attempt.held, cluster);
            }
            release(&attempt.held, cluster);
            if best.as_ref().is_none_or(|(best, _)| attempt.held.len() > best.held.len()) {
                best = Some((attempt, domain));
            }
        }
        match best {
            Some((attempt, _)) if attempt.held.len() >= unit.needed.max(1) => {
                for occupant in &attempt.held {
                    cluster.apply(Change::Occupant(occupant.clone()));
                }
                keep(unit, &attempt.held, cluster)
            }
            Some((attempt, domain)) => Err(explain(unit, &attempt, domain, cluster)),
            None => Err(wait(unit, WaitReason::NoFit, "the unit plugins left no nodes to try".into())),
        }
    }

    /// Holds as many members as fit in `domain`.
    fn attempt(&mut self, runs: &[Run], domain: &Domain, cluster: &mut Cluster) -> Attempt {
        let mut attempt = Attempt::default();
        for run in runs {
            let before = attempt.held.len();
            match &domain.nodes {
                None => self.hold_anywhere(run, cluster, &mut attempt.held),
                Some(nodes) => self.hold_among(nodes, run, cluster, &mut attempt.held),
            }
            if attempt.held.len() - before < run.uids.len() && attempt.stuck.is_none() {
                let nodes = domain.nodes.as_deref();
                let ranking = self.rankings.get(run.template, cluster);
                attempt.stuck = Some(ranking.ruled_out(run.template, nodes));
                attempt.lacks_only_reclaimed = ranking.lacks_only_reclaimed(run.template, nodes);
            }
        }
        attempt
    }

    fn hold_anywhere(&mut self, run: &Run, cluster: &mut Cluster, held: &mut Vec<Occupant>) {
        for uid in &run.uids {
            let Some(id) = self.rankings.get(run.template, cluster).best() else { return };
            held.extend(hold(uid, run.template, id, cluster));
        }
    }

    /// The tree ranks the whole cluster, so a domain gets a heap of its own, seeded from the tree's leaves.
    fn hold_among(&mut self, nodes: &[NodeId], run: &Run, cluster: &mut Cluster, held: &mut Vec<Occupant>) {
        let ranking = self.rankings.get(run.template, cluster);
        let mut heap: BinaryHeap<_> = nodes.iter().map(|&id| ranking.standing(id)).collect();
        for uid in &run.uids {
            let Some(id) = heap.pop().and_then(|standing| standing.node()) else { return };
            held.extend(hold(uid, run.template, id, cluster));
            heap.push(Judge::new(cluster, run.template, self.rankings.strategy).by_room(id));
        }
    }
}

fn explain(unit: &Unit, nearest: &Attempt, domain: &Domain, cluster: &Cluster) -> Wait {
    let (held, needed) = (nearest.held.len(), unit.needed);
    let nodes = domain.nodes.as_ref().map_or(cluster.node_count(), |nodes| nodes.len());
    let mut message = match (domain.name.as_str(), unit.members.len()) {
        ("", 1) => format!("0/{nodes} nodes fit"),
        ("", _) => format!(
            "the cluster has room for {held} of the {needed} pods needed; 0/{nodes} nodes fit the next"
        ),
        (name, _) => format!(
            "the nearest domain, {name}, has room for {held} of the {needed} pods needed; 0/{nodes} of its nodes fit the next"
        ),
    };
    let ruled_out = nearest.stuck.as_deref().unwrap_or_default();
    for (index, (misfit, count)) in ruled_out.iter().enumerate() {
        let _ = write!(message, "{} {count} {misfit}", if index == 0 { ":" } else { "," });
    }
    let reason = if nearest.lacks_only_reclaimed { WaitReason::ReclaimedShortage } else { WaitReason::NoFit };
    wait(unit, reason, message)
}

fn hold(uid: &Name, template: &Arc<Template>, id: NodeId, cluster: &mut Cluster) -> Option<Occupant> {
    let node = cluster.node(id)?.name.clone();
    let occupant = Occupant { uid: uid.clone(), node, requests: template.requests.clone(), held: true };
    cluster.apply(Change::Occupant(occupant.clone()));
    Some(occupant)
}

fn release(held: &[Occupant], cluster: &mut Cluster) {
    for occupant in held {
        cluster.apply(Change::OccupantRemoved(occupant.uid.clone()));
    }
}

/// Turns holds into placements, unless no plugin kept them in the required topology.
fn keep(unit: &Unit, held: &[Occupant], cluster: &mut Cluster) -> Result<Vec<Placement>, Wait> {
    let placements: Vec<_> =
        held.iter().map(|pod| Placement { uid: pod.uid.clone(), node: pod.node.clone() }).collect();
    if unit.check_topology(&placements, cluster).is_err() {
        release(held, cluster);
        let why = "the group has a required topology, and the JobLevelAffinity plugin is not enabled";
        return Err(wait(unit, WaitReason::Refused, why.into()));
    }
    Ok(placements)
}

fn wait(unit: &Unit, reason: WaitReason, message: String) -> Wait {
    Wait { reason, message, wake_on_room: true, wake_on_topology: !unit.required_topology.is_empty() }
}
