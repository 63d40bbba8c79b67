//! Which pods of other queues a unit may preempt.
//!
//! The two children of the queues' common ancestor are compared, and the victim's standing must be worse than the
//! preemptor's. A victim is judged as if the plan's other victims had gone. So its replacement has a standing no better
//! than that, and cannot take the capacity back in turn.

use std::{collections::BTreeSet, sync::Arc};

use super::{Horizon, QueueRequest, Standing, standing::sides};
use crate::{
    Cluster, Name, NodePool, Occupant, PodInfo, Preemption, QueuePreemption, Resources, Unit,
    cluster::account::{Account, AccountId, ROOT, Row, path},
    derived_labels,
};

/// How far beyond its amounts a queue is, is told apart in this many steps. With finer steps, the queue
/// would decide before lost work could, and the costs of all nodes would change more often.
const STEPS: i128 = 4;
/// So many priorities are told apart among the victims of one queue.
const PRIORITIES: usize = 1024;
/// Run times are told apart up to a year, so that no sum of lost work overflows.
const MAX_MINUTES: i64 = 365 * 24 * 60;

/// One ground on which a unit may preempt other queues' pods, judged by the use when it was made.
#[derive(Clone, Debug)]
pub struct TakeBack {
    accounts: Vec<Arc<Account>>,
    /// The unit's queue and those above it, each with its standing if it may preempt its siblings' pods.
    path: Vec<(AccountId, Option<Standing>)>,
    /// The pool whose guarantee is the ground. The unit and its victims must be there.
    pool: Option<NodePool>,
    /// The queue whose limit is in the way. Victims below it free that too, so they come first.
    limited_by: AccountId,
    /// Every priority that some pod has, in order.
    priorities: Vec<i32>,
    /// The present, in Unix minutes.
    minute: i64,
}

/// What the victims of one plan take from their queues.
#[derive(Clone, Debug, Default)]
pub struct Losses {
    taken: Vec<(AccountId, Resources)>,
    /// The queue and the charge of each pod or gang, without repeats.
    victims: Vec<(AccountId, Resources)>,
}

impl Unit {
    /// Whether the unit's standing lets it preempt other queues' pods, should they be in a worse one.
    pub fn may_take_back(&self, cluster: &Cluster) -> bool {
        self.queue_request(cluster.queues()).is_some_and(|it| !self.grounds(&it, cluster).is_empty())
    }

    /// Whether the cache lets the unit take nothing back for now, whatever its standing.
    pub fn is_take_back_paused(&self) -> bool {
        self.members.first().is_some_and(|it| it.labels.contains_key(derived_labels::NO_TAKE_BACK))
    }

    /// The grounds on which the unit may preempt other queues' pods for `request`: each node pool on which it is
    /// within a guarantee, and last the whole cluster. No member may be in `cluster` yet.
    pub fn take_backs(&self, request: &QueueRequest, cluster: &Cluster) -> Vec<TakeBack> {
        let grounds = self.grounds(request, cluster);
        if grounds.is_empty() {
            return Vec::new();
        }
        let queues = cluster.queues();
        let over = self.check_limits(request, Horizon::AfterTermination, cluster).err();
        let limited_by = over.and_then(|over| queues.id(&over.queue)).unwrap_or(ROOT);
        let priorities =
            Vec::from_iter(BTreeSet::from_iter(cluster.priorities().map(|(priority, _)| priority)));
        let take_back = |(pool, path): (Option<&NodePool>, _)| TakeBack {
            accounts: queues.accounts.clone(),
            path,
            pool: pool.cloned(),
            limited_by,
            priorities: priorities.clone(),
            minute: queues.date / 60,
        };
        grounds.into_iter().map(take_back).collect()
    }

    #[allow(clippy::type_complexity, reason = "these are two of TakeBack's fields")]
    fn grounds<'c>(
        &self,
        request: &QueueRequest,
        cluster: &'c Cluster,
    ) -> Vec<(Option<&'c NodePool>, Vec<(AccountId, Option<Standing>)>)> {
        let queues = cluster.queues();
        let Some(leaf) = queues
            .id(&request.queue)
            .filter(|_| self.preemption != Preemption::Never && !self.is_take_back_paused())
        else {
            return Vec::new();
        };
        let worst = match queues.accounts[leaf].queue.preemption {
            QueuePreemption::Off => return Vec::new(),
            QueuePreemption::Guaranteed => Standing::Guaranteed,
            QueuePreemption::Share => Standing::Share,
        };
        let own = self.awaited(cluster);
        let standings = |amounts: &Resources, worst: Standing| {
            let all =
                path(&queues.accounts, leaf).map(|id| (id, queues.accounts[id].standing_with(amounts, &own)));
            // A queue below may be over only because siblings split a share into pieces that are too small for any of
            // their pods. That must not void the guarantee above them.
            let mut is_any_over = false;
            let path = Vec::from_iter(all.map(|(id, standing)| {
                is_any_over |= standing == Standing::Over;
                let worst = if is_any_over { worst.min(Standing::Guaranteed) } else { worst };
                (id, Some(standing).filter(|&it| it <= worst))
            }));
            path.iter().any(|(_, standing)| standing.is_some()).then_some(path)
        };
        let anywhere = request.amounts.filter(|name, _| !NodePool::is_amount_name(name));
        let mut grounds = Vec::new();
        for pool in &queues.pools {
            let on_pool = pool.charge(&anywhere).map(|(name, amount)| (name.clone(), amount)).collect();
            grounds
                .extend(standings(&on_pool, Standing::PoolGuaranteed).map(|path| (Some(&pool.nodes), path)));
        }
        grounds.extend(standings(&anywhere, worst).map(|path| (None, path)));
        grounds
    }
}

