//! Works out every queue's share, from the top of the tree down, and tells schedulers of those that fall short.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Name, NodePool, QueueChange, Queues, Resources, Version};

use super::{
    backlog::{Backlog, QueueBacklog},
    division::{Sibling, divide},
};
use crate::{
    cluster_state::ClusterState,
    store::{QueueTree, TreeNode},
};

/// The shares of so many queues are kept exact. Those of more are worked out less often, but for a preemption.
const FEW_QUEUES: usize = 32;
/// About a hundred times what one queue's share takes.
const PAUSE_PER_QUEUE: Duration = Duration::from_micros(500);

/// A queue's past use of a resource, as a fraction of the capacity.
pub(crate) type PastUse<'a> = &'a dyn Fn(&str, &str) -> f64;

/// Keeps the shares in the cluster state up to date.
#[derive(Debug, Default)]
pub(crate) struct Shares {
    /// The versions of the queues and of the backlog that they were last worked out for.
    computed_for: Option<(Version, u64)>,
    not_before: Option<Instant>,
}

impl Shares {
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|due| due <= now)
    }

    /// Past use has changed.
    pub(crate) fn invalidate(&mut self) {
        self.computed_for = None;
    }

    /// Does nothing unless use, the backlog or the tree has changed.
    pub(crate) fn update(
        &mut self,
        tree: &QueueTree,
        backlog: &Backlog,
        past_use: PastUse,
        cluster: &mut ClusterState,
        now: Instant,
    ) {
        if tree.is_empty() || self.computed_for == Some((cluster.queues().version(), backlog.version())) {
            return;
        }
        let waiting = backlog.by_queue(cluster, cluster.events().capacity_changes());
        cluster.apply_to_queues(
            Division::new(tree, cluster.queues(), &waiting, past_use).changes(cluster.queues()),
        );
        self.computed_for = Some((cluster.queues().version(), backlog.version()));
        let count = tree.iter().len();
        self.not_before = (count > FEW_QUEUES).then(|| now + PAUSE_PER_QUEUE * count as u32);
    }
}

/// Every queue's demand and share, by key.
pub(crate) struct Division<'a>(BTreeMap<&'a Name, Entitlement>);

/// Only of the whole cluster. Node pools have no shares.
#[derive(Default)]
struct Entitlement {
    used: Resources,
    /// What pods that were bound while the queue was a leaf still use.
    used_by_own_pods: Resources,
    demand: Resources,
    reserved: Resources,
    share: Resources,
}

impl<'a> Division<'a> {
    /// `waiting` has the leaves' backlogs.
    pub(crate) fn new(
        tree: &'a QueueTree,
        queues: &Queues,
        waiting: &HashMap<Name, QueueBacklog>,
        past_use: PastUse,
    ) -> Self {
        let mut division = Self(BTreeMap::new());
        for key in tree.children("") {
            division.add_demand(key, tree, queues, waiting);
        }
        division.divide_below("", &queues.capacity(), tree, past_use);
        division
    }

    /// What the queue is entitled to, which is never more than it uses, waits for or has reserved.
    pub(crate) fn share(&self, key: &Name) -> Resources {
        self.0.get(key).map(|it| it.share.filter(|_, amount| amount > 0)).unwrap_or_default()
    }

    /// What must be applied to `queues`. A share that covers the demand is left out, so that it need not follow it.
    pub(crate) fn changes(&self, queues: &Queues) -> Vec<QueueChange> {
        let change = |(&key, it): (&&Name, &Entitlement)| {
            let short = it.share.filter(|name, amount| Some(amount) < it.demand.get(name));
            (short != queues.share(key)).then(|| QueueChange::Share(key.clone(), short))
        };
        self.0.iter().filter_map(change).collect()
    }

