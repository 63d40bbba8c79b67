//! A machine made of files, for tests that need to know what is idle.

use std::fs;

use anyhow::Result;
use tempfile::TempDir;

/// The host has 8 CPUs that do nothing, and 16 GiB.
pub(crate) struct HostTree(TempDir);

impl HostTree {
    /// What the default thresholds leave of it while nothing is used.
    pub(crate) const IDLE_MILLICPU: i64 = 4800;
    pub(crate) const IDLE_MEMORY: i64 = (16 << 30) - (16 << 30) * 35 / 100;

    pub(crate) fn new() -> Result<Self> {
        let tree = Self(TempDir::new()?);
        tree.write("proc/stat", &format!("cpu  0 0 0 0 0 0 0 0 0 0\n{}", "cpuN 0\n".repeat(8)))?;
        tree.write("sys/devices/system/cpu/online", "0-7\n")?;
        tree.use_memory_gib(0)?;
        Ok(tree)
    }

    pub(crate) fn root(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub(crate) fn use_memory_gib(&self, used: i64) -> Result<()> {
        self.write(
            "proc/meminfo",
            &format!("MemTotal: {} kB\nMemAvailable: {} kB\n", 16 << 20, (16 - used) << 20),
        )
    }

    /// A cgroup of version 2 that uses no CPU.
    pub(crate) fn add_cgroup(&self, dir: &str, working_set_bytes: i64) -> Result<()> {
        self.write("sys/fs/cgroup/cgroup.controllers", "cpu memory\n")?;
        self.write(&format!("sys/fs/cgroup/{dir}/cpu.stat"), "usage_usec 5\n")?;
        self.write(&format!("sys/fs/cgroup/{dir}/memory.stat"), "inactive_file 0\n")?;
        self.write(&format!("sys/fs/cgroup/{dir}/memory.current"), &working_set_bytes.to_string())
    }

    pub(crate) fn read(&self, path: &str) -> Result<String> {
        Ok(fs::read_to_string(self.0.path().join(path))?)
    }

    /// Atomic, as the informer may be reading.
    pub(crate) fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.0.path().join(path);
        let draft = self.0.path().join("draft");
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(&draft, text)?;
        Ok(fs::rename(draft, path)?)
    }
}
