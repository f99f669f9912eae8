//! An attribution's result, put together from the evidence on each reference.

use std::collections::HashMap;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Claim, Inquiry, NeuronMatch, Relation, Search,
    calibration::Calibration,
    context::{Context, Lexicon},
    evidence::{LookCounts, SkippedLook},
    limits,
    lineage::{Member, Tracer},
    signature::Signature,
};
use crate::{
    checkpoint::Card,
    domain::{Depth, Digest, Error, Manifest, ModelName, Progress, Result},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    NoMatch,
    Inconclusive,
    Derived,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Suspect {
    pub model: ModelName,
    pub digest: Digest,
    pub files: Manifest,
    pub card: Card,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    /// The reference, as the caller named it.
    pub model: ModelName,
    /// What a registered reference was registered from.
    pub source: Option<ModelName>,
    pub digest: Option<Digest>,
    /// For an imported fingerprint, the digest of the model that it says it was made from.
    pub imported_from: Option<Digest>,
    /// What the reference declares of itself.
    pub card: Card,
    pub verdict: Verdict,
    /// Why the verdict is inconclusive.
    pub reason: Option<String>,
    /// Why the reference could not be read.
    pub error: Option<Error>,
    /// How often an unrelated suspect would reach this reference's best count somewhere in this search.
    pub false_match_rate: Option<f64>,
    /// For a `derived` reference: 0 for the same weights, and 1 where nothing of the suspect is explained.
    pub distance: Option<f64>,
    /// Null if the reference could not be read.
    pub neuron_match: Option<NeuronMatch>,
    pub looks: Vec<LookCounts>,
    pub skipped_looks: Vec<SkippedLook>,
    #[serde(flatten)]
    pub context: Context,
    /// Null at `quick`, and where `signature_error` says why.
    pub signature: Option<Signature>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_error: Option<Error>,
}

impl Candidate {
    /// A reference that is yet to be compared.
    pub fn named(model: ModelName) -> Self {
        Self {
            model,
            source: None,
            digest: None,
            imported_from: None,
            card: Card::default(),
            verdict: Verdict::Inconclusive,
            reason: None,
            error: None,
            false_match_rate: None,
            distance: None,
            neuron_match: None,
            looks: Vec::new(),
            skipped_looks: Vec::new(),
            context: Context::default(),
            signature: None,
            signature_error: None,
        }
    }

    pub fn unread(model: ModelName, error: Error) -> Self {
        Self { reason: Some(error.detail.clone()), error: Some(error), ..Self::named(model) }
    }

    pub fn best_count(&self) -> usize {
        self.looks.iter().map(|look| look.best).max().unwrap_or(0)
    }

    fn shares_embeddings(&self) -> bool {
        self.context.shares_embeddings()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Parent {
    pub model: ModelName,
    /// Of what could be traced. Task arithmetic gives its base a negative one.
    pub share: f64,
    /// As the parent declares it. It is no legal conclusion.
    pub license: Option<String>,
}

/// Where a part of one suspect layer came from.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LayerOrigin {
    pub model: ModelName,
    pub layer: usize,
    pub share: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Attribution {
    pub verdict: Verdict,
    /// The nearest of the references that the suspect is derived from; of a merge, the one with the largest share.
    pub parent: Option<ModelName>,
    /// Null if the verdict is inconclusive.
    pub relation: Option<Relation>,
    /// That of the first candidate.
    pub false_match_rate: Option<f64>,
    /// The parent, or all those of a merge.
    pub parents: Vec<Parent>,
    /// For each suspect layer, where it came from. Empty for a layer that no reference explains.
    pub layers: Vec<Vec<LayerOrigin>>,
    pub claims: Vec<Claim>,
    /// What this result does not show.
    pub limits: Vec<String>,
    pub suspect: Suspect,
    /// Nearest first.
    pub candidates: Vec<Candidate>,
    pub search: Search,
    pub calibration: Calibration,
}

impl Inquiry<'_> {
    /// Weighs the evidence. `candidates` name the references that were compared, in their order.
    pub fn judge(&self, candidates: &mut [Candidate]) -> Result<Calibration> {
        let (calibration, lexicon) = (Calibration::of(self.evidence.iter()), Lexicon::new(self.suspect)?);
        candidates.par_iter_mut().zip(&self.evidence).zip(self.references).try_for_each(
            |((candidate, evidence), reference)| {
                (candidate.verdict, candidate.reason) = evidence.weigh(&calibration);
                candidate.false_match_rate = Some(calibration.rate(evidence.best_count()));
                candidate.neuron_match = Some(evidence.neuron_match());
                (candidate.looks, candidate.skipped_looks) = (evidence.looks(), evidence.skipped.clone());
                candidate.context = lexicon.compare(reference)?;
                candidate.imported_from = Some(reference.model()).filter(|model| candidate.digest != Some(*model));
                Ok::<_, Error>(())
            },
        )?;
        Ok(calibration)
    }

    /// `candidates` are those that were judged, and then any that could not be read.
    pub fn conclude(
        &self,
        suspect: Suspect,
        mut candidates: Vec<Candidate>,
        calibration: Calibration,
        depth: Depth,
        progress: &Progress,
    ) -> Result<Attribution> {
        let members =
            self.references.iter().zip(&candidates).enumerate().map(|(index, (fingerprint, candidate))| Member {
                index,
                fingerprint,
                found: candidate.neuron_match.as_ref().filter(|_| candidate.verdict == Verdict::Derived),
            });
        let lineage = Tracer::trace(self.suspect, suspect.digest, &members.collect_vec(), progress)?;
        let old_parent =
            lineage.iter().flat_map(|lineage| &lineage.parents).any(|&(index, _)| !self.references[index].has_rows());
        let (mut parents, mut layers, mut shares) = (Vec::new(), Vec::new(), HashMap::new());
        if let Some(lineage) = &lineage {
            lineage.ranking.iter().for_each(|&(index, distance)| candidates[index].distance = Some(distance));
            for &(index, share) in &lineage.parents {
                let candidate = &mut candidates[index];
                if candidate.verdict == Verdict::NoMatch {
                    candidate.verdict = Verdict::Inconclusive;
                    candidate.reason = Some(format!(
                        "its weights fit as {:.0}% of the suspect's, though too few of its neurons are found",
                        100.0 * share
                    ));
                }
                shares.insert(candidate.model.clone(), share);
                parents.push(Parent { model: candidate.model.clone(), share, license: candidate.card.license.clone() });
            }
            let origin = |&(index, layer, share): &(usize, usize, f64)| LayerOrigin {
                model: candidates[index].model.clone(),
                layer,
                share,
            };
            layers = lineage.layers.iter().map(|origins| origins.iter().map(origin).collect()).collect();
        }
        let standing = |candidate: &Candidate| {
            let share = shares.get(&candidate.model).copied().unwrap_or(0.0).max(0.0);
            let nearness = candidate.distance.map_or(candidate.best_count() as f64, |distance| -distance);
            (candidate.verdict, share, candidate.distance.is_none() && candidate.shares_embeddings(), nearness)
        };
        candidates.sort_by(|a, b| standing(b).partial_cmp(&standing(a)).unwrap_or(std::cmp::Ordering::Equal));

        let first = candidates.first();
        let verdict = first.map_or(Verdict::Inconclusive, |candidate| candidate.verdict);
        let unrelated = if first.is_some_and(Candidate::shares_embeddings) {
            Relation::SharedEmbeddings
        } else {
            Relation::Unrelated
        };
        let mut result = Attribution {
            verdict,
            parent: first.filter(|_| verdict == Verdict::Derived).map(|candidate| candidate.model.clone()),
            relation: lineage.map(|lineage| lineage.relation).or((verdict == Verdict::NoMatch).then_some(unrelated)),
            false_match_rate: first.and_then(|candidate| candidate.false_match_rate),
            parents,
            layers,
            claims: Vec::new(),
            limits: Vec::new(),
            suspect,
            candidates,
            search: self.search,
            calibration,
        };
        result.limits = limits::of(&result, &self.suspect.spec, depth, old_parent);
        Ok(result)
    }
}
