//! Uses the last commit from outside the checkout, as a user would.
//!
//! Run it with `cargo test --workspace --test install`. It needs git, tar and the registry. The builds are
//! debug builds, and share a directory that later runs use again.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, shoal, until};
use shoal_sandbox::{Output, Process, Signal, eventually};
use shoal_shard::RingId;
use tempfile::tempdir;
use tokio::sync::Mutex;

const BOOKS: &str = "/apis/example.com/v1/namespaces/default/guestbooks";
const COUNT: usize = 1000;

/// The builds share a directory, and none should slow the replicas down.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("install")
}

fn cargo(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(dir).env("CARGO_TARGET_DIR", target()).env("CARGO_BUILD_BUILD_DIR", target());
    command.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    command
}

fn run(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {command:?}"))?;
    let text = String::from_utf8(output.stdout)?;
    ensure!(output.status.success(), "{command:?} ended with {}: {text}", output.status);
    Ok(text)
}

/// A clone, so that only what is committed counts. At a fixed path, what was built from it can be used again.
fn fresh_clone() -> Result<PathBuf> {
    let clone = target().join("shoal");
    let _none_yet = fs::remove_dir_all(&clone);
    run(Command::new("git").args(["clone", "--quiet", env!("CARGO_MANIFEST_DIR")]).arg(&clone))?;
    Ok(clone)
}

fn url(clone: &Path) -> String {
    format!("file://{}", clone.display())
}

fn dev_gets_ready(root: &Path) -> Result<()> {
    let empty = tempdir()?;
    let said =
        run(Command::new(root.join("bin/shoal")).current_dir(&empty).args(["dev", "--exit-when-ready"]))?;
    ensure!(said.contains("storefront"), "{said}");
    Ok(())
}

#[tokio::test]
async fn an_install_from_git_runs() -> Result<()> {
    let (_turn, dir, root) = (ONE_AT_A_TIME.lock().await, tempdir()?, tempdir()?);
    let url = url(&fresh_clone()?);
    run(cargo(dir.path()).args(["install", "--debug", "--git", &url, "--root"]).arg(root.path()))?;
    fs::remove_dir_all(target().join("shoal"))?;
    dev_gets_ready(root.path())
}

#[tokio::test]
async fn an_install_from_the_packages_runs() -> Result<()> {
    let (_turn, dir, root) = (ONE_AT_A_TIME.lock().await, tempdir()?, tempdir()?);
    let (clone, packed) = (fresh_clone()?, target().join("package"));
    let _none_yet = fs::remove_dir_all(&packed);
    // The install below builds what `--verify` would.
    run(cargo(&clone).args(["package", "--workspace", "--no-verify"]))?;
    fs::remove_dir_all(clone)?;

    let (mut install, version) = (cargo(dir.path()), env!("CARGO_PKG_VERSION"));
    install
        .args(["install", "--debug", "--path", &format!("kube-shoal-{version}"), "--root"])
        .arg(root.path());
    for file in fs::read_dir(&packed)? {
        let file = file?.file_name().to_string_lossy().into_owned();
        let Some(package) = file.strip_suffix(&format!("-{version}.crate")) else { continue };
        run(Command::new("tar").current_dir(&dir).arg("-xmzf").arg(packed.join(&file)))?;
        let path = dir.path().join(format!("{package}-{version}"));
        if package.starts_with("shoal-") && package != "shoal-harness" {
            ensure!(path.join("LICENSE").exists(), "{package} has no licence");
            // In place of the registry that they would be published to.
            install.arg("--config").arg(format!("patch.crates-io.{package}.path={path:?}"));
        }
    }
    run(&mut install)?;
    drop(dir);
    dev_gets_ready(root.path())
}

