//! A program that was written against what the libraries gained in release 2. It must compile and pass as it is.
//!
//! The new types may gain fields and variants, so they are built from their defaults, and only read.

use std::{sync::Arc, time::{Duration, UNIX_EPOCH}};

use anyhow::Result;
use serde_json::json;
use ullage_engine::{Consolidation, DefaultScores, Engine, Forecast, LoadAware, Registry, Strategy, Work, consolidate, forecast, forecast_all};
use ullage_k8s as k8s;
use ullage_mesh::Backoff;
use ullage_mirror::Feature;
use ullage_model::{
    Change, Cluster, Horizon, Labels, LifetimeClass, LimitKind, Member, Movable, Name, Node, Occupant, OccupantKind, OverLimit,
    PodInfo, Preemption, Queue, QueueChange, QueueUse, Resources, SchedulingSpec, Standing, Subgroup, Transaction, Unit, derived_labels,
    resources::{CPU, PODS},
};

/// Every other name that is new.
#[allow(unused_imports)]
mod names {
    use ullage_engine::Ending;
    use ullage_k8s::{
        ExtendedRequest, GangSpec, HyperNode, Job, MAX_SILENCE, NetworkTopology, Owner, PodClaim, PodDeviceNeeds, PodTimes, Preemptibility,
        Protection, Readiness, RejectionCause, ResourceQuota, SpecError, WORKLOAD_KINDS, Workload, cnr::ReportedResources,
        devices::{BindingState, ClaimConsumer, DeviceTaintRule, EXTENDED_RESOURCE_CLAIM, FINALIZER, ResourceClaim, ResourceSlice},
        group::{GroupKind, GroupSpec},
        is_ignored_on_pod,
        queue::{PoolSpec, QUEUE_LABEL, QueueName, QueueObject, QueueSpec},
    };
    use ullage_mirror::{MAX_UNIT_BYTES, device_state, propose_devices, proposed_devices};
    use ullage_model::{
        AffinityKind, Allocation, BudgetUse, Capacity, CapacitySurvey, ClaimRequest, DeviceAllocator, Domains, FilterFailure, FilterState,
        GangSurplus, LabelIndex, Log, Losses, MAX_QUEUE_DEPTH, NodeLoad, NodePool, NodeResources, NumaPolicy, PodConstraints, PodCountCache,
        PodDevices, Preemptor, PreferenceScores, QueuePreemption, QueueRank, QueueRequest, Queues, Remedy, ReplicaHost, ReservationAccess,
        SYSTEM_CLUSTER_CRITICAL, SelectorIndex, Share, Start, SubgroupTree, TakeBack, UsableReservations,
        batch::{unlisted, with_reclaimed},
        devices::{
            AllocatedClaim, AllocatedDevice, Attribute, ClaimAllocation, ClaimSpec, CounterSet, Device, DeviceChange, DeviceClass,
            DeviceConstraint, DeviceCost, DeviceRequest, DeviceSelector, Devices, Holder, Listed, PodClaims, Proposal, Scalar, Slice,
        },
        distribute_resources, id_list, job_of,
        resources::{BATCH_CPU, BATCH_MEMORY, device_class_of, device_class_resource},
        with_pod_names,
    };
}

const NOW: i64 = 1_800_000_000;

fn labels(key: &str, value: impl ToString) -> Arc<Labels> {
    Arc::new(Labels::from([(Name::from(key), Name::from(value.to_string()))]))
}

fn cpus(count: i64) -> Resources {
    Resources::from([(CPU, count * 1000), (PODS, 1)])
}

fn spec(count: i64) -> Arc<SchedulingSpec> {
    Arc::new(SchedulingSpec { requests: cpus(count), ..SchedulingSpec::default() })
}

fn unit(count: i64, labels: Arc<Labels>) -> Unit {
    let member = Member { uid: "new".into(), template: spec(count), labels: labels.clone(), ..Member::default() };
    Unit { key: "pod/default/new".into(), labels, members: vec![member], needed: 1.into(), preemption: Preemption::Never, ..Unit::default() }
}

/// Nodes `a` and `b` have 4 CPUs, and on each a pod of the node's name has 2.
fn cluster(labels: Arc<Labels>) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.set_date(UNIX_EPOCH + Duration::from_secs(NOW as u64));
    for name in ["a", "b"] {
        let allocatable = Resources::from([(CPU, 4000), (PODS, 110)]);
        cluster.apply(Change::Node(Arc::new(Node { name: name.into(), allocatable, ..Node::default() })));
        let pod = Some(Arc::new(PodInfo { name: name.into(), labels: labels.clone(), ..PodInfo::default() }));
        cluster.apply(Change::Occupant(Occupant { uid: name.into(), node: name.into(), requests: cpus(2), pod, ..Occupant::default() }));
    }
    cluster
}

