//! Partially bound gangs and late binds.

use ullage_k8s::{Condition, Phase, Pod};
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;
use crate::{input::*, writes::*};

const GANG: &str = "group//g";

/// Bound by an earlier leader, in a commit whose next pod is `next`.
fn old(pod: Pod, node: &str, next: &str) -> Pod {
    Pod { term: Some(0), next_in_commit: Some(next.into()), ..bound(pod, node) }
}

/// A new leader that finds p and q bound, r not, and an urgent pod that wants the same node.
fn after_a_crash() -> (Cache, Scheduler) {
    let mut cache = Cache::standby();
    cache.set(old(member("p", 2, 3), "a", "r"));
    cache.set(old(member("q", 2, 3), "a", "p"));
    cache.set(member("r", 4, 3));
    cache.set(Pod { priority: 1000, ..pod("urgent", 4) });
    let scheduler = cache.lead();
    (cache, scheduler)
}

#[test]
fn the_missing_member_is_placed_before_any_other_unit() {
    let (mut cache, mut scheduler) = after_a_crash();
    cache.pass(10);
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("r", "b")])), None);
    assert_eq!(scheduler.take_keys(), ["pod/urgent"]);
    cache.confirm(member("r", 4, 3));
    cache.pass(600);
    assert_eq!((cache.evictions.len(), cache.metrics().partial_gangs.get("completed")), (0, 1));
}

#[test]
fn a_placement_that_was_already_in_flight_gives_way_when_capacity_comes_for_the_gang() {
    let (mut cache, mut scheduler) = after_a_crash();
    cache.decide_next(&mut scheduler, wait("full"));
    let urgent = scheduler.next();
    cache.set_node("b", "r1", 5);
    assert_eq!(cache.decide(&mut scheduler, &urgent, place(&[("urgent", "b")])), Some(Stale));
    assert_eq!(scheduler.take_keys(), [GANG]);
}

#[test]
fn a_gang_is_evicted_only_after_its_time_and_a_failed_attempt() {
    let (mut cache, scheduler) = after_a_crash();
    cache.input(Input::Leave(scheduler.id));
    cache.pass(600);
    assert_eq!(cache.evictions.len(), 0, "no scheduler has tried");
    let mut scheduler = cache.join().unwrap();
    cache.decide_next(&mut scheduler, wait("full"));
    assert_eq!(cache.evict(0), ["p", "q"]);

    // Nothing could be evicted, so it may still be completed.
    let gang = scheduler
        .take()
        .into_iter()
        .find(|assignment| assignment.unit.as_ref().unwrap().key == GANG)
        .unwrap();
    cache.decide(&mut scheduler, &gang, wait("full"));
    cache.input(Input::Leave(scheduler.id));
    cache.pass(29);
    assert_eq!(cache.evictions.len(), 0);
    cache.pass(1);
    assert_eq!(cache.evict(1), ["p", "q"]);

    // A budget that spares the last pod must not keep the gang from being made whole again.
    cache.set(member("p2", 2, 3));
    let mut scheduler = cache.join().unwrap();
    cache.decide_next(&mut scheduler, wait("full"));
    cache.input(Input::Leave(scheduler.id));
    cache.pass(30);
    assert_eq!(cache.evict(1), ["q"]);
    assert_eq!(cache.metrics().partial_gangs.get("evicted"), 1);
}

#[test]
fn a_gang_that_lost_a_member_later_or_is_finishing_is_not_partially_bound() {
    let done = Pod { phase: Phase::Succeeded, ..old(member("q", 1, 2), "a", "r") };
    for others in [vec![member("replacement", 1, 2)], vec![done, member("r", 1, 2)]] {
        let mut cache = Cache::standby();
        cache.set(old(member("p", 1, 2), "a", "q"));
        for pod in others {
            cache.set(pod);
        }
        let mut scheduler = cache.lead();
        cache.decide_next(&mut scheduler, wait("full"));
        cache.pass(45);
        assert_eq!(cache.evictions.len(), 0);
    }
}

fn placed_pair() -> (Cache, Scheduler) {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["p", "q"] {
        cache.set(member(name, 4, 2));
    }
    cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "b")]));
    (cache, scheduler)
}

#[test]
fn a_denied_member_stays_assumed_until_the_gang_is_given_up() {
    let (mut cache, mut scheduler) = placed_pair();
    cache.answer("q", Some("not q"));
    cache.confirm(member("p", 4, 2));
    for pause in [1, 2, 4, 8] {
        cache.pass(pause - 1);
        assert_eq!((cache.free("b", "cpu"), scheduler.take().len()), (0, 0));
        cache.pass(1);
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "b")])), None);
        cache.answer("q", Some("not q"));
    }
    cache.pass(15);
    assert!(
        cache.evictions[0].why.message.ends_with("were bound within 30s: not q"),
        "{:?}",
        cache.evictions
    );
    assert_eq!((cache.evict(1), cache.free("a", "cpu"), cache.free("b", "cpu")), (vec!["p".into()], 4, 4));
}

#[test]
fn a_gang_that_is_denied_whole_is_forgotten_and_backs_off() {
    let (mut cache, mut scheduler) = placed_pair();
    for name in ["p", "q"] {
        cache.answer(name, Some("no"));
    }
    assert_eq!((cache.free("a", "cpu"), cache.free("b", "cpu"), scheduler.take().len()), (4, 4, 0));
    cache.pass(1);
    assert_eq!((scheduler.take_keys(), cache.conditions.len()), (vec![GANG.into()], 2));
    assert_eq!(cache.metrics().partial_gangs.get("gone"), 0);
}

