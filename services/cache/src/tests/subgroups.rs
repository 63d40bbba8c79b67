//! Subgroups: when a gang has enough of them, which placements and victims are refused, and after a loss.

use std::sync::Arc;

use serde_json::json;
use ullage_k8s::{
    Pod,
    group::{Dialect::Volcano, PodGroup},
};
use ullage_proto::cache::{RefusalReason::*, decision::Outcome};

use super::harness::*;
use crate::writes::{EvictionOutcome, EvictionStep};

/// Subgroups of two pods, of which `min` are needed.
fn shards(min: u32) -> PodGroup {
    let entry = json!({"name": "shard", "matchLabelKeys": ["part"], "subGroupSize": 2, "minSubGroups": min});
    volcano_group(json!({"subGroupPolicy": [entry]}))
}

/// A pod of one CPU whose name starts with its subgroup's.
pub(super) fn part(name: &str) -> Pod {
    Pod { labels: Arc::new([("part".into(), name[..1].into())].into()), ..member_of(Volcano, name, 1) }
}

/// The pods that are named are pending, or bound to node a.
fn cache_with(min: u32, pending: &str, on_a: &str) -> (Cache, Scheduler) {
    let mut cache = Cache::standby();
    cache.set_node("a", "r1", 8);
    for name in pending.split_whitespace() {
        cache.set(part(name));
    }
    for name in on_a.split_whitespace() {
        cache.set(bound(part(name), "a"));
    }
    // Last, so that pods which are stored already must learn their subgroups.
    cache.set_group(shards(min));
    let scheduler = cache.lead();
    (cache, scheduler)
}

fn on_a(names: &str) -> Outcome {
    place(&Vec::from_iter(names.split_whitespace().map(|name| (name, "a"))))
}

#[test]
fn pods_count_only_in_complete_subgroups() {
    let (mut cache, mut scheduler) = cache_with(2, "x0 x1 x2 y0", "");
    assert_eq!(cache.shown("x0"), "MissingMembers: shard has 1 of the 2 subgroups of 2 pod(s) that it needs");
    assert_eq!(scheduler.take().len(), 0);

    cache.set(part("z0"));
    cache.set(part("y1"));
    let assignment = scheduler.take().pop().unwrap();
    assert_eq!(assignment.unit.as_ref().unwrap().members.len(), 5);
    assert_eq!(cache.decide(&mut scheduler, &assignment, on_a("x0 x1 x2 y0")), Some(Invalid));
    assert_eq!(cache.shown("z0"), "MissingMembers: the subgroup shard[z] has 1 of the 2 pods that it needs");
    assert_eq!(cache.decide_next(&mut scheduler, on_a("x0 x1 y0 y1")), None);
}

#[test]
fn a_surplus_subgroup_is_placed_whole_unless_the_rest_of_it_runs() {
    let (mut cache, mut scheduler) = cache_with(1, "y0 y1 z1", "x0 x1 z0");
    assert_eq!(cache.decide_next(&mut scheduler, on_a("y0")), Some(Invalid));
    cache.pass(1);
    assert_eq!(cache.decide_next(&mut scheduler, on_a("z1")), None);
    assert_eq!(cache.decide_next(&mut scheduler, on_a("y0 y1")), None);
}

#[test]
fn victims_follow_the_newest_minimum_of_subgroups() {
    let (mut cache, mut scheduler) = cache_with(2, "", "x0 x1 y0 y1");
    cache.set(Pod { priority: 10, may_preempt: true, ..pod("urgent", 5) });
    let mut evict = |cache: &mut Cache, victims: &[&str]| {
        let Outcome::Place(mut place) = on_a("urgent") else { unreachable!() };
        place.victims = victims.iter().map(ToString::to_string).collect();
        cache.decide_next(&mut scheduler, Outcome::Place(place))
    };
    assert_eq!(evict(&mut cache, &["y0", "y1"]), Some(Conflict));
    cache.set_group(shards(1));
    assert_eq!(evict(&mut cache, &["y0"]), Some(Conflict));
    assert_eq!(evict(&mut cache, &["y0", "y1"]), None);
    for uid in ["y0", "y1"] {
        assert_eq!(cache.answer_eviction(EvictionOutcome::Done), (EvictionStep::DryRun, uid.into()));
    }
}

#[test]
fn a_new_leader_finds_a_gang_whose_subgroups_were_bound_only_in_part() {
    let (mut cache, mut scheduler) = cache_with(1, "x0 x1 y0 y1", "");
    assert_eq!(cache.decide_next(&mut scheduler, on_a("x0 y0 x1 y1")), None);
    for name in ["x0", "y0"] {
        cache.confirm(part(name));
    }
    let mut next = Cache::standby();
    next.set_group(shards(1));
    for name in ["x0", "x1", "y0", "y1"] {
        next.set(cache.store().pod(name).unwrap().clone());
    }
    let mut scheduler = next.lead();
    assert!(next.has_partial_gangs());
    assert_eq!(next.decide_next(&mut scheduler, on_a("y1")), None);
    next.confirm(part("y1"));
    assert!(!next.has_partial_gangs());
}

#[test]
fn a_scheduler_that_would_overlook_subgroups_gets_only_other_units() {
    let (mut cache, first) = cache_with(1, "", "");
    cache.input(crate::input::Input::Leave(first.id));
    let mut old = cache.join_with(Default::default()).unwrap();
    for pod in [part("x0"), part("x1"), pod("plain", 1)] {
        cache.set(pod);
    }
    assert_eq!(old.take_keys(), ["pod/plain"]);
    assert_eq!(
        cache.shown("x0"),
        "Refused: no connected scheduler understands subgroups; upgrade the schedulers"
    );
    let mut new = cache.join().unwrap();
    cache.pass(5);
    assert_eq!((new.take_keys(), old.take().len()), (vec!["group//g".into()], 0));
}

#[test]
fn a_gang_keeps_its_place_while_the_scheduler_that_understands_subgroups_is_busy() {
    let (mut cache, mut new) = cache_with(1, "", "");
    // As many as the scheduler's window.
    for index in 0..8 {
        cache.set(pod(&format!("p{index}"), 1));
    }
    let busy_with = new.take();
    let mut old = cache.join_with(Default::default()).unwrap();
    for pod in [part("x0"), part("x1")] {
        cache.set(pod);
    }
    cache.pass(1);
    cache.set(Pod { priority: -1, ..pod("later", 1) });
    assert_eq!((busy_with.len(), new.take_keys(), old.take_keys()), (8, vec![], vec![]));

    assert_eq!(cache.decide(&mut new, &busy_with[0], on_a("p0")), None);
    assert_eq!(new.take_keys(), ["group//g"]);
}
