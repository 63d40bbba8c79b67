//! Tests on trees of plain files, with the names and formats of the kernel's documentation.

mod weights;

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;
use ullage_proto::informer::{CgroupLayout, ContainerMeta, PodUsage};

use super::*;
use crate::fixtures::*;

const QUOTA: &str = "--cpu-policy quota";
const POD: &str = "kubepods/besteffort/poda";

struct Machine(TempDir, u32);

impl Machine {
    /// With no limits on any of `dirs`, or on those above them.
    fn new(version: u32, dirs: &[&str]) -> Self {
        let machine = Self(TempDir::new().unwrap(), version);
        for dir in dirs.iter().flat_map(|dir| Path::new(dir).ancestors()).map(Path::display) {
            let files = match version {
                1 => vec![
                    (format!("cpu,cpuacct/{dir}/cpu.cfs_quota_us"), "-1\n"),
                    (format!("cpu,cpuacct/{dir}/cpu.cfs_period_us"), "100000\n"),
                    (format!("cpu,cpuacct/{dir}/cpu.shares"), "512\n"),
                    (format!("memory/{dir}/memory.limit_in_bytes"), "9223372036854771712\n"),
                ],
                _ => vec![
                    (format!("./{dir}/cpu.max"), "max 100000\n"),
                    (format!("./{dir}/memory.max"), "max\n"),
                    (format!("./{dir}/cpu.weight"), "20\n"),
                    (format!("./{dir}/cpu.idle"), "0\n"),
                ],
            };
            for (path, text) in files {
                machine.write(&path, text);
            }
        }
        machine
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.0.path().join(path).parent().unwrap()).unwrap();
        fs::write(self.0.path().join(path), text).unwrap();
    }

    /// A sample of a node with 10 cores, of which `others` are used outside the pods.
    fn sample(&self, others: i64, pods: Vec<PodUsage>) -> WatchUsageResponse {
        let mount = self.0.path().display().to_string();
        let pods_dir = "kubepods".into();
        let cgroups = Some(CgroupLayout { version: self.1, mount, pods_dir, driver: String::new() });
        WatchUsageResponse { cgroups, ..sample((10, 10), (others, 0), pods) }
    }

    /// Every file that has been written to, which is those without a final newline.
    fn written(&self) -> Vec<String> {
        let mut paths = vec![self.0.path().to_owned()];
        let mut found = BTreeMap::new();
        while let Some(path) = paths.pop() {
            paths.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
            if let Ok(text) = fs::read_to_string(&path)
                && !text.ends_with('\n')
            {
                found.insert(path.strip_prefix(self.0.path()).unwrap().display().to_string(), text);
            }
        }
        found.iter().map(|(path, text)| format!("{} {text}", path.replace(POD, "POD"))).collect()
    }
}

fn with_memory(bytes: i64) -> PodUsage {
    edited(batch("a", (4, 0), None), |pod| _ = pod.requests.insert(RECLAIMED_MEMORY.into(), bytes))
}

#[test]
fn only_a_reclaimed_pods_own_cgroup_is_written_and_turning_off_restores_it() {
    for (version, limited, restored) in [
        (
            1,
            ["cpu,cpuacct/POD/cpu.cfs_quota_us 400000", "memory/POD/memory.limit_in_bytes 1048576"],
            ["-1", "-1"],
        ),
        (2, ["POD/cpu.max 400000 100000", "POD/memory.max 1048576"], ["max 100000", "max"]),
    ] {
        let machine = Machine::new(version, &[POD, "kubepods/besteffort/podb", "system/podc"]);
        let at = |uid, dir: &str| edited(batch(uid, (1, 1), None), |pod| pod.cgroup_dir = dir.into());
        let pods = vec![
            with_memory((1 << 20) + 5),
            edited(batch("b", (1, 1), None), |pod| pod.reclaimed = false),
            at("mirror", "kubepods/besteffort/podb"),
            at("c", "kubepods/../system/podc"),
            at("c", "system/podc"),
            at("c", "kubepods/besteffort"),
            at("c", ""),
            at("gone", "kubepods/podgone"),
        ];
        let sample = machine.sample(0, pods);
        let mut limiter = Limiter::default();
        let limits = limiter.limit(&sample, &settings(QUOTA), &Quotas::default());
        assert_eq!((limits.pods.len(), limits.error), (1, None));
        assert_eq!(machine.written(), limited);
        assert_eq!(Limiter::default().restore(&sample).error, None);
        assert_eq!(
            Vec::from_iter(machine.written().iter().map(|it| it.split_once(' ').unwrap().1)),
            restored
        );
    }
}

#[test]
fn a_new_process_goes_on_from_the_quotas_that_it_finds() {
    let machine = Machine::new(2, &[POD]);
    let quota = |limiter: &mut Limiter, others| {
        limiter
            .limit(&machine.sample(others, vec![with_memory(G)]), &settings(QUOTA), &Quotas::default())
            .pods[0]
            .millicpu
    };
    assert_eq!(quota(&mut Limiter::default(), 6), 500);
    let restarted = &mut Limiter::default();
    assert_eq!([0; 5].map(|others| quota(restarted, others)), [1500, 2500, 3500, 4000, 4000]);
}

#[test]
fn ordinary_requests_and_limits_bound_the_reclaimed_ones() {
    let pod = |request, limit| {
        let mut pod = with_memory(100).pod.unwrap();
        pod.requests.insert(MEMORY.into(), request);
        pod.limits.extend([(MEMORY.into(), limit), (CPU.into(), limit)]);
        (demand(&pod, None, false).max, memory_limit(&pod).unwrap())
    };
    assert_eq!([pod(10, 9000), pod(200, 9000), pod(10, 50)], [(4000, 100), (4000, 200), (50, 50)]);
}

