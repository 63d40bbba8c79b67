//! The cluster as the leader publishes it. Order is checked on this, as the leader cannot act on what it has not seen.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{fit::Occupancy, tree::Shares};
use crate::{
    objects::{Objects, PodId},
    scenario::{Amounts, Kind, Resource, Workload},
};

/// One change to what the leader publishes.
pub(crate) enum Published {
    /// A snapshot follows.
    NewLeader,
    Node {
        node: usize,
        is_cordoned: bool,
    },
    Pod {
        pod: PodId,
        node: usize,
        is_assumed: bool,
        /// It is terminating, or a victim.
        is_leaving: bool,
    },
    /// The leader has accepted a plan, whose victims and reservation follow in this batch.
    Accepted(Plan),
    /// A queue's share.
    Share(String, BTreeMap<Resource, i64>),
    Gone(PodId),
    /// A scheduler is given this lone pod.
    Assigned(PodId),
    /// Each with the leader's name for it.
    Reserved(String, Reserved),
    Unreserved(String),
    /// The end of a batch of changes.
    End,
}

/// Capacity that is reserved on one node.
pub(crate) struct Reserved {
    pub(crate) node: usize,
    pub(crate) amounts: Amounts,
    pub(crate) priority: i32,
    pub(crate) is_for_starving: bool,
    pub(crate) is_for_preemptor: bool,
    /// Whom it is for: a workload by name, or a lone pod.
    pub(crate) gang: Option<String>,
    pub(crate) pod: Option<PodId>,
    /// The index of the gang's workload or the pod's. The leader's view fills in the latter.
    pub(crate) workload: Option<usize>,
}

impl Reserved {
    /// Whether it is for the unit of this pod, which is of `workload`.
    pub(super) fn is_for(&self, pod: PodId, workload: &Workload) -> bool {
        self.pod == Some(pod) || self.gang.as_ref() == Some(&workload.name)
    }
}

/// A decision with victims.
pub(crate) struct Plan {
    /// Each with its node.
    pub(crate) pods: Vec<(PodId, usize)>,
    pub(crate) victims: Vec<PodId>,
}

/// The pods that one decision placed, with their nodes.
pub(super) struct Commit {
    pub(super) workload: usize,
    pub(super) pods: Vec<(PodId, usize)>,
}

/// The pods and reservations that the leader has published.
pub(super) struct LeaderView {
    occupancy: Occupancy,
    reserved: BTreeMap<String, Reserved>,
    /// The reservations that ended in this batch. A unit's reservation ends just before its pods are assumed.
    released: Vec<Reserved>,
    /// By lone pod that is not yet assumed: when this leader first gave it to a scheduler.
    assigned: BTreeMap<PodId, Duration>,
    /// By priority: when a preemptor's reservation last ended.
    preempted_until: BTreeMap<i32, Duration>,
    /// By workload: when it first had capacity reserved for starving.
    starving_since: BTreeMap<Option<usize>, Duration>,
    last_recheck: Duration,
    /// By pod: its workload. A pod may be gone from the API server before the leader has seen it come.
    workloads: Vec<usize>,
    /// The commit that is being published, which may have more pods to come.
    commit: Option<Commit>,
    leaving: BTreeSet<PodId>,
    /// The pods that began to leave in this batch, and are in no plan that has been taken.
    newly_leaving: BTreeSet<PodId>,
    /// The plans of this batch whose reservations have not been published yet.
    plans: Vec<Plan>,
    shares: Shares,
}

impl LeaderView {
    pub(super) fn new(objects: &Objects) -> Self {
        Self {
            occupancy: Occupancy::new(objects),
            reserved: BTreeMap::new(),
            released: Vec::new(),
            assigned: BTreeMap::new(),
            preempted_until: BTreeMap::new(),
            starving_since: BTreeMap::new(),
            last_recheck: Duration::ZERO,
            workloads: Vec::new(),
            commit: None,
            leaving: BTreeSet::new(),
            newly_leaving: BTreeSet::new(),
            plans: Vec::new(),
            shares: Shares::new(),
        }
    }

    pub(super) fn occupancy(&self) -> &Occupancy {
        &self.occupancy
    }

    pub(super) fn reserved(&self) -> Vec<&Reserved> {
        self.reserved.values().collect()
    }

    pub(super) fn shares(&self) -> &Shares {
        &self.shares
    }

    pub(super) fn is_leaving(&self, pod: PodId) -> bool {
        self.leaving.contains(&pod)
    }

    pub(super) fn workload_of(&self, pod: PodId) -> usize {
        self.workloads[pod as usize]
    }

    /// The plan that `next` is the first reservation of, without the victims that were leaving anyway.
    pub(super) fn take_plan_before(&mut self, next: &Published, objects: &Objects) -> Option<Plan> {
        let Published::Reserved(_, reserved @ Reserved { is_for_preemptor: true, .. }) = next else {
            return None;
        };
        let is_its =
            |plan: &Plan| reserved.is_for(plan.pods[0].0, objects.spec(self.workload_of(plan.pods[0].0)));
        let mut plan = self.plans.remove(self.plans.iter().position(is_its)?);
        plan.victims.retain(|pod| {
            self.newly_leaving.remove(pod) && objects.pods.get(pod).is_some_and(|it| !it.is_terminating)
        });
        Some(plan)
    }

