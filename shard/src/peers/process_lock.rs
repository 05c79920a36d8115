//! Proves that the process which ran here before has ended.
//!
//! The kernel releases a lock on a file only once its holder has closed the file or has ended, and a holder never closes
//! this one. So whoever takes the lock knows that the process named in the file can send no more requests.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::tls::Fingerprint;

const MAX_RECORD_LEN: u64 = 4096;

/// What the holder of the lock writes in the file.
#[derive(Serialize, Deserialize)]
struct Record {
    holder: Fingerprint,
    file: FileIdentity,
}

/// A copy of the file, as on a cloned disk, has another lock, and so proves nothing.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileIdentity {
    /// Only Linux has one.
    boot: Option<String>,
    device: u64,
    inode: u64,
}

/// The lock, which is held until this is dropped.
pub(super) struct ProcessLock {
    _file: File,
    /// The last holder, if the file names one.
    pub predecessor: Option<Fingerprint>,
}

impl ProcessLock {
    /// Takes the lock in the name of `holder`. It fails if another process has it.
    pub fn take(path: &Path, holder: Fingerprint) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process holds it")),
            locked => locked?,
        }
        let (metadata, mut content) = (file.metadata()?, Vec::new());
        (&file).take(MAX_RECORD_LEN).read_to_end(&mut content)?;
        let last = serde_json::from_slice::<Record>(&content).ok();
        if last.is_none() && !content.is_empty() {
            return Err(io::Error::other("it holds something else; name a file that is empty or missing"));
        }
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let identity = FileIdentity { boot, device: metadata.dev(), inode: metadata.ino() };
        let predecessor = last.filter(|last| last.file == identity).map(|last| last.holder);
        // A crash between these two leaves an empty file, and never half a record.
        file.set_len(0)?;
        file.write_all_at(&serde_json::to_vec(&Record { holder, file: identity })?, 0)?;
        Ok(Self { _file: file, predecessor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_released_lock_of_the_same_file_names_a_predecessor() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        let [path, copy, other] = ["lock", "copy", "other"].map(|name| dir.path().join(name));
        let take = |path, name: &str| ProcessLock::take(path, Fingerprint::of(name.as_bytes()));
        let predecessor = |path| take(path, "next").map(|lock| lock.predecessor);

        let first = take(&path, "first")?;
        assert_eq!(first.predecessor, None);
        assert!(predecessor(&path).is_err());
        std::fs::copy(&path, &copy)?;
        assert_eq!(predecessor(&copy)?, None);
        drop(first);
        assert_eq!(predecessor(&path)?, Some(Fingerprint::of(b"first")));

        std::fs::write(&other, "a key")?;
        assert!(predecessor(&other).is_err());
        assert_eq!(std::fs::read_to_string(&other)?, "a key");
        Ok(())
    }
}
