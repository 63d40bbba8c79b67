//! Between the model's objects and the forms in which Ullage reads and writes them.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Value, json};
use ullage_cache::embedded::{Reply, Request, WatchEvent};
use ullage_k8s::{
    Decode, Event,
    storage::{BIND_COMPLETED, SELECTED_NODE},
};
use ullage_proto::cache::{self as pb, change::Kind, decision::Outcome};

use crate::{
    QueuePreemption,
    check::{Plan, Published, Reserved},
    clock::Clock,
    kubernetes::{Annotations, Kubernetes, Refusal},
    manifest::{self, NAMESPACE},
    objects::{Change, Condition, NodeState, Objects, Phase, Pod, PodId},
    scenario::{self, Amounts, Node, Resource},
};

const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Converts the model's changes to watch events, and the cache's requests to changes of the model.
pub(crate) struct Translator {
    /// By name.
    nodes: HashMap<String, usize>,
    /// By workload: its first pod, decoded. The others differ from it in a few fields.
    pods: HashMap<usize, ullage_k8s::Pod>,
}

#[expect(clippy::expect_used, reason = "the manifests are the simulator's own")]
fn decode<K: Decode>(object: &Value) -> K {
    ullage_k8s::decode(object).expect("a simulated object can be decoded")
}

fn claim_name(workload: usize, ordinal: usize) -> String {
    format!("claim-{workload}-{ordinal}")
}

fn job_uid(workload: usize) -> String {
    format!("job-{workload}")
}

fn claim_named(key: &str) -> Option<(usize, usize)> {
    let (workload, ordinal) = key.split_once("claim-")?.1.split_once('-')?;
    Some((workload.parse().ok()?, ordinal.parse().ok()?))
}

/// As long as a real one, and in the order of creation.
fn uid(id: PodId) -> String {
    format!("{id:036}")
}

fn condition(ullage_k8s::Condition { reason, message }: &ullage_k8s::Condition) -> Condition {
    (reason.to_string(), message.to_string())
}

impl Translator {
    pub(crate) fn new(nodes: &[Node]) -> Self {
        let nodes = nodes.iter().enumerate().map(|(index, node)| (node.name.clone(), index)).collect();
        Self { nodes, pods: HashMap::new() }
    }

    pub(super) fn storage_class() -> WatchEvent {
        WatchEvent::Class(Event::Added(decode(&manifest::storage_class())))
    }

    pub(super) fn queue_preemption(mode: QueuePreemption) -> ullage_model::QueuePreemption {
        match mode {
            QueuePreemption::Off => ullage_model::QueuePreemption::Off,
            QueuePreemption::Guaranteed => ullage_model::QueuePreemption::Guaranteed,
            QueuePreemption::Share => ullage_model::QueuePreemption::Share,
        }
    }

    /// The watch event for a change.
    pub(super) fn observed(&mut self, change: &Change, objects: &Objects) -> WatchEvent {
        match *change {
            Change::Node(_, NodeState { ref spec, is_cordoned, revision, .. }) => {
                let mut node = manifest::node(spec);
                node["metadata"]["labels"][manifest::REVISION] = revision.to_string().into();
                node["spec"] = json!({"unschedulable": is_cordoned});
                WatchEvent::Node(Event::Updated(decode(&node)))
            }
            Change::Queue(ref name, ref queue) => WatchEvent::UllageQueue(match queue {
                Some(queue) => Event::Updated(decode(&manifest::queue(queue))),
                None => Event::Deleted(format!("/{name}").into()),
            }),
            Change::Pod { ref before, ref after } => WatchEvent::Pod(match (before, after) {
                (None, Some(pod)) => Event::Added(self.pod(pod, objects)),
                (Some(_), Some(pod)) => Event::Updated(self.pod(pod, objects)),
                (before, None) => Event::Deleted(uid(before.as_ref().map_or(0, |pod| pod.id)).into()),
            }),
            Change::Job { workload, succeeded, is_stopped } => {
                WatchEvent::Job(Event::Updated(decode(&json!({
                    "metadata": {"uid": job_uid(workload)},
                    "spec": {"parallelism": objects.spec(workload).replicas, "suspend": is_stopped},
                    "status": {"succeeded": succeeded},
                }))))
            }
            Change::Budget { workload, allowed } => {
                let spec = objects.spec(workload);
                WatchEvent::Budget(match manifest::budget(spec).zip(allowed) {
                    Some((mut budget, allowed)) => {
                        budget["status"] = json!({"disruptionsAllowed": allowed});
                        Event::Updated(decode(&budget))
                    }
                    None => Event::Deleted(format!("{NAMESPACE}/{}", spec.name).into()),
                })
            }
            Change::Claim { workload, ordinal, claim: state } => {
                let name = claim_name(workload, ordinal);
                let mut claim = manifest::claim(&name);
                claim["metadata"]["uid"] = name.as_str().into();
                claim["metadata"]["resourceVersion"] = state.version.to_string().into();
                if let Some(node) = state.selected_node {
                    claim["metadata"]["annotations"][SELECTED_NODE] =
                        objects.nodes[node].spec.name.as_str().into();
                }
                if state.zone.is_some() {
                    claim["metadata"]["annotations"][BIND_COMPLETED] = "yes".into();
                    claim["spec"]["volumeName"] = name.into();
                }
                WatchEvent::Claim(Event::Updated(decode(&claim)))
            }
            Change::Volume { workload, ordinal, zone } => {
                let name = claim_name(workload, ordinal);
                WatchEvent::Volume(Event::Updated(decode(&manifest::volume(&name, &name, zone))))
            }
        }
    }

