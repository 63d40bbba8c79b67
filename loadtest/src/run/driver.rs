//! Creates and deletes one run's pods, and for the ceiling binds them too.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, channel::mpsc, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{sleep, sleep_until, timeout},
};
use ullage_k8s::PodId;

use crate::{
    SchedulerUnderTest,
    observer::{DecisionLog, WARM_UP},
    test_cluster::{CONCURRENCY, TestCluster},
    workload::{Entry, Grouping, Pod, Workload, plan::plan},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const BIND_TIMEOUT: Duration = Duration::from_secs(10);
const WARM_UP_TIME: Duration = Duration::from_secs(300);
/// Between the first pod and the arrivals.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// Past so many unanswered, arrivals wait. Their latency still counts from when they were due.
const MAX_ARRIVING: usize = 256;

pub(super) struct Driver<'a> {
    workload: &'a Workload,
    scheduler: &'a SchedulerUnderTest,
    test_cluster: &'a TestCluster,
    decision_log: &'a watch::Sender<DecisionLog>,
    /// Each pod, with the node that was planned for it.
    pods: Vec<(&'a Pod, Option<usize>)>,
}

impl<'a> Driver<'a> {
    pub(super) fn new(
        workload: &'a Workload,
        scheduler: &'a SchedulerUnderTest,
        test_cluster: &'a TestCluster,
        decision_log: &'a watch::Sender<DecisionLog>,
    ) -> Self {
        Self {
            workload,
            scheduler,
            test_cluster,
            decision_log,
            pods: workload.pods.iter().zip(plan(workload)).collect(),
        }
    }

    fn is_ceiling(&self) -> bool {
        matches!(self.scheduler, SchedulerUnderTest::Ceiling)
    }

    fn entering(&self, entry: Entry) -> Vec<(&'a Pod, Option<usize>)> {
        self.pods.iter().copied().filter(|(pod, _)| pod.entry == entry).collect()
    }

    fn node_name(&self, node: usize) -> String {
        self.test_cluster.scope.node_name(&self.workload.nodes[node])
    }

    async fn create(&self, pod: &Pod, node: Option<usize>) -> Result<()> {
        let mut object = self.test_cluster.scope.pod(pod, self.scheduler.scheduler_name());
        if pod.entry == Entry::Running {
            object["spec"]["nodeName"] =
                self.node_name(node.context("the running pods do not fit the nodes")?).into();
        }
        self.test_cluster.send("POST", &self.test_cluster.pods_url(), &object).await.map(drop)
    }

    async fn bind(&self, pod: &Pod, node: Option<usize>) -> Result<()> {
        let Some(node) = node else { return Ok(()) };
        if !self.is_ceiling() {
            return Ok(());
        }
        // The request that Ullage sends, less the UID and the annotations.
        let id = PodId { namespace: self.test_cluster.scope.namespace(), name: &pod.row.name, uid: "" };
        let bound =
            id.bind(&self.test_cluster.client, &self.node_name(node), BTreeMap::new(), BIND_TIMEOUT).await;
        bound.with_context(|| format!("cannot bind the pod {}", id.name))
    }

    pub(super) async fn create_running(&self) -> Result<()> {
        self.create_all(Entry::Running, CONCURRENCY).await
    }

    pub(super) async fn create_backlog(&self) -> Result<()> {
        self.create_all(Entry::Backlog, if self.workload.is_ordered { 1 } else { CONCURRENCY }).await
    }

    async fn create_all(&self, entry: Entry, concurrency: usize) -> Result<()> {
        let pods = self.entering(entry);
        let progress = progress_bar(pods.len());
        let created =
            stream::iter(pods).map(|(pod, node)| self.create(pod, node)).buffer_unordered(concurrency);
        created.inspect(|_| progress.inc(1)).try_collect().await
    }

    /// Sees the backlog decided, and then the arrivals. Returns how many pods were not decided in time.
    pub(super) async fn drive(&self, deadline: Duration) -> Result<usize> {
        // The ceiling marks no pod, so one that it has no node for is not waited for.
        let awaited = |counts: fn(Entry) -> bool| {
            let is_gone = |pod: &Pod| matches!(pod.entry, Entry::Arrival { deleted_at: Some(_), .. });
            let is_decidable =
                |(pod, node): &&(&Pod, Option<usize>)| !self.is_ceiling() || node.is_some() || is_gone(pod);
            self.pods.iter().filter(is_decidable).filter(|(pod, _)| counts(pod.entry)).count()
        };
        let backlog = awaited(|entry| entry == Entry::Backlog);
        let all = awaited(|entry| entry != Entry::Running);
        let binds = stream::iter(self.entering(Entry::Backlog)).map(|(pod, node)| self.bind(pod, node));
        let working = async {
            binds.buffer_unordered(CONCURRENCY).try_collect::<()>().await?;
            if timeout(deadline, self.until_decided(backlog)).await.is_ok() {
                self.arrive().await?;
                let _ = timeout(deadline, self.until_decided(all)).await;
            }
            Ok(all.saturating_sub(self.decision_log.borrow().decided()))
        };
        let progress = progress_bar(all);
        let mut working = std::pin::pin!(working);
        loop {
            if let Ok(outcome) = timeout(POLL_INTERVAL, &mut working).await {
                return outcome;
            }
            progress.set_position(self.decision_log.borrow().decided() as u64);
        }
    }

    async fn until_decided(&self, count: usize) {
        while self.decision_log.borrow().decided() < count {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// In an open loop: no pod waits for another's answer.
    async fn arrive(&self) -> Result<()> {
        let arrival = |&(pod, node): &(&'a Pod, Option<usize>)| match pod.entry {
            Entry::Arrival { at, deleted_at } => Some((at, deleted_at, pod, node)),
            _ => None,
        };
        let arrivals: Vec<_> = self.pods.iter().filter_map(arrival).collect();
        if arrivals.is_empty() {
            return Ok(());
        }
        self.warm_up().await?;
        // A pod is handed over once it exists, so that its deletion cannot overtake it.
        let start = Instant::now();
        let (created, to_delete) = mpsc::unbounded();
        let creations = async move {
            let due = stream::iter(arrivals).then(async |arrival| {
                sleep_until((start + arrival.0).into()).await;
                Ok(arrival)
            });
            let create = async |(at, deleted_at, pod, node): (Duration, Option<Duration>, &'a Pod, _)| {
                self.decision_log.send_modify(|decision_log| decision_log.expect(&pod.row.name, start + at));
                self.create(pod, node).await?;
                self.bind(pod, node).await?;
                if let Some(at) = deleted_at {
                    let _ = created.unbounded_send((at, pod));
                }
                anyhow::Ok(())
            };
            due.try_for_each_concurrent(MAX_ARRIVING, create).await
        };
        let delete = async |(at, pod): (Duration, &Pod)| {
            sleep_until((start + at).into()).await;
            let url = format!("{}/{}", self.test_cluster.pods_url(), pod.row.name);
            self.test_cluster.send("DELETE", &url, &Value::Null).await.map(drop)
        };
        tokio::try_join!(creations, to_delete.map(Ok).try_for_each_concurrent(None, delete)).map(drop)
    }

    /// Has one pod bound, so that no arrival's latency includes the scheduler's start.
    async fn warm_up(&self) -> Result<()> {
        let row = crate::trace::Pod { name: WARM_UP.into(), size: Default::default(), models: Vec::new() };
        let pod = Pod { row, grouping: Grouping::None, is_reclaimed: false, entry: Entry::Backlog };
        self.create(&pod, None).await?;
        self.bind(&pod, Some(0)).await?;
        let mut decision_log = self.decision_log.subscribe();
        let warm = async { decision_log.wait_for(|decision_log| decision_log.is_warm).await.map(drop) };
        timeout(WARM_UP_TIME, warm).await.context("the scheduler did not take a first pod")??;
        self.test_cluster
            .send("DELETE", &format!("{}/{WARM_UP}", self.test_cluster.pods_url()), &Value::Null)
            .await?;
        sleep(SETTLING_TIME).await;
        Ok(())
    }
}

/// A progress bar that is drawn only on a terminal, and cleared when dropped.
fn progress_bar(pods: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} pods, {elapsed}");
    ProgressBar::new(pods as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
