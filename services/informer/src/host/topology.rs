//! CPUs and NUMA nodes, from sysfs.

use ullage_proto::informer::{Cpu, GetNodeTopoResponse, NumaNode};

use super::{Host, HostError, kibibytes, parse_file};

/// Far above the kernel's own limit. It bounds the work that a wrong file can cause.
const MAX_IDS: usize = 1 << 16;

impl Host {
    pub(crate) fn topology(&self) -> Result<GetNodeTopoResponse, HostError> {
        let system = self.root.join("sys/devices/system");
        let cpu = |id| {
            // Some machines show -1 here, and some have no such file.
            let read = |file| {
                parse_file(&system.join(format!("cpu/cpu{id}/topology/{file}")), |text| text.parse().ok())
                    .ok()
            };
            Cpu { id, core: read("core_id"), socket: read("physical_package_id") }
        };
        let numa_node = |id| {
            let dir = system.join(format!("node/node{id}"));
            let memory_bytes = parse_file(&dir.join("meminfo"), |text| kibibytes(text, "MemTotal:"))?;
            Ok(NumaNode { id, cpus: parse_file(&dir.join("cpulist"), id_list)?, memory_bytes })
        };
        let online_nodes = system.join("node/online");
        let numa_ids = if online_nodes.exists() { parse_file(&online_nodes, id_list)? } else { Vec::new() };
        Ok(GetNodeTopoResponse {
            cpus: parse_file(&system.join("cpu/online"), id_list)?.into_iter().map(cpu).collect(),
            numa_nodes: numa_ids.into_iter().map(numa_node).collect::<Result<_, _>>()?,
            memory_bytes: self.memory()?.total_bytes,
        })
    }
}

/// The kernel's list format, such as `0-3,8`.
fn id_list(text: &str) -> Option<Vec<u32>> {
    let mut ids = Vec::new();
    for range in text.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        ids.extend((first.parse::<u32>().ok()?..=last.parse().ok()?).take(MAX_IDS + 1 - ids.len()));
    }
    (ids.len() <= MAX_IDS).then_some(ids)
}
