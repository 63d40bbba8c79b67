//! Every node's standing for one template, kept in a tournament tree.

mod classes;
mod recent;

use multiversion::multiversion;
use ullage_model::{
    Cluster, Column, FilterFailure, NodeId, SchedulingSpec, Touch, Version,
    resources::{CPU, MEMORY, PODS, RECLAIMED_MEMORY, RECLAIMED_MILLICPU, is_reclaimed},
};

use self::classes::ClassTrees;
pub(crate) use self::recent::{Rankings, SpecKey};
use crate::{Load, Policy, Strategy, policy::preference};

/// A node's standing. The greatest is the best node, the lower index winning a tie.
///
/// With the top bit set the node fits, and the rest is its score and inverted index. Otherwise each of the
/// low 32 bits is a reason why not, and zero is a slot without a Node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Standing(u64);

const FITS: u64 = 1 << 63;
/// The reasons that hold until the Node or its report changes. Bits after these are the template's requests.
const BARRED: [FilterFailure; 5] = [
    FilterFailure::Cordoned,
    FilterFailure::Tainted,
    FilterFailure::NotSelected,
    FilterFailure::BackedOff,
    FilterFailure::Property,
];
const REASONS: usize = 32;
/// So many nodes are scored together.
const BLOCK: usize = 128;