fn engine() -> Result<Engine> {
    let load_aware: LoadAware = serde_json::from_value(json!({"cpuThresholdPercent": 80}))?;
    let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?)
        .with_default_scores(DefaultScores::for_strategy(Strategy::Spread))
        .with_load_aware(Some(load_aware));
    engine.set_share(None);
    engine.set_max_steps(Some(1_000_000));
    Ok(engine)
}

#[test]
fn a_queue_counts_its_pods_and_limits_a_unit() -> Result<()> {
    let in_team = labels(derived_labels::QUEUE, "team");
    let (mut cluster, mut team) = (cluster(in_team.clone()), Queue::default());
    (team.guaranteed, team.limit) = ([(CPU, 5000)].into(), [(CPU, 5000)].into());
    cluster.apply_to_queues([QueueChange::Queue("team".into(), Some(Arc::new(team)))]);
    let QueueUse { used, running_pods, .. } = cluster.queues().usage("team");
    assert_eq!((used.get(CPU), running_pods), (Some(4000), 2));

    let [small, large] = [1, 2].map(|count| unit(count, in_team.clone()));
    assert_eq!(small.standing(&cluster), Some(Standing::Guaranteed));
    let request = large.queue_request(cluster.queues()).unwrap();
    let OverLimit { kind, left, asked, .. } = large.check_limits(&request, Horizon::Now, &cluster).unwrap_err();
    assert_eq!((kind, left, asked), (LimitKind::Limit, 1000, 2000));
    assert!(Feature::Queues.is_used_by(&large) && Feature::ALL.contains(&Feature::Devices));

    let mut engine = engine()?;
    assert!(engine.place(&large, Vec::new(), &mut cluster).is_err() && engine.place(&small, Vec::new(), &mut cluster).is_ok());
    let Work { steps: _, is_cut_off, .. } = engine.last_work();
    assert!(!is_cut_off);
    Ok(())
}

#[test]
fn a_unit_starts_when_a_pod_ends_or_is_moved() -> Result<()> {
    let (ending, whole, mut engine) = (labels(derived_labels::ENDS, NOW + 60), unit(4, Arc::default()), engine()?);
    let Forecast { start, after, .. } = forecast(&mut engine, &whole, Vec::new(), cluster(ending.clone()));
    assert_eq!((start, after[0].end), (Some(NOW + 60), Some(NOW + 60)));
    assert_eq!(forecast_all(&mut self::engine()?, vec![whole.clone()], cluster(ending)), [(whole.key.clone(), NOW + 60)]);

    let mut cluster = cluster(Arc::default());
    let movable = Movable::new(cluster.occupant("a").unwrap(), spec(2), Vec::new()).unwrap();
    let Consolidation { place, moves, .. } = consolidate(&mut self::engine()?, (&whole, &[]), &[movable], &mut cluster).unwrap();
    assert_eq!((place.placements[0].node.as_str(), moves[0].node.as_str()), ("a", "b"));
    Ok(())
}

#[test]
fn a_transaction_leaves_the_cluster_as_it_was() {
    let mut cluster = cluster(Arc::default());
    let (id, pod) = (cluster.id("a").unwrap(), cluster.occupant("a").unwrap());
    assert!(matches!((pod.kind(), pod.lifetime_class()), (OccupantKind::BoundPod(_), LifetimeClass::Batch)));
    let mut transaction = Transaction::new(&mut cluster);
    transaction.remove("a");
    assert_eq!(transaction.signed_free(id, CPU), 4000);
    drop(transaction);
    assert_eq!((cluster.signed_free(id, CPU), cluster.allocatable(id).get(CPU)), (2000, Some(4000)));
    assert_eq!([4, 5].map(|count| cluster.exceeds_every_node(&spec(count))), [false, true]);
    assert!(cluster.check_static_filters(&spec(5), id).is_ok() && cluster.check_free(id, &cpus(3), |_| false).is_err());
}

#[test]
fn queues_subgroups_and_delays_are_read() -> Result<()> {
    let object = json!({"metadata": {"name": "team"}, "spec": {"limit": {"cpu": "2"}, "weight": 3}});
    let k8s::queue::InFormat::<0>(queue) = k8s::decode(&object).map_err(anyhow::Error::msg)?;
    assert_eq!((queue.format, queue.spec.limit.get(CPU), queue.spec.weight), (k8s::queue::QueueFormat::Ullage, Some(2000), 3.0));

    let path = [Subgroup::new("decode", 1), Subgroup::new("workers", 4)];
    assert_eq!(Subgroup::path_in(&Labels::from([Subgroup::label(&path).unwrap()])), path);
    let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
    assert_eq!([0, 1, 9].map(|failures| backoff.delay(failures).as_secs()), [1, 2, 5]);
    Ok(())
}
