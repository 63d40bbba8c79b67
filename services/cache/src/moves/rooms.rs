//! The resources that are reserved for the replacements of pods that were moved.
//!
//! A reservation has a made-up key until a pod of the same controller and requests waits. It then becomes that pod's
//! own, and the pod may go only there. It ends when the pod is placed, the eviction is called off, or its time is up.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;
use ullage_model::{
    Change, Movable, Name, NodeId, NodeResources, NodeSelectorTerm, Occupant, Operator, Preemption, Purpose,
    Requirement, Reservation, Resources, Unit, derived_labels,
};

use crate::{context::Context, key::UnitKey, metrics::MoveOutcome};

/// As long as a preemptor waits for its victims.
const MAX_TIME_TO_TERMINATE: Duration = Duration::from_secs(600);

/// A pod that is to be evicted.
#[derive(Debug)]
pub(crate) struct Move {
    pub(crate) uid: Name,
    /// As an assumed pod on its node. Its UID is the made-up key.
    pub(crate) replacement: Occupant,
}

/// By the UID of the pod that was moved.
#[derive(Debug, Default)]
pub(crate) struct Rooms(BTreeMap<Name, Room>);

#[derive(Debug)]
struct Room {
    replacement: Occupant,
    /// The UID of the pod's controller, and what the pod's spec requests.
    owner: (Name, Resources),
    /// The unit that has taken the reservation over.
    heir: Option<UnitKey>,
    has_left: bool,
    until: Instant,
    /// No nomination counts on the pod's eviction.
    is_for_relief: bool,
}

impl Rooms {
    pub(crate) fn keep(&mut self, Move { uid, replacement }: Move, is_for_relief: bool, cx: &mut Context) {
        let Some(pod) = cx.store.movable_pod(&uid) else { return };
        let (owner, until) = ((pod.owner.clone(), pod.spec.requests.clone()), cx.now + MAX_TIME_TO_TERMINATE);
        let room = Room { replacement, owner, heir: None, has_left: false, until, is_for_relief };
        room.reserve(cx);
        self.0.insert(uid, room);
    }

    /// The node that is kept for the unit with this key.
    pub(crate) fn node_of(&self, key: &UnitKey) -> Option<&Name> {
        self.0.values().find(|room| room.heir.as_ref() == Some(key)).map(|room| &room.replacement.node)
    }

    /// Confines the unit to its node, if it replaces a pod that was moved.
    pub(crate) fn restrict(&mut self, unit: &mut Unit, cx: &mut Context) {
        let key = UnitKey::of(unit);
        let [member] = unit.members.as_mut_slice() else { return };
        if !self.0.is_empty()
            && cx.cluster.reserved_for(&key).next().is_none()
            && self.node_of(&key).is_none()
            && let Some(pod) = cx.store.pod(&member.uid)
            && let Some(owner) =
                pod.owner.as_ref().map(|owner| (owner.uid.clone(), pod.spec().requests.clone()))
            && let Some(room) = self.0.values_mut().find(|room| room.heir.is_none() && room.owner == owner)
        {
            room.release(cx);
            room.heir = Some(key.clone());
            room.reserve(cx);
        }
        let Some(node) = self.node_of(&key) else { return };
        let only =
            Requirement { key: "metadata.name".into(), operator: Operator::In, values: vec![node.clone()] };
        let anywhere = || ullage_model::NodeSelector {
            terms: vec![NodeSelectorTerm { fields: vec![], labels: vec![] }],
        };
        for term in &mut Arc::make_mut(&mut member.template).node_affinity.get_or_insert_with(anywhere).terms
        {
            term.fields.push(only.clone());
        }
        unit.preemption = Preemption::Never;
    }

