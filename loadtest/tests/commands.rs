//! The driver's command line.
#![cfg(test)]

use std::{
    fs, io,
    process::{Command, Output},
};

fn plain(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_loadtest"));
    command.args(["run", "workloads/plain.yaml", "--scale", "0.002"]).args(flags.split(' '));
    command
}

fn refusal(Output { status, stderr, .. }: Output) -> String {
    assert_eq!(status.code(), Some(1));
    String::from_utf8(stderr).unwrap()
}

#[test]
fn a_run_goes_on_when_nobody_reads_its_progress() -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    drop(reader);
    let Output { status, stdout, .. } = plain("--only ceiling").stderr(writer).output()?;
    let table = String::from_utf8_lossy(&stdout);
    assert!(status.success() && table.contains("passed"), "{status}: {table}");
    Ok(())
}

#[test]
fn bad_flags_are_refused_before_anything_starts() -> io::Result<()> {
    for (flags, want) in [
        ("--only ullage,ullage", "error: two schedulers are called ullage"),
        ("--scheduler ceiling=true", "error: two schedulers are called ceiling"),
        ("--scheduler mine=", "error: --scheduler \"mine=\" needs a command: give NAME=COMMAND"),
        ("--scheduler =true", "error: --scheduler \"=true\" has no name"),
        ("--html /dev/null/page", "error: cannot write \"/dev/null/page\""),
    ] {
        let shown = refusal(plain(flags).output()?);
        assert!(shown.starts_with(want), "{flags}: {shown}");
    }
    Ok(())
}

#[test]
fn busy_refuses_bad_flags_before_anything_starts() -> io::Result<()> {
    for (flags, want) in [
        ("--nodes 0", "error: --nodes must be a multiple of 100"),
        ("--nodes 150", "error: --nodes must be a multiple of 100"),
        ("--nodes 5100", "error: --nodes must be a multiple of 100"),
        ("--duration 0s", "error: --duration must be whole seconds"),
        ("--duration 1500ms", "error: --duration must be whole seconds"),
        ("--nodes 100 --duration 10m", "error: the Jobs of 100 nodes have all finished after"),
        ("--nodes 100 --only ullage,ullage", "error: --only names a scheduler twice"),
        (
            "--nodes 100 --only kube-scheduler --schedulers 2",
            "error: --schedulers and --strategy are for ullage",
        ),
    ] {
        let shown = refusal(
            Command::new(env!("CARGO_BIN_EXE_loadtest")).arg("busy").args(flags.split(' ')).output()?,
        );
        assert!(shown.starts_with(want), "{flags}: {shown}");
    }
    Ok(())
}

#[test]
fn sizes_that_queues_could_not_bind_are_refused() -> io::Result<()> {
    for (line, want) in [
        ("take-back --nodes 2 --waiting 17", "error: --waiting may be at most 16"),
        ("queue-tree --nodes 2 --pods 221", "error: 221 pods do not fit on 2 nodes"),
    ] {
        let shown = refusal(Command::new(env!("CARGO_BIN_EXE_loadtest")).args(line.split(' ')).output()?);
        assert!(shown.starts_with(want), "{line}: {shown}");
    }
    Ok(())
}

#[test]
fn devices_refuses_bad_flags_before_anything_starts() -> io::Result<()> {
    for (line, want) in [
        ("devices --nodes 2 --free 9", "error: --free may be at most 8"),
        ("devices --only ullage,ullage", "error: --only names a scheduler twice"),
    ] {
        let shown = refusal(Command::new(env!("CARGO_BIN_EXE_loadtest")).args(line.split(' ')).output()?);
        assert!(shown.starts_with(want), "{line}: {shown}");
    }
    Ok(())
}

#[test]
fn scaling_refuses_a_strategy_given_twice() -> io::Result<()> {
    let args = ["scaling", "workloads/scaling.yaml", "--strategy", "pack,pack", "--dry-run"];
    let shown = refusal(Command::new(env!("CARGO_BIN_EXE_loadtest")).args(args).output()?);
    assert!(shown.starts_with("error: two schedulers are called ullage/pack"), "{shown}");
    Ok(())
}

