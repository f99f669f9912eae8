//! What a comparison of models finds: one part for each analysis asked for.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    invariant::comparison::Geometry,
    spectral::cross_model::{PosTable, SpectralTable, TransportTable},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub geometry: Option<Geometry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spectral: Option<SpectralTable>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pos_probing: Option<PosTable>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<TransportTable>,
}
