//! No device is given twice or leaked, whatever is lost, late or refused.

use fastrand::Rng;
use serde_json::json;
use ullage_proto::cache::{self as pb, RefusalReason, decision::Outcome};

use super::{
    api::{Api, list, text},
    objects::*,
    world::{Fate, World},
};
use crate::claims::Request;

fn is_status(request: &Request, claim: &str) -> bool {
    request.path.ends_with(&format!("resourceclaims/{claim}/status"))
}

/// The first requests that `is_hit` accepts meet these fates.
fn first(
    fates: &'static [Fate],
    is_hit: impl Fn(&Request) -> bool + 'static,
) -> Box<dyn FnMut(&Request) -> Fate> {
    let mut fates = fates.iter().copied();
    Box::new(
        move |request| if is_hit(request) { fates.next().unwrap_or(Fate::Answered) } else { Fate::Answered },
    )
}

#[test]
fn a_burst_takes_each_device_once_while_the_claims_watch_lags() {
    let mut world = World::new([gpus(4), gpus(4)]);
    world.add(jobs("a", 20, one()));
    world.show_events("ResourceClaim", usize::MAX);
    world.lagging.insert("ResourceClaim");
    world.settle();
    assert_eq!(world.running().len(), 8);
    // The watch shows the claims with their finalizers and no allocations.
    while world.show_events("ResourceClaim", 1) {
        world.settle();
    }
    assert_eq!((world.running().len(), world.allocated().len()), (8, 8));
}

#[test]
fn a_write_that_fails_after_the_allocation_has_landed_keeps_its_device() {
    for fates in [&[Fate::ReplyLost][..], &[Fate::RequestLost, Fate::Denied, Fate::ReplyLost]] {
        let mut world = World::new([gpus(1)]);
        world.fate = first(fates, |it| is_status(it, "a0"));
        world.submit(jobs("a", 2, one()));
        assert_eq!((world.running(), world.allocated().len()), (vec!["a0".into()], 1));
    }
}

#[test]
fn a_gang_gives_back_all_its_devices_if_one_write_is_denied() {
    let mut world = World::new([gpus(3)]);
    world.fate = Box::new(|it| if is_status(it, "g2") { Fate::Denied } else { Fate::Answered });
    world.add(gang("g", jobs("g", 3, one())));
    for _ in 0..4 {
        world.step(0);
    }
    assert_eq!((world.running().len(), world.allocated().len()), (0, 0));
    world.step(1);
    assert!(
        world.why("g0").starts_with("DeviceBindingFailed: the ResourceClaim ns/g2 cannot be written"),
        "{}",
        world.why("g0")
    );
    let before = world.api.requests.len();
    for _ in 0..60 {
        world.step(1);
    }
    assert!(world.api.requests.len() - before < 60, "it backs off");
    world.fate = Box::new(|_| Fate::Answered);
    world.step(60);
    world.settle();
    assert_eq!(world.running().len(), 3);
}

#[test]
fn a_denied_bind_frees_the_devices_and_deletes_the_claim_for_extended_resources() {
    let mut world = World::new([gpus(2)]);
    world.denies_binds = true;
    world.add([vec![serving_class(), plain("b", 1)], job("a", one())].concat());
    for _ in 0..4 {
        world.step(0);
    }
    assert!(world.api.requests.contains(&"bind b".into()));
    assert_eq!((world.allocated().len(), world.api.all("ResourceClaim").len()), (0, 1));
    assert!(world.api.get("Pod", "b").unwrap()["status"]["extendedResourceClaimStatus"].is_null());
}

#[test]
fn a_new_leader_uses_the_allocations_of_pending_pods_or_else_clears_them() {
    let mut world = World::new([gpus(2), gpus(2)]);
    world.add([vec![serving_class(), plain("c", 1)], jobs("a", 2, one())].concat());
    for kind in ["DeviceClass", "ResourceClaim", "Pod"] {
        world.show_events(kind, usize::MAX);
    }
    world.cache.pass(0);
    world.decide();
    for write in std::mem::take(&mut world.cache.claim_writes) {
        world.write(write);
    }
    let devices = Api::devices_of(world.api.get("ResourceClaim", "a0").unwrap());
    assert_eq!(world.allocated().len(), 3);
    let other =
        if world.status("a1")["allocation"]["devices"]["results"][0]["pool"] == "n0" { "n1" } else { "n0" };
    world.api.patch("Pod", "a1", &json!({"spec": {"nodeSelector": {"host": other}}}));
    world.fail_over();
    world.settle();
    assert_eq!((world.devices("a0"), world.running().len(), world.allocated().len()), (devices, 3, 3));
    assert!(world.devices("a1")[0].starts_with(other));
}

