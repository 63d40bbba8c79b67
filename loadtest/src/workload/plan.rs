//! Ready-made placements, for the ceiling and for pods that are created running.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use crate::{
    trace::Size,
    workload::{Entry, Grouping, Node, PODS_PER_NODE, Pod, Workload},
};

/// Amounts of ordinary CPU and memory, reclaimed CPU and memory, GPUs and pods.
type Resources = [u64; 6];

fn resources(ordinary: Size, reclaimed: Size, pods: usize) -> Resources {
    let gpus = ordinary.gpus + reclaimed.gpus;
    [ordinary.cpu_milli, ordinary.memory_mib, reclaimed.cpu_milli, reclaimed.memory_mib, gpus, pods as u64]
}

fn requests(pod: &Pod) -> Resources {
    let (size, none) = (pod.row.size, Size::default());
    if pod.is_reclaimed { resources(none, size, 1) } else { resources(size, none, 1) }
}

fn give_back(free: &mut [Resources], index: usize, freed: Resources) {
    for (left, freed) in free[index].iter_mut().zip(freed) {
        *left += freed;
    }
}

/// The index of each pod's node, or `None` if it fits nowhere. Nodes are used round-robin, and a deleted pod frees its
/// resources.
pub(crate) fn plan(workload: &Workload) -> Vec<Option<usize>> {
    place(&workload.nodes, &workload.pods)
}

pub(crate) fn running_pods_fit(Workload { nodes, pods, .. }: &Workload) -> bool {
    let running = &pods[..pods.partition_point(|pod| pod.entry == Entry::Running)];
    place(nodes, running).iter().all(Option::is_some)
}

fn place(nodes: &[Node], pods: &[Pod]) -> Vec<Option<usize>> {
    let mut free: Vec<_> = nodes
        .iter()
        .map(|it| resources(it.row.size, it.reclaimed.unwrap_or_default(), PODS_PER_NODE))
        .collect();
    let take = |pod: &Pod, index: usize, free: &mut [Resources]| {
        let requests = requests(pod);
        let fits = requests.iter().zip(free[index]).all(|(&requests, left)| requests <= left)
            && (pod.row.models.is_empty()
                || nodes[index].row.model.iter().any(|it| pod.row.models.contains(it)));
        if fits {
            for (left, request) in free[index].iter_mut().zip(requests) {
                *left -= request;
            }
        }
        fits
    };
    let zones = nodes.iter().map(|node| node.zone + 1).max().unwrap_or(1);
    let mut planned = Vec::new();
    let mut next = 0;
    let mut spread = HashMap::<&str, Vec<usize>>::new();
    let mut deletions = BinaryHeap::new();
    for pods in pods.chunk_by(|a, b| matches!(a.grouping, Grouping::Gang(..)) && a.grouping == b.grouping) {
        while let Some(&Reverse((deleted_at, index, freed))) = deletions.peek()
            && matches!(pods[0].entry, Entry::Arrival { at, .. } if deleted_at <= at)
        {
            deletions.pop();
            give_back(&mut free, index, freed);
        }
        // One running pod that does not fit makes the workload invalid, and searching for the rest could take hours.
        if pods[0].entry == Entry::Running && planned.last() == Some(&None) {
            planned.push(None);
            continue;
        }
        let mut round_robin = (next..nodes.len()).chain(0..next);
        let found = match &pods[0].grouping {
            Grouping::None | Grouping::Queue(_) => {
                round_robin.find(|&index| take(&pods[0], index, &mut free)).map(|index| vec![index])
            }
            Grouping::Spread(name) => {
                let used = spread.entry(name).or_default();
                let mut counts = vec![0; zones];
                for &index in used.iter() {
                    counts[nodes[index].zone] += 1;
                }
                let least = counts.iter().min();
                let is_open =
                    |&index: &usize| Some(&counts[nodes[index].zone]) == least && !used.contains(&index);
                let found = round_robin.filter(is_open).find(|&index| take(&pods[0], index, &mut free));
                used.extend(found);
                found.map(|index| vec![index])
            }
            Grouping::Gang(..) => {
                let mut firsts =
                    round_robin.filter(|&index| index == 0 || nodes[index - 1].rack != nodes[index].rack);
                firsts.find_map(|first| {
                    let rack =
                        first..first + nodes[first..].partition_point(|node| node.rack == nodes[first].rack);
                    let before = free[rack.clone()].to_vec();
                    let place = |pod| rack.clone().find(|&index| take(pod, index, &mut free));
                    let places: Option<Vec<_>> = pods.iter().map(place).collect();
                    if places.is_none() {
                        free[rack].copy_from_slice(&before);
                    }
                    places
                })
            }
        };
        next = found.iter().flatten().last().map_or(next, |last| last + 1);
        if let Entry::Arrival { deleted_at: Some(at), .. } = pods[0].entry {
            deletions.extend(found.iter().flatten().map(|&index| Reverse((at, index, requests(&pods[0])))));
        }
        planned.extend((0..pods.len()).map(|member| found.as_ref().map(|nodes| nodes[member])));
    }
    planned
}
