//! `shoal plan`: what a change would do, before it is made.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use shoal_actors::{Propagation, inspect};
use shoal_connection::manifest::{self, Document};

use super::object::ObjectArgs;
use super::output::{OutputFormat, plain};
use crate::config::kubeconfig::ClusterFlags;
use crate::diagnosis::count;
use crate::plan::{self, Change, Entry, OperatorModel, Prediction, WarningType};

/// The exit code for a warning that `--fail-on` names.
const WARNED: u8 = 3;
/// How many objects of each list are printed for people.
const SHOWN_ENTRIES: usize = 40;
const UNKNOWABLE: &str = "It cannot know whether new pods find a node, whether their images start, or what autoscalers and other operators will do.";
const UNKNOWABLE_OF_OPERATOR: &str =
    "Nor does it show what this operator's `act` does, unless that has a dry run.";

/// The arguments of `plan`.
#[derive(clap::Args)]
pub struct PlanArgs {
    /// A manifest to apply, a folder of them, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also read the folders within a folder
    #[arg(short = 'R', long)]
    recursive: bool,
    /// The namespace of the objects that name none
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Exit with 3 if there is a warning of one of these types
    #[arg(long, global = true, value_name = "LIST", value_delimiter = ',')]
    fail_on: Vec<WarningType>,
    /// Exit with 3 if something could not be read or asked
    #[arg(long, global = true)]
    fail_if_partial: bool,
    /// Give up after so many reconciles and writes
    #[arg(long, global = true, value_name = "NUMBER", default_value_t = 100_000)]
    max_steps: usize,
    /// The output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    target: ClusterFlags,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Plan the deletion of some objects
    Delete {
        #[command(flatten)]
        objects: ObjectArgs,
        /// What becomes of their dependents, as in kubectl
        #[arg(long, value_name = "POLICY", default_value = "background", num_args = 0..=1, require_equals = true, default_missing_value = "background")]
        cascade: Cascade,
    },
    /// Plan the drain of a node, which leaves the pods of DaemonSets alone
    Drain {
        /// The node
        node: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Cascade {
    #[value(alias = "true")]
    Background,
    Foreground,
    #[value(alias = "false")]
    Orphan,
}

impl PlanArgs {
    /// Lets a flag that chooses a cluster stand after `delete` and `drain` too, and hides those of the ring, which it has no use for.
    pub fn global_flag(flag: clap::Arg) -> clap::Arg {
        let id = flag.get_id().as_str();
        let (is_global, is_unused) =
            (!["files", "recursive", "namespace"].contains(&id), id.starts_with("ring"));
        flag.global(is_global).hide(is_unused)
    }

    /// Prints the prediction.
    pub async fn run(self) -> Result<ExitCode> {
        self.run_with(OperatorModel::default()).await
    }

    /// The same, for a cluster in which an operator runs too.
    pub(crate) async fn run_with(self, model: OperatorModel) -> Result<ExitCode> {
        let unknowable = if model.controllers.is_empty() {
            UNKNOWABLE.into()
        } else {
            format!("{UNKNOWABLE} {UNKNOWABLE_OF_OPERATOR}")
        };
        let namespace = self.namespace.filter(|it| !it.is_empty());
        let change = match (self.action, &self.files[..]) {
            (None, []) => bail!("give -f FILE, or one of the commands delete and drain"),
            (None, files) => Change::Apply(read_all(files, self.recursive)?, namespace),
            (Some(_), [_, ..]) => bail!("-f plans an apply, and does not go with delete or drain"),
            (Some(Action::Drain { node }), []) => {
                Change::Drain(node.strip_prefix("node/").unwrap_or(&node).into())
            }
            (Some(Action::Delete { objects, cascade }), []) => {
                let keys = objects.or_in(namespace).keys(&self.target.client().await?).await?.items;
                let propagation = match cascade {
                    Cascade::Background => Propagation::Background,
                    Cascade::Foreground => Propagation::Foreground,
                    Cascade::Orphan => Propagation::Orphan,
                };
                Change::Delete(
                    keys.iter()
                        .map(|it| inspect::key(&it.group, &it.kind, &it.namespace, &it.name))
                        .collect(),
                    propagation,
                )
            }
        };
        // An error may quote a file or a webhook.
        let prediction = plan::predict(self.target.config().await?, change, model, self.max_steps).await;
        let prediction = prediction.map_err(|error| anyhow::Error::msg(plain(&format!("{error:#}"))))?;
        self.output.print(&prediction, |prediction| text(prediction, &unknowable))?;
        let is_warned = prediction.warnings.iter().any(|warning| self.fail_on.contains(&warning.kind));
        let is_unsure = self.fail_if_partial && !prediction.partial.is_empty();
        Ok(if is_warned || is_unsure { WARNED.into() } else { ExitCode::SUCCESS })
    }
}

fn read_all(paths: &[PathBuf], is_recursive: bool) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    for path in paths {
        if path == Path::new("-") {
            documents.extend(manifest::read("standard input", std::io::stdin().lock())?);
            continue;
        }
        let depth = if is_recursive { usize::MAX } else { 1 };
        for entry in walkdir::WalkDir::new(path).max_depth(depth).follow_links(true).sort_by_file_name() {
            let entry = entry.map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))?;
            let is_manifest =
                entry.path().extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json");
            if !entry.file_type().is_dir() && (is_manifest || entry.depth() == 0) {
                let name = entry.path().display().to_string();
                let file =
                    std::fs::File::open(entry.path()).with_context(|| format!("cannot read {name}"))?;
                documents.extend(manifest::read(&name, file)?);
            }
        }
    }
    ensure!(!documents.is_empty(), "the input has no objects");
    Ok(documents)
}

fn text(prediction: &Prediction, unknowable: &str) -> String {
    let mut sections = Vec::new();
    let mut section = |title: &str, lines: Vec<String>| {
        let body = String::from_iter(lines.iter().map(|line| format!("\n  {}", plain(line))));
        sections.extend((!lines.is_empty()).then(|| format!("{title}:{body}")));
    };
    section("This answer is partial", prediction.partial.clone());
    for (kind, title) in WarningType::value_variants().iter().zip(["Data", "Traffic", "Stalls", "Restarts"]) {
        section(
            title,
            prediction.warnings.iter().filter(|it| it.kind == *kind).map(|it| it.message.clone()).collect(),
        );
    }
    for (title, entries) in
        [("Creates", &prediction.creates), ("Updates", &prediction.updates), ("Deletes", &prediction.deletes)]
    {
        let more = entries.len().saturating_sub(SHOWN_ENTRIES);
        let rest = (more > 0).then(|| format!("and {more} more, which -o json lists"));
        section(title, entries.iter().take(SHOWN_ENTRIES).map(line).chain(rest).collect());
    }
    if sections.is_empty() {
        return "Nothing would change.".into();
    }
    sections.push(unknowable.into());
    sections.join("\n\n")
}

fn line(Entry { namespace, kind, name, count: number }: &Entry) -> String {
    match (name, namespace.as_str()) {
        (Some(name), "") => format!("{kind} {name}"),
        (Some(name), _) => format!("{kind} {namespace}/{name}"),
        (None, "") => count(number.unwrap_or(0), kind),
        (None, _) => format!("{} in {namespace}", count(number.unwrap_or(0), kind)),
    }
}
