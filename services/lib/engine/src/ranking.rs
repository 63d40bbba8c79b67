//! Every node's standing for one template, kept in a tournament tree.

use std::sync::Arc;

use hashlink::LinkedHashMap;
use ullage_model::{
    Cluster, Column, Misfit, NodeId, Template, Touch, Version,
    resources::{CPU, MEMORY, PODS, RECLAIMED_MEMORY, RECLAIMED_MILLICPU, is_reclaimed},
};

use crate::Strategy;

/// Rankings are dropped, least recently used first, past this many tree entries (32 MiB) or templates.
const MAX_ENTRIES: usize = 4 << 20;
const MAX_TEMPLATES: usize = 256;

/// A node's standing. The greatest is the best node, the lower index winning a tie.
///
/// With the top bit set the node fits, and the rest is its score and inverted index. Otherwise each of the
/// low 32 bits is a reason why not, and zero is a slot without a Node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Standing(u64);

const FITS: u64 = 1 << 63;
/// The reasons that hold until the Node itself changes. Bits after these are the template's requests.
const BARRED: [Misfit; 4] = [Misfit::Cordoned, Misfit::Tainted, Misfit::NotSelected, Misfit::BackedOff];
const REASONS: usize = 32;

impl Standing {
    /// The node, if it fits.
    pub(crate) fn node(self) -> Option<NodeId> {
        (self.0 & FITS != 0).then_some(!(self.0 as u32) as NodeId)
    }

    fn reasons(self) -> u32 {
        if self.0 & FITS == 0 { self.0 as u32 } else { 0 }
    }

    /// No change of room can make this node fit.
    fn is_barred(self) -> bool {
        self.0 == 0 || self.reasons() & ((1 << BARRED.len()) - 1) != 0
    }
}