#[test]
fn late_binds_are_counted_and_only_the_excess_is_evicted() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("ours", 1));
    cache.decide_next(&mut scheduler, place(&[("ours", "a")]));
    for (name, cpu) in [("fits", 2), ("excess", 2), ("fits-after-all", 1)] {
        cache.set(pod(name, cpu));
        cache.set(old(pod(name, cpu), "a", ""));
    }
    // Another scheduler's bind is left to the kubelet.
    cache.set(pod("theirs", 9));
    cache.set(bound(pod("theirs", 9), "a"));
    assert_eq!(cache.evict(0), ["excess"]);
    cache.pass(5);
    assert_eq!(cache.evict(1), ["excess"]);
    assert_eq!(["harmless", "undone"].map(|outcome| cache.metrics().late_binds.get(outcome)), [2, 1]);
}

#[test]
fn a_late_bind_that_splits_a_gang_takes_the_whole_gang_with_it() {
    let (mut cache, _scheduler) = placed_pair();
    cache.set(old(member("p", 4, 2), "c", "q"));
    assert_eq!(cache.evictions.len(), 0, "a bind is still on its way");
    cache.confirm(member("q", 4, 2));
    assert_eq!(cache.evict(2), ["p", "q"]);
    assert_eq!(cache.metrics().partial_gangs.get("evicted"), 1);
}

#[test]
fn a_new_leader_goes_on_with_an_eviction_that_was_left_half_done() {
    for (reason, minimum, is_evicted) in
        [("LateBind", 2, true), ("LateBind", 1, false), ("EvictionByEvictionAPI", 2, false)]
    {
        let mut cache = Cache::standby();
        let disruption = Some(Condition { reason: reason.into(), message: "".into() });
        cache.set(Pod { disruption, ..old(member("p", 1, minimum), "a", "evicted") });
        cache.lead();
        cache.pass(30);
        assert_eq!(cache.evictions.len(), usize::from(is_evicted), "{reason} {minimum}");
    }
}

#[test]
fn a_late_member_of_a_gang_that_was_evicted_does_not_stay_alone() {
    let (mut cache, _scheduler) = Cache::leader();
    cache.set(member("p", 1, 2));
    cache.set(old(member("p", 1, 2), "a", "evicted"));
    cache.pass(30);
    assert_eq!(cache.evict(1), ["p"]);
}

#[test]
fn a_gang_is_placed_one_member_at_a_time_and_each_shows_the_gap_that_is_left() {
    let mut cache = Cache::standby();
    cache.set(old(member("p", 1, 3), "a", "q"));
    for name in ["q", "r"] {
        cache.set(member(name, 3, 3));
    }
    let mut scheduler = cache.lead();
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "a")])), None);
    assert_eq!(cache.binds[0].next.as_deref(), Some("r"));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("r", "b")])), None);
}

#[test]
fn a_member_that_is_rejected_or_deleted_before_it_starts_leaves_its_gang_partially_bound() {
    for is_rejected in [true, false] {
        let (mut cache, _scheduler) = placed_pair();
        cache.confirm(member("p", 4, 2));
        if is_rejected {
            cache.confirm(member("q", 4, 2));
            cache.set(Pod { phase: Phase::Failed, rejected: true, ..bound(member("q", 4, 2), "b") });
        } else {
            cache.delete("q");
        }
        cache.pass(30);
        assert_eq!(cache.evict(1), ["p"]);
    }
}

#[test]
fn running_members_do_not_pay_for_replacements_or_a_surplus_that_is_denied() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(old(member("survivor", 1, 3), "a", "lost"));
    for name in ["p", "q"] {
        cache.set(member(name, 1, 3));
    }
    let both = scheduler.take().pop().unwrap();
    assert_eq!(cache.decide(&mut scheduler, &both, place(&[("p", "a"), ("q", "a")])), None);
    for name in ["p", "q"] {
        cache.answer(name, Some("no"));
    }
    cache.input(Input::Leave(scheduler.id));
    assert_eq!((cache.free("a", "cpu"), cache.has_partial_gangs()), (3, false));

    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["p", "q", "surplus"] {
        cache.set(member(name, 1, 2));
    }
    let whole = scheduler.take().pop().unwrap();
    cache.decide(&mut scheduler, &whole, place(&[("p", "a"), ("q", "a"), ("surplus", "a")]));
    for name in ["p", "q"] {
        cache.confirm(member(name, 1, 2));
    }
    cache.answer("surplus", Some("no"));
    cache.delete("q");
    assert!(!cache.has_partial_gangs());
}

#[test]
fn a_member_that_joins_assumed_members_is_partially_bound_if_they_are_never_bound() {
    let (mut cache, mut scheduler) = placed_pair();
    cache.set(member("follower", 0, 2));
    cache.decide_next(&mut scheduler, place(&[("follower", "a")]));
    cache.confirm(member("follower", 0, 2));
    for name in ["p", "q"] {
        cache.answer(name, Some("no"));
    }
    cache.pass(30);
    assert_eq!(cache.evict(1), ["follower"]);
}

#[test]
fn members_that_are_bound_while_their_gang_is_being_evicted_follow_at_once() {
    let (mut cache, _scheduler) = Cache::leader();
    for name in ["p", "q"] {
        cache.set(member(name, 5, 2));
    }
    cache.set(old(member("p", 5, 2), "a", "q"));
    cache.set(old(member("q", 5, 2), "b", "p"));
    assert_eq!(cache.answer_eviction(EvictionOutcome::Done).1, "p");
    assert_eq!(cache.evict(1), ["q"]);
}
