//! The queue objects, and the tree that they make.

mod naming;
mod tree;

use std::{collections::BTreeMap, sync::Arc};

use ullage_k8s::queue::{QueueFormat, QueueObject};
use ullage_model::{Name, QueuePreemption, Resources};

pub(crate) use self::tree::{DEFAULT_QUEUE, QueueTree, TreeNode};

/// A queue object's format, and its key in that format's watch.
pub(crate) type ObjectKey = (QueueFormat, Name);

/// The cache's flags for queues.
#[derive(Clone, Debug)]
pub(crate) struct QueueSettings {
    pub(crate) formats: Vec<QueueFormat>,
    pub(crate) preemption: QueuePreemption,
    pub(crate) usage_half_life: Option<std::time::Duration>,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            formats: vec![QueueFormat::Ullage],
            preemption: QueuePreemption::default(),
            usage_half_life: None,
        }
    }
}

/// The tree is built again for a batch of changes, since every pod's queue may depend on any object.
#[derive(Default)]
pub(crate) struct QueueStore {
    settings: QueueSettings,
    objects: BTreeMap<ObjectKey, Arc<QueueObject>>,
    tree: QueueTree,
    is_tree_stale: bool,
    version: u64,
}

impl QueueStore {
    pub(crate) fn settings(&self) -> &QueueSettings {
        &self.settings
    }

    pub(crate) fn set_settings(&mut self, settings: QueueSettings) {
        self.settings = settings;
        self.is_tree_stale = !self.objects.is_empty();
    }

    pub(crate) fn tree(&self) -> &QueueTree {
        &self.tree
    }

    /// The object of the queue with this key in the tree.
    pub(crate) fn object(&self, key: &str) -> Option<&Arc<QueueObject>> {
        self.objects.get(self.tree.get(key)?.object.as_ref()?)
    }

    /// With those that are not in the tree.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Arc<QueueObject>> {
        self.objects.values()
    }

    /// Changes with the tree and with any object, even in its status.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn set(&mut self, key: ObjectKey, object: Option<QueueObject>) {
        fn counts(object: &QueueObject) -> impl PartialEq {
            (&object.spec, &object.problem, object.created)
        }
        self.is_tree_stale |= self.objects.get(&key).map(|it| counts(it)) != object.as_ref().map(counts);
        self.version += 1;
        match object {
            Some(object) => self.objects.insert(key, object.into()),
            None => self.objects.remove(&key),
        };
    }

    /// Whether an object's spec has changed since the tree was built.
    pub(crate) fn is_tree_stale(&self) -> bool {
        self.is_tree_stale
    }

    /// Amounts that are larger than `capacity` are marked. It is `None` if it is not known yet.
    pub(crate) fn build_tree(&mut self, capacity: Option<&Resources>) {
        self.tree = QueueTree::new(&self.objects, self.settings.preemption, capacity);
        self.is_tree_stale = false;
        self.version += 1;
    }
}
