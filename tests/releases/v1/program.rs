//! A program that was written against the libraries of release 1. It must compile and pass as it is.
//!
//! The types of the model and the engine are built with every field and matched with every variant. Protobuf
//! messages gain fields, so they end in `..Default::default()`. What `ullage_k8s` decodes is only read.

use std::{collections::BTreeMap, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use serde_json::{Value, json};
use ullage_engine::{
    Advice, Domain, Engine, Key, Load, NodeSet, Plugins, Policy, PropertyFilter, PropertyScore, Refusal,
    Registry, RegistryError, Shortage, Strategy, UnitPlugin, Weight, Weights,
};
use ullage_k8s as k8s;
use ullage_mesh::{Addr, Fatal, Mesh, MeshArgs, ResponseStream, Retry, Role, Services, Span};
use ullage_mirror::{Malformed, Mirror, MirrorError, Wire};
use ullage_model::{
    Affinity, Alignment, Bond, Budget, Change, Claim, Cluster, Column, Container, Counter, Details, Dimension,
    Gang, Grant, HostPort, InitContainer, LabelSelector, Labels, Leanings, Member, Misfit, Mount, Name, Needs,
    Node, NodeId, NodeSelector, NodeSelectorTerm, NumaBinding, Occupant, Operator, Place, Placement,
    PodRequests, PodSelector, PodTerm, Precedence, Preemption, Presence, Profile, Property, Purpose, Quantity,
    QuantityError, Quorum, Report, Requirement, Reservation, Resources, Room, Shared, SortResource, SortRule,
    Spread, Taint, TaintEffect, Template, Tenure, Toleration, Touch, Unit, Version, Violation, Volume,
    VolumeShape, Wait, WaitReason, Wanted, Zone, Zones, parse_node_name,
    resources::{self, CPU, MEMORY, PODS, RECLAIMED_MEMORY, RECLAIMED_MILLICPU},
};
use ullage_proto::{
    cache as pb,
    cache::cache_service_client::CacheServiceClient,
    unit_plugin::{
        self as advise,
        unit_plugin_service_client::UnitPluginServiceClient,
        unit_plugin_service_server::{UnitPluginService, UnitPluginServiceServer},
    },
};

fn labels(key: &str, value: &str) -> Labels {
    Labels::from([(Name::from(key), Name::from(value))])
}

fn cpus(count: i64) -> Resources {
    Resources::from([(CPU, count * 1000), (PODS, 1)])
}

fn selector(key: &str, value: &str) -> NodeSelector {
    let requirement = Requirement { key: key.into(), operator: Operator::In, values: vec![value.into()] };
    NodeSelector { terms: vec![NodeSelectorTerm { labels: vec![requirement], fields: Vec::new() }] }
}

/// It has 4 CPUs, and its name starts with its rack.
fn node(name: &str) -> Node {
    Node {
        name: name.into(),
        labels: labels("rack", &name[..1]),
        taints: vec![Taint { key: "old".into(), value: "".into(), effect: TaintEffect::PreferNoSchedule }],
        unschedulable: false,
        backed_off: false,
        allocatable: Resources::from([(CPU, 4000), (MEMORY, 8 << 30), (PODS, 110)]),
        attach_limits: Resources::default(),
    }
}

fn cluster() -> Cluster {
    let mut cluster = Cluster::default();
    for name in ["a1", "b1", "b2"] {
        assert!(cluster.apply(Change::Node(Arc::new(node(name)))));
    }
    cluster
}

fn template(count: i64) -> Template {
    Template {
        requests: cpus(count),
        node_selector: Labels::new(),
        node_affinity: None,
        tolerations: vec![Toleration { key: "old".into(), value: None, effect: None }],
        qos_level: Name::default(),
        preferred_nodes: Vec::new(),
        spread: Vec::new(),
        presence: Arc::new(Presence { ports: Vec::new(), terms: Vec::new(), alignment: None }),
    }
}

/// A gang of pods that each take a whole node, in one rack.
fn gang(size: usize) -> Unit {
    let member = |index| Member {
        uid: format!("uid-{index}").into(),
        template: Arc::new(template(4)).shared(),
        labels: Arc::new(labels("app", "train")).shared(),
        claims: Vec::new(),
        role: Name::default(),
        is_daemon: false,
    };
    Unit {
        key: "group/default/train".into(),
        namespace: "default".into(),
        name: "train".into(),
        labels: Arc::new(labels("app", "train")),
        priority: 10,
        precedence: Precedence::Ordinary,
        preemption: Preemption::Allowed,
        spared: Vec::new(),
        members: (0..size).map(member).collect(),
        needed: Quorum { members: size, roles: BTreeMap::new() },
        min_resources: Resources::default(),
        affinity: Affinity {
            required_topology: vec!["rack".into()],
            preferred_topology: Vec::new(),
            node_selector: None,
            sort_rules: vec![SortRule { resource: SortResource::Cpu, dimension: Dimension::Available, descending: false }],
        },
        anchors: Vec::new(),
        is_starving: false,
    }
}

fn occupant(uid: &str, node: &str) -> Occupant {
    let profile = Profile {
        namespace: "default".into(),
        name: uid.into(),
        labels: Arc::new(labels("app", "web")),
        priority: 1,
        created: 1_700_000_000,
        is_leaving: false,
        gang: Name::default(),
        role: Name::default(),
        is_head: false,
        is_nominated: false,
        presence: Arc::default(),
    };
    Occupant {
        uid: uid.into(),
        node: node.into(),
        requests: cpus(3),
        held: false,
        tenure: Tenure::Service,
        pod: Some(Arc::new(profile)),
        mounts: Vec::new(),
        zones: Zones::new(),
    }
}

fn report() -> Report {
    let zone = Zone { id: 0, socket: Some(0), capacity: cpus(4), allocatable: cpus(4), allocations: vec![("default/web/u".into(), cpus(1))] };
    let details = Details {
        properties: vec![Property { name: "heat".into(), values: vec!["high".into()], quantity: Some("95".into()) }],
        taints: vec![("reclaimed_cores".into(), Taint { key: "noisy".into(), value: "".into(), effect: TaintEffect::NoSchedule })],
        topology_policy: "None".into(),
        pins_cpus: Some(true),
        pins_memory: None,
        zones: vec![zone],
    };
    Report { node: "a1".into(), allocatable: Resources::from([(RECLAIMED_MILLICPU, 500)]), details: Arc::new(details) }
}

fn shape() -> VolumeShape {
    VolumeShape { class: "local".into(), attributes_class: "".into(), bytes: 1 << 30, modes: vec!["ReadWriteOnce".into()], is_block: false }
}

/// A pod with every kind of constraint.
fn demanding() -> Member {
    let pods = PodSelector {
        labels: Some(LabelSelector(vec![Requirement::one_of("app", ["web"])])),
        namespaces: vec!["default".into()],
        namespace_selector: None,
    };
    let presence = Presence {
        ports: vec![HostPort { ip: "".into(), protocol: "TCP".into(), port: 80 }],
        terms: vec![PodTerm { pods: pods.clone(), topology_key: "rack".into(), bond: Bond::Apart }],
        alignment: Some(Alignment {
            containers: vec![Container { requests: cpus(1), is_passing: false }],
            is_guaranteed: true,
            binding: NumaBinding::None,
            also_bound: Vec::new(),
        }),
    };
    let spread = Spread { pods, topology_key: "rack".into(), max_skew: 1, min_domains: 1, is_required: false, honours_affinity: true, honours_taints: false };
    let preferred_nodes = vec![(5, selector("rack", "b").terms.remove(0))];
    let claim = Claim {
        mount: Mount { claim: "default/data".into(), driver: "".into(), handle: "".into(), chosen: "".into() },
        is_exclusive: false,
        nodes: Vec::new(),
        wanted: Some(Arc::new(Wanted { shape: shape(), selector: LabelSelector(Vec::new()), provision_on: None })),
    };
    let template = Template { spread: vec![spread], preferred_nodes, presence: Arc::new(presence), ..template(1) };
    Member { template: Arc::new(template), claims: vec![claim], ..gang(1).members.remove(0) }
}

fn changes() -> Vec<Change> {
    vec![
        Change::Node(Arc::new(node("c1"))),
        Change::Report(report()),
        Change::Occupant(occupant("web", "a1")),
        Change::Namespace("default".into(), Some(labels("team", "ml"))),
        Change::Volume("disk".into(), Some(Arc::new(Volume { shape: shape(), labels: Labels::new(), nodes: Some(selector("rack", "b")) }))),
        Change::Budget("default/all".into(), Some(Budget { selector: LabelSelector::default(), allowed: 1 })),
        Change::Gang("group/default/old".into(), Some(Gang { quorum: Quorum::from(2), priority: 3 })),
        Change::NodeRemoved("c1".into()),
        Change::ReportRemoved("b1".into()),
        Change::OccupantRemoved("gone".into()),
    ]
}

fn subject(change: &Change) -> &Name {
    match change {
        Change::Node(node) => &node.name,
        Change::Report(report) => &report.node,
        Change::Occupant(occupant) => &occupant.uid,
        Change::NodeRemoved(name) | Change::ReportRemoved(name) | Change::OccupantRemoved(name) => name,
        Change::Namespace(name, _) | Change::Volume(name, _) | Change::Budget(name, _) | Change::Gang(name, _) => name,
    }
}

fn topic(misfit: &Misfit) -> &str {
    match misfit {
        Misfit::Absent | Misfit::Cordoned | Misfit::Tainted | Misfit::NotSelected | Misfit::BackedOff | Misfit::Property => "node",
        Misfit::Insufficient(resource) => resource,
        Misfit::PortTaken | Misfit::PodAffinity | Misfit::PodAntiAffinity | Misfit::Shunned | Misfit::Skewed => "peers",
        Misfit::VolumeElsewhere | Misfit::NoVolume | Misfit::AttachLimit | Misfit::ClaimInUse => "volumes",
        Misfit::Numa => "zones",
    }
}

fn complaint(violation: Violation) -> String {
    match violation {
        Violation::TooFew { placed, needed } => format!("{placed} of {needed}"),
        Violation::RoleShort(name) | Violation::NotAMember(name) | Violation::OutsideDomain(name) | Violation::NotSelected(name) => name.into(),
        Violation::DoesNotFit { placement: Placement { uid: _, node }, misfit } | Violation::NoRoomToReserve { node, misfit } => format!("{node}: {}", topic(&misfit)),
        Violation::TooLittle(resources) => resources.to_string(),
        Violation::BadReservation => "reservation".into(),
        Violation::BadVictim { uid, why } => format!("{uid}: {why}"),
    }
}

fn nodes_of(place: &Place) -> Vec<&str> {
    let mut nodes: Vec<&str> = place.placements.iter().map(|placement| placement.node.as_str()).collect();
    nodes.sort();
    nodes
}

/// Never called: these have only to compile.
#[allow(dead_code)]
mod signatures {
    use super::*;

    fn model(a: Operator, b: TaintEffect, c: Bond, d: NumaBinding, e: Precedence, f: Preemption, g: Purpose, h: SortRule, i: Tenure, j: Touch, k: WaitReason, l: QuantityError) {
        let (Operator::In | Operator::NotIn | Operator::Exists | Operator::DoesNotExist | Operator::Gt | Operator::Lt | Operator::Unknown) = a;
        let (TaintEffect::NoSchedule | TaintEffect::PreferNoSchedule | TaintEffect::NoExecute) = b;
        let (Bond::Together | Bond::Apart | Bond::Preferred(i32::MIN..=i32::MAX)) = c;
        let (NumaBinding::None | NumaBinding::Bound | NumaBinding::Exclusive) = d;
        let (Precedence::Ordinary | Precedence::Running | Precedence::PartBound) = e;
        let (Preemption::Never | Preemption::Allowed | Preemption::OfStaying) = f;
        let (Purpose::Starving | Purpose::LateMembers | Purpose::Preempting) = g;
        let (SortResource::Cpu | SortResource::Memory | SortResource::Gpu) = h.resource;
        let (Dimension::Capacity | Dimension::Available) = h.dimension;
        let (Tenure::Batch | Tenure::Service | Tenure::Resident | Tenure::Reserved(_)) = i;
        let (Touch::Room | Touch::Report | Touch::Node) = j;
        let (WaitReason::NoFit | WaitReason::ReclaimedShortage | WaitReason::Refused) = k;
        let (QuantityError::Malformed | QuantityError::Negative | QuantityError::TooLarge) = l;
    }

    fn state(cluster: &mut Cluster, id: NodeId, unit: &Unit, member: &Member, pod: &Occupant, profile: &Profile) {
        let _: (usize, Option<&Arc<Node>>, Resources) = (cluster.id_limit(), cluster.shared_node(id), cluster.reserved(id));
        let _: (i64, i128) = (cluster.drained(id, CPU, true), cluster.slack(id, CPU));
        let _: Result<(), Misfit> = cluster.admits(&member.template, id).and(cluster.has_room(id, &cpus(1), |it| unit.may_take(it)));
        let _: Vec<&Occupant> = cluster.occupants_on(id).chain(cluster.users_of("default/data")).chain(cluster.occupants()).collect();
        let _: (Option<&Gang>, Vec<(&Occupant, &Profile)>) = (cluster.gang("key"), cluster.gang_members("key").collect());
        let _: (Vec<(i32, bool)>, Vec<(&Name, &Budget)>) = (cluster.priorities().collect(), cluster.budgets_of(profile).collect());
        let _: (bool, Option<i32>) = (cluster.can_lose("key", |_: &Name| true), unit.outranks(pod, cluster));
        let _: Result<(), Violation> = unit.check_victims(&unit.spared, unit.spared.iter(), cluster);
        let _: Result<(), Violation> = unit.check_affinity(unit.anchors.iter(), cluster).and(unit.check_reserve(&[], cluster));
        let _: Occupant = unit.reservation(Purpose::Preempting).stand_in(pod.clone());
        let _: (Option<&Profile>, Option<&Reservation>) = (pod.profile(), pod.reservation());
        let column: &Column = cluster.column(CPU);
        column.mark_lacking(id, 1, 0, &mut [0_u64]);
        column.shares(id, 1, &mut [0.0]);
        let (template, node, details) = (&member.template, node("a1"), Details::default());
        let _: Result<(), Misfit> = template.admitted_by(&node).and(template.tolerated_on(&node));
        let _: (usize, bool) = (template.unwelcome(template.reported_taints(&details)), template.admission() == template.admission());
        let _: bool = PodSelector::default().matches(&unit.namespace, &unit.labels, cluster) && shape().is_for_many_nodes();
        let _: Option<Occupant> = cluster.take("uid");
    }

    fn engine(strategy: Strategy, refusal: Refusal, error: RegistryError) {
        let (Strategy::Spread | Strategy::Pack) = strategy;
        let (Refusal::NoFit(why) | Refusal::Refused(why) | Refusal::Failed(why)) = refusal;
        let (RegistryError::Repeated(name) | RegistryError::Unknown { name, known: _ } | RegistryError::BadArguments(name, _)) = error;
        let _: (String, Name) = (why, name);
    }

    async fn follow(mirror: &mut Mirror, cache: &mut CacheServiceClient<ullage_mesh::Channel>) -> Result<(), MirrorError> {
        mirror.follow(cache).await?;
        if let Err(MirrorError::Failed(_) | MirrorError::Ended | MirrorError::Malformed(_)) = mirror.advance().await {}
        let hello = pb::Hello { name: "mine".into(), window: 1, ..Default::default() };
        let outcome = Some(pb::decision::Outcome::Place(pb::Place::default()));
        let decision = pb::Decision { id: 1, term: 1, unit: "key".into(), generation: 1, cursor: mirror.cursor(), outcome, ..Default::default() };
        let request = pb::WorkRequest { hello: Some(hello), decisions: vec![decision], ..Default::default() };
        let mut work = cache.work(ullage_mesh::long_lived(futures::stream::iter([request]))).await?.into_inner();
        if let Some(pb::WorkResponse { greeting: Some(pb::work_response::Greeting::Welcome(_)), assignments, verdicts, .. }) = work.message().await? {
            let _: Option<Unit> = Wire::from_wire(assignments[0].unit.clone())?;
            let _: Option<pb::RefusalReason> = verdicts[0].refusal.as_ref().map(pb::Refusal::reason);
        }
        let _: Option<pb::NodeState> = cache.get_node(pb::GetNodeRequest { name: "a1".into(), ..Default::default() }).await?.into_inner().state;
        cache.list_nodes(pb::ListNodesRequest::default()).await?;
        cache.list_units(pb::ListUnitsRequest::default()).await?;
        cache.get_unit(pb::GetUnitRequest::default()).await?;
        cache.get_status(pb::GetStatusRequest::default()).await?;
        Ok(())
    }

    async fn node_services(channel: ullage_mesh::Channel) -> Result<(), tonic::Status> {
        use ullage_proto::{informer, plugin, pod_resources, reclaimer, registration, reporter};
        informer::informer_service_client::InformerServiceClient::new(channel.clone()).get_all_pods(informer::GetAllPodsRequest::default()).await?;
        reclaimer::reclaimer_service_client::ReclaimerServiceClient::new(channel.clone()).get_offer(reclaimer::GetOfferRequest::default()).await?;
        let content = vec![plugin::ReportContent::for_cnr(vec![plugin::ReportField::default()])];
        let push = reporter::PushContentsRequest { source: "mine".into(), content, ..Default::default() };
        reporter::reporter_service_client::ReporterServiceClient::new(channel).push_contents(push).await?;
        let _ = (registration::PluginInfo::default(), pod_resources::ListPodResourcesRequest::default());
        Ok(())
    }

    async fn kubernetes(args: k8s::KubeArgs) -> Result<()> {
        let _: (bool, Result<kube::Config, k8s::ConnectError>) = (args.is_given(), args.config().await);
        let client: kube::Client = args.client().await?;
        let mut pods = k8s::Watch::<k8s::Pod>::with_field(&client, "spec.nodeName", "a1").reopened_every(25);
        pods.relist();
        match pods.next().await {
            k8s::Event::Added(pod) | k8s::Event::Updated(pod) => {
                let id = k8s::PodId { namespace: &pod.namespace, name: &pod.name, uid: &pod.uid };
                id.bind(&client, "a1", BTreeMap::new(), Duration::from_secs(1)).await?;
                let _: Option<u16> = id.evict(&client, true).await.unwrap_err().code();
                let k8s::Reference { api_version, kind, namespace, name, uid } = id.reference();
                k8s::record_event(&client, k8s::Reference { api_version, kind, namespace, name, uid }, "Normal", "Seen", "text").await?;
            }
            k8s::Event::Deleted(_) | k8s::Event::Skipped | k8s::Event::Synced | k8s::Event::Alive | k8s::Event::Failed(_) => {}
        }
        let _: bool = pods.is_served();
        let _ = (k8s::Watch::<k8s::Node>::all(&client).into_stream(), k8s::Watch::<k8s::Lease>::in_own_namespace(&client));
        let _ = k8s::Watch::<k8s::local::Claim>::named(&client, "default", "data");
        let _ = k8s::Watch::<k8s::Version>::of_resource(&client, k8s::nrt::resource(), "a1");
        let answer = k8s::within_deadline(client.apiserver_version()).await;
        if let Err(k8s::RequestError::Answered(_) | k8s::RequestError::Unanswered(_) | k8s::RequestError::Undecodable(_)) = answer {}
        Ok(())
    }

    fn kind<K: k8s::Kind>() -> K {
        k8s::decode(&json!({"kind": K::resource().kind})).unwrap()
    }

    fn decoded() {
        use k8s::{cnr, group, local, nrt, slo, storage};
        let k8s::Pod {
            uid: _, namespace: _, name: _, resource_version: _, created: _, priority: _, scheduler_name: _, node: _, phase, terminating: _,
            gated: _, labels: _, may_preempt: _, is_head: _, nominated: _, claims, zones: _, is_daemon: _, tenure: _, qos_class, static_uid: _,
            template: _, group: _, gang_terms, obstacle, unscheduled, term: _, next_in_commit: _, disruption: _, rejected: _, ..
        } = kind();
        let k8s::ClaimRef { key: _, is_ephemeral: _, .. } = &claims[0];
        let k8s::GangTerms { dialect: _, min_member: _, role: _, peers: _, required_topology: _, preferred_topology: _, .. } = *gang_terms.unwrap();
        let _ = matches!(phase, k8s::Phase::Pending | k8s::Phase::Running | k8s::Phase::Succeeded | k8s::Phase::Failed | k8s::Phase::Unknown) && phase.is_terminal();
        let _ = matches!(qos_class, k8s::QosClass::Guaranteed | k8s::QosClass::Burstable | k8s::QosClass::BestEffort);
        let _ = matches!(obstacle, Some(k8s::Obstacle::Unsupported(_) | k8s::Obstacle::InvalidGroup(_)));
        let why = k8s::Condition { reason: "Unschedulable".into(), message: "".into() };
        let _: bool = unscheduled.unwrap().is_like(&why);
        let k8s::Node { uid: _, capacity: _, model: _, .. } = kind();
        let k8s::Namespace { name: _, labels: _, .. } = kind();
        let k8s::Budget { key: _, model: _, .. } = kind();
        let k8s::Lease { name: _, renewed: _, duration: _, .. } = kind();
        let k8s::PriorityClass { name: _, value: _, .. } = kind();
        let nrt::Observed { node: _, details: _, .. } = kind();
        let report: cnr::Observed = kind();
        let _: Resources = report.allocatable();
        let cnr::Observed { node: _, details: _, status: cnr::Status { resources: _, .. }, lease: _, traceparent: _, .. } = report;
        let _: Result<i64, QuantityError> = cnr::QuantityText("1".into()).amount_of(CPU);
        let slo::Observed { name: _, spec, .. } = kind();
        let slo::Settings { json: _, spec: slo::Spec { thresholds, host_applications, .. }, .. } = spec.unwrap().merged();
        let slo::Thresholds {
            enable: _, cpu_suppress_threshold_percent: _, cpu_suppress_min_percent: _, cpu_suppress_policy: _,
            memory_evict_threshold_percent: _, memory_evict_lower_percent: _, ..
        } = thresholds.unwrap();
        let slo::HostApplication { name: _, priority: _, qos: _, cgroup_path: _, .. } = host_applications.unwrap()[0];
        let local::Node { common: _, annotations: _, kubelet: _, .. } = kind();
        let local::Pod { common: _, qos_level: _, limits: _, containers: _, claims: _, labels: _, annotations: _, metadata_cut: _, .. } = kind();
        let storage::Claim { key: _, uid: _, resource_version: _, owners: _, shape: _, selector: _, volume: _, is_bound: _, is_unusable: _, selected_node: _, .. } = kind();
        let storage::Volume { name: _, resource_version: _, model: _, zones: _, driver: _, claim: _, is_available: _, .. } = kind();
        let storage::Class { name: _, driver: _, waits_for_consumer: _, nodes: _, .. } = kind();
        let storage::CsiNode { name: _, attach_limits: _, .. } = kind();
        let storage::CsiDriver { name: _, reports_capacity: _, .. } = kind();
        let storage::Capacity { key: _, class: _, nodes: _, bytes: _, .. } = kind();
        let storage::Attachment { name: _, node: _, driver: _, volume: _, .. } = kind();
        let group::InDialect::<0>(pod_group) = kind();
        let progress = group::Progress { stage: group::Stage::Started, running: 1, ..Default::default() };
        let _: (&str, bool, bool, bool) = (pod_group.phase(), pod_group.is_at(group::Stage::Waiting), pod_group.explains(&why), pod_group.shows(&progress));
        let _: Value = pod_group.status_for(&progress, Default::default());
        let group::PodGroup { dialect, namespace: _, name: _, uid: _, resource_version: _, terms, obstacle: _, status: _, .. } = pod_group;
        let group::Terms { min_member: _, min_roles: _, min_resources: _, priority_class: _, timeout: _, affinity: _, queue: _, .. } = terms;
        let _: (&str, &str, kube::api::ApiResource) = (dialect.crd_name(), dialect.scheduler_name(), dialect.resource());
    }

    fn service(args: MeshArgs, addr: Addr) -> ExitCode {
        ullage_mesh::run(Role::UnitPlugin, args, async |mesh: Mesh| -> Result<(), Fatal> {
            let _: ullage_mesh::Pending = mesh.pending("a start");
            mesh.coalesce_wakeups(true);
            mesh.spawn(mesh.stopping());
            mesh.spawn_draining(async { Retry::new("trying", Duration::from_secs(1)).failed("no").await });
            let _: Result<Addr, ullage_mesh::Error> = mesh.serve_local(&addr, Services::default()).await;
            let _: ullage_mesh::Channel = mesh.unix_channel("plugin.sock".as_ref());
            let _: ullage_mesh::Channel = mesh.tunnel(|| tokio::net::UnixStream::connect("plugin.sock"));
            let _: tonic::Response<ResponseStream<u8>> = mesh.respond(ullage_mesh::latest_values(tokio::sync::watch::channel(Some(1)).1));
            let _ = (ullage_mesh::crypto_provider(), [Role::Informer, Role::Reporter, Role::Reclaimer, Role::Cache]);
            let span = Span::root("root").child("child").as_parent();
            span.set("key", || 1_i64);
            span.fail("why");
            let _: (bool, _) = (span.around(async { Span::current().is_sampled() }).await, span.enter());
            Ok(ullage_mesh::require_peer(&tonic::Request::new(()), Role::Scheduler)?)
        })
    }

    async fn services(mesh: Mesh, args: (ullage_informer::Args, ullage_reporter::Args, ullage_reclaimer::Args, ullage_cache::Args, ullage_scheduler::Args)) -> Result<(), Fatal> {
        ullage_informer::start(mesh.clone(), args.0).await?;
        ullage_reporter::start(mesh.clone(), args.1).await?;
        ullage_reclaimer::start(mesh.clone(), args.2).await?;
        ullage_cache::start(mesh.clone(), args.3).await?;
        ullage_scheduler::start(mesh, args.4).await
    }

    fn command() -> ExitCode {
        ullage_ctl::Command::Crds.run()
    }
}

#[test]
fn amounts_add_up() -> Result<()> {
    assert_eq!("1500m".parse::<Quantity>()?.amount_of(CPU), Ok(1500));
    assert_eq!("-1".parse::<Quantity>().and_then(|it| it.amount_of(CPU)), Err(QuantityError::Negative));
    let only = |millicpu: i64| Resources::from_iter([(CPU, millicpu)]);
    let requests = PodRequests {
        init_containers: vec![InitContainer { requests: only(500), sidecar: true }],
        containers: vec![only(1000), only(2000)],
        pod_level: Resources::default(),
        overhead: only(100),
    };
    assert_eq!(requests.total().get(CPU), Some(3600));
    assert_eq!(only(3).plus(&only(4)).minus(&only(1)).max(&only(2)).or(&only(9)).shared(), Resources::total([&only(2), &only(4)]));
    assert!(cpus(1).filter(|name, _| resources::is_reclaimed(name)).is_empty() && !cpus(1).any_reclaimed());
    assert!(resources::is_reclaimed(RECLAIMED_MEMORY) && resources::is_device("nvidia.com/gpu") && cpus(1).iter().len() == 2);

    let mut quorum = Quorum::new(2, [(Name::from("head"), 1)]);
    assert!(quorum.count("head") && !quorum.is_met() && quorum.less([&Name::from("worker")]).is_met());
    let mut affinity = Affinity::default();
    affinity.add_topology(&["rack".into()], &[]);
    assert!(affinity.has_topology() && parse_node_name("Bad Name").is_err());
    let node = node("a1");
    assert_eq!(node.domain(&affinity.required_topology), Some(vec![node.labels.get("rack").unwrap()]));
    assert!(node.labels.contains_key("rack") && node.labels.iter().len() == 1 && !node.labels.is_empty());
    assert!(selector("rack", "a").matches(&node) && !selector("rack", "b").terms[0].matches(&node));
    assert!(LabelSelector(vec![Requirement::one_of("rack", ["a", "b"])]).matches(&node.labels));
    Ok(())
}

#[test]
fn a_cluster_says_what_fits() {
    let (mut cluster, mut counter) = (cluster(), Counter::default());
    let before: Version = cluster.version();
    for change in changes() {
        cluster.apply(change);
    }
    let [a1, b1] = ["a1", "b1"].map(|name| cluster.id(name).unwrap());
    assert!(cluster.touched_since(before).unwrap().any(|(id, _)| id == a1));
    assert_eq!((cluster.node_count(), cluster.nodes().count(), cluster.node(a1)), (3, 3, cluster.node_named("a1")));
    assert_eq!((cluster.requested(a1), cluster.offered(a1).get(RECLAIMED_MILLICPU)), (cpus(3), Some(500)));
    assert_eq!((cluster.column(CPU).capacity(a1), cluster.column(CPU).free(a1)), (4000, 1000));
    assert_eq!((cluster.report(a1), cluster.occupant("web")), (Some(&report()), Some(&occupant("web", "a1"))));
    assert_eq!(topic(&cluster.fit(&template(2), a1, |_| false).unwrap_err()), "cpu");
    assert_eq!(cluster.without(&["web".into()], |cluster| cluster.fit(&template(2), a1, |_| false)), Ok(()));
    assert!(cluster.snapshot().iter().any(|change| subject(change) == "disk"));

    let (member, namespace) = (demanding(), Name::from("default"));
    let needs = Needs::new(&namespace, &member, &cluster, &mut counter);
    assert!(!needs.is_empty(&cluster) && needs.check(a1, &cluster).is_err());
    let Grant { mounts, zones } = needs.check(b1, &cluster).unwrap();
    assert_eq!((mounts[0].chosen.as_str(), zones.len()), ("disk", 0));
    let leanings = Leanings::new(&namespace, &member, &cluster, &mut counter);
    assert!(!leanings.is_empty() && leanings.affinity(a1) == 0 && leanings.crowding(a1) > leanings.crowding(b1));

    let unit = gang(2);
    let place = |nodes: &[&str]| Place {
        placements: unit.members.iter().zip(nodes).map(|(member, &node)| Placement { uid: member.uid.clone(), node: node.into() }).collect(),
        reserve: Vec::new(),
        victims: Vec::new(),
    };
    assert_eq!(complaint(unit.check(&place(&["b1"]), &mut cluster, &mut counter).unwrap_err()), "1 of 2");
    assert_eq!(place(&["b1", "b2"]).rooms(&unit).len(), 2);
    let grant = unit.check(&place(&["b1", "b2"]), &mut cluster, &mut counter).unwrap().remove(0);
    assert!(unit.hold(&unit.members[0], "b1".into(), grant).held);

    let reservation = Reservation { unit: "other".into(), priority: 99, purpose: Purpose::Starving };
    for occupant in reservation.clone().occupants(&[Room { node: "b1".into(), resources: cpus(4) }]) {
        cluster.apply(Change::Occupant(occupant));
    }
    assert_eq!((cluster.reservations().collect::<Vec<_>>(), cluster.reserved_for("other").count()), (vec![&reservation], 1));
    assert!(cluster.fit(&template(1), b1, |it| unit.may_take(it)).is_err());
}

/// Keeps every unit off one node.
struct Avoid(Key);

impl UnitPlugin for Avoid {
    fn locate(&mut self, unit: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        if unit.priority < 0 {
            return Err(Refusal::Refused("too low".into()));
        }
        Ok(located.filtered(cluster, |node: &Node| node.name != self.0.0))
    }

    fn group(&mut self, _: &Unit, cluster: &Cluster, domain: Domain) -> Result<Vec<Domain>, Refusal> {
        let nodes: Arc<[NodeId]> = cluster.nodes().map(|(id, _)| id).filter(|&id| domain.contains(id)).collect();
        let Domain { name, nodes, circles, load } = domain.narrowed_to(&nodes);
        Ok(vec![Domain { name, nodes, circles, load }])
    }
}

/// A plugin need not have any method.
struct Idle;

impl UnitPlugin for Idle {}

#[derive(serde::Deserialize)]
struct Arguments {
    node: Key,
}

#[test]
fn an_engine_places_with_plugins_of_our_own() -> Result<()> {
    let (mut registry, mut plugins) = (Registry::in_tree(), Plugins::default());
    registry.register("Avoid", |Arguments { node }| Avoid(node))?;
    registry.register("Idle", |_: Value| Idle)?;
    for name in ["DaemonSet", "VirtualKubelet", "JobLevelAffinity", "Noop", "Idle"] {
        assert!(registry.names().any(|known| known == name));
        registry.enable(&mut plugins, name, json!({}))?;
    }
    registry.enable(&mut plugins, "Avoid", json!({"node": "b1"}))?;
    plugins.push_advised("remote")?;
    let advice = |nodes: Option<NodeSet>| vec![Advice { refusal: None, located: nodes, domains: vec![("all".into(), None)] }];
    let domains: Result<Vec<Domain>, Wait> = plugins.domains(&gang(1), advice(None), &cluster());
    assert_eq!(domains.unwrap().len(), 2);

    let one = Weight::try_from(1.0).map_err(|error| anyhow!(error))?;
    let policy = Policy {
        strategy: "pack".parse::<Strategy>().map_err(|error| anyhow!(error))?,
        weights: Weights { allocation: one, balance: one, node_affinity: one, pod_affinity: one, topology_spread: one, taints: one },
        gpu_resource: Policy::GPU_RESOURCE.into(),
        filters: vec![serde_json::from_value::<PropertyFilter>(json!({"name": "heat", "max": 90, "whenMissing": "Allow"}))?],
        scores: vec![serde_json::from_value::<PropertyScore>(json!({"name": "heat", "worst": 90, "best": 30}))?],
    };
    let score = |share| policy.score(Load { cpu: share, memory: share, gpus: share, pods: share });
    assert!(score(0.9) > score(0.1) && policy.strategy.name() == "pack" && Policy::MAX_SCORES >= 8);
    let mut engine = Engine::new(policy, plugins);
    let rack_b = NodeSet { names: Vec::new(), selector: Some(selector("rack", "b")) };
    assert_eq!(nodes_of(&engine.place(&gang(1), advice(Some(rack_b)), &mut cluster()).unwrap()), ["b2"]);

    let refused = engine.place(&Unit { priority: -1, ..gang(1) }, advice(None), &mut cluster());
    let Wait { reason, message, wake_on_room: _, wake_on_topology: _, wake_on_peers: _, retry_after: _, reserve } = refused.unwrap_err();
    assert!(reason == WaitReason::Refused && message.contains("too low") && reserve.is_empty());

    let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?);
    let (outcome, shortage) = engine.explain(&gang(3), Vec::new(), &mut cluster());
    let Shortage { domain, nodes, holds, lacking, ruled_out, reserved_for } = shortage.unwrap();
    assert_eq!((outcome.unwrap_err().reason, domain.as_str(), nodes, holds), (WaitReason::NoFit, "rack=b", 2, 2));
    assert_eq!((lacking.get(CPU), ruled_out, reserved_for), (Some(4000), vec![(Misfit::Insufficient(CPU.into()), 2)], None));

    let mut busy = cluster();
    busy.apply(Change::Occupant(occupant("web", "b1")));
    assert_eq!(engine.place(&gang(2), Vec::new(), &mut busy).unwrap().victims, ["web"]);
    Ok(())
}

