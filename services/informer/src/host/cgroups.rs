//! Finding the cgroups of pods, containers and host applications.

mod file;
mod layout;
mod reader;
#[cfg(test)]
mod tests;
mod threads;
mod waits;

use std::path::PathBuf;

use ullage_k8s::{Pod, QosClass, slo::HostApplication};
use ullage_proto::informer::{CgroupLayout, KubeletConfig};

use self::layout::{Driver, Layout, relative_path};
pub(crate) use self::{
    reader::{CgroupReader, Counters},
    waits::WaitReader,
};
use super::Host;

/// The usual root, and kind's.
const ROOTS: [&str; 2] = ["", "kubelet"];

/// The flags that override detection.
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct CgroupArgs {
    /// The kubelet's cgroupRoot, such as /kubelet [default: detected]
    #[arg(long, env = "ULLAGE_CGROUP_ROOT", value_name = "CGROUP", value_parser = |root: &str| relative_path(&[root]))]
    cgroup_root: Option<String>,
    /// The kubelet's cgroup driver [default: detected]
    #[arg(long, env = "ULLAGE_CGROUP_DRIVER", value_name = "DRIVER")]
    cgroup_driver: Option<Driver>,
    /// The version of cgroups, 1 or 2 [default: detected]
    #[arg(long, env = "ULLAGE_CGROUP_VERSION", value_name = "VERSION")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=2))]
    cgroup_version: Option<u8>,
}

/// One machine's cgroups. Directories are relative to the root of a hierarchy.
#[derive(Clone, Debug)]
pub(crate) struct Cgroups {
    is_v2: bool,
    mount: PathBuf,
    /// The hierarchy that counts CPU time.
    cpu: PathBuf,
    /// The hierarchy that has CPU limits.
    bandwidth: PathBuf,
    memory: PathBuf,
    /// The kubelet's layout, or an error that lists the paths that were tried.
    layout: Result<Layout, String>,
}

impl Cgroups {
    /// Looks for the kubelet's cgroups. Its settings are only a hint: the container runtime may overrule them.
    pub(crate) fn detect(
        host: &Host,
        args: &CgroupArgs,
        kubelet: Option<&KubeletConfig>,
        pods: &[&Pod],
    ) -> Self {
        let mount = host.path("sys/fs/cgroup");
        let is_v2 = args.cgroup_version.map_or_else(|| mount.join("cgroup.controllers").exists(), |v| v == 2);
        let hierarchy = |names: &[&str]| {
            if is_v2 {
                mount.clone()
            } else {
                mount.join(names.iter().find(|name| mount.join(name).is_dir()).unwrap_or(&names[0]))
            }
        };
        let cpu = hierarchy(&["cpuacct", "cpu,cpuacct", "cpu"]);
        let bandwidth = hierarchy(&["cpu", "cpu,cpuacct"]);
        let memory = hierarchy(&["memory"]);
        let mut cgroups = Self { is_v2, mount, cpu, bandwidth, memory, layout: Err(String::new()) };

        let candidates = candidates(args, kubelet);
        let found = candidates.iter().filter(|layout| cgroups.exists(layout.pods_dir()));
        // A change of driver leaves the old tree behind, so take the first of those that hold the most pods.
        let holds = |layout: &Layout, pod| layout.pod_dir(pod).is_some_and(|dir| cgroups.exists(&dir));
        let best = found.min_by_key(|layout| pods.iter().filter(|pod| !holds(layout, pod)).count());
        cgroups.layout = best.cloned().ok_or_else(|| {
            let tried: Vec<_> =
                candidates.iter().map(|c| cgroups.cpu.join(c.pods_dir()).display().to_string()).collect();
            format!(
                "found no cgroup for pods (see --cgroup-root and --host-root); tried {}",
                tried.join(", ")
            )
        });
        cgroups
    }

    /// The kubelet's layout, or the paths that were tried.
    pub(crate) fn describe(&self) -> Result<CgroupLayout, String> {
        let layout = self.layout.as_ref()?;
        let driver = layout.driver().name().into();
        let pods_dir = layout.pods_dir().into();
        let mount =
            std::path::absolute(&self.mount).map_err(|error| error.to_string())?.display().to_string();
        Ok(CgroupLayout { version: if self.is_v2 { 2 } else { 1 }, driver, pods_dir, mount })
    }

