use ullage_proto::informer::{PodUsage, WatchUsageResponse};

use super::*;
use crate::fixtures::*;

/// A node with 100G, which evicts from 70 down to 68 and kills from 90 down to 88.
struct Node {
    pressure: MemoryPressure,
    pods: Vec<PodUsage>,
    reserved: i64,
    over_limit: Vec<(String, i64)>,
    now: Instant,
}

/// Each pod has a name, a priority and what it uses.
fn node(pods: &[(&str, i32, i64)]) -> Node {
    let pod = |&(name, priority, used): &(&str, i32, i64)| {
        edited(batch(name, (1, 1), Some((0, used))), |pod| {
            (pod.priority, pod.head, pod.terminating) = (priority, name == "head", name == "terminating");
            pod.reclaimed = name != "service";
        })
    };
    let pods = pods.iter().map(pod).collect();
    Node {
        pressure: MemoryPressure::default(),
        pods,
        reserved: 0,
        over_limit: Vec::new(),
        now: Instant::now(),
    }
}

impl Node {
    /// The victims of a sample one second later. Killed pods are in capitals.
    fn uses(&mut self, used: i64) -> String {
        self.now += Duration::from_secs(1);
        let reservation = Some(amounts((0, self.reserved)));
        let sample = WatchUsageResponse { reservation, ..sample((1, 100), (0, used), self.pods.clone()) };
        let usage = Usage::unreclaimable_memory(&sample);
        let is_managed = |pod: &PodMeta| pod.uid != "static";
        let victims =
            self.pressure.select_victims(usage, &settings(""), &self.over_limit, is_managed, self.now);
        let name = |it: &Victim| {
            if it.action == Action::Kill { it.pod.uid.to_uppercase() } else { it.pod.uid.clone() }
        };
        Vec::from_iter(victims.iter().map(name)).join(" ")
    }
}

#[test]
fn the_lowest_priorities_go_first_and_no_more_than_are_needed() {
    let pods = [
        ("service", -9, 30),
        ("head", -9, 9),
        ("high", 1, 9),
        ("small", 0, 1),
        ("big", 0, 3),
        ("empty", -1, 0),
        ("static", -1, 9),
    ];
    for (used, want) in [
        (69, ""),
        (70, "big"),
        (72, "big small"),
        (75, "high"),
        (80, "big high"),
        (89, "big small high head"),
    ] {
        assert_eq!(node(&pods).uses(used), want, "{used}");
    }
}

#[test]
fn terminating_pods_count_as_freed() {
    let mut node = node(&[("terminating", 9, 2), ("a", 0, 3), ("b", 1, 3)]);
    assert_eq!([70, 71, 71, 73, 74].map(|used| node.uses(used)), ["", "a", "", "", "b"]);
}

#[test]
fn a_refused_eviction_is_retried_and_meanwhile_replaced_by_any_pod_but_a_head() {
    let mut node = node(&[("a", 0, 3), ("b", 1, 3), ("head", 0, 3)]);
    let mut asked = Vec::new();
    for _ in 0..7 {
        asked.push(node.uses(71));
        node.pressure.refused(&asked[asked.len() - 1], node.now);
    }
    assert_eq!(asked, ["a", "b", "", "", "", "a", "b"]);
}

#[test]
fn a_pod_that_stays_is_killed_before_memory_runs_out_and_the_next_only_if_that_did_not_help() {
    let mut node = node(&[("a", 0, 30), ("b", 1, 30)]);
    assert_eq!([80, 84, 88].map(|used| node.uses(used)), ["a", "", "A"]);
    assert_eq!([91, 91, 91].map(|used| node.uses(used)), ["", "", "b B"]);
}

#[test]
fn a_reservation_counts_as_used_for_killing_alone() {
    let mut node = Node { reserved: 40, ..node(&[("service", 0, 40), ("a", 0, 9)]) };
    assert_eq!(node.uses(50), "");
    node.reserved = 41;
    assert_eq!(node.uses(50), "a A");
}

#[test]
fn a_pod_that_outgrew_its_limit_before_it_was_set_is_evicted_once() {
    let over_limit = vec![("a".into(), G), ("b".into(), 2 * G)];
    let mut node = Node { over_limit, ..node(&[("a", 0, 2), ("b", 0, 2)]) };
    assert_eq!([10, 10].map(|used| node.uses(used)), ["a", ""]);
}

#[test]
fn one_step_in_memory_use_kills_nobody() {
    let mut node = node(&[("a", 0, 30), ("b", 1, 30)]);
    assert_eq!([50, 50, 85, 85].map(|used| node.uses(used)), ["", "", "a", ""]);
}

#[test]
fn a_kill_that_failed_frees_nothing() {
    let mut node = node(&[("a", 0, 30), ("b", 1, 30)]);
    assert_eq!(node.uses(91), "a A");
    node.pressure.record_failed_kill("a");
    assert_eq!(node.uses(91), "b B");
}

#[test]
fn eviction_waits_a_little_for_a_new_pod_to_be_measured() {
    let [mut soon, mut never] = [(); 2].map(|()| node(&[("new", 0, 9), ("old", 1, 9)]));
    let measured = soon.pods[0].used.take();
    assert_eq!(soon.uses(71), "");
    soon.pods[0].used = measured;
    assert_eq!(soon.uses(71), "new");
    never.pods[0].used = None;
    assert_eq!([71; 3].map(|used| never.uses(used)), ["", "", "old"]);
}

#[test]
fn no_pod_is_evicted_for_cache_that_reclaimed_pods_can_give_up() {
    let mut node = node(&[("service", 0, 30), ("cached", 0, 40), ("bare", 1, 5)]);
    (node.pods[0].active_cache_bytes, node.pods[1].active_cache_bytes) = (20 * G, 25 * G);
    assert_eq!([94, 94, 95].map(|used| node.uses(used)), ["", "", "cached"]);
}

#[test]
fn a_delay_evicts_one_large_pod_at_a_time_and_no_head_in_place_of_another() {
    let mut node = node(&[("tiny", -5, 1), ("head", -9, 20), ("high", 1, 20), ("low", 0, 10)]);
    let sample = sample((1, 100), (0, 60), node.pods.clone());
    let mut select = |refused: &str| {
        node.pressure.refused(refused, node.now);
        let victim =
            node.pressure.select_for_delay(Usage::memory(&sample), Resource::Memory, "", |_| true, node.now);
        victim.map(|it| it.pod.uid.clone()).unwrap_or_default()
    };
    assert_eq!(["", "", "low", "high"].map(&mut select), ["low", "", "high", ""]);
}
