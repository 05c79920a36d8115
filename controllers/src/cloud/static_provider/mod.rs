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

use self::file::{CloudConfig, has_end_marker};
use super::{CloudProvider, Machine, ProviderFuture};

const POLL: Duration = Duration::from_secs(1);
/// How many polls in a row must find a file without an end marker unchanged.
const STABLE_POLLS: u32 = 3;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A provider for bare metal: a YAML file lists the machines and the address pools.
///
/// The file is read again every second. While it is unusable or may be half-written, the last good one holds.
pub struct StaticProvider(Arc<RwLock<CloudConfig>>);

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
        let mut watcher = FileWatcher::default();
        if age.is_some_and(|age| age > POLL * STABLE_POLLS) {
            (watcher.seen, watcher.unchanged_polls) = (Some(read(path)), STABLE_POLLS - 1);
        }
        let first = loop {
            match watcher.poll(read(path)) {
                Some(outcome) => break outcome.map_err(refuse)?,
                None => thread::sleep(POLL),
            }
        };
        let config = Arc::new(RwLock::new(first));
        let (file, shared) = (path.to_owned(), Arc::downgrade(&config));
        let thread = thread::Builder::new().name("cloud-config".into());
        thread.spawn(move || follow(&file, watcher, &shared)).map_err(|error| refuse(error.to_string()))?;
        Ok(Self(config))
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let size = fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if size.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err("it is larger than 16 MiB".into());
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8; save it in that encoding".into())
}

/// Decides when a file has been completely written. It compares contents and not modification times, which a swapped
/// symlink or a quick second edit can leave unchanged.
#[derive(Default)]
struct FileWatcher {
    seen: Option<Result<String, String>>,
    /// How many polls have found `seen` again since it first appeared.
    unchanged_polls: u32,
    /// Whether the last good file had an end marker, in which case one without is probably truncated.
    had_end_marker: bool,
}

impl FileWatcher {
    /// Takes the file's content at one poll. Returns the result of parsing it, once for each version, when it is
    /// complete.
    fn poll(&mut self, text: Result<String, String>) -> Option<Result<CloudConfig, String>> {
        let is_same = self.seen.as_ref() == Some(&text);
        self.unchanged_polls = if is_same { self.unchanged_polls.saturating_add(1) } else { 0 };
        let text = self.seen.insert(text);
        let closed = text.as_deref().is_ok_and(has_end_marker);
        if !is_same && (closed || text.is_err() || self.had_end_marker) {
            self.unchanged_polls = STABLE_POLLS;
        }
        (self.unchanged_polls == STABLE_POLLS).then(|| {
            let config = CloudConfig::parse(text.as_ref()?)?;
            if self.had_end_marker && !closed {
                return Err("it may be half-written, as it lost its last line, `...`; put that back".into());
            }
            self.had_end_marker = closed;
            Ok(config)
        })
    }
}

fn follow(path: &Path, mut watcher: FileWatcher, config: &Weak<RwLock<CloudConfig>>) {
    loop {
        thread::sleep(POLL);
        let Some(config) = config.upgrade() else { return };
        match watcher.poll(read(path)) {
            None => {}
            Some(Ok(new)) => {
                info!(?path, machines = new.machines.len(), "reloaded the cloud config");
                *config.write() = new;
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
    fn machine<'a>(
        &'a self,
        node: &'a str,
        provider_id: Option<&'a str>,
    ) -> ProviderFuture<'a, Option<Machine>> {
        Box::pin(async move { Ok(self.0.read().machine(node, provider_id).cloned()) })
    }

    fn address_pools(&self) -> ProviderFuture<'_, Vec<IpNet>> {
        Box::pin(async { Ok(self.0.read().pools.clone()) })
    }
}
