use serde_json::json;
use ullage_proto::cache::{self as pb, QueueStatus, Resource};

use super::*;

const GPU: &str = "x/gpu";

fn resources(amounts: &[(&str, i64)]) -> Vec<Resource> {
    amounts.iter().map(|&(name, amount)| Resource { name: name.into(), amount }).collect()
}

fn queue(key: &str, parent: &str, guaranteed: &[(&str, i64)]) -> QueueStatus {
    let given = pb::Queue { parent: parent.into(), guaranteed: resources(guaranteed), ..Default::default() };
    QueueStatus { key: key.into(), queue: Some(given), weight: 1.0, ..Default::default() }
}

fn shown(queues: &[QueueStatus], name: Option<&str>, selection: Selection) -> Result<Queues> {
    let answer = ListQueuesResponse {
        queues: queues.to_vec(),
        capacity: resources(&[(CPU, 64_000), (GPU, 16)]),
        formats: vec!["ullage".into(), "kai".into()],
        ..Default::default()
    };
    Queues::new(answer, name, &selection)
}

fn text(queues: &[QueueStatus], name: Option<&str>, selection: Selection) -> String {
    shown(queues, name, selection).map_or_else(|error| error.to_string(), |shown| shown.to_string())
}

fn teams() -> Vec<QueueStatus> {
    let used = resources(&[(CPU, 1500), (GPU, 12)]);
    let mut speech = queue("speech", "research", &[("memory{gpu=h100}", 1 << 30), (GPU, 4)]);
    let given = speech.queue.as_mut().unwrap();
    (given.reserved, given.limit) = (resources(&[(GPU, 2)]), resources(&[(GPU, 0)]));
    let node_selector = [("gpu".into(), "h100".into())].into();
    given.pools.push(pb::NodePool { name: "fast".into(), node_selector });
    vec![
        QueueStatus { implicit: true, ..queue("default", "", &[]) },
        QueueStatus { used: used.clone(), ..queue("research", "", &[(GPU, 12)]) },
        QueueStatus { closed: true, min_runtime_seconds: 600, ..speech },
        QueueStatus {
            used,
            share: resources(&[(GPU, 14)]),
            waiting: resources(&[(GPU, 5)]),
            waiting_pods: 5,
            waiting_units: 1,
            ..queue("vision", "research", &[(GPU, 8)])
        },
    ]
}

#[test]
fn the_tree_has_the_resources_that_queues_name_unless_others_are_asked_for() {
    let want = "\
QUEUE      STATE   RESOURCE          USED  GUARANTEED      SHARE  LIMIT  BACKLOG  WAITING
default    open    -                 -     -               -      -      -        -
research   open    x/gpu             12    12              0      -      -        -
├─ speech  closed  memory{gpu=h100}  0     1Gi             -      -      -        -
│                  x/gpu             0     4 (2 reserved)  0      0      -
└─ vision  open    x/gpu             12    8               14     -      5        5 pods in 1 unit

All queues share 16 x/gpu.
";
    assert_eq!(text(&teams(), None, Selection::default()), want);
    let all = text(&teams(), None, Selection { all_resources: true, ..Default::default() });
    assert!(all.contains(" 1.5 ") && all.contains("share 64 cpu, 16 x/gpu."), "{all}");
    let only =
        |name: &str| text(&teams(), None, Selection { resource: vec![name.into()], ..Default::default() });
    assert!(only(MEMORY).contains("memory{gpu=h100}") && !only(MEMORY).contains(GPU));
    assert_eq!(only("gpu"), "no queue or node has \"gpu\"; there are cpu, memory{gpu=h100}, x/gpu");

    let weighted = QueueStatus { used: resources(&[(GPU, 1), ("pods", 1)]), ..queue("a", "", &[]) };
    let shown = text(&[weighted], None, Selection::default());
    assert!(shown.contains(GPU) && !shown.contains("pods"), "{shown}");
}

#[test]
fn a_name_gives_the_settings_and_the_queues_below() {
    let speech = text(&teams(), Some("speech"), Selection::default());
    for want in ["is below research", "spare its pods for 10m.", "pool fast is the nodes with gpu=h100."] {
        assert!(speech.contains(want) && !speech.contains("vision"), "no {want:?} in {speech}");
    }
    let research = json!(shown(&teams(), Some("research"), Selection::default()).unwrap());
    assert_eq!(research["queues"].as_array().unwrap().len(), 3);
    assert_eq!(research["queues"][2]["used"], json!({CPU: 1500, GPU: 12}));

    let others = ["kai/a", "kai/b", "volcano/b"].map(|key| queue(key, "", &[]));
    for (name, want) in [
        ("a", "The queue kai/a is"),
        ("volcano/b", "The queue volcano/b is"),
        ("b", "give one of kai/b, volcano/b"),
        ("c", "there is no queue \"c\"; the cache's --queue-formats is ullage,kai"),
    ] {
        let shown = text(&others, Some(name), Selection::default());
        assert!(shown.contains(want), "{shown}");
    }
    assert!(text(&[], None, Selection::default()).starts_with("There are no queues"));
}

#[test]
fn a_broken_tree_shows_each_queue_once_and_its_text_stays_text() {
    let broken = |key: &str, parent: &str| QueueStatus {
        problem: "bad\u{1b}[2J\nline".into(),
        warnings: vec!["\u{7}".into()],
        namespaces: vec!["\u{1b}".into()],
        ..queue(key, parent, &[("\u{1b}[0m", 1)])
    };
    let mut all =
        vec![broken("a", "b"), broken("b", "a"), broken("self", "self"), broken("orphan", "\u{1b}")];
    all.extend((1..=996).map(|index| broken(&format!("q{index}"), &format!("q{}", index - 1))));
    let whole = text(&all, None, Selection::default());
    assert_eq!(whole.matches(" invalid ").count(), 1000);
    assert_eq!(whole.matches("And 980 more").count(), 2);
    assert!(whole.lines().all(|line| line.chars().count() < 110), "{whole}");
    for shown in [whole, text(&all, Some("orphan"), Selection::default())] {
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n') && !shown.contains("\nline"));
    }

    let tops = text(&all, None, Selection { depth: Some(1), ..Default::default() });
    assert!(tops.matches(" invalid ").count() == 4 && tops.contains("Problem: q2: bad"), "{tops}");
}
