//! Results in forms other than JSON.

pub mod attestation;
mod bill_of_materials;
mod document;
mod finding;
mod pages;
mod plot;
mod sweep_grid;
mod table;
mod verdict_text;
mod wording;

pub use bill_of_materials::bill_of_materials;
pub use document::{Document, POLICY};
pub use pages::Subject;
pub use sweep_grid::sweep_csv;
pub use table::CsvTable;
pub use verdict_text::verdict_text;
