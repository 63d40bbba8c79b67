//! The weight of the cgroup that holds all Burstable pods.
//!
//! A pod's weight counts only among its siblings. Against Guaranteed pods, a Burstable reclaimed pod has the weight of
//! its parent, which the kubelet makes the sum of all Burstable pods' requests. The kubelet writes that again each
//! minute, so nothing stays changed if the reclaimer dies.

use ullage_model::resources::CPU;
use ullage_proto::informer::PodMeta;

use crate::{
    cgroup::{Error, Tree, Weight, WeightWatch},
    usage::{Usage, total},
};

/// An idle service's weight would go to the reclaimed pods, so a service counts for at most this many times its usage.
const USAGE_FACTOR: i64 = 20;
/// A service that wakes must still outweigh BestEffort pods until the next sample.
const MIN_MILLICPU: i64 = 100;
/// The weight falls by at most this part of itself with each sample, so that it outlasts a pause between requests.
const FALL_DIVISOR: i64 = 10;

#[derive(Default)]
pub(crate) struct BurstableWeight {
    /// Present while the weight is not the kubelet's.
    changed: Option<WeightWatch>,
    /// What the services counted for in the last sample.
    millicpu: i64,
}

impl BurstableWeight {
    /// Sets the weight for the reclaimed pods that run now.
    pub(crate) fn set(&mut self, tree: &Tree, usage: Usage) -> Result<(), Error> {
        let Some((pod, _)) = pods_of(usage, "Burstable").next() else { return self.restore(usage) };
        let has_reclaimed = |class| pods_of(usage, class).any(|(pod, _)| pod.reclaimed);
        let has_guaranteed = pods_of(usage, "Guaranteed").any(|(pod, _)| !pod.reclaimed && request(pod) > 0);
        let services = || pods_of(usage, "Burstable").filter(|(pod, _)| !pod.reclaimed);
        let requested = total(services().map(|(pod, _)| request(pod)));
        let weight = match (has_reclaimed("Burstable"), has_guaranteed) {
            (true, true) => {
                let active = services().map(|(pod, used)| {
                    used.map_or(i64::MAX, |it| it.saturating_mul(USAGE_FACTOR)).min(request(pod))
                });
                self.millicpu = total(active).max(self.millicpu - self.millicpu / FALL_DIVISOR);
                Weight::Kubelet(self.millicpu.max(MIN_MILLICPU).min(requested))
            }
            // Without Guaranteed pods the weight counts only against BestEffort ones.
            (is_burstable, false) if is_burstable || has_reclaimed("BestEffort") => Weight::AsInV1(requested),
            _ => return self.restore(usage),
        };
        let dir = pod.cgroup_dir.rsplit_once('/').unwrap_or_default().0;
        let watch = self.changed.take().map_or_else(|| tree.watch_class_weight(dir), Ok);
        // BestEffort pods have the lowest weight whatever this one is.
        watch
            .and_then(|watch| self.changed.insert(watch).set(weight))
            .or_else(|error| if has_reclaimed("Burstable") { Err(error) } else { Ok(()) })
    }

    /// Writes the kubelet's weight, if it has been changed.
    pub(crate) fn restore(&mut self, usage: Usage) -> Result<(), Error> {
        let Some(watch) = std::mem::take(self).changed else { return Ok(()) };
        watch.set(Weight::Kubelet(total(pods_of(usage, "Burstable").map(|(pod, _)| request(pod)))))
    }
}

fn pods_of<'a>(usage: Usage<'a>, class: &'static str) -> impl Iterator<Item = (&'a PodMeta, Option<i64>)> {
    usage.pods().filter(move |(pod, _)| pod.qos_class == class && !pod.cgroup_dir.is_empty())
}

fn request(pod: &PodMeta) -> i64 {
    pod.requests.get(CPU).map_or(0, |&millicpu| millicpu.max(0))
}
