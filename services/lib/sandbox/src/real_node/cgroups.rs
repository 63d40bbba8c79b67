//! The cgroups that a node sees as its roots: one under this process's own, in each hierarchy.
//!
//! Namespaces end with their processes, but cgroups stay. So a shell waits for its pipe from the owner to
//! close, as in a [`ProcessScope`](crate::process_scope::ProcessScope), and then removes them.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use crate::{
    error::{During, Error},
    process_scope,
};

/// The kubelet does not start without these.
const REQUIRED: [&str; 5] = ["cpu", "cpuacct", "cpuset", "memory", "pids"];

// A cgroup can go only once its processes have, and a frozen process cannot die.
const CLEANER: &str = r#"trap '' HUP INT TERM; read _
for _ in $(seq 300); do
  find "$@" -name freezer.state -exec sh -c 'for state; do echo THAWED >"$state"; done' sh {} +
  find "$@" -type d -delete
  [ -z "$(find "$@" -prune)" ] && exit
  sleep 0.1
done"#;

/// A mounted cgroup v1 hierarchy.
#[derive(Debug, PartialEq)]
pub(super) struct Hierarchy {
    /// As mount options, such as `cpu,cpuacct` or `name=systemd`.
    pub(super) controllers: String,
    pub(super) mount_point: PathBuf,
    /// The directory of this process's cgroup.
    own: PathBuf,
}

impl Hierarchy {
    pub(super) fn all() -> Result<Vec<Self>, Error> {
        let read = |path| fs::read_to_string(path).during(format!("read {path}"));
        Self::parse(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
    }

    fn parse(memberships: &str, mounts: &str) -> Result<Vec<Self>, Error> {
        let mounted = |membership: &str| {
            let (controllers, cgroup) = membership.split_once(':')?.1.split_once(':')?;
            mounts.lines().find_map(|mount| Self::at(mount, controllers, cgroup))
        };
        let all: Vec<_> = memberships.lines().filter_map(mounted).collect();
        let absent: Vec<_> = REQUIRED.into_iter().filter(|name| !all.iter().any(|h| h.has(name))).collect();
        if !absent.is_empty() {
            let absent = absent.join(", ");
            return Err(Error::RealNode(format!(
                "cgroup v1, and no such hierarchy is mounted for {absent}. With systemd, boot with \
                 systemd.unified_cgroup_hierarchy=0"
            )));
        }
        Ok(all)
    }

    /// The hierarchy, if this line of mountinfo mounts it and shows `cgroup`.
    fn at(mount: &str, controllers: &str, cgroup: &str) -> Option<Self> {
        let (place, source) = mount.split_once(" - cgroup ")?;
        let options: Vec<_> = source.rsplit([' ', ',']).collect();
        if !controllers.split(',').all(|controller| options.contains(&controller)) {
            return None;
        }
        let mut fields = place.split(' ').skip(3);
        let root = fields.next()?;
        let mount_point = Path::new(fields.next()?);
        let own = mount_point.join(Path::new(cgroup).strip_prefix(root).ok()?);
        Some(Self { controllers: controllers.into(), mount_point: mount_point.into(), own })
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }
}

/// The node's root cgroups. Dropping this waits until they are gone, so their processes must be killed first.
pub(super) struct Roots {
    pub(super) dirs: Vec<PathBuf>,
    cleaner: Child,
}

impl Roots {
    pub(super) fn create(hierarchies: &[Hierarchy], name: &OsStr) -> Result<Self, Error> {
        let dirs: Vec<_> = hierarchies.iter().map(|hierarchy| hierarchy.own.join(name)).collect();
        let mut cleaner = process_scope::shell(CLEANER);
        cleaner.args(&dirs).stdin(Stdio::piped()).stdout(Stdio::null());
        let roots = Self { cleaner: process_scope::start(&mut cleaner)?, dirs };
        for (hierarchy, dir) in hierarchies.iter().zip(&roots.dirs) {
            fs::create_dir(dir).during(format!("create the cgroup {}", dir.display()))?;
            if !hierarchy.has("cpuset") {
                continue;
            }
            // A new cpuset is empty, and so takes no process.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::read(hierarchy.own.join(file))
                    .and_then(|inherited| fs::write(dir.join(file), inherited))
                    .during(format!("set {file} of {}", dir.display()))?;
            }
        }
        Ok(roots)
    }
}

impl Drop for Roots {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.cleaner.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    #[test]
    fn joint_hierarchies_and_mounts_of_a_subtree_are_followed() {
        let memberships =
            "5:net_cls:/\n4:pids:/box/job\n3:memory:/box\n2:cpuset:/\n1:cpu,cpuacct:/a:b\n0::/\n";
        let mounts = "31 30 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                      32 30 0:28 / /cg/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
                      33 30 0:29 /box /cg/memory rw - cgroup cgroup rw,memory\n\
                      34 30 0:30 /other /elsewhere rw - cgroup cgroup rw,pids\n\
                      35 30 0:30 /box /cg/pids rw - cgroup cgroup rw,pids\n";
        let found = Hierarchy::parse(memberships, &[UNIFIED, mounts].concat()).unwrap();
        let own: Vec<_> = found.iter().map(|hierarchy| hierarchy.own.as_path()).collect();
        assert_eq!(own, ["/cg/pids/job", "/cg/memory", "/cg/cpuset", "/cg/cpu,cpuacct/a:b"].map(Path::new));
    }

    #[test]
    fn cgroup_v2_is_refused() {
        let error = Hierarchy::parse("0::/user.slice\n", UNIFIED).unwrap_err().to_string();
        assert!(error.contains("needs cgroup v1") && error.contains("cpu, cpuacct, cpuset"), "{error}");
    }
}
