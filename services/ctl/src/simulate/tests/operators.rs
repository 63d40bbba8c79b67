//! Operators' kinds, and files as kubectl reads them.

use super::*;

const TEMPLATE: &str = "{spec: {containers: [{name: main, resources: {limits: {x/gpu: 8}}}]}}";

fn custom(version: &str, kind: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: {version}\nkind: {kind}\nmetadata: {{name: j}}\nspec: {{{}}}\n",
        spec.replace('@', TEMPLATE)
    )
}

fn pytorch(workers: usize, policy: &str) -> String {
    let roles = format!("Master: {{template: @}}, Worker: {{replicas: {workers}, template: @}}");
    custom(
        "kubeflow.org/v1",
        "PyTorchJob",
        &format!("pytorchReplicaSpecs: {{{roles}}}, runPolicy: {{{policy}}}"),
    )
}

/// Four nodes take one pod each, so a gang of five places none and five lone pods place four.
#[test]
fn each_operators_kind_makes_its_pods_and_its_gang() {
    let ray = |workers| {
        format!(
            "headGroupSpec: {{template: @}}, workerGroupSpecs: [{{groupName: g, template: @, {workers}}}]"
        )
    };
    let cluster = |spec: &str| custom("ray.io/v1", "RayCluster", spec);
    let volcano = |own| {
        custom(
            "batch.volcano.sh/v1alpha1",
            "Job",
            &format!("{own}tasks: [{{name: t, replicas: 5, template: @}}]"),
        )
    };
    let job = "spec: {parallelism: 3, template: @}";
    for (file, want) in [
        (pytorch(3, ""), [4, 0]),
        (pytorch(4, ""), [0, 5]),
        (pytorch(4, "schedulingPolicy: {minAvailable: 2}"), [4, 1]),
        (pytorch(4, "suspend: true"), [0, 0]),
        (
            custom(
                "kubeflow.org/v2beta1",
                "MPIJob",
                "mpiReplicaSpecs: {Launcher: {template: @}, Worker: {replicas: 4, template: @}}",
            ),
            [0, 5],
        ),
        (cluster(&ray("replicas: 2, numOfHosts: 2")), [0, 5]),
        (cluster(&ray("replicas: 9, maxReplicas: 3")), [4, 0]),
        (cluster(&(ray("replicas: 5, minReplicas: 1") + ", enableInTreeAutoscaling: true")), [4, 2]),
        (custom("ray.io/v1", "RayJob", &format!("rayClusterSpec: {{{}}}", ray("replicas: 4"))), [0, 6]),
        (
            custom(
                "ray.io/v1",
                "RayJob",
                &format!("submissionMode: SidecarMode, rayClusterSpec: {{{}}}", ray("replicas: 4")),
            ),
            [0, 5],
        ),
        (
            cluster(
                &(ray("replicas: 0")
                    + ", enableInTreeAutoscaling: true, autoscalerOptions: {resources: {limits: {cpu: 999}}}"),
            ),
            [0, 1],
        ),
        (custom("kubeflow.org/v1", "MPIJob", "mpiReplicaSpecs: {Worker: {template: @}}"), [0, 0]),
        (
            custom(
                "jobset.x-k8s.io/v1alpha2",
                "JobSet",
                &format!(
                    "replicatedJobs: [{{name: a, template: {{{job}}}}}, {{name: b, dependsOn: [{{name: a, status: Complete}}], template: {{{job}}}}}]"
                ),
            ),
            [3, 0],
        ),
        (volcano(""), [0, 5]),
        (volcano("minAvailable: 3, "), [4, 1]),
        (
            custom(
                "jobset.x-k8s.io/v1alpha2",
                "JobSet",
                &format!("replicatedJobs: [{{name: r, replicas: 2, template: {{{job}}}}}]"),
            ),
            [4, 2],
        ),
        (
            custom(
                "leaderworkerset.x-k8s.io/v1",
                "LeaderWorkerSet",
                "replicas: 2, leaderWorkerTemplate: {size: 3, workerTemplate: @}",
            ),
            [4, 2],
        ),
        (custom("batch/v1", "CronJob", &format!("schedule: '* * * * *', jobTemplate: {{{job}}}")), [3, 0]),
        (custom("batch/v1", "Job", "suspend: true, template: @"), [0, 0]),
        (workload("DaemonSet", "", "", "nodeSelector: {rack: r1}", "cpu: 1"), [3, 0]),
    ] {
        assert_eq!(counts(&racks(), &file)[..2], want, "{file}");
    }
}

#[test]
fn a_fault_in_an_operators_template_is_named_by_its_own_path() {
    let said = text(&racks(), &pytorch(2, "").replace("name: main", "name: [main]"));
    assert!(
        said.contains("PyTorchJob j, spec.pytorchReplicaSpecs.Master.template.spec.containers.0.name"),
        "{said}"
    );
    assert!(
        text(&racks(), &pytorch(2, "").replace("replicas: 2", "replicas: two")).contains("a whole number")
    );
}