    /// The pod's cgroup, or `None` while that does not exist, as before the pod starts and after it ends.
    pub(crate) fn pod_dir(&self, pod: &Pod) -> Option<String> {
        self.layout.as_ref().ok()?.pod_dir(pod).filter(|dir| self.exists(dir))
    }

    /// The container's cgroup, `None` while that does not exist, or an error if the `id` can never name one.
    pub(crate) fn container_dir(&self, pod_dir: Option<&str>, id: &str) -> Result<Option<String>, String> {
        let Ok(layout) = &self.layout else { return Ok(None) };
        if id.is_empty() {
            return Ok(None);
        }
        let names = layout.container_names(id)?;
        let mut dirs =
            pod_dir.into_iter().flat_map(|pod| names.iter().map(move |name| format!("{pod}/{name}")));
        Ok(dirs.find(|dir| self.exists(dir)))
    }

    pub(crate) fn host_application_dir(&self, application: &HostApplication) -> Result<String, String> {
        let under_pods = |class| self.layout.as_ref().map(|layout| layout.class_dir(class));
        let dir = match (&application.cgroup_path, application.qos.as_str()) {
            (Some(path), _) => {
                let base = match path.base.as_str() {
                    "" | "CgroupRoot" => String::new(),
                    "Kubepods" => under_pods(QosClass::Guaranteed)?,
                    "KubepodsBurstable" => under_pods(QosClass::Burstable)?,
                    "KubepodsBesteffort" => under_pods(QosClass::BestEffort)?,
                    other => {
                        let known = "CgroupRoot, Kubepods, KubepodsBurstable or KubepodsBesteffort";
                        return Err(format!("cgroupPath.base is {other:?}, and must be {known}"));
                    }
                };
                relative_path(&[&base, &path.parent_dir, &path.relative_path])?
            }
            (None, _) if application.name.is_empty() => String::new(),
            (None, "LSE" | "LSR" | "LS") => relative_path(&["host-latency-sensitive", &application.name])?,
            (None, "BE") => relative_path(&["host-best-effort", &application.name])?,
            (None, _) => relative_path(&[&application.name])?,
        };
        match dir.as_str() {
            "" => Err("the application names no cgroup below the root".into()),
            _ if self.exists(&dir) => Ok(dir),
            _ => Err(format!("{} does not exist", self.cpu.join(dir).display())),
        }
    }

    fn is_v2(&self) -> bool {
        self.is_v2
    }

    fn cpu_dir(&self, dir: &str) -> PathBuf {
        self.cpu.join(dir)
    }

    fn bandwidth_dir(&self, dir: &str) -> PathBuf {
        self.bandwidth.join(dir)
    }

    fn memory_dir(&self, dir: &str) -> PathBuf {
        self.memory.join(dir)
    }

    fn exists(&self, dir: &str) -> bool {
        self.cpu.join(dir).is_dir() || (!self.is_v2 && self.memory.join(dir).is_dir())
    }
}

/// The layouts to try, the most likely first.
fn candidates(args: &CgroupArgs, kubelet: Option<&KubeletConfig>) -> Vec<Layout> {
    let roots: Vec<String> = match &args.cgroup_root {
        Some(root) => vec![root.clone()],
        None => {
            let configured = kubelet.and_then(|kubelet| relative_path(&[&kubelet.cgroup_root]).ok());
            configured.into_iter().chain(ROOTS.map(String::from)).collect()
        }
    };
    let drivers = match args.cgroup_driver {
        Some(driver) => vec![driver],
        None if kubelet.is_some_and(|kubelet| kubelet.cgroup_driver == Driver::Cgroupfs.name()) => {
            vec![Driver::Cgroupfs, Driver::Systemd]
        }
        None => vec![Driver::Systemd, Driver::Cgroupfs],
    };
    let mut candidates = Vec::new();
    for layout in roots.iter().flat_map(|root| drivers.iter().map(move |&driver| Layout::new(root, driver))) {
        if !candidates.contains(&layout) {
            candidates.push(layout);
        }
    }
    candidates
}
