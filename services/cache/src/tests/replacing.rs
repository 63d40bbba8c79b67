//! Gangs that have started: lost members, their replacements, and what a new leader makes of them.

use std::time::Duration;

use serde_json::json;
use ullage_k8s::{
    ClaimRef, Condition, Event, Owner, Phase, Pod,
    group::{Dialect::Volcano, GroupSpec},
};
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;
use crate::input::WatchEvent;

const GANG: &str = "group//g";

/// A member that this or an earlier leader has bound, in a gang that has reached its minimum.
fn running(name: &str, minimum: u32, node: &str) -> Pod {
    let (term, minimum_at_commit) = (Some(0), Some(minimum));
    Pod { phase: Phase::Running, term, minimum_at_commit, ..bound(member(name, 2, minimum), node) }
}

fn failed(pod: Pod) -> Pod {
    Pod { phase: Phase::Failed, ..pod }
}

fn of_job(job: &str, pod: Pod) -> Pod {
    Pod { owner: Some(Owner::new("Job", job, job)), ..pod }
}

fn set_job(cache: &mut Cache, uid: &str, spec: serde_json::Value, succeeded: u32) {
    let job = json!({"metadata": {"uid": uid}, "spec": spec, "status": {"succeeded": succeeded}});
    cache.event(WatchEvent::Job(Event::Updated(ullage_k8s::decode(&job).unwrap())));
}

/// p and q fill node a, and r has half of b.
fn trio(minimum: u32) -> (Cache, Scheduler) {
    let mut cache = Cache::standby();
    for (name, node) in [("p", "a"), ("q", "a"), ("r", "b")] {
        cache.set(of_job("j", running(name, minimum, node)));
    }
    let scheduler = cache.lead();
    (cache, scheduler)
}

#[test]
fn a_lost_members_resources_are_reserved_from_when_it_leaves_until_it_is_replaced() {
    let (mut cache, mut scheduler) = trio(3);
    cache.set(Pod { terminating: true, ..of_job("j", running("r", 3, "b")) });
    cache.pass(100);
    assert_eq!((cache.reserved(), cache.free("b", "cpu")), ([0; 3], 2));
    cache.delete("r");
    cache.pass(59);
    assert_eq!((cache.reserved(), cache.free("b", "cpu")), ([0, 2, 0], 2));

    cache.set(pod("other", 3));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("other", "b")])), Some(Conflict));
    cache.delete("other");
    scheduler.take();
    cache.set(of_job("j", member("s", 2, 3)));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("s", "b")])), None);
    assert_eq!((cache.reserved(), cache.metrics().reservations.get("used")), ([0; 3], 1));
}

#[test]
fn nothing_is_reserved_for_a_member_that_no_pod_will_replace() {
    let with_disruption = |reason: &str| Pod {
        terminating: true,
        disruption: Some(Condition { reason: reason.into(), message: "".into() }),
        ..of_job("j", running("r", 3, "b"))
    };
    type Case<'a> = (&'a str, u32, &'a dyn Fn(&mut Cache), i64);
    let cases: [Case; 10] = [
        ("a head past the minimum", 2, &|cache| cache.set(Pod { is_head: true, ..running("r", 2, "b") }), 2),
        ("deleted", 3, &|_| {}, 2),
        ("scaled down", 2, &|_| {}, 0),
        ("a failure past the minimum", 2, &|cache| cache.set(failed(running("r", 2, "b"))), 2),
        ("a drain past the minimum", 2, &|cache| cache.set(with_disruption("EvictionByEvictionAPI")), 2),
        ("preempted", 3, &|cache| cache.set(with_disruption("PreemptionByScheduler")), 0),
        ("succeeded", 3, &|cache| cache.set(Pod { phase: Phase::Succeeded, ..running("r", 3, "b") }), 0),
        ("cleaned up", 3, &|cache| cache.set(Pod { phase: Phase::Succeeded, ..running("p", 3, "a") }), 0),
        ("suspended", 3, &|cache| set_job(cache, "j", json!({"suspend": true}), 0), 0),
        ("all deleted", 3, &|cache| ["p", "q"].into_iter().for_each(|uid| cache.delete(uid)), 0),
    ];
    for (case, minimum, before, want) in cases {
        let (mut cache, _scheduler) = trio(minimum);
        before(&mut cache);
        cache.delete("r");
        assert_eq!(cache.reserved(), [0, want, 0], "{case}");
        cache.pass(60);
        assert_eq!(cache.reserved(), [0; 3], "{case}");
        for uid in ["p", "q"] {
            cache.delete(uid);
        }
        assert_eq!(cache.remembered(), [""; 0], "{case}");
    }
}

