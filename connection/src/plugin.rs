//! Runs a kubeconfig's exec plugin.
//!
//! kube would run it three times for each client, on the thread that sends requests and with no time limit,
//! would never renew its certificates, and would put its output in errors.

use std::io::{IsTerminal, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Longer, because someone may be typing a password.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExecCredentialStatus {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<jiff::Timestamp>,
}

pub(crate) fn run(exec: &ExecConfig) -> Result<ExecCredentialStatus, Error> {
    let command = exec.command.clone().unwrap_or_default();
    output(&command, exec)
        .and_then(|output| parse(&output))
        .map_err(|problem| Error::Plugin { command, problem })
}

fn output(program: &str, exec: &ExecConfig) -> Result<Vec<u8>, String> {
    let interactive =
        exec.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    if !interactive && exec.interactive_mode == Some(ExecInteractiveMode::Always) {
        return Err("needs a terminal, as its interactiveMode is Always".into());
    }
    let mut request = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": {"interactive": interactive}});
    if let Some(cluster) = &exec.cluster {
        request["spec"]["cluster"] = json!(cluster);
    }
    let variables = exec.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
    let mut command = Command::new(program);
    command.args(exec.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", request.to_string());
    command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() }).stdout(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| {
        let hint = exec.install_hint.as_deref().unwrap_or("install it, or mend the kubeconfig");
        format!("cannot be started: {cause}; {}", hint.split_whitespace().collect::<Vec<_>>().join(" "))
    })?;

    let (stdout, (report, outcome)) = (child.stdout.take(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let mut output = Vec::new();
        let read = stdout.map(|it| it.take(MAX_OUTPUT_BYTES).read_to_end(&mut output));
        report.send(read.transpose().map(|_| output))
    });
    let timeout = if interactive { INTERACTIVE_TIMEOUT } else { TIMEOUT };
    let output = outcome.recv_timeout(timeout);
    if output.is_err() {
        let _already_ended = child.kill();
    }
    match (output, child.wait()) {
        (Err(_), _) => Err(format!("gave no answer within {timeout:?}")),
        (Ok(Err(cause)), _) | (_, Err(cause)) => Err(format!("cannot be read from: {cause}")),
        (_, Ok(status)) if !status.success() => Err(format!("failed ({status})")),
        (Ok(Ok(output)), _) => Ok(output),
    }
}

fn parse(output: &[u8]) -> Result<ExecCredentialStatus, String> {
    let ExecCredential { status: mut issued } = serde_json::from_slice(output)
        .map_err(|_| "printed something other than an ExecCredential in JSON")?;
    for field in [&mut issued.token, &mut issued.client_certificate_data, &mut issued.client_key_data] {
        field.take_if(|text| text.is_empty());
    }
    match (&issued.token, &issued.client_certificate_data, &issued.client_key_data) {
        (Some(_), None, None) | (_, Some(_), Some(_)) => Ok(issued),
        _ => Err("gave neither a token, nor a certificate with its key".into()),
    }
}
