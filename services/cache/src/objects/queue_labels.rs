//! The [derived labels](ullage_model::derived_labels) that charge a bound pod to its queue, and that protect it for
//! the queue's minimum run time.
//!
//! The store drops most bound pods, so what is needed of each to label it again is kept here.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use ullage_k8s::{Pod, queue::QueueName};
use ullage_model::{
    Change, Name, Occupant, OccupantKind,
    derived_labels::{MIN_RUNTIME_ENDS, MIN_RUNTIME_WITHIN_ENDS, NON_PREEMPTIBLE, QUEUE},
};

use super::relabel::with_labels;
use crate::{
    cluster_state::ClusterState,
    store::{DEFAULT_QUEUE, PodStore},
    unit_change::UnitChange,
};

const KEYS: [&str; 4] = [QUEUE, NON_PREEMPTIBLE, MIN_RUNTIME_ENDS, MIN_RUNTIME_WITHIN_ENDS];

/// Dates are in Unix seconds, and pods are keyed by UID.
#[derive(Default)]
pub(crate) struct QueueLabels {
    date: i64,
    pods: HashMap<Name, BoundPod>,
    /// When minimum run times end. An entry may outlive its pod.
    timers: BTreeSet<(i64, Name)>,
}

struct BoundPod {
    scheduled: i64,
    /// `None` for most pods of a cluster that has no queues.
    naming: Option<Box<Naming>>,
}

#[derive(Default, PartialEq)]
struct Naming {
    charged: Option<Name>,
    /// These count for a pod that was bound while there were no queues, or by another scheduler of our name.
    names: Box<[QueueName]>,
    /// Empty if it is the first of ours.
    scheduler_name: Name,
    is_non_preemptible: bool,
}

impl QueueLabels {
    pub(crate) fn set_date(&mut self, date: jiff::Timestamp) {
        self.date = date.as_second();
    }

    pub(crate) fn len(&self) -> usize {
        self.pods.len()
    }

    /// Remembers a bound pod, and returns its occupant with the labels. The first queue that a pod is seen to name
    /// stays its own.
    pub(crate) fn add(&mut self, pod: &Pod, occupant: Occupant, store: &PodStore) -> Occupant {
        // Whoever can edit a pod can make it look like a DaemonSet's.
        let is_charged = pod.charged_queue.is_some() && store.is_own_scheduler_name(&pod.scheduler_name);
        if !store.is_queued(pod) && !is_charged && !self.pods.contains_key(&pod.uid) {
            return occupant;
        }
        let known = self.pods.remove(&pod.uid).map(|known| known.naming.unwrap_or_default());
        let (charged, names) = match known {
            Some(known) => (known.charged, known.names),
            None => (pod.charged_queue.clone(), pod.queue_names.clone()),
        };
        let is_first_name = store.scheduler_names().first() == Some(&pod.scheduler_name);
        let scheduler_name = if is_first_name { Name::default() } else { pod.scheduler_name.clone() };
        let naming =
            Naming { charged, names, scheduler_name, is_non_preemptible: store.is_non_preemptible(pod) };
        let naming = (naming != Naming::default()).then(|| naming.into());
        self.pods
            .insert(pod.uid.clone(), BoundPod { scheduled: pod.scheduled_at.unwrap_or(pod.created), naming });
        if store.queues().tree().is_empty() {
            return occupant;
        }
        self.labelled(&occupant, Some(pod), store).unwrap_or(occupant)
    }

    pub(crate) fn remove(&mut self, uid: &Name) {
        self.pods.remove(uid);
    }

    /// For a new tree.
    pub(crate) fn update_all(&mut self, store: &PodStore, cluster: &mut ClusterState) {
        self.timers.clear();
        self.relabel(self.pods.keys().cloned().collect(), store, cluster);
        let occupants = cluster.nodes().flat_map(|(id, _)| cluster.occupants_on(id));
        for charged in Vec::from_iter(occupants.filter_map(|it| charge_assumed(it, store))) {
            cluster.apply(Change::Occupant(charged));
        }
    }

    /// Labels the members of the gangs whose PodGroup may have changed.
    pub(crate) fn update_groups(
        &mut self,
        changes: &[UnitChange],
        store: &PodStore,
        cluster: &mut ClusterState,
    ) {
        for change in changes {
            if let UnitChange::Units(keys) = change
                && !store.queues().tree().is_empty()
            {
                let members = keys.iter().filter(|key| key.is_group()).flat_map(|key| store.members(key));
                self.relabel(members.map(|pod| pod.uid.clone()).collect(), store, cluster);
            }
        }
    }

