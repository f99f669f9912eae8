//! The mathematics. Nothing here knows of HTTP, SQL or async.

pub mod algebra;
pub mod attribution;
pub mod bundle;
pub mod comparison;
pub mod invariant;
pub mod spectral;
pub mod statistics;

/// Raised whenever a change of method can change a result.
pub const METHOD_VERSION: u32 = 2;
