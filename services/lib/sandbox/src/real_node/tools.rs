//! The programs that must come from the system's own packages.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use crate::error::{During, Error};

const CNI_DIRS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];
const CNI_PLUGINS: [&str; 3] = ["host-local", "loopback", "ptp"];

pub(super) struct Tools {
    pub(super) containerd: PathBuf,
    pub(super) ctr: PathBuf,
    pub(super) cni_plugins: PathBuf,
    /// The program itself.
    pub(super) busybox: Vec<u8>,
}

impl Tools {
    pub(super) fn find() -> Result<Self, Error> {
        // These are run by name, where their absence would be hard to tell from other failures.
        for (name, package) in
            [("unshare", "util-linux"), ("mount", "mount"), ("ip", "iproute2"), ("runc", "runc")]
        {
            on_path(name, package)?;
        }
        let has_plugins = |dir: &&Path| CNI_PLUGINS.iter().all(|plugin| dir.join(plugin).is_file());
        let cni_plugins = CNI_DIRS.map(Path::new).into_iter().find(has_plugins).ok_or_else(|| {
            missing(&format!("CNI plugins in {}", CNI_DIRS.join(" or ")), "containernetworking-plugins")
        })?;
        Ok(Self {
            containerd: on_path("containerd", "containerd")?,
            ctr: on_path("ctr", "containerd")?,
            cni_plugins: cni_plugins.into(),
            busybox: static_busybox()?,
        })
    }
}

fn static_busybox() -> Result<Vec<u8>, Error> {
    let path = on_path("busybox", "busybox-static")?;
    let program = fs::read(&path).during(format!("read {}", path.display()))?;
    // A dynamic program names its loader in its first page.
    if program.windows(4).take(4096).any(|bytes| bytes == b"/ld-") {
        return Err(missing(&format!("a static busybox in place of {}", path.display()), "busybox-static"));
    }
    Ok(program)
}

pub(super) fn on_path(name: &str, package: &str) -> Result<PathBuf, Error> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    found.ok_or_else(|| missing(&format!("{name} on PATH"), package))
}

fn missing(what: &str, package: &str) -> Error {
    Error::RealNode(format!("{what}: on Debian, install {package}"))
}
