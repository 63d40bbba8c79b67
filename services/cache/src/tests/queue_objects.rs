//! What is written about queues: their status and events, PodGroups' phases, and the usage history.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use ullage_k8s::{
    Event, Node, Pod, decode,
    group::Dialect,
    queue::{QueueFormat, QueueFormat::*, QueueName},
};
use ullage_model::SchedulingSpec;
use ullage_proto::cache::QueueStatus;

use super::harness::*;
use crate::{
    input::{Query, WatchEvent},
    writes::*,
};

const GPU: &str = "nvidia.com/gpu";
const HOUR: u64 = 3600;

/// A cache with a node of 100 GPUs, and an API server that has queue objects and a ConfigMap.
struct World {
    cache: Cache,
    date: Timestamp,
    /// By name.
    objects: BTreeMap<String, (QueueFormat, Value)>,
    /// The name of each object that was patched, in order.
    patched: Vec<String>,
    events: Vec<String>,
    /// The usage history's resource version and text.
    stored: Option<(u32, String)>,
    saves: usize,
    is_down: bool,
}

fn merge(target: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut target[key], value)),
        None => *target = patch.clone(),
    }
    if let Some(fields) = target.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
}

fn gpu_pod(name: &str, gpus: i64, format: QueueFormat, queue: &str) -> Pod {
    let template = SchedulingSpec { requests: [(GPU, gpus)].into(), ..SchedulingSpec::default() }.into();
    Pod { template, queue_names: [QueueName { format, name: queue.into() }].into(), ..pod(name, 0) }
}

impl World {
    fn new(half_life: Option<u64>) -> Self {
        let mut cache = Cache::standby();
        cache.state.set_usage_half_life(half_life.map(Duration::from_secs));
        let model = ullage_model::Node {
            name: "gpus".into(),
            allocatable: [(GPU, 100)].into(),
            ..Default::default()
        };
        cache.event(WatchEvent::Node(Event::Updated(Node { uid: "gpus".into(), model, ..Node::default() })));
        Self {
            cache,
            date: Timestamp::from_second(1_000_000).unwrap(),
            objects: BTreeMap::new(),
            patched: Vec::new(),
            events: Vec::new(),
            stored: None,
            saves: 0,
            is_down: false,
        }
    }

    /// Unlike the harness's, this leaves the date alone.
    fn event(&mut self, event: WatchEvent) {
        self.cache.state.handle(event, None, self.cache.now);
    }

    fn lead(&mut self, term: u64) -> Scheduler {
        self.cache.state.set_date(self.date);
        self.cache.win(term);
        self.cache.list_pods_in(term);
        self.cache.join().unwrap()
    }

    fn add_queue(&mut self, format: QueueFormat, name: &str, spec: Value) {
        let metadata =
            json!({"name": name, "uid": name, "namespace": format.is_namespaced().then_some("ns")});
        self.objects.insert(name.into(), (format, json!({"metadata": metadata})));
        self.edit(name, &json!({"spec": spec}));
    }

    fn edit(&mut self, name: &str, patch: &Value) {
        let (format, object) = self.objects.get_mut(name).unwrap();
        merge(object, patch);
        let version = object["metadata"]["resourceVersion"].as_str().map_or(0, |it| it.parse().unwrap());
        object["metadata"]["resourceVersion"] = (version + 1u32).to_string().into();
        let event = match format {
            Ullage => WatchEvent::UllageQueue(Event::Updated(decode(object).unwrap())),
            Volcano => WatchEvent::VolcanoQueue(Event::Updated(decode(object).unwrap())),
            Kai => WatchEvent::KaiQueue(Event::Updated(decode(object).unwrap())),
            Koordinator => WatchEvent::KoordinatorQuota(Event::Updated(decode(object).unwrap())),
            _ => WatchEvent::PluginsQuota(Event::Updated(decode(object).unwrap())),
        };
        self.event(event);
    }