impl TakeBack {
    /// The pool on whose nodes the unit and its victims must be.
    pub fn pool(&self) -> Option<&NodePool> {
        self.pool.as_ref()
    }

    /// Whether this is on the same ground as `other`, with the same standings.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.pool, &self.path) == (&other.pool, &other.path)
    }

    /// Whether each pod costs what it did under `earlier`, and no more pods may be preempted.
    pub fn is_no_easier_than(&self, earlier: &Self) -> bool {
        let is_no_easier = |(id, (now, before)): (AccountId, (&Arc<Account>, &Arc<Account>))| {
            let excess = |row: &Row| {
                [row.guaranteed, row.entitlement()]
                    .map(|most| most.map_or(0, |most| (row.settled() - most).max(0)))
            };
            let has_grown = |(name, row): &(Name, Row)| {
                excess(row).into_iter().zip(excess(before.row(name))).any(|(now, before)| now > before)
            };
            Arc::ptr_eq(now, before)
                || (&now.key, &now.queue) == (&before.key, &before.queue)
                    && (id == ROOT
                        || self.path.iter().any(|&(own, _)| own == id)
                        || !now.rows.iter().any(has_grown)
                            && self.cost_of_queue(id) == earlier.cost_of_queue(id))
        };
        self.is_like(earlier)
            && (self.limited_by, &self.priorities, self.minute, self.accounts.len())
                == (earlier.limited_by, &earlier.priorities, earlier.minute, earlier.accounts.len())
            && self.accounts.iter().zip(&earlier.accounts).enumerate().all(is_no_easier)
    }

    /// No pod of another queue has a lower [cost](Self::cost_of). `None` if no other queue has pods to lose.
    pub fn least_cost(&self) -> Option<i32> {
        let lenders = (1..self.accounts.len()).filter(|&id| self.accounts[id].running_pods > 0);
        lenders.filter(|&id| self.contest(id).is_ok()).map(|id| self.cost_of_queue(id)).min()
    }

    /// Whether the unit has a claim on the node with this name.
    pub(crate) fn covers(&self, node: &str, cluster: &Cluster) -> bool {
        self.pool.as_ref().is_none_or(|pool| cluster.node_named(node).is_some_and(|it| pool.contains(it)))
    }

    /// What evicting the pod throws away: the minutes that it has run, times the millionths of its node that it takes.
    pub fn lost_work(&self, victim: &Occupant, cluster: &Cluster) -> u64 {
        let Some((pod, id)) = victim.pod_info().zip(cluster.id(&victim.node)) else { return 0 };
        let part = |(name, amount): (&Name, i64)| {
            (amount as f64 / cluster.column(name).capacity(id).max(1) as f64).min(1.0)
        };
        let size = victim.requests.iter().map(part).fold(0.0, f64::max);
        let minutes = (self.minute - pod.created / 60).clamp(0, MAX_MINUTES) + 1;
        (1e6 * size) as u64 * minutes as u64
    }

    /// The priority that a pod of the queue `key` counts as having, or why no plan may have it. Queues that are far
    /// beyond their amounts come first, and all come before pods that are preempted by priority.
    pub(crate) fn cost_of(&self, key: &str, pod: &PodInfo, cluster: &Cluster) -> Result<i32, &'static str> {
        let leaf = self.id(key, cluster).ok_or("its queue does not exist")?;
        self.contest(leaf)?;
        if pod.labels.contains_key(derived_labels::MIN_RUNTIME_ENDS) {
            return Err("it has not had its queue's minimum run time");
        }
        let priority = cluster.gang(&pod.gang).map_or(pod.priority, |gang| gang.priority.max(pod.priority));
        let index = self.priorities.partition_point(|&other| other < priority).min(PRIORITIES - 1);
        Ok(self.cost_of_queue(leaf) + index as i32)
    }

    /// Adds pods that go together to `losses`, if their queue may lose them beside the victims that are there. Pods
    /// of the unit's own queue or of none, and terminating ones, are always accepted.
    pub fn try_add<'a>(
        &self,
        losses: &mut Losses,
        victims: impl Iterator<Item = &'a Occupant> + Clone,
        cluster: &Cluster,
    ) -> Result<(), &'static str> {
        let queue_of = |victim: &Occupant| {
            let pod = victim.pod_info().filter(|pod| !pod.is_terminating())?;
            self.id(derived_labels::queue_of(&pod.labels)?, cluster).filter(|&id| id != self.path[0].0)
        };
        let mut by_queue = Vec::new();
        for victim in victims.clone() {
            if let Some(leaf) = queue_of(victim) {
                add_to(
                    &mut by_queue,
                    leaf,
                    &cluster.queues().charge(&victim.requests, cluster.node_named(&victim.node)),
                );
            }
        }
        if by_queue.is_empty() {
            return Ok(());
        }
        if !victims.clone().any(|victim| self.covers(&victim.node, cluster)) {
            return Err("it is outside the node pool on which this unit has a guarantee");
        }
        let mut more = losses.clone();
        for victim @ (leaf, charge) in &by_queue {
            for id in path(&self.accounts, *leaf) {
                add_to(&mut more.taken, id, charge);
            }
            if !more.victims.contains(victim) {
                more.victims.push(victim.clone());
            }
        }
        for (leaf, charge) in &more.victims {
            self.check_loss(*leaf, charge, &more)?;
        }
        *losses = more;
        Ok(())
    }

    /// A tree that has changed since this was made has other indices.
    fn id(&self, key: &str, cluster: &Cluster) -> Option<AccountId> {
        cluster.queues().id(key).filter(|&id| self.accounts.get(id).is_some_and(|account| account.key == key))
    }

    /// The preemptor's standing against the queue `leaf`, and the queue above that one which it is compared with.
    fn contest(&self, leaf: AccountId) -> Result<(Standing, AccountId), &'static str> {
        let sides = sides(&self.accounts, self.path[0].0, leaf).filter(|_| !self.accounts[leaf].is_parent);
        let (ours, theirs) = sides.ok_or("its queue has become a parent")?;
        let standing = self.path.iter().find(|&&(id, _)| id == ours).and_then(|&(_, standing)| standing);
        let standing = standing.ok_or("this unit's queue has no claim on its queue")?;
        for id in path(&self.accounts, leaf) {
            if self.accounts[id].queue.is_unreclaimable {
                return Err("its queue is not reclaimable");
            }
            if id == theirs {
                break;
            }
        }
        Ok((standing, theirs))
    }

    fn check_loss(&self, leaf: AccountId, charge: &Resources, losses: &Losses) -> Result<(), &'static str> {
        let (ours, side) = self.contest(leaf)?;
        let taken = |id: AccountId, name: &Name| {
            let amounts = losses.taken.iter().find(|&&(other, _)| other == id);
            i128::from(amounts.and_then(|(_, amounts)| amounts.get(name)).unwrap_or(0))
        };
        let standing = |id: AccountId| {
            self.accounts[id].standing(charge, |name, amount| i128::from(amount) - taken(id, name))
        };
        if standing(leaf) <= ours.min(Standing::Guaranteed) {
            return Err("its queue is within its guarantee");
        }
        if standing(side) <= ours {
            return Err(if ours == Standing::Share {
                "its queue is within its share"
            } else {
                "its queue is within its guarantee"
            });
        }
        let ends_below_guarantee = |id: AccountId| {
            let rows = charge
                .iter()
                .filter(|&(_, amount)| amount > 0)
                .map(|(name, _)| (name, self.accounts[id].row(name)));
            let mut below = rows
                .filter_map(|(name, row)| {
                    Some(row.settled() - taken(id, name) < row.guaranteed.filter(|&it| it > 0)?)
                })
                .peekable();
            below.peek().is_some() && below.all(|is_below| is_below)
        };
        if ours == Standing::Share && [leaf, side].into_iter().any(ends_below_guarantee) {
            return Err("its queue would be left below its guarantee");
        }
        Ok(())
    }

    /// The cost of the queue's pods of the lowest priority.
    fn cost_of_queue(&self, leaf: AccountId) -> i32 {
        let rows = || self.accounts[leaf].rows.iter().map(|(_, row)| row).filter(|row| row.settled() > 0);
        let step = |most: i128, row: &Row| (STEPS * most / row.settled()).min(STEPS);
        let over = rows()
            .filter_map(|row| Some(step(row.entitlement().filter(|&most| most < row.settled())?, row)))
            .min();
        let borrowed = || rows().filter_map(|row| Some(step(row.guaranteed?, row))).min().unwrap_or(0);
        let mut rank = over.unwrap_or_else(|| STEPS + borrowed());
        if self.limited_by != ROOT && !path(&self.accounts, leaf).any(|id| id == self.limited_by) {
            rank += 2 * STEPS + 1;
        }
        i32::MIN + 1 + rank as i32 * PRIORITIES as i32
    }
}

fn add_to(sums: &mut Vec<(AccountId, Resources)>, id: AccountId, amounts: &Resources) {
    match sums.iter_mut().find(|(other, _)| *other == id) {
        Some((_, sum)) => *sum = sum.plus(amounts),
        None => sums.push((id, amounts.clone())),
    }
}
