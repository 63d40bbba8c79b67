//! Deciding a unit leaves nothing behind in the cluster but the assumed pods of a placement.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use proptest::{collection::vec, option::weighted, prelude::*, sample::select};
use ullage_engine::Engine;
use ullage_model::*;

use crate::{fixtures::*, histories::*};

const NODE_NAMES: [&str; 5] = ["a1", "a2", "a3", "b1", "b2"];

/// No constraints, a host port, or anti-affinity to an app.
fn any_constraints() -> impl Strategy<Value = Arc<PodConstraints>> {
    let port = HostPort { ip: "".into(), protocol: "TCP".into(), port: 80 };
    let listening = Arc::new(PodConstraints { ports: vec![port], ..PodConstraints::default() });
    let avoiding = with_term("web", "host", AffinityKind::Apart);
    select(vec![Arc::default(), Arc::default(), Arc::default(), listening, avoiding])
}

/// Mostly bound pods, and some reservations and nominated pods. Each gets its UID later.
fn any_occupant() -> impl Strategy<Value = Occupant> {
    let pod = (any_app(), select(&["", "", "victim"][..]), prop::bool::weighted(0.1), any_constraints());
    let owner = weighted(0.2, (select(&["group/ns/g", "other"][..]), any::<bool>()));
    (select(&NODE_NAMES[..]), 2..5_i64, select(&[0, 5, 20][..]), pod, owner).prop_map(
        |(node, gpus, priority, (name, gang, is_terminating, constraints), owner)| {
            let pod = PodInfo { labels: app(name), priority, presence: constraints, ..PodInfo::default() };
            let mut occupant =
                Occupant { node: node.into(), requests: [("gpu", gpus)].into(), ..Occupant::default() };
            let Some((unit, is_nominated)) = owner else {
                occupant.pod = Some(PodInfo { gang: gang.into(), is_leaving: is_terminating, ..pod }.into());
                return occupant;
            };
            let reservation = Reservation { unit: unit.into(), priority: 5, purpose: Purpose::Preempting };
            if is_nominated {
                reservation.nominated_pod(Occupant { pod: Some(pod.into()), held: true, ..occupant })
            } else {
                Occupant { tenure: LifetimeClass::Reserved(reservation.into()), ..occupant }
            }
        },
    )
}

fn any_unit() -> impl Strategy<Value = Unit> {
    let members = vec((1..7_i64, any_constraints(), any_app()), 1..5);
    let flags = (select(&[0, 10, 10][..]), any::<bool>(), any::<bool>());
    (members, 1..5_usize, weighted(0.2, 4..20_i64), flags).prop_map(
        |(members, needed, min_gpus, (priority, is_in_one_rack, is_starving))| {
            let specs = members.iter().map(|(gpus, constraints, _)| SchedulingSpec {
                presence: constraints.clone(),
                ..asking([("gpu", *gpus)])
            });
            let mut unit = Unit {
                needed: needed.min(members.len()).into(),
                min_resources: min_gpus.map(|gpus| ("gpu", gpus)).into_iter().collect(),
                affinity: within(if is_in_one_rack { &["rack"] } else { &[] }),
                preemption: Preemption::Allowed,
                priority,
                is_starving,
                ..unit(specs)
            };
            for (member, (.., name)) in unit.members.iter_mut().zip(members) {
                member.labels = app(name);
            }
            unit
        },
    )
}

/// The cluster's objects and what it derives from them, in an order that does not depend on its history.
fn contents(cluster: &Cluster) -> Vec<String> {
    let mut lines = Vec::from_iter(cluster.snapshot().iter().map(|change| format!("{change:?}")));
    for (id, Node { name, .. }) in cluster.nodes() {
        let sums = (cluster.requested(id), cluster.reserved(id), cluster.requested_below(id, "gpu", 10));
        lines.push(format!("{name}: {sums:?}, {} free", cluster.column("gpu").free(id)));
    }
    lines.extend(cluster.priorities().map(|priority| format!("{priority:?}")));
    lines.extend(cluster.reservations().map(|reservation| format!("{reservation:?}")));
    lines.extend(cluster.gang_members("victim").map(|(member, _)| format!("member {}", member.uid)));
    lines.sort();
    lines
}

#[test]
fn a_decision_changes_nothing_but_the_assumed_pods_of_a_placement_without_victims() {
    let outcomes = RefCell::new(BTreeMap::<_, usize>::new());
    let limits = (1..4_usize, 0..3_u32, weighted(0.2, 0..400_u64), weighted(0.3, 0..2_u32));
    let inputs = (vec(any_occupant(), 0..30), any_unit(), limits);
    for_all(250, inputs, |(occupants, unit, (quorum, allowed, max_steps, share))| {
        let mut cluster = racks();
        for (index, occupant) in occupants.into_iter().enumerate() {
            cluster.apply(Change::Occupant(Occupant { uid: format!("p{index}").into(), ..occupant }));
        }
        cluster.apply(Change::Gang("victim".into(), Some(Gang { quorum: quorum.into(), priority: 0 })));
        let budget = Budget { selector: pods_of("db").labels.unwrap(), allowed };
        cluster.apply(Change::Budget("/db".into(), Some(budget)));
        let mut expected = copy(&cluster);

        let mut engine = Engine::new(ullage_engine::Strategy::Spread, in_tree());
        engine.set_max_steps(max_steps);
        engine.set_share(share.and_then(|index| Share::new(index, 2)));
        let outcome = match engine.place(&unit, vec![], &mut cluster) {
            Ok(place) if place.victims.is_empty() => {
                for Placement { uid, node } in place.placements {
                    let member = unit.members.iter().find(|member| member.uid == uid).unwrap();
                    expected.apply(Change::Occupant(unit.assumed_pod(member, node, Allocation::default())));
                }
                "placed"
            }
            Ok(place) => {
                assert_eq!(unit.check(&place, &mut cluster, &mut PodCountCache::default()).map(drop), Ok(()));
                "preempts"
            }
            Err(wait) if wait.reserve.is_empty() => "waits",
            Err(_) => "reserves",
        };
        assert_eq!(contents(&cluster), contents(&expected));
        *outcomes.borrow_mut().entry(outcome).or_default() += 1;
    });
    let outcomes = outcomes.into_inner();

    assert!(outcomes.len() == 4 && outcomes.values().all(|&count| count >= 10), "{outcomes:?}");
}
