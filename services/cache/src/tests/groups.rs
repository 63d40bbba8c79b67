//! PodGroups: their terms, and their status.

use std::time::Duration;

use ullage_k8s::{
    Event, Phase, Pod, PriorityClass, SpecError,
    group::{Dialect::*, GroupSpec, PodGroup},
};
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;
use crate::key::UnitKey;
use crate::{input::*, writes::*};

const NOTHING: [&str; 0] = [];

fn of(min_member: u32) -> GroupSpec {
    GroupSpec { min_member, ..GroupSpec::default() }
}

#[test]
fn pods_wait_for_their_group_and_are_never_loose() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(member_of(Coscheduling, "p", 1));
    cache.set_group(group(Godel, of(1)));
    assert_eq!(cache.shown("p"), "MissingGroup: podgroups.scheduling.x-k8s.io/g does not exist yet");
    let obstacle = Some(SpecError::Unsupported("spec.x".into()));
    cache.set_group(PodGroup { obstacle, ..group(Coscheduling, of(1)) });
    assert!(cache.shown("p").starts_with("Unsupported: podgroups.scheduling.x-k8s.io/g uses spec.x"));
    assert_eq!(scheduler.take().len(), 0);

    cache.set_group(group(Coscheduling, of(0)));
    let assignment = scheduler.next();
    cache.event(WatchEvent::CoschedulingGroup(Event::Deleted("/g".into())));
    assert_eq!(cache.decide(&mut scheduler, &assignment, place(&[("p", "a")])), Some(Stale));
}

#[test]
fn a_commit_is_checked_against_the_newest_minimum() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_group(group(Volcano, of(2)));
    for name in ["p", "q", "r", "s"] {
        cache.set(member_of(Volcano, name, 4));
    }
    let under_the_old = scheduler.take().pop().unwrap();
    cache.set_group(group(Volcano, of(4)));
    let three = || place(&[("p", "a"), ("q", "b"), ("r", "c")]);
    assert_eq!(cache.decide(&mut scheduler, &under_the_old, three()), Some(Stale));
    assert_eq!(cache.decide_next(&mut scheduler, three()), Some(Invalid));
    assert_eq!(cache.binds.len(), 0);
}

fn in_role(name: &str, role: &str) -> Pod {
    let mut pod = member_of(Volcano, name, 1);
    pod.gang_terms.as_mut().unwrap().role = role.into();
    pod
}

#[test]
fn a_surplus_of_workers_does_not_make_up_for_the_master() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_group(group(Volcano, GroupSpec { min_roles: [("master".into(), 1)].into(), ..of(2) }));
    for name in ["p", "q"] {
        cache.set(in_role(name, "worker"));
    }
    let message = "MissingMembers: the group needs 2 members and lacks 1, among them 1 of master";
    assert_eq!(cache.shown("p"), message);
    cache.set(in_role("z", "master"));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a")])), Some(Invalid));
    cache.pass(1);
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a"), ("z", "a")])), None);

    for name in ["p", "q"] {
        cache.confirm(in_role(name, "worker"));
    }
    cache.answer("z", Some("no"));
    cache.pass(30);
    assert_eq!(cache.evict(2), ["p", "q"]);
}

#[test]
fn a_groups_class_gives_it_its_place_in_the_queue() {
    let mut cache = Cache::standby();
    cache.set(Pod { priority: 5, ..pod("lone", 1) });
    cache.set(member_of(Godel, "p", 1));
    cache.set_group(group(Godel, GroupSpec { priority_class: Some("high".into()), ..of(1) }));
    let mut scheduler = cache.lead();
    assert_eq!(scheduler.take_keys(), ["pod/lone", "group//g"]);
    assert!(cache.write_all().iter().any(|line| line.starts_with("MissingPriorityClass: ")));
    cache.input(Input::Leave(scheduler.id));
    cache.event(WatchEvent::PriorityClass(Event::Added(PriorityClass {
        name: "high".into(),
        value: 9,
        ..Default::default()
    })));
    cache.pass(1);
    assert_eq!(cache.join().unwrap().take_keys(), ["group//g", "pod/lone"]);
}

