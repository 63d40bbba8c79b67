//! Ready-made placements, for the ceiling and for pods that are created running.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use crate::{
    trace::Size,
    workload::{Entry, Family, Node, PODS_PER_NODE, Pod, Workload},
};

/// What is left on a node of ordinary CPU and memory, reclaimed CPU and memory, GPUs and pods.
type Room = [u64; 6];

fn room(ordinary: Size, reclaimed: Size, pods: usize) -> Room {
    let gpus = ordinary.gpus + reclaimed.gpus;
    [ordinary.cpu_milli, ordinary.memory_mib, reclaimed.cpu_milli, reclaimed.memory_mib, gpus, pods as u64]
}

fn wanted(pod: &Pod) -> Room {
    let (size, none) = (pod.row.size, Size::default());
    if pod.is_reclaimed { room(none, size, 1) } else { room(size, none, 1) }
}

fn give_back(rooms: &mut [Room], index: usize, freed: Room) {
    rooms[index].iter_mut().zip(freed).for_each(|(left, freed)| *left += freed);
}

/// The index of each pod's node, if it has room. Nodes are taken in turn, and a pod that is deleted frees its room.
pub(crate) fn plan(workload: &Workload) -> Vec<Option<usize>> {
    seat(&workload.nodes, &workload.pods)
}

pub(crate) fn running_pods_fit(Workload { nodes, pods, .. }: &Workload) -> bool {
    let running = &pods[..pods.partition_point(|pod| pod.entry == Entry::Running)];
    seat(nodes, running).iter().all(Option::is_some)
}

fn seat(nodes: &[Node], pods: &[Pod]) -> Vec<Option<usize>> {
    let mut rooms: Vec<_> =
        nodes.iter().map(|it| room(it.row.size, it.reclaimed.unwrap_or_default(), PODS_PER_NODE)).collect();
    let take = |pod: &Pod, index: usize, rooms: &mut [Room]| {
        let wanted = wanted(pod);
        let fits = wanted.iter().zip(rooms[index]).all(|(&wanted, left)| wanted <= left)
            && (pod.row.models.is_empty()
                || nodes[index].row.model.iter().any(|it| pod.row.models.contains(it)));
        rooms[index].iter_mut().zip(wanted).filter(|_| fits).for_each(|(left, wanted)| *left -= wanted);
        fits
    };
    let zones = nodes.iter().map(|node| node.zone + 1).max().unwrap_or(1);
    let (mut planned, mut next) = (Vec::new(), 0);
    let (mut spread, mut leaving) = (HashMap::<&str, Vec<usize>>::new(), BinaryHeap::new());
    for pods in pods.chunk_by(|a, b| matches!(a.family, Family::Gang(..)) && a.family == b.family) {
        while let Some(&Reverse((deleted_at, index, freed))) = leaving.peek()
            && matches!(pods[0].entry, Entry::Arrival { at, .. } if deleted_at <= at)
        {
            leaving.pop();
            give_back(&mut rooms, index, freed);
        }
        // A running pod without room spoils the workload, and looking for room for the rest could take hours.
        if pods[0].entry == Entry::Running && planned.last() == Some(&None) {
            planned.push(None);
            continue;
        }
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
        if let Entry::Arrival { deleted_at: Some(at), .. } = pods[0].entry {
            leaving.extend(found.iter().flatten().map(|&index| Reverse((at, index, wanted(&pods[0])))));
        }
        planned.extend((0..pods.len()).map(|member| found.as_ref().map(|nodes| nodes[member])));
    }
    planned
}
