//! Chooses the starving units that freed capacity is reserved for. Each reserves all that it needs, on nodes that no
//! other has, so two cannot each hold half.
//!
//! ```text
//!      does not fit           it has waited long enough,              a scheduler names
//! ──────────────────▶ Waiting ──────────────────────────▶ Candidate ────────────────────▶ Turn
//!                      ▲  ▲       and is the most urgent      │       what to reserve       │
//!                      │  └───────────────────────────────────┘                             │
//!                      │   it would not fit even drained nodes, or needs others' nodes      │
//!                      └────────────────────────────────────────────────────────────────────┘
//!                             its turn ran out, or a unit that outranks it began one
//! ```
//!
//! A turn lasts at least until the unit's known start. After one that ran out, the unit waits as long as the turn
//! lasted, and its next turn is twice as long. So a unit behind long jobs starts in the end, and one that never can
//! blocks others at most half of the time. An infeasible unit is a candidate again only once it or the nodes' capacity
//! has changed, and less often each time. One that needs others' nodes lets no less urgent unit begin a turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_mesh::Backoff;

use crate::{
    context::Timeouts,
    key::{QueueOrder, UnitKey},
};

/// A unit's turns, and the pauses of an infeasible one, grow to this many times their first length.
const MAX_GROWTH: u32 = 16;
/// A unit whose decisions keep being refused does not hold up the others for longer.
const MAX_CANDIDATE_TIME: Duration = Duration::from_secs(30);
/// No further turn begins while this many have no known start, since nothing can use their capacity meanwhile.
const MAX_WITHOUT_START: usize = 4;
/// After a look for a candidate that found none, the next is this much later, unless the turns or the units change.
const LOOK_PERIOD: Duration = Duration::from_millis(500);
/// A turn is extended by no more than this at a time, so that any date in an object can be added to the clock.
const MAX_TIME_TO_START: Duration = Duration::from_secs(400 * 86_400);

/// What the next candidate is chosen from.
pub(super) struct Choice<'a> {
    /// The units that may have the next turn, the most urgent first.
    pub(super) due: &'a mut dyn Iterator<Item = &'a (QueueOrder, UnitKey)>,
    /// The units that have a turn.
    pub(super) holders: Vec<&'a UnitKey>,
    /// The least urgent of those, if its turn would have to end.
    pub(super) to_end: Option<(&'a QueueOrder, &'a UnitKey)>,
}

#[derive(Debug)]
struct Starving {
    order: QueueOrder,
    /// When it may next have a turn.
    due: Instant,
    turns_expired: u32,
    /// How many times in a row it has been found infeasible.
    times_infeasible: u32,
}

#[derive(Debug)]
struct Turn {
    until: Instant,
    has_start: bool,
}

#[derive(Debug)]
struct Candidate {
    until: Instant,
    /// The unit whose turn ends if this one's begins.
    ends: Option<UnitKey>,
}

#[derive(Debug)]
pub(crate) struct Starvation {
    timeouts: Timeouts,
    max_turns: usize,
    units: HashMap<UnitKey, Starving>,
    /// Each unit is in one of these three.
    infeasible: BTreeSet<UnitKey>,
    not_due: BTreeSet<(Instant, UnitKey)>,
    due: BTreeSet<(QueueOrder, UnitKey)>,
    /// The count of capacity changes when the infeasible units were last reconsidered.
    capacity_changes: u64,
    turns: BTreeMap<UnitKey, Turn>,
    /// The units that a scheduler is being asked about. Only a new leader has several.
    candidates: BTreeMap<UnitKey, Candidate>,
    /// The units that need nodes which others have reserved, until a turn ends.
    blocked: HashSet<UnitKey>,
    /// The units whose turns others have ended since a turn was last free. They end none themselves, because
    /// priorities within queues and standings between them can rank three units in a cycle.
    displaced: HashSet<UnitKey>,
    next_look: Option<Instant>,
}

impl Starvation {
    pub(crate) fn new(timeouts: Timeouts, max_turns: usize) -> Self {
        Self {
            timeouts,
            max_turns,
            units: HashMap::default(),
            infeasible: BTreeSet::new(),
            capacity_changes: 0,
            not_due: BTreeSet::new(),
            due: BTreeSet::new(),
            turns: BTreeMap::new(),
            candidates: BTreeMap::new(),
            blocked: HashSet::default(),
            displaced: HashSet::default(),
            next_look: None,
        }
    }

