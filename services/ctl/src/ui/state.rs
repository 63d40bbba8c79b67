//! What the page is sent. Only the page reads it, so it may change in any release.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use serde::Serialize;
use ullage_model::resources::{CPU, MEMORY, PODS, RECLAIMED_MEMORY, RECLAIMED_MILLICPU, is_device};
use ullage_proto::cache::{GetStatusRequest, ListUnitsRequest, NodeState, Resource};

use crate::{
    output::noun,
    target::{Cache, cache_error},
    units::Unit,
};

const MAX_UNITS: u32 = 500;
const MAX_DEVICES: usize = 8;
const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct State {
    cache: String,
    schedulers: usize,
    rack_label: String,
    resources: Vec<String>,
    /// The nodes, by their value of `rack_label`.
    racks: BTreeMap<String, Vec<Node>>,
    units: Vec<WaitingUnit>,
    total_units: u32,
}

#[derive(Serialize)]
struct WaitingUnit {
    #[serde(flatten)]
    unit: Unit,
    /// The name of the unit's state, as text output gives it.
    state: &'static str,
}

#[derive(Serialize)]
struct Node {
    name: String,
    /// The requested and the allocatable amount of each of the state's resources.
    amounts: Vec<[i64; 2]>,
    trouble: Option<&'static str>,
}

pub(super) async fn read(cache: &mut Cache, rack_label: Option<&str>) -> Result<State> {
    let status = cache.client.get_status(GetStatusRequest {}).await.map_err(cache_error)?.into_inner();
    let queue = cache
        .client
        .list_units(ListUnitsRequest { limit: MAX_UNITS, ..ListUnitsRequest::default() })
        .await
        .map_err(cache_error)?
        .into_inner();
    let nodes = cache.nodes().await?;
    let labels = nodes.iter().flat_map(|it| &it.node).flat_map(|node| node.labels.keys());
    let racks = commonest(labels.filter(|key| key.to_ascii_lowercase().ends_with("rack")));
    let rack_label = rack_label.or(racks.first().copied()).unwrap_or(ZONE);
    let offered = nodes.iter().flat_map(|node| &node.allocatable).filter(|it| it.amount > 0);
    let devices =
        commonest(offered.map(|it| &it.name).filter(|name| is_device(name))).into_iter().take(MAX_DEVICES);
    let resources =
        Vec::from_iter([CPU, MEMORY, PODS, RECLAIMED_MILLICPU, RECLAIMED_MEMORY].into_iter().chain(devices));

    let mut racks = BTreeMap::<_, Vec<_>>::new();
    for node in &nodes {
        let rack = node.node.as_ref().and_then(|node| node.labels.get(rack_label));
        racks.entry(rack.cloned().unwrap_or_default()).or_default().push(Node::new(node, &resources));
    }
    Ok(State {
        cache: cache.location.clone(),
        schedulers: status.schedulers.len(),
        rack_label: rack_label.into(),
        resources: resources.into_iter().map(|name| noun(name).into()).collect(),
        racks,
        units: queue
            .units
            .into_iter()
            .map(Unit::from)
            .map(|unit| WaitingUnit { state: unit.state.name, unit })
            .collect(),
        total_units: queue.total,
    })
}

/// The distinct names, the most frequent first.
fn commonest<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    let mut counts = BTreeMap::<&str, usize>::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    let mut names = Vec::from_iter(counts.keys().copied());
    names.sort_by_key(|name| Reverse(counts[name]));
    names
}

impl Node {
    fn new(state: &NodeState, resources: &[&str]) -> Self {
        let amount = |all: &[Resource], name| all.iter().find(|it| it.name == name).map_or(0, |it| it.amount);
        Self {
            name: state.name.clone(),
            amounts: resources
                .iter()
                .map(|&it| [amount(&state.requested, it), amount(&state.allocatable, it)])
                .collect(),
            trouble: match &state.node {
                Some(node) if node.unschedulable => Some("cordoned"),
                Some(node) if node.backed_off => Some("backed off"),
                _ => state.report_stale.then_some("stale report"),
            },
        }
    }
}
