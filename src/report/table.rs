//! CSV that is safe to open in a spreadsheet.

use crate::domain::{Error, Result};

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_never_becomes_a_formula_and_numbers_stay_numbers() {
        let table = CsvTable::new(&["=1+1", "-0.5", "-inf", "a,b"]).unwrap();
        assert_eq!(table.finish().unwrap(), b"'=1+1,-0.5,'-inf,\"a,b\"\n");
    }
}