fn round_trip<T: Wire + PartialEq + std::fmt::Debug>(value: T) -> Result<(), Malformed> {
    assert_eq!(T::from_wire(value.to_wire())?, value);
    Ok(())
}

#[test]
fn a_mirror_follows_changes_and_forgets_a_refused_decision() -> Result<()> {
    round_trip(changes())?;
    round_trip(Unit { members: vec![demanding()], ..gang(1) })?;
    round_trip(Wait {
        reason: WaitReason::ReclaimedShortage,
        message: "later".into(),
        wake_on_room: true,
        wake_on_topology: false,
        wake_on_peers: true,
        retry_after: Some(Duration::from_secs(3)),
        reserve: vec![Room { node: "a1".into(), resources: cpus(1) }],
    })?;

    let allocatable = vec![pb::Resource { name: "cpu".into(), amount: 1, ..Default::default() }];
    let small = pb::Node { name: "small".into(), allocatable, ..Default::default() };
    let mut changes: Vec<pb::Change> = cluster().snapshot().to_wire();
    changes.push(pb::Change { kind: Some(pb::change::Kind::Node(small)), ..Default::default() });
    let cursor = pb::Cursor { incarnation: 1, sequence: 7, ..Default::default() };
    let mut mirror = Mirror::default();
    mirror.apply(pb::WatchResponse { reset: true, changes, cursor: Some(cursor), ..Default::default() })?;
    assert!(mirror.has_reached(cursor) && mirror.cursor() == Some(cursor) && mirror.cluster().node_count() == 4);

    let (mut engine, unit) = (Engine::new(Strategy::Pack, Registry::in_tree().enable_all()?), gang(2));
    let place = mirror.assume(1, &unit, |cluster| engine.place(&unit, Vec::new(), cluster)).unwrap();
    let sent: pb::Place = place.to_wire();
    assert_eq!((nodes_of(&place), sent.placements.len(), mirror.cluster().occupants().count()), (vec!["b1", "b2"], 2, 2));
    mirror.forget(1);
    assert_eq!(mirror.into_cluster().occupants().count(), 0);
    Ok(())
}