    fn pod(&mut self, pod: &Pod, objects: &Objects) -> ullage_k8s::Pod {
        let spec = objects.spec(pod.workload);
        let first = self.pods.entry(pod.workload).or_insert_with(|| {
            let scheduler = if spec.is_for_other_scheduler { "default-scheduler" } else { "ullage" };
            let mut first = manifest::pod(spec, "first", scheduler);
            let owner = match spec.kind {
                scenario::Kind::Deployment => Some(("ReplicaSet", spec.name.clone())),
                scenario::Kind::Job if !spec.is_movable => None,
                _ => Some(("Job", job_uid(pod.workload))),
            };
            if let Some((kind, uid)) = owner {
                first["metadata"]["ownerReferences"] =
                    json!([{"kind": kind, "name": spec.name, "uid": uid, "controller": true}]);
            }
            decode(&first)
        });
        let condition = |condition: &Option<Condition>| {
            let (reason, message) = condition.as_ref()?;
            Some(ullage_k8s::Condition { reason: reason.into(), message: message.into() })
        };
        let mut decoded = ullage_k8s::Pod {
            uid: uid(pod.id).into(),
            name: format!("pod-{:09}", pod.id).into(),
            resource_version: pod.version.to_string().into(),
            created: pod.created.as_secs() as i64,
            node: pod.node.map(|node| objects.nodes[node].spec.name.as_str().into()),
            phase: match pod.phase {
                Phase::Pending => ullage_k8s::Phase::Pending,
                Phase::Running => ullage_k8s::Phase::Running,
                Phase::Succeeded => ullage_k8s::Phase::Succeeded,
                Phase::Failed => ullage_k8s::Phase::Failed,
            },
            readiness: match pod.phase {
                Phase::Pending => ullage_k8s::Readiness::Pending,
                _ => ullage_k8s::Readiness::Ready,
            },
            terminating: pod.is_terminating,
            grace_ends: pod.grace_ends.map(|it| it.as_secs() as i64),
            scheduled_at: pod.bound.map(|it| it.as_secs() as i64),
            charged_queue: pod.charged_queue.as_ref().map(Into::into),
            // Only a pod that a cache has bound may move, and one that ran from the start stands for such a pod.
            term: pod.term.or((pod.node.is_some() && objects.spec(pod.workload).is_movable).then_some(0)),
            next_in_commit: pod.next_in_commit.map(|id| uid(id).into()),
            minimum_at_commit: pod.minimum_at_commit,
            rejected: pod.is_rejected,
            rejection_cause: ullage_k8s::RejectionCause::NodeOrPod,
            unscheduled: condition(&pod.unscheduled),
            nominated: pod.nominated.as_ref().map(Into::into),
            disruption: condition(&pod.disruption_target),
            ..first.clone()
        };
        if let Some(unit) = &pod.backfilled_for {
            decoded.times.get_or_insert_default().backfilled_for = Some(unit.into());
        }
        if spec.kind == scenario::Kind::Job && spec.replicas > 1 {
            let index = (COMPLETION_INDEX.into(), pod.ordinal.to_string().into());
            let labels = decoded.labels.iter().map(|(key, value)| (key.clone(), value.clone()));
            decoded.labels = Arc::new(labels.chain([index]).collect());
        }
        for claim in &mut decoded.claims {
            claim.key = format!("{NAMESPACE}/{}", claim_name(pod.workload, pod.ordinal)).into();
        }
        decoded
    }

