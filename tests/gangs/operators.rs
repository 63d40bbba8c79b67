//! Each function acts one operator's part: what it creates, in which order, and what it waits for. The
//! `operators` tier runs some of them for real.

use ullage_sandbox::RUN_TIME_ANNOTATION;

use super::*;

const X_SCHEDULER: &str = "scheduler-plugins-scheduler";
const RAY_GROUP: &str = "ray.io/group";
const RAY_INDEX: &str = "ray.io/worker-group-replica-index";

pub(crate) async fn each_starts_its_job(crds: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.install_crds(crds).await?;
    let _kubelets = cluster.sandbox.simulate_nodes(racks()).await?;
    let names = format!("ullage,volcano,{X_SCHEDULER}");
    let _services =
        [cluster.start("cache", &["--scheduler-name", &names])?, cluster.start("scheduler", &[])?];
    volcano_job(&cluster).await?;
    mpi_operator(&cluster).await?;
    for dialect in [Volcano, Coscheduling] {
        kuberay(&cluster, dialect).await?;
        clear(&cluster).await?;
    }
    for (dialect, spec) in
        [(Volcano, json!({"minMember": 1})), (Coscheduling, json!({"minMember": 1})), (Volcano, json!({}))]
    {
        spark(&cluster, dialect, spec).await?;
        clear(&cluster).await?;
    }
    Ok(())
}

async fn clear(cluster: &Cluster) -> Result<()> {
    cluster.pods().delete_collection(&Default::default(), &Default::default()).await?;
    for dialect in [Volcano, Coscheduling] {
        cluster.groups(dialect).delete_collection(&Default::default(), &Default::default()).await?;
    }
    until("no pods", async || Ok(cluster.pods().list(&Default::default()).await?.items.is_empty())).await
}

fn sent_to_own_scheduler(dialect: Dialect, group: &str, name: &str, gpus: u32) -> Value {
    let mut pod = member_of(dialect, group, name, gpus);
    pod["spec"]["schedulerName"] = dialect.scheduler_name().into();
    pod
}

fn finishing(mut pod: Value) -> Value {
    pod["metadata"]["annotations"][RUN_TIME_ANNOTATION] = "2s".into();
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

/// Volcano's controller gives every task a minimum, and creates no pod until the group is past Pending.
async fn volcano_job(cluster: &Cluster) -> Result<()> {
    let tasks = json!({"master": 1, "worker": 2});
    let spec = json!({"minMember": 3, "minTaskMember": tasks, "minResources": {GPU: 24}, "queue": "default"});
    cluster.set_group(Volcano, "torch", json!({"spec": spec})).await?;
    cluster.group_is(Volcano, "torch", "Inqueue").await?;
    let create = async |name: &str| {
        let mut pod = finishing(sent_to_own_scheduler(Volcano, "torch", name, 8));
        pod["metadata"]["annotations"]["volcano.sh/task-spec"] = name[..6].into();
        cluster.create(pod).await
    };
    futures::future::try_join_all(["worker-0", "worker-1", "worker-2"].map(create)).await?;
    assert!(cluster.waits("worker-0", "MissingMembers").await?.contains("the group needs 3 members and "));
    create("master-0").await?;
    cluster.all_bound(&["master-0", "worker-0", "worker-1", "worker-2"]).await?;
    assert_eq!(cluster.group_is(Volcano, "torch", "Completed").await?["succeeded"], 4);
    Ok(())
}

/// The operator waits for nothing, writes a timeout of 0, and has a launcher that is unlike its workers.
async fn mpi_operator(cluster: &Cluster) -> Result<()> {
    let spec = json!({"minMember": 6, "minResources": {GPU: 40}, "scheduleTimeoutSeconds": 0});
    cluster.set_group(Coscheduling, "mpi", json!({"spec": spec})).await?;
    for index in 0..5 {
        cluster.create(finishing(member_of(Coscheduling, "mpi", &format!("mpi-{index}"), 8))).await?;
    }
    cluster.waits("mpi-4", "MissingMembers").await?;
    cluster.create(finishing(member_of(Coscheduling, "mpi", "launcher", 0))).await?;
    assert_eq!(cluster.group_is(Coscheduling, "mpi", "Finished").await?["succeeded"], 6);
    Ok(())
}

/// KubeRay's group for a head and so many workers of 8 GPUs, and a submitter of one.
fn ray_group(dialect: Dialect, workers: u32) -> Value {
    let mut spec = json!({"minMember": workers + 1, "minResources": {GPU: 8 * (workers + 1) + 1}});
    let entry = |name: &str, count: u32, key: &str| {
        let selector = json!({"matchLabels": {RAY_GROUP: name}});
        json!({"name": name, "subGroupSize": 1, "minSubGroups": count, "labelSelector": selector, "matchLabelKeys": [key]})
    };
    if dialect == Volcano {
        spec["subGroupPolicy"] = json!([entry("headgroup", 1, RAY_GROUP), entry("gpu", workers, RAY_INDEX)]);
    }
    json!({"spec": spec})
}

/// A RayJob's submitter comes late and is only in minResources. Scaling up edits the live group.
async fn kuberay(cluster: &Cluster, dialect: Dialect) -> Result<()> {
    let create = async |name: &str, gpus| {
        let mut pod = sent_to_own_scheduler(dialect, "ray-pg", name, gpus);
        if let Some(index) = name.strip_prefix("ray-") {
            pod["metadata"]["labels"][RAY_GROUP] = "gpu".into();
            pod["metadata"]["labels"][RAY_INDEX] = index.into();
        } else if name == "head" {
            pod["metadata"]["labels"][RAY_GROUP] = "headgroup".into();
        }
        cluster.create(pod).await
    };
    cluster.set_group(dialect, "ray-pg", ray_group(dialect, 1)).await?;
    create("head", 8).await?;
    create("ray-0", 8).await?;
    cluster.group_is(dialect, "ray-pg", "Running").await?;
    create("submitter", 1).await?;
    cluster.bound("submitter").await?;

    cluster.set_group(dialect, "ray-pg", ray_group(dialect, 3)).await?;
    cluster.group_is(dialect, "ray-pg", "Running").await?;
    create("ray-1", 8).await?;
    create("ray-2", 8).await?;
    let is_up = async || Ok(cluster.group_is(dialect, "ray-pg", "Running").await?["running"] == 5);
    until("five to run", is_up).await
}

/// The gang is only the driver, which creates its executors once it runs. spark-submit gives no minMember.
async fn spark(cluster: &Cluster, dialect: Dialect, mut spec: Value) -> Result<()> {
    let create = async |name, gpus| cluster.create(sent_to_own_scheduler(dialect, "spark", name, gpus)).await;
    cluster.create(with_gpus("earlier", 8)).await?;
    cluster.bound("earlier").await?;
    spec["minResources"] = json!({GPU: 40});
    cluster.set_group(dialect, "spark", json!({"spec": spec})).await?;
    create("driver", 8).await?;
    assert!(cluster.waits("driver", "Unschedulable").await?.ends_with("minResources (nvidia.com/gpu 40)"));
    cluster.remove("earlier").await?;
    cluster.group_is(dialect, "spark", "Running").await?;

    cluster.create(with_gpus("later", 1)).await?;
    assert!(cluster.waits("later", "Unschedulable").await?.ends_with("is reserved for group/default/spark"));
    for batch in [["exec-1", "exec-2"], ["exec-3", "exec-4"]] {
        futures::future::try_join_all(batch.map(|name| create(name, 8))).await?;
        cluster.all_bound(&batch).await?;
    }
    cluster.admin_shows("cache", "/metrics", "ullage_cache_reserving 0").await
}
