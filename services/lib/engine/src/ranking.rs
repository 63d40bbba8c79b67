//! Every node's score for one scheduling spec, kept in a tournament tree.

mod classes;
mod devices;
mod recent;
mod replica_groups;

use multiversion::multiversion;
use ullage_model::{
    Cluster, Column, FilterFailure, NodeId, SchedulingSpec, Touch, Version,
    resources::{CPU, MEMORY, PODS, RECLAIMED_MEMORY, RECLAIMED_MILLICPU, is_reclaimed},
};

use self::classes::ClassTrees;
pub(crate) use self::recent::{Rankings, SpecKey};
use crate::{
    Load, Policy, Strategy,
    load::{CPU_OVERLOADED, MEMORY_OVERLOADED},
    policy::preference,
    scoring::Scoring,
};

/// A node's score, or why it does not fit. The greatest is the best node, and the lower index wins a tie.
///
/// With the top bit set the node fits, and the rest is its score and inverted index. Otherwise each of the
/// low 32 bits is a reason why not, and zero is a slot without a Node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeScore(u64);

const FITS: u64 = 1 << 63;
/// The reasons that hold until the Node or its report changes. Bits after these are the spec's requests.
const STATIC_FAILURES: [FilterFailure; STATIC_REASONS] = [
    FilterFailure::Cordoned,
    FilterFailure::Tainted,
    FilterFailure::NotSelected,
    FilterFailure::BackedOff,
    FilterFailure::Property,
    CPU_OVERLOADED,
    MEMORY_OVERLOADED,
];
/// `STATIC_FAILURES.len()` would build and drop the array, which keeps the loop in `rescore` from being vectorized.
const STATIC_REASONS: usize = 7;
const REASONS: usize = 32;
/// This many nodes are scored together.
const BLOCK: usize = 128;

impl NodeScore {
    fn new(id: NodeId, lacking: u64, points: u32) -> Self {
        if lacking == 0 { Self(u64::from(!(id as u32))).plus(points) } else { Self(lacking) }
    }

    /// A node that fits, with these points.
    pub(crate) fn fitting(id: NodeId, points: u32) -> Self {
        Self::new(id, 0, points)
    }

    /// The node, if it fits.
    pub(crate) fn node(self) -> Option<NodeId> {
        (self.0 & FITS != 0).then_some(!(self.0 as u32) as NodeId)
    }

    /// The same node, with more points.
    pub(crate) fn plus(self, points: u32) -> Self {
        let score = ((self.0 & !FITS) >> 32) + u64::from(points);
        Self(FITS | score.min(i32::MAX as u64) << 32 | u64::from(self.0 as u32))
    }

    fn reasons(self) -> u32 {
        if self.0 & FITS == 0 { self.0 as u32 } else { 0 }
    }

    /// Whether the node is ruled out however much capacity is freed on it.
    fn fails_static_filters(self) -> bool {
        (self.0 == 0) | (self.reasons() & ((1 << STATIC_REASONS) - 1) != 0)
    }
}

