//! The classes of units that wait for a queue's limit, found by the queue whose use has to fall.

use std::collections::{BTreeMap, BTreeSet};

use ullage_model::{Name, Queues, Version};

use super::classes::ClassId;

/// It may have classes that have gone, or that wait for something else by now.
#[derive(Debug, Default)]
pub(super) struct OverLimits {
    /// The empty key is for what other queues have reserved.
    by_queue: BTreeMap<Name, BTreeSet<ClassId>>,
    /// The queues for which fewer units are woken than were.
    released: BTreeSet<Name>,
    version: Option<Version>,
}

impl OverLimits {
    pub(super) fn add(&mut self, queue: Name, class: ClassId) {
        self.by_queue.entry(queue).or_default().insert(class);
    }

    /// The classes that wait for the limit of this queue or of one above it.
    pub(super) fn above(&self, queue: &str, queues: &Queues) -> Vec<ClassId> {
        queues.path(queue).filter_map(|key| self.by_queue.get(key)).flatten().copied().collect()
    }

    pub(super) fn release(&mut self, queue: Name) {
        self.released.insert(queue);
    }

    /// Takes out the classes whose queues have changed since the last call.
    pub(super) fn take_due(&mut self, queues: &Queues) -> BTreeSet<ClassId> {
        let (version, released) =
            (self.version.replace(queues.version()), std::mem::take(&mut self.released));
        if self.by_queue.is_empty() || version == self.version && released.is_empty() {
            return BTreeSet::new();
        }
        let Some(changed) = version.and_then(|version| queues.changed_since(version)) else {
            return std::mem::take(&mut self.by_queue).into_values().flatten().collect();
        };
        let paths = changed.chain(&released).flat_map(|leaf| queues.path(leaf)).map(Name::as_str);
        paths.chain([""]).filter_map(|key| self.by_queue.remove(key)).flatten().collect()
    }
}
