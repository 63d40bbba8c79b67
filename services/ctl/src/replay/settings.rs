//! What a history is played under, and the runs that this makes.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use clap::{Args, FromArgMatches};
use ullage_engine::Strategy;
use ullage_simulator::{
    Options, QueuePreemption,
    history::{History, Job},
    scenario::{Amounts, Node, Resource},
};

use super::{
    cluster::{self, MAX_NODES, Queues},
    records::{MAX_PODS, MAX_TIME, Record},
};
use crate::output::{counted, some_of};

/// Kubernetes' default.
const GRACE: Duration = Duration::from_secs(30);

/// Each is `None` unless it was given, so that a change can be laid over them.
#[derive(Clone, Debug, Default, Args)]
pub(super) struct Settings {
    /// Play it on this many equal nodes, up to 5000
    #[arg(long, env = "ULLAGE_NODES")]
    #[arg(value_name = "COUNT", conflicts_with = "cluster", value_parser = clap::value_parser!(u16).range(1..=MAX_NODES as i64))]
    nodes: Option<u16>,
    /// The GPUs of each of those, up to 1024 [default: 8]
    #[arg(long, env = "ULLAGE_GPUS_PER_NODE")]
    #[arg(value_name = "COUNT", conflicts_with = "cluster", value_parser = clap::value_parser!(u16).range(1..=1024))]
    gpus_per_node: Option<u16>,
    /// Or on the Nodes in this file, and its Queues unless --queues is given
    #[arg(long, env = "ULLAGE_CLUSTER", value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// With the Queues in this file, or `none`. A job is in the queue that has its team's name or namespace
    #[arg(long, env = "ULLAGE_QUEUES", value_name = "FILE")]
    queues: Option<PathBuf>,
    /// What jobs say of their run times: as in the `file`, `exact`, `none`, or up to so many times too long, as in `3x` [default: file]
    #[arg(long, env = "ULLAGE_ESTIMATES", value_name = "KIND", value_parser = Estimates::parse)]
    estimates: Option<Estimates>,
    /// Which jobs may be moved, and so start again [default: file]
    #[arg(long, env = "ULLAGE_MOVABLE")]
    #[arg(value_name = "file|all|none", value_parser = ["file", "all", "none"], hide_possible_values = true)]
    movable: Option<String>,
    /// As the scheduler's [default: pack]
    #[arg(long, env = "ULLAGE_STRATEGY", value_name = "spread|pack")]
    strategy: Option<Strategy>,
    /// As the cache's [default: on]
    #[arg(long, env = "ULLAGE_BACKFILL")]
    #[arg(value_name = "on|off", value_parser = ["on", "off"], hide_possible_values = true)]
    backfill: Option<String>,
    /// As the cache's [default: 16]
    #[arg(long, env = "ULLAGE_MAX_RESERVATIONS")]
    #[arg(value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=256))]
    max_reservations: Option<u16>,
    /// As the cache's [default: 1m]
    #[arg(long, env = "ULLAGE_RESERVE_AFTER", value_name = "TIME", value_parser = time)]
    reserve_after: Option<Duration>,
    /// As the cache's [default: 24h]
    #[arg(long, env = "ULLAGE_RESERVE_SMALL_AFTER", value_name = "TIME", value_parser = time)]
    reserve_small_after: Option<Duration>,
    /// As the cache's [default: 60]
    #[arg(long, env = "ULLAGE_MOVES_PER_HOUR")]
    #[arg(value_name = "COUNT", value_parser = clap::value_parser!(u16).range(..=10_000))]
    moves_per_hour: Option<u16>,
    /// As the cache's [default: guaranteed]
    #[arg(long, env = "ULLAGE_QUEUE_PREEMPTION")]
    #[arg(value_name = "off|guaranteed|share", value_parser = ["off", "guaranteed", "share"], hide_possible_values = true)]
    queue_preemption: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum Estimates {
    File,
    None,
    /// From the true run time up to so many times that, evenly.
    UpTo(f64),
}

/// One value of `--compare`.
#[derive(Clone, Debug)]
pub(super) struct Change {
    pub(super) text: String,
    settings: Settings,
}

/// A history as the simulator plays it.
pub(super) struct Run {
    pub(super) name: String,
    pub(super) history: History,
    pub(super) options: Options,
    /// For each of the history's jobs: the index of its record. The others fit no nodes.
    pub(super) records: Vec<usize>,
}

fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    Some(time)
        .filter(|it| (1..=30 * 86_400).contains(&it.as_secs()))
        .ok_or("expected from 1s to 30days".into())
}