/// Computes node scores, with the spec's columns looked up once.
pub(crate) struct Scorer<'a> {
    cluster: &'a Cluster,
    spec: &'a SchedulingSpec,
    policy: &'a Scoring,
    requests: Vec<(&'a Column, i64)>,
    scored: [(&'a Column, i64); 4],
    packs_gpus: bool,
    gpus: &'a Column,
    points_without_gpus: u32,
    /// The pod avoids GPU nodes, and on one could take what its GPUs need.
    spares_gpus: bool,
}

impl<'a> Scorer<'a> {
    pub(crate) fn new(cluster: &'a Cluster, spec: &'a SchedulingSpec, policy: &'a Scoring) -> Self {
        let requests = &spec.requests;
        let is_reclaimed = requests.any_reclaimed();
        let packs_gpus = policy.packs_gpus_of(spec);
        let points_without_gpus = policy.points_without_gpus(spec);
        let spares_gpus = points_without_gpus > 0 && !is_reclaimed;
        let scores_gpus = packs_gpus || spares_gpus || policy.strategy == Strategy::Pack && !is_reclaimed;
        // No node has a resource without a name, so GPUs then count as all used and none can be stranded.
        let gpus = if scores_gpus { policy.gpus().as_str() } else { "" };
        let scored = if is_reclaimed {
            [RECLAIMED_MILLICPU, RECLAIMED_MEMORY, gpus, PODS]
        } else {
            [CPU, MEMORY, gpus, PODS]
        };
        Self {
            cluster,
            spec,
            policy,
            requests: requests.iter().map(|(name, amount)| (cluster.column(name), amount)).collect(),
            scored: scored.map(|name| (cluster.column(name), requests.get(name).unwrap_or(0))),
            packs_gpus,
            gpus: cluster.column(policy.gpus()),
            points_without_gpus,
            spares_gpus,
        }
    }

    /// The spec's highest preference for any of `nodes` that passes the static filters.
    pub(crate) fn most_preferred(&self, nodes: impl Iterator<Item = NodeId>) -> u32 {
        if self.spec.preferred_nodes.is_empty() {
            return 0;
        }
        let feasible =
            nodes.filter(|&id| self.policy.check_static_filters(self.spec, id, self.cluster).is_ok());
        feasible.map(|id| preference(self.spec, id, self.cluster)).max().unwrap_or(0)
    }

    /// Also returns the node's static score, which is the part that does not depend on its free capacity.
    pub(crate) fn node_score(&self, id: NodeId, most_preferred: u32) -> (NodeScore, u32) {
        match self.policy.check_static_filters(self.spec, id, self.cluster) {
            Ok(()) => {
                let static_score = self.policy.static_score(self.spec, id, most_preferred, self.cluster);
                (self.by_resources(id, static_score), static_score)
            }
            Err(failure) => {
                (NodeScore(STATIC_FAILURES.iter().position(|m| *m == failure).map_or(0, |bit| 1 << bit)), 0)
            }
        }
    }

    /// The score of a node that is known to pass the static filters.
    fn by_resources(&self, id: NodeId, static_score: u32) -> NodeScore {
        let ([lacking], [score]) = self.score_block(id);
        NodeScore::new(id, lacking, score.saturating_add(static_score))
    }

    /// What each of `N` nodes lacks, and its score. One column at a time, which the compiler can vectorize.
    #[inline(always)]
    fn score_block<const N: usize>(&self, first: NodeId) -> ([u64; N], [u32; N]) {
        let mut lacking = [0; N];
        let mut shares = [[0.0; N]; 4];
        for (index, &(column, amount)) in self.requests.iter().enumerate() {
            let bit = (STATIC_REASONS + index).min(REASONS - 1);
            column.mark_lacking(first, amount, bit, &mut lacking);
        }
        for ((column, amount), shares) in self.scored.iter().zip(&mut shares) {
            column.shares(first, *amount, shares);
        }
        let [cpu, memory, gpus, pods] = &shares;
        let load = |at: usize| Load { cpu: cpu[at], memory: memory[at], gpus: gpus[at], pods: pods[at] };
        let mut scores = [0; N];
        if self.packs_gpus {
            for (at, score) in scores.iter_mut().enumerate() {
                *score = self.policy.weights.packing_gpus(load(at));
            }
        } else {
            scores = self.policy.scores_of(load);
        }
        if self.points_without_gpus > 0 {
            let mut has_gpus = [false; N];
            self.gpus.mark_present(first, &mut has_gpus);
            if self.spares_gpus && has_gpus.contains(&true) {
                let Policy { weights, strategy, .. } = **self.policy;
                for (at, score) in scores.iter_mut().enumerate() {
                    let sparing = weights.sparing_gpus(strategy, load(at));
                    *score = if has_gpus[at] { sparing } else { *score };
                }
            }
            for (score, has_gpus) in scores.iter_mut().zip(has_gpus) {
                *score += if has_gpus { 0 } else { self.points_without_gpus };
            }
        }
        if let Some(loads) = &self.policy.loads {
            loads.add_points(first, &mut scores, self.cluster);
        }
        (lacking, scores)
    }
}

/// Scores every node, reusing the static results of a spec that differs only in its requests. Returns every reason
/// that rules out some node.
#[multiversion(targets("x86_64+avx2"))]
fn rescore(
    scorer: &Scorer,
    alike: &[NodeScore],
    static_scores: &[u32],
    node_scores: &mut [NodeScore],
) -> u32 {
    let blocks = node_scores.chunks_mut(BLOCK).zip(alike.chunks(BLOCK)).zip(static_scores.chunks(BLOCK));
    let mut reasons = 0;
    for (first, ((node_scores, alike), static_scores)) in (0..).step_by(BLOCK).zip(blocks) {
        let (lacking, scores) = scorer.score_block::<BLOCK>(first);
        for index in 0..node_scores.len().min(alike.len()).min(static_scores.len()).min(BLOCK) {
            let points = scores[index].saturating_add(static_scores[index]);
            let by_resources = NodeScore::new(first + index, lacking[index], points);
            node_scores[index] =
                if alike[index].fails_static_filters() { alike[index] } else { by_resources };
            reasons |= node_scores[index].reasons();
        }
    }
    reasons
}

/// Computes the inner entries from the leaves. Goes level by level, so that each pass reads and writes in order.
#[multiversion(targets("x86_64+avx2"))]
fn rebuild_tree(tree: &mut [NodeScore]) {
    let mut end = tree.len() / 2;
    while end > 1 {
        let start = end.div_ceil(2);
        let (parents, children) = tree.split_at_mut(end);
        let (pairs, _) = children[2 * start - end..].as_chunks::<2>();
        for (parent, [left, right]) in parents[start..].iter_mut().zip(pairs) {
            parent.0 = left.0.max(right.0);
        }
        end = start;
    }
}

/// Every node's score for one scheduling spec. It catches up from the cluster's journal, one node at a time.
#[derive(Default)]
pub(crate) struct Ranking {
    version: Option<Version>,
    /// Entry 1 is the root, entry `i` is the greater of `2i` and `2i + 1`, and the second half is the nodes.
    tree: Vec<NodeScore>,
    /// By node.
    static_scores: Vec<u32>,
    most_preferred: u32,
    /// Kept up to date, so that explaining a wait needs no scan either.
    ruled_out: FailureCounts,
    /// The same scores by class of nodes, for the partitions that were used recently. The latest is last.
    by_class: Vec<ClassTrees>,
}

impl Ranking {
    pub(crate) fn best(&self) -> NodeScore {
        self.tree.get(1).copied().unwrap_or_default()
    }

    /// By node.
    pub(crate) fn node_scores(&self) -> &[NodeScore] {
        &self.tree[self.leaves()..]
    }

    pub(crate) fn node_score(&self, id: NodeId) -> NodeScore {
        self.tree.get(self.leaves() + id).copied().unwrap_or_default()
    }

    /// Each reason that rules out some of `nodes` (`None` is all) for `spec`, with how many.
    pub(crate) fn ruled_out(
        &self,
        spec: &SchedulingSpec,
        nodes: Option<&[NodeId]>,
    ) -> Vec<(FilterFailure, usize)> {
        let mut counts = self.ruled_out;
        if let Some(nodes) = nodes {
            counts = FailureCounts::default();
            for &id in nodes {
                counts.add(self.node_score(id), 1);
            }
        }
        let lacking = spec.requests.iter().map(|(name, _)| FilterFailure::Insufficient(name.clone()));
        STATIC_FAILURES.into_iter().chain(lacking).zip(counts.0).filter(|&(_, count)| count > 0).collect()
    }

    /// Whether one of `nodes` (`None` is all) lacks nothing for `spec` but reclaimed resources.
    pub(crate) fn lacks_only_reclaimed(&self, spec: &SchedulingSpec, nodes: Option<&[NodeId]>) -> bool {
        let bits = (STATIC_REASONS..REASONS).zip(spec.requests.iter());
        let reclaimed =
            bits.filter(|(_, (name, _))| is_reclaimed(name)).fold(0, |mask, (bit, _)| mask | 1 << bit);
        if reclaimed == 0 {
            return false;
        }
        let lacks_only_those = |id| {
            let reasons = self.node_score(id).reasons();
            reasons != 0 && reasons & !reclaimed == 0
        };
        match nodes {
            Some(nodes) => nodes.iter().copied().any(lacks_only_those),
            None => (0..self.leaves()).any(lacks_only_those),
        }
    }

    fn leaves(&self) -> usize {
        self.tree.len() / 2
    }

    /// `alike` is up to date, and for a spec that differs only in its requests.
    fn catch_up(&mut self, scorer: &Scorer, alike: Option<&Self>) {
        if !self.replay(scorer) {
            self.rebuild(scorer, alike);
        }
        self.version = Some(scorer.cluster.version());
    }

    /// Rescores the nodes that have changed. Returns false if the ranking must be rebuilt instead.
    fn replay(&mut self, scorer: &Scorer) -> bool {
        let cluster = scorer.cluster;
        let Some(touched) = self.version.and_then(|version| cluster.touched_since(version)) else {
            return false;
        };
        if cluster.id_limit() > self.leaves() {
            return false;
        }
        for (id, touch) in touched {
            match touch {
                // Preferences are measured against the best node, which may have changed.
                Touch::Node if !scorer.spec.preferred_nodes.is_empty() => return false,
                Touch::Node | Touch::Report => {
                    let (node_score, static_score) = scorer.node_score(id, self.most_preferred);
                    self.static_scores[id] = static_score;
                    self.update(id, node_score);
                }
                Touch::Room if self.node_score(id).fails_static_filters() => {}
                Touch::Room => self.update(id, scorer.by_resources(id, self.static_scores[id])),
            }
        }
        true
    }

    fn rebuild(&mut self, scorer: &Scorer, alike: Option<&Self>) {
        let nodes = scorer.cluster.id_limit();
        self.by_class.clear();
        // The spare leaves let a cluster grow for a while before the next rebuild.
        let leaves = nodes + nodes / 8 + 8;
        self.tree.resize(2 * leaves, NodeScore::default());
        self.static_scores.resize(leaves, 0);
        let (node_scores, spare) = self.tree[leaves..].split_at_mut(nodes);
        spare.fill(NodeScore::default());
        let is_any_ruled_out = if let Some(alike) = alike {
            self.most_preferred = alike.most_preferred;
            self.static_scores[..nodes].copy_from_slice(&alike.static_scores[..nodes]);
            rescore(scorer, &alike.node_scores()[..nodes], &self.static_scores, node_scores) != 0
        } else {
            self.most_preferred = scorer.most_preferred(0..nodes);
            for (id, (node_score, static_score)) in
                node_scores.iter_mut().zip(&mut self.static_scores).enumerate()
            {
                (*node_score, *static_score) = scorer.node_score(id, self.most_preferred);
            }
            true
        };
        self.ruled_out = FailureCounts::default();
        if is_any_ruled_out {
            for &node_score in node_scores.iter() {
                self.ruled_out.add(node_score, 1);
            }
        }
        rebuild_tree(&mut self.tree);
    }

    fn update(&mut self, id: NodeId, node_score: NodeScore) {
        self.ruled_out.add(self.node_score(id), -1);
        self.ruled_out.add(node_score, 1);
        set_leaf(&mut self.tree, id, node_score);
        for trees in &mut self.by_class {
            trees.update(id, node_score);
        }
    }
}

fn set_leaf(tree: &mut [NodeScore], leaf: usize, node_score: NodeScore) {
    let mut entry = tree.len() / 2 + leaf;
    tree[entry] = node_score;
    while entry > 1 {
        entry /= 2;
        let winner = tree[2 * entry].max(tree[2 * entry + 1]);
        if std::mem::replace(&mut tree[entry], winner) == winner {
            break;
        }
    }
}

/// How many nodes each reason rules out.
#[derive(Clone, Copy, Default)]
struct FailureCounts([usize; REASONS]);

impl FailureCounts {
    fn add(&mut self, node_score: NodeScore, step: isize) {
        let mut reasons = node_score.reasons();
        while reasons != 0 {
            let count = &mut self.0[reasons.trailing_zeros() as usize];
            *count = count.wrapping_add_signed(step);
            reasons &= reasons - 1;
        }
    }
}
