//! Invariant zones: where a model keeps meaning apart from wording, and whether that causes its output.

pub mod comparison;
pub mod discovery;
mod energy;
pub mod projection;
mod selectivity;
mod subspace;
pub mod sweep;
mod sweep_grid;
mod sweep_summary;
mod zone;

pub use subspace::{Subspace, pca_basis};
pub use sweep_grid::{Component, Donor, Grid};
pub use sweep_summary::Average;
pub use zone::{GroupZones, ZoneRule, ZoneSettings};
