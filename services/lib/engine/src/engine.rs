//! Decides a unit: on free capacity first, then on reservations that it outranks or ends in time for, then by preemption.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use ullage_model::{
    Cluster, Name, NodeResources, OverLimit, Place, Placement, PodCountCache, Share, Transaction, Unit,
    UsableReservations, Violation, Wait, WaitReason,
};

use crate::{
    Advice, DefaultScores, Domain, LoadAware, Plugins, Policy, Refusal, Shortage, Work, claims,
    cycle::{Attempt, Cycle},
    effort::StepCounter,
    explain,
    load::NodeLoads,
    nearest::{is_usable, nearest},
    preempt::{self, RecentCosts},
    queued::{self, Grounds},
    ranking::Rankings,
    reservations::{remove_reservation, remove_reservations},
    scoring::Scoring,
    share::{is_indifferent, own_domains},
    subgroups::Subgroups,
};

const CUT_OFF: &str = "; the search was cut off at its limit, so a placement may exist";

/// One search for pods to move takes about 30 ms at most, since a unit may need several.
const STEPS_FOR_MOVES: u64 = 300_000;

const CLEARING: &str = "waiting for Kubernetes to clear the ResourceClaims of pods that have gone";
/// Another unit may get those devices, and this one must then look for victims.
const CLEARING_TIME: Duration = Duration::from_secs(1);

/// Decides where units go, one at a time.
///
/// An engine caches node rankings, pod counts and preemption costs between units. They catch up with whichever
/// cluster it is given, so it is fastest when that is always the same one.
pub struct Engine {
    policy: Scoring,
    plugins: Plugins,
    rankings: Rankings,
    counter: PodCountCache,
    costs: RecentCosts,
    share: Option<Share>,
    max_steps: Option<u64>,
    last_work: Work,
}

impl Engine {
    /// An engine that scores by `policy` and runs `plugins` for each unit. It has no
    /// [default scores](Self::with_default_scores).
    pub fn new(policy: impl Into<Policy>, plugins: Plugins) -> Self {
        Self {
            policy: Scoring::new(policy.into()),
            plugins,
            rankings: Rankings::default(),
            counter: PodCountCache::default(),
            costs: RecentCosts::default(),
            share: None,
            max_steps: None,
            last_work: Work::default(),
        }
    }

    /// The same engine, with these scores for the pods that do not ask for any.
    #[must_use]
    pub fn with_default_scores(mut self, defaults: DefaultScores) -> Self {
        self.policy.defaults = defaults;
        self.rankings = Rankings::default();
        self
    }

    /// The same engine, keeping pods off the nodes that use much of their CPU or memory.
    #[must_use]
    pub fn with_load_aware(mut self, settings: Option<LoadAware>) -> Self {
        self.policy.loads = settings.map(NodeLoads::new);
        self.rankings = Rankings::default();
        self.costs = RecentCosts::default();
        self
    }

    /// From now on, tries this share of the cluster first.
    pub fn set_share(&mut self, share: Option<Share>) {
        self.share = share;
    }

    /// From now on, cuts each unit's search off after this many [steps](Work::steps), if its own limit is higher.
    /// A unit's first attempt on free capacity is always completed.
    pub fn set_max_steps(&mut self, steps: Option<u64>) {
        self.max_steps = steps;
    }

    /// The work that the last unit took.
    pub fn last_work(&self) -> Work {
        self.last_work
    }

    /// Places at least the needed members of `unit`, none of which may be in `cluster` yet. `advice` has one
    /// entry for each [advised plugin](Plugins::push_advised), in order.
    ///
    /// The first domain that fits every member wins, or else the one that fits the most. Unless there are victims,
    /// the placed members stay in `cluster` as assumed pods, so that the next unit sees them. Nothing else changes.
    pub fn place(&mut self, unit: &Unit, advice: Vec<Advice>, cluster: &mut Cluster) -> Result<Place, Wait> {
        self.schedule(unit, advice, cluster).0
    }