#[test]
fn a_pod_group_that_is_deleted_ends_the_reservation_unless_it_is_soon_created_again() {
    for (is_created_again, want) in [(true, 1), (false, 0)] {
        let (mut cache, _scheduler) = Cache::leader();
        let pod_group = group(Volcano, GroupSpec { min_member: 2, ..GroupSpec::default() });
        cache.set_group(pod_group.clone());
        for name in ["p", "q"] {
            cache.set(bound(member_of(Volcano, name, 1), "a"));
        }
        cache.delete("q");
        cache.event(WatchEvent::VolcanoGroup(Event::Deleted("/g".into())));
        cache.pass(4);
        assert_eq!(cache.reserved(), [1, 0, 0]);
        assert_eq!(cache.cluster().gang(GANG).unwrap().quorum.members, 2, "p is no surplus meanwhile");
        if is_created_again {
            cache.set_group(pod_group);
        }
        cache.pass(1);
        assert_eq!(cache.reserved(), [want, 0, 0]);
    }
}

#[test]
fn replacements_are_placed_one_at_a_time_and_one_that_is_never_bound_costs_the_gang_nothing() {
    let (mut cache, mut scheduler) = trio(3);
    for uid in ["q", "r"] {
        cache.delete(uid);
    }
    for name in ["s", "t"] {
        cache.set(of_job("j", member(name, 2, 3)));
    }
    let both = scheduler.take().pop().unwrap();
    assert_eq!(both.unit.as_ref().unwrap().needed, 1);
    assert_eq!(cache.decide(&mut scheduler, &both, place(&[("s", "a"), ("t", "b")])), None);
    cache.confirm(of_job("j", member("s", 2, 3)));
    cache.answer("t", Some("no"));
    cache.pass(1);
    cache.decide_next(&mut scheduler, wait("full"));
    cache.pass(45);
    assert_eq!((cache.evictions.len(), cache.has_partial_gangs()), (0, false));
}

#[test]
fn a_raised_minimum_is_met_whole_and_does_not_hold_up_a_replacement() {
    let (mut cache, mut scheduler) = trio(3);
    for name in ["s", "t"] {
        cache.set(of_job("j", member(name, 2, 5)));
    }
    assert_eq!(scheduler.next().unit.unwrap().needed, 2);
    cache.delete("r");
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("s", "b")])), None);
    assert_eq!(cache.binds[0].minimum, Some(3));
}

#[test]
fn a_member_that_had_run_and_is_rejected_after_a_reboot_is_only_lost() {
    let (mut cache, _scheduler) = trio(3);
    cache.set(Pod { next_in_commit: Some("r".into()), ..of_job("j", running("q", 3, "a")) });
    cache.set(Pod { rejected: true, ..failed(of_job("j", running("r", 3, "b"))) });
    cache.pass(45);
    assert_eq!((cache.evictions.len(), cache.reserved()), (0, [0, 2, 0]));
    assert!(!cache.cluster().node_named("b").unwrap().backed_off);
}

#[test]
fn a_member_that_cannot_be_placed_waits_alone_if_the_gang_can_do_without_it() {
    let claims = vec![ClaimRef { key: "missing".into(), is_ephemeral: false }];
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(Pod { claims, ..member("third", 1, 2) });
    for name in ["p", "q"] {
        cache.set(member(name, 1, 2));
    }
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a")])), None);
    for name in ["p", "q"] {
        cache.confirm(member(name, 1, 2));
    }
    cache.delete("q");
    cache.set(member("replacement", 1, 2));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("replacement", "a")])), None);
    cache.confirm(member("replacement", 1, 2));
    assert_eq!(cache.shown("third"), "VolumeNotReady: pod third: the claim missing does not exist");
}

#[test]
fn a_second_run_counts_on_no_pod_of_the_first() {
    for phase in [Phase::Succeeded, Phase::Running] {
        let (mut cache, mut scheduler) = Cache::leader();
        for name in ["p", "q", "r"] {
            cache.set(Pod { phase, ..of_job("first", running(name, 3, "c")) });
        }
        for (name, tries) in [("s", 0), ("t", 0), ("u", 1)] {
            cache.set(of_job("second", member(name, 1, 3)));
            let units = Vec::from_iter(scheduler.take().into_iter().map(|it| it.unit.unwrap()));
            assert_eq!(units.len(), tries, "{phase:?}");
            assert!(units.iter().all(|unit| unit.needed == 3 && unit.anchors.is_empty()), "{units:?}");
        }
    }
}

#[test]
fn two_runs_that_wait_together_start_one_after_the_other() {
    let (mut cache, mut scheduler) = Cache::leader();
    for (name, job, created) in [("a1", "late", 2), ("a2", "late", 2), ("b1", "early", 1), ("b2", "early", 1)]
    {
        cache.set(Pod { created, ..of_job(job, member(name, 1, 2)) });
    }
    let early = scheduler.take().pop().unwrap();
    assert!(cache.shown("a1").starts_with("EarlierRun: "));
    assert_eq!(cache.decide(&mut scheduler, &early, place(&[("b1", "a"), ("b2", "a")])), None);
    for name in ["b1", "b2"] {
        cache.confirm(Pod { created: 1, ..of_job("early", member(name, 1, 2)) });
    }
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("a1", "a")])), Some(Invalid));
}

