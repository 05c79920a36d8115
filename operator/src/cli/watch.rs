//! `--watch`: asks a question again and again, and prints each answer that differs from the last.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::output::{OutputFormat, emit, plain};

/// The fields of answers that change though nothing has happened. A timer's time is worked out anew for each answer.
const CLOCK_FIELDS: [&str; 2] = ["nextRun", "renewed"];

/// What an inspection command asks, and how it shows the answer.
pub trait Query {
    type Answer: Serialize;

    /// The pause between two requests of a watch.
    const POLL: Duration;

    async fn ask(&mut self) -> Result<Self::Answer>;

    /// The answer for people.
    fn text(&self, answer: &Self::Answer) -> String;

    /// Says on standard error what the answer lacks.
    fn warn(&self, _answer: &Self::Answer) {}
}

#[derive(clap::Args)]
pub struct WatchFlag {
    /// Go on, and print the answer again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

impl WatchFlag {
    /// Prints the answer. A watch fails only if its first request does, and ends when nobody reads its output.
    pub async fn print<Q: Query>(&self, mut query: Q, format: OutputFormat) -> Result<()> {
        let mut shown = query.ask().await?;
        loop {
            let document = format.render(&shown, |answer| query.text(answer))?;
            let is_read = emit(&match (self.watch, format) {
                (true, OutputFormat::Table) => format!("{:.0}\n{document}\n", Timestamp::now()),
                (true, OutputFormat::Yaml) => format!("---\n{document}"),
                _ => document,
            })?;
            query.warn(&shown);
            if !(self.watch && is_read) {
                return Ok(());
            }
            shown = next_change(&mut query, &shown).await;
        }
    }
}

async fn next_change<Q: Query>(query: &mut Q, shown: &Q::Answer) -> Q::Answer {
    let (shown, mut is_failing) = (without_clock(json!(shown)), false);
    loop {
        tokio::time::sleep(Q::POLL).await;
        let answer = query.ask().await;
        if let (Err(error), false) = (&answer, is_failing) {
            eprintln!("warning: {}; trying again", plain(&format!("{error:#}")));
        }
        is_failing = answer.is_err();
        if let Some(answer) = answer.ok().filter(|answer| without_clock(json!(answer)) != shown) {
            return answer;
        }
    }
}

/// An answer without what the mere passing of time changes: [`CLOCK_FIELDS`], and lengths as in "5s ago" and "in 2m".
fn without_clock(answer: Value) -> Value {
    match answer {
        Value::Array(items) => items.into_iter().map(without_clock).collect(),
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(name, _)| !CLOCK_FIELDS.contains(&name.as_str()));
            kept.map(|(name, value)| (name, without_clock(value))).collect()
        }
        Value::String(text) => {
            let words = Vec::from_iter(text.split([' ', '.', ',', ':', ';', '(', ')']));
            let is_length = |at: usize| {
                let number = words[at].strip_suffix(['s', 'm', 'h', 'd']);
                let is_relative =
                    words.get(at + 1) == Some(&"ago") || matches!(words[..at], [.., "in" | "for"]);
                is_relative && number.is_some_and(|it| it.parse::<u64>().is_ok())
            };
            (0..words.len()).filter(|at| !is_length(*at)).map(|at| words[at]).collect()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use shoal_proto::v1::KeyStatus;

    use super::*;

    #[test]
    fn the_passing_of_time_is_no_change() {
        let key = |seconds, failures| {
            let next_run = Some((std::time::UNIX_EPOCH + Duration::from_secs(seconds)).into());
            json!({"keys": [KeyStatus { next_run, failures, ..KeyStatus::default() }]})
        };
        for (old, new, is_change) in [
            (key(1, 0), key(2, 0), false),
            (key(1, 0), key(2, 1), true),
            (json!(["It got a warning 119s ago: full."]), json!(["It got a warning 2m ago: full."]), false),
            (json!("It retries in 5s."), json!("It retries in 3s."), false),
            (json!("It uses 500m of cpu."), json!("It uses 600m of cpu."), true),
            (json!("It waits for 2 pods."), json!("It waits for 1 pods."), true),
        ] {
            assert_eq!(without_clock(old.clone()) != without_clock(new.clone()), is_change, "{old} {new}");
        }
    }
}
