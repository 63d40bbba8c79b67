//! The report as one HTML file, with no script and no outside request.

use std::fmt::{self, Formatter};

use super::{
    plot::{self, Escaped},
    report::{GROUPINGS, IDLE_MEANING, RUN_HEADS, Report, time},
};

pub(super) struct Page<'a>(pub(super) &'a Report);

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (report, style) = (self.0, include_str!("page.css"));
        let title = report.title();
        writeln!(
            f,
            r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">"#
        )?;
        writeln!(
            f,
            r#"<meta http-equiv="content-security-policy" content="default-src 'none'; style-src 'unsafe-inline'">"#
        )?;
        writeln!(
            f,
            "<title>Replay of {title}</title><style>{style}</style><main><h1>Replay of {title}</h1><p>{IDLE_MEANING}</p>"
        )?;
        table(f, RUN_HEADS, report.run_rows())?;
        for note in &report.notes {
            writeln!(f, "<p>Note: {}.</p>", Escaped(note))?;
        }
        write!(f, r#"<p id="legend">"#)?;
        for (index, run) in report.runs.iter().enumerate() {
            let line = format!(
                r#"<svg viewBox="0 0 32 8" aria-hidden="true"><polyline class="run-{index}" points="0,4 32,4"/></svg>"#
            );
            write!(f, "<span>{line}{}</span>", Escaped(&run.name))?;
        }
        writeln!(f, "</p>")?;
        let at = |share: f64| time((share * report.period_seconds as f64) as u64);
        plot::lines(
            f,
            "GPUs in use",
            &Vec::from_iter(report.runs.iter().map(|run| &run.gpus_in_use[..])),
            at,
        )?;
        plot::lines(
            f,
            "GPUs that waiting jobs ask for",
            &Vec::from_iter(report.runs.iter().map(|run| &run.gpus_waiting[..])),
            at,
        )?;
        for grouping in GROUPINGS.into_iter().filter(|&it| !report.groups(it).is_empty()) {
            let groups = report.groups(grouping).into_iter();
            let p95s = Vec::from_iter(
                groups
                    .map(|(name, each)| (name, each.iter().map(|it| it.map(|it| it.p95_seconds)).collect())),
            );
            plot::bars(f, &format!("p95 wait by {}", grouping.0.to_lowercase()), &p95s, time)?;
            let (heads, rows) = report.wait_rows(grouping);
            table(f, heads, rows)?;
        }
        writeln!(f, "</main></html>")
    }
}

fn table<const N: usize>(
    f: &mut Formatter<'_>,
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    write!(f, r#"<section tabindex="0"><table><tr>"#)?;
    heads.iter().try_for_each(|head| write!(f, "<th>{head}</th>"))?;
    for row in rows {
        write!(f, "</tr>\n<tr>")?;
        row.iter().try_for_each(|cell| write!(f, "<td>{}</td>", Escaped(cell)))?;
    }
    writeln!(f, "</tr></table></section>")
}
