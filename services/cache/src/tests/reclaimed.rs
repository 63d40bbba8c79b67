//! Reclaimed capacity fails closed.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use ullage_k8s::{Event, Lease, Pod, cnr};
use ullage_model::{SchedulingSpec, resources::RECLAIMED_MILLICPU};

use super::harness::*;
use crate::input::WatchEvent;

fn report(cache: &mut Cache, lease: Option<&str>) {
    let status = json!({"resources": {"allocatable": {RECLAIMED_MILLICPU: "2k", "x/device": 1}}});
    let status = serde_json::from_value(status).unwrap();
    let cnr = cnr::Observed { node: "a".into(), lease: lease.map(Into::into), status, ..Default::default() };
    cache.event(WatchEvent::Report(Event::Added(cnr)));
}

fn renew(cache: &mut Cache, renewed: Timestamp) {
    let lease = Lease { name: "l".into(), renewed: Some(renewed), duration: Duration::from_secs(40) };
    cache.event(WatchEvent::Lease(Event::Added(lease)));
}

fn reclaimed_cpu(cache: &Cache) -> i64 {
    assert_eq!(cache.free("a", "x/device"), 1, "only reclaimed resources depend on the Lease");
    cache.free("a", RECLAIMED_MILLICPU)
}

#[test]
fn a_report_counts_only_while_its_lease_is_renewed_by_our_clock() {
    let mut cache = Cache::standby();
    report(&mut cache, Some("ns/l"));
    assert_eq!(reclaimed_cpu(&cache), 0);
    renew(&mut cache, Timestamp::UNIX_EPOCH);
    cache.pass(39);
    renew(&mut cache, Timestamp::UNIX_EPOCH);
    assert_eq!(reclaimed_cpu(&cache), 2000);
    cache.pass(1);
    assert_eq!(reclaimed_cpu(&cache), 0);
    renew(&mut cache, Timestamp::MAX);
    assert_eq!(reclaimed_cpu(&cache), 2000);
    cache.event(WatchEvent::Lease(Event::Deleted("l".into())));
    assert_eq!(reclaimed_cpu(&cache), 0);
}

#[test]
fn a_lease_that_had_expired_before_start_up_is_not_fresh() {
    for (renewed, want) in [(Timestamp::UNIX_EPOCH, 0), (Timestamp::now(), 2000)] {
        let mut cache = Cache::new();
        cache.set_node("a", "r1", 4);
        renew(&mut cache, renewed);
        report(&mut cache, Some("ns/l"));
        assert_eq!(reclaimed_cpu(&cache), want);
    }
}

#[test]
fn a_report_without_a_lease_is_taken_as_it_is_and_a_foreign_lease_is_not_ours() {
    let mut cache = Cache::standby();
    renew(&mut cache, Timestamp::now());
    for (lease, want) in [(None, 2000), (Some("ns2/l"), 0), (Some("l"), 0)] {
        report(&mut cache, lease);
        assert_eq!(reclaimed_cpu(&cache), want, "{lease:?}");
    }
}

#[test]
fn the_pods_accounting_outlives_the_report_and_the_node() {
    let mut cache = Cache::standby();
    let reclaimed = |name: &str, millicpu| {
        let template =
            SchedulingSpec { requests: [(RECLAIMED_MILLICPU, millicpu)].into(), ..SchedulingSpec::default() }
                .into();
        Pod { template, ..bound(pod(name, 0), "a") }
    };
    let pool = |cache: &mut Cache| {
        let state = cache.node("a").unwrap().state.unwrap();
        [state.allocatable, state.requested]
            .map(|list| list.iter().find(|r| r.name == RECLAIMED_MILLICPU).map_or(0, |r| r.amount))
    };
    cache.set(reclaimed("p1", 2000));
    cache.set(reclaimed("p1", 3000));
    cache.set(reclaimed("p2", 2000));
    assert_eq!(pool(&mut cache), [0, 5000]);
    report(&mut cache, None);
    assert_eq!(pool(&mut cache), [2000, 5000], "allocatable may fall below requested");
    cache.delete("p1");
    cache.event(WatchEvent::Report(Event::Deleted("a".into())));
    cache.event(WatchEvent::Node(Event::Deleted("a".into())));
    assert_eq!(pool(&mut cache), [0, 2000]);
    cache.delete("p2");
    assert_eq!(cache.node("a").unwrap_err().code(), tonic::Code::NotFound);
}
