//! A model of kube-scheduler, which places and preempts beside Ullage.
//!
//! As the real one does, it sees only bound pods and its own nominations, and deletes its victims without asking their
//! budgets. Its pods have no constraints but their requests.

use std::cmp::Reverse;

use crate::{
    clock::Clock,
    kubernetes::Kubernetes,
    objects::{Objects, Pod, PodId},
    scenario::Amounts,
};

/// Tries each of its pending pods once, and returns how many pods it has preempted.
pub(crate) fn schedule(kubernetes: &mut Kubernetes, clock: &mut Clock) -> u64 {
    let objects = kubernetes.objects();
    let mut queue = Vec::from_iter(pending(objects).map(|pod| (Reverse(priority(pod, objects)), pod.id)));
    queue.sort_unstable();
    let mut preempted = 0;
    for (_, id) in queue {
        let objects = kubernetes.objects();
        let pod = &objects.pods[&id];
        let nominated = objects.nodes.iter().position(|node| Some(&node.spec.name) == pod.nominated.as_ref());
        let nodes = nominated.into_iter().chain(0..objects.nodes.len());
        let mut plans = nodes.filter_map(|node| Some((node, victims_on(node, pod, objects)?)));
        if let Some((node, _)) = plans.clone().find(|(_, victims)| victims.is_empty()) {
            kubernetes.bind_for_other_scheduler(id, node, clock);
            continue;
        }
        let plan = plans.next().filter(|_| !objects.spec(pod.workload).never_preempts);
        let name = plan.as_ref().map(|(node, _)| objects.nodes[*node].spec.name.clone());
        let mut victims = plan.map(|(_, victims)| victims).unwrap_or_default();
        victims.retain(|victim| !objects.pods[victim].is_terminating);
        if name != pod.nominated {
            let _ = kubernetes.change_pod(id, |pod| pod.nominated = name);
        }
        for victim in victims {
            let why = Some(("PreemptionByScheduler".into(), String::new()));
            let _ = kubernetes.change_pod(victim, |pod| pod.disruption_target = why);
            kubernetes.delete(victim, clock);
            preempted += 1;
        }
    }
    preempted
}

fn pending(objects: &Objects) -> impl Iterator<Item = &Pod> {
    let own = (0..objects.controllers.len()).filter(|&it| objects.spec(it).is_for_other_scheduler);
    own.flat_map(|workload| objects.pods_of(workload)).filter(|pod| pod.node.is_none())
}

fn priority(pod: &Pod, objects: &Objects) -> i32 {
    objects.spec(pod.workload).priority
}

/// The pods that must leave the node for `pod` to fit, terminating ones first. `None` if that would not be enough.
fn victims_on(node: usize, pod: &Pod, objects: &Objects) -> Option<Vec<PodId>> {
    let (here, own) = (&objects.nodes[node], objects.spec(pod.workload));
    let requests = |pod: &Pod| objects.spec(pod.workload).requests;
    let is_nominated_here = |other: &&Pod| {
        other.id != pod.id
            && other.nominated.as_ref() == Some(&here.spec.name)
            && priority(other, objects) >= own.priority
    };
    let mut on_node = Vec::from_iter(objects.pods.values().filter(|other| other.occupies() == Some(node)));
    let taken: Amounts =
        on_node.iter().copied().chain(pending(objects).filter(is_nominated_here)).map(requests).sum();
    let mut free = here.spec.allocatable - taken;
    on_node.retain(|other| priority(other, objects) < own.priority);
    on_node.sort_by_key(|other| (other.is_terminating, Reverse(priority(other, objects))));
    let mut victims = Vec::new();
    while !own.requests.fits_in(free) {
        let victim = on_node.pop()?;
        free = free + requests(victim);
        victims.push(victim.id);
    }
    (!here.is_cordoned).then_some(victims)
}
