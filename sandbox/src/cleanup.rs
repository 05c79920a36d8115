//! Clean-up that survives SIGKILL.
//!
//! A small shell waits for the end of a pipe that only this process can write to. The kernel closes the pipe however
//! this process dies, and the shell then cleans up.

use std::{
    ffi::OsStr,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::{Result, error::ActionContext};

/// The shell, which leads a process group of its own. Dropping it kills the whole group.
#[derive(Debug)]
pub(crate) struct CleanupShell(Child);

impl CleanupShell {
    /// Runs the shell command `cleanup`, with `argument` as `$1`, if this process dies first.
    pub(crate) fn spawn(cleanup: &str, argument: &OsStr) -> Result<Self> {
        // The kernel sends HUP to an orphaned group that has a stopped member.
        let script = format!("trap '' HUP INT TERM; read -r line; {cleanup}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script, "shoal-sandbox-cleanup"]).arg(argument).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Self).during("start /bin/sh")
    }

    pub(crate) fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for CleanupShell {
    fn drop(&mut self) {
        // The leader is reaped only afterwards, so the group's ID cannot have been reused.
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.0.wait();
    }
}

/// A private temporary directory that goes away on drop, or when this process dies.
#[derive(Debug)]
pub(crate) struct ScratchDir {
    dir: TempDir,
    _cleanup: CleanupShell,
}

impl ScratchDir {
    pub(crate) fn new() -> Result<Self> {
        Self::within(&std::env::temp_dir())
    }

    /// Prefers tmpfs, unless it is as small as a container's: etcd alone preallocates 128 MiB.
    pub(crate) fn in_memory() -> Result<Self> {
        let tmpfs = Path::new("/dev/shm");
        let free = rustix::fs::statvfs(tmpfs).map_or(0, |fs| fs.f_bavail.saturating_mul(fs.f_frsize));
        if free < 2 << 30 { Self::new() } else { Self::within(tmpfs).or_else(|_| Self::new()) }
    }

    fn within(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("shoal-sandbox-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent)
            .during(format_args!("create a directory in {}", parent.display()))?;
        // The second try catches files that the dying programs wrote during the first.
        let cleanup = r#"rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;
        Ok(Self { _cleanup: CleanupShell::spawn(cleanup, dir.path().as_os_str())?, dir })
    }

    pub(crate) fn path(&self) -> &Path {
        self.dir.path()
    }
}
