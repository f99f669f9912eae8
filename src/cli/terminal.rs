//! What the commands show: results on standard output; logs, progress and errors on standard error.

use std::{
    io::{ErrorKind, IsTerminal, Write},
    process::ExitCode,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::{
    api::Problem,
    domain::{Code, Error, Result},
    settings::{LogFormat, Settings},
};

/// A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn write_file(path: &std::path::Path, content: impl AsRef<[u8]>) -> Result<()> {
    std::fs::write(path, content)
        .map_err(|error| Code::InvalidRequest.because(format!("{} cannot be written: {error}", path.display())))
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

pub fn report_error(error: Error, as_json: bool) -> ExitCode {
    let exit = if error.code == Code::Cancelled { 130 } else { 1 };
    eprintln!("error ({}): {}", error.code, printable(&error.detail));
    if as_json && let Ok(problem) = serde_json::to_string(&Problem::from(error)) {
        print(&problem).ok();
    }
    exit.into()
}

/// Commands other than `serve` log only errors unless asked.
pub fn start_logs(settings: &Settings, wanted: bool) -> Result<()> {
    let filter = EnvFilter::try_new(if wanted { &settings.log } else { "error" });
    let filter =
        filter.map_err(|error| Code::InvalidSettings.because(format!("the log filter is not valid: {error}")))?;
    let on_terminal = std::io::stderr().is_terminal();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(on_terminal);
    match (settings.log_format, on_terminal) {
        (LogFormat::Text, _) | (LogFormat::Auto, true) => logs.init(),
        _ => logs.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}

/// Fires on Ctrl-C or SIGTERM.
pub fn interruption() -> Result<CancellationToken> {
    let interrupted = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signal, interrupted) = (signal(kind)?, interrupted.clone());
        tokio::spawn(async move {
            signal.recv().await;
            interrupted.cancel();
        });
    }
    Ok(interrupted)
}

/// A bar on a terminal. Elsewhere, a line now and then.
pub struct Meter {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Meter {
    const LINE_EVERY: Duration = Duration::from_secs(2);

    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::new(1000).with_style(style),
            last_line: Mutex::new(Instant::now() - Self::LINE_EVERY / 2),
        }
    }

    pub fn show(&self, phase: &str, fraction: f64) {
        self.bar.set_position(self.bar.position().max((fraction * 1000.0) as u64));
        if !self.bar.is_hidden() {
            return self.bar.set_message(printable(phase));
        }
        let mut last_line = self.last_line.lock().unwrap_or_else(PoisonError::into_inner);
        if last_line.elapsed() >= Self::LINE_EVERY {
            *last_line = Instant::now();
            eprintln!("{:>3}%  {}", self.bar.position() / 10, printable(phase));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
