//! Repeats a measurement, and prints medians with their range.

use std::fmt::Debug;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

/// A row's label, its digits after the point, and its value in one round.
pub type Measurement = (String, usize, f64);

pub fn measurement(label: impl Into<String>, digits: usize, value: f64) -> Measurement {
    (label.into(), digits, value)
}

/// Measures each side `rounds` times, and prints a table with each side's ratio to the first.
pub async fn compare<S: Copy + Debug>(
    title: &str,
    rounds: u32,
    sides: &[S],
    mut measure: impl AsyncFnMut(S) -> Result<Vec<Measurement>>,
) -> Result<()> {
    let mut results = vec![Vec::new(); sides.len()];
    for round in 0..rounds as usize {
        // Taking turns to go first evens out a machine that drifts.
        for index in (0..sides.len()).map(|turn| (turn + round) % sides.len()) {
            let side = sides[index];
            let measurements = measure(side).await.with_context(|| format!("round {round} of {side:?}"))?;
            eprintln!(
                "round {round} of {side:?}: {:.3?}",
                Vec::from_iter(measurements.iter().map(|it| it.2))
            );
            results[index].extend(measurements);
        }
    }
    print(&format!("{title}; median of {rounds} (range)"), sides, &results);
    Ok(())
}

/// Prints Markdown. `results` has each side's figures, of all rounds.
pub fn print<S: Debug>(title: &str, sides: &[S], results: &[Vec<Measurement>]) {
    let names = sides.iter().map(|side| format!("{side:?}"));
    let ratios = names.clone().skip(1).map(|name| format!("{name} / {:?}", sides[0]));
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header([title.to_owned()].into_iter().chain(names).chain(ratios));
    let mut printed = Vec::new();
    for (label, digits, _) in results.iter().flatten() {
        if !printed.contains(&label) {
            printed.push(label);
            let values =
                |side: &Vec<Measurement>| Summary::of(side.iter().filter(|it| it.0 == *label).map(|it| it.2));
            let summaries = Vec::from_iter(results.iter().map(values));
            let shown = summaries.iter().map(|it| it.as_ref().map_or("-".into(), |it| it.show(*digits)));
            let ratios = summaries[1..].iter().map(|summary| match (&summaries[0], summary) {
                (Some(first), Some(summary)) if first.median > 0.0 => {
                    format!("{:.2}", summary.median / first.median)
                }
                _ => "-".into(),
            });
            table.add_row([label.clone()].into_iter().chain(shown).chain(ratios));
        }
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    println!("\n{table}");
}

/// The value that this share of the samples does not exceed. There must be one.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * share).ceil() as usize).max(1) - 1]
}

struct Summary {
    median: f64,
    least: f64,
    most: f64,
}

impl Summary {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Some(Self { median, least: values[0], most: values[last] })
    }

    fn show(&self, digits: usize) -> String {
        let [median, least, most] = [self.median, self.least, self.most].map(|it| format!("{it:.digits$}"));
        if least == most { median } else { format!("{median} ({least}–{most})") }
    }
}
