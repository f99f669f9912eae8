//! Settings: the defaults in `config/default.toml`, under a file, the environment and flags.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use config::{Config, File, FileFormat};
use serde::{Deserialize, Serialize};

use crate::{
    api::LimitSettings,
    checkpoint::hub::HubSettings,
    domain::{Code, Result, ensure},
    engine::Compute,
    library::LibrarySettings,
    store::Retention,
};

const SHORTEST_KEY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    All,
    Api,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    Auto,
    Text,
    Json,
}

/// `config/default.toml` explains each. Not `Debug`, since it holds secrets.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    pub role: Role,
    pub device: String,
    pub model_root: Vec<PathBuf>,
    pub offline: bool,
    pub max_upload_mib: u64,
    pub max_reads_per_second: NonZeroU32,
    pub max_writes_per_second: NonZeroU32,
    pub max_queued_jobs: u32,
    pub max_uploads_at_once: u32,
    pub cache_mib: u64,
    pub cors_origins: Vec<String>,
    pub webhook_allow: Vec<String>,
    pub log: String,
    pub log_format: LogFormat,
    pub data_dir: Option<PathBuf>,
    pub database_url: Option<String>,
    pub storage_url: Option<String>,
    pub metrics_listen: Option<SocketAddr>,
    pub retention_days: Option<f64>,
    pub audit_retention_days: Option<f64>,
    pub postgres_bin: Option<PathBuf>,
    pub api_key: Option<String>,
    pub memory_budget_mib: Option<u64>,
    pub gpu_memory_budget_mib: Option<u64>,
    pub hub_endpoint: Option<String>,
    pub hub_cache: Option<PathBuf>,
}

impl Settings {
    /// `overrides` is a JSON object of the settings given as flags or in the environment.
    /// No file is read unless named: the working folder may be a suspect's.
    pub fn load(file: Option<&std::path::Path>, overrides: &serde_json::Value) -> Result<Self> {
        let invalid =
            |error: config::ConfigError| Code::InvalidSettings.because(format!("the settings are not valid: {error}"));
        let mut layers =
            Config::builder().add_source(File::from_str(include_str!("../config/default.toml"), FileFormat::Toml));
        if let Some(file) = file {
            layers = layers.add_source(File::from(file).format(FileFormat::Toml));
        }
        let settings: Self = layers
            .add_source(Config::try_from(overrides).map_err(invalid)?)
            .build()
            .and_then(Config::try_deserialize)
            .map_err(invalid)?;
        let usable = |key: &String| key.len() >= SHORTEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            settings.api_key.as_ref().is_none_or(usable),
            InvalidSettings,
            "the API key needs {SHORTEST_KEY} or more printable ASCII characters, with no spaces"
        );
        Ok(settings)
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        let folder = self.data_dir.clone().or_else(|| Some(dirs::data_local_dir()?.join("forebear")));
        folder.ok_or_else(|| Code::InvalidSettings.because("there is no home folder to keep data in; pass --data-dir"))
    }

    /// For a command, which may read whatever its user can. A relative path is tried under the roots and then here.
    pub fn reading_anywhere(mut self) -> Self {
        self.model_root.extend([".".into(), "/".into()]);
        self
    }

    pub fn limits(&self) -> LimitSettings {
        LimitSettings {
            reads_per_second: self.max_reads_per_second,
            writes_per_second: self.max_writes_per_second,
            queued_jobs: self.max_queued_jobs,
            uploads_at_once: self.max_uploads_at_once,
            upload_bytes: mib(self.max_upload_mib),
        }
    }

    pub fn retention(&self) -> Result<Retention> {
        let period = |days: f64| {
            // Elsewhere 0 often means "for ever", and here it would delete everything.
            ensure!(
                days > 0.0 && days <= 36_500.0,
                InvalidSettings,
                "a retention is more than 0 days and at most 36,500; leave it out to keep for ever"
            );
            Ok::<_, crate::domain::Error>(Duration::from_millis((days * 86_400_000.0) as u64))
        };
        Ok(Retention {
            work: self.retention_days.map(period).transpose()?,
            audit_log: self.audit_retention_days.map(period).transpose()?,
        })
    }

    /// One for each device, and at least one.
    pub fn libraries(&self) -> Result<Vec<LibrarySettings>> {
        let runs_jobs = self.role != Role::Api;
        let hub_offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let hub = HubSettings {
            offline: self.offline || hub_offline,
            endpoint: self.hub_endpoint.clone(),
            cache: self.hub_cache.clone(),
        };
        let devices = if runs_jobs { Compute::open(&self.device)? } else { vec![Compute::cpu()] };
        let memory_budget = self.memory_budget_mib.map_or_else(|| machine_memory() / 2, mib) / devices.len() as u64;
        let library = |compute: Compute| {
            // The rest of a GPU is for activations.
            let of_the_gpu = self.gpu_memory_budget_mib.map(mib).or_else(|| Some(compute.memory()?.0 / 10 * 7));
            let pool_budget = of_the_gpu.filter(|_| compute.is_gpu()).unwrap_or(memory_budget);
            LibrarySettings {
                roots: self.model_root.clone(),
                runs_jobs,
                hub: hub.clone(),
                shares_hub_cache: self.storage_url.is_none() || self.hub_cache.is_some(),
                compute,
                memory_budget,
                pool_budget,
            }
        };
        Ok(devices.into_iter().map(library).collect())
    }
}

/// In bytes.
pub fn mib(count: u64) -> u64 {
    count.saturating_mul(1 << 20)
}

fn machine_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())
}
