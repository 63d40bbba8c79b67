//! Reservations for late members and for starving gangs.

use ullage_model::*;

use crate::fixtures::*;

fn described(on_nodes: &[NodeResources]) -> Vec<String> {
    on_nodes.iter().map(|on_node| format!("{}: {}", on_node.node, on_node.resources)).collect()
}

/// A driver of one `gpu`, whose group needs `total` in one rack.
fn spark(total: i64) -> Unit {
    Unit { min_resources: [("gpu", total)].into(), ..gang(1, ("gpu", 1), &["rack"]) }
}

fn reserved_while_starving(unit: Unit, cluster: &Cluster) -> Vec<String> {
    described(&decide(in_tree(), &Unit { is_starving: true, ..unit }, vec![], cluster).unwrap_err().reserve)
}

fn reserve(cluster: &mut Cluster, unit: &str, purpose: Purpose, nodes: &[&str]) {
    let on_nodes = Vec::from_iter(
        nodes.iter().map(|&node| NodeResources { node: node.into(), resources: [("gpu", 8)].into() }),
    );
    let reservation = Reservation { unit: unit.into(), priority: 0, purpose };
    for occupant in reservation.occupants(&on_nodes) {
        cluster.apply(Change::Occupant(occupant));
    }
}

#[test]
fn a_group_starts_only_where_its_minimum_resources_fit_and_reserves_the_rest() {
    let place = decide(in_tree(), &spark(20), vec![], &racks()).unwrap();
    assert_eq!(described(&place.reserve), ["a1: gpu 3", "a2: gpu 8", "a3: gpu 8"]);
    assert_eq!(nodes_of(place), ["a1"]);
    assert_eq!(
        decide(in_tree(), &spark(25), vec![], &racks()).unwrap_err().message,
        "the nearest domain, rack=a, has too little gpu free for the group's minResources (gpu 25)"
    );
}

#[test]
fn the_rest_is_reserved_in_proportion_so_that_pods_can_use_it() {
    let sizes = [("cpus", 16, 1), ("even-1", 4, 4), ("even-2", 4, 4), ("memory", 1, 16)];
    let cluster = cluster(sizes.map(|(name, cpu, memory)| node(name, "", [("a", cpu), ("b", memory)])));
    let reserved = |amount| {
        let unit = Unit { min_resources: [("a", amount), ("b", amount)].into(), ..unit([asking([])]) };
        described(&decide(in_tree(), &unit, vec![], &cluster).unwrap().reserve)
    };
    assert_eq!(reserved(6), ["even-1: a 4, b 4", "even-2: a 2, b 2"]);
    assert_eq!(reserved(25).len(), 4);
}

#[test]
fn tainted_nodes_count_for_the_rest_only_if_they_have_a_device_that_it_names() {
    let taints = vec![Taint { key: "special".into(), value: "".into(), effect: TaintEffect::NoSchedule }];
    let tainted =
        |name, allocatable: Resources| Node { taints: taints.clone(), ..node(name, "", allocatable) };
    let cluster = cluster([
        node("plain", "", [("cpu", 2000)]),
        tainted("control", [("cpu", 64_000)].into()),
        tainted("gpus", [("cpu", 8000), ("x/gpu", 4)].into()),
    ]);
    let start = |min_resources| {
        decide(in_tree(), &Unit { min_resources, ..gang(1, ("cpu", 1000), &[]) }, vec![], &cluster)
    };
    assert!(start([("cpu", 5000)].into()).is_err());
    let place = start([("cpu", 5000), ("x/gpu", 4)].into()).unwrap();
    assert_eq!(described(&place.reserve), ["gpus: cpu 4, x/gpu 4"]);
}

#[test]
fn a_starving_gang_reserves_what_is_free_and_what_is_nearest_to_it() {
    let mut cluster = racks();
    for (node, gpus) in [("a1", 8), ("a2", 2), ("a3", 6), ("b1", 8), ("b2", 5)] {
        occupy(&mut cluster, node, [("gpu", gpus)], LifetimeClass::Batch);
    }
    assert_eq!(reserved_while_starving(gang(2, ("gpu", 8), &[]), &cluster), ["a2: gpu 8", "b2: gpu 8"]);
    assert_eq!(reserved_while_starving(gang(2, ("gpu", 8), &["rack"]), &cluster), ["a2: gpu 8", "a3: gpu 8"]);
    let small_pods = reserved_while_starving(gang(13, ("gpu", 1), &[]), &cluster);
    assert_eq!(small_pods, ["a1: gpu 1", "a2: gpu 7", "a3: gpu 2", "b2: gpu 3"]);
    assert_eq!(reserved_while_starving(spark(20), &cluster), ["a1: gpu 8", "a2: gpu 6", "a3: gpu 6"]);
}

