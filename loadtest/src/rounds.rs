//! Runs the sides of a comparison in turns, each on a fresh control plane.

use std::time::Duration;

use anyhow::Result;
use ullage_sandbox::try_eprintln;

use crate::{Outcome, run, test_cluster::TestCluster};

/// How often each side of a comparison runs, and for how long.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Rounds {
    /// Run each side this many times, up to 25, taking turns, and report its median run by pods/s
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=25))]
    rounds: u8,
    /// How long each side has to bind every pod
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    pub(crate) deadline: Duration,
}

impl Rounds {
    /// Gives `measure` the index of one of `names` and a fresh control plane for each run. Returns each side's median.
    pub(crate) async fn take_turns(
        self,
        names: &[String],
        measure: impl AsyncFn(usize, &TestCluster) -> Result<Outcome>,
    ) -> Result<Vec<Outcome>> {
        let mut runs = vec![Vec::<Outcome>::new(); names.len()];
        for side in run::order(self.rounds.into(), names.len()) {
            if runs[side].iter().any(|earlier| earlier.score.is_none()) {
                continue;
            }
            let test_cluster = TestCluster::open(None).await?;
            if let Some(sandbox) = &test_cluster.sandbox {
                sandbox.install_crds(&ullage_k8s::crds()?).await?;
            }
            let scheduler = names[side].clone();
            let outcome = match measure(side, &test_cluster).await {
                Ok(outcome) => Outcome { scheduler, ..outcome },
                Err(error) => Outcome::unfinished(scheduler, &error),
            };
            try_eprintln!("{}: {}", outcome.scheduler, outcome.brief());
            runs[side].push(outcome);
        }
        Ok(runs.into_iter().filter_map(Outcome::median).collect())
    }
}
