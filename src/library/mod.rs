//! Resolves names to content, and keeps what is worth keeping between jobs.

mod base;
mod datasets;
mod derived;
pub mod exchange;
pub mod family_tree;
mod gather;
mod places;
mod pool;
mod references;
mod registered;
mod residency;
mod resolve;
mod session;
mod states;
pub mod upload;

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use quick_cache::{OptionsBuilder, Weighter, sync::Cache};
use tokio::runtime::Handle;
use uuid::Uuid;

use self::pool::Pool;
pub use self::{
    references::Reference,
    registered::RegisteredModel,
    resolve::Opened,
    session::{DatasetRecord, ModelRecord, Reproduction, Session},
};
use crate::{
    analysis::attribution::Fingerprint,
    checkpoint::{
        folder::Roots,
        hub::{Hub, HubSettings},
    },
    domain::{Digest, Error, Result},
    engine::{Compute, PromptStates},
};

/// A content within a project. Nothing cached is ever shared between projects.
type Key = (Uuid, Digest);

pub struct LibrarySettings {
    pub roots: Vec<PathBuf>,
    /// Whether jobs run in this process, so that its view of the roots is the one that counts.
    pub runs_jobs: bool,
    pub hub: HubSettings,
    /// Whether the default project downloads into the cache that other Hub tools use.
    pub shares_hub_cache: bool,
    pub compute: Compute,
    /// Bytes of main memory for a job's states. Cached states and fingerprints may each take a quarter as much.
    pub memory_budget: u64,
    /// Bytes of resident weights, on the device.
    pub pool_budget: u64,
}

/// What all the jobs on one device share.
pub struct Library {
    roots: Roots,
    runs_jobs: bool,
    hub: Arc<Hub>,
    hub_settings: HubSettings,
    shares_hub_cache: bool,
    compute: Compute,
    memory_budget: u64,
    pool: Pool,
    /// Oldest first.
    names: Mutex<VecDeque<residency::RecentName>>,
    states: Cache<(Key, String), PromptStates, ByBytes>,
    /// By their files, each of which belongs to one project.
    fingerprints: Cache<PathBuf, Arc<Fingerprint>, ByBytes>,
    runtime: Handle,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<(Key, String), PromptStates> for ByBytes {
    fn weight(&self, (_, prompt): &(Key, String), states: &PromptStates) -> u64 {
        (prompt.len() + states.bytes()) as u64
    }
}

impl Weighter<PathBuf, Arc<Fingerprint>> for ByBytes {
    fn weight(&self, _: &PathBuf, fingerprint: &Arc<Fingerprint>) -> u64 {
        fingerprint.bytes() as u64
    }
}

fn cache<K: Eq + std::hash::Hash, V: Clone>(bytes: u64) -> Result<Cache<K, V, ByBytes>>
where
    ByBytes: Weighter<K, V>,
{
    // One shard, since each gets only its part of the budget and an entry may be large.
    let options = OptionsBuilder::new()
        .shards(1)
        .estimated_items_capacity(10_000)
        .weight_capacity(bytes)
        .build()
        .map_err(Error::internal)?;
    Ok(Cache::with_options(options, ByBytes, Default::default(), Default::default()))
}

impl Library {
    pub fn new(settings: LibrarySettings, runtime: Handle) -> Result<Self> {
        let LibrarySettings { roots, runs_jobs, hub, shares_hub_cache, compute, memory_budget, pool_budget } = settings;
        Ok(Self {
            roots: Roots::new(&roots)?,
            runs_jobs,
            hub: Arc::new(Hub::new(hub.clone(), runtime.clone())),
            hub_settings: hub,
            shares_hub_cache,
            compute,
            memory_budget,
            pool: Pool::new(pool_budget),
            names: Mutex::default(),
            states: cache(memory_budget / 4)?,
            fingerprints: cache(memory_budget / 4)?,
            runtime,
        })
    }
}
