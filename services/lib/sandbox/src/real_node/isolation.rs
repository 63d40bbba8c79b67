//! Runs one command in namespaces and cgroups of its own.

use std::{
    ffi::OsStr,
    fmt::Write,
    path::Path,
    process::{Command, ExitStatus},
};

use super::{
    ADDRESS,
    cgroups::{Hierarchy, Roots},
    tools::Tools,
};
use crate::{
    binaries::{self, Program},
    error::{During, Error},
    process_scope::{self, ProcessScope},
};

/// The directory exists only in the private `/run`. It is also `TMPDIR`, so that no killed process leaves a file.
const SCRATCH: &str = "/run/ullage-node";
const PRIVATE_DIRS: [&str; 4] = ["/run", "/var/lib", "/var/log", SCRATCH];

const PROGRAMS: [Program; 7] = [
    Program::Etcd,
    Program::ApiServer,
    Program::ControllerManager,
    Program::Scheduler,
    Program::Kubectl,
    Program::Kubelet,
    Program::Proxy,
];

/// The kubelet wants these values, and no namespace would keep its writes from the rest of the machine.
/// It is shown files that have them already.
const KERNEL_SETTINGS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

/// Takes the file that lists the cgroups to join, then the command. A cgroup namespace is rooted where its
/// maker is.
const ENTER: &str = r#"set -e
while read -r cgroup; do echo $$ >"$cgroup/cgroup.procs"; done <"$1"
shift
exec unshare --cgroup --ipc --mount --net --pid --uts --propagation private --fork --kill-child --mount-proc "$@""#;

/// Takes an fstab and the node's address, then the command. It stays as process 1 to reap orphans, and the
/// kernel kills every other process in the namespace when it ends.
const INIT: &str = r#"set -e
umount --all --lazy --types cgroup,cgroup2
mount --all --fstab "$1"
ip link set lo up
ip address add "$2" dev lo
shift 2
"$@" || exit"#;

/// Whether this process runs under [`isolate`].
pub fn is_isolated() -> bool {
    Path::new(SCRATCH).exists()
}

/// Runs a command to its end, with this process's standard output and error. It gets its own processes,
/// cgroup roots and network, with no way out, and an empty `/run`, `/var/lib` and `/var/log`.
///
/// All of that is gone when this returns, and soon after if this process is killed.
pub async fn isolate(command: &Command) -> Result<ExitStatus, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::RealNode("root, to make namespaces, cgroups and containers".into()));
    }
    let hierarchies = Hierarchy::all()?;
    Tools::find()?;
    // Declared first to be dropped last, once the process scope has killed what runs in them.
    let roots;
    let process_scope = ProcessScope::new()?;
    // Nothing can be installed from inside.
    for program in PROGRAMS {
        let path =
            binaries::locate(program, process_scope.dir(), &process_scope.dir().join("kubeconfig")).await?;
        require_visible(&path)?;
    }
    require_visible(command.get_program().as_ref())?;
    require_visible(process_scope.dir())?;
    roots = Roots::create(&hierarchies, process_scope.dir().file_name().unwrap_or(OsStr::new("ullage")))?;

    let cgroups: String = roots.dirs.iter().map(|dir| format!("{}\n", dir.display())).collect();
    let mut wrapper = Command::new("/bin/sh");
    wrapper.args(["-c", ENTER, "ullage-node"]).arg(process_scope.write("cgroups", cgroups)?);
    wrapper.args(["/bin/sh", "-c", INIT, "ullage-node"]);
    wrapper.arg(process_scope.write("fstab", fstab(&hierarchies, &process_scope)?)?).arg(ADDRESS);
    process_scope::wrap(&mut wrapper, command);
    wrapper.env("TMPDIR", SCRATCH);
    process_scope.run(wrapper).await.during("start /bin/sh, which enters the node's namespaces")
}

fn require_visible(path: &Path) -> Result<(), Error> {
    match PRIVATE_DIRS.into_iter().find(|dir| path.starts_with(dir)) {
        Some(dir) => Err(Error::RealNode(format!("a {dir} of its own, which hides {}", path.display()))),
        None => Ok(()),
    }
}

fn fstab(hierarchies: &[Hierarchy], process_scope: &ProcessScope) -> Result<String, Error> {
    let mut table = String::new();
    let mut add = |source: &Path, target: &Path, kind: &str, options: &str| {
        let [source, target] = [source, target].map(|path| path.to_string_lossy().replace(' ', r"\040"));
        let _ = writeln!(table, "{source} {target} {kind} {options}");
    };
    // `mount --all` passes over a mount that looks like one it has, hence a source of our own.
    let source = Path::new("ullage");
    for Hierarchy { controllers, mount_point, .. } in hierarchies {
        let only_named = if controllers.starts_with("name=") { ",none" } else { "" };
        add(source, mount_point, "cgroup", &format!("{controllers}{only_named}"));
    }
    for (setting, value) in KERNEL_SETTINGS {
        let target = Path::new("/proc/sys").join(setting);
        if target.exists() {
            add(
                &process_scope.write(&setting.replace('/', "."), format!("{value}\n"))?,
                &target,
                "none",
                "bind",
            );
        }
    }
    for dir in PRIVATE_DIRS {
        add(source, dir.as_ref(), "tmpfs", "mode=755,X-mount.mkdir");
    }
    Ok(table)
}