#[test]
fn nothing_is_reserved_for_a_gang_that_could_never_fit_and_services_are_the_last_to_be_waited_for() {
    let mut cluster = racks();
    let classes = [
        LifetimeClass::Resident,
        LifetimeClass::Service,
        LifetimeClass::Batch,
        LifetimeClass::Batch,
        LifetimeClass::Batch,
    ];
    for ((node, gpus), class) in
        [("a1", 1), ("a2", 1), ("a3", 8), ("b1", 8), ("b2", 8)].into_iter().zip(classes)
    {
        occupy(&mut cluster, node, [("gpu", gpus)], class);
    }
    let reserved = |pods| {
        reserved_while_starving(gang(pods, ("gpu", 8), &[]), &cluster).join(" ").replace(": gpu 8", "")
    };
    assert_eq!([3, 4, 5].map(reserved), ["a3 b1 b2", "a2 a3 b1 b2", ""]);
    assert_eq!(reserved_while_starving(spark(24), &cluster), [""; 0]);
}

#[test]
fn a_reservation_goes_to_its_gang_and_to_a_higher_priority_as_a_last_resort() {
    let mut cluster = racks();
    reserve(&mut cluster, "group/ns/big", Purpose::Starving, &["a1", "a2", "a3", "b1"]);
    let one = gang(1, ("gpu", 8), &[]);
    let two = gang(2, ("gpu", 8), &["rack"]);
    let message = place(&two, &cluster).unwrap_err().message;
    assert!(message.ends_with("; capacity that would fit the pod is reserved for group/ns/big"), "{message}");
    assert_eq!(place(&Unit { priority: 1, ..one }, &cluster).unwrap(), ["b2"]);
    assert_eq!(place(&Unit { priority: 1, ..two.clone() }, &cluster).unwrap(), ["b1", "b2"]);
    assert_eq!(place(&Unit { key: "group/ns/big".into(), ..two }, &cluster).unwrap(), ["b1", "b2"]);
}

#[test]
fn members_past_the_minimum_use_a_reservation_only_if_more_of_them_then_fit() {
    let elastic = |priority| Unit { priority, needed: 1.into(), ..gang(4, ("gpu", 8), &["rack"]) };
    let mut cluster = racks();
    reserve(&mut cluster, "group/ns/big", Purpose::Starving, &["a1", "a2"]);
    assert_eq!(place(&elastic(0), &cluster).unwrap(), ["b1", "b2"]);
    assert_eq!(place(&elastic(1), &cluster).unwrap(), ["a1", "a2", "a3"]);
    occupy(&mut cluster, "a3", [("gpu", 8)], LifetimeClass::Batch);
    assert_eq!(place(&elastic(1), &cluster).unwrap(), ["b1", "b2"]);
}

#[test]
fn a_starving_gang_does_not_wait_for_its_own_members() {
    let mut cluster = racks();
    run(&mut cluster, "sibling", "b1", 8, PodInfo { gang: "group/ns/g".into(), ..PodInfo::default() });
    run(&mut cluster, "other", "b2", 8, PodInfo::default());
    let lacking = |pods| Unit { anchors: names(&["b1"]), ..gang(pods, ("gpu", 8), &["rack"]) };
    assert_eq!(reserved_while_starving(lacking(1), &cluster), ["b2: gpu 8"]);
    assert_eq!(reserved_while_starving(lacking(2), &cluster), [""; 0]);
}

#[test]
fn a_domain_whose_free_capacity_is_fragmented_is_the_last_resort_for_late_members() {
    let nodes = ["a1", "a2", "a3", "a4", "a5", "b1", "b2", "b3"];
    let mut cluster = cluster(nodes.map(|name| node(name, &format!("rack={}", &name[..1]), [("gpu", 8)])));
    for node in &nodes[..5] {
        occupy(&mut cluster, node, [("gpu", 4)], LifetimeClass::Batch);
    }
    assert_eq!(place(&spark(17), &cluster).unwrap(), ["b1"]);
    occupy(&mut cluster, "b1", [("gpu", 8)], LifetimeClass::Batch);
    assert_eq!(place(&spark(17), &cluster).unwrap(), ["a1"]);
}
