//! Decides a unit: free room first, then others' reserved room, then preemption.

use ullage_model::{
    Change, Cluster, Name, NodeResources, Occupant, Place, Placement, Share, Unit, Wait, WaitReason,
};

use crate::{
    Advice, Domain, Plugins, Policy, Refusal, Shortage, Work,
    cycle::{Attempt, Cycle, EngineState},
    effort::Effort,
    explain, preempt,
    share::own_domains,
    starving,
};

const CUT_OFF: &str = "; the search was cut off at its limit, so a placement may exist";

/// Decides where units go.
pub struct Engine {
    state: EngineState,
    plugins: Plugins,
    share: Option<Share>,
    max_steps: Option<u64>,
    last_work: Work,
}

impl Engine {
    /// An engine that scores by `policy` and runs `plugins` for each unit.
    pub fn new(policy: impl Into<Policy>, plugins: Plugins) -> Self {
        let (rankings, counter, costs) = Default::default();
        let state = EngineState { policy: policy.into(), rankings, counter, costs };
        Self { state, plugins, share: None, max_steps: None, last_work: Work::default() }
    }

    /// From now on, tries this share of the cluster first.
    pub fn set_share(&mut self, share: Option<Share>) {
        self.share = share;
    }

    /// From now on, cuts each unit's search off after so many [steps](Work::steps), if that is sooner than it would.
    /// A unit's first attempt on free capacity is always completed.
    pub fn set_max_steps(&mut self, steps: Option<u64>) {
        self.max_steps = steps;
    }

    /// What the last unit took.
    pub fn last_work(&self) -> Work {
        self.last_work
    }

    /// Places at least the needed members of `unit`, none of which may be in `cluster` yet. `advice` has one
    /// entry for each [advised plugin](Plugins::push_advised), in order.
    ///
    /// The first domain that holds every member wins, else the one that holds the most. Unless there are victims,
    /// the placed members stay in `cluster` as holds, so that the next unit sees them. Nothing else is changed.
    pub fn place(&mut self, unit: &Unit, advice: Vec<Advice>, cluster: &mut Cluster) -> Result<Place, Wait> {
        self.explain(unit, advice, cluster).0
    }

    /// As [`place`](Self::place), and with what the unit lacks if free room does not hold it.
    pub fn explain(
        &mut self,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &mut Cluster,
    ) -> (Result<Place, Wait>, Option<Shortage>) {
        let effort = Effort::new(unit, self.max_steps);
        let (mut cycle, mut lifted) = (Cycle::new(unit, &mut self.state, effort, cluster), Vec::new());
        // A plugin's domains are in its own order of preference.
        let share = self.share.filter(|_| advice.iter().all(|advice| advice.domains.is_empty()));
        remove_reservation(&unit.key, &mut lifted, cluster);
        let mut outcome = decide(&mut cycle, &mut self.plugins, advice, share, &mut lifted, cluster);
        for occupant in lifted {
            cluster.apply(Change::Occupant(occupant));
        }
        self.last_work = cycle.effort.work();
        if let Err(wait) = &mut outcome
            && self.last_work.is_cut_off
        {
            wait.message.push_str(CUT_OFF);
        }
        (outcome, cycle.shortage)
    }
}

fn decide(
    cycle: &mut Cycle,
    plugins: &mut Plugins,
    advice: Vec<Advice>,
    share: Option<Share>,
    lifted: &mut Vec<Occupant>,
    cluster: &mut Cluster,
) -> Result<Place, Wait> {
    let unit = cycle.unit;
    let mut domains = plugins.domains(unit, advice.clone(), cluster)?;
    let own = share.map(|share| own_domains(share, &domains, unit, cluster)).unwrap_or_default();
    for domain in own.iter().filter(|domain| domain.load <= 1.0) {
        let attempt = cycle.attempt(domain, cluster);
        if is_whole(&attempt, unit) {
            return keep(cycle, &attempt, cluster);
        }
        cycle.forget(&attempt.assignments, cluster);
        if !cycle.effort.may_go_on() {
            break;
        }
    }
    let mut chosen = choose(cycle, &domains, cluster);
    let lacks_capacity = match &chosen {
        Ok(attempt) => attempt.assignments.len() < unit.members.len(),
        Err(wait) => wait.reason != WaitReason::Refused,
    };
    let usable = cluster.reservations().filter(|it| lacks_capacity && unit.may_take(it));
    let usable = Vec::from_iter(usable.map(|it| it.unit.clone()));
    if !usable.is_empty() {
        let on_free_capacity = chosen.ok().inspect(|attempt| cycle.forget(&attempt.assignments, cluster));
        usable.iter().for_each(|owner| remove_reservation(owner, lifted, cluster));
        cycle.shortage = None;
        domains = plugins.domains(unit, advice, cluster)?;
        chosen = choose(cycle, &domains, cluster);
        // Reserved room is taken only if more members are placed for it.
        let assignments = chosen.as_ref().map_or(&[][..], |attempt| &attempt.assignments);
        if let Some(attempt) =
            on_free_capacity.filter(|attempt| attempt.assignments.len() >= assignments.len())
        {
            cycle.forget(assignments, cluster);
            cycle.assume_all(&attempt.assignments, cluster);
            chosen = Ok(attempt);
        }
    }
    let mut wait = match chosen {
        Ok(attempt) => return keep(cycle, &attempt, cluster),
        Err(wait) if wait.reason == WaitReason::Refused => return Err(wait),
        Err(wait) => wait,
    };
    if preempt::has_candidates(unit, cluster)
        && let Some((attempt, victims)) = preempt::plan(cycle, &[&own[..], &domains].concat(), cluster)
    {
        if victims.is_empty() {
            cycle.assume_all(&attempt.assignments, cluster);
        }
        return keep(cycle, &attempt, cluster).map(|place| Place { victims, ..place });
    }
    if unit.is_starving {
        cycle.effort = cycle.effort.renewed();
        wait.reserve = starving::reserve(cycle, &domains, cluster);
    }
    Err(wait)
}

