//! Whose turn it is to have freed room kept. One gang has it at a time, so that two cannot each keep half.
//!
//! ```text
//!             found no room              its time has come, and it is first by priority and age
//! (unknown) ────────────────▶ Waiting ─────────────────────────────────────────────────────────▶ Turn
//!                                ▲   it could never fit, its turn ran out, or it was outranked     │
//!                                └─────────────────────────────────────────────────────────────────┘
//! ```
//!
//! After a turn that ran out, the gang waits as long as the turn lasted, and its next turn is twice as long. So a
//! gang behind long jobs gets there in the end, and one that never can blocks others at most half of the time.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::Name;

use crate::state::{Times, roster::Rank};

const MAX_DOUBLINGS: u32 = 4;

struct Gang {
    rank: Rank,
    /// When it may next have a turn.
    due: Instant,
    turns_lapsed: u32,
}

pub(super) struct Starvation {
    times: Times,
    gangs: HashMap<Name, Gang>,
    /// Each gang is in one of these two.
    early: BTreeSet<(Instant, Name)>,
    due: BTreeSet<(Rank, Name)>,
    /// And when it runs out.
    turn: Option<(Name, Instant)>,
}

/// A turn that has ended.
pub(super) struct Ended {
    pub(super) key: Name,
    pub(super) has_lapsed: bool,
}

impl Starvation {
    pub(super) fn new(times: Times) -> Self {
        Self { times, gangs: HashMap::default(), early: BTreeSet::new(), due: BTreeSet::new(), turn: None }
    }

    pub(super) fn has_turn(&self, key: &Name) -> bool {
        self.turn.as_ref().is_some_and(|(holder, _)| holder == key)
    }

    pub(super) fn length_of_turn(&self, key: &Name) -> Duration {
        self.times.reserve * (1 << self.gangs.get(key).map_or(0, |gang| gang.turns_lapsed.min(MAX_DOUBLINGS)))
    }

    /// The gang found no room. Its time counts from the first such call.
    pub(super) fn waits(&mut self, key: &Name, rank: &Rank, now: Instant) {
        let known = self.take(key).map(|gang| (gang.due, gang.turns_lapsed));
        let (due, turns_lapsed) = known.unwrap_or((now + self.times.reserve_after, 0));
        self.put(key, Gang { rank: rank.clone(), due, turns_lapsed });
    }

    /// The gang has started or gone, or lacks more than room. Says whether that ended its turn.
    pub(super) fn forget(&mut self, key: &Name) -> bool {
        self.take(key);
        self.turn.take_if(|(holder, _)| holder == key).is_some()
    }

    /// Nothing that could be freed would hold the gang, so the next one gets the turn.
    pub(super) fn pass(&mut self, key: &Name, now: Instant) {
        self.turn.take_if(|(holder, _)| holder == key);
        if let Some(gang) = self.take(key) {
            self.put(key, Gang { due: now + self.times.reserve_after, ..gang });
        }
    }

    /// Returns the turn that has ended, and the gang whose turn has begun.
    pub(super) fn review(&mut self, now: Instant) -> (Option<Ended>, Option<Name>) {
        let mut ended =
            self.turn.take_if(|(_, until)| *until <= now).map(|(key, _)| Ended { key, has_lapsed: true });
        if let Some(Ended { key, .. }) = &ended {
            let due = now + self.length_of_turn(key);
            self.take(key).into_iter().for_each(|gang| {
                self.put(key, Gang { due, turns_lapsed: gang.turns_lapsed.saturating_add(1), ..gang });
            });
        }
        while self.early.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.early.pop_first()
        {
            self.due.extend(self.gangs.get(&key).map(|gang| (gang.rank.clone(), key.clone())));
        }
        let Some((rank, first)) = self.due.first() else { return (ended, None) };
        let is_outranked = |(holder, _): &mut (Name, Instant)| {
            self.gangs.get(holder).is_some_and(|gang| rank.priority < gang.rank.priority)
        };
        ended = ended.or(self.turn.take_if(is_outranked).map(|(key, _)| Ended { key, has_lapsed: false }));
        let begun = self.turn.is_none().then(|| first.clone());
        if let Some(key) = &begun {
            self.turn = Some((key.clone(), now + self.length_of_turn(key)));
        }
        (ended, begun)
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.gangs.len() + self.early.len() + self.due.len() + usize::from(self.turn.is_some())
    }

    fn take(&mut self, key: &Name) -> Option<Gang> {
        let gang = self.gangs.remove(key)?;
        self.early.remove(&(gang.due, key.clone()));
        self.due.remove(&(gang.rank.clone(), key.clone()));
        Some(gang)
    }

    fn put(&mut self, key: &Name, gang: Gang) {
        self.early.insert((gang.due, key.clone()));
        self.gangs.insert(key.clone(), gang);
    }
}
