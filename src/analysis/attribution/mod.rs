//! Attribution: which reference a suspect descends from.
//!
//! The neuron match carries the verdict. The invariant signature only ranks candidates.

mod fingerprint;
mod neuron_match;
mod responses;
mod search;
pub mod signature;
mod verdict;

pub use fingerprint::{FINGERPRINT_VERSION, Fingerprint};
pub use neuron_match::NeuronMatch;
pub use search::{Search, compare};
pub use verdict::{Attribution, Candidate, Relation, Verdict};
