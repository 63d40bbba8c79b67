//! A kubelet on a distribution's kernel, with cgroup v2 and the systemd driver, in an emulated machine.
//!
//! The machine runs this machine's own programs, whose files it can only read. The control plane stays outside, because
//! emulation is some ten times slower.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::sleep,
};

use super::{
    ADDRESS as HOST_ADDRESS, KUBELET_CONFIG, config, image, is_ready,
    tools::{Tools, on_path},
    write,
};
use crate::{
    binaries::{self, Program},
    error::{During, Error},
    process::{POLL_INTERVAL, Process},
    sandbox::Sandbox,
};

/// The emulator turns [`HOST_ADDRESS`] into this machine's loopback.
const NETWORK: &str = "192.0.2.0/24";
const ADDRESS: &str = "192.0.2.15";
const PATIENCE: Duration = Duration::from_secs(300);
/// In the order in which they are loaded. A kernel may have some built in.
const MODULES: &str = "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover \
                       virtio_net netfs fscache 9pnet 9pnet_virtio 9p";
/// Takes the kernel's directory, the initial file system's, and the modules.
const PACK: &str = r#"set -e
cd "$2"; mkdir modules; chmod +x init busybox; cp "$1"/boot/vmlinuz-* ../vmlinuz
n=10; for name in $3; do n=$((n + 1)); find "$1" -name "$name.ko" -exec cp {} modules/$n.ko ';'; done
find . | ./busybox cpio -o -H newc >../initramfs"#;

/// A Ready node with two CPUs and 1.5 GiB. Its pods must use the host's network.
#[derive(Debug)]
#[must_use = "the machine is stopped when this is dropped"]
pub struct VirtualNode {
    emulator: Process,
    serial: BufReader<UnixStream>,
    /// The sandbox's directory, which the machine has at the same path.
    dir: PathBuf,
}

impl VirtualNode {
    /// Boots the kernel of the Debian package that is unpacked in `kernel`, and joins the sandbox's cluster. `settings`
    /// replace fields of the KubeletConfiguration.
    pub async fn start(
        sandbox: &Sandbox,
        name: &str,
        kernel: &Path,
        settings: impl IntoIterator<Item = (&str, Value)>,
    ) -> Result<Self, Error> {
        let tools = Tools::find()?;
        let mut node = Self::boot(sandbox, kernel, &tools).await?;
        let dir = sandbox.dir();
        let kubeconfig = fs::read_to_string(sandbox.kubeconfig()).during("read the sandbox's kubeconfig")?;
        let own = [("cgroupDriver", json!("systemd")), ("failCgroupV1", json!(true))];
        write(&node.kubeconfig(), kubeconfig.replace("127.0.0.1", HOST_ADDRESS))?;
        write(&dir.join("containerd.toml"), config::containerd(&tools.cni_plugins) + config::SYSTEMD_DRIVER)?;
        write(&dir.join("image.tar"), image::archive(&tools.busybox).during("build the node's image")?)?;
        write(&dir.join("pods.conflist"), config::network().to_string())?;
        write(&dir.join("config.yaml"), config::kubelet(own.into_iter().chain(settings)).to_string())?;

        let kubelet = binaries::locate(Program::Kubelet, dir, sandbox.kubeconfig()).await?;
        let [kubelet, containerd, ctr, shared, kubeconfig] =
            [&kubelet, &tools.containerd, &tools.ctr, dir, &node.kubeconfig()]
                .map(|path| path.display().to_string());
        let (networks, static_pods, import) =
            (config::NETWORKS, config::STATIC_PODS, config::IMPORT.join(" "));
        node.run(&format!(
            "cd '{shared}'; mkdir -p {networks} {static_pods} /var/lib/kubelet; cp pods.conflist {networks}; cp config.yaml {KUBELET_CONFIG}"
        ))
        .await?;
        node.start_service("containerd", &format!("'{containerd}' --config '{shared}/containerd.toml'"))
            .await?;
        node.run(&format!(
            "until [ -e {} ]; do sleep 0.5; done; '{ctr}' {import} '{shared}/image.tar'",
            config::CONTAINERD_SOCKET
        ))
        .await?;
        let flags = format!(
            "--config {KUBELET_CONFIG} --hostname-override {name} --node-ip {ADDRESS} --kubeconfig '{kubeconfig}'"
        );
        node.start_service("kubelet", &format!("'{kubelet}' {flags}")).await?;
        let nodes = Api::<Node>::all(sandbox.client());
        let ready = async {
            while !nodes.get(name).await.is_ok_and(is_ready) {
                sleep(10 * POLL_INTERVAL).await;
            }
        };
        node.emulator.until(PATIENCE, ready).await?;
        Ok(node)
    }

