//! Places a trace's pods with the engine, as pods with ResourceClaims on nodes with ResourceSlices.

use std::sync::Arc;

use ullage_engine::{DefaultScores, Engine, Plugins};
use ullage_model::{
    Change, Cluster, Labels, Member, Name, NodeSelector, NodeSelectorTerm, Requirement, Resources,
    SchedulingSpec, Unit,
    devices::{
        Capacity, ClaimAllocation, ClaimSpec, Device, DeviceChange, DeviceClass, DeviceRequest, PodClaims,
        Slice, split_id,
    },
    resources::{CPU, MEMORY},
    with_fields,
};

use super::{Placement, Pod, WHOLE};
use crate::{Strategy, trace::Node};

/// A slice has no more devices than this.
pub(super) const MAX_GPUS: u64 = 128;
const CLASS: &str = "gpu";
const MODEL: &str = "model";

pub(super) fn place(nodes: &[Node], pods: &[Pod], strategy: Strategy) -> Vec<Placement> {
    let strategy = match strategy {
        Strategy::Spread => ullage_engine::Strategy::Spread,
        Strategy::Pack => ullage_engine::Strategy::Pack,
    };
    let mut engine =
        Engine::new(strategy, Plugins::default()).with_default_scores(DefaultScores::for_strategy(strategy));
    let mut cluster = Cluster::default();
    cluster.apply_to_devices(DeviceChange::Class(CLASS.into(), Some(DeviceClass::default().into())));
    for (index, node) in nodes.iter().enumerate() {
        add_node(index.to_string().into(), node, &mut cluster);
    }
    let place = |(index, pod): (usize, &Pod)| {
        let member = member(index.to_string().into(), pod, &mut cluster);
        let unit =
            Unit { key: member.uid.clone(), members: vec![member], needed: 1.into(), ..Unit::default() };
        engine.place(&unit, Vec::new(), &mut cluster).ok()?;
        let assumed = cluster.occupant(&unit.key)?;
        let results =
            ClaimAllocation::all_of(&assumed.pod_info()?.labels).into_iter().flat_map(|it| it.devices);
        Some((
            assumed.node.parse().ok()?,
            results.filter_map(|it| split_id(&it.device)[2].parse().ok()).collect(),
        ))
    };
    pods.iter().enumerate().map(place).collect()
}

fn add_node(name: Name, node: &Node, cluster: &mut Cluster) {
    let pool = Name::from(format!("{CLASS}/{name}"));
    let device = |index| {
        Arc::new(with_fields!(Device {
            id: format!("{pool}/{index}").into(),
            node: name.clone(),
            capacities: vec![with_fields!(Capacity { name: MEMORY.into(), value: WHOLE as i64 })],
            is_shareable: true,
        }))
    };
    let devices = (0..node.size.gpus.min(MAX_GPUS)).map(device).collect();
    let slice = with_fields!(Slice { pool, slice_count: 1, devices });
    cluster.apply_to_devices(DeviceChange::Slice(name.clone(), Some(slice.into())));
    cluster.apply(Change::Node(Arc::new(ullage_model::Node {
        name,
        labels: node.model.iter().map(|model| (MODEL.into(), model.into())).collect(),
        allocatable: amounts(node.size.cpu_milli, node.size.memory_mib),
        ..Default::default()
    })));
}

fn member(uid: Name, pod: &Pod, cluster: &mut Cluster) -> Member {
    let (mut requests, mut labels) = (amounts(pod.cpu, pod.memory), Labels::new());
    if pod.gpus > 0 {
        let capacity = Resources::from([(MEMORY, pod.each as i64)]);
        let count = pod.gpus.min(MAX_GPUS + 1) as u32;
        let request =
            with_fields!(DeviceRequest { name: CLASS.into(), class: CLASS.into(), count, capacity });
        let spec = with_fields!(ClaimSpec { requests: vec![request] });
        requests = requests.plus(&cluster.devices().least_requests(&spec));
        labels.extend([with_fields!(PodClaims { claims: vec![(spec.id(), None)] }).to_label()]);
        cluster.apply_to_devices(DeviceChange::Spec(spec.id(), Some(spec.into())));
    }
    let term = NodeSelectorTerm { labels: vec![Requirement::one_of(MODEL, pod.models)], fields: Vec::new() };
    let node_affinity = (!pod.models.is_empty()).then(|| NodeSelector { terms: vec![term] });
    let spec = SchedulingSpec { requests, node_affinity, ..SchedulingSpec::default() };
    Member { uid, template: spec.into(), labels: labels.into(), ..Member::default() }
}

fn amounts(cpu: u64, memory: u64) -> Resources {
    [(CPU, cpu), (MEMORY, memory)]
        .into_iter()
        .map(|(name, amount)| (name, amount.try_into().unwrap_or(i64::MAX)))
        .collect()
}
