//! The nodes by rack, and the labels that they can be grouped by.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use serde::Serialize;
use ullage_model::{CapacitySurvey, Cluster, Name, NodeId, TaintEffect, derived_labels};

const ZONE: &str = "topology.kubernetes.io/zone";
const MAX_LABELS: usize = 40;

#[derive(Serialize)]
pub(super) struct Rack<'a> {
    /// Empty for the nodes without the label.
    name: &'a str,
    /// For each of the state's resources.
    free: Vec<i64>,
    nodes: Vec<Node<'a>>,
}

#[derive(Serialize)]
struct Node<'a> {
    name: &'a str,
    /// The requested and the allocatable amount of each of the state's resources.
    amounts: Vec<[i64; 2]>,
    /// Why a pod may not get what looks free.
    #[serde(skip_serializing_if = "Option::is_none")]
    mark: Option<&'static str>,
}

/// The keys of the labels that some nodes share a value of, the likeliest to name racks first.
pub(super) fn labels(cluster: &Cluster) -> Vec<&str> {
    let mut by_key = HashMap::<&str, (usize, HashSet<&Name>)>::new();
    for (key, value) in cluster.nodes().flat_map(|(_, node)| node.labels.iter()) {
        let (count, values) = by_key.entry(key).or_default();
        *count += 1;
        values.insert(value);
    }
    let rank = |key: &str| match key.rsplit('/').next().unwrap_or(key).split(['-', '_', '.']) {
        words if words.clone().any(|word| word.eq_ignore_ascii_case("rack")) => 0,
        _ if key == ZONE => 1,
        _ => 2,
    };
    by_key.retain(|key, (count, values)| {
        !derived_labels::is_derived(key) && (rank(key) < 2 || values.len() < *count)
    });
    let mut keys = Vec::from_iter(by_key.keys().copied());
    keys.sort_by_key(|&key| (rank(key), Reverse(by_key[key].0), key));
    if keys.first().is_none_or(|first| rank(first) == 2) {
        keys.insert(0, ZONE);
    }
    keys.truncate(MAX_LABELS);
    keys
}

pub(super) fn by_label<'a>(
    label: &str,
    resources: &[Name],
    stale: &HashSet<String>,
    cluster: &'a Cluster,
) -> Vec<Rack<'a>> {
    let mut racks = BTreeMap::<&str, (CapacitySurvey, Vec<Node>)>::new();
    for (id, node) in cluster.nodes() {
        let (survey, nodes) = racks.entry(node.labels.get(label).map_or("", Name::as_str)).or_default();
        survey.add(id, cluster);
        let all = [cluster.requested(id), cluster.allocatable(id)];
        nodes.push(Node {
            name: &node.name,
            amounts: resources
                .iter()
                .map(|name| all.each_ref().map(|it| it.get(name).unwrap_or(0)))
                .collect(),
            mark: mark(id, stale, cluster),
        });
    }
    let rack = |(name, (survey, nodes)): (_, (CapacitySurvey, _))| {
        let totals = survey.finish();
        let free = |name: &Name| totals.iter().find(|it| it.0 == *name).map_or(0, |it| it.1.free);
        Rack { name, free: resources.iter().map(free).collect(), nodes }
    };
    racks.into_iter().map(rack).collect()
}

pub(super) fn mark(id: NodeId, stale: &HashSet<String>, cluster: &Cluster) -> Option<&'static str> {
    let node = cluster.node(id)?;
    let mut hard = node.taints.iter().filter(|taint| taint.effect != TaintEffect::PreferNoSchedule);
    let is_down =
        |key: &str| ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].contains(&key);
    let marks = [
        (hard.clone().any(|taint| is_down(&taint.key)), "not ready"),
        (node.unschedulable, "cordoned"),
        (node.backed_off, "backed off"),
        (cluster.reserved_on(id).next().is_some(), "reserved"),
        (stale.contains(node.name.as_str()), "stale report"),
        (hard.next().is_some(), "tainted"),
    ];
    marks.into_iter().find(|it| it.0).map(|it| it.1)
}

#[cfg(test)]
mod tests {
    use ullage_model::Change;

    use super::*;

    #[test]
    fn only_the_whole_word_rack_makes_a_label_the_default() {
        let with = |keys: &[&str]| {
            let mut cluster = Cluster::default();
            for name in ["a", "b"] {
                let labels = keys
                    .iter()
                    .map(|&key| (key.into(), "x".into()))
                    .chain([("host".into(), name.into())])
                    .collect();
                cluster.apply(Change::Node(
                    ullage_model::Node { name: name.into(), labels, ..Default::default() }.into(),
                ));
            }
            labels(&cluster).join(" ")
        };
        assert_eq!(with(&["x/release-track"]), format!("{ZONE} x/release-track"));
        assert_eq!(with(&["x/release-track", "x/Rack-id"]), "x/Rack-id x/release-track");
    }
}
