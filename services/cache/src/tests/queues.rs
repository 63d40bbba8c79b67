//! Queues, with the engine as the scheduler and controllers that replace every victim.

mod limits;
mod naming;
mod order;
mod pools;
mod random;
mod taking_back;
mod world;
