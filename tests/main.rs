//! End-to-end tests: real processes, real sockets and a real API server.
//!
//! They are one binary because linking is slow. Tests in `shared` form a tier of their own.

#![cfg(test)]

mod commands;
mod failover;
mod harness;
mod informer;
mod node_path;
mod scheduling;
mod services;
mod shared;
mod tls;
mod tracing;
