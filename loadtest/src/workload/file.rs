//! A workload's YAML file.

use std::{
    fs::File,
    io::Read,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer, de::Error};
use ullage_model::Quantity;

use super::{Entry, Grouping, Node, Pod, Workload, plan::running_pods_fit};
use crate::trace::{self, Size, Trace};

const MAX_BYTES: u64 = 1 << 20;
const MAX_NODES: usize = 100_000;
const MAX_PODS: usize = 1_000_000;
/// Of millicores, MiB or GPUs, so that no total overflows.
const MAX_AMOUNT: i64 = 1 << 40;
const RATES: std::ops::RangeInclusive<f64> = 0.1..=100_000.0;
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);
/// Distinct pods differ by up to so many millicores, and then by a MiB.
const CPU_STEPS: u64 = 100;

/// Changes to a workload that need no change to its file.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Adjustments {
    /// Multiply every count of nodes and pods by this, keeping racks and gangs whole
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub scale: f64,
    /// Have the last set of pods arrive at this rate, whatever the file says
    #[arg(long, value_name = "PODS_PER_SECOND")]
    pub rate: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    nodes: Option<Nodes>,
    #[serde(default)]
    pods: Vec<Pods>,
    trace: Option<TraceFiles>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TraceFiles {
    nodes: PathBuf,
    pods: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Nodes {
    count: NonZeroUsize,
    #[serde(deserialize_with = "size")]
    resources: Size,
    #[serde(default, deserialize_with = "size")]
    reclaimed: Size,
    per_rack: Option<NonZeroUsize>,
    zones: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pods {
    count: NonZeroUsize,
    #[serde(deserialize_with = "size")]
    requests: Size,
    #[serde(default)]
    distinct: bool,
    #[serde(default)]
    reclaimed: bool,
    #[serde(default)]
    running: bool,
    gang_size: Option<NonZeroUsize>,
    spread_size: Option<NonZeroUsize>,
    per_second: Option<f64>,
    #[serde(default, deserialize_with = "lifetime")]
    lifetime: Option<Duration>,
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Written {
        cpu: Option<String>,
        memory: Option<String>,
        gpus: Option<String>,
    }
    let amount = |name: &str, text: Option<String>, unit: u64| {
        let amount = text.as_deref().unwrap_or("0").parse().and_then(|it: Quantity| it.amount_of(name));
        let amount = amount.map_err(|error| D::Error::custom(format!("{name}: {error}")))?.unsigned_abs();
        let amount = Some(amount.div_ceil(unit)).filter(|&amount| amount <= MAX_AMOUNT.unsigned_abs());
        amount.ok_or_else(|| D::Error::custom(format!("{name} is too large")))
    };
    let Written { cpu, memory, gpus } = Written::deserialize(deserializer)?;
    Ok(Size {
        cpu_milli: amount("cpu", cpu, 1)?,
        memory_mib: amount("memory", memory, 1 << 20)?,
        gpus: amount("gpus", gpus, 1)?,
    })
}

fn lifetime<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let time =
        humantime::parse_duration(&String::deserialize(deserializer)?).ok().filter(|&it| it <= MAX_LIFETIME);
    time.map(Some)
        .ok_or_else(|| D::Error::custom("expected a time with its unit, such as 5s, of up to a day"))
}

impl Workload {
    /// Reads a YAML file of at most 1 MiB. The workload has the file's name.
    pub fn read(path: &Path, adjustments: Adjustments) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
            let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text; save it as UTF-8")?;
            Self::parse(&text, path.parent().unwrap_or(path), adjustments)
        };
        let name = path.file_stem().unwrap_or_default().to_string_lossy().escape_debug().to_string();
        Ok(Self { name, ..read().with_context(|| format!("cannot use the workload {path:?}"))? })
    }

    pub(super) fn parse(text: &str, dir: &Path, Adjustments { scale, rate }: Adjustments) -> Result<Self> {
        ensure!(scale > 0.0 && scale.is_finite(), "--scale must be above 0");
        let options = serde_saphyr::options! { with_snippet: false };
        let documents: Vec<Document> = serde_saphyr::from_multiple_with_options(text, options)
            .map_err(|error| anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))?;
        let Ok([mut document]) = <[_; 1]>::try_from(documents) else {
            bail!("it must have exactly one document")
        };
        let scaled = |count: usize, whole: usize| {
            // 100 × 0.07 is a little over 7.
            let wholes = (count as f64 * scale / whole as f64 * (1.0 - 1e-12)).ceil();
            (wholes as usize).max(1).saturating_mul(whole)
        };
        match (document.trace, document.nodes, document.pods.last_mut()) {
            (Some(files), None, None) => {
                ensure!(rate.is_none(), "a trace is a backlog, and takes no --rate");
                let mut trace = Trace::read(&dir.join(files.nodes), &dir.join(files.pods))?;
                ensure!(scale <= 1.0, "a trace cannot be scaled up");
                trace.nodes.truncate(scaled(trace.nodes.len(), 1));
                trace.pods.truncate(scaled(trace.pods.len(), 1));
                Ok(trace.into())
            }
            (None, Some(nodes), Some(last)) => {
                last.per_second = rate.or(last.per_second);
                let whole = if scale == 1.0 { 1 } else { nodes.per_rack() };
                let nodes = nodes.expand(scaled(nodes.count.get(), whole))?;
                let mut pods = Vec::new();
                for (index, set) in document.pods.iter().enumerate() {
                    let count = scaled(set.count.get(), set.gang_size.map_or(1, NonZeroUsize::get));
                    ensure!(count <= MAX_PODS - pods.len(), "it has more than {MAX_PODS} pods");
                    set.check().with_context(|| format!("in pods[{index}]"))?;
                    let is_offered = !set.reclaimed || nodes[0].reclaimed.is_some();
                    ensure!(is_offered, "pods[{index}] is reclaimed, and `nodes` has no `reclaimed`");
                    pods.extend((0..count).map(|number| set.pod(index, number)));
                }
                let workload = Self { name: String::new(), nodes, pods: in_order(pods), is_ordered: false };
                ensure!(running_pods_fit(&workload), "the running pods do not fit the nodes");
                Ok(workload)
            }
            _ => bail!("it must have both `nodes` and `pods`, or else only `trace`"),
        }
    }
}