    async fn boot(sandbox: &Sandbox, kernel: &Path, tools: &Tools) -> Result<Self, Error> {
        let dir = sandbox.dir();
        write(&dir.join("initial/init"), include_str!("virtual_node/init.sh"))?;
        write(&dir.join("initial/busybox"), &tools.busybox)?;
        let mut pack = Command::new("/bin/sh");
        pack.args(["-c", PACK, "pack"]).arg(kernel).arg(dir.join("initial")).arg(MODULES);
        sandbox.spawn("pack", pack)?.succeeded(PATIENCE).await?;

        let mut command = Command::new(on_path("qemu-system-x86_64", "qemu-system-x86")?);
        command.current_dir(dir).args([
            "-nodefaults",
            "-no-reboot",
            "-display",
            "none",
            "-accel",
            "tcg",
            "-smp",
            "2",
            "-m",
            "1536",
        ]);
        command.args(["-kernel", "vmlinuz", "-initrd", "initramfs", "-append"]);
        command.arg(format!(
            "console=ttyS0 quiet panic=-1 mitigations=off ADDRESS={ADDRESS} SHARED={}",
            dir.display()
        ));
        command.args(["-serial", "file:console.log", "-serial", "unix:serial.sock,server=on"]);
        command
            .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
        command.args(["-virtfs", "local,path=.,mount_tag=shared,security_model=none"]);
        command
            .arg("-nic")
            .arg(format!("user,model=virtio-net-pci,ipv6=off,net={NETWORK},host={HOST_ADDRESS}"));
        let mut emulator = sandbox.spawn("qemu", command)?;
        let connecting = async {
            loop {
                match UnixStream::connect(dir.join("serial.sock")).await {
                    Ok(stream) => break BufReader::new(stream),
                    Err(_) => sleep(POLL_INTERVAL).await,
                }
            }
        };
        let serial = emulator.until(PATIENCE, connecting).await?;
        let mut node = Self { emulator, serial, dir: dir.into() };
        node.read_line().await?;
        Ok(node)
    }

    /// The administrator's kubeconfig, for programs in the machine.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("virtual.kubeconfig")
    }

    /// Runs a shell script in the machine, and returns its output. It is an error if a command fails.
    pub async fn run(&mut self, script: &str) -> Result<String, Error> {
        let path = self.dir.join("script");
        write(&path, script)?;
        self.serial
            .write_all(format!("{}\n", path.display()).as_bytes())
            .await
            .during("write to the virtual machine")?;
        let status = self.read_line().await?;
        let output = fs::read_to_string(path.with_extension("out")).during("read a script's output")?;
        if status.trim() != "0" {
            return Err(Error::RealNode(format!("this script to succeed: {script}\n{output}")));
        }
        Ok(output)
    }

    /// Runs a command line as the systemd service `node-NAME`, with its log in the sandbox.
    pub async fn start_service(&mut self, name: &str, command: &str) -> Result<(), Error> {
        let log = self.dir.join(format!("{name}.log"));
        let properties = format!(
            "-p DefaultDependencies=no -p Delegate=yes -p KillMode=process -p 'StandardOutput=append:{}'",
            log.display()
        );
        self.run(&format!("systemd-run --quiet --collect --unit node-{name} {properties} {command}"))
            .await
            .map(drop)
    }

    async fn read_line(&mut self) -> Result<String, Error> {
        let mut line = String::new();
        self.emulator
            .until(PATIENCE, self.serial.read_line(&mut line))
            .await?
            .during("read from the virtual machine")?;
        if line.is_empty() {
            return Err(Error::RealNode("a virtual machine that keeps running: see console.log".into()));
        }
        Ok(line)
    }
}
