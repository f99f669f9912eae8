//! A model's fingerprint, zone subspaces and spectra: computed once, then read from the store.

use std::sync::Arc;

use bytes::Bytes;

use super::{ModelRecord, Opened, Session};
use crate::{
    analysis::{
        attribution::{
            FINGERPRINT_VERSION, Fingerprint,
            signature::{ReferenceZones, SIGNATURE_VERSION},
        },
        spectral::{SPECTRUM_VERSION, Spectrum},
    },
    datasets::{Dataset, Group, ProbeSet},
    domain::{Digest, ModelName, Progress, Result, ensure},
};

impl Session {
    /// A stored fingerprint stands without its model, so a registered reference's files are not read.
    pub fn reference(&self, name: &ModelName, progress: &Progress) -> Result<(Digest, Arc<Fingerprint>)> {
        if let Some(digest) = self.reference_digest(name)?
            && let Some(fingerprint) = self.stored_fingerprint(digest)?
        {
            self.record(ModelRecord {
                model: name.clone(),
                digest,
                commit: None,
                outline: fingerprint.outline().clone(),
            });
            return Ok((digest, fingerprint));
        }
        let opened = self.open_reference(name, &progress.span(0.0, 0.7))?;
        Ok((opened.digest, self.fingerprint(&opened, &progress.span(0.7, 1.0))?))
    }

    fn stored_fingerprint(&self, digest: Digest) -> Result<Option<Arc<Fingerprint>>> {
        self.seed()?;
        if let Some(cached) = self.library.fingerprints.get(&self.key(digest)) {
            // The model may have been deleted since, and its fingerprint must then be stored anew.
            let stored = self.remembered(async |project| project.has_fingerprint(digest, FINGERPRINT_VERSION).await)?;
            return Ok(stored.then_some(cached));
        }
        let file = self.remembered(async |project| project.fingerprint(digest, FINGERPRINT_VERSION).await)?;
        file.map(|file| self.cache_fingerprint(digest, file)).transpose()
    }

    fn cache_fingerprint(&self, digest: Digest, file: Bytes) -> Result<Arc<Fingerprint>> {
        let fingerprint = Arc::new(Fingerprint::read(file)?);
        self.library.fingerprints.insert(self.key(digest), fingerprint.clone());
        Ok(fingerprint)
    }

    pub fn fingerprint(&self, opened: &Opened, progress: &Progress) -> Result<Arc<Fingerprint>> {
        if let Some(stored) = self.stored_fingerprint(opened.digest)? {
            return Ok(stored);
        }
        let progress = progress.named(format!("fingerprinting {}", opened.name));
        let computed = Fingerprint::compute(&opened.checkpoint, opened.digest, self.seed()?, &progress);
        let file = Bytes::from(computed.map_err(|error| error.about(&opened.name))?);
        opened.checkpoint.files().check_unchanged()?;
        self.remembered(async |project| {
            project.keep_fingerprint(opened.digest, FINGERPRINT_VERSION, file.clone()).await
        })?;
        self.cache_fingerprint(opened.digest, file)
    }

    /// The reference's side of the invariant signature, for one probe set.
    pub fn reference_zones(
        &self,
        name: &ModelName,
        digest: Digest,
        set: &ProbeSet,
        progress: &Progress,
    ) -> Result<ReferenceZones> {
        let file = self.derived(digest, &format!("zones {SIGNATURE_VERSION} {}", set.digest()?), || {
            let opened = self.open_reference(name, &progress.span(0.0, 0.05))?;
            ensure!(opened.digest == digest, ModelChanged, "{name} changed during the job; submit it again");
            let states = self.states(
                &opened,
                set.groups.iter().flat_map(Group::prompts),
                opened.checkpoint.spec.layers,
                &progress.span(0.05, 0.95),
            )?;
            ReferenceZones::compute(
                set,
                &states,
                &progress.span(0.95, 1.0).named(format!("finding the zones of {name}")),
            )
        });
        ReferenceZones::read(file?)
    }

    /// The spectrum of the output head: of all its rows, or of those of `tokens`.
    pub fn spectrum(
        &self,
        opened: &Opened,
        tokens: Option<&[usize]>,
        centre: bool,
        progress: &Progress,
    ) -> Result<Spectrum> {
        let key = format!("spectrum {SPECTRUM_VERSION} {}", Digest::of(serde_json::to_vec(&(tokens, centre))?));
        let file = self.derived(opened.digest, &key, || {
            let file = Spectrum::compute(&opened.checkpoint, tokens, centre, &progress.named("finding the spectrum"))?;
            opened.checkpoint.files().check_unchanged().map(|()| file)
        });
        Spectrum::read(file?)
    }

    fn derived(&self, digest: Digest, key: &str, compute: impl FnOnce() -> Result<Vec<u8>>) -> Result<Bytes> {
        if let Some(file) = self.remembered(async |project| project.derivation(digest, key).await)? {
            return Ok(file);
        }
        let file = compute()?;
        self.remembered(async |project| project.keep_derivation(digest, key, &file).await)?;
        Ok(file.into())
    }
}
