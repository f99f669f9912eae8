//! Where the arithmetic runs, and the few operations that differ by device.

use std::{fmt, str::FromStr};

use candle_core::{DType, Device, Tensor};

use super::{batch::Ancestry, cpu, portable};
use crate::{
    checkpoint::{Activation, NormKind},
    domain::{Code, Error, Result},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            _ => Err(Code::InvalidSettings.because(format!("the device {text:?} is not one of auto, cpu or cuda:N"))),
        }
    }
}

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
    fused: bool,
    /// How many bytes a batch's activations may take.
    pub(super) batch_bytes: usize,
}

impl Compute {
    pub fn cpu() -> Self {
        Self { device: Device::Cpu, fused: true, batch_bytes: 256 << 20 }
    }

    pub fn new(choice: DeviceChoice) -> Result<Self> {
        let cuda = |index| Device::new_cuda(index).map(|device| Self { device, fused: false, batch_bytes: 2 << 30 });
        match choice {
            DeviceChoice::Cpu => Ok(Self::cpu()),
            DeviceChoice::Auto => Ok(cuda(0).unwrap_or_else(|_| Self::cpu())),
            DeviceChoice::Cuda(index) => cuda(index).map_err(|error| {
                let remedy = if cfg!(feature = "cuda") { "check the driver" } else { "build with `--features cuda`" };
                Code::DeviceUnavailable
                    .because(format!("cuda:{index} cannot be used ({error}); {remedy}, or pass --device cpu"))
            }),
        }
    }

    /// The operations that a GPU runs, on the CPU, so that they can be checked without one.
    pub fn portable() -> Self {
        Self { fused: false, ..Self::cpu() }
    }

    pub fn with_batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// The type in which matrices are multiplied. The residual stream is always f32.
    pub fn precision(&self) -> &'static str {
        self.matrix_type().unwrap_or(DType::F32).as_str()
    }

    /// What matrices are converted to when loaded. The CPU keeps the stored type.
    pub(super) fn matrix_type(&self) -> Option<DType> {
        self.device.is_cuda().then_some(DType::BF16)
    }

    /// The projection of each row, added `onto` the same row of another matrix if one is given.
    pub(super) fn linear(&self, input: &Tensor, linear: &Linear, onto: Option<&Tensor>) -> Result<Tensor> {
        if self.fused {
            return cpu::linear(input, linear, onto);
        }
        let output = portable::linear(input, linear)?;
        Ok(if let Some(onto) = onto { (output + onto)? } else { output })
    }

    /// The projection into main memory that the caller reuses, for outputs too large to allocate each time.
    pub(super) fn linear_into(&self, input: &Tensor, linear: &Linear, output: &mut Vec<f32>) -> Result<()> {
        if self.fused {
            output.resize(input.dim(0)? * linear.weight.dim(0)?, 0.0);
            return cpu::linear_into(input, linear, output, faer::Accum::Replace);
        }
        *output = portable::linear(input, linear)?.flatten_all()?.to_vec1()?;
        Ok(())
    }

    pub(super) fn norm(&self, input: &Tensor, norm: &Norm) -> Result<Tensor> {
        if self.fused { cpu::norm(input, norm) } else { portable::norm(input, norm) }
    }

    /// With `gated`, the second half of each row multiplies the activation of the first.
    pub(super) fn activate(&self, input: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
        let fusable = matches!(activation, Activation::Silu | Activation::GeluTanh);
        if self.fused && fusable {
            cpu::activate(input, activation, gated)
        } else {
            portable::activate(input, activation, gated)
        }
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
            _ => f.write_str("cpu"),
        }
    }
}
