//! A real Kubernetes control plane on this machine, with simulated kubelets.
//!
//! [`Sandbox::start`] runs etcd and kube-apiserver without root, in a private directory. They, and
//! whatever [`Sandbox::spawn`] starts, are gone when the owner drops the sandbox, exits or is killed.
//! The user's own kubeconfig is never read. As root, [`real_node`] adds a real kubelet.
//!
//! Each program is taken from `KUBEBUILDER_ASSETS` or `PATH` if it is recent enough. Otherwise a pinned
//! version is installed once into `$XDG_CACHE_HOME/ullage` (by default `~/.cache/ullage`): from
//! conda-forge if micromamba, mamba or conda is on `PATH`, else from its project's official release.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `ULLAGE_SANDBOX_NO_CONDA` | If not empty, use the official releases even where conda is at hand |
//! | `ULLAGE_SANDBOX_KUBERNETES_MIRROR` | Replaces `https://dl.k8s.io/release` |
//! | `ULLAGE_SANDBOX_ETCD_MIRROR` | Replaces `https://github.com/etcd-io/etcd/releases/download` |

mod binaries;
mod collector;
mod control_plane;
mod crds;
mod credentials;
mod deprecated;
mod error;
mod kubelet;
mod os;
mod port;
#[cfg(target_os = "linux")]
pub mod private_network;
mod process;
mod process_scope;
#[cfg(target_os = "linux")]
pub mod real_node;
mod sandbox;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use collector::{Collector, Span};
pub use error::Error;
pub use kubelet::{Kubelets, RUN_TIME_ANNOTATION, SimulatedNode};
pub use port::free_port;
pub use process::Process;
pub use sandbox::{DEVICE_GATES, Options, Sandbox};

/// Prints a line to standard error. Where that is closed `eprintln!` would panic, and skip the cleaning up.
#[macro_export]
macro_rules! try_eprintln {
    ($($arguments:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($arguments)*);
    }};
}

/// Lower-case hexadecimal, as tokens, checksums and trace ids are written.
fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
