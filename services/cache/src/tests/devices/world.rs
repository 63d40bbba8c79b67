use std::{cell::RefCell, collections::BTreeSet};

use futures::{FutureExt, StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use ullage_engine::{DefaultScores, Engine, Registry, Strategy};
use ullage_k8s::{Decode, Event, RequestError, decode};
use ullage_mirror::{Mirror, Wire, propose_devices};
use ullage_model::{Horizon, Unit};
use ullage_proto::cache::{Wake, WatchResponse, decision::Outcome};

use super::{
    api::{Api, list, refusal, text},
    objects,
};
use crate::{
    api::claim_writer,
    claims::Request,
    input::WatchEvent,
    tests::harness::{Cache, Scheduler},
    writes::{ClaimWrite, EvictionOutcome, EvictionStep, PatchOutcome, WriteResult},
};

/// What happens to one request for a claim.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Answered,
    RequestLost,
    ReplyLost,
    Denied,
    TermEnded,
}

pub(super) struct World {
    pub(super) api: Api,
    pub(super) cache: Cache,
    pub(super) scheduler: Scheduler,
    mirror: Mirror,
    watch: BoxStream<'static, Result<WatchResponse, tonic::Status>>,
    engine: Engine,
    runtime: Runtime,
    pub(super) decisions: usize,
    pub(super) victims: Vec<String>,
    /// The watches of these kinds show nothing for now.
    pub(super) lagging: BTreeSet<&'static str>,
    pub(super) fate: Box<dyn FnMut(&Request) -> Fate>,
    /// A victim goes at once, instead of staying until the test deletes it.
    pub(super) victims_go: bool,
    pub(super) clears_claims: bool,
    pub(super) denies_binds: bool,
}

fn event<K: Decode>(object: &Value, is_deleted: bool, key: &str) -> Event<K> {
    if is_deleted { Event::Deleted(key.into()) } else { Event::Updated(decode(object).unwrap()) }
}

impl World {
    /// Nodes n0, n1 and so on with these devices, and the class `gpu`.
    pub(super) fn new(nodes: impl IntoIterator<Item = Vec<Value>>) -> Self {
        let mut api = Api::default();
        api.put(objects::class());
        for (index, devices) in nodes.into_iter().enumerate() {
            api.put(objects::node(&format!("n{index}")));
            api.put(objects::slice(&format!("n{index}"), devices));
        }
        Self::leading(api)
    }

