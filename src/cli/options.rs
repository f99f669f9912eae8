//! Settings as flags and environment variables. `config/default.toml` explains each and gives its default.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use crate::{
    domain::Result,
    settings::{LogFormat, Role, Settings},
};

#[derive(clap::Args, Serialize)]
pub struct Options {
    /// A TOML file of settings
    #[arg(long, global = true, env = "FOREBEAR_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// The address of the HTTP interface [default: 127.0.0.1:7878]
    #[arg(long, global = true, env = "FOREBEAR_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// Where the database, uploads and fingerprints are kept
    #[arg(long, global = true, env = "FOREBEAR_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Your own Postgres server, in place of the private one
    #[arg(long, global = true, env = "FOREBEAR_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Where uploads and fingerprints are kept: s3://BUCKET/PREFIX or file:///FOLDER [default: the data folder]
    #[arg(long, global = true, env = "FOREBEAR_STORAGE_URL", value_name = "URL")]
    storage_url: Option<String>,
    /// How much disk the copies from S3 and the Hub may take [default: 51200]
    #[arg(long, global = true, env = "FOREBEAR_CACHE_MIB", value_name = "MIB")]
    cache_mib: Option<u32>,
    /// An address for /metrics, /healthz and /readyz, with no key
    #[arg(long, global = true, env = "FOREBEAR_METRICS_LISTEN", value_name = "ADDRESS")]
    metrics_listen: Option<String>,
    /// What this process does [default: all]
    #[arg(long, global = true, env = "FOREBEAR_ROLE")]
    role: Option<Role>,
    /// A folder under which file: models may be read; may be repeated
    #[arg(long, global = true, env = "FOREBEAR_MODEL_ROOT", value_delimiter = ':', value_name = "DIR")]
    model_root: Option<Vec<PathBuf>>,
    /// auto, cpu or cuda:N; several GPUs with commas [default: auto]
    #[arg(long, global = true, env = "FOREBEAR_DEVICE")]
    device: Option<String>,
    /// Use only Hub models that are already in the cache
    #[arg(long, global = true, env = "FOREBEAR_OFFLINE", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL")]
    offline: Option<bool>,
    /// How much memory resident models may take [default: half of the machine's]
    #[arg(long, global = true, env = "FOREBEAR_MEMORY_BUDGET_MIB", value_name = "MIB")]
    memory_budget_mib: Option<u32>,
    /// How much of each GPU resident models may take [default: 70% of what is free]
    #[arg(long, global = true, env = "FOREBEAR_GPU_MEMORY_BUDGET_MIB", value_name = "MIB")]
    gpu_memory_budget_mib: Option<u32>,
    /// The largest upload [default: 524288]
    #[arg(long, global = true, env = "FOREBEAR_MAX_UPLOAD_MIB", value_name = "MIB")]
    max_upload_mib: Option<u32>,
    /// Of each project, in each process [default: 20000]
    #[arg(long, global = true, env = "FOREBEAR_MAX_READS_PER_SECOND", value_name = "N")]
    max_reads_per_second: Option<u32>,
    /// Of each project, in each process [default: 200]
    #[arg(long, global = true, env = "FOREBEAR_MAX_WRITES_PER_SECOND", value_name = "N")]
    max_writes_per_second: Option<u32>,
    /// Of each project [default: 10000]
    #[arg(long, global = true, env = "FOREBEAR_MAX_QUEUED_JOBS", value_name = "N")]
    max_queued_jobs: Option<u32>,
    /// Of each project, in each process [default: 16]
    #[arg(long, global = true, env = "FOREBEAR_MAX_UPLOADS_AT_ONCE", value_name = "N")]
    max_uploads_at_once: Option<u32>,
    /// Delete finished jobs and loose uploads after this long [default: never]
    #[arg(long, global = true, env = "FOREBEAR_RETENTION_DAYS", value_name = "DAYS")]
    retention_days: Option<f64>,
    /// Delete the audit log's entries after this long [default: never]
    #[arg(long, global = true, env = "FOREBEAR_AUDIT_RETENTION_DAYS", value_name = "DAYS")]
    audit_retention_days: Option<f64>,
    /// Sites whose scripts may call the API, with commas
    #[arg(long, global = true, env = "FOREBEAR_CORS_ORIGINS", value_delimiter = ',', value_name = "ORIGIN")]
    cors_origins: Option<Vec<String>>,
    /// Hosts and networks that webhooks may go to, with commas
    #[arg(long, global = true, env = "FOREBEAR_WEBHOOK_ALLOW", value_delimiter = ',', value_name = "HOST")]
    webhook_allow: Option<Vec<String>>,
    /// The folder of `postgres` and `initdb`, in place of the pinned build
    #[arg(long, global = true, env = "FOREBEAR_POSTGRES_BIN", value_name = "DIR")]
    postgres_bin: Option<PathBuf>,
    /// The Hub's address [default: HF_ENDPOINT]
    #[arg(long, global = true, env = "FOREBEAR_HUB_ENDPOINT", value_name = "URL")]
    hub_endpoint: Option<String>,
    /// The Hub's cache [default: HF_HUB_CACHE, or under HF_HOME]
    #[arg(long, global = true, env = "FOREBEAR_HUB_CACHE", value_name = "DIR")]
    hub_cache: Option<PathBuf>,
    /// Which logs to write, such as forebear=debug
    #[arg(long, global = true, env = "FOREBEAR_LOG", value_name = "FILTER")]
    log: Option<String>,
    /// How to write logs [default: auto]
    #[arg(long, global = true, env = "FOREBEAR_LOG_FORMAT")]
    log_format: Option<LogFormat>,
}

impl Options {
    pub fn asks_for_logs(&self) -> bool {
        self.log.is_some()
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut given = serde_json::to_value(self)?;
        // The key has no flag, which any user of the machine could read.
        given["api_key"] = std::env::var("FOREBEAR_API_KEY").ok().into();
        if let Value::Object(given) = &mut given {
            given.retain(|_, value| !value.is_null() && *value != "" && *value != serde_json::json!([""]));
        }
        Settings::load(self.config.as_deref(), &given)
    }
}
