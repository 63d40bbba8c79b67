//! What the leader does for queues, on a [`WhatIf`]: the tree, the shares and the order of units.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::queue::{PoolSpec, QueueFormat, QueueObject, QueueSpec};
use ullage_mirror::Wire;
use ullage_model::{Name, NodePool, Queue, QueuePreemption, Resources};
use ullage_proto::cache::QueueStatus;

use super::WhatIf;
use crate::{
    key::UnitKey,
    pre_enqueue::PreEnqueue,
    queue::FairOrder,
    queues::{
        backlog::{Backlog, QueueBacklog, Waiting},
        shares::Division,
        statuses,
        tally::Tally,
    },
    store::QueueSettings,
};

/// A pod that has no creation time is new, and so younger than all that have one.
const CREATED_LATER: i64 = i64::MAX / 2;

/// What waits, and in which order it is yet to be tried.
#[derive(Default)]
pub(super) struct Round {
    order: FairOrder<UnitKey>,
    /// The units that no node would help, last first.
    blocked: Vec<UnitKey>,
    backlog: Backlog,
    waiting: HashMap<UnitKey, Arc<Waiting>>,
    /// The unit that is being tried, and may since have been placed.
    current: Option<UnitKey>,
}

/// What a running cache has said of one queue, and this state cannot work out from objects.
#[derive(Default)]
pub(super) struct Reported {
    past_usage: HashMap<String, f64>,
    backlog: Resources,
}

impl WhatIf {
    /// As the cache's `--queue-formats` and `--queue-preemption`. Call it before any queue is added.
    pub fn read_queues(&mut self, formats: Vec<QueueFormat>, preemption: QueuePreemption) {
        let settings = QueueSettings { formats, preemption, ..QueueSettings::default() };
        self.objects.store.queues_mut().set_settings(settings);
    }

    /// Takes a running cache's past use of each queue. With `backlogs` it also takes what waits there, whose pods must
    /// then not be added.
    pub fn add_queue_history(&mut self, statuses: &[QueueStatus], backlogs: bool) {
        for status in statuses {
            let mut reported = Reported {
                past_usage: status.past_usage.clone().into_iter().collect(),
                ..Reported::default()
            };
            if backlogs && status.children.is_empty() {
                reported.backlog = Wire::from_wire(status.waiting.clone()).unwrap_or_default();
            }
            self.reported.insert(status.key.as_str().into(), reported);
        }
    }

    /// Adds the queues of `format` from a running cache's statuses, for a user who may not read their objects.
    pub fn add_queues_from(&mut self, statuses: &[QueueStatus], format: QueueFormat) {
        for object in statuses.iter().filter_map(object_of).filter(|it| it.format == format) {
            self.objects.store.queues_mut().set((format, object.key()), Some(object));
        }
    }

    /// The UIDs of all pending pods, oldest first.
    pub fn pending_pods(&self) -> Vec<Name> {
        let store = &self.objects.store;
        let pods = store.unit_keys().flat_map(|key| store.members(key));
        let mut pods = Vec::from_iter(pods.filter(|pod| pod.node.is_none()));
        pods.sort_by_key(|pod| (pod.created, &pod.name, &pod.uid));
        pods.into_iter().map(|pod| pod.uid.clone()).collect()
    }

    /// Starts to give out the units with these keys, which are in the order of [`queue`](Self::queue). All other pending
    /// units count towards their queues' shares.
    pub fn start_round(&mut self, keys: &[Name]) {
        self.round = Round::default();
        for (index, key) in keys.iter().enumerate() {
            let key = UnitKey::from_text(key.clone());
            let PreEnqueue::Schedulable(unit, mut order) = self.pre_enqueue(&key) else {
                self.round.blocked.insert(0, key);
                continue;
            };
            if order.created() == 0 {
                order.set_created(CREATED_LATER + index as i64);
            }
            self.round.order.insert((order, key), unit.queue_request(self.objects.cluster.queues()).as_ref());
        }
        for key in Vec::from_iter(self.objects.store.unit_keys().cloned()) {
            self.count_backlog_of(key);
        }
        self.update_shares();
    }

