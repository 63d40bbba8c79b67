//! How each queue is doing, for people and for the queues' own objects.

use foldhash::HashMap;
use prost::Message;
use ullage_k8s::queue::QueueFormat;
use ullage_mesh::clip;
use ullage_mirror::Wire;
use ullage_model::{Name, Queues, Resources};
use ullage_proto::cache::{ListQueuesResponse, QueueStatus};

use super::{
    backlog::QueueBacklog,
    shares::{Division, PastUse},
};
use crate::{
    feed::BATCH_BYTES,
    store::{QueueSettings, QueueTree, TreeNode},
};

/// By key. `waiting` has the leaves' backlogs.
pub(crate) fn all(
    tree: &QueueTree,
    queues: &Queues,
    waiting: &HashMap<Name, QueueBacklog>,
    past_use: PastUse,
) -> Vec<QueueStatus> {
    let division = Division::new(tree, queues, waiting, past_use);
    let mut below = HashMap::<&Name, QueueBacklog>::default();
    for (leaf, backlog) in waiting {
        for (key, _) in tree.path(leaf) {
            let sum = below.entry(key).or_default();
            *sum = QueueBacklog {
                amounts: sum.amounts.plus(&backlog.amounts),
                units: sum.units + backlog.units,
                pods: sum.pods + backlog.pods,
            };
        }
    }
    let capacity = queues.capacity();
    let overbooked = overbooked(tree, &capacity);
    let status = |(key, node): (&Name, &TreeNode)| {
        let (usage, backlog) = (queues.usage(key), below.remove(key).unwrap_or_default());
        let mut warnings = node.warnings.clone();
        let shrunk = overbooked.filter(|name, _| guarantee(node).get(name) > Some(0));
        if node.queue.parent.is_empty() && !shrunk.is_empty() {
            warnings.push(format!(
                "the top queues' guarantees add up to more than the cluster has ({shrunk}), and shrink in proportion"
            ));
        }
        // Other projects' formats have limits that their users did not write.
        let unknown = node
            .queue
            .limit
            .filter(|name, _| node.format == QueueFormat::Ullage && capacity.get(name).is_none());
        if !unknown.is_empty() {
            warnings.push(format!("it has a limit on what no ready node offers ({unknown})"));
        }
        QueueStatus {
            key: key.to_wire(),
            queue: Some(node.queue.to_wire()),
            children: node.children.to_wire(),
            implicit: node.object.is_none(),
            weight: node.spec.weight,
            used: usage.used.to_wire(),
            allocated: usage.allocated.to_wire(),
            non_preemptible: usage.non_preemptible.to_wire(),
            waiting: backlog.amounts.to_wire(),
            share: division.share(key).to_wire(),
            waiting_units: backlog.units as u32,
            waiting_pods: backlog.pods as u32,
            running_pods: usage.running_pods as u32,
            problem: node.problem.as_deref().map(clip).unwrap_or_default(),
            warnings: warnings.iter().map(|it| clip(it)).collect(),
            closed: node.spec.is_closed,
            namespaces: node.spec.namespaces.to_wire(),
            min_runtime_seconds: node.min_runtimes()[0].as_secs(),
            ..QueueStatus::default()
        }
    };
    tree.iter().map(status).collect()
}

/// As many of `all` as fit in one message, from the first whose key is after `after`.
pub(crate) fn page(
    all: Vec<QueueStatus>,
    after: &str,
    settings: &QueueSettings,
    queues: &Queues,
) -> ListQueuesResponse {
    let mut response = ListQueuesResponse {
        capacity: queues.capacity().to_wire(),
        formats: settings.formats.iter().map(ToString::to_string).collect(),
        usage_half_life_seconds: settings.usage_half_life.unwrap_or_default().as_secs(),
        preemption: settings.preemption.to_wire().into(),
        ..ListQueuesResponse::default()
    };
    let mut bytes = 0;
    for status in all.into_iter().filter(|status| status.key.as_str() > after) {
        if let Some(last) = response.queues.last().filter(|_| bytes >= BATCH_BYTES) {
            response.next_page_token.clone_from(&last.key);
            break;
        }
        bytes += status.encoded_len();
        response.queues.push(status);
    }
    response
}

/// A reserved amount is guaranteed too.
fn guarantee(node: &TreeNode) -> Resources {
    node.queue.guaranteed.max(&node.queue.reserved)
}

/// The sums of the top queues' guarantees that are more than `capacity`. An oversized one has a warning of its own.
fn overbooked(tree: &QueueTree, capacity: &Resources) -> Resources {
    let top = tree.children("").iter().filter_map(|key| tree.get(key));
    let sane =
        Vec::from_iter(top.map(|node| guarantee(node).filter(|name, _| node.oversized.get(name).is_none())));
    Resources::total(&sane).filter(|name, sum| sum > capacity.get(name).unwrap_or(0))
}
