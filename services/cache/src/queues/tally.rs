//! Sums, for each queue, of what some units below it ask for.

use foldhash::HashMap;
use ullage_model::{Name, QueueRequest, Queues, Resources};

use crate::key::UnitKey;

#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// Each with its queue and those above it, as they were when it was added.
    units: HashMap<UnitKey, (Vec<Name>, Resources)>,
    /// By queue and resource.
    sums: HashMap<Name, HashMap<Name, i128>>,
}

impl Tally {
    pub(crate) fn get(&self, queue: &str, resource: &str) -> i64 {
        let sum = self.sums.get(queue).and_then(|sums| sums.get(resource));
        sum.map_or(0, |&sum| sum.try_into().unwrap_or(i64::MAX))
    }

    pub(crate) fn add(&mut self, key: &UnitKey, request: &QueueRequest, queues: &Queues) {
        self.remove(key);
        let path = Vec::from_iter(queues.path(&request.queue).cloned());
        self.count(&path, &request.amounts, 1);
        self.units.insert(key.clone(), (path, request.amounts.clone()));
    }

    /// Returns the unit's queue, if the unit was there.
    pub(crate) fn remove(&mut self, key: &UnitKey) -> Option<Name> {
        if self.units.is_empty() {
            return None;
        }
        let (path, amounts) = self.units.remove(key)?;
        self.count(&path, &amounts, -1);
        path.into_iter().next()
    }

    fn count(&mut self, path: &[Name], amounts: &Resources, sign: i128) {
        for queue in path {
            let sums = self.sums.entry(queue.clone()).or_default();
            for (name, amount) in amounts.iter() {
                *sums.entry(name.clone()).or_default() += sign * i128::from(amount);
            }
            if sums.values().all(|&sum| sum == 0) {
                self.sums.remove(queue);
            }
        }
    }
}
