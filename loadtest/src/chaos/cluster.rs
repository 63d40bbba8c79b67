//! Two caches and three schedulers behind a proxy, and the faults that can be injected.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use ullage_sandbox::Sandbox;

use super::{ChaosOptions, bind_history::BindHistory};
use crate::{
    Finding, Launcher,
    proxy::{Call, Flow, Gate, Proxy, Treatment},
    service::{Service, address},
};

const CACHES: [&str; 2] = ["cache-a", "cache-b"];
const SCHEDULERS: [&str; 3] = ["scheduler-a", "scheduler-b", "scheduler-c"];
const WATCH_PERIOD: Duration = Duration::from_secs(2);
/// How long after its period a silent watch is noticed.
const SILENCE: Duration = Duration::from_secs(5);
const FAULT_TIME: Duration = Duration::from_secs(3);
/// Only a bound on hanging.
const TIMEOUT: Duration = Duration::from_secs(90);

/// A fault to inject. Each is injected while binds are in flight and a gang is partially bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fault {
    KillLeader,
    /// The leader's binds in flight reach the API server after another cache has taken over.
    FreezeLeader,
    KillSchedulers,
    RestartApiServer,
    SilentWatches,
    ExpiredWatches,
    TooManyRequests,
    LostReplies,
    DeniedBinds,
}

/// Keeps binds from the API server until a fault has been injected.
pub(super) struct BindBlocker {
    gate: Gate,
    /// The cache that sent the first blocked bind, and its term.
    leader: watch::Receiver<Option<(String, u64)>>,
}

impl BindBlocker {
    pub(super) async fn blocks_within(&mut self, time: Duration) -> bool {
        timeout(time, self.leader.wait_for(Option::is_some)).await.is_ok()
    }
}

/// The processes under test, and the proxy between the caches and the API server.
pub(super) struct ChaosCluster {
    caches: BTreeMap<String, Service>,
    schedulers: Vec<Service>,
    /// The counters of caches that have been killed.
    counted: BTreeMap<String, f64>,
    proxy: Proxy,
    launcher: Launcher,
    lease_duration: Duration,
    pub(super) sandbox: Sandbox,
}

fn annotation(call: &Call, key: &str) -> Option<String> {
    call.binding()?.remove(&format!("ullage.dev/{key}"))
}

fn term_of(call: &Call) -> Option<u64> {
    annotation(call, "term")?.parse().ok()
}

impl ChaosCluster {
    pub(super) async fn start(sandbox: Sandbox, launcher: &Launcher, options: &ChaosOptions) -> Result<Self> {
        let mut cluster = Self {
            caches: BTreeMap::new(),
            schedulers: Vec::new(),
            counted: BTreeMap::new(),
            proxy: Proxy::start(&sandbox).await?,
            launcher: launcher.clone(),
            lease_duration: options.lease_duration,
            sandbox,
        };
        for name in CACHES {
            cluster.start_cache(name)?;
        }
        cluster.start_schedulers()?;
        Ok(cluster)
    }

    fn start_cache(&mut self, name: &str) -> Result<()> {
        let listen = address(&self.sandbox, name);
        let kubeconfig = self.proxy.kubeconfig(name)?;
        let [lease, period] = [self.lease_duration, WATCH_PERIOD].map(|time| format!("{}s", time.as_secs()));
        let times = ["--lease-duration", &lease, "--watch-period", &period, "--part-bound-deadline", "5s"];
        // The audit cannot see reservations, and would fail a unit that waits because of one.
        let unreserved = ["--reserve-after", "24h"];
        let args =
            [&["cache", "--listen", &listen, "--kubeconfig", &kubeconfig][..], &times, &unreserved].concat();
        self.caches.insert(name.into(), Service::start(&self.sandbox, &self.launcher, name, &args)?);
        Ok(())
    }

    fn start_schedulers(&mut self) -> Result<()> {
        let caches = CACHES.map(|name| address(&self.sandbox, name)).join(",");
        let start =
            |name| Service::start(&self.sandbox, &self.launcher, name, &["scheduler", "--cache", &caches]);
        self.schedulers = SCHEDULERS.into_iter().map(start).collect::<Result<_>>()?;
        Ok(())
    }

    pub(super) fn check_running(&mut self) -> Result<()> {
        self.caches.values_mut().chain(&mut self.schedulers).try_for_each(Service::check_running)
    }

    /// The changes of leader, and the lines that name what was found, in order of time.
    pub(super) fn logged_about(&self, finding: &Finding) -> Vec<String> {
        let names = match finding {
            Finding::PartBound { gang, .. }
            | Finding::Split { gang }
            | Finding::GangWouldFit { gang, .. } => {
                vec![format!("/{gang}-"), format!("/{gang}\"")]
            }
            Finding::OverCapacity { node, .. } | Finding::WasOvercommitted { node } => {
                vec![format!("\"{node}\"")]
            }
            _ => Vec::new(),
        };
        let logs: Vec<_> = self.caches.values().map(|cache| cache.process.log()).collect();
        let is_relevant =
            |line: &&str| line.contains("leading\"") || names.iter().any(|name| line.contains(name));
        let mut lines: Vec<_> =
            logs.iter().flat_map(|log| log.lines()).filter(is_relevant).map(String::from).collect();
        lines.sort();
        lines
    }

    /// Each counter, summed over every cache that has run.
    pub(super) async fn counters(&self) -> Result<BTreeMap<String, f64>> {
        let mut sums = self.counted.clone();
        for cache in self.caches.values() {
            add_to(&mut sums, cache).await?;
        }
        Ok(sums)
    }

