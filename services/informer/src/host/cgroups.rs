//! Where the kubelet puts pods' cgroups, and what they use.

use std::{path::PathBuf, time::Duration};

use ullage_k8s::{Pod, QosClass};

use super::{Host, number_after, parse_file};

/// With the systemd driver and with cgroupfs: as usual, and nested as under kind.
const POD_ROOTS: [&str; 4] =
    ["kubepods.slice", "kubepods", "kubelet.slice/kubelet-kubepods.slice", "kubelet/kubepods"];

/// The kubelet's cgroups on one machine.
#[derive(Clone, Debug)]
pub(crate) struct Cgroups {
    mount: PathBuf,
    is_v2: bool,
    pod_root: &'static str,
}

/// A cgroup's counters.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Counters {
    pub(crate) cpu_time: Duration,
    pub(crate) working_set_bytes: i64,
}

impl Host {
    /// Finds the kubelet's cgroups, or lists the paths that were tried.
    pub(crate) fn cgroups(&self) -> Result<Cgroups, String> {
        let mount = self.root.join("sys/fs/cgroup");
        let is_v2 = mount.join("cgroup.controllers").exists();
        let hierarchy = if is_v2 { mount.clone() } else { mount.join("memory") };
        match POD_ROOTS.into_iter().find(|root| hierarchy.join(root).is_dir()) {
            Some(pod_root) => Ok(Cgroups { mount, is_v2, pod_root }),
            None => Err(POD_ROOTS.map(|root| hierarchy.join(root).display().to_string()).join(", ")),
        }
    }
}

impl Cgroups {
    /// The pod's directory, relative to the root of a hierarchy. `None` if its UID could not be part of one.
    pub(crate) fn dir_of(&self, pod: &Pod) -> Option<String> {
        // A static pod's UID comes from an annotation, which must not be able to name another directory.
        let uid = pod.static_uid.as_ref().unwrap_or(&pod.uid);
        if !uid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return None;
        }
        let class = match pod.qos_class {
            QosClass::Guaranteed => None,
            QosClass::Burstable => Some("burstable"),
            QosClass::BestEffort => Some("besteffort"),
        };
        let root = self.pod_root;
        let slice = root.rsplit('/').next().and_then(|last| last.strip_suffix(".slice"));
        let unit = uid.replace('-', "_");
        Some(match (slice, class) {
            (None, None) => format!("{root}/pod{uid}"),
            (None, Some(class)) => format!("{root}/{class}/pod{uid}"),
            (Some(slice), None) => format!("{root}/{slice}-pod{unit}.slice"),
            (Some(slice), Some(class)) => {
                format!("{root}/{slice}-{class}.slice/{slice}-{class}-pod{unit}.slice")
            }
        })
    }

    /// `None` if the cgroup does not exist, as before a pod starts and after it ends.
    pub(crate) fn counters(&self, dir: &str) -> Option<Counters> {
        let path =
            |controller, file| self.mount.join(if self.is_v2 { "" } else { controller }).join(dir).join(file);
        let whole =
            |controller, file| parse_file(&path(controller, file), |text| text.parse::<u64>().ok()).ok();
        let keyed =
            |controller, file, key| parse_file(&path(controller, file), |text| number_after(text, key)).ok();
        let (cpu_time, memory, inactive) = if self.is_v2 {
            let micros = keyed("cpu", "cpu.stat", "usage_usec")?.unsigned_abs();
            (Duration::from_micros(micros), whole("memory", "memory.current")?, "inactive_file")
        } else {
            let nanos = whole("cpuacct", "cpuacct.usage")?;
            (Duration::from_nanos(nanos), whole("memory", "memory.usage_in_bytes")?, "total_inactive_file")
        };
        let working_set = memory.saturating_sub(keyed("memory", "memory.stat", inactive)?.unsigned_abs());
        Some(Counters { cpu_time, working_set_bytes: working_set.try_into().ok()? })
    }
}
