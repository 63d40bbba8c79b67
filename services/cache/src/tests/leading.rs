//! Terms, commits and assumed pods.

use ullage_k8s::{Event, Phase, Pod};
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;
use crate::{input::*, writes::*};

#[test]
fn a_winner_assigns_nothing_until_it_has_listed_pods_in_its_own_term() {
    let mut cache = Cache::standby();
    cache.win(2);
    assert!(cache.join().is_err());
    cache.list_pods_in(1);
    assert!(cache.join().is_err());
    cache.list_pods_in(2);
    assert!(cache.join().is_ok());
}

#[test]
fn units_go_out_by_priority_then_age_and_only_if_they_are_ours() {
    let (mut cache, gone) = Cache::leader();
    cache.input(Input::Leave(gone.id));
    cache.set(Pod { created: 2, ..pod("a-young", 1) });
    cache.set(Pod { created: 1, ..pod("old", 1) });
    cache.set(Pod { created: 3, priority: 9, ..pod("urgent", 1) });
    cache.set(Pod { scheduler_name: "other".into(), ..pod("theirs", 1) });
    cache.set(Pod { gated: true, ..pod("gated", 1) });
    cache.set(Pod { terminating: true, ..pod("leaving", 1) });
    assert_eq!(cache.join().unwrap().take_keys(), ["pod/urgent", "pod/old", "pod/a-young"]);
}

#[test]
fn the_second_commit_to_the_same_node_is_refused_and_assigned_again() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 3));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), None);
    cache.set(pod("q", 3));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "a")])), Some(Conflict));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "b")])), None);
    assert_eq!(cache.binds.iter().map(|bind| bind.node.as_str()).collect::<Vec<_>>(), ["a", "b"]);
}

#[test]
fn every_schedulers_pods_count_until_they_are_terminal_or_gone() {
    let mut cache = Cache::standby();
    let theirs = || Pod { scheduler_name: "other".into(), ..bound(pod("p", 3), "a") };
    cache.set(Pod { terminating: true, ..theirs() });
    assert_eq!(cache.free("a", "cpu"), 1);
    cache.set(Pod { phase: Phase::Failed, ..theirs() });
    assert_eq!(cache.free("a", "cpu"), 4);
}

#[test]
fn a_repeated_decision_has_no_second_effect() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 1));
    let assignment = scheduler.next();
    assert_eq!(cache.decide(&mut scheduler, &assignment, place(&[("p", "a")])), None);
    scheduler.last_decision -= 1;
    assert_eq!(cache.decide(&mut scheduler, &assignment, place(&[("p", "a")])), None);
    assert_eq!(cache.decide(&mut scheduler, &assignment, place(&[("p", "b")])), Some(Stale));
    assert_eq!((cache.binds.len(), cache.free("a", "cpu")), (1, 3));
}

#[test]
fn a_pod_stays_assumed_until_the_watch_shows_it_bound_or_deleted() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 3));
    cache.decide_next(&mut scheduler, place(&[("p", "a")]));
    cache.answer("p", None);
    cache.set(Pod { resource_version: "2".into(), ..pod("p", 3) });
    cache.pass(600);
    assert_eq!((cache.free("a", "cpu"), scheduler.take().len()), (1, 0));
    cache.set(bound(pod("p", 3), "b"));
    assert_eq!((cache.free("a", "cpu"), cache.free("b", "cpu")), (4, 1));
}

#[test]
fn a_denied_bind_frees_the_capacity_and_backs_off_for_longer_each_time() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 4));
    for backoff in [1, 2, 4] {
        cache.decide_next(&mut scheduler, place(&[("p", "a")]));
        cache.answer("p", Some("no\nway"));
        cache.pass(backoff - 1);
        assert_eq!((cache.free("a", "cpu"), scheduler.take().len()), (4, 0));
        cache.pass(1);
    }
    let condition = &cache.conditions[0].condition;
    assert_eq!((condition.reason.as_str(), condition.message.as_str()), ("BindDenied", "no way"));
}

#[test]
fn losing_the_lease_drops_assumed_pods_and_schedulers_but_not_bound_pods() {
    let (mut cache, mut scheduler) = Cache::leader();
    for (name, node) in [("p", "a"), ("q", "b")] {
        cache.set(pod(name, 3));
        cache.decide_next(&mut scheduler, place(&[(name, node)]));
    }
    cache.set(bound(pod("q", 3), "b"));
    cache.lose_lease();
    assert_eq!((cache.free("a", "cpu"), cache.free("b", "cpu"), scheduler.is_dropped()), (4, 1, true));
}

