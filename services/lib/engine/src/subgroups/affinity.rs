//! The subgroups that members' required affinity to each other implies.
//!
//! A leader that goes to its own best node may leave no room near it for the workers that must join it. As a subgroup
//! with the affinity's topology key, they are tried together in each domain.

use std::collections::BTreeMap;

use hashlink::LinkedHashMap;
use ullage_model::{Cluster, LabelIndex, Name, PodTerm, Subgroup, SubgroupTree, Unit};

/// The unit's own subgroups, with the topology that affinity adds.
pub(super) struct ImpliedTree {
    pub(super) tree: SubgroupTree,
    /// Every placement keeps to the tree. Otherwise it may ask for more than the members do.
    pub(super) is_exact: bool,
}

/// `None` if no member can satisfy its affinity only by joining another.
pub(super) fn implied_tree(
    unit: &Unit,
    declared: Option<&SubgroupTree>,
    cluster: &Cluster,
) -> Option<ImpliedTree> {
    let (sets, mut is_exact) = joined_members(unit, cluster)?;
    // Each member's subgroups, outermost first.
    let ids = |member: usize| match declared {
        Some(tree) => Vec::from_iter(Vec::from_iter(tree.ancestry(tree.innermost(member))).into_iter().rev()),
        None => vec![SubgroupTree::ROOT],
    };
    let mut subgroups =
        declared.map_or_else(|| vec![Subgroup::default()], |it| it.subgroups().cloned().collect());
    let mut paths = Vec::from_iter((0..unit.members.len()).map(ids));
    for (members, keys) in sets {
        let mut shared = paths[members[0]].clone();
        for &member in &members {
            shared.truncate(shared.iter().zip(&paths[member]).take_while(|(a, b)| a == b).count());
        }
        let mut id = shared[shared.len() - 1];
        if members.iter().all(|&member| paths[member].len() == 1) {
            id = subgroups.len();
            // No subgroup that a unit states has a name that starts with a NUL.
            subgroups.push(Subgroup::new(format!("\0{id}"), 0));
            for &member in &members {
                paths[member].push(id);
            }
        } else {
            is_exact &=
                declared.is_some_and(|it| it.children(id).is_empty() && it.pods(id).len() == members.len());
        }
        is_exact &= keys.len() == 1;
        for key in keys {
            if !subgroups[id].required.contains(key) {
                subgroups[id].required.push(key.clone());
            }
        }
    }
    let mut tree = SubgroupTree::default();
    for path in paths {
        let id = tree.add_subgroups(&Vec::from_iter(path.into_iter().map(|id| subgroups[id].clone())));
        tree.add_pod(id);
    }
    Some(ImpliedTree { tree, is_exact })
}

/// Members that affinity ties together, with its topology keys.
type JoinedSet<'a> = (Vec<usize>, Vec<&'a Name>);

/// Also says whether each set must share its domains, and not only may.
fn joined_members<'a>(unit: &'a Unit, cluster: &Cluster) -> Option<(Vec<JoinedSet<'a>>, bool)> {
    if unit.members.len() == 1 {
        return None;
    }
    let mut owners = LinkedHashMap::<&PodTerm, Vec<usize>>::new();
    for (index, member) in unit.members.iter().enumerate() {
        for term in member.spec().affinity_terms().iter().filter(|term| term.is_required_affinity()) {
            owners.entry(term).or_insert_with(Vec::new).push(index);
        }
    }
    owners.retain(|term, _| !term.pods.matches_any(cluster));
    if owners.is_empty() {
        return None;
    }
    let mut by_label = LabelIndex::default();
    for (index, member) in unit.members.iter().enumerate() {
        by_label.insert(&unit.namespace, &member.labels, &index);
    }

    // A union-find forest over the members.
    let mut parents = Vec::from_iter(0..unit.members.len());
    let mut keys = Vec::new();
    let mut is_exact = true;
    for (term, owners) in &owners {
        let mut selected = Vec::from_iter(by_label.candidates(&term.pods).into_iter().copied());
        selected.retain(|&index| term.pods.matches(&unit.namespace, &unit.members[index].labels, cluster));
        let Some(&first) = selected.first() else { continue };
        // Several pods that may go anywhere could each be joined in a domain of its own.
        is_exact &= selected.iter().filter(|index| owners.binary_search(index).is_err()).count() <= 1;
        for &member in selected.iter().chain(owners) {
            let root = root_of(member, &mut parents);
            parents[root] = root_of(first, &mut parents);
        }
        keys.push((first, &term.topology_key));
    }
    let mut sets = BTreeMap::<usize, JoinedSet>::new();
    for (member, key) in keys {
        let (_, keys) = sets.entry(root_of(member, &mut parents)).or_default();
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    for member in 0..parents.len() {
        if let Some((members, _)) = sets.get_mut(&root_of(member, &mut parents)) {
            members.push(member);
        }
    }
    (!sets.is_empty()).then(|| (sets.into_values().collect(), is_exact))
}

fn root_of(mut member: usize, parents: &mut [usize]) -> usize {
    while parents[member] != member {
        parents[member] = parents[parents[member]];
        member = parents[member];
    }
    member
}