    /// The key of the unit that the cache would try next, given what has been placed and evicted so far.
    pub fn next_unit(&mut self) -> Option<Name> {
        if let Some(key) = self.round.current.take() {
            self.count_backlog_of(key);
        }
        let next = self.round.order.pop(self.objects.cluster.queues(), &Tally::default());
        self.round.current = self.round.blocked.pop_if(|_| next.is_none()).or(next.map(|(_, key)| key));
        self.round.current.as_ref().map(UnitKey::to_name)
    }

    /// Works out the shares again. Placing a unit leaves its queue's demand as it was, but evicting a pod does not.
    pub fn update_shares(&mut self) {
        if self.objects.store.queues().tree().is_empty() {
            return;
        }
        if let Some(key) = self.round.current.clone() {
            self.count_backlog_of(key);
        }
        let (tree, queues) = (self.objects.store.queues().tree(), self.objects.cluster.queues());
        let past_use = |key: &str, resource: &str| self.past_use(key, resource);
        let changes = Division::new(tree, queues, &self.backlogs(), &past_use).changes(queues);
        self.cluster().apply_to_queues(changes);
    }

    /// How each queue is doing, by key.
    pub fn queue_statuses(&self) -> Vec<QueueStatus> {
        let (tree, queues) = (self.objects.store.queues().tree(), self.objects.cluster.queues());
        statuses::all(tree, queues, &self.backlogs(), &|key, resource| self.past_use(key, resource))
    }

    /// Builds the tree from the objects so far, and charges the bound pods to it.
    pub(super) fn build_tree(&mut self) {
        self.objects.update_queues(Instant::now(), true);
        self.objects.unit_changes.clear();
    }

    fn count_backlog_of(&mut self, key: UnitKey) {
        if let Some(before) = self.round.waiting.remove(&key) {
            self.round.backlog.remove(&before);
        }
        if let PreEnqueue::Schedulable(unit, _) = self.pre_enqueue(&key)
            && let Some(waiting) = Waiting::of(&unit, &self.objects.cluster)
        {
            self.round.waiting.insert(key, self.round.backlog.add(waiting));
        }
    }

    fn backlogs(&self) -> HashMap<Name, QueueBacklog> {
        let mut all = self.round.backlog.by_queue(&self.objects.cluster, 0);
        for (key, reported) in self.reported.iter().filter(|(_, it)| !it.backlog.is_empty()) {
            let backlog = all.entry(key.clone()).or_default();
            backlog.amounts = backlog.amounts.plus(&reported.backlog);
        }
        all
    }

    fn past_use(&self, key: &str, resource: &str) -> f64 {
        self.reported.get(key).and_then(|it| it.past_usage.get(resource)).copied().unwrap_or(0.0)
    }
}

/// An object that gives the queue of `status`. It lacks other projects' tiers and weights of single resources.
fn object_of(status: &QueueStatus) -> Option<QueueObject> {
    let queue = Queue::from_wire(status.queue.clone().filter(|_| !status.implicit)?).ok()?;
    let name_in = |key: &str| Name::from(key.split_once('/').map_or(key, |(_, name)| name));
    let format = status.key.split_once('/').map_or(Ok(QueueFormat::Ullage), |(it, _)| it.parse()).ok()?;
    let name = name_in(&status.key);
    let namespaces = Vec::from_iter(status.namespaces.iter().map(Name::from));
    let pool =
        |it: NodePool| PoolSpec { name: it.name, node_selector: it.node_selector, ..PoolSpec::default() };
    let spec = QueueSpec {
        parent: Some(name_in(&queue.parent)).filter(|parent| !parent.is_empty()),
        // Amounts on pools keep their names.
        guaranteed: queue.guaranteed,
        reserved: queue.reserved,
        limit: queue.limit,
        pools: queue.pools.into_iter().map(pool).collect(),
        weight: status.weight,
        order: queue.order,
        default_for: match format {
            QueueFormat::Ullage => namespaces.clone(),
            QueueFormat::SchedulerPlugins => vec![name.clone()],
            _ => Vec::new(),
        },
        namespaces,
        min_runtime: Some(Duration::from_secs(status.min_runtime_seconds)),
        is_reclaimable: !queue.is_unreclaimable,
        is_closed: status.closed,
        guarantee_limits_non_preemptible: queue.guarantee_limits_non_preemptible,
        ..QueueSpec::default()
    };
    let problem = Some(status.problem.clone()).filter(|problem| !problem.is_empty());
    Some(QueueObject { format, namespace: name.clone(), name, spec, problem, ..QueueObject::default() })
}
