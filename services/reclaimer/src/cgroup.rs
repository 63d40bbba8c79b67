//! The only code that changes cgroups. It can reach only the cgroups of a reclaimed pod and of its containers, and the
//! weight of a QoS class.

mod weight;
mod weight_watch;

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::Access,
    io::Errno,
    process::{Pid, Signal},
};
use ullage_model::resources::CPU;
use ullage_proto::informer::{CgroupLayout, PodMeta};

use self::weight::{Idle, set_idle};
pub(crate) use self::{weight::Weight, weight_watch::WeightWatch};
use crate::cpu_quota::MIN_QUOTA;

const MIN_QUOTA_MICROS: i64 = 1000;
/// The kernel refuses much more, and no machine has as much.
const MAX_MILLICPU: i64 = 100_000_000;
/// Version 1 shows no limit as the most pages that fit 63 bits.
const UNLIMITED_BYTES: i64 = 1 << 62;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
    #[error("{0} shows no CPU period")]
    NoCpuPeriod(PathBuf),
    #[error("{0} shows no process (is this the host's PID namespace?)")]
    NoProcess(PathBuf),
    #[error("cannot kill a process in {0}: {1}")]
    Kill(PathBuf, io::Error),
    #[error("{0:?} is not the pod's own cgroup")]
    NotOwnCgroup(String),
    #[error("{0:?} is not the cgroup of Burstable pods")]
    NotClassCgroup(String),
    #[error("the pod uses more memory than its limit")]
    OverLimit,
}

/// One machine's cgroup hierarchies.
pub(crate) struct Tree {
    is_v2: bool,
    cpu: PathBuf,
    memory: PathBuf,
    pods_dir: PathBuf,
}

/// The cgroup of a reclaimed pod, which has been checked to be that pod's own.
pub(crate) struct PodCgroup<'a> {
    tree: &'a Tree,
    pod: &'a PodMeta,
}

impl Tree {
    pub(crate) fn new(layout: &CgroupLayout) -> Self {
        let is_v2 = layout.version == 2;
        let mount = Path::new(&layout.mount);
        let find = |names: &[&str]| {
            let found = names.iter().map(|name| mount.join(name)).find(|dir| !is_v2 && dir.is_dir());
            found.unwrap_or(mount.into())
        };
        Self {
            is_v2,
            cpu: find(&["cpu", "cpu,cpuacct"]),
            memory: find(&["memory"]),
            pods_dir: (&layout.pods_dir).into(),
        }
    }

    /// Finds a mount that is absent or read-only before any pod depends on it.
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        for root in [&self.cpu, &self.memory] {
            let dir = root.join(&self.pods_dir);
            rustix::fs::access(&dir, Access::WRITE_OK).map_err(|error| Error::Write(dir, error.into()))?;
        }
        Ok(())
    }

    /// Sets the weight of `dir`, which must be the cgroup of Burstable pods.
    pub(crate) fn watch_class_weight(&self, dir: &str) -> Result<WeightWatch, Error> {
        let path = Path::new(dir);
        if path.parent() != Some(&self.pods_dir) || !dir.trim_end_matches(".slice").ends_with("burstable") {
            return Err(Error::NotClassCgroup(dir.into()));
        }
        Ok(WeightWatch::new(self.cpu.join(path), self.is_v2))
    }

    /// The pod's cgroup. A static pod's is refused too, because only an annotation says that it belongs to the pod.
    pub(crate) fn pod<'a>(&'a self, pod: &'a PodMeta) -> Result<PodCgroup<'a>, Error> {
        let dir = Path::new(&pod.cgroup_dir);
        let name = dir.file_name().unwrap_or_default().to_string_lossy().replace('_', "-");
        let is_own = pod.reclaimed
            && dir.starts_with(&self.pods_dir)
            && dir.components().all(|part| matches!(part, Component::Normal(_)))
            && name.trim_end_matches(".slice").ends_with(&format!("pod{}", pod.uid));
        if is_own {
            Ok(PodCgroup { tree: self, pod })
        } else {
            Err(Error::NotOwnCgroup(pod.cgroup_dir.clone()))
        }
    }
}

