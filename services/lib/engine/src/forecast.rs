//! Works out when a unit is expected to start, by playing the known ends forward on a copy of the cluster.
//!
//! After each end, the units ahead are tried in order, and then the unit. Units that come later are not foreseen.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::{Duration, UNIX_EPOCH},
};

use foldhash::HashMap;
use ullage_model::{
    Change, Cluster, LifetimeClass, Name, Occupant, Place, PodInfo, Preemption, Preemptor, Unit,
    derived_labels,
};

use crate::Engine;

/// About five seconds of work.
const MAX_STEPS: u64 = 50_000_000;
/// What an attempt takes beside the steps of its search.
const STEPS_FOR_ATTEMPT: u64 = 200;

/// When a unit is expected to start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forecast {
    /// In Unix seconds. `None` if the known ends do not make room for the unit.
    pub start: Option<i64>,
    /// The jobs that must end first, in the order of their ends. Those with no known end are last.
    pub after: Vec<Ending>,
    /// The work stopped at its limit, so a start may exist.
    pub is_cut_off: bool,
}

/// A gang or a lone pod that is in a unit's way.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ending {
    /// `pod/NAMESPACE/NAME` or `group/NAMESPACE/NAME`.
    pub job: Name,
    /// See [`PodInfo::job`](ullage_model::PodInfo::job). Several lone pods may have one owner.
    pub owner: String,
    /// In Unix seconds, if it is known.
    pub end: Option<i64>,
    /// The job should have ended by now, and so its end is not known.
    pub is_overdue: bool,
}

/// `ahead` are the units that go first, in order, and those that have a reservation. A unit that has one itself has none.
pub fn forecast(engine: &mut Engine, unit: &Unit, ahead: Vec<Unit>, cluster: Cluster) -> Forecast {
    let now = cluster.date();
    let reserved = cluster.start_of(&unit.key);
    let mut future = Future::new(unit, cluster);
    let others = if reserved.is_some() { Vec::new() } else { with_shapes(ahead, &future.cluster) };
    let (mut outranked, mut waiting): (Vec<_>, Vec<_>) = others
        .into_iter()
        .partition(|(_, other)| other.queue() == unit.queue() && other.priority < unit.priority);
    let target = Unit { is_starving: false, ..unit.clone() };
    let mut next = Some(reserved.and_then(|it| it.known()).unwrap_or(now));
    while let Some(date) = next {
        let last_to_end = future.advance_to(date);
        future.start_those_that_fit(&mut waiting, date, engine);
        if let Some(place) = future.try_to_place(&target, engine) {
            return Forecast {
                start: Some(date),
                after: future.in_the_way(&place, last_to_end),
                is_cut_off: false,
            };
        }
        future.start_those_that_fit(&mut outranked, date, engine);
        if future.steps > MAX_STEPS {
            return Forecast { is_cut_off: true, ..Forecast::default() };
        }
        next = future.ends.keys().next().copied();
    }
    let last_to_end = future.remove_the_rest();
    let after = future.try_to_place(&target, engine).map(|place| future.in_the_way(&place, last_to_end));
    Forecast { after: after.unwrap_or_default(), ..Forecast::default() }
}

/// The key and the start of each of `units` whose start is known. They are tried in order, but those that have a
/// reservation first, unless their queue has a higher priority waiting. The work has the same limit as for one unit, so
/// late starts may be missing.
pub fn forecast_all(engine: &mut Engine, mut units: Vec<Unit>, cluster: Cluster) -> Vec<(Name, i64)> {
    let mut highest = HashMap::default();
    for unit in &units {
        let priority = highest.entry(unit.queue().cloned()).or_insert(unit.priority);
        *priority = unit.priority.max(*priority);
    }
    units.sort_by_cached_key(|unit| {
        cluster.reserved_for(&unit.key).next().is_none() || highest[&unit.queue().cloned()] > unit.priority
    });
    let (mut waiting, nobody) = (with_shapes(units, &cluster), Unit::default());
    let (mut next, mut starts) = (Some(cluster.date()), Vec::new());
    let mut future = Future::new(&nobody, cluster);
    while let Some(date) = next.filter(|_| !waiting.is_empty() && future.steps <= MAX_STEPS) {
        future.advance_to(date);
        starts.extend(
            future.start_those_that_fit(&mut waiting, date, engine).into_iter().map(|key| (key, date)),
        );
        next = future.ends.keys().next().copied();
    }
    starts
}

