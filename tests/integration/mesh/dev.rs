use std::path::Path;

use anyhow::Context;
use shoal_harness::until;
use shoal_sandbox::{Process, Signal};

use super::*;

#[tokio::test]
async fn dev_rolls_out_the_sample_and_exits() -> Result<()> {
    let output = run(&["dev", "--exit-when-ready"]).await?;
    let said = String::from_utf8(output.stdout)?;
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    let storefront =
        said.lines().find(|line| line.starts_with("Deployment") && line.contains("default/storefront"));
    assert!(storefront.is_some_and(|line| line.contains("3/3") && line.contains("shoal-")), "{said}");
    Ok(())
}

#[tokio::test]
async fn dev_serves_a_users_manifest_until_interrupted() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let manifest = dir.path().join("app.json");
    std::fs::write(&manifest, shoal_harness::deployment("mine", 2).to_string())?;
    let mut command = shoal();
    command.args(["dev", "-f"]).arg(&manifest);
    let dev = Process::spawn(command, shoal_sandbox::Output::Log(dir.path().join("log")))?;
    let said =
        until("the hints", async || Some(dev.log()).filter(|it| it.contains("Ctrl-C")).context(dev.log()))
            .await?;
    assert!(said.contains("default/mine") && said.contains("2/2") && !said.contains("storefront"), "{said}");

    let kubeconfig =
        said.lines().find_map(|line| line.strip_prefix("Kubeconfig: ")).context("no kubeconfig")?;
    let shards = run(&["shards", "--kubeconfig", kubeconfig]).await?;
    assert!(String::from_utf8(shards.stdout)?.contains("shoal-2"));
    assert!(dev.stop(Signal::Int).await?.success());
    until("the sandbox to go", async || {
        ensure!(!Path::new(kubeconfig).exists());
        Ok(())
    })
    .await
}
