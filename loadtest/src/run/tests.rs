use std::{fs, path::Path};

use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{Api, ResourceExt};
use ullage_sandbox::{Sandbox, SimulatedNode};

use super::*;
use crate::{Adjustments, Scoring, Trace};

/// In any order `huge`, `rare` and one `picky` pod wait, and the other three are bound.
fn trace() -> Result<Workload> {
    let dir = tempfile::tempdir()?;
    let nodes = dir.path().join("nodes.csv");
    let pods = dir.path().join("pods.csv");
    fs::write(&nodes, "sn,cpu_milli,memory_mib,gpu,model\na,8000,8192,1,H1\nb,8000,8192,3,H2\n")?;
    let rows = "plain,500,0,0,0,\npicky-1,100,64,1,300,H1\npicky-2,100,64,1,300,H1\npair,100,64,2,1000,\n\
                huge,9000,64,0,0,\nrare,100,64,1,1000,H3|H4\n";
    fs::write(&pods, format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n{rows}"))?;
    Ok(Trace::read(&nodes, &pods)?.into())
}

fn options(scheduler: SchedulerUnderTest, millis: u64) -> Options {
    Options { contenders: vec![scheduler], rounds: 1, deadline: Duration::from_millis(millis), target: None }
}

fn command(script: &str) -> SchedulerUnderTest {
    SchedulerUnderTest::Other { name: "other".into(), command: Some(script.into()) }
}

#[test]
fn every_second_round_goes_backwards() {
    assert_eq!(Vec::from_iter(order(3, 3)), [0, 1, 2, 2, 1, 0, 0, 1, 2]);
}

#[tokio::test]
async fn kube_scheduler_passes_the_audit_and_its_costs_are_counted() -> Result<()> {
    let report =
        run(&trace()?, &options(SchedulerUnderTest::KubeScheduler(Scoring::MostAllocatedGpu), 120_000))
            .await?;
    let Outcome { audit, score, .. } = &report.outcomes[0];
    assert_eq!(*audit, Audit { bound: 3, waiting: 3, gpus_allocated: 3, gpus: 4, findings: Vec::new() });
    let Score { speed, cost } = score.as_ref().unwrap();
    assert!(speed.pods_per_second.is_some() && cost.cpu_ms_per_pod > Some(0.0) && cost.peak_mib > Some(10.0));
    assert_eq!(cost.writes_per_pod.as_ref().unwrap()["pods/binding"], 0.5, "{report}");
    Ok(())
}

#[tokio::test]
async fn a_scheduler_that_does_nothing_has_no_score() -> Result<()> {
    let outcome = run(&trace()?, &options(command("exec sleep 600"), 200)).await?.outcomes.remove(0);
    assert_eq!(outcome.score, None);
    let findings = outcome.audit.findings;
    assert_eq!(findings[0], Finding::Undecided { pods: 6 });
    assert!(findings.contains(&Finding::WouldFit { pod: "pair".into(), node: "b".into() }), "{findings:?}");
    Ok(())
}

#[tokio::test]
async fn a_scheduler_that_stops_is_reported_with_its_log_and_the_next_one_runs() -> Result<()> {
    let scheduler = command(r#"test -f "$KUBECONFIG" && echo found; exit 3"#);
    let schedulers = vec![scheduler, SchedulerUnderTest::Ceiling];
    let report = run(
        &trace()?,
        &Options { contenders: schedulers, rounds: 2, ..options(SchedulerUnderTest::Ceiling, 120_000) },
    )
    .await?;
    let error = "command stopped during the run (exit status: 3). Its log ends:\nfound".into();
    assert_eq!(report.outcomes[0].audit.findings, [Finding::Unfinished { error }]);
    assert!(!report.passed() && report.outcomes[1].score.is_some(), "{report}");
    assert_eq!(Vec::from_iter(report.outcomes.iter().map(|it| it.rounds.len())), [0, 2]);
    Ok(())
}

#[tokio::test]
async fn in_a_users_cluster_it_keeps_to_its_own_objects_and_removes_them() -> Result<()> {
    let sandbox = Sandbox::start(Default::default()).await?;
    sandbox.install_crds(&ullage_k8s::crds()?).await?;
    sandbox
        .create_nodes(&[SimulatedNode::new("theirs").resource("cpu", "999").resource("memory", "9Ti")])
        .await?;
    let _scheduler = sandbox.start_kube_scheduler(&[]).await?;
    let context = kube::config::Kubeconfig::read_from(sandbox.kubeconfig())?.contexts.remove(0).name;
    let target = Some(Target { kubeconfig: sandbox.kubeconfig().into(), context });
    let theirs = SchedulerUnderTest::Other { name: "default-scheduler".into(), command: None };
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads");
    for (name, scheduler) in [
        ("spread", theirs),
        ("gangs", SchedulerUnderTest::Ceiling),
        ("reclaimed", SchedulerUnderTest::Ceiling),
    ] {
        let workload =
            Workload::read(&files.join(format!("{name}.yaml")), Adjustments { scale: 0.004, rate: None })?;
        let report =
            run(&workload, &Options { target: target.clone(), ..options(scheduler, 120_000) }).await?;
        assert!(report.passed() && report.outcomes[0].audit.bound >= 19, "{report}");
    }
    let refused = run(&trace()?, &Options { target, ..options(command("true"), 1) }).await?;
    assert!(refused.to_string().contains("only on a control plane of the driver's own"));

    let client = sandbox.client();
    let all = Default::default();
    assert_eq!(
        Vec::from_iter(Api::<Node>::all(client.clone()).list(&all).await?.iter().map(ResourceExt::name_any)),
        ["theirs"]
    );
    assert_eq!(Api::<Pod>::all(client.clone()).list(&all).await?.items.len(), 0);
    let ours = Api::<Namespace>::all(client).list(&all.labels("ullage.dev/loadtest")).await?;
    assert_eq!(ours.iter().filter(|namespace| namespace.metadata.deletion_timestamp.is_some()).count(), 4);
    Ok(())
}
