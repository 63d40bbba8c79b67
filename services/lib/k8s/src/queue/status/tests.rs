use super::*;
use crate::queue::{QueueFormat::*, tests::object};

const GPU: &str = "nvidia.com/gpu";

fn list_of(amounts: &[(&str, i64)]) -> Vec<Resource> {
    amounts.iter().map(|&(name, amount)| Resource { name: name.into(), amount }).collect()
}

fn busy() -> QueueStatus {
    QueueStatus {
        children: vec!["kai/a".into()],
        used: list_of(&[("cpu", 2500), (GPU, 3), ("nvidia.com/gpu{model=h100}", 3)]),
        allocated: list_of(&[("cpu", 1500), (GPU, 2), ("memory", 0)]),
        non_preemptible: list_of(&[(GPU, 1)]),
        waiting: list_of(&[(GPU, 4)]),
        share: list_of(&[(GPU, 5)]),
        running_pods: 2,
        waiting_pods: 4,
        ..QueueStatus::default()
    }
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => _ = target.as_object_mut().unwrap().remove(key),
            _ => merge(&mut target[key], value),
        }
    }
}

/// Applies the patch, after which there must be no other, even at a later time.
fn write(format: QueueFormat, stored: &mut Value, status: &QueueStatus, second: i64) {
    let patch_at = |stored: &Value, second| {
        object(format, stored).status_patch(status, Timestamp::from_second(second).unwrap())
    };
    if let Some(patch) = patch_at(stored, second) {
        merge(stored, &patch);
    }
    assert_eq!(patch_at(stored, second + 1), None, "{format}");
}

#[test]
fn each_format_gets_its_own_fields_and_loses_the_amounts_that_have_gone() {
    let allocated = json!({"cpu": "1500m", GPU: "2"});
    let requested = json!({"cpu": "1500m", GPU: "6"});
    let ready = json!([{"type": "Ready", "status": "True", "reason": "Valid", "message": "the queue is in force", "lastTransitionTime": "1970-01-01T00:00:00Z"}]);
    for (format, wanted) in [
        (
            Ullage,
            json!({
                "used": {"cpu": "2500m", GPU: "3"}, "waiting": {GPU: "4"}, "share": {GPU: "5"},
                "runningPods": 2, "waitingPods": 4, "conditions": ready,
            }),
        ),
        (Volcano, json!({"allocated": allocated, "state": "Open"})),
        (
            Kai,
            json!({
                "allocated": allocated, "allocatedNonPreemptible": {GPU: "1"}, "requested": requested,
                "childQueues": ["a"], "conditions": ready,
            }),
        ),
        (Koordinator, json!({"used": allocated})),
        (SchedulerPlugins, json!({"used": allocated})),
    ] {
        let mut stored = json!({"metadata": {"namespace": "ns"}});
        write(format, &mut stored, &busy(), 0);
        assert_eq!(stored["status"], wanted);
        if format == Koordinator {
            let annotation = |key: &str| {
                let text = stored["metadata"]["annotations"][format!("{KOORDINATOR_PREFIX}{key}")].as_str();
                serde_json::from_str::<Value>(text.unwrap()).unwrap()
            };
            assert_eq!(
                ["runtime", "request", "allocated", "non-preemptible-used"].map(annotation),
                [json!({GPU: "5"}), requested.clone(), allocated.clone(), json!({GPU: "1"})]
            );
        }
        write(format, &mut stored, &QueueStatus::default(), 9);
        assert!(!stored.to_string().contains(GPU) && stored["status"]["childQueues"].is_null(), "{stored}");
    }
}

#[test]
fn another_writers_spelling_and_state_are_left_alone_and_its_nonsense_is_replaced() {
    let patch_of = |status: Value| {
        object(Volcano, &json!({"metadata": {}, "status": status}))
            .status_patch(&busy(), Timestamp::UNIX_EPOCH)
    };
    assert_eq!(
        patch_of(json!({"state": "Closed", "allocated": {"cpu": "1.5", GPU: 2, "memory": "0"}})),
        None
    );
    for nonsense in [json!("text"), json!({"cpu": "x"}), json!({"cpu": [], GPU: "2"})] {
        let patch = patch_of(json!({"state": "Open", "allocated": nonsense}));
        assert_eq!(patch, Some(json!({"status": {"allocated": {"cpu": "1500m", GPU: "2"}}})));
    }
}

#[test]
fn a_problem_and_a_warning_are_conditions_that_keep_their_times_and_their_neighbours() {
    let mut stored =
        json!({"metadata": {}, "status": {"conditions": [{"type": "Theirs", "status": "True"}]}});
    let shown = |stored: &Value| {
        let words = |it: &Value| {
            ["type", "status", "message", "lastTransitionTime"]
                .map(|key| crate::json::text(&it[key]))
                .join(" ")
        };
        Vec::from_iter(list(&stored["status"]["conditions"]).map(words))
    };
    let bad = |problem: &str| QueueStatus {
        problem: problem.into(),
        warnings: vec!["a".into(), "b".into()],
        ..busy()
    };
    write(Kai, &mut stored, &bad("one"), 1);
    write(Kai, &mut stored, &bad("two"), 2);
    assert_eq!(
        shown(&stored),
        ["Theirs True  ", "Ready False two 1970-01-01T00:00:01Z", "Warning True a; b 1970-01-01T00:00:01Z"]
    );
    let is_explained = |status| {
        Vec::from_iter(QueueObject::complaints(&status).iter().map(|why| object(Kai, &stored).explains(why)))
    };
    assert_eq!(is_explained(bad("one")), [false, true]);
    write(Kai, &mut stored, &busy(), 3);
    assert_eq!(shown(&stored), ["Theirs True  ", "Ready True the queue is in force 1970-01-01T00:00:03Z"]);
}
