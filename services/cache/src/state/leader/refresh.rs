//! Works out what a unit calls for, from its pods and from what the leader has under way for it.

use tokio::time::Instant;
use ullage_model::{Change, Name, Precedence, Unit};

use super::{Leader, pace::Pace, repairs::Repair, sorted};
use crate::state::{
    ClusterState, PodStore,
    store::{PREEMPTED, PreEnqueue, UnitPods, condition, is_group},
};

impl Leader {
    pub(super) fn refresh_changed(
        &mut self,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        self.refresh_paces.retain(|_, pace| !pace.is_due(now));
        for key in sorted(std::mem::take(&mut self.changed)) {
            if self.refresh_paces.contains_key(&key) {
                self.changed.insert(key);
            } else {
                self.refresh(&key, cluster_state, store, now);
            }
        }
    }

    /// Tells the queue what a unit's pods now call for.
    pub(super) fn refresh(
        &mut self,
        key: &Name,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let census = store.census(key, cluster_state.cluster());
        let pace = Pace::after(store.count_members(key), now);
        if !pace.is_due(now) {
            self.refresh_paces.insert(key.clone(), pace);
        }
        let mut need = store.need(key, &census, cluster_state.cluster());
        if is_group(key) {
            self.groups.touch(key, store, now);
            self.publish_gang(key, &census, cluster_state, store);
        }
        // A replacement must not join a gang on the strength of members that are about to be evicted.
        let is_being_preempted = census.bound.iter().any(|pod| cluster_state.is_assumed_evicted(&pod.uid));
        if !is_being_preempted
            && !self.repairs.contains_key(key)
            && store.is_part_bound(&census, cluster_state.cluster())
        {
            self.begin_repair(key, now);
        }
        let repair = self.repairs.get(key);
        match (repair.and_then(Repair::verdict), &mut need) {
            (Some(verdict), PreEnqueue::Blocked(_) | PreEnqueue::Schedulable(..)) => {
                need = PreEnqueue::Blocked(verdict.clone())
            }
            (None, PreEnqueue::Schedulable(..)) if is_being_preempted => {
                need = PreEnqueue::Blocked(condition(PREEMPTED, "members of its gang are being preempted"));
            }
            // Later members would be bound on the strength of holds that may be given up.
            (None, PreEnqueue::Schedulable(..)) if self.preparations.contains_key(key) => {
                need = PreEnqueue::Nothing
            }
            // Room that comes one member at a time would otherwise go to others.
            (None, PreEnqueue::Schedulable(unit, rank))
                if repair.is_some_and(Repair::is_completing) && census.is_short() =>
            {
                let missing = std::mem::replace(&mut unit.needed, 1.into());
                if !missing.roles.is_empty() {
                    unit.members.retain(|member| missing.clone().count(&member.role));
                }
                (unit.precedence, rank.is_ordinary) = (Precedence::PartBound, false);
            }
            _ => {}
        }
        let is_placing = matches!(need, PreEnqueue::Schedulable(..));
        self.drop_unused_room(key, &census, is_placing, cluster_state);
        if !is_placing {
            self.end_nomination(key, "given up", cluster_state);
            self.waited_in_vain.remove(key);
        }
        match need {
            PreEnqueue::Nothing if store.has_unit(key) => self.queue.suspend(key),
            PreEnqueue::Nothing => self.queue.remove(key),
            PreEnqueue::Blocked(condition) => {
                self.queue.suspend(key);
                census.waiting.iter().for_each(|pod| self.notices.post(pod, condition.clone(), now));
            }
            PreEnqueue::Schedulable(mut unit, rank) => {
                unit.is_starving = self.starvation.may_reserve(key);
                unit.preemption = self.preemption(key, unit.preemption);
                self.exclusions.apply_to(&mut unit);
                if self.queue.find(key).is_some_and(|(queued, _)| !asks_the_same(queued, &unit)) {
                    self.starvation.reconsider(key);
                }
                if let Some(unit) = self.queue.offer(*unit, rank) {
                    unit.members.iter().for_each(|member| self.notices.withdraw(&member.uid));
                }
            }
        }
    }

    /// Tells schedulers what the gang cannot do without, should they preempt it.
    fn publish_gang(
        &mut self,
        key: &Name,
        census: &UnitPods,
        cluster_state: &mut ClusterState,
        store: &PodStore,
    ) {
        let gang = store.gang(census);
        let _ = if gang.is_some() { self.gangs.insert(key.clone()) } else { self.gangs.remove(key) };
        cluster_state.apply(Change::Gang(key.clone(), gang));
    }
}

fn asks_the_same(a: &Unit, b: &Unit) -> bool {
    (&a.members, &a.needed, &a.affinity, &a.min_resources)
        == (&b.members, &b.needed, &b.affinity, &b.min_resources)
}
