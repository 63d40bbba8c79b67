//! `ullage explain`: where a unit is in the queue, and what a scheduler would decide for it now, and when it may start.

mod owners;
mod rivals;

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, Error, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use serde::Serialize;
use ullage_engine::forecast;
use ullage_k8s::within_deadline;
use ullage_mesh::clip;
use ullage_mirror::Wire;
use ullage_model::devices::AllocatedDevice;
use ullage_proto::cache::{self as pb, GetUnitRequest, get_unit_request::Name};

use self::owners::Owner;
use crate::{
    devices,
    expected_start::ExpectedStart,
    output::{Output, Table, age, counted, some_of},
    pod_names::PodNames,
    room_by_moving::{self, RoomByMoving},
    shortage::{SchedulerArgs, Shortage, Victim, write_notes},
    standing::{InQueue, is_over_limit},
    target::{self, Cache, Target, cache_error},
    units::{Unit, kind_of},
};

const MAX_AHEAD: usize = 5;

/// The flags of `ullage explain`.
#[derive(Clone, Debug, clap::Args)]
pub struct ExplainArgs {
    /// What to explain, which may also be any owner of pods, such as job/NAME. A member of a group is explained with its group
    #[arg(value_name = "pod/NAME|group/NAME")]
    subject: String,
    /// The name, if only a kind comes before it
    name: Option<String>,
    /// The namespace of the pod or group [default: the context's]
    #[arg(short, long, env = "ULLAGE_NAMESPACE", value_name = "NAME", value_parser = target::namespace)]
    namespace: Option<String>,
    #[command(flatten)]
    scheduler_args: SchedulerArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Debug)]
enum Subject {
    Unit(Name),
    Owner(Owner),
}

fn subject(text: &str) -> Result<Subject> {
    let is_name = |part: &str| !part.is_empty() && !part.contains(['/', '?', '#', '%']);
    let (kind, name) = text.split_once('/').unwrap_or_default();
    match kind.to_ascii_lowercase().as_str() {
        "group" | "groups" | "podgroup" | "podgroups" | "pg" if !name.is_empty() => {
            Ok(Subject::Unit(Name::Group(name.into())))
        }
        _ if !is_name(kind) || !is_name(name) => {
            bail!("expected pod/NAME or group/NAME, or an owner such as job/NAME")
        }
        "pod" | "pods" | "po" => Ok(Subject::Unit(Name::Pod(name.into()))),
        _ => Ok(Subject::Owner(Owner::new(kind, name))),
    }
}

/// The output of `ullage explain`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    #[serde(flatten)]
    unit: Unit,

    /// The nodes on which the unit's pods are bound or assumed.
    nodes: Vec<String>,
    /// The devices that those pods have.
    devices: Vec<String>,
    /// `None` unless the unit is in the queue.
    now: Option<Now>,
    #[serde(flatten)]
    start: ExpectedStart,
    ahead: u32,
    first_ahead: Vec<Unit>,
    /// The same, of the units that want what this one wants.
    competing: u32,
    first_competing: Vec<Unit>,
    notes: Vec<String>,
}

/// What a scheduler would decide at this moment.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Now {
    /// The nodes that the unit would go to. Empty if it would wait.
    nodes: Vec<String>,
    /// The devices that it would get there, if it needs no victims.
    devices: Vec<String>,
    victims: Vec<Victim>,
    message: String,
    shortage: Option<Shortage>,
    in_queue: Option<InQueue>,
    room_by_moving: Option<RoomByMoving>,
    /// The pods that are terminating on the nodes that it is nominated for.
    leaving: Vec<Victim>,
    /// The units that are ahead of it, and want what it wants.
    #[serde(skip)]
    rivals: Vec<GetUnitRequest>,
}

pub(crate) async fn run(args: ExplainArgs) -> Result<()> {
    let subject = subject(
        &Vec::from_iter([&args.subject].into_iter().chain(&args.name).map(String::as_str)).join("/"),
    )?;
    let kubernetes = args.target.kubernetes().await?;
    let mut cache = args.target.connect(kubernetes.as_ref()).await?;
    let default_namespace = kubernetes.as_ref().map_or("default", Client::default_namespace);
    let namespace = args.namespace.as_deref().unwrap_or(default_namespace);
    let mut notes = Vec::new();
    let subject = match subject {
        Subject::Unit(name) => name,
        Subject::Owner(owner) => {
            let client = kubernetes.as_ref().context("to find an owner's pods, also give --kubeconfig")?;
            Name::Pod(owner.pod(client, namespace, &mut notes).await?)
        }
    };
    let request =
        GetUnitRequest { namespace: namespace.into(), name: Some(subject.clone()), with_waiting: true };
    let answer = match cache.client.get_unit(request).await {
        Err(status) if status.code() == tonic::Code::NotFound => {
            return Err(unknown(&subject, namespace, &cache, kubernetes.as_ref()).await);
        }
        answer => answer.map_err(cache_error)?.into_inner(),
    };
    if cache.status.schedulers.is_empty() {
        notes.push("no scheduler is connected".into());
    }
    if !answer.ignored.is_empty() {
        notes.push(format!("an annotation is ignored: {}", answer.ignored));
    }
    if answer.waiting_left_out > 0 {
        notes.push(format!(
            "the expected start leaves out {} ahead",
            counted(answer.waiting_left_out as usize, "unit")
        ));
    }
    let decided = match answer.unit {
        Some(unit) => {
            decide(
                (unit, answer.waiting),
                &args.scheduler_args,
                (&mut cache, kubernetes.as_ref()),
                &mut notes,
            )
            .await?
        }
        None => None,
    };
    let (now, start) = decided.unzip();
    let status = answer.status.unwrap_or_default();
    let (competing, first_competing) = match &now {
        Some(now) if answer.waiting_left_out == 0 => {
            (now.rivals.len() as u32, first_of(&now.rivals, &mut cache).await)
        }
        _ => (answer.ahead, answer.first_ahead.clone()),
    };
    args.output.print(&Explanation {
        unit: status.into(),
        nodes: answer.nodes,
        devices: Vec::<AllocatedDevice>::from_wire(answer.devices)?.iter().map(devices::describe).collect(),
        now,
        start: start.unwrap_or_default(),
        ahead: answer.ahead,
        first_ahead: answer.first_ahead.into_iter().map(Unit::from).collect(),
        competing,
        first_competing: first_competing.into_iter().map(Unit::from).collect(),
        notes,
    })
}

