//! The leader's part in queues. The rules are the model's, the tree is in the [store](crate::store), and the order of
//! waiting units is in the [scheduling queue](crate::queue).

pub(crate) mod backlog;
mod division;
pub(crate) mod membership;
pub(crate) mod observer;
pub(crate) mod samples;
pub(crate) mod shares;
pub(crate) mod statuses;
pub(crate) mod take_backs;
pub(crate) mod tally;
