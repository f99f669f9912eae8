//! CSV that is safe to open in a spreadsheet.

use crate::{
    analysis::invariant::sweep::{Basis, Sweep},
    domain::{Error, Result},
};

pub struct CsvTable(csv::Writer<Vec<u8>>);

impl CsvTable {
    pub fn new(header: &[&str]) -> Result<Self> {
        let mut table = Self(csv::Writer::from_writer(Vec::new()));
        table.row(header)?;
        Ok(table)
    }

    /// A cell that a spreadsheet would run as a formula gets a leading apostrophe.
    pub fn row(&mut self, cells: &[impl AsRef<str>]) -> Result<()> {
        let inert = |cell: &str| {
            let formula =
                cell.trim_start().starts_with(['=', '+', '-', '@']) && !cell.parse().is_ok_and(f64::is_finite);
            if formula { format!("'{cell}") } else { cell.to_owned() }
        };
        self.0.write_record(cells.iter().map(|cell| inert(cell.as_ref()))).map_err(Error::internal)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        self.0.into_inner().map_err(Error::internal)
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_never_becomes_a_formula_and_numbers_stay_numbers() {
        let table = CsvTable::new(&["=1+1", "-0.5", "-inf", "a,b"]).unwrap();
        assert_eq!(table.finish().unwrap(), b"'=1+1,-0.5,'-inf,\"a,b\"\n");
    }
}
