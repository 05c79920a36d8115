//! What the benchmarks share: the rival, a cheap observer, and summaries.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets};
use futures::{AsyncBufReadExt, TryStreamExt};
use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_harness::Cluster;
use shoal_sandbox::Process;
use tokio::sync::mpsc;

/// Starts KCM with the best settings known, and with the controllers that shoal runs.
pub async fn start_kcm(cluster: &Cluster) -> Result<Process> {
    let served = shoal_controllers::select(shoal_controllers::all(&Default::default()), &["*"])?.controllers;
    let names: Vec<_> = served.iter().map(|controller| controller.name()).collect();
    let controllers = format!("--controllers={}", names.join(","));
    Ok(cluster.start_kcm(&["--kube-api-qps=5000", "--kube-api-burst=10000", &controllers]).await?)
}

/// One change of an object, of which `T` decodes what it needs.
#[derive(Deserialize)]
pub struct Change<T> {
    /// `ADDED`, `MODIFIED` or `DELETED`.
    #[serde(rename = "type")]
    pub kind: String,
    pub object: T,
    #[serde(skip, default = "Instant::now")]
    pub seen: Instant,
}

/// Every change of a resource from now on.
pub struct Watch<T>(mpsc::UnboundedReceiver<Result<Change<T>>>);

impl<T: DeserializeOwned + Send + 'static> Watch<T> {
    pub async fn start(cluster: &Cluster, path: &'static str) -> Result<Self> {
        let list = cluster.request(Method::GET, &format!("{path}?limit=1"), None).await?;
        let version =
            list["metadata"]["resourceVersion"].as_str().context("a list without a version")?.into();
        let (client, (sender, receiver)) = (cluster.client(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            if let Err(error) = follow(client, path, version, &sender).await {
                let _ = sender.send(Err(error.context(format!("the watch of {path} failed"))));
            }
        });
        Ok(Self(receiver))
    }

    /// Fails if nothing happens for so long that the manager must be stuck. Safe to cancel.
    pub async fn next(&mut self) -> Result<Change<T>> {
        let next = tokio::time::timeout(Duration::from_secs(300), self.0.recv()).await;
        next.context("nothing has changed for five minutes")?.context("the watch ended")?
    }
}

async fn follow<T: DeserializeOwned>(
    client: kube::Client,
    path: &str,
    mut version: String,
    sender: &mpsc::UnboundedSender<Result<Change<T>>>,
) -> Result<()> {
    // The API server ends a watch that falls behind, so resume from the last line.
    while !sender.is_closed() {
        let request =
            http::Request::get(format!("{path}?watch&resourceVersion={version}")).body(Vec::new())?;
        let mut lines = std::pin::pin!(client.request_stream(request).await?.lines());
        let mut last = None;
        while let Ok(Some(line)) = lines.try_next().await {
            ensure!(!line.starts_with(r#"{"type":"ERROR""#), "{line}");
            let _ = sender.send(Ok(serde_json::from_str(&line)?));
            last = Some(line);
        }
        if let Some(line) = last {
            let change: serde_json::Value = serde_json::from_str(&line)?;
            version = change["object"]["metadata"]["resourceVersion"].as_str().context("no version")?.into();
        }
    }
    Ok(())
}

/// The middle and the ends of some measurements, of which there is one at least.
pub struct Summary {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Summary {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            least: values[0],
            most: values[last],
        }
    }

    /// The median, and the range if there is one.
    pub fn show(&self, digits: usize) -> String {
        let Self { median, least, most } = self;
        match least == most {
            true => format!("{median:.digits$}"),
            false => format!("{median:.digits$} ({least:.digits$} to {most:.digits$})"),
        }
    }

    /// This median as a multiple of `other`'s.
    pub fn over(&self, other: &Self) -> String {
        if other.median == 0.0 { "-".into() } else { format!("{:.2}", self.median / other.median) }
    }
}

/// Prints rows of a label, KCM's figure, shoal's figure and their ratio, as Markdown.
pub fn print_table(title: &str, rows: impl IntoIterator<Item = [String; 4]>) {
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header([title, "KCM", "shoal", "shoal / KCM"])
        .add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    println!("\n{table}");
    if cfg!(debug_assertions) {
        println!("This is a debug build of shoal. Use `cargo bench` for figures that mean something.");
    }
}
