//! The handler of the owners that may ask Volcano's controller for a gang.

use tokio::time::Instant;
use ullage_k8s::{Workload, group::GroupKind};
use ullage_model::Name;

use super::Handler;
use crate::{objects::Objects, store::NeededBy, unit_change::UnitChange};

/// The workloads of the kind at this index.
pub(crate) struct Workloads<const INDEX: usize>;

impl<const INDEX: usize> Handler for Workloads<INDEX> {
    type Object = Workload<INDEX>;
    const NAME: &'static str = ["replicasets", "statefulsets", "daemonsets"][INDEX];
    const NEEDED_BY: NeededBy = NeededBy::Nothing;
    const IS_SIMULATED: bool = false;
    const SCHEDULER_NAME: Option<&'static str> = Some(GroupKind::Volcano.scheduler_name());

    fn add(objects: &mut Objects, workload: Workload<INDEX>, _: Instant) {
        set_workload(objects, &workload.uid, Some(workload.is_gang));
    }

    fn delete(objects: &mut Objects, uid: Name, _: Instant) {
        set_workload(objects, &uid, None);
    }
}

pub(super) fn set_workload(objects: &mut Objects, uid: &Name, is_gang: Option<bool>) {
    let units = objects.store.ungrouped_mut().set_workload(uid, is_gang);
    objects.unit_changes.push(UnitChange::Units(units));
}