impl Estimates {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let factor =
            || text.strip_suffix('x')?.parse().ok().filter(|it| (1.0..=100.0).contains(it)).map(Self::UpTo);
        match text {
            "file" => Ok(Self::File),
            "exact" => Ok(Self::UpTo(1.0)),
            "none" => Ok(Self::None),
            _ => factor().ok_or("expected file, exact, none, or a factor from 1x to 100x"),
        }
    }

    fn of(self, record: &Record, index: usize) -> Option<Duration> {
        let time = match self {
            Self::File => record.estimate?,
            Self::None => return None,
            Self::UpTo(most) => {
                record.run_time.mul_f64(1.0 + (most - 1.0) * fastrand::Rng::with_seed(index as u64).f64())
            }
        };
        Some(time.clamp(Duration::from_secs(1), MAX_TIME))
    }
}

impl Change {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let command =
            Settings::augment_args(clap::Command::new("").no_binary_name(true).disable_help_flag(true));
        // The variables belong to the first run, and would override its flags here.
        let command = command.mut_args(|flag| flag.env(None));
        let names = Vec::from_iter(command.get_arguments().filter_map(|it| it.get_long())).join(", ");
        let flags = text.split(',').map(|part| format!("--{}", part.trim().trim_start_matches('-')));
        let settings = command.try_get_matches_from(flags).and_then(|it| Settings::from_arg_matches(&it));
        settings.map(|settings| Self { text: text.into(), settings }).map_err(|error| {
            let cause = error.to_string();
            format!(
                "{}. The settings are {names}",
                cause.lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })
    }

    pub(super) fn on(&self, base: &Settings) -> Settings {
        let (new, old) = (self.settings.clone(), base.clone());
        Settings {
            // Equal nodes take the place of a cluster's Nodes, and leave its Queues.
            nodes: new.nodes.or(old.nodes.filter(|_| new.cluster.is_none())),
            gpus_per_node: new.gpus_per_node.or(old.gpus_per_node),
            cluster: new.cluster.or(old.cluster),
            queues: new.queues.or(old.queues),
            estimates: new.estimates.or(old.estimates),
            movable: new.movable.or(old.movable),
            strategy: new.strategy.or(old.strategy),
            backfill: new.backfill.or(old.backfill),
            max_reservations: new.max_reservations.or(old.max_reservations),
            reserve_after: new.reserve_after.or(old.reserve_after),
            reserve_small_after: new.reserve_small_after.or(old.reserve_small_after),
            moves_per_hour: new.moves_per_hour.or(old.moves_per_hour),
            queue_preemption: new.queue_preemption.or(old.queue_preemption),
        }
    }
}

impl Settings {
    /// What is compared if nothing else is.
    pub(super) fn other_backfill(&self) -> Change {
        let other = if self.backfill.as_deref() == Some("off") { "on" } else { "off" };
        Change {
            text: format!("backfill={other}"),
            settings: Self { backfill: Some(other.into()), ..Self::default() },
        }
    }

    pub(super) fn run(&self, name: &str, records: &[Record], notes: &mut Vec<String>) -> Result<Run> {
        let nodes = match (self.nodes, &self.cluster) {
            (Some(count), _) => cluster::equal_nodes(count, self.gpus_per_node.unwrap_or(8)),
            (None, Some(path)) => cluster::nodes_in(path)?,
            (None, None) => bail!("give the cluster, with --nodes or --cluster"),
        };
        let queues = self.read_queues()?;
        let (shapes, mut jobs, mut kept, mut strays) =
            (Shapes::new(&nodes, self.nodes.is_none()), Vec::new(), Vec::new(), BTreeSet::new());
        for (index, record) in records.iter().enumerate() {
            let Some((pods, requests)) = shapes.of(record) else { continue };
            let queue = queues.of_team(&record.team);
            strays.extend((queue.is_none() && !queues.is_empty()).then_some(&record.team));
            let is_movable = match self.movable.as_deref() {
                None | Some("file") => {
                    record.is_movable.unwrap_or_else(|| queue.is_some_and(|it| queues.is_movable(it)))
                }
                Some(which) => which == "all",
            };
            kept.push(index);
            jobs.push(Job {
                submitted: Duration::from_secs(record.submitted.unsigned_abs()),
                run_time: record.run_time,
                estimate: self.estimates.unwrap_or(Estimates::File).of(record, index),
                pods,
                requests,
                priority: record.priority,
                queue: queue.cloned(),
                is_movable,
            });
        }
        let mut note = |text: String| notes.extend((!notes.contains(&text)).then_some(text));
        let left_out = records.iter().enumerate().filter(|(index, _)| kept.binary_search(index).is_err());
        let (without_gpus, too_large) =
            left_out.map(|it| it.1).partition(|it| it.total.gpus == 0 && self.nodes.is_some());
        let is_uneven = |(&index, job): (&usize, &Job)| {
            Some(&records[index]).filter(|it| it.total.gpus < job.requests.gpus * job.pods as i64)
        };
        let groups: [(Vec<&Record>, _); 3] = [
            (too_large, "would fit no nodes, and so left out"),
            (without_gpus, "with no GPU left out, as the nodes of --nodes have only GPUs"),
            (
                kept.iter().zip(&jobs).filter_map(is_uneven).collect(),
                "played with more GPUs, to make equal pods",
            ),
        ];
        for (all, what) in groups {
            if let Some(first) = all.first() {
                note(format!("{} {what}; the first is at {}", counted(all.len(), "job"), first.place));
            }
        }
        if !strays.is_empty() {
            note(format!(
                "these teams have no queue, and are in the default one: {}",
                some_of(&Vec::from_iter(strays))
            ));
        }
        if self.estimates.is_none() && records.iter().all(|it| it.estimate.is_none()) {
            note("no job has an estimate, so none is backfilled; see --estimates".into());
        }
        let history = History { nodes, queues: queues.for_simulator(), jobs };
        Ok(Run { name: name.into(), history, options: self.options(), records: kept })
    }