/// Numbers the units, so that those of one number fit the same places. They evict nobody.
fn with_shapes(units: Vec<Unit>, cluster: &Cluster) -> Vec<(usize, Unit)> {
    let mut shapes = HashMap::default();
    let numbered = |unit: Unit| {
        let own = cluster.reserved_for(&unit.key).next().map(|_| unit.key.clone());
        let specs = Vec::from_iter(unit.members.iter().map(|it| it.spec().clone()));
        let count = shapes.len();
        let shape = *shapes.entry((specs, unit.needed.members, unit.queue().cloned(), own)).or_insert(count);
        (shape, Unit { preemption: Preemption::Never, is_starving: false, ..unit })
    };
    let is_waiting = |unit: &Unit| unit.members.iter().all(|it| cluster.occupant(&it.uid).is_none());
    units.into_iter().filter(is_waiting).map(numbered).collect()
}

/// The cluster at some later date.
struct Future<'a> {
    unit: &'a Unit,
    cluster: Cluster,
    /// The date at which the play began.
    now: i64,
    /// The UIDs of the pods that end at each date.
    ends: BTreeMap<i64, Vec<Name>>,
    /// The pods that have been removed, in order, with their ends.
    gone: Vec<(Occupant, Option<i64>)>,
    steps: u64,
}

impl<'a> Future<'a> {
    fn new(unit: &'a Unit, cluster: Cluster) -> Self {
        let now = cluster.date();
        let mut future = Self { unit, ends: BTreeMap::new(), gone: Vec::new(), steps: 0, now, cluster };
        for uid in Vec::from_iter(future.cluster.occupants().map(|it| it.uid.clone())) {
            future.expect_end(&uid, now);
        }
        future
    }

    /// Takes those out of `waiting`, and returns their keys.
    fn start_those_that_fit(
        &mut self,
        waiting: &mut Vec<(usize, Unit)>,
        date: i64,
        engine: &mut Engine,
    ) -> Vec<Name> {
        let mut full = BTreeSet::new();
        self.steps += waiting.len() as u64 / 4;
        let started = waiting.extract_if(.., |(shape, unit)| {
            let starts = !full.contains(shape) && self.start(unit, date, engine);
            full.extend((!starts).then_some(*shape));
            starts
        });
        started.map(|(_, unit)| unit.key).collect()
    }

    fn expect_end(&mut self, uid: &Name, date: i64) {
        let pod =
            self.cluster.occupant(uid).filter(|it| it.reservation().is_none()).and_then(Occupant::pod_info);
        // An overdue pod that was backfilled ends only by its eviction, which a budget or a protection may forbid.
        let stays = |pod: &&PodInfo| {
            let only = BTreeSet::from([uid.clone()]);
            pod.is_overdue_for(&self.unit.key, date)
                && !pod.is_terminating()
                && pod.gang.is_empty()
                && Preemptor::new(self.unit, None)
                    .of_only(Some(&only))
                    .check_victims(std::slice::from_ref(uid), std::iter::empty(), &self.cluster)
                    .is_err()
        };
        if let Some(end) = pod.filter(|pod| !stays(pod)).and_then(|pod| pod.end_for(&self.unit.key, date)) {
            self.ends.entry(end).or_default().push(uid.clone());
        }
    }

    /// Returns where in `gone` the pods begin that this removes.
    fn advance_to(&mut self, date: i64) -> usize {
        let first = self.gone.len();
        while let Some(entry) = self.ends.first_entry().filter(|it| *it.key() <= date) {
            let (end, uids) = entry.remove_entry();
            self.gone.extend(uids.iter().filter_map(|uid| Some((self.cluster.take(uid)?, Some(end)))));
        }
        let since_epoch = Duration::from_secs(date.try_into().unwrap_or(0));
        self.cluster.set_date(UNIX_EPOCH.checked_add(since_epoch).unwrap_or(UNIX_EPOCH));
        first
    }