    fn set(&mut self, pod: Pod) {
        self.event(WatchEvent::Pod(Event::Updated(pod)));
    }

    fn run(&mut self, name: &str, gpus: i64, format: QueueFormat, queue: &str) {
        self.set(bound(gpu_pod(name, gpus, format, queue), "gpus"));
    }

    fn status(&self, name: &str) -> &Value {
        &self.objects[name].1["status"]
    }

    fn tick(&mut self, time: Duration) {
        self.cache.now += time;
        self.date += time;
        self.cache.state.set_date(self.date);
        self.cache.pass(0);
    }

    /// Lets time pass in ticks as long as the actor's, and answers every write.
    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds * 10 {
            self.tick(Duration::from_millis(100));
            self.answer();
        }
    }

    /// A long time passes at once, and then a few seconds in ticks.
    fn skip(&mut self, seconds: u64) {
        self.pass(2);
        self.tick(Duration::from_secs(seconds - 4));
        self.pass(2);
    }

    fn answer(&mut self) {
        while let Some(QueueWrite { queue, patch, warnings }) = self.cache.queue_writes.pop() {
            self.events
                .extend(warnings.iter().map(|it| format!("{} {}: {}", queue.name, it.reason, it.message)));
            let status = patch.map(|patch| {
                self.patched.push(queue.name.to_string());
                if self.is_down {
                    return PatchOutcome::Failed;
                }
                self.edit(&queue.name, &patch);
                PatchOutcome::Written
            });
            self.cache.written(WriteResult::Queue {
                uid: queue.uid.clone(),
                version: queue.resource_version.clone(),
                status,
            });
        }
        while let Some(request) = self.cache.usage_requests.pop() {
            let result = match (request, self.stored.clone()) {
                (UsageRequest::Warn { message, .. }, _) => {
                    self.events.push(message);
                    continue;
                }
                _ if self.is_down => UsageResult::Failed,
                (UsageRequest::Read, None) => UsageResult::Absent,
                (UsageRequest::Read, Some((version, text))) => {
                    UsageResult::Found { uid: "map".into(), version: version.to_string().into(), text }
                }
                (UsageRequest::Save { version, .. }, stored)
                    if version != stored.as_ref().map(|it| it.0.to_string().into()) =>
                {
                    UsageResult::Outdated
                }
                (UsageRequest::Save { text, .. }, stored) => {
                    let version = stored.map_or(0, |it| it.0) + 1;
                    self.stored = Some((version, text));
                    self.saves += 1;
                    UsageResult::Saved(version.to_string().into())
                }
            };
            self.cache.written(WriteResult::Usage(result));
        }
    }

    fn queue(&mut self, key: &str) -> QueueStatus {
        let all = self.cache.query(|reply| Query::Queues { after: String::new(), reply }).unwrap().queues;
        all.into_iter().find(|it| it.key == key).unwrap()
    }

    /// The GPUs that schedulers are told are the shares of `a` and `c`.
    fn shares(&self) -> [i64; 2] {
        ["a", "c"].map(|key| self.cache.cluster().queues().share(key).get(GPU).unwrap())
    }

    fn past_use(&mut self, key: &str) -> f64 {
        let past = self.queue(key).past_usage.get(GPU).copied().unwrap_or(0.0);
        (past * 100.0).round() / 100.0
    }
}

