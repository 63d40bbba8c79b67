//! Plots as SVG. A run has the class `run-N`, which the page's style gives a colour and a dash.

use std::fmt::{self, Formatter};

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 220.0;
/// The room for the axes' labels.
const LEFT: f64 = 56.0;
const BELOW: f64 = 24.0;
const ABOVE: f64 = 10.0;
const TICKS: u32 = 4;
const BAR_LEFT: f64 = 170.0;
const BAR_HEIGHT: f64 = 15.0;

/// Text that stays text in HTML.
pub(super) struct Escaped<'a>(pub(super) &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&html_escape::encode_safe(&ullage_mesh::clip(self.0)))
    }
}

/// One line for each run, from zero to the time that `at` names for a share of 1.
pub(super) fn lines(
    f: &mut Formatter<'_>,
    title: &str,
    runs: &[&[f64]],
    at: impl Fn(f64) -> String,
) -> fmt::Result {
    let highest = runs.iter().copied().flatten().copied().fold(1.0, f64::max);
    let step = round_up(highest / f64::from(TICKS));
    let y = |value: f64| ABOVE + HEIGHT * (1.0 - value / (step * f64::from(TICKS)));
    begin(f, title, ABOVE + HEIGHT + BELOW)?;
    for tick in (0..=TICKS).map(f64::from) {
        let (share, value) = (tick / f64::from(TICKS), tick * step);
        let anchor = if share < 1.0 { "middle" } else { "end" };
        write!(
            f,
            r#"<path class="grid" d="M{LEFT} {0:.1}H{WIDTH}"/><text x="{1}" y="{0:.1}" dy="4" text-anchor="end">{value}</text>"#,
            y(value),
            LEFT - 8.0
        )?;
        write!(
            f,
            r#"<text x="{:.1}" y="{}" text-anchor="{anchor}">{}</text>"#,
            LEFT + share * (WIDTH - LEFT),
            ABOVE + HEIGHT + BELOW - 4.0,
            at(share)
        )?;
    }
    for (index, values) in runs.iter().enumerate().rev() {
        write!(f, r#"<polyline class="run-{index}" points=""#)?;
        for (point, value) in values.iter().enumerate() {
            write!(
                f,
                "{:.1},{:.1} ",
                LEFT + (point as f64 + 0.5) / values.len() as f64 * (WIDTH - LEFT),
                y(*value)
            )?;
        }
        write!(f, r#""/>"#)?;
    }
    writeln!(f, "</svg>")
}

/// For each group, a bar for each run that has a value. `label` names a value.
pub(super) fn bars(
    f: &mut Formatter<'_>,
    title: &str,
    groups: &[(&str, Vec<Option<u64>>)],
    label: fn(u64) -> String,
) -> fmt::Result {
    let highest = groups.iter().flat_map(|(_, values)| values).flatten().fold(1, |a, &b| a.max(b));
    let group_height = (groups.first().map_or(0, |it| it.1.len()) as f64 + 0.7) * BAR_HEIGHT;
    begin(f, title, groups.len() as f64 * group_height)?;
    for (row, (name, values)) in groups.iter().enumerate() {
        let top = row as f64 * group_height;
        write!(
            f,
            r#"<text x="{}" y="{top:.1}" dy="12" text-anchor="end">{}</text>"#,
            BAR_LEFT - 8.0,
            Escaped(&format!("{name:.22}"))
        )?;
        for (index, value) in values.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?)))
        {
            let (y, width) = (
                top + index as f64 * BAR_HEIGHT,
                1.0 + value as f64 / highest as f64 * (WIDTH - BAR_LEFT - LEFT),
            );
            write!(
                f,
                r#"<rect class="run-{index}" x="{BAR_LEFT}" y="{y:.1}" width="{width:.1}" height="{}"/>"#,
                BAR_HEIGHT - 2.0
            )?;
            write!(
                f,
                r#"<text x="{:.1}" y="{y:.1}" dy="11">{}</text>"#,
                BAR_LEFT + width + 6.0,
                label(value)
            )?;
        }
    }
    writeln!(f, "</svg>")
}

fn begin(f: &mut Formatter<'_>, title: &str, height: f64) -> fmt::Result {
    write!(f, r#"<h2>{title}</h2><svg role="img" aria-label="{title}" viewBox="0 0 {WIDTH} {height:.0}">"#)
}

/// The next whole number that has one digit, or two if the second is 5, before its zeros.
fn round_up(value: f64) -> f64 {
    let unit = (10_f64.powf(value.log10().floor()) / 2.0).ceil();
    (value / unit).ceil() * unit
}
