//! A private Postgres cluster in the data folder, reached only through a Unix socket.

mod install;
mod launcher;

use std::{
    fs::{DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sqlx::{ConnectOptions, Connection, postgres::PgConnectOptions};
use tokio::{process::Child, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use self::launcher::Launcher;
use crate::domain::{Code, Error, Result, ensure, fail};

const ROLE: &str = "forebear";

/// For starting, which may replay a log, and for stopping, which writes one out.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// Dropping it stops the server without waiting.
pub struct Cluster {
    launcher: Launcher,
    stopping: CancellationToken,
    supervisor: Option<JoinHandle<()>>,
}

impl Cluster {
    /// Starts the cluster in `folder`, making it first if need be. The caller must be the only
    /// live user of the folder. `binaries` names a Postgres to use in place of the pinned one.
    pub async fn start(folder: &Path, binaries: Option<&Path>) -> Result<Self> {
        let binaries = match binaries {
            Some(folder) => std::path::absolute(folder)?,
            None => install::pinned_binaries().await?,
        };
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let launcher = Launcher::new(binaries, folder)?;
        take_over(&launcher).await?;
        if launcher.folder.join("data").exists() {
            check_version(&launcher).await?;
        } else {
            initialise(&launcher).await?;
        }
        let server = serve(&launcher).await?;
        let stopping = CancellationToken::new();
        let supervisor = Some(tokio::spawn(supervise(launcher.clone(), server, stopping.clone())));
        Ok(Self { launcher, stopping, supervisor })
    }

    pub fn connect_options(&self) -> PgConnectOptions {
        connect_options(&self.launcher)
    }

    /// The way to a cluster that another process runs. `handle` is its folder, and must stay open.
    pub fn reach(folder: &Path, handle: &File) -> PgConnectOptions {
        let options = PgConnectOptions::new_without_pgpass().socket(launcher::socket_folder(folder, handle)).port(5432);
        options.username(ROLE).database("postgres").ssl_mode(sqlx::postgres::PgSslMode::Disable)
    }

    pub async fn stop(mut self) {
        let supervisor = self.supervisor.take();
        drop(self);
        if let Some(supervisor) = supervisor {
            tokio::time::timeout(PATIENCE, supervisor).await.ok();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stopping.cancel();
        ask_to_stop(&self.launcher.folder);
    }
}

fn connect_options(launcher: &Launcher) -> PgConnectOptions {
    Cluster::reach(&launcher.folder, &launcher.handle)
}

fn pid_file(folder: &Path) -> PathBuf {
    folder.join("data/postmaster.pid")
}

/// Postgres's fast shutdown.
fn ask_to_stop(folder: &Path) {
    let pid = std::fs::read_to_string(pid_file(folder)).ok().and_then(|text| text.lines().next()?.parse().ok());
    if let Some(pid) = pid.filter(|&pid| pid > 1) {
        kill(Pid::from_raw(pid), Signal::SIGINT).ok();
    }
}

/// Stops a server that outlived a killed Forebear, and clears what a killed server left.
///
/// Every Postgres process inherits the locked handle of the folder, so the lock is free exactly
/// when none of them is alive. A process id in a file could by now be anybody's.
async fn take_over(launcher: &Launcher) -> Result<()> {
    if launcher.handle.try_lock().is_err() {
        tracing::info!("stopping the Postgres server that an earlier run left");
        ask_to_stop(&launcher.folder);
        let deadline = Instant::now() + PATIENCE;
        while launcher.handle.try_lock().is_err() {
            ensure!(
                Instant::now() < deadline,
                Unavailable,
                "a Postgres server in {} does not stop; end it and try again",
                launcher.folder.display()
            );
            tokio::time::sleep(POLL).await;
        }
    }
    clear_lock_files(launcher);
    Ok(())
}

fn clear_lock_files(launcher: &Launcher) {
    for stale in [pid_file(&launcher.folder), launcher.folder.join(".s.PGSQL.5432.lock")] {
        std::fs::remove_file(stale).ok();
    }
}

fn failure(launcher: &Launcher, what: &str) -> Error {
    let log = launcher.folder.join("log");
    let text = std::fs::read_to_string(&log).unwrap_or_default();
    let last = text.lines().rev().take(3).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join(" / ");
    Code::Unavailable.because(format!(
        "the embedded Postgres failed to {what}: {last} (see {}; --database-url uses another server)",
        log.display()
    ))
}

/// Made beside its place and then renamed, so that an interrupted start leaves no half of a cluster.
async fn initialise(launcher: &Launcher) -> Result<()> {
    let unfinished = launcher.folder.join("new");
    if unfinished.exists() {
        std::fs::remove_dir_all(&unfinished)?;
    }
    let mut initdb = launcher.command("initdb")?;
    initdb.arg("--pgdata").arg(launcher.inner_folder().join("new"));
    initdb.args(["--username", ROLE, "--auth=trust", "--encoding=UTF8", "--locale=C", "--data-checksums"]);
    if !initdb.status().await?.success() {
        return Err(failure(launcher, "make its cluster"));
    }
    std::fs::rename(unfinished, launcher.folder.join("data"))?;
    Ok(File::open(&launcher.folder)?.sync_all()?)
}

/// The cluster records its major version, and only that version can open it.
async fn check_version(launcher: &Launcher) -> Result<()> {
    let stored = std::fs::read_to_string(launcher.folder.join("data/PG_VERSION"))?;
    let mut ask = launcher.command("postgres")?;
    let said = ask.arg("--version").stdout(std::process::Stdio::piped()).spawn()?.wait_with_output().await?.stdout;
    let said = String::from_utf8_lossy(&said);
    let major = said.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
    if let Some(major) = major.filter(|major| *major != stored.trim()) {
        fail!(
            InvalidSettings,
            "the data folder was made by Postgres {0}, and these binaries are Postgres {major}; set postgres_bin to those of Postgres {0}",
            stored.trim()
        );
    }
    Ok(())
}

async fn serve(launcher: &Launcher) -> Result<Child> {
    let mut postgres = launcher.command("postgres")?;
    let sockets = format!("unix_socket_directories=\"{}\"", launcher.inner_folder().display());
    postgres.arg("-D").arg(launcher.inner_folder().join("data")).args([
        "-p",
        "5432",
        "-c",
        "listen_addresses=",
        "-c",
        &sockets,
    ]);
    // A failed statement would be logged with users' text in it.
    postgres.args(["-c", "log_min_error_statement=panic", "-c", "log_checkpoints=off"]);
    let (mut server, deadline) = (postgres.spawn()?, Instant::now() + PATIENCE);
    loop {
        if let Ok(connection) = connect_options(launcher).connect().await {
            connection.close().await.ok();
            return Ok(server);
        }
        if server.try_wait()?.is_some() || Instant::now() > deadline {
            server.start_kill().ok();
            return Err(failure(launcher, "start"));
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Starts the server again whenever it dies.
async fn supervise(launcher: Launcher, mut server: Child, stopping: CancellationToken) {
    loop {
        server.wait().await.ok();
        server = loop {
            if stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_none() {
                return;
            }
            tracing::warn!("the embedded Postgres stopped; starting it again");
            match serve(&launcher).await {
                Ok(server) => break server,
                Err(error) => tracing::error!(%error),
            }
        };
        if stopping.is_cancelled() {
            ask_to_stop(&launcher.folder);
        }
    }
}