    /// The API server carries out a request.
    pub(super) fn carry_out(
        &self,
        request: &Request,
        kubernetes: &mut Kubernetes,
        clock: &mut Clock,
    ) -> Reply {
        let id = |uid: &str| uid.parse::<PodId>().unwrap_or_default();
        let result = match request {
            &Request::Bind {
                ref pod,
                ref node,
                term,
                ref next_in_commit,
                minimum,
                ref queue,
                ref backfilled_for,
            } => {
                let [queue, backfilled_for] =
                    [queue, backfilled_for].map(|it| it.as_ref().map(ToString::to_string));
                let annotations = Annotations {
                    term,
                    next_in_commit: next_in_commit.as_deref().map(id),
                    minimum,
                    queue,
                    backfilled_for,
                };
                kubernetes.bind(id(pod), self.nodes[node.as_str()], annotations, clock)
            }
            Request::Evict { pod, is_dry_run, why } => {
                kubernetes.evict(id(pod), *is_dry_run, clock).inspect(|()| {
                    if why.reason == "Moved" && !is_dry_run {
                        kubernetes.mark_moved(id(pod));
                    }
                })
            }
            Request::SetDisruptionTarget { pod, condition: why } => {
                kubernetes.change_pod(id(pod), |pod| pod.disruption_target = why.as_ref().map(condition))
            }
            Request::SetUnschedulable { pod, version, condition: why, nominated } => {
                match kubernetes.objects().pods.get(&id(pod)).filter(|it| version.parse() == Ok(it.version)) {
                    Some(_) => kubernetes.change_pod(id(pod), |pod| {
                        pod.unscheduled = Some(condition(why));
                        pod.nominated = nominated.as_ref().map(ToString::to_string);
                    }),
                    None => Err(Refusal::Conflict),
                }
            }
            Request::SelectNode { claim, version, node } => {
                match claim_named(claim).zip(version.parse().ok()) {
                    Some((claim, version)) => {
                        kubernetes.select_node(claim, version, self.nodes[node.as_str()], clock)
                    }
                    None => Err(Refusal::Conflict),
                }
            }
            Request::RecordEvent => Ok(()),
        };
        match result {
            Ok(()) => Reply::Done,
            Err(Refusal::Conflict) => Reply::Outdated,
            Err(Refusal::Budget) => Reply::Refused("it would violate the pod's disruption budget".into()),
        }
    }

    pub(super) fn assigned(assignment: &pb::Assignment) -> Option<Published> {
        assignment.unit.as_ref()?.key.strip_prefix("pod/")?.parse().ok().map(Published::Assigned)
    }

    /// The decision's plan, if it preempts.
    pub(super) fn plan(&self, decision: &pb::Decision) -> Option<Plan> {
        let Some(Outcome::Place(place)) = &decision.outcome else { return None };
        let pods =
            place.placements.iter().filter_map(|it| Some((it.uid.parse().ok()?, self.nodes[&it.node])));
        let victims = Vec::from_iter(place.victims.iter().filter_map(|uid| uid.parse().ok()));
        (!victims.is_empty() && place.moves.is_empty()).then(|| Plan { pods: pods.collect(), victims })
    }

    /// What the checker needs of a change that the leader publishes.
    pub(super) fn seen(&self, change: pb::Change, objects: &Objects) -> Option<Published> {
        Some(match change.kind? {
            Kind::Node(node) => {
                Published::Node { node: self.nodes[&node.name], is_cordoned: node.unschedulable }
            }
            Kind::OccupantRemoved(uid) => uid.parse().map_or(Published::Unreserved(uid), Published::Gone),
            Kind::Occupant(pb::Occupant { uid, node, requests, held, reservation, pod, .. }) => {
                let node = self.nodes[&node];
                let Some(reservation) = reservation else {
                    let is_leaving = pod.is_some_and(|it| it.leaving);
                    return Some(Published::Pod {
                        pod: uid.parse().ok()?,
                        node,
                        is_assumed: held,
                        is_leaving,
                    });
                };
                let amount = |name| requests.iter().find(|it| it.name == name).map_or(0, |it| it.amount);
                let (millicpu, memory_mib, gpus) =
                    (amount("cpu"), amount("memory") >> 20, amount(manifest::GPU));
                let gang = reservation.unit.strip_prefix("group/").and_then(|key| key.split_once('/'));
                let reserved = Reserved {
                    node,
                    amounts: Amounts { millicpu, memory_mib, gpus },
                    priority: reservation.priority,
                    is_for_starving: reservation.purpose() == pb::Purpose::Starving,
                    is_for_preemptor: reservation.purpose() == pb::Purpose::Preempting,
                    workload: gang.and_then(|it| objects.by_name.get(it.1).copied()),
                    gang: gang.map(|it| it.1.into()),
                    pod: reservation.unit.strip_prefix("pod/").and_then(|uid| uid.parse().ok()),
                };
                Published::Reserved(uid, reserved)
            }
            Kind::QueueShare(pb::QueueShareChange { key, share }) => {
                let each = share.iter().filter_map(|it| match it.name.as_str() {
                    "cpu" => Some((Resource::Cpu, it.amount)),
                    "memory" => Some((Resource::Memory, it.amount >> 20)),
                    manifest::GPU => Some((Resource::Gpu, it.amount)),
                    _ => None,
                });
                Published::Share(key, each.collect())
            }
            Kind::Queue(pb::QueueChange { key, queue: None }) => Published::Share(key, Default::default()),
            _ => return None,
        })
    }
}
