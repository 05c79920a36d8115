//! Creates and deletes many pods at a time, with KCM's Events.

use std::time::{Duration, Instant};

use serde_json::Value;
use shoal_actors::{Absent, Deletion, Event, Failure, Meta, RequestError, Writer};

use crate::parallel::{in_parallel, write_all};
use crate::views::pod::Pod;

/// The largest window of flow control. With fewer, a large batch would wait for a slow webhook several times.
const BATCH_CONCURRENCY: usize = 64;
/// A batch that takes this long most likely waits for a webhook, so fewer and larger batches save time.
const SLOW_BATCH: Duration = Duration::from_secs(2);

/// Creates a pod from each body, in batches of 1, 2, 4 and so on, and stops after a batch with a failure.
/// So a template that a quota or a webhook refuses costs one request and not hundreds.
///
/// The iterator is advanced only as the pods are sent. Start from [`Template::pod`](super::template::Template::pod).
pub async fn create_pods(
    writer: &Writer,
    owner: &Meta,
    bodies: impl IntoIterator<Item = Value>,
) -> Result<(), RequestError> {
    slow_start(bodies.into_iter().map(|body| create_pod(writer, owner, body))).await
}

/// Runs `writes` in batches that double, or quadruple after a slow one, until one has a failure.
pub async fn slow_start(
    writes: impl IntoIterator<Item: Future<Output = Result<(), RequestError>>>,
) -> Result<(), RequestError> {
    let mut writes = writes.into_iter().peekable();
    let mut size = 1_usize;
    while writes.peek().is_some() {
        let began = Instant::now();
        write_all(BATCH_CONCURRENCY, writes.by_ref().take(size)).await.worst_error()?;
        size = size.saturating_mul(if began.elapsed() >= SLOW_BATCH { 4 } else { 2 });
    }
    Ok(())
}

/// Deletes all of `pods`, each for its reason, even if some fail.
pub async fn delete_pods<'a>(
    writer: &Writer,
    owner: &Meta,
    pods: impl IntoIterator<Item = (&'a Meta, String)>,
) -> Result<(), RequestError> {
    in_parallel(
        pods.into_iter().map(async |(pod, reason)| delete_pod(&writer.because(reason), owner, pod).await),
    )
    .await
}

/// Creates one pod, and emits an Event on its owner.
pub async fn create_pod(writer: &Writer, owner: &Meta, body: Value) -> Result<(), RequestError> {
    let pod = writer.create::<Pod>(&owner.namespace, body).await.inspect_err(|error| {
        if !error.is(Failure::NamespaceTerminating) && !error.is(Failure::NotOwner) {
            let message = format!("Error creating: {}", error.message());
            writer.record_event(owner, Event::warning("FailedCreate", message));
        }
    })?;
    writer.record_event(owner, Event::normal("SuccessfulCreate", format!("Created pod: {}", pod.meta.name)));
    Ok(())
}

/// Deletes one pod, and emits an Event on its owner. A pod that is already gone is not an error.
pub async fn delete_pod(writer: &Writer, owner: &Meta, pod: &Meta) -> Result<(), RequestError> {
    delete_and_report(writer, owner, pod, Deletion::default()).await
}

/// Deletes a pod that waits for a node that does not exist, unless it has changed since it was read.
pub async fn delete_pod_of_missing_node(
    writer: &Writer,
    owner: &Meta,
    pod: &Meta,
    node: &Absent,
) -> Result<(), RequestError> {
    let writer = writer.because(format!("it can never be scheduled: {node}"));
    delete_and_report(&writer, owner, pod, Deletion::default().if_unchanged()).await
}

async fn delete_and_report(
    writer: &Writer,
    owner: &Meta,
    pod: &Meta,
    how: Deletion,
) -> Result<(), RequestError> {
    let existed = writer.delete(pod, how).await.inspect_err(|error| {
        if !error.is_routine() {
            let message = format!("Error deleting: {}", error.message());
            writer.record_event(owner, Event::warning("FailedDelete", message));
        }
    })?;
    if existed {
        writer.record_event(owner, Event::normal("SuccessfulDelete", format!("Deleted pod: {}", pod.name)));
    }
    Ok(())
}
