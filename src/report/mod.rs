//! Results in forms other than JSON.

pub mod attestation;
mod bill_of_materials;
mod table;
mod verdict_text;

pub use bill_of_materials::bill_of_materials;
pub use table::{CsvTable, sweep_csv};
pub use verdict_text::verdict_text;