impl Standing {
    fn new(id: NodeId, lacking: u64, points: u32) -> Self {
        if lacking == 0 { Self(u64::from(!(id as u32))).plus(points) } else { Self(lacking) }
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

    /// No change of room can make this node fit.
    fn is_barred(self) -> bool {
        (self.0 == 0) | (self.reasons() & ((1 << BARRED.len()) - 1) != 0)
    }
}

/// Works out standings, with the template's columns looked up once.
pub(crate) struct Judge<'a> {
    cluster: &'a Cluster,
    template: &'a SchedulingSpec,
    policy: &'a Policy,
    requests: Vec<(&'a Column, i64)>,
    scored: [(&'a Column, i64); 4],
}

impl<'a> Judge<'a> {
    pub(crate) fn new(cluster: &'a Cluster, template: &'a SchedulingSpec, policy: &'a Policy) -> Self {
        let requests = &template.requests;
        // No node has a resource without a name, so GPUs then count as all taken and none can be stranded.
        let gpus = if policy.strategy == Strategy::Pack { policy.gpu_resource.as_str() } else { "" };
        let scored = match requests.any_reclaimed() {
            true => [RECLAIMED_MILLICPU, RECLAIMED_MEMORY, "", PODS],
            false => [CPU, MEMORY, gpus, PODS],
        };
        Self {
            cluster,
            template,
            policy,
            requests: requests.iter().map(|(name, amount)| (cluster.column(name), amount)).collect(),
            scored: scored.map(|name| (cluster.column(name), requests.get(name).unwrap_or(0))),
        }
    }

    /// The highest preference of the template for any of `nodes` that admits it.
    pub(crate) fn most_preferred(&self, nodes: impl Iterator<Item = NodeId>) -> u32 {
        if self.template.preferred_nodes.is_empty() {
            return 0;
        }
        let admitting = nodes.filter(|&id| self.policy.admits(self.template, id, self.cluster).is_ok());
        admitting.map(|id| preference(self.template, id, self.cluster)).max().unwrap_or(0)
    }

    /// With the node's bonus, which is the part of its score that no change of room alters.
    pub(crate) fn standing(&self, id: NodeId, most_preferred: u32) -> (Standing, u32) {
        match self.policy.admits(self.template, id, self.cluster) {
            Ok(()) => {
                let bonus = self.policy.bonus(self.template, id, most_preferred, self.cluster);
                (self.by_room(id, bonus), bonus)
            }
            Err(misfit) => (Standing(BARRED.iter().position(|m| *m == misfit).map_or(0, |bit| 1 << bit)), 0),
        }
    }

    /// The standing of a node that is known to admit the template.
    fn by_room(&self, id: NodeId, bonus: u32) -> Standing {
        let ([lacking], [score]) = self.weigh(id);
        Standing::new(id, lacking, score.saturating_add(bonus))
    }

    /// What each of `N` nodes lacks, and its score. One column at a time, which the compiler can vectorize.
    #[inline(always)]
    fn weigh<const N: usize>(&self, first: NodeId) -> ([u64; N], [u32; N]) {
        let (mut lacking, mut shares) = ([0; N], [[0.0; N]; 4]);
        for (index, &(column, amount)) in self.requests.iter().enumerate() {
            column.mark_lacking(first, amount, (BARRED.len() + index).min(REASONS - 1), &mut lacking);
        }
        for ((column, amount), shares) in self.scored.iter().zip(&mut shares) {
            column.shares(first, *amount, shares);
        }
        let [cpu, memory, gpus, pods] = &shares;
        let load = |at: usize| Load { cpu: cpu[at], memory: memory[at], gpus: gpus[at], pods: pods[at] };
        (lacking, self.policy.scores_of(load))
    }
}

/// Every node's standing, from those for a template that the same nodes admit. Returns the reasons that any has.
#[multiversion(targets("x86_64+avx2"))]
fn rescore(judge: &Judge, alike: &[Standing], bonuses: &[u32], standings: &mut [Standing]) -> u32 {
    let blocks = standings.chunks_mut(BLOCK).zip(alike.chunks(BLOCK)).zip(bonuses.chunks(BLOCK));
    let mut reasons = 0;
    for (first, ((standings, alike), bonuses)) in (0..).step_by(BLOCK).zip(blocks) {
        let (lacking, scores) = judge.weigh::<BLOCK>(first);
        for index in 0..standings.len().min(alike.len()).min(bonuses.len()).min(BLOCK) {
            let points = scores[index].saturating_add(bonuses[index]);
            let by_room = Standing::new(first + index, lacking[index], points);
            standings[index] = if alike[index].is_barred() { alike[index] } else { by_room };
            reasons |= standings[index].reasons();
        }
    }
    reasons
}

/// Level by level, so that each pass reads and writes in order.
#[multiversion(targets("x86_64+avx2"))]
fn play_off(tree: &mut [Standing]) {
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

/// Every node's standing for one template.
#[derive(Default)]
pub(crate) struct Ranking {
    version: Option<Version>,
    /// Entry 1 is the root, entry `i` is the greater of `2i` and `2i + 1`, and the second half is the nodes.
    tree: Vec<Standing>,
    /// By node.
    bonuses: Vec<u32>,
    most_preferred: u32,
    /// Kept up to date, so that explaining a wait needs no scan either.
    ruled_out: Tally,
    /// The same standings, for the partitions that were asked for lately. The latest is last.
    by_class: Vec<ClassTrees>,
}

impl Ranking {
    pub(crate) fn best(&self) -> Standing {
        self.tree.get(1).copied().unwrap_or_default()
    }

    /// By node.
    pub(crate) fn standings(&self) -> &[Standing] {
        &self.tree[self.leaves()..]
    }

    pub(crate) fn standing(&self, id: NodeId) -> Standing {
        self.tree.get(self.leaves() + id).copied().unwrap_or_default()
    }

    /// Each reason that rules out some of `nodes` (`None` is all) for `template`, with how many.
    pub(crate) fn ruled_out(
        &self,
        template: &SchedulingSpec,
        nodes: Option<&[NodeId]>,
    ) -> Vec<(FilterFailure, usize)> {
        let tally = nodes.map_or(self.ruled_out, |nodes| {
            let mut tally = Tally::default();
            nodes.iter().for_each(|&id| tally.add(self.standing(id), 1));
            tally
        });
        let lacking = template.requests.iter().map(|(name, _)| FilterFailure::Insufficient(name.clone()));
        BARRED.into_iter().chain(lacking).zip(tally.0).filter(|&(_, count)| count > 0).collect()
    }

    /// Whether one of `nodes` (`None` is all) lacks nothing for `template` but reclaimed resources.
    pub(crate) fn lacks_only_reclaimed(&self, template: &SchedulingSpec, nodes: Option<&[NodeId]>) -> bool {
        let bits = (BARRED.len()..REASONS).zip(template.requests.iter());
        let reclaimed =
            bits.filter(|(_, (name, _))| is_reclaimed(name)).fold(0, |mask, (bit, _)| mask | 1 << bit);
        let is_such = |id| {
            Some(self.standing(id).reasons()).is_some_and(|reasons| reasons != 0 && reasons & !reclaimed == 0)
        };
        reclaimed != 0
            && nodes
                .map_or_else(|| (0..self.leaves()).any(is_such), |nodes| nodes.iter().copied().any(is_such))
    }

    fn leaves(&self) -> usize {
        self.tree.len() / 2
    }

    /// `alike` is up to date, and for a template that differs only in its requests.
    fn catch_up(&mut self, judge: &Judge, alike: Option<&Self>) {
        let cluster = judge.cluster;
        let touched = self.version.and_then(|version| cluster.touched_since(version));
        let is_replayed =
            touched.filter(|_| cluster.id_limit() <= self.leaves()).is_some_and(|mut touched| {
                touched.all(|(id, touch)| {
                    match touch {
                        // Preferences are measured against the best node, which may have changed.
                        Touch::Node if !judge.template.preferred_nodes.is_empty() => return false,
                        Touch::Node | Touch::Report => {
                            let (standing, bonus) = judge.standing(id, self.most_preferred);
                            self.bonuses[id] = bonus;
                            self.update(id, standing);
                        }
                        Touch::Room if self.standing(id).is_barred() => {}
                        Touch::Room => self.update(id, judge.by_room(id, self.bonuses[id])),
                    }
                    true
                })
            });
        if !is_replayed {
            self.rebuild(judge, alike);
        }
        self.version = Some(cluster.version());
    }

    fn rebuild(&mut self, judge: &Judge, alike: Option<&Self>) {
        let nodes = judge.cluster.id_limit();
        self.by_class.clear();
        // The slack lets a cluster grow for a while before the next rebuild.
        let leaves = nodes + nodes / 8 + 8;
        self.tree.resize(2 * leaves, Standing::default());
        self.bonuses.resize(leaves, 0);
        let (standings, spare) = self.tree[leaves..].split_at_mut(nodes);
        spare.fill(Standing::default());
        let is_any_ruled_out = if let Some(alike) = alike {
            self.most_preferred = alike.most_preferred;
            self.bonuses[..nodes].copy_from_slice(&alike.bonuses[..nodes]);
            rescore(judge, &alike.standings()[..nodes], &self.bonuses, standings) != 0
        } else {
            self.most_preferred = judge.most_preferred(0..nodes);
            for (id, (standing, bonus)) in standings.iter_mut().zip(&mut self.bonuses).enumerate() {
                (*standing, *bonus) = judge.standing(id, self.most_preferred);
            }
            true
        };
        self.ruled_out = Tally::default();
        if is_any_ruled_out {
            standings.iter().for_each(|&standing| self.ruled_out.add(standing, 1));
        }
        play_off(&mut self.tree);
    }

    fn update(&mut self, id: NodeId, standing: Standing) {
        self.ruled_out.add(self.standing(id), -1);
        self.ruled_out.add(standing, 1);
        set_leaf(&mut self.tree, id, standing);
        for trees in &mut self.by_class {
            trees.update(id, standing);
        }
    }
}

fn set_leaf(tree: &mut [Standing], leaf: usize, standing: Standing) {
    let mut entry = tree.len() / 2 + leaf;
    tree[entry] = standing;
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
struct Tally([usize; REASONS]);

impl Tally {
    fn add(&mut self, standing: Standing, step: isize) {
        let mut reasons = standing.reasons();
        while reasons != 0 {
            let count = &mut self.0[reasons.trailing_zeros() as usize];
            *count = count.wrapping_add_signed(step);
            reasons &= reasons - 1;
        }
    }
}
