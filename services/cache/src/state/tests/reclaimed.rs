//! Reclaimed capacity fails closed.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use ullage_k8s::{Event, Lease, cnr};
use ullage_model::resources::RECLAIMED_MILLICPU;

use super::harness::*;
use crate::actor::Input;

fn report(cache: &mut Cache, lease: Option<&str>) {
    let status = json!({"resources": {"allocatable": {RECLAIMED_MILLICPU: "2k", "x/device": 1}}});
    let status = serde_json::from_value(status).unwrap();
    let cnr = cnr::Observed { node: "a".into(), lease: lease.map(Into::into), status, ..Default::default() };
    cache.input(Input::Report(Event::Applied(cnr)));
}

fn renew(cache: &mut Cache, renewed: Timestamp) {
    let lease = Lease { name: "l".into(), renewed: Some(renewed), duration: Duration::from_secs(40) };
    cache.input(Input::Lease(Event::Applied(lease)));
}

fn offered(cache: &Cache) -> i64 {
    assert_eq!(cache.free("a", "x/device"), 1, "only reclaimed resources depend on the Lease");
    cache.free("a", RECLAIMED_MILLICPU)
}

#[test]
fn an_offer_counts_only_while_its_lease_is_renewed_by_our_clock() {
    let mut cache = Cache::standby();
    report(&mut cache, Some("ns/l"));
    assert_eq!(offered(&cache), 0);
    renew(&mut cache, Timestamp::UNIX_EPOCH);
    cache.pass(39);
    renew(&mut cache, Timestamp::UNIX_EPOCH);
    assert_eq!(offered(&cache), 2000);
    cache.pass(1);
    assert_eq!(offered(&cache), 0);
    renew(&mut cache, Timestamp::MAX);
    assert_eq!(offered(&cache), 2000);
    cache.input(Input::Lease(Event::Deleted("l".into())));
    assert_eq!(offered(&cache), 0);
}

#[test]
fn a_lease_that_was_long_dead_at_start_up_vouches_for_nothing() {
    for (renewed, want) in [(Timestamp::UNIX_EPOCH, 0), (Timestamp::now(), 2000)] {
        let mut cache = Cache::standby();
        cache.state.listed.leases = false;
        renew(&mut cache, renewed);
        report(&mut cache, Some("ns/l"));
        assert_eq!(offered(&cache), want);
    }
}

#[test]
fn an_offer_without_a_lease_is_taken_as_it_is_and_a_foreign_lease_is_not_ours() {
    let mut cache = Cache::standby();
    renew(&mut cache, Timestamp::now());
    for (lease, want) in [(None, 2000), (Some("ns2/l"), 0), (Some("l"), 0)] {
        report(&mut cache, lease);
        assert_eq!(offered(&cache), want, "{lease:?}");
    }
}
