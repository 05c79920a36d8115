//! The sandbox's etcd, which can be taken back to an earlier state.

use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use crate::control_plane::Launcher;
use crate::error::During;
use crate::guardian::Scratch;
use crate::{Port, Process, Result, Signal, free_port};

pub(crate) struct Etcd {
    // The process is dropped before its files.
    first: Life,
    pub port: Port,
    peer_port: Port,
}

/// One process and its data. Earlier ones are kept, as callers may still refer to them.
struct Life {
    next: OnceLock<Box<Life>>,
    process: Process,
    data: Scratch,
}

/// A copy of etcd's files.
pub struct Snapshot(Scratch);

impl Etcd {
    pub async fn start(launcher: &Launcher) -> Result<Self> {
        let (port, peer_port, data) = (free_port()?, free_port()?, Scratch::in_memory()?);
        let process = launcher.etcd(data.path(), &port, &peer_port).await?;
        Ok(Self { first: Life { next: OnceLock::new(), process, data }, port, peer_port })
    }

    fn latest(&self) -> &Life {
        let lives = std::iter::successors(Some(&self.first), |life| life.next.get().map(Box::as_ref));
        lives.last().unwrap_or(&self.first)
    }

    pub fn process(&self) -> &Process {
        &self.latest().process
    }

    /// The files of a frozen process are those that a crash would leave.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (Life { process, data, .. }, snapshot) = (self.latest(), Scratch::in_memory()?);
        process.signal(Signal::Stop)?;
        let copied = copy(data.path(), snapshot.path());
        process.signal(Signal::Cont)?;
        copied.during("copy etcd's files").map(|()| Snapshot(snapshot))
    }

    pub async fn restore(&self, launcher: &Launcher, Snapshot(data): Snapshot) -> Result<()> {
        let old = self.latest();
        old.process.stop(Signal::Kill).await?;
        fs::remove_dir_all(old.data.path().join("etcd")).during("remove etcd's files")?;
        let process = launcher.etcd(data.path(), &self.port, &self.peer_port).await?;
        old.next.get_or_init(|| Box::new(Life { next: OnceLock::new(), process, data }));
        Ok(())
    }
}

/// In the order of the names, so that the log (`wal`) is no older than the database (`snap`).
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
