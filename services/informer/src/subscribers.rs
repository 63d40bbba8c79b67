//! Watch calls. A subscriber remembers only what it was last sent, and its next message is made when the
//! connection can take one. So nothing queues, and one that is stuck holds up nobody.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use futures::{Stream, stream};
use tonic::Status;
use ullage_mesh::clip;
use ullage_proto::informer::{
    Kind, PodChanges, PodMeta, Subscriber, Target, WatchRequest, WatchResponse, watch_response::Value,
};

use crate::view::{View, Views};

const MAX_SUBSCRIBERS: usize = 64;
const MAX_NAME_BYTES: usize = 253;
const MAX_DESCRIPTION_BYTES: usize = 1000;

#[derive(Clone, Default)]
pub(crate) struct Subscribers(Arc<Mutex<Roll>>);

#[derive(Default)]
struct Roll {
    next_id: u64,
    by_id: BTreeMap<u64, Subscriber>,
}

/// On the roll until it is dropped.
struct Subscription {
    subscribers: Subscribers,
    id: u64,
    views: Views,
    /// The revision last sent of each kind.
    sent: BTreeMap<Kind, u64>,
    /// The view from which the pods were last sent.
    pods_sent: Option<Arc<View>>,
}

impl Subscribers {
    pub(crate) fn list(&self) -> Vec<Subscriber> {
        self.roll().by_id.values().cloned().collect()
    }

    pub(crate) fn subscribe(
        &self,
        request: WatchRequest,
        views: Views,
    ) -> Result<impl Stream<Item = Result<WatchResponse, Status>> + use<>, Status> {
        let sent = kinds_of(&request).map_err(Status::invalid_argument)?.into_iter().map(|kind| (kind, 0));
        let sent: BTreeMap<_, _> = sent.collect();
        let WatchRequest { name, description, .. } = request;
        let kinds = sent.keys().map(|&kind| kind.into()).collect();

        let mut roll = self.roll();
        let mut namesakes = roll.by_id.values().filter(|other| other.name == name);
        if let Some(kind) = namesakes.find_map(|other| other.kinds().find(|kind| sent.contains_key(kind))) {
            return Err(Status::already_exists(format!(
                "{name:?} is already watching {}",
                kind.as_str_name()
            )));
        }
        if roll.by_id.len() >= MAX_SUBSCRIBERS {
            return Err(Status::resource_exhausted(format!(
                "there are already {MAX_SUBSCRIBERS} subscribers"
            )));
        }
        let (id, since) = (roll.next_id, Some(SystemTime::now().into()));
        roll.next_id += 1;
        roll.by_id.insert(id, Subscriber { name, description: clip(&description), kinds, since, sent: 0 });
        let subscription = Subscription { subscribers: self.clone(), id, views, sent, pods_sent: None };
        Ok(stream::unfold(subscription, async |mut subscription| {
            Some((Ok(subscription.next().await?), subscription))
        }))
    }

    fn roll(&self) -> MutexGuard<'_, Roll> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn kinds_of(request: &WatchRequest) -> Result<BTreeSet<Kind>, String> {
    if !(1..=MAX_NAME_BYTES).contains(&request.name.len()) || request.name.contains(char::is_control) {
        return Err(format!("the name must be 1 to {MAX_NAME_BYTES} bytes, with no control characters"));
    }
    if request.description.len() > MAX_DESCRIPTION_BYTES {
        return Err(format!("the description is longer than {MAX_DESCRIPTION_BYTES} bytes"));
    }
    if request.kinds.is_empty() {
        return Err("give at least one kind to watch".into());
    }
    let known = |&number: &i32| {
        let kind = Kind::try_from(number).ok().filter(|&kind| kind != Kind::Unspecified);
        kind.ok_or_else(|| format!("{number} is not a kind that can be watched"))
    };
    request.kinds.iter().map(known).collect()
}

impl Subscription {
    async fn next(&mut self) -> Option<WatchResponse> {
        loop {
            let view = self.views.borrow_and_update().clone();
            // Oldest change first, so that a busy kind cannot keep a slow reader from the others.
            let changed = self.sent.iter_mut().filter(|(kind, sent)| view.revision(**kind) > **sent);
            if let Some((&kind, sent)) = changed.min_by_key(|(kind, _)| view.revision(**kind))
                && view.pods.health.is_settled()
                && view.node_slo.health.is_settled()
            {
                *sent = view.revision(kind);
                self.subscribers.roll().by_id.entry(self.id).and_modify(|subscriber| subscriber.sent += 1);
                let pod_changes = (kind == Kind::AllPods).then(|| {
                    let before = self.pods_sent.replace(view.clone());
                    changes(before.as_ref().map_or(&[], |before| &before.pods.value), &view.pods.value)
                });
                return Some(WatchResponse { pod_changes, ..response(&view, kind) });
            }
            drop(view);
            self.views.changed().await.ok()?;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscribers.roll().by_id.remove(&self.id);
    }
}

fn response(view: &View, kind: Kind) -> WatchResponse {
    let value = match kind {
        Kind::NodeSloSpec => Some(Value::NodeSlo(view.node_slo.value.clone())),
        Kind::NodeTopology => Some(Value::Topology(view.topology.value.clone())),
        Kind::NodeMetadata => view.node.value.clone().map(Value::Node),
        Kind::AllPods | Kind::Unspecified => None,
    };
    let target = Target {
        pods: view.pods.value.clone(),
        host_applications: view.node_slo.value.host_applications.clone(),
        pods_synced: view.pods.health.is_synced(),
        cgroups: view.layout.value.clone(),
    };
    let of_value = match kind {
        Kind::NodeTopology => &[&view.topology.health, &view.pod_resources, &view.kubelet_config][..],
        Kind::NodeMetadata => &[&view.node.health],
        Kind::NodeSloSpec | Kind::AllPods | Kind::Unspecified => &[],
    };
    let sources = of_value.iter().copied().chain([&view.pods.health, &view.node_slo.health]);
    let (sources, revision) = (sources.map(|health| health.describe()).collect(), view.revision(kind));
    WatchResponse { kind: kind.into(), value, target: Some(target), revision, pod_changes: None, sources }
}

fn changes(before: &[PodMeta], after: &[PodMeta]) -> PodChanges {
    let mut before: BTreeMap<_, _> = before.iter().map(|pod| (&pod.uid, pod)).collect();
    let mut changes = PodChanges::default();
    for pod in after {
        match before.remove(&pod.uid) {
            None => changes.added.push(pod.uid.clone()),
            Some(old) if old != pod => changes.changed.push(pod.uid.clone()),
            Some(_) => {}
        }
    }
    PodChanges { removed: before.into_keys().cloned().collect(), ..changes }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};
    use tokio::sync::watch;
    use tonic::Code;
    use ullage_proto::informer::Node;

