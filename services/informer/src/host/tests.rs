use tempfile::TempDir;
use ullage_proto::informer::{Cpu, HugePages, NumaNode, Socket};

use super::*;

/// A machine made of files.
pub(crate) struct Tree(TempDir);

impl Tree {
    /// With 4 CPUs, and 8 MiB of which 3 are used.
    pub(crate) fn new() -> Self {
        let tree = Self(TempDir::new().unwrap());
        tree.write("proc/meminfo", "MemTotal:  8192 kB\nMemFree: 4096 kB\nMemAvailable:  7000 kB\nInactive(file): 1000 kB\nSReclaimable: 24 kB\n");
        tree.set_user_ticks(0);
        tree
    }

    pub(crate) fn set_user_ticks(&self, ticks: u64) {
        self.write(
            "proc/stat",
            &format!("cpu  {ticks} 1 2 900 800 3 4 5 70 60\ncpu0 0\ncpu1 0\ncpu2 0\ncpu3 0\nintr 9\n"),
        );
    }

    pub(crate) fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub(crate) fn write_v1_cgroup(&self, dir: &str, cpu_micros: u64, memory: u64) {
        self.write(&format!("sys/fs/cgroup/cpu,cpuacct/{dir}/cpuacct.usage"), &format!("{cpu_micros}000\n"));
        self.write(
            &format!("sys/fs/cgroup/memory/{dir}/memory.usage_in_bytes"),
            &format!("{}\n", memory + 100),
        );
        self.write(
            &format!("sys/fs/cgroup/memory/{dir}/memory.stat"),
            "inactive_file 0\ntotal_inactive_file 100\ntotal_active_file 7\n",
        );
    }

    pub(crate) fn write_v2_cgroup(&self, dir: &str, cpu_micros: u64, memory: u64) {
        self.write("sys/fs/cgroup/cgroup.controllers", "cpu memory\n");
        self.write(
            &format!("sys/fs/cgroup/{dir}/cpu.stat"),
            &format!("usage_usec {cpu_micros}\nuser_usec 1\n"),
        );
        self.write(&format!("sys/fs/cgroup/{dir}/memory.current"), &format!("{}\n", memory + 100));
        self.write(&format!("sys/fs/cgroup/{dir}/memory.stat"), "active_file 7\ninactive_file 100\n");
    }

    /// The cgroups as they are detected with no flags, kubelet settings or pods.
    pub(crate) fn cgroups(&self) -> Cgroups {
        Cgroups::detect(&self.host(), &CgroupArgs::default(), None, &[])
    }

    pub(crate) fn host(&self) -> Host {
        Host::new(self.0.path().into())
    }
}

#[test]
fn proc_gives_busy_time_and_the_working_set() {
    let tree = Tree::new();
    tree.set_user_ticks(100);
    assert_eq!(tree.host().cpu_time().unwrap(), CpuTime { cpus: 4, busy: Duration::from_millis(1150) });
    let want = Memory {
        total_bytes: 8 << 20,
        working_set_bytes: 3 << 20,
        active_cache_bytes: 0,
        free_bytes: Some(4 << 20),
    };
    assert_eq!(tree.host().memory().unwrap(), want);
    tree.write("proc/meminfo", "MemTotal: 8192 kB\nMemFree: 1 kB\nMemAvailable: 7168 kB\n");
    assert_eq!(tree.host().memory().unwrap().working_set_bytes, 1 << 20);
}

#[test]
fn freed_pages_that_a_cpu_still_lists_are_not_in_the_working_set() {
    let tree = Tree::new();
    let list =
        |cpu, count| format!("    cpu: {cpu}\n      count: {count}\n      high:  900\n      batch: 63\n");
    let zone =
        |name| format!("Node 0, zone {name}\n  pages free 1024\n  pagesets\n{}{}", list(0, 3), list(1, 5));
    tree.write("proc/zoneinfo", &(zone("DMA32") + &zone("Normal")));
    let freed = 16 * rustix::param::page_size() as i64;
    assert_eq!(tree.host().memory().unwrap().working_set_bytes, (3 << 20) - freed);
    tree.write("proc/zoneinfo", &list(0, i64::MAX).repeat(2));
    assert_eq!(tree.host().memory().unwrap().working_set_bytes, 0);
}

