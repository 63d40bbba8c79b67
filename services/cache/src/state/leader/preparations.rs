//! Commits whose claims must be bound before any of their pods is.
//!
//! The room is held, and the leader names a volume or a node for each claim. Kubernetes does the rest. If anything
//! goes wrong or takes too long, all of the holds are given up, and no pod has been bound.

use foldhash::HashMap;
use humantime::format_duration;
use tokio::time::Instant;
use ullage_k8s::storage::Claim;
use ullage_model::{Cluster, Mount, Name, Preemption, Unit};

use super::{Bind, Leader, pace::Pace, queue::Cause};
use crate::state::{ClusterState, PodStore, store::condition, volumes::Volumes};

const TURNED_DOWN: &str = "was turned down by its provisioner";

#[derive(Debug)]
pub(crate) struct VolumeWrite {
    pub(crate) unit: Name,
    pub(crate) commit: Name,
    pub(crate) term: u64,
    pub(crate) claim: Claim,
    /// The name and version of the volume to give it. Without one, a volume is to be made for `node`.
    pub(crate) volume: Option<(Name, Name)>,
    pub(crate) node: Name,
}

/// Only a write that failed has one. The watch shows the others.
pub(crate) struct VolumeResult {
    pub(crate) unit: Name,
    pub(crate) commit: Name,
    pub(crate) why: String,
}

pub(super) struct Preparation {
    commit: Name,
    priority: i32,
    binds: Vec<Bind>,
    deadline: Instant,
    /// The claims that have been asked for, each with the last version known to be from before that.
    asked: HashMap<Name, Name>,
    failure: Option<String>,
}

enum Step {
    Ready,
    Ask(Option<(Name, Name)>),
    Wait,
}

impl Leader {
    /// Starts `binds` once their claims are bound.
    pub(super) fn bind_when_ready(
        &mut self,
        unit: &Unit,
        binds: Vec<Bind>,
        cluster_state: &ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let mounts = binds
            .iter()
            .filter_map(|bind| cluster_state.cluster().occupant(&bind.pod.uid))
            .flat_map(|it| &it.mounts);
        let mut unbound =
            mounts.filter(|mount| !store.volumes.claims.get(&mount.claim).is_some_and(|it| it.is_bound));
        let Some((mount, first)) = unbound.next().zip(binds.first()) else { return self.start_binds(binds) };
        let why = condition(
            "BindingVolumes",
            &format!("its room is held until the claim {} and any others are bound", mount.claim),
        );
        binds
            .iter()
            .filter_map(|bind| store.pod(&bind.pod.uid))
            .for_each(|pod| self.notices.post(pod, why.clone(), now));
        let (commit, deadline) = (first.commit.clone(), now + self.times.volumes);
        self.preparations.insert(
            unit.key.clone(),
            Preparation {
                commit,
                priority: unit.priority,
                binds,
                deadline,
                asked: HashMap::default(),
                failure: None,
            },
        );
        self.are_volumes_changed = true;
    }

    /// Gives up the holds of a lower priority that stand between a waiting unit and a node. Nothing runs there
    /// yet, and their volumes go on being made.
    pub(super) fn take_prepared_room(&mut self, unit: &Unit, cluster: &Cluster) {
        let is_in_the_way = |bind: &Bind| {
            let Some((hold, id)) = cluster.occupant(&bind.pod.uid).zip(cluster.id(&bind.node)) else {
                return false;
            };
            let lacks = |wanted| cluster.check_free(id, &wanted, |kept| unit.may_take(kept)).is_err();
            unit.members.chunk_by(|a, b| a.template == b.template).map(|run| &run[0].template).any(|it| {
                cluster.check_static_filters(it, id).is_ok()
                    && lacks(it.requests.clone())
                    && !lacks(it.requests.minus(&hold.requests))
            })
        };
        let mut outranked = self.preparations.values_mut().filter(|it| it.priority < unit.priority);
        if unit.preemption != Preemption::Never
            && let Some(preparation) = outranked.find(|it| it.binds.iter().any(is_in_the_way))
        {
            preparation.failure =
                Some("its room went to a higher priority before its claims were bound".into());
            self.are_volumes_changed = true;
        }
    }

    /// `units` have pods that name the claims which have changed.
    pub(in crate::state) fn volumes_changed(&mut self, units: Vec<Name>) {
        self.changed.extend(units);
        self.are_volumes_changed = true;
    }

    pub(in crate::state) fn volume_written(&mut self, VolumeResult { unit, commit, why }: VolumeResult) {
        if let Some(preparation) = self.preparations.get_mut(&unit).filter(|it| it.commit == commit) {
            (preparation.failure, self.are_volumes_changed) = (Some(why), true);
        }
    }

