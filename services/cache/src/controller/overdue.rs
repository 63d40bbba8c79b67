//! Chooses the backfilled pods to evict: those that have outlived their estimates, and alone hold a starving unit up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;
use ullage_model::{Cluster, Name, Preemptor, Unit};

use super::starts::overdue_pods;
use crate::key::UnitKey;

/// A budget that has refused may allow the eviction later.
const RETRY_AFTER: Duration = Duration::from_secs(15);

/// By unit: when pods were last looked for, and the UIDs of those that are being evicted for it.
#[derive(Debug, Default)]
pub(super) struct Overdue(BTreeMap<UnitKey, (Instant, Vec<Name>)>);

impl Overdue {
    /// The UIDs of the pods to evict for `unit`, whose start is due.
    pub(super) fn victims_for(&mut self, unit: &Unit, cluster: &Cluster, now: Instant) -> Option<Vec<Name>> {
        let key = UnitKey::of(unit);
        if self.0.contains_key(&key) {
            return None;
        }
        let mut victims = BTreeSet::from_iter(overdue_pods(&key, cluster)?);
        let gangs = victims.iter().filter_map(|uid| Some(&cluster.occupant(uid)?.pod_info()?.gang));
        for gang in BTreeSet::from_iter(gangs.filter(|gang| !gang.is_empty())) {
            if !cluster.can_lose(gang, |uid| victims.contains(uid)) {
                victims.extend(cluster.gang_members(gang).map(|(member, _)| member.uid.clone()));
            }
        }
        let uids = Vec::from_iter(victims.iter().cloned());
        let preemptor = Preemptor::new(unit, None).of_only(Some(&victims));
        let uids = preemptor.check_victims(&uids, std::iter::empty(), cluster).is_ok().then_some(uids);
        self.0.insert(key, (now, uids.clone().unwrap_or_default()));
        uids
    }

    /// Returns the UIDs of the victims that no unit counts on any more.
    pub(super) fn expire(&mut self, cluster: &Cluster, now: Instant) -> Vec<Name> {
        let is_over = |key: &UnitKey, (at, victims): &mut (Instant, Vec<Name>)| {
            cluster.reserved_for_starving(key).next().is_none()
                || *at + RETRY_AFTER <= now && !victims.iter().any(|uid| is_terminating(uid, cluster))
        };
        self.0.extract_if(.., is_over).flat_map(|(_, (_, victims))| victims).collect()
    }
}

fn is_terminating(uid: &str, cluster: &Cluster) -> bool {
    cluster.occupant(uid).and_then(|it| it.pod_info()).is_some_and(|pod| pod.is_terminating())
}
