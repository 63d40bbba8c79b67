//! Lists of CPUs and NUMA nodes.

use std::collections::BTreeSet;

/// The most CPUs that a kernel can be built for. It bounds the work that a wrong list can cause.
const MAX_IDS: usize = 8192;

/// Parses the kernel's list format, such as `0-3,8`.
pub fn id_list(text: &str) -> Option<BTreeSet<u32>> {
    let mut ids = Vec::new();
    for range in text.trim().split_terminator(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = first.parse::<u32>().ok()?;
        let last = last.parse().ok()?;
        if first > last || ids.len() + (last - first) as usize >= MAX_IDS {
            return None;
        }
        ids.extend(first..=last);
    }
    Some(ids.into_iter().collect())
}
