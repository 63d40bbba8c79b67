//! Watch calls. A subscriber remembers only what it was last sent, and its next message is made when the connection
//! can take one. So nothing queues, and a stuck subscriber delays no other.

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

use crate::snapshot::{Snapshot, Snapshots};

const MAX_SUBSCRIBERS: usize = 64;
const MAX_NAME_BYTES: usize = 253;
const MAX_DESCRIPTION_BYTES: usize = 1000;

/// The open Watch calls.
#[derive(Clone, Default)]
pub(crate) struct Subscribers(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    next_id: u64,
    by_id: BTreeMap<u64, Subscriber>,
}

/// One Watch call. It is listed in the [`Registry`] until it is dropped.
struct Subscription {
    subscribers: Subscribers,
    id: u64,
    snapshots: Snapshots,
    /// The revision last sent of each kind.
    sent: BTreeMap<Kind, u64>,
    /// The snapshot from which the pods were last sent.
    pods_sent: Option<Arc<Snapshot>>,
}

impl Subscribers {
    pub(crate) fn list(&self) -> Vec<Subscriber> {
        self.registry().by_id.values().cloned().collect()
    }

    pub(crate) fn subscribe(
        &self,
        request: WatchRequest,
        snapshots: Snapshots,
    ) -> Result<impl Stream<Item = Result<WatchResponse, Status>> + use<>, Status> {
        let sent = kinds_of(&request).map_err(Status::invalid_argument)?.into_iter().map(|kind| (kind, 0));
        let sent: BTreeMap<_, _> = sent.collect();
        let WatchRequest { name, description, .. } = request;
        let kinds = sent.keys().map(|&kind| kind.into()).collect();

        let mut registry = self.registry();
        let mut same_name = registry.by_id.values().filter(|other| other.name == name);
        if let Some(kind) = same_name.find_map(|other| other.kinds().find(|kind| sent.contains_key(kind))) {
            return Err(Status::already_exists(format!(
                "{name:?} is already watching {}",
                kind.as_str_name()
            )));
        }
        if registry.by_id.len() >= MAX_SUBSCRIBERS {
            return Err(Status::resource_exhausted(format!(
                "there are already {MAX_SUBSCRIBERS} subscribers"
            )));
        }
        let id = registry.next_id;
        let since = Some(SystemTime::now().into());
        registry.next_id += 1;
        registry
            .by_id
            .insert(id, Subscriber { name, description: clip(&description), kinds, since, sent: 0 });
        let subscription = Subscription { subscribers: self.clone(), id, snapshots, sent, pods_sent: None };
        Ok(stream::unfold(subscription, async |mut subscription| {
            Some((Ok(subscription.next().await?), subscription))
        }))
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn kinds_of(request: &WatchRequest) -> Result<BTreeSet<Kind>, String> {
    if !(1..=MAX_NAME_BYTES).contains(&request.name.len()) {
        return Err(format!("the name must be 1 to {MAX_NAME_BYTES} bytes"));
    }
    if request.name.contains(char::is_control) {
        return Err("the name may not contain control characters".into());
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
            let snapshot = self.snapshots.borrow_and_update().clone();
            // Oldest change first, so that a busy kind cannot keep a slow reader from the others.
            let changed = self.sent.iter_mut().filter(|(kind, sent)| snapshot.revision(**kind) > **sent);
            if let Some((&kind, sent)) = changed.min_by_key(|(kind, _)| snapshot.revision(**kind))
                && snapshot.pods.health.is_done_waiting()
                && snapshot.node_slo.health.is_done_waiting()
            {
                *sent = snapshot.revision(kind);
                if let Some(subscriber) = self.subscribers.registry().by_id.get_mut(&self.id) {
                    subscriber.sent += 1;
                }
                let mut response = response(&snapshot, kind);
                if kind == Kind::AllPods {
                    let before = self.pods_sent.replace(snapshot.clone());
                    let before = before.as_ref().map_or(&[][..], |before| &before.pods.value);
                    response.pod_changes = Some(changes(before, &snapshot.pods.value));
                }
                return Some(response);
            }
            drop(snapshot);
            self.snapshots.changed().await.ok()?;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscribers.registry().by_id.remove(&self.id);
    }
}

fn response(snapshot: &Snapshot, kind: Kind) -> WatchResponse {
    let value = match kind {
        Kind::NodeSloSpec => Some(Value::NodeSlo(snapshot.node_slo.value.clone())),
        Kind::NodeTopology => Some(Value::Topology(snapshot.topology.value.clone())),
        Kind::NodeMetadata => snapshot.node.value.clone().map(Value::Node),
        Kind::AllPods | Kind::Unspecified => None,
    };
    let target = Target {
        pods: snapshot.pods.value.clone(),
        host_applications: snapshot.node_slo.value.host_applications.clone(),
        pods_synced: snapshot.pods.health.is_synced(),
        cgroups: snapshot.layout.value.clone(),
    };
    let of_value = match kind {
        Kind::NodeTopology => {
            &[&snapshot.topology.health, &snapshot.pod_resources, &snapshot.kubelet_config][..]
        }
        Kind::NodeMetadata => &[&snapshot.node.health],
        Kind::NodeSloSpec | Kind::AllPods | Kind::Unspecified => &[],
    };
    let sources = of_value.iter().copied().chain([&snapshot.pods.health, &snapshot.node_slo.health]);
    let sources = sources.map(|health| health.describe()).collect();
    let revision = snapshot.revision(kind);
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

    fn change(snapshots: &watch::Sender<Arc<Snapshot>>, edit: impl FnOnce(&mut Snapshot)) {
        let previous = snapshots.borrow().clone();
        let mut snapshot = Snapshot::clone(&previous);
        edit(&mut snapshot);
        snapshots.send_replace(Arc::new(snapshot.numbered_after(&previous)));
    }

    /// The kind and the number of pods of each response that is ready.
    fn drain(stream: &mut (impl Stream<Item = Result<WatchResponse, Status>> + Unpin)) -> Vec<(Kind, usize)> {
        let ready = std::iter::from_fn(|| stream.next().now_or_never()??.ok());
        ready.map(|response| (response.kind(), response.target.unwrap().pods.len())).collect()
    }

    #[test]
    fn a_subscriber_gets_the_current_value_and_then_only_the_latest_change() {
        let snapshots = watch::Sender::new(Arc::new(Snapshot::empty()));
        let subscribers = Subscribers::default();
        let request = request("a", &[Kind::AllPods, Kind::NodeMetadata]);
        let mut stream = subscribers.subscribe(request, snapshots.subscribe()).unwrap().boxed();
        change(&snapshots, |snapshot| snapshot.node.health.succeeded());
        assert_eq!(drain(&mut stream), [], "the target is not known yet");
        change(&snapshots, |snapshot| {
            snapshot.pods.health.succeeded();
            snapshot.node_slo.health.succeeded();
        });
        assert_eq!(drain(&mut stream), [(Kind::NodeMetadata, 0), (Kind::AllPods, 0)]);

        change(&snapshots, |snapshot| snapshot.node.value = Some(Node::default()));
        for _ in 0..100 {
            change(&snapshots, |snapshot| snapshot.pods.value.push(PodMeta::default()));
        }
        assert_eq!(drain(&mut stream), [(Kind::NodeMetadata, 100), (Kind::AllPods, 100)]);

        change(&snapshots, |snapshot| {
            snapshot.node.value = Some(Node { capacity: [("cpu".into(), 1)].into(), ..Node::default() })
        });
        change(&snapshots, |snapshot| snapshot.node_slo.value.exists = true);
        change(&snapshots, |snapshot| snapshot.pods.health.failed("away"));
        assert_eq!(drain(&mut stream), []);
        assert_eq!(subscribers.list()[0].sent, 4);
    }

    #[test]
    fn a_refusal_names_its_cause_and_leaving_frees_the_name() {
        let snapshots = watch::Sender::new(Arc::new(Snapshot::empty()));
        let subscribers = Subscribers::default();
        let subscribe = |request| subscribers.subscribe(request, snapshots.subscribe());
        let first = subscribe(request("a", &[Kind::AllPods, Kind::AllPods])).unwrap();
        let _other_kind = subscribe(request("a", &[Kind::NodeTopology])).unwrap();
        for (request, code, cause) in [
            (request("a", &[Kind::NodeMetadata, Kind::AllPods]), Code::AlreadyExists, "KIND_ALL_PODS"),
            (request("", &[Kind::AllPods]), Code::InvalidArgument, "1 to 253 bytes"),
            (request("\u{1b}[2J", &[Kind::AllPods]), Code::InvalidArgument, "control characters"),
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
