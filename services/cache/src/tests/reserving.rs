//! Resources that are reserved for starving gangs and for late members.

use std::time::Duration;

use ullage_k8s::{
    Pod,
    group::{Dialect::Volcano, GroupSpec},
};
use ullage_mirror::Wire;
use ullage_model::NodeResources;
use ullage_proto::cache::{RefusalReason::*, decision::Outcome};

use super::harness::*;

fn reserving(outcome: Outcome, amounts: &[(&str, i64)]) -> Outcome {
    let on_node = |&(node, cpu): &(&str, i64)| {
        NodeResources { node: node.into(), resources: [("cpu", cpu)].into() }.to_wire()
    };
    let reserve = amounts.iter().map(on_node).collect();
    match outcome {
        Outcome::Place(place) => Outcome::Place(ullage_proto::cache::Place { reserve, ..place }),
        Outcome::Wait(wait) => Outcome::Wait(ullage_proto::cache::Wait { reserve, ..wait }),
    }
}

/// A gang of one pod of 4 CPUs.
fn big(name: &str, created: i64, priority: i32) -> Pod {
    Pod { group: Some(name.into()), created, priority, ..member(name, 4, 1) }
}

/// Tells every assigned unit to wait, and reserves node a for one that starves unless its name begins with
/// `impossible`. Returns whether any starved.
fn refuse_all(cache: &mut Cache, scheduler: &mut Scheduler) -> bool {
    let mut has_starved = false;
    while let assignments @ [_, ..] = &scheduler.take()[..] {
        for assignment in assignments {
            let unit = assignment.unit.as_ref().unwrap();
            let reserves = unit.starving && !unit.name.starts_with("impossible");
            has_starved |= unit.starving;
            cache.decide(
                scheduler,
                assignment,
                reserving(wait("full"), if reserves { &[("a", 4)] } else { &[] }),
            );
        }
    }
    has_starved
}

/// Refuses every unit for so long. Returns the gang that then has a reservation.
fn starve(cache: &mut Cache, scheduler: &mut Scheduler, seconds: u64) -> Option<String> {
    for _ in 0..seconds {
        cache.pass(1);
        refuse_all(cache, scheduler);
    }
    let owners: Vec<_> = cache.cluster().reservations().map(|it| it.unit.to_string()).collect();
    assert!(owners.len() <= 1);
    owners.first().map(|key| key.replace("group//", ""))
}

#[test]
fn a_decision_that_may_rest_on_a_refused_one_does_not_move_a_reservation() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(big("g", 0, 0));
    assert_eq!(starve(&mut cache, &mut scheduler, 102).as_deref(), Some("g"));
    cache.set(pod("thief", 1));
    let thief = scheduler.next();
    cache.set_node("new", "r1", 4);
    let gang = scheduler.next();
    assert_eq!(cache.decide(&mut scheduler, &thief, place(&[("thief", "a")])), Some(Conflict));
    assert_eq!(cache.decide(&mut scheduler, &gang, reserving(wait("full"), &[("b", 4)])), None);
    assert_eq!(cache.reserved(), [4, 0, 0]);
}

#[test]
fn freed_capacity_is_reserved_for_a_gang_that_has_waited_its_time() {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["x", "y"] {
        cache.set(bound(pod(name, 2), "a"));
    }
    cache.set(big("g", 0, 0));
    assert_eq!(cache.decide_next(&mut scheduler, reserving(wait("full"), &[("a", 4)])), Some(Invalid));
    assert_eq!(starve(&mut cache, &mut scheduler, 100), None);
    assert_eq!(starve(&mut cache, &mut scheduler, 1).as_deref(), Some("g"));
    assert_eq!(
        cache.shown("g"),
        "Unschedulable: resources on 1 node(s) are reserved for this group, for up to 3m 20s; full"
    );

    cache.set(pod("small", 1));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.delete("x");
    assert_eq!(scheduler.take().len(), 0, "the freed capacity helps neither");
    cache.set(pod("thief", 1));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("thief", "a")])), Some(Conflict));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.set(Pod { priority: 1, ..pod("urgent", 1) });
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("urgent", "a")])), None);

    for name in ["urgent", "y"] {
        cache.delete(name);
    }
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("g", "a")])), None);
    assert_eq!((cache.reserved(), cache.metrics().reservations.get("used")), ([0; 3], 1));
}

#[test]
fn turns_go_by_priority_and_age_to_gangs_that_could_fit_and_are_bounded() {
    let (mut cache, mut scheduler) = Cache::leader();
    for pod in [big("impossible", 0, 0), big("young", 2, 0), big("old", 1, 0), pod("lone", 4)] {
        cache.set(pod);
    }
    let mut after = |cache: &mut Cache, seconds| starve(cache, &mut scheduler, seconds).unwrap_or_default();
    assert_eq!(after(&mut cache, 101), "old");
    assert_eq!(after(&mut cache, 199), "old");
    assert_eq!(after(&mut cache, 1), "young");

    cache.set(big("urgent", 9, 1));
    assert_eq!(after(&mut cache, 100), "young");
    assert_eq!(after(&mut cache, 1), "urgent");
    for name in ["young", "old"] {
        cache.delete(name);
    }
    // It waits as long as its turn lasted, and the next is twice as long.
    let turns = [199, 1, 199, 1, 399, 1].map(|seconds| after(&mut cache, seconds));
    assert_eq!(turns, ["urgent", "", "", "urgent", "urgent", ""]);

    for name in ["urgent", "impossible", "lone"] {
        cache.delete(name);
    }
    cache.write_all();
    assert_eq!(cache.remembered(), [""; 0]);
}

