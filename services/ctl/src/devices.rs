//! Devices and their holders, as `nodes`, `explain` and `simulate` show them.

use std::{collections::BTreeSet, fmt};

use serde::Serialize;
use ullage_mirror::device_state;
use ullage_model::{
    Cluster, DeviceAllocator, Member, Occupant, Unit,
    devices::{AllocatedDevice, ClaimAllocation, DeviceRequest, Listed, thousandths_as_quantity},
};
use ullage_proto::cache as pb;

use crate::output::Table;

/// So many of the devices that a waiting unit could use are listed.
const MAX_WANTED: usize = 16;

/// A device of a ResourceSlice.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Device {
    /// `DRIVER/POOL/NAME`.
    name: String,
    classes: Vec<String>,
    /// Why no request is given the device, or only one that tolerates its taints.
    problem: Option<String>,
    holders: Vec<Holder>,
}

#[derive(Serialize)]
struct Holder {
    /// `NAMESPACE/NAME`. `None` if the pod is only nominated, or is placed by a simulation.
    claim: Option<String>,
    pods: Vec<String>,
    /// What it takes of each capacity, of how much. `None` if it has the whole device.
    share: Option<String>,
}

impl From<pb::DeviceState> for Device {
    fn from(state: pb::DeviceState) -> Self {
        let device = state.device.unwrap_or_default();
        let part = |taken: &pb::Resource| {
            let total = device.capacities.iter().find(|it| it.name == taken.name).map_or(0, |it| it.value);
            let [taken_text, total] = [taken.amount, total].map(thousandths_as_quantity);
            format!("{} {taken_text}/{total}", taken.name)
        };
        let holder = |it: pb::DeviceHolder| Holder {
            claim: Some(it.claim).filter(|claim| !claim.is_empty()),
            pods: it.pods,
            share: it
                .result
                .filter(|it| it.share)
                .map(|it| Vec::from_iter(it.consumed.iter().map(part)).join(", ")),
        };
        let taint = device.taints.first().map(|taint| format!("it has the taint {}", taint.key));
        Self {
            classes: state.classes,
            problem: Some(state.problem).filter(|it| !it.is_empty()).or(taint),
            holders: state.holders.into_iter().map(holder).collect(),
            name: device.id,
        }
    }
}

/// The first devices that the unit's requests select on the nodes that it may use.
pub(crate) fn wanted_by(unit: &Unit, cluster: &Cluster) -> Vec<Device> {
    let (devices, mut seen, mut wanted) = (cluster.devices(), BTreeSet::new(), Vec::new());
    let is_alike = |a: &Member, b: &Member| (a.spec(), &a.labels) == (b.spec(), &b.labels);
    for member in unit.members.chunk_by(is_alike).map(|alike| &alike[0]).take(MAX_WANTED) {
        let Some(allocator) = DeviceAllocator::of(member, cluster) else { continue };
        let selects = |request: &DeviceRequest, listed: &Listed| {
            devices.class(&request.class).is_some_and(|class| class.matches(listed.device()))
                && request.selectors.iter().all(|selector| selector.matches(listed.device()) == Ok(true))
        };
        let serves = |listed: &Listed| {
            let mut classes = allocator
                .needs()
                .extended
                .iter()
                .filter_map(|(it, _)| devices.class(devices.class_serving(it)?));
            classes.any(|class| class.matches(listed.device()))
        };
        let nodes =
            cluster.nodes().filter(|&(id, _)| cluster.check_static_filters(member.spec(), id).is_ok());
        let selected = nodes
            .flat_map(|(_, node)| devices.on(node))
            .filter(|it| allocator.requests().any(|request| selects(request, it)) || serves(it));
        let new = selected.filter(|it| seen.insert(&it.device().id)).take(MAX_WANTED - wanted.len());
        wanted.extend(new.map(|it| Device::from(device_state(it, cluster))));
    }
    wanted
}

/// The devices that a dry run has given the pod with this UID.
pub(crate) fn given_to(uid: &str, cluster: &Cluster) -> Vec<String> {
    let pod = cluster.occupant(uid).and_then(Occupant::pod_info);
    let claims = pod.into_iter().flat_map(|pod| ClaimAllocation::all_of(&pod.labels));
    claims.flat_map(|claim| claim.devices).map(|it| describe(&it)).collect()
}

/// The device's name, and what a share takes of it.
pub(crate) fn describe(result: &AllocatedDevice) -> String {
    let parts = result.consumed.iter().flat_map(|it| it.iter());
    match Vec::from_iter(parts.map(|(name, amount)| format!("{name} {}", thousandths_as_quantity(amount)))) {
        parts if parts.is_empty() => result.device.to_string(),
        parts => format!("{} ({})", result.device, parts.join(", ")),
    }
}

/// Writes a table with a row for each holder, or nothing if there are no devices.
pub(crate) fn write(f: &mut fmt::Formatter<'_>, devices: &[Device]) -> fmt::Result {
    let mut rows = Vec::new();
    for Device { name, classes, problem, holders } in devices {
        let row = |claim: &str, pods: String, share: &str| {
            [
                name.clone(),
                classes.join(", "),
                claim.into(),
                pods,
                share.into(),
                problem.clone().unwrap_or_default(),
            ]
        };
        rows.extend(holders.is_empty().then(|| row("-", "-".into(), "-")));
        for Holder { claim, pods, share } in holders {
            let pods = if pods.is_empty() { "-".into() } else { pods.join(", ") };
            rows.push(row(
                claim.as_deref().unwrap_or("(being placed)"),
                pods,
                share.as_deref().unwrap_or("all"),
            ));
        }
    }
    let problem = if devices.iter().any(|it| it.problem.is_some()) { "PROBLEM" } else { "" };
    match rows.is_empty() {
        true => Ok(()),
        false => {
            write!(f, "\n{}", Table::new(["DEVICE", "CLASSES", "CLAIM", "PODS", "SHARE", problem], rows))
        }
    }
}