    pub(crate) fn may_reserve(&self, key: &UnitKey) -> bool {
        self.turns.contains_key(key) || self.candidates.contains_key(key)
    }

    pub(crate) fn length_of_turn(&self, key: &UnitKey) -> Duration {
        growing(self.timeouts.reserve).delay(self.units.get(key).map_or(0, |unit| unit.turns_expired))
    }

    /// The unit does not fit. Only the first such call says when it is `due`.
    pub(crate) fn add(&mut self, key: &UnitKey, order: QueueOrder, due: Instant) {
        if self.units.get(key).is_some_and(|unit| unit.order == order) {
            return;
        }
        let is_infeasible = self.infeasible.contains(key);
        let new = Starving { order: order.clone(), due, turns_expired: 0, times_infeasible: 0 };
        let unit = self.take(key).unwrap_or(new);
        self.put(key, Starving { order, ..unit }, is_infeasible);
    }

    /// The unit had `waited` so long under earlier leaders. If it had a turn, a scheduler is asked about it at once.
    pub(crate) fn resume(
        &mut self,
        key: &UnitKey,
        order: QueueOrder,
        waited: Duration,
        had_turn: bool,
        now: Instant,
    ) {
        self.add(key, order, now + self.timeouts.reserve_after.saturating_sub(waited));
        if had_turn && self.candidates.len() < self.max_turns {
            self.candidates.insert(key.clone(), Candidate { until: now + MAX_CANDIDATE_TIME, ends: None });
        }
    }

    /// The unit's pods have changed, so it may no longer be infeasible.
    pub(crate) fn reconsider(&mut self, key: &UnitKey) {
        self.blocked.remove(key);
        if self.infeasible.contains(key)
            && let Some(unit) = self.take(key)
        {
            self.put(key, unit, false);
        }
    }

    /// The unit has started or gone, or waits for something other than capacity.
    pub(crate) fn remove(&mut self, key: &UnitKey) {
        self.take(key);
        self.end_turn(key);
    }

    /// The unit would not fit even if all that can be freed were, so the next one gets the turn.
    pub(crate) fn mark_infeasible(&mut self, key: &UnitKey, now: Instant) {
        self.end_turn(key);
        if let Some(unit) = self.take(key) {
            let due = now + growing(self.timeouts.reserve_after).delay(unit.times_infeasible);
            self.put(
                key,
                Starving { due, times_infeasible: unit.times_infeasible.saturating_add(1), ..unit },
                true,
            );
        }
    }

    /// The unit would fit only with nodes that others have reserved.
    pub(crate) fn mark_blocked(&mut self, key: &UnitKey) {
        self.end_turn(key);
        self.blocked.insert(key.clone());
    }

    /// A scheduler has named what to reserve for the unit. Returns the unit whose turn that ends.
    pub(crate) fn begin_turn(&mut self, key: &UnitKey, now: Instant) -> Option<UnitKey> {
        let Candidate { ends, .. } = self.candidates.remove(key)?;
        self.turns.insert(key.clone(), Turn { until: now + self.length_of_turn(key), has_start: false });
        let holder = ends.filter(|holder| self.turns.contains_key(holder))?;
        self.end_turn(&holder);
        self.displaced.insert(holder.clone());
        Some(holder)
    }

    /// A unit that outranks this one has reserved some of its nodes.
    pub(crate) fn displace(&mut self, key: &UnitKey, now: Instant) {
        self.end_turn(key);
        if let Some(unit) = self.take(key) {
            self.put(key, Starving { due: now + self.timeouts.reserve_after, ..unit }, false);
        }
    }

    /// The unit's reservation will be free after this time, or that is not known.
    pub(crate) fn set_start(&mut self, key: &UnitKey, time: Option<Duration>, now: Instant) {
        let length = self.length_of_turn(key);
        let Some(turn) = self.turns.get_mut(key) else { return };
        turn.has_start = time.is_some();
        // A start that is due does not extend the turn, since whatever then holds the unit up has no end.
        if let Some(time) = time.filter(|time| !time.is_zero()) {
            turn.until = now + time.min(MAX_TIME_TO_START) + length;
        }
    }

