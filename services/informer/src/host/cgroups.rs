//! Finding the cgroups of pods, containers and host applications.

mod layout;
mod reader;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use ullage_k8s::{Pod, QosClass, slo::HostApplication};
use ullage_proto::informer::{CgroupLayout, KubeletConfig};

use self::layout::{Driver, Layout, relative_path};
pub(crate) use self::reader::CgroupReader;
use super::Host;

/// The usual root, and kind's.
const ROOTS: [&str; 2] = ["", "kubelet"];

/// What overrides detection.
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
    cpu: PathBuf,
    memory: PathBuf,
    /// The kubelet's, or the paths that were tried.
    layout: Result<Layout, String>,
}

impl Host {
    /// Looks for the kubelet's cgroups. Its settings are only a hint: the container runtime may overrule them.
    pub(crate) fn cgroups(
        &self,
        args: &CgroupArgs,
        kubelet: Option<&KubeletConfig>,
        pods: &[&Pod],
    ) -> Cgroups {
        let mount = self.root.join("sys/fs/cgroup");
        let is_v2 = args.cgroup_version.map_or_else(|| mount.join("cgroup.controllers").exists(), |v| v == 2);
        let hierarchy = |names: &[&str]| match is_v2 {
            true => mount.clone(),
            false => mount.join(names.iter().find(|name| mount.join(name).is_dir()).unwrap_or(&names[0])),
        };
        let (cpu, memory) = (hierarchy(&["cpuacct", "cpu,cpuacct", "cpu"]), hierarchy(&["memory"]));
        let mut cgroups = Cgroups { is_v2, mount, cpu, memory, layout: Err(String::new()) };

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
}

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

impl Cgroups {
    /// The kubelet's layout, or the paths that were tried.
    pub(crate) fn describe(&self) -> Result<CgroupLayout, String> {
        let layout = self.layout.as_ref()?;
        let (driver, pods_dir) = (layout.driver().name().into(), layout.pods_dir().into());
        let mount =
            std::path::absolute(&self.mount).map_err(|error| error.to_string())?.display().to_string();
        Ok(CgroupLayout { version: if self.is_v2 { 2 } else { 1 }, driver, pods_dir, mount })
    }

    /// `None` while it does not exist, as before a pod starts and after it ends.
    pub(crate) fn pod_dir(&self, pod: &Pod) -> Option<String> {
        self.layout.as_ref().ok()?.pod_dir(pod).filter(|dir| self.exists(dir))
    }

    /// `None` while it does not exist, and an error if it never can.
    pub(crate) fn container_dir(&self, pod_dir: Option<&str>, id: &str) -> Result<Option<String>, String> {
        let (Ok(layout), false) = (&self.layout, id.is_empty()) else { return Ok(None) };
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
                        return Err(format!("its base is {other:?}, and must be {known}"));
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
            "" => Err("it names no cgroup below the root".into()),
            _ if self.exists(&dir) => Ok(dir),
            _ => Err(format!("{} does not exist", self.cpu.join(dir).display())),
        }
    }

    fn exists(&self, dir: &str) -> bool {
        self.cpu.join(dir).is_dir() || (!self.is_v2 && self.memory.join(dir).is_dir())
    }
}