    /// The unit has been placed. Returns the UIDs of the pods whose evictions no longer need to be counted on.
    pub(crate) fn placed(&mut self, key: &UnitKey, cx: &mut Context) -> Vec<Name> {
        let used = Vec::from_iter(self.0.extract_if(.., |_, room| room.heir.as_ref() == Some(key)));
        used.into_iter().filter_map(|(uid, room)| room.end(uid, MoveOutcome::Replaced, cx)).collect()
    }

    /// Ends the reservations that are of no more use. Returns the units that had one, and UIDs as `placed` does.
    pub(crate) fn expire(&mut self, cx: &mut Context) -> (Vec<UnitKey>, Vec<Name>) {
        let mut ended = Vec::new();
        for (uid, room) in &mut self.0 {
            let pod = cx.cluster.occupant(uid).and_then(Occupant::pod_info);
            if pod.is_none() && !std::mem::replace(&mut room.has_left, true) {
                room.until = cx.now + cx.timeouts.replacement;
            }
            if pod.is_some_and(|pod| !pod.is_terminating()) {
                ended.push((uid.clone(), MoveOutcome::Cancelled));
            } else if room.until <= cx.now {
                ended.push((uid.clone(), MoveOutcome::Expired));
            }
        }
        let (mut heirs, mut victims) = (Vec::new(), Vec::new());
        for (uid, outcome) in ended {
            let Some(room) = self.0.remove(&uid) else { continue };
            heirs.extend(room.heir.clone());
            victims.extend(room.end(uid, outcome, cx));
        }
        (heirs, victims)
    }
}

impl Room {
    fn key(&self) -> Name {
        self.heir.as_ref().map_or_else(|| self.replacement.uid.clone(), UnitKey::to_name)
    }

    fn occupants(&self) -> Vec<Occupant> {
        let Occupant { node, requests, .. } = &self.replacement;
        let priority = self.replacement.pod_info().map_or(0, |pod| pod.priority);
        let reservation = Reservation { unit: self.key(), priority, purpose: Purpose::Preempting };
        let resources = [NodeResources { node: node.clone(), resources: requests.clone() }];
        // Its own UID would make the nominated pod's the same as that of the resources.
        let pod =
            Occupant { uid: format!("{}/pod", self.replacement.uid).into(), ..self.replacement.clone() };
        reservation.clone().occupants(&resources).chain([reservation.nominated_pod(pod)]).collect()
    }

    fn reserve(&self, cx: &mut Context) {
        cx.cluster.set_reservation(&self.key(), self.occupants());
        let queue = self.replacement.pod_info().and_then(|pod| derived_labels::queue_of(&pod.labels));
        cx.cluster.charge_reservation(&self.key(), queue.cloned());
    }

    fn release(&self, cx: &mut Context) {
        for occupant in self.occupants() {
            cx.cluster.apply(Change::OccupantRemoved(occupant.uid));
        }
        if cx.cluster.reserved_for(&self.key()).next().is_none() {
            cx.cluster.charge_reservation(&self.key(), None);
        }
    }

    fn end(self, uid: Name, outcome: MoveOutcome, cx: &mut Context) -> Option<Name> {
        self.release(cx);
        cx.metrics.moves.count(outcome);
        self.is_for_relief.then_some(uid)
    }
}

/// The move to the first of `nodes` that fits the pod's replacement on free capacity.
pub(crate) fn first_room(
    pod: &Movable,
    nodes: impl IntoIterator<Item = NodeId>,
    cx: &mut Context,
) -> Option<Move> {
    let (spec, own) = (pod.replacement.members.first()?.spec(), cx.cluster.occupant(&pod.uid)?.node.clone());
    let replacement = cx.cluster.dry_run(|cluster, counter| {
        nodes.into_iter().find_map(|id| {
            cluster.fit(spec, id, |_| false).ok()?;
            let node = Some(cluster.node(id)?.name.clone()).filter(|node| *node != own)?;
            pod.check_on(&node, vec![pod.uid.clone()], cluster, counter).ok()
        })
    });
    Some(Move { uid: pod.uid.clone(), replacement: replacement? })
}
