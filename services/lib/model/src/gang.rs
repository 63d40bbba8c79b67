//! The minimum of a gang.

use std::collections::BTreeMap;

use crate::Name;

/// A gang that has members on nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gang {
    /// How many members the gang cannot do without.
    pub quorum: Quorum,
    /// No member counts as having a lower priority than this.
    pub priority: i32,
}

/// How many members are needed, in all and in each role.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quorum {
    /// The total, of any role. Never below the sum of the roles.
    pub members: usize,
    /// The minimum of each role. No role is listed with zero.
    pub roles: BTreeMap<Name, usize>,
}

impl Quorum {
    /// At least `members`, and at least the given number of each role.
    pub fn new(members: usize, roles: impl IntoIterator<Item = (Name, usize)>) -> Self {
        let roles: BTreeMap<_, _> = roles.into_iter().filter(|&(_, count)| count > 0).collect();
        Self { members: members.max(roles.values().copied().fold(0, usize::saturating_add)), roles }
    }

    /// Whether nothing is needed.
    pub fn is_met(&self) -> bool {
        self.members == 0
    }

    /// Subtracts one member of this role, and says whether the quorum needed it.
    pub fn consume(&mut self, role: &str) -> bool {
        let helps = match self.roles.get_mut(role) {
            Some(1) => self.roles.remove(role).is_some(),
            Some(count) => {
                *count -= 1;
                true
            }
            None => self.members > self.roles.values().sum(),
        };
        self.members -= usize::from(helps);
        helps
    }

    /// What is still needed once members with these roles are counted.
    pub fn remaining_after<'a>(&self, roles: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut rest = self.clone();
        for role in roles {
            rest.consume(role);
        }
        rest
    }
}

impl From<usize> for Quorum {
    fn from(members: usize) -> Self {
        Self { members, roles: BTreeMap::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_surplus_in_one_role_makes_up_for_no_other() {
        let quorum = Quorum::new(4, [("master".into(), 1), ("worker".into(), 2), ("none".into(), 0)]);
        let missing =
            |roles: &[&str]| quorum.remaining_after(&Vec::from_iter(roles.iter().map(Name::new))).members;
        assert_eq!(missing(&["worker"; 9]), 1);
        assert_eq!(missing(&["", "", "master"]), 2);
        assert_eq!(missing(&["worker", "master", "worker"]), 1);
        assert_eq!(missing(&["master", "master", "worker", "worker"]), 0);
        assert_eq!(Quorum::new(1, [("a".into(), 2), ("b".into(), 3)]).members, 5);
    }
}
