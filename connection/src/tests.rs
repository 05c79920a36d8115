use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// No test here sends a request.
const CLUSTERS: &str = "\
clusters:
- {name: one, cluster: {server: 'http://127.0.0.1:1', certificate-authority: '', proxy-url: ''}}
- {name: two, cluster: {server: '127.0.0.1:2'}}
contexts:
- {name: first, context: {cluster: one, user: me, namespace: ''}}
- {name: second, context: {cluster: two, user: other, namespace: shop}}
";

struct KubeconfigDir(TempDir);

impl KubeconfigDir {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let (draft, file) = (self.0.path().join("draft"), self.0.path().join(name));
        fs::write(&draft, text).unwrap();
        fs::rename(draft, &file).unwrap();
        file
    }

    fn with_user(&self, user: &Value) -> Source {
        let text = format!("{CLUSTERS}current-context: first\nusers:\n- {{name: me, user: {user}}}\n");
        Source { files: vec![self.write("config", &text)], ..Source::default() }
    }

    fn connect(&self, user: &Value) -> Result<Connection, Error> {
        Connection::new(self.with_user(user).load()?)
    }
}

fn shell(script: &str) -> Value {
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}})
}

fn await_token(connection: &Connection, token: &str) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while connection.user()["token"] != token {
        assert!(Instant::now() < deadline, "still {}", connection.user());
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn files_merge_and_flags_choose_as_in_kubectl() {
    let home = KubeconfigDir::new();
    let users = "current-context: ''\nusers:\n- {name: me, user: {token: mine, client-certificate: ''}}\n";
    let later = "current-context: first\nusers:\n- {name: me, user: {token: lost}}\n- {name: other, user: {token: t}}\n";
    let texts =
        [("a", users.replace('\n', "\r\n")), ("b", format!("\u{feff}{CLUSTERS}")), ("c", later.into())];
    let all = Source { files: texts.map(|(name, text)| home.write(name, &text)).into(), ..Source::default() };
    let named = |name: &str| Some(name.to_owned());
    let cases = [
        (all.clone(), "http://127.0.0.1:1/ default mine"),
        (Source { context: named("second"), ..all.clone() }, "http://127.0.0.1:2/ shop t"),
        (Source { cluster: named("two"), ..all.clone() }, "http://127.0.0.1:2/ default mine"),
        (Source { user: named("other"), ..all.clone() }, "http://127.0.0.1:1/ default t"),
        (Source { server: named("localhost:3"), ..all.clone() }, "http://localhost:3/ default mine"),
        (Source { server: named("localhost:3"), ..Source::default() }, "http://localhost:3/ default "),
    ];
    for (source, expected) in cases {
        let config = source.load().unwrap();
        let (url, namespace) = (config.cluster_url.clone(), config.default_namespace.clone());
        let user = Connection::new(config).unwrap().user();
        assert_eq!(format!("{url} {namespace} {}", user["token"].as_str().unwrap_or_default()), expected);
    }
    let faults = [
        (
            Source { context: named("third"), ..all.clone() },
            r#"no context "third", only ["first", "second"]"#,
        ),
        (Source { cluster: named("three"), ..all.clone() }, r#"no cluster "three""#),
        (Source { user: named("you"), ..all.clone() }, r#"no user "you""#),
        (Source { server: named("ftp://x"), ..all.clone() }, "not a URL"),
        (
            Source {
                files: all.files[1..2].into(),
                context: named("first"),
                server: named("https://x"),
                ..all.clone()
            },
            r#"names the user "me""#,
        ),
        (Source { files: all.files[..2].into(), ..all.clone() }, "no current-context"),
    ];
    for (source, expected) in faults {
        let message = source.load().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_token_is_followed_in_its_file_and_in_the_kubeconfig() {
    let home = KubeconfigDir::new();
    home.write("token", "first\r\n");
    let connection = home.connect(&json!({"tokenFile": "token", "token": "outranked"})).unwrap();
    assert_eq!(connection.user()["token"], "first");
    home.write("token", "second\n");
    await_token(&connection, "second");

    // A change of the current context must not affect the connection.
    let users = "users:\n- {name: me, user: {token: third}}\n- {name: other, user: {token: wrong}}\n";
    home.write("config", &format!("{CLUSTERS}current-context: second\n{users}"));
    await_token(&connection, "third");
}

#[test]
fn a_plugin_beside_the_kubeconfig_gets_its_input_and_reruns_before_expiry() {
    let home = KubeconfigDir::new();
    let script = r#"#!/bin/sh
        cd "$(dirname "$0")" && echo "$KUBERNETES_EXEC_INFO" > request && echo >> runs
        echo "{\"status\": {\"token\": \"$1$MARK$(grep -c '' runs)\", \"expirationTimestamp\": \"$(cat expiry)\"}}""#;
    fs::set_permissions(home.write("plugin", script), PermissionsExt::from_mode(0o755)).unwrap();
    home.write("expiry", &jiff::Timestamp::now().to_string());
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": ["run"],
        "env": [{"name": "MARK", "value": "-"}], "provideClusterInfo": true, "interactiveMode": "Never",
    });
    // Another test's child may for a moment hold the new script open for writing.
    let mut tries = (0..100).map(|_| home.connect(&json!({"exec": exec})));
    let connection = tries.find_map(Result::ok).unwrap();
    let request: Value = serde_json::from_slice(&fs::read(home.0.path().join("request")).unwrap()).unwrap();
    assert_eq!(request["spec"]["cluster"]["server"], "http://127.0.0.1:1");
    assert_eq!(request["spec"]["interactive"], false);
    await_token(&connection, "run-2");
}

#[test]
fn errors_name_their_cause_and_quote_no_secret() {
    let home = KubeconfigDir::new();
    home.write("blank", "\n");
    let cases = [
        (shell("echo hunter2; exit 3"), "plugin \"sh\" failed (exit status: 3)"),
        (shell("echo hunter2"), "other than an ExecCredential"),
        (shell(r#"echo '{"status": {"clientKeyData": "hunter2"}}'"#), "neither a token"),
        (json!({"exec": {"command": "no-such-plugin", "installHint": "ask\nus"}}), "; ask us"),
        (json!({"tokenFile": "blank"}), "it is empty"),
        (
            json!({"client-certificate": "absent", "client-key": "blank"}),
            "cannot read the client certificate",
        ),
    ];
    for (user, expected) in cases {
        let message = home.connect(&user).err().unwrap().to_string();
        assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
    }
}
