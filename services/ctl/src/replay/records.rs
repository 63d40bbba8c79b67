//! The jobs of a history, whatever file they came from.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Result, ensure};
use ullage_simulator::scenario::Amounts;

use super::{csv, pods};

const MAX_JOBS: usize = 1_000_000;
const MAX_TEAMS: usize = 1000;
pub(super) const MAX_PODS: u64 = 10_000;
/// A replay takes time for each virtual hour, so a history may span this long, and a job run this long.
pub(super) const MAX_TIME: Duration = Duration::from_secs(400 * 86_400);

/// One job.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    /// Where it is in its file, such as `line 7`.
    pub(super) place: String,
    /// Empty if the file names none.
    pub(super) team: String,
    /// In seconds, from any date.
    pub(super) submitted: i64,
    pub(super) run_time: Duration,
    pub(super) estimate: Option<Duration>,
    /// For all of its pods together. CPU and memory are zero if the file does not say.
    pub(super) total: Amounts,
    /// `None` is as few as the nodes allow.
    pub(super) pods: Option<usize>,
    pub(super) priority: i32,
    pub(super) is_movable: Option<bool>,
}

/// At least one, in the order of submission. The first is submitted at zero.
pub(super) fn read(path: &Path, notes: &mut Vec<String>) -> Result<Vec<Record>> {
    let is_dump = path
        .extension()
        .is_some_and(|it| ["json", "yaml", "yml"].iter().any(|end| it.eq_ignore_ascii_case(end)));
    let mut records = if is_dump { pods::read(path, notes)? } else { csv::read(path, notes)? };
    let name = path.display();
    ensure!(records.len() <= MAX_JOBS, "{name} has more than {MAX_JOBS} jobs");
    let teams = BTreeSet::from_iter(records.iter().map(|it| &it.team)).len();
    ensure!(teams <= MAX_TEAMS, "{name} has {teams} teams, which is more than {MAX_TEAMS}");
    records.sort_by_key(|it| it.submitted);
    let [first, .., last] =
        [records.first(), records.last()].map(|it| it.map(|it| (it.submitted, it.place.clone())));
    let Some(((first, first_place), (last, last_place))) = first.zip(last) else {
        anyhow::bail!("{name} has no job that ran");
    };
    ensure!(
        last.abs_diff(first) <= MAX_TIME.as_secs(),
        "{name}: the job at {last_place} is submitted over 400 days after the one at {first_place}"
    );
    for record in &mut records {
        record.submitted -= first;
    }
    Ok(records)
}
