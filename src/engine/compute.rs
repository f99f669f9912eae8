//! Where the arithmetic runs, and the few operations that differ by device.

use std::fmt;

use candle_core::{DType, Device, Tensor};

use super::{batch::Ancestry, cpu, portable};
use crate::{
    checkpoint::{Activation, NormKind},
    domain::{Result, Rows},
};

/// The shape of one layer's attention.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub scale: f64,
    /// How many rows of its lineage a row sees.
    pub window: usize,
    pub cap: Option<f64>,
}

pub(super) struct Norm {
    pub kind: NormKind,
    pub eps: f64,
    pub gain: Tensor,
    pub bias: Option<Tensor>,
}

/// A row an output, in the stored type.
pub(super) struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

#[derive(Clone)]
pub struct Compute {
    pub(super) device: Device,
    /// Whether to use the fused CPU kernels rather than plain tensor operations.
    pub(super) fused: bool,
    /// What matrices are converted to when loaded, and multiplied in. The CPU keeps the stored type, and widens it.
    pub(super) matrix_type: Option<DType>,
    /// How many bytes a batch's activations may take.
    pub(super) batch_bytes: usize,
}

impl Compute {
    pub fn cpu() -> Self {
        Self { device: Device::Cpu, fused: true, matrix_type: None, batch_bytes: 256 << 20 }
    }

    /// On the CPU device, a rehearsal: a GPU's operations, with its rounding.
    pub(super) fn gpu(device: Device) -> Self {
        let batch_bytes = if device.is_cpu() { Self::cpu().batch_bytes } else { 2 << 30 };
        Self { device, fused: false, matrix_type: Some(DType::BF16), batch_bytes }
    }

    /// Whether models are held in a GPU's memory, or as if they were.
    pub fn is_gpu(&self) -> bool {
        self.matrix_type.is_some()
    }

    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// The operations that a GPU runs, on the CPU and in f32, so that they can be checked closely.
    pub fn portable() -> Self {
        Self { fused: false, ..Self::cpu() }
    }

    pub fn with_batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// The type in which matrices are multiplied. The residual stream is always f32.
    pub fn precision(&self) -> &'static str {
        self.matrix_type.unwrap_or(DType::F32).as_str()
    }

    pub(super) fn upload(&self, rows: Rows) -> Result<Tensor> {
        let shape = (rows.count(), rows.width());
        Ok(Tensor::from_vec(rows.into_values(), shape, &self.device)?)
    }

    /// The projection of each row, added `onto` the same row of another matrix if one is given.
    pub(super) fn linear(&self, input: &Tensor, linear: &Linear, onto: Option<&Tensor>) -> Result<Tensor> {
        if self.fused {
            return cpu::linear(input, linear, onto);
        }
        let output = portable::linear(input, linear, self.matrix_type.unwrap_or(DType::F32))?;
        Ok(if let Some(onto) = onto { (output + onto)? } else { output })
    }

    /// The projection into main memory that the caller reuses, for outputs too large to allocate each time.
    pub(super) fn linear_into(&self, input: &Tensor, linear: &Linear, output: &mut Vec<f32>) -> Result<()> {
        if self.fused {
            output.resize(input.dim(0)? * linear.weight.dim(0)?, 0.0);
            return cpu::linear_into(input, linear, output, faer::Accum::Replace);
        }
        *output = self.linear(input, linear, None)?.flatten_all()?.to_vec1()?;
        Ok(())
    }

    pub(super) fn norm(&self, input: &Tensor, norm: &Norm) -> Result<Tensor> {
        if self.fused { cpu::norm(input, norm) } else { portable::norm(input, norm) }
    }

    /// An MLP's neurons. With `gated`, the second half of the projection multiplies the activation of the first.
    pub(super) fn expand(
        &self,
        input: &Tensor,
        linear: &Linear,
        activation: Activation,
        gated: bool,
    ) -> Result<Tensor> {
        if self.fused && matches!(activation, Activation::Silu | Activation::GeluTanh) {
            return cpu::expand(input, linear, activation, gated);
        }
        portable::activate(&self.linear(input, linear, None)?, activation, gated)
    }

    /// Each row attends to its ancestors and itself. A row of `qkv` is its queries, keys and
    /// values; a row of `rotation` is a position's cosines and then its sines, and turns as many of
    /// a head's first coordinates as it has values.
    pub(super) fn attend(
        &self,
        qkv: Tensor,
        heads: Heads,
        rotation: Option<&Tensor>,
        rows: &Ancestry,
    ) -> Result<Tensor> {
        if self.fused { cpu::attend(qkv, heads, rotation, rows) } else { portable::attend(&qkv, heads, rotation, rows) }
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device.location() {
            candle_core::DeviceLocation::Cuda { gpu_id } => write!(f, "cuda:{gpu_id}"),
            _ => f.write_str(if self.is_gpu() { "rehearsal" } else { "cpu" }),
        }
    }
}
