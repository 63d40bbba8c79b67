//! Schedules each unit in queue order, and reports the results.

use std::{collections::HashMap, fmt};

use serde::Serialize;
use ullage_cache::WhatIf;
use ullage_engine::Engine;
use ullage_mesh::clip;
use ullage_model::{Change, Cluster, Name, Purpose};

use crate::{
    output::{Table, counted, some_of},
    shortage::{Shortage, Victim, write_notes},
    units::kind_of,
};

/// The output of `ullage simulate`.
#[derive(Serialize)]
pub(super) struct Report {
    placed: usize,
    waiting: usize,
    preempted: usize,
    /// In the order that they were decided.
    units: Vec<UnitResult>,
    notes: Vec<String>,
}

#[derive(Default, Serialize)]
struct UnitResult {
    kind: &'static str,
    /// `NAMESPACE/NAME`, as for every pod here.
    name: String,
    placements: Vec<Placement>,
    victims: Vec<Victim>,
    waiting: Vec<String>,
    /// Why the pods in `waiting` wait.
    message: String,
    shortage: Option<Shortage>,
}

#[derive(Serialize)]
struct Placement {
    pod: String,
    node: Name,
}

impl Report {
    pub(super) fn new(what_if: &mut WhatIf, uids: &[Name], engine: &mut Engine, notes: Vec<String>) -> Self {
        let units = Vec::from_iter(
            what_if.queue(uids.iter()).iter().map(|key| UnitResult::new(key, what_if, engine)),
        );
        let sum = |count: fn(&UnitResult) -> usize| units.iter().map(count).sum();
        let placed = sum(|it| it.placements.len());
        let waiting = sum(|it| it.waiting.len());
        Self { placed, waiting, preempted: sum(|it| it.victims.len()), units, notes }
    }
}

impl UnitResult {
    /// Schedules the unit. Like the cache, this tries it again for as long as each attempt places some of its pods.
    fn new(key: &Name, what_if: &mut WhatIf, engine: &mut Engine) -> Self {
        let names: HashMap<_, _> = what_if.waiting(key).into_iter().collect();
        let name = key.strip_prefix("group/").map(String::from).or_else(|| names.values().next().cloned());
        let mut result = Self { kind: kind_of(key), name: name.unwrap_or_default(), ..Self::default() };
        while let Some(unit) = what_if.unit(key) {
            let unit = match unit {
                Ok(unit) => unit,
                Err(why) => {
                    result.message = why.message.into();
                    break;
                }
            };
            let cluster = what_if.cluster();
            match engine.explain(&unit, Vec::new(), cluster) {
                (Ok(place), _) if place.victims.is_empty() => {
                    let reserved = unit.reservation(Purpose::LateMembers).occupants(&place.reserve);
                    for reservation in reserved {
                        cluster.apply(Change::Occupant(reservation));
                    }
                    let placed = place.placements.into_iter();
                    let named = placed
                        .filter_map(|it| Some(Placement { pod: names.get(&it.uid)?.clone(), node: it.node }));
                    result.placements.extend(named);
                }
                (Ok(place), _) => {
                    result.victims.extend(Victim::all(&place.victims, cluster));
                    for uid in &place.victims {
                        evict(uid, cluster);
                    }
                }
                (Err(wait), shortage) => {
                    result.message = wait.message;
                    what_if.explain_preemption(&mut result.message);
                    result.shortage = shortage.map(|it| Shortage::new(&unit, it, &result.message));
                    break;
                }
            }
        }
        result.waiting = what_if.waiting(key).into_iter().map(|(_, name)| name).collect();
        result
    }
}

/// Removes a victim, and charges its disruption budgets so that later units find less left.
fn evict(uid: &Name, cluster: &mut Cluster) {
    for change in cluster.changes_of_evicting(uid) {
        cluster.apply(change);
    }
    cluster.take(uid);
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { placed, waiting, preempted, units, notes } = self;
        writeln!(
            f,
            "{} would be placed, {waiting} would wait, and {preempted} would be preempted.",
            counted(*placed, "pod")
        )?;
        if *placed > 0 {
            let rows =
                units.iter().flat_map(|it| &it.placements).map(|it| [it.pod.clone(), it.node.to_string()]);
            write!(f, "\n{}", Table::new(["POD", "NODE"], rows))?;
        }
        for result in units {
            Victim::write(f, &clip(&format!("The {} {}", result.kind, result.name)), &result.victims)?;
        }
        let unplaced = Vec::from_iter(units.iter().filter(|result| !result.waiting.is_empty()));
        // Replicas wait for the same reason, which is printed once.
        for alike in unplaced.chunk_by(|a, b| (a.kind, b.kind) == ("pod", "pod") && a.message == b.message) {
            writeln!(
                f,
                "\nWaiting: {}",
                some_of(&Vec::from_iter(alike.iter().flat_map(|result| &result.waiting)))
            )?;
            match &alike[0].shortage {
                Some(shortage) => write!(f, "{shortage}")?,
                None => writeln!(f, "Because {}.", clip(&alike[0].message))?,
            }
        }
        write_notes(f, notes)
    }
}
