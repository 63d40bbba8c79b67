//! A real kubelet and containerd, with real containers and cgroups. It needs root and cgroup v1.
//!
//! A kubelet takes over the machine that it runs on, so it gets one of its own. A program runs itself again
//! through [`isolate`]. That copy sees [`is_isolated`], and starts a [`Sandbox`] and a [`RealNode`] in it.
//!
//! A [`VirtualNode`] has cgroup v2, whatever this machine has.

mod cgroups;
mod config;
mod full;
mod image;
mod isolation;
mod tools;
mod virtual_node;

use std::{fs, os::unix::net::UnixStream, path::Path, process::Command, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use serde_json::Value;
use tokio::time::sleep;

use self::tools::Tools;
pub use self::{
    full::FullCluster,
    isolation::{is_isolated, isolate},
    virtual_node::VirtualNode,
};
use crate::{
    binaries::{self, Program},
    credentials::NODE_ADDRESS as ADDRESS,
    error::{During, Error},
    process::{POLL_INTERVAL, Process},
    sandbox::Sandbox,
};

/// The one image that the node has: busybox, which sleeps unless given a command.
pub const IMAGE: &str = "localhost/busybox:local";
/// The certificate that the kubelet signs for itself, and its authority. It names the node but no address.
pub const KUBELET_CA: &str = "/var/lib/kubelet/pki/kubelet.crt";

const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const POD_RESOURCES_SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";
const STARTUP_TIME: Duration = Duration::from_secs(120);

/// A Ready node, with its files at the usual paths. Its containers run until the isolated command ends, so
/// there can be only one.
#[derive(Debug)]
#[must_use = "the kubelet and containerd are killed when this is dropped"]
pub struct RealNode {
    name: String,
    kubelet: Process,
    _containerd: Process,
}

impl RealNode {
    /// Joins the sandbox's cluster. `settings` replace fields of the KubeletConfiguration.
    pub async fn start(
        sandbox: &Sandbox,
        name: &str,
        settings: impl IntoIterator<Item = (&str, Value)>,
    ) -> Result<Self, Error> {
        require_isolation()?;
        let containerd = start_containerd(sandbox, &Tools::find()?).await?;
        write(KUBELET_CONFIG.as_ref(), config::kubelet(settings).to_string())?;
        fs::create_dir_all(config::STATIC_PODS).during("create the directory of static pods")?;
        Ok(Self { name: name.into(), kubelet: start_kubelet(sandbox, name).await?, _containerd: containerd })
    }

    /// Has the kubelet run a pod from a file. Its mirror pod is called `NAME-NODE`.
    pub fn add_static_pod(&self, pod: &Pod) -> Result<(), Error> {
        let name = pod.metadata.name.as_deref().unwrap_or_default();
        // The kubelet ignores hidden files, so it never reads half of one.
        let [draft, path] = [".draft", name].map(|file| Path::new(config::STATIC_PODS).join(file));
        write(&draft, serde_json::json!(pod).to_string())?;
        fs::rename(draft, path).during(format!("add the static pod {name:?}"))
    }

    /// Kills the kubelet. Containers go on running.
    pub fn stop_kubelet(&mut self) {
        self.kubelet.kill();
    }

    /// Starts the kubelet again, on the state that the last one left.
    pub async fn restart_kubelet(&mut self, sandbox: &Sandbox) -> Result<(), Error> {
        self.stop_kubelet();
        self.kubelet = start_kubelet(sandbox, &self.name).await?;
        Ok(())
    }
}

fn require_isolation() -> Result<(), Error> {
    if !is_isolated() {
        return Err(Error::RealNode("namespaces of its own: run this program through `isolate`".into()));
    }
    Ok(())
}

async fn start_containerd(sandbox: &Sandbox, tools: &Tools) -> Result<Process, Error> {
    let settings = sandbox.dir().join("containerd.toml");
    let archive = sandbox.dir().join("image.tar");
    write(&settings, config::containerd(&tools.cni_plugins))?;
    write(&Path::new(config::NETWORKS).join("pods.conflist"), config::network().to_string())?;
    write(&archive, image::archive(&tools.busybox).during("build the node's image")?)?;

    let mut command = Command::new(&tools.containerd);
    command.arg("--config").arg(settings);
    let mut containerd = sandbox.spawn("containerd", command)?;
    containerd.until(STARTUP_TIME, listening(config::CONTAINERD_SOCKET)).await?;
    import_image(sandbox, tools, &archive).await.map(|()| containerd)
}

async fn import_image(sandbox: &Sandbox, tools: &Tools, archive: &Path) -> Result<(), Error> {
    let mut command = Command::new(&tools.ctr);
    command.args(config::IMPORT).arg(archive);
    sandbox.spawn("ctr", command)?.succeeded(STARTUP_TIME).await
}

async fn start_kubelet(sandbox: &Sandbox, name: &str) -> Result<Process, Error> {
    let program = binaries::locate(Program::Kubelet, sandbox.dir(), sandbox.kubeconfig()).await?;
    let mut command = Command::new(program);
    command.args(["--config", KUBELET_CONFIG, "--hostname-override", name, "--node-ip", ADDRESS]);
    command.arg("--kubeconfig").arg(sandbox.kubeconfig());
    let mut kubelet = sandbox.spawn("kubelet", command)?;
    let nodes = Api::<Node>::all(sandbox.client());
    let ready = async {
        // After a restart the Node is still Ready from before.
        listening(POD_RESOURCES_SOCKET).await;
        while !nodes.get(name).await.is_ok_and(is_ready) {
            sleep(4 * POLL_INTERVAL).await;
        }
    };
    kubelet.until(STARTUP_TIME, ready).await?;
    Ok(kubelet)
}

fn is_ready(node: Node) -> bool {
    let mut conditions = node.status.into_iter().flat_map(|status| status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

async fn listening(socket: &str) {
    while UnixStream::connect(socket).is_err() {
        sleep(POLL_INTERVAL).await;
    }
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    let parent = path.parent().map_or(Ok(()), fs::create_dir_all);
    parent.and_then(|()| fs::write(path, contents)).during(format!("write {}", path.display()))
}
