//! A network that has only loopback, for programs that cannot be told to listen on nothing else.
//!
//! A program runs itself again through [`isolate`]. That copy sees [`is_isolated`], and starts a
//! [`Sandbox`](crate::Sandbox). It needs `unshare`, `mount`, `ip` and user namespaces.

use std::{
    env, fs,
    process::{Command, ExitStatus},
};

use crate::{
    binaries::{self, Program},
    error::{During, Error},
    process_scope::{self, ProcessScope},
};

const OWN_NETWORK: &str = "/proc/self/ns/net";
/// Tells the copy which network it has left.
const OUTER_NETWORK: &str = "ULLAGE_SANDBOX_OUTER_NETWORK";

const PROGRAMS: [Program; 5] =
    [Program::Etcd, Program::ApiServer, Program::ControllerManager, Program::Scheduler, Program::Kubectl];

/// Takes the private directory, then the command.
const INIT: &str = r#"set -e
ip link set lo up
mount --types tmpfs --options X-mount.mkdir ullage "$1"
shift
exec "$@""#;

/// Whether this process runs under [`isolate`].
pub fn is_isolated() -> bool {
    match (env::var_os(OUTER_NETWORK), fs::read_link(OWN_NETWORK)) {
        (Some(outer), Ok(own)) => own.as_os_str() != outer,
        _ => false,
    }
}

/// Runs a command to its end, with this process's standard output and error, in a network with no way in or out.
/// It sees an empty directory of its own at `private_dir`, which is created if it is missing.
pub async fn isolate(command: &Command, private_dir: &str) -> Result<ExitStatus, Error> {
    let process_scope = ProcessScope::new()?;
    // Nothing can be installed from inside.
    for program in PROGRAMS {
        binaries::locate(program, process_scope.dir(), &process_scope.dir().join("kubeconfig")).await?;
    }
    let mut wrapper = Command::new("unshare");
    wrapper.args(["--map-root-user", "--net", "--mount", "--propagation", "private"]);
    wrapper.args(["/bin/sh", "-c", INIT, "ullage-network", private_dir]);
    process_scope::wrap(&mut wrapper, command);
    wrapper.env(OUTER_NETWORK, fs::read_link(OWN_NETWORK).during(format!("read {OWN_NETWORK}"))?);
    process_scope.run(wrapper).await.during("start unshare, which makes the private network")
}
