use std::{env, fs, os::unix::process::ExitStatusExt, path::Path, process::Command, time::Duration};

use anyhow::ensure;
use shoal_sandbox::{Output, Process, Sandbox, Signal, eventually};

use crate::PATIENCE;

/// A zombie counts as gone: in a container, nothing may reap orphans.
fn runs(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Runs itself again as the parent that is to be killed.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_parent_leaves_nothing() {
    const REPORT: &str = "SHOAL_SANDBOX_TEST_REPORT";
    if let Some(report) = env::var_os(REPORT) {
        let sandbox = Sandbox::builder().nodes(0).start().await.unwrap();
        let scheduler = sandbox.scheduler().unwrap();
        scheduler.signal(Signal::Stop).unwrap();
        let pids = [sandbox.etcd().pid(), sandbox.api_server().unwrap().pid(), scheduler.pid()];
        let etcd = fs::read_to_string(format!("/proc/{}/cmdline", pids[0])).unwrap();
        let data = Path::new(etcd.split('\0').nth(2).unwrap()).parent().unwrap();
        fs::write(report, serde_json::to_vec(&(pids, [sandbox.dir(), data])).unwrap()).unwrap();
        return std::future::pending().await;
    }

    let report = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "cleanup::a_killed_parent_leaves_nothing"]).env(REPORT, report.path());
    let parent = Process::spawn(command, Output::Inherit).unwrap();
    let read = async || Ok(serde_json::from_slice(&fs::read(&report)?)?);
    let (pids, dirs): (Vec<u32>, Vec<String>) = eventually("the sandbox", PATIENCE, read).await.unwrap();
    let left = || {
        let pids = pids.iter().filter(|&&pid| runs(pid)).map(u32::to_string);
        pids.chain(dirs.iter().filter(|dir| Path::new(dir).exists()).cloned()).collect::<Vec<_>>()
    };
    assert_eq!(left().len(), 5);

    assert_eq!(parent.stop(Signal::Kill).await.unwrap().signal(), Some(9));
    let all_gone = async || {
        ensure!(left().is_empty(), "{:?}", left());
        Ok(())
    };
    eventually("everything to go", PATIENCE, all_gone).await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn dropping_a_process_kills_its_children_too() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "sleep 600 & echo $!; wait"]);
    let process = Process::spawn(command, Output::Log(log.path().into())).unwrap();
    let child = eventually("a pid", PATIENCE, async || Ok(process.log().trim().parse()?)).await.unwrap();
    assert!(runs(child));
    drop(process);
    let gone = async || {
        ensure!(!runs(child), "it runs");
        Ok(())
    };
    eventually("the child to go", PATIENCE, gone).await.unwrap();
}

#[tokio::test]
async fn a_failed_start_quotes_the_log() {
    let error = Sandbox::builder().api_server_arg("--no-such-flag").start().await.err().unwrap().to_string();
    assert!(
        error.starts_with("kube-apiserver stopped") && error.contains("unknown flag: --no-such-flag"),
        "{error}"
    );
}

#[tokio::test]
async fn a_wait_that_fails_says_what_it_saw() {
    let error =
        eventually::<()>("three pods", Duration::ZERO, async || anyhow::bail!("2 pods")).await.unwrap_err();
    assert_eq!(error.to_string(), "waited 0ns for three pods; last saw: 2 pods");
}
