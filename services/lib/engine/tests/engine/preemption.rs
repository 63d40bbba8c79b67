//! Who is evicted, in worked cases and against trying every set of victims.

use std::sync::Arc;

use fastrand::Rng;
use ullage_model::{derived_labels::*, *};

use crate::fixtures::*;

/// Node, GPUs, priority. A UID that has a '/' is that gang's member, and one that ends in "head" is its head.
type Running<'a> = (&'a str, &'a str, i64, i32);

fn with(nodes: &[&str], pods: &[Running], gangs: &[(&str, usize)]) -> Cluster {
    let labels = |name: &str| format!("rack={},host={name}", &name[..1]);
    let mut cluster = cluster(nodes.iter().map(|name| node(name, &labels(name), [("gpu", 8)])));
    for &(uid, node, gpus, priority) in pods {
        let gang = uid.split_once('/').map_or("", |it| it.0).into();
        let is_head = uid.ends_with("head");
        let labels = app(&uid[..1]);
        let is_terminating = uid.ends_with("terminating");
        run(
            &mut cluster,
            uid,
            node,
            gpus,
            PodInfo { priority, gang, is_head, labels, is_leaving: is_terminating, ..PodInfo::default() },
        );
    }
    for &(key, minimum) in gangs {
        cluster.apply(Change::Gang(key.into(), Some(Gang { quorum: minimum.into(), priority: 0 })));
    }
    cluster
}

fn urgent(unit: Unit) -> Unit {
    Unit { priority: 10, preemption: Preemption::Allowed, ..unit }
}

fn pods(count: usize, gpus: i64) -> Unit {
    urgent(gang(count, ("gpu", gpus), &[]))
}

fn protect(cluster: &mut Cluster, app: &str, allowed: u32) {
    let selector = LabelSelector(vec![Requirement::one_of("app", [app])]);
    cluster.apply(Change::Budget(format!("/{app}{allowed}").into(), Some(Budget { selector, allowed })));
}

/// In order of name, or "waits".
fn victims(unit: &Unit, cluster: &Cluster) -> String {
    let Ok(Place { mut victims, .. }) = decide(in_tree(), unit, vec![], cluster) else {
        return "waits".into();
    };
    victims.sort();
    victims.join(" ")
}

#[test]
fn plans_rank_by_their_highest_priority_and_then_by_count() {
    let cluster = with(
        &["a1", "a2"],
        &[("x", "a1", 8, 5), ("p", "a2", 4, 1), ("q", "a2", 2, 1), ("r", "a2", 2, 0)],
        &[],
    );
    assert_eq!([2, 4, 6, 8].map(|gpus| victims(&pods(1, gpus), &cluster)), ["r", "p", "p r", "p q r"]);
    assert_eq!(victims(&pods(3, 4), &cluster), "p x");
    assert_eq!(victims(&pods(3, 8), &cluster), "waits", "nobody goes for a plan that does not fit");
    assert_eq!(victims(&Unit { priority: 1, ..pods(1, 4) }, &cluster), "waits");
    assert_eq!(victims(&Unit { preemption: Preemption::Never, ..pods(1, 2) }, &cluster), "waits");
}

#[test]
fn free_capacity_in_any_domain_comes_first_and_then_pods_that_are_terminating() {
    let running = [("p", "a1", 8, 0), ("q-terminating", "b1", 4, 5), ("r-terminating", "b1", 4, 5)];
    let mut pair = pods(2, 8);
    pair.affinity.preferred_topology = names(&["rack"]);
    assert_eq!(victims(&pair, &with(&["a1", "a2", "b1", "c1"], &running, &[])), "");
    let cluster = with(&["a1", "b1"], &running, &[]);
    assert_eq!(victims(&pods(1, 8), &cluster), "q-terminating r-terminating");
    assert_eq!(victims(&Unit { preemption: Preemption::OfStaying, ..pods(1, 8) }, &cluster), "p");
}

#[test]
fn a_budget_is_never_broken() {
    let mut cluster = with(&["a1", "a2"], &[("p1", "a1", 4, 0), ("p2", "a1", 4, 0), ("x", "a2", 8, 5)], &[]);
    protect(&mut cluster, "p", 1);
    assert_eq!(
        [(1, 4), (1, 8), (4, 4)].map(|(count, gpus)| victims(&pods(count, gpus), &cluster)),
        ["p1", "x", "waits"]
    );
    protect(&mut cluster, "p", 9);
    assert_eq!(victims(&pods(1, 4), &cluster), "x", "the Eviction API refuses a pod with two budgets");
}

