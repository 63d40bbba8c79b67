use std::collections::BTreeMap;

use futures::{FutureExt, StreamExt, stream::BoxStream};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use ullage_engine::{Engine, Registry, Strategy};
use ullage_k8s::{
    Event, GangSpec, Node, Pod, decode,
    queue::{QueueFormat, QueueName},
};
use ullage_mirror::{Mirror, Wire};
use ullage_model::{Horizon, Name, QueuePreemption, SchedulingSpec, Unit};
use ullage_proto::cache::{QueueStatus, Wake, WatchResponse, decision::Outcome};

use crate::{
    input::{Query, WatchEvent},
    tests::harness::*,
    writes::{EvictionOutcome, EvictionStep, PatchOutcome, WriteResult},
};

pub(super) const GPU: &str = "x/gpu";

/// A pod's name is its queue, a dash and anything. A victim is replaced at once by a pod whose name ends in a plus.
pub(super) struct World {
    pub(super) cache: Cache,
    scheduler: Scheduler,
    mirror: Mirror,
    watch: BoxStream<'static, Result<WatchResponse, tonic::Status>>,
    engine: Engine,
    pub(super) pods: BTreeMap<Name, Pod>,
    objects: Vec<Value>,
    nodes: Vec<Node>,
    preemption: QueuePreemption,
    date: Timestamp,
    pub(super) decisions: usize,
}

/// A pod of the queue that its name starts with.
pub(super) fn job(name: &str, gpus: i64) -> Pod {
    let queue = QueueName { format: QueueFormat::Ullage, name: name.split('-').next().unwrap().into() };
    let requests = [(GPU, gpus), ("cpu", 1)].into_iter().filter(|it| it.1 > 0).collect();
    let template = SchedulingSpec { requests, ..SchedulingSpec::default() }.into();
    Pod { may_preempt: true, queue_names: [queue].into(), template, namespace: "ns".into(), ..pod(name, 0) }
}

pub(super) fn jobs(prefix: &str, count: usize, gpus: i64) -> Vec<Pod> {
    (0..count).map(|index| job(&format!("{prefix}-{index:02}"), gpus)).collect()
}

pub(super) fn gang(prefix: &str, count: usize, min_member: u32, gpus: i64) -> Vec<Pod> {
    let terms = GangSpec { min_member, ..GangSpec::default() };
    let member = |pod| Pod { group: Some(prefix.into()), gang_terms: Some(terms.clone().into()), ..pod };
    jobs(prefix, count, gpus).into_iter().map(member).collect()
}

pub(super) fn with_priority(priority: i32, pods: Vec<Pod>) -> Vec<Pod> {
    pods.into_iter().map(|pod| Pod { priority, ..pod }).collect()
}

pub(super) fn with_spec(pods: Vec<Pod>, change: impl Fn(&mut SchedulingSpec)) -> Vec<Pod> {
    let changed = |mut pod: Pod| {
        change(std::sync::Arc::make_mut(&mut pod.template));
        pod
    };
    pods.into_iter().map(changed).collect()
}

pub(super) fn on_model(model: &str, pods: Vec<Pod>) -> Vec<Pod> {
    with_spec(pods, |spec| spec.node_selector = [("model".into(), model.into())].into())
}

pub(super) fn guaranteed(gpus: i64) -> Value {
    json!({"guaranteed": {GPU: gpus}})
}

pub(super) fn limit(gpus: i64) -> Value {
    json!({"limit": {GPU: gpus}})
}

impl World {
    /// Nodes n0, n1 and so on with these GPUs, and `--queue-preemption=share`.
    pub(super) fn new(gpus: &[i64], queues: &[(&str, Value)]) -> Self {
        Self::with(QueuePreemption::Share, gpus, queues)
    }

    pub(super) fn with(preemption: QueuePreemption, gpus: &[i64], queues: &[(&str, Value)]) -> Self {
        let mut cache = Cache::new();
        cache.state.set_queue_preemption(preemption);
        cache.finish_lists();
        let scheduler = cache.lead();
        let watch = cache.feed.starting_with(cache.state.snapshot().unwrap()).boxed();
        let mut world = Self {
            cache,
            scheduler,
            mirror: Mirror::default(),
            watch,
            engine: Engine::new(Strategy::Pack, Registry::in_tree().enable_all().unwrap()),
            pods: BTreeMap::new(),
            objects: Vec::new(),
            nodes: Vec::new(),
            preemption,
            date: Timestamp::from_second(1_000_000).unwrap(),
            decisions: 0,
        };
        for (index, &gpus) in gpus.iter().enumerate() {
            world.node(&format!("n{index}"), "a100", gpus);
        }
        for (name, spec) in queues {
            world.queue(name, spec.clone());
        }
        world
    }

