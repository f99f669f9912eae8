//! How finely a weight is stored.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::container::{Element, Stored};
use crate::domain::{Result, fail};

/// `qN` is N bits a value, with scales beside them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Precision {
    F64,
    F32,
    F16,
    Bf16,
    Fp8,
    Q8,
    Q6,
    Q5,
    Q4,
    Q3,
    Q2,
}

impl Precision {
    pub(super) fn of(stored: &Stored) -> Result<Self> {
        Ok(match &stored.element {
            Element::F64 => Self::F64,
            Element::F32 => Self::F32,
            Element::F16 => Self::F16,
            Element::Bf16 => Self::Bf16,
            Element::F8E4M3 | Element::F8E5M2 => Self::Fp8,
            Element::Blocks(blocks) => Self::quantized(blocks.bits())?,
            _ => fail!(
                UnsupportedFormat,
                "tensor {} holds integers, and neither the config nor the tensors beside it say how they are packed",
                stored.name
            ),
        })
    }

    pub(super) fn quantized(bits: usize) -> Result<Self> {
        Ok(match bits {
            2 => Self::Q2,
            3 => Self::Q3,
            4 => Self::Q4,
            5 => Self::Q5,
            6 => Self::Q6,
            8 => Self::Q8,
            _ => fail!(UnsupportedFormat, "weights packed in {bits} bits are not supported"),
        })
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }
}
