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

use self::file::Inventory;
use super::{Answer, CloudProvider, Machine};

const POLL: Duration = Duration::from_secs(1);
const LARGEST: u64 = 16 << 20;

/// A provider for bare metal: a YAML file lists the machines and the address pools.
///
/// The file is read again every second. While it is unusable, the last good one holds.
pub struct StaticProvider(Arc<RwLock<Inventory>>);

/// Why the file of a [`StaticProvider`] cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?}: {reason}")]
pub struct StaticFileError {
    path: PathBuf,
    reason: String,
}

impl StaticProvider {
    /// Reads the file, and follows it on a thread of its own until this is dropped.
    pub fn open(path: &Path) -> Result<Self, StaticFileError> {
        let refuse = |reason| StaticFileError { path: path.into(), reason };
        let text = read(path).map_err(refuse)?;
        let inventory = Arc::new(RwLock::new(Inventory::parse(&text).map_err(refuse)?));
        let (file, shared) = (path.to_owned(), Arc::downgrade(&inventory));
        let follower = thread::Builder::new().name("cloud-config".into());
        follower.spawn(move || follow(&file, text, &shared)).map_err(|error| refuse(error.to_string()))?;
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

/// Compares contents and not times, which a swapped link or a quick second edit can leave unchanged.
fn follow(path: &Path, first: String, inventory: &Weak<RwLock<Inventory>>) {
    let mut seen = Ok(first);
    loop {
        thread::sleep(POLL);
        let Some(inventory) = inventory.upgrade() else { return };
        let text = read(path);
        if text == seen {
            continue;
        }
        match text.clone().and_then(|text| Inventory::parse(&text)) {
            Ok(new) => {
                info!(?path, machines = new.machines.len(), "reloaded the cloud config");
                *inventory.write() = new;
            }
            Err(reason) => warn!(?path, reason, "cannot use the cloud config; keeping the last good one"),
        }
        seen = text;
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