    /// Ends the minimum run times that are up.
    pub(crate) fn expire(&mut self, store: &PodStore, cluster: &mut ClusterState) {
        let mut due = BTreeSet::new();
        while self.timers.first().is_some_and(|(date, _)| *date <= self.date) {
            due.extend(self.timers.pop_first().map(|(_, uid)| uid));
        }
        self.relabel(due, store, cluster);
    }

    fn relabel(&mut self, uids: BTreeSet<Name>, store: &PodStore, cluster: &mut ClusterState) {
        for uid in uids {
            if let Some(occupant) = cluster.occupant(&uid)
                && let Some(labelled) = self.labelled(occupant, store.pod(&uid), store)
            {
                cluster.apply(Change::Occupant(labelled));
            }
        }
    }

    /// `None` if the occupant has the right labels, or is no bound pod in a queue.
    fn labelled(&mut self, occupant: &Occupant, pod: Option<&Pod>, store: &PodStore) -> Option<Occupant> {
        let OccupantKind::BoundPod(info) = occupant.kind() else { return None };
        let bound = self.pods.get(&occupant.uid)?;
        let tree = store.queues().tree();
        let mut wanted = Vec::<(&str, Name)>::new();
        if !tree.is_empty() {
            let plain = Naming::default();
            let naming = bound.naming.as_deref().unwrap_or(&plain);
            let key = naming.charged.clone().unwrap_or_else(|| {
                let of_group =
                    pod.and_then(|pod| store.group_of(pod)).into_iter().flat_map(|it| &it.terms.queue_names);
                let scheduler_name = Some(&naming.scheduler_name).filter(|name| !name.is_empty());
                let scheduler_name =
                    scheduler_name.or(store.scheduler_names().first()).map_or("", Name::as_str);
                tree.queue_for(of_group.chain(&naming.names), &info.namespace, scheduler_name)
                    .unwrap_or(DEFAULT_QUEUE)
            });
            let times = tree.get(&key).map(|node| node.min_runtimes()).unwrap_or_default();
            for (label, time) in [MIN_RUNTIME_ENDS, MIN_RUNTIME_WITHIN_ENDS].into_iter().zip(times) {
                let end = bound.scheduled.saturating_add_unsigned(time.as_secs());
                if time > Duration::ZERO && self.date < end {
                    wanted.push((label, end.to_string().into()));
                    self.timers.insert((end, occupant.uid.clone()));
                }
            }
            if pod.map_or(naming.is_non_preemptible, |pod| store.is_non_preemptible(pod)) {
                wanted.push((NON_PREEMPTIBLE, "true".into()));
            }
            wanted.push((QUEUE, key));
        }
        let labelled = with_labels(occupant, &KEYS, wanted);
        if tree.is_empty() || info.created == bound.scheduled {
            return labelled;
        }
        // A victim's run time is judged by this date, and a borrower may have waited for days.
        let mut occupant = labelled.unwrap_or_else(|| occupant.clone());
        Arc::make_mut(occupant.pod.as_mut()?).created = bound.scheduled;
        Some(occupant)
    }
}

/// A pod that was assumed while there were no queues, with the queue that it will have once it is bound.
fn charge_assumed(occupant: &Occupant, store: &PodStore) -> Option<Occupant> {
    let (OccupantKind::AssumedPod(info), tree) = (occupant.kind(), store.queues().tree()) else {
        return None;
    };
    if tree.is_empty() || info.labels.contains_key(QUEUE) {
        return None;
    }
    let pod = store.pod(&occupant.uid).filter(|pod| store.is_queued(pod))?;
    let of_group = store.group_of(pod).into_iter().flat_map(|it| &it.terms.queue_names);
    let key = tree.queue_for(of_group.chain(&pod.queue_names), &pod.namespace, &pod.scheduler_name);
    let opt_out = store.is_non_preemptible(pod).then(|| (NON_PREEMPTIBLE, "true".into()));
    with_labels(occupant, &KEYS, opt_out.into_iter().chain([(QUEUE, key.unwrap_or(DEFAULT_QUEUE))]).collect())
}
