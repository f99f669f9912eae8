//! The commands.

mod attribute;
mod backup;
mod client;
mod options;
mod run;
mod serve;
mod terminal;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::options::Options;
use crate::{data_dir::DataDir, domain::Result};

const EXIT_CODES: &str = "Exit codes:
    0    done; for `attribute`, the verdict is derived or no_match
    1    an error, with no verdict; for `verify`, also a signature that does not hold
    2    the command line is wrong
    3    the verdict is inconclusive
    130  interrupted";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Settings")]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve,
    /// Find which reference a checkpoint descends from
    #[command(after_help = EXIT_CODES)]
    Attribute(attribute::Arguments),
    /// Run one job on local files, with no database, and print its result
    Run(run::Arguments),
    /// Print the admin key
    Key,
    /// Check an attestation's signature, offline
    Verify(verify::Arguments),
    /// Write the database and the stored files into one file. The service may be running
    Backup(backup::Arguments),
    /// Read a backup into a new data folder or database
    Restore(backup::Arguments),
}

pub fn main() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    let as_json = matches!(
        &command,
        Command::Attribute(attribute::Arguments { json: true, .. })
            | Command::Verify(verify::Arguments { json: true, .. })
    );
    dispatch(command, &options).unwrap_or_else(|error| terminal::report_error(error, as_json))
}

fn dispatch(command: Command, options: &Options) -> Result<ExitCode> {
    let settings = options.settings()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        terminal::start_logs(&settings, matches!(command, Command::Serve) || options.asks_for_logs())?;
        match command {
            Command::Serve => serve::serve(settings).await,
            Command::Attribute(arguments) => attribute::attribute(arguments, settings).await,
            Command::Run(arguments) => run::run(arguments, settings).await,
            Command::Verify(arguments) => verify::verify(&arguments),
            Command::Backup(arguments) => backup::back_up(arguments, settings).await,
            Command::Restore(arguments) => backup::restore(arguments, settings).await,
            Command::Key => {
                let key = settings.api_key.clone().map_or_else(|| DataDir::create(&settings.data_dir()?)?.key(), Ok)?;
                terminal::print(&key).map(|()| ExitCode::SUCCESS)
            }
        }
    });
    // A computation that was told to stop need not be waited for.
    runtime.shutdown_background();
    outcome
}
