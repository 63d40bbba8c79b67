use std::{
    path::{Path, PathBuf},
    process::Command,
};

use kube::Client;

use crate::{
    binaries::Program,
    control_plane::ControlPlane,
    crds,
    error::Error,
    kubelet::{self, Kubelets, SimulatedNode},
    process::Process,
    process_scope,
};

/// The feature gates of Dynamic Resource Allocation that are off by default in Kubernetes 1.34.
pub const DEVICE_GATES: [&str; 5] = [
    "DRAConsumableCapacity",
    "DRADeviceBindingConditions",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
];

/// What to run beside etcd and kube-apiserver.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Run kube-controller-manager, which Jobs, Deployments and garbage collection need. As in any
    /// cluster, it taints a Node that reported Ready and then stopped renewing its Lease.
    pub controller_manager: bool,
    /// Run kube-scheduler, as [`Sandbox::start_kube_scheduler`] does.
    pub kube_scheduler: bool,
}

/// A running control plane. Dropping it ends every process in it and removes its directory.
pub struct Sandbox {
    client: Client,
    // Dropped first, so that the components are gone before their directory is.
    _components: Vec<Process>,
    api_server: Process,
    etcd: Process,
    pub(crate) plane: ControlPlane,
}

impl Sandbox {
    /// Starts a control plane, installing its programs if need be, and returns when it is ready.
    ///
    /// Makes ring the process's rustls provider, unless there is one already.
    pub async fn start(options: Options) -> Result<Self, Error> {
        Self::start_with_gates(options, &[]).await
    }

    /// Like [`start`](Self::start), with these feature gates on in every component but a kubelet. Alpha and beta API
    /// versions are then served too.
    pub async fn start_with_gates(options: Options, feature_gates: &[&str]) -> Result<Self, Error> {
        if !cfg!(target_os = "linux") {
            return Err(Error::Unsupported);
        }
        let mut plane = ControlPlane::new()?;
        plane.feature_gates = feature_gates.iter().map(ToString::to_string).collect();
        Self::start_on(plane, options).await
    }

    pub(crate) async fn start_on(mut plane: ControlPlane, options: Options) -> Result<Self, Error> {
        let mut etcd = plane.start_etcd().await?;
        let (api_server, client) = plane.start_api_server(&mut etcd).await?;
        let mut components = Vec::new();
        if options.controller_manager {
            components.push(plane.start_controller_manager(&client).await?);
        }
        if options.kube_scheduler {
            components.push(plane.start_scheduler(&[]).await?);
        }
        Ok(Self { client, _components: components, api_server, etcd, plane })
    }

    /// Ends the API server with SIGKILL. Its objects stay in etcd.
    pub fn kill_api_server(&mut self) {
        self.api_server.kill();
    }

    /// Starts the API server anew at the same address, and returns when it is ready.
    pub async fn restart_api_server(&mut self) -> Result<(), Error> {
        self.kill_api_server();
        (self.api_server, _) = self.plane.start_api_server(&mut self.etcd).await?;
        Ok(())
    }

    /// An administrator's client, whose default namespace is `default`.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// An administrator's kubeconfig, whose context has the namespace `default`.
    pub fn kubeconfig(&self) -> &Path {
        &self.plane.kubeconfig
    }

    /// A private scratch directory, with a path short enough to hold Unix sockets.
    pub fn dir(&self) -> &Path {
        self.plane.process_scope.dir()
    }

    /// The path of a recent enough kubectl, which is installed if there is none.
    pub async fn kubectl(&self) -> Result<PathBuf, Error> {
        self.plane.locate(Program::Kubectl).await
    }

    /// Applies the CRDs in a multi-document YAML text, and waits until each is established and served.
    pub async fn install_crds(&self, yaml: &str) -> Result<(), Error> {
        crds::install(&self.client, yaml).await
    }

    /// Starts a program that dies with the sandbox, as do its own children. Its output is appended to
    /// `NAME.log` in [`dir`](Self::dir).
    ///
    /// `KUBECONFIG` is the sandbox's. `ULLAGE_*`, `OTEL_*`, `KUBERNETES_*`, `KUBE_*`, `ETCD_*` and proxy
    /// variables are not inherited. Whatever is set on `command` itself wins.
    pub fn spawn(&self, name: &str, mut command: Command) -> Result<Process, Error> {
        if !process_scope::is_set(&command, "KUBECONFIG".as_ref()) {
            command.env("KUBECONFIG", self.kubeconfig());
        }
        self.plane.process_scope.spawn(name, command)
    }

    /// Starts kube-controller-manager, and waits until it is ready. It looks for new kinds only every 30 s, so
    /// install CRDs first if it is to collect their objects' dependents.
    pub async fn start_controller_manager(&self) -> Result<Process, Error> {
        self.plane.start_controller_manager(&self.client).await
    }

    /// Starts kube-scheduler with no rate limit and no leader election, and waits until it is ready. `more` are
    /// further fields of its configuration.
    pub async fn start_kube_scheduler(&self, more: &[(&str, serde_json::Value)]) -> Result<Process, Error> {
        self.plane.start_scheduler(more).await
    }

    /// Creates Ready nodes with no kubelet behind them: pods bound to them stay Pending.
    pub async fn create_nodes(&self, nodes: &[SimulatedNode]) -> Result<(), Error> {
        kubelet::register(&self.client, nodes).await
    }

    /// Creates Ready nodes, and plays their kubelets until the result is dropped.
    pub async fn simulate_nodes(&self, nodes: Vec<SimulatedNode>) -> Result<Kubelets, Error> {
        self.create_nodes(&nodes).await?;
        Ok(Kubelets::start(self.client(), nodes))
    }
}
