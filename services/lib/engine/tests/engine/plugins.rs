//! The in-tree plugins. The inputs and the expected sets and orders are those of Gödel's own tests.

use serde_json::json;
use ullage_engine::*;
use ullage_model::{Dimension::*, SortResource::*, *};

use crate::fixtures::*;

const GPU: &str = "nvidia.com/gpu";

fn domains(unit: &Unit, cluster: &Cluster) -> Result<Vec<Domain>, Wait> {
    let domains = in_tree().domains(unit, vec![], cluster)?;
    Ok(domains.into_iter().filter(|domain| domain.load <= 1.0).collect())
}

/// Each domain that would be tried, as the names of its nodes.
fn sets(unit: &Unit, cluster: &Cluster) -> Vec<String> {
    let set = |domain: &Domain| {
        let nodes = cluster.nodes().filter(|&(id, _)| domain.contains(id));
        Vec::from_iter(nodes.map(|(_, node)| node.name.as_str())).join(" ")
    };
    domains(unit, cluster).unwrap_or_default().iter().map(set).collect()
}

/// Each domain that would be tried, as its last label value.
fn order(unit: &Unit, cluster: &Cluster) -> Vec<String> {
    domains(unit, cluster)
        .unwrap()
        .iter()
        .map(|domain| domain.name.rsplit('=').next().unwrap().into())
        .collect()
}

fn labelled(labels: &[&str]) -> Cluster {
    cluster(labels.iter().zip(1..).map(|(labels, index)| node(&format!("n{index}"), labels, [("cpu", 1)])))
}

fn one_pod(required: &[&str], preferred: &[&str], anchors: &[&str]) -> Unit {
    let affinity = Affinity { preferred_topology: names(preferred), ..within(required) };
    Unit { affinity, anchors: names(anchors), ..gang(1, ("cpu", 1), &[]) }
}

fn rule(resource: SortResource, dimension: Dimension, descending: bool) -> SortRule {
    SortRule { resource, dimension, descending }
}

#[test]
fn daemon_pods_keep_the_nodes_that_they_are_pinned_to() {
    for (pods, want) in [
        (&[(false, Some("n1"))][..], "n1 n2 n3"),
        (&[(true, Some("n1"))], "n1"),
        (&[(true, Some("n2")), (true, Some("n3"))], "n2 n3"),
        (&[(false, Some("n1")), (true, Some("n3"))], "n1 n2 n3"),
        (&[(true, None)], "n1 n2 n3"),
    ] {
        let pinned = |pin: Option<&str>| SchedulingSpec {
            node_affinity: pin.map(|node| selector("metadata.name", node)),
            ..SchedulingSpec::default()
        };
        let mut unit = unit(pods.iter().map(|pod| pinned(pod.1)));
        for (member, pod) in unit.members.iter_mut().zip(pods) {
            member.is_daemon = pod.0;
        }
        assert_eq!(sets(&unit, &labelled(&["", "", ""])), [want]);
    }
}

#[test]
fn pods_that_all_select_virtual_nodes_keep_those() {
    let cluster = labelled(&["type=virtual-kubelet", "kind=serverless"]);
    let selecting =
        |labels| SchedulingSpec { node_selector: node("", labels, []).labels, ..SchedulingSpec::default() };
    let plain = selecting("");
    let selective = selecting("type=virtual-kubelet");
    assert_eq!(sets(&unit([plain.clone()]), &cluster), ["n1 n2"]);
    assert_eq!(sets(&unit([selective.clone()]), &cluster), ["n1"]);
    assert_eq!(sets(&unit([plain, selective]), &cluster), ["n1 n2"]);

    let mut plugins = Plugins::default();
    let arguments = json!({"labelKey": "kind", "labelValue": "serverless"});
    Registry::in_tree().enable(&mut plugins, "VirtualKubelet", arguments).unwrap();
    let domains = plugins.domains(&unit([selecting("kind=serverless")]), vec![], &cluster).unwrap();
    assert_eq!(domains[0].nodes.as_deref(), Some(&[1][..]));
}

#[test]
fn a_gangs_node_selector_locates() {
    let cluster = labelled(&["spec=spec1", "spec=spec1", "spec=spec2", "spec=spec2", "spec=spec2"]);
    for (value, want) in [(None, "n1 n2 n3 n4 n5"), (Some("spec1"), "n1 n2"), (Some("spec2"), "n3 n4 n5")] {
        let mut unit = one_pod(&[], &[], &[]);
        unit.affinity.node_selector = value.map(|value| selector("spec", value));
        assert_eq!(sets(&unit, &cluster), [want]);
    }
}