#[test]
fn a_status_is_written_on_a_change_and_neither_at_rest_nor_by_the_next_leader() {
    let mut world = World::new(None);
    world.add_queue(Ullage, "parent", json!({}));
    world.add_queue(Ullage, "team", json!({"parent": "parent"}));
    world.add_queue(Ullage, "typo", json!({"limits": {GPU: 1}}));
    world.run("running", 100, Ullage, "team");
    world.set(gpu_pod("waiting", 3, Ullage, "team"));
    world.pass(3);
    assert!(world.patched.is_empty(), "a standby wrote");
    let _scheduler = world.lead(1);
    world.pass(3);
    for name in ["parent", "team"] {
        let status = world.status(name);
        assert_eq!(
            [&status["used"][GPU], &status["waiting"][GPU], &status["share"][GPU]],
            ["100", "3", "100"]
        );
        assert_eq!([&status["runningPods"], &status["waitingPods"]], [1, 1]);
    }
    assert_eq!(world.status("typo")["conditions"][0]["status"], "False");
    assert!(
        world.events[0].starts_with("typo InvalidQueue: spec.limits: unknown field"),
        "{:?}",
        world.events
    );

    world.skip(HOUR);
    world.cache.lose_lease();
    let _scheduler = world.lead(2);
    world.pass(5);
    assert_eq!((world.patched.len(), world.events.len()), (3, 1));
    assert!(world.cache.usage_requests.is_empty() && world.stored.is_none());

    world.event(WatchEvent::Pod(Event::Deleted("running".into())));
    world.edit("typo", &json!({"spec": {"limits": null}}));
    world.pass(3);
    assert_eq!((&world.status("parent")["used"], world.patched.len()), (&json!({}), 6));
    assert_eq!(world.status("typo")["conditions"][0]["status"], "True");
}

#[test]
fn another_projects_status_is_written_only_under_its_name_or_for_our_pods_and_its_problems_are_always_events()
{
    let mut world = World::new(None);
    let _scheduler = world.lead(1);
    for name in ["root", "open", "closed"] {
        world.add_queue(Volcano, name, json!({}));
    }
    world.edit("closed", &json!({"status": {"state": "Closed"}}));
    world.add_queue(Koordinator, "theirs", json!({"max": {GPU: "many"}}));
    world.edit("theirs", &json!({"status": {"used": {GPU: "7"}}}));
    world.add_queue(Koordinator, "ours", json!({}));
    world.add_queue(SchedulerPlugins, "first", json!({}));
    world.add_queue(SchedulerPlugins, "second", json!({}));
    world.run("p", 2, Koordinator, "ours");
    world.run("q", 3, Volcano, "open");
    world.pass(3);
    for name in ["root", "open"] {
        assert_eq!(world.status(name), &json!({"state": "Open", "allocated": {GPU: "3"}}));
    }
    assert_eq!(world.status("closed"), &json!({"state": "Closed"}));
    assert_eq!(["ours", "theirs"].map(|name| &world.status(name)["used"][GPU]), ["2", "7"]);
    for start in
        ["theirs InvalidQueue: spec.max.nvidia.com/gpu", "second InvalidQueue: this object is ignored"]
    {
        assert_eq!(world.events.iter().filter(|it| it.starts_with(start)).count(), 1, "{:?}", world.events);
    }

    world.event(WatchEvent::Pod(Event::Deleted("p".into())));
    world.pass(5);
    assert_eq!(world.status("ours")["used"], json!({}));
    world.edit("ours", &json!({"status": {"used": {GPU: "9"}}}));
    world.pass(5);
    assert_eq!(world.status("ours")["used"][GPU], "9", "the queue is another scheduler's by now");
}

#[test]
fn a_failed_write_backs_off_and_a_writer_that_disagrees_gets_the_last_word() {
    let mut world = World::new(None);
    world.add_queue(Volcano, "team", json!({}));
    world.run("p", 3, Volcano, "team");
    world.is_down = true;
    let _scheduler = world.lead(1);
    world.pass(60);
    assert!((3..10).contains(&world.patched.len()), "{:?}", world.patched);
    world.is_down = false;
    world.skip(120);
    assert_eq!(world.status("team")["allocated"][GPU], "3");

    world.patched.clear();
    for _ in 0..10 {
        world.edit("team", &json!({"status": {"allocated": {GPU: "1"}}}));
        world.pass(2);
    }
    assert_eq!(world.patched.len(), 2);
    world.run("q", 1, Volcano, "team");
    world.pass(2);
    assert_eq!(world.status("team")["allocated"][GPU], "4");
}

