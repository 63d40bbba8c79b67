//! Whatever takes up resources on a node.

use std::sync::Arc;

use crate::{Mount, Name, NodeResources, PodInfo, Reservation, Resources, Zones};

/// A pod, a reservation or an attached volume on a node. [`kind`](Self::kind) says which.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Occupant {
    /// The pod's UID. An occupant that is not a pod has a made-up one.
    pub uid: Name,
    /// The node's name.
    pub node: Name,
    /// The resources that the occupant takes.
    pub requests: Resources,
    /// The pod is assumed: its bind is not yet confirmed. See [`is_assumed`](Self::is_assumed).
    pub held: bool,
    /// When the resources can be expected back. See [`lifetime_class`](Self::lifetime_class).
    pub tenure: LifetimeClass,
    /// What other pods' rules and preemption read, if the occupant is a pod.
    pub pod: Option<Arc<PodInfo>>,
    /// The volumes that the occupant uses.
    pub mounts: Vec<Mount>,
    /// The NUMA zones that the pod was predicted to take.
    pub zones: Zones,
}

/// What an [`Occupant`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OccupantKind<'a> {
    /// A pod that the API server shows on the node.
    BoundPod(&'a PodInfo),
    /// A pod that has been given the node, and whose bind is not yet confirmed.
    AssumedPod(&'a PodInfo),
    /// A pod that is expected on the node once its victims have gone. Its requests are in a separate reservation.
    NominatedPod(&'a PodInfo, &'a Reservation),
    /// Resources that are reserved for a unit.
    Reservation(&'a Reservation),
    /// A volume that is attached for no pod. Any occupant with neither pod info nor a reservation counts as one.
    VolumeAttachment,
}

/// How long an occupant stays.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LifetimeClass {
    /// Until the pod finishes.
    #[default]
    Batch,
    /// Until someone deletes the pod, as its containers are always restarted.
    Service,
    /// As long as the node: a DaemonSet's pod or a static pod.
    Resident,
    /// Until the reservation ends.
    Reserved(Arc<Reservation>),
}

impl Occupant {
    /// What the occupant is.
    pub fn kind(&self) -> OccupantKind<'_> {
        match (self.pod_info(), self.reservation()) {
            (Some(pod), None) if self.held => OccupantKind::AssumedPod(pod),
            (Some(pod), None) => OccupantKind::BoundPod(pod),
            (Some(pod), Some(reservation)) => OccupantKind::NominatedPod(pod, reservation),
            (None, Some(reservation)) => OccupantKind::Reservation(reservation),
            (None, None) => OccupantKind::VolumeAttachment,
        }
    }

    /// The pod, whether it is bound, assumed or nominated.
    pub fn pod_info(&self) -> Option<&PodInfo> {
        self.pod.as_deref()
    }

    /// Whether the API server does not yet show the pod as bound. This is true of a nominated pod too.
    pub fn is_assumed(&self) -> bool {
        self.held
    }

    /// Whether this is `assumed` once it is bound, with nothing else changed but its [date](PodInfo::created).
    pub fn is_bind_of(&self, assumed: &Self) -> bool {
        let Self { uid, node, requests, held, tenure, pod, mounts, zones } = assumed;
        let is_same_pod = match (pod, &self.pod) {
            (Some(before), Some(after)) if before.created != after.created => {
                PodInfo { created: after.created, ..(**before).clone() } == **after
            }
            (before, after) => before == after,
        };
        *held
            && !self.held
            && is_same_pod
            && (uid, node, requests, tenure, mounts, zones)
                == (&self.uid, &self.node, &self.requests, &self.tenure, &self.mounts, &self.zones)
    }

    /// When the occupant's resources can be expected back.
    pub fn lifetime_class(&self) -> &LifetimeClass {
        &self.tenure
    }

    /// The reservation, if the occupant is reserved resources or a nominated pod.
    pub fn reservation(&self) -> Option<&Reservation> {
        if let LifetimeClass::Reserved(reservation) = &self.tenure { Some(reservation) } else { None }
    }

    pub(crate) fn is_daemon_or_static(&self) -> bool {
        self.tenure == LifetimeClass::Resident
    }
}

impl Reservation {
    /// The occupants that reserve `on_nodes`. A unit has one UID for each node, the same in every process.
    pub fn occupants(self, on_nodes: &[NodeResources]) -> impl Iterator<Item = Occupant> {
        let reservation = Arc::new(self);
        on_nodes.iter().map(move |on_node| Occupant {
            uid: format!("{}@{}", reservation.unit, on_node.node).into(),
            node: on_node.node.clone(),
            requests: on_node.resources.clone(),
            tenure: LifetimeClass::Reserved(reservation.clone()),
            ..Occupant::default()
        })
    }

    /// Turns an assumed pod into a nominated one, which keeps its host ports, NUMA zones, volume attachments and
    /// anti-affinity, but requests nothing.
    pub fn nominated_pod(self, assumed: Occupant) -> Occupant {
        let attached = |Mount { driver, handle, .. }| Mount { driver, handle, ..Mount::default() };
        Occupant {
            uid: format!("{}@{}", assumed.uid, assumed.node).into(),
            requests: Resources::default(),
            tenure: LifetimeClass::Reserved(self.into()),
            pod: assumed.pod_info().map(|pod| PodInfo { is_nominated: true, ..pod.clone() }.into()),
            mounts: assumed.mounts.into_iter().map(attached).collect(),
            ..assumed
        }
    }
}