#[test]
fn members_without_a_topology_follow_those_with_one_even_once_they_have_finished() {
    let mut driver = bound(member_of(Volcano, "driver", 1), "a");
    driver.gang_terms.as_mut().unwrap().required_topology = vec!["rack".into()];
    let done = Pod { phase: Phase::Succeeded, ..bound(member("done", 1, 2), "a") };
    for (old, new) in [(driver, member_of(Volcano, "p", 1)), (done, member("p", 1, 2))] {
        let mut cache = Cache::standby();
        cache.set_group(group(Volcano, of(1)));
        for pod in [old, new] {
            cache.set(pod);
        }
        let mut scheduler = cache.lead();
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "c")])), Some(Conflict));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "b")])), None);
    }
}

#[test]
fn each_dialects_status_follows_confirmed_binds() {
    for (dialect, phases) in [
        (Godel, ["Pending", "PreScheduling", "Scheduled", "Scheduled", "PreScheduling"]),
        (Coscheduling, ["Pending", "Scheduling", "Running", "Finished", "Scheduling"]),
        (Volcano, ["Inqueue", "Inqueue", "Running", "Completed", "Inqueue"]),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        let phase = |cache: &mut Cache| {
            cache.write_all();
            cache.store().group(&(dialect.into(), UnitKey::of_group("/g"))).unwrap().phase().to_owned()
        };
        let [p, q] = ["p", "q"].map(|name| member_of(dialect, name, 1));
        cache.set_group(group(dialect, of(2)));
        cache.set(p.clone());
        assert_eq!(phase(&mut cache), phases[0]);
        cache.set(q.clone());
        cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a")]));
        cache.confirm(p.clone());
        assert_eq!(phase(&mut cache), phases[1], "one bind is not confirmed");
        cache.confirm(q.clone());
        assert_eq!(phase(&mut cache), phases[2]);

        cache.set(Pod { phase: Phase::Succeeded, ..bound(p, "a") });
        assert_eq!(phase(&mut cache), phases[2], "it is finishing");
        cache.set(Pod { phase: Phase::Succeeded, ..bound(q, "a") });
        assert_eq!(phase(&mut cache), phases[3]);
        for name in ["p", "q"] {
            cache.delete(name);
        }
        for name in ["r", "s"] {
            cache.set(member_of(dialect, name, 1));
        }
        assert_eq!(phase(&mut cache), phases[4], "it has been restarted");
    }
}

#[test]
fn a_group_without_pods_is_written_to_only_under_its_schedulers_name() {
    let (mut cache, _scheduler) = Cache::leader();
    cache.set_group(group(Godel, of(1)));
    cache.set(Pod { scheduler_name: "other".into(), ..member_of(Godel, "theirs", 1) });
    assert_eq!(cache.write_all(), NOTHING);

    cache.set_group(group(Volcano, GroupSpec { queue: Some("research".into()), ..of(1) }));
    let written = cache.write_all();
    assert!(
        written.len() == 2 && written[0] == "Inqueue" && written[1].starts_with("QueueNotEnforced"),
        "{written:?}"
    );
    let obstacle = Some(SpecError::Unsupported("spec.x".into()));
    cache.set_group(PodGroup { uid: "new".into(), obstacle, ..group(Volcano, of(1)) });
    let written = cache.write_all();
    assert!(
        written.len() == 2 && written[0] == "Pending" && written[1].contains("uses spec.x"),
        "{written:?}"
    );
}

#[test]
fn a_timeout_counts_from_the_quorum_and_is_not_final() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_group(group(Godel, GroupSpec { timeout: Some(Duration::from_secs(20)), ..of(2) }));
    cache.set(member_of(Godel, "p", 1));
    cache.pass(600);
    assert_eq!(cache.write_all()[0], "Pending");
    cache.set(member_of(Godel, "q", 1));
    cache.decide_next(&mut scheduler, wait("full"));
    assert_eq!(cache.write_all()[0], "PreScheduling");
    cache.pass(10);
    assert_eq!(cache.write_all(), NOTHING);
    assert_eq!(cache.write_all(), ["Timeout"]);
    cache.set_node("a", "r1", 9);
    cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a")]));
    for name in ["p", "q"] {
        cache.confirm(member_of(Godel, name, 1));
    }
    assert_eq!(cache.write_all(), ["Scheduled"]);
}

