//! ResourceClaims, with the real engine and the real writer against a model of the API server.

mod allocating;
mod api;
mod faults;
mod objects;
mod preempting;
mod world;