    /// Like [`advance_to`](Self::advance_to), for all that could ever end. The unit's own members and reservation stay.
    fn remove_the_rest(&mut self) -> usize {
        let first = self.gone.len();
        let is_own = |it: &Occupant| {
            let owner = it.reservation().map(|it| &it.unit).or(it.pod_info().map(|pod| &pod.gang));
            owner == Some(&self.unit.key)
        };
        let others = self
            .cluster
            .occupants()
            .filter(|it| *it.lifetime_class() != LifetimeClass::Resident && !is_own(it));
        for uid in BTreeSet::from_iter(others.map(|it| it.uid.clone())) {
            self.gone
                .extend(self.cluster.take(&uid).filter(|it| it.reservation().is_none()).map(|it| (it, None)));
        }
        first
    }

    fn try_to_place(&mut self, unit: &Unit, engine: &mut Engine) -> Option<Place> {
        let place = engine.place(unit, Vec::new(), &mut self.cluster).ok();
        self.steps += engine.last_work().steps + STEPS_FOR_ATTEMPT + self.cluster.node_count() as u64 / 4;
        place
    }

    /// Says whether the unit fits.
    fn start(&mut self, unit: &Unit, date: i64, engine: &mut Engine) -> bool {
        let Some(place) = self.try_to_place(unit, engine) else { return false };
        for uid in Vec::from_iter(self.cluster.reserved_for(&unit.key).map(|it| it.uid.clone())) {
            self.cluster.apply(Change::OccupantRemoved(uid));
        }
        let gang = if unit.key.starts_with("group/") { unit.key.clone() } else { Name::default() };
        for uid in place.placements.iter().map(|it| &it.uid) {
            let Some(assumed) = self.cluster.occupant(uid) else { continue };
            let named =
                |pod: &PodInfo| PodInfo { name: unit.name.clone(), gang: gang.clone(), ..pod.clone() }.into();
            self.cluster
                .apply(Change::Occupant(Occupant { pod: assumed.pod_info().map(named), ..assumed.clone() }));
            self.expect_end(uid, date);
        }
        true
    }

    /// The jobs of the pods that have left the nodes of `place`, and that would not fit beside it. If none of those is
    /// among the last to end, a limit was in the way, and the last of the unit's own queue count too.
    fn in_the_way(&mut self, place: &Place, last_to_end: usize) -> Vec<Ending> {
        let own = Vec::from_iter(self.cluster.reserved_for(&self.unit.key).map(|it| it.uid.clone()));
        for uid in own.iter().chain(&place.victims) {
            self.cluster.take(uid);
        }
        let nodes = BTreeSet::from_iter(place.placements.iter().map(|it| &it.node));
        let mut needed = Vec::new();
        for (index, (pod, _)) in
            self.gone.iter().enumerate().rev().filter(|(_, it)| nodes.contains(&it.0.node))
        {
            let fits = self
                .cluster
                .id(&pod.node)
                .is_some_and(|id| self.cluster.check_free(id, &pod.requests, |_| true).is_ok());
            if fits {
                self.cluster.apply(Change::Occupant(pod.clone()));
            } else {
                needed.push(index);
            }
        }
        let queues = self.cluster.queues();
        let has_limit = |key: &Name| queues.get(key).is_some_and(|queue| !queue.limit.is_empty());
        let is_limited = self.unit.queue().is_some_and(|own| queues.path(own).any(has_limit));
        if needed.iter().all(|&index| index < last_to_end) && is_limited {
            let queue_of = |index: usize| derived_labels::queue_of(&self.gone[index].0.pod_info()?.labels);
            needed
                .extend((last_to_end..self.gone.len()).filter(|&index| queue_of(index) == self.unit.queue()));
        }
        let mut jobs = Vec::from_iter(needed.into_iter().filter_map(|index| self.ending(&self.gone[index])));
        let by_end = |it: &Ending| (it.end.is_none(), it.end);
        jobs.sort_by_key(|it| (it.job.clone(), Reverse(by_end(it))));
        jobs.dedup_by_key(|it| it.job.clone());
        jobs.sort_by_key(by_end);
        jobs
    }

    fn ending(&self, (occupant, end): &(Occupant, Option<i64>)) -> Option<Ending> {
        let pod = occupant.pod_info()?;
        let job = if pod.gang.is_empty() {
            format!("pod/{}/{}", pod.namespace, pod.name).into()
        } else {
            pod.gang.clone()
        };
        Some(Ending {
            job,
            owner: pod.job(),
            end: *end,
            is_overdue: end.is_none() && pod.end(self.now).is_some(),
        })
    }
}
