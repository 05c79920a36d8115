//! Runs the diagnosis over this replica's caches and the ring's failing reconciles.

use std::time::Duration;

use jiff::Timestamp;
use shoal_proto::v1::{KeyState, KeyStatus, ListKeysRequest, Unreachable};
use shoal_shard::RingView;
use tonic::Status;

use super::AdminService;
use crate::diagnosis::{self, Cluster, Problem, ProblemFilter};

/// A member lists its failing keys from memory, and one that is down must not hold up the answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// Of 1,000 keys each.
const MAX_PAGES: usize = 20;

impl AdminService {
    /// What is stuck, and the members whose failing reconciles are not in that.
    pub(super) async fn problems(
        &self,
        filter: ProblemFilter,
    ) -> Result<(Vec<Problem>, Vec<Unreachable>), Status> {
        let view = self.view()?;
        if self.runtime.caches().kinds().is_empty() {
            return Err(Status::unavailable("this replica's caches are not current; ask another"));
        }
        let (failing, unreachable) =
            self.failing_keys(&view, filter.namespace.as_deref().unwrap_or_default()).await;
        Ok((self.diagnose(failing, move |cluster| diagnosis::problems(cluster, &filter)).await?, unreachable))
    }

    /// The keys whose reconciles fail, in one namespace or in all.
    pub(super) async fn failing_keys(
        &self,
        view: &RingView,
        namespace: &str,
    ) -> (Vec<KeyStatus>, Vec<Unreachable>) {
        let states = vec![KeyState::Failing.into()];
        let mut request = ListKeysRequest {
            namespace: namespace.into(),
            states,
            page_size: u32::MAX,
            ..Default::default()
        };
        let (mut view, mut keys, mut unreachable) = (view.clone(), Vec::new(), Vec::new());
        for _ in 0..MAX_PAGES {
            let Ok(page) = self.keys_page(&view, &request, PEER_TIMEOUT).await else { break };
            view.members
                .retain(|member| page.unreachable.iter().all(|it| it.identity != member.identity.as_str()));
            keys.extend(page.keys);
            unreachable.extend(page.unreachable);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        (keys, unreachable)
    }

    /// Runs `work` on a thread of its own, as it may go through every cached object.
    pub(super) async fn diagnose<T: Send + 'static>(
        &self,
        failing: Vec<KeyStatus>,
        work: impl FnOnce(&Cluster) -> T + Send + 'static,
    ) -> Result<T, Status> {
        // The thread keeps the permit, since it goes on when the caller hangs up.
        let (permit, caches) = (self.diagnoses.clone().acquire_owned().await, self.runtime.caches());
        let run = move || {
            let _permit = permit;
            work(&Cluster::new(caches, failing.into_iter().collect(), Timestamp::now()))
        };
        tokio::task::spawn_blocking(run)
            .await
            .map_err(|_| Status::internal("the diagnosis failed; see the log"))
    }
}
