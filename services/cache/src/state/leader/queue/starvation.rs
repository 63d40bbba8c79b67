//! Whose turn it is to have freed room kept. One gang has it at a time, so that two cannot each keep half.
//!
//! ```text
//!           found no room           its time has come, and it is first            room is named for it
//! (unknown) ─────────────▶ Waiting ────────────────────────────────────▶ Called ──────────────────────▶ Turn
//!                           ▲  ▲               it could never fit          │                             │
//!                           │  └───────────────────────────────────────────┘                             │
//!                           └──────────────── its turn ran out, or a higher priority began one ──────────┘
//! ```
//!
//! After a turn that ran out, the gang waits as long as the turn lasted, and its next turn is twice as long. So a
//! gang behind long jobs gets there in the end, and one that never can blocks others at most half of the time. A gang
//! that could never fit is called again only once the gang or what the nodes offer has changed, and less often each
//! time.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::Name;

use crate::state::{Times, store::Rank};

const MAX_DOUBLINGS: u32 = 4;
/// A gang whose decisions keep being refused does not hold up the others for longer.
const MAX_CALL: Duration = Duration::from_secs(30);

struct Gang {
    rank: Rank,
    /// When it may next have a turn.
    due: Instant,
    turns_lapsed: u32,
    /// How many calls in a row have found that it could never fit.
    calls_passed: u32,
}

pub(in crate::state::leader) struct Starvation {
    times: Times,
    gangs: HashMap<Name, Gang>,
    /// Each gang is in one of these three.
    hopeless: BTreeSet<Name>,
    early: BTreeSet<(Instant, Name)>,
    due: BTreeSet<(Rank, Name)>,
    /// The count of lasting changes when the hopeless gangs were last reconsidered.
    lasting_changes: u64,
    /// And when it runs out.
    turn: Option<(Name, Instant)>,
    /// The gang that a scheduler is being asked about, and until when. The turn stays where it is meanwhile.
    called: Option<(Name, Instant)>,
}

impl Starvation {
    pub(in crate::state::leader) fn new(times: Times) -> Self {
        Self {
            times,
            gangs: HashMap::default(),
            hopeless: BTreeSet::new(),
            lasting_changes: 0,
            early: BTreeSet::new(),
            due: BTreeSet::new(),
            turn: None,
            called: None,
        }
    }

    pub(in crate::state::leader) fn may_reserve(&self, key: &Name) -> bool {
        self.turn.iter().chain(&self.called).any(|(gang, _)| gang == key)
    }

    pub(in crate::state::leader) fn length_of_turn(&self, key: &Name) -> Duration {
        self.times.reserve * (1 << self.gangs.get(key).map_or(0, |gang| gang.turns_lapsed.min(MAX_DOUBLINGS)))
    }

    /// The gang found no room. Its time counts from the first such call.
    pub(in crate::state::leader) fn waits(&mut self, key: &Name, rank: &Rank, now: Instant) {
        let is_hopeless = self.hopeless.contains(key);
        let new = Gang {
            rank: rank.clone(),
            due: now + self.times.reserve_after,
            turns_lapsed: 0,
            calls_passed: 0,
        };
        let gang = self.take(key).unwrap_or(new);
        self.put(key, Gang { rank: rank.clone(), ..gang }, is_hopeless);
    }

    /// The gang's pods have changed, so it may no longer be hopeless.
    pub(in crate::state::leader) fn reconsider(&mut self, key: &Name) {
        if self.hopeless.contains(key)
            && let Some(gang) = self.take(key)
        {
            self.put(key, gang, false);
        }
    }

    /// The gang has started or gone, or lacks more than room. Says whether that ended its turn.
    pub(in crate::state::leader) fn forget(&mut self, key: &Name) -> bool {
        self.take(key);
        self.called.take_if(|(gang, _)| gang == key);
        self.turn.take_if(|(holder, _)| holder == key).is_some()
    }

    /// Nothing that could be freed would hold the gang, so the next one gets the turn.
    pub(in crate::state::leader) fn pass(&mut self, key: &Name, now: Instant) {
        self.turn.take_if(|(holder, _)| holder == key);
        self.called.take_if(|(gang, _)| gang == key);
        if let Some(gang) = self.take(key) {
            let due = now + self.times.reserve_after * (1 << gang.calls_passed.min(MAX_DOUBLINGS));
            self.put(key, Gang { due, calls_passed: gang.calls_passed.saturating_add(1), ..gang }, true);
        }
    }

    /// Room has been named for the gang. Returns the one whose turn that ends.
    pub(in crate::state::leader) fn begin_turn(&mut self, key: &Name, now: Instant) -> Option<Name> {
        self.called.take_if(|(gang, _)| gang == key)?;
        self.turn.replace((key.clone(), now + self.length_of_turn(key))).map(|(holder, _)| holder)
    }

    pub(in crate::state::leader) fn end_lapsed_turn(&mut self, now: Instant) -> Option<Name> {
        let (key, _) = self.turn.take_if(|(_, until)| *until <= now)?;
        let (due, gang) = (now + self.length_of_turn(&key), self.take(&key)?);
        self.put(
            &key,
            Gang { due, turns_lapsed: gang.turns_lapsed.saturating_add(1), calls_passed: 0, ..gang },
            false,
        );
        Some(key)
    }

    /// Returns the gang that has been called, or that no longer is.
    pub(in crate::state::leader) fn call_next(&mut self, lasting_changes: u64, now: Instant) -> Option<Name> {
        if std::mem::replace(&mut self.lasting_changes, lasting_changes) != lasting_changes {
            for key in self.hopeless.clone() {
                self.reconsider(&key);
            }
        }
        if let Some((key, _)) = self.called.clone().filter(|(_, until)| *until <= now) {
            self.pass(&key, now);
            self.reconsider(&key);
            return Some(key);
        }
        while self.early.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.early.pop_first()
        {
            self.due.extend(self.gangs.get(&key).map(|gang| (gang.rank.clone(), key.clone())));
        }
        let (rank, first) = self.due.first().filter(|_| self.called.is_none())?;
        let holder = self.turn.as_ref().and_then(|(holder, _)| self.gangs.get(holder));
        holder.is_none_or(|holder| rank.priority < holder.rank.priority).then(|| {
            self.called = Some((first.clone(), now + MAX_CALL));
            first.clone()
        })
    }

    #[cfg(test)]
    pub(in crate::state::leader) fn entries(&self) -> usize {
        self.gangs.len()
            + self.hopeless.len()
            + self.early.len()
            + self.due.len()
            + self.turn.iter().chain(&self.called).count()
    }

    fn take(&mut self, key: &Name) -> Option<Gang> {
        let gang = self.gangs.remove(key)?;
        self.hopeless.remove(key);
        self.early.remove(&(gang.due, key.clone()));
        self.due.remove(&(gang.rank.clone(), key.clone()));
        Some(gang)
    }

    fn put(&mut self, key: &Name, gang: Gang, is_hopeless: bool) {
        if is_hopeless {
            self.hopeless.insert(key.clone());
        } else {
            self.early.insert((gang.due, key.clone()));
        }
        self.gangs.insert(key.clone(), gang);
    }
}
