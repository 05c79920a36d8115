//! The sandbox's etcd, which can be taken back to an earlier state.

use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use crate::cleanup::ScratchDir;
use crate::control_plane::Launcher;
use crate::error::ActionContext;
use crate::{Port, Process, Result, Signal, free_port};

pub(crate) struct Etcd {
    // The process is dropped before its files.
    first: Instance,
    pub port: Port,
    peer_port: Port,
}

/// One etcd process and its data. A restore starts a new instance and keeps the old, which callers may still borrow.
struct Instance {
    next: OnceLock<Box<Instance>>,
    process: Process,
    data: ScratchDir,
}

/// A copy of etcd's files.
pub struct EtcdSnapshot(ScratchDir);

impl Etcd {
    pub async fn start(launcher: &Launcher) -> Result<Self> {
        let (port, peer_port, data) = (free_port()?, free_port()?, ScratchDir::in_memory()?);
        let process = launcher.etcd(data.path(), &port, &peer_port).await?;
        Ok(Self { first: Instance { next: OnceLock::new(), process, data }, port, peer_port })
    }

    fn latest(&self) -> &Instance {
        let instances =
            std::iter::successors(Some(&self.first), |instance| instance.next.get().map(Box::as_ref));
        instances.last().unwrap_or(&self.first)
    }

    pub fn process(&self) -> &Process {
        &self.latest().process
    }

    /// Stops etcd during the copy, so that the files are as consistent as after a crash.
    pub fn snapshot(&self) -> Result<EtcdSnapshot> {
        let (Instance { process, data, .. }, snapshot) = (self.latest(), ScratchDir::in_memory()?);
        process.signal(Signal::Stop)?;
        let copied = copy(data.path(), snapshot.path());
        process.signal(Signal::Cont)?;
        copied.during("copy etcd's files").map(|()| EtcdSnapshot(snapshot))
    }

    pub async fn restore(&self, launcher: &Launcher, EtcdSnapshot(data): EtcdSnapshot) -> Result<()> {
        let old = self.latest();
        old.process.stop(Signal::Kill).await?;
        fs::remove_dir_all(old.data.path().join("etcd")).during("remove etcd's files")?;
        let process = launcher.etcd(data.path(), &self.port, &self.peer_port).await?;
        old.next.get_or_init(|| Box::new(Instance { next: OnceLock::new(), process, data }));
        Ok(())
    }
}

/// Copies in the order of the names, so that the log (`wal`) is no older than the database (`snap`).
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            fs::create_dir(&target)?;
            copy(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
