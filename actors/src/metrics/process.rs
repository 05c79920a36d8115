//! The `process_*` series that Prometheus clients have in common.

use std::fmt;
use std::time::{Duration, SystemTime};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

#[derive(Debug)]
pub(super) struct ProcessCollector {
    started: Duration,
}

impl Default for ProcessCollector {
    fn default() -> Self {
        Self { started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
    }
}

impl Collector for ProcessCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let cpu: Duration = clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default();
        let series =
            encoder.encode_descriptor("process_cpu_seconds", "CPU time.", None, MetricType::Counter)?;
        ConstCounter::new(cpu.as_secs_f64()).encode(series)?;

        // Without `/proc`, the series that come from it are absent.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse::<f64>().ok()
        };
        let open = std::fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
        let gauges = [
            ("process_resident_memory_bytes", "Resident memory.", field("VmRSS:").map(|kib| kib * 1024.0)),
            ("process_virtual_memory_bytes", "Virtual memory.", field("VmSize:").map(|kib| kib * 1024.0)),
            ("process_threads", "Threads.", field("Threads:")),
            ("process_open_fds", "Open descriptors.", open),
            ("process_max_fds", "Their limit.", getrlimit(Resource::Nofile).current.map(|it| it as f64)),
            ("process_start_time_seconds", "When it started.", Some(self.started.as_secs_f64())),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                ConstGauge::new(value).encode(encoder.encode_descriptor(
                    name,
                    help,
                    None,
                    MetricType::Gauge,
                )?)?;
            }
        }
        Ok(())
    }
}