#[test]
fn many_queues_take_turns_at_a_fixed_rate_that_is_lower_beside_binds() {
    let mut world = World::new(None);
    let mut scheduler = world.lead(1);
    world.add_queue(Ullage, "team", json!({}));
    world.set(gpu_pod("binding", 1, Ullage, "team"));
    world.pass(2);
    assert_eq!(world.cache.decide_next(&mut scheduler, place(&[("binding", "gpus")])), None);
    for index in 0..300 {
        world.add_queue(Ullage, &format!("q{index}"), json!({}));
    }
    world.patched.clear();
    for round in 0..10 {
        world.run(&format!("p{round}"), 1, Ullage, "q0");
        world.pass(1);
    }
    assert!((15..=21).contains(&world.patched.len()), "{}", world.patched.len());
    assert_eq!(world.patched.iter().filter(|name| *name == "q0").count(), 1);

    world.cache.answer("binding", None);
    world.patched.clear();
    world.pass(2);
    assert!((90..=111).contains(&world.patched.len()), "{}", world.patched.len());
    world.pass(5);
    assert!(world.objects.keys().all(|name| world.status(name)["runningPods"].is_number()));
    assert_eq!(world.status("q0")["runningPods"], 10);
}

#[test]
fn kais_gpus_are_not_overpromised_for_the_vendor_that_is_absent_and_a_forgotten_limit_is_named() {
    let mut world = World::new(None);
    let any = json!({"quota": -1, "limit": -1});
    for (name, quota) in [("fits", 100), ("large", 101)] {
        world.add_queue(
            Kai,
            name,
            json!({"resources": {"gpu": {"quota": quota, "limit": -1}, "cpu": any, "memory": any}}),
        );
    }
    world.add_queue(Kai, "forgot", json!({"resources": {"memory": any}}));
    let _scheduler = world.lead(1);
    world.pass(3);
    world.events.sort();
    let [forgot, large] = world.events.try_into().unwrap();
    assert!(forgot.starts_with("forgot QueueWarning: spec.resources.cpu.limit is absent"), "{forgot}");
    assert!(large.contains("more than the cluster has (nvidia.com/gpu 101)"), "{large}");
}

#[test]
fn a_volcano_group_is_inqueue_on_a_full_cluster_and_pending_only_if_its_queue_could_never_start_it() {
    for has_pod in [false, true] {
        let mut world = World::new(None);
        let _scheduler = world.lead(1);
        world.add_queue(Volcano, "borrower", json!({}));
        world.run("everything", 100, Volcano, "borrower");
        world
            .cache
            .set_group(volcano_group(json!({"queue": "team", "minMember": 2, "minResources": {GPU: 200}})));
        if has_pod {
            world.cache.set(member_of(Dialect::Volcano, "m", 1));
        }
        let shown = |world: &mut World| {
            let written = world.cache.write_all();
            assert!(!written.iter().any(|line| line.starts_with("QueueNotEnforced")), "{written:?}");
            let (_, group) = world.cache.store().groups().next().unwrap();
            let why =
                group.status["conditions"][0]["message"].as_str().filter(|_| group.phase() != "Inqueue");
            format!("{} {}", group.phase(), why.unwrap_or_default())
        };
        assert_eq!(shown(&mut world), "Pending the queue volcano/team does not exist");
        world.add_queue(Volcano, "dept", json!({"capability": {GPU: 199}}));
        world.add_queue(Volcano, "team", json!({"parent": "dept"}));
        assert_eq!(
            shown(&mut world),
            "Pending the group's minResources has nvidia.com/gpu 200, and the limit of the queue volcano/dept is nvidia.com/gpu 199"
        );
        // Neither what the queue uses now nor the cluster's size matters.
        world.run("sibling", 1, Volcano, "team");
        world.edit("dept", &json!({"spec": {"capability": {GPU: 200}}}));
        assert_eq!(shown(&mut world), "Inqueue ");
        world.edit("dept", &json!({"status": {"state": "Closing"}}));
        assert_eq!(shown(&mut world), "Pending the queue volcano/team is closed");
        world.edit("dept", &json!({"status": {"state": "Open"}}));
        assert_eq!(shown(&mut world), "Inqueue ");
    }
}

