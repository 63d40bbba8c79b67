//! Pods and gangs compete for too little capacity while caches, schedulers and the API server fail in turn.

mod bind_history;
mod cluster;

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;
use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use ullage_sandbox::{Sandbox, try_eprintln};

use self::{
    bind_history::BindHistory,
    cluster::{ChaosCluster, Fault},
};
use crate::{
    Audit, Finding, Launcher,
    generator::{self, CPUS_PER_NODE, Units},
};

/// Less than the 60 s after which a waiting unit is tried again anyway, so that a missed wake-up shows.
const QUIET_DEADLINE: Duration = Duration::from_secs(45);
const QUIET_TIME: Duration = Duration::from_secs(2);
const BLOCK_TIMEOUT: Duration = Duration::from_secs(15);
const COUNTERS: [&str; 4] = ["repairs", "late_binds", "evictions", "binds"];

/// What [`chaos`] does.
#[derive(Clone, Debug, clap::Args)]
pub struct ChaosOptions {
    /// Decides the pods and the order of the faults
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// How many pods to create, in one wave for each fault
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub pods: u32,
    /// How many times each of the 9 faults is injected
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=100))]
    pub rounds: u32,
    /// The caches' --lease-duration
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = humantime::parse_duration)]
    pub lease_duration: Duration,
}

/// The result of [`chaos`].
#[derive(Debug, Serialize)]
pub struct Chaos {
    seed: u64,
    nodes: usize,
    pods: usize,
    binds: usize,
    lease_seconds: f64,
    faults: Vec<InjectedFault>,
    /// Nodes that a frozen leader's late bind took over their capacity for a while.
    overcommitted_by_frozen_leaders: usize,
    /// The caches' own counts, by metric and outcome.
    pub counters: BTreeMap<String, u64>,
    /// Of the objects at the end, and of every bind on the way.
    pub audit: Audit,
    /// What the caches logged about the first finding.
    evidence: Vec<String>,
}

#[derive(Debug, Serialize)]
struct InjectedFault {
    fault: Fault,
    seconds_until_binding_resumed: Option<f64>,
}

/// Runs two caches and three schedulers through each fault, and audits what is left.
pub async fn chaos(launcher: &Launcher, options: &ChaosOptions) -> Result<Chaos> {
    anyhow::ensure!(
        (2..=60).contains(&options.lease_duration.as_secs()),
        "the lease duration must be from 2 s to 1 min"
    );
    let mut rng = Rng::with_seed(options.seed);
    let mut plan = Fault::value_variants().repeat(options.rounds as usize);
    rng.shuffle(&mut plan);
    let wave = (options.pods as usize).div_ceil(plan.len());
    anyhow::ensure!(
        wave >= 40,
        "give at least 360 pods for each round, so that every fault finds binds in flight"
    );
    // A pod takes 2.5 CPUs on average, so one wave alone is more than fits.
    let nodes = (wave * 2 / CPUS_PER_NODE).next_multiple_of(4);
    let sandbox = Sandbox::start(Default::default()).await?;
    sandbox.create_nodes(&generator::nodes(nodes)).await?;
    let client = sandbox.client();
    let history = watch::Sender::<BindHistory>::default();
    let _watcher =
        AbortOnDropHandle::new(tokio::spawn(bind_history::observe(client.clone(), history.clone())));
    let mut cluster = ChaosCluster::start(sandbox, launcher, options).await?;

    let mut units = Units::new(options.seed);
    let mut faults = Vec::new();
    let mut audit = Audit::default();
    for (index, &fault) in plan.iter().enumerate() {
        try_eprintln!("{}/{}: {fault:?}", index + 1, plan.len());
        let mut blocker = cluster.block_binds(rng.usize(..4));
        let mut finished = Vec::new();
        for unit in history.borrow().bound_units() {
            if rng.u8(..4) > 0 {
                finished.push(unit);
            }
        }
        let pods = units.take(wave);
        tokio::try_join!(generator::create(&client, &pods), generator::delete(&client, &finished))?;
        // Single pods may have taken all the capacity, so that no gang is being bound.
        if !blocker.blocks_within(BLOCK_TIMEOUT).await {
            let rest = Vec::from_iter(history.borrow().bound_units());
            generator::delete(&client, &rest).await?;
        }
        let failover = cluster.inject(fault, blocker, &history, &mut rng).await?;
        faults.push(InjectedFault {
            fault,
            seconds_until_binding_resumed: failover.map(|time| time.as_secs_f64()),
        });
        cluster.check_running()?;
        // Half of the faults hit a cluster that has not yet recovered from the one before.
        if index % 2 == 1 || index + 1 == plan.len() {
            audit = audit_when_quiet(&cluster, &history).await?;
            if !audit.passed() {
                break;
            }
        }
    }
    cluster.check_running()?;
    let counters = cluster.counters().await?.into_iter().filter_map(|(series, count)| {
        let (name, outcome) = series.strip_prefix("ullage_cache_")?.split_once("_total{outcome=\"")?;
        COUNTERS
            .contains(&name)
            .then(|| (format!("{name} {}", outcome.trim_end_matches("\"}")), count as u64))
    });
    let history = history.borrow();
    let unexplained = history.overcommitted.iter().filter(|(_, has_late_bind)| !**has_late_bind);
    audit.findings.extend(unexplained.map(|(node, _)| Finding::WasOvercommitted { node: node.clone() }));
    Ok(Chaos {
        seed: options.seed,
        nodes,
        pods: wave * faults.len(),
        binds: history.binds,
        lease_seconds: options.lease_duration.as_secs_f64(),
        faults,
        overcommitted_by_frozen_leaders: history
            .overcommitted
            .values()
            .filter(|has_late_bind| **has_late_bind)
            .count(),
        counters: counters.collect(),
        evidence: audit.findings.first().map(|finding| cluster.logged_about(finding)).unwrap_or_default(),
        audit,
    })
}

