//! What has changed lately, so that what is derived from a cluster can catch up without a scan.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

/// A journal keeps at least this many entries.
const MIN_LEN: usize = 64;

/// A position in one cluster's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// Tells clusters apart: a mirror starts a new one at each snapshot.
    cluster: u64,
    touches: u64,
}

/// How much about a node changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    /// Only its capacity or free amounts.
    Room,
    /// Those, or the taints or properties in its report.
    Report,
    /// The Node itself: it came or went, or its labels, taints or anything else changed.
    Node,
}

#[derive(Debug)]
pub(super) struct Journal<T> {
    version: Version,
    recent: VecDeque<T>,
    /// The version has been read since the last entry. It is atomic only so that a cluster can be shared.
    is_read: AtomicBool,
}

impl<T> Default for Journal<T> {
    fn default() -> Self {
        static NEXT_CLUSTER: AtomicU64 = AtomicU64::new(0);
        let cluster = NEXT_CLUSTER.fetch_add(1, Ordering::Relaxed);
        Self { version: Version { cluster, touches: 0 }, recent: VecDeque::new(), is_read: false.into() }
    }
}

impl<T> Journal<T> {
    pub(super) fn version(&self) -> Version {
        self.is_read.store(true, Ordering::Relaxed);
        self.version
    }

    pub(super) fn record(&mut self, entry: T, most: usize) {
        if self.recent.len() >= most.max(MIN_LEN) {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
        self.version.touches += 1;
        *self.is_read.get_mut() = false;
    }

    /// Leaves out a repeat of the last entry if nobody has read that. Trying pods on one node makes many.
    pub(super) fn record_once(&mut self, entry: T, most: usize)
    where
        T: PartialEq,
    {
        if *self.is_read.get_mut() || self.recent.back() != Some(&entry) {
            self.record(entry, most);
        }
    }

    pub(super) fn since(&self, version: Version) -> Option<impl ExactSizeIterator<Item = &T>> {
        let missed = usize::try_from(self.version.touches.checked_sub(version.touches)?).ok()?;
        let start =
            self.recent.len().checked_sub(missed).filter(|_| version.cluster == self.version.cluster)?;
        Some(self.recent.range(start..))
    }
}
