//! A ring log whose entries are numbered.

use std::collections::VecDeque;

/// The latest entries of a sequence. Each reader keeps only its position, so a slow reader costs nothing.
#[derive(Clone, Debug)]
pub struct Log<T> {
    end: u64,
    entries: VecDeque<T>,
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self { end: 0, entries: VecDeque::new() }
    }
}

impl<T> Log<T> {
    /// The position after the last entry, which is how many entries have ever been pushed.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Appends an entry.
    pub fn push(&mut self, entry: T) {
        self.entries.push_back(entry);
        self.end += 1;
    }

    /// Drops the oldest entries until at most `max_len` are left.
    ///
    /// The buffer doubles when a push finds it full, so trim before pushing if the limit is a power of two.
    pub fn trim(&mut self, max_len: usize) {
        while self.entries.len() > max_len {
            self.entries.pop_front();
        }
    }

    /// The entries from `position` on. `None` if some of them have been dropped, or `position` is past the end.
    pub fn since(&self, position: u64) -> Option<impl ExactSizeIterator<Item = &T>> {
        let missed = usize::try_from(self.end.checked_sub(position)?).ok()?;
        Some(self.entries.range(self.entries.len().checked_sub(missed)?..))
    }

    pub(crate) fn last(&self) -> Option<&T> {
        self.entries.back()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_all_that_it_missed_or_nothing() {
        let mut log = Log::default();
        for entry in ["a", "b", "c"] {
            log.push(entry);
        }
        log.trim(2);
        let since = |position| Some(Vec::from_iter(log.since(position)?.copied()));
        assert_eq!(log.end(), 3);
        assert_eq!(
            [0, 1, 2, 3, 4].map(since),
            [None, Some(vec!["b", "c"]), Some(vec!["c"]), Some(vec![]), None]
        );
    }
}
