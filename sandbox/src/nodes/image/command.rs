//! Turns a pod into the arguments of a process that stays inside the sandbox. No I/O.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    api::core::v1::{Container, EnvVar, Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};

/// The port of `--http-bind`, unless the pod says otherwise.
const HTTP_PORT: u16 = 10271;
/// These flags make shoal open `--secure-port`. It stays closed here, since it is a fixed port on every address.
const OPEN_THE_SECURE_PORT: [&str; 4] =
    ["secure-port", "bind-address", "tls-cert-file", "authorization-kubeconfig"];

/// Where a process listens, in place of the addresses that its pod asks for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Listeners {
    pub grpc: SocketAddr,
    pub http: SocketAddr,
}

/// The files and addresses that a pod's process may use.
pub(super) struct PodEnvironment<'a> {
    /// Stands for the container's `/`.
    pub root: &'a Path,
    /// The mounted files that are the sandbox's own kubeconfig. Any other could name a program to run.
    pub kubeconfigs: &'a [PathBuf],
    pub listeners: Listeners,
}

#[derive(Debug, PartialEq)]
pub(super) struct Invocation {
    pub args: Vec<String>,
    /// `RUST_LOG`. Other variables only fill in arguments, since one like `LD_PRELOAD` would run other code.
    pub log_filter: Option<String>,
    /// The path that tells whether it is ready, if it has a probe.
    pub readiness: Option<String>,
}

pub(super) fn invocation(
    pod: &Pod,
    container: &Container,
    environment: &PodEnvironment,
) -> Result<Invocation> {
    ensure!(container.command.is_none(), "`command` is set; pass `args` to the image's own entry point");
    let mut env = BTreeMap::new();
    for variable in container.env.iter().flatten() {
        let value = value(pod, variable, &env)?;
        env.insert(variable.name.clone(), value);
    }
    let mut words = container.args.iter().flatten().map(|word| expand(word, &env));
    ensure!(words.next().as_deref() == Some("run"), "only `shoal run` runs here");

    let (mut args, mut http_port, mut secure) = (vec!["run".to_owned()], HTTP_PORT, false);
    for word in words {
        ensure!(word.starts_with('-') && word != "--", "{word:?} is not a flag; write each as --flag=value");
        let Some((flag, value)) = word.split_once('=') else {
            args.push(word);
            continue;
        };
        ensure!(!value.split(['/', ',']).any(|part| part == ".."), "{flag} may not contain `..`");
        // Go's flag parser takes `_` for `-`.
        let name = flag.replace('_', "-");
        let name = name.trim_start_matches('-');
        match name {
            "master" | "server" | "preferred-server" => bail!("{flag} may name a server outside the sandbox"),
            "advertise-address" => ensure!(value == "127.0.0.1", "{flag} must be $(POD_IP)"),
            "http-bind" => http_port = value.parse::<SocketAddr>().context(flag.to_owned())?.port(),
            name if name.ends_with("kubeconfig") => ensure!(
                environment.kubeconfigs.iter().any(|known| known == Path::new(value)),
                "{flag} must name a mount of the node's {}",
                super::HOST_KUBECONFIG
            ),
            _ => {}
        }
        secure |= OPEN_THE_SECURE_PORT.contains(&name);
        args.push(match value.starts_with('/') {
            true => format!("{flag}={}{value}", environment.root.display()),
            false => word,
        });
    }
    // Of a repeated flag, the last counts.
    let Listeners { grpc, http } = environment.listeners;
    args.extend([format!("--grpc-bind={grpc}"), format!("--http-bind={http}")]);
    args.extend(secure.then(|| "--secure-port=0".into()));
    Ok(Invocation { args, log_filter: env.remove("RUST_LOG"), readiness: readiness(container, http_port)? })
}

fn value(pod: &Pod, variable: &EnvVar, earlier: &BTreeMap<String, String>) -> Result<String> {
    let Some(source) = &variable.value_from else {
        return Ok(expand(variable.value.as_deref().unwrap_or_default(), earlier));
    };
    let found = match source.field_ref.as_ref().map(|field| field.field_path.as_str()) {
        Some("metadata.name") => pod.metadata.name.clone(),
        Some("metadata.namespace") => pod.metadata.namespace.clone(),
        Some("spec.nodeName") => pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        // The pod's status shows another address, since an EndpointSlice may not hold this one.
        Some("status.podIP" | "status.hostIP") => Some(Ipv4Addr::LOCALHOST.to_string()),
        _ => None,
    };
    found.with_context(|| format!("the source of the variable {} is not simulated", variable.name))
}

