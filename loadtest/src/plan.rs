//! Ready-made placements, for the ceiling and for pods that are created running.

use crate::{
    trace::Size,
    workload::{Family, PODS_PER_NODE, Pod, Workload},
};

/// What is left on a node of ordinary CPU and memory, reclaimed CPU and memory, GPUs and pods.
type Room = [u64; 6];

fn room(ordinary: Size, reclaimed: Size, pods: usize) -> Room {
    let gpus = ordinary.gpus + reclaimed.gpus;
    [ordinary.cpu_milli, ordinary.memory_mib, reclaimed.cpu_milli, reclaimed.memory_mib, gpus, pods as u64]
}

/// The index of each pod's node, if it has room. Nodes are taken in turn, and no deletion is counted on.
pub(crate) fn plan(workload: &Workload) -> Vec<Option<usize>> {
    let nodes = &workload.nodes;
    let mut rooms: Vec<_> =
        nodes.iter().map(|it| room(it.row.size, it.reclaimed.unwrap_or_default(), PODS_PER_NODE)).collect();
    let take = |pod: &Pod, index: usize, rooms: &mut [Room]| {
        let (size, none) = (pod.row.size, Size::default());
        let wanted = if pod.is_reclaimed { room(none, size, 1) } else { room(size, none, 1) };
        let fits = wanted.iter().zip(rooms[index]).all(|(&wanted, left)| wanted <= left)
            && (pod.row.models.is_empty()
                || nodes[index].row.model.iter().any(|it| pod.row.models.contains(it)));
        rooms[index].iter_mut().zip(wanted).filter(|_| fits).for_each(|(left, wanted)| *left -= wanted);
        fits
    };
    let zones = nodes.iter().map(|node| node.zone + 1).max().unwrap_or(1);
    let (mut planned, mut next) = (Vec::new(), 0);
    let mut spread = std::collections::HashMap::<&str, Vec<usize>>::new();
    for pods in workload.pods.chunk_by(|a, b| matches!(a.family, Family::Gang(..)) && a.family == b.family) {
        let mut in_turn = (next..nodes.len()).chain(0..next);
        let found = match &pods[0].family {
            Family::None => in_turn.find(|&index| take(&pods[0], index, &mut rooms)).map(|index| vec![index]),
            Family::Spread(name) => {
                let used = spread.entry(name).or_default();
                let mut counts = vec![0; zones];
                used.iter().for_each(|&index| counts[nodes[index].zone] += 1);
                let least = counts.iter().min();
                let is_open =
                    |&index: &usize| Some(&counts[nodes[index].zone]) == least && !used.contains(&index);
                let found = in_turn.filter(is_open).find(|&index| take(&pods[0], index, &mut rooms));
                used.extend(found);
                found.map(|index| vec![index])
            }
            Family::Gang(..) => {
                let mut firsts =
                    in_turn.filter(|&index| index == 0 || nodes[index - 1].rack != nodes[index].rack);
                firsts.find_map(|first| {
                    let rack =
                        first..first + nodes[first..].partition_point(|node| node.rack == nodes[first].rack);
                    let before = rooms[rack.clone()].to_vec();
                    let seat = |pod| rack.clone().find(|&index| take(pod, index, &mut rooms));
                    let seats: Option<Vec<_>> = pods.iter().map(seat).collect();
                    if seats.is_none() {
                        rooms[rack].copy_from_slice(&before);
                    }
                    seats
                })
            }
        };
        next = found.iter().flatten().last().map_or(next, |last| last + 1);
        planned.extend((0..pods.len()).map(|member| found.as_ref().map(|nodes| nodes[member])));
    }
    planned
}