    pub(super) fn review_preparations(
        &mut self,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let is_changed = self.preparations_pace.is_due(now) && std::mem::take(&mut self.are_volumes_changed);
        if is_changed {
            self.preparations_pace =
                Pace::after(self.preparations.values().map(|it| it.binds.len()).sum(), now);
        }
        let due =
            self.preparations.extract_if(.., |_, preparation| is_changed || preparation.deadline <= now);
        for (key, mut preparation) in Vec::from_iter(due) {
            let why = match self.advance(&key, &mut preparation, cluster_state.cluster(), &store.volumes, now)
            {
                Ok(None) => {
                    preparation.binds.iter().for_each(|bind| self.notices.withdraw(&bind.pod.uid));
                    self.start_binds(preparation.binds);
                    self.changed.insert(key);
                    continue;
                }
                Ok(Some(_)) if now < preparation.deadline => {
                    self.preparations.insert(key, preparation);
                    continue;
                }
                Ok(Some(claim)) => {
                    format!("the claim {claim} was not bound within {}", format_duration(self.times.volumes))
                }
                Err(why) => why,
            };
            let why = condition("VolumeBindingFailed", &why);
            let held =
                preparation.binds.into_iter().map(|bind| bind.pod.uid).filter(|uid| self.holds.contains(uid));
            self.release(&key, held.map(|uid| (uid, why.clone())).collect(), cluster_state, store, now);
            self.queue.requeue(&key, Cause::Fault, now);
        }
    }

    fn start_binds(&mut self, binds: Vec<Bind>) {
        self.unanswered_binds.extend(binds.iter().map(|bind| bind.pod.uid.clone()));
        self.new_binds.extend(binds);
    }

    /// Returns a claim that is still awaited.
    fn advance(
        &mut self,
        key: &Name,
        preparation: &mut Preparation,
        cluster: &Cluster,
        volumes: &Volumes,
        now: Instant,
    ) -> Result<Option<Name>, String> {
        preparation.failure.take().map_or(Ok(()), Err)?;
        let mut awaited = None;
        for Bind { pod, node, commit, .. } in &preparation.binds {
            let hold =
                cluster.occupant(&pod.uid).filter(|hold| hold.held && cluster.node_named(node).is_some());
            for mount in &hold.ok_or_else(|| format!("pod {} or its node went away", pod.name))?.mounts {
                let claim = volumes.claims.get(&mount.claim).filter(|claim| !claim.is_unusable);
                let claim = claim.ok_or_else(|| format!("the claim {} is being deleted", mount.claim))?;
                let step = step(claim, mount, node, &mut preparation.asked, cluster, volumes);
                if matches!(step, Err(TURNED_DOWN)) {
                    self.exclusions.provision_elsewhere(key, node.clone(), now);
                }
                match step.map_err(|why| format!("the claim {} {why}", claim.key))? {
                    Step::Ready => continue,
                    Step::Wait => {}
                    Step::Ask(volume) => {
                        let (unit, commit, claim, node) =
                            (key.clone(), commit.clone(), claim.clone(), node.clone());
                        self.volume_writes.push(VolumeWrite {
                            unit,
                            commit,
                            term: self.term,
                            claim,
                            volume,
                            node,
                        });
                    }
                }
                awaited = Some(claim.key.clone());
            }
        }
        Ok(awaited)
    }
}

fn step(
    claim: &Claim,
    mount: &Mount,
    node: &Name,
    asked: &mut HashMap<Name, Name>,
    cluster: &Cluster,
    volumes: &Volumes,
) -> Result<Step, &'static str> {
    if let Some(volume) = volumes.volume_of(claim) {
        let is_near = volume
            .model
            .nodes
            .as_ref()
            .zip(cluster.node_named(node))
            .is_none_or(|(near, node)| near.matches(node));
        return match (is_near, claim.is_bound) {
            (false, _) => Err("got a volume that the node cannot reach"),
            (true, true) => Ok(Step::Ready),
            (true, false) => Ok(Step::Wait),
        };
    }
    let mut ask = |volume| match asked.insert(claim.key.clone(), claim.resource_version.clone()) {
        None => Ok(Step::Ask(volume)),
        // A provisioner that cannot make the volume there takes the node's name off the claim.
        Some(before) if volume.is_none() && before != claim.resource_version => Err(TURNED_DOWN),
        Some(_) => Ok(Step::Wait),
    };
    match (&claim.selected_node, volumes.volume(&mount.chosen)) {
        _ if claim.volume.is_some() => Ok(Step::Wait),
        (Some(selected), _) if selected != node && !claim.shape.is_for_many_nodes() => {
            Err("is for another node")
        }
        (Some(_), _) => {
            asked.insert(claim.key.clone(), Name::default());
            Ok(Step::Wait)
        }
        (None, _) if mount.chosen.is_empty() => ask(None),
        (None, Some(volume)) if volume.is_available => {
            ask(Some((volume.name.clone(), volume.resource_version.clone())))
        }
        (None, _) => Err("lost its volume to another"),
    }
}
