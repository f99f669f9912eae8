//! `forebear run`: one job, with no database and no server.

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

use super::terminal::{self, Meter};
use crate::{
    domain::{Code, Error, JobKind, Progress, Result, ensure},
    jobs::run_standalone,
    library::Library,
    settings::{Role, Settings},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = PossibleValuesParser::new(JobKind::VARIANTS).try_map(JobKind::try_from))]
    kind: JobKind,
    /// The request as it would be POSTed, or - for standard input. A set is named by its path
    #[arg(value_name = "REQUEST.json")]
    request: PathBuf,
    /// Write the job's files, such as grid.csv, into this folder
    #[arg(long, value_name = "DIR")]
    artifacts: Option<PathBuf>,
}

pub async fn run(arguments: Arguments, settings: Settings) -> Result<ExitCode> {
    let path = if arguments.request.as_os_str() == "-" { "/dev/stdin".into() } else { arguments.request };
    let request = std::fs::read(&path)
        .map_err(|error| Code::InvalidRequest.because(format!("{} cannot be read: {error}", path.display())))?;
    let library = Settings { role: Role::All, ..settings.reading_anywhere() }.library()?;
    let library = Arc::new(Library::new(library, tokio::runtime::Handle::current())?);
    let (interrupted, meter) = (terminal::interruption()?, Meter::new());
    let progress = Progress::new(move |phase, fraction| {
        ensure!(!interrupted.is_cancelled(), Cancelled, "interrupted");
        meter.show(phase, fraction);
        Ok(())
    });
    let work = tokio::task::spawn_blocking(move || run_standalone(arguments.kind, &request, library, &progress));
    let (result, artifacts) = work.await.map_err(Error::internal)??;
    if let Some(folder) = arguments.artifacts {
        std::fs::create_dir_all(&folder)?;
        artifacts.iter().try_for_each(|artifact| std::fs::write(folder.join(&artifact.name), &artifact.bytes))?;
    }
    terminal::print(&result).map(|()| ExitCode::SUCCESS)
}
