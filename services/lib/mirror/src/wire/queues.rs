//! Queues, and changes to them.

use ullage_model::{Name, NodePool, Queue, QueueChange, QueuePreemption};
use ullage_proto::cache::{self as pb, change::Kind};

use super::{Malformed, Wire};

impl Wire for QueuePreemption {
    type Message = pb::QueuePreemption;

    fn to_wire(&self) -> pb::QueuePreemption {
        match self {
            Self::Guaranteed => pb::QueuePreemption::Guaranteed,
            Self::Share => pb::QueuePreemption::Share,
            _ => pb::QueuePreemption::Unspecified,
        }
    }

    fn from_wire(message: pb::QueuePreemption) -> Result<Self, Malformed> {
        Ok(match message {
            pb::QueuePreemption::Unspecified => Self::Off,
            pb::QueuePreemption::Guaranteed => Self::Guaranteed,
            pb::QueuePreemption::Share => Self::Share,
        })
    }
}

impl Wire for Queue {
    type Message = pb::Queue;

    fn to_wire(&self) -> pb::Queue {
        let pool = |it: &NodePool| pb::NodePool {
            name: it.name.to_wire(),
            node_selector: it.node_selector.to_wire(),
        };
        pb::Queue {
            parent: self.parent.to_wire(),
            guaranteed: self.guaranteed.to_wire(),
            reserved: self.reserved.to_wire(),
            limit: self.limit.to_wire(),
            pools: self.pools.iter().map(pool).collect(),
            order: self.order,
            unreclaimable: self.is_unreclaimable,
            guarantee_limits_non_preemptible: self.guarantee_limits_non_preemptible,
            preemption: self.preemption.to_wire().into(),
        }
    }

    fn from_wire(message: pb::Queue) -> Result<Self, Malformed> {
        let mut queue = Self::default();
        queue.preemption = Wire::from_wire(message.preemption())?;
        queue.parent = message.parent.into();
        queue.guaranteed = Wire::from_wire(message.guaranteed)?;
        queue.reserved = Wire::from_wire(message.reserved)?;
        queue.limit = Wire::from_wire(message.limit)?;
        for pool in message.pools {
            queue.pools.push(NodePool::new(pool.name.into(), Wire::from_wire(pool.node_selector)?));
        }
        queue.order = message.order;
        queue.is_unreclaimable = message.unreclaimable;
        queue.guarantee_limits_non_preemptible = message.guarantee_limits_non_preemptible;
        Ok(queue)
    }
}

impl Wire for QueueChange {
    type Message = pb::Change;

    fn to_wire(&self) -> pb::Change {
        let kind = match self {
            Self::Queue(key, it) => {
                Some(Kind::Queue(pb::QueueChange { key: key.to_wire(), queue: it.to_wire() }))
            }
            Self::Share(key, it) => {
                Some(Kind::QueueShare(pb::QueueShareChange { key: key.to_wire(), share: it.to_wire() }))
            }
            Self::Reservation(unit, queue) => Some(Kind::ReservationQueue(pb::ReservationQueueChange {
                unit: unit.to_wire(),
                queue: queue.to_wire().unwrap_or_default(),
            })),
            _ => None,
        };
        pb::Change { kind }
    }

    fn from_wire(change: pb::Change) -> Result<Self, Malformed> {
        match change.kind {
            Some(Kind::Queue(it)) => Ok(Self::Queue(it.key.into(), Wire::from_wire(it.queue)?)),
            Some(Kind::QueueShare(it)) => Ok(Self::Share(it.key.into(), Wire::from_wire(it.share)?)),
            Some(Kind::ReservationQueue(it)) => Ok(Self::Reservation(
                it.unit.into(),
                Some(Name::from(it.queue)).filter(|key| !key.is_empty()),
            )),
            _ => Err(Malformed("the change is not to the queues")),
        }
    }
}
