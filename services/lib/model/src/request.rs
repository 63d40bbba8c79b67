//! What a pod as a whole requests.

use crate::{Resources, resources::PODS};

/// The parts of a pod that ask for resources.
#[derive(Clone, Debug, Default)]
pub struct PodRequests {
    /// The init containers, in order.
    pub init_containers: Vec<InitContainer>,
    /// The app containers.
    pub containers: Vec<Resources>,
    /// `spec.resources.requests`, which replace the containers' total for the resources that they name.
    pub pod_level: Resources,
    /// `spec.overhead`.
    pub overhead: Resources,
}

/// One init container.
#[derive(Clone, Debug)]
pub struct InitContainer {
    /// The container's requests.
    pub requests: Resources,
    /// The container is a sidecar, which keeps running alongside everything that starts after it.
    pub sidecar: bool,
}

impl PodRequests {
    /// The resources that the pod takes on a node, as Kubernetes counts it, with one of `pods` and no zeros.
    pub fn total(&self) -> Resources {
        let mut sidecars = Resources::default();
        let mut init_peak = Resources::default();
        for init in &self.init_containers {
            let while_starting = sidecars.plus(&init.requests);
            init_peak = init_peak.max(&while_starting);
            if init.sidecar {
                sidecars = while_starting;
            }
        }
        let running = self.containers.iter().fold(sidecars, |sum, container| sum.plus(container));
        let total = self.pod_level.or(&running.max(&init_peak)).plus(&self.overhead);
        Resources::from([(PODS, 1)]).or(&total).filter(|_, amount| amount > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(amount: i64) -> Resources {
        [("cpu", amount)].into()
    }

    fn pod(init: &[(i64, bool)], containers: &[i64], overhead: i64) -> PodRequests {
        PodRequests {
            init_containers: init
                .iter()
                .map(|&(n, sidecar)| InitContainer { requests: cpu(n), sidecar })
                .collect(),
            containers: containers.iter().copied().map(cpu).collect(),
            pod_level: Resources::default(),
            overhead: cpu(overhead),
        }
    }

    #[test]
    fn containers_combine_as_in_kubernetes() {
        for (case, pod, want) in [
            ("containers add up", pod(&[], &[1, 2], 0), 3),
            ("the largest init container", pod(&[(5, false), (4, false)], &[1, 2], 0), 5),
            ("app, sidecar and overhead", pod(&[(4, true)], &[4], 1), 9),
            ("an init container after a sidecar", pod(&[(2, true), (5, false)], &[1], 0), 7),
            ("an init container before a sidecar", pod(&[(5, false), (2, true)], &[1], 0), 5),
            ("pod level wins", PodRequests { pod_level: cpu(8), ..pod(&[], &[1], 1) }, 9),
            ("sums saturate", pod(&[], &[i64::MAX, 1], 1), i64::MAX),
        ] {
            assert_eq!(pod.total(), [("cpu", want), ("pods", 1)].into(), "{case}");
        }
    }

    #[test]
    fn an_empty_pod_still_counts_as_one_pod() {
        assert_eq!(pod(&[], &[0], 0).total(), [("pods", 1)].into());
    }
}
