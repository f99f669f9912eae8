//! `forebear backup` and `forebear restore`.

use std::{
    fs::File,
    io::{BufReader, BufWriter},
    path::{Path, PathBuf},
    process::ExitCode,
};

use tokio::runtime::Handle;

use crate::{
    data_dir::DataDir,
    domain::{Code, Error, Result, ensure},
    server::Storage,
    settings::Settings,
    store::Store,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The backup, a tar
    file: PathBuf,
}

/// Beside the server that is using the data folder, if one is.
async fn with_store<T: Send + 'static>(
    settings: &Settings,
    work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    let folder = DataDir::create(&settings.data_dir()?)?;
    let lease = if settings.database_url.is_none() { folder.lease()? } else { None };
    let storage = Storage::open(settings, &folder, lease.as_ref()).await?;
    let store = storage.store.clone();
    let outcome = tokio::task::spawn_blocking(move || work(&store)).await.map_err(Error::internal);
    storage.close().await;
    outcome?
}

pub async fn back_up(Arguments { file }: Arguments, settings: Settings) -> Result<ExitCode> {
    let unwritable = |error| Code::InvalidRequest.because(format!("{} cannot be written: {error}", file.display()));
    // Readable only by its owner, and under its name only once it is whole.
    let folder = std::path::absolute(&file)?.parent().map_or_else(PathBuf::new, Path::to_owned);
    let partial = tempfile::NamedTempFile::new_in(folder).map_err(unwritable)?;
    let writer = BufWriter::new(partial.reopen()?);
    let lost = with_store(&settings, |store| store.back_up(writer, &Handle::current())).await?;
    partial.as_file().sync_all()?;
    partial.persist(&file).map_err(|error| unwritable(error.error))?;
    ensure!(
        lost.is_empty(),
        MissingFile,
        "the backup is written, but the storage has lost or altered {} of the blobs, such as {}; check storage_url and the data folder",
        lost.len(),
        lost[0]
    );
    Ok(ExitCode::SUCCESS)
}

pub async fn restore(Arguments { file }: Arguments, settings: Settings) -> Result<ExitCode> {
    let reader = File::open(&file)
        .map_err(|error| Code::InvalidRequest.because(format!("{} cannot be read: {error}", file.display())))?;
    with_store(&settings, |store| store.restore(BufReader::new(reader), &Handle::current()))
        .await
        .map(|()| ExitCode::SUCCESS)
}
