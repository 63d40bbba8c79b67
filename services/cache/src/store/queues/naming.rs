//! Which queue a pod is in.

use ullage_k8s::{
    Condition,
    group::GroupKind,
    queue::{QUEUE_LABEL, QueueFormat, QueueName},
};
use ullage_model::Name;

use super::{DEFAULT_QUEUE, QueueTree};
use crate::reason::Reason;

impl QueueTree {
    /// The queue for a pod of `namespace`. `names` are its PodGroup's and then its own. A name that is wrong is an
    /// error, and never means the default queue, which may have no limit.
    pub(crate) fn queue_for<'a>(
        &self,
        mut names: impl Iterator<Item = &'a QueueName>,
        namespace: &str,
        scheduler_name: &str,
    ) -> Result<Name, Condition> {
        // scheduler-plugins' quota is for all pods of its namespace, whatever they name.
        if self.has_format(QueueFormat::SchedulerPlugins)
            && let key = QueueFormat::SchedulerPlugins.key(namespace)
            && self.get(&key).is_some()
        {
            return Ok(key);
        }
        let key = match (names.find(|it| self.has_format(it.format)), self.defaults_of(namespace)) {
            (Some(QueueName { format, name }), _) => format.key(name),
            (None, []) => self.default_for(scheduler_name),
            (None, all) => self.only_leaf_of(all, namespace)?,
        };
        if self.get(&key).is_none() {
            return Err(Reason::InvalidQueue.with(self.why_missing(&key)));
        }
        for (above, node) in self.path(&key) {
            if !node.spec.namespaces.is_empty() && !node.spec.namespaces.iter().any(|it| it == namespace) {
                return Err(Reason::InvalidQueue
                    .with(format!("the namespace {namespace} may not use the queue {above}")));
            }
        }
        Ok(key)
    }

    /// Checks that the queue takes pods. One that is closed still takes those of a gang that has started.
    pub(crate) fn check_open(&self, key: &str, has_started: bool) -> Result<(), Condition> {
        let node = self.get(key).ok_or_else(|| Reason::InvalidQueue.with(self.why_missing(key)))?;
        if let Some(problem) = &node.problem {
            return Err(Reason::InvalidQueue.with(format!("the queue {key} is invalid: {problem}")));
        }
        if !node.is_leaf() {
            return Err(Reason::InvalidQueue
                .with(format!("the queue {key} is a parent, and takes no pods; name one below it")));
        }
        if node.spec.is_closed && !has_started {
            return Err(Reason::QueueClosed.with(format!("the queue {key} is closed")));
        }
        Ok(())
    }

    /// A parent may list a namespace so that it can use the queues below.
    fn only_leaf_of(&self, keys: &[Name], namespace: &str) -> Result<Name, Condition> {
        let leaves =
            Vec::from_iter(keys.iter().filter(|key| self.get(key).is_none_or(|node| node.is_leaf())));
        match (leaves.as_slice(), keys) {
            ([first, second, ..], _) => Err(Reason::InvalidQueue.with(format!(
                "the namespace {namespace} has several queues, such as {first} and {second}; name one, as with the label {QUEUE_LABEL}"
            ))),
            ([only], _) => Ok((*only).clone()),
            ([], parents) => Ok(parents.first().cloned().unwrap_or(DEFAULT_QUEUE)),
        }
    }

    fn default_for(&self, scheduler_name: &str) -> Name {
        let format = match scheduler_name {
            name if name == GroupKind::Volcano.scheduler_name() => QueueFormat::Volcano,
            name if name == GroupKind::Kai.scheduler_name() => QueueFormat::Kai,
            _ if self.get(&DEFAULT_QUEUE).is_some_and(|node| node.object.is_some()) => return DEFAULT_QUEUE,
            _ => QueueFormat::Koordinator,
        };
        let key = format.default_name().filter(|_| self.has_format(format)).map(|name| format.key(name));
        key.filter(|key| self.get(key).is_some()).unwrap_or(DEFAULT_QUEUE)
    }
}
