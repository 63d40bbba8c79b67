//! What every service shares: listeners, tower layers, tracing, metrics, TLS and shutdown.
//!
//! A service is an async function of a [`Mesh`], started by [`run`].

#[cfg(not(unix))]
compile_error!("Ullage needs Linux. On Windows, build and run it inside WSL 2.");

mod addr;
mod admin;
mod backoff;
mod client;
mod handle;
mod limits;
mod listen;
mod logs;
mod observe;
mod process;
mod readiness;
mod retry;
mod role;
mod server;
mod tasks;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod trace;

use std::{io, path::PathBuf};

pub use addr::Addr;
pub use backoff::Backoff;
pub use client::{Channel, long_lived};
pub use handle::Mesh;
pub use process::{MeshArgs, run};
pub use readiness::Pending;
pub use retry::Retry;
pub use role::Role;
pub use server::{ResponseStream, Services, latest_values};
pub use text::{causes, clip};
pub use tls::{crypto_provider, require_peer};
pub use trace::Span;

/// The largest gRPC message that any server or client accepts. This is every gRPC library's default.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// Why a service stopped.
pub type Fatal = Box<dyn std::error::Error + Send + Sync>;

/// Why a listener or channel could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address could not be bound.
    #[error("cannot listen on {0}")]
    Listen(Addr, #[source] io::Error),
    /// Plaintext would leave this machine.
    #[error("{0} is not a loopback address or a Unix socket, so it needs mutual TLS: give --tls-dir")]
    NeedsTls(Addr),
    /// A listener without authentication would be open to the network.
    #[error("{0} must be a loopback address or a Unix socket, because this listener is not authenticated")]
    NotLocal(Addr),
    /// A file in `--tls-dir` could not be read.
    #[error("cannot read {0} (--tls-dir holds ca.crt, tls.crt and tls.key)")]
    TlsFile(PathBuf, #[source] io::Error),
    /// The files in `--tls-dir` were not usable.
    #[error("cannot use the certificates in {0}")]
    Certificates(PathBuf, #[source] Fatal),
    /// The address was not usable.
    #[error("cannot set up gRPC for {0}")]
    Transport(Addr, #[source] tonic::transport::Error),
    /// The compiled descriptors were not usable.
    #[error("cannot set up gRPC reflection")]
    Reflection(#[from] tonic_reflection::server::Error),
}
