//! Generators for property tests, and a seeded runner for them.

use std::{fmt::Debug, sync::Arc};

use proptest::{
    collection::vec,
    option::weighted,
    prelude::*,
    sample::select,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use ullage_model::*;

use crate::fixtures::*;

/// Node names are drawn from this many. Zones are then few large domains, hosts many small ones, and racks either.
pub(crate) const NODES: usize = 20;
const UIDS: usize = 24;

/// Runs `test` on the same `cases` inputs every time, and shrinks an input that fails.
pub(crate) fn for_all<T: Debug>(cases: u32, inputs: impl Strategy<Value = T>, test: impl Fn(T)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::XorShift));
    let outcome = runner.run(&inputs, |input| {
        test(input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

pub(crate) fn any_app() -> impl Strategy<Value = &'static str> {
    select(&["web", "db"][..])
}

fn any_key() -> impl Strategy<Value = &'static str> {
    select(&["zone", "rack", "host"][..])
}

/// The node `nINDEX`, which may lack any of its topology labels.
pub(crate) fn any_node(index: impl Strategy<Value = usize>) -> impl Strategy<Value = Change> {
    let labels = (weighted(0.9, 0..3_usize), weighted(0.9, 0..5_usize), prop::bool::weighted(0.95));
    (index, labels, 6..12_i64).prop_map(|(index, (zone, rack, has_host), cpu)| {
        let labels = [("zone", zone), ("rack", rack), ("host", has_host.then_some(index))];
        let labels =
            labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?.to_string().into())));
        let node = node(&format!("n{index}"), "", [("cpu", cpu), ("memory", 100)]);
        Change::Node(Node { labels: labels.collect(), ..node }.into())
    })
}

/// Up to two distinct affinity terms, most of them preferred. Each also selects in the namespaces of the app `team`.
fn any_constraints() -> impl Strategy<Value = Arc<PodConstraints>> {
    use AffinityKind::*;
    let kinds = &[Preferred(7), Preferred(2), Preferred(-3), Preferred(-9), Together, Apart][..];
    let term = (any_app(), any_key(), select(kinds)).prop_map(|(app, key, kind)| PodTerm {
        pods: PodSelector { namespace_selector: pods_of("team").labels, ..pods_of(app) },
        topology_key: key.into(),
        bond: kind,
    });
    vec(term, 0..=2).prop_map(|mut terms| {
        terms.dedup();
        Arc::new(PodConstraints { terms, ..PodConstraints::default() })
    })
}

/// A spec with affinity terms and spread constraints, and now and then a node selector.
pub(crate) fn any_spec() -> impl Strategy<Value = SchedulingSpec> {
    let spread = (any_app(), any_key(), 1..3_u32, prop::bool::weighted(0.2), any::<bool>()).prop_map(
        |(app, key, max_skew, is_required, honours_affinity)| Spread {
            max_skew,
            honours_affinity,
            ..spread(app, key, is_required)
        },
    );
    (any_constraints(), vec(spread, 0..=2), prop::bool::weighted(0.15), 1..3_i64).prop_map(
        |(constraints, spread, selects_zone, cpu)| SchedulingSpec {
            presence: constraints,
            spread,
            node_selector: node("", if selects_zone { "zone=1" } else { "" }, []).labels,
            ..asking([("cpu", cpu)])
        },
    )
}

fn any_bound_pod() -> impl Strategy<Value = Change> {
    let info = (
        any_app(),
        select(&["", "", "other"][..]),
        prop::bool::weighted(0.15),
        weighted(0.4, any_constraints()),
    );
    (0..UIDS, 0..NODES, info).prop_map(|(uid, node, (name, namespace, is_terminating, constraints))| {
        let pod = PodInfo {
            labels: app(name),
            namespace: namespace.into(),
            is_leaving: is_terminating,
            presence: constraints.unwrap_or_default(),
            ..PodInfo::default()
        };
        Change::Occupant(Occupant {
            uid: format!("p{uid}").into(),
            node: format!("n{node}").into(),
            requests: [("cpu", 1)].into(),
            pod: Some(pod.into()),
            ..Occupant::default()
        })
    })
}

/// A node, a pod or a namespace comes or goes. One that is there already is relabelled.
pub(crate) fn any_change() -> impl Strategy<Value = Change> {
    let namespace =
        |is_team: bool| Change::Namespace("other".into(), is_team.then(|| (*app("team")).clone()));
    prop_oneof![
        4 => (0..UIDS).prop_map(|uid| Change::OccupantRemoved(format!("p{uid}").into())),
        1 => (0..NODES).prop_map(|index| Change::NodeRemoved(format!("n{index}").into())),
        1 => any::<bool>().prop_map(namespace),
        3 => any_node(0..NODES),
        8 => any_bound_pod(),
    ]
}

/// The first nodes of a cluster.
pub(crate) fn any_nodes() -> impl Strategy<Value = Vec<Change>> {
    vec(any_node(0..NODES), 0..2 * NODES)
}