/// No other domain could do better.
fn is_whole(attempt: &Attempt, unit: &Unit) -> bool {
    attempt.is_viable() && attempt.assignments.len() == unit.members.len() && !attempt.is_fragmented
}

/// The best attempt, whose seats are held.
fn choose(cycle: &mut Cycle, domains: &[Domain], cluster: &mut Cluster) -> Result<Attempt, Wait> {
    let (mut best, mut nearest) = (None::<Attempt>, None::<(Attempt, &Domain)>);
    let possible = domains.iter().filter(|domain| domain.load <= 1.0);
    // Trying it fails, and so tells the user how near the gang came.
    let least_short =
        domains.iter().rev().filter(|domain| domain.load > 1.0).min_by(|a, b| a.load.total_cmp(&b.load));
    let merit = |attempt: &Attempt| (attempt.assignments.len(), !attempt.is_fragmented);
    for (tried, domain) in possible.chain(least_short).enumerate() {
        if tried > 0 && !cycle.effort.may_go_on() {
            break;
        }
        let attempt = cycle.attempt(domain, cluster);
        if is_whole(&attempt, cycle.unit) {
            return Ok(attempt);
        }
        cycle.forget(&attempt.assignments, cluster);
        if attempt.is_viable() {
            best = best.filter(|best| merit(best) >= merit(&attempt)).or(Some(attempt));
        } else if nearest.as_ref().is_none_or(|(other, _)| attempt.missing.members <= other.missing.members) {
            // On a tie the later domain is the wider, which is the one that matters.
            nearest = Some((attempt, domain));
        }
    }
    match (best, nearest) {
        (Some(attempt), _) => {
            cycle.assume_all(&attempt.assignments, cluster);
            Ok(attempt)
        }
        (None, Some((attempt, domain))) => {
            cycle.assume_all(&attempt.assignments, cluster);
            let wait = explain::shortage(cycle, &attempt, domain, cluster);
            cycle.forget(&attempt.assignments, cluster);
            Err(wait)
        }
        (None, None) => {
            Err(explain::refusal(cycle.unit, "", Refusal::NoFit("there are no nodes to try".into())))
        }
    }
}

/// Takes out the room that is reserved for `owner`.
fn remove_reservation(owner: &Name, lifted: &mut Vec<Occupant>, cluster: &mut Cluster) {
    let uids: Vec<_> = cluster.reserved_for(owner).map(|kept| kept.uid.clone()).collect();
    lifted.extend(uids.iter().filter_map(|uid| cluster.take(uid)));
}

/// Turns an attempt into a decision, unless no plugin kept it to the gang's affinity.
fn keep(cycle: &Cycle, attempt: &Attempt, cluster: &mut Cluster) -> Result<Place, Wait> {
    let name = |id| cluster.node(id).map(|node| node.name.clone()).unwrap_or_default();
    let placements: Vec<_> = attempt
        .assignments
        .iter()
        .map(|assignment| Placement {
            uid: cycle.member(assignment).uid.clone(),
            node: name(assignment.node),
        })
        .collect();
    let reserve: Vec<_> = attempt
        .kept
        .iter()
        .map(|(&id, resources)| NodeResources { node: name(id), resources: resources.clone() })
        .collect();
    let nodes =
        placements.iter().map(|placement| &placement.node).chain(reserve.iter().map(|on_node| &on_node.node));
    if cycle.unit.check_affinity(nodes, cluster).is_err() {
        cycle.forget(&attempt.assignments, cluster);
        let why = "the group has a required topology or a node selector, and this plugin is not enabled";
        return Err(explain::refusal(cycle.unit, "JobLevelAffinity", Refusal::Refused(why.into())));
    }
    Ok(Place { placements, reserve, victims: Vec::new() })
}
