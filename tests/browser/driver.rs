//! Just enough WebDriver to steer Chromium.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Output, Port, Process, free_port};

pub struct Browser {
    client: kube::Client,
    session: String,
    _driver: (Process, Port),
}

impl Browser {
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let (port, mut command) = (free_port()?, Command::new("chromedriver"));
        command.arg(format!("--port={}", port.addr().port()));
        let process = Process::spawn(command, Output::Log(cluster.dir().join("chromedriver.log")))
            .context("cannot run chromedriver; put it and chromium on PATH")?;
        let client = kube::Config::new(format!("http://{port}").parse()?).try_into()?;
        let mut browser = Self { client, session: String::new(), _driver: (process, port) };
        until("chromedriver", async || browser.send(Method::GET, "/status", json!({})).await).await?;
        let args = [
            "--headless",
            // Chromium does not otherwise run as root.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // With a pipe, the browser ends when its driver does.
            "--remote-debugging-pipe",
            "--window-size=1360,1100",
            &format!("--user-data-dir={}", cluster.dir().join("chromium").display()),
        ];
        let wanted = json!({
            "acceptInsecureCerts": true, "goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"},
        });
        let session = browser.post("/session", json!({"capabilities": {"alwaysMatch": wanted}})).await?;
        browser.session = format!("/session/{}", session["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let body = if method == Method::POST { body.to_string().into_bytes() } else { Vec::new() };
        let request = http::Request::builder().method(method).uri(format!("{}{path}", self.session));
        Ok(self.client.request::<Value>(request.body(body)?).await?["value"].take())
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.send(Method::POST, path, body).await
    }

    pub async fn eval(&self, expression: &str) -> Result<Value> {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until what an element shows holds `text`.
    pub async fn sees(&self, selector: &str, text: &str) -> Result<()> {
        until(&format!("{selector} to show {text:?}"), async || {
            let shown = self.eval(&format!("document.querySelector({selector:?}).innerText")).await?;
            ensure!(shown.as_str().is_some_and(|it| it.contains(text)), "{shown}");
            Ok(())
        })
        .await
    }

    /// Does `action`, such as `click`, to the element at an XPath.
    pub async fn act(&self, xpath: &str, action: &str, body: Value) -> Result<()> {
        until(&format!("{xpath} to take a {action}"), async || {
            let found = self.post("/element", json!({"using": "xpath", "value": xpath})).await?;
            let id = found.as_object().and_then(|it| it.values().next()?.as_str()).context("no element")?;
            self.post(&format!("/element/{id}/{action}"), body.clone()).await.map(drop)
        })
        .await
    }

    pub async fn screenshot(&self) -> Result<Vec<u8>> {
        Ok(STANDARD
            .decode(self.send(Method::GET, "/screenshot", json!({})).await?.as_str().context("no image")?)?)
    }

    pub async fn quit(self) -> Result<()> {
        self.send(Method::DELETE, "", json!({})).await.map(drop)
    }
}