#[test]
fn another_schedulers_claims_count_and_a_race_with_it_is_noticed_before_the_bind() {
    let mut world = World::new([gpus(3)]);
    world.submit([foreign_claim("theirs", "n0", "g0")]);
    world.add(job("a", one()));
    for kind in ["ResourceClaim", "Pod"] {
        world.show_events(kind, usize::MAX);
    }
    world.cache.pass(0);
    world.decide();
    let write = world.cache.claim_writes.pop().unwrap();
    world.api.put(foreign_claim("racing", "n0", "g1"));
    let result = world.write(write).unwrap();
    world.show_events("ResourceClaim", 1);
    world.cache.written(result);
    assert_eq!((world.cache.binds.len(), world.cache.metrics().overallocations.get()), (0, 1));
    world.settle();
    assert_eq!(world.devices("a"), ["n0/g2"]);
}

#[test]
fn a_late_bind_of_a_pod_whose_claim_has_been_cleared_is_evicted() {
    let mut world = World::new([gpus(1)]);
    world.submit(jobs("a", 2, one()));
    world.api.patch(
        "Pod",
        "a1",
        &json!({"metadata": {"annotations": {"ullage.dev/term": "0"}}, "spec": {"nodeName": "n0"}}),
    );
    world.settle();
    assert_eq!(world.victims, ["a1"]);
}

#[test]
fn the_cache_refuses_devices_that_are_taken_or_not_asked_for_and_chooses_if_none_are_proposed() {
    let mut world = World::new([gpus(4), gpus(1)]);
    world.submit([foreign_claim("theirs", "n0", "g1")]);
    world.add(job("a", selecting("device.attributes['gpu.x'].index > 0")));
    for kind in ["ResourceClaim", "Pod"] {
        world.show_events(kind, usize::MAX);
    }
    let conflict = Some(RefusalReason::Conflict);
    let cases: [(&[&str], _); 6] = [
        (&["n0/g1"], conflict),
        (&["n0/g0"], conflict),
        (&["n1/g0"], conflict),
        (&["n0/g9"], conflict),
        (&["n0/g2", "n0/g3"], conflict),
        (&[], None),
    ];
    for (devices, verdict) in cases {
        world.cache.pass(0);
        let device =
            |id: &&str| pb::ProposedDevice { request: "gpu".into(), device: format!("{DRIVER}/{id}") };
        let proposed = pb::ProposedDevices { devices: devices.iter().map(device).collect() };
        let claims = Vec::from_iter((!devices.is_empty()).then_some(proposed));
        let placements = vec![pb::Placement { uid: "a".into(), node: "n0".into(), claims }];
        let place = Outcome::Place(pb::Place { placements, ..pb::Place::default() });
        assert_eq!(world.cache.decide_next(&mut world.scheduler, place), verdict, "{devices:?}");
    }
    world.settle();
    assert_eq!(world.devices("a"), ["n0/g2"]);
}

