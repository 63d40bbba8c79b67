//! Reads jobs from CSV, as a spreadsheet or `sacct -P` saves it.

use std::{path::Path, time::Duration};

use anyhow::{Result, bail};
use ullage_simulator::{
    scenario::Amounts,
    table::{self, Columns, Row},
};

use super::{
    records::{MAX_PODS, MAX_TIME, Record},
    times,
};
use crate::output::counted;

const SUBMIT: &str = "submit|submit_s|submit_time|submitted";
const DURATION: &str = "duration|duration_s|elapsedraw|elapsed|run_time|runtime|end";
const GPUS: &str = "gpus|gpu|alloctres|reqtres";
const TEAM: &str = "team|queue|account|namespace|partition|user";
const ESTIMATE: &str = "estimate|estimate_s|timelimitraw|timelimit|time_limit";
const PODS: &str = "pods|nodes|nnodes";
const CPUS: &str = "cpus|alloccpus|ncpus";
const COLUMNS: Columns = Columns {
    required: &[SUBMIT, DURATION, GPUS],
    optional: &[TEAM, ESTIMATE, PODS, CPUS, "memory_gib", "priority", "movable", "start", "jobid"],
};
/// Keeps every sum of amounts within 64 bits.
const MAX_AMOUNT: u64 = 1_000_000;

/// A job, if the month comes first in its dates and if the day does.
type Readings = [Result<Record, String>; 2];

pub(super) fn read(path: &Path, notes: &mut Vec<String>) -> Result<Vec<Record>> {
    let mut never_ran = 0;
    let rows = table::read(path, &COLUMNS, |row| {
        // Slurm lists a job's steps below it.
        if row.text("jobid").contains('.') {
            return Ok(None);
        }
        if has_not_run(row) {
            never_ran += 1;
            return Ok(None);
        }
        match readings(row)? {
            [Err(cause), Err(_)] => Err(cause),
            readings => Ok(Some(readings)),
        }
    });
    let rows = Vec::from_iter(rows.map_err(with_advice)?.into_iter().flatten());
    if never_ran > 0 {
        notes.push(format!("{} never ran or never ended, and so left out", counted(never_ran, "job")));
    }
    let name = path.display();
    let [month_first, day_first] =
        [0, 1].map(|order| rows.iter().map(|it| it[order].clone()).collect::<Result<Vec<_>, _>>());
    match (month_first, day_first) {
        (Ok(one), Ok(other)) => match one.iter().zip(&other).find(|(a, b)| a != b) {
            Some((Record { place, .. }, _)) => {
                bail!(
                    "{name}, {place}: the day and the month could be in either order; write dates as 2026-03-01 14:05"
                )
            }
            None => Ok(one),
        },
        (Ok(records), Err(_)) | (Err(_), Ok(records)) => Ok(records),
        (Err(_), Err(_)) => {
            let place = |order: usize| {
                rows.iter().find(|it| it[order].is_err())?[1 - order].as_ref().ok().map(|it| &it.place)
            };
            let [day, month] = [0, 1].map(|order| place(order).cloned().unwrap_or_default());
            bail!(
                "{name}: the day comes first at {day}, and the month at {month}; write dates as 2026-03-01 14:05"
            )
        }
    }
}

fn with_advice(error: table::Error) -> anyhow::Error {
    match &error {
        table::Error::Input { cause, .. } if cause.starts_with("the header lacks") => anyhow::anyhow!(
            "{error}. For Slurm, save `sacct -a -X -P -o JobID,Account,Submit,Elapsed,Timelimit,AllocTRES`; \
             a dump of pods must end in .yaml or .json"
        ),
        _ => error.into(),
    }
}

fn has_not_run(row: &Row) -> bool {
    let is_unset = |column| ["none", "unknown"].contains(&row.text(column).to_lowercase().as_str());
    is_unset("start")
        || row.name(DURATION) == "end" && is_unset(DURATION)
        || row.name(GPUS) == "alloctres" && row.text(GPUS).is_empty()
}

