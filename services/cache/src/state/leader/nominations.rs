//! Units for which pods are being evicted.
//!
//! The room is reserved where the plan put the unit, and the unit may not preempt again until its victims have
//! gone. It is then decided afresh, and may go wherever fits. A new leader knows nothing of this, but the victims
//! are leaving by then, and a scheduler counts on such pods before it evicts any others.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{Cluster, Name, Place, Preemption, Purpose, Template, Unit, Violation};

use super::{Leader, PodRef, queue::Setback, reservations::replace};
use crate::state::{
    Picture, Roster,
    roster::{Census, PREEMPTED, condition},
};

/// After this long, victims that are still there are taken for stuck.
const PATIENCE: Duration = Duration::from_secs(600);
/// How long a node's report may go on showing zones as a victim's. Exporters commonly write once a minute.
const REPORT_LAG: Duration = Duration::from_secs(90);
/// Before a unit's key, it is the key of the unit's eviction.
const PREFIX: &str = "for/";

pub(super) struct Nomination {
    /// Each pod's UID, node and template.
    members: Vec<(Name, Name, Arc<Template>)>,
    /// The plan counts on NUMA zones, which are free only once the node reports it.
    needs_report: bool,
    /// Those that have not gone yet, and their gangs' keys.
    victims: Vec<(Name, Name)>,
    why: Condition,
    deadline: Instant,
}

impl Leader {
    pub(super) fn preempt(
        &mut self,
        unit: &Unit,
        place: &Place,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) -> Result<(), Violation> {
        let key = &unit.key;
        unit.check_victims(&place.victims, self.victims.iter(), picture.cluster())?;
        let grants = picture.check(unit, place)?;
        self.end_nomination(key, "given up", picture);
        self.stop_starving(key, "given up", picture);
        self.late_members.remove(key);
        let needs_report = grants.iter().any(|grant| !grant.zones.is_empty());
        let members: HashMap<_, _> = unit.members.iter().map(|member| (&member.uid, member)).collect();
        let seats = place.placements.iter().filter_map(|it| Some((*members.get(&it.uid)?, it.node.clone())));
        let reservation = unit.reservation(Purpose::Preempting);
        let holds = seats.clone().zip(grants).map(|((member, node), grant)| unit.hold(member, node, grant));
        let stand_ins = holds.map(|hold| reservation.clone().stand_in(hold));
        replace(key, reservation.clone().occupants(&place.rooms(unit)).chain(stand_ins), picture);

        let cluster = picture.cluster();
        let victims =
            || place.victims.iter().filter_map(|uid| Some((uid, cluster.occupant(uid)?.profile()?)));
        let staying = victims().filter(|(_, pod)| !pod.is_leaving);
        let pods = staying.map(|(uid, pod)| PodRef {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            uid: uid.clone(),
        });
        // The preemptor's name is not for those who may read only the victim's namespace.
        let verdict = condition(PREEMPTED, &format!("preempted for a unit of priority {}", unit.priority));
        self.evictions.request(&eviction_key(key), pods.collect(), &verdict, now);
        self.victims.extend(place.victims.iter().cloned());

        let count = place.victims.len();
        let why = condition(
            "Unschedulable",
            &format!("its room is reserved, and it waits for {count} preempted pod(s) to go"),
        );
        place.placements.iter().for_each(|it| self.notices.nominate(&it.uid, Some(it.node.clone())));
        self.notices.post_all(unit, roster, &why, now);
        let nomination = Nomination {
            members: seats
                .map(|(member, node)| (member.uid.clone(), node, member.template.clone()))
                .collect(),
            needs_report,
            victims: victims().map(|(uid, pod)| (uid.clone(), pod.gang.clone())).collect(),
            why,
            deadline: now + PATIENCE,
        };
        self.nominations.insert(key.clone(), nomination);
        self.changed.insert(key.clone());
        Ok(())
    }

    /// Why the unit waits, if it is for its victims.
    pub(super) fn awaits_victims(&self, key: &Name) -> Option<&Condition> {
        self.nominations
            .get(key)
            .filter(|nomination| nomination.needs_report || !nomination.victims.is_empty())
            .map(|nomination| &nomination.why)
    }

    /// Whether the unit may preempt now, given that its pods' policy is `own`.
    pub(super) fn preemption(&self, key: &Name, own: Preemption) -> Preemption {
        match own {
            _ if self.awaits_victims(key).is_some() => Preemption::Never,
            Preemption::Allowed if self.waited_in_vain.contains(key) => Preemption::OfStaying,
            own => own,
        }
    }

    /// A replacement must not join a gang on the strength of members that are about to be evicted.
    pub(super) fn is_being_preempted(&self, census: &Census) -> bool {
        !self.victims.is_empty() && census.bound.iter().any(|pod| self.victims.contains(&pod.uid))
    }

    /// The eviction with this key failed, in whole or in part.
    pub(super) fn eviction_failed(
        &mut self,
        eviction: &str,
        refusal: Option<(Name, String)>,
        picture: &mut Picture,
        now: Instant,
    ) {
        if let Some(key) =
            eviction.strip_prefix(PREFIX).map(Name::from).filter(|key| self.nominations.contains_key(key))
        {
            refusal.into_iter().for_each(|(victim, words)| self.aversions.spare(&key, victim, words, now));
            self.end_nomination(&key, "given up", picture);
            self.queue.set_back(&key, Setback::Fault, now);
        }
    }

    pub(super) fn review_nominations(&mut self, picture: &mut Picture, now: Instant) {
        let since = std::mem::replace(&mut self.nominations_reviewed, picture.cursor().sequence);
        let mut ended = Vec::new();
        for (key, nomination) in &mut self.nominations {
            if nomination.drop_gone(picture.cluster(), |uid| _ = self.victims.remove(uid)) {
                nomination.deadline = now + REPORT_LAG;
                self.changed.insert(key.clone());
            }
            if nomination.deadline <= now {
                self.waited_in_vain.extend((!nomination.victims.is_empty()).then(|| key.clone()));
                ended.push((key.clone(), "lapsed"));
            } else if picture.nodes_changed_since(since) && !nomination.is_admitted(picture.cluster()) {
                ended.push((key.clone(), "given up"));
            }
        }
        ended.into_iter().for_each(|(key, outcome)| self.end_nomination(&key, outcome, picture));
    }

    pub(super) fn end_nomination(&mut self, key: &Name, outcome: &'static str, picture: &mut Picture) {
        let Some(nomination) = self.nominations.remove(key) else { return };
        nomination.members.iter().for_each(|(uid, ..)| self.notices.nominate(uid, None));
        for (uid, gang) in nomination.victims {
            self.victims.remove(&uid);
            self.changed.extend((!gang.is_empty()).then_some(gang));
        }
        self.evictions.forget(&eviction_key(key));
        self.unreserve(key, outcome, picture);
    }
}

impl Nomination {
    fn is_admitted(&self, cluster: &Cluster) -> bool {
        let admits = |node, template| cluster.id(node).is_some_and(|id| cluster.admits(template, id).is_ok());
        self.members.iter().all(|(_, node, template)| admits(node, template))
    }

    /// Says whether the last of its victims has just gone.
    fn drop_gone(&mut self, cluster: &Cluster, mut forget: impl FnMut(&Name)) -> bool {
        let had_any = !self.victims.is_empty();
        while let Some((uid, _)) = self.victims.pop_if(|(uid, _)| cluster.occupant(uid).is_none()) {
            forget(&uid);
        }
        had_any && self.victims.is_empty()
    }
}

fn eviction_key(unit: &str) -> Name {
    format!("{PREFIX}{unit}").into()
}
