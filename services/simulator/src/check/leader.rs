//! The cluster as the leader publishes it. Order is judged on this, as the leader cannot act on what it has not seen.

use std::collections::BTreeMap;

use super::fit::Occupancy;
use crate::{
    kubernetes::{Objects, PodId},
    scenario::{Amounts, Kind},
};

/// One change to what the leader publishes.
pub(crate) enum Seen {
    /// A snapshot follows.
    NewLeader,
    Node {
        node: usize,
        is_cordoned: bool,
    },
    Pod {
        pod: PodId,
        node: usize,
        is_held: bool,
    },
    Gone(PodId),
    /// Each with the leader's name for it.
    Reserved(String, Reserved),
    Unreserved(String),
    /// There are no more for now.
    End,
}

/// Capacity that is kept on one node.
pub(crate) struct Reserved {
    pub(crate) node: usize,
    pub(crate) amounts: Amounts,
    pub(crate) priority: i32,
    pub(crate) is_for_starving: bool,
    /// Whom it is for: a workload by name, or a lone pod.
    pub(crate) gang: Option<String>,
    pub(crate) pod: Option<PodId>,
}

/// The pods that one decision placed, with their nodes.
pub(super) struct Commit {
    pub(super) workload: usize,
    pub(super) pods: Vec<(PodId, usize)>,
}

pub(super) struct LeaderView {
    occupancy: Occupancy,
    reserved: BTreeMap<String, Reserved>,
    /// What has just been given up. A unit's reservation ends just before its pods are held.
    released: Vec<Reserved>,
    /// By pod: its workload. A pod may be gone from the API server before the leader has seen it come.
    workloads: Vec<usize>,
    /// It may have more pods to come.
    commit: Option<Commit>,
}

impl LeaderView {
    pub(super) fn new(objects: &Objects) -> Self {
        Self {
            occupancy: Occupancy::new(objects),
            reserved: BTreeMap::new(),
            released: Vec::new(),
            workloads: Vec::new(),
            commit: None,
        }
    }

    pub(super) fn occupancy(&self) -> &Occupancy {
        &self.occupancy
    }

    pub(super) fn reserved(&self) -> Vec<&Reserved> {
        self.reserved.values().collect()
    }

    /// With what the commit's own unit had.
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

    /// The commit that is complete unless `next` is part of it. It must be [held](Self::hold).
    pub(super) fn take_commit_before(&mut self, next: &Seen, objects: &Objects) -> Option<Commit> {
        let gang = match *next {
            Seen::Pod { pod, is_held: true, .. } if !self.occupancy.has(pod) => {
                Some(self.workloads[pod as usize])
            }
            _ => None,
        };
        let gang = gang.filter(|&workload| matches!(objects.spec(workload).kind, Kind::Gang { .. }));
        self.commit.take_if(|commit| Some(commit.workload) != gang)
    }

    pub(super) fn hold(&mut self, commit: &Commit, objects: &Objects) {
        for &(pod, node) in &commit.pods {
            self.occupancy.add(pod, commit.workload, node, objects);
        }
    }

    pub(super) fn apply(&mut self, seen: Seen, objects: &Objects) {
        match seen {
            Seen::NewLeader => (self.occupancy, self.reserved) = (Occupancy::new(objects), BTreeMap::new()),
            Seen::Node { node, is_cordoned } => self.occupancy.set_cordoned(node, is_cordoned),
            Seen::Pod { pod, node, is_held } => {
                let workload = self.workloads[pod as usize];
                if is_held && !self.occupancy.has(pod) {
                    self.commit.get_or_insert(Commit { workload, pods: Vec::new() }).pods.push((pod, node));
                } else {
                    self.occupancy.remove(pod, objects);
                    self.occupancy.add(pod, workload, node, objects);
                }
            }
            Seen::Gone(pod) => self.occupancy.remove(pod, objects),
            Seen::Reserved(name, reserved) => _ = self.reserved.insert(name, reserved),
            Seen::Unreserved(name) => self.released.extend(self.reserved.remove(&name)),
            Seen::End => self.released.clear(),
        }
    }
}
