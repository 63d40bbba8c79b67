//! The programs that a sandbox runs, and their versions.

use std::{fmt, path::Path, process::Command};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Program {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
    Kubectl,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Kubelet,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Proxy,
}

impl Program {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Kubectl => "kubectl",
            Self::Kubelet => "kubelet",
            Self::Proxy => "kube-proxy",
        }
    }

    pub(crate) fn command(self, path: &Path) -> Command {
        let mut command = Command::new(path);
        if self == Self::Etcd && cfg!(target_arch = "aarch64") {
            // Before 3.5, etcd will not even print its version on Arm without this.
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        command
    }

    /// The version that is installed when none is found.
    pub(super) fn pinned(self) -> &'static str {
        if self == Self::Etcd { "3.4.16" } else { "1.34.3" }
    }

    /// The oldest version that is used when it is found.
    pub(super) fn oldest(self) -> Version {
        if self == Self::Etcd { Version(3, 4) } else { Version(1, 33) }
    }

    pub(super) fn conda_package(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Kubectl => "kubernetes-client",
            Self::Kubelet | Self::Proxy => "kubernetes-node",
            Self::ApiServer | Self::ControllerManager | Self::Scheduler => "kubernetes-server",
        }
    }

    pub(super) fn version_args(self) -> &'static [&'static str] {
        if self == Self::Kubectl { &["version", "--client"] } else { &["--version"] }
    }
}

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) u32, pub(super) u32);

impl Version {
    /// The program's own version, among the warnings and the versions of its parts that it also prints.
    pub(super) fn reported_in(output: &str) -> Option<Self> {
        let labels = ["etcd Version: ", "Kubernetes v", "Client Version: v"];
        output.lines().find_map(|line| {
            let version = labels.iter().find_map(|label| line.trim().strip_prefix(label))?;
            let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
