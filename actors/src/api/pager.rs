//! Lists in pages whose size follows that of the objects, as each page is held in memory whole.

use bytes::Bytes;

use super::{PAGE, Request, RequestError};

/// An answer is dropped at this size, and asked for again in smaller pages.
const LARGEST: usize = 24 << 20;

/// The page size of one list.
pub(crate) struct Pager(usize);

impl Pager {
    pub fn new() -> Self {
        Self(PAGE)
    }

    /// The page of `list` that the token `next` leads to, and the request that got it.
    pub async fn fetch<F: Future<Output = Result<Bytes, RequestError>>>(
        &mut self,
        list: &Request,
        next: &str,
        send: impl Fn(Request) -> F,
    ) -> Result<(Request, Bytes), RequestError> {
        loop {
            let mut request = list.clone().page(self.0, next);
            // An aggregated API may ignore the limit, and then its answer is taken as it comes.
            request.largest = (self.0 > 1).then_some(LARGEST);
            match send(request.clone()).await {
                Err(error) if error.is_too_large => self.0 = self.0.div_ceil(8),
                Err(error) => return Err(error),
                Ok(body) => {
                    if body.len() < LARGEST / 4 {
                        self.0 = PAGE.min(self.0 * 2);
                    }
                    return Ok((request, body));
                }
            }
        }
    }
}
