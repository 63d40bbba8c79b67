//! The [derived labels](ullage_model::derived_labels) that say whether a bound pod may be preempted.
//!
//! They depend on the pod, on its PriorityClass, PodGroup and disruption budgets, and on the date. The store drops most
//! bound pods, so what is needed of each to label it again is kept here.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use ullage_k8s::{Pod, Protection, Readiness};
use ullage_model::{
    Change, Cluster, Name, Occupant, OccupantKind, PodInfo,
    derived_labels::{EXEMPT_FROM_BUDGETS, MINIMUM_PROTECTED_BY, PROTECTED_BELOW, PROTECTED_BY, STUCK},
};

use super::relabel::with_labels;
use crate::{cluster_state::ClusterState, store::PodStore, unit_change::UnitChange};

const KEYS: [&str; 5] = [EXEMPT_FROM_BUDGETS, MINIMUM_PROTECTED_BY, PROTECTED_BELOW, PROTECTED_BY, STUCK];
/// A kubelet needs some seconds after the grace period to kill a pod and unmount its volumes.
const STUCK_AFTER_SECONDS: i64 = 20;

/// Dates are in Unix seconds, and pods are keyed by UID. A plain pod that is Ready is in none of the tables.
#[derive(Default)]
pub(crate) struct VictimLabels {
    date: i64,
    /// The pods that have a protection, or a PriorityClass that could get one.
    protectable: HashMap<Name, Protectable>,
    unready: HashMap<Name, Readiness>,
    /// The terminating pods, with the dates from which they count as stuck.
    stuck_at: HashMap<Name, i64>,
    /// By name: the PriorityClasses that have protections.
    classes: HashMap<Name, Vec<Protection>>,
    /// The keys of the budgets that let pods go which are not Ready.
    exempting_budgets: HashSet<Name>,
    /// When each pod's labels next change by themselves, and the same in order.
    timer_of: HashMap<Name, i64>,
    timers: BTreeSet<(i64, Name)>,
}

struct Protectable {
    class: Name,
    own: Box<[Protection]>,
    scheduled: i64,
}

impl VictimLabels {
    pub(crate) fn set_date(&mut self, date: jiff::Timestamp) {
        self.date = date.as_second();
    }

    /// Remembers a bound pod, and returns its occupant with the labels.
    pub(crate) fn add(
        &mut self,
        pod: &Pod,
        occupant: Occupant,
        store: &PodStore,
        cluster: &Cluster,
    ) -> Occupant {
        let uid = || pod.uid.clone();
        self.remove(&pod.uid);
        if pod.terminating {
            self.stuck_at.extend(pod.grace_ends.map(|end| (uid(), end.saturating_add(STUCK_AFTER_SECONDS))));
        } else {
            if pod.readiness != Readiness::Ready {
                self.unready.insert(uid(), pod.readiness);
            }
            if !pod.protections.is_empty() || !pod.priority_class.is_empty() {
                let (class, own) = (pod.priority_class.clone(), pod.protections.as_slice().into());
                let scheduled = pod.scheduled_at.unwrap_or(pod.created);
                self.protectable.insert(uid(), Protectable { class, own, scheduled });
            }
        }
        self.labelled(&occupant, Some(pod), store, cluster).unwrap_or(occupant)
    }

    pub(crate) fn remove(&mut self, uid: &Name) {
        self.protectable.remove(uid);
        self.unready.remove(uid);
        self.stuck_at.remove(uid);
        self.set_timer(uid, None);
    }

    pub(crate) fn set_class(
        &mut self,
        name: &Name,
        protections: Vec<Protection>,
        store: &PodStore,
        cluster: &mut ClusterState,
    ) {
        if self.classes.get(name).map_or(&[][..], Vec::as_slice) == protections {
            return;
        }
        if protections.is_empty() {
            self.classes.remove(name);
        } else {
            self.classes.insert(name.clone(), protections);
        }
        let pods = self.protectable.iter().filter(|(_, pod)| pod.class == *name);
        self.relabel(pods.map(|(uid, _)| uid.clone()).collect(), store, cluster);
    }

    /// Applies the budget to the cluster too, since the pods that it covered and those that it covers both matter.
    pub(crate) fn set_budget(
        &mut self,
        budget: ullage_k8s::Budget,
        store: &PodStore,
        cluster: &mut ClusterState,
    ) {
        let ullage_k8s::Budget { key, model, exempts_unready } = budget;
        let has_new_policy = if exempts_unready {
            self.exempting_budgets.insert(key.clone())
        } else {
            self.exempting_budgets.remove(&key)
        };
        let has_new_selector =
            cluster.budget(&key).map(|it| &it.selector) != model.as_ref().map(|it| &it.selector);
        let may_change_labels = (has_new_policy || has_new_selector) && !self.unready.is_empty();
        let unready_under = |cluster: &Cluster| {
            let pods = if may_change_labels { cluster.candidates_for_budget(&key) } else { Vec::new() };
            Vec::from_iter(
                pods.iter().map(|pod| &pod.uid).filter(|uid| self.unready.contains_key(*uid)).cloned(),
            )
        };
        let before = unready_under(cluster);
        cluster.apply(Change::Budget(key.clone(), model));
        let uids = before.into_iter().chain(unready_under(cluster)).collect();
        self.relabel(uids, store, cluster);
    }

