//! How long the status of a ReplicaSet or a Deployment may wait during a backlog, if it only shows progress.

use std::time::Duration;

use shoal_actors::Writer;

use crate::pods::PodRef;
use crate::views::ConditionStatus;
use crate::views::pod::{ContainerStatus, Pod};

/// The wait of a status in which no further pod is ready. Its next write is near, unless the pods are slow to start.
pub const MAX_DELAY: Duration = Duration::from_secs(30);
/// The wait from when a further pod is ready or available. The others that were started with it usually follow by then.
const DELAY_ONCE_READY: Duration = Duration::from_secs(10);

/// Whether to skip the write of a status. `before` and `after` are its counts of ready and of available pods.
pub fn defers(writer: &Writer, before: (i32, i32), after: (i32, i32)) -> bool {
    writer.defer_up_to(if before == after { MAX_DELAY } else { DELAY_ONCE_READY })
}

/// Whether some of these active pods are not ready, and none of those is on its way. A status of them may be the last.
pub fn are_stuck(pods: &[PodRef]) -> bool {
    let mut unready = pods.iter().filter(|pod| !pod.is_ready()).peekable();
    unready.peek().is_some() && unready.all(|pod| is_stuck(pod))
}

fn is_stuck(pod: &Pod) -> bool {
    let has_failed = |container: &ContainerStatus| {
        let reason = container.state.waiting.as_ref().and_then(|it| it.reason.as_deref());
        container.restart_count > 0
            || reason.is_some_and(|it| !matches!(it, "ContainerCreating" | "PodInitializing"))
    };
    pod.condition("PodScheduled").is_some_and(|it| it.status == ConditionStatus::False)
        || pod.container_statuses().any(has_failed)
}
