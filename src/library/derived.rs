//! What is computed from a model's forward passes or its head: once, and then read from the store.

use bytes::Bytes;

use super::{Opened, Reference, Session};
use crate::{
    analysis::{
        attribution::{
            LIVE_PROMPTS, LIVE_VERSION, LiveResponses,
            signature::{ReferenceZones, SIGNATURE_VERSION},
        },
        spectral::{SPECTRUM_VERSION, Spectrum},
    },
    datasets::{Dataset, Group, ProbeSet},
    domain::{Digest, Progress, Result, ensure},
    engine::States,
};

pub(super) fn zones_key(set: &ProbeSet) -> Result<String> {
    Ok(format!("zones {SIGNATURE_VERSION} {}", set.digest()?))
}

/// What a GPU computed is kept apart, so that a job which reports f32 never rests on it.
pub(super) fn in_bf16(key: &str) -> String {
    format!("{key} bf16")
}

pub(super) fn live_key() -> String {
    format!("live {LIVE_VERSION}")
}

impl Session {
    /// Runs prompts through all of a reference's layers.
    fn run_reference<'a>(
        &self,
        reference: &Reference,
        prompts: impl IntoIterator<Item = &'a str>,
        progress: &Progress,
    ) -> Result<(Opened, States)> {
        let name = &reference.name;
        ensure!(
            reference.fingerprint.model() == reference.digest,
            ModelNotFound,
            "{name} was imported without this, and has no weights to run"
        );
        let opened = self.open_reference(name, &progress.span(0.0, 0.05))?;
        ensure!(opened.digest == reference.digest, ModelChanged, "{name} changed during the job; submit it again");
        let states = self.states(&opened, prompts, opened.checkpoint.spec.layers, &progress.span(0.05, 1.0))?;
        Ok((opened, states))
    }

    /// The reference's side of the invariant signature, for one probe set.
    pub fn reference_zones(
        &self,
        reference: &Reference,
        set: &ProbeSet,
        progress: &Progress,
    ) -> Result<ReferenceZones> {
        let file = self.derived_by_running(reference.digest, &zones_key(set)?, || {
            let (_, states) =
                self.run_reference(reference, set.groups.iter().flat_map(Group::prompts), &progress.span(0.0, 0.95))?;
            ReferenceZones::compute(
                set,
                &states,
                &progress.span(0.95, 1.0).named(format!("finding the zones of {}", reference.name)),
            )
        });
        ReferenceZones::read(file?, reference.fingerprint.outline(), set)
    }

    /// The reference's side of the live look.
    pub fn live_responses(&self, reference: &Reference, progress: &Progress) -> Result<LiveResponses> {
        let file = self.derived_by_running(reference.digest, &live_key(), || {
            let (opened, states) = self.run_reference(reference, LIVE_PROMPTS.iter().copied(), progress)?;
            LiveResponses::compute(&reference.fingerprint, &states, opened.checkpoint.spec.norm)
        });
        LiveResponses::read(file?, &reference.fingerprint)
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
            let file = Spectrum::compute(
                &opened.checkpoint,
                &self.compute(),
                tokens,
                centre,
                &progress.named("finding the spectrum"),
            )?;
            opened.checkpoint.files().check_unchanged().map(|()| file)
        });
        Spectrum::read(file?)
    }

    fn derived_by_running(
        &self,
        digest: Digest,
        key: &str,
        compute: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Bytes> {
        if !self.library.compute.is_gpu() {
            return self.derived(digest, key, compute);
        }
        let finer = self.remembered(async |project| project.derivation(digest, key).await)?;
        finer.map_or_else(|| self.derived(digest, &in_bf16(key), compute), Ok)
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
