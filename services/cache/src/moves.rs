//! Moves pods that have opted in: to make room for a unit that waits, or off a node that stays overloaded.
//!
//! A scheduler plans the moves for a unit, from the [candidates] in its assignment. The cache checks the plan, evicts the
//! pods as it does a preemptor's victims, and keeps [room](rooms) for each replacement.

mod candidates;
mod relief;
mod rooms;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{
    Movable, Name, Occupant, Place, Placement, Preemption, Preemptor, SchedulingSpec, Unit, Violation,
};

use self::{candidates::FreeTotals, relief::Relief};
pub(crate) use self::{
    candidates::replacement_of,
    rooms::{Move, Rooms, first_room},
};
use crate::{context::Context, key::UnitKey, queue::Queue, reason::Reason};

const HOUR: Duration = Duration::from_secs(3600);
/// Pods are looked for once in this time, for one unit.
const PERIOD: Duration = Duration::from_secs(2);
/// Units of a shape for which nothing was found are left alone for this long. It is also how long a scheduler has.
const PAUSE_FOR_SHAPE: Duration = Duration::from_secs(30);

/// What is equal for units that the same moves would help.
type Shape = (Arc<SchedulingSpec>, usize, Option<Name>);

#[derive(Debug, Default)]
pub(crate) struct Moves {
    /// When each move of the last hour began.
    recent: VecDeque<Instant>,
    next_look: Option<Instant>,
    /// The position of the cluster's events at the last look, and since when it has been that.
    last_event: Option<(u64, Instant)>,
    /// When pods were last looked for in vain.
    tried: HashMap<Shape, Instant>,
    offer: Option<Offer>,
    relief: Relief,
    pub(crate) rooms: Rooms,
}

/// The pods that a scheduler may move for one unit.
#[derive(Debug)]
struct Offer {
    key: UnitKey,
    shape: Shape,
    movable: Vec<Movable>,
    until: Instant,
}

impl Moves {
    /// How many pods may be moved now.
    pub(crate) fn allowed(&self, cx: &Context) -> usize {
        let in_hour = self.recent.len() - self.recent.partition_point(|&at| at + HOUR <= cx.now);
        let most = if cx.store.is_preemption_off() { 0 } else { cx.store.move_flags().moves_per_hour };
        usize::from(most).saturating_sub(in_hour)
    }

    /// The pods that may be moved for the unit with this key.
    pub(crate) fn offered_to(&self, key: &UnitKey) -> &[Movable] {
        self.offer.as_ref().filter(|offer| offer.key == *key).map_or(&[], |offer| &offer.movable)
    }

    /// The unit has been decided, and no pod moves for it.
    pub(crate) fn end_offer(&mut self, key: &UnitKey) {
        self.offer.take_if(|offer| offer.key == *key);
    }

    /// The most urgent unit that pods might be moved for. It must be decided again, with [those](Self::offered_to).
    /// `start_of` gives a unit's known start.
    pub(crate) fn next_unit(
        &mut self,
        queue: &Queue,
        start_of: impl Fn(&UnitKey) -> Option<i64>,
        cx: &Context,
    ) -> Option<UnitKey> {
        self.offer.take_if(|offer| offer.until <= cx.now || !queue.awaits_decision(&offer.key));
        if self.offer.is_some() || self.next_look.is_some_and(|at| cx.now < at) {
            return None;
        }
        self.next_look = Some(cx.now + PERIOD);
        if !cx.store.may_have_movable_pods() || self.allowed(cx) == 0 {
            self.tried.clear();
            return None;
        }
        let position = cx.cluster.events().position();
        self.last_event.take_if(|(last, _)| *last != position);
        // Until then a pod may come of age, or a unit have waited its time.
        let settled = self.last_event.get_or_insert((position, cx.now)).1 + cx.timeouts.reserve_after;
        self.tried.retain(|_, at| cx.now < *at + PAUSE_FOR_SHAPE || *at > settled);

        let soon = candidates::soon(cx);
        let mut free = FreeTotals::default();
        let (key, unit, shape) = queue.first_of_each_demand().into_iter().find_map(|(order, key)| {
            let (unit, _) = queue.find(key)?;
            let shape = (unit.members.first()?.spec().clone(), unit.needed.members, unit.queue().cloned());
            let is_worth_it = unit.preemption == Preemption::Allowed
                && cx.time_since(Some(order.created())) >= cx.timeouts.reserve_after
                && !self.tried.contains_key(&shape)
                && start_of(key).is_none_or(|start| start > soon)
                && free.could_hold(unit, cx.cluster);
            is_worth_it.then_some((key.clone(), unit, shape))
        })?;
        self.tried.insert(shape.clone(), cx.now);
        let movable = Some(candidates::for_unit(unit, cx)).filter(|it| !it.is_empty())?;
        self.offer = Some(Offer { key: key.clone(), shape, movable, until: cx.now + PAUSE_FOR_SHAPE });
        Some(key)
    }

