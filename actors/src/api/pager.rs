//! Splits a list into pages of bounded size.
//!
//! Each page is held in memory whole. So a page that turns out too large is dropped and asked for again with
//! fewer objects, and a namespace full of large objects cannot exhaust the replica's memory. A later page that
//! fails is asked for again too: on a busy API server, a long list that started anew each time would never end.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::{Failure, PAGE_SIZE, Request, RequestError};
use crate::backoff::Backoff;

/// A response is dropped at this size, and asked for again in smaller pages.
const MAX_PAGE_BYTES: usize = 24 << 20;
const PAGE_RETRIES: u32 = 5;
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

/// The page size of one list.
pub(crate) struct Pager(usize);

impl Pager {
    pub fn new() -> Self {
        Self(PAGE_SIZE)
    }

    /// The page of `list` that the token `next` leads to, and the request that got it.
    pub async fn fetch<F: Future<Output = Result<Bytes, RequestError>>>(
        &mut self,
        list: &Request,
        next: &str,
        send: impl Fn(Request) -> F,
    ) -> Result<(Request, Bytes), RequestError> {
        let mut failures = 0;
        loop {
            let mut request = list.clone().page(self.0, next);
            // An aggregated API may ignore the limit, and then its response is taken as it comes.
            request.max_response_bytes = (self.0 > 1).then_some(MAX_PAGE_BYTES);
            match send(request.clone()).await {
                Err(error) if error.is_too_large => self.0 = self.0.div_ceil(8),
                Err(error) if !next.is_empty() && may_pass(&error) && failures < PAGE_RETRIES => {
                    failures += 1;
                    sleep(error.retry_after.unwrap_or_else(|| RETRY.jittered(failures))).await;
                }
                Err(error) => return Err(error),
                Ok(body) => {
                    if body.len() < MAX_PAGE_BYTES / 4 {
                        self.0 = PAGE_SIZE.min(self.0 * 2);
                    }
                    return Ok((request, body));
                }
            }
        }
    }
}

fn may_pass(error: &RequestError) -> bool {
    matches!(error.failure(), Failure::Throttled | Failure::ServerError | Failure::Unanswered)
}
