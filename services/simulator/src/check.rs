//! Watches a simulation for broken rules.
//!
//! It reads the modelled API server's objects and what the leader publishes, and does its own arithmetic. Nothing here
//! or below uses Ullage's crates.

mod claims;
mod fit;
mod leader;
mod limits;
mod plan;
mod replacement;
mod safety;
mod times;
mod tree;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    time::Duration,
};

use serde::Serialize;

pub(crate) use self::leader::{Plan, Published, Reserved};
use self::{
    claims::Claims,
    fit::{Occupancy, Waiting},
    leader::{Commit, LeaderView},
    plan::Accepted,
    replacement::Replacements,
    tree::Tree,
};
use crate::{
    Options, QueuePreemption,
    objects::{Change, Objects, Phase, Pod},
    scenario::Kind,
};

const MAX_VIOLATIONS: usize = 10;
/// Longer than any backoff, and than a victim whose eviction was refused is excluded.
const AT_REST: Duration = Duration::from_secs(100);
/// While starving gangs reserve capacity one after another, each waiting pod may cause this many decisions and requests
/// in [`AT_REST`].
const WORK_PER_WAITING_POD: usize = 20;
/// Longer than any backoff.
const AFTER_FAULT: Duration = Duration::from_secs(65);
/// Longer than a change takes to reach the leader and a request to come back, with every retry.
const LAG: Duration = Duration::from_secs(10);
/// Time enough to complete a gang or evict it.
const PARTIAL_GANG_DEADLINE: Duration = Duration::from_secs(150);
/// The longest that a node or an owner backs off after a kubelet's rejection, or a unit after the other scheduler has
/// taken what its victims freed.
const AFTER_CONFLICT: Duration = Duration::from_secs(300);
/// From this many rejections an owner's pods preempt nobody, for [`WITHOUT_PREEMPTION`] more.
const REJECTIONS_BEFORE_BLAME: u32 = 4;
const WITHOUT_PREEMPTION: Duration = Duration::from_secs(600);
/// Evictions must have stopped this long after the last pod finished or a user did anything.
const CONVERGENCE_DEADLINE: Duration = Duration::from_secs(900);

/// How often a unit preempts in vain before it leaves the other scheduler's pods alone.
const ATTEMPTS_BESIDE_OTHER_SCHEDULER: u32 = 3;

/// What must hold in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum Rule {
    /// No node is given more than it has.
    Capacity,
    /// No pod is bound against its node selector, its anti-affinity, its volume, its gang's rack or a cordon.
    Constraint,
    /// A gang is assumed whole or not at all, and is not left running below its minimum.
    Gang,
    /// A running gang's failed member leaves its capacity to its replacement, and the rest of the gang is evicted only if
    /// it has asked for that.
    Replacement,
    /// Nobody is preempted but for a waiting pod: of a higher priority, or among queues by a plan that names the victim.
    /// Nobody is moved who has not opted in, or evicted as overdue who was not backfilled or is not overdue.
    Victim,
    /// No bind takes a queue past its limit or goes to a queue that takes no pods, and no pod that its queue could not
    /// take is `Unschedulable`.
    Limit,
    /// No commit takes what other queues have reserved.
    Reserved,
    /// Among queues, a preemptor's plan fits, and each of its victims is of a lower priority in the same queue, or has
    /// borrowed what the preemptor is due and has had its minimum run time.
    Reclaim,
    /// A unit within its queue's guarantee does not wait while borrowers could be evicted for it.
    Guarantee,
    /// What fits, or could fit by preemption, does not wait.
    Progress,
    /// Contested capacity goes to the highest priority, and then to the oldest. Among queues, it goes to one within its guarantee before one that is not.
    Order,
    /// Evictions reach a fixed point, the other scheduler's too.
    Convergence,
    /// A cluster that does not change causes no decision and no request, and has no reservation that nobody needs.
    Rest,
    /// Every message can be read.
    Protocol,
}

/// A rule that was broken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The virtual time, in milliseconds.
    pub millis: u64,
    /// How the rule was broken.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {:.3} s: {}", self.rule, self.millis as f64 / 1000.0, self.message)
    }
}

