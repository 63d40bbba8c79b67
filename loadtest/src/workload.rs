//! What a scheduler is given: nodes, a backlog of pods, and pods that arrive later.

mod file;
pub(crate) mod objects;
pub(crate) mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::file::Adjustments;
use crate::trace::{self, Size, Summary, Trace};

pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const PODS_PER_NODE: usize = 110;

/// Nodes and pods, from a YAML file or a [`Trace`].
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Node>,
    /// The backlog, and then the arrivals in the order that they come.
    pub(crate) pods: Vec<Pod>,
    /// The order of the backlog matters, so its pods are created one at a time.
    pub(crate) is_ordered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) row: trace::Node,
    pub(crate) rack: usize,
    pub(crate) zone: usize,
    pub(crate) reclaimed: Option<Size>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pod {
    pub(crate) row: trace::Pod,
    pub(crate) grouping: Grouping,
    /// The pod's CPU and memory are reclaimed ones.
    pub(crate) is_reclaimed: bool,
    pub(crate) entry: Entry,
}

/// The gang, spread set or queue that a pod belongs to. Each has a name, and a gang's or a set's pods are next to each
/// other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Grouping {
    None,
    /// A gang of this many pods, all in one rack.
    Gang(String, usize),
    /// Even over the zones, and no two on a node.
    Spread(String),
    Queue(String),
}

/// When and how a pod is created.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Entry {
    /// The pod is created with a node.
    Running,
    Backlog,
    /// Both times count from when the backlog has been decided.
    Arrival {
        at: Duration,
        deleted_at: Option<Duration>,
    },
}

impl From<Trace> for Workload {
    fn from(Trace { nodes, pods }: Trace) -> Self {
        let node = |row| Node { row, rack: 0, zone: 0, reclaimed: None };
        let pod = |row| Pod { row, grouping: Grouping::None, is_reclaimed: false, entry: Entry::Backlog };
        let nodes = nodes.into_iter().map(node).collect();
        let pods = pods.into_iter().map(pod).collect();
        Self { name: "trace".into(), nodes, pods, is_ordered: true }
    }
}

impl Workload {
    /// The workload's name and totals.
    pub fn summary(&self) -> Summary {
        let nodes = self.nodes.iter().map(|node| &node.row);
        let pods = self.pods.iter().map(|pod| &pod.row);
        let mut summary = Summary::new(&self.name, nodes, pods);
        let mix = &mut summary.mix;
        for pod in &self.pods {
            mix.in_gangs += usize::from(matches!(pod.grouping, Grouping::Gang(..)));
            match pod.entry {
                Entry::Running => mix.running += 1,
                Entry::Backlog => {}
                Entry::Arrival { at, .. } => {
                    mix.arriving += 1;
                    mix.last_arrival_seconds = at.as_secs_f64();
                }
            }
        }
        summary
    }

    /// The workload has gangs or reclaimed pods, which kube-scheduler knows nothing of.
    pub(crate) fn is_beyond_kube_scheduler(&self) -> bool {
        self.pods.iter().any(|pod| pod.is_reclaimed || matches!(pod.grouping, Grouping::Gang(..)))
    }
}