#[test]
fn a_pod_waits_for_binding_conditions_and_a_failure_or_the_timeout_clears_its_claim() {
    let conditions = json!({"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]});
    let mut world = World::new([vec![with(gpus(1).remove(0), conditions), gpus(2).remove(1)]]);
    world.submit(jobs("a", 2, one()));
    assert_eq!(world.devices("a0"), ["n0/g1"], "a device with conditions is tried last");
    assert!(world.why("a1").starts_with("BindingDevices: "));
    let report = |world: &mut World, condition: &str| {
        let device = json!({"driver": DRIVER, "pool": "n0", "device": "g0", "conditions": [{"type": condition, "status": "True"}]});
        world.api.patch("ResourceClaim", "a1", &json!({"status": {"devices": [device]}}));
    };
    for (seconds, why) in
        [(0, "has the failure condition Broken"), (40, "did not get the condition Attached within 40s")]
    {
        report(&mut world, if seconds == 0 { "Broken" } else { "Other" });
        for seconds in [seconds, 0, 0] {
            world.step(seconds);
        }
        assert_eq!(*world.status("a1"), json!({}));
        world.step(1);
        assert!(world.why("a1").contains(why), "{}", world.why("a1"));
        world.settle();
    }
    report(&mut world, "Attached");
    world.settle();
    assert_eq!(world.devices("a1"), ["n0/g0"]);
}

#[test]
fn the_role_may_write_an_allocation_on_kubernetes_1_36() {
    let rights = include_str!("../../../../../deploy/chart/files/rights.yaml");
    assert!(rights.contains("resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]"));
}

/// Something to submit, under a name that starts with `name`.
fn random_work(name: &str, rng: &mut Rng) -> Vec<serde_json::Value> {
    let asked = [
        one(),
        asking(json!({"count": 2})),
        memory("30"),
        memory("50"),
        selecting("device.attributes['gpu.x'].index == 1"),
    ];
    let devices = rng.choice(asked).unwrap();
    let objects = match rng.usize(..6) {
        0 => gang(name, jobs(name, rng.usize(2..4), devices)),
        1 => vec![claim(name, devices), pod(&format!("{name}0"), &[name]), pod(&format!("{name}1"), &[name])],
        2 => vec![plain(name, 1)],
        _ => job(name, devices),
    };
    at_priority(rng.i32(0..3), objects)
}

#[test]
fn through_lost_replies_lagging_watches_and_failovers_no_device_is_given_twice_or_leaked() {
    let seeds = std::env::var("ULLAGE_DEVICE_SEEDS").map_or(12, |it| it.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut rng, mut world) =
            (Rng::with_seed(seed), World::new([gpus(2), shareable(2, "100"), shareable(2, "100")]));
        world.add([serving_class()]);
        let mut answers = Vec::new();
        for turn in 0..120 {
            let mut fates = rng.fork();
            world.fate = Box::new(move |_| {
                [Fate::RequestLost, Fate::ReplyLost, Fate::Denied]
                    .get(fates.usize(..15))
                    .copied()
                    .unwrap_or(Fate::Answered)
            });
            match rng.usize(..40) {
                0..8 => world.add(random_work(&format!("w{turn}-"), &mut rng)),
                8..12 if let Some(pod) = rng.choice(world.api.all("Pod")) => {
                    world.api.delete("Pod", text(&pod["metadata"]["name"]))
                }
                12..20 => world.api.clear_claims(),
                20 => {
                    world.fate = first(&[Fate::Answered, Fate::TermEnded], |_| true);
                    world.cache.claim_writes.pop().and_then(|write| world.write(write));
                    answers.clear();
                    world.fail_over();
                }
                _ => {}
            }
            for kind in ["DeviceClass", "ResourceClaim", "Pod"] {
                world.show_events(kind, rng.usize(..6));
            }
            world.cache.pass(rng.u64(..2));
            world.decide();
            for write in Vec::from_iter(world.cache.claim_writes.extract_if(.., |_| rng.bool())) {
                answers.extend(world.write(write));
            }
            for answer in Vec::from_iter(answers.extract_if(.., |_| rng.bool())) {
                world.cache.written(answer);
            }
            world.write_to_pods();
            world.api.audit();
        }
        world.fate = Box::new(|_| Fate::Answered);
        answers.into_iter().for_each(|answer| world.cache.written(answer));
        for seconds in [0, 61, 61, 61] {
            world.step(seconds);
            world.settle();
        }
        assert_nothing_is_leaked(&world);
        // A leader that has lost no wake-up has placed all that a new one would.
        let (running, victims) = (world.running(), world.victims.len());
        let is_reserving = world.cache.cluster().reservations().next().is_some();
        world.fail_over();
        world.settle();
        assert!(
            is_reserving || (world.running(), world.victims.len()) == (running, victims),
            "{:?}",
            world.api.requests.last()
        );
    }
}

/// Every allocation is for bound pods, and the cache counts exactly those.
#[track_caller]
fn assert_nothing_is_leaked(world: &World) {
    let (running, mut allocated) = (world.running(), 0);
    for claim in world.api.all("ResourceClaim").iter().filter(|it| !it["status"]["allocation"].is_null()) {
        let users = list(&claim["status"]["reservedFor"]);
        assert!(
            !users.is_empty() && users.iter().all(|it| running.iter().any(|pod| it["name"] == **pod)),
            "{claim}"
        );
        allocated += 1;
    }
    let counted = world.cache.cluster().devices().snapshot().into_iter();
    assert_eq!(
        counted.filter(|it| matches!(it, ullage_model::devices::DeviceChange::Claim(..))).count(),
        allocated
    );
}

#[test]
fn a_finished_pods_claim_for_extended_resources_is_cleared_by_this_leader_or_the_next() {
    for fails_over in [false, true] {
        let mut world = World::new([gpus(1)]);
        world.submit([serving_class(), plain("a", 1)]);
        world.submit([plain("b", 1)]);
        world.api.patch("Pod", "a", &json!({"status": {"phase": "Succeeded"}}));
        if fails_over {
            world.fail_over();
        }
        world.settle();
        assert_eq!((world.devices("b"), world.allocated().len()), (vec!["n0/g0".into()], 1));
    }
}
