//! Nuisance energy: how much of the step from one group's meaning to another's falls outside the
//! first group's subspace.

use faer::{Mat, MatRef, Row};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::subspace::{Found, pca_basis};
use crate::{
    analysis::{
        algebra::{mean_row, principal_directions},
        statistics::{mean, ratio},
    },
    datasets::Group,
    domain::Result,
    engine::{Site, States},
};

/// Shares of `‖Δ‖²`, where Δ is the difference between two groups' centroids.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Energy {
    /// Outside the invariant subspace: `1 - ‖UᵀΔ‖² / ‖Δ‖²`.
    pub nuisance: f64,
    /// Outside the PCA subspace of equal rank.
    pub pca: f64,
    /// Inside the span of the discovery paraphrases.
    pub paraphrase_span: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PairEnergy {
    /// The group whose subspaces are used.
    pub from: String,
    pub to: String,
    /// Null where `reason` says why.
    pub energy: Option<Energy>,
    /// What a Δ in a random direction would give.
    pub chance: Option<Energy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SiteEnergy {
    /// Over the pairs that have a value.
    pub mean: Option<Energy>,
    pub chance: Option<Energy>,
    pub pairs: Vec<PairEnergy>,
}

impl Energy {
    /// From the share of Δ inside each of the three subspaces.
    fn inside([invariant, pca, paraphrase_span]: [f64; 3]) -> Self {
        Self { nuisance: 1.0 - invariant, pca: 1.0 - pca, paraphrase_span }
    }

    fn mean(all: impl Iterator<Item = Self> + Clone) -> Option<Self> {
        Some(Self {
            nuisance: mean(all.clone().map(|energy| energy.nuisance))?,
            pca: mean(all.clone().map(|energy| energy.pca))?,
            paraphrase_span: mean(all.map(|energy| energy.paraphrase_span))?,
        })
    }
}

/// The mean state of the anchor and its validation paraphrases.
fn centroid(group: &Group, states: &States, site: Site) -> Row<f64> {
    mean_row(states.matrix(std::iter::once(&group.anchor).chain(&group.validation.preserving), site).as_ref())
}

fn share_inside(step: &Row<f64>, basis: MatRef<'_, f64>) -> Option<f64> {
    ratio((step * basis).squared_norm_l2(), step.squared_norm_l2()).map(|share| share.min(1.0))
}

impl SiteEnergy {
    pub fn measure(groups: &[(&Group, &Found)], states: &States, site: Site, k: usize) -> Result<Self> {
        let centroids: Vec<_> = groups.iter().map(|(group, _)| centroid(group, states, site)).collect();
        let mut pairs = Vec::new();
        for (from, (group, found)) in groups.iter().enumerate().filter(|_| groups.len() > 1) {
            let bases: std::result::Result<[Mat<f64>; 3], &str> = match found {
                Ok(subspace) => {
                    let paraphrases =
                        principal_directions(states.matrix(&group.discovery.preserving, site).as_ref(), usize::MAX)?;
                    Ok([
                        subspace.basis(k).to_owned(),
                        pca_basis(group, states, site, subspace.basis(k).ncols())?,
                        paraphrases,
                    ])
                }
                Err(reason) => Err(reason),
            };
            for to in (0..groups.len()).filter(|&to| to != from) {
                let step = &centroids[from] - &centroids[to];
                let apart = step.squared_norm_l2() > 1e-12 * centroids[from].squared_norm_l2();
                let measured = bases.as_ref().map_err(|reason| *reason).and_then(|bases| {
                    let shares = bases.each_ref().map(|basis| share_inside(&step, basis.as_ref()));
                    let ([Some(a), Some(b), Some(c)], true) = (shares, apart) else {
                        return Err("the two groups have the same centroid here");
                    };
                    let chance = bases.each_ref().map(|basis| basis.ncols() as f64 / states.width as f64);
                    Ok((Energy::inside([a, b, c]), Energy::inside(chance)))
                });
                let (energy, chance) = measured.ok().unzip();
                let (from, to) = (group.name.clone(), groups[to].0.name.clone());
                pairs.push(PairEnergy { from, to, energy, chance, reason: measured.err().map(Into::into) });
            }
        }
        let (mean, chance) =
            (Energy::mean(pairs.iter().filter_map(|p| p.energy)), Energy::mean(pairs.iter().filter_map(|p| p.chance)));
        Ok(Self { mean, chance, pairs })
    }
}
