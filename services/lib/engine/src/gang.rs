//! A unit's members in classes of interchangeable pods, and sums over them.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::Arc,
};

use foldhash::{HashMap, HashMapExt};
use ullage_model::{
    Claim, ClaimRequest, Cluster, Member, Name, NodeId, NodeSelector, Resources, SchedulingSpec, Unit,
    derived_labels::CLAIMS,
    resources::{CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU, is_device},
};

use crate::claims::selects_devices;

/// Members that share a scheduling spec and a role, and whose claims ask the same of a node.
pub(crate) struct PodClass<'a> {
    pub(crate) spec: &'a Arc<SchedulingSpec>,
    pub(crate) role: &'a Name,
    pub(crate) members: Vec<&'a Member>,
}

/// A node for one member. The members of a class are assigned in their order.
#[derive(Clone, Copy)]
pub(crate) struct Assignment {
    pub(crate) class: usize,
    pub(crate) member: usize,
    pub(crate) node: NodeId,
}

/// How many members of each class are assigned.
pub(crate) fn counts(classes: &[PodClass], assignments: &[Assignment]) -> Vec<usize> {
    let mut counts = vec![0; classes.len()];
    for assignment in assignments {
        counts[assignment.class] += 1;
    }
    counts
}

/// What a claim asks of a node.
#[derive(PartialEq, Eq)]
struct ClaimKey<'a> {
    /// Only if other pods have the claim too, as their nodes then matter.
    name: Option<&'a Name>,
    driver: &'a Name,
    nodes: &'a [NodeSelector],
    request: Option<&'a Arc<ClaimRequest>>,
}

/// Leaves out where a volume can be provisioned, which may list every node.
impl Hash for ClaimKey<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, self.nodes, self.request.map(|request| &request.shape)).hash(state);
    }
}

/// The unit's members by class, hardest to place first.
pub(crate) fn classes<'a>(unit: &'a Unit, cluster: &Cluster) -> Vec<PodClass<'a>> {
    if let [member] = unit.members.as_slice() {
        return vec![PodClass { spec: member.spec(), role: &member.role, members: vec![member] }];
    }
    let mut classes: Vec<PodClass> = Vec::new();
    let mut indices = HashMap::new();
    let mut users = HashMap::<&Name, usize>::new();
    for claim in unit.members.iter().flat_map(|member| &member.claims) {
        *users.entry(&claim.mount.claim).or_default() += 1;
    }
    let claim_key = |claim @ Claim { mount, nodes, .. }: &'a Claim| {
        let is_shared = users[&mount.claim] > 1 || cluster.users_of(&mount.claim).next().is_some();
        ClaimKey {
            name: is_shared.then_some(&mount.claim),
            driver: &mount.driver,
            nodes,
            request: claim.request(),
        }
    };
    for member in &unit.members {
        let index = *indices
            .entry((
                member.spec(),
                &member.role,
                Vec::from_iter(member.claims.iter().map(claim_key)),
                member.labels.get(CLAIMS),
            ))
            .or_insert_with(|| {
                classes.push(PodClass { spec: member.spec(), role: &member.role, members: Vec::new() });
                classes.len() - 1
            });
        classes[index].members.push(member);
    }
    classes.sort_by_cached_key(|class| Reverse(difficulty(class.members[0], cluster)));
    classes
}

/// Pods that are restricted to some nodes or devices come first, then those that want devices, then the large.
fn difficulty(
    member @ Member { template: spec, claims, .. }: &Member,
    cluster: &Cluster,
) -> (bool, i64, [i64; 4]) {
    let requests = &spec.requests;
    let selects_nodes = spec.selects_nodes() || !claims.is_empty() || selects_devices(member, cluster);
    let devices = requests.iter().filter(|(name, _)| is_device(name)).map(|(_, amount)| amount);
    let size =
        [CPU, RECLAIMED_MILLICPU, MEMORY, RECLAIMED_MEMORY].map(|name| requests.get(name).unwrap_or(0));
    (selects_nodes, devices.fold(0, i64::saturating_add), size)
}

/// For each resource, the sum of the `needed` smallest requests, or the unit's minimum if that is more. No
/// placement can take less.
pub(crate) fn least_requests(unit: &Unit) -> Resources {
    let mut amounts: BTreeMap<&Name, Vec<i64>> = BTreeMap::new();
    for (name, amount) in unit.members.iter().flat_map(|member| member.spec().requests.iter()) {
        amounts.entry(name).or_default().push(amount);
    }
    let least = amounts.into_iter().map(|(name, mut amounts)| {
        let asking_none = unit.members.len() - amounts.len();
        amounts.sort_unstable();
        amounts.truncate(unit.needed.members.saturating_sub(asking_none));
        (name.clone(), amounts.into_iter().fold(0, i64::saturating_add))
    });
    unit.min_resources.max(&least.filter(|&(_, amount)| amount > 0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(requests: &[(i64, i64)], needed: usize) -> Unit {
        let member = |(index, &(cpu, gpus)): (usize, &(i64, i64))| {
            let requests = Resources::from([("cpu", cpu), ("x/gpu", gpus)]).filter(|_, amount| amount > 0);
            Member {
                uid: index.to_string().into(),
                template: SchedulingSpec { requests, ..SchedulingSpec::default() }.into(),
                ..Member::default()
            }
        };
        Unit {
            members: requests.iter().enumerate().map(member).collect(),
            needed: needed.into(),
            ..Unit::default()
        }
    }

    #[test]
    fn the_least_requests_are_never_overstated() {
        let requests = [(20, 2), (20, 2), (15, 3), (30, 0)];
        assert_eq!(least_requests(&unit(&requests, 4)), [("cpu", 85), ("x/gpu", 7)].into());
        assert_eq!(least_requests(&unit(&requests, 2)), [("cpu", 35), ("x/gpu", 2)].into());
        assert_eq!(least_requests(&unit(&requests, 1)), [("cpu", 15)].into());
    }

    #[test]
    fn the_least_requests_of_three_pods() {
        let (a, b, c) = ((10, 0), (20, 20), (15, 30));
        for (requests, needed, (cpu, gpus)) in [
            ([a, a, a], 3, (30, 0)),
            ([a, a, a], 2, (20, 0)),
            ([a, a, a], 1, (10, 0)),
            ([b, b, c], 3, (55, 70)),
            ([b, b, c], 1, (15, 20)),
        ] {
            let need = least_requests(&unit(&requests, needed));
            assert_eq!((need.get("cpu"), need.get("x/gpu").unwrap_or(0)), (Some(cpu), gpus));
        }
    }

    #[test]
    fn alike_members_share_a_class_and_the_hardest_go_first() {
        let unit = unit(&[(30, 0), (20, 2), (15, 3), (20, 2), (40, 0)], 5);
        let order: Vec<Vec<&str>> = classes(&unit, &Cluster::default())
            .iter()
            .map(|class| class.members.iter().map(|it| it.uid.as_str()).collect())
            .collect();
        assert_eq!(order, [vec!["2"], vec!["1", "3"], vec!["4"], vec!["0"]]);
    }
}