impl Nodes {
    fn per_rack(&self) -> usize {
        self.per_rack.map_or(20, NonZeroUsize::get)
    }

    fn expand(&self, count: usize) -> Result<Vec<Node>> {
        ensure!(count <= MAX_NODES, "it has more than {MAX_NODES} nodes");
        ensure!(self.reclaimed.gpus == 0, "GPUs cannot be reclaimed");
        let node = |index: usize| Node {
            row: trace::Node { name: format!("n{index}"), size: self.resources, model: None },
            rack: index / self.per_rack(),
            zone: index % self.zones.map_or(3, NonZeroUsize::get),
            reclaimed: Some(self.reclaimed).filter(|size| *size != Size::default()),
        };
        Ok((0..count).map(node).collect())
    }
}

impl Pods {
    fn check(&self) -> Result<()> {
        ensure!(self.gang_size.and(self.spread_size).is_none(), "gangSize and spreadSize exclude each other");
        ensure!(
            self.gang_size.is_none_or(|size| self.count.get() % size == 0),
            "count must be a multiple of gangSize"
        );
        ensure!(self.gang_size.is_none() || !self.distinct, "a gang's pods cannot be distinct");
        ensure!(
            self.per_second.is_none_or(|rate| RATES.contains(&rate)),
            "the rate must be from 0.1 to 100000"
        );
        ensure!(self.lifetime.is_none() || self.per_second.is_some(), "lifetime needs perSecond");
        ensure!(self.lifetime.and(self.spread_size).is_none(), "spread pods cannot have a lifetime");
        if self.running {
            ensure!(self.gang_size.is_none(), "running pods cannot have a gangSize");
            ensure!(self.spread_size.is_none(), "running pods cannot have a spreadSize");
            ensure!(self.per_second.is_none(), "running pods cannot have a rate");
        }
        Ok(())
    }

    fn pod(&self, set: usize, number: usize) -> Pod {
        let mut size = self.requests;
        if self.distinct {
            size.cpu_milli += number as u64 % CPU_STEPS;
            size.memory_mib += number as u64 / CPU_STEPS;
        }
        let name_by = |size: NonZeroUsize| format!("s{set}-f{}", number / size);
        let grouping = match (self.gang_size, self.spread_size) {
            (Some(size), _) => Grouping::Gang(name_by(size), size.get()),
            (_, Some(size)) => Grouping::Spread(name_by(size)),
            (None, None) => Grouping::None,
        };
        let first_of_gang = number - self.gang_size.map_or(0, |size| number % size);
        let entry = match self.per_second.map(|rate| Duration::from_secs_f64(first_of_gang as f64 / rate)) {
            Some(at) => Entry::Arrival { at, deleted_at: self.lifetime.map(|lifetime| at + lifetime) },
            None if self.running => Entry::Running,
            None => Entry::Backlog,
        };
        let row = trace::Pod { name: format!("s{set}-{number}"), size, models: Vec::new() };
        Pod { row, grouping, is_reclaimed: self.reclaimed, entry }
    }
}

/// A pod whose time would be up after the last arrival stays, so that the audit has something to check.
fn in_order(mut pods: Vec<Pod>) -> Vec<Pod> {
    let arrival = |pod: &Pod| if let Entry::Arrival { at, .. } = pod.entry { Some(at) } else { None };
    pods.sort_by_key(|pod| (pod.entry != Entry::Running, arrival(pod)));
    let end = pods.last().and_then(arrival);
    for pod in &mut pods {
        if let Entry::Arrival { deleted_at, .. } = &mut pod.entry {
            deleted_at.take_if(|at| Some(*at) > end);
        }
    }
    pods
}
