//! How many GPUs the engine allocates to a trace's pods when shares count as shares, beside published policies.
//!
//! The method is that of Weng et al., USENIX ATC 2023: random copies of pods are added up to a load, all are shuffled,
//! each is placed once or not at all, and none finishes.

mod engine;
mod reference;

use std::{fmt, path::PathBuf};

use fastrand::Rng;
use indicatif::ProgressBar;
use serde::Serialize;

use self::reference::Policy;
use crate::{Error, Strategy, Trace, table::Table, trace};

/// Thousandths of a GPU.
const WHOLE: u64 = 1000;

/// The trace, and how it is played.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct ShareOptions {
    /// The nodes, as for `loadtest replay`
    pub nodes: PathBuf,
    /// The pods, as for `loadtest replay`. A gpu_milli below 1000 is a share of one GPU
    pub pods: PathBuf,
    /// The GPUs that the pods ask for, in percent of those that there are, up to 1000
    #[arg(long, default_value_t = 130, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub load: u64,
    /// How many runs, up to 1000
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub seeds: u64,
    /// Which rows of the pods' file to draw from
    #[arg(long, value_delimiter = ',', default_value = "all,odd,even")]
    rows: Vec<Rows>,
    /// How Ullage chooses
    #[arg(long, default_value = "spread")]
    pub strategy: Strategy,
}

#[derive(Clone, Copy, Debug, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Rows {
    All,
    /// The first pod, the third and so on
    Odd,
    Even,
}

/// One pod of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pod<'a> {
    cpu: u64,
    memory: u64,
    gpus: u64,
    /// Thousandths of each GPU.
    each: u64,
    models: &'a [String],
}

/// Where a pod went: the index of a node, and of each of its GPUs there.
type Placement = Option<(usize, Vec<usize>)>;

/// The GPUs that each policy allocated.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareReport {
    results: Vec<Allocated>,
    violations: Vec<String>,
}

/// In percent, for each seed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Allocated {
    rows: Rows,
    ullage: Vec<f64>,
    fgd: Vec<f64>,
    best_fit: Vec<f64>,
}

/// Plays the trace through each policy, once for each seed.
pub fn simulate_shares(options: &ShareOptions) -> Result<ShareReport, Error> {
    let trace = Trace::read(&options.nodes, &options.pods)?;
    let all = Vec::from_iter(trace.pods.iter().zip(trace::shares(&options.pods)?).map(|(pod, share)| Pod {
        cpu: pod.size.cpu_milli,
        memory: pod.size.memory_mib,
        gpus: pod.size.gpus,
        each: if pod.size.gpus == 1 && share > 0 { share } else { WHOLE },
        models: &pod.models,
    }));
    let capacity = trace.nodes.iter().map(|node| node.size.gpus.min(engine::MAX_GPUS) * WHOLE).sum::<u64>();
    let progress = ProgressBar::new(options.rows.len() as u64 * options.seeds);
    let mut report = ShareReport { results: Vec::new(), violations: Vec::new() };
    for &rows in &options.rows {
        let (first, step) = match rows {
            Rows::All => (0, 1),
            Rows::Odd => (0, 2),
            Rows::Even => (1, 2),
        };
        let source = Vec::from_iter(all.iter().copied().skip(first).step_by(step));
        let mut allocated = Allocated { rows, ullage: Vec::new(), fgd: Vec::new(), best_fit: Vec::new() };
        for seed in 1..=options.seeds {
            let pods = draw(&source, capacity * options.load / 100, &mut Rng::with_seed(seed));
            let runs = [
                (&mut allocated.ullage, engine::place(&trace.nodes, &pods, options.strategy)),
                (&mut allocated.fgd, reference::place(&trace.nodes, &pods, Policy::fgd(&source))),
                (&mut allocated.best_fit, reference::place(&trace.nodes, &pods, Policy::BestFit)),
            ];
            for (percents, placements) in runs {
                match reference::audit(&trace.nodes, &pods, &placements) {
                    Ok(used) => percents.push(100.0 * used as f64 / capacity.max(1) as f64),
                    Err(violation) => {
                        report.violations.push(format!("{rows} rows, seed {seed}: {violation}"))
                    }
                }
            }
            progress.inc(1);
        }
        report.results.push(allocated);
    }
    progress.finish_and_clear();
    Ok(report)
}

/// The pods in a random order, with random copies added or random pods left out so that they ask for `wanted`.
fn draw<'a>(source: &[Pod<'a>], wanted: u64, rng: &mut Rng) -> Vec<Pod<'a>> {
    /// Bounds a trace whose pods ask for almost nothing.
    const MAX_PODS: usize = 1_000_000;
    let mut pods = source.to_vec();
    let mut asked = pods.iter().map(Pod::thousandths).sum::<u64>();
    while (1..wanted).contains(&asked) && pods.len() < MAX_PODS {
        asked += pods.push_mut(source[rng.usize(..source.len())]).thousandths();
    }
    rng.shuffle(&mut pods);
    while let Some(last) = pods.pop_if(|last| asked - last.thousandths() >= wanted && wanted > 0) {
        asked -= last.thousandths();
    }
    pods
}

impl Pod<'_> {
    fn thousandths(&self) -> u64 {
        self.gpus * self.each
    }
}

impl ShareReport {
    /// No placement took more of a node or a GPU than there is.
    pub fn passed(&self) -> bool {
        self.violations.is_empty()
    }
}

impl fmt::Display for ShareReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summary = |all: &Vec<f64>| {
            let [least, most] =
                [f64::min, f64::max].map(|pick| all.iter().copied().reduce(pick).unwrap_or(0.0));
            format!("{:.2} ({least:.2} to {most:.2})", all.iter().sum::<f64>() / all.len().max(1) as f64)
        };
        let mut table = Table::new(["GPUs allocated, %", "Ullage", "FGD", "best fit"]);
        for Allocated { rows, ullage, fgd, best_fit } in &self.results {
            table.push([format!("{rows} rows")].into_iter().chain([ullage, fgd, best_fit].map(summary)));
        }
        write!(f, "{table}")?;
        super::write_audit(f, &self.violations)
    }
}