    fn add_demand(
        &mut self,
        key: &'a Name,
        tree: &'a QueueTree,
        queues: &Queues,
        waiting: &HashMap<Name, QueueBacklog>,
    ) {
        let Some(node) = tree.get(key) else { return };
        let on_cluster = |amounts: &Resources| amounts.filter(|name, _| !NodePool::is_amount_name(name));
        for child in &node.children {
            self.add_demand(child, tree, queues, waiting);
        }
        let children = Vec::from_iter(node.children.iter().filter_map(|child| self.0.get(child)));
        let used = on_cluster(&queues.usage(key).used);
        let used_by_own_pods = used.minus(&Resources::total(children.iter().map(|it| &it.used)));
        let of_children =
            Resources::total(&Vec::from_iter(children.iter().map(|it| it.demand.max(&it.reserved))));
        let own =
            waiting.get(key).map(|it| on_cluster(&it.amounts)).unwrap_or_default().plus(&used_by_own_pods);
        let limit = &node.queue.limit;
        let wanted = own.plus(&of_children);
        let cut = |amounts: Resources| {
            amounts
                .iter()
                .map(|(name, amount)| (name.clone(), amount.min(limit.get(name).unwrap_or(amount))))
                .collect()
        };
        let of_children = Resources::total(children.iter().map(|it| &it.reserved));
        let (demand, reserved) = (cut(wanted), cut(with_pools(&node.queue.reserved).max(&of_children)));
        self.0.insert(
            key,
            Entitlement { used, used_by_own_pods, demand, reserved, share: Resources::default() },
        );
    }

    fn divide_below(&mut self, parent: &str, total: &Resources, tree: &'a QueueTree, past_use: PastUse) {
        let keys = tree.children(parent);
        let children =
            Vec::from_iter(keys.iter().filter_map(|key| Some((key, tree.get(key)?, self.0.get(key)?))));
        let guarantees =
            Vec::from_iter(children.iter().map(|(_, node, _)| with_pools(&node.queue.guaranteed)));
        let amounts = children.iter().flat_map(|(.., it)| it.demand.iter().chain(it.reserved.iter()));
        let mut shares = vec![Vec::new(); children.len()];
        for resource in BTreeSet::from_iter(amounts.map(|(name, _)| name)) {
            let weights = weights(Vec::from_iter(children.iter().map(|&(_, node, _)| node)), resource);
            let of = |amounts: &Resources| amounts.get(resource).unwrap_or(0);
            let siblings = Vec::from_iter(children.iter().enumerate().map(|(at, (key, node, it))| Sibling {
                demand: of(&it.demand),
                guaranteed: of(&guarantees[at]),
                reserved: of(&it.reserved),
                is_oversized: node.oversized.get(resource).is_some(),
                weight: weights[at],
                tier: node.spec.tier,
                past_use: past_use(key, resource),
                used: of(&it.used),
            }));
            for (share, amount) in shares.iter_mut().zip(divide(of(total), &siblings)) {
                share.push((resource.clone(), amount));
            }
        }
        for (key, share) in keys.iter().zip(shares) {
            let Some(child) = self.0.get_mut(key) else { continue };
            child.share = share.into_iter().collect();
            if !tree.children(key).is_empty() {
                let total = child.share.minus(&child.used_by_own_pods);
                self.divide_below(key, &total, tree, past_use);
            }
        }
    }
}

/// Amounts on the whole cluster that are at least the sums of those on pools.
fn with_pools(amounts: &Resources) -> Resources {
    let on_pools = amounts.iter().filter(|(name, _)| NodePool::is_amount_name(name));
    let sums = Resources::from_iter(on_pools.map(|(name, amount)| (NodePool::resource_of(name), amount)));
    if sums.is_empty() {
        amounts.clone()
    } else {
        amounts.filter(|name, _| !NodePool::is_amount_name(name)).max(&sums)
    }
}

/// The siblings' weights for `resource`. Formats have scales of their own, so each is brought to a mean of 1.
fn weights(siblings: Vec<&TreeNode>, resource: &str) -> Vec<f64> {
    let written = |node: &TreeNode| {
        node.spec
            .weights
            .iter()
            .find(|(name, _)| name == resource)
            .map_or(node.spec.weight, |&(_, weight)| weight)
    };
    let mut by_format = BTreeMap::<_, (f64, f64)>::new();
    for node in &siblings {
        let (sum, count) = by_format.entry(node.format).or_default();
        (*sum, *count) = (*sum + written(node), *count + 1.0);
    }
    let scaled = |node: &&TreeNode| match by_format.get(&node.format) {
        Some(&(sum, count)) if by_format.len() > 1 && sum > 0.0 => written(node) * count / sum,
        _ => written(node),
    };
    siblings.iter().map(scaled).collect()
}
