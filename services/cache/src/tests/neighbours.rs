//! Other schedulers' nominations, and kubelets' rejections.

use ullage_k8s::{Owner, Phase, Pod, RejectionCause};
use ullage_proto::cache::{Preemption, RefusalReason::*};

use super::harness::*;

fn nominated(priority: i32) -> Pod {
    Pod { scheduler_name: "other".into(), priority, nominated: Some("a".into()), ..pod("theirs", 4) }
}

fn replica(owner: &str, name: &str) -> Pod {
    Pod { owner: Some(Owner::new("ReplicaSet", owner, owner)), ..pod(name, 1) }
}

fn reject(cache: &mut Cache, pod: Pod, node: &str, rejection_cause: RejectionCause) {
    cache.set(bound(pod.clone(), node));
    cache.set(Pod { phase: Phase::Failed, rejected: true, rejection_cause, ..bound(pod, node) });
}

fn backed_off(cache: &Cache) -> Vec<&str> {
    cache.cluster().nodes().filter(|(_, node)| node.backed_off).map(|(_, node)| node.name.as_str()).collect()
}

#[test]
fn a_foreign_nomination_keeps_out_pods_that_are_not_of_a_higher_priority() {
    for (priority, want) in [(9, Some(Conflict)), (10, Some(Conflict)), (11, None)] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(nominated(10));
        cache.set(Pod { priority, ..pod("ours", 1) });
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("ours", "a")])), want);
    }
}

#[test]
fn a_foreign_nomination_follows_its_pod_and_outlasts_a_term() {
    for (next, want) in [
        (Some(Pod { nominated: Some("b".into()), ..nominated(10) }), [0, 4, 0]),
        (Some(Pod { nominated: None, ..nominated(10) }), [0; 3]),
        (Some(Pod { terminating: true, ..nominated(10) }), [0; 3]),
        (Some(bound(nominated(10), "c")), [0; 3]),
        (None, [0; 3]),
    ] {
        let (mut cache, _scheduler) = Cache::leader();
        cache.set(nominated(10));
        cache.lose_lease();
        assert_eq!(cache.reserved(), [4, 0, 0]);
        match next {
            Some(pod) => cache.set(pod),
            None => cache.delete("theirs"),
        }
        assert_eq!(cache.reserved(), want);
    }
}

#[test]
fn a_pod_that_every_kubelet_rejects_slows_only_its_owner() {
    let (mut cache, mut scheduler) = Cache::leader();
    reject(&mut cache, replica("bad", "first"), "a", RejectionCause::Pod);
    cache.set(replica("bad", "second"));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("second", "a")])), Some(Conflict));
    cache.delete("second");
    scheduler.take();
    for (round, seconds) in [1, 2, 4, 8].into_iter().enumerate() {
        let [bad, next, good] = ["bad", "next", "good"].map(|name| format!("{name}-{round}"));
        reject(&mut cache, replica("bad", &bad), ["b", "c"][round % 2], RejectionCause::Pod);
        cache.set(replica("bad", &next));
        cache.set(replica("good", &good));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[(&good, "b")])), None);
        cache.confirm(replica("good", &good));
        if seconds > 4 {
            let shown = cache.shown(&next);
            assert!(
                shown
                    .starts_with("RejectedByKubelets: kubelets have rejected several pods of ReplicaSet bad")
            );
        } else {
            cache.pass(seconds - 1);
            assert_eq!(scheduler.take().len(), 0);
            cache.pass(1);
            assert_eq!(scheduler.take_keys(), [format!("pod/{next}")]);
        }
        cache.delete(&next);
    }
    assert_eq!(backed_off(&cache), [""; 0]);
}

#[test]
fn an_owner_whose_pods_are_rejected_preempts_nobody_until_one_starts() {
    let (mut cache, mut scheduler) = Cache::leader();
    for (name, node) in [("first", "a"), ("second", "b")] {
        reject(&mut cache, replica("bad", name), node, RejectionCause::Pod);
    }
    cache.set(Pod { may_preempt: true, ..replica("bad", "third") });
    cache.pass(1);
    assert_eq!(scheduler.next().unit.unwrap().preemption(), Preemption::Unspecified);
    for phase in [Phase::Pending, Phase::Running] {
        cache.set(Pod { phase, ..bound(replica("bad", "admitted"), "c") });
    }
    assert_eq!(scheduler.next().unit.unwrap().preemption(), Preemption::Allowed);
}

#[test]
fn an_owner_returns_to_a_node_that_rejected_its_pod() {
    let (mut cache, mut scheduler) = Cache::leader();
    reject(&mut cache, replica("web", "first"), "a", RejectionCause::Pod);
    cache.set(replica("web", "second"));
    cache.decide_next(&mut scheduler, wait("full"));
    assert!(cache.shown("second").ends_with("have just rejected a pod of the same owner"));
    cache.pass(10);
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("second", "a")])), None);
}

#[test]
fn a_rejection_that_may_be_the_pods_fault_closes_one_node_until_another_rejects_that_owner_too() {
    let (mut cache, _scheduler) = Cache::leader();
    for (owner, name, node, want) in [
        ("large", "1", "a", &["a"][..]),
        ("large", "2", "b", &[]),
        ("large", "3", "c", &[]),
        // Two owners speak against the node.
        ("web", "4", "c", &["c"]),
        ("db", "5", "c", &["c"]),
        ("web", "6", "b", &["c"]),
    ] {
        reject(&mut cache, replica(owner, name), node, RejectionCause::NodeOrPod);
        assert_eq!(backed_off(&cache), want, "pod {name}");
    }
}
