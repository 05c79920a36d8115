//! `shoal.v1.Diagnostics`. The auth layer has already allowed whatever arrives here.

use shoal_actors::Selector;
use shoal_proto::v1::diagnostics_server::Diagnostics;
use shoal_proto::v1::{
    GetHistoryRequest, GetHistoryResponse, ListProblemsRequest, ListProblemsResponse, Problem,
};
use tonic::{Request, Response, Status};

use super::{AdminService, history, required, to_wire};
use crate::diagnosis::{ProblemFilter, can_judge};

/// With these, an answer stays within [`MAX_RESPONSE_BYTES`](super::MAX_RESPONSE_BYTES).
const MAX_PROBLEMS: usize = 1000;
const MAX_OBJECTS: usize = 20_000;

#[tonic::async_trait]
impl Diagnostics for AdminService {
    async fn list_problems(
        &self,
        request: Request<ListProblemsRequest>,
    ) -> Result<Response<ListProblemsResponse>, Status> {
        let ListProblemsRequest { namespace, label_selector, group, kind } = request.into_inner();
        let labels = match label_selector.trim() {
            "" => Selector::default(),
            text => Selector::parse(text)
                .map_err(|why| Status::invalid_argument(format!("in the label selector: {why}")))?,
        };
        let caches = self.runtime.caches();
        let mut unexamined = Vec::from_iter(caches.outdated().iter().map(ToString::to_string));
        if !kind.is_empty() && !caches.kind(&group, &kind).is_some_and(|it| can_judge(&it)) {
            unexamined = vec![format!("{kind}.{group}").trim_end_matches('.').into()];
        }
        unexamined.sort();
        let filter = ProblemFilter {
            namespace: (!namespace.is_empty()).then(|| namespace.into()),
            labels,
            kind: (!kind.is_empty()).then_some((group, kind)),
        };
        let (found, unreachable) = self.problems(filter).await?;
        let (shown, mut room) = (found.len().min(MAX_PROBLEMS), MAX_OBJECTS);
        let problems = found.iter().take(shown).enumerate().map(|(at, problem)| {
            // Each later problem keeps room for one of its objects.
            let objects = Vec::from_iter(problem.objects.iter().take(room - (shown - at - 1)).map(to_wire));
            room -= objects.len();
            let omitted_objects = (problem.objects.len() - objects.len()) as u32;
            Problem { cause: problem.cause.clone(), objects, omitted_objects }
        });
        let (problems, omitted_problems) = (problems.collect(), (found.len() - shown) as u32);
        Ok(ListProblemsResponse { problems, omitted_problems, unexamined, unreachable }.into())
    }

    async fn get_history(
        &self,
        request: Request<GetHistoryRequest>,
    ) -> Result<Response<GetHistoryResponse>, Status> {
        let key = required(request.into_inner().key)?;
        Ok(history::get(self, &self.view()?, &key).await.into())
    }
}