    /// Like [`place`](Self::place), but also says what the unit lacks if it does not fit in free capacity.
    pub fn explain(
        &mut self,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &mut Cluster,
    ) -> (Result<Place, Wait>, Option<Shortage>) {
        self.schedule(unit, advice, cluster)
    }

    /// The placement with the fewest victims among the pods with these UIDs. `cluster` is left as it was.
    pub(crate) fn place_instead_of(
        &mut self,
        movable: Arc<BTreeSet<Name>>,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &mut Cluster,
    ) -> Option<Place> {
        if let Some(loads) = &mut self.policy.loads {
            loads.catch_up(unit, cluster);
        }
        let (unit, None) = queued::within_limits(unit, cluster) else { return None };
        let usable = unit.usable_reservations(cluster);
        let mut cluster = Transaction::new(cluster);
        remove_reservations(&usable, &mut cluster);
        let domains = self.plugins.domains(&unit, advice, &cluster).ok()?;
        let effort = StepCounter::new(&unit, Some(STEPS_FOR_MOVES));
        let mut cycle =
            Cycle::new(&unit, &self.policy, &mut self.rankings, &mut self.counter, effort, &cluster);
        cycle.movable = Some(movable);
        // The cached costs are those of preemption.
        let costs = &mut RecentCosts::default();
        let (attempt, victims) =
            Subgroups::new(&cycle, &cluster).preempt(&mut cycle, costs, &domains, &mut cluster)?;
        Some(Place { victims, ..to_place(&cycle, &attempt, &cluster).ok()? })
    }

    /// Decides a unit. A gang that would have to wait or preempt is tried with its later alternatives of devices too.
    fn schedule(
        &mut self,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &mut Cluster,
    ) -> (Result<Place, Wait>, Option<Shortage>) {
        if !claims::needs_devices(unit) {
            return self.run_cycle(unit, advice, cluster);
        }
        self.learn_from(unit, cluster);
        let preferred = self.run_cycle(unit, advice.clone(), cluster);
        if preferred.0.as_ref().is_ok_and(|place| place.victims.is_empty()) {
            return preferred;
        }
        let mut work = self.last_work;
        let modest = claims::more_modest(unit, cluster).find_map(|unit| {
            let outcome = self.run_cycle(&unit, advice.clone(), cluster);
            work.steps += self.last_work.steps;
            outcome.0.is_ok().then_some(outcome)
        });
        self.last_work = work;
        modest.unwrap_or(preferred)
    }

    /// Adds the unit to the mix. Where no device plugin offers GPUs, the class that most pods claim counts as GPUs.
    fn learn_from(&mut self, unit: &Unit, cluster: &Cluster) {
        if self.rankings.devices.observe(unit) {
            let has_plugin = cluster.nodes().any(|(id, _)| cluster.has_own(id, &self.policy.gpu_resource));
            let claimed = self.rankings.devices.commonest_resource().filter(|_| !has_plugin);
            if std::mem::replace(&mut self.policy.claimed_gpus, claimed) != self.policy.claimed_gpus {
                self.rankings.clear();
            }
        }
    }

