//! What is free in each zone: what the report leaves, less the pods that it does not yet cover.

use crate::{
    Cluster, Name, NodeId, NumaBinding, Occupant, Resources, Zone, Zones,
    numa::{NodeTopology, take},
};

pub(super) fn available(topology: &NodeTopology, id: NodeId, cluster: &Cluster) -> Vec<Resources> {
    let removed = cluster.removed_for_dry_run(id);
    let sum = |zone: &Zone, counts: &dyn Fn(&Name) -> bool| {
        Resources::total(zone.allocations.iter().filter(|(name, _)| counts(name)).map(|(_, amounts)| amounts))
    };
    // A NodeResourceTopology does not say which pods its allocations are for, so assume the oldest.
    let mut unnamed: Vec<_> = topology.zones.iter().map(|zone| sum(zone, &Name::is_empty)).collect();
    let mut unclaimed = Resources::total(&unnamed);

    let present = cluster.occupants_on(id).map(|pod| (pod, true));
    let all = present.chain(removed.iter().map(|pod| (pod, false)));
    let mut pods: Vec<_> =
        all.filter_map(|(pod, stays)| Some((pod, pod.pod_info()?.numa_alignment()?, stays))).collect();
    pods.sort_by_key(|(pod, ..)| {
        (pod.is_assumed(), pod.pod_info().map(|pod_info| pod_info.created), &pod.uid)
    });
    let mut uncovered = Vec::new();
    let mut exclusive = Vec::new();
    for (pod, alignment, stays) in pods {
        let indices = |is_used: &dyn Fn(&Zone) -> bool| {
            Vec::from_iter((0..topology.zones.len()).filter(|&at| is_used(&topology.zones[at])))
        };
        let mut zones =
            indices(&|zone| zone.allocations.iter().any(|(consumer, _)| is_consumer(consumer, pod)));
        if zones.is_empty() {
            zones = indices(&|zone| pod.zones.iter().any(|(id, _)| *id == zone.id));
            let total = alignment.total(topology);
            let covered =
                total.filter(|name, amount| !pod.is_assumed() && unclaimed.get(name) >= Some(amount));
            unclaimed = unclaimed.minus(&covered);
            if stays {
                uncovered.push((total.minus(&covered), &pod.zones));
            } else {
                let likeliest = (0..unnamed.len()).filter(|&at| covered.minus(&unnamed[at]).is_empty());
                let order = Vec::from_iter(zones.iter().copied().chain(likeliest).chain(0..unnamed.len()));
                take(&covered, &order, &mut unnamed);
            }
        }
        // A stock kubelet reports only the CPUs that an exclusive pod asked for.
        if stays && alignment.binding == NumaBinding::Exclusive {
            exclusive.extend(zones.into_iter().map(|zone| (zone, alignment)));
        }
    }

    let is_present =
        |consumer: &Name| !consumer.is_empty() && !removed.iter().any(|pod| is_consumer(consumer, pod));
    let left = |(zone, unnamed): (&Zone, _)| zone.allocatable.minus(&sum(zone, &is_present)).minus(unnamed);
    let mut free: Vec<_> = topology.zones.iter().zip(&unnamed).map(left).collect();
    for (zone, alignment) in exclusive {
        free[zone] = free[zone].filter(|name, _| !alignment.binds(name));
    }
    for (amounts, predicted) in &uncovered {
        deduct(amounts, predicted, topology, &mut free);
    }
    free
}

fn is_consumer(consumer: &str, pod: &Occupant) -> bool {
    consumer.rsplit('/').next() == Some(&pod.uid)
}

/// Takes `uncovered` from the predicted zones. A pod that another scheduler bound has no prediction, and is taken to be
/// in the first zone that fits it.
fn deduct(uncovered: &Resources, predicted: &Zones, topology: &NodeTopology, free: &mut [Resources]) {
    let mut left = uncovered.clone();
    for (id, taken) in predicted {
        if let Some(index) = topology.zones.iter().position(|zone| zone.id == *id) {
            let here = taken.filter(|name, _| uncovered.get(name).is_some());
            (free[index], left) = (free[index].minus(&here), left.minus(&here));
        }
    }
    let first = (0..free.len()).find(|&index| left.minus(&free[index]).is_empty());
    take(&left, &first.map_or_else(|| (0..free.len()).collect(), |index| vec![index]), free);
}
