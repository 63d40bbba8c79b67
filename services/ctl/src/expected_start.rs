//! When a waiting unit is expected to start, and what must end first.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;
use ullage_engine::{Ending, Forecast};
use ullage_k8s::annotations::EXPECTED_RUNTIME;

use crate::output::{Table, counted, some_of, time_left};

const MAX_SHOWN: usize = 10;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExpectedStart {
    expected_start: Option<Timestamp>,
    /// The jobs that must end first.
    starts_after: Vec<Job>,
    /// Nothing of its priority or below can put the start off.
    #[serde(skip)]
    is_reserved: bool,
    #[serde(skip)]
    is_cut_off: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Job {
    /// `pod NAMESPACE/NAME` or `group NAMESPACE/NAME`.
    job: String,
    end: Option<Timestamp>,
    /// Its end has passed.
    overdue: bool,
}

impl ExpectedStart {
    pub(crate) fn new(forecast: Forecast, is_reserved: bool) -> Self {
        let date = |seconds: Option<i64>| Timestamp::from_second(seconds?).ok();
        let job = |it: &Ending| Job {
            job: it.job.replacen('/', " ", 1),
            end: date(it.end),
            overdue: it.is_overdue,
        };
        let starts_after = forecast.after.iter().map(job).collect();
        Self {
            expected_start: date(forecast.start),
            starts_after,
            is_reserved,
            is_cut_off: forecast.is_cut_off,
        }
    }
}

fn from_now(date: Timestamp) -> String {
    format!(
        "{date} (in {})",
        time_left((date.as_second() - Timestamp::now().as_second()).max(0).unsigned_abs())
    )
}

impl fmt::Display for ExpectedStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unknown = |overdue| {
            Vec::from_iter(
                self.starts_after
                    .iter()
                    .filter(|it| it.end.is_none() && it.overdue == overdue)
                    .map(|it| &it.job),
            )
        };
        match self.expected_start {
            Some(_) if self.starts_after.is_empty() => return Ok(()),
            Some(start) if self.is_reserved => writeln!(
                f,
                "\nExpected start: by {}, on resources that are reserved for it.",
                from_now(start)
            )?,
            Some(start) => {
                writeln!(f, "\nExpected start: {}, unless other units come first.", from_now(start))?
            }
            None if self.is_cut_off => {
                return writeln!(
                    f,
                    "\nExpected start: not known, as too much must happen first to work it out."
                );
            }
            None if self.starts_after.is_empty() => return Ok(()),
            None => writeln!(f, "\nExpected start: not known.")?,
        }
        if !unknown(false).is_empty() {
            writeln!(
                f,
                "No known end: {}. That takes activeDeadlineSeconds or {EXPECTED_RUNTIME}.",
                some_of(&unknown(false))
            )?;
        }
        if !unknown(true).is_empty() {
            writeln!(f, "Past the expected end: {}.", some_of(&unknown(true)))?;
        }
        writeln!(f, "{} must end first:", counted(self.starts_after.len(), "job"))?;
        let last = &self.starts_after[self.starts_after.len().saturating_sub(MAX_SHOWN)..];
        let head =
            if last.len() < self.starts_after.len() { format!("THE LAST {MAX_SHOWN}") } else { "JOB".into() };
        let row = |it: &Job| [it.job.clone(), it.end.map_or("not known".into(), from_now)];
        write!(f, "{}", Table::new([&head, "ENDS"], last.iter().map(row)))
    }
}
