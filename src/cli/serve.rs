//! `forebear serve`.

use std::{process::ExitCode, time::Duration};

use super::terminal;
use crate::{
    data_dir::DataDir,
    domain::{Result, fail},
    server::Server,
    settings::Settings,
};

pub async fn serve(settings: Settings) -> Result<ExitCode> {
    let (interrupted, folder) = (terminal::interruption()?, DataDir::create(&settings.data_dir()?)?);
    // A process that was just killed may hold the folder for a moment longer.
    let mut tries = 0..20;
    let lease = loop {
        match (folder.lease()?, tries.next()) {
            (Some(lease), _) => break lease,
            (None, Some(_)) => tokio::time::sleep(Duration::from_millis(100)).await,
            (None, None) => fail!(
                InvalidSettings,
                "another Forebear is using the data folder {}; stop it, or choose another with --data-dir",
                folder.path().display()
            ),
        }
    };
    let Some(server) = interrupted.run_until_cancelled(Server::start(&settings, lease)).await.transpose()? else {
        return Ok(ExitCode::SUCCESS);
    };
    match server.address {
        Some(address) => {
            server.lease.announce(address)?;
            tracing::info!(url = %format!("http://{address}"), data_dir = %folder.path().display(), "listening; `forebear key` prints the key, the dashboard is at that address, and /docs shows the API");
        }
        None => tracing::info!("working"),
    }
    interrupted.cancelled().await;
    tracing::info!("stopping");
    server.stop().await;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}