    pub(crate) fn end_expired_turn(&mut self, now: Instant) -> Option<UnitKey> {
        let key = self.turns.iter().find(|(_, turn)| turn.until <= now)?.0.clone();
        self.end_turn(&key);
        let (due, unit) = (now + self.length_of_turn(&key), self.take(&key)?);
        let turns_expired = unit.turns_expired.saturating_add(1);
        self.put(&key, Starving { due, turns_expired, times_infeasible: 0, ..unit }, false);
        Some(key)
    }

    /// Returns the unit that has become a candidate, or that no longer is one.
    pub(super) fn next_candidate(
        &mut self,
        capacity_changes: u64,
        now: Instant,
        is_too_large: impl Fn(&UnitKey) -> bool,
        choose: impl FnOnce(Choice) -> Option<UnitKey>,
    ) -> Option<UnitKey> {
        if std::mem::replace(&mut self.capacity_changes, capacity_changes) != capacity_changes {
            for key in self.infeasible.clone() {
                self.reconsider(&key);
            }
        }
        if let Some(key) = self.candidates.iter().find(|(_, it)| it.until <= now).map(|(key, _)| key.clone())
        {
            self.mark_infeasible(&key, now);
            self.reconsider(&key);
            return Some(key);
        }
        while self.not_due.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = self.not_due.pop_first()
        {
            // A scheduler would say the same, but only after trying every node for victims and for a reservation.
            if !self.may_reserve(&key) && is_too_large(&key) {
                self.mark_infeasible(&key, now);
                continue;
            }
            self.due.extend(self.units.get(&key).map(|unit| (unit.order.clone(), key.clone())));
            self.next_look = None;
        }
        if !self.candidates.is_empty() || self.due.is_empty() || self.next_look.is_some_and(|at| now < at) {
            return None;
        }
        let without_start = self.turns.values().filter(|turn| !turn.has_start).count();
        let is_full = self.turns.len() >= self.max_turns || without_start >= MAX_WITHOUT_START;
        if !is_full {
            self.displaced.clear();
        }
        let holders = self.turns.keys().filter_map(|key| Some((&self.units.get(key)?.order, key)));
        let to_end = holders.max().filter(|_| is_full);
        let waiting =
            self.due.iter().filter(|(_, key)| !self.turns.contains_key(key) && !self.displaced.contains(key));
        let due = &mut waiting.take_while(|(_, key)| !self.blocked.contains(key));
        let Some(first) = choose(Choice { due, holders: self.turns.keys().collect(), to_end }) else {
            self.next_look = Some(now + LOOK_PERIOD);
            return None;
        };
        let ends = to_end.map(|(_, key)| key.clone());
        self.candidates.insert(first.clone(), Candidate { until: now + MAX_CANDIDATE_TIME, ends });
        Some(first)
    }

    /// Ends the unit's turn or its candidacy, if it has either.
    fn end_turn(&mut self, key: &UnitKey) {
        self.candidates.remove(key);
        if self.turns.remove(key).is_some() {
            self.blocked.clear();
            self.next_look = None;
        } else if self.blocked.remove(key) {
            self.next_look = None;
        }
    }

    fn take(&mut self, key: &UnitKey) -> Option<Starving> {
        let unit = self.units.remove(key)?;
        self.infeasible.remove(key);
        self.not_due.remove(&(unit.due, key.clone()));
        self.due.remove(&(unit.order.clone(), key.clone()));
        Some(unit)
    }

    fn put(&mut self, key: &UnitKey, unit: Starving, is_infeasible: bool) {
        if is_infeasible {
            self.infeasible.insert(key.clone());
        } else {
            self.not_due.insert((unit.due, key.clone()));
        }
        self.units.insert(key.clone(), unit);
    }
}

/// The most urgent unit, if it has a higher priority than the one whose turn it would end.
pub(super) fn by_priority(Choice { due, to_end, .. }: Choice) -> Option<UnitKey> {
    let (order, first) = due.next()?;
    to_end.is_none_or(|(theirs, _)| order.priority() > theirs.priority()).then(|| first.clone())
}

fn growing(first: Duration) -> Backoff {
    Backoff::new(first, first * MAX_GROWTH)
}
