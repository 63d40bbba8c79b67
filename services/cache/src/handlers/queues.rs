//! The handlers of queue objects.

use tokio::time::Instant;
use ullage_k8s::queue::{InFormat, QueueFormat};
use ullage_model::Name;

use super::Handler;
use crate::{objects::Objects, store::NeededBy};

/// The queue objects of the format at this index.
pub(crate) struct Queues<const INDEX: usize>;

impl<const INDEX: usize> Handler for Queues<INDEX> {
    type Object = InFormat<INDEX>;
    const NAME: &'static str = QueueFormat::ALL[INDEX].crd_name();
    const NEEDED_BY: NeededBy = NeededBy::Queues(QueueFormat::ALL[INDEX]);
    const QUEUE_FORMAT: Option<QueueFormat> = Some(QueueFormat::ALL[INDEX]);

    fn add(objects: &mut Objects, InFormat(object): InFormat<INDEX>, _: Instant) {
        let key = format!("{}/{}", object.namespace, object.name).into();
        objects.store.queues_mut().set((QueueFormat::ALL[INDEX], key), Some(object));
    }

    fn delete(objects: &mut Objects, key: Name, _: Instant) {
        objects.store.queues_mut().set((QueueFormat::ALL[INDEX], key), None);
    }
}