/// 100 GPUs. `a`, `b` and `c` are guaranteed 30, 20 and 10, have weights of 1, 1 and 2, use 60, 10 and 20, and ask for
/// 100, 10 and 100.
fn three_teams() -> World {
    let mut world = World::new(Some(HOUR));
    for (name, guaranteed, weight, used, waiting) in
        [("a", 30, 1, 60, 40), ("b", 20, 1, 10, 0), ("c", 10, 2, 20, 80)]
    {
        world.add_queue(Ullage, name, json!({"guaranteed": {GPU: guaranteed}, "weight": weight}));
        world.run(name, used, Ullage, name);
        if waiting > 0 {
            world.set(gpu_pod(&format!("{name}-waits"), waiting, Ullage, name));
        }
    }
    world
}

#[test]
fn past_use_moves_the_shares_and_outlives_a_leader_without_being_saved_again() {
    let mut world = three_teams();
    let _scheduler = world.lead(1);
    world.pass(1);
    assert_eq!(world.shares(), [47, 43]);
    world.skip(HOUR);
    assert_eq!(["a", "c"].map(|key| world.past_use(key)), [0.3, 0.1]);
    assert_eq!(world.shares(), [41, 49]);

    world.cache.lose_lease();
    world.skip(HOUR);
    let mut scheduler = world.lead(2);
    assert_eq!(scheduler.take().len(), 0, "a unit was assigned before the history was read");
    world.pass(1);
    assert_eq!((scheduler.take().len(), world.past_use("a")), (2, 0.45));
    world.skip(30 * HOUR);
    assert_eq!((world.shares(), world.saves), ([33, 57], 1));
    assert_eq!(world.status("a")["share"][GPU], "33");

    let at_rest = (world.cache.cluster().cursor(), world.patched.len(), world.saves);
    world.skip(30 * HOUR);
    assert_eq!((world.cache.cluster().cursor(), world.patched.len(), world.saves), at_rest);
}

#[test]
fn the_history_is_saved_once_a_minute_at_most_across_leaders_and_again_if_it_is_deleted() {
    let mut world = three_teams();
    let _scheduler = world.lead(1);
    for round in 0..15 {
        world.run("changing", 1 + round % 2, Ullage, "b");
        world.pass(10);
    }
    assert_eq!(world.saves, 3);
    world.cache.lose_lease();
    world.run("changing", 5, Ullage, "b");
    let _scheduler = world.lead(2);
    world.pass(20);
    assert_eq!(world.saves, 3);
    world.pass(20);
    assert_eq!(world.saves, 4);

    world.skip(HOUR);
    world.stored = None;
    world.run("changing", 6, Ullage, "b");
    world.skip(70);
    assert_eq!((world.saves, world.stored.is_some(), world.past_use("a")), (5, true, 0.31));
}

#[test]
fn a_history_that_is_damaged_or_cannot_be_read_holds_up_no_unit_and_only_a_damaged_one_is_replaced() {
    let mut world = three_teams();
    world.stored = Some((1, "{".into()));
    let mut scheduler = world.lead(1);
    world.pass(1);
    assert_eq!((scheduler.take().len(), world.saves), (2, 1));
    assert!(world.events[0].contains("cannot be read, and starts again: EOF"), "{:?}", world.events);

    world.skip(HOUR);
    world.cache.lose_lease();
    world.is_down = true;
    let mut scheduler = world.lead(2);
    world.pass(1);
    assert_eq!((scheduler.take().len(), world.past_use("a")), (2, 0.0));
    world.skip(HOUR);
    world.is_down = false;
    world.skip(60);
    assert_eq!((world.past_use("a"), world.saves), (0.45, 1));
}
