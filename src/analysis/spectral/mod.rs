//! Spectral geometry: where concept directions lie in the spectrum of the unembedding covariance.

mod concept_figures;
pub mod cross_model;
pub mod extraction;
mod gini;
pub mod injection;
mod injection_summary;
mod logistic;
mod matched_null;
mod multinomial;
pub mod pos_probing;
mod report;
pub mod sae_features;
mod spectrum;
pub mod transport;
pub mod word_states;

pub use concept_figures::{ConceptFigures, Lexicon};
pub use gini::{Figures, NullFigures};
pub use report::{LayerFigures, SpectralReport};
pub use spectrum::{Band, SPECTRUM_VERSION, Spectrum, SpectrumSummary, script_tokens, text_tokens};
