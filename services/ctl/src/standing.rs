//! A unit's standing in its queue, which other queues have borrowed what it lacks, and why their pods stay.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fmt,
};

use serde::Serialize;
use ullage_mesh::clip;
use ullage_model::{
    BudgetUse, Cluster, Horizon, Losses, Name, NodeId, NodePool, Occupant, PodInfo, Preemption, Preemptor,
    QueuePreemption, QueueRequest, Resources, Standing, TakeBack, Unit, derived_labels,
};

use crate::output::{Amounts, Table, age, amounts_of, counted, listed_amounts};

/// How many borrowers are printed, and how many obstacles of each.
const MAX_BORROWERS: usize = 10;
const MAX_OBSTACLES: usize = 5;

/// How a unit stands in its queue.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InQueue {
    #[serde(skip)]
    queue: Name,
    /// With the unit's minimum counted as used.
    #[serde(serialize_with = "standing_in_json")]
    standing: Standing,
    /// The limit that the unit's minimum would pass.
    over_limit: Option<String>,
    /// Why the unit may preempt no other queue's pods, whichever they are.
    no_take_back: Option<String>,
    /// Those that have borrowed the most come first. Empty unless the unit waits for capacity.
    borrowers: Vec<Borrower>,
    /// What is free or may be preempted would be enough, if it were on the right nodes.
    fragmented: bool,
}

/// Another queue that is beyond its guarantee, with pods on nodes that the unit could use.
#[derive(Serialize)]
struct Borrower {
    queue: Name,
    /// What it uses beyond its guarantee, of the resources that the unit lacks.
    borrowed: Amounts,
    /// How many of its pods the unit could preempt.
    preemptible: usize,
    obstacles: Vec<Obstacle>,
}

/// Why some of a borrower's pods cannot be preempted.
#[derive(Serialize)]
struct Obstacle {
    why: String,
    pods: usize,
    /// When the first of their minimum run times ends.
    until: Option<jiff::Timestamp>,
}

/// Why one pod cannot be preempted, and for a minimum run time its end in Unix seconds.
type Kept = (String, Option<i64>);
type RunningPod<'a> = (&'a Occupant, &'a PodInfo);

impl InQueue {
    /// `None` if the unit is in no queue. `lacking` is what the nodes are short of, if the unit waits.
    pub(crate) fn new(unit: &Unit, lacking: Option<&Resources>, cluster: &Cluster) -> Option<Self> {
        let request = unit.queue_request(cluster.queues())?;
        let standing = unit.standing(cluster)?;
        let over = unit.check_limits(&request, Horizon::AfterTermination, cluster).err();
        let mut this = Self {
            queue: request.queue.clone(),
            standing,
            over_limit: over.as_ref().map(ToString::to_string),
            no_take_back: None,
            borrowers: Vec::new(),
            fragmented: false,
        };
        // No other queue is to blame for the queue's own limit, and only those below a parent are for its limit.
        let limited_by = over.as_ref().map(|over| &over.queue).filter(|queue| !queue.is_empty());
        let Some(lacking) = lacking.filter(|_| limited_by != Some(&request.queue)) else { return Some(this) };
        let is_over =
            |name: &str| over.as_ref().is_some_and(|it| NodePool::resource_of(&it.resource) == name);
        let wanted = request.amounts.filter(|name, _| lacking.get(name).is_some() || is_over(name));

        let take_backs = unit.take_backs(&request, cluster);
        let is_usable =
            |id| unit.members.iter().any(|it| cluster.check_static_filters(it.spec(), id).is_ok());
        let nodes = Vec::from_iter(cluster.nodes().map(|(id, _)| id).filter(|&id| is_usable(id)));
        let mut search =
            Search { unit, take_backs, cluster, budgets: BudgetUse::default(), freed: Vec::new() };
        for (queue, pods) in search.borrowing_pods(&request, &wanted, &nodes) {
            if limited_by.is_none_or(|parent| cluster.queues().path(queue).any(|above| above == parent)) {
                this.borrowers.push(search.borrower(queue, &pods, &wanted));
            }
        }
        this.borrowers.sort_by_cached_key(|it| Reverse(Vec::from_iter(it.borrowed.values().copied())));
        if search.take_backs.is_empty() && !this.borrowers.is_empty() {
            this.no_take_back = Some(why_no_take_back(unit, &request, standing, cluster).into());
        }
        let freed = Resources::total(search.freed);
        let is_enough = |(name, amount): (&Name, i64)| {
            let free: i128 = nodes.iter().map(|&id| cluster.signed_free(id, name).max(0)).sum();
            free + i128::from(freed.get(name).unwrap_or(0)) >= amount.into()
        };
        this.fragmented = over.is_none() && !freed.is_empty() && wanted.iter().all(is_enough);
        Some(this)
    }
}