/// The statuses of the first of `units`, without any that has gone since.
async fn first_of(units: &[GetUnitRequest], cache: &mut Cache) -> Vec<pb::UnitStatus> {
    let mut statuses = Vec::new();
    for request in units.iter().take(MAX_AHEAD) {
        statuses
            .extend(cache.client.get_unit(request.clone()).await.ok().and_then(|it| it.into_inner().status));
    }
    statuses
}

fn request_for(unit: &ullage_model::Unit) -> GetUnitRequest {
    let name = if kind_of(&unit.key) == "group" { Name::Group } else { Name::Pod };
    GetUnitRequest {
        namespace: unit.namespace.to_string(),
        name: Some(name(unit.name.to_string())),
        with_waiting: false,
    }
}

/// `waiting` are the units that go before `unit`.
async fn decide(
    (unit, waiting): (pb::Unit, Vec<pb::Unit>),
    scheduler_args: &SchedulerArgs,
    (cache, kubernetes): (&mut Cache, Option<&Client>),
    notes: &mut Vec<String>,
) -> Result<Option<(Now, ExpectedStart)>> {
    let unit = ullage_model::Unit::from_wire(unit)?;
    let mut cluster = cache.snapshot().await?;
    if unit.members.iter().any(|member| cluster.occupant(&member.uid).is_some()) {
        notes.push("it has just been placed".into());
        return Ok(None);
    }
    let mut scheduler = scheduler_args.scheduler(cache.status.settings.clone(), notes)?;
    let names = PodNames::for_reservations(&cluster, cache).await;
    let leaving = Victim::all(&rivals::leaving_for(&unit, &cluster), &cluster);
    let (outcome, shortage) = scheduler.engine.explain(&unit, Vec::new(), &mut cluster);
    let devices = unit.members.iter().flat_map(|member| devices::given_to(&member.uid, &cluster)).collect();
    // A placement is left assumed, and a standing counts the unit as used itself.
    for member in &unit.members {
        cluster.take(&member.uid);
    }
    let lacking = shortage.as_ref().map(|it| it.lacking.clone()).unwrap_or_default();
    let in_queue = InQueue::new(&unit, outcome.is_err().then_some(&lacking), &cluster);
    let (waiting, is_over_limit) = (Vec::from_wire(waiting)?, is_over_limit(&unit, &cluster));
    let mut rivals = rivals::competing(&unit, &waiting, (&lacking, is_over_limit), &cluster);
    // Only a higher priority takes what is reserved for the unit.
    rivals.retain(|other| {
        other.priority > unit.priority || is_over_limit || cluster.start_of(&unit.key).is_none()
    });
    if outcome.is_err() && rivals::has_pod_larger_than_its_nodes(&unit, &cluster) {
        notes.push("a pod of it requests more than any node that it could use has, even when empty".into());
    }
    let shortage = shortage.filter(|_| !is_over_limit);
    let message = outcome.as_ref().err().map_or("", |wait| &wait.message);
    let room_by_moving = match outcome {
        Ok(_) => None,
        Err(_) => room_by_moving::find(&unit, &mut scheduler.engine, &mut cluster, kubernetes, notes).await,
    };
    let now = Now {
        room_by_moving,
        leaving,
        rivals: rivals.into_iter().map(request_for).collect(),
        shortage: shortage.map(|it| Shortage::new(&unit, it, message, (&cluster, &names))),
        in_queue,
        devices,
        ..Now::default()
    };
    if outcome.is_err() && cache.status.preemption_off {
        notes.push("preemption is turned off, by the cache's --preemption".into());
    }
    if outcome.is_err() && cache.status.backfill_off {
        notes.push("pods' ends are not read, because of the cache's --backfill=off".into());
    }
    let now = match outcome {
        Ok(place) => {
            let nodes = BTreeSet::from_iter(place.placements.iter().map(|it| it.node.to_string()));
            Now { nodes: nodes.into_iter().collect(), victims: Victim::all(&place.victims, &cluster), ..now }
        }
        Err(wait) => Now { message: names.put_in(&wait.message), ..now },
    };
    let is_reserved = cluster.start_of(&unit.key).is_some_and(|start| start.known().is_some());
    let start = forecast(&mut scheduler.engine, &unit, waiting, cluster);
    Ok(Some((now, ExpectedStart::new(start, is_reserved))))
}

