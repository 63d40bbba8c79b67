//! When pods end, and so when reserved resources will be free. Dates are in Unix seconds.

#[cfg(test)]
mod tests;

use crate::{
    Cluster, Labels, Name, NodeId, Occupant, PodInfo, Purpose, Resources, Unit,
    derived_labels::{BACKFILLED_FOR, ENDS, RUN_TIME},
};

/// A unit is bound a moment after it is decided, and its end counts from then.
const BIND_SECONDS: i64 = 5;

/// When some resources will be free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Start {
    /// Some pod that is in the way has no known end. Such a start sorts after every known one.
    pub is_unknown: bool,
    /// If the start is unknown, this is the earliest that it could be.
    pub date: i64,
}

impl Start {
    /// The date, if it is known.
    pub fn known(self) -> Option<i64> {
        (!self.is_unknown).then_some(self.date)
    }
}

/// The end of a pod with these labels, if it started at `date` or has started already.
fn end_of(labels: &Labels, date: i64) -> Option<i64> {
    let number = |key| labels.get(key)?.parse::<i64>().ok();
    number(RUN_TIME).map(|seconds| date.saturating_add(seconds)).into_iter().chain(number(ENDS)).min()
}

impl PodInfo {
    /// When the pod is expected to have ended, which may be before `date`. An assumed pod starts at `date`.
    pub fn end(&self, date: i64) -> Option<i64> {
        end_of(&self.labels, date)
    }

    /// Whether the pod was let into the reservation of the unit with this key, and should have ended by `date`.
    pub fn is_overdue_for(&self, unit: &str, date: i64) -> bool {
        self.labels.get(BACKFILLED_FOR).is_some_and(|key| key == unit)
            && self.end(date).is_some_and(|end| end < date)
    }

    /// The end that the unit with this key can count on. An overdue pod has none, unless it may be evicted for the unit.
    pub fn end_for(&self, unit: &str, date: i64) -> Option<i64> {
        self.end(date).filter(|&end| end >= date).or_else(|| self.is_overdue_for(unit, date).then_some(date))
    }
}

impl Unit {
    /// When the unit would have left a reservation that it was let into at `date`. `None` if that is not known, which
    /// includes a unit that must first wait for volumes.
    pub fn backfill_end(&self, date: i64) -> Option<i64> {
        let latest = self.members.iter().try_fold(date, |latest, member| {
            let end = end_of(&member.labels, date)?;
            member.claims.iter().all(|claim| claim.request().is_none()).then_some(latest.max(end))
        });
        latest.map(|end| end.saturating_add(BIND_SECONDS))
    }
}

/// Ends.
impl Cluster {
    /// When `wanted` will be free on the node at `id` for the unit with the key `unit`, and the occupants that must go
    /// first.
    pub fn free_at(&self, id: NodeId, wanted: &Resources, unit: &str) -> (Start, Vec<&Occupant>) {
        let date = self.date();
        let is_pending_elsewhere = |it: &Occupant| {
            it.reservation().is_some_and(|it| it.unit == unit || it.purpose == Purpose::Starving)
        };
        let mut others = Vec::from_iter(self.occupants_on(id).filter(|it| !is_pending_elsewhere(it)));
        let lacking =
            Resources::from_iter(wanted.iter().filter(|&(_, amount)| amount > 0).map(|(name, amount)| {
                let taken =
                    others.iter().filter_map(|it| it.requests.get(name)).fold(amount, i64::saturating_add);
                (name.clone(), taken - self.column(name).capacity(id))
            }));
        others.retain(|it| !it.is_daemon_or_static());
        let end = |it: &Occupant| it.pod_info()?.end_for(unit, date);
        let mut ending = Vec::from_iter(others.into_iter().map(|it| (end(it), it)));
        ending.sort_unstable_by_key(|&(end, it)| (end, &it.uid));
        let with_end = &ending[ending.partition_point(|(end, _)| end.is_none())..];

        let (is_freed, known) = first_to_free(&lacking, with_end);
        let needed = if is_freed { known } else { first_to_free(&lacking, &ending).1 };
        let last = needed.iter().filter_map(|&(end, _)| end).fold(date, i64::max);
        (Start { is_unknown: !is_freed, date: last }, needed.into_iter().map(|(_, it)| it).collect())
    }

    /// When all of `on_nodes` will be free for the unit with the key `unit`.
    pub fn start_on<'a>(
        &self,
        on_nodes: impl IntoIterator<Item = (&'a Name, &'a Resources)>,
        unit: &str,
    ) -> Start {
        let now = Start { is_unknown: false, date: self.date() };
        on_nodes.into_iter().fold(now, |all, (node, wanted)| {
            let here = self
                .id(node)
                .map_or(Start { is_unknown: true, ..now }, |id| self.free_at(id, wanted, unit).0);
            Start { is_unknown: all.is_unknown || here.is_unknown, date: all.date.max(here.date) }
        })
    }

    /// What is reserved for the unit with this key because it has waited too long.
    pub fn reserved_for_starving(&self, unit: &str) -> impl Iterator<Item = &Occupant> + use<'_> {
        self.reserved_for(unit)
            .filter(|it| it.reservation().is_some_and(|it| it.purpose == Purpose::Starving))
    }

    /// When all of that will be free. `None` if there is none.
    pub fn start_of(&self, unit: &str) -> Option<Start> {
        self.reserved_for_starving(unit).next()?;
        Some(self.start_on(self.reserved_for_starving(unit).map(|it| (&it.node, &it.requests)), unit))
    }
}

/// An occupant, with its end.
type Ending<'a> = (Option<i64>, &'a Occupant);

/// The first of `ending` that free any of what is `lacking`, and whether they free all of it.
fn first_to_free<'a>(lacking: &Resources, ending: &[Ending<'a>]) -> (bool, Vec<Ending<'a>>) {
    let mut lacking = Vec::from_iter(lacking.iter().filter(|&(_, amount)| amount > 0));
    let mut needed = Vec::new();
    for &(end, occupant) in ending {
        let mut helps = false;
        lacking.retain_mut(|(name, amount)| {
            let freed = occupant.requests.get(name).unwrap_or(0);
            helps |= freed > 0;
            *amount -= freed;
            *amount > 0
        });
        needed.extend(helps.then_some((end, occupant)));
    }
    (lacking.is_empty(), needed)
}
