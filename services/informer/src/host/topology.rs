//! CPUs, sockets and NUMA nodes, from sysfs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ullage_model::id_list;
use ullage_proto::informer::{Cpu, HugePages, NumaNode, Socket, Topology};

use super::{Host, HostError, kibibytes, parse_file};

/// The machine's topology from sysfs, without the kubelet's settings and allocations.
pub(crate) fn read(host: &Host) -> Result<Topology, HostError> {
    let system = host.path("sys/devices/system");
    let online: BTreeSet<u32> = parse_file(&system.join("cpu/online"), id_list)?;
    // "offline" also lists empty slots, which a virtual machine may have by the hundred.
    let present = parse_file(&system.join("cpu/present"), id_list).unwrap_or_default();
    let memory_bytes = host.memory()?.total_bytes;

    let numa_node = |id| {
        let dir = system.join(format!("node/node{id}"));
        Ok(NumaNode {
            id,
            cpus: parse_file(&dir.join("cpulist"), id_list)?.intersection(&online).copied().collect(),
            memory_bytes: parse_file(&dir.join("meminfo"), |text| kibibytes(text, "MemTotal:"))?,
            huge_pages: huge_pages(&dir.join("hugepages"))?,
            ..NumaNode::default()
        })
    };
    let online_nodes = system.join("node/online");
    let numa_nodes = if online_nodes.exists() {
        parse_file(&online_nodes, id_list)?.into_iter().map(numa_node).collect::<Result<_, _>>()?
    } else {
        let huge_pages = huge_pages(&host.path("sys/kernel/mm/hugepages"))?;
        vec![NumaNode {
            cpus: online.iter().copied().collect(),
            memory_bytes,
            huge_pages,
            ..Default::default()
        }]
    };

    let cpu = |&id: &u32| {
        // Some machines show -1 here, and some have no such file.
        let path = |file| system.join(format!("cpu/cpu{id}/topology/{file}"));
        let read = |file| parse_file(&path(file), |text| text.parse().ok()).ok();
        let numa_node = numa_nodes.iter().find(|node| node.cpus.binary_search(&id).is_ok());
        Cpu {
            id,
            core: read("core_id"),
            socket: read("physical_package_id"),
            numa_node: numa_node.map(|node| node.id),
        }
    };
    let cpus: Vec<Cpu> = online.iter().map(cpu).collect();
    Ok(Topology {
        sockets: sockets(&cpus),
        cpus,
        offline_cpus: present.difference(&online).copied().collect(),
        numa_nodes,
        memory_bytes,
        ..Topology::default()
    })
}

fn sockets(cpus: &[Cpu]) -> Vec<Socket> {
    let mut sockets = BTreeMap::<u32, BTreeSet<u32>>::new();
    for cpu in cpus {
        if let Some(socket) = cpu.socket {
            sockets.entry(socket).or_default().extend(cpu.numa_node);
        }
    }
    sockets.into_iter().map(|(id, nodes)| Socket { id, numa_nodes: nodes.into_iter().collect() }).collect()
}

/// A NUMA node without memory has no such directory.
fn huge_pages(dir: &Path) -> Result<Vec<HugePages>, HostError> {
    let mut sizes = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let kib = name.to_str().and_then(|name| name.strip_prefix("hugepages-")?.strip_suffix("kB"));
        if let Some(kib) = kib.and_then(|kib| kib.parse::<u32>().ok()).filter(|&kib| kib > 0) {
            let pages = parse_file(&entry.path().join("nr_hugepages"), |text| text.parse::<u32>().ok())?;
            sizes.push(HugePages { page_bytes: i64::from(kib) << 10, pages: pages.into() });
        }
    }
    sizes.sort_by_key(|size| size.page_bytes);
    Ok(sizes)
}