#[test]
fn a_wrong_file_is_named() {
    let tree = Tree::new();
    for text in ["", "cpu  1 2", "cpu  x 1 1 1 1 1 1 1", "cpu  18446744073709551615 1 1 1 1 1 1 1"] {
        tree.write("proc/stat", text);
        assert!(tree.host().cpu_time().unwrap_err().to_string().contains("proc/stat is not in"), "{text}");
    }
    for text in ["0-4294967295,0-9", "3-1", "0-"] {
        tree.write("sys/devices/system/cpu/online", text);
        assert!(
            topology::read(&tree.host()).unwrap_err().to_string().contains("cpu/online is not in"),
            "{text}"
        );
    }
}

#[test]
fn topology_allows_offline_cpus_and_sparse_numa_nodes_that_lack_cpus_or_memory() {
    let tree = Tree::new();
    for (path, text) in [
        ("cpu/online", "0,2-4\n"),
        ("cpu/present", "0-4\n"),
        ("cpu/offline", "1,5-255\n"),
        ("cpu/cpu0/topology/physical_package_id", "0\n"),
        ("cpu/cpu2/topology/core_id", "1\n"),
        ("cpu/cpu2/topology/physical_package_id", "0\n"),
        ("cpu/cpu3/topology/physical_package_id", "1\n"),
        ("cpu/cpu4/topology/physical_package_id", "-1\n"),
        ("node/online", "0,2,252\n"),
        ("node/node0/cpulist", "0-1\n"),
        ("node/node0/meminfo", "Node 0 MemTotal: 0 kB\n"),
        ("node/node2/cpulist", "2-3\n"),
        ("node/node2/meminfo", "Node 2 MemTotal: 1024 kB\n"),
        ("node/node252/cpulist", "\n"),
        ("node/node252/meminfo", "\nNode 252 MemTotal:   7168 kB\nNode 252 MemFree: 1 kB\n"),
        ("node/node252/hugepages/hugepages-1048576kB/nr_hugepages", "0\n"),
        ("node/node252/hugepages/hugepages-2048kB/nr_hugepages", "3\n"),
    ] {
        tree.write(&format!("sys/devices/system/{path}"), text);
    }
    let topology = topology::read(&tree.host()).unwrap();
    assert_eq!(topology.cpus.iter().map(|cpu| cpu.id).collect::<Vec<_>>(), [0, 2, 3, 4]);
    assert_eq!(topology.cpus[1], Cpu { id: 2, core: Some(1), socket: Some(0), numa_node: Some(2) });
    assert_eq!(topology.cpus[3], Cpu { id: 4, ..Cpu::default() });
    assert_eq!(topology.offline_cpus, [1]);
    assert_eq!(
        topology.sockets,
        [Socket { id: 0, numa_nodes: vec![0, 2] }, Socket { id: 1, numa_nodes: vec![2] }]
    );
    let huge_pages =
        vec![HugePages { page_bytes: 2 << 20, pages: 3 }, HugePages { page_bytes: 1 << 30, pages: 0 }];
    let want = [
        NumaNode { id: 0, cpus: vec![0], ..NumaNode::default() },
        NumaNode { id: 2, cpus: vec![2, 3], memory_bytes: 1 << 20, ..NumaNode::default() },
        NumaNode { id: 252, memory_bytes: 7 << 20, huge_pages, ..NumaNode::default() },
    ];
    assert_eq!(topology.numa_nodes, want);
}

#[test]
fn a_kernel_without_numa_has_one_node() {
    let tree = Tree::new();
    tree.write("sys/devices/system/cpu/online", "0-1\n");
    tree.write("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "1\n");
    let huge_pages = vec![HugePages { page_bytes: 2 << 20, pages: 1 }];
    let want = NumaNode { cpus: vec![0, 1], memory_bytes: 8 << 20, huge_pages, ..NumaNode::default() };
    assert_eq!(topology::read(&tree.host()).unwrap().numa_nodes, [want]);
}