/// Writes the guide's files, each of which starts with a comment that names it, and runs their tests.
fn follow_the_guide(dir: &Path) -> Result<PathBuf> {
    let (clone, home) = (fresh_clone()?, dir.join("guestbook"));
    let guide = fs::read_to_string(clone.join("docs/writing-a-controller.md"))?;
    for block in
        guide.split("\n```").filter_map(|it| it.strip_prefix("rs\n// ").or(it.strip_prefix("toml\n# ")))
    {
        let (file, text) = block.split_once('\n').context("an empty block")?;
        // That is the comparison with kube-runtime.
        if !file.starts_with("examples/") {
            fs::create_dir_all(home.join(file).parent().context("no directory")?)?;
            fs::write(home.join(file), text.replace("SHOAL_URL", &url(&clone)))?;
        }
    }
    let said = run(cargo(&home).arg("test"))?;
    ensure!(said.contains("it_runs_in_a_cluster ... ok"), "{said}");
    Ok(target().join("debug/guestbook"))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crate_from_the_guide_loses_no_guestbook_with_a_replica() -> Result<()> {
    let (_turn, dir) = (ONE_AT_A_TIME.lock().await, tempdir()?);
    let program = follow_the_guide(dir.path())?;
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    cluster.kubectl(&["create", "namespace", "guestbook-system"]).await?;
    for command in ["crds", "rbac"] {
        cluster.apply_yaml(&run(Command::new(&program).arg(command))?, "default").await?;
    }
    let account = cluster.user("system:serviceaccount:guestbook-system:guestbook", None)?;
    let start = |identity: &str| {
        let mut command = Command::new(&program);
        command.args(["run", "--identity", identity, "--grpc-bind=127.0.0.1:0", "--http-bind=127.0.0.1:0"]);
        command.env("KUBECONFIG", account.kubeconfig());
        Process::spawn(command, Output::Log(cluster.dir().join(format!("{identity}.log"))))
    };
    let replicas = [start("book-0")?, start("book-1")?, start("book-2")?];
    until("three replicas to share the ring", async || {
        let ring =
            shoal_shard::inspect(cluster.client(), &RingId::new("guestbook", "guestbook-system")?).await?;
        ensure!(ring.members.iter().filter(|it| it.partitions.len() >= 84).count() == 3);
        Ok(())
    })
    .await?;

    let began = Instant::now();
    let create = async |name: String, image: &str| {
        let book = json!({
            "apiVersion": "example.com/v1", "kind": "Guestbook",
            "metadata": {"name": name}, "spec": {"image": image, "replicas": 1},
        });
        cluster.request(Method::POST, BOOKS, Some(&book)).await.map(drop)
    };
    let create_all = stream::iter(0..COUNT).map(|index| create(format!("book-{index}"), "nginx"));
    let kill = async {
        until("the first replica to be at work", async || {
            ensure!(cluster.writes()?.iter().filter(|(writer, _)| writer.replica == "book-0").count() > 100);
            Ok(())
        })
        .await?;
        replicas[0].stop(Signal::Kill).await?;
        let done = cluster.list::<Service>("default", "").await?.len();
        println!("killed a replica after {:.1?}, with {done} Services made", began.elapsed());
        ensure!(done < COUNT, "the kill came too late to show anything");
        Ok(())
    };
    tokio::try_join!(create_all.buffer_unordered(8).try_collect::<()>(), kill)?;

    let books = async || {
        Ok::<Vec<Value>, anyhow::Error>(serde_json::from_value(
            cluster.request(Method::GET, BOOKS, None).await?["items"].take(),
        )?)
    };
    let patience = Duration::from_secs(600);
    eventually("every guestbook to have its status", patience, async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let done = books().await?.iter().filter(|it| it["status"]["observedGeneration"] == 1).count();
        ensure!(done == COUNT, "{done}");
        Ok(())
    })
    .await?;
    println!("{COUNT} guestbooks after {:.1?}", began.elapsed());
    for children in
        [cluster.list::<Deployment>("default", "").await?, cluster.list::<Service>("default", "").await?]
    {
        let owned = children.iter().filter(|it| it["metadata"]["ownerReferences"][0]["name"] == name(it));
        ensure!(owned.count() == COUNT);
    }

    create("faulty".into(), "").await?;
    until("`shoal keys --failing` to show the one in trouble", async || {
        let mut keys = shoal();
        keys.args(["keys", "--failing", "--ring=guestbook", "--ring-namespace=guestbook-system"]);
        let said = run(keys.env("KUBECONFIG", cluster.admin().kubeconfig()))?;
        ensure!(said.contains("spec.image is empty") && !said.contains("default/book-"), "{said}");
        Ok(())
    })
    .await?;

    cluster.request(Method::DELETE, BOOKS, None).await?;
    eventually("every finalizer to be lifted", patience, async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        ensure!(books().await?.is_empty());
        Ok(())
    })
    .await?;
    ensure!(cluster.list::<Service>("default", "").await?.len() == 1, "only `kubernetes` should be left");
    ensure!(cluster.audit()?.iter().all(|event| event.code != 403), "the printed RBAC is not enough");
    Ok(())
}
