//! A sweep's cells as CSV.

use super::CsvTable;
use crate::{
    analysis::invariant::sweep::{Basis, Sweep},
    domain::Result,
};

/// A row a cell, the controls' after the discovered subspace's.
pub fn sweep_csv(sweep: &Sweep) -> Result<Vec<u8>> {
    let mut table = CsvTable::new(&[
        "group",
        "layer",
        "component",
        "donor",
        "k",
        "k_used",
        "alpha",
        "kl",
        "mse",
        "kl_low",
        "kl_high",
        "mse_low",
        "mse_high",
        "donors",
        "subspace",
    ])?;
    let controls = sweep
        .controls
        .iter()
        .flat_map(|controls| [(Basis::Pca, &controls.pca.cells), (Basis::Random, &controls.random.cells)]);
    for (basis, cells) in [(Basis::Discovered, &sweep.cells)].into_iter().chain(controls) {
        for cell in cells {
            let effect = &cell.effect;
            let end = |interval: Option<[f64; 2]>, end: usize| {
                interval.map_or(String::new(), |interval| interval[end].to_string())
            };
            let (kl, mse) =
                ([0, 1].map(|side| end(effect.kl_interval, side)), [0, 1].map(|side| end(effect.mse_interval, side)));
            let cells: [&dyn ToString; 15] = [
                &cell.group,
                &cell.layer,
                &cell.component,
                &cell.donor,
                &cell.k,
                &cell.k_used,
                &cell.alpha,
                &effect.kl,
                &effect.mse,
                &kl[0],
                &kl[1],
                &mse[0],
                &mse[1],
                &effect.donor_kl.len(),
                &basis,
            ];
            table.row(&cells.map(ToString::to_string))?;
        }
    }
    table.finish()
}