    /// Checks a scheduler's plan.
    pub(crate) fn check(
        &self,
        unit: &Unit,
        place: &Place,
        moves: &[Placement],
        cx: &mut Context,
    ) -> Result<Vec<Move>, Violation> {
        let bad = |uid: &Name, why| Violation::BadVictim { uid: uid.clone(), why };
        let (offered, victims) = (self.offered_to(&UnitKey::of(unit)), BTreeSet::from_iter(&place.victims));
        let (mut named, mut movable) = (BTreeSet::new(), Vec::new());
        for (index, Placement { uid, .. }) in moves.iter().enumerate() {
            if index >= self.allowed(cx) {
                return Err(bad(uid, "too many pods have been moved in the last hour"));
            }
            let is_named_once = victims.contains(uid) && named.insert(uid.clone());
            let pod =
                offered.iter().any(|it| is_named_once && it.uid == *uid).then(|| candidates::get(uid, cx));
            movable.push(pod.flatten().ok_or_else(|| bad(uid, "it may not be moved"))?);
        }
        Preemptor::new(unit, None).of_only(Some(&named)).check_victims(
            &place.victims,
            std::iter::empty(),
            cx.cluster,
        )?;
        let replacements = cx.cluster.dry_run(|cluster, counter| {
            let mut after = unit.after_placing(place, cluster, counter)?;
            let each = movable.iter().zip(moves).map(|(pod, to)| {
                let assumed = pod.check_on(&to.node, Vec::new(), after.cluster_mut(), counter)?;
                after.assume(assumed.clone());
                Ok(assumed)
            });
            each.collect::<Result<Vec<Occupant>, Violation>>()
        })?;
        Ok(movable
            .into_iter()
            .zip(replacements)
            .map(|(pod, replacement)| Move { uid: pod.uid, replacement })
            .collect())
    }

    /// The pods are being evicted, for a unit or to relieve a node.
    pub(crate) fn begin(&mut self, moves: Vec<Move>, unit: Option<&Unit>, cx: &mut Context) {
        if let Some(offer) = self.offer.take_if(|offer| unit.is_some_and(|unit| unit.key == *offer.key)) {
            self.tried.remove(&offer.shape);
        }
        self.recent.drain(..self.recent.partition_point(|&at| at + HOUR <= cx.now));
        self.recent.extend(moves.iter().map(|_| cx.now));
        for each in moves {
            self.rooms.keep(each, unit.is_none(), cx);
        }
    }

    /// A move off a node that has stayed overloaded, and what its pod is told.
    pub(crate) fn next_relief(&mut self, cx: &mut Context) -> Option<(Move, Condition)> {
        let percent = cx.store.move_flags().relieve_at_percent?;
        let may_move = self.allowed(cx) > 0;
        self.relief.next(percent, may_move, cx)
    }
}

/// What the pods that move for `unit` are told.
pub(crate) fn reason_for_victims(unit: &Unit) -> Condition {
    let kind = if UnitKey::of(unit).is_group() { "group" } else { "pod" };
    Reason::Moved.with(format!(
        "moved to make room for the {kind} {}/{}; resources are reserved for its replacement",
        unit.namespace, unit.name
    ))
}