#[test]
fn a_skipped_workload_is_in_the_headline_and_other_kinds_share_one_note() {
    let others = custom("v1", "Service", "") + &custom("v1", "ConfigMap", "");
    let said = text(&racks(), &(pytorch(1, "") + &custom("example.com/v1", "Run", "pod: @") + &others));
    assert!(said.lines().next().unwrap().ends_with("Not simulated: Run j."), "{said}");
    assert_eq!(said.matches("do not bear on scheduling: ConfigMap, Service").count(), 1, "{said}");
}

#[test]
fn a_file_is_read_as_kubectl_reads_it() {
    let spec = "securityContext: {runAsUser: 1.00068e+09}";
    let file = workload("Deployment", "replicas: 1\n  replicas: 3.0", "labels: {a: oN}", spec, "cpu: 1");
    assert_eq!(counts(&racks(), &file), [3, 0, 0]);
    let merged = |fields| text(&racks(), &workload("Deployment", fields, "", "", "cpu: 1"));
    assert!(merged("replicas: 1\n  <<: {replicas: 2}").contains("line 7: kubectl lets `<<` override"));
    assert!(!merged("<<: {replicas: 2}\n  replicas: 1").contains("`<<`"));
}

#[test]
fn yaml_that_is_too_large_is_refused_in_words() {
    let said = text(&racks(), &"\n".repeat(4_000_001));
    assert!(said.contains("over 4000000 lines of YAML; save it as JSON"), "{said}");
    let said = text(&racks(), &format!("a: {}{}", "[".repeat(65), "]".repeat(65)));
    assert!(said.contains("by line 1, it has over 10000000 values, nests deeper than 64"), "{said}");
}

#[test]
fn pods_are_not_dropped_unnoticed() {
    let ray = |field| custom("ray.io/v1", "RayCluster", &format!("headGroupSpec: {{template: @}}, {field}"));
    let set =
        custom("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderWorkerTemplate: {workerTemplate: @}");
    let job = custom("batch/v1", "Job", "suspend: true, template: @");
    for (file, want) in [
        (pytorch(4, "").replace("replicas", "replica"), "Worker.replica: expected replicas"),
        (ray("workerGroupSpec: []"), "expected workerGroupSpecs"),
        (ray("workerGroupSpecs: {groupName: g}"), "expected a list"),
        (
            pytorch(1, "") + &ray("workerGroupSpecs: [{groupName: g, replicas: 2, template: @}]"),
            "2 pods would be placed, 3 would wait",
        ),
        (
            job.replace("name: j}", "name: j, labels: {kueue.x-k8s.io/queue-name: q}}"),
            "1 pod would be placed",
        ),
        (
            job + &set.replace("name: j}", "name: s, annotations: {x/exclusive-topology: rack}}"),
            "Not simulated: LeaderWorkerSet s",
        ),
    ] {
        let said = text(&racks(), &file);
        assert!(said.contains(want), "no {want:?} in {said}");
    }
}

#[test]
fn what_a_job_asks_for_and_would_not_get_is_noted_and_a_daemon_sets_pod_names_its_node() {
    for (file, want) in [
        (
            pytorch(1, "schedulingPolicy: {queue: vision}"),
            r#"spec.queue is "vision", but the cache's --queue-formats"#,
        ),
        (pytorch(1, "schedulingPolicy: {priorityClass: nope}"), r#"is "nope", which does not exist"#),
        (workload("DaemonSet", "", "", "nodeSelector: {rack: r2}", "cpu: 9"), "Waiting: default/w-r2a\n"),
        (
            pytorch(1, "").replace("kubeflow.org/v1", "example.com/v1"),
            r#"of the apiVersion "example.com/v1""#,
        ),
    ] {
        let said = text(&racks(), &file);
        assert!(said.contains(want), "no {want:?} in {said}");
    }
}

#[test]
fn a_directory_gives_its_manifests_in_the_order_of_their_names() -> Result<()> {
    let dir = tempfile::tempdir()?;
    assert!(manifest::read(dir.path()).is_err_and(|it| it.to_string().contains("has no .yaml")));
    for name in ["b.yml", "a.YAML", "c.txt"] {
        std::fs::write(dir.path().join(name), pod(&name[..1], "", "cpu: 1"))?;
    }
    assert_eq!(Vec::from_iter(manifest::read(dir.path())?.iter().map(Object::title)), ["Pod a", "Pod b"]);
    Ok(())
}

#[test]
fn the_size_limit_is_for_a_directory_as_a_whole() -> Result<()> {
    let dir = tempfile::tempdir()?;
    for name in ["a.yaml", "b.yaml"] {
        std::fs::File::create(dir.path().join(name))?.set_len(65 << 20)?;
    }
    assert!(manifest::read(dir.path()).is_err_and(|it| it.to_string().contains("128 MiB together")));
    Ok(())
}
