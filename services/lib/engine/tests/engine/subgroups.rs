//! Gangs with subgroups: on free capacity, by preemption, while starving, and as victims.

use ullage_engine::*;
use ullage_model::{derived_labels::key_of_tier, *};

use crate::fixtures::*;

/// `count` subgroups of `size` pods of `gpus` each, of which `min` are needed.
fn shards(count: usize, size: usize, min: usize, gpus: i64, required: &[&str]) -> Unit {
    let mut unit = Unit { needed: (min * size).max(1).into(), ..gang(count * size, ("gpu", gpus), &[]) };
    for (index, member) in unit.members.iter_mut().enumerate() {
        member.labels = in_subgroup(1, ("shard", min), index / size, size, required);
    }
    unit
}

fn placed(unit: &Unit, cluster: &Cluster) -> Vec<usize> {
    let placements =
        decide(in_tree(), unit, vec![], cluster).map(|place| place.placements).unwrap_or_default();
    let mut members = Vec::from_iter(placements.iter().map(|it| it.uid.parse().unwrap()));
    members.sort_unstable();
    members
}

/// Racks of these sizes, with 8 of `gpu` on each node.
fn racks_of(sizes: &[usize]) -> Cluster {
    let rack = |(rack, &size): (usize, &usize)| {
        (0..size).map(move |at| {
            node(&format!("r{rack}-{at}"), &format!("rack=r{rack},row={}", rack / 2), [("gpu", 8)])
        })
    };
    cluster(sizes.iter().enumerate().flat_map(rack))
}

/// Runs a pod of 8 GPUs on every node. Each has its node's name, and the labels `app=low`.
fn fill(cluster: &mut Cluster, priority: impl Fn(&str) -> i32) {
    for name in Vec::from_iter(cluster.nodes().map(|(_, node)| node.name.clone())) {
        run(
            cluster,
            &name,
            &name,
            8,
            PodInfo { priority: priority(&name), labels: app("low"), ..PodInfo::default() },
        );
    }
}

fn urgent(unit: Unit) -> Unit {
    Unit { priority: 10, preemption: Preemption::Allowed, ..unit }
}

fn victims(unit: &Unit, cluster: &Cluster) -> Vec<Name> {
    let mut victims = decide(in_tree(), unit, vec![], cluster).map(|place| place.victims).unwrap_or_default();
    victims.sort();
    victims
}

#[test]
fn subgroups_past_the_minimum_are_all_or_nothing_too() {
    for (nodes, want) in [(3, 0), (4, 4), (5, 4), (6, 6)] {
        assert_eq!(placed(&shards(3, 2, 2, 8, &[]), &racks_of(&[nodes])).len(), want);
    }
    let wait = place(&shards(3, 2, 2, 8, &[]), &racks_of(&[3])).unwrap_err();
    assert_eq!(
        wait.message,
        "the subgroup shard[1] does not fit beside 2 other pod(s) of the group: the cluster fits 1 of the 2 pods \
         needed; the next pod fits 0/3 nodes: 3 insufficient gpu"
    );
}

#[test]
fn a_subgroup_that_fits_nowhere_gives_way_to_the_others() {
    let mut unit = shards(3, 2, 2, 8, &[]);
    unit.members[1].template =
        SchedulingSpec { node_affinity: Some(selector("rack", "none")), ..asking([("gpu", 1)]) }.into();
    assert_eq!(placed(&unit, &racks()), [2, 3, 4, 5]);
}

#[test]
fn a_surplus_of_one_entry_makes_up_for_no_other() {
    let mut unit = shards(9, 1, 2, 4, &[]);
    for (index, member) in unit.members.iter_mut().enumerate() {
        member.labels = in_subgroup(2, if index < 8 { ("worker", 2) } else { ("head", 1) }, index, 1, &[]);
    }
    unit.needed = 3.into();
    unit.members[8].template = asking([("gpu", 8)]).into();
    assert_eq!(placed(&unit, &racks_of(&[3])), [0, 1, 2, 3, 8]);
    assert_eq!(placed(&unit, &racks_of(&[1])), [0; 0]);
}

