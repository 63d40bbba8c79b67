//! What waits in each queue, kept up to date as units come and go.

use std::sync::Arc;

use foldhash::HashMap;
use ullage_model::{Cluster, Name, NodePool, QueueRequest, Resources, SchedulingSpec, Unit};

/// What a waiting unit asks of its queue. Units with equal ones are counted together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Waiting {
    pub(crate) minimum: QueueRequest,
    /// For all members. Empty if the unit has a reservation, which counts as use already.
    whole: Resources,
    pods: usize,
    /// The first member's.
    spec: Arc<SchedulingSpec>,
}

impl Waiting {
    /// `None` if the unit is in no queue.
    pub(crate) fn of(unit: &Unit, cluster: &Cluster) -> Option<Self> {
        let minimum = unit.queue_request(cluster.queues())?;
        let whole = if cluster.reserved_for(&unit.key).next().is_some() && !unit.is_starving {
            Resources::default()
        } else if unit.members.len() <= unit.needed.members {
            minimum.amounts.clone()
        } else {
            unit.whole_queue_request(cluster.queues())?.amounts
        };
        Some(Self { minimum, whole, pods: unit.members.len(), spec: unit.members.first()?.spec().clone() })
    }

    fn fits_an_empty_node(&self, cluster: &Cluster) -> bool {
        cluster.nodes().any(|(id, _)| {
            self.spec.requests.iter().all(|(name, amount)| amount <= cluster.drained(id, name, false))
                && cluster.check_static_filters(&self.spec, id).is_ok()
        })
    }
}

/// The sums for one queue's own units.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueBacklog {
    /// Without the units that are too large for a limit or for the empty cluster.
    pub(crate) amounts: Resources,
    pub(crate) units: usize,
    pub(crate) pods: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    counts: HashMap<Arc<Waiting>, Count>,
    version: u64,
}

#[derive(Debug, Default)]
struct Count {
    units: usize,
    /// Whether a member fits some empty node, with the count of capacity changes for which that was found.
    fits: std::cell::Cell<Option<(u64, bool)>>,
}

impl Backlog {
    /// Changes whenever a unit is added or removed.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// Returns what to [`remove`](Self::remove) later.
    pub(crate) fn add(&mut self, waiting: Waiting) -> Arc<Waiting> {
        self.version += 1;
        let entry = self.counts.entry(Arc::new(waiting));
        let shared = match &entry {
            std::collections::hash_map::Entry::Occupied(known) => known.key().clone(),
            std::collections::hash_map::Entry::Vacant(new) => new.key().clone(),
        };
        entry.or_default().units += 1;
        shared
    }

    pub(crate) fn remove(&mut self, waiting: &Waiting) {
        self.version += 1;
        match self.counts.get_mut(waiting) {
            Some(Count { units: 1, .. }) => _ = self.counts.remove(waiting),
            Some(count) => count.units -= 1,
            None => {}
        }
    }

    /// By the queue's key. Nodes are examined again only if `capacity_changes` differs from the last call's.
    pub(crate) fn by_queue(&self, cluster: &Cluster, capacity_changes: u64) -> HashMap<Name, QueueBacklog> {
        let (queues, capacity) = (cluster.queues(), cluster.queues().capacity());
        let mut all = HashMap::<Name, QueueBacklog>::default();
        for (waiting, count) in &self.counts {
            let sums = all.entry(waiting.minimum.queue.clone()).or_default();
            sums.units += count.units;
            sums.pods += count.units * waiting.pods;
            let known = count.fits.get().filter(|&(changes, _)| changes == capacity_changes);
            let fits = known.map_or_else(|| waiting.fits_an_empty_node(cluster), |(_, fits)| fits);
            count.fits.set(Some((capacity_changes, fits)));
            let is_beyond_cluster = |(name, amount): (&Name, i64)| {
                !NodePool::is_amount_name(name) && amount > capacity.get(name).unwrap_or(0)
            };
            if fits
                && !queues.is_too_large(&waiting.minimum)
                && !waiting.minimum.amounts.iter().any(is_beyond_cluster)
            {
                let amounts = waiting
                    .whole
                    .iter()
                    .map(|(name, each)| (name.clone(), each.saturating_mul(count.units as i64)));
                sums.amounts = sums.amounts.plus(&amounts.collect());
            }
        }
        all
    }
}