#[test]
fn in_version_1_containers_go_down_with_their_pod_and_one_that_waits_can_still_start() {
    let machine = Machine::new(1, &[&format!("{POD}/limited"), &format!("{POD}/plain")]);
    let sample = |is_waiting| {
        let container = |name: &str, millicpu_limit, waiting| ContainerMeta {
            cgroup_dir: format!("{POD}/{name}"),
            millicpu_limit,
            waiting,
            ..ContainerMeta::default()
        };
        let containers =
            [("limited", Some(2000), false), ("plain", None, false), ("..", Some(3000), is_waiting)];
        let containers = containers.map(|(name, limit, waiting)| container(name, limit, waiting)).into();
        machine.sample(6, vec![edited(with_memory(i64::MAX), |pod| pod.containers = containers)])
    };
    let quotas = || {
        Vec::from_iter(
            machine
                .written()
                .iter()
                .map(|it| it.replace("cpu,cpuacct/POD", "").replace("/cpu.cfs_quota_us", "")),
        )
    };
    Limiter::default().limit(&sample(true), &settings(QUOTA), &Quotas::default());
    assert_eq!(quotas(), [" 300000", "/limited 50000", "/plain 50000"]);
    Limiter::default().limit(&sample(false), &settings(QUOTA), &Quotas::default());
    assert_eq!(quotas(), [" 50000", "/limited 50000", "/plain -1"]);
    Limiter::default().restore(&sample(false));
    assert_eq!(quotas(), [" -1", "/limited 200000", "/plain -1"]);
}

#[test]
fn limits_that_cannot_be_set_give_an_error_that_names_the_path() {
    let machine = Machine::new(2, &[POD]);
    let mut limiter = Limiter::default();
    fs::remove_file(machine.0.path().join(POD).join("cpu.max")).unwrap();
    let sample = machine.sample(0, vec![edited(with_memory(G), |pod| pod.phase = "Running".into())]);
    let faults = [(); 6].map(|()| limiter.limit(&sample, &settings(QUOTA), &Quotas::default()).error);
    assert!(faults[4].is_none() && faults[5].as_ref().unwrap().contains("poda/cpu.max"), "{faults:?}");

    let mut error = |sample| limiter.limit(&sample, &settings(QUOTA), &Quotas::default()).error.unwrap();
    assert!(error(WatchUsageResponse { cgroups: None, ..sample }).contains("has not found their cgroups"));
    let unwritable = error(Machine::new(2, &[]).sample(0, vec![]));
    assert!(unwritable.starts_with("cannot write") && unwritable.contains("/kubepods: "), "{unwritable}");
}

#[test]
fn a_pod_is_killed_through_cgroup_kill_or_else_process_by_process() {
    let machine = Machine::new(2, &[POD]);
    let tree = Tree::new(&machine.sample(0, vec![]).cgroups.unwrap());
    let pod = with_memory(G).pod.unwrap();
    machine.write(&format!("{POD}/cgroup.procs"), "0\n");
    assert!(tree.pod(&pod).unwrap().kill().unwrap_err().to_string().contains("PID namespace"));

    let mut child = Command::new("sleep").arg("60").spawn().unwrap();
    machine.write(&format!("{POD}/main/cgroup.procs"), &format!("{}\n", child.id()));
    tree.pod(&pod).unwrap().kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None);

    machine.write(&format!("{POD}/cgroup.kill"), "\n");
    tree.pod(&pod).unwrap().kill().unwrap();
    assert_eq!(machine.written(), ["POD/cgroup.kill 1"]);
}

#[test]
fn a_running_pod_whose_cgroup_stays_unknown_is_an_error() {
    let machine = Machine::new(2, &[POD]);
    let mut limiter = Limiter::default();
    let lost = edited(with_memory(G), |pod| (pod.phase, pod.cgroup_dir) = ("Running".into(), String::new()));
    let sample = machine.sample(0, vec![lost]);
    let faults = [(); 6].map(|()| limiter.limit(&sample, &settings(QUOTA), &Quotas::default()).error);
    assert_eq!(faults[4], None);
    assert!(faults[5].as_ref().unwrap().starts_with("ns/a is running"));
}

#[test]
fn koordinators_pods_are_held_to_their_limits_and_not_to_their_requests() {
    let limits = |limit: Option<i64>| {
        let mut pod = with_memory(100).pod.unwrap();
        pod.requests.extend([(BATCH_MEMORY.into(), 100), (BATCH_CPU.into(), 4000)]);
        pod.batch_limits
            .extend(limit.into_iter().flat_map(|it| [(BATCH_MEMORY.into(), it), (BATCH_CPU.into(), it)]));
        (demand(&pod, None, false).max, memory_limit(&pod))
    };
    assert_eq!([Some(9000), None].map(limits), [(9000, Some(9000)), (i64::MAX, None)]);
}

#[test]
fn a_squeeze_leaves_the_limit_as_it_was_even_if_the_reclaimer_dies() {
    let machine = Machine::new(2, &[POD]);
    let sample = machine.sample(0, vec![with_memory(i64::MAX)]);
    machine.write(&format!("{POD}/memory.high"), "4096\n");
    Limiter::default().limit(&sample, &settings(""), &Quotas::default());
    assert_eq!(machine.written(), ["POD/cpu.idle 1", "POD/memory.high max"]);
    let tree = Tree::new(sample.cgroups.as_ref().unwrap());
    machine.write(&format!("{POD}/memory.high"), "max\n");
    tree.pod(sample.pods[0].pod.as_ref().unwrap()).unwrap().squeeze(4096).unwrap();
    assert_eq!(machine.written(), ["POD/cpu.idle 1", "POD/memory.high max"]);
}
