//! Pods that are evicted so that their replacements run elsewhere.

use std::sync::Arc;

use crate::{
    Claim, Cluster, Member, Name, Occupant, Place, Placement, PodCountCache, SchedulingSpec, Transaction,
    Unit, Violation,
    derived_labels::{QUEUE, REPLICA_OF, is_derived},
};

/// A bound pod that may be moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Movable {
    /// The pod's UID.
    pub uid: Name,
    /// The pod that its controller would make next. Its key and its one member's UID are made up.
    pub replacement: Unit,
}

impl Movable {
    /// `None` if `bound` is no pod. `spec` and `claims` are the pod's own.
    pub fn new(bound: &Occupant, spec: Arc<SchedulingSpec>, claims: Vec<Claim>) -> Option<Self> {
        let pod = bound.pod_info()?;
        let key = Name::from(format!("move/{}", bound.uid));
        let kept = pod
            .labels
            .iter()
            .filter(|(key, _)| !is_derived(key) || [QUEUE, REPLICA_OF].contains(&key.as_str()));
        let labels: Arc<_> = Arc::new(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
        let member = Member { uid: key.clone(), template: spec, labels, claims, ..Member::default() };
        let replacement = Unit {
            key,
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            labels: member.labels.clone(),
            priority: pod.priority,
            members: vec![member],
            needed: 1.into(),
            ..Unit::default()
        };
        Some(Self { uid: bound.uid.clone(), replacement })
    }

    /// The pod with this UID and this replacement.
    pub fn from_parts(uid: Name, replacement: Unit) -> Self {
        Self { uid, replacement }
    }

    /// Checks that the replacement fits `node` without the `victims`, and returns it as an assumed pod.
    pub fn check_on(
        &self,
        node: &Name,
        victims: Vec<Name>,
        cluster: &mut Cluster,
        counter: &mut PodCountCache,
    ) -> Result<Occupant, Violation> {
        let unit = &self.replacement;
        let placements = vec![Placement { uid: unit.key.clone(), node: node.clone() }];
        let allocations =
            unit.check(&Place { placements, victims, reserve: Vec::new() }, cluster, counter)?;
        let placed = unit.members.first().zip(allocations.into_iter().next());
        let (member, allocation) = placed.ok_or_else(|| Violation::NotAMember(unit.key.clone()))?;
        Ok(unit.assumed_pod(member, node.clone(), allocation))
    }
}

impl Unit {
    /// Checks `place`, and returns a dry run in which its victims have gone and its pods are assumed.
    pub fn after_placing<'c>(
        &self,
        place: &Place,
        cluster: &'c mut Cluster,
        counter: &mut PodCountCache,
    ) -> Result<Transaction<'c>, Violation> {
        let allocations = self.check(place, cluster, counter)?;
        let own = Vec::from_iter(cluster.reserved_for(&self.key).map(|it| it.uid.clone()));
        let mut cluster = Transaction::new(cluster);
        for uid in own.iter().chain(&place.victims) {
            cluster.remove(uid);
        }
        let members = foldhash::HashMap::from_iter(self.members.iter().map(|it| (&it.uid, it)));
        for (Placement { uid, node }, allocation) in place.placements.iter().zip(allocations) {
            if let Some(member) = members.get(uid) {
                cluster.assume(self.assumed_pod(member, node.clone(), allocation));
            }
        }
        // Not as a reservation, which a replacement of a higher priority could use.
        for rest in &place.reserve {
            let uid = format!("{}+{}", self.key, rest.node).into();
            cluster.assume(Occupant {
                uid,
                node: rest.node.clone(),
                requests: rest.resources.clone(),
                ..Occupant::default()
            });
        }
        Ok(cluster)
    }
}