    use super::*;

    fn request(name: &str, kinds: &[Kind]) -> WatchRequest {
        WatchRequest {
            name: name.into(),
            description: String::new(),
            kinds: kinds.iter().map(|&kind| kind.into()).collect(),
        }
    }

    fn change(views: &watch::Sender<Arc<View>>, edit: impl FnOnce(&mut View)) {
        let previous = views.borrow().clone();
        let mut view = View::clone(&previous);
        edit(&mut view);
        views.send_replace(Arc::new(view.following(&previous)));
    }

    /// The kind and the number of pods of each response that is ready.
    fn drain(stream: &mut (impl Stream<Item = Result<WatchResponse, Status>> + Unpin)) -> Vec<(Kind, usize)> {
        let ready = std::iter::from_fn(|| stream.next().now_or_never()??.ok());
        ready.map(|response| (response.kind(), response.target.unwrap().pods.len())).collect()
    }

    #[test]
    fn a_subscriber_gets_the_current_value_and_then_only_the_latest_change() {
        let (views, subscribers) = (watch::Sender::new(Arc::new(View::empty())), Subscribers::default());
        let request = request("a", &[Kind::AllPods, Kind::NodeMetadata]);
        let mut stream = subscribers.subscribe(request, views.subscribe()).unwrap().boxed();
        change(&views, |view| view.node.health.succeeded());
        assert_eq!(drain(&mut stream), [], "the target is not known yet");
        change(&views, |view| {
            [&mut view.pods.health, &mut view.node_slo.health].into_iter().for_each(|h| h.succeeded())
        });
        assert_eq!(drain(&mut stream), [(Kind::NodeMetadata, 0), (Kind::AllPods, 0)]);

        change(&views, |view| view.node.value = Some(Node::default()));
        (0..100).for_each(|_| change(&views, |view| view.pods.value.push(PodMeta::default())));
        assert_eq!(drain(&mut stream), [(Kind::NodeMetadata, 100), (Kind::AllPods, 100)]);

        change(&views, |view| {
            view.node.value = Some(Node { capacity: [("cpu".into(), 1)].into(), ..Node::default() })
        });
        change(&views, |view| view.node_slo.value.exists = true);
        change(&views, |view| view.pods.health.failed("away"));
        assert_eq!(drain(&mut stream), []);
        assert_eq!(subscribers.list()[0].sent, 4);
    }

    #[test]
    fn a_refusal_names_its_cause_and_leaving_frees_the_name() {
        let (views, subscribers) = (watch::Sender::new(Arc::new(View::empty())), Subscribers::default());
        let subscribe = |request| subscribers.subscribe(request, views.subscribe());
        let first = subscribe(request("a", &[Kind::AllPods, Kind::AllPods])).unwrap();
        let _other_kind = subscribe(request("a", &[Kind::NodeTopology])).unwrap();
        for (request, code, cause) in [
            (request("a", &[Kind::NodeMetadata, Kind::AllPods]), Code::AlreadyExists, "KIND_ALL_PODS"),
            (request("", &[Kind::AllPods]), Code::InvalidArgument, "the name"),
            (request("\u{1b}[2J", &[Kind::AllPods]), Code::InvalidArgument, "the name"),
            (request("b", &[]), Code::InvalidArgument, "at least one"),
            (
                WatchRequest { kinds: vec![1, 9], ..request("b", &[]) },
                Code::InvalidArgument,
                "9 is not a kind",
            ),
            (
                WatchRequest { description: "x".repeat(1001), ..request("b", &[]) },
                Code::InvalidArgument,
                "1000 bytes",
            ),
        ] {
            let status = subscribe(request).err().unwrap();
            assert!(status.code() == code && status.message().contains(cause), "{status}");
        }
        let _rest: Vec<_> =
            (2..64).map(|n| subscribe(request(&n.to_string(), &[Kind::AllPods])).unwrap()).collect();
        assert_eq!(subscribe(request("b", &[Kind::AllPods])).err().unwrap().code(), Code::ResourceExhausted);
        drop(first);
        assert!(subscribe(request("a", &[Kind::AllPods])).is_ok());
    }
}