/// Whether a limit refuses the unit now. Its message then says so, and what the nodes lack is beside the point.
pub(crate) fn is_over_limit(unit: &Unit, cluster: &Cluster) -> bool {
    let request = unit.queue_request(cluster.queues());
    request.is_some_and(|request| unit.check_limits(&request, Horizon::Now, cluster).is_err())
}

fn why_no_take_back(
    unit: &Unit,
    request: &QueueRequest,
    standing: Standing,
    cluster: &Cluster,
) -> &'static str {
    let preemption = cluster.queues().get(&request.queue).map(|queue| queue.preemption);
    if preemption == Some(QueuePreemption::Off) {
        "the cache has --queue-preemption=off"
    } else if unit.preemption == Preemption::Never {
        "its preemptionPolicy is Never, or preemption is turned off"
    } else if unit.members.iter().any(|it| it.labels.contains_key(derived_labels::NO_TAKE_BACK)) {
        "pods like it took capacity back and were then preempted themselves, so it waits for the cluster to change"
    } else if standing == Standing::Over {
        "its queue would be over its share"
    } else {
        "its queue would be beyond its guarantee, and the cache has --queue-preemption=guaranteed"
    }
}

/// Tries other queues' pods as victims, by the rules that the engine plans by.
struct Search<'a> {
    unit: &'a Unit,
    take_backs: Vec<TakeBack>,
    cluster: &'a Cluster,
    /// What the pods that may be preempted would use of their budgets, and their requests.
    budgets: BudgetUse,
    freed: Vec<&'a Resources>,
}

impl<'a> Search<'a> {
    /// By queue: the pods on `nodes` that use something `wanted`, and that no guarantee covers against the unit.
    fn borrowing_pods(
        &self,
        request: &QueueRequest,
        wanted: &Resources,
        nodes: &[NodeId],
    ) -> BTreeMap<&'a Name, Vec<RunningPod<'a>>> {
        let (cluster, queues) = (self.cluster, self.cluster.queues());
        let mut by_queue = BTreeMap::<_, Vec<_>>::new();
        for &id in nodes {
            let node = cluster.node(id);
            let mut pools = self.take_backs.iter().filter_map(TakeBack::pool);
            let has_pool_guarantee = pools.any(|pool| node.is_some_and(|node| pool.contains(node)));
            let covered = if has_pool_guarantee { Standing::PoolGuaranteed } else { Standing::Guaranteed };
            for occupant in cluster.occupants_on(id) {
                if let Some(pod) =
                    occupant.pod_info().filter(|pod| !pod.is_terminating() && !pod.is_nominated)
                    && let Some(queue) = derived_labels::queue_of(&pod.labels)
                    && *queue != request.queue
                    && wanted.iter().any(|(name, _)| occupant.requests.get(name) > Some(0))
                    && queues.standing_of_running(queue, &queues.charge(&occupant.requests, node))
                        > Some(covered)
                {
                    by_queue.entry(queue).or_default().push((occupant, pod));
                }
            }
        }
        for pods in by_queue.values_mut() {
            pods.sort_by_key(|(occupant, _)| &occupant.uid);
        }
        by_queue
    }

