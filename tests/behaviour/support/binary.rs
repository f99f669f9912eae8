//! The binary, run in a folder of its own.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

pub fn forebear(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_forebear"));
    command
        .args(arguments.split(' '))
        .current_dir(folder)
        .env("FOREBEAR_DATA_DIR", "data")
        .env("FOREBEAR_OFFLINE", "1");
    command
}

/// Returns once the server has logged that it listens.
pub fn serve(folder: &Path, arguments: &str) -> Child {
    let mut server = forebear(folder, arguments).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(
        lines.any(|line| serde_json::from_str::<Value>(&line).unwrap_or_else(|_| panic!("{line}"))["url"].is_string())
    );
    server
}

/// Asks a server to stop, and waits until it has done so cleanly.
pub fn stop(server: Child) {
    kill(Pid::from_raw(server.id() as i32), Signal::SIGTERM).unwrap();
    assert!(server.wait_with_output().unwrap().status.success());
}
