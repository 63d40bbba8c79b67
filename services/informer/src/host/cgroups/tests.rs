use std::time::Duration;

use serde_json::json;
use ullage_k8s::QosClass::*;

use super::*;
use crate::host::tests::Tree;

/// A machine with these directories, in each version of cgroups.
fn trees(dirs: &[&str]) -> [Tree; 2] {
    let v1 = Tree::new();
    let v2 = Tree::new();
    for dir in dirs {
        v1.write_v1_cgroup(dir, 0, 0);
        v2.write_v2_cgroup(dir, 0, 0);
    }
    [v1, v2]
}

fn pod(uid: &str, qos_class: QosClass) -> Pod {
    Pod { uid: uid.into(), qos_class, ..Pod::default() }
}

#[test]
fn pod_directories_follow_the_driver_the_root_and_the_class() {
    for (uid, class, want) in [
        ("111-222-333", Guaranteed, "kubepods/pod111-222-333"),
        ("111-222-333", Burstable, "kubepods/burstable/pod111-222-333"),
        ("111-222-333", BestEffort, "kubepods/besteffort/pod111-222-333"),
        ("uid1", Guaranteed, "kubepods.slice/kubepods-poduid1.slice"),
        ("uid1", Burstable, "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poduid1.slice"),
        ("uid1", BestEffort, "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-poduid1.slice"),
        ("1-2", BestEffort, "kubelet/kubepods/besteffort/pod1-2"),
        ("1-2", Guaranteed, "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_2.slice"),
        (
            "1-2",
            Burstable,
            "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-pod1_2.slice",
        ),
    ] {
        for (tree, version) in trees(&[want]).iter().zip([1, 2]) {
            let cgroups = tree.cgroups();
            assert_eq!(cgroups.pod_dir(&pod(uid, class)).as_deref(), Some(want));
            assert_eq!(cgroups.pod_dir(&pod("unstarted", class)), None);
            assert_eq!(cgroups.describe().unwrap().version, version);
        }
    }
}

#[test]
fn container_directories_follow_the_runtime() {
    let id = "703b1b4e811f56673d68f9531204e5dd4963e734e2929a7056fd5f33fde4abaf";
    let slice = "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod6553a60b_2b97.slice";
    for (pod_dir, runtime, name) in [
        (slice, "docker", format!("docker-{id}.scope")),
        (slice, "containerd", format!("cri-containerd-{id}.scope")),
        (slice, "cri-o", format!("crio-{id}.scope")),
        ("kubepods/podx", "docker", id.into()),
        ("kubepods/podx", "containerd", id.into()),
        ("kubepods/podx", "cri-o", format!("crio-{id}")),
    ] {
        let want = format!("{pod_dir}/{name}");
        for cgroups in trees(&[&want]).iter().map(Tree::cgroups) {
            let dir = |id: &str| cgroups.container_dir(Some(pod_dir), id);
            assert_eq!(dir(&format!("{runtime}://{id}")), Ok(Some(want.clone())));
            assert_eq!((dir(""), dir(&format!("{runtime}://exited"))), (Ok(None), Ok(None)));
            for wrong in ["invalid", &format!("crio://{id}"), "docker://", "docker://../.."] {
                assert!(dir(wrong).is_err(), "{wrong}");
            }
        }
    }
}

#[test]
fn a_static_pod_uses_the_kubelets_uid_and_cannot_leave_the_root() {
    let [_, tree] = trees(&["kubepods/besteffort/podabc", "kubepods/besteffort/podx", "system.slice"]);
    let dir = |uid: &str| tree.cgroups().pod_dir(&Pod { static_uid: Some(uid.into()), ..Pod::default() });
    assert_eq!(dir("abc").as_deref(), Some("kubepods/besteffort/podabc"));
    assert_eq!(dir("x/../../../system.slice"), None);
}

