//! Short ways to write samples.

use clap::Parser;
use ullage_model::resources::{CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::{informer::*, reclaimer::Settings};

use crate::settings::Flags;

pub(crate) const G: i64 = 1_000_000_000;

/// Cores, and units of 10^9 bytes.
pub(crate) type Pair = (i64, i64);

pub(crate) fn flags(args: &str) -> Flags {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        flags: Flags,
    }
    Command::parse_from(["reclaimer"].into_iter().chain(args.split_whitespace())).flags
}

pub(crate) fn settings(args: &str) -> Settings {
    flags(args).settings(&Thresholds::default(), false)
}

pub(crate) fn amounts((cores, memory): Pair) -> Amounts {
    Amounts { millicpu: cores * 1000, memory_bytes: memory * G }
}

pub(crate) fn service(request: Pair, used: Option<Pair>) -> PodUsage {
    let requests = [(CPU.into(), request.0 * 1000), (MEMORY.into(), request.1 * G)].into();
    PodUsage {
        pod: Some(PodMeta { requests, ..PodMeta::default() }),
        used: used.map(amounts),
        ..PodUsage::default()
    }
}

pub(crate) fn batch(uid: &str, request: Pair, used: Option<Pair>) -> PodUsage {
    let pod = PodMeta {
        uid: uid.into(),
        key: format!("ns/{uid}"),
        reclaimed: true,
        qos_class: "BestEffort".into(),
        requests: [(RECLAIMED_MILLICPU.into(), request.0 * 1000), (RECLAIMED_MEMORY.into(), request.1 * G)]
            .into(),
        cgroup_dir: format!("kubepods/besteffort/pod{uid}"),
        ..PodMeta::default()
    };
    PodUsage { pod: Some(pod), used: used.map(amounts), ..PodUsage::default() }
}

pub(crate) fn edited(mut usage: PodUsage, edit: impl FnOnce(&mut PodMeta)) -> PodUsage {
    edit(usage.pod.as_mut().unwrap());
    usage
}

pub(crate) fn application(priority: &str, qos: &str, dir: &str, used: Pair) -> HostApplicationUsage {
    let priority = priority.into();
    let qos = qos.into();
    let cgroup_dir = dir.into();
    let application = Some(HostApplication { priority, qos, cgroup_dir, ..HostApplication::default() });
    HostApplicationUsage { application, used: Some(amounts(used)), ..HostApplicationUsage::default() }
}

pub(crate) fn sample(capacity: Pair, used: Pair, pods: Vec<PodUsage>) -> WatchUsageResponse {
    let capacity = Some(amounts(capacity));
    let used = Some(amounts(used));
    WatchUsageResponse { capacity, allocatable: capacity, used, pods, ..Default::default() }
}
