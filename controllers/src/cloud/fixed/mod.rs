//! The `static` provider, which answers from a file.

mod file;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, fs, thread};

use ipnet::IpNet;
use parking_lot::RwLock;
use tracing::{info, warn};

use self::file::{Inventory, is_closed};
use super::{Answer, CloudProvider, Machine};

const POLL: Duration = Duration::from_secs(1);
/// How many looks in a row must find a file without an end marker unchanged.
const SETTLED: u32 = 3;
const LARGEST: u64 = 16 << 20;

/// A provider for bare metal: a YAML file lists the machines and the address pools.
///
/// The file is read again every second. While it is unusable or may be half-written, the last good one holds.
pub struct StaticProvider(Arc<RwLock<Inventory>>);

/// Why the file of a [`StaticProvider`] cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?}: {reason}")]
pub struct StaticFileError {
    path: PathBuf,
    reason: String,
}

impl StaticProvider {
    /// Reads the file, and follows it on a thread of its own until this is dropped. It waits a few seconds for one
    /// that has just been written.
    pub fn open(path: &Path) -> Result<Self, StaticFileError> {
        let refuse = |reason| StaticFileError { path: path.into(), reason };
        let age = fs::metadata(path).and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        let mut follower = Follower::default();
        if age.is_some_and(|age| age > POLL * SETTLED) {
            (follower.seen, follower.looks) = (Some(read(path)), SETTLED - 1);
        }
        let first = loop {
            match follower.look(read(path)) {
                Some(outcome) => break outcome.map_err(refuse)?,
                None => thread::sleep(POLL),
            }
        };
        let inventory = Arc::new(RwLock::new(first));
        let (file, shared) = (path.to_owned(), Arc::downgrade(&inventory));
        let thread = thread::Builder::new().name("cloud-config".into());
        thread.spawn(move || follow(&file, follower, &shared)).map_err(|error| refuse(error.to_string()))?;
        Ok(Self(inventory))
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let size = fs::File::open(path).and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes));
    if size.map_err(|error| error.to_string())? as u64 > LARGEST {
        return Err("it is larger than 16 MiB".into());
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8; save it in that encoding".into())
}

/// Decides when a file is whole. It compares contents and not times, which a swapped link or a quick second edit can
/// leave unchanged.
#[derive(Default)]
struct Follower {
    seen: Option<Result<String, String>>,
    /// How many looks have found `seen` since the first, until it is judged.
    looks: u32,
    /// Whether the last good file had an end marker, so that one without is more likely cut than edited.
    was_closed: bool,
}

impl Follower {
    /// The verdict on a file, once.
    fn look(&mut self, text: Result<String, String>) -> Option<Result<Inventory, String>> {
        let is_same = self.seen.as_ref() == Some(&text);
        self.looks = if is_same { self.looks.saturating_add(1) } else { 0 };
        let text = self.seen.insert(text);
        let closed = text.as_deref().is_ok_and(is_closed);
        if !is_same && (closed || text.is_err() || self.was_closed) {
            self.looks = SETTLED;
        }
        (self.looks == SETTLED).then(|| {
            let inventory = Inventory::parse(text.as_ref()?)?;
            if self.was_closed && !closed {
                return Err("it may be half-written, as it lost its last line, `...`; put that back".into());
            }
            self.was_closed = closed;
            Ok(inventory)
        })
    }
}

fn follow(path: &Path, mut follower: Follower, inventory: &Weak<RwLock<Inventory>>) {
    loop {
        thread::sleep(POLL);
        let Some(inventory) = inventory.upgrade() else { return };
        match follower.look(read(path)) {
            None => {}
            Some(Ok(new)) => {
                info!(?path, machines = new.machines.len(), "reloaded the cloud config");
                *inventory.write() = new;
            }
            Some(Err(reason)) => {
                warn!(?path, reason, "cannot use the cloud config; keeping the last good one")
            }
        }
    }
}

impl fmt::Debug for StaticProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StaticProvider").finish_non_exhaustive()
    }
}

impl CloudProvider for StaticProvider {
    fn machine<'a>(&'a self, node: &'a str, provider_id: Option<&'a str>) -> Answer<'a, Option<Machine>> {
        Box::pin(async move { Ok(self.0.read().machine(node, provider_id).cloned()) })
    }

    fn address_pools(&self) -> Answer<'_, Vec<IpNet>> {
        Box::pin(async { Ok(self.0.read().pools.clone()) })
    }
}
