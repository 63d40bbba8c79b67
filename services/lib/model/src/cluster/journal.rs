//! Recent changes, so that state derived from a cluster can catch up without a scan.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::Log;

/// A journal keeps at least this many entries.
const MIN_LEN: usize = 64;

/// A position in one cluster's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// Tells journals apart: a mirror starts a new cluster at each snapshot.
    journal: u64,
    position: u64,
}

/// How much about a node changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    /// Only the node's allocatable or free resources.
    Room,
    /// The taints or properties in the node's report, and perhaps its resources.
    Report,
    /// The Node itself: it came or went, or its labels, taints or anything else changed.
    Node,
}

/// A [`Log`] that recognizes positions from other journals, and can leave out repeats.
#[derive(Debug)]
pub(super) struct Journal<T> {
    id: u64,
    log: Log<T>,
    /// The version has been read since the last entry. Atomic only so that a cluster can be shared.
    is_read: AtomicBool,
}

impl<T> Default for Journal<T> {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), log: Log::default(), is_read: false.into() }
    }
}

impl<T> Journal<T> {
    pub(super) fn version(&self) -> Version {
        self.is_read.store(true, Ordering::Relaxed);
        Version { journal: self.id, position: self.log.end() }
    }

    pub(super) fn record(&mut self, entry: T, max_len: usize) {
        self.log.trim(max_len.max(MIN_LEN) - 1);
        self.log.push(entry);
        *self.is_read.get_mut() = false;
    }

    /// Leaves out a repeat of the last entry if nobody has read that entry. Trying pods on one node makes many.
    pub(super) fn record_once(&mut self, entry: T, max_len: usize)
    where
        T: PartialEq,
    {
        if *self.is_read.get_mut() || self.log.last() != Some(&entry) {
            self.record(entry, max_len);
        }
    }

    pub(super) fn since(&self, version: Version) -> Option<impl ExactSizeIterator<Item = &T>> {
        if version.journal == self.id { self.log.since(version.position) } else { None }
    }
}
