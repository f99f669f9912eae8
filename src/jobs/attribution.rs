//! Which reference a suspect descends from.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Reported, Request};
use crate::{
    analysis::attribution::{
        Attribution, Candidate, Inquiry, LIVE_PROMPTS, Look, Suspect,
        signature::{Alignment, Cosines, vote},
    },
    datasets::ProbeSet,
    domain::{Artifact, Depth, JobKind, Label, Lane, ModelName, Progress, Result, ensure},
    engine::States,
    library::{Opened, Reference, Session},
    report::bill_of_materials,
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
    /// What the suspect is said to descend from. It is compared too, and the claim is checked.
    pub claimed_base: Option<ModelName>,
    pub label: Option<Label>,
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
            !against.is_empty() || self.claimed_base.is_some(),
            EmptyLibrary,
            "there is nothing to compare against: name references with `against`, or register some with POST /v1/models and \"reference\": true"
        );
        ensure!(
            against.len() <= MAX_REFERENCES,
            TooLarge,
            "there are {} references, and the limit is {MAX_REFERENCES}",
            against.len()
        );
        against.iter().filter(|_| named).chain(&self.claimed_base).try_for_each(|name| session.admit(name))?;
        self.against = Some(against);
        if self.probe_set.is_some() {
            session.dataset::<ProbeSet>(self.probe_set.as_deref())?;
        }
        Ok(())
    }

    fn models(&self) -> Vec<&ModelName> {
        vec![&self.suspect]
    }

    fn references(&self) -> Vec<&ModelName> {
        self.against.iter().flatten().chain(&self.claimed_base).unique().collect()
    }

    fn reading_share(&self) -> f64 {
        if self.depth == Depth::Full { 0.2 } else { 0.6 }
    }

    fn is_whole(result: &Self::Output) -> bool {
        let mut candidates = result.findings.candidates.iter();
        candidates.all(|candidate| candidate.signature_error.is_none() && candidate.skipped_looks.is_empty())
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let (full, against) = (self.depth == Depth::Full, self.against.unwrap_or_default());
        let (suspect, compute) = (session.model(&self.suspect)?, session.compute());
        suspect.checkpoint.vocabulary().map_err(|error| error.about(&self.suspect))?;

        let (mut references, mut unread, mut stands_for_claim) =
            (Vec::<Reference>::new(), Vec::new(), self.claimed_base.clone());
        for (index, (name, read)) in session.gathered_references().into_iter().enumerate() {
            match read {
                // The claimed base may be one of the references under another name.
                Ok(claimed)
                    if index >= against.len()
                        && let Some(same) = references.iter().find(|other| other.digest == claimed.digest) =>
                {
                    stands_for_claim = Some(same.name.clone())
                }
                Ok(reference) => references.push(reference),
                Err(error) => unread.push(Candidate::unread(name, error)),
            }
        }
        let fingerprints = references.iter().map(|reference| &*reference.fingerprint).collect_vec();
        let mut inquiry = Inquiry::open(
            &suspect.checkpoint,
            &fingerprints,
            self.depth,
            &compute,
            &progress.span(0.0, if full { 0.2 } else { 1.0 }).named("matching neurons"),
        )?;
        if full {
            look_again(session, &suspect, &references, &mut inquiry, &progress.span(0.2, 0.45))?;
        }
        let candidate = |Reference { name, digest, source, card, .. }: &Reference| Candidate {
            digest: Some(*digest),
            source: source.clone(),
            card: card.clone(),
            ..Candidate::named(name.clone())
        };
        let mut candidates = references.iter().map(candidate).collect_vec();
        let calibration = inquiry.judge(&mut candidates)?;
        if full && !references.is_empty() {
            let set = session.dataset::<ProbeSet>(self.probe_set.as_deref())?;
            add_signatures(session, &suspect, &references, &mut candidates, &set, &progress.span(0.45, 1.0))?;
        }
        candidates.extend(unread);

        let about = Suspect {
            model: self.suspect,
            digest: suspect.digest,
            files: suspect.manifest.clone(),
            card: session.declared(&suspect)?.1,
        };
        let mut result = inquiry.conclude(
            about,
            candidates,
            calibration,
            self.depth,
            &progress.span(1.0, 1.0).named("tracing the lineage"),
        )?;
        result.check_claims(self.claimed_base.as_ref().zip(stands_for_claim.as_ref()));
        suspect.checkpoint.files().check_unchanged()?;
        if let Some(relation) = result.relation {
            let parents = result
                .candidates
                .iter()
                .filter(|candidate| result.parents.iter().any(|parent| parent.model == candidate.model));
            session.note_descent(
                suspect.digest,
                &parents.filter_map(|parent| parent.digest).collect_vec(),
                relation,
            )?;
        }
        let lineage = Artifact {
            name: "lineage.cdx.json".into(),
            bytes: serde_json::to_vec_pretty(&bill_of_materials(&result))?,
        };
        Ok((Reported::new(result, session, json!({"depth": self.depth})), vec![lineage]))
    }
}

/// The looks of `full`, at the references that the first did not settle. A model that cannot be run goes without the last.
fn look_again(
    session: &Session,
    suspect: &Opened,
    references: &[Reference],
    inquiry: &mut Inquiry<'_>,
    progress: &Progress,
) -> Result<()> {
    inquiry.look_for_grafts(&progress.span(0.0, 0.2))?;
    inquiry.look_by_head(&progress.span(0.2, 0.4))?;
    let (open, mut live) = (inquiry.open_references(Look::Live), Vec::new());
    if open.is_empty() {
        return Ok(());
    }
    let states =
        session.states(suspect, LIVE_PROMPTS.iter().copied(), suspect.checkpoint.spec.layers, &progress.span(0.4, 0.6));
    for (done, &index) in open.iter().enumerate() {
        let progress = progress.span(0.6, 0.8).part(done, open.len());
        match states.as_ref().map_err(Clone::clone).and_then(|_| session.live_responses(&references[index], &progress))
        {
            Ok(responses) => live.push((index, responses)),
            Err(error) if error.stops_the_job() => return Err(error),
            Err(error) => inquiry.skip(Look::Live, index, error),
        }
    }
    states.map_or(Ok(()), |states| inquiry.look_live(&states, &live, &progress.span(0.8, 1.0)))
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
            let zones = session.reference_zones(reference, set, &progress)?;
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
