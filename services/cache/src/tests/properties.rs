//! What must hold whatever the history.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use fastrand::Rng;
use futures::{FutureExt, Stream, StreamExt};
use proptest::{
    collection::vec,
    option,
    prelude::{Strategy, any, prop_assert_eq},
};
use serde_json::json;
use ullage_k8s::{Event, Lease, Node, Phase, Pod, cnr};
use ullage_mirror::Mirror;
use ullage_model::{Change, Cluster, Name, resources::RECLAIMED_MILLICPU};
use ullage_proto::cache::{ListNodesResponse, WatchResponse};

use super::harness::*;
use crate::{
    input::WatchEvent,
    writes::{PatchOutcome, WriteResult},
};

/// One kind's objects on the server, and the events that a faulty watch gives for them.
struct History<K> {
    objects: BTreeMap<Name, K>,
    events: Vec<Event<K>>,
}

/// One write on the server, and what the watch makes of it.
#[derive(Clone, Debug)]
struct Edit {
    key: u8,
    /// The seed of the new object. `None` deletes it.
    seed: Option<u64>,
    /// The event is lost, given or repeated.
    events: usize,
    /// A relist gives every object, and the deletes that were missed.
    is_relisted: bool,
}

fn edits(keys: u8) -> impl Strategy<Value = Vec<Edit>> {
    let edit = (
        0..keys,
        option::weighted(0.75, any::<u64>().no_shrink()),
        0..3_usize,
        proptest::bool::weighted(0.05),
    );
    vec(edit.prop_map(|(key, seed, events, is_relisted)| Edit { key, seed, events, is_relisted }), 0..120)
}

fn history<K: Clone>(edits: &[Edit], make: impl Fn(&mut Rng, &str) -> K) -> History<K> {
    let (mut objects, mut events, mut known) = (BTreeMap::<Name, K>::new(), Vec::new(), Vec::new());
    let keys = BTreeSet::from_iter(edits.iter().map(|edit| Name::from(edit.key.to_string())));
    for (index, edit) in edits.iter().enumerate() {
        let key = Name::from(edit.key.to_string());
        match edit.seed {
            Some(seed) => objects.insert(key.clone(), make(&mut Rng::with_seed(seed), &key)),
            None => objects.remove(&key),
        };
        let mut due = vec![key; edit.events];
        if edit.is_relisted || index + 1 == edits.len() {
            due = keys.iter().cloned().collect();
            Rng::with_seed(index as u64).shuffle(&mut due);
        }
        for key in due {
            let was_known = known.contains(&key);
            known.retain(|other| *other != key);
            if objects.contains_key(&key) {
                known.push(key.clone());
            }
            events.extend(match objects.get(&key).cloned() {
                Some(object) => Some(if was_known { Event::Updated(object) } else { Event::Added(object) }),
                None => was_known.then_some(Event::Deleted(key)),
            });
        }
    }
    events.reverse();
    History { objects, events }
}

impl<K: Clone> History<K> {
    fn play_one(&mut self, wrap: fn(Event<K>) -> WatchEvent, cache: &mut Cache) {
        if let Some(event) = self.events.pop() {
            cache.event(wrap(event));
        }
    }

    fn list(&self, wrap: fn(Event<K>) -> WatchEvent, cache: &mut Cache) {
        for object in self.objects.values() {
            cache.event(wrap(Event::Added(object.clone())));
        }
    }
}

fn random_node(rng: &mut Rng, name: &str) -> Node {
    let (labels, allocatable) =
        ([("rack".into(), rng.u8(..2).to_string().into())].into(), [("cpu", rng.i64(0..9))].into());
    let model = ullage_model::Node {
        name: name.into(),
        labels,
        allocatable,
        unschedulable: rng.bool(),
        ..Default::default()
    };
    Node { uid: name.into(), model, ..Node::default() }
}

fn random_report(rng: &mut Rng, name: &str) -> cnr::Observed {
    let status = json!({"resources": {"allocatable": {RECLAIMED_MILLICPU: rng.u8(..9), "cpu": 99}}});
    let lease = rng.bool().then(|| format!("ns/{}", rng.u8(..3)).into());
    cnr::Observed {
        node: name.into(),
        lease,
        status: serde_json::from_value(status).unwrap(),
        ..Default::default()
    }
}

fn random_lease(rng: &mut Rng, name: &str) -> Lease {
    Lease {
        name: name.into(),
        renewed: rng.bool().then(jiff::Timestamp::now),
        duration: std::time::Duration::from_secs(3600),
    }
}

/// Any version may follow any other, which is more than Kubernetes allows.
fn random_pod(rng: &mut Rng, uid: &str) -> Pod {
    let pod = if rng.bool() { pod(uid, rng.i64(1..4)) } else { member(uid, rng.i64(1..4), 2) };
    let phase = *rng.choice(&[Phase::Pending, Phase::Running, Phase::Running, Phase::Succeeded]).unwrap();
    Pod {
        node: (rng.u8(..3) > 0).then(|| rng.u8(..5).to_string().into()),
        phase,
        terminating: rng.u8(..5) == 0,
        ..pod
    }
}

