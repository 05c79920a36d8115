//! Child processes that cannot outlive their parent.

use std::{
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{self as os, Pid};

use crate::{Result, cleanup::CleanupShell, error::ActionContext};

/// Where a [`Process`] writes its standard output and error.
#[derive(Debug, Clone)]
pub enum Output {
    /// Where the `Command` says, which by default is where this process writes.
    Inherit,
    /// Appended to this file.
    Log(PathBuf),
}

/// A signal for a [`Process`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    /// SIGINT, as from Ctrl-C.
    Int,
    /// SIGTERM: shut down in good order.
    Term,
    /// SIGKILL: crash.
    Kill,
    /// SIGSTOP: freeze.
    Stop,
    /// SIGCONT: thaw.
    Cont,
}

/// What a process has used, as Linux reports it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// User and system time since it started.
    pub cpu: Duration,
    /// Resident anonymous memory (`RssAnon`) in bytes.
    pub rss_anon: u64,
}

/// A child process that is killed when this value is dropped or this process dies, however it dies.
///
/// It has its own process group, so a terminal's Ctrl-C reaches only the parent.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: Option<PathBuf>,
    _cleanup: CleanupShell,
}

impl Process {
    /// Starts `command` with no standard input.
    pub fn spawn(mut command: Command, output: Output) -> Result<Self> {
        let program = PathBuf::from(command.get_program());
        let log = match output {
            Output::Inherit => None,
            Output::Log(path) => {
                let open = || File::options().create(true).append(true).open(&path);
                let open = || open().during(format_args!("open {}", path.display()));
                command.stdout(open()?).stderr(open()?);
                Some(path)
            }
        };
        // The clean-up shell starts first and the child joins its group, so the child can never be left behind.
        let cleanup = CleanupShell::spawn("kill -s KILL 0", program.as_os_str())?;
        command.stdin(Stdio::null()).process_group(cleanup.group().as_raw_nonzero().get());
        let child = spawn_when_idle(&mut command).during(format_args!("start {}", program.display()))?;
        let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, child: Mutex::new(child), log, _cleanup: cleanup })
    }

    /// The program's file name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The process ID.
    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Sends a signal. Does nothing if the process has exited.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let raw = match signal {
            Signal::Int => os::Signal::INT,
            Signal::Term => os::Signal::TERM,
            Signal::Kill => os::Signal::KILL,
            Signal::Stop => os::Signal::STOP,
            Signal::Cont => os::Signal::CONT,
        };
        // The lock keeps the child from being reaped, and its ID reused, between the check and the signal.
        let mut child = self.child.lock();
        let sent = child.try_wait().and_then(|exited| match exited {
            Some(_) => Ok(()),
            None => Ok(os::kill_process(Pid::from_child(&child), raw)?),
        });
        sent.during(format_args!("signal {}", self.name))
    }

    /// The exit status, or `None` while the process runs.
    pub fn exit_status(&self) -> Result<Option<ExitStatus>> {
        self.child.lock().try_wait().during(format_args!("wait for {}", self.name))
    }

    /// Waits for the process to exit. Safe to cancel.
    pub async fn wait(&self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.exit_status()? {
                return Ok(status);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Sends a signal, then waits for the process to exit.
    pub async fn stop(&self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait().await
    }

    /// The log so far; empty without a log file.
    pub fn log(&self) -> String {
        let bytes = self.log.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The last `lines` lines of the log.
    pub fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let all: Vec<_> = log.lines().collect();
        all[all.len().saturating_sub(lines)..].join("\n")
    }

    /// CPU time and memory of the running process. Needs Linux's `/proc`.
    pub fn usage(&self) -> Result<Usage> {
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", self.pid()));
        let usage = || {
            let usage = parse_usage(&read("stat")?, &read("status")?);
            usage.ok_or_else(|| io::Error::other("it has exited"))
        };
        usage().during(format_args!("measure {}", self.name))
    }
}

/// A program that was only just downloaded is "busy" while a child that another thread is starting still
/// holds the download's file descriptor.
fn spawn_when_idle(command: &mut Command) -> io::Result<Child> {
    let mut retries = 0..100;
    loop {
        match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && retries.next().is_some() => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

fn parse_usage(stat: &str, status: &str) -> Option<Usage> {
    // The name in parentheses may hold spaces; `utime` and `stime` are the 12th and 13th fields after it.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: u64 = times.map(|field| field.parse::<u64>().ok()).sum::<Option<_>>()?;
    let rss = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    let kib: u64 = rss.split_whitespace().next()?.parse().ok()?;
    let cpu = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Some(Usage { cpu, rss_anon: kib * 1024 })
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        let _ = child.kill();
        let _ = child.wait();
    }
}
