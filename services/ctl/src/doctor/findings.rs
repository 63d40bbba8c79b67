//! The results of the checks, as text and as JSON.

use std::fmt;

use serde::Serialize;
use ullage_mesh::clip;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// The state may be intended, or could not be checked.
    Warning,
    #[serde(rename = "fault")]
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

/// The output of `ullage doctor`.
#[derive(Default, Serialize)]
pub(super) struct Findings {
    findings: Vec<Finding>,
}

impl Findings {
    pub(super) fn ok(&mut self, check: &'static str, detail: String) {
        self.findings.push(Finding { check, verdict: Verdict::Ok, detail, remedy: None });
    }

    pub(super) fn warn(&mut self, check: &'static str, detail: String, remedy: &str) {
        self.findings.push(Finding { check, verdict: Verdict::Warning, detail, remedy: Some(remedy.into()) });
    }

    pub(super) fn error(&mut self, check: &'static str, detail: String, remedy: &str) {
        self.findings.push(Finding { check, verdict: Verdict::Error, detail, remedy: Some(remedy.into()) });
    }

    pub(super) fn unchecked(&mut self, check: &'static str, why: impl fmt::Display) {
        self.warn(check, format!("not checked: {why:#}"), "Run this again, as someone who may read that.");
    }

    pub(super) fn error_count(&self) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == Verdict::Error).count()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { check, verdict, detail, remedy } in &self.findings {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Error => "ERROR",
            };
            writeln!(f, "{verdict:7}  {check:10}  {}", clip(detail))?;
            if let Some(remedy) = remedy {
                writeln!(f, "{:19}  {}", "", clip(remedy))?;
            }
        }
        Ok(())
    }
}
