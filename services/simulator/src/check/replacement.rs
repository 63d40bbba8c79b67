//! The capacity of a gang's failed members, which is their replacements' for a while.

use std::{collections::BTreeSet, time::Duration};

use super::{fit::Occupancy, leader::Commit};
use crate::objects::{Objects, Pod, PodId};

/// A little less than the cache's `--replacement-time`.
const KEPT_FOR: Duration = Duration::from_secs(55);

struct Kept {
    gang: usize,
    node: usize,
    until: Duration,
}

#[derive(Default)]
pub(super) struct Replacements {
    /// The members that have failed, and that the leader has not seen go yet.
    failed: BTreeSet<PodId>,
    kept: Vec<Kept>,
}

impl Replacements {
    pub(super) fn note_failure(&mut self, pod: PodId) {
        self.failed.insert(pod);
    }

    /// The leader has seen the pod leave its node.
    pub(super) fn note_gone(&mut self, pod: PodId, view: &Occupancy, now: Duration) {
        if self.failed.remove(&pod)
            && let Some((gang, node)) = view.place_of(pod)
            && !view.is_cordoned(node)
        {
            self.kept.push(Kept { gang, node, until: now + KEPT_FOR });
        }
    }

    /// The node has been cordoned, so the leader keeps another.
    pub(super) fn forget_node(&mut self, node: usize) {
        self.kept.retain(|kept| kept.node != node);
    }

    /// Nothing need be kept for the gang any more, or with `None` for any gang.
    pub(super) fn forget(&mut self, gang: Option<usize>) {
        self.kept.retain(|kept| gang.is_some_and(|gang| gang != kept.gang));
    }

    /// The gang whose capacity `commit` takes, if there is one. `view` has the commit's pods.
    pub(super) fn taken_by(
        &mut self,
        commit: &Commit,
        view: &Occupancy,
        objects: &Objects,
        now: Duration,
    ) -> Option<usize> {
        self.kept.retain(|kept| {
            let controller = &objects.controllers[kept.gang];
            let is_running = objects.pods_of(kept.gang).any(|pod| Pod::is_live(pod) && pod.node.is_some());
            kept.gang != commit.workload
                && now < kept.until
                && is_running
                && !controller.is_complete
                && !controller.is_deleted
        });
        let is_taken = |kept: &&Kept| {
            let gang = objects.spec(kept.gang);
            objects.spec(commit.workload).priority <= gang.priority
                && commit.pods.iter().any(|&(_, node)| node == kept.node)
                && !gang
                    .requests
                    .fits_beside(objects.spec(commit.workload).requests, view.free(kept.node, objects))
        };
        self.kept.iter().find(is_taken).map(|kept| kept.gang)
    }
}
