//! A spectral report: one entry for each analysis that was asked for.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ConceptFigures, NullFigures, SpectrumSummary, injection::Injection, pos_probing::PosProbing,
    sae_features::SaeFigures, transport::Transport,
};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpectralReport {
    /// Always there, since every other analysis stands on it.
    pub spectrum: SpectrumSummary,
    /// There whenever a concept figure is, as the first of its nulls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub random_directions: Option<NullFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference_of_means: Option<ConceptFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probes: Option<ConceptFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unembedding: Option<ConceptFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sae: Option<SaeFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split_injection: Option<Injection>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pos_probing: Option<PosProbing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_layer: Option<Vec<LayerFigures>>,
}

/// The difference of means after one block, through the final norm.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LayerFigures {
    pub layer: usize,
    #[serde(flatten)]
    pub figures: ConceptFigures,
}

impl SpectralReport {
    pub fn new(spectrum: SpectrumSummary) -> Self {
        Self {
            spectrum,
            random_directions: None,
            difference_of_means: None,
            probes: None,
            unembedding: None,
            sae: None,
            split_injection: None,
            pos_probing: None,
            transport: None,
            by_layer: None,
        }
    }
}
