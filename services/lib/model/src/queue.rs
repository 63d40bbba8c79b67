//! What a queue is given.
//!
//! Amounts are [`Resources`]. An amount on a [`NodePool`] has a name of its own, such as `nvidia.com/gpu{gpu=h100}`.

use std::{str::FromStr, sync::Arc};

use crate::{Labels, Name, Node, Resources, resources};

/// A tree of queues has at most this many levels.
pub const MAX_QUEUE_DEPTH: usize = 8;

/// What one queue is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The parent's key. Empty at the top of the tree.
    pub parent: Name,
    /// Lent while idle, and taken back by preemption.
    pub guaranteed: Resources,
    /// Never lent.
    pub reserved: Resources,
    /// A resource that is not listed has no limit.
    pub limit: Resources,
    /// The pools that the amounts above name.
    pub pools: Vec<NodePool>,
    /// Among siblings of one standing, a higher order is served first.
    pub order: i32,
    /// Other queues never preempt its pods.
    pub is_unreclaimable: bool,
    /// Its pods that opt out of preemption must together fit in `guaranteed`.
    pub guarantee_limits_non_preemptible: bool,
    /// What it may preempt other queues' pods for.
    pub preemption: QueuePreemption,
}

/// What a queue may preempt other queues' pods for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueuePreemption {
    /// Nothing.
    Off,
    /// Its guaranteed amounts.
    #[default]
    Guaranteed,
    /// Those, and its share.
    Share,
}

/// As in `--queue-preemption`.
impl FromStr for QueuePreemption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "off" => Ok(Self::Off),
            "guaranteed" => Ok(Self::Guaranteed),
            "share" => Ok(Self::Share),
            _ => Err("expected off, guaranteed or share"),
        }
    }
}

/// The nodes that have some labels. Pools with equal selectors are one pool, whatever their names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodePool {
    /// The pool's name in one queue.
    pub name: Name,
    /// The labels that its nodes have.
    pub node_selector: Labels,
}

impl NodePool {
    /// The pool of the nodes that have `node_selector`.
    pub fn new(name: Name, node_selector: Labels) -> Self {
        Self { name, node_selector }
    }

    /// The name of an amount of `resource` on this pool.
    pub fn amount_name(&self, resource: &str) -> Name {
        let labels = Vec::from_iter(self.node_selector.iter().map(|(key, value)| format!("{key}={value}")));
        format!("{resource}{{{}}}", labels.join(",")).into()
    }

    /// The resource that the amount with this name is of, whether it is on a pool or not.
    pub fn resource_of(amount_name: &str) -> &str {
        resources::without_pool(amount_name)
    }

    /// Whether the amount with this name is on a pool.
    pub fn is_amount_name(name: &str) -> bool {
        name.ends_with('}')
    }

    /// Whether the node is in the pool.
    pub fn contains(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
    }
}

/// A change to [`Queues`](crate::Queues). It is no [`Change`](crate::Change), because that type is released and cannot grow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueChange {
    /// A queue by its key, or `None` if it is gone.
    Queue(Name, Option<Arc<Queue>>),
    /// The share of the queue with this key, in the resources of which it gets less than it asks for.
    Share(Name, Resources),
    /// The queue that the reservation of the unit with this key is charged to.
    Reservation(Name, Option<Name>),
}
