//! From counts to a verdict.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    NeuronMatch, Search,
    neuron_match::{ABOVE_CHANCE, SAMPLED_NEURONS},
    signature::Signature,
};
use crate::domain::{Digest, Error, ModelName};

/// A layer pair with this count shares weights.
const DERIVED: usize = 24;

/// With fewer shared words, finding nothing proves nothing.
const WORDS_TO_CLEAR: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    NoMatch,
    Inconclusive,
    Derived,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    /// The same files.
    Identical,
    Unrelated,
}

/// What the search found on one reference.
pub struct Evidence {
    pub neuron_match: NeuronMatch,
    /// For each suspect layer, its distinct usable neurons, counted up to 64.
    pub suspect_neurons: Vec<usize>,
    /// The most of the suspect's neurons that so wide a reference could have supplied, as a share.
    pub reach: f64,
}

/// Whether most layers that have any neurons have enough. Empty layers hold nothing to inherit.
fn enough_neurons(by_layer: impl Iterator<Item = usize> + Clone) -> bool {
    let (full, live) = (
        by_layer.clone().filter(|&count| count >= SAMPLED_NEURONS).count(),
        by_layer.filter(|&count| count > 1).count(),
    );
    full > 0 && 2 * full >= live
}

impl Evidence {
    /// The verdict, and why it is inconclusive if it is.
    fn weigh(&self) -> (Verdict, Option<String>) {
        let NeuronMatch { best_pair, words, neurons, .. } = &self.neuron_match;
        let doubt = if *best_pair >= DERIVED {
            return (Verdict::Derived, None);
        } else if *best_pair >= ABOVE_CHANCE {
            format!(
                "{best_pair} of {SAMPLED_NEURONS} neurons agree in the best layer pair: more than unrelated models share, but short of {DERIVED}"
            )
        } else if words.len() < WORDS_TO_CLEAR {
            format!(
                "the tokenizers share only {} of the drawn words, and ruling out descent takes {WORDS_TO_CLEAR}",
                words.len()
            )
        } else if !enough_neurons(neurons.iter().map(Vec::len)) {
            format!("too few of the reference's layers have {SAMPLED_NEURONS} usable neurons")
        } else if !enough_neurons(self.suspect_neurons.iter().copied()) {
            format!("too few of the suspect's layers have {SAMPLED_NEURONS} usable neurons")
        } else {
            return (Verdict::NoMatch, None);
        };
        (Verdict::Inconclusive, Some(doubt))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    /// The reference, as the caller named it.
    pub model: ModelName,
    pub digest: Option<Digest>,
    pub verdict: Verdict,
    /// Why the verdict is inconclusive.
    pub reason: Option<String>,
    /// Why the reference could not be read.
    pub error: Option<Error>,
    /// Null if the reference could not be read.
    pub neuron_match: Option<NeuronMatch>,
    /// Null at `quick`, and where `signature_error` says why.
    pub signature: Option<Signature>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_error: Option<Error>,
    #[serde(skip)]
    reach: f64,
}

impl Candidate {
    pub fn compared(model: ModelName, digest: Digest, evidence: Evidence) -> Self {
        let (verdict, reason) = evidence.weigh();
        let neuron_match = Some(evidence.neuron_match);
        Self {
            model,
            digest: Some(digest),
            verdict,
            reason,
            error: None,
            neuron_match,
            signature: None,
            signature_error: None,
            reach: evidence.reach,
        }
    }

    pub fn unread(model: ModelName, error: Error) -> Self {
        let (verdict, reason) = (Verdict::Inconclusive, Some(error.detail.clone()));
        Self {
            model,
            digest: None,
            verdict,
            reason,
            error: Some(error),
            neuron_match: None,
            signature: None,
            signature_error: None,
            reach: 0.0,
        }
    }

    /// How much of the suspect the reference explains, and how exactly.
    fn nearness(&self) -> f64 {
        self.neuron_match.as_ref().map_or(0.0, |found| {
            let mapped = found.layer_map.iter().flatten().count() as f64 / found.layer_map.len() as f64;
            found.likeness.map_or(found.score * 1e-3, |likeness| mapped * self.reach * likeness)
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Attribution {
    pub verdict: Verdict,
    /// The nearest of the references that the suspect is derived from.
    pub parent: Option<ModelName>,
    /// Null where it is not known.
    pub relation: Option<Relation>,
    /// Nearest first.
    pub candidates: Vec<Candidate>,
    pub search: Search,
}

impl Attribution {
    pub fn new(suspect: Digest, mut candidates: Vec<Candidate>, search: Search) -> Self {
        let standing = |candidate: &Candidate| (candidate.verdict, candidate.digest == Some(suspect));
        candidates.sort_by(|a, b| standing(b).cmp(&standing(a)).then(b.nearness().total_cmp(&a.nearness())));
        let (verdict, identical) = candidates.first().map_or((Verdict::Inconclusive, false), standing);
        let relation = if identical {
            Some(Relation::Identical)
        } else {
            (verdict == Verdict::NoMatch).then_some(Relation::Unrelated)
        };
        Self {
            verdict,
            parent: (verdict == Verdict::Derived).then(|| candidates[0].model.clone()),
            relation,
            candidates,
            search,
        }
    }
}