/// What is remembered of one workload.
#[derive(Clone, Default)]
struct History {
    /// When one of its pods or claims last changed in more than a condition.
    changed: Option<Duration>,
    /// When one of its pods last stopped waiting.
    waited: Option<Duration>,
    /// When one of its pods last stopped without having been evicted by Ullage.
    disturbed: Option<Duration>,
    /// When Ullage last evicted one of its pods.
    evicted: Option<Duration>,
    /// How many of its pods kubelets have rejected.
    rejections: u32,
    /// For a gang: it has had its minimum since it last had no member bound.
    was_whole: bool,
    /// For a gang: the same, without any doubt, and Ullage has not preempted it since.
    has_started: bool,
}

/// Follows the API server's objects and the leader's published state, and records each broken [`Rule`].
pub(crate) struct Checker {
    is_on: bool,
    /// The bound pods, as the API server has them.
    bound: Occupancy,
    leader: LeaderView,
    replacements: Replacements,
    tree: Tree,
    /// The earlier trees, each with when it was replaced.
    past_trees: Vec<(Tree, Duration)>,
    /// There has been a queue.
    has_queues: bool,
    queue_preemption: QueuePreemption,
    /// The victims of the plans that have been accepted.
    planned: BTreeSet<u64>,
    /// By preemptor: its plans that had victims of the other scheduler's.
    attempts: BTreeMap<u64, u32>,
    /// When a pod that waited at the last outside change last made one of its few such plans. Under a limit, pods make
    /// them one after another.
    last_attempt: Duration,
    /// By workload.
    histories: Vec<History>,
    /// The workloads that have a pod with no node, each with how many.
    waiting: BTreeMap<usize, usize>,
    /// The gangs that Ullage has left below their minimum, and since when.
    partial_gangs: BTreeMap<usize, Duration>,
    /// The pods that Ullage is evicting.
    victims: BTreeSet<u64>,
    /// When each cordoned node was cordoned.
    cordoned: BTreeMap<usize, Duration>,
    /// A gang that could never fit is tried once more, up to this long after the last change.
    max_recheck_delay: Duration,
    /// A request reaches the API server within this time of the change that it follows from.
    reaction: Duration,
    last_change: Duration,
    last_outside_change: Duration,
    last_work: Duration,
    /// The start of the current period at rest, and the decisions and requests in it.
    work_at_rest: (Duration, usize),
    last_fault: Option<Duration>,
    /// When Ullage and the other scheduler last wanted the same capacity.
    last_conflict: Option<Duration>,
    /// When Ullage last did something at rest while a pod said that it takes nothing back.
    last_pause: Option<Duration>,
    last_check: Duration,
    violations: Vec<Violation>,
}

fn is_within(then: Option<Duration>, time: Duration, now: Duration) -> bool {
    then.is_some_and(|then| now < then + time)
}

impl Checker {
    pub(crate) fn new(objects: &Objects, options: &Options) -> Self {
        let mut checker = Self {
            is_on: options.is_checked,
            bound: Occupancy::new(objects),
            leader: LeaderView::new(objects),
            replacements: Replacements::default(),
            tree: Tree::new(objects),
            past_trees: Vec::new(),
            has_queues: false,
            queue_preemption: options.queue_preemption,
            planned: BTreeSet::new(),
            attempts: BTreeMap::new(),
            last_attempt: Duration::ZERO,
            histories: Vec::new(),
            waiting: BTreeMap::new(),
            partial_gangs: BTreeMap::new(),
            victims: BTreeSet::new(),
            cordoned: BTreeMap::new(),
            max_recheck_delay: 16 * options.reserve_after,
            reaction: 3 * options.api_delay + 2 * options.tick,
            last_change: Duration::ZERO,
            last_outside_change: Duration::ZERO,
            last_work: Duration::ZERO,
            work_at_rest: (Duration::ZERO, 0),
            last_fault: None,
            last_conflict: None,
            last_pause: None,
            last_check: Duration::ZERO,
            violations: Vec::new(),
        };
        for change in objects.list() {
            checker.note_change(&change, objects, Duration::ZERO);
        }
        checker
    }

    pub(crate) fn violations(&self) -> &Vec<Violation> {
        &self.violations
    }