#[test]
fn required_keys_make_the_domains_and_members_pin_them() {
    let cluster = labelled(&["k1=v1,k2=v1", "k1=v1,k2=v1", "k1=v1,k2=v2", "k1=v2,k2=v1", "k2=v1"]);
    for (unit, want) in [
        (one_pod(&["k1"], &[], &[]), &["n4", "n1 n2 n3"][..]),
        (one_pod(&["k1", "k2"], &[], &[]), &["n3", "n4", "n1 n2"]),
        (one_pod(&["k1", "k3"], &[], &[]), &[]),
        (one_pod(&["k3"], &[], &[]), &[]),
        (one_pod(&["k1"], &[], &["n1", "n2"]), &["n1 n2 n3"]),
        (one_pod(&[], &["k1"], &["n1", "n2"]), &["n1 n2 n3", "n1 n2 n3 n4 n5"]),
        (one_pod(&[], &["k1"], &["n1", "n2", "n4"]), &["n1 n2 n3 n4 n5"]),
    ] {
        assert_eq!(sets(&unit, &cluster), want, "{:?} {:?}", unit.affinity, unit.anchors);
    }
    for anchors in [&["n1", "n2", "n4"][..], &["n5"]] {
        assert_eq!(
            domains(&one_pod(&["k1"], &[], anchors), &cluster).unwrap_err().reason,
            WaitReason::Refused
        );
    }
}

fn three_domains() -> Cluster {
    let totals = [("d2", 2000, 2048, 8), ("d1", 1000, 1024, 0), ("d3", 3000, 2048, 12)];
    cluster(totals.map(|(name, cpu, memory, gpus)| {
        node(name, &format!("d={name}"), [("cpu", cpu), ("memory", memory), (GPU, gpus)])
    }))
}

fn sorted(request: (&str, i64), rules: &[SortRule]) -> Unit {
    Unit { affinity: Affinity { sort_rules: rules.into(), ..within(&["d"]) }, ..gang(1, request, &[]) }
}

#[test]
fn sort_rules_order_domains() {
    for dimension in [Capacity, Available] {
        for (rules, want) in [
            (&[rule(Gpu, dimension, true)][..], ["d3", "d2", "d1"]),
            (&[rule(Memory, dimension, false), rule(Gpu, dimension, false)], ["d1", "d2", "d3"]),
            (&[rule(Memory, dimension, true), rule(Gpu, dimension, false)], ["d2", "d3", "d1"]),
        ] {
            assert_eq!(order(&sorted(("cpu", 1), rules), &three_domains()), want);
        }
    }
    let mut busy = three_domains();
    occupy(&mut busy, "d3", [(GPU, 6)], LifetimeClass::Batch);
    assert_eq!(order(&sorted(("cpu", 1), &[rule(Gpu, Available, true)]), &busy), ["d2", "d3", "d1"]);
    assert_eq!(order(&sorted(("cpu", 1), &[rule(Gpu, Capacity, true)]), &busy), ["d3", "d2", "d1"]);
}

#[test]
fn a_domain_whose_free_sums_are_too_small_is_pruned() {
    let by_gpus = [rule(Gpu, Capacity, true)];
    for (requests, surviving) in [
        (&[("cpu", 1000), ("memory", 1024), (GPU, 0)][..], 3),
        (&[("cpu", 1500), ("memory", 1025), (GPU, 2)], 2),
        (&[("cpu", 2001), (GPU, 10)], 1),
        (&[("cpu", 5000), ("memory", 2049), (GPU, 13)], 0),
    ] {
        for &request in requests {
            assert_eq!(order(&sorted(request, &by_gpus), &three_domains()), ["d3", "d2", "d1"][..surviving]);
        }
    }
    let mut busy = three_domains();
    occupy(&mut busy, "d3", [(GPU, 11)], LifetimeClass::Batch);
    assert_eq!(order(&sorted((GPU, 2), &by_gpus), &busy), ["d2"]);
}

