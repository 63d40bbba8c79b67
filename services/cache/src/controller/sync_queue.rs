//! The units whose pods must be read again, as a controller's work queue has them.

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::{key::UnitKey, throttle::Throttle};

#[derive(Debug, Default)]
pub(super) struct SyncQueue {
    changed: HashSet<UnitKey>,
    /// The large gangs that have just been synced.
    throttled: HashMap<UnitKey, Throttle>,
}

impl SyncQueue {
    pub(super) fn add(&mut self, key: UnitKey) {
        self.changed.insert(key);
    }

    /// Says whether the unit was there.
    pub(super) fn remove(&mut self, key: &UnitKey) -> bool {
        self.changed.remove(key)
    }

    /// Takes out the units that are not throttled. They are sorted, so that no outcome depends on a hash table's order.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<UnitKey> {
        self.throttled.retain(|_, throttle| !throttle.is_due(now));
        let (later, mut due): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.changed).into_iter().partition(|key| self.throttled.contains_key(key));
        self.changed.extend(later);
        due.sort_unstable();
        due
    }

    /// The unit has this many pods, and has just been synced.
    pub(super) fn throttle(&mut self, key: &UnitKey, pods: usize, now: Instant) {
        let throttle = Throttle::after(pods, now);
        if !throttle.is_due(now) {
            self.throttled.insert(key.clone(), throttle);
        }
    }
}
