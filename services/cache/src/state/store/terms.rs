//! What a gang asks for, put together from its PodGroup and from what its pods say.

use std::collections::BTreeMap;

use ullage_k8s::{Condition, GangTerms, Pod, annotations, group::PodGroup};
use ullage_model::{Affinity, Name, Quorum};

use super::{PodStore, UnitPods, condition, obstructed};

/// Each pod that has terms, with them.
fn said<'a>(pods: impl Iterator<Item = &'a Pod>) -> impl Iterator<Item = (&'a Pod, &'a GangTerms)> {
    pods.filter_map(|pod| Some((pod, pod.gang_terms.as_deref()?)))
}

impl PodStore {
    /// The pods that have no node yet speak for the gang, as older ones may be of an earlier run.
    pub(super) fn group_and_quorum(&self, key: &Name, census: &UnitPods) -> (Option<&PodGroup>, Quorum) {
        let UnitPods { waiting, held, bound, succeeded, failed, .. } = census;
        let speakers = [waiting, held, bound, succeeded, failed].into_iter().find(|pods| !pods.is_empty());
        let Some((_, first)) = said(speakers.into_iter().flatten().copied()).next() else {
            return (None, 1.into());
        };
        if !first.peers.is_empty() {
            let mut roles: BTreeMap<_, _> = first.peers.iter().map(|peer| (peer.clone(), 1)).collect();
            for (_, terms) in said([succeeded, bound, held, waiting].into_iter().flatten().copied()) {
                roles.get_mut(&terms.role).into_iter().for_each(|count| *count = terms.min_member as usize);
            }
            return (None, Quorum::new(1, roles));
        }
        let group =
            first.dialect.and_then(|dialect| self.group(&(dialect, key.clone()))).map(|group| &**group);
        let members = first.min_member.max(group.map_or(0, |group| group.terms.min_member)).max(1);
        let roles = group.iter().flat_map(|group| &group.terms.min_roles);
        (group, Quorum::new(members as usize, roles.map(|(role, &count)| (role.clone(), count as usize))))
    }
}

impl UnitPods<'_> {
    /// Why the waiting pods cannot be placed whatever the cluster's state.
    pub(super) fn check_terms(&self) -> Result<(), Condition> {
        if let Some((pod, obstacle)) = self.waiting.iter().find_map(|pod| Some((pod, pod.obstacle.as_ref()?)))
        {
            return Err(obstructed(&format!("pod {}", pod.name), obstacle));
        }
        let (mut first, mut minimums) = (None, BTreeMap::new());
        for (pod, terms) in said(self.waiting.iter().copied()) {
            let (other, theirs) = *first.get_or_insert((pod, terms));
            if (theirs.dialect, &theirs.peers) != (terms.dialect, &terms.peers) {
                return Err(differ(other, pod, "the kind of group that they name"));
            }
            let scope = (!terms.peers.is_empty()).then_some(&terms.role);
            let (other, minimum) = *minimums.entry(scope).or_insert((pod, terms.min_member));
            if minimum != terms.min_member {
                return Err(differ(other, pod, "their minimum"));
            }
        }
        match (self.group, first.and_then(|(pod, terms)| Some((terms.dialect?, pod.group.as_ref()?)))) {
            (Some(group @ PodGroup { obstacle: Some(obstacle), .. }), _) => {
                Err(obstructed(&group.to_string(), obstacle))
            }
            (None, Some((dialect, name))) => {
                Err(condition("MissingGroup", &format!("{}/{name} does not exist yet", dialect.crd_name())))
            }
            _ => Ok(()),
        }
    }

    /// A pod without a topology annotation follows those that have it, as Spark's executors follow their driver.
    pub(in crate::state) fn affinity(&self) -> Result<Affinity, Condition> {
        let keys = |annotation, of: fn(&GangTerms) -> &Vec<Name>| {
            let mut waiting = said(self.waiting.iter().copied()).filter(|(_, terms)| !of(terms).is_empty());
            let live = || said(self.live()).find(|(_, terms)| !of(terms).is_empty());
            let Some((first, terms)) = waiting.next().or_else(live) else { return Ok(&[][..]) };
            match waiting.find(|(_, other)| of(other) != of(terms)) {
                Some((other, _)) => Err(differ(first, other, annotation)),
                None => Ok(&of(terms)[..]),
            }
        };
        let mut affinity = self.group.map(|group| group.terms.affinity.clone()).unwrap_or_default();
        affinity.add_topology(
            keys(annotations::REQUIRED_TOPOLOGY, |terms| &terms.required_topology)?,
            keys(annotations::PREFERRED_TOPOLOGY, |terms| &terms.preferred_topology)?,
        );
        Ok(affinity)
    }
}

fn differ(a: &Pod, b: &Pod, what: &str) -> Condition {
    condition("InvalidGroup", &format!("pods {} and {} of one group differ in {what}", a.name, b.name))
}
