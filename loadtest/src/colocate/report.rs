//! The figures of a colocation run, and its goals.

use std::{fmt, time::Duration};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::{meter::percentiles, table::Table};

const GOAL_REQUESTS: usize = 5000;
const GOAL_SHARE: f64 = 0.9;
const GOAL_RATIO: f64 = 1.1;
const GOAL_CURBED_SECONDS: f64 = 10.0;

/// The result of [`colocate`](super::colocate).
#[derive(Debug, Serialize)]
pub struct Colocation {
    alone: Phase,
    unmanaged: Phase,
    quota: Phase,
    /// Under the default policy, which is weight.
    managed: Phase,
    /// For each burst under quota: until the batch pods had at most half of their CPU.
    cut_seconds: Vec<f64>,
    /// And from its end until they had nine tenths of it again.
    restored_seconds: Vec<f64>,
    thrashing: Vec<Curbed>,
    service_restarts: i32,
}

#[derive(Debug, Serialize)]
struct Phase {
    requests: usize,
    p50_ms: f64,
    p99_ms: f64,
    /// Of the whole node, from 0 to 1.
    cpu_use: f64,
    /// How often the reclaimer began to throttle because the service was delayed.
    throttles: f64,
}

/// One phase's turns.
#[derive(Default)]
pub(super) struct Turns {
    latencies: Vec<Duration>,
    cpu_uses: Vec<f64>,
    throttles: f64,
}

/// What became of a batch pod that misused memory.
#[derive(Debug, Serialize)]
pub(super) struct Curbed {
    pub(super) pod: &'static str,
    pub(super) response: &'static str,
    pub(super) seconds: f64,
}

impl Turns {
    pub(super) fn add(&mut self, latencies: Vec<Duration>, cpu_use: f64, throttles: f64) {
        self.latencies.extend(latencies);
        self.cpu_uses.push(cpu_use);
        self.throttles += throttles;
    }

    fn finish(self) -> Result<Phase> {
        let requests = self.latencies.len();
        let [p50_ms, p99_ms] =
            percentiles(self.latencies).context("no request was due: give a longer --duration")?;
        let cpu_use = self.cpu_uses.iter().sum::<f64>() / self.cpu_uses.len() as f64;
        Ok(Phase { requests, p50_ms, p99_ms, cpu_use, throttles: self.throttles })
    }
}

impl Colocation {
    pub(super) fn new(
        phases: [Turns; 4],
        (cut_seconds, restored_seconds): (Vec<f64>, Vec<f64>),
        thrashing: Vec<Curbed>,
        service_restarts: i32,
    ) -> Result<Self> {
        let [alone, unmanaged, quota, managed] = phases.map(Turns::finish);
        let (alone, unmanaged, quota, managed) = (alone?, unmanaged?, quota?, managed?);
        Ok(Self {
            alone,
            unmanaged,
            quota,
            managed,
            cut_seconds,
            restored_seconds,
            thrashing,
            service_restarts,
        })
    }

    fn goals(&self) -> Vec<(String, bool)> {
        let Phase { requests, p99_ms, cpu_use, .. } = self.managed;
        let mut goals = vec![
            (format!("{GOAL_REQUESTS} requests or more in each phase"), requests >= GOAL_REQUESTS),
            (format!("CPU use of {}% or more under weight", GOAL_SHARE * 100.0), cpu_use >= GOAL_SHARE),
            (format!("p99 at most {GOAL_RATIO} times alone"), p99_ms <= GOAL_RATIO * self.alone.p99_ms),
            ("p99 below unmanaged and quota".into(), p99_ms < self.unmanaged.p99_ms.min(self.quota.p99_ms)),
            ("The service is never killed".into(), self.service_restarts == 0),
        ];
        if !self.thrashing.is_empty() {
            let is_met = self.thrashing.iter().all(|it| it.seconds <= GOAL_CURBED_SECONDS);
            goals.push((format!("Thrashing is curbed within {GOAL_CURBED_SECONDS} s"), is_met));
        }
        goals
    }

    /// Whether the default policy met every goal.
    pub fn met_goals(&self) -> bool {
        self.goals().iter().all(|(_, is_met)| *is_met)
    }
}

impl fmt::Display for Colocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new(["Batch pods", "Requests", "p50", "p99", "Against alone", "CPU use", "Throttles"]);
        let phases = [
            ("none", &self.alone),
            ("unmanaged", &self.unmanaged),
            ("quota", &self.quota),
            ("weight", &self.managed),
        ];
        for (name, Phase { requests, p50_ms, p99_ms, cpu_use, throttles }) in phases {
            let [p50, p99] = [p50_ms, p99_ms].map(|ms| format!("{ms:.2} ms"));
            let (ratio, percent) =
                (format!("{:.2}", p99_ms / self.alone.p99_ms), format!("{:.1}%", cpu_use * 100.0));
            table.push([name.into(), requests.to_string(), p50, p99, ratio, percent, throttles.to_string()]);
        }
        writeln!(
            f,
            "{table}\nSeconds until a burst had halved the batch pods' quota: {:.1?}",
            self.cut_seconds
        )?;
        writeln!(f, "Seconds from its end until they had it back: {:.1?}\n", self.restored_seconds)?;
        for Curbed { pod, response, seconds } in &self.thrashing {
            writeln!(f, "A batch pod that {pod} was {response} after {seconds:.1} s")?;
        }
        for (goal, is_met) in self.goals() {
            writeln!(f, "{goal}: {}", if is_met { "met" } else { "missed" })?;
        }
        Ok(())
    }
}
