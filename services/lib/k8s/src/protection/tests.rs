use serde_json::{Value, json};

use super::*;
use crate::{
    Budget, Pod, PriorityClass, Readiness, decode,
    group::{GroupKind, InDialect},
};

fn describe(all: &[Protection]) -> String {
    let one = |it: &Protection| match (it.below, it.seconds) {
        (i32::MIN, _) => "allowed".into(),
        _ if it.is_for_minimum => "minimum".into(),
        (SYSTEM_CLUSTER_CRITICAL, None) => "always".into(),
        (SYSTEM_CLUSTER_CRITICAL, Some(seconds)) => format!("{seconds} s"),
        (below, seconds) => format!("below {below} for {seconds:?}"),
    };
    Vec::from_iter(all.iter().map(one)).join(", ")
}

fn with(part: &str, key: &str, value: &str) -> Value {
    json!({"metadata": {part: {key: value}}})
}

#[test]
fn a_pods_keys_mean_what_they_do_to_their_projects() {
    for (part, key, value, want) in [
        ("annotations", VOLCANO_PREEMPTABLE, "false", "always"),
        ("labels", VOLCANO_PREEMPTABLE, "0", "always"),
        ("annotations", VOLCANO_PREEMPTABLE, "yes", "always"),
        ("labels", VOLCANO_PREEMPTABLE, "T", "allowed"),
        ("labels", VOLCANO_COOLDOWN, "600s", "600 s"),
        ("annotations", VOLCANO_COOLDOWN, "1h30m", "5400 s"),
        ("annotations", VOLCANO_COOLDOWN, "1.5m", "90 s"),
        ("annotations", VOLCANO_COOLDOWN, "-5s", "allowed"),
        ("annotations", VOLCANO_COOLDOWN, "600", ""),
        ("labels", KOORDINATOR_DISABLE, "true", "always"),
        ("labels", KOORDINATOR_DISABLE, "True", ""),
        ("labels", KOORDINATOR_PREEMPTIBLE, "false", "always"),
        ("labels", KOORDINATOR_PREEMPTIBLE, "true", ""),
        ("annotations", GODEL_PREEMPTIBLE, "false", "always"),
        ("annotations", GODEL_PREEMPTIBLE, "true", "allowed"),
        ("annotations", GODEL_PREEMPTIBLE, "", ""),
        ("annotations", GODEL_DURATION, "12", "12 s"),
        ("annotations", GODEL_DURATION, "12s", ""),
        ("labels", KAI_LABEL, "non-preemptible", "always"),
        ("labels", KAI_LABEL, "semi-preemptible", "minimum"),
        ("labels", KAI_LABEL, "preemptible", "allowed"),
        ("labels", KAI_LABEL, "never", ""),
    ] {
        let pod: Pod = decode(&with(part, key, value)).unwrap();
        assert_eq!(describe(&pod.protections), want, "{key}: {value}");
    }
    let may_preempt =
        |policy| decode::<Pod>(&with("labels", KOORDINATOR_POLICY, policy)).unwrap().may_preempt;
    assert_eq!(["Never", "PreemptLowerPriority"].map(may_preempt), [false, true]);
}

#[test]
fn a_class_tolerates_preemption_only_with_a_priority_and_a_time() {
    for [priority_key, seconds_key] in TOLERATIONS {
        for (annotations, want) in [
            (json!({priority_key: "50", seconds_key: "600"}), "below 50 for Some(600)"),
            (json!({priority_key: "50", seconds_key: "-1"}), "below 50 for None"),
            (json!({priority_key: "50", seconds_key: "0"}), ""),
            (json!({priority_key: "high", seconds_key: "600"}), ""),
            (json!({priority_key: "50"}), ""),
            (json!({seconds_key: "600"}), ""),
            (json!({GODEL_PREEMPTIBLE: "false", GODEL_DURATION: "5"}), "always, 5 s"),
        ] {
            let class: PriorityClass = decode(&json!({"metadata": {"annotations": annotations}})).unwrap();
            assert_eq!(describe(&class.protections), want, "{annotations}");
        }
    }
}

#[test]
fn a_group_is_protected_even_if_its_spec_is_invalid() {
    let mut group = with("annotations", VOLCANO_PREEMPTABLE, "false");
    group["spec"] = json!({"minMember": -1});
    assert_eq!(describe(&decode::<InDialect<2>>(&group).unwrap().0.terms.protections), "always");
    group["spec"]["preemptibility"] = "semi-preemptible".into();
    let kai = decode::<InDialect<{ GroupKind::Kai as usize }>>(&group).unwrap().0;
    assert_eq!(kai.terms.preemptibility, Some(Preemptibility::SemiPreemptible));
    let by_priority = [99, 100].map(|priority| Preemptibility::parse("").protection(priority));
    assert_eq!(describe(&by_priority), "allowed, always");
}

#[test]
fn what_the_eviction_api_reads_is_decoded() {
    let pod = |status: Value| decode::<Pod>(&json!({"metadata": {}, "status": status})).unwrap();
    let ready = |status| json!({"phase": "Running", "conditions": [{"type": "Ready", "status": status}]});
    assert_eq!(
        [json!({"phase": "Pending"}), ready("False"), ready("True")].map(|status| pod(status).readiness),
        [Readiness::Pending, Readiness::NotReady, Readiness::Ready]
    );
    let scheduled = |time: Value| {
        let condition = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": time});
        pod(json!({"conditions": [condition]})).scheduled_at
    };
    assert_eq!([json!("1970-01-01T00:01:00Z"), Value::Null].map(scheduled), [Some(60), None]);

    for (policy, [current, desired], want) in [
        (json!("AlwaysAllow"), [0, 2], true),
        (json!("IfHealthyBudget"), [2, 2], true),
        (Value::Null, [2, 2], true),
        (Value::Null, [1, 2], false),
        (Value::Null, [0, 0], false),
        (json!("Newer"), [2, 2], false),
    ] {
        let status = json!({"currentHealthy": current, "desiredHealthy": desired});
        let budget =
            json!({"metadata": {}, "spec": {"unhealthyPodEvictionPolicy": policy}, "status": status});
        assert_eq!(decode::<Budget>(&budget).unwrap().exempts_unready, want, "{budget}");
    }
}
