//! Says when a ResourceQuota would refuse the members that a gang lacks, and keeps that up to date.
//!
//! A refused pod leaves no object, so the members that exist stand for those that do not.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Condition, Pod};
use ullage_model::{Name, Quorum};

use crate::{
    key::UnitKey,
    reason::Reason,
    store::{PodStore, role_of},
    unit_pods::UnitPods,
};

/// A quota's status changes with every pod of its namespace, so its changes are collected for this long.
const PERIOD: Duration = Duration::from_secs(1);

/// The gangs whose pods wait for missing members.
#[derive(Debug, Default)]
pub(super) struct MissingMembers {
    /// By namespace.
    gangs: BTreeMap<Name, BTreeSet<UnitKey>>,
    /// The namespaces of `gangs` in which a quota has changed.
    changed: BTreeSet<Name>,
    not_before: Option<Instant>,
}

impl MissingMembers {
    /// Adds what the quotas say to those of a gang's `conditions` that are for missing members.
    pub(super) fn explain<'a>(
        &mut self,
        key: &UnitKey,
        conditions: impl Iterator<Item = &'a mut Condition>,
        pods: &UnitPods,
        store: &PodStore,
    ) {
        let Some(namespace) = key.namespace_of_group() else { return };
        let mut conditions =
            conditions.filter(|it| Reason::of(it) == Some(Reason::MissingMembers)).peekable();
        if conditions.peek().is_none() {
            if self.gangs.get_mut(namespace).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.gangs.remove(namespace);
                self.changed.remove(namespace);
            }
            return;
        }
        self.gangs.entry(namespace.into()).or_default().insert(key.clone());
        if let Some(refusal) = refusal(namespace, pods, store) {
            for condition in conditions {
                condition.message = ullage_mesh::clip(&format!("{}; {refusal}", condition.message)).into();
            }
        }
    }

    pub(super) fn quota_changed(&mut self, namespace: Name) {
        if self.gangs.contains_key(&namespace) {
            self.changed.insert(namespace);
        }
    }

    /// The gangs whose message may be out of date.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<UnitKey> {
        if self.changed.is_empty() || self.not_before.is_some_and(|due| now < due) {
            return Vec::new();
        }
        self.not_before = Some(now + PERIOD);
        let changed = std::mem::take(&mut self.changed);
        changed.iter().filter_map(|namespace| self.gangs.get(namespace)).flatten().cloned().collect()
    }
}

/// Which quota has no room for one more member, if any.
fn refusal(namespace: &str, pods: &UnitPods, store: &PodStore) -> Option<String> {
    store.resource_quotas().of(namespace).next()?;
    let absent = pods.shortfall().remaining_after(pods.pending.iter().map(|pod| role_of(pod)));
    // Members with scheduling gates have been admitted already.
    if pods.gated > 0 && pods.gated >= absent.members {
        return None;
    }
    for like in typical_members(pods, &absent).into_iter().map(Some).chain([None]) {
        for quota in store.resource_quotas().of(namespace) {
            let exceeded = quota.exceeded_by(like);
            if !exceeded.is_empty() {
                let like = like.map(|pod| format!(" like {}", pod.name)).unwrap_or_default();
                let (name, amounts) = (&quota.name, exceeded.join("; "));
                return Some(format!("another pod{like} would exceed ResourceQuota {name} ({amounts})"));
            }
        }
    }
    None
}

/// One member of each of the commonest sizes, among those of the roles that are short. A gang has no second head.
fn typical_members<'a>(pods: &UnitPods<'a>, absent: &Quorum) -> Vec<&'a Pod> {
    let mut sizes = HashMap::<_, (&Pod, usize)>::default();
    for pod in pods.pending.iter().copied().chain(pods.on_nodes()) {
        if !pod.is_head && (absent.roles.is_empty() || absent.roles.contains_key(role_of(pod))) {
            sizes.entry((&pod.spec().requests, &pod.limits)).or_insert((pod, 0)).1 += 1;
        }
    }
    let most = sizes.values().map(|&(_, count)| count).max();
    let mut typical = Vec::from_iter(sizes.values().filter(|it| Some(it.1) == most).map(|&(pod, _)| pod));
    typical.sort_unstable_by_key(|pod| &pod.name);
    typical
}
