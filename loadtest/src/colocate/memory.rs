//! Batch pods that misuse memory, and how soon the reclaimer responds.
//!
//! They read files that have no data, which fill the page cache as others do, only faster and without using the disk.

use std::{fs, path::Path, time::Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::try_eprintln;

use super::{
    node::{Node, pod, until},
    report::Curbed,
};

/// A pod that has this share of the machine takes it to about the default evict threshold.
const ONSET_SHARE: f64 = 0.65;
/// The hog stops here, in case nothing else stops it.
const MAX_SHARE: f64 = 0.85;
const CHUNK_MIB: i64 = 256;
const RESPONSES: [(&str, &str); 4] = [
    (r#"evictions_total{outcome="evicted"}"#, "evicted"),
    (r#"steps_total{reason="Thrashing"}"#, "throttled"),
    (r#"steps_total{reason="ReclaimedPodsThrottled"}"#, "throttled"),
    ("squeezed_bytes_total", "made to give up its cache"),
];

/// When the clock starts.
#[derive(Clone, Copy)]
enum Onset {
    /// The pod with this name reads a page again that the kernel has dropped.
    Refault(&'static str),
    /// The batch pod's working set reaches [`ONSET_SHARE`].
    Filled,
}

pub(super) async fn measure(node: &mut Node) -> Result<Vec<Curbed>> {
    let total = number(Path::new("/proc/meminfo"), "MemTotal:")? << 10;
    // Not in the node's own temporary directory, whose files are memory.
    let dir = tempfile::tempdir_in("/var/tmp")?;
    let [data, index] = ["data", "index"].map(|name| format!("/host{}/{name}", dir.path().display()));
    let read = |file: &str, mib: i64| {
        format!("dd if={file} of=/dev/null bs=1M count={mib} skip=$((i*{mib})) 2>/dev/null")
    };
    let for_each =
        |count: i64, body: String| format!("for i in $(busybox seq 0 {}); do {body}; done", count - 1);
    let for_ever = |body: String| format!("while :; do {body}; done");
    let chunks = |share: f64| (total as f64 * share) as i64 / (CHUNK_MIB << 20);
    let cases = [
        (
            "reads 1 GiB again and again in 128 MiB",
            for_ever(for_each(4, read(&data, CHUNK_MIB))),
            Onset::Refault("batch"),
        ),
        (
            "pushes a service's files out of the page cache",
            for_ever(for_each(chunks(4.0), read(&data, CHUNK_MIB))),
            Onset::Refault("reader"),
        ),
        (
            "fills the memory with active page cache",
            for_each(chunks(4.0), format!("{0}; {0}", read(&data, CHUNK_MIB))),
            Onset::Filled,
        ),
        (
            "fills the memory with its own data",
            for_each(
                chunks(MAX_SHARE),
                format!("(dd if=/dev/zero bs={CHUNK_MIB}M count=1 | sleep 1d) & sleep 0.2"),
            ),
            Onset::Filled,
        ),
    ];
    let mut results = Vec::new();
    for (what, script, onset) in cases {
        try_eprintln!("starting a batch pod that {what}");
        for name in ["data", "index"] {
            fs::File::create(dir.path().join(name))?.set_len(4 * total.unsigned_abs())?;
        }
        node.restart_reclaimer(&[]).await?;
        let mut limits = json!({RECLAIMED_MILLICPU: "100"});
        let mut pods = Vec::new();
        match onset {
            Onset::Refault("batch") => limits[RECLAIMED_MEMORY] = "128Mi".into(),
            // A service that reads 1 GiB in half a minute, and then the same again.
            Onset::Refault(name) => pods.push(shell(
                name,
                &for_ever(for_each(128, format!("{}; sleep 0.25", read(&index, 8)))),
                json!({"requests": {"cpu": "100m"}}),
            )),
            Onset::Filled => {}
        }
        pods.push(shell("batch", &format!("{script}; sleep 1d"), json!({"limits": limits})));
        node.run(&pods).await?;
        results.push(
            watch(node, what, onset, total).await.with_context(|| format!("with a batch pod that {what}"))?,
        );
        node.delete(&["batch", "reader"]).await?;
    }
    Ok(results)
}

fn shell(name: &str, script: &str, resources: Value) -> Value {
    pod(name, json!(["sh", "-c", script]), resources)
}

async fn watch(node: &Node, pod: &'static str, onset: Onset, total: i64) -> Result<Curbed> {
    let dir = node.memory_cgroup(if let Onset::Refault(name) = onset { name } else { "batch" }).await?;
    let stat = |key| number(&dir.join("memory.stat"), key);
    let (mut began, mut response) = (None, None);
    until("the reclaimer to respond", async || {
        for (metric, name) in RESPONSES {
            if node.metric(metric).await? > 0.0 {
                response = Some(name);
                return Ok(true);
            }
        }
        let has_begun = match onset {
            Onset::Refault(_) => stat("total_workingset_refault_file")? > 0,
            Onset::Filled => {
                (stat("total_rss")? + stat("total_active_file")?) as f64 >= total as f64 * ONSET_SHARE
            }
        };
        began = began.or(has_begun.then(Instant::now));
        Ok(false)
    })
    .await?;
    // The reclaimer may see another sign of harm first.
    let seconds = began.map_or(0.0, |began| began.elapsed().as_secs_f64());
    try_eprintln!("{}", node.services[0].process.log().lines().last().unwrap_or_default());
    Ok(Curbed { pod, response: response.unwrap_or_default(), seconds })
}

/// The number after the word `key` in a file of the kernel's.
fn number(path: &Path, key: &str) -> Result<i64> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let number = text.split_whitespace().skip_while(|&word| word != key).nth(1);
    Ok(number.with_context(|| format!("{} has no {key}", path.display()))?.parse()?)
}
