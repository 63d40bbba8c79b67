//! Reports as one HTML page, with no script and nothing from outside.

use super::{FIGURES, Figure, Outcome, Report};

/// Okabe and Ito's, which people with any colour vision can tell apart.
const COLOURS: [&str; 7] = ["#999999", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
const WIDTH: f64 = 320.0;
const HEIGHT: f64 = 130.0;

/// A table and plots for each report.
pub fn page(reports: &[Report]) -> String {
    let style = include_str!("page.css");
    let sections = String::from_iter(reports.iter().map(section));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <title>Ullage load test</title><style>{style}</style><h1>Ullage load test</h1>\n{sections}</html>\n"
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn section(report: &Report) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!("<tr>{}\n", String::from_iter(cells.iter().map(|cell| format!("<{tag}>{}", escape(cell)))))
    };
    let rows = String::from_iter(report.table().0.iter().enumerate().map(row));
    let plots = curves(report) + &String::from_iter(FIGURES.iter().filter_map(|figure| bars(report, figure)));
    let [name, totals, remarks] =
        [report.workload.name.clone(), report.workload.totals(), report.remarks().join("\n")]
            .map(|it| escape(&it));
    format!(
        "<h2>{name}</h2><pre>{totals}</pre><table>{rows}</table><pre>{remarks}</pre><div class=plots>{plots}</div>\n"
    )
}

fn coloured(report: &Report) -> impl Iterator<Item = (&Outcome, &'static str)> {
    report.outcomes.iter().zip(COLOURS.into_iter().cycle())
}

fn bars(report: &Report, figure: &Figure) -> Option<String> {
    let most = report
        .outcomes
        .iter()
        .filter_map(|it| figure.value(it))
        .reduce(f64::max)
        .filter(|&most| most > 0.0)?;
    let bar = |(outcome, colour)| {
        let percent = 100.0 * figure.value(outcome)? / most;
        let text = figure.text(outcome);
        Some(format!(
            "<div class=row><span>{}</span>{text}</div><div class=bar style=\"width:{percent:.1}%;background:{colour}\"></div>",
            escape(&outcome.scheduler)
        ))
    };
    let bars = String::from_iter(coloured(report).filter_map(bar));
    Some(format!("<figure><figcaption>{}</figcaption>{bars}</figure>\n", figure.name))
}

fn curves(report: &Report) -> String {
    let curves: Vec<_> =
        coloured(report).filter_map(|(it, colour)| Some((&it.score.as_ref()?.speed.curve, colour))).collect();
    let points = || curves.iter().flat_map(|(curve, _)| curve.iter());
    let seconds = points().map(|it| it.0).fold(0.001, f64::max);
    let pods = points().map(|it| it.1).max().unwrap_or(1);
    let line = |(curve, colour): &(&Vec<(f64, usize)>, &str)| {
        let at = |&(x, y): &(f64, usize)| {
            format!("{:.1},{:.1} ", WIDTH * x / seconds, HEIGHT * (1.0 - y as f64 / pods as f64))
        };
        format!("<polyline stroke=\"{colour}\" points=\"{}\"/>", String::from_iter(curve.iter().map(at)))
    };
    let lines = String::from_iter(curves.iter().map(line));
    let below = HEIGHT + 14.0;
    let key = |(outcome, colour): (&Outcome, &str)| {
        format!("<span><i style=\"background:{colour}\"></i>{}</span>", escape(&outcome.scheduler))
    };
    let legend = String::from_iter(coloured(report).filter(|(it, _)| it.score.is_some()).map(key));
    format!(
        "<figure><figcaption>Pods bound, by seconds from the start</figcaption>\
         <svg role=img viewBox=\"0 -4 {WIDTH} {}\"><path stroke=\"#8886\" d=\"M0 0V{HEIGHT}H{WIDTH}\"/>{lines}\
         <text x=4 y=9>{pods}</text><text y={below}>0</text>\
         <text x={WIDTH} y={below} text-anchor=end>{seconds:.1} s</text></svg>\
         <div class=legend>{legend}</div></figure>\n",
        below + 6.0
    )
}