#[test]
fn the_reason_for_an_eviction_stays_on_the_group() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_group(group(Volcano, of(2)));
    for name in ["p", "q"] {
        cache.set(member_of(Volcano, name, 1));
    }
    cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "a")]));
    cache.confirm(member_of(Volcano, "p", 1));
    cache.answer("q", Some("not q"));
    cache.pass(30);
    assert_eq!(cache.evict(1), ["p"]);
    let written = cache.write_all();
    assert_eq!(
        written.iter().filter(|line| line.starts_with("PartBound") && line.ends_with("not q")).count(),
        1
    );
    assert!(
        !written.contains(&"Running".into()) && cache.shown("q").starts_with("MissingMembers"),
        "{written:?}"
    );
    let status = &cache.store().group(&(Volcano.into(), UnitKey::of_group("/g"))).unwrap().status;
    assert_eq!(status["conditions"][0]["reason"], "PartBound");
}

#[test]
fn a_new_leader_has_nothing_to_write_and_nothing_is_kept_of_a_group_that_is_gone() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_group(group(Volcano, of(1)));
    cache.set(member_of(Volcano, "p", 9));
    cache.decide_next(&mut scheduler, wait("3 lack cpu"));
    cache.write_all();

    let (mut next, store) = (Cache::standby(), cache.store());
    next.set_group((**store.group(&(Volcano.into(), UnitKey::of_group("/g"))).unwrap()).clone());
    next.set(store.pod("p").unwrap().clone());
    let mut scheduler = next.lead();
    next.decide_next(&mut scheduler, wait("4 lack cpu"));
    assert_eq!(next.write_all(), NOTHING);
    next.delete("p");
    next.event(WatchEvent::VolcanoGroup(Event::Deleted("/g".into())));
    assert_eq!(next.remembered(), [""; 0]);
}

#[test]
fn a_status_that_cannot_be_written_backs_off() {
    let (mut cache, _scheduler) = Cache::leader();
    cache.set_group(group(Volcano, of(1)));
    let mut attempts = Vec::new();
    for second in 1..=20 {
        cache.pass(1);
        for write in std::mem::take(&mut cache.group_writes) {
            let status = Some(PatchOutcome::Failed);
            cache.written(WriteResult::Group { key: write.key, version: "1".into(), status });
            attempts.push(second);
        }
    }
    assert_eq!(attempts, [1, 2, 4, 8, 16]);
}

#[test]
fn a_group_that_another_scheduler_writes_to_is_not_fought_over() {
    for has_had_pods in [false, true] {
        let (mut cache, _scheduler) = Cache::leader();
        cache.set_group(group(Volcano, of(1)));
        if has_had_pods {
            cache.set(member_of(Volcano, "ours", 1));
        }
        cache.write_all();
        cache.delete("ours");
        let theirs = |round: usize| {
            let (status, resource_version) =
                (serde_json::json!({"phase": "Running"}), round.to_string().into());
            cache.set_group(PodGroup { status, resource_version, ..group(Volcano, of(1)) });
            cache.write_all().len()
        };
        assert_eq!((2..12).map(theirs).sum::<usize>(), if has_had_pods { 2 } else { 0 });
    }
}

#[test]
fn a_namesake_of_another_kind_makes_up_no_quorum() {
    let (mut cache, _scheduler) = Cache::leader();
    cache.set_group(group(Volcano, of(2)));
    cache.set(bound(member("native", 1, 1), "a"));
    cache.set(member_of(Volcano, "p", 1));
    assert!(cache.shown("p").starts_with("MissingMembers"));
}