#[test]
fn each_subgroup_takes_the_fullest_domain_that_fits_it_within_the_gangs_own() {
    let cluster = racks_of(&[3, 1, 2, 4]);
    let racks =
        |unit: &Unit| Vec::from_iter(place(unit, &cluster).unwrap().iter().map(|node| node[..2].to_owned()));
    assert_eq!(racks(&shards(2, 2, 2, 8, &["rack"])), ["r0", "r0", "r2", "r2"]);
    let in_one_row = Unit { affinity: within(&["row"]), ..shards(2, 2, 2, 8, &["rack"]) };
    assert_eq!(racks(&in_one_row), ["r2", "r2", "r3", "r3"]);
    assert_eq!(racks(&shards(9, 2, 1, 8, &["rack"])).len(), 8);

    let wait = place(&shards(1, 5, 1, 8, &["rack"]), &cluster).unwrap_err();
    let want = "the subgroup shard[0] does not fit: the nearest domain, rack=r3, fits 4 of the 5 pods needed";
    assert!(wait.message.starts_with(want) && wait.wake_on_topology, "{wait:?}");
}

#[test]
fn a_subgroups_further_pods_stay_with_it() {
    let with = |pods: usize, min, anchors: &[&str]| {
        let mut own = Subgroup::new("s", min);
        (own.required, own.anchors) = (names(&["rack"]), names(anchors));
        let mut unit = Unit { needed: 1.into(), ..gang(pods, ("gpu", 8), &[]) };
        for member in &mut unit.members {
            member.labels = Labels::from_iter(Subgroup::label(&[Subgroup::new("", 0), own.clone()])).into();
        }
        place(&unit, &racks())
    };
    assert_eq!(with(3, 1, &[]).unwrap(), ["a1", "a2", "a3"]);
    assert_eq!(with(4, 1, &[]).unwrap(), ["a1", "a2", "a3"]);
    assert_eq!(with(3, 0, &["b2", "deleted"]).unwrap(), ["b1", "b2"]);
    let message = with(1, 0, &["a1", "b1"]).unwrap_err().message;
    assert!(message.ends_with("the members already placed are not in one domain of rack"), "{message}");
}

#[test]
fn a_subgroup_of_subgroups_is_all_or_nothing_and_has_its_own_domain() {
    // One of two replicas is needed, each in one row and with two parts that each need a rack.
    let mut unit = Unit { needed: 4.into(), ..gang(8, ("gpu", 8), &[]) };
    for (index, member) in unit.members.iter_mut().enumerate() {
        let mut path = [("", 0, 1), ("replica", index / 4, 2), ("part", index / 2, 2)]
            .map(|(name, at, min)| Subgroup::new(format!("{name}{at}"), min));
        (path[1].required, path[2].required) = (names(&["row"]), names(&["rack"]));
        member.labels = Labels::from_iter(Subgroup::label(&path)).into();
    }
    assert_eq!(place(&unit, &racks_of(&[3, 1, 2, 3])).unwrap(), ["r2-0", "r2-1", "r3-0", "r3-1"]);
    assert_eq!(placed(&unit, &racks_of(&[4, 1, 2, 3])).len(), 8);
    assert_eq!(placed(&unit, &racks_of(&[3, 1, 1, 3])).len(), 0);
}

#[test]
fn messages_name_hyper_nodes_and_tiers() {
    let [leaf, spine, other] = [1, 2, 3].map(key_of_tier);
    let cluster = cluster(
        ["a1", "a2", "b1"]
            .map(|name| node(name, &format!("{leaf}=leaf-{},{spine}=s", &name[..1]), [("gpu", 8)])),
    );
    let message = |unit: Unit| place(&unit, &cluster).unwrap_err().message;
    assert!(
        message(gang(3, ("gpu", 8), &[&leaf])).starts_with("the nearest domain, HyperNode leaf-a, fits 2")
    );
    let nested = message(Unit { affinity: within(&[&spine]), ..shards(1, 3, 1, 8, &[&leaf]) });
    assert!(nested.contains("the nearest domain, HyperNode leaf-a, fits 2"), "{nested}");
    assert_eq!(message(gang(1, ("gpu", 8), &[&other])), "no node is in a HyperNode of tier 3 or lower");
    let split = message(Unit { anchors: names(&["a1", "b1"]), ..gang(1, ("gpu", 8), &[&leaf]) });
    assert!(split.ends_with("are not in one HyperNode of tier 1 or lower"), "{split}");
}

#[test]
fn subgroups_preempt_in_their_cheapest_domains_and_the_surplus_only_at_no_higher_priority() {
    let mut cluster = racks_of(&[2, 2, 1, 2, 2]);
    fill(&mut cluster, |node| if node == "r0-1" || node == "r3-0" { 5 } else { 1 });
    assert_eq!(victims(&urgent(shards(3, 2, 1, 8, &["rack"])), &cluster), ["r1-0", "r1-1", "r4-0", "r4-1"]);
    assert_eq!(victims(&urgent(shards(3, 2, 3, 8, &["rack"])), &cluster).len(), 6);
    assert_eq!(victims(&urgent(shards(5, 2, 5, 8, &["rack"])), &cluster).len(), 0);
    assert_eq!(victims(&urgent(shards(5, 2, 1, 8, &[])), &cluster).len(), 6);
}