#[test]
fn objects_become_units_that_an_offline_scheduler_places() -> Result<()> {
    use k8s::annotations::*;
    let keys = [
        GROUP, MIN_MEMBER, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, HEAD, NUMA_ALIGNED, NUMA, TERM, COMMIT, COMMIT_NEXT,
        TRACEPARENT, LEASE, REPORTED, ADVERTISE, READ_LISTEN, POD,
    ];
    let names = "group min-member required-topology preferred-topology head numa-aligned numa term commit commit-next \
                 traceparent lease reported advertise read-listen pod";
    assert_eq!(keys.to_vec(), names.split(' ').map(|name| format!("ullage.dev/{name}")).collect::<Vec<_>>());
    assert_eq!(k8s::zones_annotation(&vec![(1, Resources::from([(CPU, 2000)]))]), r#"{"1":{"cpu":2000}}"#);
    assert_eq!((k8s::Lease::OF_CACHES, k8s::annotations_of_bind(b"{}")), ("ullage-cache", None));
    let (crds, dialects) = (k8s::crds()?, [k8s::group::Dialect::Godel, k8s::group::Dialect::Coscheduling, k8s::group::Dialect::Volcano]);
    assert!(dialects.iter().all(|it| k8s::group::Dialect::ALL.contains(it) && crds.contains(it.crd_name())));

    let mut what_if = ullage_cache::WhatIf::new(cluster(), vec!["ullage".into()]);
    assert!(what_if.kinds().any(|kind| kind.kind == "Pod"));
    assert_eq!(what_if.add(&json!({"apiVersion": "v1", "kind": "ConfigMap"})), Ok(false));
    let uids: [Name; 2] = ["u0".into(), "u1".into()];
    for uid in &uids {
        let annotations = json!({GROUP: "train", MIN_MEMBER: "2", REQUIRED_TOPOLOGY: "rack"});
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": "default", "name": uid, "uid": uid, "annotations": annotations},
            "spec": {"schedulerName": "ullage", "containers": [{"name": "main", "resources": {"requests": {"cpu": "3"}}}]},
        });
        assert_eq!(k8s::decode::<k8s::Pod>(&pod).unwrap().template.requests, cpus(3));
        assert_eq!(what_if.add(&pod), Ok(true));
    }
    let queue: Vec<Name> = what_if.queue(uids.iter());
    assert_eq!(what_if.waiting(&queue[0]), [("u0".into(), "default/u0".to_owned()), ("u1".into(), "default/u1".to_owned())]);
    let unit: Result<Unit, k8s::Condition> = what_if.unit(&queue[0]).unwrap();

    let config = "unitPlugins: [{name: JobLevelAffinity}, {name: prices, remote: {address: 'unix:prices.sock'}}]";
    let settings = pb::SchedulerSettings { strategy: "pack".into(), config: config.into(), ..Default::default() };
    let ullage_scheduler::Offline { mut engine, unasked } = ullage_scheduler::Offline::new(settings, None, Some(Strategy::Spread)).unwrap();
    assert_eq!(unasked, ["prices"]);
    assert_eq!(nodes_of(&engine.place(&unit.unwrap(), Vec::new(), what_if.cluster()).unwrap()), ["b1", "b2"]);
    Ok(())
}

