//! Quorum, and all or nothing.

use ullage_k8s::{Phase, Pod, SpecError};
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;

fn reasons(cache: &mut Cache) -> Vec<String> {
    cache.pass(2);
    cache.pass(1);
    cache
        .conditions
        .iter()
        .map(|n| format!("{} {}: {}", n.pod.name, n.condition.reason, n.condition.message))
        .collect()
}

#[test]
fn a_gang_goes_out_whole_and_its_first_pods_do_not_show_missing_members() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(member("p", 1, 2));
    assert_eq!(scheduler.take().len(), 0);
    cache.set(member("q", 1, 2));
    let unit = scheduler.next().unit.unwrap();
    assert_eq!((unit.members.len(), unit.needed), (2, 2));
    assert_eq!(reasons(&mut cache), [""; 0]);
}

#[test]
fn a_gang_that_cannot_be_tried_says_why() {
    let unsupported = Pod { obstacle: Some(SpecError::Unsupported("spec.x".into())), ..member("q", 1, 3) };
    for (second, want) in [
        (member("q", 1, 3), "p MissingMembers: the group needs 3 members and lacks 1"),
        (member("q", 1, 2), "p InvalidGroup: pods p and q of one group differ in their minimum"),
        (unsupported, "p Unsupported: pod q uses spec.x"),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(member("p", 1, 3));
        cache.set(second);
        let reasons = reasons(&mut cache);
        assert!(reasons.len() == 2 && reasons[0].starts_with(want), "{reasons:?}");
        assert_eq!(scheduler.take().len(), 0);
    }
}

#[test]
fn a_commit_is_taken_whole_or_not_at_all() {
    for (placements, want) in [
        (&[("p", "a")][..], Some(Invalid)),
        (&[("p", "a"), ("q", "a")], Some(Conflict)),
        (&[("p", "a"), ("q", "c")], Some(Conflict)),
        (&[("p", "a"), ("q", "b")], None),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(member("p", 3, 2));
        cache.set(member("q", 3, 2));
        assert_eq!(cache.decide_next(&mut scheduler, place(placements)), want);
        assert_eq!((cache.binds.len(), cache.free("a", "cpu")), if want.is_none() { (2, 1) } else { (0, 4) });
    }
}

#[test]
fn a_decision_for_a_gang_that_has_since_changed_is_stale() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(member("p", 1, 2));
    cache.set(member("q", 1, 2));
    let assignment = scheduler.next();
    cache.delete("q");
    assert_eq!(cache.decide(&mut scheduler, &assignment, place(&[("p", "a"), ("q", "a")])), Some(Stale));
    assert_eq!(cache.binds.len(), 0);
}

#[test]
fn members_past_the_minimum_follow_into_the_same_domain() {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["p", "q", "r"] {
        cache.set(member(name, 4, 2));
    }
    let whole = scheduler.take().pop().unwrap();
    assert_eq!(cache.decide(&mut scheduler, &whole, place(&[("p", "a"), ("q", "b")])), None);
    let rest = scheduler.next();
    assert_eq!(rest.unit.as_ref().map(|unit| (unit.needed, unit.anchors.len())), Some((1, 2)));
    assert_eq!(cache.decide(&mut scheduler, &rest, place(&[("r", "c")])), Some(Conflict));
}

#[test]
fn quorum_counts_running_and_succeeded_members_only() {
    let sibling = || bound(member("old", 1, 2), "a");
    for (sibling, is_tried) in [
        (sibling(), true),
        (Pod { phase: Phase::Succeeded, ..sibling() }, true),
        (Pod { phase: Phase::Failed, ..sibling() }, false),
        (Pod { terminating: true, ..sibling() }, false),
        (Pod { namespace: "other".into(), ..sibling() }, false),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(sibling);
        cache.set(member("new", 1, 2));
        assert_eq!(scheduler.take().len(), usize::from(is_tried));
    }
}

#[test]
fn a_running_gang_that_is_left_alone_causes_no_write() {
    let mut cache = Cache::standby();
    let running = |name, next: &str| Pod {
        next_in_commit: Some(next.into()),
        term: Some(0),
        ..bound(member(name, 1, 2), "a")
    };
    let gang = [running("p", "q"), running("q", "p")];
    for pod in gang.iter() {
        cache.set(pod.clone());
    }
    let mut scheduler = cache.lead();
    for _ in 0..20 {
        for pod in gang.iter() {
            cache.set(pod.clone());
        }
        cache.pass(30);
    }
    let Cache { binds, conditions, scheduled_events, evictions, .. } = cache;
    assert_eq!(
        [binds.len(), conditions.len(), scheduled_events.len(), evictions.len(), scheduler.take().len()],
        [0; 5]
    );
}
