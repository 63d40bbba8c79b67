//! Divides resources that no pod requests yet among nodes.

use std::collections::BTreeMap;

use crate::{NodeId, Resources};

/// Adds `wanted` to `to_reserve`, out of what that leaves of each node's `free` amounts. Returns what is lacking.
pub fn distribute_resources(
    wanted: &Resources,
    nodes: &[NodeId],
    to_reserve: &mut BTreeMap<NodeId, Resources>,
    free: impl Fn(NodeId, &str) -> i64,
) -> Resources {
    let unreserved = |to_reserve: &BTreeMap<NodeId, Resources>, id, name: &str| {
        (free(id, name) - to_reserve.get(&id).and_then(|it| it.get(name)).unwrap_or(0)).max(0)
    };
    let share = |id| {
        wanted
            .iter()
            .map(|(name, amount)| unreserved(to_reserve, id, name) as f64 / amount as f64)
            .fold(1.0, f64::min)
    };
    let mut shares: Vec<_> = nodes.iter().map(|&id| (id, share(id))).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));

    // A pod needs all its resources on one node, so they are first taken in proportion and in the largest pieces.
    let leftovers = shares.iter().map(|&(id, _)| (id, f64::INFINITY));
    let mut lacking = wanted.clone();
    for (id, share) in shares.iter().copied().filter(|&(_, share)| share > 0.0).chain(leftovers) {
        if lacking.is_empty() {
            break;
        }
        let piece = lacking.iter().map(|(name, amount)| {
            let portion = (wanted.get(name).unwrap_or(0) as f64 * share).ceil() as i64;
            (name.clone(), amount.min(portion).min(unreserved(to_reserve, id, name)))
        });
        let piece: Resources = piece.filter(|&(_, amount)| amount > 0).collect();
        if !piece.is_empty() {
            lacking = lacking.minus(&piece);
            to_reserve.entry(id).and_modify(|sum| *sum = sum.plus(&piece)).or_insert(piece);
        }
    }
    lacking
}