    fn borrower(&mut self, queue: &Name, pods: &[RunningPod<'a>], wanted: &Resources) -> Borrower {
        let queues = self.cluster.queues();
        let given = queues.get(queue).map(|it| it.guaranteed.max(&it.reserved)).unwrap_or_default();
        let beyond = queues.usage(queue).allocated.minus(&given);
        let mut borrowed = beyond.filter(|name, _| wanted.get(name).is_some());
        if borrowed.is_empty() {
            borrowed = beyond.filter(|name, _| wanted.get(NodePool::resource_of(name)).is_some());
        }
        let mut borrower = Borrower {
            queue: queue.clone(),
            borrowed: amounts_of(&borrowed),
            preemptible: 0,
            obstacles: Vec::new(),
        };
        if self.take_backs.is_empty() {
            return borrower;
        }
        let mut losses = vec![Losses::default(); self.take_backs.len()];
        let (mut evicted, mut gangs) = (HashSet::new(), BTreeMap::new());
        let mut obstacles = BTreeMap::<String, (usize, Option<i64>)>::new();
        for &(occupant, pod) in pods {
            let is_gone = |uid: &Name| *uid == occupant.uid || evicted.contains(uid);
            let outcome = if let Some(outcome) = gangs.get(&pod.gang) {
                Result::clone(outcome)
            } else if pod.gang.is_empty() || self.cluster.can_lose(&pod.gang, is_gone) {
                self.preempt(&[(occupant, pod)], &mut losses)
            } else {
                let members = Vec::from_iter(self.cluster.gang_members(&pod.gang));
                let rest =
                    Vec::from_iter(members.iter().copied().filter(|(it, _)| !evicted.contains(&it.uid)));
                let outcome = match members.iter().find_map(|(_, member)| member.minimum_protected_by()) {
                    Some(key) if !self.unit.may_evict_whole(&pod.gang, &members) => Err(opted_out(key)),
                    _ => self.preempt(&rest, &mut losses),
                };
                gangs.entry(&pod.gang).or_insert(outcome).clone()
            };
            match outcome {
                Ok(()) => {
                    evicted.insert(&occupant.uid);
                    self.freed.push(&occupant.requests);
                }
                Err((why, end)) => {
                    let (count, first_end) = obstacles.entry(why).or_default();
                    (*count, *first_end) = (*count + 1, end.into_iter().chain(*first_end).min());
                }
            }
        }
        borrower.preemptible = evicted.len();
        for (why, (pods, end)) in obstacles {
            let until = end.and_then(|end| jiff::Timestamp::from_second(end).ok());
            borrower.obstacles.push(Obstacle { why, pods, until });
        }
        borrower.obstacles.sort_by_key(|it| Reverse(it.pods));
        borrower
    }

    /// Counts pods that go together as victims, on the first ground that allows it. `losses` has one for each ground.
    fn preempt(&mut self, pods: &[RunningPod], losses: &mut [Losses]) -> Result<(), Kept> {
        let mut outcome = Ok(());
        for (take_back, losses) in self.take_backs.iter().zip(losses) {
            match self.check(pods, take_back, losses) {
                Ok(used) => {
                    self.budgets.add(&used);
                    return Ok(());
                }
                Err(kept) => outcome = outcome.and(Err(kept)),
            }
        }
        outcome
    }

    /// Names a lasting obstacle before a minimum run time, whose end would then not help.
    fn check(
        &self,
        pods: &[RunningPod],
        take_back: &TakeBack,
        losses: &mut Losses,
    ) -> Result<BudgetUse, Kept> {
        let (unit, cluster) = (self.unit, self.cluster);
        let mut more = losses.clone();
        take_back
            .try_add(&mut more, pods.iter().map(|pod| pod.0), cluster)
            .map_err(|why| (why.into(), None))?;
        let (mut used, mut last_end) = (BudgetUse::default(), None);
        for &(occupant, pod) in pods {
            if let Some((_, key)) = pod.protection().filter(|&(below, _)| unit.priority < below) {
                return Err(opted_out(key));
            }
            used.add(&BudgetUse::of(pod, cluster).ok_or(("it has several disruption budgets".into(), None))?);
            if !used.is_allowed_after(&[&self.budgets])
                && let Some((key, _)) = cluster.budgets_used_by(pod).next()
            {
                return Err((format!("the disruption budget {key} allows no more"), None));
            }
            match pod.labels.get(derived_labels::MIN_RUNTIME_ENDS).and_then(|end| end.parse::<i64>().ok()) {
                Some(end) => last_end = last_end.max(Some(end)),
                None => {
                    let preemptor = Preemptor::new(unit, Some(take_back));
                    preemptor.victim_priority(occupant, cluster).map_err(|why| (why.into(), None))?;
                }
            }
        }
        if last_end.is_some() {
            return Err(("it has not had its minimum run time".into(), last_end));
        }
        *losses = more;
        Ok(used)
    }
}

fn opted_out(key: &Name) -> Kept {
    (format!("it is protected by {key}"), None)
}

fn standing_in_json<S: serde::Serializer>(standing: &Standing, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(match standing {
        Standing::PoolGuaranteed => "pool-guaranteed",
        Standing::Guaranteed => "guaranteed",
        Standing::Share => "share",
        _ => "over",
    })
}

impl fmt::Display for InQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The unit's message names a limit.
        if self.over_limit.is_none() {
            writeln!(f, "With it, the queue {} would be {}.", clip(&self.queue), self.standing)?;
        }
        if self.borrowers.is_empty() {
            return Ok(());
        }
        let shown = self.borrowers.iter().take(MAX_BORROWERS);
        if let Some(why) = &self.no_take_back {
            writeln!(f, "It cannot take back what other queues have borrowed, because {why}:")?;
            let row = |it: &Borrower| [it.queue.to_string(), listed_amounts(it.borrowed.iter())];
            write!(f, "{}", Table::new(["QUEUE", "BORROWED"], shown.map(row)))?;
        } else {
            writeln!(f, "Other queues have borrowed what it needs:")?;
            let heads = ["QUEUE", "BORROWED", "PODS", "CAN IT BE PREEMPTED?"];
            write!(f, "{}", Table::new(heads, shown.flat_map(Borrower::rows)))?;
        }
        if self.borrowers.len() > MAX_BORROWERS {
            writeln!(f, "And {}: see -o json.", counted(self.borrowers.len() - MAX_BORROWERS, "more queue"))?;
        }
        if self.fragmented {
            writeln!(
                f,
                "What is free or can be preempted is enough in all, but in fragments that do not fit it."
            )?;
        } else if self.borrowers.iter().any(|it| it.preemptible > 0) {
            writeln!(f, "The pods that can be preempted would free too little, so none is.")?;
        }
        Ok(())
    }
}

impl Borrower {
    fn rows(&self) -> Vec<[String; 4]> {
        let row = |pods: usize, answer: String| [String::new(), String::new(), pods.to_string(), answer];
        let mut rows = Vec::from_iter((self.preemptible > 0).then(|| row(self.preemptible, "yes".into())));
        for Obstacle { why, pods, until } in self.obstacles.iter().take(MAX_OBSTACLES) {
            let end = until.map(|until| {
                let left = until.duration_since(jiff::Timestamp::now()).as_secs().max(0).unsigned_abs();
                format!("; the first ends in {}, at {until}", age(left))
            });
            rows.push(row(*pods, format!("no: {why}{}", end.unwrap_or_default())));
        }
        if let Some(first) = rows.first_mut() {
            (first[0], first[1]) = (self.queue.to_string(), listed_amounts(self.borrowed.iter()));
        }
        rows
    }
}