    pub(crate) fn violated(&mut self, rule: Rule, message: String, now: Duration) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(Violation { rule, millis: now.as_millis() as u64, message });
        }
    }

    /// Records an injected fault that lasts `until` then. Units may back off because of it.
    pub(crate) fn note_fault(&mut self, until: Duration) {
        self.last_fault = self.last_fault.max(Some(until));
        self.last_change = self.last_change.max(until);
    }

    pub(crate) fn note_change(&mut self, change: &Change, objects: &Objects, now: Duration) {
        if !self.is_on {
            return;
        }
        self.histories.resize(objects.controllers.len(), History::default());
        match change {
            Change::Node(index, node) => {
                self.last_outside_change = now;
                self.bound.set_cordoned(*index, node.is_cordoned);
                if node.is_cordoned {
                    self.cordoned.entry(*index).or_insert(now);
                } else {
                    self.cordoned.remove(index);
                }
            }
            Change::Pod { before, after } => {
                let state = |pod: &Pod| (pod.node, pod.phase, pod.is_terminating);
                if before.as_deref().map(state) == after.as_deref().map(state) {
                    return;
                }
                self.note_pod(before.as_deref(), after.as_deref(), objects, now);
            }
            Change::Queue(..) => {
                let last = std::mem::replace(&mut self.tree, Tree::new(objects));
                self.past_trees.push((last, now));
                self.has_queues = true;
                self.last_outside_change = now;
                self.last_change = self.last_change.max(now + self.tree.longest_min_runtime());
            }
            Change::Claim { workload, .. } => self.histories[*workload].changed = Some(now),
            Change::Budget { .. } | Change::Job { .. } | Change::Volume { .. } => {}
        }
        self.last_change = self.last_change.max(now);
    }

    /// What `violation` finds under the present tree, if it finds something under every tree of the last `lag`.
    fn under_every_tree(
        &self,
        lag: Duration,
        now: Duration,
        violation: impl Fn(&Tree) -> Option<String>,
    ) -> Option<String> {
        if !self.has_queues {
            return None;
        }
        let mut recent = self.past_trees.iter().filter(|(_, until)| now < *until + lag);
        violation(&self.tree).filter(|_| recent.all(|(tree, _)| violation(tree).is_some()))
    }

    /// Ullage is about to evict a pod that runs.
    pub(crate) fn note_eviction(&mut self, pod: &Pod, reason: &str, objects: &Objects, now: Duration) {
        if !self.is_on {
            return;
        }
        let (victim, is_preemption) = (objects.spec(pod.workload), reason == "Preempted");
        let has_started = std::mem::take(&mut self.histories[pod.workload].has_started);
        if let Some(why) = times::violation_in_eviction(pod, reason, objects, now) {
            self.violated(
                Rule::Victim,
                format!("pod {} of {} is evicted as {reason}, and {why}", pod.id, victim.name),
                now,
            );
        }
        let has_agreed = ["Moved", "OutlivedEstimate"].contains(&reason);
        if !is_preemption
            && !has_agreed
            && !victim.evicts_if_broken
            && (has_started || reason == "BrokenGang")
        {
            self.violated(Rule::Replacement, format!("{} ran, and is evicted as {reason}", victim.name), now);
        }
        self.replacements.forget(Some(pod.workload));
        let history = &self.histories[pod.workload];
        let is_gang_being_evicted =
            matches!(victim.kind, Kind::Gang { .. }) && is_within(history.evicted, LAG, now);
        // Among queues, priorities are checked with the plan.
        let above = if self.has_queues { i32::MIN } else { victim.priority };
        let could_be_for = |(workload, history): (usize, &History)| {
            let spec = objects.spec(workload);
            (self.waiting.contains_key(&workload) || is_within(history.waited, self.reaction, now))
                && spec.priority > above
                && !spec.never_preempts
        };
        let violation = if !is_preemption || is_gang_being_evicted {
            None
        } else if !self.histories.iter().enumerate().rev().any(could_be_for) {
            Some("no higher priority waits")
        } else if self.has_queues && !self.planned.contains(&pod.id) {
            Some("no plan names it")
        } else {
            let since = now.saturating_sub(self.reaction);
            (!self.leader.has_had_preemptor_above(above, since))
                .then_some("no higher priority has capacity reserved")
        };
        if let Some(why) = violation {
            self.violated(
                Rule::Victim,
                format!("pod {} of {} is preempted, and {why}", pod.id, victim.name),
                now,
            );
        }
        self.check_convergence(&victim.name, now);
        self.histories[pod.workload].evicted = Some(now);
        self.victims.insert(pod.id);
    }

    fn check_convergence(&mut self, victim: &str, now: Duration) {
        let since = self.last_outside_change.max(self.last_attempt).max(self.last_fault.unwrap_or_default());
        if now > since + CONVERGENCE_DEADLINE {
            self.violated(Rule::Convergence, format!("{victim} is still being evicted"), now);
        }
    }

    /// Ullage has made a decision or a request.
    pub(crate) fn note_work(&mut self, what: &str, objects: &Objects, now: Duration) {
        if !self.is_on {
            return;
        }
        self.last_work = now;
        if now < self.last_change + AT_REST {
            return;
        }
        // Starving units reserve capacity one after another, on a timer.
        let mut starving = self.waiting.keys().filter(|&&it| times::may_starve(objects.spec(it), objects));
        let may_reserve = starving.any(|&gang| {
            now < (self.last_change + AT_REST + self.max_recheck_delay).max(self.leader.last_recheck() + LAG)
                || fit::could_ever_start(gang, &self.bound, objects)
        });
        // A pause in taking back ends on a timer too.
        let mut reasons = objects.pods.values().filter_map(|pod| pod.unscheduled.as_ref());
        if reasons.any(|(_, message)| message.contains("takes nothing back for now")) {
            self.last_pause = Some(now);
        }
        let is_expected = may_reserve || is_within(self.last_pause, LAG, now);
        let (counted_since, count) = self.work_at_rest;
        self.work_at_rest = if now < counted_since + AT_REST { (counted_since, count + 1) } else { (now, 1) };
        if !is_expected || self.work_at_rest.1 > WORK_PER_WAITING_POD * self.waiting.values().sum::<usize>() {
            let since = self.last_change.as_secs();
            self.violated(Rule::Rest, format!("{what}, although nothing has changed since {since} s"), now);
        }
    }

    /// One change to what the leader publishes.
    pub(crate) fn see(&mut self, seen: Published, objects: &Objects, now: Duration) {
        if !self.is_on {
            return;
        }
        if let Some(commit) = self.leader.take_commit_before(&seen, objects) {
            self.check_commit(&commit, objects, now);
        }
        if let Some(plan) = self.leader.take_plan_before(&seen, objects) {
            let accepted =
                Accepted { plan: &plan, leader: &self.leader, mode: self.queue_preemption, objects, now };
            if let Some(why) = self.under_every_tree(self.reaction, now, |tree| accepted.violation(tree)) {
                let pod = plan.pods[0].0;
                let name = &objects.spec(self.leader.workload_of(pod)).name;
                self.violated(Rule::Reclaim, format!("pod {pod} of {name} preempts: {why}"), now);
            }
        }
        match seen {
            Published::Accepted(ref plan) if self.has_queues => self.note_plan(plan, objects, now),
            Published::Gone(pod) => self.replacements.note_gone(pod, self.leader.occupancy(), now),
            Published::Node { node, is_cordoned: true } => self.replacements.forget_node(node),
            Published::NewLeader => self.replacements.forget(None),
            _ => {}
        }
        self.leader.apply(seen, objects, now);
    }

    fn note_plan(&mut self, plan: &Plan, objects: &Objects, now: Duration) {
        self.planned.extend(&plan.victims);
        let is_foreign = |&pod| objects.spec(self.leader.workload_of(pod)).is_for_other_scheduler;
        if let Some(pod) = objects.pods.get(&plan.pods[0].0).filter(|_| plan.victims.iter().any(is_foreign)) {
            let attempts = self.attempts.entry(pod.id).or_default();
            *attempts += 1;
            if *attempts <= ATTEMPTS_BESIDE_OTHER_SCHEDULER && pod.created <= self.last_outside_change {
                self.last_attempt = now;
            }
        }
    }

    pub(crate) fn check_progress(&mut self, objects: &Objects, now: Duration) {
        let after_faults = |since: Duration| since.max(self.last_fault.unwrap_or_default());
        for (gang, _) in Vec::from_iter(
            self.partial_gangs.extract_if(.., |_, since| now > after_faults(*since) + PARTIAL_GANG_DEADLINE),
        ) {
            self.violated(Rule::Gang, format!("{} is left below its minimum", objects.spec(gang).name), now);
        }
        let is_at_rest = now > self.last_change + AT_REST && now > self.last_work + LAG;
        if !is_at_rest || self.last_check > self.last_work.max(self.last_change) {
            return;
        }
        self.last_check = now;
        let mut found = Vec::new();
        let reserved = self.leader.reserved();
        let units = Vec::from_iter(self.waiting.keys().flat_map(|&it| Waiting::of(it, &self.bound, objects)));
        let claims = Claims { tree: &self.tree, occupancy: &self.bound, reserved: &reserved, objects };
        let mut seen = HashSet::new();
        for unit in units.iter().filter(|unit| {
            unit.equivalence_key(objects).is_none_or(|equivalence_key| seen.insert(equivalence_key))
        }) {
            let (rule, how) = if claims.fits(unit) {
                (Rule::Progress, "fits")
            } else if unit.has_given_up_preempting(objects) {
                continue;
            } else if claims.could_preempt(unit) {
                (Rule::Progress, "could preempt")
            } else if self.queue_preemption != QueuePreemption::Off && claims.could_take_back(unit) {
                (Rule::Guarantee, "could take back what its queue has lent")
            } else {
                continue;
            };
            found.push((rule, format!("{} {how}, and waits", unit.describe(objects))));
        }
        found.extend(
            limits::wrongly_unschedulable(&self.tree, &units, &self.bound, objects)
                .map(|it| (Rule::Limit, it)),
        );
        for reservation in reserved {
            let is_for = |&workload: &usize| reservation.workload == Some(workload);
            if !reservation.is_for_starving || !self.waiting.keys().any(is_for) {
                found.push((Rule::Rest, format!("capacity is still reserved on node {}", reservation.node)));
            }
        }
        for (rule, message) in found {
            self.violated(rule, message, now);
        }
    }

    /// A pod has come, gone, been bound, or changed its phase.
    fn note_pod(&mut self, before: Option<&Pod>, after: Option<&Pod>, objects: &Objects, now: Duration) {
        let Some(pod) = after.or(before) else { return };
        let spec = objects.spec(pod.workload);
        let history = &mut self.histories[pod.workload];
        history.changed = Some(now);
        self.leader.note_pod(pod.id, pod.workload);
        let is_ours = !spec.is_for_other_scheduler;
        let [waited, waits] = [before, after].map(|pod| is_ours && pod.is_some_and(|pod| pod.node.is_none()));
        if waits && !waited {
            *self.waiting.entry(pod.workload).or_default() += 1;
        } else if waited && !waits {
            history.waited = Some(now);
            if let Some(count @ 2..) = self.waiting.remove(&pod.workload) {
                self.waiting.insert(pod.workload, count - 1);
            }
        }
        let [ran, runs] =
            [before, after].map(|pod| pod.is_some_and(|pod| pod.node.is_some() && pod.is_live()));
        let is_victim = ran && !runs && self.victims.remove(&pod.id);
        if ran && !runs && !is_victim {
            history.disturbed = Some(now);
        }
        let is_foreign_victim =
            pod.disruption_target.as_ref().is_some_and(|it| it.0 == "PreemptionByScheduler");
        if ran && !runs && pod.phase == Phase::Failed && history.has_started {
            self.replacements.note_failure(pod.id);
        }
        if ran && !runs && is_foreign_victim {
            history.evicted.get_or_insert(Duration::ZERO);
            self.check_convergence(&spec.name, now);
        } else if history.disturbed == Some(now) || history.evicted.is_none() && before.is_none() {
            self.last_outside_change = now;
        }
        let is_contested =
            |node| self.leader.reserved().iter().any(|it| it.node == node && it.is_for_preemptor);
        if waited && pod.is_rejected || !is_ours && !ran && runs && pod.node.is_some_and(is_contested) {
            // The other scheduler's victims come back as new pods, so this must not put off the convergence deadline.
            self.last_change = self.last_change.max(now + AFTER_CONFLICT);
            self.last_conflict = Some(now);
        }
        if waited && pod.is_rejected {
            let rejections = &mut self.histories[pod.workload].rejections;
            *rejections += 1;
            if *rejections >= REJECTIONS_BEFORE_BLAME {
                self.last_change = self.last_change.max(now + AFTER_CONFLICT + WITHOUT_PREEMPTION);
            }
        }

        match [before, after].map(|pod| pod.and_then(Pod::occupies)) {
            [None, Some(node)] => {
                let cordoned_since = self.cordoned.get(&node).copied();
                let violation = || {
                    let on_node =
                        safety::violation_in_bind(pod, node, &self.bound, cordoned_since, objects, now);
                    let in_queue =
                        |tree: &Tree| limits::violation_in_bind(tree, pod, node, &self.bound, objects);
                    let on_node = on_node.map(|(rule, why)| (rule, why.to_string()));
                    on_node.or_else(|| Some((Rule::Limit, self.under_every_tree(2 * LAG, now, in_queue)?)))
                };
                if before.is_some()
                    && let Some((rule, why)) = violation()
                {
                    self.violated(
                        rule,
                        format!("pod {} of {} is bound to node {node}: {why}", pod.id, spec.name),
                        now,
                    );
                }
                // The end of a minimum run time is a change too.
                self.last_change = self.last_change.max(now + self.tree.longest_min_runtime());
                self.bound.add(pod.id, pod.workload, node, objects);
            }
            [Some(_), None] => self.bound.remove(pod.id, objects),
            _ => {}
        }
        if let Kind::Gang { min_member, .. } = spec.kind
            && ran != runs
        {
            self.note_gang(pod.workload, min_member, objects, now);
        }
    }

    fn note_gang(&mut self, gang: usize, min_member: usize, objects: &Objects, now: Duration) {
        let history = &mut self.histories[gang];
        let running =
            self.bound.pods_of(gang).filter(|(id, _)| objects.pods.get(id).is_some_and(Pod::is_live)).count();
        let is_whole = running + objects.controllers[gang].succeeded.len() >= min_member;
        let is_ours = !history.was_whole || history.evicted == Some(now);
        // A gang that loses a member to anything else waits for its replacement.
        if running == 0 || is_whole || is_within(history.disturbed, 3 * LAG, now) {
            self.partial_gangs.remove(&gang);
        } else if is_ours {
            self.partial_gangs.entry(gang).or_insert(now);
        }
        history.has_started =
            running > 0 && (history.has_started || is_whole && !is_within(history.evicted, 3 * LAG, now));
        if running == 0 {
            self.replacements.forget(Some(gang));
        }
        history.was_whole =
            running > 0 && (is_whole || history.was_whole || is_within(history.disturbed, 3 * LAG, now));
    }

    /// Checks a commit that the leader's view does not have yet, and then adds it to the view.
    fn check_commit(&mut self, commit: &Commit, objects: &Objects, now: Duration) {
        let spec = objects.spec(commit.workload);
        let view = self.leader.occupancy();
        let has_begun = view.pods_of(commit.workload).next().is_some()
            || !objects.controllers[commit.workload].succeeded.is_empty();
        let mut may_go_first = false;
        if let Kind::Gang { min_member, .. } = spec.kind {
            // The missing members of a gang that has begun go before others.
            may_go_first = has_begun;
            let is_disturbed = is_within(self.histories[commit.workload].disturbed, LAG, now);
            if !has_begun && !is_disturbed && commit.pods.len() < min_member {
                let message =
                    format!("{} of the {min_member} pods of {} are assumed", commit.pods.len(), spec.name);
                self.violated(Rule::Gang, message, now);
            }
        }
        let mut more_urgent_units = Vec::new();
        if !may_go_first
            && !is_within(self.last_fault, AFTER_FAULT, now)
            && !is_within(self.last_conflict, AFTER_CONFLICT, now)
            && !is_within(self.past_trees.last().map(|it| it.1), LAG, now)
        {
            let has_changed_lately = |workload: usize| is_within(self.histories[workload].changed, LAG, now);
            more_urgent_units = safety::more_urgent_units(
                commit,
                &self.leader,
                &self.tree,
                &self.waiting,
                has_changed_lately,
                objects,
            );
        }
        self.leader.assume(commit, objects);
        // A gang that was left partially bound may take any reservation but a preemptor's.
        if let Some(gang) = self.replacements.taken_by(commit, self.leader.occupancy(), objects, now)
            && (!may_go_first || self.histories[commit.workload].has_started)
        {
            let message =
                format!("{} takes the capacity of a failed member of {}", spec.name, objects.spec(gang).name);
            self.violated(Rule::Replacement, message, now);
        }
        let view = self.leader.occupancy();
        let reserved = self.leader.reserved();
        let claims = Claims { tree: &self.tree, occupancy: view, reserved: &reserved, objects };
        let passed_over = more_urgent_units.iter().find(|it| !claims.fits(it));
        let takes_reserved = self.under_every_tree(self.reaction, now, |tree| {
            let how = limits::takes_reserved(tree, commit, view, &reserved, objects)?;
            Some(format!("{} takes what other queues have reserved: {how}", spec.name))
        });
        if let Some(message) = takes_reserved {
            self.violated(Rule::Reserved, message, now);
        }
        if let Some(unit) = passed_over {
            let message = format!("{} takes capacity that {} waited for", spec.name, unit.describe(objects));
            self.violated(Rule::Order, message, now);
        }
    }
}
