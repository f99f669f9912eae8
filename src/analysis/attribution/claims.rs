//! What is said of a suspect's base, against the evidence.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Attribution, Candidate, Verdict};
use crate::domain::ModelName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Claimant {
    /// As `claimed_base`.
    Request,
    /// Or an adapter's config, or a GGUF's metadata.
    ModelCard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ClaimStatus {
    Confirmed,
    Contradicted,
    NotChecked,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Claim {
    /// As it was claimed.
    pub base: String,
    pub claimed_by: Claimant,
    pub status: ClaimStatus,
    /// The reference that the claim was checked with.
    pub reference: Option<ModelName>,
    pub reason: String,
}

impl Attribution {
    /// `requested` is `claimed_base`, with the reference that stands for it.
    pub fn check_claims(&mut self, requested: Option<(&ModelName, &ModelName)>) {
        let named = |reference: &ModelName| self.candidates.iter().find(|candidate| candidate.model == *reference);
        let known_as = |id: &str| {
            let own = self
                .candidates
                .iter()
                .find(|candidate| candidate.source.iter().chain([&candidate.model]).any(|name| name.goes_by(id)));
            own.or_else(|| named(requested.filter(|(base, _)| base.goes_by(id))?.1))
        };
        let declared = self.suspect.card.base_models.iter().map(|id| (id.clone(), Claimant::ModelCard, known_as(id)));
        let requested = requested.map(|(base, reference)| (base.to_string(), Claimant::Request, named(reference)));
        let claims = requested.into_iter().chain(declared).map(|(base, claimed_by, candidate)| {
            let (status, reason) = self.judge(candidate);
            Claim { base, claimed_by, status, reference: candidate.map(|candidate| candidate.model.clone()), reason }
        });
        self.claims = claims.collect();
    }

    fn judge(&self, claimed: Option<&Candidate>) -> (ClaimStatus, String) {
        let Some(claimed) = claimed else {
            return (
                ClaimStatus::NotChecked,
                "no reference has that name or source; name it as claimed_base to have it compared".into(),
            );
        };
        let other = self.parent.as_ref().filter(|_| self.parents.iter().all(|parent| parent.model != claimed.model));
        match (claimed.verdict, other) {
            (Verdict::Derived, None) => (ClaimStatus::Confirmed, "the suspect shares its weights".into()),
            (Verdict::Derived, Some(parent)) => (
                ClaimStatus::Confirmed,
                format!("the suspect shares its weights, though {parent} is a nearer relative"),
            ),
            (Verdict::NoMatch, None) => (ClaimStatus::Contradicted, "none of its layers is in the suspect".into()),
            (Verdict::NoMatch, Some(parent)) => (
                ClaimStatus::Contradicted,
                format!("none of its layers is in the suspect, which shares weights with {parent}"),
            ),
            (Verdict::Inconclusive, _) => (ClaimStatus::NotChecked, claimed.reason.clone().unwrap_or_default()),
        }
    }
}
