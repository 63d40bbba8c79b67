//! Checks a placement against its unit's subgroups.

use foldhash::HashMap;

use super::{Place, Violation};
use crate::{Cluster, SubgroupTree, Unit};

impl Unit {
    /// Checks that the gang and every subgroup that gets a pod are complete, and each within its required domain.
    pub(super) fn check_subgroups(&self, place: &Place, cluster: &Cluster) -> Result<(), Violation> {
        let Some(tree) = self.subgroups() else { return Ok(()) };
        let indices: HashMap<_, _> = self.members.iter().enumerate().map(|(at, it)| (&it.uid, at)).collect();
        let placed = place.placements.iter().filter_map(|it| Some((*indices.get(&it.uid)?, &it.node)));
        let missing = tree.missing_beside(placed.clone().map(|(member, _)| member));
        let mut nodes = vec![Vec::new(); missing.len()];
        for (member, node) in placed {
            for id in tree.ancestry(tree.innermost(member)) {
                nodes[id].push(node);
            }
        }
        // Children first, since they say more about what is wrong.
        for (id, nodes) in nodes.iter().enumerate().rev() {
            if nodes.is_empty() && id != SubgroupTree::ROOT {
                continue;
            }
            let subgroup = tree.subgroup(id);
            if missing[id] > 0 {
                return Err(Violation::RoleShort(subgroup.name.clone()));
            }
            cluster
                .check_one_domain(&subgroup.required, subgroup.anchors.iter().chain(nodes.iter().copied()))?;
        }
        Ok(())
    }
}
