//! What is free in each zone: what the report leaves, less the pods that it does not yet cover.

use super::{NumaBinding, take};
use crate::{Cluster, Details, Name, NodeId, Occupant, Resources, Zone, Zones};

pub(super) fn available(details: &Details, id: NodeId, cluster: &Cluster) -> Vec<Resources> {
    let set_aside = cluster.set_aside_from(id);
    let sum = |zone: &Zone, counts: &dyn Fn(&Name) -> bool| {
        Resources::total(zone.allocations.iter().filter(|(name, _)| counts(name)).map(|(_, amounts)| amounts))
    };
    // A NodeResourceTopology does not say whose its allocations are. They are taken to be the oldest pods'.
    let mut unnamed: Vec<_> = details.zones.iter().map(|zone| sum(zone, &Name::is_empty)).collect();
    let mut unclaimed = Resources::total(&unnamed);

    let staying = cluster.occupants_on(id).map(|pod| (pod, true));
    let all = staying.chain(set_aside.iter().map(|pod| (pod, false)));
    let mut pods: Vec<_> = all.filter_map(|(pod, stays)| Some((pod, pod.alignment()?, stays))).collect();
    pods.sort_by_key(|(pod, ..)| (pod.held, pod.pod_info().map(|pod_info| pod_info.created), &pod.uid));
    let (mut uncovered, mut exclusive) = (Vec::new(), Vec::new());
    for (pod, alignment, stays) in pods {
        let indices = |is_its: &dyn Fn(&Zone) -> bool| {
            Vec::from_iter((0..details.zones.len()).filter(|&at| is_its(&details.zones[at])))
        };
        let mut zones = indices(&|zone| zone.allocations.iter().any(|(consumer, _)| names(consumer, pod)));
        if zones.is_empty() {
            zones = indices(&|zone| pod.zones.iter().any(|(id, _)| *id == zone.id));
            let total = alignment.total(details);
            let covered = total.filter(|name, amount| !pod.held && unclaimed.get(name) >= Some(amount));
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

    let is_held = |consumer: &Name| !consumer.is_empty() && !set_aside.iter().any(|pod| names(consumer, pod));
    let left = |(zone, unnamed): (&Zone, _)| zone.allocatable.minus(&sum(zone, &is_held)).minus(unnamed);
    let mut free: Vec<_> = details.zones.iter().zip(&unnamed).map(left).collect();
    for (zone, alignment) in exclusive {
        free[zone] = free[zone].filter(|name, _| !alignment.binds(name));
    }
    uncovered.iter().for_each(|(amounts, predicted)| deduct(amounts, predicted, details, &mut free));
    free
}

fn names(consumer: &str, pod: &Occupant) -> bool {
    consumer.rsplit('/').next() == Some(&pod.uid)
}

/// From the predicted zones. A pod that another scheduler bound has none, and goes to the first with room.
fn deduct(uncovered: &Resources, predicted: &Zones, details: &Details, free: &mut [Resources]) {
    let mut left = uncovered.clone();
    for (id, taken) in predicted {
        if let Some(index) = details.zones.iter().position(|zone| zone.id == *id) {
            let here = taken.filter(|name, _| uncovered.get(name).is_some());
            (free[index], left) = (free[index].minus(&here), left.minus(&here));
        }
    }
    let first = (0..free.len()).find(|&index| left.minus(&free[index]).is_empty());
    take(&left, &first.map_or_else(|| (0..free.len()).collect(), |index| vec![index]), free);
}
