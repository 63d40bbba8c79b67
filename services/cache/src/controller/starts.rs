//! When each starving unit's reservation will be free, and so until when others may use it.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;
use ullage_model::{Cluster, Name, Occupant, Start};

use crate::{context::Context, key::UnitKey};

/// A start is worked out again no sooner than this for each of its nodes, so a large gang's costs little.
const PAUSE_PER_NODE: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Starts {
    holders: BTreeMap<UnitKey, Holder>,
    /// The position up to which the cluster's events have been read.
    read: u64,
}

#[derive(Debug)]
struct Holder {
    start: Start,
    /// The unit waits for its queue too, so its nodes do not say when it starts.
    is_over_limit: bool,
    /// Something has changed on its nodes.
    is_stale: bool,
    /// Overdue pods have been evicted. Were their replacements let in while they terminate, the start would never come.
    is_closed: bool,
    /// The start was in the future, and so is in its pods' message.
    is_told: bool,
    /// The date after which its pods would be overdue.
    due: Option<i64>,
    not_before: Instant,
}

/// A start that has been worked out.
pub(super) struct Update {
    pub(super) key: UnitKey,
    /// How long it is until the start, if that is known.
    pub(super) time: Option<Duration>,
    /// The start was known before, and other nodes may now be free sooner.
    pub(super) is_lost: bool,
    /// The start that its pods were told is no longer right.
    pub(super) has_moved: bool,
}

impl Starts {
    /// The date by which the unit is expected to start, if it has a reservation and that is known.
    pub(super) fn get(&self, key: &UnitKey) -> Option<i64> {
        self.holders.get(key).filter(|it| !it.is_over_limit)?.start.known()
    }

    /// The units whose reservations should be free by now.
    pub(super) fn due(&self, date: i64) -> Vec<UnitKey> {
        self.holders.keys().filter(|key| self.get(key).is_some_and(|start| start <= date)).cloned().collect()
    }

    /// Works out the unit's start, and publishes it. `None` if the unit has no reservation.
    pub(super) fn set(&mut self, key: &UnitKey, is_over_limit: bool, cx: &mut Context) -> Option<Update> {
        let before = self.get(key);
        let (is_closed, was_told) =
            self.holders.remove(key).map_or((false, false), |it| (it.is_closed, it.is_told));
        let (start, date) =
            (cx.cluster.start_of(key).filter(|_| cx.store.backfill().is_on)?, cx.cluster.date());
        cx.cluster.set_backfill_date(key, Some(start.date).filter(|&until| until > date && !is_closed));
        let holder = Holder {
            start,
            is_over_limit,
            is_stale: false,
            is_closed,
            is_told: start.date > date,
            due: Some(start.date).filter(|&due| due > date || !start.is_unknown),
            not_before: cx.now + PAUSE_PER_NODE * cx.cluster.reserved_for(key).count() as u32,
        };
        self.holders.insert(key.clone(), holder);
        let time = self.get(key).map(|start| Duration::from_secs(start.abs_diff(date)));
        // A start that is due is always now, and is not in the message.
        let has_moved = before != self.get(key) && (was_told || time != Some(Duration::ZERO));
        Some(Update { key: key.clone(), time, is_lost: before.is_some() && time.is_none(), has_moved })
    }

    /// Nothing more is backfilled into the unit's reservation.
    pub(super) fn close(&mut self, key: &UnitKey) {
        if let Some(holder) = self.holders.get_mut(key) {
            holder.is_closed = true;
        }
    }

    /// Works out the starts that may have changed.
    pub(super) fn update(&mut self, cx: &mut Context) -> Vec<Update> {
        let since = std::mem::replace(&mut self.read, cx.cluster.events().position());
        self.holders.retain(|key, _| cx.cluster.reserved_for_starving(key).next().is_some());
        if self.holders.is_empty() {
            return Vec::new();
        }
        let nodes =
            cx.cluster.events().since(since).into_iter().flatten().filter_map(|(_, event)| event.node());
        for id in nodes.filter_map(|node| cx.cluster.id(node)) {
            for reservation in cx.cluster.reserved_on(id).filter_map(Occupant::reservation) {
                if let Some(holder) = self.holders.get_mut(reservation.unit.as_str()) {
                    holder.is_stale = true;
                }
            }
        }
        let is_due = |it: &Holder| {
            it.not_before <= cx.now && (it.is_stale || it.due.is_some_and(|due| due < cx.cluster.date()))
        };
        let due = Vec::from_iter(
            self.holders.iter().filter(|(_, it)| is_due(it)).map(|(key, it)| (key.clone(), it.is_over_limit)),
        );
        due.into_iter().filter_map(|(key, is_over_limit)| self.set(&key, is_over_limit, cx)).collect()
    }
}

/// The UIDs of the pods that alone hold the unit up, if each was let into its reservation and has outlived its estimate.
pub(super) fn overdue_pods(key: &UnitKey, cluster: &Cluster) -> Option<Vec<Name>> {
    let mut uids = Vec::new();
    for reserved in cluster.reserved_for_starving(key) {
        for occupant in cluster.free_at(cluster.id(&reserved.node)?, &reserved.requests, key).1 {
            occupant
                .pod_info()
                .filter(|pod| pod.is_overdue_for(key, cluster.date()) && !pod.is_terminating())?;
            uids.push(occupant.uid.clone());
        }
    }
    Some(uids).filter(|uids| !uids.is_empty())
}
