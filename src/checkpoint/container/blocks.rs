//! GGUF's block types: runs of values that share a scale.

use std::borrow::Cow;

use candle_core::{CpuStorage, quantized::GgmlDType};
use half::f16;

use super::Element;
use crate::domain::{Error, Result};

/// The sixteen levels of the non-linear 4-bit types.
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blocks {
    Linear(GgmlDType),
    /// llama.cpp falls back to this for rows too short for Q2_K or Q3_K, and candle lacks it.
    Iq4Nl,
    Iq4Xs,
}

/// The element that a GGUF type number means.
pub fn element(number: u32) -> Element {
    let linear = |kind| Element::Blocks(Blocks::Linear(kind));
    let other = |name: &str| Element::Other(format!("GGUF's {name}"));
    match number {
        0 => Element::F32,
        1 => Element::F16,
        2 => linear(GgmlDType::Q4_0),
        3 => linear(GgmlDType::Q4_1),
        6 => linear(GgmlDType::Q5_0),
        7 => linear(GgmlDType::Q5_1),
        8 => linear(GgmlDType::Q8_0),
        10 => linear(GgmlDType::Q2K),
        11 => linear(GgmlDType::Q3K),
        12 => linear(GgmlDType::Q4K),
        13 => linear(GgmlDType::Q5K),
        14 => linear(GgmlDType::Q6K),
        16 => other("IQ2_XXS"),
        17 => other("IQ2_XS"),
        18 => other("IQ3_XXS"),
        19 => other("IQ1_S"),
        20 => Element::Blocks(Blocks::Iq4Nl),
        21 => other("IQ3_S"),
        22 => other("IQ2_S"),
        23 => Element::Blocks(Blocks::Iq4Xs),
        28 => Element::F64,
        29 => other("IQ1_M"),
        30 => Element::Bf16,
        34 => other("TQ1_0"),
        35 => other("TQ2_0"),
        39 => other("MXFP4"),
        40 => other("NVFP4"),
        _ => other(&format!("type {number}")),
    }
}

impl Blocks {
    /// The values in a block, and its bytes.
    pub fn unit(self) -> (usize, usize) {
        match self {
            Self::Linear(kind) => (kind.block_size(), kind.type_size()),
            Self::Iq4Nl => (32, 18),
            Self::Iq4Xs => (256, 136),
        }
    }

    /// Bits a value, not counting the scales.
    pub fn bits(self) -> usize {
        match self {
            Self::Linear(GgmlDType::Q2K) => 2,
            Self::Linear(GgmlDType::Q3K) => 3,
            Self::Linear(GgmlDType::Q5_0 | GgmlDType::Q5_1 | GgmlDType::Q5K) => 5,
            Self::Linear(GgmlDType::Q6K) => 6,
            Self::Linear(GgmlDType::Q8_0) => 8,
            _ => 4,
        }
    }

    /// The blocks come as 16-bit words because candle needs them aligned.
    pub fn decode(self, words: &[u16]) -> Result<Vec<f32>> {
        let (bytes, (count, size)): (&[u8], _) = (bytemuck::cast_slice(words), self.unit());
        let count = bytes.len() / size * count;
        if let Self::Linear(kind) = self {
            let CpuStorage::F32(values) = kind.from_data(Cow::Borrowed(bytes)).dequantize(count)? else {
                return Err(Error::internal("blocks did not decode to f32"));
            };
            return Ok(values);
        }
        let mut values = Vec::with_capacity(count);
        let mut add = |scale: f32, codes: &[u8]| {
            for shift in [0, 4] {
                values.extend(codes.iter().map(|code| scale * f32::from(LEVELS[usize::from(code >> shift & 15)])));
            }
        };
        for block in bytes.chunks(size) {
            let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
            if self == Self::Iq4Nl {
                add(scale, &block[2..]);
                continue;
            }
            // Eight runs of 32, each with a 6-bit scale of its own: two high bits here, four low ones after.
            let high = u16::from_le_bytes([block[2], block[3]]);
            for (run, codes) in block[8..].chunks(16).enumerate() {
                let own = u16::from(block[4 + run / 2] >> (4 * (run % 2)) & 15) | (high >> (2 * run) & 3) << 4;
                add(scale * (f32::from(own) - 32.0), codes);
            }
        }
        Ok(values)
    }
}