#[test]
fn a_gang_gives_up_its_surplus_and_then_goes_whole_with_its_head_last() {
    let running = [("g/head", "a1", 4, 0), ("g/1", "a1", 4, 0), ("g/2", "a2", 4, 0), ("g/3", "a2", 4, 0)];
    let gang_of = |minimum| with(&["a1", "a2"], &running, &[("g", minimum)]);
    assert_eq!(victims(&pods(1, 4), &gang_of(3)), "g/1");
    assert_eq!(victims(&pods(1, 8), &gang_of(2)), "g/2 g/3");
    for (unit, minimum) in [(pods(1, 8), 3), (pods(2, 4), 3), (pods(2, 8), 1)] {
        let victims = decide(in_tree(), &unit, vec![], &gang_of(minimum)).unwrap().victims;
        assert_eq!((victims.len(), victims[3].as_str()), (4, "g/head"));
    }
    assert_eq!(
        victims(&pods(1, 4), &with(&["a1", "a2"], &running, &[])),
        "waits",
        "its minimum is not known"
    );
    let mut guarded = gang_of(4);
    protect(&mut guarded, "g", 3);
    assert_eq!(victims(&pods(1, 4), &guarded), "waits");
}

#[test]
fn a_pod_that_only_stands_in_the_way_is_a_victim_too() {
    let cluster = with(&["a1"], &[("p", "a1", 1, 0), ("q", "a1", 1, 0), ("r", "a1", 6, 0)], &[]);
    let avoiding = |gpus| {
        urgent(unit([SchedulingSpec {
            presence: with_term("p", "host", AffinityKind::Apart),
            ..asking([("gpu", gpus)])
        }]))
    };
    assert_eq!([1, 7].map(|gpus| victims(&avoiding(gpus), &cluster)), ["p", "p r"]);
}

#[test]
fn a_gang_preempts_for_its_minimum_resources_and_for_members_past_its_quorum() {
    let cluster = with(&["a1", "a2", "a3"], &[("p", "a1", 8, 0), ("q", "a2", 8, 1), ("r", "a3", 4, 2)], &[]);
    assert_eq!(victims(&Unit { min_resources: [("gpu", 12)].into(), ..pods(1, 1) }, &cluster), "p");
    assert_eq!(victims(&Unit { min_resources: [("gpu", 13)].into(), ..pods(1, 1) }, &cluster), "p q");
    assert_eq!(victims(&Unit { needed: 1.into(), ..pods(2, 8) }, &cluster), "p q");
}

/// Whether the members fit once `victims` are gone.
fn is_enough(unit: &Unit, victims: &[Name], cluster: &Cluster) -> bool {
    let mut cleared = copy(cluster);
    for uid in victims {
        cleared.take(uid);
    }
    place(&Unit { preemption: Preemption::Never, ..unit.clone() }, &cleared).is_ok()
}

/// Compares the engine with every set of victims, on this many clusters and units that `vary` may change.
fn compare_with_every_set(
    seeds: u64,
    least_possible: usize,
    vary: impl Fn(&mut Cluster, &mut Unit, &mut Rng),
) {
    let (mut possible, mut found, mut lowest, mut cheapest) = (0, 0, 0, 0);
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let nodes = ["a1", "a2", "b1"];
        let mut running = Vec::new();
        let mut free = [8; 3];
        for index in 0..8 {
            let at = index % 3;
            let kind = ["g/", "g/", "p", "x", "x"][rng.usize(..5)];
            let gpus = if index > 4 { free[at] } else { rng.i64(1..4) };
            free[at] -= gpus;
            running.push((
                format!("{kind}{index}"),
                at,
                gpus,
                if kind == "g/" { 1 } else { [0, 1, 2, 99][rng.usize(..4)] },
            ));
        }
        let running: Vec<Running> =
            running.iter().map(|it| (it.0.as_str(), nodes[it.1], it.2, it.3)).collect();
        let mut cluster = with(&nodes, &running, &[("g", rng.usize(1..3))]);
        protect(&mut cluster, "p", rng.u32(..2));
        let mut unit =
            urgent(gang(rng.usize(1..4), ("gpu", rng.i64(2..7)), if rng.bool() { &["rack"] } else { &[] }));
        vary(&mut cluster, &mut unit, rng);

        let is_allowed = |victims: &[Name]| unit.check_victims(victims, std::iter::empty(), &cluster).is_ok();
        let cost = |victims: &[Name]| {
            let priority = |uid: &Name| unit.victim_priority(cluster.occupant(uid).unwrap(), &cluster);
            (victims.iter().map(priority).max(), victims.len())
        };
        let subset = |mask: usize| {
            Vec::from_iter((0..8).filter(|at| mask >> at & 1 == 1).map(|at| Name::from(running[at].0)))
        };
        // The cluster is full, so a set that frees too little in all need not be tried.
        let requested: i64 = unit.members.iter().filter_map(|member| member.spec().requests.get("gpu")).sum();
        let freed =
            |mask: usize| (0..8).filter(|at| mask >> at & 1 == 1).map(|at| running[at].2).sum::<i64>();
        let subsets = (0..256).filter(|&mask| freed(mask) >= requested).map(subset);
        let mut allowed: Vec<_> = subsets.filter(|victims| is_allowed(victims)).collect();
        allowed.sort_by_key(|victims| cost(victims));
        let best =
            allowed.iter().find(|victims| is_enough(&unit, victims, &cluster)).map(|victims| cost(victims));
        possible += usize::from(best.is_some());
        let Ok(Place { victims, placements, .. }) = decide(in_tree(), &unit, vec![], &cluster) else {
            continue;
        };
        for reprieved in &victims {
            let victims: Vec<_> = victims.iter().filter(|uid| *uid != reprieved).cloned().collect();
            let place = Place { victims, placements: placements.clone(), reserve: vec![] };
            let fits = unit.check(&place, &mut copy(&cluster), &mut PodCountCache::default()).is_ok();
            assert!(!(fits && is_allowed(&place.victims)), "seed {seed}: {reprieved} could be reprieved");
        }
        found += 1;
        lowest += usize::from(Some(cost(&victims).0) == best.map(|best| best.0));
        cheapest += usize::from(Some(cost(&victims)) == best);
    }
    println!(
        "of {seeds} units, {possible} have a plan: {found} found, {lowest} of the lowest priority, {cheapest} the cheapest"
    );
    assert!(
        possible > least_possible
            && found * 100 >= possible * 99
            && lowest * 100 >= found * 99
            && cheapest * 100 >= found * 90
    );
}

