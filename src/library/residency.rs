//! Which models a worker has on its device, and how it gives way when the device's memory runs out.

use std::{
    path::PathBuf,
    sync::{Arc, PoisonError},
};

use super::{Key, Library, Opened, Session};
use crate::{
    domain::{ModelName, Result},
    engine::{Compute, Model},
    store::{Orders, Resident, WorkerStatus, tag},
};

/// Running out of memory first evicts the unpinned models. Each further time quarters the batches,
const FIRST_SMALLER_BATCH: u32 = 2;
/// and in the end the job's own model is read a layer at a time.
const STREAMED: u32 = 4;
const MAX_NAMES: usize = 256;

/// What a name stood for in a recent job.
pub(super) struct RecentName {
    name: ModelName,
    key: Key,
    /// One of its files, if they were downloaded into the cache.
    cached: Option<PathBuf>,
}

impl Session {
    pub(super) fn note_name(&self, name: ModelName, opened: &Opened) {
        let largest =
            opened.checkpoint.files().iter().max_by_key(|file| file.size()).map(|file| file.path().to_owned());
        let cached =
            largest.filter(|file| self.project.as_ref().is_some_and(|project| project.blobs.cache.contains(file)));
        let (mut names, key) =
            (self.library.names.lock().unwrap_or_else(PoisonError::into_inner), self.key(opened.digest));
        names.retain(|recent| (recent.key.0, &recent.name) != (key.0, &name));
        names.push_back(RecentName { name, key, cached });
        if names.len() > MAX_NAMES {
            names.pop_front();
        }
    }

    /// The device, with batches that fit what it has been found to have free.
    pub fn compute(&self) -> Compute {
        let (compute, steps) =
            (&self.library.compute, (self.notes().back_offs + 1).saturating_sub(FIRST_SMALLER_BATCH));
        compute.clone().with_batch_bytes(compute.batch_bytes() >> (2 * steps))
    }

    /// Gives up some memory, unless nothing is left to give.
    pub fn back_off(&self) -> bool {
        self.library.pool.evict(|_, _, pinned| !pinned);
        self.library.compute.settle().ok();
        let mut notes = self.notes();
        (notes.back_offs, notes.cramped) = (notes.back_offs + 1, None);
        notes.back_offs <= STREAMED
    }

    /// The model, ready to run: from the pool if it is there, and into the pool if it fits.
    pub fn engine(&self, opened: &Opened) -> Result<Arc<Model>> {
        let (Library { pool, compute, .. }, (project, digest)) = (&*self.library, self.key(opened.digest));
        let make = |resident| {
            Model::new(opened.checkpoint.clone(), self.compute(), resident).map_err(|error| error.about(&opened.name))
        };
        let bytes =
            if compute.is_gpu() { 2 * opened.checkpoint.outline().parameters } else { opened.checkpoint.bytes() };
        let (back_offs, cramped) = {
            let notes = self.notes();
            (notes.back_offs, notes.cramped.clone())
        };
        if back_offs >= FIRST_SMALLER_BATCH {
            // Other jobs should not inherit its small batches, so it stays out of the pool.
            let own = cramped.filter(|(held, _)| *held == digest).map(|(_, model)| model);
            let model = own.map_or_else(|| make(back_offs < STREAMED && bytes <= pool.budget).map(Arc::new), Ok)?;
            self.notes().cramped = Some((digest, model.clone()));
            return Ok(model);
        }
        let held = pool.get((project, digest)).filter(|model| model.checkpoint().files().check_unchanged().is_ok());
        held.map_or_else(|| pool.admit(Resident { project, model: opened.name.clone(), digest, bytes }, make), Ok)
    }
}

impl Library {
    pub fn compute(&self) -> &Compute {
        &self.compute
    }

    /// Lets go of resident models whose files were deleted, so that the disk space is freed.
    fn release_deleted(&self) -> bool {
        self.pool.evict(|_, model, _| model.checkpoint().files().with_base().any(|file| file.is_deleted()))
    }

    /// Says whether any model was evicted.
    pub fn obey(&self, orders: &Orders) -> bool {
        self.pool.set_pinned(&orders.pinned);
        self.release_deleted()
            | self.pool.evict(|held, _, _| orders.evictions.contains(&tag(held.project, held.digest)))
    }

    /// Forgets the states of prompts, so that a job can be timed again.
    pub fn forget_states(&self) {
        self.states.clear();
    }

    /// The names by which a job would find its model at hand here, resident or in the cache, each as its tag.
    pub fn holds(&self) -> Vec<String> {
        let resident = self.pool.residents();
        let names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        let at_hand = names.iter().filter(|recent| {
            resident.iter().any(|held| (held.project, held.digest) == recent.key)
                || recent.cached.as_ref().is_some_and(|file| file.exists())
        });
        at_hand
            .flat_map(|RecentName { key: (project, digest), name, .. }| [tag(*project, name), tag(*project, digest)])
            .collect()
    }

    pub fn status(&self) -> WorkerStatus {
        let mut system = sysinfo::System::new();
        let process = sysinfo::Pid::from_u32(std::process::id());
        let memory = sysinfo::ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(sysinfo::ProcessesToUpdate::Some(&[process]), false, memory);
        WorkerStatus {
            host: sysinfo::System::host_name().unwrap_or_default(),
            device: self.compute.to_string(),
            precision: self.compute.precision().into(),
            process_bytes: system.process(process).map_or(0, sysinfo::Process::memory),
            budget_bytes: self.pool.budget,
            device_bytes: self.compute.memory(),
            resident: self.pool.residents(),
        }
    }
}
