//! The only code that touches cgroups. It can name none but a reclaimed pod's own and its containers'.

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
use ullage_proto::informer::{CgroupLayout, PodMeta};

use crate::cpu_quota::MIN_QUOTA;

const MIN_QUOTA_MICROS: i64 = 1000;
/// The kernel refuses much more, and no machine has as much.
const MAX_MILLICPU: i64 = 100_000_000;
/// Version 1 shows no limit as the most pages that fit 63 bits.
const UNLIMITED_BYTES: i64 = 1 << 62;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read or write {0}: {1}")]
    File(PathBuf, io::Error),
    #[error("{0:?} is not the pod's own cgroup")]
    NotOwnCgroup(String),
    #[error("it uses more memory than its limit")]
    OverLimit,
}

/// One machine's hierarchies.
pub(crate) struct Tree {
    is_v2: bool,
    cpu: PathBuf,
    memory: PathBuf,
    pods_dir: PathBuf,
}

pub(crate) struct PodCgroup<'a> {
    tree: &'a Tree,
    pod: &'a PodMeta,
}

impl Tree {
    pub(crate) fn new(layout: &CgroupLayout) -> Self {
        let (is_v2, mount) = (layout.version == 2, Path::new(&layout.mount));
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
        [&self.cpu, &self.memory].map(|root| root.join(&self.pods_dir)).into_iter().try_for_each(|dir| {
            rustix::fs::access(&dir, Access::WRITE_OK).map_err(|error| Error::File(dir, error.into()))
        })
    }

    /// A static pod's is refused too, as only an annotation says that it is the pod's.
    pub(crate) fn pod<'a>(&'a self, pod: &'a PodMeta) -> Result<PodCgroup<'a>, Error> {
        let dir = Path::new(&pod.cgroup_dir);
        let name = dir.file_name().unwrap_or_default().to_string_lossy().replace('_', "-");
        let is_own = pod.reclaimed
            && dir.starts_with(&self.pods_dir)
            && dir.components().all(|part| matches!(part, Component::Normal(_)))
            && name.trim_end_matches(".slice").ends_with(&format!("pod{}", pod.uid));
        is_own
            .then_some(PodCgroup { tree: self, pod })
            .ok_or_else(|| Error::NotOwnCgroup(pod.cgroup_dir.clone()))
    }
}

impl PodCgroup<'_> {
    fn cpu_dir(&self) -> PathBuf {
        self.tree.cpu.join(&self.pod.cgroup_dir)
    }

    fn memory_dir(&self) -> PathBuf {
        self.tree.memory.join(&self.pod.cgroup_dir)
    }

    /// The kubelet removes them one hierarchy at a time.
    pub(crate) fn is_gone(&self) -> bool {
        !self.cpu_dir().is_dir() || !self.memory_dir().is_dir()
    }

    pub(crate) fn millicpu(&self) -> Option<i64> {
        let (quota, period) = self.bandwidth(&self.cpu_dir()).ok()?;
        quota?.checked_mul(1000)?.checked_div(period)
    }

    /// `None` is no limit.
    pub(crate) fn limit_cpu(&self, millicpu: Option<i64>) -> Result<(), Error> {
        if self.tree.is_v2 {
            return self.set_bandwidth(&self.cpu_dir(), millicpu);
        }
        // Version 1 refuses a quota below a child's, and a container whose limit is above its pod's quota cannot
        // start. So containers are lowered with the pod, and while one waits they are limited in its place.
        let awaited =
            self.pod.containers.iter().filter(|it| it.waiting).filter_map(|it| it.millicpu_limit).max();
        let for_pod = millicpu.map(|millicpu| millicpu.max(awaited.unwrap_or(0)));
        let limit_containers = || {
            let own = self.pod.containers.iter().filter(|it| {
                let dir = Path::new(&it.cgroup_dir);
                dir.file_name().is_some() && dir.parent() == Some(self.pod.cgroup_dir.as_ref())
            });
            for container in own {
                let limit = container.millicpu_limit.or(millicpu.filter(|_| for_pod > millicpu));
                let limit = limit.map(|limit| limit.min(millicpu.unwrap_or(limit)));
                // One that has just ended is no fault, and the pod's own write shows any that is.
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
        let text = match self.tree.is_v2 {
            true => read(&dir.join("cpu.max"))?,
            false => [read(&dir.join("cpu.cfs_quota_us"))?, read(&dir.join("cpu.cfs_period_us"))?].join(" "),
        };
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok().filter(|&number| number > 0));
        let (quota, period) = (numbers.next().flatten(), numbers.next().flatten());
        Ok((
            quota,
            period.ok_or_else(|| Error::File(dir.into(), io::Error::other("it shows no CPU period")))?,
        ))
    }

    /// Each write refills the cgroup's runtime, so none is made in vain.
    fn set_bandwidth(&self, dir: &Path, millicpu: Option<i64>) -> Result<(), Error> {
        let (before, period) = self.bandwidth(dir)?;
        match (micros(millicpu, period), self.tree.is_v2) {
            (quota, _) if quota == before => Ok(()),
            (quota, true) => write(&dir.join("cpu.max"), &format!("{} {period}", or_max(quota))),
            (quota, false) => write(&dir.join("cpu.cfs_quota_us"), &quota.unwrap_or(-1).to_string()),
        }
    }

    /// `None` is no limit. Where the pod already uses more, version 2 kills it, and version 1 refuses.
    pub(crate) fn limit_memory(&self, bytes: Option<i64>) -> Result<(), Error> {
        let page = rustix::param::page_size() as i64;
        let bytes = bytes.filter(|&bytes| bytes < UNLIMITED_BYTES).map(|bytes| bytes / page * page);
        let (file, text) = match self.tree.is_v2 {
            true => ("memory.max", or_max(bytes)),
            false => ("memory.limit_in_bytes", bytes.unwrap_or(-1).to_string()),
        };
        let path = self.memory_dir().join(file);
        if read(&path)?.trim().parse().ok().filter(|before| (0..UNLIMITED_BYTES).contains(before)) == bytes {
            return Ok(());
        }
        write(&path, &text).map_err(|error| match error {
            Error::File(_, error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => Error::OverLimit,
            other => other,
        })
    }

    /// Kills every process of the pod.
    pub(crate) fn kill(&self) -> Result<(), Error> {
        let (dir, kill_file) = (self.memory_dir(), self.memory_dir().join("cgroup.kill"));
        if kill_file.exists() {
            return write(&kill_file, "1");
        }
        let pids = processes(&dir);
        let outcomes: Vec<_> =
            pids.iter().map(|&pid| rustix::process::kill_process(pid, Signal::KILL)).collect();
        match outcomes.into_iter().find_map(|outcome| outcome.err().filter(|&error| error != Errno::SRCH)) {
            Some(error) => Err(Error::File(dir, error.into())),
            None if pids.is_empty() => Err(Error::File(
                dir,
                io::Error::other("it shows no process (is this the host's PID namespace?)"),
            )),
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
    fs::read_to_string(path).map_err(|error| Error::File(path.into(), error))
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(|error| Error::File(path.into(), error))
}
