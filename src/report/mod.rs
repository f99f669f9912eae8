//! Results in forms other than JSON.

mod table;
mod verdict_text;

pub use table::{CsvTable, sweep_csv};
pub use verdict_text::verdict_text;