    /// A cache that has listed everything, and a scheduler.
    fn leading(mut api: Api) -> Self {
        let mut cache = Cache::new();
        api.events.clear();
        for object in api.objects.values() {
            show(object, false, &mut cache);
        }
        cache.finish_lists();
        let scheduler = cache.lead();
        let engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all().unwrap());
        Self {
            api,
            watch: cache.feed.starting_with(cache.state.snapshot().unwrap()).boxed(),
            cache,
            scheduler,
            mirror: Mirror::default(),
            engine: engine.with_default_scores(DefaultScores::for_strategy(Strategy::Spread)),
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .start_paused(true)
                .build()
                .unwrap(),
            decisions: 0,
            victims: Vec::new(),
            lagging: BTreeSet::new(),
            fate: Box::new(|_| Fate::Answered),
            victims_go: true,
            clears_claims: true,
            denies_binds: false,
        }
    }

    /// What the old leader has not yet sent is lost.
    pub(super) fn fail_over(&mut self) {
        let next = Self::leading(std::mem::take(&mut self.api));
        *self = Self { victims: std::mem::take(&mut self.victims), ..next };
    }

    pub(super) fn add(&mut self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            self.api.put(object);
        }
    }

    #[track_caller]
    pub(super) fn submit(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.add(objects);
        self.settle();
    }

    #[track_caller]
    pub(super) fn finish(&mut self, pod: &str) {
        self.api.delete("Pod", pod);
        self.settle();
    }

    /// Runs until nothing has happened for 3 s.
    #[track_caller]
    pub(super) fn settle(&mut self) {
        let mut quiet = 0;
        for _ in 0..500 {
            quiet = if self.step(quiet.min(1)) { 0 } else { quiet + 1 };
            if quiet == 4 {
                return;
            }
        }
        panic!("no fixed point: {:?}", self.victims);
    }

    /// Lets so many seconds pass, and everything take one turn. Says whether anything happened.
    pub(super) fn step(&mut self, seconds: u64) -> bool {
        let before = (self.decisions, self.api.requests.len());
        if self.clears_claims {
            self.api.clear_claims();
        }
        let mut has_events = false;
        for kind in Vec::from_iter(self.api.events.keys().cloned()) {
            has_events |= !self.lagging.contains(&*kind) && self.show_events(&kind, usize::MAX);
        }
        self.cache.pass(seconds);
        self.decide();
        for write in std::mem::take(&mut self.cache.claim_writes) {
            if let Some(result) = self.write(write) {
                self.cache.written(result);
            }
        }
        self.write_to_pods();
        self.api.audit();
        has_events || before != (self.decisions, self.api.requests.len())
    }

    /// Says whether there were any.
    pub(super) fn show_events(&mut self, kind: &str, most: usize) -> bool {
        let events = self.api.events.entry(kind.into()).or_default();
        let shown = Vec::from_iter(events.drain(..most.min(events.len())));
        for (object, is_deleted) in &shown {
            show(object, *is_deleted, &mut self.cache);
        }
        !shown.is_empty()
    }

    /// Decides all that it has before it hears a verdict.
    pub(super) fn decide(&mut self) {
        while let Some(response) = self.watch.next().now_or_never() {
            self.mirror.apply(response.unwrap().unwrap()).unwrap();
        }
        let mut decided = Vec::new();
        for assignment in self.scheduler.take() {
            let mut unit = Unit::from_wire(assignment.unit.clone().unwrap()).unwrap();
            unit.members.retain(|member| self.mirror.cluster().occupant(&member.uid).is_none());
            self.decisions += 1;
            let outcome =
                self.mirror.assume(self.decisions as u64, &unit, |it| self.engine.place(&unit, vec![], it));
            let cluster = self.mirror.cluster();
            let outcome = match outcome {
                Ok(place) => {
                    let mut place = place.to_wire();
                    propose_devices(&mut place, cluster);
                    Outcome::Place(place)
                }
                Err(wait) => {
                    let is_final = !self.engine.last_work().is_cut_off && wait.retry_after.is_none();
                    let mut wait = wait.to_wire();
                    if is_final {
                        wait.push_wake_on(Wake::NothingElse);
                    }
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

    /// Sends all of the write's requests. `None` if the term ends first.
    pub(super) fn write(&mut self, write: ClaimWrite) -> Option<WriteResult> {
        let parts = RefCell::new((&mut self.api, &mut self.fate));
        let send = |request: Request| {
            let (api, fate) = &mut *parts.borrow_mut();
            let lost = || Some(Err(RequestError::Unanswered("lost".into())));
            std::future::ready(match fate(&request) {
                Fate::Answered => Some(api.answer(&request)),
                Fate::RequestLost => lost(),
                Fate::ReplyLost => api.answer(&request).ok().and(lost()).or_else(lost),
                Fate::Denied => Some(Err(refusal(403))),
                Fate::TermEnded => None,
            })
        };
        self.runtime.block_on(claim_writer::write(write, send)).map(WriteResult::Claim)
    }

    pub(super) fn write_to_pods(&mut self) {
        for bind in std::mem::take(&mut self.cache.binds) {
            let annotations = json!({"ullage.dev/term": "1", "ullage.dev/commit-next": bind.next, "ullage.dev/charged-queue": bind.queue});
            let patch = json!({"metadata": {"annotations": annotations}, "spec": {"nodeName": bind.node}});
            self.api.requests.push(format!("bind {}", bind.pod.name));
            if !self.denies_binds {
                self.api.patch("Pod", &bind.pod.name, &patch);
            }
            self.cache.written(bind.result(self.denies_binds.then(|| "denied".into())));
        }
        while let Some(request) = self.cache.evictions.pop() {
            assert!(!request.breaks_budget, "a victim is deleted");
            if request.step == EvictionStep::Evict {
                self.victims.push(request.pod.name.to_string());
                self.api.patch(
                    "Pod",
                    &request.pod.name,
                    &json!({"metadata": {"deletionTimestamp": "2100-01-01T00:00:00Z"}}),
                );
                if self.victims_go {
                    self.api.delete("Pod", &request.pod.name);
                }
            }
            self.cache
                .written(WriteResult::Eviction { attempt: request.attempt, outcome: EvictionOutcome::Done });
        }
        for write in std::mem::take(&mut self.cache.conditions) {
            let ullage_k8s::Condition { reason, message } = &write.condition;
            let condition =
                json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message});
            let status = json!({"conditions": [condition], "nominatedNodeName": write.nominated});
            self.api.patch("Pod", &write.pod.name, &json!({"status": status}));
            self.cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Written });
        }
        for _ in std::mem::take(&mut self.cache.scheduled_events) {
            self.cache.written(WriteResult::ScheduledEvent);
        }
    }

    /// The bound pods, in order of name.
    pub(super) fn running(&self) -> Vec<String> {
        let bound = self.api.all("Pod").into_iter().filter(|pod| pod["spec"]["nodeName"].is_string());
        bound.map(|pod| text(&pod["metadata"]["name"]).into()).collect()
    }

    /// `POOL/DEVICE` of each device of the pod, which is bound.
    #[track_caller]
    pub(super) fn devices(&self, pod: &str) -> Vec<String> {
        let pod = self.api.get("Pod", pod).unwrap();
        assert!(pod["spec"]["nodeName"].is_string(), "{}", pod["status"]);
        self.api.claims_of(pod).into_iter().flat_map(Api::devices_of).collect()
    }

    /// The devices of all claims, with repeats.
    pub(super) fn allocated(&self) -> Vec<String> {
        let mut all = Vec::from_iter(self.api.all("ResourceClaim").iter().flat_map(Api::devices_of));
        all.sort();
        all
    }

    pub(super) fn status(&self, claim: &str) -> &Value {
        &self.api.get("ResourceClaim", claim).unwrap()["status"]
    }

    /// The condition of the pod, which is pending.
    #[track_caller]
    pub(super) fn why(&self, pod: &str) -> String {
        let pod = self.api.get("Pod", pod).unwrap();
        assert!(pod["spec"]["nodeName"].is_null(), "it is bound");
        let condition = &list(&pod["status"]["conditions"])[0];
        format!("{}: {}", text(&condition["reason"]), text(&condition["message"]))
    }
}

fn show(object: &Value, is_deleted: bool, cache: &mut Cache) {
    let name = text(&object["metadata"]["name"]);
    let event = match text(&object["kind"]) {
        "Node" => WatchEvent::Node(event(object, is_deleted, name)),
        "Pod" => WatchEvent::Pod(event(object, is_deleted, name)),
        "Queue" => WatchEvent::UllageQueue(event(object, is_deleted, &format!("/{name}"))),
        "ResourceClaim" => WatchEvent::ResourceClaim(event(object, is_deleted, &format!("ns/{name}"))),
        "ResourceSlice" => WatchEvent::ResourceSlice(event(object, is_deleted, name)),
        "DeviceClass" => WatchEvent::DeviceClass(event(object, is_deleted, name)),
        _ => WatchEvent::DeviceTaintRule(event(object, is_deleted, name)),
    };
    cache.state.set_date(jiff::Timestamp::now());
    cache.state.handle(event, None, cache.now);
}