    /// The scheduling cycle of one unit.
    fn run_cycle(
        &mut self,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &mut Cluster,
    ) -> (Result<Place, Wait>, Option<Shortage>) {
        if let Some(loads) = &mut self.policy.loads {
            loads.catch_up(unit, cluster);
        }
        let (unit, over_limit) = queued::within_limits(unit, cluster);
        let (unit, usable) = (&*unit, unit.usable_reservations(cluster));
        let mut cluster = Transaction::new(cluster);
        let effort = StepCounter::new(unit, self.max_steps);
        let cycle = Cycle::new(unit, &self.policy, &mut self.rankings, &mut self.counter, effort, &cluster);
        let mut unit_search = UnitSearch {
            subgroups: Subgroups::new(&cycle, &cluster),
            cycle,
            plugins: &mut self.plugins,
            costs: &mut self.costs,
            usable,
            over_limit,
            shortage: None,
        };
        // A plugin's domains and a subgroup's are in an order of preference, which a share must not override.
        let has_own_order =
            advice.iter().any(|advice| !advice.domains.is_empty()) || unit_search.subgroups.has_topology();
        let share = if has_own_order || unit_search.over_limit.is_some() { None } else { self.share };
        remove_reservation(&unit.key, &mut cluster);
        let mut outcome = unit_search.decide(advice, share, &mut cluster);
        self.last_work = unit_search.cycle.effort.work();
        if let (Err(wait), Some(loads)) = (&mut outcome, &self.policy.loads) {
            let may_preempt = || preempt::has_candidates(unit, &cluster) || unit.may_take_back(&cluster);
            loads.add_retry(wait, unit, may_preempt, &self.policy, &cluster);
        }
        match &mut outcome {
            Ok(place) if place.victims.is_empty() => cluster.commit(),
            Err(wait) if self.last_work.is_cut_off => wait.message.push_str(CUT_OFF),
            _ => {}
        }
        (outcome, unit_search.shortage)
    }
}

/// Takes one unit through the stages of a decision.
struct UnitSearch<'a> {
    cycle: Cycle<'a>,
    subgroups: Subgroups<'a>,
    plugins: &'a mut Plugins,
    costs: &'a mut RecentCosts,
    usable: UsableReservations<'a>,
    /// The limit that the unit's minimum is over, so that it needs victims even if it fits.
    over_limit: Option<OverLimit>,
    /// Why the last choice of a domain failed.
    shortage: Option<Shortage>,
}

