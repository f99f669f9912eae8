//! How much more a change of meaning moves a state than a change of wording does.

use faer::MatRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Subspace;
use crate::{
    analysis::{algebra::select_rows, statistics::ratio},
    datasets::{Difficulty, Group},
    domain::Result,
    engine::{Site, States},
};

const FOLDS: usize = 5;

/// `mean ‖Uᵀ(z_changing - z_anchor)‖² / mean ‖Uᵀ(z_preserving - z_anchor)‖²`. Null where there are
/// no such prompts, or the preserving ones do not move.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Selectivity {
    pub all: Option<f64>,
    pub easy: Option<f64>,
    pub hard: Option<f64>,
}

impl Selectivity {
    /// On the validation split. With no basis, in the full space.
    pub fn held_out(group: &Group, states: &States, site: Site, basis: Option<MatRef<'_, f64>>) -> Self {
        let mean_energy = |prompts: Vec<&str>| {
            let shifts = states.shifts(&group.anchor, &prompts, site);
            basis.map_or_else(|| shifts.squared_norm_l2(), |basis| (&shifts * basis).squared_norm_l2())
                / prompts.len() as f64
        };
        let held_out = &group.validation;
        let wording = mean_energy(held_out.preserving.iter().map(String::as_str).collect());
        let of = |prompts| ratio(mean_energy(prompts), wording);
        Self {
            all: of(held_out.changing.iter().map(String::as_str).collect()),
            easy: of(held_out.changing_of(Difficulty::Easy)),
            hard: of(held_out.changing_of(Difficulty::Hard)),
        }
    }
}

/// Selectivity by cross-validation inside the discovery split, so that it can choose a zone and
/// leave the validation split unseen. It needs three prompts of each role.
pub fn cross_validated(group: &Group, states: &States, site: Site, ridge: f64, k: usize) -> Result<Option<f64>> {
    let roles = [&group.discovery.preserving, &group.discovery.changing]
        .map(|prompts| states.shifts(&group.anchor, prompts, site));
    if roles.iter().any(|shifts| shifts.nrows() < 3) {
        return Ok(None);
    }
    // Every fold lies in the span of the shifts, so it is solved in their few coordinates there.
    let coordinates = faer::concat![[roles[0]], [roles[1]]].transpose().qr().thin_R().transpose().to_owned();
    let (roles, ridge) =
        (coordinates.split_at_row(roles[0].nrows()), ridge * coordinates.ncols() as f64 / states.width as f64);
    let (roles, mut energy) = ([roles.0, roles.1], [0.0; 2]);
    for fold in 0..FOLDS {
        let part = |held_out: bool| {
            roles.each_ref().map(|shifts| {
                select_rows(
                    shifts.as_ref(),
                    &(0..shifts.nrows()).filter(|row| (row % FOLDS == fold) == held_out).collect_vec(),
                )
            })
        };
        let [preserving, changing] = part(false);
        let Ok(subspace) = Subspace::solve(preserving.as_ref(), changing.as_ref(), ridge, k)? else { return Ok(None) };
        for (total, shifts) in energy.iter_mut().zip(part(true)) {
            *total += (shifts * subspace.basis(k)).squared_norm_l2();
        }
    }
    Ok(ratio(energy[1] / roles[1].nrows() as f64, energy[0] / roles[0].nrows() as f64))
}