fn readings(row: &Row) -> Result<Readings, String> {
    let is_slurms = row.name(GPUS).ends_with("tres");
    let optional =
        |column, most| (!row.text(column).is_empty()).then(|| row.number_up_to(column, most)).transpose();
    let (mut total, nodes) = match is_slurms {
        true => tres(row.text(GPUS))
            .ok_or_else(|| row.fault(GPUS, "expected a list such as cpu=8,gres/gpu=2,mem=64G,node=1"))?,
        false => (Amounts { gpus: row.number_up_to(GPUS, MAX_AMOUNT)? as i64, ..Amounts::default() }, None),
    };
    total.millicpu = optional(CPUS, MAX_AMOUNT)?.map_or(total.millicpu, |cpus| cpus as i64 * 1000);
    total.memory_mib = optional("memory_gib", MAX_AMOUNT)?.map_or(total.memory_mib, |gib| gib as i64 * 1024);
    let is_movable = match row.text("movable").to_lowercase().as_str() {
        "" => None,
        "true" | "yes" | "1" => Some(true),
        "false" | "no" | "0" => Some(false),
        _ => return Err(row.fault("movable", "write true or false")),
    };
    let has_limit = !["", "unlimited", "partition_limit", "invalid"]
        .contains(&row.text(ESTIMATE).to_lowercase().as_str());
    let record = Record {
        place: format!("line {}", row.line),
        team: row.text(TEAM).into(),
        estimate: has_limit.then(|| length(row, ESTIMATE)).transpose()?.filter(|time| !time.is_zero()),
        total,
        pods: optional(PODS, MAX_PODS)?.or(nodes).filter(|&pods| pods > 0).map(|pods| pods as usize),
        // Slurm's priority orders its queue, and here it would preempt.
        priority: if is_slurms { 0 } else { optional("priority", 1_000_000_000)?.unwrap_or(0) as i32 },
        is_movable,
        ..Record::default()
    };
    let date = |column, order: usize| {
        times::date(row.text(column))[order].ok_or_else(|| {
            row.fault(column, "write a date as 2026-03-01 14:05, or seconds in a column submit_s")
        })
    };
    Ok([0, 1].map(|order| {
        let submitted = match row.name(SUBMIT) {
            "submit_s" => row.number_up_to(SUBMIT, times::LATEST as u64)? as i64,
            _ => date(SUBMIT, order)?,
        };
        let run_time = match row.name(DURATION) {
            "end" if row.text("start").is_empty() => {
                return Err(row.fault(DURATION, "it needs a start, or give a duration"));
            }
            "end" => u64::try_from(date(DURATION, order)? - date("start", order)?)
                .ok()
                .map(Duration::from_secs)
                .filter(|time| *time <= MAX_TIME)
                .ok_or_else(|| row.fault(DURATION, "it must be after the start, by up to 400 days"))?,
            _ => length(row, DURATION)?,
        };
        Ok(Record { submitted, run_time, ..record.clone() })
    }))
}

fn length(row: &Row, column: &str) -> Result<Duration, String> {
    match row.name(column) {
        "duration_s" | "estimate_s" | "elapsedraw" => row.number_up_to(column, MAX_TIME.as_secs()).map(Duration::from_secs),
        "timelimitraw" => Ok(Duration::from_secs(60 * row.number_up_to(column, MAX_TIME.as_secs() / 60)?)),
        name => times::length(row.text(column), matches!(name, "elapsed" | "timelimit") && row.name(GPUS).ends_with("tres"))
            .filter(|time| *time <= MAX_TIME)
            .ok_or_else(|| row.fault(column, "write 1:30:00, 2-01:30:00 or 90m, up to 400 days, or seconds in a column duration_s or estimate_s")),
    }
}

/// The amounts and the nodes in Slurm's list of trackable resources.
fn tres(text: &str) -> Option<(Amounts, Option<u64>)> {
    let (mut amounts, mut nodes, mut typed_gpus) = (Amounts::default(), None, 0);
    for entry in text.to_lowercase().split(',') {
        let (name, value) = entry.trim().split_once('=')?;
        let count = |most| value.parse::<u64>().ok().filter(|&count| count <= most);
        match name {
            "cpu" => amounts.millicpu = count(MAX_AMOUNT)? as i64 * 1000,
            "node" => nodes = Some(count(MAX_PODS)?),
            "gres/gpu" => amounts.gpus = count(MAX_AMOUNT)? as i64,
            "mem" => {
                let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
                let power = ["k", "m", "g", "t", "p"]
                    .iter()
                    .position(|it| *it == unit)
                    .or(unit.is_empty().then_some(1))?;
                let mib = number.parse::<f64>().ok()? * 1024_f64.powi(power as i32 - 1);
                amounts.memory_mib =
                    Some(mib as i64).filter(|mib| (0..=MAX_AMOUNT as i64 * 1024).contains(mib))?;
            }
            _ if name.starts_with("gres/gpu:") => typed_gpus += count(MAX_AMOUNT)? as i64,
            _ => {}
        }
    }
    Some((Amounts { gpus: amounts.gpus.max(typed_gpus), ..amounts }, nodes))
}
