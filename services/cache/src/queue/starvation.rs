//! Chooses the starving gang that freed capacity is reserved for. One gang has its turn at a time, so that two cannot
//! each reserve half of what they need.
//!
//! ```text
//!      does not fit           it has waited long enough,              a scheduler names
//! ──────────────────▶ Waiting ──────────────────────────▶ Candidate ────────────────────▶ Turn
//!                      ▲  ▲       and is the most urgent      │       what to reserve       │
//!                      │  └───────────────────────────────────┘                             │
//!                      │      it would not fit even drained nodes                           │
//!                      └────────────────────────────────────────────────────────────────────┘
//!                             its turn ran out, or a gang of higher priority began one
//! ```
//!
//! After a turn that ran out, the gang waits as long as the turn lasted, and its next turn is twice as long. So a
//! gang behind long jobs starts in the end, and one that never can blocks others at most half of the time. An
//! infeasible gang is a candidate again only once it or the nodes' capacity has changed, and less often each time.

use std::{collections::BTreeSet, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_mesh::Backoff;

use crate::{
    context::Timeouts,
    key::{QueueOrder, UnitKey},
};

/// A gang's turns, and the pauses of an infeasible one, grow to this many times their first length.
const MAX_GROWTH: u32 = 16;
/// A gang whose decisions keep being refused does not hold up the others for longer.
const MAX_CANDIDATE_TIME: Duration = Duration::from_secs(30);

/// The gangs that may have the next turn, the most urgent first.
pub(super) type Due<'a, 'b> = &'a mut dyn Iterator<Item = &'b (QueueOrder, UnitKey)>;

#[derive(Debug)]
struct Gang {
    order: QueueOrder,
    /// When it may next have a turn.
    due: Instant,
    turns_expired: u32,
    /// How many times in a row it has been found infeasible.
    times_infeasible: u32,
}

#[derive(Debug)]
pub(crate) struct Starvation {
    timeouts: Timeouts,
    gangs: HashMap<UnitKey, Gang>,
    /// Each gang is in one of these three.
    infeasible: BTreeSet<UnitKey>,
    not_due: BTreeSet<(Instant, UnitKey)>,
    due: BTreeSet<(QueueOrder, UnitKey)>,
    /// The count of capacity changes when the infeasible gangs were last reconsidered.
    capacity_changes: u64,
    /// The gang whose turn it is, and when that runs out.
    turn: Option<(UnitKey, Instant)>,
    /// The gang that a scheduler is being asked about, and until when. The turn stays where it is meanwhile.
    candidate: Option<(UnitKey, Instant)>,
    /// The gangs whose turns others have ended since the turn was last free. They end none themselves, because
    /// priorities within queues and standings between them can rank three gangs in a cycle.
    displaced: HashSet<UnitKey>,
}

impl Starvation {
    pub(crate) fn new(timeouts: Timeouts) -> Self {
        Self {
            timeouts,
            gangs: HashMap::default(),
            infeasible: BTreeSet::new(),
            capacity_changes: 0,
            not_due: BTreeSet::new(),
            due: BTreeSet::new(),
            turn: None,
            candidate: None,
            displaced: HashSet::default(),
        }
    }

    pub(crate) fn may_reserve(&self, key: &UnitKey) -> bool {
        self.turn.iter().chain(&self.candidate).any(|(gang, _)| gang == key)
    }

    pub(crate) fn length_of_turn(&self, key: &UnitKey) -> Duration {
        growing(self.timeouts.reserve).delay(self.gangs.get(key).map_or(0, |gang| gang.turns_expired))
    }

    /// The gang does not fit. Its time counts from the first such call.
    pub(crate) fn add(&mut self, key: &UnitKey, order: QueueOrder, now: Instant) {
        let is_infeasible = self.infeasible.contains(key);
        let new = Gang {
            order: order.clone(),
            due: now + self.timeouts.reserve_after,
            turns_expired: 0,
            times_infeasible: 0,
        };
        let gang = self.take(key).unwrap_or(new);
        self.put(key, Gang { order, ..gang }, is_infeasible);
    }

    /// The gang had `waited` so long under earlier leaders. If it had the turn, a scheduler is asked about it at once.
    pub(crate) fn resume(
        &mut self,
        key: &UnitKey,
        order: QueueOrder,
        waited: Duration,
        had_turn: bool,
        now: Instant,
    ) {
        let due = now + self.timeouts.reserve_after.saturating_sub(waited);
        self.put(key, Gang { order, due, turns_expired: 0, times_infeasible: 0 }, false);
        if had_turn && self.candidate.is_none() {
            self.candidate = Some((key.clone(), now + MAX_CANDIDATE_TIME));
        }
    }

    /// The gang's pods have changed, so it may no longer be infeasible.
    pub(crate) fn reconsider(&mut self, key: &UnitKey) {
        if self.infeasible.contains(key)
            && let Some(gang) = self.take(key)
        {
            self.put(key, gang, false);
        }
    }

    /// The gang has started or gone, or waits for something other than capacity.
    pub(crate) fn remove(&mut self, key: &UnitKey) {
        self.take(key);
        self.candidate.take_if(|(gang, _)| gang == key);
        self.turn.take_if(|(holder, _)| holder == key);
    }

    /// The gang would not fit even if all that can be freed were, so the next one gets the turn.
    pub(crate) fn mark_infeasible(&mut self, key: &UnitKey, now: Instant) {
        self.turn.take_if(|(holder, _)| holder == key);
        self.candidate.take_if(|(gang, _)| gang == key);
        if let Some(gang) = self.take(key) {
            let due = now + growing(self.timeouts.reserve_after).delay(gang.times_infeasible);
            self.put(
                key,
                Gang { due, times_infeasible: gang.times_infeasible.saturating_add(1), ..gang },
                true,
            );
        }
    }

    /// A scheduler has named what to reserve for the gang. Returns the gang whose turn that ends.
    pub(crate) fn begin_turn(&mut self, key: &UnitKey, now: Instant) -> Option<UnitKey> {
        self.candidate.take_if(|(gang, _)| gang == key)?;
        let (holder, _) = self.turn.replace((key.clone(), now + self.length_of_turn(key)))?;
        self.displaced.insert(holder.clone());
        Some(holder)
    }

    pub(crate) fn end_expired_turn(&mut self, now: Instant) -> Option<UnitKey> {
        let (key, _) = self.turn.take_if(|(_, until)| *until <= now)?;
        let (due, gang) = (now + self.length_of_turn(&key), self.take(&key)?);
        self.put(
            &key,
            Gang { due, turns_expired: gang.turns_expired.saturating_add(1), times_infeasible: 0, ..gang },
            false,
        );
        Some(key)
    }

    /// Returns the gang that has become the candidate, or that no longer is. `choose` gets the gangs that are due, in
    /// order, and the one that has the turn.
    pub(super) fn next_candidate(
        &mut self,
        capacity_changes: u64,
        now: Instant,
        choose: impl FnOnce(Due, Option<(&QueueOrder, &UnitKey)>) -> Option<UnitKey>,
    ) -> Option<UnitKey> {
        if std::mem::replace(&mut self.capacity_changes, capacity_changes) != capacity_changes {
            for key in self.infeasible.clone() {
                self.reconsider(&key);
            }
        }
        if let Some((key, _)) = self.candidate.take_if(|(_, until)| *until <= now) {
            self.mark_infeasible(&key, now);
            self.reconsider(&key);
            return Some(key);
        }
        while self.not_due.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.not_due.pop_first()
        {
            self.due.extend(self.gangs.get(&key).map(|gang| (gang.order.clone(), key.clone())));
        }
        if self.candidate.is_some() {
            return None;
        }
        let holder = self.turn.as_ref().and_then(|(key, _)| Some((&self.gangs.get(key)?.order, key)));
        if holder.is_none() {
            self.displaced.clear();
        }
        let first = choose(&mut self.due.iter().filter(|(_, key)| !self.displaced.contains(key)), holder)?;
        self.candidate = Some((first.clone(), now + MAX_CANDIDATE_TIME));
        Some(first)
    }

    fn take(&mut self, key: &UnitKey) -> Option<Gang> {
        let gang = self.gangs.remove(key)?;
        self.infeasible.remove(key);
        self.not_due.remove(&(gang.due, key.clone()));
        self.due.remove(&(gang.order.clone(), key.clone()));
        Some(gang)
    }

    fn put(&mut self, key: &UnitKey, gang: Gang, is_infeasible: bool) {
        if is_infeasible {
            self.infeasible.insert(key.clone());
        } else {
            self.not_due.insert((gang.due, key.clone()));
        }
        self.gangs.insert(key.clone(), gang);
    }
}

/// The most urgent gang, if it has a higher priority than the `holder` of the turn.
pub(super) fn by_priority(due: Due, holder: Option<(&QueueOrder, &UnitKey)>) -> Option<UnitKey> {
    let (order, first) = due.next()?;
    holder.is_none_or(|(theirs, _)| order.priority() > theirs.priority()).then(|| first.clone())
}

fn growing(first: Duration) -> Backoff {
    Backoff::new(first, first * MAX_GROWTH)
}
