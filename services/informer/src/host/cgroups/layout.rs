//! How the kubelet and the container runtimes name cgroups. Nothing here looks at a disk.

use ullage_k8s::{Pod, QosClass};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Driver {
    Cgroupfs,
    Systemd,
}

impl Driver {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cgroupfs => "cgroupfs",
            Self::Systemd => "systemd",
        }
    }

    /// A slice repeats its parent's name, with a dash between the levels.
    fn child(self, parent: &str, name: &str) -> String {
        let separator = if parent.is_empty() { "" } else { "/" };
        match (self, parent.rsplit('/').next().and_then(|last| last.strip_suffix(".slice"))) {
            (Self::Systemd, Some(slice)) => format!("{parent}/{slice}-{}.slice", name.replace('-', "_")),
            (Self::Systemd, None) => format!("{parent}{separator}{}.slice", name.replace('-', "_")),
            (Self::Cgroupfs, _) => format!("{parent}{separator}{name}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    driver: Driver,
    pods_dir: String,
}

impl Layout {
    /// `root` must come from [`relative_path`]. It is spelled either as the kubelet's setting is, or as the
    /// directories are.
    pub(super) fn new(root: &str, driver: Driver) -> Self {
        let root = if root.is_empty() || root.ends_with(".slice") {
            root.to_owned()
        } else {
            root.split('/').fold(String::new(), |parent, name| driver.child(&parent, name))
        };
        Self { driver, pods_dir: driver.child(&root, "kubepods") }
    }

    pub(super) fn driver(&self) -> Driver {
        self.driver
    }

    pub(super) fn pods_dir(&self) -> &str {
        &self.pods_dir
    }

    pub(super) fn class_dir(&self, class: QosClass) -> String {
        match class {
            QosClass::Guaranteed => self.pods_dir.clone(),
            QosClass::Burstable => self.driver.child(&self.pods_dir, "burstable"),
            QosClass::BestEffort => self.driver.child(&self.pods_dir, "besteffort"),
        }
    }

    /// `None` if the pod's UID could not be part of a directory's name.
    pub(super) fn pod_dir(&self, pod: &Pod) -> Option<String> {
        // A static pod's UID comes from an annotation, which must not be able to name another directory.
        let uid = pod.static_uid.as_ref().unwrap_or(&pod.uid);
        is_plain(uid).then(|| self.driver.child(&self.class_dir(pod.qos_class), &format!("pod{uid}")))
    }

    /// What the container with this `RUNTIME://ID` may be called within its pod's cgroup.
    pub(super) fn container_names(&self, id: &str) -> Result<Vec<String>, String> {
        let parts = id.split_once("://").filter(|(_, id)| is_plain(id));
        let (runtime, id) = parts.ok_or("the container's id is not of the form RUNTIME://ID")?;
        let prefix = match runtime {
            "containerd" => "cri-containerd",
            "cri-o" => "crio",
            "docker" | "pouch" => runtime,
            _ => return Err("the container's runtime is not containerd, cri-o, docker or pouch".into()),
        };
        Ok(match self.driver {
            Driver::Systemd => vec![format!("{prefix}-{id}.scope")],
            // CRI-O keeps its prefix.
            Driver::Cgroupfs => vec![id.into(), format!("{prefix}-{id}")],
        })
    }
}

fn is_plain(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Joins paths into a relative one that cannot lead out of the directory that it is joined to.
pub(super) fn relative_path(paths: &[&str]) -> Result<String, String> {
    let names: Vec<_> =
        paths.iter().flat_map(|path| path.split('/')).filter(|name| !matches!(*name, "" | ".")).collect();
    if names.contains(&"..") {
        return Err("a cgroup's path may not contain \"..\"".into());
    }
    if names.iter().any(|name| name.contains(char::is_control)) {
        return Err("a cgroup's path may not contain control characters".into());
    }
    Ok(names.join("/"))
}
