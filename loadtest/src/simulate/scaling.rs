//! A burst of more pods than fit in a busy cluster, through 1, 2, 4 and 8 schedulers in virtual time.

use std::{fmt, time::Duration};

use serde::Serialize;
use ullage_simulator::{Cost, Options, Simulation, Strategy, Violation, busy::Busy};

use super::write_audit;
use crate::table::Table;

const SCHEDULERS: [usize; 4] = [1, 2, 4, 8];
const CHEAP: Duration = Duration::from_micros(20);
/// The backlog has been decided by then, even by one slow scheduler.
const LEAD_IN: Duration = Duration::from_secs(600);

/// How large a cluster to simulate, and what a costly decision is.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct SimulatedScalingOptions {
    /// Up to 5000, and rounded up to a multiple of 100
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: u16,
    /// How long a costly decision takes, from 1 to 50
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 20, value_parser = clap::value_parser!(u8).range(1..=50))]
    costly: u8,
}

/// One row for each strategy, cost and number of schedulers.
#[derive(Serialize)]
pub struct SimulatedScaling {
    rows: Vec<Row>,
    violations: Vec<Violation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    strategy: &'static str,
    decision_ms: f64,
    schedulers: usize,
    bound: usize,
    /// From the burst to the last bind.
    pods_per_second: f64,
    against_one: f64,
    refused_share: f64,
}

/// Runs every combination.
pub fn simulate_scaling(options: SimulatedScalingOptions) -> SimulatedScaling {
    let scenario = Busy::new(options.nodes.into(), 0).with_burst();
    let mut rows = Vec::<Row>::new();
    let mut violations = Vec::new();
    for strategy in [Strategy::Spread, Strategy::Pack] {
        for cost in [CHEAP, Duration::from_millis(options.costly.into())] {
            let mut of_one = None;
            for schedulers in SCHEDULERS {
                let mut simulation =
                    Simulation::new(scenario.clone(), options_for(schedulers, strategy, cost));
                let before = simulation.run_until(LEAD_IN).counts;
                let report = simulation.run_until(2 * LEAD_IN);
                violations.extend(report.violations.iter().cloned());
                let time = report.started.last().map_or(LEAD_IN, |pod| pod.bound - LEAD_IN);
                let pods_per_second = report.started.len() as f64 / time.as_secs_f64();
                let decisions = report.counts.decisions - before.decisions;
                rows.push(Row {
                    strategy: strategy.name(),
                    decision_ms: cost.as_secs_f64() * 1000.0,
                    schedulers,
                    bound: report.started.len(),
                    pods_per_second,
                    against_one: pods_per_second / *of_one.get_or_insert(pods_per_second),
                    refused_share: (report.counts.refused - before.refused) as f64 / decisions.max(1) as f64,
                });
            }
        }
    }
    SimulatedScaling { rows, violations }
}

fn options_for(schedulers: usize, strategy: Strategy, cost: Duration) -> Options {
    Options {
        schedulers,
        strategy,
        cost: Cost::Counted(cost),
        lead_in: LEAD_IN,
        // After the run. Otherwise the last pods are bound when a reservation of the backlog ends, and that sets the rate.
        reserve_after: 3 * LEAD_IN,
        ..Options::default()
    }
}

impl SimulatedScaling {
    /// No run broke a rule.
    pub fn passed(&self) -> bool {
        self.violations.is_empty()
    }
}

impl fmt::Display for SimulatedScaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([
            "strategy",
            "decision, ms",
            "schedulers",
            "bound",
            "pods/s",
            "against one",
            "refused",
        ]);
        for row in &self.rows {
            table.push([
                row.strategy.into(),
                row.decision_ms.to_string(),
                row.schedulers.to_string(),
                row.bound.to_string(),
                format!("{:.0}", row.pods_per_second),
                format!("{:.2}", row.against_one),
                format!("{:.1}%", 100.0 * row.refused_share),
            ]);
        }
        write!(f, "{table}")?;
        write_audit(f, &self.violations)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_pod_of_the_burst_waits_for_a_reservation_to_end() {
        let mut simulation =
            Simulation::new(Busy::new(100, 0).with_burst(), options_for(1, Strategy::Spread, CHEAP));
        let started = &simulation.run_until(LEAD_IN + Duration::from_secs(70)).started;
        assert!(started.last().unwrap().bound < LEAD_IN + Duration::from_secs(1));
    }
}
