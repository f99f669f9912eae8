//! One job's use of the library. It notes what the job read, so that the result can say.
//!
//! Its methods block, so it lives on the job's own threads.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Key, Library, gather::Gathered};
use crate::{
    analysis::METHOD_VERSION,
    checkpoint::{HubDates, Outline},
    datasets::DatasetKind,
    domain::{Code, Digest, ModelName, Result, Seed},
    engine::Model,
    store::{Attempt, Local, Pins, Project},
};

/// What it takes to get a result again.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Reproduction {
    pub models: Vec<ModelRecord>,
    pub datasets: Vec<DatasetRecord>,
    /// With every default filled in.
    #[schema(value_type = Object)]
    pub settings: serde_json::Value,
    /// The hash of the secret from which words and neurons were drawn, if any were.
    pub sampling_seed: Option<Digest>,
    pub precision: String,
    pub device: String,
    pub method_version: u32,
    pub forebear_version: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ModelRecord {
    /// As the caller named it.
    pub model: ModelName,
    pub digest: Digest,
    /// For a Hub model, the commit that was read.
    pub commit: Option<String>,
    pub outline: Outline,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DatasetRecord {
    pub kind: DatasetKind,
    pub name: String,
    pub digest: Digest,
}

#[derive(Default)]
pub(super) struct Notes {
    pub pins: Pins,
    pub holds: Vec<String>,
    pub models: Vec<ModelRecord>,
    pub datasets: Vec<DatasetRecord>,
    pub dates: HashMap<ModelName, HubDates>,
    /// Prompts that were run through a model, as against found in the cache.
    pub computed_prompts: usize,
    pub locals: Vec<Local>,
    pub gathered: Gathered,
    /// Whether the job has references to match.
    pub matching: bool,
    /// How often the job has run out of memory, and the model that it then keeps outside the pool.
    pub back_offs: u32,
    pub cramped: Option<(Digest, Arc<Model>)>,
}

pub struct Session {
    pub(super) library: Arc<Library>,
    /// `None` where there is no database: nothing is then remembered or registered.
    pub(super) project: Option<Project>,
    attempt: Option<Attempt>,
    /// Ends any wait for the store.
    stop: CancellationToken,
    seed: OnceLock<Seed>,
    notes: Mutex<Notes>,
}

impl Session {
    /// For a job on local files.
    pub fn standalone(library: Arc<Library>) -> Self {
        Self {
            library,
            project: None,
            attempt: None,
            stop: CancellationToken::new(),
            seed: OnceLock::new(),
            notes: Mutex::default(),
        }
    }

    /// For checking a request before it becomes a job.
    pub fn admission(library: Arc<Library>, project: Project) -> Self {
        Self { project: Some(project), ..Self::standalone(library) }
    }

    pub fn attempt(
        library: Arc<Library>,
        attempt: Attempt,
        pins: Pins,
        holds: Vec<String>,
        stop: CancellationToken,
    ) -> Self {
        let session = Self::admission(library, attempt.project.clone());
        Self { attempt: Some(attempt), stop, notes: Mutex::new(Notes { pins, holds, ..Notes::default() }), ..session }
    }

    pub(super) fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn key(&self, digest: Digest) -> Key {
        (self.project.as_ref().map_or(Uuid::nil(), |project| project.id), digest)
    }

    pub fn has_store(&self) -> bool {
        self.project.is_some()
    }

    /// Asks the store for something that only it can have.
    pub fn stored<T>(&self, ask: impl AsyncFnOnce(&Project) -> Result<T>) -> Result<T> {
        let needs_store = || {
            Code::InvalidRequest.because(
                "this needs the service's database; name models as hf:OWNER/NAME or file:PATH, or use `forebear serve`",
            )
        };
        let asking = self.stop.run_until_cancelled(ask(self.project.as_ref().ok_or_else(needs_store)?));
        self.library.runtime.block_on(asking).unwrap_or_else(|| Err(Code::Cancelled.because("the job was cancelled")))
    }

    /// Reads or writes what the store keeps only to save work. With no store, nothing is there.
    pub fn remembered<T: Default>(&self, ask: impl AsyncFnOnce(&Project) -> Result<T>) -> Result<T> {
        if self.has_store() { self.stored(ask) } else { Ok(T::default()) }
    }

    pub(super) fn pinned(&self, name: &str) -> Option<String> {
        self.notes().pins.get(name).cloned()
    }

    /// Fixes what a name stands for, for the rest of the job and any retry.
    pub(super) fn pin(&self, name: &str, value: String) -> Result<()> {
        if let Some(attempt) = self.attempt.as_ref().filter(|_| self.pinned(name).as_ref() != Some(&value)) {
            self.library.runtime.block_on(attempt.pin(name, &value))?;
        }
        self.notes().pins.insert(name.into(), value);
        Ok(())
    }

    /// Spares a stored thing from deletion until the job is done.
    pub fn hold(&self, input: impl ToString) -> Result<()> {
        let input = input.to_string();
        if self.notes().holds.contains(&input) {
            return Ok(());
        }
        if let Some(attempt) = &self.attempt {
            self.library.runtime.block_on(attempt.hold(&input))?;
        }
        self.notes().holds.push(input);
        Ok(())
    }

    /// For the family tree.
    pub fn note_descent(&self, child: Digest, parents: &[Digest], relation: impl ToString) -> Result<()> {
        let Some(attempt) = self.attempt.as_ref().filter(|_| !parents.is_empty() && !parents.contains(&child)) else {
            return Ok(());
        };
        self.library.runtime.block_on(attempt.note_descent(child, parents, &relation.to_string()))
    }

    /// The pins and holds that a job takes over from its admission.
    pub fn into_claims(self) -> (Pins, Vec<String>) {
        let notes = std::mem::take(&mut *self.notes());
        (notes.pins, notes.holds)
    }

    /// The project's sampling seed, or a new one for a job with no database.
    pub fn seed(&self) -> Result<&Seed> {
        if let Some(seed) = self.seed.get() {
            return Ok(seed);
        }
        let seed = if self.has_store() {
            self.stored(async |project| project.seed().await)?
        } else {
            Seed::new(rand::random())
        };
        Ok(self.seed.get_or_init(|| seed))
    }

    pub(super) fn record(&self, record: ModelRecord) {
        let mut notes = self.notes();
        if notes.models.iter().all(|noted| (&noted.model, noted.digest) != (&record.model, record.digest)) {
            notes.models.push(record);
        }
    }

    pub fn computed_prompts(&self) -> usize {
        self.notes().computed_prompts
    }

    pub fn reproduction(&self, settings: serde_json::Value) -> Reproduction {
        let notes = self.notes();
        Reproduction {
            models: notes.models.clone(),
            datasets: notes.datasets.clone(),
            settings,
            sampling_seed: self.seed.get().map(Seed::hash),
            precision: self.library.compute.precision().into(),
            device: self.library.compute.to_string(),
            method_version: METHOD_VERSION,
            forebear_version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}