#[test]
fn on_small_clusters_a_plan_is_allowed_and_minimal_and_nearly_always_the_cheapest() {
    compare_with_every_set(400, 200, |_, _, _| {});
}

fn with_labels(labels: &Labels, more: &[(&str, &str)]) -> Arc<Labels> {
    let mut labels = labels.clone();
    labels.extend(more.iter().map(|&(key, value)| (key.into(), value.into())));
    labels.into()
}

/// Protects some pods, exempts some from their budgets, and gives members priorities of their own.
fn vary_victims(cluster: &mut Cluster, rng: &mut Rng) {
    let mut occupants = Vec::from_iter(cluster.occupants().cloned());
    occupants.sort_by(|a, b| a.uid.cmp(&b.uid));
    for mut occupant in occupants {
        let pod = Arc::make_mut(occupant.pod.as_mut().unwrap());
        let labels: &[_] = match rng.u8(..12) {
            0 => &[(PROTECTED_BELOW, "11"), (PROTECTED_BY, "key")],
            1 => &[(PROTECTED_BELOW, "5"), (PROTECTED_BY, "key")],
            2 => &[(MINIMUM_PROTECTED_BY, "key")],
            3..6 => &[(EXEMPT_FROM_BUDGETS, "true")],
            _ => &[],
        };
        pod.labels = with_labels(&pod.labels, labels);
        if !pod.gang.is_empty() {
            pod.priority = [0, 1, 1, 99][rng.usize(..4)];
        }
        cluster.apply(Change::Occupant(occupant));
    }
}

#[test]
fn so_it_is_with_protections_exemptions_and_members_of_several_priorities() {
    compare_with_every_set(400, 150, |cluster, _, rng| vary_victims(cluster, rng));
}

#[test]
fn so_it_is_for_a_head_that_displaces_its_gangs_surplus() {
    compare_with_every_set(100, 50, |cluster, unit, rng| {
        vary_victims(cluster, rng);
        *unit = Unit { key: "g".into(), priority: 1, ..pods(1, rng.i64(2..7)) };
        unit.members[0].labels = with_labels(&Labels::new(), &[(DISPLACES_SURPLUS, "true")]);
    });
}

#[test]
fn a_node_critical_daemon_breaks_a_budget_only_if_it_has_no_other_plan() {
    let running = [("p/1", "a1", 4, 0), ("x", "a1", 4, 5)];
    let mut cluster = with(&["a1"], &running, &[("p", 1)]);
    for allowed in [0, 9] {
        protect(&mut cluster, "p", allowed);
        let daemon = |gpus| {
            let mut unit = Unit { priority: 2_000_001_000, ..pods(1, gpus) };
            unit.members[0].is_daemon = true;
            victims(&unit, &cluster)
        };
        assert_eq!([4, 8].map(daemon), ["x", "p/1 x"]);
    }
}

#[test]
fn a_message_names_a_budget_only_if_priorities_alone_would_give_a_plan() {
    let mut cluster = with(&["a1", "a2"], &[("p1", "a1", 8, 0), ("p2", "a2", 4, 0), ("x", "a2", 4, 99)], &[]);
    protect(&mut cluster, "p", 1);
    let names_it = |unit: Unit| {
        let message = decide(in_tree(), &unit, vec![], &cluster).unwrap_err().message;
        message.ends_with("; preemption is prevented by the disruption budget /p1")
    };
    assert_eq!([pods(3, 4), pods(4, 4), pods(1, 9)].map(names_it), [true, false, false]);
}