/// As a kubelet does: `$(NAME)` is replaced if it is defined, and `$$` is one dollar sign.
fn expand(text: &str, env: &BTreeMap<String, String>) -> String {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inner| inner.split_once(')'));
        let defined = reference.and_then(|(name, after)| Some((env.get(name)?.as_str(), after)));
        let (value, after) = defined.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        done.extend([before, value]);
        rest = after;
    }
    done + rest
}

fn readiness(container: &Container, http_port: u16) -> Result<Option<String>> {
    let Some(probe) = &container.readiness_probe else { return Ok(None) };
    let get = probe.http_get.as_ref().context("only an httpGet readiness probe is simulated")?;
    let port = match &get.port {
        IntOrString::Int(port) => Some(*port),
        IntOrString::String(name) => container
            .ports
            .iter()
            .flatten()
            .find(|it| it.name.as_ref() == Some(name))
            .map(|it| it.container_port),
    };
    ensure!(
        port == Some(http_port.into()),
        "the readiness probe does not ask port {http_port} of --http-bind"
    );
    Ok(Some(get.path.clone().unwrap_or_else(|| "/".into())))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn invoke(container: Value) -> Result<Invocation> {
        let pod = serde_json::from_value(json!({"metadata": {"name": "shoal-1"}}))?;
        let listeners = Listeners { grpc: "127.0.0.1:1".parse()?, http: "127.0.0.1:2".parse()? };
        let environment =
            PodEnvironment { root: Path::new("/pod"), kubeconfigs: &["/kcm.conf".into()], listeners };
        invocation(&pod, &serde_json::from_value(container)?, &environment)
    }

    #[test]
    fn a_container_becomes_a_command_line() -> Result<()> {
        let invocation = invoke(json!({
            "args": ["run", "--identity=$(NAME)", "--ring=$$(NAME)$(NONE)$", "--kubeconfig=/kcm.conf", "--shadow"],
            "env": [
                {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                {"name": "RUST_LOG", "value": "$(NAME)=debug"},
            ],
            "ports": [{"name": "http", "containerPort": 10271}],
            "readinessProbe": {"httpGet": {"port": "http", "path": "/readyz"}},
        }))?;
        let expected = "run --identity=shoal-1 --ring=$(NAME)$(NONE)$ --kubeconfig=/pod/kcm.conf --shadow \
                        --grpc-bind=127.0.0.1:1 --http-bind=127.0.0.1:2";
        assert_eq!(invocation.args.join(" "), expected);
        assert_eq!(invocation.log_filter.as_deref(), Some("shoal-1=debug"));
        assert_eq!(invocation.readiness.as_deref(), Some("/readyz"));

        let secure = invoke(json!({"args": ["run", "--secure-port=10257"]}))?;
        assert_eq!(secure.args.last().map(String::as_str), Some("--secure-port=0"));
        Ok(())
    }

    #[test]
    fn what_would_leave_the_sandbox_is_refused() {
        let cases = [
            (json!({"command": ["true"], "args": ["run"]}), "`command` is set"),
            (json!({"args": ["routes"]}), "only `shoal run`"),
            (json!({}), "only `shoal run`"),
            (json!({"args": ["run", "--kubeconfig", "/kcm.conf"]}), "is not a flag"),
            (json!({"args": ["run", "--kubeconfig=/mine"]}), "must name a mount"),
            (json!({"args": ["run", "--authorization_kubeconfig=mine"]}), "must name a mount"),
            (json!({"args": ["run", "--master=https://127.0.0.1:1"]}), "outside the sandbox"),
            (json!({"args": ["run", "--advertise-address=127.0.0.1:1"]}), "must be $(POD_IP)"),
            (json!({"args": ["run", "--root-ca-file=/a/../../b"]}), "may not contain"),
            (
                json!({"args": ["run"], "readinessProbe": {"httpGet": {"port": 80}}}),
                "does not ask port 10271",
            ),
            (
                json!({"args": ["run"], "env": [{"name": "A", "valueFrom": {}}]}),
                "variable A is not simulated",
            ),
        ];
        for (container, expected) in cases {
            let message = invoke(container.clone()).unwrap_err().to_string();
            assert!(message.contains(expected), "{container}: {message}");
        }
    }
}
