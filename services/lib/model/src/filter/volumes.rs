//! Each of a pod's claims needs a volume that the node can reach, within the node's attach limits.

use std::{collections::BTreeSet, sync::Arc};

use super::{Allocation, Constraint};
use crate::{
    Claim, Cluster, FilterFailure, Member, Mount, Name, Node, NodeId, NodeSelector, PodCountCache,
    matching_volumes::MatchingVolumes,
};

/// The pod's claims, smallest request first, each with where its volume comes from.
pub(super) struct Volumes<'a>(Vec<(&'a Claim, Source)>);

enum Source {
    /// The claim has a volume already.
    Bound,
    /// The claim is ReadWriteOncePod, and another pod uses it.
    InUse,
    /// A pod that shares the claim is having a volume provisioned on this node.
    ProvisioningOn(Name),
    /// A pod that shares the claim has chosen this volume.
    Chosen(Name),
    /// The claim gets one of these volumes, or else a new one.
    Unbound(Arc<MatchingVolumes>),
}

impl<'a> Constraint<'a> for Volumes<'a> {
    fn pre_filter(_: &Name, member: &'a Member, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
        let mut claims =
            Vec::from_iter(member.claims.iter().map(|claim| (claim, Source::of(claim, cluster, counter))));
        claims.sort_by_key(|(claim, _)| claim.request().map(|request| request.shape.bytes));
        Self(claims)
    }

    fn can_fail(&self, _: &Cluster) -> bool {
        !self.0.is_empty()
    }

    fn filter(
        &self,
        id: NodeId,
        cluster: &Cluster,
        allocation: &mut Allocation,
    ) -> Result<(), FilterFailure> {
        let Some(node) = cluster.node(id) else { return Err(FilterFailure::Absent) };
        if self.0.is_empty() {
            return Ok(());
        }
        for (claim, source) in &self.0 {
            let chosen = source.choose_volume(claim, node, &allocation.mounts, cluster)?;
            allocation.mounts.push(Mount { chosen, ..claim.mount.clone() });
        }
        check_attach_limits(&allocation.mounts, id, node, cluster)
    }
}

impl Source {
    fn of(claim: &Claim, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
        let other_user = cluster.users_of(&claim.mount.claim).next();
        if other_user.is_some() && claim.is_exclusive {
            return Self::InUse;
        }
        let Some(request) = claim.request() else { return Self::Bound };
        let Some(other_user) = other_user else {
            return Self::Unbound(counter.matching_volumes(request, cluster));
        };
        match other_user.mounts.iter().find(|mount| mount.claim == claim.mount.claim) {
            Some(mount) if !mount.chosen.is_empty() => Self::Chosen(mount.chosen.clone()),
            _ => Self::ProvisioningOn(other_user.node.clone()),
        }
    }

    /// The available volume that `claim` is to be bound to. Empty if the claim is bound, or gets a new volume.
    fn choose_volume(
        &self,
        claim: &Claim,
        node: &Node,
        earlier: &[Mount],
        cluster: &Cluster,
    ) -> Result<Name, FilterFailure> {
        let all_match =
            |selectors: &Vec<NodeSelector>| selectors.iter().all(|selector| selector.matches(node));
        let can_provision = || claim.request().and_then(|it| it.provision_on.as_ref()).is_some_and(all_match);
        let is_for_many_nodes = || claim.request().is_some_and(|it| it.shape.is_for_many_nodes());
        match self {
            Self::InUse => Err(FilterFailure::ClaimInUse),
            _ if !all_match(&claim.nodes) => Err(FilterFailure::VolumeElsewhere),
            Self::Bound => Ok(Name::default()),
            Self::ProvisioningOn(name) if *name == node.name => Ok(Name::default()),
            // The volume's node affinity is known once it exists, and is checked before any bind.
            Self::ProvisioningOn(_) if is_for_many_nodes() && can_provision() => Ok(Name::default()),
            Self::Chosen(name) if cluster.volume(name).is_some_and(|it| it.reaches(node)) => Ok(name.clone()),
            Self::ProvisioningOn(_) | Self::Chosen(_) => Err(FilterFailure::VolumeElsewhere),
            Self::Unbound(volumes) => match volumes.smallest_on(node, earlier, cluster) {
                Some(name) => Ok(name),
                None if can_provision() => Ok(Name::default()),
                None => Err(FilterFailure::NoVolume),
            },
        }
    }
}

fn check_attach_limits(
    mounts: &[Mount],
    id: NodeId,
    node: &Node,
    cluster: &Cluster,
) -> Result<(), FilterFailure> {
    for (driver, limit) in node.attach_limits.iter() {
        let attached = || cluster.attached(id).iter().filter(|it| it.driver == *driver);
        // As in kube-scheduler, a volume that is attached for no pod counts again for a pod that wants it.
        let is_new = |handle: &&Name| !attached().any(|it| it.is_used_by_pod && it.handle == **handle);
        let own = mounts.iter().filter(|mount| mount.driver == *driver).map(|mount| &mount.handle);
        let new = BTreeSet::from_iter(own.filter(is_new)).len();
        if new > 0 && (BTreeSet::from_iter(attached().map(|it| &it.handle)).len() + new) as i64 > limit {
            return Err(FilterFailure::AttachLimit);
        }
    }
    Ok(())
}
