//! How long the status of a ReplicaSet or a Deployment may wait during a backlog, if it only shows progress.

use std::time::Duration;

use shoal_actors::Writer;

/// The wait of a status in which no further pod is ready. Its next write is near, unless the pods are slow to start.
pub const MAX_DELAY: Duration = Duration::from_secs(30);
/// The wait from when a further pod is ready. The others that were started with it usually follow by then.
const DELAY_ONCE_READY: Duration = Duration::from_secs(10);

/// Whether to skip the write of a status that goes from one count of ready pods to another.
pub fn defers(writer: &Writer, ready_before: i32, ready_after: i32) -> bool {
    writer.defer_up_to(if ready_before == ready_after { MAX_DELAY } else { DELAY_ONCE_READY })
}