    /// Whether the leader had already assigned `pod` when it first gave `later` to a scheduler.
    pub(super) fn was_assigned_by(&self, pod: PodId, later: PodId) -> bool {
        self.assigned.get(&pod).zip(self.assigned.get(&later)).is_some_and(|(one, other)| one <= other)
    }

    /// Whether a preemptor of a priority above this one has had capacity reserved at any time `since`.
    pub(super) fn has_had_preemptor_above(&self, priority: i32, since: Duration) -> bool {
        self.reserved.values().any(|it| it.is_for_preemptor && it.priority > priority)
            || self.preempted_until.iter().any(|(&other, &until)| other > priority && until >= since)
    }

    /// The latest time at which the leader may try a gang again. After a starving gang's reservation ends, the gang is
    /// tried again as long afterwards as the reservation lasted.
    pub(super) fn last_recheck(&self) -> Duration {
        self.last_recheck
    }

    /// The current reservations, and those that the commit's own unit has just given up.
    pub(super) fn reserved_before(&self, commit: &Commit, objects: &Objects) -> Vec<&Reserved> {
        let is_own = |it: &&Reserved| {
            it.gang.as_ref() == Some(&objects.spec(commit.workload).name)
                || commit.pods.iter().any(|&(pod, _)| it.pod == Some(pod))
        };
        self.reserved.values().chain(self.released.iter().filter(is_own)).collect()
    }

    pub(super) fn note_pod(&mut self, pod: PodId, workload: usize) {
        self.workloads.resize(self.workloads.len().max(pod as usize + 1), 0);
        self.workloads[pod as usize] = workload;
    }

    /// The commit that is complete unless `next` is part of it. Pass it to [`assume`](Self::assume).
    pub(super) fn take_commit_before(&mut self, next: &Published, objects: &Objects) -> Option<Commit> {
        let gang = match *next {
            Published::Pod { pod, is_assumed: true, .. } if !self.occupancy.has(pod) => {
                Some(self.workloads[pod as usize])
            }
            _ => None,
        };
        let gang = gang.filter(|&workload| matches!(objects.spec(workload).kind, Kind::Gang { .. }));
        self.commit.take_if(|commit| Some(commit.workload) != gang)
    }

    pub(super) fn assume(&mut self, commit: &Commit, objects: &Objects) {
        for &(pod, node) in &commit.pods {
            self.occupancy.add(pod, commit.workload, node, objects);
            self.assigned.remove(&pod);
        }
    }

    pub(super) fn apply(&mut self, seen: Published, objects: &Objects, now: Duration) {
        match seen {
            Published::NewLeader => {
                self.occupancy = Occupancy::new(objects);
                self.assigned = BTreeMap::new();
                self.leaving.clear();
                self.shares.clear();
                for reserved in std::mem::take(&mut self.reserved).values() {
                    self.note_end(reserved, now);
                }
            }
            Published::Node { node, is_cordoned } => self.occupancy.set_cordoned(node, is_cordoned),
            Published::Accepted(plan) => self.plans.push(plan),
            Published::Share(queue, share) => _ = self.shares.insert(queue, share),
            Published::Pod { pod, node, is_assumed, is_leaving } => {
                if !is_leaving {
                    self.leaving.remove(&pod);
                } else if self.leaving.insert(pod) {
                    self.newly_leaving.insert(pod);
                }
                let workload = self.workloads[pod as usize];
                if is_assumed && !self.occupancy.has(pod) {
                    self.commit.get_or_insert(Commit { workload, pods: Vec::new() }).pods.push((pod, node));
                } else {
                    self.occupancy.remove(pod, objects);
                    self.occupancy.add(pod, workload, node, objects);
                }
            }
            Published::Gone(pod) => {
                self.leaving.remove(&pod);
                self.occupancy.remove(pod, objects);
            }
            Published::Assigned(pod) => _ = self.assigned.entry(pod).or_insert(now),
            Published::Reserved(name, mut reserved) => {
                reserved.workload = reserved.workload.or(reserved.pod.map(|pod| self.workload_of(pod)));
                if reserved.is_for_starving {
                    self.starving_since.entry(reserved.workload).or_insert(now);
                }
                self.reserved.insert(name, reserved);
            }
            Published::Unreserved(name) => {
                if let Some(ended) = self.reserved.remove(&name) {
                    self.note_end(&ended, now);
                    self.released.push(ended);
                }
            }
            Published::End => {
                self.released.clear();
                self.newly_leaving.clear();
                self.plans.clear();
            }
        }
    }

    fn note_end(&mut self, reserved: &Reserved, now: Duration) {
        if reserved.is_for_preemptor {
            self.preempted_until.insert(reserved.priority, now);
        } else if reserved.is_for_starving
            && let Some(&since) = self.starving_since.get(&reserved.workload)
        {
            self.last_recheck = self.last_recheck.max(2 * now - since);
        }
    }
}
