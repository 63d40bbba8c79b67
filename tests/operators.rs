//! The `operators` tier: the real training-operator, KubeRay and Volcano's controller, set up by the recipes of
//! docs/using/jobs.md, beside kube-controller-manager and kube-scheduler. The kubelets are simulated. [`kueue`]
//! does the same for docs/using/kueue.md.
//!
//! `.ci/run operators` builds them from the Go modules in `operators/tools`.

mod actions;
mod install;
mod job;
mod kueue;
mod observe;
mod recipe;
mod scenarios;

use anyhow::{Result, ensure};
use ullage_sandbox::private_network;

use self::{
    install::{Installation, WEBHOOK_DIR},
    recipe::{Operator, Recipe},
    scenarios::SCENARIOS,
};
use crate::harness::run_in_copy;

/// The operators listen on every address, so they run only in a private network.
async fn in_private_network(test: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let isolate = async |copy: &_| private_network::isolate(copy, WEBHOOK_DIR).await;
    run_in_copy(private_network::is_isolated(), isolate, test).await
}

async fn run_scenarios(operator: Operator, section: &str) -> Result<()> {
    let test = async || {
        let mut installation = Installation::start(Recipe::read(operator, section)?).await?;
        let mut failures = Vec::new();
        for (name, scenario) in SCENARIOS {
            println!("{section}: {name}");
            if let Err(error) = scenario(&mut installation).await {
                println!("{error:#}\n{}", installation.describe().await?);
                failures.push(format!("{name}: {error:#}"));
            }
            if let Err(error) = installation.clear().await {
                failures.push(format!("after {name}: {error:#}\n{}", installation.describe().await?));
                break;
            }
        }
        ensure!(failures.is_empty(), "{section}:\n{}", failures.join("\n"));
        Ok(())
    };
    in_private_network(test).await
}

#[tokio::test]
#[ignore = "tier operators: needs the operators, helm and user namespaces"]
async fn training_operator() -> Result<()> {
    run_scenarios(Operator::Training, "Kubeflow").await
}

#[tokio::test]
#[ignore = "tier operators: needs the operators, helm and user namespaces"]
async fn training_operator_with_coscheduling_groups() -> Result<()> {
    run_scenarios(Operator::Training, "Kubeflow beside Volcano").await
}

#[tokio::test]
#[ignore = "tier operators: needs the operators, helm and user namespaces"]
async fn kuberay() -> Result<()> {
    run_scenarios(Operator::KubeRay, "KubeRay").await
}

#[tokio::test]
#[ignore = "tier operators: needs the operators, helm and user namespaces"]
async fn volcano_controller() -> Result<()> {
    run_scenarios(Operator::Volcano, "Volcano Jobs").await
}

#[tokio::test]
#[ignore = "tier operators: needs the operators, helm and user namespaces"]
async fn under_kueue() -> Result<()> {
    in_private_network(kueue::run_scenarios).await
}
