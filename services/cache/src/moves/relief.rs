//! Chooses a pod to move off a node whose use of CPU or memory stays high.
//!
//! Nodes do not report what each pod uses, so a pod is taken to use its part of its node's use, by requests.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{
    Cluster, Name, NodeId, NodeLoad, Occupant, Preemptor,
    resources::{CPU, MEMORY, PODS},
};

use super::{Move, candidates, first_room};
use crate::{context::Context, reason::Reason};

const MAX_PERIOD: Duration = Duration::from_secs(10);
/// A pod that uses far more than it requests overloads its next node too. So one controller's pods move this seldom.
const PAUSE_FOR_OWNER: Duration = Duration::from_secs(86_400);
/// So many of a node's pods are tried.
const MAX_TRIED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Relief {
    next_look: Option<Instant>,
    /// By node: since when it has been overloaded, or when a move off it was last tried.
    since: HashMap<Name, Instant>,
    /// By a controller's UID: when one of its pods was last moved.
    moved: HashMap<Name, Instant>,
}

/// A node's expected use of CPU and of memory.
type Load = [i64; 2];

impl Relief {
    pub(super) fn next(
        &mut self,
        percent: u8,
        may_move: bool,
        cx: &mut Context,
    ) -> Option<(Move, Condition)> {
        let time = cx.store.move_flags().relieve_after;
        if self.next_look.is_some_and(|at| cx.now < at) {
            return None;
        }
        self.next_look = Some(cx.now + time.min(MAX_PERIOD));
        self.moved.retain(|_, at| cx.now < *at + PAUSE_FOR_OWNER);
        let loads =
            Vec::from_iter(cx.cluster.nodes().filter_map(|(id, _)| Some((id, load(id, cx.cluster)?))));
        let before = std::mem::take(&mut self.since);
        let overloaded =
            loads.iter().filter(|(id, load)| highest_percent(*id, *load, cx.cluster) >= percent.into());
        for node in overloaded.filter_map(|(id, _)| cx.cluster.node(*id)) {
            self.since.insert(node.name.clone(), before.get(&node.name).copied().unwrap_or(cx.now));
        }
        let due = self.since.iter().filter(|(_, since)| may_move && **since + time <= cx.now);
        let node = due.min_by_key(|&(node, since)| (since, node))?.0.clone();
        self.since.insert(node.clone(), cx.now);

        let id = cx.cluster.id(&node)?;
        let used = load(id, cx.cluster)?;
        let each = self.move_off(id, used, percent, &loads, cx)?;
        self.moved.insert(cx.store.movable_pod(&each.uid)?.owner.clone(), cx.now);
        let why = format!(
            "moved off {node}, which uses {}% of its CPU or memory; resources are reserved for its replacement on {}",
            highest_percent(id, used, cx.cluster),
            each.replacement.node
        );
        Some((each, Reason::Moved.with(why)))
    }

    /// Moves the largest pod that would leave another node below `percent`, to the least used of those.
    fn move_off(
        &self,
        id: NodeId,
        used: Load,
        percent: u8,
        loads: &[(NodeId, Load)],
        cx: &mut Context,
    ) -> Option<Move> {
        let is_rested = |it: &&Occupant| {
            cx.store.movable_pod(&it.uid).is_some_and(|pod| !self.moved.contains_key(&pod.owner))
        };
        let pods = cx.cluster.occupants_on(id).filter(is_rested);
        let mut pods = Vec::from_iter(pods.map(|it| (it.uid.clone(), part_of(it, id, used, cx.cluster))));
        pods.sort_by_cached_key(|(uid, part)| (Reverse(highest_percent(id, *part, cx.cluster)), uid.clone()));
        pods.into_iter().take(MAX_TRIED).find_map(|(uid, part)| {
            let (pod, named) = (candidates::get(&uid, cx)?, BTreeSet::from([uid.clone()]));
            let preemptor = Preemptor::new(&pod.replacement, None).of_only(Some(&named));
            preemptor.check_victims(&[uid], std::iter::empty(), cx.cluster).ok()?;
            let with_pod = |&(other, load): &(NodeId, Load)| {
                (
                    highest_percent(other, [0, 1].map(|at| load[at].saturating_add(part[at])), cx.cluster),
                    other,
                )
            };
            let below =
                BTreeSet::from_iter(loads.iter().map(with_pod).filter(|(after, _)| *after < percent.into()));
            first_room(&pod, below.into_iter().map(|(_, other)| other), cx)
        })
    }
}

/// With the pods that have come since the node's report, and those that it is reserved for.
fn load(id: NodeId, cluster: &Cluster) -> Option<Load> {
    let reported = NodeLoad::of(&cluster.report(id)?.details)?;
    let requested = cluster.requested(id).plus(&cluster.reserved(id));
    let amount = |name| requested.get(name).unwrap_or(0);
    Some([CPU, MEMORY].map(|name| reported.estimate(name, amount(name), amount(PODS))))
}

fn highest_percent(id: NodeId, [cpu, memory]: Load, cluster: &Cluster) -> i64 {
    let percent =
        |name, used: i64| (100.0 * used as f64 / cluster.column(name).capacity(id).max(1) as f64) as i64;
    percent(CPU, cpu).max(percent(MEMORY, memory))
}

/// The pod's part of what its node uses. A pod that requests none has an equal part.
fn part_of(pod: &Occupant, id: NodeId, [cpu, memory]: Load, cluster: &Cluster) -> Load {
    let requested = cluster.requested(id);
    [(CPU, cpu), (MEMORY, memory)].map(|(name, used)| {
        let by = if pod.requests.get(name).unwrap_or(0) > 0 { name } else { PODS };
        (used as f64 * pod.requests.get(by).unwrap_or(1) as f64
            / requested.get(by).unwrap_or(1).max(1) as f64) as i64
    })
}
