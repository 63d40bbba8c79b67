//! Ullage's ratios to the ceiling and to kube-scheduler, against its goals.

use std::fmt;

use serde::Serialize;

use crate::{Outcome, Report, SchedulerUnderTest, table::Table};

/// How each scheduler did on the backlog of claims.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Each scheduler's figures and audit.
    #[serde(flatten)]
    pub report: Report,
    /// Those for which both schedulers have a score.
    pub goals: Vec<Goal>,
    /// How often kube-scheduler allocated a device that was in use, in all its runs. That alone does not fail its audit.
    pub given_twice_by_kube_scheduler: usize,
}

/// One of Ullage's figures over another scheduler's, and what that should be.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Goal {
    /// The figure, and the other scheduler.
    pub name: String,
    /// The median of the ratios within each round.
    pub ratio: f64,
    /// The least ratio of pods/s, or the greatest of CPU.
    pub goal: f64,
    /// Whether the ratio is as good as that.
    pub is_met: bool,
}

impl DeviceReport {
    pub(super) fn new(report: Report, given_twice_by_kube_scheduler: usize) -> Self {
        Self { goals: goals(&report.outcomes), report, given_twice_by_kube_scheduler }
    }

    /// Whether every scheduler passed its audit. A missed goal is not a failure, since it depends on the machine.
    pub fn passed(&self) -> bool {
        self.report.passed()
    }
}

fn goals(outcomes: &[Outcome]) -> Vec<Goal> {
    let find = |name: &str| outcomes.iter().find(|outcome| outcome.scheduler == name);
    let speed = |other: &str, goal: f64| {
        let ratio = find("ullage")?.speed_over(find(other)?)?;
        Some(Goal { name: format!("Pods/s over {other}"), ratio, goal, is_met: ratio >= goal })
    };
    let cpu = |other: &str, goal: f64| {
        let ratio = find("ullage")?.cpu_over(find(other)?)?;
        Some(Goal { name: format!("CPU per pod over {other}"), ratio, goal, is_met: ratio <= goal })
    };
    let (ceiling, kube_scheduler) = (SchedulerUnderTest::CEILING, SchedulerUnderTest::KUBE_SCHEDULER);
    [speed(ceiling, 0.85), speed(kube_scheduler, 3.0), cpu(kube_scheduler, 0.1)]
        .into_iter()
        .flatten()
        .collect()
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.report)?;
        if let count @ 1.. = self.given_twice_by_kube_scheduler {
            writeln!(
                f,
                "kube-scheduler made {count} allocations of a device that was in use, which its audit excuses."
            )?;
        }
        if self.goals.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(["Ullage", "Ratio", "Goal", "Result"]);
        for Goal { name, ratio, goal, is_met } in &self.goals {
            let result = if *is_met { "met" } else { "MISSED" };
            table.push([name.clone(), format!("{ratio:.3}"), format!("{goal:.2}"), result.into()]);
        }
        write!(f, "\n{table}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Audit, Score};

    fn outcome(name: &str, pods_per_second: f64, cpu_ms_per_pod: Option<f64>) -> Outcome {
        let mut score = Score::default();
        score.speed.pods_per_second = Some(pods_per_second);
        score.cost.cpu_ms_per_pod = cpu_ms_per_pod;
        Outcome::new(name.into(), Audit::default(), score)
    }

    #[test]
    fn speed_must_reach_its_goal_and_cpu_stay_within_it() {
        let met = |ullage| {
            let others = [outcome("ceiling", 400.0, None), outcome("kube-scheduler", 100.0, Some(20.0))];
            Vec::from_iter(goals(&[&others[..], &[ullage]].concat()).iter().map(|goal| goal.is_met))
        };
        assert_eq!(met(outcome("ullage", 350.0, Some(1.0))), [true, true, true]);
        assert_eq!(met(outcome("ullage", 320.0, Some(3.0))), [false, true, false]);
        assert_eq!(met(outcome("ullage", 290.0, Some(1.0))), [false, false, true]);
        assert!(met(Outcome::unfinished("ullage".into(), &anyhow::anyhow!("stopped"))).is_empty());
    }
}
