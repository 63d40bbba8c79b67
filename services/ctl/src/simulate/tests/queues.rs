//! Queues in the files, on four nodes of 8 GPUs.

use super::*;

const FOUR: [&str; 4] = ["r1a", "r1b", "r1c", "r2a"];

fn document(object: Value) -> String {
    format!("---\n{object}\n")
}

fn queue(name: &str, spec: Value) -> String {
    document(
        json!({"apiVersion": "ullage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}),
    )
}

fn guaranteed(name: &str, gpus: u32) -> String {
    queue(name, json!({"guaranteed": {"x/gpu": gpus}}))
}

/// A pod as a dump has it, in the queue that its name starts with. Later names are younger.
fn dumped(name: &str, gpus: u32, node: Option<&str>) -> Value {
    let (queue, index) = name.split_once('-').unwrap();
    let created =
        jiff::Timestamp::now() - jiff::SignedDuration::from_secs(100 - index.parse::<i64>().unwrap());
    let labels = json!({"ullage.dev/queue": queue, "app": queue});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "uid": name, "namespace": "default", "labels": labels, "creationTimestamp": created},
        "spec": {"schedulerName": "ullage", "nodeName": node.unwrap_or_default(), "containers": [{"resources": {"requests": {"x/gpu": gpus}}}]},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// The queue `a` has a pod on each whole node.
fn full(edit: impl Fn(usize, &mut Value)) -> String {
    let pods = FOUR.iter().enumerate().map(|(index, node)| {
        let mut pod = dumped(&format!("a-{index}"), 8, Some(node));
        edit(index, &mut pod);
        document(pod)
    });
    racks() + &String::from_iter(pods)
}

fn backlog(queue: &str, count: usize) -> String {
    (10..10 + count).map(|index| document(dumped(&format!("{queue}-{index}"), 8, None))).collect()
}

fn job(queue: &str, count: usize) -> String {
    let job = workload(
        "Job",
        &format!("parallelism: {count}"),
        &format!("labels: {{ullage.dev/queue: {queue}}}"),
        "",
        "x/gpu: 8",
    );
    job.replace("name: w}", &format!("name: new{queue}}}"))
}

fn exposed(cluster: &str, files: &str) -> Vec<String> {
    let report = json!(report(cluster, files).unwrap());
    let line = |it: &Value| format!("{} {}", it["pod"].as_str().unwrap(), it["why"].as_str().unwrap());
    report["exposed"].as_array().unwrap().iter().map(|it| line(it).replace("default/", "")).collect()
}

#[track_caller]
fn assert_says(cluster: &str, files: &str, wanted: &[&str]) {
    let shown = text(cluster, files).split_whitespace().collect::<Vec<_>>().join(" ");
    for want in wanted {
        assert!(shown.contains(want), "no {want:?} in:\n{}", text(cluster, files));
    }
}

#[test]
fn a_raised_guarantee_starts_the_pods_that_wait_and_a_workload_alone_does_not() {
    let cluster = full(|_, _| {}) + &guaranteed("a", 8) + &guaranteed("b", 0) + &backlog("b", 4);
    assert_eq!(counts(&cluster, &guaranteed("b", 16)), [2, 2, 2]);
    assert_says(
        &cluster,
        &guaranteed("b", 16),
        &["POD NODE QUEUE default/b-10", "Waiting: default/b-12, default/b-13"],
    );
    // The pods that wait are older than the new one.
    assert_says(
        &cluster,
        &(job("b", 1) + &guaranteed("b", 8)),
        &["1 pod would be placed", "QUEUE default/b-10"],
    );
    assert_eq!(counts(&cluster, &job("b", 1)), [0, 1, 0]);
    assert_eq!(json!(report(&cluster, &job("b", 1)).unwrap())["exposed"], Value::Null);
}

#[test]
fn new_pods_go_by_their_queues_shares_and_limits_and_not_by_the_order_of_the_files() {
    let files = job("a", 4) + &job("b", 4) + &queue("a", json!({}));
    let placed = |b: Value| {
        let report = json!(report(&racks(), &(files.clone() + &queue("b", b))).unwrap());
        let units = report["units"].as_array().unwrap();
        ["a", "b"]
            .map(|queue| units.iter().filter(|it| it["queue"] == queue && it["waiting"] == json!([])).count())
    };
    assert_eq!(placed(json!({})), [2, 2]);
    assert_eq!(placed(json!({"weight": 3})), [1, 3]);
    assert_eq!(placed(json!({"weight": 3, "limit": {"x/gpu": 8}})), [3, 1]);
    let limited = files.clone() + &queue("b", json!({"limit": {"x/gpu": 8}}));
    assert_says(&racks(), &limited, &["default/newb-3 Because the queue b has a limit of 8 x/gpu"]);
    assert_says(&racks(), &files, &["the queue b does not exist"]);
}

#[test]
fn only_the_pods_that_a_change_exposes_are_listed_youngest_and_lowest_first() {
    let queues = guaranteed("a", 24) + &guaranteed("b", 8);
    let cluster = full(|_, _| {}) + &queues;
    assert_eq!(exposed(&cluster, &queues), [""; 0]);
    assert_eq!(exposed(&cluster, &guaranteed("a", 16)), ["a-2 beyond-guarantee"]);
    let limited = queue("a", json!({"guaranteed": {"x/gpu": 16}, "limit": {"x/gpu": 24}}));
    assert_eq!(exposed(&cluster, &limited), ["a-2 beyond-guarantee", "a-3 over-limit"]);
    assert_says(&cluster, &limited, &["2 running pods would become exposed", "a over a limit default/a-3"]);
    let pool = json!({"name": "p", "nodeSelector": {"host": "r1a"}, "guaranteed": {"x/gpu": 8}});
    assert_eq!(exposed(&cluster, &queue("b", json!({"pools": [pool]}))), ["a-0 beyond-guarantee"]);

    let with = |edit: fn(usize, &mut Value)| exposed(&(full(edit) + &queues), &guaranteed("a", 16));
    assert_eq!(with(|index, pod| pod["spec"]["priority"] = index.into()), ["a-1 beyond-guarantee"]);
    assert!(with(|_, pod| pod["metadata"]["labels"]["volcano.sh/preemptable"] = "false".into()).is_empty());
    let gang = with(|index, pod| {
        if index < 3 {
            pod["metadata"]["annotations"] = json!({"ullage.dev/group": "g", "ullage.dev/min-member": "3"});
        }
    });
    assert_eq!(gang.len(), 3);

    // The first queues expose pods that were bound before there were any, unless nobody could take them back.
    assert_eq!(exposed(&full(|_, _| {}), &queues), ["a-3 beyond-guarantee"]);
    assert_eq!(exposed(&full(|_, _| {}), &guaranteed("a", 8)), [""; 0]);
}

#[test]
fn a_pod_that_cannot_take_its_guarantee_back_says_who_has_it_and_why() {
    let files = job("b", 1) + &guaranteed("b", 8);
    let young = full(|_, _| {}) + &queue("a", json!({"guaranteed": {"x/gpu": 8}, "minRuntime": "10m"}));
    let wanted = [
        "queue b would be within its guarantee",
        "a 24 x/gpu 4 no: it has not had its minimum run time; the first ends in 8m, at 20",
    ];
    assert_says(&young, &files, &wanted);

    let budget = document(
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "pdb"},
        "spec": {"selector": {"matchLabels": {"app": "a"}}}, "status": {"disruptionsAllowed": 0}}),
    );
    let opts_out = |index, pod: &mut Value| {
        pod["metadata"]["labels"]["volcano.sh/preemptable"] = (index > 0).to_string().into();
    };
    let wanted = [
        "3 no: the disruption budget default/pdb allows no more",
        "1 no: it is protected by volcano.sh/preemptable",
    ];
    assert_says(&(full(opts_out) + &budget + &guaranteed("a", 8)), &files, &wanted);

    let invalid = full(|_, _| {}) + &queue("a", json!({"parent": "none"}));
    let wanted = [
        "4 no: its queue is not reclaimable",
        "the queue a would be invalid: its parent none does not exist",
    ];
    assert_says(&invalid, &files, &wanted);

    let wanted =
        ["within its share", "the cache has --queue-preemption=guaranteed: QUEUE BORROWED a 24 x/gpu"];
    assert_says(&(full(|_, _| {}) + &guaranteed("a", 8)), &(job("b", 1) + &guaranteed("b", 0)), &wanted);

    let halves = FOUR.iter().enumerate().flat_map(|(index, node)| {
        ["a", "c"].map(|queue| document(dumped(&format!("{queue}-{index}"), 4, Some(node))))
    });
    let halves = racks() + &String::from_iter(halves) + &guaranteed("a", 0) + &guaranteed("c", 16);
    assert_says(&halves, &files, &["a 16 x/gpu 4 yes", "in fragments"]);
    let one_half = |index, pod: &mut Value| match index {
        0 => pod["spec"]["containers"][0]["resources"]["requests"]["x/gpu"] = 4.into(),
        _ => pod["metadata"]["labels"]["ullage.dev/queue"] = "c".into(),
    };
    let gang =
        "annotations: {ullage.dev/group: g, ullage.dev/min-member: '2'}, labels: {ullage.dev/queue: b}";
    let files = workload("Job", "parallelism: 2", gang, "", "x/gpu: 8") + &guaranteed("b", 16);
    let cluster = full(one_half) + &guaranteed("a", 0) + &queue("c", json!({"minRuntime": "1h"}));
    assert_says(
        &cluster,
        &files,
        &["c 24 x/gpu 3 no: it has not", "a 4 x/gpu 1 yes", "would free too little"],
    );
}

#[test]
fn a_queue_of_a_format_that_is_not_read_gets_a_note() {
    let files = guaranteed("a", 8).replace("ullage.dev/v1alpha1", "scheduling.volcano.sh/v1beta1");
    assert_says(&racks(), &files, &["the format volcano were skipped: it is not in --queue-formats"]);
}
