//! The rules of queues: what a unit asks of its own, what refuses that, and what it may take back from others.
//!
//! They read the cluster's [`Queues`](crate::Queues), so the cache checks a decision by the rules that it was made
//! with. With no queue, none of them applies.

mod limits;
mod request;
mod standing;
mod take_back;

pub(crate) use self::limits::PoolLimits;
pub use self::{
    limits::{Horizon, LimitKind, OverLimit},
    request::QueueRequest,
    standing::{QueueRank, Standing, UsableReservations},
    take_back::{Losses, TakeBack},
};
