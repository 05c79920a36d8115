//! A control group with a CPU quota, for one process. It needs root.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const PERIOD_MICROS: u32 = 100_000;

/// Removed on drop, once its process has ended.
pub struct CpuQuota(PathBuf);

impl CpuQuota {
    pub fn apply(pid: u32, millicores: u32) -> Result<Self> {
        let (version_1, quota) = (Path::new("/sys/fs/cgroup/cpu"), millicores * (PERIOD_MICROS / 1000));
        let (root, file, limit) = match version_1.exists() {
            true => (version_1, "cpu.cfs_quota_us", quota.to_string()),
            false => (Path::new("/sys/fs/cgroup"), "cpu.max", format!("{quota} {PERIOD_MICROS}")),
        };
        let group = Self(root.join(format!("shoal-bench-{pid}")));
        let apply = || {
            fs::create_dir(&group.0)?;
            fs::write(group.0.join(file), limit)?;
            fs::write(group.0.join("cgroup.procs"), pid.to_string())
        };
        apply().with_context(|| format!("cannot set a CPU quota in {}", group.0.display()))?;
        Ok(group)
    }
}

impl Drop for CpuQuota {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
