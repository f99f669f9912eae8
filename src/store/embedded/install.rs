//! Installs one pinned build of Postgres from conda-forge, once for each user.

use std::{
    fs::File,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use rattler::{install::Installer, package_cache::PackageCache};
use rattler_conda_types::{Channel, ChannelConfig, RepoDataRecord};

use crate::domain::{Code, Digest, Error, Result, fail};

const CHANNEL: &str = "conda-forge";

/// A line for each package: its SHA-256, its size, and its place in the channel.
fn pins() -> Option<&'static str> {
    match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => Some(include_str!("../../../assets/postgres/linux-64.txt")),
        _ => None,
    }
}

/// Root's own cache lies where the user that runs Postgres cannot go.
fn cache_folder() -> Result<PathBuf> {
    let base = if nix::unistd::Uid::effective().is_root() { Some("/var/cache".into()) } else { dirs::cache_dir() };
    base.map(|base| base.join("forebear")).ok_or_else(|| {
        Code::InvalidSettings.because("there is no cache folder for Postgres; set HOME, or postgres_bin")
    })
}

fn record(pin: &str, channel: &Channel) -> Option<RepoDataRecord> {
    let [sha256, size, place] = pin.split(' ').collect::<Vec<_>>().try_into().ok()?;
    let (subdir, file) = place.split_once('/')?;
    let [build, version, name] = file.strip_suffix(".conda")?.rsplitn(3, '-').collect::<Vec<_>>().try_into().ok()?;
    let record = serde_json::json!({
        "name": name, "version": version, "build": build, "build_number": 0, "subdir": subdir, "fn": file,
        "sha256": sha256, "size": size.parse::<u64>().ok()?, "channel": CHANNEL, "url": channel.base_url.url().join(place).ok()?,
    });
    serde_json::from_str(&record.to_string()).ok()
}

/// The folder of the pinned binaries, which are downloaded if this user has none yet.
pub async fn pinned_binaries() -> Result<PathBuf> {
    let Some(pins) = pins() else {
        fail!(InvalidSettings, "no Postgres is pinned for this platform; set postgres_bin, or pass --database-url")
    };
    let cache = cache_folder()?;
    let prefix = cache.join(format!("postgresql-{}", &Digest::of(pins).hex()[..12]));
    let complete = prefix.join("complete");
    if !complete.exists() {
        let unwritable = |error| {
            Code::InvalidSettings.because(format!(
                "Postgres cannot be installed in {} ({error}); set postgres_bin, or pass --database-url",
                cache.display()
            ))
        };
        std::fs::create_dir_all(&cache).map_err(unwritable)?;
        let turn = File::create(cache.join("lock")).map_err(unwritable)?;
        let _turn =
            tokio::task::spawn_blocking(move || turn.lock().map(|()| turn)).await.map_err(Error::internal)??;
        if !complete.exists() {
            install(pins, &cache, &prefix).await?;
            File::create(complete)?;
        }
    }
    Ok(prefix.join("bin"))
}

async fn install(pins: &str, cache: &Path, prefix: &Path) -> Result<()> {
    let channel =
        Channel::from_str(CHANNEL, &ChannelConfig::default_with_root_dir(cache.into())).map_err(Error::internal)?;
    let records = pins
        .lines()
        .map(|pin| record(pin, &channel))
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| Error::internal("a Postgres pin is malformed"))?;
    if prefix.exists() {
        std::fs::remove_dir_all(prefix)?;
    }
    tracing::info!(folder = %prefix.display(), "installing Postgres from {CHANNEL}");
    let bar = ProgressBar::new(records.len() as u64);
    bar.set_style(
        ProgressStyle::with_template("{bar:30} installing Postgres, once: {pos} of {len} packages")
            .map_err(Error::internal)?,
    );
    let packages = tempfile::tempdir_in(cache)?;
    let mut installing = std::pin::pin!(
        Installer::new().with_package_cache(PackageCache::new(packages.path())).install(prefix, records)
    );
    let outcome = loop {
        if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(100), &mut installing).await {
            break outcome;
        }
        // The installer leaves one record here for each package that it has put in place.
        bar.set_position(
            prefix.join("conda-meta").read_dir().map_or(0, |records| records.count().saturating_sub(1)) as u64
        );
    };
    bar.finish_and_clear();
    outcome.map_err(|error| {
        Code::Unavailable.because(format!("Postgres could not be installed from {CHANNEL} ({error}); with no network, set postgres_bin or pass --database-url"))
    })?;
    drop(packages);
    Ok(open_to_all(cache)?)
}

/// Under a strict umask the user that runs Postgres could not read what root installed.
fn open_to_all(path: &Path) -> std::io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        path.read_dir()?.try_for_each(|entry| open_to_all(&entry?.path()))?;
    }
    let mode = metadata.permissions().mode();
    let wanted = mode | 0o044 | if mode & 0o100 == 0 { 0 } else { 0o011 };
    if metadata.is_symlink() || mode == wanted {
        Ok(())
    } else {
        std::fs::set_permissions(path, PermissionsExt::from_mode(wanted))
    }
}
