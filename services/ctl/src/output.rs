//! Tables and JSON.

use std::{collections::BTreeMap, fmt};

use anyhow::Result;
use serde::Serialize;
use ullage_mesh::clip;
use ullage_model::{
    NodePool, Resources,
    resources::is_device_class,
    resources::{BATCH_MEMORY, CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU},
};
use ullage_proto::cache::Resource;

/// Amounts by resource name. CPU is in millicores.
pub(crate) type Amounts = BTreeMap<String, i64>;

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Output {
    /// How to print the answer
    #[arg(short, long, env = "ULLAGE_OUTPUT", value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Output {
    pub(crate) fn print(self, answer: &(impl fmt::Display + Serialize)) -> Result<()> {
        match self.output {
            Format::Table => try_println!("{}", answer.to_string().trim_end()),
            Format::Json => try_println!("{}", serde_json::to_string_pretty(answer)?),
        }
        Ok(())
    }
}

/// Aligned columns. Cells are clipped and stripped of control characters, because they may hold untrusted text.
pub(crate) struct Table(Vec<Vec<String>>);

impl Table {
    pub(crate) fn new<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self::of_rows(heads.map(String::from).into(), rows.into_iter().map(Vec::from))
    }

    pub(crate) fn of_rows(heads: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let clipped = |row: Vec<String>| row.iter().map(|cell| clip(cell)).collect();
        Self([heads].into_iter().chain(rows).map(clipped).collect())
    }

    /// The rows, to stand below those of an earlier table with these `widths`. If there was none, the heads too.
    pub(crate) fn continued(&self, widths: &mut Option<Vec<usize>>) -> String {
        let rows = self.0.iter().skip(widths.is_some().into());
        let widths = widths.get_or_insert_with(|| vec![0; self.0[0].len()]);
        for (column, cell) in rows.clone().flat_map(|row| row.iter().enumerate()) {
            widths[column] = widths[column].max(cell.chars().count());
        }
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&*widths).map(|(cell, width)| format!("{cell:width$}  "));
            format!("{}\n", String::from_iter(cells).trim_end())
        };
        rows.map(line).collect()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.continued(&mut None))
    }
}

pub(crate) fn amounts(resources: &[Resource]) -> Amounts {
    resources.iter().map(|it| (it.name.clone(), it.amount)).collect()
}

pub(crate) fn amounts_of(resources: &Resources) -> Amounts {
    resources.iter().map(|(name, amount)| (name.to_string(), amount)).collect()
}

/// Cores for CPU, devices for a class, and binary units to one decimal for bytes.
pub(crate) fn quantity(resource: &str, amount: i64) -> String {
    let resource = NodePool::resource_of(resource);
    let is_bytes = [MEMORY, RECLAIMED_MEMORY, BATCH_MEMORY, "ephemeral-storage"].contains(&resource)
        || resource.starts_with("hugepages-");
    let units = [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")];
    if is_bytes && let Some((shift, unit)) = units.into_iter().find(|(shift, _)| amount >> shift > 0) {
        format!("{}{unit}", (amount as f64 * 10.0 / 2f64.powi(shift)).round() / 10.0)
    } else if [CPU, RECLAIMED_MILLICPU].contains(&resource) || is_device_class(resource) {
        (amount as f64 / 1000.0).to_string()
    } else {
        amount.to_string()
    }
}

/// `2 cpu, 1Gi memory`.
pub(crate) fn listed_amounts<'a>(amounts: impl Iterator<Item = (&'a String, &'a i64)>) -> String {
    Vec::from_iter(amounts.map(|(name, &amount)| format!("{} {}", quantity(name, amount), noun(name))))
        .join(", ")
}

/// What a resource is called in a sentence.
pub(crate) fn noun(resource: &str) -> &str {
    match resource {
        RECLAIMED_MILLICPU => "reclaimed cpu",
        RECLAIMED_MEMORY => "reclaimed memory",
        other => other,
    }
}

pub(crate) fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Like [`age`], with the minutes of a few hours, and the hours of a few days.
pub(crate) fn time_left(seconds: u64) -> String {
    match seconds {
        ..7200 => age(seconds),
        7200..172_800 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// `1 pod`, `2 pods`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few of `names`, and how many more there are.
pub(crate) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 5;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| clip(name.as_ref()))).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_and_stay_text() {
        let table = Table::new(["A", "B"], [["é\u{1b}[2J".into(), "x\ny".into()]]);
        assert_eq!(table.to_string(), "A      B\né [2J  x y\n");
    }

    #[test]
    fn amounts_are_in_familiar_units() {
        let all = [(CPU, 1500), (RECLAIMED_MILLICPU, 100), (MEMORY, 3 << 29), (MEMORY, 0), ("x/gpu", 2048)];
        assert_eq!(all.map(|(name, amount)| quantity(name, amount)), ["1.5", "0.1", "1.5Gi", "0", "2048"]);
    }
}
