//! Pages of keys. A page token is the last key sent, so any replica can go on from it, whoever owns what.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use shoal_actors::inspect::{self, KeyFilter, KeyReport, TraceId};
use shoal_proto::v1::{
    Key, KeyState, KeyStatus, ListKeysRequest, ListKeysResponse, Outcome, ReportKeysResponse, Unreachable,
};
use tonic::Status;

use super::{from_wire, to_wire};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
const STATES: [(KeyState, inspect::KeyState); 5] = [
    (KeyState::Idle, inspect::KeyState::Idle),
    (KeyState::Queued, inspect::KeyState::Queued),
    (KeyState::Running, inspect::KeyState::Running),
    (KeyState::Scheduled, inspect::KeyState::Scheduled),
    (KeyState::Failing, inspect::KeyState::Failing),
];

/// A `ListKeysRequest` that has been validated.
pub struct KeyQuery {
    pub filter: KeyFilter,
    size: usize,
    after: Option<[String; 5]>,
}

impl KeyQuery {
    pub fn new(request: &ListKeysRequest, key: Option<&Key>) -> Result<Self, Status> {
        let given = |text: &str| Some(text.to_owned()).filter(|it| !it.is_empty());
        let state = |number: &i32| {
            let known = STATES.iter().find(|(wire, _)| *wire as i32 == *number).map(|(_, state)| *state);
            known.ok_or_else(|| Status::invalid_argument(format!("{number} is not a state of a key")))
        };
        let position = |token: String| {
            let position = URL_SAFE_NO_PAD.decode(token).ok().and_then(|it| serde_json::from_slice(&it).ok());
            position.ok_or_else(|| Status::invalid_argument("page_token is not one that ListKeys gave out"))
        };
        Ok(Self {
            filter: KeyFilter {
                controller: given(&request.controller),
                namespace: given(&request.namespace).map(Into::into),
                key: key.map(from_wire),
                states: request.states.iter().map(state).collect::<Result<_, _>>()?,
            },
            size: match request.page_size as usize {
                0 => DEFAULT_PAGE_SIZE,
                size => size.min(MAX_PAGE_SIZE),
            },
            after: given(&request.page_token).map(position).transpose()?,
        })
    }

    /// One replica's part, out of all its matching keys in order.
    pub fn page(&self, reports: &[KeyReport]) -> ReportKeysResponse {
        let sent = self.after.as_ref().map_or(0, |after| {
            reports.partition_point(|KeyReport { key, controller, .. }| {
                [&*key.group, &*key.kind, &*key.namespace, &*key.name, *controller]
                    <= after.each_ref().map(String::as_str)
            })
        });
        ReportKeysResponse {
            keys: reports[sent..].iter().take(self.size).map(status).collect(),
            more: reports.len() - sent > self.size,
            total: reports.len() as u64,
        }
    }

    /// The ring's page, out of its members' parts.
    pub fn merge(
        &self,
        parts: impl IntoIterator<Item = (String, Result<ReportKeysResponse, Unreachable>)>,
    ) -> ListKeysResponse {
        let (mut page, mut more) = (ListKeysResponse::default(), false);
        for (owner, part) in parts {
            match part {
                Ok(part) => {
                    page.keys
                        .extend(part.keys.into_iter().map(|it| KeyStatus { owner: owner.clone(), ..it }));
                    page.total += part.total;
                    more |= part.more;
                }
                Err(unreachable) => page.unreachable.push(unreachable),
            }
        }
        page.keys.sort_by_cached_key(position);
        // A key that moved between two answers is in both.
        page.keys.dedup_by_key(|it| position(it));
        more |= page.keys.len() > self.size;
        page.keys.truncate(self.size);
        if let Some(last) = page.keys.last().filter(|_| more) {
            page.next_page_token = URL_SAFE_NO_PAD.encode(serde_json::json!(position(last)).to_string());
        }
        page
    }
}

fn position(status: &KeyStatus) -> [String; 5] {
    let Key { group, kind, namespace, name } = status.key.clone().unwrap_or_default();
    [group, kind, namespace, name, status.controller.clone()]
}

/// Without its owner, which whoever asked fills in.
pub fn status(report: &KeyReport) -> KeyStatus {
    let time = |at: Timestamp| std::time::SystemTime::from(at).into();
    let state = STATES.iter().find(|(_, state)| *state == report.state).map(|(wire, _)| *wire);
    KeyStatus {
        key: Some(to_wire(&report.key)),
        controller: report.controller.into(),
        owner: String::new(),
        state: state.unwrap_or_default().into(),
        failures: report.failures,
        last: report.last.as_ref().map(|last| Outcome {
            at: Some(time(last.at)),
            took: last.took.try_into().ok(),
            error: last.error.clone().unwrap_or_default(),
            trace_id: if last.trace_id == TraceId::INVALID {
                String::new()
            } else {
                last.trace_id.to_string()
            },
        }),
        next_run: report.next_run.map(time),
        running_since: report.running_since.map(time),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn report(number: usize) -> KeyReport {
        KeyReport {
            controller: ["a", "b"][number % 2],
            key: inspect::key("", "Pod", ["n", "n-1", "n/é"][number % 3], &format!("pod-{}", number / 6)),
            state: inspect::KeyState::Idle,
            failures: 0,
            last: None,
            next_run: None,
            running_since: None,
        }
    }

    #[test]
    fn pages_hold_each_key_once_while_keys_move() {
        for seed in 0..100 {
            let mut random = StdRng::seed_from_u64(seed);
            let mut all: Vec<_> = (0..random.random_range(0..80)).map(report).collect();
            all.sort_by_key(|it| (it.key.clone(), it.controller));
            let mut request = ListKeysRequest { page_size: random.random_range(1..20), ..Default::default() };
            let mut listed = Vec::new();
            loop {
                let (query, mut held) =
                    (KeyQuery::new(&request, None).unwrap(), [(); 3].map(|()| Vec::new()));
                for report in &all {
                    // Now and then, two replicas both report a key.
                    let owners = random.random_range(1..8);
                    (0..3).filter(|it| owners >> it & 1 == 1).for_each(|it| held[it].push(report.clone()));
                }
                let page = query.merge(held.map(|keys| (String::new(), Ok(query.page(&keys)))));
                assert!(page.keys.len() <= request.page_size as usize, "seed {seed}");
                listed.extend(page.keys);
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
            assert_eq!(listed, Vec::from_iter(all.iter().map(status)), "seed {seed}");
        }
    }
}
