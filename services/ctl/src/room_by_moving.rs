//! Which pods would make room for a unit by moving, whether they have opted in or not.
//!
//! The cache's state has only a part of a running pod's spec. So a plan is first made with that, and then again with what
//! the API server has of each pod that it names.

use std::{collections::BTreeSet, fmt, sync::Arc};

use k8s_openapi::api::core::v1::Pod as ApiPod;
use kube::{Api, Client};
use serde::Serialize;
use ullage_engine::{Consolidation, Engine, consolidate};
use ullage_k8s::{Pod, annotations::MOVABLE, within_deadline};
use ullage_mesh::clip;
use ullage_model::{
    Cluster, LifetimeClass, Movable, Name, Occupant, OccupantKind, Placement, Resources, SchedulingSpec,
    Toleration, Unit,
    resources::{PODS, is_device},
};

use crate::output::{noun, quantity, some_of};

const MAX_PLANS: usize = 8;
/// No more pods are read from the API server.
const MAX_READ: usize = 256;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RoomByMoving {
    /// The resource that the unit lacks, and how much of it is free in all.
    resource: Name,
    free: i64,
    moves: Vec<Move>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Move {
    pod: String,
    from: Name,
    to: Name,
}

/// `cluster` is left as it was.
pub(crate) async fn find(
    unit: &Unit,
    engine: &mut Engine,
    cluster: &mut Cluster,
    kubernetes: Option<&Client>,
    notes: &mut Vec<String>,
) -> Option<RoomByMoving> {
    let (resource, free) = scarcest(unit, cluster)?;
    let mut movable = Vec::from_iter(cluster.occupants().filter_map(|it| guess(it, cluster)));
    movable.sort_by(|a, b| a.uid.cmp(&b.uid));
    let (mut read, mut with_volumes) = (BTreeSet::new(), BTreeSet::new());
    for _ in 0..MAX_PLANS {
        let Consolidation { moves, .. } = consolidate(engine, (unit, &[]), &movable, cluster)?;
        let unread = Vec::from_iter(moves.iter().map(|it| &it.uid).filter(|uid| !read.contains(*uid)));
        let mut can_read = read.len() + unread.len() <= MAX_READ;
        for uid in &unread {
            let occupant = cluster.occupant(uid)?;
            let Some(pod) = (if can_read { get(occupant, kubernetes).await } else { None }) else {
                can_read = false;
                break;
            };
            read.insert(pod.uid.clone());
            with_volumes.extend((!pod.claims.is_empty()).then(|| pod.uid.clone()));
            movable.retain(|it| it.uid != pod.uid);
            let has_claims =
                pod.devices.as_ref().is_some_and(|it| !it.claims.is_empty() || it.extended_claim.is_some());
            if pod.has_controller && !has_claims {
                movable.extend(Movable::new(occupant, pod.template, Vec::new()));
            }
        }
        if !can_read {
            notes.push("the pods to move were not read from Kubernetes, so their controllers and node selectors are not checked".into());
        } else if !unread.is_empty() {
            continue;
        } else if moves.iter().any(|it| with_volumes.contains(&it.uid)) {
            notes.push("a pod to move has volumes, which may not reach the other node".into());
        }
        return Some(RoomByMoving {
            resource,
            free,
            moves: moves.iter().filter_map(|it| Move::new(it, cluster)).collect(),
        });
    }
    None
}

/// The unit's device, or else the resource of which it needs the most of what is free, with that. `None` if too little is.
fn scarcest(unit: &Unit, cluster: &Cluster) -> Option<(Name, i64)> {
    let asked = Resources::total(unit.members.iter().take(unit.needed.members).map(|it| &it.spec().requests));
    let free = |name: &str| {
        cluster.nodes().map(|(id, _)| cluster.free_without_reservations(id, name).max(0)).sum::<i128>()
    };
    let all = Vec::from_iter(
        asked
            .iter()
            .filter(|&(name, amount)| name != PODS && amount > 0)
            .map(|(name, amount)| (name, amount, free(name))),
    );
    let most = all.iter().max_by_key(|&&(name, amount, free)| {
        (free < amount.into(), is_device(name), i128::from(amount) * 1000 / free.max(1))
    })?;
    (most.2 >= most.1.into()).then(|| (most.0.clone(), most.2.try_into().unwrap_or(i64::MAX)))
}

/// The pod as far as the cache's state has it. It tolerates what its node has.
fn guess(occupant: &Occupant, cluster: &Cluster) -> Option<Movable> {
    let OccupantKind::BoundPod(pod) = occupant.kind() else { return None };
    if *occupant.lifetime_class() == LifetimeClass::Resident
        || pod.is_terminating()
        || !pod.gang.is_empty() && !cluster.can_lose(&pod.gang, |uid| *uid == occupant.uid)
    {
        return None;
    }
    let taints = cluster.node_named(&occupant.node)?.taints.iter();
    let spec = SchedulingSpec {
        requests: occupant.requests.clone(),
        tolerations: taints.map(|it| Toleration { key: it.key.clone(), value: None, effect: None }).collect(),
        presence: pod.presence.clone(),
        ..SchedulingSpec::default()
    };
    Movable::new(occupant, Arc::new(spec), Vec::new())
}

async fn get(occupant: &Occupant, kubernetes: Option<&Client>) -> Option<Pod> {
    let info = occupant.pod_info()?;
    let pod =
        within_deadline(Api::<ApiPod>::namespaced(kubernetes?.clone(), &info.namespace).get(&info.name))
            .await
            .ok()?;
    ullage_k8s::decode::<Pod>(&serde_json::json!(pod)).ok().filter(|pod| pod.uid == occupant.uid)
}

impl Move {
    fn new(to: &Placement, cluster: &Cluster) -> Option<Self> {
        let occupant = cluster.occupant(&to.uid)?;
        let pod = occupant.pod_info()?;
        Some(Self {
            pod: format!("{}/{}", pod.namespace, pod.name),
            from: occupant.node.clone(),
            to: to.node.clone(),
        })
    }
}

impl fmt::Display for RoomByMoving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.resource.ends_with("/gpu") { "GPUs" } else { noun(&self.resource) };
        let pods = some_of(&Vec::from_iter(self.moves.iter().map(|it| &it.pod)));
        writeln!(
            f,
            "\n{} {} are free; moving {pods} would make room.",
            quantity(&self.resource, self.free),
            clip(what)
        )?;
        writeln!(f, "A pod is moved only if it has {MOVABLE}: \"true\", or its queue is movable.")
    }
}