    /// Labels the members of the gangs whose PodGroup, or its priority, may have changed.
    pub(crate) fn update_groups(
        &mut self,
        changes: &[UnitChange],
        store: &PodStore,
        cluster: &mut ClusterState,
    ) {
        for change in changes {
            if let UnitChange::Units(keys) = change {
                let members = keys.iter().filter(|key| key.is_group()).flat_map(|key| store.members(key));
                self.relabel(members.map(|pod| pod.uid.clone()).collect(), store, cluster);
            }
        }
    }

    /// Ends the protections whose time is up, and marks the pods that have become stuck.
    pub(crate) fn expire(&mut self, store: &PodStore, cluster: &mut ClusterState) {
        let due = self.timers.iter().take_while(|(date, _)| *date <= self.date);
        self.relabel(due.map(|(_, uid)| uid.clone()).collect(), store, cluster);
    }

    fn relabel(&mut self, uids: BTreeSet<Name>, store: &PodStore, cluster: &mut ClusterState) {
        for uid in uids {
            if let Some(occupant) = cluster.occupant(&uid)
                && let Some(labelled) = self.labelled(occupant, store.pod(&uid), store, cluster)
            {
                cluster.apply(Change::Occupant(labelled));
            }
        }
    }

    /// Also sets the pod's timer. `None` if the occupant has the right labels, or is no bound pod.
    fn labelled(
        &mut self,
        occupant: &Occupant,
        pod: Option<&Pod>,
        store: &PodStore,
        cluster: &Cluster,
    ) -> Option<Occupant> {
        let OccupantKind::BoundPod(info) = occupant.kind() else { return None };
        let uid = &occupant.uid;
        let mut wanted = Vec::<(&str, Name)>::new();
        let timer = match self.stuck_at.get(uid) {
            Some(&date) if date <= self.date => {
                wanted.push((STUCK, "true".into()));
                None
            }
            Some(&date) => Some(date),
            None => {
                if self.is_exempt_from_budgets(uid, info, cluster) {
                    wanted.push((EXEMPT_FROM_BUDGETS, "true".into()));
                }
                let protections = self.protections(uid, pod, store);
                add_protections(protections.iter().map(|(it, _)| it), info, &mut wanted);
                protections.iter().filter_map(|&(_, end)| end).min()
            }
        };
        self.set_timer(uid, timer);

        with_labels(occupant, &KEYS, wanted)
    }

    /// False for a pod that no budget covers, so that its start causes no change in schedulers' mirrors.
    fn is_exempt_from_budgets(&self, uid: &Name, pod: &PodInfo, cluster: &Cluster) -> bool {
        let Some(&readiness) = self.unready.get(uid) else { return false };
        let mut budgets = cluster.budgets_of(pod);
        let Some((key, _)) = budgets.next() else { return false };
        // The Eviction API refuses a running pod that has several budgets, before it looks at readiness.
        readiness == Readiness::Pending || budgets.next().is_none() && self.exempting_budgets.contains(key)
    }

    /// The protections that are in force, each with the date on which it ends.
    fn protections(&self, uid: &Name, pod: Option<&Pod>, store: &PodStore) -> Vec<(Protection, Option<i64>)> {
        let (own, of_class, scheduled) = match self.protectable.get(uid) {
            Some(it) => (&it.own[..], self.classes.get(&it.class), it.scheduled),
            None => (&[][..], None, 0),
        };
        let of_group = pod.map(|pod| store.group_protections(pod)).unwrap_or_default();
        let inherited = of_class.into_iter().flatten().chain(&of_group);
        let mut in_force = Vec::new();
        for protection in own.iter().chain(inherited.filter(|it| own.iter().all(|own| own.key != it.key))) {
            let end = protection.seconds.map(|seconds| scheduled.saturating_add(seconds));
            if protection.below > i32::MIN && end.is_none_or(|end| self.date < end) {
                in_force.push((*protection, end));
            }
        }
        in_force
    }

    fn set_timer(&mut self, uid: &Name, date: Option<i64>) {
        if let Some(old) = self.timer_of.remove(uid) {
            self.timers.remove(&(old, uid.clone()));
        }
        if let Some(date) = date {
            self.timer_of.insert(uid.clone(), date);
            self.timers.insert((date, uid.clone()));
        }
    }
}

/// Adds the labels for the strongest of `protections`. A pod outside a gang is its own minimum.
fn add_protections<'a>(
    protections: impl Iterator<Item = &'a Protection>,
    pod: &PodInfo,
    labels: &mut Vec<(&'static str, Name)>,
) {
    let (for_minimum, for_pod): (Vec<&Protection>, Vec<_>) =
        protections.partition(|it| it.is_for_minimum && !pod.gang.is_empty());
    if let Some(protection) = for_minimum.first() {
        labels.push((MINIMUM_PROTECTED_BY, Name::new_static(protection.key)));
    }
    if let Some(protection) = for_pod.iter().max_by_key(|it| it.below) {
        labels.push((PROTECTED_BELOW, protection.below.to_string().into()));
        labels.push((PROTECTED_BY, Name::new_static(protection.key)));
    }
}