#[test]
fn a_run_with_no_result_leaves_an_older_page() -> io::Result<()> {
    let page = tempfile::NamedTempFile::new()?;
    fs::write(&page, "older")?;
    let shown = refusal(plain("--kubeconfig /none --context none --html").arg(page.path()).output()?);
    assert!(shown.starts_with("error: cannot use the context"), "{shown}");
    assert_eq!(fs::read_to_string(&page)?, "older");
    Ok(())
}

#[test]
fn a_dry_run_says_how_the_pods_come() -> io::Result<()> {
    for (name, want) in [
        ("gangs", "Of those, 10000 are in gangs"),
        ("full", "Of those, 145000 run already"),
        ("arrivals", "Of those, 3000 arrive over 30 s"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_loadtest"));
        let output = command.args(["run", "--dry-run", &format!("workloads/{name}.yaml")]).output()?;
        let shown = String::from_utf8_lossy(&output.stdout);
        assert!(shown.lines().any(|line| line == want), "{shown}");
    }
    Ok(())
}

fn simulate_jobs(name: &str, history: &str) -> io::Result<Output> {
    simulate("jobs", name, history)
}

fn simulate(command: &str, name: &str, history: &str) -> io::Result<Output> {
    let file = format!("{}/{name}.csv", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&file, history)?;
    Command::new(env!("CARGO_BIN_EXE_loadtest"))
        .args(["simulate", command, &file, "--nodes", "2", "--json"])
        .output()
}

#[test]
fn a_job_history_gives_gpu_use_and_waits_by_size() -> io::Result<()> {
    let output = simulate_jobs(
        "history",
        "submit_s,duration_s,gpus\n1700000000,600,8\n1700000100,200,16\n1700000999,1,1\n",
    )?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    assert!(output.status.success(), "{report}");
    let wait = |size: usize| report["sizes"][size]["meanWaitSeconds"].as_f64().unwrap();
    assert!(wait(0) < 1.0 && wait(1) < 1.0 && (500.0..503.0).contains(&wait(2)), "{report}");
    assert!((report["gpuUse"].as_f64().unwrap() - 0.5).abs() < 0.01, "{report}");
    Ok(())
}

#[test]
fn teams_are_compared_with_and_without_queues() -> io::Result<()> {
    // The teams ask for as much in all. The first borrows the second's node a minute before that is needed.
    let history = "team,submit_s,duration_s,gpus\nA B,0,3600,8\nA B,0,3600,8\nc,60,7200,8\n";
    let output = simulate("teams", "teams", history)?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    assert!(output.status.success(), "{report}");
    assert_eq!(report["guarantees"], serde_json::json!({"A B": 8, "c": 8}));
    // In minutes: the second team's wait, and the GPU time that is lost.
    for (index, wait, lost) in [(0, 59.0, 0.0), (1, 59.0, 0.0), (2, 0.0, 8.0), (3, 9.0, 80.0)] {
        let run = &report["runs"][index];
        assert_eq!([&run["within"]["jobs"], &run["others"]["jobs"]], [2, 1], "{run}");
        assert!(
            (wait..wait + 1.0).contains(&(run["within"]["p95Seconds"].as_f64().unwrap() / 60.0)),
            "{run}"
        );
        assert!((lost..=lost * 1.6).contains(&(run["lostGpuHours"].as_f64().unwrap() * 60.0)), "{run}");
    }
    let shown = refusal(simulate("teams", "no-team", "team,submit_s,duration_s,gpus\n,0,1,8\n")?);
    assert!(shown.contains(".csv:2: team is empty"), "{shown}");
    Ok(())
}

#[test]
fn a_job_that_is_too_large_or_too_late_is_refused_with_its_line() -> io::Result<()> {
    let shown = refusal(simulate_jobs("too-large", "submit_s,duration_s,gpus\n0,1,8\n0,1,17\n")?);
    assert!(shown.contains(".csv:3: gpus is 17"), "{shown}");
    let shown = refusal(simulate_jobs("too-late", "submit_s,duration_s,gpus\n1700000000,1,8\n0,1,1\n")?);
    assert!(shown.contains(".csv:2: submit_s is 1700000000") && shown.contains("on line 3"), "{shown}");
    Ok(())
}