impl PodCgroup<'_> {
    fn cpu_dir(&self) -> PathBuf {
        self.tree.cpu.join(&self.pod.cgroup_dir)
    }

    fn memory_dir(&self) -> PathBuf {
        self.tree.memory.join(&self.pod.cgroup_dir)
    }

    /// Whether the cgroup is missing from any hierarchy. The kubelet removes it from one at a time.
    pub(crate) fn is_gone(&self) -> bool {
        !self.cpu_dir().is_dir() || !self.memory_dir().is_dir()
    }

    pub(crate) fn millicpu(&self) -> Option<i64> {
        let (quota, period) = self.bandwidth(&self.cpu_dir()).ok()?;
        quota?.checked_mul(1000)?.checked_div(period)
    }

    /// Gives the pod the lowest priority. In version 1 that is 2 shares, since `cpu.idle` counts as 3. In version 2 it is
    /// `cpu.idle`, since a weight of 1 counts as 10 shares, but the kubelet cannot resize a pod that has it.
    pub(crate) fn lower_weight(&self) -> Result<(), Error> {
        let (dir, is_v2) = (self.cpu_dir(), self.tree.is_v2);
        let idle = if is_v2 { set_idle(&dir, !self.pod.resizing)? } else { Idle::Unsupported };
        let is_lowest = match idle {
            Idle::Unsupported => self.pod.qos_class == "BestEffort",
            Idle::Changed | Idle::Unchanged => !self.pod.resizing,
        };
        if is_lowest { Ok(()) } else { Weight::LOWEST.set_on(&dir, is_v2) }
    }

    /// Undoes [`lower_weight`](Self::lower_weight). Any other weight is the kubelet's, and stays.
    pub(crate) fn restore_weight(&self) -> Result<(), Error> {
        let (dir, is_v2) = (self.cpu_dir(), self.tree.is_v2);
        if is_v2 && set_idle(&dir, false)? == Idle::Changed
            || Weight::LOWEST.is_set_on(&dir, is_v2).unwrap_or(false)
        {
            Weight::Kubelet(self.pod.requests.get(CPU).copied().unwrap_or(0)).set_on(&dir, is_v2)?;
        }
        Ok(())
    }

    /// Sets the CPU quota, or removes it for `None`.
    pub(crate) fn limit_cpu(&self, millicpu: Option<i64>) -> Result<(), Error> {
        if self.tree.is_v2 {
            return self.set_bandwidth(&self.cpu_dir(), millicpu);
        }
        // Version 1 refuses a quota below a child's, and a container whose limit is above its pod's quota cannot
        // start. So containers are lowered with the pod, and while one waits they are limited in its place.
        let awaited =
            self.pod.containers.iter().filter(|it| it.waiting).filter_map(|it| it.millicpu_limit).max();
        let for_pod = millicpu.map(|millicpu| millicpu.max(awaited.unwrap_or(0)));
        let in_place_of_pod = if for_pod > millicpu { millicpu } else { None };
        let limit_containers = || {
            let own = self.pod.containers.iter().filter(|it| {
                let dir = Path::new(&it.cgroup_dir);
                dir.file_name().is_some() && dir.parent() == Some(self.pod.cgroup_dir.as_ref())
            });
            for container in own {
                let limit = container.millicpu_limit.or(in_place_of_pod);
                let limit = limit.map(|limit| limit.min(millicpu.unwrap_or(limit)));
                // An error is ignored: the container may have just ended, and the pod's own write shows any real
                // problem.
                let _ = self.set_bandwidth(&self.tree.cpu.join(&container.cgroup_dir), limit);
            }
        };
        limit_containers();
        if self.bandwidth(&self.cpu_dir()).is_ok_and(|(quota, period)| quota == micros(for_pod, period)) {
            return Ok(());
        }
        self.set_bandwidth(&self.cpu_dir(), for_pod)?;
        limit_containers();
        Ok(())
    }

    /// The quota and the period, in microseconds.
    fn bandwidth(&self, dir: &Path) -> Result<(Option<i64>, i64), Error> {
        let text = if self.tree.is_v2 {
            read(&dir.join("cpu.max"))?
        } else {
            [read(&dir.join("cpu.cfs_quota_us"))?, read(&dir.join("cpu.cfs_period_us"))?].join(" ")
        };
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok().filter(|&number| number > 0));
        let quota = numbers.next().flatten();
        let period = numbers.next().flatten().ok_or_else(|| Error::NoCpuPeriod(dir.into()))?;
        Ok((quota, period))
    }

    /// Each write refills the cgroup's CPU time for the period, so an unchanged quota is not written.
    fn set_bandwidth(&self, dir: &Path, millicpu: Option<i64>) -> Result<(), Error> {
        let (before, period) = self.bandwidth(dir)?;
        let quota = micros(millicpu, period);
        if quota == before {
            Ok(())
        } else if self.tree.is_v2 {
            write(&dir.join("cpu.max"), &format!("{} {period}", or_max(quota)))
        } else {
            write(&dir.join("cpu.cfs_quota_us"), &quota.unwrap_or(-1).to_string())
        }
    }

    /// Sets the memory limit, or removes it for `None`. If the pod already uses more, cgroup v2 kills it, and v1
    /// refuses the write.
    pub(crate) fn limit_memory(&self, bytes: Option<i64>) -> Result<(), Error> {
        let page = rustix::param::page_size() as i64;
        let bytes = bytes.filter(|&bytes| bytes < UNLIMITED_BYTES).map(|bytes| bytes / page * page);
        let (file, text) = if self.tree.is_v2 {
            ("memory.max", or_max(bytes))
        } else {
            ("memory.limit_in_bytes", bytes.unwrap_or(-1).to_string())
        };
        let path = self.memory_dir().join(file);
        if read(&path)?.trim().parse().ok().filter(|before| (0..UNLIMITED_BYTES).contains(before)) == bytes {
            return Ok(());
        }
        write(&path, &text).map_err(|error| match error {
            Error::Write(_, error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => Error::OverLimit,
            other => other,
        })
    }

    /// Has the kernel reclaim the pod's memory down to `bytes`, by lowering a limit for a moment.
    pub(crate) fn squeeze(&self, bytes: i64) -> Result<(), Error> {
        let path =
            self.memory_dir().join(if self.tree.is_v2 { "memory.high" } else { "memory.limit_in_bytes" });
        let before = read(&path)?;
        write(&path, &bytes.to_string())?;
        write(&path, before.trim())
    }

    /// Undoes a [`squeeze`](Self::squeeze) during which the reclaimer died. The kubelet sets `memory.high` only on containers.
    pub(crate) fn end_squeeze(&self) -> Result<(), Error> {
        let path = self.memory_dir().join("memory.high");
        if self.tree.is_v2 && read(&path).is_ok_and(|text| text.trim() != "max") {
            write(&path, "max")
        } else {
            Ok(())
        }
    }

    /// Kills every process of the pod.
    pub(crate) fn kill(&self) -> Result<(), Error> {
        let dir = self.memory_dir();
        let kill_file = dir.join("cgroup.kill");
        if kill_file.exists() {
            return write(&kill_file, "1");
        }
        let pids = processes(&dir);
        if pids.is_empty() {
            return Err(Error::NoProcess(dir));
        }
        let mut first_error = None;
        for pid in pids {
            if let Err(error) = rustix::process::kill_process(pid, Signal::KILL)
                && error != Errno::SRCH
            {
                first_error.get_or_insert(error);
            }
        }
        match first_error {
            Some(error) => Err(Error::Kill(dir, error.into())),
            None => Ok(()),
        }
    }
}

fn processes(dir: &Path) -> Vec<Pid> {
    let listed = read(&dir.join("cgroup.procs")).unwrap_or_default();
    // A process outside this PID namespace shows as 0, which to `kill` is the caller's own group.
    let own = listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok().filter(|&pid| pid > 1)?));
    let children = fs::read_dir(dir).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    own.chain(children.flat_map(|child| processes(&child.path()))).collect()
}

fn micros(millicpu: Option<i64>, period: i64) -> Option<i64> {
    millicpu.map(|it| (it.clamp(MIN_QUOTA, MAX_MILLICPU).saturating_mul(period) / 1000).max(MIN_QUOTA_MICROS))
}

fn or_max(limit: Option<i64>) -> String {
    limit.map_or("max".into(), |limit| limit.to_string())
}

fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).map_err(|error| Error::Read(path.into(), error))
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| Error::Write(path.into(), error))
}
