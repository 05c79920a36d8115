//! Sends the writes of one reconcile in parallel. A write that fails never stops the others.

use futures::{StreamExt, stream};
use shoal_actors::RequestError;

/// How many writes [`in_parallel`] has in flight.
const DEFAULT_CONCURRENCY: usize = 32;

/// What came of a batch of writes.
#[must_use]
pub struct WriteResults {
    pub any_succeeded: bool,
    /// The errors, in the order in which their writes were given.
    pub errors: Vec<RequestError>,
}

impl WriteResults {
    /// Fails with the first error.
    pub fn first_error(self) -> Result<(), RequestError> {
        self.errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Fails with the first error that is not routine, so that a conflict cannot hide a quota's refusal, or else with a
    /// routine one.
    pub fn worst_error(self) -> Result<(), RequestError> {
        self.errors.into_iter().min_by_key(RequestError::is_routine).map_or(Ok(()), Err)
    }
}

/// Runs all `writes`, with at most `concurrency` in flight. The iterator is advanced only as there is room.
pub async fn write_all<T>(
    concurrency: usize,
    writes: impl IntoIterator<Item: Future<Output = Result<T, RequestError>>>,
) -> WriteResults {
    let numbered = writes.into_iter().enumerate().map(async |(position, write)| (position, write.await));
    let mut results = stream::iter(numbered).buffer_unordered(concurrency);
    let (mut any_succeeded, mut errors) = (false, Vec::new());
    while let Some((position, result)) = results.next().await {
        any_succeeded |= result.is_ok();
        errors.extend(result.err().map(|error| (position, error)));
    }
    errors.sort_by_key(|(position, _)| *position);
    WriteResults { any_succeeded, errors: errors.into_iter().map(|(_, error)| error).collect() }
}

/// [`write_all`] with the concurrency and the choice of error that suit most controllers.
pub async fn in_parallel(
    writes: impl IntoIterator<Item: Future<Output = Result<(), RequestError>>>,
) -> Result<(), RequestError> {
    write_all(DEFAULT_CONCURRENCY, writes).await.worst_error()
}
