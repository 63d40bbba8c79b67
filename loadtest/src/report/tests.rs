use super::*;
use crate::Finding;

fn report(name: &str, our_findings: Vec<Finding>) -> Report {
    let outcome = |scheduler: &str, rate, findings| {
        let audit = Audit { bound: 30, waiting: 2, gpus_allocated: 7, gpus: 8, findings };
        let speed =
            Speed { pods_per_second: Some(rate), curve: vec![(1.0, 1), (2.0, 30)], ..Speed::default() };
        Outcome::new(scheduler.into(), audit, Score { speed, ..Score::default() })
    };
    let outcomes = vec![outcome(name, 900.0, our_findings), outcome("kube-scheduler", 300.0, Vec::new())];
    Report::new(Summary::new(name, [].iter(), [].iter()), outcomes, Vec::new())
}

/// A rate of zero stands for a failed audit.
fn median(rates: &[f64]) -> Report {
    let run = |&rate: &f64| {
        let findings = Vec::from_iter((rate == 0.0).then_some(Finding::Undecided { pods: 1 }));
        let speed = Speed { pods_per_second: Some(rate), ..Speed::default() };
        Outcome::new("a".into(), Audit { findings, ..Audit::default() }, Score { speed, ..Score::default() })
    };
    let outcomes = Vec::from_iter(Outcome::median(rates.iter().map(run).collect()));
    Report::new(Summary::new("", [].iter(), [].iter()), outcomes, Vec::new())
}

#[test]
fn compares_schedulers_that_pass() {
    let report = report("ullage", Vec::new());
    let text = report.to_string();
    assert!(report.passed() && text.contains("\nullage over kube-scheduler: Pods/s 3.00\n"), "{text}");
    assert!(
        text.contains("\nullage             30        2     900       -") && text.contains("7 (87.50%)"),
        "{text}"
    );
}

#[test]
fn a_name_that_begins_like_a_baselines_is_compared_too() {
    assert!(report("ceiling-fan", Vec::new()).to_string().contains("\nceiling-fan over kube-scheduler"));
    assert!(!report("kube-scheduler/most-allocated", Vec::new()).to_string().contains(" over "));
}

#[test]
fn no_writes_are_a_plain_zero_and_only_a_short_run_is_doubted() {
    let mut report = report("ullage", Vec::new());
    report.outcomes[0].score.as_mut().unwrap().cost.writes_per_pod = Some(BTreeMap::new());
    let text = report.to_string();
    assert!(text.contains(" 0.00 ") && !text.contains("wrote") && !text.contains("too short"), "{text}");
    report.outcomes[0].score.as_mut().unwrap().speed.curve = vec![(1.0, 1), (1.9, 30)];
    assert!(report.to_string().contains("too short"));
}

#[test]
fn the_median_run_is_reported_unless_one_failed() {
    let rate = |rates| FIGURES[0].value(&median(rates).outcomes[0]);
    assert_eq!([&[9.0, 1.0, 5.0][..], &[9.0, 1.0], &[9.0, 0.0, 5.0]].map(rate), [Some(5.0), Some(1.0), None]);
    assert!(
        median(&[9.0, 1.0, 5.0]).to_string().contains("\na is shown by its median run, of: Pods/s 9, 1, 5\n")
    );
    assert!(!median(&[9.0, 0.0, 5.0]).passed());
}

#[test]
fn a_ratio_compares_runs_of_the_same_round() {
    let ratio = |ours, other| FIGURES[0].ratio(&median(ours).outcomes[0], &median(other).outcomes[0]);
    // The median runs alone would make these look equal.
    assert_eq!(ratio(&[2.0, 8.0, 9.0], &[4.0, 16.0, 8.0]), Some(0.5));
    assert_eq!(ratio(&[1.0, 8.0], &[4.0, 16.0]), Some(0.375));
    assert_eq!(ratio(&[1.0, 8.0], &[4.0, 0.0]), None);
}

#[test]
fn a_failed_audit_has_no_score() {
    let report = report("ullage", vec![Finding::Undecided { pods: 2 }]);
    assert!(!report.passed() && report.outcomes[0].score.is_none());
    let text = report.to_string();
    assert!(
        text.contains("2 pods were neither bound") && !text.contains("900") && !text.contains(" over "),
        "{text}"
    );
}

#[test]
fn a_run_is_summarized_in_one_line() {
    let outcomes = report("ullage", vec![Finding::Undecided { pods: 2 }]).outcomes;
    let lines = Vec::from_iter(outcomes.iter().map(Outcome::brief));
    assert_eq!(
        lines,
        [&format!("failed the audit: {}", Finding::Undecided { pods: 2 }), "passed the audit; Pods/s 300"]
    );
}

#[test]
fn the_page_has_plots_and_names_stay_text() {
    let html = page(&[report("<script>&", Vec::new())]);
    assert!(html.contains("&lt;script&gt;&amp;") && !html.contains("<script"));
    assert_eq!((html.matches("<polyline").count(), html.matches("class=bar").count()), (2, 2));
    assert!(html.contains("<i style=\"background:#0072b2\"></i>kube-scheduler"), "{html}");
}