#[test]
fn a_higher_priority_that_could_never_fit_does_not_end_anothers_turn() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(big("g", 0, 0));
    assert!(starve(&mut cache, &mut scheduler, 101).is_some());
    cache.set(big("impossible", 1, 9));
    assert_eq!(starve(&mut cache, &mut scheduler, 199).as_deref(), Some("g"));
    assert_eq!(cache.metrics().reservations.get("given up"), 0);
    assert_eq!(starve(&mut cache, &mut scheduler, 1), None);
}

#[test]
fn no_scheduler_is_asked_what_to_reserve_for_a_unit_until_some_node_is_large_enough() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(pod("impossible-pod", 64));
    cache.set(Pod { group: Some("impossible".into()), ..member("impossible", 64, 1) });
    cache.set_node("new", "r1", 8);
    cache.set(bound(pod("running", 2), "new"));
    let asked = [8, 16, 63, 64].map(|size| {
        cache.set_node("new", "r1", size);
        let asked = [1, 2000].map(|seconds| {
            cache.pass(seconds);
            refuse_all(&mut cache, &mut scheduler)
        });
        asked.contains(&true)
    });
    assert_eq!(asked, [false, false, false, true]);
}

#[test]
fn a_running_driver_gets_its_executors_past_a_starving_gang() {
    for (is_head, want) in [(true, None), (false, Some(Conflict))] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(big("starving", 0, 0));
        starve(&mut cache, &mut scheduler, 101);
        cache.set(Pod { is_head, ..bound(member("driver", 1, 1), "a") });
        cache.set(member("executor", 1, 1));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("executor", "a")])), want);
    }
}

#[test]
fn a_reservation_ends_with_its_gang_and_with_the_term() {
    for is_deleted in [true, false] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(big("g", 0, 0));
        assert!(starve(&mut cache, &mut scheduler, 101).is_some());
        if is_deleted {
            cache.delete("g")
        } else {
            cache.lose_lease()
        }
        assert_eq!(cache.reserved(), [0; 3]);
    }
}

/// A driver of 1 CPU is bound to node a, and 6 more are reserved for its executors.
fn spark(timeout: Option<u64>) -> (Cache, Scheduler) {
    let (mut cache, mut scheduler) = Cache::leader();
    let timeout = timeout.map(Duration::from_secs);
    cache.set_group(group(
        Volcano,
        GroupSpec { min_resources: [("cpu", 7)].into(), timeout, ..GroupSpec::default() },
    ));
    cache.set(member_of(Volcano, "driver", 1));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("driver", "a")])), Some(Invalid));
    cache.pass(1);
    assert_eq!(
        cache.decide_next(&mut scheduler, reserving(place(&[("driver", "a")]), &[("a", 2), ("b", 4)])),
        None
    );
    cache.confirm(member_of(Volcano, "driver", 1));
    (cache, scheduler)
}

#[test]
fn late_members_use_up_what_is_reserved_for_them() {
    let (mut cache, mut scheduler) = spark(None);
    assert!(
        cache
            .write_all()
            .contains(&"Reserved: the rest of minResources is reserved for up to 50s: cpu 6m".into())
    );
    cache.set(pod("other", 2));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("other", "b")])), Some(Conflict));
    cache.delete("other");
    scheduler.take();
    for (name, cpu, node, left) in [("p", 3, "a", [0, 3, 0]), ("q", 1, "c", [0, 2, 0]), ("r", 4, "b", [0; 3])]
    {
        cache.set(member_of(Volcano, name, cpu));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[(name, node)])), None);
        assert_eq!(cache.reserved(), left);
    }
}

#[test]
fn what_is_reserved_for_late_members_is_given_back_in_time_or_when_the_gang_goes() {
    for (timeout, seconds) in [(None, 50), (Some(5), 5), (Some(999_999), 3600)] {
        let (mut cache, _scheduler) = spark(timeout);
        cache.pass(seconds - 1);
        assert_eq!(cache.reserved(), [2, 4, 0]);
        cache.pass(1);
        assert_eq!(cache.reserved(), [0; 3]);
    }
    let (mut cache, mut scheduler) = spark(None);
    cache.set(pod("other", 4));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.delete("driver");
    assert_eq!((cache.reserved(), scheduler.take_keys()), ([0; 3], vec!["pod/other".into()]));
}

#[test]
fn a_late_bind_onto_reserved_resources_overcommits_nothing() {
    let (mut cache, _scheduler) = spark(None);
    cache.set(pod("late", 4));
    cache.set(Pod { term: Some(0), ..bound(pod("late", 4), "b") });
    assert_eq!((cache.evictions.len(), cache.metrics().late_binds.get("harmless")), (0, 1));
}
