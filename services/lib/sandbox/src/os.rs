//! The calls that tie the crate to Linux. Elsewhere it compiles, and they report that they cannot work.

pub(crate) use imp::{set_frozen, set_mode, spawn_in_group, terminate};

/// The process group to give [`spawn_in_group`] for a child that is to lead a new one.
pub(crate) const NEW_GROUP: u32 = 0;

#[cfg(target_os = "linux")]
mod imp {
    use std::{
        fs, io,
        os::unix::{fs::PermissionsExt, process::CommandExt},
        path::Path,
        process::{Child, Command},
    };

    use rustix::process::{Pid, Signal, kill_process};

    pub(crate) fn spawn_in_group(command: &mut Command, group: u32) -> io::Result<Child> {
        command.process_group(group.cast_signed()).spawn()
    }

    pub(crate) fn terminate(child: &Child) -> io::Result<()> {
        Ok(kill_process(Pid::from_child(child), Signal::TERM)?)
    }

    pub(crate) fn set_frozen(child: &Child, is_frozen: bool) -> io::Result<()> {
        Ok(kill_process(Pid::from_child(child), if is_frozen { Signal::STOP } else { Signal::CONT })?)
    }

    pub(crate) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::{
        io,
        path::Path,
        process::{Child, Command},
    };

    pub(crate) fn spawn_in_group(_: &mut Command, _: u32) -> io::Result<Child> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn terminate(_: &Child) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_frozen(_: &Child, _: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_mode(_: &Path, _: u32) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