impl UnitSearch<'_> {
    /// The members of a placement without victims are left assumed in `cluster`.
    fn decide(
        &mut self,
        advice: Vec<Advice>,
        share: Option<Share>,
        cluster: &mut Transaction,
    ) -> Result<Place, Wait> {
        let unit = self.cycle.unit;
        let mut domains = self.plugins.domains(unit, advice.clone(), cluster)?;
        let is_spread = share.is_some() && self.is_spread_anywhere(&domains);
        if is_spread && let Some(attempt) = self.try_nodes_of(share, &domains, cluster) {
            return to_place(&self.cycle, &attempt, cluster);
        }
        let own = share.map(|share| own_domains(share, &domains, unit, cluster)).unwrap_or_default();
        if !is_spread && let Some(attempt) = self.try_own_share(&own, cluster) {
            return to_place(&self.cycle, &attempt, cluster);
        }

        let mut chosen = self.choose(&domains, cluster);
        let lacks_capacity = match &chosen {
            Ok(attempt) => attempt.assignments.len() < unit.members.len(),
            Err(wait) => wait.reason != WaitReason::Refused,
        };
        // Before any reservation is removed, because the cache judges standings with them all.
        let grounds = (chosen.is_err() || self.over_limit.is_some()).then(|| {
            cluster.forget_assumed();
            Grounds::of(unit, cluster)
        });
        if lacks_capacity && self.usable.all(cluster).next().is_some() {
            cluster.forget_assumed();
            remove_reservations(&self.usable, cluster);
            self.shortage = None;
            domains = self.plugins.domains(unit, advice.clone(), cluster)?;
            chosen = self.choose_again(chosen.ok(), &domains, cluster);
        }
        let (mut wait, fitting) = match (chosen, &self.over_limit) {
            (Err(wait), _) if wait.reason == WaitReason::Refused => return Err(wait),
            (Ok(attempt), None) => return to_place(&self.cycle, &attempt, cluster),
            (Err(wait), None) => match self.backfill(advice, cluster) {
                Some(place) => return Ok(place),
                None => (wait, None),
            },
            (chosen, Some(over)) => {
                cluster.forget_assumed();
                let fitting =
                    chosen.ok().map(|attempt| to_place(&self.cycle, &attempt, cluster)).transpose()?;
                (queued::wait_for_limit(over), fitting)
            }
        };

        if self.over_limit.is_none() && self.fits_once_claims_are_cleared(&domains, cluster) {
            return Err(Wait { message: CLEARING.into(), retry_after: Some(CLEARING_TIME), ..wait });
        }
        let all_domains = [&own[..], &domains].concat();
        let search =
            VictimSearch { domains: &all_domains, fitting, is_over_limit: self.over_limit.is_some() };
        let Grounds { unit: part, take_backs } = grounds.unwrap_or_else(|| Grounds::of(unit, cluster));
        let searched = Vec::from_iter(take_backs.iter().filter(|it| it.least_cost().is_some()));
        for &take_back in &searched {
            let mut cycle = self.cycle.for_part(&part, cluster);
            cycle.take_back = Some(take_back.clone());
            let subgroups = Subgroups::new(&cycle, cluster);
            if let Some(place) = search.run(&mut cycle, &subgroups, self.costs, cluster)? {
                return Ok(place);
            }
        }
        if preempt::has_candidates(unit, cluster) {
            // A search for other queues' pods on all nodes has had these victims too.
            if searched.iter().all(|it| it.pool().is_some())
                && let Some(place) = search.run(&mut self.cycle, &self.subgroups, self.costs, cluster)?
            {
                return Ok(place);
            }
            wait.message.extend(preempt::describe_obstacles(&self.cycle, &domains, cluster));
        }
        if let Some(take_back) = take_backs.last() {
            wait.message.extend(preempt::describe_lenders(&self.cycle, take_back, cluster));
        }
        if unit.is_starving {
            self.cycle.effort = self.cycle.effort.renewed();
            wait.reserve = self.subgroups.reserve(&mut self.cycle, self.costs, &domains, cluster);
        }
        Err(wait)
    }

    /// Tries the unit on the reservations of the starving units that it ends in time for. Its members are left assumed.
    fn backfill(&mut self, advice: Vec<Advice>, cluster: &mut Transaction) -> Option<Place> {
        let unit = self.cycle.unit;
        let latest = cluster.backfill_dates().values().max()?;
        let end = unit.backfill_end(cluster.date()).filter(|end| end <= latest)?;
        let usable = unit.usable_reservations(cluster).with_backfill(Some(end));
        let mut dry_run = cluster.nested();
        remove_reservations(&usable, &mut dry_run);
        let domains = self.plugins.domains(unit, advice, &dry_run).ok()?;
        let shortage = self.shortage.take();
        let Some(attempt) = self.choose(&domains, &mut dry_run).ok().filter(|it| it.to_reserve.is_empty())
        else {
            self.shortage = shortage;
            return None;
        };
        let place = to_place(&self.cycle, &attempt, &dry_run).ok()?;
        dry_run.commit();
        Some(place)
    }

    /// Whether a unit that could preempt need not, because Kubernetes is about to clear the claims of pods that have gone.
    /// If not, their devices stay free in `cluster` for the search for victims.
    fn fits_once_claims_are_cleared(&mut self, domains: &[Domain], cluster: &mut Transaction) -> bool {
        let unit = self.cycle.unit;
        if !claims::needs_devices(unit)
            || !preempt::has_candidates(unit, cluster) && !unit.may_take_back(cluster)
            || !cluster.free_unused_claims()
        {
            return false;
        }
        let shortage = self.shortage.take();
        let fits = self.choose(domains, &mut cluster.nested()).is_ok();
        self.shortage = shortage;
        fits
    }

    /// Whether the unit is replicas that are spread by default, and that would be as well off on any node.
    fn is_spread_anywhere(&self, domains: &[Domain]) -> bool {
        let Cycle { unit, policy, .. } = self.cycle;
        matches!(domains, [Domain { nodes: None, .. }])
            && is_indifferent(unit)
            && unit.members.iter().all(|member| policy.spread_from(unit, member).is_some())
    }

    /// Tries the unit on the nodes of `share` without listing them, since each node of a list is given a spread score.
    fn try_nodes_of(
        &mut self,
        share: Option<Share>,
        domains: &[Domain],
        cluster: &mut Transaction,
    ) -> Option<Attempt> {
        self.cycle.share = share;
        let attempt = self.try_own_share(domains, cluster);
        self.cycle.share = None;
        attempt
    }

    /// The first attempt in `domains` that places the whole unit. Its members are left assumed.
    fn try_own_share(&mut self, domains: &[Domain], cluster: &mut Transaction) -> Option<Attempt> {
        for domain in domains.iter().filter(|domain| domain.load <= 1.0) {
            let attempt = self.attempt_whole(domain, cluster);
            if attempt.is_whole(self.cycle.unit) {
                // A gang's topology decides before any score does.
                if self.cycle.unit.affinity.has_topology()
                    || !self.cycle.takes_gpu_node_needlessly(&attempt, cluster)
                {
                    return Some(attempt);
                }
                cluster.forget_assumed();
            }
            if !self.cycle.effort.may_continue() {
                break;
            }
        }
        None
    }

    /// Tries the unit in `domain`. Its members are left assumed only if the attempt [is whole](Attempt::is_whole).
    fn attempt_whole(&mut self, domain: &Domain, cluster: &mut Transaction) -> Attempt {
        let mut dry_run = cluster.nested();
        let attempt = self.subgroups.attempt(&mut self.cycle, self.costs, domain, &mut dry_run);
        if attempt.is_whole(self.cycle.unit) {
            dry_run.commit();
        }
        attempt
    }

    /// The best attempt in any of `domains`. Its members are left assumed.
    fn choose(&mut self, domains: &[Domain], cluster: &mut Transaction) -> Result<Attempt, Wait> {
        let quality = |attempt: &Attempt| (attempt.assignments.len(), !attempt.is_fragmented);
        let mut best: Option<Attempt> = None;
        let mut failed: Option<(Attempt, &Domain)> = None;
        for (tried, domain) in domains.iter().filter(|domain| domain.load <= 1.0).enumerate() {
            if tried > 0 && !self.cycle.effort.may_continue() {
                break;
            }
            let attempt = self.attempt_whole(domain, cluster);
            if attempt.is_whole(self.cycle.unit) {
                return Ok(attempt);
            }
            if attempt.is_viable() {
                if best.as_ref().is_none_or(|best| quality(&attempt) > quality(best)) {
                    best = Some(attempt);
                }
            } else {
                failed = Some(self.nearer(failed, (attempt, domain), cluster));
            }
        }
        if let Some(attempt) = best {
            self.cycle.assume_all(&attempt.assignments, cluster);
            return Ok(attempt);
        }
        // This one fails too, but trying it tells the user how near the gang came.
        if let Some(domain) = nearest(&mut self.cycle, domains.iter().filter(|it| it.load > 1.0), cluster)
            && (failed.is_none() || self.cycle.effort.may_continue())
        {
            let attempt = self.attempt_whole(domain, &mut cluster.nested());
            failed = Some(self.nearer(failed, (attempt, domain), cluster));
        }
        let Some((attempt, domain)) = failed else {
            return Err(explain::refusal(
                self.cycle.unit,
                "",
                Refusal::NoFit("there are no nodes to try".into()),
            ));
        };
        let mut dry_run = cluster.nested();
        self.cycle.assume_all(&attempt.assignments, &mut dry_run);
        let (wait, shortage) =
            self.subgroups.shortage(&mut self.cycle, self.costs, &attempt, domain, &mut dry_run);
        self.shortage = Some(shortage);
        Err(wait)
    }

    /// Which of two failed attempts to report. On a tie the later domain is the wider one.
    fn nearer<'d>(
        &self,
        earlier: Option<(Attempt, &'d Domain)>,
        later: (Attempt, &'d Domain),
        cluster: &Cluster,
    ) -> (Attempt, &'d Domain) {
        let distance = |(attempt, domain): &(Attempt, &Domain)| {
            (attempt.missing.members, !is_usable(&self.cycle, domain, cluster))
        };
        earlier.filter(|earlier| distance(earlier) < distance(&later)).unwrap_or(later)
    }

    /// Chooses with other units' reservations removed. The attempt on free capacity wins unless this places more.
    fn choose_again(
        &mut self,
        on_free_capacity: Option<Attempt>,
        domains: &[Domain],
        cluster: &mut Transaction,
    ) -> Result<Attempt, Wait> {
        let chosen = self.choose(domains, cluster);
        let placed = chosen.as_ref().map_or(0, |attempt| attempt.assignments.len());
        match on_free_capacity {
            Some(attempt) if attempt.assignments.len() >= placed => {
                cluster.forget_assumed();
                self.cycle.assume_all(&attempt.assignments, cluster);
                Ok(attempt)
            }
            _ => chosen,
        }
    }
}

