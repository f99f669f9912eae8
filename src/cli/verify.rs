//! `forebear verify`: checks an attestation offline.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use serde_json::Value;

use super::terminal;
use crate::{
    domain::{Code, Result, ensure},
    report::attestation::Envelope,
};

/// An attestation against 5,000 references takes 150 MB.
const MAX_BYTES: u64 = 512 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// As GET /v1/jobs/ID/attestation gave it
    attestation: PathBuf,
    /// As GET /v1/signing-key gave it
    #[arg(long, value_name = "FILE")]
    public_key: PathBuf,
    /// Print the whole statement as JSON
    #[arg(long)]
    pub json: bool,
}

fn read(path: &Path) -> Result<String> {
    let unreadable = |error| Code::InvalidRequest.because(format!("{} cannot be read: {error}", path.display()));
    ensure!(
        path.metadata().map_err(unreadable)?.len() <= MAX_BYTES,
        TooLarge,
        "{} is over {} MiB",
        path.display(),
        MAX_BYTES >> 20
    );
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path).map_err(unreadable)?).0.into_owned())
}

pub fn verify(arguments: &Arguments) -> Result<ExitCode> {
    let envelope: Envelope = serde_json::from_str(&read(&arguments.attestation)?).map_err(|error| {
        Code::InvalidRequest.because(format!("{} is not a DSSE envelope: {error}", arguments.attestation.display()))
    })?;
    let statement = envelope.verify(&read(&arguments.public_key)?)?;
    terminal::print(&if arguments.json { statement.to_string() } else { summary(&statement) })?;
    Ok(ExitCode::SUCCESS)
}

fn summary(statement: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or("-").replace(char::is_control, "?");
    let job = &statement["predicate"];
    let mut lines = vec![format!(
        "VERIFIED: {} {} of {} was signed with this key",
        text(&job["kind"]),
        text(&job["job"]),
        text(&job["finished_at"])
    )];
    let findings = ["verdict", "parent", "relation"].into_iter().filter(|key| job["result"][key].is_string());
    lines.extend(findings.map(|key| format!("  {key:<9} {}", text(&job["result"][key]))));
    lines.push("It is about:".into());
    let subjects = statement["subject"].as_array().into_iter().flatten();
    lines.extend(
        subjects.map(|subject| format!("  {}  {}", text(&subject["digest"]["sha256"]), text(&subject["name"]))),
    );
    lines.join("\n")
}