    /// Lets `passing` binds through, and then blocks every bind, starting with the second bind of some gang.
    pub(super) fn block_binds(&self, mut passing: usize) -> BindBlocker {
        let gate = Gate::default();
        let (first_blocked, leader) = watch::channel(None);
        let mut commits = HashSet::new();
        let blocker = BindBlocker { gate: gate.clone(), leader };
        self.proxy.set_rule(move |call| {
            let (Some(term), Some(commit)) = (term_of(call), annotation(call, "commit")) else {
                return Treatment::Pass;
            };
            passing = passing.saturating_sub(1);
            if first_blocked.borrow().is_none() && !commits.insert(commit) && passing == 0 {
                first_blocked.send_replace(Some((call.client.clone(), term)));
            }
            if first_blocked.borrow().is_some() { Treatment::Hold(gate.clone()) } else { Treatment::Pass }
        });
        blocker
    }

    /// Returns the time from a leader's end to its successor's first bind, if the fault is of that kind.
    pub(super) async fn inject(
        &mut self,
        fault: Fault,
        BindBlocker { gate, mut leader }: BindBlocker,
        history: &watch::Sender<BindHistory>,
        rng: &mut Rng,
    ) -> Result<Option<Duration>> {
        let first_blocked = timeout(TIMEOUT, leader.wait_for(Option::is_some))
            .await
            .context("no gang was being bound")??
            .clone();
        let (leader, term) = first_blocked.unwrap_or_default();
        let cache = self.caches.get_mut(&leader).context("an unknown cache is binding")?;
        let pass = |proxy: &Proxy| {
            proxy.set_rule(|_| Treatment::Pass);
            gate.open(Treatment::Pass);
        };
        let mut failover = None;
        match fault {
            Fault::KillLeader => {
                add_to(&mut self.counted, cache).await?;
                cache.process.kill();
                let successor = self.successor_of(term, &gate);
                gate.open(Treatment::Refuse(502));
                self.start_cache(&leader)?;
                failover = Some(successor.await?);
            }
            Fault::FreezeLeader => {
                cache.process.freeze()?;
                failover = Some(self.successor_of(term, &gate).await?);
                sleep(FAULT_TIME).await;
                history.send_modify(|history| _ = history.frozen_terms.insert(term));
                pass(&self.proxy);
                if let Some(cache) = self.caches.get_mut(&leader) {
                    cache.process.thaw()?;
                }
                // Give the new leader time to see the late binds and undo them.
                sleep(FAULT_TIME).await;
            }
            Fault::KillSchedulers => {
                self.schedulers.clear();
                pass(&self.proxy);
                self.start_schedulers()?;
            }
            Fault::RestartApiServer => {
                pass(&self.proxy);
                sleep(Duration::from_millis(rng.u64(..20))).await;
                self.sandbox.restart_api_server().await?;
            }
            Fault::SilentWatches | Fault::ExpiredWatches => {
                self.proxy.set_flow(Flow::Silent, |_| true);
                pass(&self.proxy);
                if fault == Fault::SilentWatches {
                    sleep(WATCH_PERIOD + SILENCE).await;
                } else {
                    sleep(FAULT_TIME).await;
                    self.proxy.set_flow(Flow::Expired, |_| true);
                }
            }
            Fault::TooManyRequests => {
                let mut rng = rng.fork();
                self.proxy
                    .set_rule(move |_| if rng.bool() { Treatment::Refuse(429) } else { Treatment::Pass });
                gate.open(Treatment::Refuse(429));
                sleep(FAULT_TIME).await;
            }
            Fault::DeniedBinds => {
                let mut rng = rng.fork();
                let mut is_denied = move |call: &Call| call.binding().is_some() && rng.bool();
                self.proxy.set_rule(
                    move |call| if is_denied(call) { Treatment::Refuse(403) } else { Treatment::Pass },
                );
                gate.open(Treatment::Refuse(403));
                sleep(FAULT_TIME).await;
            }
            Fault::LostReplies => {
                self.proxy.set_rule(|call| {
                    if call.binding().is_some() { Treatment::LoseReply } else { Treatment::Pass }
                });
                gate.open(Treatment::LoseReply);
                sleep(FAULT_TIME).await;
            }
        }
        self.proxy.set_rule(|_| Treatment::Pass);
        Ok(failover)
    }

    /// Keeps blocking the binds of `term`, and completes with the time until a bind of a later term comes.
    fn successor_of(&self, term: u64, gate: &Gate) -> impl Future<Output = Result<Duration>> + use<> {
        let start = Instant::now();
        let gate = gate.clone();
        let (first_bind, mut seen) = watch::channel(None);
        self.proxy.set_rule(move |call| match term_of(call) {
            Some(old) if old <= term => Treatment::Hold(gate.clone()),
            Some(_) => {
                first_bind.send_modify(|first| _ = first.get_or_insert_with(|| start.elapsed()));
                Treatment::Pass
            }
            None => Treatment::Pass,
        });
        async move {
            let seen =
                timeout(TIMEOUT, seen.wait_for(Option::is_some)).await.context("binding never resumed")??;
            Ok(seen.unwrap_or_default())
        }
    }
}

async fn add_to(sums: &mut BTreeMap<String, f64>, cache: &Service) -> Result<()> {
    for (name, count) in cache.metrics().await? {
        *sums.entry(name).or_default() += count;
    }
    Ok(())
}