#[test]
fn subgroups_share_their_victims_disruption_budgets() {
    let mut cluster = racks_of(&[2, 2, 2]);
    fill(&mut cluster, |_| 1);
    let budget = Budget { selector: pods_of("low").labels.unwrap(), allowed: 3 };
    cluster.apply(Change::Budget("/low".into(), Some(budget.clone())));
    assert_eq!(victims(&urgent(shards(3, 2, 1, 8, &["rack"])), &cluster).len(), 2);
    let both = urgent(shards(2, 2, 2, 8, &["rack"]));
    assert_eq!(victims(&both, &cluster).len(), 0);
    for node in ["r2-0", "r2-1"] {
        run(&mut cluster, node, node, 8, PodInfo { priority: 5, ..PodInfo::default() });
    }
    assert_eq!(victims(&both, &cluster), ["r0-0", "r0-1", "r2-0", "r2-1"]);
    Engine::new(Strategy::Spread, in_tree()).place(&both, vec![], &mut cluster).unwrap();
    assert_eq!(cluster.budget("/low"), Some(&budget));
}

#[test]
fn a_preemptor_takes_one_spare_pod_or_one_whole_subgroup_before_the_whole_gang() {
    for (min, on_nodes, want) in [
        (1, ["x", "y", "x", "y", "y"], &["a2"][..]),
        (1, ["x", "y", "x", "y", ""], &["a1", "a3"]),
        (2, ["x", "y", "x", "y", ""], &["a1", "a2", "a3", "b1"]),
    ] {
        let mut cluster = racks();
        cluster.apply(Change::Gang("g".into(), Some(Gang { quorum: (2 * min).into(), priority: 0 })));
        for (node, subgroup) in ["a1", "a2", "a3", "b1", "b2"].into_iter().zip(on_nodes) {
            let labels = in_subgroup(1, ("shard", min), usize::from(subgroup == "y"), 2, &[]);
            let member = PodInfo { labels, gang: "g".into(), ..PodInfo::default() };
            run(
                &mut cluster,
                node,
                node,
                8,
                if subgroup.is_empty() { PodInfo { priority: 10, ..PodInfo::default() } } else { member },
            );
        }
        assert_eq!(victims(&urgent(gang(1, ("gpu", 8), &[])), &cluster), want, "{on_nodes:?}");
    }
}

#[test]
fn a_starving_gang_reserves_one_domain_for_each_needed_subgroup() {
    let mut cluster = racks_of(&[1, 2, 2, 2]);
    for node in ["r1-0", "r1-1", "r2-0", "r3-0"] {
        occupy(&mut cluster, node, [("gpu", 8)], LifetimeClass::Batch);
    }
    let reserved = |unit: Unit| {
        let wait = place(&Unit { is_starving: true, ..unit }, &cluster).unwrap_err();
        Vec::from_iter(wait.reserve.into_iter().map(|it| it.node))
    };
    assert_eq!(reserved(shards(3, 2, 2, 8, &["rack"])), ["r2-0", "r2-1", "r3-0", "r3-1"]);
    assert_eq!(reserved(shards(1, 3, 1, 8, &["rack"])), [""; 0]);
}

#[test]
fn the_work_grows_with_the_subgroups_and_not_with_their_square() {
    let steps = |count: usize, required: &[&str], is_full: bool| {
        let mut cluster = racks_of(&vec![2; count - 1]);
        if is_full {
            fill(&mut cluster, |_| 1);
        }
        let mut engine = Engine::new(Strategy::Spread, in_tree());
        let place =
            engine.place(&urgent(shards(count, 2, count / 2, 8, required)), vec![], &mut cluster).unwrap();
        assert_eq!((place.placements.len(), engine.last_work().is_cut_off), (2 * (count - 1), false));
        engine.last_work().steps
    };
    for (required, is_full) in [(&[][..], false), (&["rack"], false), (&[], true), (&["rack"], true)] {
        let [few, many] = [20, 200].map(|count| steps(count, required, is_full));
        assert!(many < few * 20, "{required:?}, {is_full}: {few} and {many} steps");
    }
}
