//! What a unit asks of its queue.

use std::borrow::Cow;

use foldhash::HashMap;

use crate::{
    Cluster, Member, Name, NodePool, NodeSelectorTerm, Operator, Purpose, Queues, Resources, SchedulingSpec,
    Subgroup, Unit, derived_labels,
};

/// Some amounts that would be charged to one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QueueRequest {
    /// The queue's key.
    pub queue: Name,
    /// With the amounts on the node pools that the pods cannot do without. None is zero.
    pub amounts: Resources,
    /// The pods opt out of preemption.
    pub is_non_preemptible: bool,
}

impl Unit {
    /// The key of the unit's queue, if it is in one.
    pub fn queue(&self) -> Option<&Name> {
        derived_labels::queue_of(&self.members.first()?.labels)
    }

    /// What the unit's minimum asks of its queue. `None` if it is in none of `queues`.
    pub fn queue_request(&self, queues: &Queues) -> Option<QueueRequest> {
        queues.id(self.queue()?)?;
        if self.members.len() <= self.needed.members {
            return self.request_for(self.members.iter(), queues);
        }
        let (members, minimum) = self.members_by_need();
        self.request_for(members[..minimum].iter().copied(), queues)
    }

    /// What all of the unit's members ask of its queue.
    pub fn whole_queue_request(&self, queues: &Queues) -> Option<QueueRequest> {
        self.request_for(self.members.iter(), queues)
    }

    /// What the members with these UIDs ask of the unit's queue, and at least what its minimum asks.
    pub(crate) fn queue_request_of<'a>(
        &self,
        uids: impl Iterator<Item = &'a Name>,
        cluster: &Cluster,
    ) -> Option<QueueRequest> {
        let minimum = self.queue_request(cluster.queues())?;
        if self.members.len() <= self.needed.members {
            return Some(minimum);
        }
        let by_uid = HashMap::from_iter(self.members.iter().map(|member| (&member.uid, member)));
        let placed = uids.filter_map(|uid| by_uid.get(uid).copied());
        let placed = self.request_for(placed, cluster.queues())?;
        Some(QueueRequest { amounts: placed.amounts.max(&minimum.amounts), ..placed })
    }

    /// The unit with its minimum, and as many more members as `accepts` allows. Whatever that accepts, it must also
    /// accept less of.
    pub fn trimmed_to(&self, queues: &Queues, accepts: impl Fn(&QueueRequest) -> bool) -> Cow<'_, Self> {
        let are_accepted = |members: &[&Member]| {
            self.request_for(members.iter().copied(), queues).is_none_or(|it| accepts(&it))
        };
        if self.members.len() <= self.needed.members || are_accepted(&Vec::from_iter(&self.members)) {
            return Cow::Borrowed(self);
        }
        let (members, minimum) = self.members_by_need();
        let counts = Vec::from_iter(minimum + 1..members.len());
        let count = minimum + counts.partition_point(|&count| are_accepted(&members[..count]));
        Cow::Owned(Self { members: members[..count].iter().copied().cloned().collect(), ..self.clone() })
    }

    /// What is reserved for this unit and counts as its queue's use already.
    pub(super) fn awaited(&self, cluster: &Cluster) -> Resources {
        let reserved = cluster.reserved_for(&self.key);
        let awaited =
            reserved.filter(|it| it.reservation().is_some_and(|it| it.purpose != Purpose::Starving));
        let charges = awaited.map(|it| cluster.queues().charge(&it.requests, cluster.node_named(&it.node)));
        Resources::total(&Vec::from_iter(charges))
    }

    fn request_for<'a>(
        &self,
        members: impl Iterator<Item = &'a Member>,
        queues: &Queues,
    ) -> Option<QueueRequest> {
        let queue = self.queue().filter(|key| queues.id(key).is_some())?.clone();
        let mut amounts: Vec<(Name, i64)> = Vec::new();
        let mut is_non_preemptible = false;
        for member in members {
            let spec = member.spec();
            let pools = queues.pools.iter().filter(|pool| is_confined(spec, &pool.nodes));
            let all = spec.requests.iter().chain(pools.flat_map(|pool| pool.charge(&spec.requests)));
            amounts
                .extend(all.filter(|&(_, amount)| amount > 0).map(|(name, amount)| (name.clone(), amount)));
            is_non_preemptible |= member.labels.contains_key(derived_labels::NON_PREEMPTIBLE);
        }
        let amounts = Resources::from_iter(amounts).max(&self.min_resources);
        Some(QueueRequest { queue, amounts, is_non_preemptible })
    }

    /// The members in the order in which a queue's limit admits them, and how many of the first are the minimum.
    fn members_by_need(&self) -> (Vec<&Member>, usize) {
        // A subgroup's minimum stays together, and comes before any subgroup's surplus.
        let mut seen = HashMap::<_, usize>::default();
        let mut members = Vec::from_iter(self.members.iter().map(|member| {
            let path = member.labels.get(derived_labels::SUBGROUPS);
            let count = seen.entry(path).or_default();
            *count += 1;
            let innermost = Subgroup::path_in(&member.labels).pop();
            ((innermost.is_none_or(|it| *count > it.min), path), member)
        }));
        members.sort_by_key(|&(key, _)| key);
        let mut missing = self.needed.clone();
        let (mut minimum, surplus): (Vec<_>, Vec<_>) =
            members.into_iter().map(|(_, member)| member).partition(|member| missing.consume(&member.role));
        let count = minimum.len();
        minimum.extend(surplus);
        (minimum, count)
    }
}

/// Whether a pod's node selector or required node affinity allows only nodes of `pool`.
fn is_confined(spec: &SchedulingSpec, pool: &NodePool) -> bool {
    pool.node_selector.iter().all(|(key, value)| {
        let requires = |term: &NodeSelectorTerm| {
            let mut about_key = term.labels.iter().filter(|it| it.key == *key && it.operator == Operator::In);
            about_key.any(|it| it.values.iter().all(|other| other == value))
        };
        spec.node_selector.get(key) == Some(value)
            || spec.node_affinity.as_ref().is_some_and(|it| it.terms.iter().all(requires))
    })
}