    /// Another cache lists everything and leads.
    pub(super) fn fail_over(&mut self) {
        let mut next = Self::with(self.preemption, &[], &[]);
        next.date = self.date;
        next.cache.input(crate::input::Input::Leave(next.scheduler.id));
        for node in std::mem::take(&mut self.nodes) {
            next.set_node(node);
        }
        for pod in std::mem::take(&mut self.pods).into_values() {
            next.set(pod);
        }
        for object in std::mem::take(&mut self.objects) {
            next.object(object);
        }
        next.pass(1);
        next.scheduler = next.cache.join().unwrap();
        *self = next;
    }

    pub(super) fn node(&mut self, name: &str, model: &str, gpus: i64) {
        let (labels, allocatable) =
            ([("model".into(), model.into())].into(), [(GPU, gpus), ("cpu", 1000)].into());
        let model = ullage_model::Node { name: name.into(), labels, allocatable, ..Default::default() };
        self.set_node(Node { uid: name.into(), model, ..Node::default() });
    }

    pub(super) fn change_node(&mut self, name: &str, change: impl FnOnce(&mut ullage_model::Node)) {
        let mut node = self.nodes.iter().rfind(|node| node.uid == name).unwrap().clone();
        change(&mut node.model);
        self.set_node(node);
    }

    fn set_node(&mut self, node: Node) {
        self.nodes.push(node.clone());
        self.event(WatchEvent::Node(Event::Updated(node)));
    }

    pub(super) fn queue(&mut self, name: &str, spec: Value) {
        self.object(json!({"apiVersion": "ullage.dev/v1alpha1", "metadata": {"name": name}, "spec": spec}));
    }

    pub(super) fn object(&mut self, object: Value) {
        self.event(match object["apiVersion"].as_str().unwrap() {
            "ullage.dev/v1alpha1" => WatchEvent::UllageQueue(Event::Updated(decode(&object).unwrap())),
            "scheduling.volcano.sh/v1beta1" => {
                WatchEvent::VolcanoQueue(Event::Updated(decode(&object).unwrap()))
            }
            "scheduling.run.ai/v2" => WatchEvent::KaiQueue(Event::Updated(decode(&object).unwrap())),
            _ => WatchEvent::PluginsQuota(Event::Updated(decode(&object).unwrap())),
        });
        self.objects.push(object);
    }

    pub(super) fn delete_queue(&mut self, name: &str) {
        self.objects.retain(|object| object["metadata"]["name"] != name);
        self.event(WatchEvent::UllageQueue(Event::Deleted(format!("/{name}").into())));
    }

    pub(super) fn event(&mut self, event: WatchEvent) {
        self.cache.state.set_date(self.date);
        self.cache.state.handle(event, None, self.cache.now);
    }

    pub(super) fn set(&mut self, pod: Pod) {
        self.pods.insert(pod.uid.clone(), pod.clone());
        self.event(WatchEvent::Pod(Event::Updated(pod)));
    }

    /// Creates the pods, lets the cluster settle, and returns the victims.
    #[track_caller]
    pub(super) fn submit(&mut self, pods: impl IntoIterator<Item = Pod>) -> Vec<String> {
        for pod in pods {
            self.set(Pod { created: self.date.as_second(), ..pod });
        }
        self.settle()
    }

    /// Deletes so many of the running pods whose names start with `prefix`, and lets the cluster settle.
    #[track_caller]
    pub(super) fn finish(&mut self, prefix: &str, count: usize) -> Vec<String> {
        let running = self.pods.values().filter(|pod| pod.node.is_some() && pod.name.starts_with(prefix));
        let uids = Vec::from_iter(running.take(count).map(|pod| pod.uid.clone()));
        assert_eq!(uids.len(), count, "so many of {prefix} run");
        for uid in uids {
            self.delete(&uid);
        }
        self.settle()
    }

    pub(super) fn delete(&mut self, uid: &str) {
        self.pods.remove(uid);
        self.event(WatchEvent::Pod(Event::Deleted(uid.into())));
    }

    pub(super) fn pass(&mut self, seconds: u64) {
        self.date += SignedDuration::from_secs(seconds as i64);
        self.cache.state.set_date(self.date);
        self.cache.pass(seconds);
    }

    /// Runs until nothing has happened for 3 s, and returns the victims in order of name.
    #[track_caller]
    pub(super) fn settle(&mut self) -> Vec<String> {
        let (mut victims, mut quiet) = (Vec::new(), 0);
        for _ in 0..500 {
            self.pass(quiet.min(1));
            let before = (self.decisions, self.cache.evictions.len() + self.cache.binds.len());
            self.decide();
            self.answer_writes(&mut victims);
            quiet = if before == (self.decisions, 0) { quiet + 1 } else { 0 };
            if quiet == 4 {
                victims.sort();
                return victims;
            }
        }
        panic!("no fixed point: {victims:?}");
    }