/// The first audit that passes with no bind since the one before, or the last one by the deadline.
async fn audit_when_quiet(cluster: &ChaosCluster, history: &watch::Sender<BindHistory>) -> Result<Audit> {
    let (start, mut previous) = (Instant::now(), None);
    loop {
        let audit = Audit::of_objects(&cluster.sandbox.client()).await?;
        let state = Some((audit.clone(), history.borrow().binds));
        if audit.passed() && previous == state || start.elapsed() > QUIET_DEADLINE {
            return Ok(audit);
        }
        previous = state;
        sleep(QUIET_TIME).await;
    }
}

impl Chaos {
    /// Whether binding always resumed within the Lease's duration and 5 s.
    pub fn failed_over_in_time(&self) -> bool {
        self.faults
            .iter()
            .filter_map(|injected| injected.seconds_until_binding_resumed)
            .all(|seconds| seconds <= self.lease_seconds + 5.0)
    }
}

impl fmt::Display for Chaos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, nodes, pods, binds, lease_seconds, .. } = self;
        writeln!(
            f,
            "Seed {seed}: {pods} pods on {nodes} nodes, {} faults, {binds} binds.\n",
            self.faults.len()
        )?;
        for (fault, seconds) in self
            .faults
            .iter()
            .filter_map(|injected| Some((injected.fault, injected.seconds_until_binding_resumed?)))
        {
            writeln!(
                f,
                "{fault:?}: binding resumed after {seconds:.1} s, with a Lease of {lease_seconds} s"
            )?;
        }
        let verdict = if self.failed_over_in_time() { "met" } else { "MISSED" };
        writeln!(f, "The goal of the Lease's duration and 5 s was {verdict}.")?;
        writeln!(
            f,
            "Nodes that a frozen leader overcommitted for a while: {}\n",
            self.overcommitted_by_frozen_leaders
        )?;
        for (name, count) in &self.counters {
            writeln!(f, "{name:22} {count:6}")?;
        }
        let Audit { bound, waiting, findings, .. } = &self.audit;
        writeln!(
            f,
            "\nAt the end {bound} pods are bound and {waiting} wait. The audit {}.",
            if findings.is_empty() { "passed" } else { "failed" }
        )?;
        for finding in findings.iter().take(20) {
            writeln!(f, "  {finding}")?;
        }
        for line in &self.evidence {
            writeln!(f, "{line}")?;
        }
        Ok(())
    }
}