#[test]
fn flags_decide_and_else_the_pods_and_else_the_kubelet() {
    let dirs =
        ["kubepods.slice", "kubepods/podx", "my-root/kubepods", "my_root.slice/my_root-kubepods.slice"];
    let [_, tree] = trees(&dirs);
    let flags = |root: Option<&str>, cgroup_driver| CgroupArgs {
        cgroup_root: root.map(Into::into),
        cgroup_driver,
        cgroup_version: None,
    };
    let kubelet = |root: &str, driver: &str| {
        Some(KubeletConfig { cgroup_root: root.into(), cgroup_driver: driver.into(), ..Default::default() })
    };
    let running = pod("x", Guaranteed);
    for (args, kubelet, pods, want) in [
        (flags(None, None), None, &[][..], "kubepods.slice"),
        (flags(None, None), kubelet("", "cgroupfs"), &[], "kubepods"),
        (flags(None, None), kubelet("/my-root", "systemd"), &[], dirs[3]),
        (flags(None, None), kubelet("/my-root", "systemd"), &[&running], "kubepods"),
        (flags(None, Some(Driver::Systemd)), None, &[&running], "kubepods.slice"),
        (flags(Some("my-root"), Some(Driver::Cgroupfs)), None, &[&running], "my-root/kubepods"),
        (flags(Some("my_root.slice"), None), None, &[], dirs[3]),
    ] {
        let cgroups = Cgroups::detect(&tree.host(), &args, kubelet.as_ref(), pods);
        assert_eq!(cgroups.describe().unwrap().pods_dir, want, "{args:?} {kubelet:?}");
    }
    let forced = CgroupArgs { cgroup_version: Some(1), ..CgroupArgs::default() };
    let error = Cgroups::detect(&tree.host(), &forced, None, &[]).describe().unwrap_err();
    for tried in
        ["kubepods.slice, ", "kubepods, ", "kubelet.slice/kubelet-kubepods.slice, ", "kubelet/kubepods"]
    {
        assert!(error.contains(&format!("sys/fs/cgroup/cpuacct/{tried}")), "{error}");
    }
}

#[test]
fn a_host_application_stays_below_the_root() {
    let best_effort = "kubepods.slice/kubepods-besteffort.slice/yarn/jobs";
    let dirs = [best_effort, "host-latency-sensitive/a", "host-best-effort/a", "a", "etc"];
    let path = |base, parent, relative| json!({"cgroupPath": {"base": base, "parentDir": parent, "relativePath": relative}});
    for cgroups in trees(&dirs).iter().map(Tree::cgroups) {
        for (application, want) in [
            (json!({"name": "a", "qos": "LSR"}), Ok(dirs[1])),
            (json!({"name": "a", "qos": "BE"}), Ok(dirs[2])),
            (json!({"name": "a"}), Ok("a")),
            (path("KubepodsBesteffort", "yarn/", "jobs"), Ok(best_effort)),
            (path("CgroupRoot", "", "/etc"), Ok("etc")),
            (path("CgroupRoot", "..", "."), Err("may not contain \"..\"")),
            (path("Kubepods", "x", "../../a"), Err("may not contain \"..\"")),
            (json!({"name": "../a", "qos": "BE"}), Err("may not contain \"..\"")),
            (path("CgroupRoot", "/", "."), Err("no cgroup below the root")),
            (json!({"name": "a\n"}), Err("may not contain control characters")),
            (json!({"qos": "BE"}), Err("no cgroup below the root")),
            (path("Pods", "", "a"), Err("cgroupPath.base is \"Pods\"")),
            (json!({"name": "b"}), Err("/b does not exist")),
        ] {
            let got = cgroups.host_application_dir(&serde_json::from_value(application.clone()).unwrap());
            match want {
                Ok(dir) => assert_eq!(got.as_deref(), Ok(dir), "{application}"),
                Err(cause) => assert!(got.unwrap_err().contains(cause), "{application}"),
            }
        }
    }
}

#[test]
fn both_versions_give_the_working_set() {
    let [v1, v2] = trees(&[]);
    v1.write_v1_cgroup("kubepods/podx", 2_000_000, 400);
    v2.write_v2_cgroup("kubepods/podx", 2_000_000, 400);
    for cgroups in [v1.cgroups(), v2.cgroups()] {
        let want = Counters {
            cpu_time: Duration::from_secs(2),
            working_set_bytes: 400,
            active_file_bytes: 7,
            inactive_file_bytes: 100,
            ..Counters::default()
        };
        let read = |dir| CgroupReader::default().read(&cgroups, dir);
        assert_eq!(read("kubepods/podx"), Ok(Some(want)));
        assert_eq!(read("kubepods/pody"), Ok(None));
        assert!(read("kubepods").unwrap_err().contains("is accounting on?"));
    }
}

#[test]
fn a_reader_follows_a_cgroup_that_is_idle_busy_removed_and_created_again() {
    let [_, tree] = trees(&[]);
    let dir = "kubepods/podx";
    tree.write_v2_cgroup(dir, 1, 400);
    let cgroups = tree.cgroups();
    let mut reader = CgroupReader::default();
    let mut read = || reader.read(&cgroups, dir).unwrap().map(|counters| counters.working_set_bytes);
    let write = |file: &str, text| tree.write(&format!("sys/fs/cgroup/{dir}/{file}"), text);
    assert_eq!(read(), Some(400));

    write("memory.stat", "inactive_file 200");
    assert_eq!([(); 10].map(|()| read())[8..], [Some(400), Some(300)]);
    write("memory.stat", "inactive_file 300");
    write("cpu.stat", "usage_usec 2");
    assert_eq!(read(), Some(200));

    std::fs::remove_dir_all(cgroups.cpu_dir(dir)).unwrap();
    assert_eq!(read(), None);
    tree.write_v2_cgroup(dir, 0, 7);
    assert_eq!(read(), Some(7));
}
