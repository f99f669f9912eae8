//! What a sweep varies, and the limits on it.

use faer::{Mat, MatRef};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    datasets::{Group, ProbeSet},
    domain::{Result, ensure, fail},
};

/// The limit is by layer so that it can be checked before the model is fetched. The default grid has 580.
const MAX_PATCHES_A_LAYER: usize = 50_000;
const MAX_CELLS_A_LAYER: usize = 5_000;
const MAX_LIST: usize = 1024;
const MAX_ALPHA: f64 = 1000.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Component {
    /// `α · UUᵀ(z_donor - z_anchor)`.
    Invariant,
    /// `α · (I - UUᵀ)(z_donor - z_anchor)`.
    Nuisance,
}

impl Component {
    /// This component of each row, with `basis` as U.
    pub fn of(self, rows: &Mat<f64>, basis: MatRef<'_, f64>) -> Mat<f64> {
        let invariant = rows * basis * basis.transpose();
        if self == Self::Invariant { invariant } else { rows - invariant }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Donor {
    /// The group's held-out paraphrases.
    Preserving,
    /// Its held-out changes of meaning.
    Changing,
    /// The anchors of every other group of the set.
    Between,
}

impl Donor {
    pub fn prompts<'a>(self, group: &'a Group, set: &'a ProbeSet) -> Vec<&'a str> {
        match self {
            Self::Preserving => group.validation.preserving.iter().map(String::as_str).collect(),
            Self::Changing => group.validation.changing.iter().map(String::as_str).collect(),
            Self::Between => {
                set.groups.iter().filter(|other| other.name != group.name).map(|other| other.anchor.as_str()).collect()
            }
        }
    }
}

/// Whose U a swap uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Basis {
    Discovered,
    Pca,
    Random,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grid {
    /// Null for every layer.
    pub layers: Option<Vec<usize>>,
    pub components: Vec<Component>,
    pub donors: Vec<Donor>,
    pub ks: Vec<usize>,
    pub alphas: Vec<f64>,
    pub controls: bool,
    /// Of the random control.
    pub seed: u64,
}

impl Grid {
    /// Drops repeats, and refuses what is empty, out of range or too large.
    pub fn checked(self, groups: &[&Group], set: &ProbeSet) -> Result<Self> {
        let layers = self.layers.as_ref().map_or(1, Vec::len);
        for (name, length) in [
            ("layers", layers),
            ("components", self.components.len()),
            ("donors", self.donors.len()),
            ("ks", self.ks.len()),
            ("alphas", self.alphas.len()),
        ] {
            ensure!(length > 0, InvalidRequest, "{name} is empty; leave it out for the default");
            ensure!(length <= MAX_LIST, TooLarge, "{name} has {length} values, and the limit is {MAX_LIST}");
        }
        ensure!(!self.ks.contains(&0), InvalidRequest, "every k must be at least 1");
        ensure!(
            self.alphas.iter().all(|alpha| alpha.abs() <= MAX_ALPHA),
            InvalidRequest,
            "every alpha must lie between -{MAX_ALPHA} and {MAX_ALPHA}"
        );
        ensure!(
            set.groups.len() > 1 || !self.donors.contains(&Donor::Between),
            InvalidRequest,
            "the donor `between` needs a probe set of two groups or more"
        );
        let grid = Self {
            layers: self.layers.map(|layers| layers.into_iter().sorted().dedup().collect()),
            components: self.components.into_iter().unique().collect(),
            donors: self.donors.into_iter().unique().collect(),
            ks: self.ks.into_iter().unique().collect(),
            alphas: self.alphas.into_iter().unique_by(|alpha| (alpha + 0.0).to_bits()).collect(),
            ..self
        };
        let settings = grid.bases().len() * grid.components.len() * grid.ks.len() * grid.alphas.len();
        let donors: usize =
            groups.iter().cartesian_product(&grid.donors).map(|(group, donor)| donor.prompts(group, set).len()).sum();
        let (patches, cells) = (settings * donors, settings * groups.len() * grid.donors.len());
        ensure!(
            patches <= MAX_PATCHES_A_LAYER && cells <= MAX_CELLS_A_LAYER,
            TooLarge,
            "the grid has {cells} cells and {patches} patches a layer, and the limits are {MAX_CELLS_A_LAYER} and {MAX_PATCHES_A_LAYER}; split it into several sweeps"
        );
        Ok(grid)
    }

    pub fn layers_of(&self, depth: usize) -> Result<Vec<usize>> {
        if let Some(layer) = self.layers.iter().flatten().find(|&&layer| layer >= depth) {
            fail!(InvalidRequest, "there is no layer {layer}; the model has layers 0 to {}", depth - 1);
        }
        Ok(self.layers.clone().unwrap_or_else(|| (0..depth).collect()))
    }

    pub fn bases(&self) -> &'static [Basis] {
        if self.controls { &[Basis::Discovered, Basis::Pca, Basis::Random] } else { &[Basis::Discovered] }
    }
}