/// A remote unit plugin that refuses every unit by its name.
struct Refuser(Mesh);

#[tonic::async_trait]
impl UnitPluginService for Refuser {
    type AdviseStream = ResponseStream<advise::AdviseResponse>;

    async fn advise(&self, request: tonic::Request<tonic::Streaming<advise::AdviseRequest>>) -> Result<tonic::Response<Self::AdviseStream>, tonic::Status> {
        Ok(self.0.respond(request.into_inner().map(|request| {
            let advise::Question { id, unit, .. } = request?.question.unwrap_or_default();
            Ok(advise::AdviseResponse { id, refusal: unit.unwrap_or_default().name, ..Default::default() })
        })))
    }
}

#[tokio::test]
async fn a_server_and_a_client_meet_on_a_socket() -> Result<()> {
    let (dir, mesh) = (tempfile::tempdir()?, Mesh::for_calls(None)?);
    let addr = Addr::Unix(dir.path().join("plugin.sock"));
    assert!(addr.is_local() && !addr.is_wildcard() && addr.to_string().parse::<Addr>().unwrap() == addr);
    assert!(matches!("127.0.0.1:1".parse(), Ok(Addr::Tcp(_))));
    mesh.serve(&addr, Services::default().with(UnitPluginServiceServer::new(Refuser(mesh.clone())))).await?;

    let question = advise::Question { id: 7, unit: Some(gang(1).to_wire()), traceparent: Span::remote("").traceparent(), ..Default::default() };
    let request = advise::AdviseRequest { question: Some(question), ..Default::default() };
    let mut client = UnitPluginServiceClient::new(mesh.channel(&addr, Role::UnitPlugin)?);
    let answer = client.advise(futures::stream::iter([request])).await?.into_inner().message().await?.unwrap();
    assert_eq!((answer.id, answer.refusal.as_str()), (7, "train"));

    assert_eq!(ullage_mesh::clip(&ullage_mesh::causes(&std::io::Error::other("why"))), "why");
    assert!(ullage_mesh::MAX_MESSAGE_BYTES >= 4 << 20 && !ullage_proto::DESCRIPTORS.is_empty());
    assert!(ullage_proto::METHODS.contains(&"ullage.cache.v1.CacheService/Work"));
    assert_eq!((ullage_proto::PLUGIN_TYPE, ullage_proto::PLUGIN_VERSION), ("ReporterPlugin", "v1alpha1"));
    Ok(())
}