#[test]
fn a_scheduler_that_leaves_or_hangs_gives_its_units_back_and_the_one_that_it_was_working_on_backs_off() {
    let (mut cache, mut first) = Cache::leader();
    for name in ["p", "q"] {
        cache.set(pod(name, 1));
    }
    let mut second = cache.join().unwrap();
    cache.input(Input::Leave(first.id));
    assert_eq!((first.take_keys().len(), second.take_keys()), (2, vec!["pod/q".into()]));
    cache.pass(1);
    assert_eq!(second.take_keys(), ["pod/p"]);

    // Both have now been with two schedulers that were lost.
    let mut third = cache.join().unwrap();
    cache.pass(15);
    assert_eq!((second.is_dropped(), third.take_keys()), (true, vec![]));
    for key in ["pod/q", "pod/p"] {
        cache.pass(1);
        assert_eq!(third.take_keys(), [key]);
    }
}

#[test]
fn a_nonsensical_decision_is_refused_and_not_retried_at_once() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 1));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("someone-else", "a")])), Some(Invalid));
    assert_eq!((scheduler.take().len(), cache.binds.len()), (0, 0));
    cache.pass(1);
    assert_eq!(scheduler.take_keys(), ["pod/p"]);
}

#[test]
fn an_assumed_pod_that_is_deleted_frees_its_node_before_its_finalizers_run() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 3));
    cache.decide_next(&mut scheduler, place(&[("p", "a")]));
    cache.set(Pod { terminating: true, ..pod("p", 3) });
    assert_eq!(cache.free("a", "cpu"), 4);
}

#[test]
fn a_node_whose_kubelet_rejects_our_pods_is_backed_off_for_longer_each_time() {
    let (mut cache, mut scheduler) = Cache::leader();
    let reject = |cache: &mut Cache, pod: Pod| {
        cache.set(bound(pod.clone(), "a"));
        cache.set(Pod { phase: Phase::Failed, rejected: true, ..bound(pod, "a") });
    };
    let is_backed_off = |cache: &mut Cache| cache.node("a").unwrap().state.unwrap().node.unwrap().backed_off;
    reject(&mut cache, Pod { scheduler_name: "other".into(), ..pod("theirs", 1) });
    assert!(!is_backed_off(&mut cache));
    for (round, seconds) in [10, 20, 10].into_iter().enumerate() {
        let rejected = pod(&format!("rejected-{round}"), 1);
        reject(&mut cache, rejected.clone());
        reject(&mut cache, pod(&format!("also-{round}"), 1));
        cache.set_node("a", "r1", 4);
        cache.set(pod("p", 1));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), Some(Conflict));
        cache.delete("p");
        cache.pass(seconds - 1);
        assert!(is_backed_off(&mut cache));
        cache.pass(1);
        // A relist shows the same failure again.
        cache.set(Pod { phase: Phase::Failed, rejected: true, ..bound(rejected, "a") });
        assert!(!is_backed_off(&mut cache));
        cache.pass(600 * round as u64);
        cache.input(Input::Leave(scheduler.id));
        scheduler = cache.join().unwrap();
    }
}

#[test]
fn a_cache_that_cannot_list_or_has_given_up_the_term_does_not_hold_the_lease() {
    assert!(!Cache::new().state.can_lead());
    let mut cache = Cache::standby();
    cache.win(1);
    cache.event(WatchEvent::Pod(Event::Failed("403".into())));
    assert!(!cache.state.can_lead());
    cache.list_pods_in(1);
    cache.event(WatchEvent::Pod(Event::Failed("429".into())));
    assert!(cache.state.can_lead(), "a leader's assumed pods are right without the watch");

    cache.lose_lease();
    cache.list_pods_in(1);
    cache.win(1);
    assert!(cache.join().is_err() && !cache.state.can_lead());
    cache.win(2);
    cache.list_pods_in(2);
    assert!(cache.join().is_ok());
}

#[test]
fn a_stalled_bind_stays_assumed_and_says_so() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("p", 4));
    cache.decide_next(&mut scheduler, place(&[("p", "a")]));
    cache.written(WriteResult::BindStalled { uid: "p".into(), error: "504".into() });
    cache.pass(1);
    assert_eq!((cache.free("a", "cpu"), cache.conditions[0].condition.reason.as_str()), (0, "BindStalled"));
}
