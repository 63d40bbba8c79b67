//! A cluster's nodes and pods, in the layout of Alibaba's cluster-trace-gpu-v2023.

mod summary;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, path::Path};

use serde::Serialize;
use ullage_simulator::table::{self, Columns, Row, quoted};

pub use self::summary::Summary;
use crate::error::Error;

const NODE_COLUMNS: Columns =
    Columns { required: &["sn", "cpu_milli", "memory_mib", "gpu"], optional: &["model"] };
const POD_COLUMNS: Columns = Columns {
    required: &["name", "cpu_milli", "memory_mib", "num_gpu"],
    optional: &["gpu_milli", "gpu_spec"],
};

/// Nodes and pods that the API server will accept. There is at least one of each.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub(crate) nodes: Vec<Node>,
    pub(crate) pods: Vec<Pod>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) size: Size,
    pub(crate) model: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pod {
    pub(crate) name: String,
    pub(crate) size: Size,
    /// The GPU models that it may run on. Empty allows any.
    pub(crate) models: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Size {
    pub(crate) cpu_milli: u64,
    pub(crate) memory_mib: u64,
    pub(crate) gpus: u64,
}

impl Trace {
    /// Reads two CSV files of at most 64 MiB each. Columns are found by name, and others are ignored.
    ///
    /// | File | Required | Optional |
    /// |---|---|---|
    /// | nodes | `sn`, `cpu_milli`, `memory_mib`, `gpu` | `model` |
    /// | pods | `name`, `cpu_milli`, `memory_mib`, `num_gpu` | `gpu_milli`, `gpu_spec` |
    pub fn read(nodes: &Path, pods: &Path) -> Result<Self, Error> {
        let mut node_names = Names::default();
        let mut pod_names = Names::default();
        Ok(Self {
            nodes: table::read(nodes, &NODE_COLUMNS, |row| node(row, &mut node_names))?,
            pods: table::read(pods, &POD_COLUMNS, |row| pod(row, &mut pod_names))?,
        })
    }

    /// The same pods in another order. The names stay where they were, as schedulers may sort by them.
    #[must_use]
    pub fn shuffled(mut self, seed: u64) -> Self {
        let names: Vec<_> = self.pods.iter().map(|pod| pod.name.clone()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut self.pods);
        for (pod, name) in self.pods.iter_mut().zip(names) {
            pod.name = name;
        }
        self
    }

    /// What was read, in totals.
    pub fn summary(&self) -> Summary {
        Summary::new("trace", self.nodes.iter(), self.pods.iter())
    }
}

/// Each pod's `gpu_milli`, which a [`Trace`] rounds up to a whole GPU.
pub(crate) fn shares(pods: &Path) -> Result<Vec<u64>, Error> {
    Ok(table::read(pods, &POD_COLUMNS, share)?)
}

fn share(row: &Row) -> Result<u64, String> {
    if row.text("gpu_milli").is_empty() { Ok(0) } else { row.number("gpu_milli") }
}

fn node(row: &Row, names: &mut Names) -> Result<Node, String> {
    let model = Some(row.text("model")).filter(|model| !model.is_empty());
    Ok(Node {
        name: names.add(row, "sn")?,
        size: size(row, "gpu")?,
        model: model.map(gpu_model).transpose()?,
    })
}

fn pod(row: &Row, names: &mut Names) -> Result<Pod, String> {
    let name = names.add(row, "name")?;
    let mut size = size(row, "num_gpu")?;
    let share = share(row)?;
    if share > 1000 {
        return Err(format!(
            "gpu_milli is {share}, but a share of one GPU is at most 1000; use num_gpu for more"
        ));
    }
    size.gpus = size.gpus.max(share.div_ceil(1000));
    let models = row.text("gpu_spec").split('|').map(str::trim).filter(|model| !model.is_empty());
    let mut models = models.map(gpu_model).collect::<Result<Vec<_>, _>>()?;
    models.sort();
    models.dedup();
    Ok(Pod { name, size, models })
}

fn size(row: &Row, gpu_column: &str) -> Result<Size, String> {
    Ok(Size {
        cpu_milli: row.number("cpu_milli")?,
        memory_mib: row.number("memory_mib")?,
        gpus: row.number(gpu_column)?,
    })
}

/// A model becomes a label's value.
fn gpu_model(text: &str) -> Result<String, String> {
    if text.len() > 63 || !is_word(text, &['-', '_', '.']) {
        let text = quoted(text);
        return Err(format!(
            "{text} cannot be a GPU model: use at most 63 letters, digits, '-', '_' and '.', with a \
             letter or digit at each end"
        ));
    }
    Ok(text.to_owned())
}

/// Whether the text is ASCII letters and digits, with `punctuation` allowed except at the ends.
fn is_word(text: &str, punctuation: &[char]) -> bool {
    !text.is_empty()
        && text.trim_matches(punctuation) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(&c))
}

/// The names in one file so far, each with its line.
#[derive(Default)]
struct Names(HashMap<String, u64>);

impl Names {
    fn add(&mut self, row: &Row, column: &str) -> Result<String, String> {
        let name = row.text(column);
        let is_subdomain = name.len() <= 253
            && !name.contains(char::is_uppercase)
            && name.split('.').all(|part| is_word(part, &['-']));
        if !is_subdomain {
            let name = quoted(name);
            return Err(format!(
                "{column} is {name}, which Kubernetes does not take as a name: use at most 253 \
                 lower-case letters, digits, '-' and '.', with a letter or digit at each end"
            ));
        }
        match self.0.insert(name.to_owned(), row.line) {
            Some(first) => Err(format!("{name} is already on line {first}; each name must be unique")),
            None => Ok(name.to_owned()),
        }
    }
}