/// Works out standings, with the template's columns looked up once.
pub(crate) struct Judge<'a> {
    cluster: &'a Cluster,
    template: &'a Template,
    strategy: Strategy,
    requests: Vec<(&'a Column, i64)>,
    scored: [(&'a Column, i64); 3],
}

impl<'a> Judge<'a> {
    pub(crate) fn new(cluster: &'a Cluster, template: &'a Template, strategy: Strategy) -> Self {
        let requests = &template.requests;
        let scored = match requests.any_reclaimed() {
            true => [RECLAIMED_MILLICPU, RECLAIMED_MEMORY, PODS],
            false => [CPU, MEMORY, PODS],
        };
        Self {
            cluster,
            template,
            strategy,
            requests: requests.iter().map(|(name, amount)| (cluster.column(name), amount)).collect(),
            scored: scored.map(|name| (cluster.column(name), requests.get(name).unwrap_or(0))),
        }
    }

    pub(crate) fn standing(&self, id: NodeId) -> Standing {
        match self.cluster.node(id).map(|node| self.template.admitted_by(node)) {
            Some(Ok(())) => self.by_room(id),
            Some(Err(misfit)) => Standing(BARRED.iter().position(|m| *m == misfit).map_or(0, |bit| 1 << bit)),
            None => Standing::default(),
        }
    }

    /// The standing of a node that is known to admit the template.
    pub(crate) fn by_room(&self, id: NodeId) -> Standing {
        let mut lacking = 0;
        for (index, &(column, amount)) in self.requests.iter().enumerate() {
            lacking |= u64::from(amount > column.free(id)) << (BARRED.len() + index).min(REASONS - 1);
        }
        if lacking != 0 {
            return Standing(lacking);
        }
        let share = |(column, amount): (&Column, i64)| match column.capacity(id) {
            0 => 1.0,
            capacity => (capacity - column.free(id) + amount) as f64 / capacity as f64,
        };
        let [cpu, memory, pods] = self.scored;
        let score = self.strategy.score(share(cpu), share(memory), share(pods));
        Standing(FITS | u64::from(score) << 32 | u64::from(!(id as u32)))
    }
}

/// Every node's standing for one template.
#[derive(Default)]
pub(crate) struct Ranking {
    version: Option<Version>,
    /// Entry 1 is the root, entry `i` is the greater of `2i` and `2i + 1`, and the second half is the nodes.
    tree: Vec<Standing>,
    /// Kept up to date, so that explaining a wait needs no scan either.
    ruled_out: Tally,
}

impl Ranking {
    pub(crate) fn best(&self) -> Option<NodeId> {
        self.tree.get(1)?.node()
    }

    pub(crate) fn standing(&self, id: NodeId) -> Standing {
        self.tree.get(self.leaves() + id).copied().unwrap_or_default()
    }

    /// Each reason that rules out some of `nodes` (`None` is all) for `template`, with how many.
    pub(crate) fn ruled_out(&self, template: &Template, nodes: Option<&[NodeId]>) -> Vec<(Misfit, usize)> {
        let tally = nodes.map_or(self.ruled_out, |nodes| {
            let mut tally = Tally::default();
            nodes.iter().for_each(|&id| tally.add(self.standing(id), 1));
            tally
        });
        let lacking = template.requests.iter().map(|(name, _)| Misfit::Insufficient(name.clone()));
        BARRED.into_iter().chain(lacking).zip(tally.0).filter(|&(_, count)| count > 0).collect()
    }

    /// Whether one of `nodes` (`None` is all) lacks nothing for `template` but reclaimed resources.
    pub(crate) fn lacks_only_reclaimed(&self, template: &Template, nodes: Option<&[NodeId]>) -> bool {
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

    fn catch_up(&mut self, judge: &Judge) {
        let cluster = judge.cluster;
        let touched = self.version.and_then(|version| cluster.touched_since(version));
        match touched.filter(|_| cluster.id_limit() <= self.leaves()) {
            Some(touched) => {
                for (id, touch) in touched {
                    match touch {
                        Touch::Node => self.update(id, judge.standing(id)),
                        Touch::Room if self.standing(id).is_barred() => {}
                        Touch::Room => self.update(id, judge.by_room(id)),
                    }
                }
            }
            None => self.rebuild(judge),
        }
        self.version = Some(cluster.version());
    }

    fn rebuild(&mut self, judge: &Judge) {
        let nodes = judge.cluster.id_limit();
        // The slack lets a cluster grow for a while before the next rebuild.
        let leaves = nodes + nodes / 8 + 8;
        self.tree.clear();
        self.tree.resize(2 * leaves, Standing::default());
        self.ruled_out = Tally::default();
        for id in 0..nodes {
            let standing = judge.standing(id);
            self.tree[leaves + id] = standing;
            self.ruled_out.add(standing, 1);
        }
        for entry in (1..leaves).rev() {
            self.tree[entry] = self.tree[2 * entry].max(self.tree[2 * entry + 1]);
        }
    }

    fn update(&mut self, id: NodeId, standing: Standing) {
        let mut entry = self.leaves() + id;
        let before = std::mem::replace(&mut self.tree[entry], standing);
        self.ruled_out.add(before, -1);
        self.ruled_out.add(standing, 1);
        while entry > 1 {
            entry /= 2;
            let winner = self.tree[2 * entry].max(self.tree[2 * entry + 1]);
            if std::mem::replace(&mut self.tree[entry], winner) == winner {
                break;
            }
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

/// The rankings of the templates used most recently.
pub(crate) struct Rankings {
    pub(crate) strategy: Strategy,
    /// Least recently used first.
    by_template: LinkedHashMap<Arc<Template>, Ranking>,
}

impl Rankings {
    pub(crate) fn new(strategy: Strategy) -> Self {
        Self { strategy, by_template: LinkedHashMap::new() }
    }

    /// The template's ranking, up to date with `cluster`.
    pub(crate) fn get(&mut self, template: &Arc<Template>, cluster: &Cluster) -> &Ranking {
        let mut recycled = None;
        if self.by_template.to_back(template).is_none() {
            let room = (MAX_ENTRIES / (2 * cluster.id_limit() + 1)).clamp(4, MAX_TEMPLATES);
            while self.by_template.len() >= room {
                recycled = self.by_template.pop_front().map(|(_, old)| Ranking { version: None, ..old });
            }
        }
        let ranking =
            self.by_template.entry(template.clone()).or_insert_with(|| recycled.unwrap_or_default());
        if ranking.version != Some(cluster.version()) {
            ranking.catch_up(&Judge::new(cluster, template, self.strategy));
        }
        ranking
    }
}
