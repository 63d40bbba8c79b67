//! What is free in each zone: what the report leaves, less the pods that it does not yet cover.

use super::{NumaBinding, take};
use crate::{Cluster, Details, Name, NodeId, Occupant, Resources, Zone, Zones};

pub(super) fn available(details: &Details, id: NodeId, cluster: &Cluster) -> Vec<Resources> {
    let allocated = |zone: &Zone| Resources::total(zone.allocations.iter().map(|(_, amounts)| amounts));
    let mut room: Vec<_> =
        details.zones.iter().map(|zone| zone.allocatable.minus(&allocated(zone))).collect();
    // A NodeResourceTopology does not say whose its allocations are. They are taken to be the oldest pods'.
    let allocations = details.zones.iter().flat_map(|zone| &zone.allocations);
    let mut unnamed =
        Resources::total(allocations.filter(|(name, _)| name.is_empty()).map(|(_, amounts)| amounts));

    let aligned = |occupant| Some((occupant, Occupant::alignment(occupant)?));
    let mut pods: Vec<_> = cluster.occupants_on(id).filter_map(aligned).collect();
    pods.sort_by_key(|(pod, _)| (pod.held, pod.pod.as_ref().map(|profile| profile.created), &pod.uid));
    for (pod, alignment) in pods {
        let is_named = |(consumer, _): &(Name, Resources)| consumer.rsplit('/').next() == Some(&pod.uid);
        let listed: Vec<_> =
            (0..room.len()).filter(|&at| details.zones[at].allocations.iter().any(is_named)).collect();
        // A stock kubelet reports only the CPUs that an exclusive pod asked for.
        for &zone in listed.iter().filter(|_| alignment.binding == NumaBinding::Exclusive) {
            room[zone] = room[zone].filter(|name, _| !alignment.binds(name));
        }
        if !listed.is_empty() {
            continue;
        }
        let total = alignment.total(details).max(&Resources::total(pod.zones.iter().map(|(_, taken)| taken)));
        let covered = total.filter(|name, amount| !pod.held && unnamed.get(name) >= Some(amount));
        unnamed = unnamed.minus(&covered);
        deduct(&total.minus(&covered), &pod.zones, details, &mut room);
    }
    room
}

/// From the predicted zones. A pod that another scheduler bound has none, and goes to the first with room.
fn deduct(uncovered: &Resources, predicted: &Zones, details: &Details, room: &mut [Resources]) {
    let mut left = uncovered.clone();
    for (id, taken) in predicted {
        if let Some(index) = details.zones.iter().position(|zone| zone.id == *id) {
            let here = taken.filter(|name, _| uncovered.get(name).is_some());
            (room[index], left) = (room[index].minus(&here), left.minus(&here));
        }
    }
    let first = (0..room.len()).find(|&index| left.minus(&room[index]).is_empty());
    take(&left, &first.map_or_else(|| (0..room.len()).collect(), |index| vec![index]), room);
}
