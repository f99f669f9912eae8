//! Attribution: which reference a suspect descends from.
//!
//! The neuron match carries the verdict. The invariant signature only ranks candidates.

mod attention_sketch;
mod calibration;
mod claims;
mod context;
mod evidence;
mod fingerprint;
mod limits;
mod lineage;
mod live;
mod looks;
mod neuron_match;
mod patches;
mod responses;
mod search;
pub mod signature;
mod verdict;

pub use claims::{Claim, ClaimStatus};
pub use evidence::{Look, NeuronMatch};
pub use fingerprint::{FINGERPRINT_VERSION, Fingerprint};
pub use lineage::Relation;
pub use live::{LIVE_PROMPTS, LIVE_VERSION, LiveResponses};
pub use looks::{Inquiry, Search};
pub use neuron_match::{ABOVE_CHANCE, DERIVED, SAMPLED_NEURONS};
pub use verdict::{Attribution, Candidate, Suspect, Verdict};
