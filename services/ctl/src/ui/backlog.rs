//! What the page needs beside the cluster's state: the waiting units, the queues, and which reports are stale.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;
use ullage_engine::{Engine, forecast_all};
use ullage_mirror::Wire;
use ullage_model::{Cluster, Name, Preemption, Resources};
use ullage_scheduler::Offline;

use crate::{
    output::{Amounts, amounts_of},
    pod_names::PodNames,
    queues::Queue,
    target::Cache,
    units::Unit,
};

/// The lists are read again after this long for each thousand units or nodes, so they take a fixed part of the cache's time.
const PERIOD_PER_PAGE: Duration = Duration::from_secs(2);
/// The units of so many shapes get the reason that they would be given now. The others keep their condition's.
const MAX_SHAPES: usize = 200;

pub(super) struct Backlog {
    pub(super) read_at: Instant,
    period: Duration,
    pub(super) units: Vec<WaitingUnit>,
    pub(super) queues: Vec<Queue>,
    pub(super) stale_nodes: HashSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WaitingUnit {
    position: usize,
    #[serde(flatten)]
    pub(super) unit: Unit,
    #[serde(skip)]
    pub(super) key: Name,
    /// The name of the unit's state, as text output gives it.
    state: &'static str,
    requests: Amounts,
    expected_start: Option<Timestamp>,
}

impl Backlog {
    pub(super) async fn read(mut cache: Cache, cluster: Cluster) -> Result<Self> {
        let read_at = Instant::now();
        let (statuses, details) = cache.pending(true).await?;
        let has_reports = cluster.nodes().any(|(id, _)| cluster.report(id).is_some());
        let nodes = if has_reports { cache.nodes().await? } else { Vec::new() };
        let queues = if cluster.queues().is_empty() { Vec::new() } else { cache.queues().await?.queues };
        let period = PERIOD_PER_PAGE * (1 + (statuses.len() + nodes.len()) as u32 / 1000);
        let names =
            if PodNames::are_needed(&cluster) { PodNames::of(&statuses) } else { PodNames::default() };
        let mut units = Vec::from_iter((1..).zip(statuses).map(|(position, status)| {
            let (key, unit) = (Name::from(&status.key), Unit::from(status));
            let state = unit.state.name;
            WaitingUnit { position, unit, key, state, requests: Amounts::new(), expected_start: None }
        }));
        let work_out = move || {
            let settings = cache.status.settings.unwrap_or_default();
            let mut scheduler = Offline::new(settings, None, None).map_err(|error| anyhow!("{error}"))?;
            complete(&mut units, Wire::from_wire(details)?, &mut scheduler.engine, cluster, &names);
            anyhow::Ok(units)
        };
        Ok(Self {
            read_at,
            period,
            units: tokio::task::spawn_blocking(work_out).await??,
            queues: queues.into_iter().map(Queue::from).collect(),
            stale_nodes: nodes.into_iter().filter(|it| it.report_stale).map(|it| it.name).collect(),
        })
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        now >= self.read_at + self.period
    }

    /// No page has been open for a while.
    pub(super) fn is_old(&self, now: Instant) -> bool {
        now >= self.read_at + self.period * 5
    }
}

/// Adds each unit's requests, present reason and start. A pod's condition is not written again when only its
/// numbers change, so it may name room that has gone.
fn complete(
    rows: &mut [WaitingUnit],
    units: Vec<ullage_model::Unit>,
    engine: &mut Engine,
    mut cluster: Cluster,
    names: &PodNames,
) {
    let mut rows = HashMap::<_, _>::from_iter(rows.iter_mut().map(|row| (row.key.clone(), row)));
    let mut messages = HashMap::new();
    for unit in &units {
        let Some((row, first)) = rows.get_mut(&unit.key).zip(unit.members.first()) else { continue };
        row.requests = amounts_of(&Resources::total(unit.members.iter().map(|it| &it.spec().requests)));
        let gang = (row.unit.kind == "group").then_some(&unit.key);
        let shape = (first.spec(), gang, unit.queue(), unit.priority);
        let is_placed = unit.members.iter().any(|it| cluster.occupant(&it.uid).is_some());
        if row.unit.reason != "Unschedulable" || is_placed || cluster.reserved_for(&unit.key).next().is_some()
        {
            continue;
        }
        if !messages.contains_key(&shape) && messages.len() < MAX_SHAPES {
            let plain =
                ullage_model::Unit { preemption: Preemption::Never, is_starving: false, ..unit.clone() };
            messages.insert(
                shape,
                engine.place(&plain, Vec::new(), &mut cluster).err().map(|wait| names.put_in(&wait.message)),
            );
            let reserved = Vec::from_iter(cluster.reserved_for(&unit.key).map(|it| it.uid.clone()));
            for uid in unit.members.iter().map(|it| &it.uid).chain(&reserved) {
                cluster.take(uid);
            }
        }
        if let Some(Some(message)) = messages.get(&shape) {
            row.unit.message = ullage_mesh::clip(message);
        }
    }
    for (key, start) in forecast_all(engine, units, cluster) {
        if let Some(row) = rows.get_mut(&key) {
            row.expected_start = Timestamp::from_second(start).ok();
        }
    }
}
