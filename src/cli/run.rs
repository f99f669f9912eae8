//! `forebear run`: one job, with no database and no server.

use std::{num::NonZeroU32, path::PathBuf, process::ExitCode, sync::Arc, time::Instant};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

use super::terminal::{self, Meter};
use crate::{
    domain::{Code, Error, JobKind, Progress, Result, ensure, fail},
    jobs::{admit_standalone, execute},
    library::{Library, Session},
    settings::{Role, Settings},
    store::Ending,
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
    /// Run the job this often, with the model left resident, and write each run's seconds to standard error
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU32>,
}

pub async fn run(arguments: Arguments, settings: Settings) -> Result<ExitCode> {
    let path = if arguments.request.as_os_str() == "-" { "/dev/stdin".into() } else { arguments.request };
    let request = std::fs::read(&path)
        .map_err(|error| Code::InvalidRequest.because(format!("{} cannot be read: {error}", path.display())))?;
    let library = Settings { role: Role::All, ..settings.reading_anywhere() }.libraries()?.swap_remove(0);
    let library = Arc::new(Library::new(library, tokio::runtime::Handle::current())?);
    let (interrupted, meter) = (terminal::interruption()?, Meter::new());
    let progress = Progress::new(move |phase, fraction| {
        ensure!(!interrupted.is_cancelled(), Cancelled, "interrupted");
        meter.show(phase, fraction);
        Ok(())
    });
    let once = move |run: u32| {
        let (started, session) = (Instant::now(), Session::standalone(library.clone()));
        library.forget_states();
        let request = admit_standalone(arguments.kind, &request, &session)?;
        let finished = execute(arguments.kind, &request, true, &session, &progress)?;
        if arguments.repeat.is_some() {
            eprintln!("{}", serde_json::json!({"run": run, "seconds": started.elapsed().as_secs_f64()}));
        }
        Ok::<_, Error>(finished)
    };
    let runs = arguments.repeat.map_or(1, NonZeroU32::get);
    let work = tokio::task::spawn_blocking(move || {
        (1..runs).try_for_each(|run| once(run).map(drop)).and_then(|()| once(runs))
    });
    let Ending::Succeeded { result, artifacts, .. } = work.await.map_err(Error::internal)?? else {
        fail!(Internal, "the job has no result")
    };
    if let Some(folder) = arguments.artifacts {
        std::fs::create_dir_all(&folder)?;
        artifacts
            .iter()
            .try_for_each(|artifact| terminal::write_file(&folder.join(&artifact.name), &artifact.bytes))?;
    }
    terminal::print(&result).map(|()| ExitCode::SUCCESS)
}
