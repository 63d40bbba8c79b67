use clap::Parser;
use serde_json::{Value, json};

use super::*;

/// Replays the first of `files` with `flags`, in which `DIR` is where the files are.
fn replayed(files: &[(&str, &str)], flags: &str) -> Result<Report> {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: ReplayArgs,
    }
    let dir = tempfile::tempdir()?;
    for (name, text) in files {
        fs::write(dir.path().join(name), text)?;
    }
    let line = format!("replay DIR/{} {flags}", files[0].0).replace("DIR", dir.path().to_str().unwrap());
    replay(&Command::try_parse_from(line.split_whitespace())?.args)
}

fn runs(files: &[(&str, &str)], flags: &str) -> Value {
    json!(replayed(files, flags).unwrap().runs)
}

fn error(name: &str, text: &str) -> String {
    format!("{:#}", replayed(&[(name, text)], "--nodes 1").err().unwrap())
}

/// On one node: a large job waits for a small one, and a short one could run meanwhile.
const JOBS: &str =
    "team,submit_s,duration_s,gpus,estimate_s\na,0,3600,2,3600\nb,60,600,8,600\na,600,1200,4,1200\n";

#[test]
fn a_short_job_runs_in_a_large_ones_reservation_only_if_it_says_how_long_it_takes() {
    let runs = runs(&[("jobs.csv", JOBS)], "--nodes 1 --compare estimates=none --compare nodes=2");
    let minutes =
        |run: usize| [0, 1].map(|team| runs[run]["waitsByTeam"][team]["maxSeconds"].as_u64().unwrap() / 60);
    assert_eq!((minutes(0), minutes(2)), ([0, 59], [0, 0]));
    assert!(minutes(1)[0] > 0);
    let first = &runs[0];
    assert_eq!(
        ["backfilledPods", "jobsToldAStart", "jobsLaterThanTold", "jobsNotRun"].map(|key| &first[key]),
        [1, 1, 0, 0]
    );
    assert_eq!(first["idleGpuHoursWhileWaiting"].as_f64().map(|it| (it * 10.0).round()), Some(46.0));
}

#[test]
fn a_spreadsheet_slurm_and_a_dump_of_pods_give_the_same_result() {
    let spreadsheet = "\u{feff}March jobs\r\n\r\nTeam;Submitted;Duration;GPUs;Estimate\r\na;13/03/2026 10:00;1:00:00;2;1h\r\n\
                       b;13/03/2026 10:01;0:10:00;8,0;10m\r\n;;;;\r\na;13/03/2026 10:10;20m;4;0:20:00\r\n";
    let slurm = "JobID|Account|Submit|Elapsed|Timelimit|Priority|AllocTRES|\n\
                 1|a|2026-03-13T10:00:00|01:00:00|01:00:00|1|billing=8,cpu=8,gres/gpu=2,mem=62.50G,node=1|\n\
                 1.batch|a|2026-03-13T10:00:00|01:00:00|||cpu=8,gres/gpu=2|\n\
                 2|b|2026-03-13T10:01:00|10:00|10:00|9|cpu=8,gres/gpu:a100=8,gres/gpu=8,node=1|\n\
                 3|b|2026-03-13T10:02:00|00:00:00|UNLIMITED|1||\n\
                 4|a|2026-03-13T10:10:00|00:20:00|0-00:20:00|1|gres/gpu:a100=4|\n";
    let pod = |(team, submitted, minutes, gpus): (&str, u32, u32, u32)| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "namespace": team, "name": format!("p{submitted}"), "creationTimestamp": format!("2026-03-13T10:{submitted:02}:00Z"),
                "annotations": {"ullage.dev/expected-runtime": format!("{minutes}m")},
            },
            "spec": {"containers": [{"name": "main", "resources": {"requests": {"nvidia.com/gpu": gpus}}}]},
            "status": {
                "phase": "Succeeded", "startTime": "2026-03-14T00:00:00Z",
                "containerStatuses": [{"state": {"terminated": {"finishedAt": format!("2026-03-14T{:02}:{:02}:00Z", minutes / 60, minutes % 60)}}}],
            },
        })
    };
    let pods = json!([("a", 0, 60, 2), ("b", 1, 10, 8), ("a", 10, 20, 4)].map(pod)).to_string();
    let want = runs(&[("jobs.csv", JOBS)], "--nodes 1");
    for file in [("jobs.csv", spreadsheet), ("sacct.txt", slurm), ("pods.json", &pods)] {
        assert_eq!(runs(&[file], "--nodes 1"), want, "{}", file.1);
    }
}

#[test]
fn a_bad_row_is_named_by_line_and_column() {
    for (text, want) in [
        ("submit_s,duration_s,gpus\n0,5,1\n1,5,two\n", ":3: gpus is \"two\", in column 3;"),
        ("submit,duration,gpus\n46082,1h,1\n", ":2: submit is \"46082\", in column 1;"),
        ("submit_s,duration,gpus\n0,1:30,1\n", ":2: duration is \"1:30\", in column 2;"),
        (
            "submit,duration,gpus\n1/1/2026,1h,1\n3/4/2026,1h,1\n",
            "line 3: the day and the month could be in either order",
        ),
        (
            "submit,duration,gpus\n13/1/2026,1h,1\n1/13/2026,1h,1\n",
            "the day comes first at line 2, and the month at line 3",
        ),
        (
            "submit,start,end,gpus\n2026-01-01,2026-01-02,2026-01-01,1\n",
            "end is \"2026-01-01\", in column 3; it must be after",
        ),
        (
            "submit_s,duration_s,gpus\n0,5,1\n99999999,5,1\n",
            "line 3 is submitted over 400 days after the one at line 2",
        ),
        ("JobID    Submit   Elapsed\n------ ------ ------\n", "save `sacct -a -X -P"),
    ] {
        let error = error("jobs.csv", text);
        assert!(error.contains(want), "{error}");
    }
    assert!(
        error("pods.yaml", "{apiVersion: v1, kind: Pod, metadata: {name: a}}")
            .contains("has no job that ran")
    );
}

#[test]
fn a_queues_limit_and_a_job_that_fits_no_node_show_in_the_report() {
    let queue = "{apiVersion: ullage.dev/v1alpha1, kind: Queue, metadata: {name: x}, spec: {namespaces: [a], limit: {nvidia.com/gpu: 4}}}";
    let jobs = format!("{JOBS}b,0,1,99,\n");
    let report =
        replayed(&[("jobs.csv", &jobs), ("q.yaml", queue)], "--nodes 2 --compare queues=DIR/q.yaml").unwrap();
    assert_eq!([0, 1].map(|run| report.runs[run].waits_by_team[0].max_seconds / 60), [0, 50]);
    assert_eq!(report.runs[1].jobs_not_run, 1);
    assert!(
        report.notes[0].ends_with("the first is at line 5") && report.notes[1].ends_with("default one: b"),
        "{:?}",
        report.notes
    );
}

#[test]
fn a_teams_name_stays_text_in_the_page() {
    let report = replayed(&[("jobs.csv", &JOBS.replace("b,", "<script>&,"))], "--nodes 1").unwrap();
    let page = page::Page(&report).to_string();
    assert!(page.contains("&lt;script&gt;&amp;") && !page.contains("<script"));
}

#[test]
fn the_example_can_be_read() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/history.csv");
    let records = records::read(example.as_ref(), &mut Vec::new()).unwrap();
    assert_eq!(records.len(), 240);
    assert!(records.iter().all(|it| it.estimate.is_some() != (it.is_movable == Some(true))));
}
