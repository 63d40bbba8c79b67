use tempfile::TempDir;
use ullage_k8s::{Pod, QosClass};
use ullage_proto::informer::{Cpu, NumaNode};

use super::{cgroups::Counters, *};

/// A machine made of files.
pub(crate) struct Tree(TempDir);

impl Tree {
    /// With 4 CPUs, and 8 MiB of which 3 are used.
    pub(crate) fn new() -> Self {
        let tree = Self(TempDir::new().unwrap());
        tree.write("proc/meminfo", "MemTotal:  8192 kB\nMemFree: 1 kB\nMemAvailable:  5120 kB\n");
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

    pub(crate) fn write_v2_cgroup(&self, dir: &str, cpu_micros: u64, memory: u64) {
        self.write("sys/fs/cgroup/cgroup.controllers", "cpu memory\n");
        self.write(
            &format!("sys/fs/cgroup/{dir}/cpu.stat"),
            &format!("usage_usec {cpu_micros}\nuser_usec 1\n"),
        );
        self.write(&format!("sys/fs/cgroup/{dir}/memory.current"), &format!("{}\n", memory + 100));
        self.write(&format!("sys/fs/cgroup/{dir}/memory.stat"), "active_file 7\ninactive_file 100\n");
    }

    pub(crate) fn host(&self) -> Host {
        Host::new(self.0.path().into())
    }
}

#[test]
fn proc_gives_busy_time_and_used_memory() {
    let tree = Tree::new();
    tree.set_user_ticks(100);
    assert_eq!(tree.host().cpu_time().unwrap(), CpuTime { cpus: 4, busy: Duration::from_millis(1150) });
    assert_eq!(tree.host().memory().unwrap(), Memory { total_bytes: 8 << 20, used_bytes: 3 << 20 });
}

#[test]
fn a_wrong_file_is_named() {
    let tree = Tree::new();
    for text in ["", "cpu  1 2", "cpu  x 1 1 1 1 1 1 1", "cpu  18446744073709551615 1 1 1 1 1 1 1"] {
        tree.write("proc/stat", text);
        assert!(tree.host().cpu_time().unwrap_err().to_string().contains("proc/stat is not in"), "{text}");
    }
    tree.write("sys/devices/system/cpu/online", "0-4294967295,0-9");
    assert!(tree.host().topology().unwrap_err().to_string().contains("cpu/online is not in"));
}

#[test]
fn pod_directories_follow_the_driver_and_the_class() {
    use QosClass::*;
    for (root, qos_class, want) in [
        ("kubepods", Guaranteed, "kubepods/pod1-2"),
        ("kubepods", Burstable, "kubepods/burstable/pod1-2"),
        ("kubelet/kubepods", BestEffort, "kubelet/kubepods/besteffort/pod1-2"),
        ("kubepods.slice", Guaranteed, "kubepods.slice/kubepods-pod1_2.slice"),
        (
            "kubepods.slice",
            Burstable,
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice",
        ),
        (
            "kubelet.slice/kubelet-kubepods.slice",
            Guaranteed,
            "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_2.slice",
        ),
    ] {
        let tree = Tree::new();
        tree.write_v2_cgroup(root, 0, 0);
        let pod = Pod { uid: "1-2".into(), qos_class, ..Pod::default() };
        assert_eq!(tree.host().cgroups().unwrap().dir_of(&pod).unwrap(), want);
    }
}

#[test]
fn a_static_pod_uses_the_kubelets_uid_and_cannot_leave_the_root() {
    let tree = Tree::new();
    tree.write_v2_cgroup("kubepods", 0, 0);
    let dir = |uid: &str| {
        tree.host().cgroups().unwrap().dir_of(&Pod { static_uid: Some(uid.into()), ..Pod::default() })
    };
    assert_eq!(dir("abc").as_deref(), Some("kubepods/besteffort/podabc"));
    assert_eq!(dir("x/../../../system.slice"), None);
}

#[test]
fn both_cgroup_versions_give_the_working_set() {
    let (v1, v2) = (Tree::new(), Tree::new());
    v2.write_v2_cgroup("kubepods/podx", 2_000_000, 400);
    v1.write("sys/fs/cgroup/cpuacct/kubepods/podx/cpuacct.usage", "2000000000\n");
    v1.write("sys/fs/cgroup/memory/kubepods/podx/memory.usage_in_bytes", "500\n");
    v1.write("sys/fs/cgroup/memory/kubepods/podx/memory.stat", "inactive_file 0\ntotal_inactive_file 100\n");
    for cgroups in [v1.host().cgroups().unwrap(), v2.host().cgroups().unwrap()] {
        let want = Counters { cpu_time: Duration::from_secs(2), working_set_bytes: 400 };
        assert_eq!(cgroups.counters("kubepods/podx"), Some(want));
        assert_eq!(cgroups.counters("kubepods/pody"), None);
    }
    assert!(Tree::new().host().cgroups().unwrap_err().contains("sys/fs/cgroup/memory/kubepods.slice, "));
}

#[test]
fn topology_allows_offline_cpus_and_sparse_empty_numa_nodes() {
    let tree = Tree::new();
    for (path, text) in [
        ("cpu/online", "0,2-3\n"),
        ("cpu/cpu2/topology/core_id", "1\n"),
        ("cpu/cpu2/topology/physical_package_id", "-1\n"),
        ("node/online", "0,8\n"),
        ("node/node0/cpulist", "0,2-3\n"),
        ("node/node0/meminfo", "Node 0 MemTotal: 0 kB\n"),
        ("node/node8/cpulist", "\n"),
        ("node/node8/meminfo", "\nNode 8 MemTotal:   8192 kB\nNode 8 MemFree: 1 kB\n"),
    ] {
        tree.write(&format!("sys/devices/system/{path}"), text);
    }
    let topology = tree.host().topology().unwrap();
    assert_eq!(topology.cpus.iter().map(|cpu| cpu.id).collect::<Vec<_>>(), [0, 2, 3]);
    assert_eq!(topology.cpus[1], Cpu { id: 2, core: Some(1), socket: None });
    let want = [
        NumaNode { id: 0, cpus: vec![0, 2, 3], memory_bytes: 0 },
        NumaNode { id: 8, cpus: vec![], memory_bytes: 8 << 20 },
    ];
    assert_eq!(topology.numa_nodes, want);
}