/// One search for victims, which is run for each ground that the unit has.
struct VictimSearch<'a> {
    domains: &'a [Domain],
    /// Nodes on which the unit fits as they are.
    fitting: Option<Place>,
    is_over_limit: bool,
}

impl VictimSearch<'_> {
    /// The members of a placement without victims are left assumed.
    fn run<'u>(
        &self,
        cycle: &mut Cycle<'u>,
        subgroups: &Subgroups<'u>,
        costs: &mut RecentCosts,
        cluster: &mut Transaction,
    ) -> Result<Option<Place>, Wait> {
        let pool = cycle.take_back.as_ref().and_then(|it| it.pool());
        let on_pool = pool.map(|pool| queued::domains_on(pool, self.domains, cluster));
        let mut place = match self.fitting.as_ref().filter(|_| on_pool.is_none()) {
            Some(place) => place.clone(),
            None => {
                let domains = on_pool.as_deref().unwrap_or(self.domains);
                let Some((attempt, victims)) = subgroups.preempt(cycle, costs, domains, cluster) else {
                    return Ok(None);
                };
                if victims.is_empty() && !self.is_over_limit {
                    cycle.assume_all(&attempt.assignments, cluster);
                }
                Place { victims, ..to_place(cycle, &attempt, cluster)? }
            }
        };
        if self.is_over_limit {
            let request = cycle.unit.whole_queue_request(cluster.queues()).unwrap_or_default();
            match preempt::with_victims_for_limits(cycle, &request, place.victims, cluster) {
                // With none, the unit only has to wait for pods that are terminating.
                Some(victims) if !victims.is_empty() => place.victims = victims,
                _ => return Ok(None),
            }
        }
        // Reprieves can make a plan unfair, if pods that were judged together no longer go together.
        let is_fair = cycle.unit.queue().is_none()
            || cycle.preemptor().check_victims(&place.victims, std::iter::empty(), cluster).is_ok();
        Ok(is_fair.then_some(place))
    }
}

/// Turns an attempt into a decision. Fails if no plugin has kept the attempt to the gang's affinity.
fn to_place(cycle: &Cycle, attempt: &Attempt, cluster: &Cluster) -> Result<Place, Wait> {
    let name = |id| cluster.node(id).map(|node| node.name.clone()).unwrap_or_default();
    let placements: Vec<_> = attempt
        .assignments
        .iter()
        .map(|it| Placement { uid: cycle.member(it).uid.clone(), node: name(it.node) })
        .collect();
    let reserve: Vec<_> = attempt
        .to_reserve
        .iter()
        .map(|(&id, resources)| NodeResources { node: name(id), resources: resources.clone() })
        .collect();
    let nodes = placements.iter().map(|it| &it.node).chain(reserve.iter().map(|it| &it.node));
    let unmet = match cycle.unit.check_affinity(nodes, cluster) {
        Ok(()) => return Ok(Place { placements, reserve, victims: Vec::new() }),
        Err(Violation::NotSelected(_)) => "a node selector",
        Err(_) => "a required topology",
    };
    let why = format!("the group has {unmet}, and this plugin is not enabled");
    Err(explain::refusal(cycle.unit, "JobLevelAffinity", Refusal::Refused(why)))
}
