//! Which reference a suspect descends from.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Reported, Request};
use crate::{
    analysis::attribution::{
        Attribution, Candidate, Fingerprint, compare,
        signature::{Alignment, Cosines, vote},
    },
    datasets::ProbeSet,
    domain::{Artifact, Depth, Digest, JobKind, Label, Lane, ModelName, Progress, Result, ensure},
    engine::States,
    library::{Opened, Session},
};

const MAX_REFERENCES: usize = 5000;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AttributionRequest {
    pub suspect: ModelName,
    /// By default, every model registered as a reference when the job is submitted.
    pub against: Option<Vec<ModelName>>,
    #[serde(default)]
    pub depth: Depth,
    /// The prompts of the signature at `full`: a stored set's id or name.
    pub probe_set: Option<String>,
    pub label: Option<Label>,
}

struct Reference {
    name: ModelName,
    digest: Digest,
    fingerprint: Arc<Fingerprint>,
}

impl Request for AttributionRequest {
    const KIND: JobKind = JobKind::Attribution;
    type Output = Reported<Attribution>;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn lane(&self) -> Lane {
        self.depth.lane()
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        session.admit(&self.suspect)?;
        let named = self.against.is_some();
        let against = self.against.take().map_or_else(|| session.references(), Ok)?.into_iter().unique().collect_vec();
        ensure!(
            !against.is_empty(),
            EmptyLibrary,
            "there is nothing to compare against: name references with `against`, or register some with POST /v1/models and \"reference\": true"
        );
        ensure!(
            against.len() <= MAX_REFERENCES,
            TooLarge,
            "there are {} references, and the limit is {MAX_REFERENCES}",
            against.len()
        );
        against.iter().filter(|_| named).try_for_each(|name| session.admit(name))?;
        self.against = Some(against);
        if self.probe_set.is_some() {
            session.dataset::<ProbeSet>(self.probe_set.as_deref())?;
        }
        Ok(())
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let (weights, against) =
            (progress.span(0.0, if self.depth == Depth::Full { 0.4 } else { 1.0 }), self.against.unwrap_or_default());
        let suspect = session.open(&self.suspect, &weights.span(0.0, 0.25))?;
        suspect.checkpoint.vocabulary().map_err(|error| error.about(&self.suspect))?;

        let (mut references, mut unread) = (Vec::new(), Vec::new());
        for (index, name) in against.iter().cloned().enumerate() {
            match session.reference(&name, &weights.span(0.25, 0.6).part(index, against.len())) {
                Ok((digest, fingerprint)) => references.push(Reference { name, digest, fingerprint }),
                Err(error) if error.stops_the_job() => return Err(error),
                Err(error) => unread.push(Candidate::unread(name, error)),
            }
        }
        let fingerprints = references.iter().map(|reference| &*reference.fingerprint).collect_vec();
        let (evidence, search) =
            compare(&suspect.checkpoint, &fingerprints, self.depth, &weights.span(0.6, 1.0).named("matching neurons"))?;
        let compared = references.iter().zip(evidence);
        let mut candidates = compared
            .map(|(reference, evidence)| Candidate::compared(reference.name.clone(), reference.digest, evidence))
            .collect_vec();

        if self.depth == Depth::Full && !references.is_empty() {
            let set = session.dataset::<ProbeSet>(self.probe_set.as_deref())?;
            add_signatures(session, &suspect, &references, &mut candidates, &set, &progress.span(0.4, 1.0))?;
        }
        suspect.checkpoint.files().check_unchanged()?;
        candidates.extend(unread);
        Ok((
            Reported::new(Attribution::new(suspect.digest, candidates, search), session, json!({"depth": self.depth})),
            Vec::new(),
        ))
    }
}

/// The verdict does not rest on the signature, so a model that cannot be run only goes without one.
fn add_signatures(
    session: &Session,
    suspect: &Opened,
    references: &[Reference],
    candidates: &mut [Candidate],
    set: &ProbeSet,
    progress: &Progress,
) -> Result<()> {
    let (prompts, parts) = (set.groups.iter().flat_map(|group| group.validation.prompts()), references.len() + 1);
    let states = session.states(suspect, prompts, suspect.checkpoint.spec.layers, &progress.part(0, parts));
    let (mut voting, mut cosines) = (Vec::new(), Vec::new());
    for (index, (reference, candidate)) in references.iter().zip(candidates).enumerate() {
        let measure = |states: &States| -> Result<Cosines> {
            let progress = progress.part(index + 1, parts);
            let zones = session.reference_zones(&reference.name, reference.digest, set, &progress)?;
            progress.named(format!("aligning with {}", reference.name)).at(1.0)?;
            let layer_map = candidate.neuron_match.as_ref().map_or(&[][..], |found| &found.layer_map);
            zones.cosines(set, states, &Alignment::fit(&suspect.checkpoint, &reference.fingerprint, layer_map)?)
        };
        match states.as_ref().map_err(Clone::clone).and_then(measure) {
            Ok(measured) => {
                cosines.push(measured);
                voting.push(candidate);
            }
            Err(error) if error.stops_the_job() => return Err(error),
            Err(error) => candidate.signature_error = Some(error),
        }
    }
    for (candidate, signature) in voting.into_iter().zip(vote(set, &cosines)) {
        candidate.signature = Some(signature);
    }
    Ok(())
}
