//! The unit that some pods make, or why they make none.

use std::{cmp::Reverse, collections::BTreeSet, fmt::Write, sync::Arc};

use ullage_k8s::{Condition, Pod};
use ullage_model::{Cluster, Labels, Member, Name, Precedence, Quorum, Unit};

use super::{Census, Roster, condition, role_of};

pub(in crate::state) const MISSING_MEMBERS: &str = "MissingMembers";
/// More waiting members than this would not fit in a message.
const MAX_MEMBERS: usize = 10_000;

/// A unit's place in the queue: part-bound gangs, then the highest priority, then the oldest. The name makes it a
/// total order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::state) struct Rank {
    pub(in crate::state) is_ordinary: bool,
    pub(in crate::state) priority: Reverse<i32>,
    created: i64,
    name: Name,
}

/// What a unit's pods call for.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::state) enum Need {
    /// None of them waits.
    Nothing,
    /// Those that wait cannot be helped by any scheduler.
    Blocked(Condition),
    Placing(Box<Unit>, Rank),
}

impl Roster {
    pub(in crate::state) fn need(&self, key: &Name, census: &Census, cluster: &Cluster) -> Need {
        let Some(oldest) = census.waiting.iter().min_by_key(|pod| pod.created) else { return Need::Nothing };
        match self.unit(key, oldest, census, cluster) {
            Err(why) => Need::Blocked(why),
            Ok(unit) => {
                let (priority, name) = (Reverse(unit.priority), oldest.name.clone());
                Need::Placing(
                    unit.into(),
                    Rank { is_ordinary: true, priority, created: oldest.created, name },
                )
            }
        }
    }

    fn unit(&self, key: &Name, oldest: &Pod, census: &Census, cluster: &Cluster) -> Result<Unit, Condition> {
        census.check_terms()?;
        let (affinity, shortfall, waiting) = (census.affinity()?, census.shortfall(), &census.waiting);
        if waiting.len() > MAX_MEMBERS {
            return Err(condition(
                "InvalidGroup",
                &format!("a group may have at most {MAX_MEMBERS} pods waiting"),
            ));
        }
        let absent = shortfall.less(waiting.iter().map(|pod| role_of(pod)));
        if !absent.is_met() {
            return Err(missing_members(census, &absent));
        }
        let is_running = census.live().next().is_some();
        let terms = census.group.map(|group| &group.terms);
        let class = terms.and_then(|terms| self.priority_of(terms.priority_class.as_ref()?));
        let is_expected = !shortfall.is_met() || cluster.reserved_for(key).next().is_some();
        let member = |pod: &&Pod| Member {
            uid: pod.uid.clone(),
            template: pod.template.clone(),
            role: Some(role_of(pod))
                .filter(|role| shortfall.roles.contains_key(*role))
                .cloned()
                .unwrap_or_default(),
            is_daemon: pod.is_daemon,
        };
        let is_starting = !is_running && census.succeeded.is_empty();
        Ok(Unit {
            key: key.clone(),
            namespace: oldest.namespace.clone(),
            name: oldest.group.clone().unwrap_or_else(|| oldest.name.clone()),
            labels: shared_labels(oldest, waiting),
            priority: class.or(waiting.iter().map(|pod| pod.priority).max()).unwrap_or(0),
            precedence: if is_running && is_expected { Precedence::Running } else { Precedence::Ordinary },
            members: waiting.iter().map(member).collect(),
            needed: if shortfall.is_met() { 1.into() } else { shortfall },
            min_resources: terms
                .filter(|_| is_starting)
                .map(|terms| terms.min_resources.clone())
                .unwrap_or_default(),
            anchors: if affinity.has_topology() { anchors(census, cluster) } else { Vec::new() },
            affinity,
            is_starving: false,
        })
    }
}

/// A retry whose siblings have all finished goes where the last of them ran.
fn anchors(census: &Census, cluster: &Cluster) -> Vec<Name> {
    let nodes: BTreeSet<_> =
        census.live().filter_map(|pod| Some(&cluster.occupant(&pod.uid)?.node)).collect();
    let last = census.succeeded.iter().filter(|_| nodes.is_empty()).max_by_key(|pod| pod.created);
    nodes.into_iter().chain(last.and_then(|pod| pod.node.as_ref())).cloned().collect()
}

fn shared_labels(one: &Pod, all: &[&Pod]) -> Arc<Labels> {
    let is_shared = |(key, value): &(&Name, &Name)| all.iter().all(|pod| pod.labels.get(*key) == Some(value));
    match all {
        [_] => one.labels.clone(),
        _ => Arc::new(
            one.labels.iter().filter(is_shared).map(|(key, value)| (key.clone(), value.clone())).collect(),
        ),
    }
}

fn missing_members(census: &Census, absent: &Quorum) -> Condition {
    let mut message =
        format!("the group needs {} members and {} are missing", census.quorum.members, absent.members);
    for (index, (role, count)) in absent.roles.iter().enumerate() {
        let _ = write!(message, "{} {count} of {role}", if index == 0 { ", among them" } else { " and" });
    }
    if census.gated > 0 {
        let _ = write!(message, "; {} with scheduling gates do not count yet", census.gated);
    }
    condition(MISSING_MEMBERS, &message)
}
