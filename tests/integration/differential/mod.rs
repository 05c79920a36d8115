//! Runs each scenario under stock kube-controller-manager (KCM) and under shoal, and compares what they leave.
//!
//! `docs/compatibility.md` says what is compared, and `allowed-differences.md` lists the only differences that pass.

pub mod compare;
pub mod document;
mod faulty_controller;
mod generator;
pub mod normalise;
mod pair;
mod scenario;
mod scenarios;
pub mod snapshot;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};

pub use self::generator::inventory::Inventory;
use self::pair::ClusterPair;
pub use self::pair::PairConfig;
use self::scenario::PossibleKcmRace;
pub use self::scenario::{Scenario, Side};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn scenarios_on_the_shared_pair() -> Result<()> {
    run(chosen()?.into_iter().filter(|scenario| scenario.config.is_none())).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn scenarios_on_pairs_of_their_own() -> Result<()> {
    run(chosen()?.into_iter().filter(|scenario| scenario.config.is_some())).await
}

/// All scenarios, or those that `SHOAL_SCENARIOS` names.
fn chosen() -> Result<Vec<Scenario>> {
    let mut all = scenarios::all();
    let mut names: Vec<_> = all.iter().map(|scenario| scenario.name.clone()).collect();
    names.sort();
    ensure!(names.is_sorted_by(|a, b| a < b), "two scenarios share a name: {names:?}");
    if let Some(list) = setting::<String>("SHOAL_SCENARIOS")? {
        for pattern in list.split(',') {
            let known = names.iter().any(|name| matches(pattern, name));
            ensure!(known, "SHOAL_SCENARIOS: there is no {pattern:?}; choose from {}", names.join(", "));
        }
        all.retain(|scenario| list.split(',').any(|pattern| matches(pattern, &scenario.name)));
    }
    Ok(all)
}

/// Starts a pair of clusters for each configuration, runs its scenarios, and reports every failure.
async fn run(scenarios: impl IntoIterator<Item = Scenario>) -> Result<()> {
    let mut by_config = BTreeMap::<_, Vec<Scenario>>::new();
    for scenario in scenarios {
        by_config.entry(scenario.config.as_ref().map(|config| config.name)).or_default().push(scenario);
    }
    let runs = stream::iter(by_config.into_values()).map(async |scenarios| {
        let (raced, mut failures): (Vec<_>, Vec<_>) = run_on_new_pair(scenarios.iter().collect())
            .await
            .into_iter()
            .partition(|(_, error)| error.is::<PossibleKcmRace>());
        // KCM has races of its own, which change its Events and seldom stall it. Such a failure gets a second run.
        raced.iter().for_each(|(_, error)| eprintln!("running once more, after: {error:#}"));
        failures.extend(run_on_new_pair(raced.into_iter().map(|(scenario, _)| scenario).collect()).await);
        Vec::from_iter(failures.into_iter().map(|(_, error)| format!("{error:#}")))
    });
    let failures = runs.buffer_unordered(2).concat().await;
    ensure!(failures.is_empty(), "{} failed\n\n{}", failures.len(), failures.join("\n\n"));
    Ok(())
}

/// Runs scenarios of one configuration on a fresh pair, and returns those that failed.
async fn run_on_new_pair(scenarios: Vec<&Scenario>) -> Vec<(&Scenario, anyhow::Error)> {
    let Some(&first) = scenarios.first() else { return Vec::new() };
    let config = first.config.clone().unwrap_or_else(|| PairConfig::new("shared"));
    let pair = match ClusterPair::start(&config).await {
        Ok(pair) => pair,
        Err(error) => return vec![(first, error.context(format!("cannot start the pair {}", config.name)))],
    };
    let runs =
        stream::iter(scenarios).map(async |scenario| Some((scenario, scenario.run(&pair).await.err()?)));
    runs.buffer_unordered(8).filter_map(async |failure| failure).collect().await
}

/// The value of an environment variable, if it is set.
pub fn setting<T: std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>>(
    name: &str,
) -> Result<Option<T>> {
    let parse = |text: String| text.parse().with_context(|| format!("cannot read {name}={text}"));
    std::env::var(name).ok().map(parse).transpose()
}

/// Whether `text` fits `pattern`, in which `*` stands for anything.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(head)
        .is_some_and(|rest| (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| matches(tail, rest)))
}