#[test]
fn the_whole_tree_is_offered_deepest_first_with_its_subdomains() {
    let tors =
        [("A1", 4), ("A1", 3), ("A1", 2), ("A2", 4), ("A2", 3), ("B1", 4), ("B1", 3), ("B2", 3), ("B2", 2)];
    let cluster = cluster(tors.into_iter().zip(1..).flat_map(|((mini, cpu), tor)| {
        let labels = format!("bigPod={},miniPod={mini},tor=t{tor}", &mini[..1]);
        ["a", "b"].map(|side| node(&format!("t{tor}{side}"), &labels, [("cpu", cpu)]))
    }));
    let affinity = Affinity {
        preferred_topology: names(&["miniPod", "tor"]),
        sort_rules: vec![rule(Cpu, Capacity, true)],
        ..within(&["bigPod"])
    };
    let unit = Unit { affinity, ..gang(1, ("cpu", 7), &[]) };
    let tor = |subdomain: &[NodeId]| cluster.node(subdomain[0]).unwrap().labels.get("tor").unwrap().as_str();
    let described =
        domains(&unit, &cluster).unwrap().into_iter().zip(order(&unit, &cluster)).map(|(domain, name)| {
            format!(
                "{name}({})",
                Vec::from_iter(domain.subdomains().iter().map(|subdomain| tor(subdomain))).join(",")
            )
        });
    assert_eq!(
        Vec::from_iter(described).join(" "),
        "t1() t4() t6() A1(t1,t2,t3) A2(t4,t5) B1(t6,t7) B2(t8,t9) A(t1,t2,t3,t4,t5) B(t6,t7,t8,t9)"
    );
}

#[test]
fn members_stop_the_descent_where_they_differ() {
    let cluster = labelled(&["mini=m1,tor=t1", "mini=m1,tor=t2", "mini=m2,tor=t3", "mini=m2,tor=t4"]);
    for (anchors, want) in
        [(["n1", "n2"], &["m1", ""][..]), (["n3", "n4"], &["m2", ""]), (["n1", "n3"], &[""])]
    {
        assert_eq!(order(&one_pod(&[], &["mini", "tor"], &anchors), &cluster), want);
    }
}

#[test]
fn children_that_do_not_cover_their_parent_leave_it_one_subdomain() {
    let chain = labelled(&["big=A", "big=A,mini=A1", "big=A,mini=A1,tor=t1"]);
    let unit = one_pod(&["big"], &["mini", "tor"], &["n3"]);
    assert_eq!(sets(&unit, &chain), ["n3", "n2 n3", "n1 n2 n3"]);
    assert!(domains(&unit, &chain).unwrap().iter().all(|domain| domain.subdomains().len() <= 1));
    assert_eq!(domains(&unit, &Cluster::default()).unwrap_err().reason, WaitReason::NoFit);
}

#[test]
fn a_gang_widens_only_as_far_as_it_must() {
    let nets = [("a", "x"), ("b", "x"), ("a", "y"), ("a", "x"), ("c", "x"), ("d", "x")];
    let cluster = cluster(nets.into_iter().zip(1..).map(|((main, micro), index)| {
        node(&format!("w{index}"), &format!("mainnet={main},micronet={micro}"), [("cpu", 6), ("memory", 1)])
    }));
    let counts = |pods, anchors| {
        let mut unit = Unit { anchors: names(anchors), ..gang(pods, ("cpu", 1), &["mainnet"]) };
        unit.affinity.preferred_topology = names(&["micronet"]);
        let nodes = place(&unit, &cluster).unwrap();
        ["w1", "w4", "w3"].map(|name| nodes.iter().filter(|node| *node == name).count())
    };
    assert_eq!(counts(10, &[]), [5, 5, 0]);
    assert_eq!(counts(15, &[]), [6, 6, 3]);
    assert_eq!(counts(8, &["w3"]), [1, 1, 6]);
}

#[test]
fn without_sort_rules_the_fullest_domain_of_a_level_wins_whatever_its_parent() {
    let sizes = [("z1", "r1", 8), ("z2", "r1", 4), ("z2", "r2", 16)];
    let cluster = cluster(sizes.map(|(zone, rack, cpu)| {
        node(&format!("{zone}-{rack}"), &format!("zone={zone},rack={rack}"), [("cpu", cpu)])
    }));
    let mut unit = gang(1, ("cpu", 4), &["zone"]);
    unit.affinity.preferred_topology = names(&["rack"]);
    assert_eq!(place(&unit, &cluster).unwrap(), ["z2-r1"]);
}