#[test]
fn a_new_leader_reserves_for_a_run_whose_job_backs_off_while_the_next_run_waits() {
    let mut cache = Cache::standby();
    set_job(&mut cache, "first", json!({"parallelism": 2}), 0);
    for pod in [running("p", 2, "a"), failed(running("q", 2, "b"))] {
        cache.set(of_job("first", pod));
    }
    for name in ["r", "s"] {
        cache.set(of_job("second", member(name, 1, 2)));
    }
    let mut scheduler = cache.lead();
    assert_eq!((cache.reserved(), scheduler.take().len()), ([0, 2, 0], 0));
    set_job(&mut cache, "first", json!({"parallelism": 2, "suspend": true}), 0);
    assert_eq!((cache.reserved(), scheduler.take_keys()), ([0; 3], vec![GANG.into()]));
}

#[test]
fn a_drained_members_replacement_gets_the_next_node_in_its_rack_although_it_does_not_exist_yet() {
    let (mut cache, _scheduler) = trio(3);
    cache.set(bound(pod("filler", 4), "c"));
    let cordoned =
        json!({"metadata": {"name": "b", "labels": {"rack": "r1"}}, "spec": {"unschedulable": true}});
    cache.event(WatchEvent::Node(Event::Updated(ullage_k8s::decode(&cordoned).unwrap())));
    cache.delete("r");
    cache.delete("filler");
    assert_eq!(cache.reserved(), [0, 2, 0], "c is in another rack");
    cache.set_node("a", "r1", 6);
    assert_eq!(cache.reserved(), [2, 0, 0]);
    cache.pass(60);
    assert_eq!(cache.reserved(), [0; 3]);
}

#[test]
fn jobs_that_need_each_other_to_reach_the_minimum_are_one_run() {
    let (mut cache, mut scheduler) = Cache::leader();
    for (job, parallelism) in [("servers", 2), ("worker", 1)] {
        set_job(&mut cache, job, json!({"parallelism": parallelism}), 0);
    }
    for name in ["p", "q"] {
        cache.set(of_job("servers", running(name, 2, "a")));
    }
    cache.set(of_job("worker", member("r", 1, 2)));
    assert_eq!(scheduler.take_keys(), [GANG]);
}

#[test]
fn a_gang_says_that_it_lacks_members_only_once_they_have_stopped_arriving() {
    let (mut cache, _scheduler) = Cache::leader();
    for index in 0..10 {
        cache.set(member(&index.to_string(), 1, 64));
        cache.pass(1);
    }
    assert_eq!(cache.conditions.len(), 0);
    assert_eq!(cache.shown("0"), "MissingMembers: the group needs 64 members and lacks 54");
}

#[test]
fn a_new_leader_reserves_for_lost_members_for_the_time_that_they_have_left() {
    let ago = |seconds| Some(jiff::Timestamp::now().as_second() - seconds);
    let failure =
        |minimum, seconds| Some(Pod { failed_at: ago(seconds), ..failed(running("r", minimum, "b")) });
    // The node of a pod that is gone is not known, so the first in the gang's rack that fits is taken.
    for (minimum, lost, seconds_left) in [(3, failure(3, 20), 40), (2, failure(2, 20), 40), (3, None, 60)] {
        let mut cache = Cache::standby();
        for pod in ["p", "q"].map(|name| running(name, minimum, "a")).into_iter().chain(lost) {
            cache.set(pod);
        }
        cache.lead();
        cache.pass(seconds_left - 5);
        assert_eq!(cache.reserved(), [0, 2, 0]);
        cache.pass(5);
        assert_eq!(cache.reserved(), [0; 3]);
    }
}

#[test]
fn a_new_leader_reserves_the_rest_of_min_resources_for_the_time_that_is_left() {
    for (age, want) in [(10, 6), (100, 0)] {
        let mut cache = Cache::standby();
        let timeout = Some(Duration::from_secs(60));
        cache.set_group(group(
            Volcano,
            GroupSpec { min_resources: [("cpu", 7)].into(), timeout, ..GroupSpec::default() },
        ));
        let scheduled_at = Some(jiff::Timestamp::now().as_second() - age);
        cache.set(Pod { scheduled_at, ..bound(member_of(Volcano, "driver", 1), "a") });
        cache.lead();
        cache.pass(45);
        assert_eq!(cache.reserved().iter().sum::<i64>(), want);
        cache.pass(5);
        assert_eq!(cache.reserved(), [0; 3]);
    }
}