fn contents(cluster: &Cluster) -> Vec<String> {
    let mut objects: Vec<_> =
        cluster.snapshot().iter().map(|change: &Change| format!("{change:?}")).collect();
    let amounts = |(id, node): (_, &ullage_model::Node)| {
        format!(
            "{} {:?} {:?}",
            node.name,
            cluster.requested(id),
            ["cpu", RECLAIMED_MILLICPU].map(|name| cluster.column(name).free(id))
        )
    };
    objects.extend(cluster.nodes().map(amounts));
    objects.sort();
    objects
}

fn follow(
    mirror: &mut Mirror,
    stream: &mut (impl Stream<Item = Result<WatchResponse, tonic::Status>> + Unpin),
) {
    while let Some(Some(response)) = stream.next().now_or_never() {
        mirror.apply(response.unwrap()).unwrap();
    }
}

#[test]
fn any_order_repeat_or_loss_of_events_gives_the_state_built_afresh_and_a_mirror_equals_it() {
    let cases = (edits(4), edits(5), edits(3), edits(12), vec(0..40_u8, 0..600));
    let result = seeded_runner(100).run(&cases, |(nodes, reports, leases, pods, order)| {
        let (mut nodes, mut reports) = (history(&nodes, random_node), history(&reports, random_report));
        let (mut leases, mut pods) = (history(&leases, random_lease), history(&pods, random_pod));
        let (mut cache, mut mirror) = (Cache::new(), Mirror::default());
        cache.finish_lists();
        let feed = cache.feed.clone();
        let mut stream = feed.starting_with(cache.state.snapshot().unwrap()).boxed();
        let mut order = order.into_iter().chain([0, 8, 16, 24].into_iter().cycle());
        while nodes.events.len() + reports.events.len() + leases.events.len() + pods.events.len() > 0 {
            match order.next().unwrap() {
                0..8 => nodes.play_one(WatchEvent::Node, &mut cache),
                8..16 => reports.play_one(WatchEvent::Report, &mut cache),
                16..24 => leases.play_one(WatchEvent::Lease, &mut cache),
                24..36 => pods.play_one(WatchEvent::Pod, &mut cache),
                36..38 => follow(&mut mirror, &mut stream),
                38 => stream = mirror.cursor().map_or(stream, |cursor| feed.changes_after(cursor).boxed()),
                _ => stream = feed.starting_with(cache.state.snapshot().unwrap()).boxed(),
            }
        }
        follow(&mut mirror, &mut pin!(stream));

        let mut afresh = Cache::new();
        pods.list(WatchEvent::Pod, &mut afresh);
        reports.list(WatchEvent::Report, &mut afresh);
        nodes.list(WatchEvent::Node, &mut afresh);
        leases.list(WatchEvent::Lease, &mut afresh);
        afresh.finish_lists();
        let want = contents(afresh.cluster());
        prop_assert_eq!(&contents(cache.cluster()), &want);
        prop_assert_eq!(contents(mirror.cluster()), want, "the mirror");
        let [work, want] = [cache, afresh]
            .map(|mut cache| cache.lead().take().into_iter().map(|a| a.unit).collect::<Vec<_>>());
        prop_assert_eq!(work, want, "the work");
        Ok(())
    });
    result.unwrap();
}

#[test]
fn nothing_is_remembered_of_groups_that_have_come_and_gone() {
    let (mut cache, mut scheduler) = Cache::leader();
    for round in 0..300 {
        let pods = ["p", "q"].map(|name| Pod {
            group: Some(format!("g{round}").into()),
            ..member(&format!("{name}{round}"), 1, 2)
        });
        for pod in pods.iter() {
            cache.set(pod.clone());
        }
        let [p, q] = [0, 1].map(|index| pods[index].uid.as_str());
        if round % 3 == 0 {
            cache.decide_next(&mut scheduler, wait("full"));
        } else {
            cache.decide_next(&mut scheduler, place(&[(p, "a"), (q, "a")]));
            cache.confirm(pods[0].clone());
            cache.answer(q, (round % 3 == 1).then_some("no"));
        }
        assert!(!cache.remembered().is_empty());
        cache.delete(p);
        cache.delete(q);
        cache.pass(1);
        for write in std::mem::take(&mut cache.conditions) {
            cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Outdated });
        }
        for _ in std::mem::take(&mut cache.scheduled_events).iter() {
            cache.written(WriteResult::ScheduledEvent);
        }
    }
    assert_eq!(cache.remembered(), [""; 0]);
    assert_eq!((cache.store().unit_keys().count(), cache.cluster().occupants().count()), (0, 0));
}

#[test]
fn pages_of_nodes_cover_each_once() {
    let mut cache = Cache::new();
    assert!(cache.nodes_after("").unwrap_err().message().contains(" leases, namespaces, nodes, "));
    for n in 0..1100 {
        cache.set_node(&n.to_string(), &"r".repeat(if n < 10 { 400_000 } else { 1 }), 1);
    }
    cache.finish_lists();
    let (mut names, mut token) = (Vec::new(), String::new());
    while names.is_empty() || !token.is_empty() {
        let page: ListNodesResponse = cache.nodes_after(&token).unwrap();
        assert!(page.nodes.len() <= 500 && prost::Message::encoded_len(&page) < 2 << 20);
        names.extend(page.nodes.into_iter().map(|node| node.name));
        token = page.next_page_token;
    }
    assert!(names.len() == 1100 && names.is_sorted_by(|a, b| a < b));
}
