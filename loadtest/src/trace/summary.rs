//! What a workload comes to, as a report's heading.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use crate::trace::{Node, Pod, Size};

/// The totals of a workload: what its nodes offer, and what its pods ask for.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub(crate) name: String,
    nodes: Totals,
    pods: Totals,
    #[serde(flatten)]
    pub(crate) mix: Mix,
}

/// The pods that are not simply lone ones in the backlog.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Mix {
    pub(crate) running: usize,
    pub(crate) in_gangs: usize,
    pub(crate) arriving: usize,
    pub(crate) last_arrival_seconds: f64,
}

impl Mix {
    fn line(&self) -> Option<String> {
        let arrive = format!("arrive over {:.0} s", self.last_arrival_seconds);
        let parts =
            [(self.running, "run already"), (self.in_gangs, "are in gangs"), (self.arriving, &arrive)];
        let parts =
            parts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        let parts = Vec::from_iter(parts).join(", ");
        (!parts.is_empty()).then(|| format!("Of those, {parts}"))
    }
}

impl Summary {
    pub(crate) fn new<'a>(
        name: &str,
        nodes: impl Iterator<Item = &'a Node>,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> Self {
        Self {
            name: name.into(),
            nodes: Totals::of(nodes.map(|node| (node.size, node.model.as_slice()))),
            pods: Totals::of(pods.map(|pod| (pod.size, pod.models.as_slice()))),
            mix: Mix::default(),
        }
    }

    /// A line for the nodes, and one or two for the pods.
    pub(crate) fn totals(&self) -> String {
        let totals = [self.nodes.line("nodes offer"), self.pods.line("pods ask for")];
        Vec::from_iter(totals.into_iter().chain(self.mix.line())).join("\n")
    }
}

#[derive(Clone, Debug, Default, Serialize)]
struct Totals {
    count: usize,
    #[serde(flatten)]
    size: Size,
    /// How many name each GPU model.
    models: BTreeMap<String, usize>,
}

impl Totals {
    fn of<'a>(rows: impl Iterator<Item = (Size, &'a [String])>) -> Self {
        let mut totals = Self::default();
        for (size, models) in rows {
            totals.count += 1;
            totals.size.cpu_milli += size.cpu_milli;
            totals.size.memory_mib += size.memory_mib;
            totals.size.gpus += size.gpus;
            for model in models {
                *totals.models.entry(model.clone()).or_default() += 1;
            }
        }
        totals
    }

    fn line(&self, what: &str) -> String {
        let Self { count, size: Size { cpu_milli, memory_mib, gpus }, models } = self;
        let models = Vec::from_iter(models.iter().map(|(model, count)| format!("{count} with {model}")));
        let models = if models.is_empty() { String::new() } else { format!(" ({})", models.join(", ")) };
        format!(
            "{count} {what} {} CPUs, {memory_mib} MiB and {gpus} GPUs{models}",
            *cpu_milli as f64 / 1000.0
        )
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}:\n{}", self.name, self.totals())
    }
}