    fn read_queues(&self) -> Result<Queues> {
        match (&self.queues, &self.cluster) {
            (Some(path), _) if path.as_os_str() != "none" => match Queues::read(path)? {
                queues if queues.is_empty() => bail!("{} has no Queue", path.display()),
                queues => Ok(queues),
            },
            (None, Some(path)) => Queues::read(path),
            _ => Ok(Queues::default()),
        }
    }

    fn options(&self) -> Options {
        let mut options =
            Options { grace: GRACE, strategy: self.strategy.unwrap_or(Strategy::Pack), ..History::options() };
        let Options { backfill, moves, reserve_after, queue_preemption, .. } = &mut options;
        backfill.is_on = self.backfill.as_deref() != Some("off");
        backfill.max_reservations = self.max_reservations.unwrap_or(backfill.max_reservations);
        backfill.reserve_small_after = self.reserve_small_after.unwrap_or(backfill.reserve_small_after);
        moves.moves_per_hour = self.moves_per_hour.unwrap_or(moves.moves_per_hour);
        *reserve_after = self.reserve_after.unwrap_or(*reserve_after);
        *queue_preemption = match self.queue_preemption.as_deref() {
            Some("off") => QueuePreemption::Off,
            Some("share") => QueuePreemption::Share,
            _ => QueuePreemption::Guaranteed,
        };
        options
    }
}

/// Divides jobs into pods for some nodes.
struct Shapes {
    /// Each kind of node, with how many there are.
    kinds: Vec<(Amounts, i64)>,
    /// The node with the most GPUs.
    largest: Amounts,
    /// The nodes' CPU and memory are real.
    has_real_nodes: bool,
}

impl Shapes {
    fn new(nodes: &[Node], has_real_nodes: bool) -> Self {
        let mut all = Vec::from_iter(nodes.iter().map(|node| node.allocatable));
        all.sort_by_key(|it| (it.gpus, it.millicpu, it.memory_mib));
        let kinds = all.chunk_by(|a, b| a == b).map(|alike| (alike[0], alike.len() as i64)).collect();
        Self { kinds, largest: all.last().copied().unwrap_or_default(), has_real_nodes }
    }

    /// How many pods the job has, and what each asks for. `None` if they would not fit an empty cluster.
    fn of(&self, record: &Record) -> Option<(usize, Amounts)> {
        let (total, largest) = (record.total, self.largest);
        let divide = |amount: i64, by: i64| amount.unsigned_abs().div_ceil(by.max(1).unsigned_abs()) as i64;
        let pods = record.pods.map_or(divide(total.gpus, largest.gpus).max(1), |pods| pods as i64);
        let gpus = divide(total.gpus, pods);
        let [millicpu, memory_mib] = [Resource::Cpu, Resource::Memory].map(|it| match total.of(it) {
            amount if amount > 0 && self.has_real_nodes => divide(amount, pods),
            _ if self.has_real_nodes => 0,
            _ => largest.of(it) / largest.gpus.max(1) * gpus,
        });
        let requests = Amounts { millicpu, memory_mib, gpus };
        let slots = |&(node, count): &(Amounts, i64)| {
            Resource::ALL
                .iter()
                .filter_map(|&it| node.of(it).checked_div(requests.of(it)))
                .min()
                .map(|each| each * count)
        };
        let slots = self.kinds.iter().map(slots).sum::<Option<i64>>()?;
        (pods <= slots.min(MAX_PODS as i64)).then_some((pods as usize, requests))
    }
}
