//! The engine's operations as plain tensor arithmetic, for any device.

use candle_core::{DType, Tensor};

use super::{
    batch::Ancestry,
    compute::{Heads, Linear, Norm},
};
use crate::{
    checkpoint::{Activation, NormKind},
    domain::Result,
};

/// How many keys' values attention gathers at a time.
const GATHERED_VALUES: usize = 64 << 20;

pub(super) fn add_bias(output: Tensor, bias: &Option<Tensor>) -> Result<Tensor> {
    Ok(if let Some(bias) = bias { output.broadcast_add(bias)? } else { output })
}

pub(super) fn soft_cap(values: &Tensor, cap: f64) -> Result<Tensor> {
    Ok(((values / cap)?.tanh()? * cap)?)
}

pub(super) fn linear(input: &Tensor, linear: &Linear, dtype: DType) -> Result<Tensor> {
    let product = input.to_dtype(dtype)?.matmul(&linear.weight.to_dtype(dtype)?.t()?)?;
    add_bias(product.to_dtype(DType::F32)?, &linear.bias)
}

pub(super) fn norm(input: &Tensor, norm: &Norm) -> Result<Tensor> {
    let centred = match norm.kind {
        NormKind::Layer => input.broadcast_sub(&input.mean_keepdim(1)?)?,
        NormKind::Rms => input.clone(),
    };
    add_bias(candle_nn::ops::rms_norm(&centred, &norm.gain, norm.eps as f32)?, &norm.bias)
}

pub(super) fn activate(input: &Tensor, activation: Activation, gated: bool) -> Result<Tensor> {
    let halves = input.chunk(if gated { 2 } else { 1 }, 1)?;
    let active = match activation {
        Activation::Silu => halves[0].silu()?,
        Activation::Gelu => halves[0].gelu_erf()?,
        Activation::GeluTanh => halves[0].gelu()?,
        Activation::Relu => halves[0].relu()?,
    };
    Ok(if gated { (active * &halves[1])? } else { active })
}

/// Gathers each row's lineage, padded to the longest among the rows taken together.
pub(super) fn attend(qkv: &Tensor, heads: Heads, rotation: Option<&Tensor>, rows: &Ancestry) -> Result<Tensor> {
    let Heads { queries, keys, width, scale, window, cap } = heads;
    let (count, device) = (rows.len(), qkv.device());
    let qkv = qkv.reshape((count, queries + 2 * keys, width))?;
    let mut turned = qkv.narrow(1, 0, queries + keys)?.contiguous()?;
    if let Some(rotation) = rotation {
        let angles = rotation.index_select(&Tensor::new(rows.positions.as_slice(), device)?, 0)?.chunk(2, 1)?;
        let (cosines, sines) = (angles[0].contiguous()?, angles[1].contiguous()?);
        let turning = rotation.dim(1)?;
        let first = candle_nn::rotary_emb::rope_thd(
            &turned.narrow(2, 0, turning)?.contiguous()?.unsqueeze(0)?,
            &cosines,
            &sines,
        )?
        .squeeze(0)?;
        turned = if turning == width {
            first
        } else {
            Tensor::cat(&[first, turned.narrow(2, turning, width - turning)?], 2)?.contiguous()?
        };
    }
    let all_keys = turned.narrow(1, queries, keys)?.contiguous()?;
    let all_values = qkv.narrow(1, queries + keys, keys)?.contiguous()?;

    let length_among = |positions: &[u32]| positions.iter().max().map_or(1, |&last| window.min(last as usize + 1));
    let step = (GATHERED_VALUES / (length_among(&rows.positions) * keys * width)).max(1);
    let mut outputs = Vec::new();
    for first in (0..count).step_by(step) {
        let taken = step.min(count - first);
        let length = length_among(&rows.positions[first..first + taken]);
        let (mut sources, mut mask) = (vec![0u32; taken * length], vec![f32::NEG_INFINITY; taken * length]);
        for row in 0..taken {
            for (slot, source) in rows.lineage(first + row).take(window).enumerate() {
                (sources[row * length + slot], mask[row * length + slot]) = (source as u32, 0.0);
            }
        }
        let sources = Tensor::from_vec(sources, taken * length, device)?;
        let gather = |all: &Tensor| {
            all.index_select(&sources, 0)?.reshape((taken, length, keys, width))?.transpose(1, 2)?.contiguous()
        };
        let asking =
            turned.narrow(0, first, taken)?.narrow(1, 0, queries)?.reshape((taken, keys, queries / keys, width))?;
        let scores = (asking.contiguous()?.matmul(&gather(&all_keys)?.t()?)? * scale)?;
        let scores = if let Some(cap) = cap { soft_cap(&scores, cap)? } else { scores };
        let scores = scores.broadcast_add(&Tensor::from_vec(mask, (taken, 1, 1, length), device)?)?;
        outputs.push(
            candle_nn::ops::softmax_last_dim(&scores)?
                .matmul(&gather(&all_values)?)?
                .reshape((taken, queries * width))?,
        );
    }
    Ok(Tensor::cat(&outputs, 0)?)
}
