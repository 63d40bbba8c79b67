//! Gangs that a ResourceQuota keeps short of members.

use serde_json::{Value, json};
use ullage_k8s::{Event, GangSpec, Pod, group::Dialect};

use super::harness::*;
use crate::input::WatchEvent;

const LACKS_ONE: &str = "MissingMembers: the group needs 4 members and lacks 1";

fn set_quota(cache: &mut Cache, namespace: &str, hard: Value, used: Value) {
    let metadata = json!({"name": "team", "namespace": namespace});
    let quota = ullage_k8s::decode(&json!({"metadata": metadata, "status": {"hard": hard, "used": used}}));
    cache.event(WatchEvent::ResourceQuota(Event::Updated(quota.unwrap())));
}

fn set_cpu_left(cache: &mut Cache, namespace: &str, millicores: i64) {
    set_quota(cache, namespace, json!({"cpu": "20m"}), json!({"cpu": format!("{}m", 20 - millicores)}));
}

/// A cache with a full cluster, and these pods.
fn cache_with(pods: impl IntoIterator<Item = Pod>) -> Cache {
    let (mut cache, _) = Cache::leader();
    for node in ["a", "b", "c"] {
        cache.set(bound(pod(&format!("on-{node}"), 4), node));
    }
    for pod in pods {
        cache.set(pod);
    }
    cache
}

#[test]
fn the_message_follows_the_quota_of_the_gangs_namespace() {
    let mut cache = cache_with(["p", "q", "r"].map(|name| member(name, 3, 4)));
    set_cpu_left(&mut cache, "other", 0);
    assert_eq!(cache.shown("q"), LACKS_ONE);

    let refused = format!(
        "{LACKS_ONE}; another pod like p would exceed ResourceQuota team (cpu: 3m more, with 18m of 20m used)"
    );
    for (left, want) in [(2, &*refused), (3, LACKS_ONE), (2, &refused)] {
        set_cpu_left(&mut cache, "", left);
        assert_eq!(cache.shown("q"), want);
    }
    cache.event(WatchEvent::ResourceQuota(Event::Deleted("/team".into())));
    assert_eq!(cache.shown("q"), LACKS_ONE);

    set_cpu_left(&mut cache, "", 0);
    for uid in ["p", "q", "r"] {
        cache.delete(uid);
    }
    cache.write_all();
    assert_eq!(cache.remembered(), [""; 0]);
}

#[test]
fn a_missing_member_is_taken_to_be_like_most_of_the_others() {
    for (launcher, workers, want) in [(1, 3, true), (3, 1, false)] {
        let mut cache =
            cache_with([member("launcher", launcher, 4), member("v", workers, 4), member("w", workers, 4)]);
        set_cpu_left(&mut cache, "", 2);
        let shown = cache.shown("launcher");
        assert_eq!(shown.contains("ResourceQuota"), want, "{shown}");
        assert_eq!(shown.contains("like v"), want, "{shown}");
    }
}

#[test]
fn only_the_count_of_pods_is_known_without_a_member_of_the_missing_kind() {
    let mut with_head = cache_with([Pod { is_head: true, ..member("p", 3, 4) }]);
    let terms = GangSpec { dialect: Some(Dialect::Volcano), role: "master".into(), ..GangSpec::default() };
    let mut with_roles = cache_with([Pod { gang_terms: Some(terms.into()), ..member("p", 3, 0) }]);
    with_roles.set_group(volcano_group(json!({"minMember": 3, "minTaskMember": {"master": 1, "worker": 2}})));
    for cache in [&mut with_head, &mut with_roles] {
        set_cpu_left(cache, "", 0);
        let shown = cache.shown("p");
        assert!(shown.starts_with("MissingMembers") && !shown.contains("ResourceQuota"), "{shown}");
        set_quota(cache, "", json!({"pods": "5"}), json!({"pods": "5"}));
        let want = "; another pod would exceed ResourceQuota team (pods: 1 more, with 5 of 5 used)";
        assert_eq!(cache.shown("p"), shown + want);
    }
}

#[test]
fn a_full_quota_is_not_blamed_for_members_that_have_gates() {
    for (minimum, want) in [(2, false), (3, true)] {
        let mut cache = cache_with([member("p", 3, minimum), Pod { gated: true, ..member("q", 3, minimum) }]);
        set_cpu_left(&mut cache, "", 0);
        let shown = cache.shown("p");
        assert_eq!(shown.contains("ResourceQuota"), want, "{shown}");
    }
}

#[test]
fn a_gang_that_has_its_members_is_tried_whatever_the_quota() {
    let (mut cache, mut scheduler) = Cache::leader();
    set_cpu_left(&mut cache, "", 0);
    cache.set(member("p", 3, 2));
    cache.set(member("q", 3, 2));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "b")])), None);
}
