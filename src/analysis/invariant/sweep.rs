//! Intervention sweeps: swap one component of the anchor's state for a donor's, and run on.

use std::collections::HashMap;

use faer::{Mat, Scale};
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use super::sweep_grid::Basis;
use super::{Component, Donor, Grid, GroupZones, ZoneSettings, pca_basis, sweep_summary::Summary};
use crate::{
    analysis::{
        algebra::{gaussian, generator, orthonormal},
        statistics::{mean, mean_interval},
    },
    checkpoint::Tokenizer,
    datasets::{Group, ProbeSet},
    domain::{Progress, Result, Rows},
    engine::{Batch, Effects, Model, Pass, Patched, RowId, Site, States, Watch, runs_within},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Sweep {
    pub cells: Vec<Cell>,
    pub summary: Summary,
    /// The same grid with other subspaces of equal rank. Null unless asked for.
    pub controls: Option<Controls>,
    pub groups: Vec<SweptGroup>,
    /// Layers at which a group has no subspace to swap.
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Controls {
    pub pca: Control,
    pub random: Control,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Control {
    pub cells: Vec<Cell>,
    pub summary: Summary,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SweptGroup {
    pub name: String,
    pub anchor: String,
    pub zone: Vec<usize>,
    /// For each kind of donor, its prompts in the order of a cell's `donor_kl` and `donor_mse`.
    pub donors: std::collections::BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Skipped {
    pub group: String,
    pub layer: usize,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cell {
    pub group: String,
    pub layer: usize,
    pub component: Component,
    pub donor: Donor,
    pub k: usize,
    /// k, capped at the rank.
    pub k_used: usize,
    pub alpha: f64,
    #[serde(flatten)]
    pub effect: Effect,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Effect {
    /// `KL(base ‖ patched)` of the next token, averaged over the donors.
    pub kl: f64,
    /// The mean squared change of the raw logits, averaged over the donors.
    pub mse: f64,
    /// Student's 95% interval over the donors, cut at 0. Null for one donor.
    pub kl_interval: Option<[f64; 2]>,
    pub mse_interval: Option<[f64; 2]>,
    pub donor_kl: Vec<f64>,
    pub donor_mse: Vec<f64>,
    pub top_tokens: Vec<TokenChange>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenChange {
    pub id: u32,
    pub token: String,
    pub base: f32,
    /// Averaged over the donors.
    pub patched: f32,
}

/// The patches of one cell: one for each donor.
#[derive(Clone, Copy)]
struct Swap {
    layer: usize,
    basis: Basis,
    k_used: usize,
    component: Component,
    donor: Donor,
    alpha: f64,
}

pub struct Sweeper<'a> {
    pub model: &'a Model,
    pub set: &'a ProbeSet,
    pub states: &'a States,
    pub settings: ZoneSettings,
    pub grid: &'a Grid,
}

impl Sweeper<'_> {
    pub fn run(&self, groups: &[&Group], progress: &Progress) -> Result<Sweep> {
        let layers = self.grid.layers_of(self.states.layers)?;
        let keep = self.grid.ks.iter().copied().max().unwrap_or(self.settings.k);
        let (mut cells, mut swept, mut skipped) = (HashMap::<Basis, Vec<Cell>>::new(), Vec::new(), Vec::new());
        for (index, group) in groups.iter().enumerate() {
            let progress = progress.part(index, groups.len()).named(format!("patching {}", group.name));
            let zones = GroupZones::find(group, self.states, self.settings, keep, false, &progress)?;
            for (basis, cell) in self.sweep_group(&zones, &layers, &progress)? {
                cells.entry(basis).or_default().push(cell);
            }
            let reasons = layers.iter().filter_map(|&layer| Some((layer, *zones.subspaces[layer].as_ref().err()?)));
            skipped.extend(reasons.map(|(layer, reason)| Skipped {
                group: group.name.clone(),
                layer,
                reason: reason.into(),
            }));
            let donors = self
                .grid
                .donors
                .iter()
                .map(|donor| (donor.to_string(), donor.prompts(group, self.set).into_iter().map_into().collect()));
            swept.push(SweptGroup {
                name: group.name.clone(),
                anchor: group.anchor.clone(),
                zone: zones.zone(),
                donors: donors.collect(),
            });
        }
        let mut take = |basis| {
            let cells = cells.remove(&basis).unwrap_or_default();
            Control { summary: Summary::of(&cells, &swept), cells }
        };
        let Control { cells, summary } = take(Basis::Discovered);
        let controls = self.grid.controls.then(|| Controls { pca: take(Basis::Pca), random: take(Basis::Random) });
        Ok(Sweep { cells, summary, controls, groups: swept, skipped })
    }

    fn sweep_group(&self, zones: &GroupZones<'_>, layers: &[usize], progress: &Progress) -> Result<Vec<(Basis, Cell)>> {
        let grid = self.grid;
        // Several k can come to one rank, and then share their swaps.
        let (mut swaps, mut wanted, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for (&layer, &basis, &component, &donor, &k, &alpha) in
            iproduct!(layers, grid.bases(), &grid.components, &grid.donors, &grid.ks, &grid.alphas)
        {
            let Ok(subspace) = &zones.subspaces[layer] else { continue };
            let k_used = k.min(subspace.rank());
            let index = *known.entry((layer, basis, component, donor, k_used, alpha.to_bits())).or_insert_with(|| {
                swaps.push(Swap { layer, basis, k_used, component, donor, alpha });
                swaps.len() - 1
            });
            wanted.push((index, k));
        }
        let patches = |swap: &Swap| swap.donor.prompts(zones.group, self.set).len();
        let batches = runs_within(&swaps, patches, self.model.patch_rows());
        // A patch costs the layers after its own, and about ten more for the head.
        let cost = |swaps: &[Swap]| {
            swaps.iter().map(|swap| patches(swap) * (self.states.layers - swap.layer + 10)).sum::<usize>() as f64
        };
        let (mut effects, mut done, total) = (Vec::new(), 0.0, cost(&swaps));
        for batch in batches {
            let progress = progress.span(done / total, (done + cost(batch)) / total);
            effects.extend(self.run_batch(zones, batch, &progress)?);
            done += cost(batch);
        }
        let cell = |(index, k): (usize, usize)| {
            let Swap { layer, basis, k_used, component, donor, alpha } = swaps[index];
            (
                basis,
                Cell {
                    group: zones.group.name.clone(),
                    layer,
                    component,
                    donor,
                    k,
                    k_used,
                    alpha,
                    effect: effects[index].clone(),
                },
            )
        };
        Ok(wanted.into_iter().map(cell).collect())
    }

    /// One pass over the anchor, which each swap joins at its own layer with a row a donor.
    fn run_batch(&self, zones: &GroupZones<'_>, swaps: &[Swap], progress: &Progress) -> Result<Vec<Effect>> {
        let mut batch = Batch::default();
        let last_token: Vec<RowId> = batch.add(&self.model.encode(&zones.group.anchor)?).pop().into_iter().collect();
        let mut pass = Pass::start(self.model, &batch)?;
        let mut patched = Vec::new();
        for layer in 0..self.states.layers {
            progress.at(0.65 * layer as f64 / self.states.layers as f64)?;
            pass.advance(progress)?;
            let (mut shifts, mut bases, mut spans) = (Rows::zeros(0, self.states.width), HashMap::new(), Vec::new());
            for swap in swaps.iter().filter(|swap| swap.layer == layer) {
                if let std::collections::hash_map::Entry::Vacant(slot) = bases.entry(swap.basis) {
                    slot.insert(self.directions(zones, layer, swap.basis)?);
                }
                let start = shifts.count();
                Rows::from_f64(self.shifts(zones.group, swap, &bases[&swap.basis]).as_ref())
                    .iter()
                    .for_each(|shift| shifts.push(shift));
                spans.push(start..shifts.count());
            }
            let first = pass.branch(&vec![last_token.as_slice(); shifts.count()], &shifts)?;
            let copies = spans.into_iter().map(|span| (first + span.start..first + span.end).collect());
            patched.extend(copies.map(|copies| Patched { base: last_token[0], copies }));
        }
        let (tokenizer, mut effects) = (self.model.checkpoint().tokenizer()?, Vec::new());
        let keep = |_, found| effects.push(Effect::new(found, tokenizer));
        pass.effects(&patched, Watch::MostChanged, &progress.span(0.65, 1.0), keep).map(|()| effects)
    }

    fn directions(&self, zones: &GroupZones<'_>, layer: usize, basis: Basis) -> Result<Mat<f64>> {
        let discovered =
            zones.subspaces[layer].as_ref().map_or_else(|_| Mat::new(), |subspace| subspace.directions.clone());
        Ok(match basis {
            Basis::Discovered => discovered,
            Basis::Pca => pca_basis(zones.group, self.states, Site::Block(layer), discovered.ncols())?,
            Basis::Random => {
                let mut random = generator(self.grid.seed, &format!("control {layer} {}", zones.group.name));
                orthonormal(gaussian(self.states.width, discovered.ncols(), &mut random).as_ref())
            }
        })
    }

    /// What is added to the anchor's state, a row a donor.
    fn shifts(&self, group: &Group, swap: &Swap, directions: &Mat<f64>) -> Mat<f64> {
        let whole = self.states.shifts(&group.anchor, swap.donor.prompts(group, self.set), Site::Block(swap.layer));
        Scale(swap.alpha) * swap.component.of(&whole, directions.subcols(0, swap.k_used.min(directions.ncols())))
    }
}

impl Effect {
    fn new(Effects { changes, most_changed, .. }: Effects, tokenizer: &Tokenizer) -> Self {
        let (donor_kl, donor_mse): (Vec<_>, Vec<_>) = changes.iter().map(|change| (change.kl, change.mse)).unzip();
        let token =
            |(id, base, patched)| TokenChange { id: id as u32, token: tokenizer.text(id as u32), base, patched };
        let interval = |values: &[f64]| mean_interval(values).map(|[low, high]| [low.max(0.0), high]);
        Self {
            kl: mean(donor_kl.iter().copied()).unwrap_or(0.0),
            mse: mean(donor_mse.iter().copied()).unwrap_or(0.0),
            kl_interval: interval(&donor_kl),
            mse_interval: interval(&donor_mse),
            donor_kl,
            donor_mse,
            top_tokens: most_changed.into_iter().map(token).collect(),
        }
    }
}
