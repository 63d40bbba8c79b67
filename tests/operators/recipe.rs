//! Reads an operator's recipe from the manual.

use anyhow::{Context, Result, bail};
use serde_json::Value;

const MANUAL: &str = include_str!("../../docs/using/jobs.md");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operator {
    Training,
    KubeRay,
    Volcano,
}

impl Operator {
    /// Its directory in `tools`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Training => "training-operator",
            Self::KubeRay => "kuberay",
            Self::Volcano => "volcano",
        }
    }
}

/// A row of the manual's first table, and the section that it links to.
pub(super) struct Recipe {
    pub(super) operator: Operator,
    pub(super) version: &'static str,
    /// The operator's flags, or for Volcano its chart's values.
    pub(super) settings: Vec<&'static str>,
    /// The values of our chart.
    pub(super) values: Vec<&'static str>,
    /// What must exist before the first job.
    pub(super) prerequisites: Vec<Value>,
    /// The YAML of the job `my-job`, of the class `my-priority`.
    pub(super) job: &'static str,
}

impl Recipe {
    pub(super) fn read(operator: Operator, section: &str) -> Result<Self> {
        let link = format!("| [{section}](");
        let row =
            MANUAL.lines().find(|line| line.starts_with(&link)).context("the manual has no such row")?;
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let ["", _, release, settings, values, ""] = cells[..] else {
            bail!("expected four cells in {row}");
        };

        let (_, text) = MANUAL.split_once(&format!("\n## {section}\n")).context("no such section")?;
        let text = text.split("\n## ").next().unwrap_or(text);
        let mut blocks: Vec<_> =
            text.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        let job = blocks.pop().context("the section has no job")?;
        Ok(Self {
            operator,
            version: release.rsplit(' ').next().unwrap_or(release),
            settings: code_spans(settings),
            values: code_spans(values),
            prerequisites: serde_saphyr::from_multiple(&blocks.join("---\n"))?,
            job,
        })
    }
}

fn code_spans(text: &str) -> Vec<&str> {
    text.split('`').skip(1).step_by(2).collect()
}
