//! Reads all of a job's models before it computes, so that what its result depends on is known.

use std::sync::{
    LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use itertools::Itertools;
use serde::Serialize;

use super::{Opened, Reference, Session};
use crate::domain::{Digest, Error, ModelName, Progress, Result, ensure};

/// Another build may compute otherwise, whatever version it calls itself.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    let program = std::env::current_exe().and_then(|path| path.metadata());
    let stamp = program.and_then(|program| Ok(format!("{} {:?}", program.len(), program.modified()?)));
    stamp.unwrap_or_else(|_| uuid::Uuid::new_v4().to_string())
});

#[derive(Default)]
pub(super) struct Gathered {
    models: Vec<Opened>,
    references: Vec<(ModelName, Result<Reference>)>,
}

impl Session {
    /// Opens the models, and beside them the references. Says whether every reference could be read.
    pub fn gather(&self, models: &[&ModelName], references: &[&ModelName], progress: &Progress) -> Result<bool> {
        self.notes().matching = !references.is_empty();
        let (hopeless, share) =
            (std::sync::Arc::new(AtomicBool::new(false)), if references.is_empty() { 1.0 } else { 0.4 });
        let open =
            |(index, name): (usize, &&ModelName)| self.open(name, &progress.span(0.0, share).part(index, models.len()));
        let beside = Progress::new({
            let (hopeless, progress) = (hopeless.clone(), progress.clone());
            move |phase, fraction| {
                ensure!(!hopeless.load(Relaxed), Cancelled, "the job has failed");
                progress.named(phase).at(fraction)
            }
        });
        let read = |(index, &name): (usize, &&ModelName)| match self
            .read_reference(name, &beside.part(index, references.len()))
        {
            Err(error) if error.stops_the_job() => Err(error),
            outcome => Ok((name.clone(), outcome)),
        };
        let (opened, read): (Result<Vec<_>>, Result<Vec<_>>) = rayon::join(
            || models.iter().enumerate().map(open).try_collect().inspect_err(|_| hopeless.store(true, Relaxed)),
            || references.iter().enumerate().map(read).collect(),
        );
        let gathered = Gathered { models: opened?, references: read? };
        let (all_read, mut notes) = (gathered.references.iter().all(|(_, read)| read.is_ok()), self.notes());
        // The models before the references, whichever was read first.
        notes
            .models
            .sort_by_cached_key(|record| references.contains(&&record.model) && !models.contains(&&record.model));
        notes.gathered = gathered;
        Ok(all_read)
    }

    /// One of the models that were gathered.
    pub fn model(&self, name: &ModelName) -> Result<Opened> {
        let found = self.notes().gathered.models.iter().find(|opened| opened.name == *name).cloned();
        found.ok_or_else(|| Error::internal(format!("{name} was not gathered")))
    }

    /// The references that were gathered, in order.
    pub fn gathered_references(&self) -> Vec<(ModelName, Result<Reference>)> {
        self.notes().gathered.references.clone()
    }

    /// A hash of the request, of what its names stood for, and of what would compute it.
    pub fn memo(&self, request: &impl Serialize) -> Result<Digest> {
        let models = self.notes().gathered.models.clone();
        let cards: Vec<_> = models.iter().map(|opened| self.declared(opened)).try_collect()?;
        let notes = self.notes();
        let references = notes.gathered.references.iter().flat_map(|(_, read)| read);
        let references = references.map(|read| (&read.source, &read.card, read.fingerprint.version())).collect_vec();
        let read = notes
            .models
            .iter()
            .map(|record| (record.model.to_string(), record.digest, &record.commit))
            .sorted()
            .collect_vec();
        let device = (self.library.compute.precision(), &*BUILD);
        Ok(Digest::of(serde_json::to_vec(&(request, &notes.pins, read, cards, references, device))?))
    }
}
