//! The node's one image, made from a static busybox so that nothing is pulled.

use std::{env::consts::ARCH, io};

use ring::digest::{SHA256, digest};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use super::IMAGE;
use crate::hex;

const APPLETS: [&str; 7] = ["cat", "dd", "head", "sh", "sleep", "tail", "yes"];

/// The image, in the format of `docker save`.
pub(super) fn archive(busybox: &[u8]) -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    layer.append_data(&mut header(EntryType::Regular, busybox.len()), "bin/busybox", busybox)?;
    for applet in APPLETS {
        layer.append_link(&mut header(EntryType::Symlink, 0), format!("bin/{applet}"), "busybox")?;
    }
    let layer = layer.into_inner()?;

    let architecture = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hex(digest(&SHA256, &layer).as_ref()))]},
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "365d"]},
    });
    let manifest = json!([{"RepoTags": [IMAGE], "Config": "config", "Layers": ["layer"]}]);

    let mut image = Builder::new(Vec::new());
    let [config, manifest] = [config, manifest].map(|json| json.to_string().into_bytes());
    for (name, bytes) in [("layer", layer), ("config", config), ("manifest.json", manifest)] {
        image.append_data(&mut header(EntryType::Regular, bytes.len()), name, bytes.as_slice())?;
    }
    image.into_inner()
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o755);
    header
}
