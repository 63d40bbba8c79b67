//! The settings of containerd, the pod network and the kubelet.
//!
//! Every path that they write is under `/run`, `/var/lib` or `/var/log`, which are private.

use std::path::Path;

use serde_json::{Value, json};

use super::IMAGE;

pub(super) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub(super) const NETWORKS: &str = "/run/pod-networks";
pub(super) const STATIC_PODS: &str = "/run/static-pods";
/// This snapshotter copies layers, so it asks nothing of the kernel or the file system.
const SNAPSHOTTER: &str = "native";
/// The arguments with which `ctr` imports the image in a file.
pub(super) const IMPORT: [&str; 7] =
    ["--address", CONTAINERD_SOCKET, "--namespace=k8s.io", "images", "import", "--snapshotter", SNAPSHOTTER];
/// Follows [`containerd`]'s settings, for the systemd cgroup driver.
pub(super) const SYSTEMD_DRIVER: &str = r#"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
"#;

pub(super) fn containerd(cni_plugins: &Path) -> String {
    let cni_plugins = cni_plugins.display();
    format!(
        r#"version = 2
# This one would create /opt/containerd.
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "{CONTAINERD_SOCKET}"

[plugins."io.containerd.grpc.v1.cri"]
cni = {{ bin_dir = "{cni_plugins}", conf_dir = "{NETWORKS}" }}
sandbox_image = "{IMAGE}"
# Profiles are loaded for the whole machine.
disable_apparmor = true
# Lowering a score takes CAP_SYS_RESOURCE, which root may lack in a container.
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{SNAPSHOTTER}"
"#
    )
}

/// A veth pair for each pod, which needs no bridge and no iptables.
pub(super) fn network() -> Value {
    let ipam = json!({"type": "host-local", "subnet": "198.18.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]})
}

pub(super) fn kubelet<'a>(settings: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "staticPodPath": STATIC_PODS,
        "volumePluginDir": "/run/volume-plugins",
        // Take the machine as it is.
        "failCgroupV1": false,
        "failSwapOn": false,
        "makeIPTablesUtilChains": false,
        "oomScoreAdj": 0,
        "resolvConf": "",
        // Its disk is a tmpfs, whose size says nothing. Naming one threshold turns the others off.
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "100Mi"},
        // The image could not be pulled again.
        "imageGCHighThresholdPercent": 100,
    });
    for (field, value) in settings {
        config[field] = value;
    }
    config
}
