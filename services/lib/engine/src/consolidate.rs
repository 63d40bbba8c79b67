//! Makes room for a unit by moving pods.
//!
//! The search for victims finds the fewest movable pods that are in the unit's way. Their replacements are then placed
//! beside the unit, the largest first. A pod whose replacement fits nowhere stays, and the search is run again.

use std::{collections::BTreeSet, sync::Arc};

use ullage_model::{Change, Cluster, Movable, Name, Place, Placement, PodCountCache, Unit};

use crate::{Advice, Engine};

const MAX_SEARCHES: usize = 16;

/// A placement that needs pods to move.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Consolidation {
    /// Its victims are the pods that move, and any that are terminating already.
    pub place: Place,
    /// For each pod that moves: its UID, and the node for its replacement. Each fits once those before it are placed.
    pub moves: Vec<Placement>,
}

/// The plan that moves the fewest of `movable`, if one is found. `cluster` is left as it was.
pub fn consolidate(
    engine: &mut Engine,
    (unit, advice): (&Unit, &[Advice]),
    movable: &[Movable],
    cluster: &mut Cluster,
) -> Option<Consolidation> {
    let mut allowed = Arc::new(BTreeSet::from_iter(movable.iter().map(|it| it.uid.clone())));
    let mut counter = PodCountCache::default();
    for _ in 0..MAX_SEARCHES {
        let place = engine.place_instead_of(allowed.clone(), unit, advice.to_vec(), cluster)?;
        let victims = BTreeSet::from_iter(&place.victims);
        let mut moved = Vec::from_iter(movable.iter().filter(|it| victims.contains(&it.uid)));
        if moved.is_empty() {
            return None;
        }
        moved.sort_by(|a, b| size(b, cluster).total_cmp(&size(a, cluster)));
        let mut after = unit.after_placing(&place, cluster, &mut counter).ok()?;
        let to_node = |pod: &Movable| {
            let placed = engine.place(&pod.replacement, Vec::new(), after.cluster_mut()).ok()?;
            let Placement { uid, node } = placed.placements.into_iter().next()?;
            // The engine leaves it assumed, and the dry run must know of it to undo that.
            let assumed = after.occupant(&uid)?.clone();
            after.cluster_mut().apply(Change::OccupantRemoved(uid));
            after.assume(assumed);
            Some(Placement { uid: pod.uid.clone(), node })
        };
        let moves = Vec::from_iter(moved.iter().copied().map_while(to_node));
        let Some(stays) = moved.get(moves.len()) else { return Some(Consolidation { place, moves }) };
        // Pods of the same spec are likely to fare no better, if this one had all the room to itself.
        let is_alike =
            |it: &&Movable| it.uid == stays.uid || moves.is_empty() && spec_of(it) == spec_of(stays);
        for pod in movable.iter().filter(is_alike) {
            Arc::make_mut(&mut allowed).remove(&pod.uid);
        }
    }
    None
}

fn spec_of(pod: &Movable) -> Option<impl PartialEq> {
    pod.replacement.members.first().map(|it| (it.spec(), &it.labels, &it.claims))
}

/// The pod's largest share of a resource of the usual node.
fn size(pod: &Movable, cluster: &Cluster) -> f64 {
    let requests = pod.replacement.members.iter().flat_map(|it| it.spec().requests.iter());
    let share =
        |(name, amount): (&Name, i64)| amount as f64 / cluster.column(name).mean_capacity().max(1) as f64;
    requests.map(share).fold(0.0, f64::max)
}