    /// Decides all that it has before it hears a verdict. No wait is retried on a timer.
    pub(super) fn decide(&mut self) {
        while let Some(response) = self.watch.next().now_or_never() {
            self.mirror.apply(response.unwrap().unwrap()).unwrap();
        }
        self.mirror.set_date(self.date.into());
        let mut decided = Vec::new();
        for assignment in self.scheduler.take() {
            let mut unit = Unit::from_wire(assignment.unit.clone().unwrap()).unwrap();
            unit.members.retain(|member| self.mirror.cluster().occupant(&member.uid).is_none());
            self.decisions += 1;
            let place = |cluster: &mut _| self.engine.place(&unit, vec![], cluster);
            let outcome = match self.mirror.assume(self.decisions as u64, &unit, place) {
                Ok(place) => Outcome::Place(place.to_wire()),
                Err(wait) => {
                    let (mut wait, cluster) = (wait.to_wire(), self.mirror.cluster());
                    wait.push_wake_on(Wake::NothingElse);
                    let request = unit.queue_request(cluster.queues());
                    if request.is_some_and(|it| unit.check_limits(&it, Horizon::Now, cluster).is_err()) {
                        wait.push_wake_on(Wake::QueueLimit);
                    }
                    Outcome::Wait(wait)
                }
            };
            decided.push((self.decisions as u64, assignment, outcome));
        }
        for (id, assignment, outcome) in decided {
            if self.cache.decide(&mut self.scheduler, &assignment, outcome).is_some() {
                self.mirror.forget(id);
            }
        }
    }

    fn answer_writes(&mut self, victims: &mut Vec<String>) {
        for bind in std::mem::take(&mut self.cache.binds) {
            let pod = Pod {
                term: Some(bind.commit.term),
                next_in_commit: bind.next.clone(),
                minimum_at_commit: bind.minimum,
                charged_queue: bind.queue.clone(),
                scheduled_at: Some(self.date.as_second()),
                unscheduled: None,
                ..bound(self.pods[&bind.pod.uid].clone(), &bind.node)
            };
            self.cache.written(bind.result(None));
            self.set(pod);
        }
        while let Some(request) = self.cache.evictions.pop() {
            self.cache
                .written(WriteResult::Eviction { attempt: request.attempt, outcome: EvictionOutcome::Done });
            if request.step == EvictionStep::Evict {
                let (pod, name) =
                    (self.pods[&request.pod.uid].clone(), Name::from(format!("{}+", request.pod.uid)));
                victims.push(pod.name.to_string());
                self.delete(&pod.uid);
                let (created, uid) = (self.date.as_second(), name.clone());
                self.set(Pod {
                    uid,
                    name,
                    created,
                    node: None,
                    term: None,
                    charged_queue: None,
                    next_in_commit: None,
                    nominated: None,
                    ..pod
                });
            }
        }
        while let Some(write) = self.cache.conditions.pop() {
            if let Some(pod) = self.pods.get(&write.pod.uid).filter(|pod| pod.node.is_none()) {
                self.set(Pod {
                    unscheduled: Some(write.condition.clone()),
                    nominated: write.nominated.clone(),
                    ..pod.clone()
                });
            }
            self.cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Written });
        }
        while self.cache.scheduled_events.pop().is_some() {
            self.cache.written(WriteResult::ScheduledEvent);
        }
    }

    pub(super) fn mirrored(&self) -> &ullage_model::Cluster {
        self.mirror.cluster()
    }

    /// For each prefix: how many of the pods whose names start with it have a node.
    pub(super) fn running<const N: usize>(&self, prefixes: [&str; N]) -> [usize; N] {
        prefixes.map(|prefix| {
            self.pods.values().filter(|it| it.node.is_some() && it.name.starts_with(prefix)).count()
        })
    }

    /// The pod's `PodScheduled` condition.
    #[track_caller]
    pub(super) fn why(&self, name: &str) -> String {
        let condition = self.pods[name].unscheduled.as_ref().unwrap();
        format!("{}: {}", condition.reason, condition.message)
    }

    /// How many waiting pods have each reason, as in `2 QueueLimit, 1 Unschedulable`.
    pub(super) fn reasons(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        for condition in self.pods.values().filter_map(|pod| pod.unscheduled.as_ref()) {
            *counts.entry(&condition.reason).or_default() += 1;
        }
        Vec::from_iter(counts.iter().map(|(reason, count)| format!("{count} {reason}"))).join(", ")
    }

    pub(super) fn status(&mut self, key: &str) -> QueueStatus {
        let all = self.cache.query(|reply| Query::Queues { after: String::new(), reply }).unwrap();
        all.queues.into_iter().find(|status| status.key == key).unwrap()
    }

    /// The queue's used, waiting and shared GPUs.
    pub(super) fn gpus(&mut self, key: &str) -> [i64; 3] {
        let status = self.status(key);
        [status.used, status.waiting, status.share]
            .map(|all| all.iter().find(|it| it.name == GPU).map_or(0, |it| it.amount))
    }
}