/// The error for a pod or group that the cache does not know. The API server may have the reason.
async fn unknown(subject: &Name, namespace: &str, cache: &Cache, kubernetes: Option<&Client>) -> Error {
    let names = &cache.status.scheduler_names;
    let ours = format!("Ullage takes pods whose schedulerName is {}", names.join(" or "));
    let name = match subject {
        Name::Group(name) => {
            return anyhow!("the group {namespace}/{name} has no pods that are Ullage's; {ours}");
        }
        Name::Pod(name) => name,
    };
    let pod = match kubernetes {
        Some(client) => {
            within_deadline(Api::<Pod>::namespaced(client.clone(), namespace).get_opt(name)).await.ok()
        }
        None => None,
    };
    match pod.map(|pod| pod.map(|pod| pod.spec.unwrap_or_default())) {
        Some(None) => anyhow!("there is no pod {namespace}/{name}"),
        Some(Some(spec)) if spec.node_name.is_some() => anyhow!("the pod {namespace}/{name} has finished"),
        Some(Some(spec)) if !spec.scheduler_name.as_ref().is_some_and(|it| names.contains(it)) => {
            anyhow!(
                "the pod {namespace}/{name} waits for {:?}; {ours}",
                spec.scheduler_name.unwrap_or_default()
            )
        }
        _ => anyhow!("the cache does not know the pod {namespace}/{name}; {ours}"),
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = &self.unit;
        writeln!(f, "The {} is {}: {}.", unit.title(), unit.state.name, unit.state.meaning)?;
        if let Some(seconds) = unit.waiting_seconds
            && unit.waiting > 0
        {
            let pods = counted(unit.waiting as usize, "pod");
            writeln!(f, "Waiting: {pods}, for {}, at priority {}.", age(seconds), unit.priority)?;
        }
        if unit.placed > 0 {
            writeln!(f, "Placed: {}, on {}.", counted(unit.placed as usize, "pod"), some_of(&self.nodes))?;
        }
        if !self.devices.is_empty() {
            writeln!(f, "Devices: {}.", some_of(&self.devices))?;
        }
        if let Some(queue) = &unit.queue {
            writeln!(f, "Queue: {}.", clip(queue))?;
        }
        if !unit.reason.is_empty() {
            writeln!(f, "Last condition: {}: {}", clip(&unit.reason), clip(&unit.message))?;
        }
        if let Some(now) = &self.now {
            match &now.shortage {
                Some(shortage) => write!(f, "\n{shortage}")?,
                None if now.nodes.is_empty() => {
                    writeln!(f, "\nIt cannot be placed: {}.", clip(&now.message))?
                }
                None if !now.devices.is_empty() => {
                    writeln!(f, "\nIt fits now, on {}, with {}.", some_of(&now.nodes), some_of(&now.devices))?
                }
                None => writeln!(f, "\nIt fits now, on {}.", some_of(&now.nodes))?,
            }
            let others = now.victims.iter().filter(|it| !now.leaving.contains(it));
            Victim::write_under(f, "It waits for the end of", &now.leaving)?;
            Victim::write(f, "It", &Vec::from_iter(others.cloned()))?;
            if let Some(in_queue) = now.in_queue.as_ref().map(InQueue::to_string).filter(|it| !it.is_empty())
            {
                write!(f, "\n{in_queue}")?;
            }
            now.room_by_moving.iter().try_for_each(|room| write!(f, "{room}"))?;
            write!(f, "{}", self.start)?;
            self.write_queue(f)?;
        }
        write_notes(f, &self.notes)
    }
}

impl Explanation {
    fn write_queue(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = self.unit.queue.as_ref().map(|queue| format!(" in the queue {}", clip(queue)));
        if self.competing == 0 {
            return writeln!(
                f,
                "\nIt is first{}, among the units that want the same.",
                queue.as_deref().unwrap_or(" in the queue")
            );
        }
        writeln!(
            f,
            "\nIt is behind {}{}, which will be tried first when capacity is freed:",
            counted(self.competing as usize, "unit"),
            queue.unwrap_or_default()
        )?;
        let row = |it: &Unit| {
            [
                it.title(),
                it.priority.to_string(),
                it.waiting.to_string(),
                it.state.name.into(),
                it.owner().unwrap_or_default(),
            ]
        };
        let owner = if self.first_competing.iter().any(|it| it.owner().is_some()) { "OWNER" } else { "" };
        write!(
            f,
            "{}",
            Table::new(["UNIT", "PRIORITY", "PODS", "STATE", owner], self.first_competing.iter().map(row))
        )
    }
}
