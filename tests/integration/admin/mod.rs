//! The admin API and its commands, as users meet them. One cluster serves all the checks.

mod access;
mod commands;
mod explain;
mod habits;
mod history;
mod incidents;
mod limits;
mod secure;
mod status;
mod tunnel;

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use serde_json::{Value, json};
use shoal_harness::{Cluster, shoal, until};
use shoal_proto::v1::admin_client::AdminClient;
use tonic::transport::Channel;

#[tokio::test]
async fn the_admin_api_and_its_commands() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    // The replica that is killed at the end must stay a member while the others are asked about it.
    cluster.start_ring(3, &["--member-lease-duration=5m"]).await?;
    let checks = async {
        [
            report_outcome("quota", explain::names_the_quota(&cluster)).await,
            report_outcome("children", explain::follows_children(&cluster)).await,
            report_outcome("keys", commands::keys(&cluster)).await,
            report_outcome("habits", habits::work(&cluster)).await,
            report_outcome("no rights", habits::a_caller_without_rights_is_sent_to_the_viewer_role(&cluster))
                .await,
            report_outcome("drain", commands::drain(&cluster)).await,
            report_outcome("callers", access::callers(&cluster)).await,
            report_outcome("secure port", secure::port(&cluster)).await,
            report_outcome("tunnel", tunnel::reaches_a_pod(&cluster)).await,
        ]
    };
    let (checks, limits) = tokio::join!(checks, report_outcome("limits", limits::hold(&cluster)));
    commands::without_a_replica(&cluster).await?;
    ensure!(limits && !checks.contains(&false), "a check failed; see above");
    Ok(())
}

/// Reports a failure and goes on, so that one does not hide the others.
pub async fn report_outcome(name: &str, check: impl Future<Output = Result<()>>) -> bool {
    let result = AssertUnwindSafe(check).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("it panicked")));
    eprintln!("{name}: {result:?}");
    result.is_ok()
}

/// What a command prints, or else its error.
async fn run_as(kubeconfig: &Path, line: &str) -> Result<String> {
    let mut command = tokio::process::Command::from(shoal());
    let output =
        command.env("KUBECONFIG", kubeconfig).args(line.split(' ')).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

async fn run(cluster: &Cluster, line: &str) -> Result<String> {
    run_as(cluster.admin().kubeconfig(), line).await
}

async fn run_json(cluster: &Cluster, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&run(cluster, &format!("{line} -o json")).await?)?)
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T>, with: &str) {
    assert!(
        result.as_ref().is_err_and(|it| format!("{it:#}").contains(with)),
        "wanted {with:?}, got {result:?}"
    );
}

/// The `--grpc-bind` of `shoal-INDEX`.
async fn address(cluster: &Cluster, index: usize) -> Result<SocketAddr> {
    Ok(cluster.ring().await?.members[index].address)
}

async fn plaintext(address: SocketAddr) -> Result<AdminClient<Channel>> {
    Ok(AdminClient::connect(format!("http://{address}")).await?)
}

/// The status and body of a GET with the credentials in `config`.
pub async fn get(mut config: kube::Config, url: &str, headers: &[(&str, &str)]) -> Result<(u16, String)> {
    let url: http::Uri = url.parse()?;
    config.cluster_url =
        format!("{}://{}", url.scheme_str().context("scheme")?, url.authority().context("host")?).parse()?;
    let request = http::Request::get(url.path_and_query().context("path")?.as_str());
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    config.default_retry = false;
    let response = kube::Client::try_from(config)?.send(request.body(Vec::new().into())?).await?;
    let status = response.status().as_u16();
    Ok((status, String::from_utf8(response.into_body().collect_bytes().await?.into())?))
}

/// No credentials, and no check of the server's certificate.
pub fn anonymous() -> kube::Config {
    let mut config = kube::Config::new(http::Uri::default());
    (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    config
}

pub fn with_certificate(user: &shoal_sandbox::User) -> kube::Config {
    let mut config = anonymous();
    config.auth_info = user.config().auth_info;
    config
}
